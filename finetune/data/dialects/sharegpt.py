"""Reads ShareGPT's rows of calls and results, and LLaMA-Factory's content parts."""

from finetune.data.dialects.content import TurnContent, calls_in
from finetune.data.fields import ReadState
from finetune.data.values import Fields, json_text, list_of, parse_cell, text_of
from finetune.tokenizer.conversation import Message, RecordError


def add_call_row(messages: list[Message], row: Message) -> None:
    """Adds a function_call row to the assistant's turn before it, or else as a new turn."""
    if not messages or messages[-1].role != "assistant":
        row.role = "assistant"
        messages.append(row)
        return
    turn = messages[-1]
    if turn.trained != row.trained:
        raise RecordError("an answer's text and its calls are one turn, so give them one weight")
    turn.calls += row.calls
    turn.reasoning += row.reasoning


def _split_observation(observation: Message, count: int) -> list[Message]:
    try:
        values = parse_cell(observation.content, "")
    except RecordError:
        return [observation]
    if not isinstance(values, list) or len(values) != count:
        return [observation]
    results = []
    for value in values:
        write = json_text if isinstance(value, dict | list | None) else text_of
        results.append(Message("tool", write(value, "a result")))
    return results


def split_observations(messages: list[Message]) -> list[Message]:
    """Splits each observation that answers several calls into one result for each call."""
    split = messages[:1]
    for index in range(1, len(messages)):
        message = messages[index]
        count = len(messages[index - 1].calls)
        has_more_results = index + 1 < len(messages) and messages[index + 1].role == "tool"
        if message.role == "tool" and count > 1 and not (message.call_id or has_more_results):
            split += _split_observation(message, count)
        else:
            split.append(message)
    return split


def _llama_factory_tool_call(part: Fields, content: TurnContent, state: ReadState) -> None:
    if not part.has("value"):
        raise RecordError(f"{content.what} has a tool_call part without a value")
    content.calls += calls_in(part.take("value"), state)


def _llama_factory_tools(part: Fields, content: TurnContent, state: ReadState) -> None:
    content.tools += list_of(part.take("value"), "tools")


LLAMA_FACTORY_PART_TYPES = {"tool_call": _llama_factory_tool_call, "tools": _llama_factory_tools}
