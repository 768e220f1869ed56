"""Reads prompt-completion records, and holds the standard names of their columns."""

import shlex
from collections.abc import Iterable
from typing import Any

from finetune.data.dialects import inline_calls
from finetune.data.dialects.content import text_in
from finetune.data.fields import ReadState
from finetune.data.records.messages import Turns, messages_in, role_in, turns_of
from finetune.data.values import Fields, clean_name, json_text, list_of, without_nulls
from finetune.tokenizer.conversation import Message, RecordError, ignoring

TURNS = ("messages", "interactions", "conversations", "conversation")
PROMPTS = ("prompt", "instruction")
ANSWERS = ("completion", "output", "response")
INPUTS = ("input", "context")
# These are used, in this order, where a record has none of the above.
OTHER_PROMPTS = ("question", "query", "input")
OTHER_ANSWERS = ("answer",)
ALL_PROMPTS = PROMPTS + OTHER_PROMPTS
ALL_ANSWERS = ANSWERS + OTHER_ANSWERS
# A reward compares with the first of these that a prompt has: a bare answer before a worked one.
REFERENCES = (*OTHER_ANSWERS, "ground_truth", *ANSWERS, "solution")
_MESSAGE_FIELDS = ("role", "from", "content", "text", "tool_calls")
SIDES = ("chosen", "rejected")
_WHAT_A_SIDE_HOLDS = (*TURNS, *ALL_ANSWERS, "text")
PREFERENCES = (
    SIDES,
    *((f"chosen_{name}", f"rejected_{name}") for name in _WHAT_A_SIDE_HOLDS),
    *((f"{name}_chosen", f"{name}_rejected") for name in _WHAT_A_SIDE_HOLDS),
    ("preferred_output", "non_preferred_output"),
)
# Beside one of these, the record's usual answer is the chosen one, as in ms-swift. A field that is
# only named `rejected` may as well be a verdict.
_LONE_REJECTED = frozenset(rejected for _, rejected in PREFERENCES[1:])
_ALL_REJECTED = _LONE_REJECTED | {"rejected"}

# The last words of column names that suggest a role, for data without the standard names.
TEXTS = {"text", "content", "article", "body", "document", "review", "sentence"}
PROMPT_NAMES = {
    *TEXTS,
    *ALL_PROMPTS,
    *("comment", "description", "email", "message", "note", "original", "problem", "raw"),
    *("request", "src", "ticket", "user", "utterance"),
}
_ANSWER_NAMES = {
    *ALL_ANSWERS,
    *("assistant", "category", "class", "expected", "formatted", "intent", "json", "label"),
    *("reply", "result", "rewritten", "sentiment", "solution", "summary", "target", "tgt"),
}
_OTHER_MEANING = {"bad", "wrong", "incorrect", "rejected", "negative", "old", "system", "is", "has"}
_MAX_NAME_WORDS = 3  # a longer one may be the first record of a table without a header


def has_standard_names(names: Iterable[str]) -> bool:
    """Says whether these clean names belong to a prompt-completion record or a preference pair."""
    names = set(names)
    if any(names.issuperset(both) for both in PREFERENCES):
        return True
    has_prompt = not names.isdisjoint(ALL_PROMPTS)
    has_calls = names.issuperset(inline_calls.XLAM_FIELDS)
    return has_prompt and (has_calls or not names.isdisjoint(ALL_ANSWERS))


def is_prompt_completion(fields: Fields) -> bool:
    if fields.has(*PROMPTS):
        return True
    return has_standard_names(fields) and fields.has(*ALL_ANSWERS, *OTHER_PROMPTS)


def compared_fields(fields: Fields, columns: dict[str, str]) -> list[str]:
    """Returns the fields that make a preference pair, or none if data.columns names one answer."""
    if _ALL_REJECTED.isdisjoint(fields) or not columns.keys().isdisjoint(("completion", "text")):
        return []
    own_turns = clean_name(columns.get("messages"))
    if any(own_turns in both for both in PREFERENCES):
        return []
    for both in PREFERENCES:
        if all(name in fields and not isinstance(fields[name], bool) for name in both):
            return list(both)
    return [name for name in fields if name in _LONE_REJECTED and fields.has(name)]


