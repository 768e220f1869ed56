"""Checks the variables that a user passes to a chat template."""

import re
from collections.abc import Iterable
from typing import Any

from finetune.errors import brief

_RESERVED = ("messages", "tools", "add_generation_prompt", "strftime_now")


def reserved_name_problem(kwargs: dict[str, Any]) -> str | None:
    for name in _RESERVED:
        if name in kwargs:
            return f"chat_template_kwargs can't set {name}, which is set for each turn. Remove it"
    return None


def names_in(sources: Iterable[str]) -> set[str]:
    """Every name that the templates could read."""
    return {name for source in sources for name in re.findall(r"\w+", source)}


def unread_warning(kwargs: dict[str, Any], readable: set[str]) -> str | None:
    unread = [str(name) for name in kwargs if name not in readable]
    if not unread:
        return None
    return (
        f"chat_template_kwargs sets {brief(', '.join(unread))}, which this model's chat format "
        "doesn't read. Check the spelling, or remove it."
    )
