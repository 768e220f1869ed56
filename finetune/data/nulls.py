"""Arrow gives each object its siblings' fields, as nulls, and exported JSON keeps them."""

from typing import Any

_NULL_IN_A_SCHEMA = ("default", "const", "example", "examples")


def without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: without_nulls(item) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_nulls(item) for item in value]
    return value


def _has_null(value: Any, allowed: tuple[str, ...] = ()) -> bool:
    if isinstance(value, list):
        return any(_has_null(item, allowed) for item in value)
    if isinstance(value, dict):
        for name, item in value.items():
            if name in allowed or isinstance(item, str):
                continue
            if item is None or _has_null(item, allowed):
                return True
    return False


def turns_are_filled_in(turns: list[Any]) -> bool:
    """Then even the opening turn has the fields of a call, and all turns have the same ones."""
    if not turns or not isinstance(turns[0], dict) or not _has_null(turns[0]):
        return False
    return all(isinstance(turn, dict) and turn.keys() == turns[0].keys() for turn in turns)


def schema_is_filled_in(schema: Any) -> bool:
    """Then it has a null where JSON Schema allows none."""
    return _has_null(schema, _NULL_IN_A_SCHEMA)
