"""Turns pydantic's findings into one sentence that names the key and the remedy."""

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from finetune.config.schema import keys
from finetune.config.secrets import quotable
from finetune.config.values import alternatives, describe
from finetune.errors import brief, nearest

_KINDS = dict(keys())
_MAY_HOLD_A_SECRET = ("wandb", "wandb.key", "mlflow.tracking_uri")
_SPACE_ADVICE = "Put a space after the colon."
_BOUNDS = {
    "greater_than_equal": "at least {ge}",
    "less_than_equal": "at most {le}",
    "greater_than": "above {gt}",
    "finite_number": "finite",
}


def first_mistake(error: ValidationError) -> str:
    findings = error.errors()
    first = findings[0]
    path = _path(first)
    if first["type"] in ("unexpected_keyword_argument", "invalid_key"):
        return f"{path} is not a config key. {_suggestion(first)}"
    if path not in _KINDS:
        message = f"{path or 'The config'} should hold `key: value` lines{_instead_of(first)}."
        if isinstance(first["input"], str) and ":" in first["input"]:
            message += f" {_SPACE_ADVICE}"
        return message
    is_collection = alternatives(_KINDS[path])[0] in (list, dict)
    if is_collection and first["type"] in ("string_type", "string_unicode"):
        return f"{path} should hold only text{_instead_of(first)}. Put each entry in quotes."
    if first["type"] == "not_json":
        return f"{path} should hold only values that JSON can write."
    # A key that accepts several types has a finding for each. A broken bound says the most.
    for finding in findings:
        if _path(finding) == path and finding["type"] in _BOUNDS:
            rule = _BOUNDS[finding["type"]].format(**finding.get("ctx", {}))
            return f"{path} should be {rule}{_instead_of(finding)}."
    return f"{path} should be {describe(_KINDS[path])}{_instead_of(first)}."


def _path(finding: ErrorDetails) -> str:
    """The dotted key, without the union member or list index that pydantic adds to it."""
    names = []
    for name in finding["loc"]:
        names.append(brief(quotable(str(name)), 60))
        if ".".join(names) in _KINDS:
            break
    return ".".join(names)


def _instead_of(finding: ErrorDetails) -> str:
    if _path(finding) in _MAY_HOLD_A_SECRET:
        return ""
    value = finding["input"]
    if isinstance(value, list | tuple | dict | set):  # it may be long, or hold a secret
        return f", not a {type(value).__name__}"
    if isinstance(value, str):
        value = quotable(value)
    return f", not {brief(repr(value), 60)}"


def _suggestion(finding: ErrorDetails) -> str:
    path = _path(finding)
    if path in _KINDS:
        return "In a file, write it as nested keys."
    if ":" in path:
        return "A file needs a space after the colon, and a flag a space in place of it."
    for key in _KINDS:
        if key.split(".")[-1] == path.split(".")[-1]:
            return f"Did you mean {key}?"
    prefix = "".join(f"{section}." for section in finding["loc"][:-1])
    siblings = []
    for key in _KINDS:
        if key.startswith(prefix):
            siblings.append(prefix + key.removeprefix(prefix).split(".")[0])
    return nearest(path, dict.fromkeys(siblings))
