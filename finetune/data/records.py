"""Recognises each form of record, and makes a conversation or a text of it."""

import json
import re
from typing import Any

from finetune.data.values import (
    call_of,
    calls_in,
    clean_name,
    fields_of,
    flag_of,
    list_of,
    one_of,
    text_of,
    tool_of,
)
from finetune.errors import brief
from finetune.tokenizer.conversation import Conversation, Message, RecordError, checked

_TURNS = ("messages", "interactions", "conversations", "conversation")
_PROMPTS, _ANSWERS = ("prompt", "instruction"), ("completion", "output", "response")
_TEXTS = ("text", "content")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
    **dict.fromkeys(
        ("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"
    ),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
}
_SPELLINGS = {
    "messages": _TURNS, "prompt": _PROMPTS, "completion": _ANSWERS, "text": _TEXTS, "input": ("input", "context"),
    "tools": ("tools", "available_tools", "functions"), "system": ("system", "system_prompt"),
}  # fmt: skip


def names_a_form(names: set[str], columns: dict[str, str]) -> bool:
    """Whether a table row with these tidy names is a header."""
    names = names | {ours for ours, theirs in columns.items() if clean_name(theirs) in names}
    return bool(names & {*_TURNS, *_TEXTS, "chat"} or (names & {*_PROMPTS} and names & {*_ANSWERS}))


def _message(raw: Any, what: str, columns: dict[str, str]) -> Message:
    fields = fields_of(raw, what)
    said_by = fields.get(clean_name(columns["role"])) if "role" in columns else None
    said_by = said_by or one_of(fields, "role", "from")
    role = _ROLES.get(clean_name(said_by)) if isinstance(said_by, str) else None
    if role is None:
        found = f"the role {brief(said_by, 40)}" if said_by else "no role"
        raise RecordError(f"{what} has {found}. Use system, user, assistant or tool")
    content = fields.get(clean_name(columns["content"])) if "content" in columns else None
    content = one_of(fields, "content", "text", "value") if content is None else content
    if role == "tool":
        is_text = not isinstance(content, dict | list) or (
            isinstance(content, list) and all(map(_is_part, content))
        )
        text = (
            text_of(content, what)
            if is_text and content != []
            else json.dumps(content, ensure_ascii=False)
        )
        call_id, name = (
            text_of(fields.get(key), f"{what}'s {key}") for key in ("tool_call_id", "name")
        )
        return Message("tool", text, call_id=call_id, name=name)
    if role in ("system", "user"):
        return Message(role, text_of(content, what))
    trained = flag_of(fields.get("weight", 1), f"{what}'s weight")
    if role == "call":
        return Message("call", calls=calls_in(content), trained=trained)
    reasoning = text_of(
        one_of(fields, "reasoning_content", "reasoning", "thinking"), f"{what}'s reasoning"
    )
    if isinstance(content, list):
        thoughts = [
            part
            for part in content
            if isinstance(part, dict) and part.get("type") in ("thinking", "reasoning")
        ]
        reasoning += "".join(
            text_of(part.get(part["type"]) or part.get("text"), what) for part in thoughts
        )
        content = [part for part in content if part not in thoughts]
    calls = [
        call_of(call)
        for call in list_of(one_of(fields, "tool_calls", "function_call"), f"{what}'s calls")
    ]
    return Message("assistant", text_of(content, what), calls, reasoning=reasoning, trained=trained)


