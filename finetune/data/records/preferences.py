"""Reads preference pairs, which have a chosen and a rejected side. Each is read as a record."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from os.path import commonprefix
from typing import Any

from finetune.data.fields import RECORD, ReadState
from finetune.data.records import prompt_completion
from finetune.data.records.forms import read_record
from finetune.data.records.generated import is_generated
from finetune.data.records.messages import messages_in, role_in
from finetune.data.records.prompt_completion import ALL_ANSWERS, PREFERENCES, SIDES, TURNS
from finetune.data.values import EMPTY, Fields, clean_name, fields_of, parse_cell
from finetune.errors import brief
from finetune.tokenizer.conversation import Conversation, Message, RecordError

_HH_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")
_OPENAI_OPTIONS = ("parallel_tool_calls",)


@dataclass(frozen=True)
class Preference:
    """A preference pair, with the chosen side first. An HH transcript has both forms."""

    conversations: tuple[Conversation, Conversation] | None = None
    texts: tuple[str, str] | None = None  # both begin with the same prompt


def is_preference(raw: Any, columns: dict[str, str]) -> bool:
    """Says whether the record compares two answers, in any layout, and no single one is named."""
    if not columns.keys().isdisjoint(SIDES):
        return True
    if is_generated(raw):
        return False
    try:
        return bool(prompt_completion.compared_fields(fields_of(raw, "the record"), columns))
    except RecordError:
        return False


def read_preference(raw: Any, state: ReadState) -> Preference:
    fields = fields_of(raw, "the record")
    answers = _take_answers(fields, state)
    request = fields.get("input")
    if isinstance(request, dict) and "messages" in request:  # OpenAI's
        del fields["input"]
        fields.update({name: request[name] for name in request if name not in _OPENAI_OPTIONS})
    prompt_names = _prompt_names(state)
    other_answers = chain(ALL_ANSWERS, *PREFERENCES)
    state.set_aside(fields, [name for name in other_answers if name not in prompt_names])

    chosen, rejected = (_full_record(answer, state) for answer in answers)
    if chosen and rejected:
        # Published sets repeat the prompt and the chosen side in fields of their own.
        turns = _full_conversation(chosen.get("messages"), state) or []
        said = [turn.get("content") for turn in turns if isinstance(turn, dict)]
        repeated = [answers[0], turns, turns[:-1], *said]
        for name in prompt_names:
            if fields.get(name) in repeated:
                fields.pop(name, None)
        state.set_aside(fields, prompt_names)
        return _of_conversations(fields, [chosen, rejected], state)
    if not fields.has(*prompt_names):
        return _without_a_prompt(fields, answers, state)
    prompt = fields.get("prompt")
    if (
        isinstance(prompt, str)
        and _hh_transcript(prompt)
        and all(isinstance(a, str) for a in answers)
    ):
        del fields["prompt"]
        return _without_a_prompt(fields, [prompt + answer for answer in answers], state)
    return _of_conversations(fields, [{"completion": answer} for answer in answers], state)


def _take_implicit_chosen(fields: Fields, rejected: Any, state: ReadState) -> Any:
    """Takes the record's usual answer as the chosen one, where only the rejected one is named.

    As in ms-swift, the rejected answer replaces what follows the last user's or tool's turn.
    """
    columns = state.columns
    if fields.has(*ALL_ANSWERS):
        answer = fields.take(*prompt_completion.ANSWERS)
        return answer or fields.take(*prompt_completion.OTHER_ANSWERS)
    for name in (clean_name(columns.get("messages", "messages")), *TURNS):
        if turns := messages_in(fields.get(name), name, columns):
            if _full_conversation(rejected, state):
                return fields.pop(name)
            fork = len(turns)
            while fork and role_in(turns[fork - 1], columns) in ("assistant", "call"):
                fork -= 1
            fields[name] = turns[:fork]
            return turns[fork:]
    return None


def _take_answers(fields: Fields, state: ReadState) -> list[Any]:
    """Takes the chosen and the rejected answer, under the names that fit the record best."""
    columns = state.columns
    layouts = [
        (clean_name(columns.get("chosen", chosen)), clean_name(columns.get("rejected", rejected)))
        for chosen, rejected in PREFERENCES
    ]
    names = max(layouts, key=lambda layout: sum(name in fields for name in layout))
    if fields.keys().isdisjoint(names):
        found = brief(", ".join(map(str, fields.written)), 80)
        raise RecordError(
            f"there are no chosen and rejected answers among the fields ({found}). "
            "Name them with data.columns, or set objective.kind: sft"
        )
    answers = [fields.pop(name, None) for name in names]
    if "chosen" not in state.columns and names[0] not in map(clean_name, fields.written):
        answers[0] = _take_implicit_chosen(fields, answers[1], state)
    for name, answer in zip(names, answers, strict=True):
        if answer in EMPTY or (isinstance(answer, str) and not answer.strip()):
            raise RecordError(f"{brief(name, 40)} is missing or empty, and a pair needs both sides")
    if "tools" in fields and fields.get("rejected_tools") == fields["tools"]:  # ms-swift's copy
        del fields["rejected_tools"]
    return answers


def _prompt_names(state: ReadState) -> list[str]:
    given = [state.columns[ours] for ours in ("prompt", "messages") if ours in state.columns]
    return [*map(clean_name, given), *prompt_completion.ALL_PROMPTS, *TURNS]


def _full_conversation(answer: Any, state: ReadState) -> list[Any] | None:
    turns = messages_in(answer, "an answer", state.columns)
    if turns and role_in(turns[0], state.columns) in ("system", "user"):
        return turns
    return None


def _full_record(answer: Any, state: ReadState) -> dict[str, Any] | None:
    """Returns a side as a record, if it holds its prompt: as messages, or a record with tools."""
    if turns := _full_conversation(answer, state):
        return {"messages": turns}
    if isinstance(answer, str) and answer.lstrip().startswith("{"):
        with suppress(RecordError):
            answer = parse_cell(answer, "an answer")
    if not isinstance(answer, dict):
        return None
    listed = [value for name, value in answer.items() if clean_name(name) in TURNS]
    return answer if any(_full_conversation(turns, state) for turns in listed) else None


def _hh_transcript(text: str) -> list[Any] | None:
    """Returns the messages of a text in the form of Anthropic's HH data, or else None."""
    before, *parts = _HH_SPEAKER.split(text)
    if before or parts[:1] != ["Human"]:
        return None
    said = zip(parts[::2], parts[1::2], strict=True)
    return [{"role": speaker.lower(), "content": words.strip()} for speaker, words in said]


