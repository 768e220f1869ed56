"""Keeps the config's secrets out of files and logs."""

import re
from typing import Any

from simple_parsing.helpers.serialization import to_dict

from finetune.config.schema import Config


def public_dict(config: Config) -> dict[str, Any]:
    """The config without its secrets, to be saved or shown."""
    content = to_dict(config)
    if config.mlflow.tracking_uri:
        content["mlflow"]["tracking_uri"] = without_credentials(config.mlflow.tracking_uri)
    return content


def quotable(text: str) -> str:
    """Of text that was mistyped, as `key:SECRET` is, only what can't be a secret."""
    before_value = re.sub(r"(?s)([:=]).+", r"\1...", text)
    return re.sub(r"\w{32,}", "...", before_value)


def without_credentials(text: str) -> str:
    """Drops the login and the query from each URL in `text`."""
    without_login = re.sub(r"://\S*@", "://", text)
    return re.sub(r"(://\S*?)\?\S*", r"\1", without_login)
