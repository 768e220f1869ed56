"""Recognises each form of record, and makes a conversation or a text of it."""

from dataclasses import replace
from typing import Any

from finetune.config.values import as_switch
from finetune.data.dialects import anthropic, google, inline_calls, openai, sharegpt
from finetune.data.dialects.content import text_in
from finetune.data.fields import MESSAGE, RECORD, Account, LeftOut
from finetune.data.records import prompt_completion
from finetune.data.records.messages import (
    REASONING,
    TOOLS,
    Turns,
    leave_out_if_unwanted,
    messages_in,
    take_mask,
    tools_of,
    turns_of,
)
from finetune.data.values import (
    Fields,
    as_flag,
    clean_name,
    fields_of,
    flag_of,
    list_of,
    parse_cell,
)
from finetune.errors import brief
from finetune.tokenizer.conversation import (
    CLOSE,
    Conversation,
    Message,
    RecordError,
    checked,
    thought_and_answer,
)

_ALL = "reasoning"
_ALL_IN_MESSAGES = MESSAGE + _ALL
# In a record's reasoning field, these are a setting and not a thought.
_SETTINGS = ("on", "off", "true", "false", "yes", "no", "none", "low", "medium", "high")


def _is_thought(value: Any) -> bool:
    return isinstance(value, str) and value.strip().lower() not in ("", *_SETTINGS)


def _thinks(message: Message) -> bool:
    if message.reasoning or CLOSE in message.content:
        return True
    thought, _ = thought_and_answer(message.content)
    return bool(thought)


def name_of_all(messages: list[Message], fields: Fields) -> str:
    """The name in data.ignore_fields that leaves out this record's reasoning, in every spelling.

    It is `reasoning`, unless the record has a field of that name which is something else.
    """
    if not fields.has(_ALL):
        return _ALL
    answers = [message for message in messages if message.role == "assistant"]
    if _is_thought(fields[_ALL]) and not any(map(_thinks, answers)):
        return _ALL
    return _ALL_IN_MESSAGES


def _with_thought_rows_joined(messages: list[Message]) -> list[Message]:
    """Some dialects give a thought a message of its own, before its answer."""
    joined = messages[:1]
    for message in messages[1:]:
        row = joined[-1]
        is_thought_row = row.reasoning and not (row.content.strip() or row.calls)
        if not is_thought_row or message.role != "assistant":
            joined.append(message)
            continue
        if row.trained != message.trained:
            raise RecordError("a thought and its answer are one turn, so give them one weight")
        reasoning = "\n\n".join(text for text in (row.reasoning, message.reasoning) if text)
        joined[-1] = replace(message, reasoning=reasoning)
    return joined


def with_reasoning_read(messages: list[Message], fields: Fields, account: Account) -> list[Message]:
    """A record's own reasoning leads to its last answer, unless that has some already."""
    is_ignored = not account.ignored.isdisjoint((name_of_all(messages, fields), _ALL_IN_MESSAGES))
    messages = _with_thought_rows_joined(messages)
    answers = [message for message in messages if message.role == "assistant"]
    for name in REASONING if answers else ():
        if name in account.ignored or not _is_thought(fields.get(name)):
            continue
        last = answers[-1]
        own = last.reasoning or thought_and_answer(last.content)[0]
        if is_ignored or fields[name].strip() == own.strip():
            del fields[name]
        elif not _thinks(last):
            last.reasoning = fields.pop(name)
    for answer in answers:
        if is_ignored:
            _, answer.content = thought_and_answer(answer.content)
        # An agent's log copies the start of what the model said into a field named `thought`.
        if is_ignored or answer.content.lstrip().startswith(answer.reasoning.strip()):
            answer.reasoning = ""
    return messages


TURNS = prompt_completion.TURNS
UNANSWERED = "?"  # stands in for the answer that is to be generated
_TEXTS = ("text", "content")
# These hold messages only sometimes.
_MAYBE_TURNS = ("contents", "chat", *_TEXTS, "input")
_SYSTEMS = ("system", "system_prompt", "systeminstruction", "system_instruction")
_KWARGS = "chat_template_kwargs"
_THINKING = "enable_thinking"
_SPELLINGS = {
    "messages": TURNS,
    "prompt": prompt_completion.PROMPTS,
    "completion": prompt_completion.ANSWERS,
    "text": _TEXTS,
    "input": prompt_completion.INPUTS,
    "tools": TOOLS,
    "system": _SYSTEMS,
    "reasoning": REASONING,
}


