"""Reads another trainer's config, and records what became of each of its keys in ours."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from finetune.autoconfig.draft import Draft
from finetune.config.parsing import overridden
from finetune.config.secrets import public_values, quotable
from finetune.config.values import as_switch
from finetune.errors import UserError, brief, printable

T = TypeVar("T")
KeyPath = tuple[Any, ...]  # names, and positions in lists

_PLAIN_NAME = re.compile(r"([a-z0-9]{0,15}_)*[a-z0-9]{0,15}")
_SECRETS = "*hub_token *auth_token hf_token token *.token *api_key *_secret *password *webhook_url"


def shown(text: object) -> str:
    """Returns a user's text on one line, and without anything that could be a secret."""
    text = str(text)
    if _PLAIN_NAME.fullmatch(text):
        return text
    return printable(brief(quotable(text), 80))


def key_name(path: KeyPath) -> str:
    """Returns a key's dotted name, such as `datasets[0].path`."""
    parts = [f"[{part}]" if type(part) is int else f".{shown(part)}" for part in path]
    return "".join(parts).removeprefix(".")


@dataclass(frozen=True)
class Setting(Generic[T]):
    """A key of the original config, with its value."""

    path: KeyPath
    value: T
    is_given: bool  # False if the value is the trainer's default

    @property
    def name(self) -> str:
        return key_name(self.path)


@dataclass(frozen=True)
class Keys:
    """A mapping in the original config. Reading a key does not mark it as converted."""

    values: dict[Any, Any]
    path: KeyPath = ()

    def has(self, *names: str) -> bool:
        return any(self.values.get(name) is not None for name in names)

    def first_given(self, *names: str) -> str:
        """Returns the first of a renamed key's names that the file sets, or else the first name."""
        return next((name for name in names if self.has(name)), names[0])

    def raw(self, name: str, default: Any = None) -> Setting[Any]:
        if self.has(name):
            return Setting((*self.path, name), self.values[name], is_given=True)
        return Setting((*self.path, name), default, is_given=False)

    def text(self, name: str, default: str = "") -> Setting[str]:
        found = self.raw(name, default)
        if type(found.value) not in (str, int):
            raise invalid(found, "text")
        return Setting(found.path, str(found.value), found.is_given)

    def required_text(self, name: str) -> Setting[str]:
        found = self.text(name)
        if not found.value:
            raise UserError(f"{found.name} is missing. Add it.")
        return found

    def number(self, name: str, default: float = 0) -> Setting[float]:
        found = self.raw(name, default)
        return Setting(found.path, number_in(found, found.value), found.is_given)

    def integer(self, name: str, default: int = 0) -> Setting[int]:
        found = self.number(name, default)
        if found.value % 1:
            raise invalid(found, "a whole number")
        return Setting(found.path, int(found.value), found.is_given)

    def count(self, name: str, default: int = 1) -> Setting[int]:
        found = self.integer(name, default)
        if found.value < 1:
            raise invalid(found, "at least 1")
        return found

    def switch(self, name: str, default: bool = False) -> Setting[bool]:
        found = self.raw(name, default)
        value = as_switch(found.value)
        if not isinstance(value, bool):
            raise invalid(found, "true or false")
        return Setting(found.path, value, found.is_given)

    def names(self, name: str, default: str = "") -> Setting[list[str]]:
        """Reads a list of names, which may also be written as comma-separated text."""
        found = self.raw(name, default)
        items = found.value.split(",") if isinstance(found.value, str) else found.value
        if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
            raise invalid(found, "a list of names")
        return Setting(found.path, [item.strip() for item in items if item.strip()], found.is_given)

    def section(self, name: str) -> "Keys":
        found = self.raw(name, {})
        if not isinstance(found.value, dict):
            raise invalid(found, "`key: value` lines")
        return Keys(found.value, found.path)

    def sections(self, name: str) -> list["Keys"]:
        """Reads a list of mappings. A single mapping counts as a list of one."""
        found = self.raw(name, [])
        if isinstance(found.value, dict):
            return [Keys(found.value, found.path)]
        is_list = isinstance(found.value, list)
        if not is_list or not all(isinstance(item, dict) for item in found.value):
            raise invalid(found, "a list of entries with `key: value` lines")
        return [Keys(item, (*found.path, at)) for at, item in enumerate(found.value)]


