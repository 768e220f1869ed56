"""Keeps the config's secrets out of files and logs."""

import re
from typing import Any

from simple_parsing.helpers.serialization import to_dict

from finetune.config.schema import Config
from finetune.io.stores import without_credentials

_STARTS_WITH_URL = re.compile(r"([^\s,]*,\s*)*[\w+:]+://")
_SOURCE_KEYS = ("data", "instruct_data", "eval_data", "eval_instruct_data")
# The other keys that may hold a URL. `path` is that of an entry in a list of sources.
_URL_KEYS = (
    "model_id_or_path",
    "run_dir",
    "chat_template",
    "init_from",
    "mirror",
    "teacher",
    "tracking_uri",
    "map",
    "path",
)
_SECTIONS = ("data", "objective", "mlflow")  # that have such keys
_WEIGHT = re.compile(r":\s*[\d.]+(e-?\d+)?\s*$")
_IN_A_QUERY = re.compile(r"://.*\?.*=")
_IN_A_LOGIN = re.compile(r"://[^/]*:[^/]*$")


def public_dict(config: Config) -> dict[str, Any]:
    """Returns the config without its secrets, to be saved or shown."""
    return public_values(to_dict(config))


def public_values(keys: Any) -> Any:
    """Drops logins and signatures from the keys that hold URLs. Any other text stays as it is.

    `keys` is a config or one of its sections, or else the value of a key that holds URLs.
    """
    if isinstance(keys, dict):
        return {name: _public_value(name, value) for name, value in keys.items()}
    if isinstance(keys, list):
        return [public_values(value) for value in keys]
    if isinstance(keys, str) and _STARTS_WITH_URL.match(keys):
        return without_credentials(keys)
    return keys


def _public_value(name: Any, value: Any) -> Any:
    """Drops one key's secrets. Sources are split first, since a query would swallow the rest."""
    if name in _SOURCE_KEYS and isinstance(value, str):
        return ",".join(map(_public_source, comma_parts(value)))
    if name in _SOURCE_KEYS and isinstance(value, list):
        return [
            _public_source(item) if isinstance(item, str) else public_values(item) for item in value
        ]
    return public_values(value) if name in (*_URL_KEYS, *_SECTIONS) else value


def _public_source(text: str) -> str:
    end = weight.start() if (weight := _WEIGHT.search(text)) else len(text)
    return without_credentials(text[:end]) + text[end:]


def comma_parts(text: str) -> list[str]:
    """Splits a string of sources at its commas, except those within a URL's login or query."""
    first, *others = text.split(",")
    parts = [first]
    for number, part in enumerate(others):
        rest = ",".join(others[number:]).partition("://")[0]
        is_in_query = _IN_A_QUERY.search(parts[-1]) and "=" in rest
        is_in_login = _IN_A_LOGIN.search(parts[-1]) and "@" in rest.partition("/")[0]
        if (is_in_query and not _WEIGHT.search(parts[-1])) or is_in_login:
            parts[-1] += f",{part}"
        else:
            parts.append(part)
    return parts


def quotable(text: str) -> str:
    """Returns mistyped text, such as `key:SECRET`, without what could be a secret."""
    before_value = re.sub(r"(?s)([:=]).+", r"\1...", text)
    return re.sub(r"\w{32,}", "...", before_value)
