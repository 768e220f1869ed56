"""Reads records that have a chosen and a rejected answer, each side as any other record is read."""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from os.path import commonprefix
from typing import Any

from finetune.data.fields import RECORD, Account
from finetune.data.records import prompt_completion
from finetune.data.records.forms import TURNS, read_record
from finetune.data.records.messages import messages_in, role_in
from finetune.data.values import EMPTY, Fields, clean_name, fields_of, parse_cell
from finetune.errors import brief
from finetune.tokenizer.conversation import Conversation, Message, RecordError

_SIDES = ("chosen", "rejected")
_HH_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")
_OPENAI_OPTIONS = ("parallel_tool_calls",)


@dataclass(frozen=True)
class Preference:
    """Each is of the chosen side, and then the rejected. A transcript has both forms."""

    conversations: tuple[Conversation, Conversation] | None = None
    texts: tuple[str, str] | None = None  # that begin with the same prompt


def is_preference(raw: Any, columns: dict[str, str]) -> bool:
    """Whether the record compares two answers, in any layout, and no single one is named."""
    if not columns.keys().isdisjoint(_SIDES):
        return True
    try:
        return bool(prompt_completion.compared_fields(fields_of(raw, "the record"), columns))
    except RecordError:
        return False


def _take_own_answer(fields: Fields, rejected: Any, account: Account) -> Any:
    """As in ms-swift, a rejected answer replaces what follows the last user's or tool's turn."""
    columns = account.columns
    if fields.has(*prompt_completion.ANSWERS, *prompt_completion.OTHER_ANSWERS):
        return fields.take(*prompt_completion.ANSWERS) or fields.take(
            *prompt_completion.OTHER_ANSWERS
        )
    for name in (clean_name(columns.get("messages", "messages")), *TURNS):
        if turns := messages_in(fields.get(name), name, columns):
            if _whole_conversation(rejected, account):
                return fields.pop(name)
            fork = len(turns)
            while fork and role_in(turns[fork - 1], columns) in ("assistant", "call"):
                fork -= 1
            fields[name] = turns[:fork]
            return turns[fork:]
    return None


def _take_answers(fields: Fields, account: Account) -> list[Any]:
    names = prompt_completion.side_names(fields, account.columns)
    if names is None:
        found = brief(", ".join(map(str, fields.written)), 80)
        raise RecordError(
            f"there are no chosen and rejected answers among the fields ({found}). "
            "Name them with data.columns, or set objective.kind: sft"
        )
    answers = [fields.pop(name, None) for name in names]
    if "chosen" not in account.columns and names[0] not in map(clean_name, fields.written):
        answers[0] = _take_own_answer(fields, answers[1], account)
    for name, answer in zip(names, answers, strict=True):
        if answer in EMPTY or (isinstance(answer, str) and not answer.strip()):
            raise RecordError(f"{brief(name, 40)} is missing or empty, and a pair needs both sides")
    if "tools" in fields and fields.get("rejected_tools") == fields["tools"]:  # ms-swift's copy
        del fields["rejected_tools"]
    return answers


def _set_aside(fields: Fields, names: list[str], account: Account) -> None:
    """They are reported as unused, and not taken for a part of the conversation."""
    unused = Fields({name: fields.pop(name) for name in names if name in fields})
    unused.written = fields.written
    account.name_unused(unused, RECORD)


def _prompt_names(account: Account) -> list[str]:
    own = [account.columns[ours] for ours in ("prompt", "messages") if ours in account.columns]
    return [
        *map(clean_name, own),
        *prompt_completion.PROMPTS,
        *prompt_completion.OTHER_PROMPTS,
        *TURNS,
    ]


def _whole_conversation(answer: Any, account: Account) -> list[Any] | None:
    turns = messages_in(answer, "an answer", account.columns)
    if turns and role_in(turns[0], account.columns) in ("system", "user"):
        return turns
    return None


def _whole_record(answer: Any, account: Account) -> dict[str, Any] | None:
    """A side may hold its prompt: as a list of messages, or as a record with its tools."""
    if turns := _whole_conversation(answer, account):
        return {"messages": turns}
    if isinstance(answer, str) and answer.lstrip().startswith("{"):
        with suppress(RecordError):
            answer = parse_cell(answer, "an answer")
    if not isinstance(answer, dict):
        return None
    listed = [value for name, value in answer.items() if clean_name(name) in TURNS]
    return answer if any(_whole_conversation(turns, account) for turns in listed) else None


