"""Fills in torchtune's ${key} references, as text. No resolver is run."""

import re
from typing import Any

from finetune.converting.original import KeyPath, name_of, shown
from finetune.errors import UserError

_REFERENCE = re.compile(r"\$\{([\w.]+)\}")
_VARIABLE = re.compile(r"\$\{oc\.env:(\w+)\}")
_SECRET = re.compile(r"(^|[_.])(token|key|secret|password)$")
_DEEPEST = 8
_LONGEST = 2**16  # characters


class Interpolation:
    def __init__(self, values: dict[Any, Any]) -> None:
        self._values = values
        self.referred_to: set[KeyPath] = set()
        self.unresolved: list[KeyPath] = []  # keys that call a resolver

    def filled(self, value: Any, path: KeyPath = (), depth: int = 0) -> Any:
        if isinstance(value, dict):
            return {name: self.filled(own, (*path, name), depth) for name, own in value.items()}
        if isinstance(value, list):
            return [self.filled(own, (*path, at), depth) for at, own in enumerate(value)]
        if not isinstance(value, str):
            return value
        if whole := _REFERENCE.fullmatch(value):
            return self._look_up(whole[1], path, depth)
        if "${" in _REFERENCE.sub("", _VARIABLE.sub("", value)):
            self.unresolved.append(path)
        found = {name: self._look_up(name, path, depth) for name in _REFERENCE.findall(value)}
        text = _REFERENCE.sub(lambda match: str(found[match[1]]), value)
        if found and len(text) > _LONGEST:
            raise UserError(f"{name_of(path)} grows too long. Write its value out.")
        return _VARIABLE.sub(r"${\1}", text)  # as our paths name a variable, which the run reads

    def _look_up(self, name: str, path: KeyPath, depth: int) -> Any:
        if _SECRET.search(name):
            return "SECRET"
        if depth > _DEEPEST:
            raise UserError(f"{name_of(path)} refers to itself. Write its value out.")
        found: Any = self._values
        for part in name.split("."):
            if not isinstance(found, dict) or part not in found:
                raise UserError(
                    f"{name_of(path)} refers to {shown(name)}, which is not set. Add it."
                )
            found = found[part]
        self.referred_to.add(tuple(name.split(".")))
        return self.filled(found, path, depth + 1)
