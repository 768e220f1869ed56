"""Reads a record as a prompt, for an objective that samples its own answers."""

from dataclasses import dataclass, replace
from typing import Any

from finetune.config.sections import ObjectiveConfig
from finetune.data.fields import ReadState
from finetune.data.records.forms import PLACEHOLDER_ANSWER, read_record
from finetune.data.records.prompt_completion import ALL_ANSWERS, ALL_PROMPTS, TURNS
from finetune.data.values import clean_name
from finetune.io.user_functions import is_function
from finetune.tokenizer.conversation import (
    Conversation,
    Message,
    RecordError,
    reasoning_and_answer,
)

_NEEDS_NO_ANSWER = ("valid_json",)


@dataclass(frozen=True)
class PromptForm:
    """What the objective needs of each record."""

    needs_answers: bool  # a built-in reward compares with them
    passes_columns: bool  # to a function of the user's, so none goes unused
    has_environment: bool  # which may write all of the prompt

    @staticmethod
    def of(objective: ObjectiveConfig) -> "PromptForm | None":
        if not objective.generates:
            return None
        built_in = {name for name in objective.rewards if not is_function(name)}
        has_environment = bool(objective.environment)
        return PromptForm(
            needs_answers=bool(built_in.difference(_NEEDS_NO_ANSWER)),
            passes_columns=has_environment or any(map(is_function, objective.rewards)),
            has_environment=has_environment,
        )


def read_prompt(record: Any, state: ReadState, form: PromptForm) -> Conversation:
    """Returns the prompt and then one answer, which is `trained` if it is the record's own."""
    if form.has_environment and _has_no_prompt(record, state):
        record = record | {"prompt": [{"role": "user", "content": ""}]}
    try:
        content = read_record(record, state)
    except RecordError:
        if form.needs_answers or not isinstance(record, dict):
            raise
        content = _read_without_answer(record, state)
    if isinstance(content, str):
        raise RecordError(
            "this is plain text, and the objective answers prompts. "
            "Name the prompt's field with data.columns.prompt"
        )
    *asked, answer = content.messages
    if not answer.trained and answer.content != PLACEHOLDER_ANSWER and not form.needs_answers:
        raise RecordError(
            "the prompt ends with an assistant's message, which would be left out. Remove it"
        )
    return replace(content, messages=[*(replace(turn, trained=False) for turn in asked), answer])


def _has_no_prompt(record: Any, state: ReadState) -> bool:
    if not isinstance(record, dict):
        return False
    named = [clean_name(state.columns.get(ours, ours)) for ours in ("prompt", "messages")]
    return {*ALL_PROMPTS, *TURNS, *named}.isdisjoint(map(clean_name, record))


def _read_without_answer(record: dict[str, Any], state: ReadState) -> Conversation | str:
    """Reads a record whose answer column only a function understands, such as a list of tests."""
    answers = {*ALL_ANSWERS, clean_name(state.columns.get("completion", "completion"))}
    blanked = {name: PLACEHOLDER_ANSWER for name in record if clean_name(name) in answers}
    content = read_record(record | blanked, state)
    if blanked and isinstance(content, Conversation):
        content.messages[-1] = Message("assistant", PLACEHOLDER_ANSWER)
    return content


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