def names_a_form(names: set[str], columns: dict[str, str]) -> bool:
    """Whether a table row with these tidy names is a header."""
    names = names | {ours for ours, theirs in columns.items() if clean_name(theirs) in names}
    if "prompt" in columns and clean_name(columns["prompt"]) in names:
        return True
    return bool(names & {*TURNS, *_TEXTS, "chat"}) or prompt_completion.names_a_pair(names)


def read_record(raw: Any, account: Account) -> Conversation | str:
    if isinstance(raw, list) and messages_in(raw, "the record", account.columns):
        raw = {"messages": raw}
    fields = fields_of(raw, "the record")
    prompt_completion.refuse_preferences(fields, account)
    if account.columns:
        _rename_columns(fields, account)

    openai.respell_request(fields)
    inline_calls.respell_answers(fields)
    turns = _take_turns(fields, account)
    if turns is None:
        return _plain_text(fields, account)
    if not account.asks:
        leave_out_if_unwanted(fields, account)
    conversation = _conversation(turns, fields, account)

    only_last = "only_last" in fields and flag_of(fields.take("only_last") or 0, "only_last")
    if only_last or (conversation.tools and not account.every_tool_turn):
        for message in conversation.messages[:-1]:
            message.trained = False
    if fields:
        conversation.template_kwargs = _take_template_kwargs(fields, account)
        if take_mask(fields, RECORD, "the record", account) is False:
            for message in conversation.messages:
                message.trained = False
        _restore_columns(fields, account)
        account.close(fields, RECORD)
    return conversation


def _rename_columns(fields: Fields, account: Account) -> None:
    """A field that data.columns names outranks those that would be found without it."""
    renamed = {}
    used = set()
    outranked: set[str] = set()
    for ours, theirs in account.columns.items():
        name = clean_name(theirs)
        if ours in _SPELLINGS and name in fields:
            renamed[ours] = fields[name]
            used.add(name)
            outranked.update(_SPELLINGS[ours])
    if "messages" not in renamed:
        if "prompt" in renamed:
            outranked.update(TURNS)
        elif "text" in renamed:
            outranked.update(
                TURNS,
                prompt_completion.PROMPTS,
                prompt_completion.ANSWERS,
                prompt_completion.OTHER_ANSWERS,
            )
    for name in used:
        del fields[name]
    set_aside = Fields({name: fields.pop(name) for name in outranked if name in fields})
    set_aside.written = fields.written
    account.name_unused(set_aside, RECORD)
    fields.update(renamed)


def _restore_columns(fields: Fields, account: Account) -> None:
    """So that one which this form has no use for is reported under the user's name."""
    for ours, theirs in account.columns.items():
        if ours in fields and clean_name(theirs) in map(clean_name, fields.written):
            fields[clean_name(theirs)] = fields.pop(ours)


def _take_turns(fields: Fields, account: Account) -> Turns | None:
    """None if the record is no conversation."""
    account.form = "conversation"
    if (written := fields.take(*TURNS)) is not None:
        return _with_answer(turns_of(written, account), fields, account)
    chat = fields.get("chat")
    if isinstance(chat, str) and chat and not messages_in(chat, "chat", account.columns):
        return _glaive_turns(fields, account)
    if prompt_completion.is_pair(fields):
        account.form = "pair"
        return prompt_completion.take_pair(fields, account)
    if "text" in account.columns and "text" in fields:  # whatever it looks like
        return None
    for name in _MAYBE_TURNS:
        if written := messages_in(fields.get(name), name, account.columns):
            del fields[name]
            return turns_of(written, account)
    return None


def _with_answer(turns: Turns, fields: Fields, account: Account) -> Turns:
    """The answer to the last turn may be a field of its own."""
    is_open = fields and turns.messages and turns.messages[-1].role != "assistant"
    if (
        is_open
        and fields.has(*prompt_completion.ANSWERS)
        and account.ignored.isdisjoint(prompt_completion.ANSWERS)
    ):
        turns.messages.extend(prompt_completion.take_answer(fields, account))
    return turns


def _glaive_turns(fields: Fields, account: Account) -> Turns:
    turns = turns_of(inline_calls.turns_in(fields.pop("chat")), account)
    system = _take_system_prompt(fields, account).removeprefix("SYSTEM:").strip()
    fields["system"], functions = inline_calls.split_functions(system)
    turns.tools.extend(functions)
    return turns


