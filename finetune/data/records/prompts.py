"""Reads a record as a prompt, for an objective that samples its own answers."""

import re
import shlex
from dataclasses import dataclass, replace
from typing import Any

from finetune.config.sections import TEXT_METRICS, ObjectiveConfig
from finetune.data.fields import RECORD, LeftOut, ReadState
from finetune.data.records.forms import PLACEHOLDER_ANSWER, read_record
from finetune.data.records.messages import take_mask
from finetune.data.records.prompt_completion import ALL_PROMPTS, REFERENCES, TURNS
from finetune.data.values import Fields, clean_name, fields_of, json_text
from finetune.io.user_functions import is_function
from finetune.tokenizer.conversation import (
    Conversation,
    Message,
    RecordError,
    SetupError,
    reasoning_and_answer,
)

_NEEDS_NO_ANSWER = ("valid_json",)
_BARE_ANSWERS = ("answer", "ground_truth")
_AN_ANSWER = re.compile(
    "|".join(REFERENCES) + "|label|reference|target|(final|expected|correct|gold)(_answer)?"
)


@dataclass(frozen=True)
class PromptForm:
    """What the objective needs of each record."""

    needs_answers: bool  # a built-in reward compares with them
    compares_calls: bool  # and with no text
    passes_columns: bool  # to a function of the user's, so none goes unused
    has_tools: bool  # so the model makes its own calls
    has_environment: bool  # which may write all of the prompt

    @staticmethod
    def of(objective: ObjectiveConfig) -> "PromptForm | None":
        if not objective.generates:
            return None
        comparing = {name for name in objective.rewards if not is_function(name)}
        comparing.difference_update(_NEEDS_NO_ANSWER)
        has_environment = bool(objective.environment)
        return PromptForm(
            needs_answers=bool(comparing),
            compares_calls=bool(comparing) and comparing.isdisjoint(TEXT_METRICS),
            passes_columns=has_environment or any(map(is_function, objective.rewards)),
            has_tools=objective.has_tools,
            has_environment=has_environment,
        )


def read_prompt(record: Any, state: ReadState, form: PromptForm) -> Conversation:
    """Returns the prompt and then one answer, which is `trained` if it is the record's own.

    The columns of answers are taken out before the rest is read, so that none reaches the prompt.
    """
    reference = None
    if isinstance(record, dict):
        fields = fields_of(record, "the record")
        if take_mask(fields, RECORD, "the record", state) is False:
            raise _unwanted(state)
        if form.needs_answers and "completion" not in state.columns:
            _require_one_reference(fields, state)
        reference, taken = _take_reference(fields, state)
        record = {name: value for name, value in record.items() if clean_name(name) not in taken}
        if form.has_environment:
            record = _with_a_prompt(record, fields, state)
    content = read_record(record, state)
    if isinstance(content, str):
        raise RecordError(
            "this is plain text, and the objective answers prompts. "
            "Name the prompt's field with data.columns.prompt"
        )
    asked, answers = _split(content, state, form)
    if reference is not None:
        try:
            answers = _answers_in(reference, content, state)
        except RecordError:  # A function may yet understand it, as it does a list of tests.
            if form.needs_answers:
                raise
    if form.needs_answers and not answers:
        raise RecordError(
            "there is a prompt, but no answer for a built-in reward to compare with. Fill it in, "
            "name its field with data.columns.completion, or give a function as the reward"
        )
    calls = [answer for answer in answers if answer.calls and form.compares_calls]
    own = calls[:1] or answers[-1:]
    answer = replace(own[0], trained=True) if own else Message("assistant", PLACEHOLDER_ANSWER)
    return replace(content, messages=[*(replace(turn, trained=False) for turn in asked), answer])


def _unwanted(state: ReadState) -> LeftOut:
    state.notes.add("targetless")
    return LeftOut("it is marked as not to be trained")