def _read_sides(
    fields: Fields, sides: list[dict[str, Any]], state: ReadState
) -> list[Conversation]:
    shared = {fields.as_written(name): value for name, value in fields.items()}
    conversations = []
    for name, side in zip(SIDES, sides, strict=True):
        try:
            conversation = read_record(shared | side, state)
        except RecordError as error:
            raise type(error)(f"on its {name} side, {error}") from None
        if isinstance(conversation, str):
            raise RecordError("there is no prompt. Name its field with data.columns")
        conversations.append(conversation)
    return conversations


def _mask_shared_prompt(chosen: Conversation, rejected: Conversation) -> None:
    """Masks the messages that both sides share, and checks that they then differ in an answer."""

    def said(message: Message) -> Message:
        return replace(message, trained=False)

    if (chosen.tools, chosen.template_kwargs) != (rejected.tools, rejected.template_kwargs):
        raise RecordError(
            "the two sides differ in their tools or their chat_template_kwargs. "
            "A pair needs the same prompt"
        )
    both = list(zip(chosen.messages, rejected.messages, strict=False))
    fork = next((n for n, (ours, theirs) in enumerate(both) if said(ours) != said(theirs)), None)
    if fork is None and len(chosen.messages) == len(rejected.messages):
        raise RecordError("the chosen and the rejected answer are the same")
    if fork is None:
        raise RecordError("one side only continues the other, so they answer no prompt apart")
    if any(message.role != "assistant" for message in both[fork]):
        raise RecordError(
            f"the two sides differ in message {fork + 1}, which is not an answer. "
            "A pair needs the same prompt"
        )
    for message in chain(*both[:fork]):
        message.trained = False


def _without_a_prompt(fields: Fields, answers: list[Any], state: ReadState) -> Preference:
    """Reads a pair whose two texts each include the prompt."""
    if not all(isinstance(answer, str) for answer in answers) or not commonprefix(answers).strip():
        raise RecordError(
            "there is no prompt, and the two sides don't begin alike. "
            "Name the prompt's field with data.columns"
        )
    if answers[0] == answers[1]:
        raise RecordError("the chosen and the rejected answer are the same")
    texts = answers[0], answers[1]
    transcripts = [_hh_transcript(text) for text in texts]
    if not all(transcripts):
        if not set(map(clean_name, fields.written)).isdisjoint(_prompt_names(state)):
            raise RecordError("the prompt is empty")
        state.notes.add("promptless")
        state.note_unused(fields, RECORD)
        return Preference(texts=texts)
    sides = [{"messages": turns} for turns in transcripts]
    return replace(_of_conversations(fields, sides, state), texts=texts)


def _of_conversations(fields: Fields, sides: list[dict[str, Any]], state: ReadState) -> Preference:
    chosen, rejected = _read_sides(fields, sides, state)
    _mask_shared_prompt(chosen, rejected)
    return Preference(conversations=(chosen, rejected))