def _is_part(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") == "text" and "text" in value


def _messages(turns: Any, columns: dict[str, str]) -> list[Message]:
    messages: list[Message] = []
    for number, raw in enumerate(list_of(turns, "the list of messages"), 1):
        message = _message(raw, f"message {number}", columns)
        if message.role == "call":  # ShareGPT gives a turn's calls rows of their own
            if messages and messages[-1].role == "assistant":
                messages[-1].calls += message.calls
                continue
            message.role = "assistant"
        messages.append(message)
    return messages


def _glaive_turns(chat: str) -> list[dict[str, str]]:
    parts = re.split(r"(?:^|\n\s*)(USER|ASSISTANT|FUNCTION RESPONSE): ?", chat.strip())
    if parts[0]:
        raise RecordError("chat should start with USER:, as in Glaive's data")
    turns = []
    for role, text in zip(parts[1::2], parts[2::2], strict=True):
        said, marker, call = text.replace("<|endoftext|>", "").partition("<functioncall>")
        turns += [{"role": role, "content": said.strip()}] if said.strip() or not marker else []
        turns += [{"role": "function_call", "content": call.strip()}] if marker else []
    return turns


def _glaive_tools(text: str) -> tuple[str, list[Any]]:
    """Glaive lists its functions as JSON objects, one after another, at the end of some text."""
    start = text.find("{")
    listed = "[" + re.sub(r"\}\s*\n\s*\{", "},{", text[start:]) + "]" if start >= 0 else None
    return text[:start].rstrip(" -\n") if listed else text.strip(), list_of(
        listed, "the list of functions"
    )


def _pair(fields: dict[str, Any], columns: dict[str, str]) -> list[Message]:
    prompt, answer = one_of(fields, *_PROMPTS), one_of(fields, *_ANSWERS)
    if isinstance(prompt, list) and isinstance(answer, list):  # TRL's conversational pairs
        context = _messages(prompt, columns)
        for message in context:
            message.trained = False
        return context + _messages(answer, columns)
    parts = (
        text_of(prompt, "the prompt"),
        text_of(one_of(fields, *_SPELLINGS["input"]), "the input"),
    )
    messages = []
    for exchange in list_of(fields.get("history"), "history"):
        if not isinstance(exchange, list) or len(exchange) != 2:
            raise RecordError("history should be a list of [question, answer] pairs")
        asked, answered = (text_of(text, "history") for text in exchange)
        messages += [Message("user", asked), Message("assistant", answered, trained=True)]
    question = Message("user", "\n\n".join(part for part in parts if part.strip()))
    return [
        *messages,
        question,
        Message("assistant", text_of(answer, "the completion"), trained=True),
    ]


def parse_record(
    raw: Any, columns: dict[str, str], every_tool_turn: bool = True
) -> Conversation | str:
    fields = fields_of(raw, "the record")
    renamed = {
        ours: fields.get(clean_name(theirs))
        for ours, theirs in columns.items()
        if ours in _SPELLINGS
    }
    renamed = {ours: value for ours, value in renamed.items() if value is not None}
    outranked = {name for ours in renamed for name in _SPELLINGS[ours]} | {
        clean_name(columns[n]) for n in renamed
    }
    if renamed.keys() & {"prompt", "text"} and "messages" not in renamed:
        outranked |= {*_TURNS, *(() if "prompt" in renamed else _PROMPTS + _ANSWERS)}
    fields = {name: value for name, value in fields.items() if name not in outranked} | renamed

    system = text_of(one_of(fields, *_SPELLINGS["system"]), "the system prompt")
    tools, turns, is_pair = (
        list_of(one_of(fields, *_SPELLINGS["tools"]), "tools"),
        one_of(fields, *_TURNS),
        False,
    )
    if turns is not None:
        messages = _messages(turns, columns)
    elif isinstance(fields.get("chat"), str) and fields["chat"]:
        messages = _messages(_glaive_turns(fields["chat"]), {})
        system, tools = _glaive_tools(system.removeprefix("SYSTEM:").strip())
    elif one_of(fields, *_PROMPTS) is not None or (
        fields.keys() & _PROMPTS and one_of(fields, *_ANSWERS) is not None
    ):
        if not fields.keys() & _ANSWERS:
            raise RecordError(
                "there is a prompt but no completion. Fill it in, or name its field with data.columns"
            )
        messages, is_pair = _pair(fields, columns), True
    elif fields.keys() & _TEXTS:
        text = text_of(one_of(fields, *_TEXTS), "text")
        if not text.strip() or "role" in fields:
            raise RecordError(
                "this is one message, not a conversation" if text.strip() else "the text is empty"
            )
        return text
    else:
        raise RecordError(
            f"no form is recognised in the fields ({brief(', '.join(fields), 80)}). Give messages, prompt and "
            "completion, or text, or name your fields with data.columns"
        )
    if isinstance(fields.get("function_description"), str):
        tools = _glaive_tools(fields["function_description"])[1]
        if tools and messages and messages[0].role == "system":  # it repeats them
            messages[0].content = messages[0].content.partition("{")[0].rstrip(" -\n")
    if system and not (messages and messages[0].role == "system" and messages[0].content == system):
        if messages and messages[0].role == "system":
            raise RecordError("there is a system prompt both as a field and as a message. Keep one")
        messages.insert(0, Message("system", system))
    conversation = checked(messages, [tool_of(tool) for tool in tools], is_pair)
    if flag_of(fields.get("only_last") or 0, "only_last") or (tools and not every_tool_turn):
        for message in conversation.messages[:-1]:
            message.trained = False
    return conversation


def as_record(item: Conversation | str) -> dict[str, Any]:
    """The `messages` form, as mistral-finetune and OpenAI read it."""
    if isinstance(item, str):
        return {"text": item}
    item, messages = item.with_nine_character_ids(), []
    for message in item.messages:
        written = message.as_openai(text_arguments=True)
        if message.calls and not message.content:
            del written["content"]
        messages.append(
            written | ({"weight": 0} if message.role == "assistant" and not message.trained else {})
        )
    return {"messages": messages} | ({"tools": item.tools} if item.tools else {})
