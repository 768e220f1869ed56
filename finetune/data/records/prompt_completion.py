"""Reads records that have a prompt and a completion, and knows the names of such columns."""

import shlex
from collections.abc import Iterable
from typing import Any

from finetune.data.dialects import inline_calls
from finetune.data.dialects.content import text_in
from finetune.data.fields import Account
from finetune.data.records.messages import Turns, messages_in, role_in, turns_of
from finetune.data.values import Fields, clean_name, json_text, list_of, without_nulls
from finetune.tokenizer.conversation import Message, RecordError, ignoring

TURNS = ("messages", "interactions", "conversations", "conversation")
PROMPTS = ("prompt", "instruction")
ANSWERS = ("completion", "output", "response")
INPUTS = ("input", "context")
# These stand in, in this order, where a record has none of the above.
OTHER_PROMPTS = ("question", "query", "input")
OTHER_ANSWERS = ("answer",)
_OF_A_MESSAGE = ("role", "from", "content", "text", "tool_calls")
_SIDES = ("chosen", "rejected")
_WHAT_A_SIDE_HOLDS = (*TURNS, *ANSWERS, *OTHER_ANSWERS, "text")
PREFERENCES = (
    _SIDES,
    *((f"chosen_{name}", f"rejected_{name}") for name in _WHAT_A_SIDE_HOLDS),
    *((f"{name}_chosen", f"{name}_rejected") for name in _WHAT_A_SIDE_HOLDS),
    ("preferred_output", "non_preferred_output"),
)
# Beside one of these, the record's own answer is the chosen one, as in ms-swift. A field that is
# only named `rejected` may as well be a verdict.
_LONE_REJECTED = frozenset(rejected for _, rejected in PREFERENCES[1:])
_ALL_REJECTED = _LONE_REJECTED | {"rejected"}


def names_a_pair(names: Iterable[str]) -> bool:
    names = set(names)
    if any(names.issuperset(both) for both in PREFERENCES):
        return True
    has_prompt = not names.isdisjoint(PROMPTS + OTHER_PROMPTS)
    has_calls = names.issuperset(inline_calls.XLAM_FIELDS)
    return has_prompt and (has_calls or not names.isdisjoint(ANSWERS + OTHER_ANSWERS))


def has_answer(fields: Fields) -> bool:
    return fields.has(*ANSWERS, *OTHER_ANSWERS)


def is_pair(fields: Fields) -> bool:
    if fields.has(*PROMPTS):
        return True
    if not names_a_pair(fields):
        return False
    return has_answer(fields) or fields.has(*OTHER_PROMPTS)


def side_names(fields: Fields, columns: dict[str, str]) -> tuple[str, str] | None:
    """The names of both sides, or else those of the first layout of which the record has one."""
    layouts = [
        (clean_name(columns.get("chosen", chosen)), clean_name(columns.get("rejected", rejected)))
        for chosen, rejected in PREFERENCES
    ]
    best = max(layouts, key=lambda names: sum(name in fields for name in names))
    return None if fields.keys().isdisjoint(best) else best


def compared_fields(fields: Fields, columns: dict[str, str]) -> list[str]:
    """The fields that make it a preference record, unless data.columns names its one answer."""
    if _ALL_REJECTED.isdisjoint(fields) or not columns.keys().isdisjoint(("completion", "text")):
        return []
    own_turns = clean_name(columns.get("messages"))
    if any(own_turns in both for both in PREFERENCES):
        return []
    for both in PREFERENCES:
        if all(name in fields and not isinstance(fields[name], bool) for name in both):
            return list(both)
    return [name for name in fields if name in _LONE_REJECTED and fields.has(name)]


def refuse_preferences(fields: Fields, account: Account) -> None:
    """Supervised tuning would use one side at most, and only the user can say which."""
    names = compared_fields(fields, account.columns)
    if not names or names[-1] in account.ignored:
        return
    written = [fields.spelling(name) for name in names]
    turns = messages_in(fields.get(names[0]), names[0], account.columns)
    if turns and role_in(turns[0], account.columns) != "assistant":
        ours = "messages"
    elif len(fields.written) == 2:  # there is no prompt
        ours = "text"
    else:
        ours = "completion"
    if len(names) == 1 or has_answer(fields) or (ours == "messages" and fields.has(*TURNS)):
        supervised = f"on its own answer alone, add {ignoring(account.ignored, *written)}"
    else:
        column = f"--data.columns.{ours} {shlex.quote(written[0])}"
        supervised = (
            f"on the better side alone, add {column} {ignoring(account.ignored, written[1])}"
        )
    raise RecordError(
        f"this is preference data, with {' and '.join(written)}. To train {supervised} "
        "to the command. To train on both sides, add --objective.kind dpo instead"
    )