def number_in(setting: Setting[Any], value: Any) -> float:
    """Converts a value to a number, since YAML reads 1e-4 as text. An int stays an int."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if isinstance(value, bool) or not math.isfinite(number):
        raise invalid(setting, "a number")
    return value if isinstance(value, int) else number


def invalid(setting: Setting[Any], expected: str) -> UserError:
    """Returns the error for a bad value. It does not quote the value, which may be a secret."""
    return UserError(f"{setting.name} should be {expected}. Fix it there.")


class Outcome(IntEnum):
    """What became of a key. If a key has several outcomes, the highest is reported."""

    NO_EFFECT = 0
    CONVERTED = 1
    DIFFERS = 2  # the same targets and objective, reached in a slightly different way
    UNSUPPORTED = 3  # something else would be learned


class Note(NamedTuple):
    outcome: Outcome
    reason: str = ""


@dataclass
class Conversion:
    """Our config as far as it is converted, with the outcome of each key of the original."""

    trainer: str
    file: Path  # the original
    draft: Draft
    devices: int | None  # that the original ran on; None until its parallel keys are read
    records: int | None = None  # in an epoch; None unless the files are local and can be counted
    notes: dict[KeyPath, Note] = field(default_factory=dict)

    def value(self, key: str) -> Any:
        """Returns the value of one of our keys so far, after the user's flags and unvalidated."""
        found = overridden({}, [*self.draft.chosen.items(), *self.draft.given])
        for name in key.split("."):
            found = found.get(name) if isinstance(found, dict) else None
        return found

    @property
    def objective_kind(self) -> str:
        """Returns objective.kind so far, in lower case, since a flag may give it in any case."""
        return str(self.value("objective.kind")).lower()

    @property
    def is_preference_objective(self) -> bool:
        """Says whether the objective is a preference loss, over a chosen and a rejected answer."""
        return self.objective_kind in ("dpo", "simpo", "orpo")

    def copy(self, key: str, setting: Setting[Any]) -> None:
        self.put(key, setting.value, setting)

    def copy_if_given(self, key: str, setting: Setting[Any]) -> None:
        if setting.is_given:
            self.copy(key, setting)

    def put(self, key: str, value: Any, *origins: Setting[Any], reason: str = "") -> None:
        """Sets one of our keys from the original's `origins`, unless a flag of the user's does."""
        # A flag for one part of a mapping, as --data.columns.prompt is, leaves the other parts.
        if any(f"{key}.".startswith(f"{flag}.") for flag, _ in self.draft.given):
            for origin in origins:
                self.no_effect(origin, f"your --{key} takes its place")
            return
        given = [origin for origin in origins if origin.is_given]
        names = ", ".join(dict.fromkeys(origin.name for origin in given))
        self.draft.chosen[key] = public_values(value)
        self.draft.reasons[key] = reason or names or f"{self.trainer}'s default"
        self.used(*given)
        if given and public_values(value) != value:
            self.differs(given[0], "a URL's login or query is left out, since it may be a secret")

    def used(self, *settings: Setting[Any]) -> None:
        for setting in settings:
            if setting.is_given:
                self.note(setting.path, Note(Outcome.CONVERTED))

    def no_effect(self, setting: Setting[Any], reason: str) -> None:
        if setting.is_given:
            self.note(setting.path, Note(Outcome.NO_EFFECT, reason))

    def differs(self, setting: Setting[Any], reason: str) -> None:
        """Notes that a key, or its default if it is not given, works a little differently here."""
        self.note(setting.path, Note(Outcome.DIFFERS, reason))

    def unsupported(self, setting: Setting[Any], reason: str, unless: str = "") -> None:
        """Notes a key that can't be converted, unless a flag sets our key `unless` instead."""
        if unless and self.draft.is_given(unless):
            self.no_effect(setting, f"your --{unless} takes its place")
            return
        if unless:
            reason += f". Set {unless}"
        self.note(setting.path, Note(Outcome.UNSUPPORTED, reason))

    def note(self, path: KeyPath, note: Note) -> None:
        """Records a key's outcome. A higher one replaces a lower, and equal warnings add up."""
        earlier = self.notes.get(path)
        if earlier is None or earlier.outcome < note.outcome:
            self.notes[path] = note
            return
        is_another_warning = earlier.outcome == note.outcome and note.outcome >= Outcome.DIFFERS
        if is_another_warning and note.reason not in earlier.reason:
            self.notes[path] = Note(note.outcome, f"{earlier.reason}; {note.reason}")


