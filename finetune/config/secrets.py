"""Keeps the config's secrets out of files and logs."""

import re
from typing import Any

from finetune.config.schema import Config


def public_dict(config: Config) -> dict[str, Any]:
    """The config without its secrets, to be saved or shown."""
    content = config.to_dict()
    if config.mlflow.tracking_uri:
        content["mlflow"]["tracking_uri"] = without_credentials(config.mlflow.tracking_uri)
    return content


def without_credentials(text: str) -> str:
    return re.sub(r"(://\S*?)\?\S*", r"\1", re.sub(r"://\S*@", "://", text))
