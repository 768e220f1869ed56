"""Reads JSON Lines, pretty-printed objects and arrays, which it tells apart by their content."""

import json
import re
from typing import IO

from finetune.data.formats.rows import FileError, Gap, Rows, bounded_lines
from finetune.data.records.messages import role_in
from finetune.data.records.prompt_completion import TURNS
from finetune.data.values import DECODER, MAX_RECORD, TOO_DEEP, TOO_LARGE, clean_name
from finetune.tokenizer.conversation import RecordError

BLOCK = 2**20  # characters read at once
_OPENING_LINES = 200
# A parse that fails this near the end of the buffer may only need more text.
_NEAR_THE_END = 16
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
_BEFORE_FIRST_OBJECT = re.compile(r"\s*\[\s*(?=\{)")


def read_json(file: IO[str]) -> Rows:
    opening = file.read(4 * BLOCK)
    file.seek(0)
    lines = opening.split("\n", _OPENING_LINES)[:_OPENING_LINES]
    filled = [line.rstrip()[:BLOCK] for line in lines if line.strip()]
    first, second, *_ = [*filled, "", ""]
    if _opens_a_list_of_messages(opening):  # then a list is a record, and not a list of them
        if first.rstrip(",").endswith("]"):
            return _json_lines(file)
        return _values(file, unpack_arrays=False)
    is_array = first.lstrip().startswith("[")
    if is_array or _object_spans_lines(first, second):
        return _values(file)
    return _json_lines(file)


def _opens_a_list_of_messages(opening: str) -> bool:
    bracket = _BEFORE_FIRST_OBJECT.match(opening)
    if not bracket:
        return False
    try:
        value, _ = DECODER.raw_decode(opening, bracket.end())
    except (ValueError, RecursionError):
        return False
    return role_in(value, {}) is not None and set(map(clean_name, value)).isdisjoint(TURNS)


def _object_spans_lines(first: str, second: str) -> bool:
    if not first.lstrip().startswith("{") or not second:
        return False
    if second.lstrip("\ufeff").startswith("{"):
        return False
    try:
        return not isinstance(json.loads(first.rstrip(",")), dict)
    except (ValueError, RecursionError):
        # A broken line followed by an indented object is still JSON Lines.
        return not second.lstrip().startswith("{") or first.endswith("[")


def _json_lines(file: IO[str]) -> Rows:
    for number, line in enumerate(bounded_lines(file), 1):
        text = line.strip().lstrip("\ufeff").rstrip(",\x1a")
        if len(line) > MAX_RECORD + 1:
            yield number, RecordError(TOO_LARGE)
        elif text:
            yield number, text


def _values(file: IO[str], unpack_arrays: bool = True) -> Rows:
    """Yields objects that span lines, alone or in arrays. A broken one ends the file."""
    buffer = ""
    start = 0
    line = 1
    in_array = False
    file_ended = False
    blank = Gap()
    while True:
        between = _BETWEEN_VALUES.match(buffer, start)
        assert between
        line_ends = between[0].count("\n")
        if between.end() == len(buffer):
            blank.add(line, line_ends, len(between[0]))
        line += line_ends
        start = between.end()

        bracket = "]" if in_array else "["
        if unpack_arrays and buffer.startswith(bracket, start):
            in_array = not in_array
            start += 1
            continue

        try:
            _, stop = DECODER.raw_decode(buffer, start)
        except RecursionError:
            raise FileError(line, TOO_DEEP) from None
        except ValueError as error:
            failed_at = getattr(error, "pos", start)
            unparsed = len(buffer) - start
            is_cut_off = failed_at > len(buffer) - _NEAR_THE_END or "Unterminated" in str(error)
            needs_more = is_cut_off and not file_ended
            if needs_more and unparsed <= MAX_RECORD:
                more = file.read(max(BLOCK, unparsed))
                file_ended = not more
                buffer = buffer[start:] + more
                start = 0
                continue
            if not unparsed and not in_array:
                return
            line += buffer.count("\n", start, failed_at)
            if needs_more:
                raise FileError(line, TOO_LARGE) from None
            detail = getattr(error, "msg", "a number is too long")
            if not unparsed:
                detail = "the array never ends"
            raise FileError(line, f"the JSON is broken or cut off ({detail}). Fix it") from None

        text = buffer[start:stop]
        yield line, RecordError(TOO_LARGE) if len(text) > MAX_RECORD else text
        line += text.count("\n")
        start = stop