def _transcript(text: str) -> list[Any] | None:
    """As in Anthropic's HH data."""
    before, *parts = _HH_SPEAKER.split(text)
    if before or parts[:1] != ["Human"]:
        return None
    said = zip(parts[::2], parts[1::2], strict=True)
    return [{"role": speaker.lower(), "content": words.strip()} for speaker, words in said]


def _read_sides(
    fields: Fields, sides: list[dict[str, Any]], account: Account
) -> list[Conversation]:
    shared = {fields.spelling(name): value for name, value in fields.items()}
    conversations = []
    for name, side in zip(_SIDES, sides, strict=True):
        try:
            conversation = read_record(shared | side, account)
        except RecordError as error:
            raise type(error)(f"on its {name} side, {error}") from None
        if isinstance(conversation, str):
            raise RecordError("there is no prompt. Name its field with data.columns")
        conversations.append(conversation)
    return conversations


def _trained_from_the_fork(chosen: Conversation, rejected: Conversation) -> None:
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
        raise RecordError("one side only goes on from the other, so they answer no prompt apart")
    if any(message.role != "assistant" for message in both[fork]):
        raise RecordError(
            f"the two sides differ in message {fork + 1}, which is not an answer. "
            "A pair needs the same prompt"
        )
    for messages in both[:fork]:
        for message in messages:
            message.trained = False


def _without_a_prompt(fields: Fields, answers: list[Any], account: Account) -> Preference:
    if not all(isinstance(answer, str) for answer in answers) or not commonprefix(answers).strip():
        raise RecordError(
            "there is no prompt, and the two sides don't begin alike. "
            "Name the prompt's field with data.columns"
        )
    if answers[0] == answers[1]:
        raise RecordError("the chosen and the rejected answer are the same")
    texts = answers[0], answers[1]
    transcripts = [_transcript(text) for text in texts]
    if not all(transcripts):
        if not set(map(clean_name, fields.written)).isdisjoint(_prompt_names(account)):
            raise RecordError("the prompt is empty")
        account.notes.add("promptless")
        account.name_unused(fields, RECORD)
        return Preference(texts=texts)
    sides = [{"messages": turns} for turns in transcripts]
    return replace(_of_conversations(fields, sides, account), texts=texts)


def _of_conversations(fields: Fields, sides: list[dict[str, Any]], account: Account) -> Preference:
    chosen, rejected = _read_sides(fields, sides, account)
    _trained_from_the_fork(chosen, rejected)
    return Preference(conversations=(chosen, rejected))


def read_preference(raw: Any, account: Account) -> Preference:
    fields = fields_of(raw, "the record")
    answers = _take_answers(fields, account)
    request = fields.get("input")
    if isinstance(request, dict) and "messages" in request:  # OpenAI's
        del fields["input"]
        fields.update({name: request[name] for name in request if name not in _OPENAI_OPTIONS})
    prompt_names = _prompt_names(account)
    other_answers = [
        *prompt_completion.ANSWERS,
        *prompt_completion.OTHER_ANSWERS,
        *chain(*prompt_completion.PREFERENCES),
    ]
    _set_aside(fields, [name for name in other_answers if name not in prompt_names], account)

    chosen, rejected = (_whole_record(answer, account) for answer in answers)
    if chosen and rejected:
        # Published sets repeat the prompt and the chosen side in fields of their own.
        turns = _whole_conversation(chosen.get("messages"), account) or []
        said = [turn.get("content") for turn in turns if isinstance(turn, dict)]
        repeated = [answers[0], turns, turns[:-1], *said]
        for name in prompt_names:
            if fields.get(name) in repeated:
                fields.pop(name, None)
        _set_aside(fields, prompt_names, account)
        return _of_conversations(fields, [chosen, rejected], account)
    if not fields.has(*prompt_names):
        return _without_a_prompt(fields, answers, account)
    prompt = fields.get("prompt")
    if isinstance(prompt, str) and _transcript(prompt) and all(isinstance(a, str) for a in answers):
        del fields["prompt"]
        return _without_a_prompt(fields, [prompt + answer for answer in answers], account)
    return _of_conversations(fields, [{"completion": answer} for answer in answers], account)
