"""Builds a config key by key, with the reason for each choice, and writes it as commented YAML."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any

import yaml

from finetune.config.flags import Flags
from finetune.config.parsing import config_with, overridden
from finetune.config.schema import Config
from finetune.config.secrets import public_values
from finetune.data.sources.urls import SIGNED_URLS
from finetune.errors import UserError, log
from finetune.io.files import atomic, require_new

_COMMENT_COLUMN = 28


@dataclass
class Draft:
    given: Flags
    chosen: dict[str, Any] = field(default_factory=dict)  # by dotted key
    reasons: dict[str, str] = field(default_factory=dict)

    def is_given(self, *keys: str) -> bool:
        """Returns whether the user set any of the keys, a part of one, or its section."""
        return any(
            f"{flag}.".startswith(f"{key}.") or key.startswith(f"{flag}.")
            for flag, _ in self.given
            for key in keys
        )

    def choose(self, key: str, value: Any, reason: str = "") -> None:
        if not self.is_given(key):
            self.chosen[key] = value
            self.reasons[key] = reason

    def drop(self, key: str) -> None:
        self.chosen.pop(key, None)

    def copy(self) -> "Draft":
        return copy.deepcopy(self)

    @property
    def config(self) -> Config:
        return config_with(overridden({}, list(self.chosen.items())), self.given, "The settings")

    def as_yaml(self) -> str:
        keys = overridden({}, [*self.chosen.items(), *self.given])
        if (keys.get("wandb") or {}).pop("key", None):
            log.warning("wandb.key is a secret, so the config leaves it out. Set WANDB_API_KEY.")
        if (public := public_values(keys["data"])) != keys["data"]:
            keys["data"] = public
            log.warning(
                "A URL's login or query may be a secret, so the config leaves it out. "
                f"To train from the config, set {SIGNED_URLS} to the whole URL."
            )
        for name, value in keys.items():
            if name != "data" and (public := public_values({name: value})[name]) != value:
                keys[name] = public
                log.warning(
                    f"{name} has a URL whose login or query may be a secret, so the config leaves "
                    "that out. Give the whole URL as a flag when you train."
                )
        return "".join(f"{line}\n" for line in self._lines(Config, keys, prefix=""))

    def _reason_for(self, key: str) -> str:
        """Returns a key's reason, or those of its parts if they were chosen one by one."""
        own = [self.reasons[name] for name in self.chosen if f"{name}.".startswith(f"{key}.")]
        return "; ".join(dict.fromkeys(own))

    def _lines(self, section: Any, keys: dict[str, Any], prefix: str) -> Iterator[str]:
        indent = "  " * prefix.count(".")
        for entry in fields(section):
            if entry.name not in keys:
                continue
            key = prefix + entry.name
            value = keys[entry.name]
            if is_dataclass(entry.type) and value:
                yield f"{indent}{entry.name}:"
                yield from self._lines(entry.type, value, f"{key}.")
                continue
            reason = "as you gave it" if self.is_given(key) else self._reason_for(key)
            is_long_list = isinstance(value, list) and len(value) > 1
            line = f"{indent}{entry.name}:" + ("" if is_long_list else f" {_inline(value)}")
            yield f"{line:{_COMMENT_COLUMN}}  # {reason}" if reason else line
            if is_long_list:
                yield from (f"{indent}  - {_inline(item)}" for item in value)


def _inline(value: Any) -> str:
    """Returns a value as YAML on one line, whatever it holds."""
    style = '"' if "\\" in repr(value) else None  # only that style escapes a line break
    text = yaml.safe_dump(
        [value], default_flow_style=True, default_style=style, allow_unicode=True, width=math.inf
    )
    return text.strip()[1:-1]


def require_new_config(path: Path) -> None:
    require_new(path, "--out")
    if path.is_dir():
        raise UserError(f"--out: {path} is a folder. Name a file, such as {path / 'config.yaml'}.")


def write_new_config(path: Path, text: str) -> None:
    with atomic(path, new=True) as partial:
        partial.write_text(text, encoding="utf-8")
    log.info(f"Wrote {path}:\n\n{text}")
