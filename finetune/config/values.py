"""The types of the config's values: how each may be spelled, for pydantic to validate.

They are strict, because pydantic would otherwise take `true` for 1 and 1 for `true`.
"""

import json
import os
import re
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import AfterValidator, AllowInfNan, BeforeValidator, Field, Strict, ValidationInfo
from pydantic_core import PydanticCustomError, PydanticUseDefault

from finetune.io.files import expand_path

_NUL_OR_SURROGATE = re.compile("[\0\ud800-\udfff]")
_DESCRIPTIONS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "a mapping of names",
    NoneType: "null",
}


def _lower_case(value: Any) -> Any:
    if isinstance(value, str):
        return value.strip().lower()
    return value


def as_switch(value: Any) -> Any:
    """A quoted "false" is false too. As text, a template would take it for true."""
    if isinstance(value, str):
        return {"true": True, "false": False}.get(_lower_case(value), value)
    return value


def _number(value: Any) -> float:
    """YAML reads 1e-4 as text."""
    if isinstance(value, bool):
        raise ValueError("not a number")
    try:
        return float(value)
    except (TypeError, OverflowError) as error:
        raise ValueError("not a number") from error


def _whole(value: Any) -> Any:
    number = _number(value)
    if isinstance(value, int) or not number.is_integer():
        return value
    return int(number)


def _text(value: Any) -> Any:
    if type(value) is int:
        return str(value)
    if isinstance(value, str) and _NUL_OR_SURROGATE.search(value):
        raise ValueError("not text")
    return value


def _path(text: str, info: ValidationInfo) -> str:
    """Some keys take Jinja text or a URL in place of a path, and there a $ is only a $."""
    if "{%" in text or "://" in text:
        return text
    return expand_path(text, str(info.field_name))


def _earlier_run_folder(path: str) -> str:
    """An earlier release read 2026_01_31 as a number, and its runs must still be found."""
    number = path.replace("_", "")
    if number.isdigit() and not os.path.exists(path) and os.path.exists(f"{number}/run.json"):
        return number
    return path


def _variable(value: Any) -> Any:
    """A run stores it as JSON."""
    try:
        json.dumps(value)
    except TypeError:
        raise PydanticCustomError("not_json", "not JSON") from None
    return as_switch(value)


def _label(value: Any) -> Any:
    """YAML reads 2026-01-31 as a date, which JSON has only as text."""
    return json.loads(json.dumps(value, default=str))


def _default_if_empty(value: Any) -> Any:
    if value is None:
        raise PydanticUseDefault
    return value


def _listed(value: Any) -> Any:
    return [own.strip() for own in value.split(",")] if isinstance(value, str) else value


AnyCase = BeforeValidator(_lower_case)
OneOrMore = BeforeValidator(_listed)
EmptyIsDefault = BeforeValidator(_default_if_empty)

Auto = Annotated[Literal["auto"], AnyCase]
Switch = Annotated[bool, Strict(), BeforeValidator(as_switch)]
Whole = Annotated[int, Strict(), BeforeValidator(_whole)]
Count = Annotated[Whole, Field(ge=1)]
StepChoice = Annotated[Literal["best", "last"], AnyCase] | Count
Number = Annotated[float, AllowInfNan(False), BeforeValidator(_number)]
NumberOrInfinity = Annotated[float, BeforeValidator(_number)]
Text = Annotated[str, Strict(), BeforeValidator(_text)]
PathText = Annotated[Text, AfterValidator(_path)]
RunPath = Annotated[PathText, AfterValidator(_earlier_run_folder)]
Verbatim = Annotated[str, Strict()]
Texts = Annotated[list[Verbatim], Strict()]
Variables = dict[Verbatim, Annotated[Any, BeforeValidator(_variable)]]
Labels = dict[Verbatim, Annotated[Any, BeforeValidator(_label)]]


def alternatives(kind: Any) -> list[Any]:
    """The plain types that a key accepts, without their validators."""
    origin = get_origin(kind)
    if origin is Annotated:
        return alternatives(get_args(kind)[0])
    if origin in (Union, UnionType):
        return [plain for member in get_args(kind) for plain in alternatives(member)]
    if origin in (list, dict):
        return [origin]
    return [kind]


def describe(kind: Any) -> str:
    """What a key accepts, in words."""
    words: list[str] = []
    for plain in alternatives(kind):
        if get_origin(plain) is Literal:
            words.extend(get_args(plain))
        else:
            words.append(_DESCRIPTIONS[plain])
    return " or ".join(words)
