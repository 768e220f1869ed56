"""YAML and dotted overrides -> Config.

Values are checked here before simple-parsing builds the dataclasses, because it would read
"false" as true and 1.5 as 1.
"""

import math
import os
import re
import types
from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, Literal, Union, get_args, get_origin

import yaml

from finetune.config.schema import Config
from finetune.errors import UserError, brief, nearest

_MAX_BYTES = 2**20
_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    type(None): "null",
}
_NO = object()


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for name, _ in node.value if isinstance(node, yaml.MappingNode) else []:
            if isinstance(name, yaml.ScalarNode) and name.value in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"{name.value} is set twice", problem_mark=name.start_mark
                )
            seen.add(name.value if isinstance(name, yaml.ScalarNode) else None)
        return super().construct_mapping(node, deep)


def _integer(loader: Any, node: Any) -> int | str:
    return node.value if re.match(r"0\d|.*:", node.value) else loader.construct_yaml_int(node)


# A date stays text (`run_dir: 2026-01-31`), and so does 010, which YAML would read as eight.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
_Loader.add_constructor("tag:yaml.org,2002:int", _integer)


def _parse(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except (
        yaml.MarkedYAMLError
    ) as error:  # its own text would quote the line, which may hold a secret
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(
            f"{origin}{line}: {error.problem}. Mend the YAML (indent with spaces)."
        ) from error
    except (
        yaml.YAMLError,
        ValueError,
        RecursionError,
        KeyError,
        AttributeError,
        TypeError,
        IndexError,
    ) as error:
        raise UserError(f"{origin} is not readable YAML. Save it as UTF-8 text.") from error


def _options(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (Union, types.UnionType) else (kind,)


def _describe(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return " or ".join(get_args(kind))
    return _NAMES.get(kind) or ("a list" if get_origin(kind) is list else "a mapping of names")


def _convert(value: Any, kind: Any) -> Any:
    """`value` as `kind`, or _NO."""
    origin, word = get_origin(kind), value.strip().lower() if isinstance(value, str) else None
    if origin is Literal:
        return word if word in get_args(kind) else _NO
    if origin is list:
        fits = isinstance(value, list) and (
            get_args(kind)[0] is Any or all(isinstance(v, str) for v in value)
        )
        return value if fits else _NO
    if origin is dict:
        fits = isinstance(value, dict) and all(
            isinstance(v, str) for pair in value.items() for v in pair
        )
        return value if fits else _NO
    if kind is bool:
        return (
            value
            if isinstance(value, bool)
            else {"true": True, "false": False}.get(word or "", _NO)
        )
    if kind is type(None) or isinstance(value, bool):
        return None if value is None and kind is type(None) else _NO
    if kind is str:
        text = str(value) if isinstance(value, str | int) else "\0"
        return _NO if re.search("[\0\ud800-\udfff]", text) else text
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return _NO
    if kind is float:
        return _NO if math.isnan(number) else number
    return (value if isinstance(value, int) else int(number)) if number.is_integer() else _NO


def _shown(value: Any) -> str:
    # Aliases let a few lines of YAML stand for an enormous list.
    return f"a {type(value).__name__}" if isinstance(value, list | dict) else brief(repr(value), 60)


def _checked(raw: Any, section: type, prefix: str) -> dict[str, Any]:
    if not isinstance(raw, dict):
        raise UserError(
            f"{prefix[:-1] or 'The config'} should hold `key: value` lines, not {_shown(raw)}."
        )
    known = {field.name: field for field in fields(section)}
    result: dict[str, Any] = {}
    for name, value in raw.items():
        path = f"{prefix}{brief(name, 60)}"
        if name not in known:
            raise UserError(f"{path} is not a config key. {_suggestion(path, prefix, known)}")
        kind: Any = known[name].type
        if is_dataclass(kind):
            if value is None and name == "lora":
                raise UserError(
                    "lora is empty. Remove it for the defaults, or set lora.enable: false."
                )
            result[name] = _checked({} if value is None else value, kind, f"{path}.")  # type: ignore[arg-type]
            continue
        options = _options(kind)
        if (
            value is None
            and type(None) not in options
            and (str in options or get_origin(kind) in (list, dict))
        ):
            continue  # an empty entry means the default
        converted = next(
            (v for v in (_convert(value, option) for option in options) if v is not _NO), _NO
        )
        if converted is _NO:
            given = "" if path == "wandb.key" else f", not {_shown(value)}"
            raise UserError(f"{path} should be {' or '.join(map(_describe, options))}{given}.")
        _check_bounds(path, converted, *known[name].metadata.get("bounds", (None, None, None)))
        is_path = path in ("run_dir", "chat_template") and str(converted).startswith("~/")
        result[name] = os.path.expanduser(str(converted)) if is_path else converted
    return result


def _check_bounds(
    path: str, value: Any, low: float | None, high: float | None, above: float | None
) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return
    for broken, rule in (
        (low is not None and value < low, f"at least {low}"),
        (high is not None and value > high, f"at most {high}"),
        (above is not None and value <= above, f"above {above}"),
        (value == math.inf and path != "max_norm", "finite"),
    ):
        if broken:
            raise UserError(f"{path} should be {rule}, not {_shown(value)}.")


def keys(section: Any = Config, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every dotted key, with its type."""
    for field in fields(section):
        if is_dataclass(field.type):
            yield from keys(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field.type


def _suggestion(path: str, prefix: str, known: dict[str, Any]) -> str:
    if path in dict(keys()):
        return "In a file, write it as nested keys."
    elsewhere = [name for name, _ in keys() if name.rpartition(".")[2] == path.rpartition(".")[2]]
    return (
        f"Did you mean {elsewhere[0]}?"
        if elsewhere
        else nearest(path, (prefix + name for name in known))
    )


def _override(raw: dict[str, Any], arguments: Sequence[str]) -> None:
    pending, kinds = list(arguments), dict(keys())
    while pending:
        flag = pending.pop(0)
        if not flag.startswith("--"):
            raise UserError(
                f"Unexpected argument {brief(flag.partition('=')[0])}. Overrides are --optim.lr 1e-4."
            )
        path, equals, text = flag[2:].partition("=")
        path = path.replace("-", "_")
        options = _options(kinds.get(path))
        if not equals and pending and not pending[0].startswith("--"):
            text = pending.pop(0)
        elif not equals and (bool in options or path not in kinds):
            text = "true"
        elif not equals:
            raise UserError(f"--{path} needs a value.")
        is_text = (
            str in options and text != "null" and not (text.startswith("[") and text.endswith("]"))
        )
        *sections, name = path.split(".")
        target = raw
        for section in sections:
            if not isinstance(target.get(section), dict):
                target[section] = {}
            target = target[section]
        target[name] = text if is_text else _parse(text, f"--{path}")
        # An override also replaces the file's other way of saying the same thing.
        for pair in ({"max_steps", "num_epochs"}, {"scaling", "alpha"}):
            if name in pair and target[name] is not None:
                target.pop((pair - {name}).pop(), None)


def config_from(raw: Any) -> Config:
    return Config.from_dict(_checked(raw, Config, ""), drop_extra_fields=False)


def load_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    if path.is_dir() or not path.exists():
        raise UserError(
            f"{path} is not a file. Give a YAML config; example_configs/ has some to start from."
        )
    with path.open("rb") as file:
        text = file.read(_MAX_BYTES + 1)
    if len(text) > _MAX_BYTES:
        raise UserError(
            f"{path} is over 1 MiB, which is too large for a config. Is it a data file?"
        )
    raw = _parse(text, str(path))
    raw = {} if raw is None else raw
    if isinstance(raw, dict):
        _override(raw, overrides)
    try:
        return config_from(raw)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
