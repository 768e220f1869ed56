"""The tools and the environment that an episode may use, with TRL's interfaces. Rank 0 only."""

import copy
import inspect
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any

from finetune.config.sections import ObjectiveConfig
from finetune.data.items import Item
from finetune.errors import UserError, brief
from finetune.inference.function_images import OpenedImages
from finetune.io.user_calls import FAILURES, LoopBlocked, PendingCall, TimedOut, start_call
from finetune.io.user_functions import load_function, load_functions, short_name
from finetune.tokenizer import probes
from finetune.tokenizer.codec import Codec
from finetune.tokenizer.conversation import IMAGE_MARK, Call, Conversation, Message, RecordError

_ANSWER = replace(probes.ANSWERED, trained=True)
CALL_SECONDS = 60.0  # unless objective.timeout is set
_CHOICE = "environment"  # the field that chooses among several
_USUAL_NAME = re.compile(r"[\w-]{1,64}", re.ASCII)
_NO_TOOLS = ("reset", "get_reward")  # of an environment's public methods


class Toolbox:
    def __init__(self, objective: ObjectiveConfig, files: dict[str, ModuleType]) -> None:
        """Loads the functions, and makes one environment of each kind to learn its tools from.

        As in TRL, a dict of factories gives each record the one that its `environment` names.
        """
        self.seconds = objective.timeout or CALL_SECONDS
        self._functions = [load_function(n, "objective.tools", files) for n in objective.tools]
        self._name = short_name(objective.environment or "")
        self._factories: dict[str | None, Callable[[], Any]] = {None: lambda: None}
        if objective.environment:
            self._factories = load_functions(objective.environment, "objective.environment", files)
        # Environments are made once, and reset for each episode.
        self._pools = {choice: [self._new(choice)] for choice in self._factories}
        self._schemas: dict[str | None, list[dict[str, Any]]] = {}
        self.kinds_with_a_reward: list[type] = []
        for choice, (first,) in self._pools.items():
            if objective.environment and not callable(getattr(first, "reset", None)):
                raise UserError(
                    f"objective.environment: {choice or self._name} makes no object with a method "
                    "reset(**row). Add one."
                )
            if hasattr(first, "get_reward") and type(first) not in self.kinds_with_a_reward:
                self.kinds_with_a_reward.append(type(first))
            self._schemas[choice] = [_schema(tool) for tool in self._tools(first)]
            names = Counter(tool.__name__ for tool in self._tools(first))
            for name in (name for name in names if names[name] > 1):
                raise UserError(f"Two of the tools have the name {name}. Rename one.")
        self.schemas = [schema for schemas in self._schemas.values() for schema in schemas]

    def environments(self, items: Sequence[Item]) -> list[Any]:
        """Returns an environment of its own for each item's episode, or as many times None."""
        taken: Counter[str | None] = Counter()
        environments = []
        for choice in map(self.choice_of, items):
            if taken[choice] == len(self._pools[choice]):
                self._pools[choice].append(self._new(choice))
            environments.append(self._pools[choice][taken[choice]])
            taken[choice] += 1
        return environments

    def choice_of(self, item: Item) -> str | None:
        """Returns the name of the record's factory, or None if there is only one."""
        if None in self._factories:
            return None
        choice = str(item.fields.get(_CHOICE) if isinstance(item.fields, dict) else None)
        if choice not in self._factories:
            raise UserError(
                f"{item.path}, line {item.line}: its field `{_CHOICE}` is {brief(choice, 60)}. "
                f"Set it to one of {self._name}: {', '.join(map(str, self._factories))}."
            )
        return choice

    def _new(self, choice: str | None) -> Any:
        who = f"objective.environment: the environment {choice or self._name}()"
        return self._result(self._factories[choice], who)

    def _result(self, function: Callable[[], Any], who: str) -> Any:
        """Returns the value of a part of the environment that must not fail."""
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

    def opening(self, asked: Conversation, item: Item, environment: Any) -> Conversation:
        """Resets the environment, and returns the prompt with the tools and its observation."""
        choice = self.choice_of(item)
        ours = {schema["function"]["name"] for schema in self._schemas[choice]}
        listed = [tool for tool in asked.tools if tool["function"]["name"] not in ours]
        asked = replace(asked, tools=[*listed, *self._schemas[choice]])
        if environment is None:
            return asked
        place = f"{item.path}, line {item.line}"
        method = f"{type(environment).__name__}.reset"
        row = copy.deepcopy(item.fields) if isinstance(item.fields, dict) else {}
        if choice is not None:
            del row[_CHOICE]
        if images := OpenedImages().of(item, asked):
            in_columns = {"images": images, "image": images[0]}
            row |= {name: in_columns[name] for name in in_columns if name in row}
        value = self._result(lambda: environment.reset(**row), f"{place}: the environment {method}")
        observation = "" if value is None else _text_of(value, f"{place}: {method}")
        *earlier, last = asked.messages
        # A column such as `question` is read as the prompt, and reset may ask it in its own words.
        is_repeated = asked.has_text_prompt and "".join(last.texts) in observation
        marks = IMAGE_MARK * len(last.images)
        text = (marks if is_repeated else last.content) + observation
        if not text.strip():
            raise UserError(
                f"{place}: the prompt is empty, and {method} returned no text. "
                "Return the task from it, or name its field with data.columns.prompt."
            )
        return replace(asked, messages=[*earlier, replace(last, content=text)])

    def start(self, call: Call, environment: Any) -> PendingCall:
        tools = {tool.__name__: tool for tool in self._tools(environment)}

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
        except LoopBlocked:
            raise UserError(
                f"The async tool {call.name}, or another beside it, ran for {self.seconds:g} s "
                "without awaiting, which holds up every other call. Make it a plain function, "
                "since that can be interrupted."
            ) from None
        except TimedOut:
            value = {"error": f"The call did not return within {self.seconds:g} seconds."}
        except FAILURES as error:
            value = {"error": str(error)}
        text = _text_of(value, f"The tool {call.name}")
        return Message("tool", text, call_id=call.id, name=call.name), has_failed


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


