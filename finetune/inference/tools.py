"""The tools and the environment that an episode may use, with TRL's interfaces. Rank 0 only."""

import copy
import inspect
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

from finetune.config.sections import ObjectiveConfig
from finetune.data.items import Item
from finetune.errors import UserError, brief
from finetune.io.user_calls import FAILURES, PendingCall, TimedOut, start_call
from finetune.io.user_functions import load_function, short_name
from finetune.tokenizer import probes
from finetune.tokenizer.codec import Codec, starts_with
from finetune.tokenizer.conversation import Call, Conversation, Message, RecordError

_ANSWER = replace(probes.ANSWERED, trained=True)
CALL_SECONDS = 60.0  # unless objective.timeout is set
_NO_TOOLS = ("reset", "get_reward")  # of an environment's public methods


class Toolbox:
    def __init__(self, objective: ObjectiveConfig, files: dict[str, ModuleType]) -> None:
        """Loads the functions, and makes one environment to learn its tools from."""
        self.seconds = objective.timeout or CALL_SECONDS
        self._functions = [load_function(n, "objective.tools", files) for n in objective.tools]
        self._environments: list[Any] = []  # which are made once, and reset for each episode
        self.environment_name = short_name(objective.environment or "")
        self._factory = None
        if objective.environment:
            self._factory = load_function(objective.environment, "objective.environment", files)
        (first,) = self.environments(1)
        if self._factory and not callable(getattr(first, "reset", None)):
            raise UserError(
                f"objective.environment: {self.environment_name} has no method reset(**row). "
                "Add one."
            )
        self.gives_reward = callable(getattr(first, "get_reward", None))
        self.schemas = [_schema(tool) for tool in self._tools(first)]
        if len(self._by_name(first)) < len(self.schemas):
            raise UserError("Two of the tools have the same name. Rename one.")

    def environments(self, count: int) -> list[Any]:
        """Returns an environment for each of so many episodes, or as many times None."""
        while len(self._environments) < count:
            factory = self._factory or (lambda: None)
            self._environments.append(self._result(factory, "objective.environment", "()"))
        return self._environments[:count]

    def _result(self, function: Callable[[], Any], place: str, method: str) -> Any:
        """Returns the value of a part of the environment that must not fail."""
        who = f"{place}: the environment {self.environment_name}{method}"
        try:
            return start_call(function, self.seconds).result()
        except TimedOut:
            raise UserError(
                f"{who} did not return within {self.seconds:g} s. "
                "Fix it, or raise objective.timeout."
            ) from None
        except FAILURES as error:
            raise UserError(
                f"{who} raised {type(error).__name__}: {brief(error)}. Fix it."
            ) from error

    def _tools(self, environment: Any) -> list[Callable[..., Any]]:
        # The class is searched, since looking through an instance would run its properties.
        members = inspect.getmembers(type(environment), inspect.isfunction)
        names = [name for name, _ in members if not name.startswith("_") and name not in _NO_TOOLS]
        return [*self._functions, *(getattr(environment, name) for name in names)]

    def _by_name(self, environment: Any) -> dict[str, Callable[..., Any]]:
        return {tool.__name__: tool for tool in self._tools(environment)}

    def opening(self, asked: Conversation, item: Item, environment: Any) -> Conversation:
        """Resets the environment, and returns the prompt with the tools and its observation."""
        ours = {schema["function"]["name"] for schema in self.schemas}
        listed = [tool for tool in asked.tools if tool["function"]["name"] not in ours]
        asked = replace(asked, tools=[*listed, *self.schemas])
        if environment is None:
            return asked
        place = f"{item.path}, line {item.line}"
        row = copy.deepcopy(item.fields) if isinstance(item.fields, dict) else {}
        observation = self._result(partial(environment.reset, **row), place, ".reset")
        *earlier, last = asked.messages
        text = last.content + ("" if observation is None else _text_of(observation))
        if not text.strip():
            raise UserError(
                f"{place}: the prompt is empty, and {self.environment_name}.reset returned no "
                "text. Return the task from it, or name its field with data.columns.prompt."
            )
        return replace(asked, messages=[*earlier, replace(last, content=text)])

    def start(self, call: Call, environment: Any) -> PendingCall:
        tools = self._by_name(environment)

        def run() -> Any:
            if call.name not in tools:
                raise ValueError(f"Tool {call.name} not found.")
            return tools[call.name](**copy.deepcopy(call.arguments))

        return start_call(run, self.seconds)

    def result(self, call: Call, pending: PendingCall) -> tuple[Message, bool]:
        """Returns the tool's message, and whether it failed. The model is told why, as in TRL."""
        has_failed = True
        try:
            value = pending.result()
            has_failed = False
        except TimedOut:
            value = {"error": f"The call did not return within {self.seconds:g} seconds."}
        except FAILURES as error:
            value = {"error": str(error)}
        return Message("tool", _text_of(value), call_id=call.id, name=call.name), has_failed


