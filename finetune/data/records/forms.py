"""Recognises each form of record, and makes a conversation or a text of it."""

from dataclasses import replace
from typing import Any

from finetune.config.values import as_switch
from finetune.data.dialects import anthropic, google, inline_calls, openai, sharegpt
from finetune.data.dialects.content import text_in
from finetune.data.fields import MESSAGE, RECORD, FilteredOut, LeftOut, ReadState
from finetune.data.records import prompt_completion
from finetune.data.records.images import as_part, place_images, refuse_audio_and_video
from finetune.data.records.messages import (
    REASONING,
    TOOLS,
    Turns,
    messages_in,
    take_mask,
    tools_of,
    turns_of,
)
from finetune.data.records.prompt_completion import ALL_ANSWERS, ANSWERS, INPUTS, PROMPTS, TURNS
from finetune.data.values import Fields, as_flag, clean_name, fields_of, list_of, parse_cell
from finetune.errors import brief
from finetune.tokenizer.conversation import (
    CLOSE,
    Conversation,
    Message,
    RecordError,
    checked,
    reasoning_and_answer,
)

_GENERIC_REASONING = "reasoning"
_MESSAGE_REASONING = MESSAGE + _GENERIC_REASONING
# In a record's reasoning field, these are a setting and not reasoning text.
_REASONING_SETTINGS = ("on", "off", "true", "false", "yes", "no", "none", "low", "medium", "high")

PLACEHOLDER_ANSWER = "?"  # for the answer that is to be generated
_TEXTS = ("text", "content")
# These hold messages only sometimes.
_MAYBE_TURNS = ("contents", "chat", *_TEXTS, "input")
_SYSTEMS = ("system", "system_prompt", "systeminstruction", "system_instruction")
_KWARGS = "chat_template_kwargs"
_THINKING = "enable_thinking"
_ALIASES = {
    "messages": TURNS,
    "prompt": PROMPTS,
    "completion": ANSWERS,
    "text": _TEXTS,
    "input": INPUTS,
    "tools": TOOLS,
    "system": _SYSTEMS,
    "reasoning": REASONING,
}


def names_a_form(names: set[str], columns: dict[str, str]) -> bool:
    """Says whether a table row with these clean names is a header."""
    names = names | {ours for ours, theirs in columns.items() if clean_name(theirs) in names}
    if "prompt" in columns and clean_name(columns["prompt"]) in names:
        return True
    return bool(names & {*TURNS, *_TEXTS, "chat"}) or prompt_completion.has_standard_names(names)


def read_record(raw: Any, state: ReadState) -> Conversation | str:
    """Returns a decoded record's conversation, or its plain text. Raises RecordError if bad."""
    if isinstance(raw, list) and messages_in(raw, "the record", state.columns):
        raw = {"messages": raw}
    fields = fields_of(raw, "the record")
    prompt_completion.refuse_preferences(fields, state)
    if state.columns:
        _rename_columns(fields, state)

    openai.normalize_responses_request(fields)
    inline_calls.normalize_xlam_answers(fields)
    turns = _take_turns(fields, state)
    if turns is None:
        return _plain_text(fields, state)
    if state.is_of_an_earlier_run and not state.asks:  # A false label then left a record out.
        for name in ("label", "kto_tag"):
            if name not in state.ignored and as_flag(fields.get(name)) is False:
                raise FilteredOut(f"its {name} is false")
    conversation = _conversation(turns, fields, state)

    only_last = "only_last" in fields and as_flag(fields.take("only_last") or 0)
    if only_last is None:
        raise RecordError("only_last should be 0 or 1")
    if only_last or (conversation.tools and not state.every_tool_turn):
        for message in conversation.messages[:-1]:
            message.trained = False
    if fields:
        conversation.template_kwargs = _take_template_kwargs(fields, state)
        if take_mask(fields, RECORD, "the record", state) is False:
            for message in conversation.messages:
                message.trained = False
        _restore_columns(fields, state)
        state.check_unused(fields, RECORD)
    return conversation


def _rename_columns(fields: Fields, state: ReadState) -> None:
    """Gives our names to the fields in data.columns, and sets aside those that they outrank."""
    renamed = {}
    used = set()
    outranked: set[str] = set()
    for ours, theirs in state.columns.items():
        name = clean_name(theirs)
        if ours in _ALIASES and name in fields:
            renamed[ours] = fields[name]
            used.add(name)
            outranked.update(_ALIASES[ours])
    if "messages" not in renamed:
        if "prompt" in renamed:
            outranked.update(TURNS)
        elif "text" in renamed:
            outranked.update(TURNS, PROMPTS, ALL_ANSWERS)
    for name in used:
        del fields[name]
    state.set_aside(fields, outranked)
    fields.update(renamed)


def _restore_columns(fields: Fields, state: ReadState) -> None:
    """Undoes `_rename_columns`, so that an unused field is reported under the user's name."""
    for ours, theirs in state.columns.items():
        if (
            ours in fields
            and ours in _ALIASES
            and clean_name(theirs) in map(clean_name, fields.written)
        ):
            fields[clean_name(theirs)] = fields.pop(ours)