def _text_of(value: Any, who: str) -> str:
    """Returns a result or an observation as text. A list may be one of content blocks."""
    blocks = value if isinstance(value, list) else []
    kinds = {str(block.get("type")) if isinstance(block, dict) else "" for block in blocks}
    if kinds & {"image", "audio", "video"}:
        raise UserError(f"{who} returned media, and only text can be trained. Return text.")
    if kinds == {"text"}:
        value = "".join(str(block.get("text", "")) for block in blocks)
    try:
        return str(value).encode(errors="replace").decode()
    except Exception as error:  # such as an integer with too many digits
        return str({"error": str(error)})


def _exchange(asked: Conversation, calls: list[Call], results: list[Message]) -> Conversation:
    """Returns a made-up conversation in which the model makes the calls, and gets the results."""
    messages = [probes.ASKED, Message("assistant", calls=calls, trained=True), *results, _ANSWER]
    return Conversation(messages, asked.tools, template_kwargs=asked.template_kwargs)


def _after_the_calls(codec: Codec, exchange: Conversation) -> list[int]:
    """Returns the token that ends the exchange's calls, and all that precedes its next answer."""
    whole = codec.prompt(replace(exchange, messages=exchange.messages[:-1]))
    turn = codec.turns(exchange, set()).turn_at(1)
    called = turn.context + turn.answer
    # The format may write an earlier turn differently from a last one, so its end is counted out.
    ends = [place for place, token in enumerate(whole) if token == called[-1]]
    if len(ends) >= called.count(called[-1]):
        return whole[ends[called.count(called[-1]) - 1] :]
    # GLM and Olmo end it with another token once it has a result.
    written, calls = ("".join(map(chr, tokens)) for tokens in (whole, turn.answer[:-1]))
    tails = (calls[start:] for start in range(len(calls) // 2))
    if tail := next((tail for tail in tails if tail in written), None):
        for place in range(written.index(tail) + len(tail), len(whole)):
            if whole[place] in codec.added.values():
                return whole[place:]
    raise RecordError("the chat format writes no token that ends a call")


def end_of_a_call(codec: Codec, tools: list[dict[str, Any]]) -> int:
    """Returns the token that ends a turn of calls, and refuses a chat format without tools."""
    call = replace(probes.CALL, name=tools[0]["function"]["name"])
    result = Message("tool", probes.ANSWER, call_id=call.id, name=call.name)
    exchange = _exchange(Conversation([], tools), [call], [result])
    try:
        codec.samples(exchange, Counter())
        return _after_the_calls(codec, exchange)[0]
    except RecordError as error:
        raise UserError(f"The model can't be given tools, since {error}.") from None


def result_tokens(
    codec: Codec, asked: Conversation, calls: list[Call], results: list[Message], last: int
) -> list[int]:
    """Returns what the chat format writes from the end of the calls up to the next answer.

    The model's own tokens, which ended with `last`, are never decoded and encoded again. So these
    are cut from a made-up exchange. Raises RecordError if the results can't be written.
    """
    # A call's arguments may be anything, and its name one that the format refuses.
    names = [call.name if _USUAL_NAME.fullmatch(call.name) else "unknown" for call in calls]
    exchange = _exchange(
        asked,
        [Call(name, probes.ARGUMENTS, call.id) for name, call in zip(names, calls, strict=True)],
        [replace(result, name=name) for name, result in zip(names, results, strict=True)],
    )
    tokens = _after_the_calls(codec, exchange)
    return tokens[1:] if tokens[0] == last else tokens
