"""Another trainer's config, read a key at a time with that trainer's defaults."""

import math
import re
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from finetune.config.secrets import quotable
from finetune.config.values import as_switch
from finetune.errors import UserError, brief, printable

T = TypeVar("T")
KeyPath = tuple[Any, ...]  # names, and positions in lists

_PLAIN_NAME = re.compile(r"([a-z0-9]{0,15}_)*[a-z0-9]{0,15}")


def shown(text: object) -> str:
    """A user's word, on one line and without anything that could be a secret."""
    text = str(text)
    if _PLAIN_NAME.fullmatch(text):
        return text
    return printable(brief(quotable(text), 80))


def name_of(path: KeyPath) -> str:
    parts = [f"[{part}]" if type(part) is int else f".{shown(part)}" for part in path]
    return "".join(parts).removeprefix(".")


@dataclass(frozen=True)
class Setting(Generic[T]):
    path: KeyPath
    value: T
    is_given: bool  # or else the value is the trainer's default

    @property
    def name(self) -> str:
        return name_of(self.path)


@dataclass(frozen=True)
class Keys:
    """A mapping in the file. Reading a key does not account for it: `Conversion` does."""

    values: dict[Any, Any]
    path: KeyPath = ()

    def has(self, *names: str) -> bool:
        return any(self.values.get(name) is not None for name in names)

    def spelling(self, *names: str) -> str:
        """Of a key that was renamed: the first name that the file uses."""
        return next((name for name in names if self.has(name)), names[0])

    def raw(self, name: str, default: Any = None) -> Setting[Any]:
        if self.has(name):
            return Setting((*self.path, name), self.values[name], is_given=True)
        return Setting((*self.path, name), default, is_given=False)

    def text(self, name: str, default: str = "") -> Setting[str]:
        found = self.raw(name, default)
        if type(found.value) not in (str, int):
            raise wrong(found, "text")
        return Setting(found.path, str(found.value), found.is_given)

    def required_text(self, name: str) -> Setting[str]:
        found = self.text(name)
        if not found.value:
            raise UserError(f"{found.name} is missing. Add it.")
        return found

    def number(self, name: str, default: float = 0) -> Setting[float]:
        found = self.raw(name, default)
        return Setting(found.path, number_in(found, found.value), found.is_given)

    def whole(self, name: str, default: int = 0) -> Setting[int]:
        found = self.number(name, default)
        if found.value % 1:
            raise wrong(found, "a whole number")
        return Setting(found.path, int(found.value), found.is_given)

    def count(self, name: str, default: int = 1) -> Setting[int]:
        found = self.whole(name, default)
        if found.value < 1:
            raise wrong(found, "at least 1")
        return found

    def switch(self, name: str, default: bool = False) -> Setting[bool]:
        found = self.raw(name, default)
        value = as_switch(found.value)
        if not isinstance(value, bool):
            raise wrong(found, "true or false")
        return Setting(found.path, value, found.is_given)

    def names(self, name: str, default: str = "") -> Setting[list[str]]:
        """A list, or text with commas."""
        found = self.raw(name, default)
        items = found.value.split(",") if isinstance(found.value, str) else found.value
        if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
            raise wrong(found, "a list of names")
        return Setting(found.path, [item.strip() for item in items if item.strip()], found.is_given)

    def section(self, name: str) -> "Keys":
        found = self.raw(name, {})
        if not isinstance(found.value, dict):
            raise wrong(found, "`key: value` lines")
        return Keys(found.value, found.path)

    def sections(self, name: str) -> list["Keys"]:
        """Of a list of mappings, or of one."""
        found = self.raw(name, [])
        if isinstance(found.value, dict):
            return [Keys(found.value, found.path)]
        is_list = isinstance(found.value, list)
        if not is_list or not all(isinstance(item, dict) for item in found.value):
            raise wrong(found, "a list of entries with `key: value` lines")
        return [Keys(item, (*found.path, at)) for at, item in enumerate(found.value)]


def number_in(setting: Setting[Any], value: Any) -> float:
    """YAML reads 1e-4 as text. A whole number stays one, so that it is written as it was."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if isinstance(value, bool) or not math.isfinite(number):
        raise wrong(setting, "a number")
    return value if isinstance(value, int) else number


def wrong(setting: Setting[Any], expected: str) -> UserError:
    """Without the value, which may be a secret."""
    return UserError(f"{setting.name} should be {expected}. Mend it there.")
