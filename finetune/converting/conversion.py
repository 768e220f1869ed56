"""The config in the making, and what became of each of the original's keys."""

from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

from finetune.choosing.draft import Draft
from finetune.config.parsing import overridden
from finetune.config.secrets import public_values
from finetune.converting.original import KeyPath, Setting


class Outcome(IntEnum):
    """Of two for one key, the later one here is reported."""

    NO_EFFECT = 0
    CONVERTED = 1
    DIFFERS = 2  # the same targets and objective, reached in a slightly different way
    UNSUPPORTED = 3  # something else would be learned


class Note(NamedTuple):
    outcome: Outcome
    reason: str = ""


@dataclass
class Conversion:
    trainer: str
    file: Path  # the original
    draft: Draft
    devices: int | None  # that the original ran on. If not given, its batch settles them.
    records: int | None = None  # in an epoch, where the files are here to be counted
    notes: dict[KeyPath, Note] = field(default_factory=dict)

    def value(self, key: str) -> Any:
        """Ours so far, with the user's flags. It is not yet validated."""
        found = overridden({}, [*self.draft.chosen.items(), *self.draft.given])
        for name in key.split("."):
            found = found.get(name) if isinstance(found, dict) else None
        return found

    @property
    def has_pairs(self) -> bool:
        """Whether the objective compares a chosen and a rejected answer."""
        return str(self.value("objective.kind")).lower() in ("dpo", "simpo", "orpo")

    def copy(self, key: str, setting: Setting[Any]) -> None:
        self.put(key, setting.value, setting)

    def copy_if_given(self, key: str, setting: Setting[Any]) -> None:
        if setting.is_given:
            self.copy(key, setting)

    def put(self, key: str, value: Any, *origins: Setting[Any], reason: str = "") -> None:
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
        """Also for a key that is left out, whose default differs."""
        self.note(setting.path, Note(Outcome.DIFFERS, reason))

    def unsupported(self, setting: Setting[Any], reason: str, unless: str = "") -> None:
        """`unless` is the key of ours with which the user can settle it."""
        if unless and self.draft.is_given(unless):
            self.no_effect(setting, f"your --{unless} takes its place")
            return
        if unless:
            reason += f". Set {unless}"
        self.note(setting.path, Note(Outcome.UNSUPPORTED, reason))

    def note(self, path: KeyPath, note: Note) -> None:
        earlier = self.notes.get(path)
        if earlier is None or earlier.outcome < note.outcome:
            self.notes[path] = note
            return
        is_another_warning = earlier.outcome == note.outcome and note.outcome >= Outcome.DIFFERS
        if is_another_warning and note.reason not in earlier.reason:
            self.notes[path] = Note(note.outcome, f"{earlier.reason}; {note.reason}")
