"""Reads the command line of `train` and `sweep`, and expands a sweep's grid into configs."""

import hashlib
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from finetune.config.flags import HOSTS_KEY, TEMPLATE_KEYS, Flags, flag_text, flag_texts, flag_value
from finetune.config.parsing import config_with
from finetune.config.schema import Config
from finetune.errors import UserError

_ALIASES = {"step": "init_from_step"}
# In these keys, a comma is part of the value.
_NEVER_SWEPT = ("run_dir", "mirror", "wandb", "wandb.key", "mlflow", "mlflow.tracking_uri")
# A second flag would drop the first one's names, where the user meant to add to them.
_GIVEN_ONCE = ("objective.rewards", "objective.tools", HOSTS_KEY)
_MAX_RUNS = 1000
_LONGEST_VALUE = 40  # in a folder's name

Axes = Sequence[tuple[str, list[Any]]]  # each key, with one value or more


@dataclass(frozen=True)
class Request:
    config_file: Path | None
    texts: list[tuple[str, str | None]]  # the config's keys, each with the text of its value
    model: str | None = None
    data: str | None = None
    general_data: str | None = None
    devices: str | None = None

    @property
    def flags(self) -> Flags:
        return [(key, flag_value(key, text)) for key, text in self.texts]


def read_request(arguments: Sequence[str]) -> Request:
    config_file = None
    option_names = ["devices", "model", "data", "general_data"]
    if arguments and not arguments[0].startswith("--"):
        config_file = Path(arguments[0])
        arguments = arguments[1:]
        option_names = ["devices"]  # --data is then the config's section
    options = {}
    texts: list[tuple[str, str | None]] = []
    for key, text in flag_texts(arguments):
        if key in _GIVEN_ONCE and key in dict(texts):
            raise UserError(f"--{key} is given twice. Give it once, with commas between the names.")
        if key not in option_names:
            texts.append((_ALIASES.get(key, key), text))
        elif not text:
            raise UserError(f"--{key} needs a value.")
        elif key in options:
            remedy = "Separate the files with commas." if key.endswith("data") else "Keep one."
            raise UserError(f"--{key} is given twice. {remedy}")
        else:
            options[key] = text
    return Request(config_file, texts, **options)


def as_arguments(flags: Flags) -> list[str]:
    """Returns the arguments that `read_flags` reads as these flags."""
    last = {key: number for number, (key, _) in enumerate(flags) if key in _GIVEN_ONCE}
    kept = [flag for number, flag in enumerate(flags) if last.get(flag[0], number) == number]
    return [f"--{key}={flag_text(key, value)}" for key, value in kept]


@dataclass(frozen=True)
class Point:
    """One run of a sweep."""

    name: str
    flags: Flags
    config: Config


def _split_values(text: str) -> list[str]:
    """Splits the text at the commas that are outside brackets."""
    values = [""]
    depth = 0
    for character in text:
        depth += (character in "[{") - (character in "]}")
        if character == "," and depth == 0:
            values.append("")
        else:
            values[-1] += character
    return [value.strip() for value in values]


def read_axes(texts: Sequence[tuple[str, str | None]]) -> Axes:
    """Returns each key with its comma-separated values."""
    axes = []
    for key, text in texts:
        is_one_value = key in (*_NEVER_SWEPT, *TEMPLATE_KEYS, HOSTS_KEY, "objective.answer_regex")
        values = [text] if text is None or is_one_value else _split_values(text)
        if "" in values and len(values) > 1:
            raise UserError(f"--{key} has an empty value. Separate values by single commas.")
        axes.append((key, [flag_value(key, value) for value in values]))
    return axes


def _in_a_name(value: Any) -> str:
    text = str(value).lower() if isinstance(value, bool) else str(value)
    safe = re.sub(r"[^\w.+-]+", "_", text).strip("_")[-_LONGEST_VALUE:]
    if safe == text:
        return safe
    return f"{safe}-{hashlib.sha256(ascii(text).encode()).hexdigest()[:6]}"


def grid(keys: Any, axes: Axes, origin: str) -> tuple[Path, list[Point]]:
    """Returns the sweep's folder, and a run for each combination of the axes' values."""
    swept = [key for key, values in axes if len(values) > 1]
    if not swept:
        raise UserError("Nothing to sweep. Give a key several values: --optim.lr 1e-4,3e-4,1e-3")
    names = [key for key, _ in axes]
    for key in swept:
        if key in _NEVER_SWEPT or names.count(key) > 1:
            raise UserError(f"--{key} is given twice, or can't be swept. Give it once.")
    points: list[Point] = []
    configs: list[Config] = []
    for values in itertools.product(*(values for _, values in axes)):
        flags = list(zip(names, values, strict=True))
        config = config_with(keys, flags, origin)
        name = "_".join(f"{key}={_in_a_name(value)}" for key, value in flags if key in swept)
        if config in configs:
            twin = points[configs.index(config)].name
            raise UserError(f"{name} is the same run as {twin}. Give each value once.")
        if len(points) == _MAX_RUNS:
            raise UserError(f"That is over {_MAX_RUNS:,} runs. Give fewer values.")
        configs.append(config)
        places: dict[str, Any] = {"run_dir": str(Path(config.run_dir, name))}
        if config.mirror:
            places["mirror"] = f"{config.mirror.rstrip('/')}/{name}"
        points.append(Point(name, [*flags, *places.items()], replace(config, **places)))
    return Path(configs[0].run_dir), points
