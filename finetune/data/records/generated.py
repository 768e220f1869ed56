"""The rows of `generate --input`: each is a record, with the fields of a new answer added.

Such a row trains that answer alone. Its record gives only the prompt, as it did to the model.
A row lists its record's fields, so that one which the user adds later is never passed over unseen.
"""

import re
from dataclasses import replace
from typing import Any

from finetune.data.dialects.content import calls_in
from finetune.data.fields import MASKS, MESSAGE, RECORD, LeftOut, ReadState
from finetune.data.records.forms import as_record, read_record
from finetune.data.records.messages import REASONING, messages_in, role_in, take_mask
from finetune.data.records.prompt_completion import (
    ALL_ANSWERS,
    OTHER_PROMPTS,
    REFERENCES,
    TURNS,
    named_as_answers,
)
from finetune.data.values import (
    Fields,
    clean_name,
    fields_of,
    list_of,
    parse_cell,
    text_of,
    with_data_urls,
)
from finetune.tokenizer import probes
from finetune.tokenizer.codec import Codec
from finetune.tokenizer.conversation import (
    CLOSE,
    OPEN,
    Conversation,
    Message,
    RecordError,
    checked,
    ignoring,
    inline_reasoning,
)
from finetune.tokenizer.parsing import frame_of, written_answer

# The prompt as a record of its own, where the row's other fields would not give it back.
ORIGIN = "generated_from"
_TAGS = "reasoning_tags"  # where the model's chat format has no place for reasoning
# The clean names of the record's own fields. They are one text, which every kind of table keeps.
OWN_FIELDS = "fields_before_generation"
_ADDED = {
    *("completion", "reasoning", "tool_calls", "finish_reason", "predicted_label", "confidence"),
    *(ORIGIN, OWN_FIELDS, _TAGS),
}
_AROUND_REASONING = re.compile(rf"(\s*(?:{OPEN})?\s*).*?(\s*{CLOSE}\s*)", re.DOTALL)
_CALLING = Message("assistant", calls=[probes.CALL])


def answer_fields(codec: Codec, asked: Conversation, answer: Message, text: str) -> dict[str, Any]:
    """Returns a row's fields for the `answer` that was parsed from `text`."""
    if answer.typed and written_answer(codec, _CALLING, asked.template_kwargs) is None:
        answer = replace(answer.typed, reasoning=answer.reasoning)  # its calls train only as text
    fields: dict[str, Any] = {
        "completion": answer.content,
        "reasoning": answer.reasoning,
        "tool_calls": [call.as_openai(text_arguments=True) for call in answer.calls],
    }
    is_inline = inline_reasoning(Message("assistant", text)) is not None
    tags = _AROUND_REASONING.match(text.removeprefix(frame_of(codec)[0])) if is_inline else None
    if tags and written_answer(codec, probes.REASONED, asked.template_kwargs) is None:
        fields[_TAGS] = list(tags.groups())
    return fields


def text_fields(text: str) -> dict[str, Any]:
    """Returns a row's fields for the continuation of a plain text, which is not parsed."""
    return {"completion": text, "reasoning": "", "tool_calls": []}


def origin_of(asked: Conversation | str) -> dict[str, Any]:
    """Returns a prompt as the record that a row holds under ORIGIN."""
    if isinstance(asked, str):
        return as_record(asked)
    messages = [replace(message, trained=False) for message in asked.messages]
    record = as_record(replace(asked, messages=messages))
    if asked.is_prompt_completion:
        record["prompt"] = record.pop("messages")
    return record


def row_of(record: Any, added: dict[str, Any]) -> dict[str, Any]:
    """Returns the record with fields added. Its own that could be taken for those are renamed."""
    row = with_data_urls(record if isinstance(record, dict) else {"messages": record})
    row.pop(OWN_FIELDS, None)
    for key in [key for key in row if clean_name(key) in (*added, _TAGS)]:
        name = "reference" if clean_name(key) == "completion" else clean_name(key)
        while name in added or name in map(clean_name, [*row, key]):
            name = f"original_{name}"
        row[name] = row.pop(key)
    return row | added | {OWN_FIELDS: " ".join(map(clean_name, row))}


def is_generated(record: Any) -> bool:
    """Says whether it is such a row. A table that mixes them with others pads those with blanks."""
    names = record.get(OWN_FIELDS) if isinstance(record, dict) else None
    return isinstance(names, str) and bool(names)


def without_answer(row: dict[str, Any], state: ReadState) -> dict[str, Any]:
    """Returns a row for which the user chose another answer. `completion` stays, to be reported."""
    dropped = _ADDED - {"completion", *map(clean_name, state.columns.values())}
    return {name: value for name, value in row.items() if name not in dropped}


