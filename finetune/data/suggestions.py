"""Builds the error for ambiguous data: a sample record, and flags that can be pasted."""

import json
import re
import shlex
from collections.abc import Iterable
from typing import Any, NamedTuple

from finetune.config.flags import flag_text
from finetune.errors import BadData, brief

_PLAIN_IN_YAML = re.compile(r"(?!(y|n|yes|no|on|off|true|false|null)$)[a-z_][\w./-]*", re.I)
_FIELDS_SHOWN = 12
_NAMES_LISTED = 5


class Choice(NamedTuple):
    """One way to read the data."""

    purpose: str
    keys: dict[str, Any]  # under `data`, such as "columns.prompt"


def listed(names: Iterable[object], limit: int = _NAMES_LISTED) -> str:
    """Returns the distinct names as comma-separated text, with a count of those past the limit."""
    unique = list(dict.fromkeys(map(str, names)))
    if len(unique) <= limit:
        return ", ".join(unique)
    return f"{', '.join(unique[:limit])} and {len(unique) - limit:,} more"


def _in_yaml(text: str) -> str:
    return text if _PLAIN_IN_YAML.fullmatch(text) else json.dumps(text, ensure_ascii=False)


def flags_line(keys: dict[str, Any]) -> str:
    """Returns the flags that set these keys under `data`, quoted for a shell."""
    flags = []
    for name, value in keys.items():
        if isinstance(value, list):
            text = f"[{', '.join(map(_in_yaml, value))}]"
        else:
            text = flag_text(f"data.{name}", value)
        separator = "=" if text.startswith("-") else " "
        flags.append(f"--data.{name}{separator}{shlex.quote(text)}")
    return " ".join(flags)


def stop_with_choices(
    problem: str, sample: Any, choices: Iterable[Choice], first_shown: Iterable[str] = ()
) -> BadData:
    """Returns the error. It shows only some fields of `sample`, and prefers `first_shown`."""
    fields = sample if isinstance(sample, dict) else {"messages": sample}
    shown = list(dict.fromkeys([*(name for name in first_shown if name in fields), *fields]))
    lines = [problem]
    for name, value in fields.items():
        if name in shown[:_FIELDS_SHOWN]:
            lines.append(f"  {brief(name, 60)}: {brief(value, 120)}")
    lines.append("Say what you mean, by adding one of these lines of flags (or config keys):")
    for choice in choices:
        lines += [f"  {choice.purpose}:", f"    {flags_line(choice.keys)}"]
    lines.append(
        "data.prompt, data.completion and data.system take any text with {column} in it, and "
        "data.map takes a Python function for anything else."
    )
    return BadData("\n".join(lines))