def _take_turns(fields: Fields, state: ReadState) -> Turns | None:
    """Takes the record's turns in whichever form it has them, or returns None if it has none."""
    if (written := fields.take(*TURNS)) is not None:
        turns = turns_of(written, state)
        is_unanswered = fields and turns.messages and turns.messages[-1].role != "assistant"
        if is_unanswered and fields.has(*ANSWERS) and state.ignored.isdisjoint(ANSWERS):
            turns.messages.extend(prompt_completion.take_answer(fields, state))
        return turns
    chat = fields.get("chat")
    if isinstance(chat, str) and chat and not messages_in(chat, "chat", state.columns):
        return _glaive_turns(fields, state)
    is_a_question = state.is_sampled and fields.has(*prompt_completion.OTHER_PROMPTS)
    if is_a_question or state.prompt_is_image or prompt_completion.is_prompt_completion(fields):
        return prompt_completion.take_turns(fields, state)
    if "text" in state.columns and "text" in fields:  # whatever it looks like
        return None
    for name in _MAYBE_TURNS:
        if written := messages_in(fields.get(name), name, state.columns):
            del fields[name]
            return turns_of(written, state)
    return None


def _glaive_turns(fields: Fields, state: ReadState) -> Turns:
    turns = turns_of(inline_calls.glaive_turns(fields.pop("chat")), state)
    system = _take_system_prompt(fields, state).removeprefix("SYSTEM:").strip()
    fields["system"], functions = inline_calls.split_glaive_functions(system)
    turns.tools.extend(functions)
    return turns


def _take_system_prompt(fields: Fields, state: ReadState) -> str:
    value = fields.take(*_SYSTEMS)
    if isinstance(value, dict):
        return google.gemini_system_text(value, state)
    return text_in(value, "the system prompt", state)


def _take_tools(turns: Turns, fields: Fields, state: ReadState) -> list[Any]:
    """Takes the tools from the first place that has any. Others are left, to be reported."""
    if isinstance(fields.get("function_description"), str):
        _, functions = inline_calls.split_glaive_functions(fields.pop("function_description"))
        if functions:
            if _starts_with_system(turns.messages):  # It repeats the functions.
                first = turns.messages[0]
                first.content = inline_calls.text_before_glaive_functions(first.content)
            return functions
    names = [name for name in TOOLS if name not in state.ignored]
    listed = list_of(fields.take(*names), "tools") or anthropic.take_bedrock_tools(fields, state)
    return listed + [tool for tool in turns.tools if tool not in listed]


def _conversation(turns: Turns, fields: Fields, state: ReadState) -> Conversation:
    messages = turns.messages
    place_images(messages, fields, state)
    images = Conversation(messages).images
    tools = []
    if fields or turns.tools:
        tools = tools_of(_take_tools(turns, fields, state), state)
        if system := _take_system_prompt(fields, state):
            if not _starts_with_system(messages):
                messages.insert(0, Message("system", system))
            elif messages[0].content != system:
                raise RecordError(
                    "there is a system prompt both as a field and as a message. Keep one"
                )
    if state.default_system and messages and not _starts_with_system(messages):
        messages.insert(0, Message("system", state.default_system))
    if state.asks and messages and messages[-1].role != "assistant":
        messages = [*messages, Message("assistant", PLACEHOLDER_ANSWER)]
    reasoning_field = _reasoning_field(messages, fields)
    messages = _read_reasoning(messages, fields, state)
    if tools or any(message.role == "tool" for message in messages):
        inline_calls.read_xlam_calls(messages, tools, state)
        messages = inline_calls.read_hermes_tags(messages, bool(tools), state)
        messages = sharegpt.split_observations(messages)
    conversation = checked(messages, tools, turns.is_prompt_completion, state.allows_empty_prompt)
    if images and len(conversation.images) < len(images):
        raise RecordError(
            "an image is in a tool's result or follows the last answer, where it would be lost. "
            "Put it in a user's message that is answered"
        )
    conversation.has_text_prompt = turns.has_text_prompt
    conversation.ignored = state.ignored
    conversation.reasoning_field = reasoning_field
    conversation.is_of_an_earlier_run = state.is_of_an_earlier_run
    return conversation


def _is_reasoning_text(value: Any) -> bool:
    return isinstance(value, str) and value.strip().lower() not in ("", *_REASONING_SETTINGS)


def _has_reasoning(message: Message) -> bool:
    if message.reasoning or CLOSE in message.content:
        return True
    return bool(reasoning_and_answer(message.content)[0])


def _reasoning_field(messages: list[Message], fields: Fields) -> str:
    """Returns the name in data.ignore_fields that drops all of this record's reasoning.

    It is `reasoning`, unless the record has a field of that name which is something else.
    """
    if not fields.has(_GENERIC_REASONING):
        return _GENERIC_REASONING
    answers = [message for message in messages if message.role == "assistant"]
    if _is_reasoning_text(fields[_GENERIC_REASONING]) and not any(map(_has_reasoning, answers)):
        return _GENERIC_REASONING
    return _MESSAGE_REASONING