def _require_one_reference(fields: Fields, state: ReadState) -> None:
    """Refuses a record whose columns disagree about the answer, unless their names settle it."""
    used = set(map(clean_name, state.columns.values()))
    names = [name for name in fields if _AN_ANSWER.fullmatch(name) and fields.has(name)]
    names = [name for name in names if name not in used]
    if any(name in _BARE_ANSWERS for name in names):  # which outrank a worked or an earlier one
        names = [name for name in names if name in _BARE_ANSWERS or name not in REFERENCES]
    if len({str(fields[name]).strip() for name in names}) > 1:
        written = [fields.as_written(name) for name in names]
        raise SetupError(
            f"{' and '.join(written)} could each be the answer that the reward compares with. "
            f"Name it, as with --data.columns.completion {shlex.quote(written[-1])}"
        )


def _take_reference(fields: Fields, state: ReadState) -> tuple[Any, set[str]]:
    """Returns the value of the record's answer column, and the names of all such columns."""
    others = {clean_name(name) for ours, name in state.columns.items() if ours != "completion"}
    names = [name for name in REFERENCES if name not in others]
    chosen = [clean_name(state.columns["completion"])] if "completion" in state.columns else names
    name = next((name for name in chosen if fields.has(name)), None)
    reference = fields.pop(name) if name else None
    state.set_aside(fields, [name for name in names if name in fields])
    return reference, {*names, *chosen} - others


def _with_a_prompt(record: dict[str, Any], fields: Fields, state: ReadState) -> dict[str, Any]:
    """Gives an empty prompt to a record that has none, for an environment to fill."""
    named = [clean_name(state.columns.get(ours, ours)) for ours in ("prompt", "messages")]
    names = (*ALL_PROMPTS, *TURNS, *named)
    if fields.has(*names):
        return record
    kept = {name: value for name, value in record.items() if clean_name(name) not in names}
    return kept | {"prompt": [{"role": "user", "content": ""}]}


def _split(
    content: Conversation, state: ReadState, form: PromptForm
) -> tuple[list[Message], list[Message]]:
    """Returns the messages of the prompt, and those of the answer that it may end in."""
    messages = content.messages
    if not messages[-1].trained:
        if messages[-1].content == PLACEHOLDER_ANSWER:
            return messages[:-1], []
        if not content.is_prompt_completion:
            raise _unwanted(state)
        raise RecordError(
            "the prompt ends with an assistant's message, which would be left out. Remove it"
        )
    # A tool's result may give the answer away, so it is context only if the model can't get it.
    roles = ("assistant", "tool") if form.has_tools or form.compares_calls else ("assistant",)
    end = len(messages)
    while end > 1 and messages[end - 1].role in roles:
        end -= 1
    return messages[:end], messages[end:]


def _answers_in(reference: Any, asked: Conversation, state: ReadState) -> list[Message]:
    """Returns the messages that the value of an answer column stands for."""
    if isinstance(reference, float) and reference.is_integer():  # as a table may store 4
        reference = int(reference)
    elif isinstance(reference, list) and all(isinstance(x, int | float | list) for x in reference):
        reference = json_text(reference, "the answer")
    record = {"prompt": PLACEHOLDER_ANSWER, "completion": reference, "tools": asked.tools}
    columns = {ours: name for ours, name in state.columns.items() if ours in ("role", "content")}
    alone = replace(state, columns=columns, asks=False, default_system="")
    content = read_record(record, alone)
    assert isinstance(content, Conversation)
    return content.messages[1:]


def asked_in(conversation: Conversation) -> Conversation:
    """Returns the prompt alone, of what `read_prompt` returned."""
    return replace(conversation, messages=conversation.messages[:-1])


def with_bare_answer(conversation: Conversation, is_real: bool = True) -> Conversation:
    """Returns it with the answer's reasoning dropped, as no reward compares that, or all of it."""
    *asked, answer = conversation.messages
    if not is_real:
        answer = Message("assistant", PLACEHOLDER_ANSWER)
    _, text = reasoning_and_answer(answer.content)
    bare = replace(answer, content=text, reasoning="", trained=True)
    return replace(conversation, messages=[*asked, bare])