def _take_system_prompt(fields: Fields, account: Account) -> str:
    value = fields.take(*_SYSTEMS)
    if isinstance(value, dict):
        return google.system_text(value, account)
    return text_in(value, "the system prompt", account)


def _take_tools(turns: Turns, fields: Fields, account: Account) -> list[Any]:
    """From the first place that has any. Those in another field are left, to be reported."""
    if isinstance(fields.get("function_description"), str):
        _, functions = inline_calls.split_functions(fields.pop("function_description"))
        if functions:
            if _starts_with_system(turns.messages):  # which repeats them
                first = turns.messages[0]
                first.content = inline_calls.text_before_functions(first.content)
            return functions
    names = [name for name in TOOLS if name not in account.ignored]
    listed = list_of(fields.take(*names), "tools") or anthropic.take_tools(fields, account)
    return listed + [tool for tool in turns.tools if tool not in listed]


def _conversation(turns: Turns, fields: Fields, account: Account) -> Conversation:
    messages = turns.messages
    tools = []
    if fields or turns.tools:
        tools = tools_of(_take_tools(turns, fields, account), account)
        if system := _take_system_prompt(fields, account):
            _add_system_prompt(messages, system)
    if account.asks and messages and messages[-1].role != "assistant":
        messages = [*messages, Message("assistant", UNANSWERED)]
    reasoning_field = name_of_all(messages, fields)
    messages = with_reasoning_read(messages, fields, account)
    if tools or any(message.role == "tool" for message in messages):
        inline_calls.read_calls(messages, tools, account)
        messages = inline_calls.with_tags_read(messages, bool(tools), account)
        messages = sharegpt.with_a_result_for_each_call(messages)
    conversation = checked(messages, tools, is_pair=account.form == "pair")
    conversation.ignored = account.ignored
    conversation.reasoning_field = reasoning_field
    conversation.is_of_an_earlier_run = account.is_of_an_earlier_run
    return conversation


def _take_template_kwargs(fields: Fields, account: Account) -> dict[str, Any]:
    kwargs = {}
    if _KWARGS not in account.ignored:
        kwargs = _template_kwargs(fields.take(_KWARGS))
    thinks = as_flag(fields.get(_THINKING))  # a table gives it a column of its own
    if thinks is not None and _THINKING not in account.ignored and _THINKING not in kwargs:
        del fields[_THINKING]
        kwargs[_THINKING] = thinks
    return kwargs


def _template_kwargs(value: Any) -> dict[str, Any]:
    if isinstance(value, str):
        value = parse_cell(value, _KWARGS) if value.strip() else None
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise RecordError(f'{_KWARGS} should be an object, such as {{"enable_thinking": false}}')
    # A table gives each record its neighbours' names, as nulls. They must not override the run's.
    return {str(name): as_switch(item) for name, item in value.items() if item is not None}


def _plain_text(fields: Fields, account: Account) -> str:
    if fields.keys().isdisjoint(_TEXTS):
        if prompt_completion.names_a_pair(map(clean_name, fields.written)):
            raise RecordError("the prompt or the completion is empty")
        for name in fields.written:
            if clean_name(name) in (*TURNS, clean_name(account.columns.get("messages", "chat"))):
                raise RecordError(f"{brief(name, 40)} is empty")
        names = ", ".join(str(name) for name in fields.written)
        raise RecordError(
            f"no form is recognised in the fields ({brief(names, 80)}). "
            "Give messages, prompt and completion, or text, or name your fields with data.columns"
        )
    account.form = "text" if fields.has("text") else "content"
    text = text_in(fields.take(*_TEXTS), "text", account, is_context=False)
    if not text.strip():
        raise RecordError("the text is empty")
    if "role" in fields:
        raise RecordError("this is one message, not a conversation")
    if fields:
        if take_mask(fields, RECORD, "the record", account) is False and not account.asks:
            account.notes.add("targetless")
            raise LeftOut("it is marked as not to be trained")
        _restore_columns(fields, account)
        account.name_unused(fields, RECORD)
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
    record: dict[str, Any] = {"messages": messages}
    if item.tools:
        record["tools"] = item.tools
    if item.template_kwargs:
        record[_KWARGS] = item.template_kwargs
    return record