def _take_first(fields: Fields, usual: tuple[str, ...], others: tuple[str, ...]) -> Any:
    value = fields.take(*usual)
    for name in others:
        if value is None:
            value = fields.take(name)
    return value


def _is_structured(answer: Any) -> bool:
    """An object that the model should write as JSON, or a list of calls."""
    if isinstance(answer, list):
        return bool(inline_calls.names_called(answer))
    return isinstance(answer, dict) and answer.keys().isdisjoint(_OF_A_MESSAGE)


def take_answer(fields: Fields, account: Account) -> list[Message]:
    answer = _take_first(fields, ANSWERS, OTHER_ANSWERS)
    turns = messages_in(answer, "the completion", account.columns)
    # A text that holds a whole conversation is what the model should write.
    if turns and (not isinstance(answer, str) or role_in(turns[0], account.columns) == "assistant"):
        return turns_of(turns, account).messages
    if _is_structured(answer):
        if without_nulls(answer) != answer:  # Arrow may have added them
            account.notes.add("answer_nulls")
        answer = json_text(answer, "the completion")
    text = text_in(answer, "the completion", account, is_context=False)
    return [Message("assistant", text, trained=True)]


def take_pair(fields: Fields, account: Account) -> Turns:
    if fields.keys().isdisjoint(ANSWERS + OTHER_ANSWERS) and not account.asks:
        raise RecordError(
            "there is a prompt but no completion. Fill it in, or name its field with data.columns"
        )
    prompt = _take_first(fields, PROMPTS, OTHER_PROMPTS)
    if written := messages_in(prompt, "the prompt", account.columns):  # as in TRL
        turns = turns_of(written, account)
        for message in turns.messages:
            message.trained = False
    else:
        prompt_text = text_in(prompt, "the prompt", account)
        input_text = text_in(fields.take(*INPUTS), "the input", account)
        question = "\n\n".join(text for text in (prompt_text, input_text) if text.strip())
        turns = _history(fields.take("history"), account)
        turns.messages.append(Message("user", question))
    if has_answer(fields) or not account.asks:
        turns.messages.extend(take_answer(fields, account))
    return turns


def _history(value: Any, account: Account) -> Turns:
    if written := messages_in(value, "history", account.columns):
        return turns_of(written, account)
    messages = []
    for exchange in list_of(value, "history"):
        if not isinstance(exchange, list) or len(exchange) != 2:
            raise RecordError("history should be a list of [question, answer] pairs")
        question, answer = exchange
        messages.append(Message("user", text_in(question, "history", account)))
        answer_text = text_in(answer, "history", account, is_context=False)
        messages.append(Message("assistant", answer_text, trained=True))
    return Turns(messages, [])


TEXTS = {"text", "content", "article", "body", "document", "review", "sentence"}
PROMPT_NAMES = {
    *TEXTS,
    *PROMPTS,
    *OTHER_PROMPTS,
    *("comment", "description", "email", "message", "note", "original", "problem", "raw"),
    *("request", "src", "ticket", "user", "utterance"),
}
_ANSWERS = {
    *ANSWERS,
    *OTHER_ANSWERS,
    *("assistant", "category", "class", "expected", "formatted", "intent", "json", "label"),
    *("reply", "result", "rewritten", "sentiment", "solution", "summary", "target", "tgt"),
}
_OTHER_MEANING = {"bad", "wrong", "incorrect", "rejected", "negative", "old", "system", "is", "has"}
_WORDS_OF_A_NAME = 3  # a longer one may be the first record of a table without a header


def named_among(names: Iterable[str], known: set[str]) -> list[str]:
    found = []
    for name in names:
        words = clean_name(name).split("_")
        if words[-1] in known and len(words) <= _WORDS_OF_A_NAME and words[0] not in _OTHER_MEANING:
            found.append(name)
    return found


def named_as_answers(names: Iterable[str]) -> list[str]:
    return named_among(names, _ANSWERS)


def names_a_prompt_and_an_answer(names: list[str]) -> bool:
    return bool(named_among(names, PROMPT_NAMES) and named_as_answers(names))
