"""Keeps the config's secrets out of files and logs."""

import re
from typing import Any

from simple_parsing.helpers.serialization import to_dict

from finetune.config.schema import Config
from finetune.stores import without_credentials

_STARTS_WITH_URL = re.compile(r"([^\s,]*,\s*)*[\w+:]+://")


def public_dict(config: Config) -> dict[str, Any]:
    """The config without its secrets, to be saved or shown."""
    return public_values(to_dict(config))


def public_values(keys: Any) -> Any:
    """With no login or signature left in any key that is a URL, or a list of them."""
    if isinstance(keys, dict):
        return {name: public_values(value) for name, value in keys.items()}
    if isinstance(keys, list):
        return [public_values(value) for value in keys]
    if isinstance(keys, str) and _STARTS_WITH_URL.match(keys):
        return without_credentials(keys)
    return keys


def quotable(text: str) -> str:
    """Of text that was mistyped, as `key:SECRET` is, only what can't be a secret."""
    before_value = re.sub(r"(?s)([:=]).+", r"\1...", text)
    return re.sub(r"\w{32,}", "...", before_value)
