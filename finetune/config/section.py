"""What every section of the config has in common."""

from typing import Any

from pydantic import ConfigDict, model_validator

NEVER_SAVED = {"to_dict": False}  # a field's metadata


class Section:
    __pydantic_config__ = ConfigDict(extra="forbid", hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _read_empty(cls, entries: Any) -> Any:
        if entries is None:
            return {}
        return entries