def as_prompt(row: dict[str, Any], state: ReadState) -> dict[str, Any]:
    """Returns the row's prompt with its record's own answer, or else the new one if it ended."""
    fields = fields_of(row, "the record")
    record = _prompt_record(fields, state) | {"completion": None}
    own = {*REFERENCES, clean_name(state.columns.get("completion", ""))} - {"completion"}
    record |= {fields.as_written(name): fields[name] for name in fields if name in own | set(MASKS)}
    turns = messages_in(next(filter(None, map(fields.get, TURNS)), None), "messages", state.columns)
    is_finished = fields.get("finish_reason") not in ("length", "malformed")
    if state.columns.get("completion") == "completion":
        record["completion"] = fields.get("completion")
    elif turns and role_in(turns[-1], state.columns) == "assistant":
        record["completion"] = turns[-1:]
    elif fields.has("reference"):  # as `row_of` renames the record's completion
        record["completion"] = fields["reference"]
    elif is_finished and not fields.has(*own):
        answer = _answer(fields, state)
        record["completion"] = [answer.as_openai()] if answer.content or answer.calls else None
    return record


def read_row(row: dict[str, Any], state: ReadState) -> Conversation | str:
    """Returns the row's prompt with its new answer. Raises LeftOut if that is unfinished."""
    columns = state.columns
    fields = fields_of(row, "the record")
    other = columns.get("completion", "completion")
    has_other_answer = clean_name(other) != "completion"
    if has_other_answer and not (state.asks or "completion" in state.ignored):
        is_template = other == "data.completion"
        if "completion" in fields and "completion" not in map(clean_name, columns.values()):
            key = "completion null" if is_template else "columns.completion completion"
            raise RecordError(
                f"this row of `generate` has a new answer, but {other} is named as the answer. "
                f"To use the new one, add --data.{key} to the command. "
                f"To use {other}, add {ignoring(state.ignored, 'completion')} instead"
            )
        if is_template:  # which has taken the new answer
            _require_finished(fields, state, is_empty=False)
    if has_other_answer or "text" in columns or "completion" in state.ignored:
        return read_record(without_answer(row, state), state)
    asking = replace(state, asks=True)  # It shares the sets in which fields and notes are noted.
    asked = read_record(_prompt_record(fields, state), asking)
    if state.asks:
        return asked

    answer = _answer(fields, state)
    _require_finished(fields, state, is_empty=not (answer.content.strip() or answer.calls))
    if take_mask(fields, RECORD, "the record", state) is False:
        state.notes.add("targetless")
        raise LeftOut("it is marked as not to be trained")
    if isinstance(asked, str):
        return asked + answer.content
    context = [replace(message, trained=False) for message in asked.messages[:-1]]
    messages = checked([*context, answer], asked.tools).messages
    return replace(asked, messages=messages, reasoning_field="reasoning")


def _require_finished(fields: Fields, state: ReadState, is_empty: bool) -> None:
    if is_empty or fields.get("finish_reason") in ("length", "malformed"):
        state.notes.add("unfinished")
        raise LeftOut("its answer is cut off, malformed or empty")


def _prompt_record(row: Fields, state: ReadState) -> dict[str, Any]:
    """Returns the row without its new answer, and without any earlier one in a field."""
    named = {clean_name(name) for ours, name in state.columns.items() if ours != "completion"}
    own = set(row[OWN_FIELDS].split(" "))
    answers = {*ALL_ANSWERS, *REASONING, "answers"}
    origin: dict[str, Any] = {}
    if row.has(ORIGIN) and state.columns.keys().isdisjoint(("prompt", "messages")):
        value = row[ORIGIN]
        origin = fields_of(parse_cell(value, ORIGIN) if isinstance(value, str) else value, ORIGIN)
        replaced = own
        named.discard(clean_name(state.columns.get("images", "")))  # the origin has its images
    else:
        earlier = {*_ADDED, *answers, *named_as_answers(own), "reference"}
        replaced = {name for name in own if re.sub("^(original_)+", "", name) in earlier}
    dropped = {*_ADDED, *MASKS, *replaced} - named
    fields = Fields({name: value for name, value in row.items() if name not in dropped})
    fields.written = row.written
    state.set_aside(fields, {*answers, *origin} - named)  # The user has added these.
    record = {fields.as_written(name): value for name, value in fields.items()} | origin
    if not origin and fields.has(*OTHER_PROMPTS) and not fields.has(*TURNS):
        record["completion"] = probes.ANSWER  # only beside an answer is such a field the prompt
    return record


def _answer(fields: Fields, state: ReadState) -> Message:
    content = text_of(fields.get("completion"), "the completion")
    reasoning = text_of(fields.get("reasoning"), "the reasoning")
    tags = list_of(fields.get(_TAGS), _TAGS)
    if state.ignores(MESSAGE, "reasoning"):
        reasoning, tags = "", []
    calls = calls_in(fields.get("tool_calls"), state)
    if tags and (content.strip() or calls):
        if len(tags) != 2:
            raise RecordError(f"{_TAGS} should be the text before the reasoning, and that after it")
        opening, closing = (text_of(tag, _TAGS) for tag in tags)
        content, reasoning = opening + reasoning + closing + content, ""
    return Message("assistant", content, calls, reasoning=reasoning, trained=True)