class Reason:
    """The explanations that several trainers' `Known` tables share."""

    SPEED = "shardtune chooses its own kernels, loading and use of memory"
    LAYOUT = "shardtune shards by itself; see the parallel keys"
    LOGGING = "only for logs; see the wandb and mlflow keys"
    SAVING = "only for saving or uploading; see the ckpt keys and `finetune export`"
    EVALUATING = "only for how evaluation is run"
    LOADING = "the model's own files say how it is loaded, and none of its code is run"
    SECRET = "secrets are never copied; set HF_TOKEN or WANDB_API_KEY"
    RECORDINGS = "audio and video are not trained on"
    RESIZING = "only the model's own processor resizes an image here"
    NEW_TOKENS = "tokens are not added in a run; use `finetune extend-model-vocab` first"
    ADAPTERS = "shardtune has plain LoRA, rsLoRA and DoRA, of one rank, on a plain start"
    OPTIMIZERS = "shardtune has only AdamW, with one rate for all adapters"
    OBJECTIVES = "shardtune does not have this loss"
    SELECTION = "shardtune trains on the records as they are; prepare them in the data"


@dataclass(frozen=True)
class Known:
    """The keys of a trainer that its importer does not read, and what becomes of them.

    The first two map a reason to glob patterns of dotted keys, which have no list positions.
    """

    harmless: dict[str, str]  # These have no effect, whatever their value.
    unsupported: dict[str, str]  # These are refused, unless they are false, zero or empty.
    supported_values: dict[str, tuple[Any, ...]]  # Any other value of such a key is refused.


def note_unread_keys(
    conversion: Conversion, entries: Iterable[tuple[Any, Any]], tables: list[Known], parent: KeyPath
) -> None:
    """Gives an outcome to each key under `parent` that has none. An unknown key is unsupported."""
    for name, value in entries:
        path = (*parent, name)
        if path in conversion.notes:
            continue
        if note := _note_from_tables(path, as_switch(value), tables):
            conversion.note(path, note)
        elif isinstance(value, dict):
            note_unread_keys(conversion, value.items(), tables, path)
        elif isinstance(value, list) and all(isinstance(item, dict) for item in value):
            note_unread_keys(conversion, enumerate(value), tables, path)
        else:
            reason = "not known to the converter, so it may change the result"
            conversion.note(path, Note(Outcome.UNSUPPORTED, reason))


def _matches(key: str, patterns: str) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns.split())


def _note_from_tables(path: KeyPath, value: Any, tables: list[Known]) -> Note | None:
    key = ".".join(part for part in path if isinstance(part, str))
    if value in (None, "", [], {}):
        return Note(Outcome.NO_EFFECT, "empty")
    if _matches(key, _SECRETS):
        return Note(Outcome.NO_EFFECT, Reason.SECRET)
    for table in tables:
        if value in table.supported_values.get(key, ()):
            return Note(Outcome.NO_EFFECT, "shardtune does so anyway")
        if key in table.supported_values:
            listed = " or ".join(str(item).lower() for item in table.supported_values[key])
            return Note(Outcome.UNSUPPORTED, f"only {listed} is supported")
        for reason, patterns in table.unsupported.items():
            if _matches(key, patterns) and value:
                return Note(Outcome.UNSUPPORTED, reason)
            if _matches(key, patterns):
                return Note(Outcome.NO_EFFECT, "turned off")
        for reason, patterns in table.harmless.items():
            if _matches(key, patterns):
                return Note(Outcome.NO_EFFECT, reason)
    return None
