"""Recognises each form of record, and makes a conversation or a text of it."""

from typing import Any

from finetune.data import glaive
from finetune.data.messages import messages_of
from finetune.data.tools import tool_of
from finetune.data.values import clean_name, fields_of, flag_of, list_of, one_of, text_of
from finetune.errors import brief
from finetune.tokenizer.conversation import Conversation, Message, RecordError, checked

_TURNS = ("messages", "interactions", "conversations", "conversation")
_PROMPTS = ("prompt", "instruction")
_ANSWERS = ("completion", "output", "response")
_TEXTS = ("text", "content")
_SPELLINGS = {
    "messages": _TURNS,
    "prompt": _PROMPTS,
    "completion": _ANSWERS,
    "text": _TEXTS,
    "input": ("input", "context"),
    "tools": ("tools", "available_tools", "functions"),
    "system": ("system", "system_prompt"),
}


def names_a_form(names: set[str], columns: dict[str, str]) -> bool:
    """Whether a table row with these tidy names is a header."""
    names = names | {ours for ours, theirs in columns.items() if clean_name(theirs) in names}
    if names & {*_TURNS, *_TEXTS, "chat"}:
        return True
    has_prompt = not names.isdisjoint(_PROMPTS)
    has_answer = not names.isdisjoint(_ANSWERS)
    return has_prompt and has_answer


def parse_record(
    raw: Any, columns: dict[str, str], every_tool_turn: bool = True
) -> Conversation | str:
    fields = _with_columns_renamed(fields_of(raw, "the record"), columns)
    system = text_of(one_of(fields, *_SPELLINGS["system"]), "the system prompt")
    tools = list_of(one_of(fields, *_SPELLINGS["tools"]), "tools")
    turns = one_of(fields, *_TURNS)
    is_pair = False

    if turns is not None:
        messages = messages_of(turns, columns)
    elif isinstance(fields.get("chat"), str) and fields["chat"]:
        messages = messages_of(glaive.turns_in(fields["chat"]), {})
        system, tools = glaive.split_functions(system.removeprefix("SYSTEM:").strip())
    elif _is_pair(fields):
        messages = _pair(fields, columns)
        is_pair = True
    elif fields.keys() & _TEXTS:
        return _plain_text(fields)
    else:
        raise RecordError(
            f"no form is recognised in the fields ({brief(', '.join(fields), 80)}). "
            "Give messages, prompt and completion, or text, or name your fields with data.columns"
        )

    if isinstance(fields.get("function_description"), str):
        _, tools = glaive.split_functions(fields["function_description"])
        if tools and _starts_with_system(messages):  # which repeats them
            messages[0].content = glaive.text_before_functions(messages[0].content)
    if system:
        _add_system_prompt(messages, system)
    conversation = checked(messages, [tool_of(tool) for tool in tools], is_pair)

    only_last = flag_of(fields.get("only_last") or 0, "only_last")
    if only_last or (tools and not every_tool_turn):
        for message in conversation.messages[:-1]:
            message.trained = False
    return conversation


def _with_columns_renamed(fields: dict[str, Any], columns: dict[str, str]) -> dict[str, Any]:
    """A field that data.columns names outranks those that would be found without it."""
    renamed = {}
    outranked: set[str] = set()
    for ours, theirs in columns.items():
        name = clean_name(theirs)
        if ours in _SPELLINGS and name in fields:
            renamed[ours] = fields[name]
            outranked.add(name)
            outranked.update(_SPELLINGS[ours])
    if "messages" not in renamed:
        if "prompt" in renamed:
            outranked.update(_TURNS)
        elif "text" in renamed:
            outranked.update(_TURNS, _PROMPTS, _ANSWERS)
    kept = {name: value for name, value in fields.items() if name not in outranked}
    return kept | renamed


def _is_pair(fields: dict[str, Any]) -> bool:
    if one_of(fields, *_PROMPTS) is not None:
        return True
    has_empty_prompt = not fields.keys().isdisjoint(_PROMPTS)
    return has_empty_prompt and one_of(fields, *_ANSWERS) is not None


def _pair(fields: dict[str, Any], columns: dict[str, str]) -> list[Message]:
    if fields.keys().isdisjoint(_ANSWERS):
        raise RecordError(
            "there is a prompt but no completion. Fill it in, or name its field with data.columns"
        )
    prompt = one_of(fields, *_PROMPTS)
    answer = one_of(fields, *_ANSWERS)
    if isinstance(prompt, list) and isinstance(answer, list):  # TRL's conversational pairs
        context = messages_of(prompt, columns)
        for message in context:
            message.trained = False
        return context + messages_of(answer, columns)

    prompt_text = text_of(prompt, "the prompt")
    input_text = text_of(one_of(fields, *_SPELLINGS["input"]), "the input")
    question = "\n\n".join(text for text in (prompt_text, input_text) if text.strip())
    messages = _history(fields.get("history"))
    messages.append(Message("user", question))
    messages.append(Message("assistant", text_of(answer, "the completion"), trained=True))
    return messages


def _history(exchanges: Any) -> list[Message]:
    messages = []
    for exchange in list_of(exchanges, "history"):
        if not isinstance(exchange, list) or len(exchange) != 2:
            raise RecordError("history should be a list of [question, answer] pairs")
        question, answer = exchange
        messages.append(Message("user", text_of(question, "history")))
        messages.append(Message("assistant", text_of(answer, "history"), trained=True))
    return messages


def _plain_text(fields: dict[str, Any]) -> str:
    text = text_of(one_of(fields, *_TEXTS), "text")
    if not text.strip():
        raise RecordError("the text is empty")
    if "role" in fields:
        raise RecordError("this is one message, not a conversation")
    return text


def _starts_with_system(messages: list[Message]) -> bool:
    return bool(messages) and messages[0].role == "system"


def _add_system_prompt(messages: list[Message], system: str) -> None:
    if not _starts_with_system(messages):
        messages.insert(0, Message("system", system))
    elif messages[0].content != system:
        raise RecordError("there is a system prompt both as a field and as a message. Keep one")


def as_record(item: Conversation | str) -> dict[str, Any]:
    """The `messages` form, as mistral-finetune and OpenAI read it."""
    if isinstance(item, str):
        return {"text": item}
    messages = []
    for message in item.with_nine_character_ids().messages:
        written = message.as_openai(text_arguments=True)
        if message.calls and not message.content:
            del written["content"]
        if message.role == "assistant" and not message.trained:
            written["weight"] = 0
        messages.append(written)
    record = {"messages": messages}
    if item.tools:
        record["tools"] = item.tools
    return record