def _schema(tool: Callable[..., Any]) -> dict[str, Any]:
    from transformers.utils import get_json_schema  # it takes a second to import

    try:
        return get_json_schema(tool)
    except Exception as error:  # it has several of its own
        name = getattr(tool, "__name__", type(tool).__name__)
        raise UserError(
            f"The tool {name} can't be described to the model ({brief(error)}). Give it type "
            "hints, and a docstring that lists each argument under `Args:`."
        ) from error


def _text_of(value: Any) -> str:
    """Returns a result or an observation as text. A list may be one of content blocks."""
    blocks = value if isinstance(value, list) else []
    kinds = {str(block.get("type")) if isinstance(block, dict) else "" for block in blocks}
    if kinds & {"image", "audio", "video"}:
        raise UserError("A tool or an environment returned media, and only text can be trained.")
    if kinds == {"text"}:
        value = "".join(str(block.get("text", "")) for block in blocks)
    try:
        return str(value).encode(errors="replace").decode()
    except Exception as error:  # such as an integer with too many digits
        return str({"error": str(error)})


def _exchange(asked: Conversation, calls: list[Call], results: list[Message]) -> Conversation:
    """Returns a made-up conversation in which the model makes the calls, and gets the results."""
    messages = [probes.ASKED, Message("assistant", calls=calls, trained=True), *results]
    return Conversation(messages, asked.tools, template_kwargs=asked.template_kwargs)


def end_of_a_call(codec: Codec, tools: list[dict[str, Any]]) -> int:
    """Returns the token that ends a turn of calls, and refuses a chat format without tools."""
    call = replace(probes.CALL, name=tools[0]["function"]["name"])
    result = Message("tool", probes.ANSWER, call_id=call.id, name=call.name)
    exchange = _exchange(Conversation([], tools), [call], [result])
    try:
        codec.samples(replace(exchange, messages=[*exchange.messages, _ANSWER]), Counter())
        return codec.turns(exchange, set()).turn_at(1).answer[-1]
    except RecordError as error:
        raise UserError(f"The model can't be given tools, since {error}.") from None


def result_tokens(
    codec: Codec, asked: Conversation, calls: list[Call], results: list[Message]
) -> list[int]:
    """Returns what the chat format writes from the end of the calls up to the next answer.

    The model's own tokens are never decoded and encoded again, so these are cut from a made-up
    exchange. Raises RecordError if the results can't be written.
    """
    exchange = _exchange(asked, calls, results)
    whole = codec.prompt(exchange)
    turn = codec.turns(exchange, set()).turn_at(1)
    called = turn.context + turn.answer
    if starts_with(whole, called):
        return whole[len(called) :]
    # The format writes an earlier turn differently from a last one, so its end is counted out.
    ends = [place for place, token in enumerate(whole) if token == called[-1]]
    if len(ends) < called.count(called[-1]):
        raise RecordError("the chat format ends a call differently once it has a result")
    return whole[ends[called.count(called[-1]) - 1] + 1 :]