def refuse_preferences(fields: Fields, state: ReadState) -> None:
    """Refuses a preference pair: SFT would use one side, and only the user can say which."""
    names = compared_fields(fields, state.columns)
    if not names or names[-1] in state.ignored:
        return
    written = [fields.as_written(name) for name in names]
    turns = messages_in(fields.get(names[0]), names[0], state.columns)
    if turns and role_in(turns[0], state.columns) != "assistant":
        ours = "messages"
    elif len(fields.written) == 2:  # there is no prompt
        ours = "text"
    else:
        ours = "completion"
    if len(names) == 1 or fields.has(*ALL_ANSWERS) or (ours == "messages" and fields.has(*TURNS)):
        supervised = f"on its own answer alone, add {ignoring(state.ignored, *written)}"
    else:
        column = f"--data.columns.{ours} {shlex.quote(written[0])}"
        supervised = f"on the better side alone, add {column} {ignoring(state.ignored, written[1])}"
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
    """Says whether it is an object that the model should write as JSON, or a list of calls."""
    if isinstance(answer, list):
        return bool(inline_calls.names_called(answer))
    return isinstance(answer, dict) and answer.keys().isdisjoint(_MESSAGE_FIELDS)


def take_answer(fields: Fields, state: ReadState) -> list[Message]:
    answer = _take_first(fields, ANSWERS, OTHER_ANSWERS)
    turns = messages_in(answer, "the completion", state.columns)
    # A text that holds a whole conversation is what the model should write.
    if turns and (not isinstance(answer, str) or role_in(turns[0], state.columns) == "assistant"):
        return turns_of(turns, state).messages
    if _is_structured(answer):
        if without_nulls(answer) != answer:  # Arrow may have added them
            state.notes.add("answer_nulls")
        answer = json_text(answer, "the completion")
    text = text_in(answer, "the completion", state, is_context=False)
    return [Message("assistant", text, trained=True)]


def take_turns(fields: Fields, state: ReadState) -> Turns:
    """Takes a prompt-completion record's history, prompt and completion, as turns."""
    if fields.keys().isdisjoint(ALL_ANSWERS) and not state.asks:
        raise RecordError(
            "there is a prompt but no completion. Fill it in, or name its field with data.columns"
        )
    prompt = _take_first(fields, PROMPTS, OTHER_PROMPTS)
    if written := messages_in(prompt, "the prompt", state.columns):  # as in TRL
        turns = turns_of(written, state)
        for message in turns.messages:
            message.trained = False
    else:
        prompt_text = text_in(prompt, "the prompt", state)
        input_text = text_in(fields.take(*INPUTS), "the input", state)
        question = "\n\n".join(text for text in (prompt_text, input_text) if text.strip())
        turns = _history(fields.take("history"), state)
        turns.messages.append(Message("user", question))
    if fields.has(*ALL_ANSWERS) or not state.asks:
        turns.messages.extend(take_answer(fields, state))
    return turns._replace(is_prompt_completion=True, has_text_prompt=not written)


def _history(value: Any, state: ReadState) -> Turns:
    if written := messages_in(value, "history", state.columns):
        return turns_of(written, state)
    messages = []
    for exchange in list_of(value, "history"):
        if not isinstance(exchange, list) or len(exchange) != 2:
            raise RecordError("history should be a list of [question, answer] pairs")
        question, answer = exchange
        messages.append(Message("user", text_in(question, "history", state)))
        answer_text = text_in(answer, "history", state, is_context=False)
        messages.append(Message("assistant", answer_text, trained=True))
    return Turns(messages, [])


def named_among(names: Iterable[str], known: set[str]) -> list[str]:
    """Returns the names that end in a `known` word, as `customer_review` ends in `review`."""
    found = []
    for name in names:
        words = clean_name(name).split("_")
        if words[-1] in known and len(words) <= _MAX_NAME_WORDS and words[0] not in _OTHER_MEANING:
            found.append(name)
    return found


def named_as_answers(names: Iterable[str]) -> list[str]:
    return named_among(names, _ANSWER_NAMES)


def has_likely_names(names: list[str]) -> bool:
    return bool(named_among(names, PROMPT_NAMES) and named_as_answers(names))
