"""Reads YAML as a config's author means it, and refuses a key that is set twice."""

import re
from collections.abc import Collection
from typing import Any

import yaml

from finetune.config.secrets import quotable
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
_MAX_REPEATED = 2**20  # the size that aliases may add, roughly in characters
_SIZE_OF_A_NODE = 16
_NUMBER_TAGS = ("tag:yaml.org,2002:int", "tag:yaml.org,2002:float")
_TEXT_TAG = "tag:yaml.org,2002:str"
_ALIAS_OR_TAG = re.compile(r"(alias|tag|handle) '.*")  # as a secret that starts with * or ! is read


class _TooRepetitive(yaml.MarkedYAMLError):
    pass


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str | bytes) -> None:
        super().__init__(text)
        self._sizes: dict[yaml.Node, int] = {}  # with aliases written out
        self._repeated = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        """Limits what aliases repeat, since nested ones can make a few lines too big to save."""
        event = self.peek_event()
        node = super().compose_node(parent, index)
        assert node is not None
        if not isinstance(event, yaml.AliasEvent):
            self._sizes[node] = _SIZE_OF_A_NODE + self._size_of_content(node)
            return node
        self._repeated += self._sizes.get(node, _MAX_REPEATED)  # it has none if it holds itself
        if self._repeated >= _MAX_REPEATED:
            raise _TooRepetitive(problem_mark=event.start_mark)  # type: ignore[arg-type]
        return node

    def _size_of_content(self, node: yaml.Node) -> int:
        if isinstance(node, yaml.MappingNode):
            return sum(self._sizes[name] + self._sizes[value] for name, value in node.value)
        if isinstance(node, yaml.SequenceNode):
            return sum(self._sizes[item] for item in node.value)
        return len(node.value)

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
            problem = f"{quotable(name.value)} is set twice"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=name.start_mark)
        seen.add(name.value)


def _integer(loader: Any, node: Any) -> int | str:
    """Keeps 010 and 1:30 as text, where YAML would read them in bases eight and sixty."""
    if re.match(r"0\d|.*:", node.value):
        return node.value
    return loader.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _integer)
# A date stays text, as in `run_dir: 2026-01-31`.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def _keep_as_typed(node: yaml.Node, text_keys: Collection[str], prefix: str = "") -> None:
    """Retags the numbers under `text_keys` as text, as in `run_name: 1.10`."""
    if not isinstance(node, yaml.MappingNode):
        return
    for position, (name, value) in enumerate(node.value):
        key = f"{prefix}{name.value}"
        if key in text_keys and value.tag in _NUMBER_TAGS:
            node.value[position] = (name, yaml.ScalarNode(_TEXT_TAG, value.value))
        _keep_as_typed(value, text_keys, f"{key}.")


def parse_yaml(text: str | bytes, origin: str, text_keys: Collection[str] = ()) -> Any:
    """Parses YAML, keeping the dotted `text_keys` as text. An error names `origin`."""
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return None
        _keep_as_typed(root, text_keys)
        return loader.construct_document(root)
    except yaml.MarkedYAMLError as error:
        # The error's own text would quote the line, which may hold a secret.
        place = origin
        if error.problem_mark:
            place += f", line {error.problem_mark.line + 1}"
        if isinstance(error, _TooRepetitive):
            raise UserError(
                f"{place}: its aliases (*name) repeat over 1 MiB, which is too much for a config. "
                "Write out the values that you need."
            ) from None
        problem = _ALIAS_OR_TAG.sub(r"\1", str(error.problem))
        raise UserError(f"{place}: {problem}. Fix the YAML (indent with spaces).") from None
    except _UNREADABLE as error:
        raise UserError(f"{origin} is not readable YAML. Save it as UTF-8 text.") from error
