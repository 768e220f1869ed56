"""Reads YAML as a config's author means it, and refuses a key that is set twice."""

import re
from typing import Any

import yaml

from finetune.errors import UserError

# PyYAML lets these through for a value that doesn't suit its tag, as in `!!int x`.
_UNREADABLE = (
    yaml.YAMLError,
    ValueError,
    RecursionError,
    KeyError,
    AttributeError,
    TypeError,
    IndexError,
)


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        if isinstance(node, yaml.MappingNode):
            _refuse_repeats(node)
        return super().construct_mapping(node, deep)


def _refuse_repeats(mapping: yaml.MappingNode) -> None:
    seen = set()
    for name, _ in mapping.value:
        if not isinstance(name, yaml.ScalarNode):
            continue
        if name.value in seen:
            problem = f"{name.value} is set twice"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=name.start_mark)
        seen.add(name.value)


def _integer(loader: Any, node: Any) -> int | str:
    """010 and 1:30 stay text: YAML would read them in bases eight and sixty."""
    if re.match(r"0\d|.*:", node.value):
        return node.value
    return loader.construct_yaml_int(node)


def _date(loader: Any, node: Any) -> str:
    """A date stays text, as in `run_dir: 2026-01-31`."""
    return node.value


_Loader.add_constructor("tag:yaml.org,2002:int", _integer)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _date)


def parse_yaml(text: str | bytes, origin: str) -> Any:
    """`origin` is the file or flag that a message names."""
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        # The error's own text would quote the line, which may hold a secret.
        place = origin
        if error.problem_mark:
            place += f", line {error.problem_mark.line + 1}"
        raise UserError(f"{place}: {error.problem}. Mend the YAML (indent with spaces).") from error
    except _UNREADABLE as error:
        raise UserError(f"{origin} is not readable YAML. Save it as UTF-8 text.") from error
