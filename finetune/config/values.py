"""The types of the config's values: how each may be written, for pydantic to validate.

They are strict, because pydantic would otherwise take `true` for 1 and 1 for `true`.
"""

import json
import re
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import AfterValidator, AllowInfNan, BeforeValidator, Field, Strict, ValidationInfo
from pydantic_core import PydanticCustomError, PydanticUseDefault

from finetune.io.files import expand_path

_NUL_OR_SURROGATE = re.compile("[\0\ud800-\udfff]")
_DECIMAL = re.compile(r"[-+]?\d+(\.\d*)?([eE][-+]?\d{1,2})?")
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
    return value.strip().lower() if isinstance(value, str) else value


def as_switch(value: Any) -> Any:
    """Reads a quoted "true" or "false" as a boolean. A template would take "false" for true."""
    if isinstance(value, str):
        return {"true": True, "false": False}.get(_lower_case(value), value)
    return value


def _number(value: Any) -> float:
    """Converts text too, since YAML reads 1e-4 as text."""
    if isinstance(value, bool):
        raise ValueError("not a number")
    try:
        return float(value)
    except (TypeError, OverflowError) as error:
        raise ValueError("not a number") from error


def _integer(value: Any) -> Any:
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
    """Expands ~ and $NAME, except in the Jinja text or URL that some keys also take."""
    if "{%" in text or "://" in text:
        return text
    return expand_path(text, str(info.field_name))


def _variable(value: Any) -> Any:
    """Refuses a template variable that run.json could not store."""
    try:
        json.dumps(value)
    except TypeError:
        raise PydanticCustomError("not_json", "not JSON") from None
    return as_switch(value)


def _processor_setting(value: Any) -> Any:
    """Reads switches and numbers at any depth. YAML reads 1e6 as text, and pixels are whole."""
    if isinstance(value, dict):
        return {name: _processor_setting(each) for name, each in _variable(value).items()}
    if isinstance(value, list):
        return [_processor_setting(each) for each in value]
    if isinstance(value, str) and _DECIMAL.fullmatch(value.strip()):
        number = float(value)
        return int(number) if number.is_integer() else number
    return _variable(value)


def _label(value: Any) -> Any:
    """Converts what JSON has no type for, such as a date, to text."""
    return json.loads(json.dumps(value, default=str))


def _default_if_empty(value: Any) -> Any:
    if value is None:
        raise PydanticUseDefault
    return value


def _listed(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return [value] if isinstance(value, int | float) else value


AnyCase = BeforeValidator(_lower_case)
OneOrMore = BeforeValidator(_listed)
EmptyIsDefault = BeforeValidator(_default_if_empty)

Auto = Annotated[Literal["auto"], AnyCase]
Switch = Annotated[bool, Strict(), BeforeValidator(as_switch)]
Whole = Annotated[int, Strict(), BeforeValidator(_integer)]
Count = Annotated[Whole, Field(ge=1)]
StepChoice = Annotated[Literal["best", "last"], AnyCase] | Count
Number = Annotated[float, AllowInfNan(False), BeforeValidator(_number)]
NumberOrInfinity = Annotated[float, BeforeValidator(_number)]
Text = Annotated[str, Strict(), BeforeValidator(_text)]
PathText = Annotated[Text, AfterValidator(_path)]
Verbatim = Annotated[str, Strict()]
Texts = Annotated[list[Verbatim], Strict()]
Variables = dict[Verbatim, Annotated[Any, BeforeValidator(_variable)]]
ProcessorSettings = dict[Verbatim, Annotated[Any, BeforeValidator(_processor_setting)]]
Labels = dict[Verbatim, Annotated[Any, BeforeValidator(_label)]]


def alternatives(kind: Any) -> list[Any]:
    """Returns the plain types that a key accepts, without their validators."""
    origin = get_origin(kind)
    if origin is Annotated:
        return alternatives(get_args(kind)[0])
    if origin in (Union, UnionType):
        return [plain for member in get_args(kind) for plain in alternatives(member)]
    if origin in (list, dict):
        return [origin]
    return [kind]


def describe(kind: Any) -> str:
    """Returns what a key accepts, in words."""
    words: list[str] = []
    for plain in alternatives(kind):
        if get_origin(plain) is Literal:
            words.extend(get_args(plain))
        else:
            words.append(_DESCRIPTIONS[plain])
    return " or ".join(words)