def _merge_reasoning_rows(messages: list[Message]) -> list[Message]:
    """Merges each message that holds only reasoning, as some dialects have, with its answer."""
    merged = messages[:1]
    for message in messages[1:]:
        row = merged[-1]
        is_reasoning_row = row.reasoning and not (row.content.strip() or row.calls)
        if not is_reasoning_row or message.role != "assistant":
            merged.append(message)
            continue
        if row.trained != message.trained:
            raise RecordError("reasoning and its answer are one turn, so give them one weight")
        reasoning = "\n\n".join(text for text in (row.reasoning, message.reasoning) if text)
        merged[-1] = replace(message, reasoning=reasoning)
    return merged


def _read_reasoning(messages: list[Message], fields: Fields, state: ReadState) -> list[Message]:
    """Gives the record's reasoning field to its last answer, and drops any ignored reasoning."""
    names = (_reasoning_field(messages, fields), _MESSAGE_REASONING)
    is_ignored = not state.ignored.isdisjoint(names)
    messages = _merge_reasoning_rows(messages)
    answers = [message for message in messages if message.role == "assistant"]
    for name in REASONING if answers else ():
        if name in state.ignored or not _is_reasoning_text(fields.get(name)):
            continue
        last = answers[-1]
        existing = last.reasoning or reasoning_and_answer(last.content)[0]
        if is_ignored or fields[name].strip() == existing.strip():
            del fields[name]
        elif not _has_reasoning(last):
            last.reasoning = fields.pop(name)
    for answer in answers:
        if is_ignored:
            _, answer.content = reasoning_and_answer(answer.content)
        # An agent's log copies the start of what the model said into a field named `thought`.
        if is_ignored or answer.content.lstrip().startswith(answer.reasoning.strip()):
            answer.reasoning = ""
    return messages


def _take_template_kwargs(fields: Fields, state: ReadState) -> dict[str, Any]:
    value = None if _KWARGS in state.ignored else fields.take(_KWARGS)
    if isinstance(value, str):
        value = parse_cell(value, _KWARGS) if value.strip() else None
    if not isinstance(value, dict | None):
        raise RecordError(f'{_KWARGS} should be an object, such as {{"enable_thinking": false}}')
    # A table gives each record its neighbours' names, as nulls. They must not override the run's.
    given = value or {}
    kwargs = {str(name): as_switch(item) for name, item in given.items() if item is not None}
    thinks = as_flag(fields.get(_THINKING))  # A table gives this one a separate column.
    if thinks is not None and _THINKING not in state.ignored and _THINKING not in kwargs:
        del fields[_THINKING]
        kwargs[_THINKING] = thinks
    return kwargs


def _plain_text(fields: Fields, state: ReadState) -> str:
    refuse_audio_and_video(fields, state)
    if fields.keys().isdisjoint(_TEXTS):
        if prompt_completion.has_standard_names(map(clean_name, fields.written)):
            raise RecordError("the prompt or the completion is empty")
        for name in fields.written:
            if clean_name(name) in (*TURNS, clean_name(state.columns.get("messages", "chat"))):
                raise RecordError(f"{brief(name, 40)} is empty")
        names = ", ".join(str(name) for name in fields.written)
        raise RecordError(
            f"no form is recognised in the fields ({brief(names, 80)}). "
            "Give messages, prompt and completion, or text, or name your fields with data.columns"
        )
    text = text_in(fields.take(*_TEXTS), "text", state, is_context=False)
    if not text.strip():
        raise RecordError("the text is empty")
    if "role" in fields:
        raise RecordError("this is one message, not a conversation")
    if fields:
        if take_mask(fields, RECORD, "the record", state) is False and not state.asks:
            state.notes.add("targetless")
            raise LeftOut("it is marked as not to be trained")
        _restore_columns(fields, state)
        state.note_unused(fields, RECORD)
    return text


def _starts_with_system(messages: list[Message]) -> bool:
    return bool(messages) and messages[0].role == "system"


def as_record(item: Conversation | str, folder: str = "") -> dict[str, Any]:
    """Returns the record in the `messages` form, as mistral-finetune and OpenAI read it.

    The paths of images are absolute, except for those within `folder`.
    """
    if isinstance(item, str):
        return {"text": item}
    messages = []
    for message in item.with_nine_character_ids().messages:
        written = message.as_openai(text_arguments=True)
        if message.images:
            written["content"] = message.parts([as_part(each, folder) for each in message.images])
        if message.calls and not message.content:
            del written["content"]
        if message.role == "assistant" and not message.trained:
            written["weight"] = 0
        messages.append(written)
    record: dict[str, Any] = {"messages": messages}
    if item.tools:
        record["tools"] = item.tools
    if item.template_kwargs:
        record[_KWARGS] = item.template_kwargs
    return record
