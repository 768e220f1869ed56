"""The conversation that every chat record becomes, and the parsing of an answer's reasoning."""

import hashlib
import json
import re
import shlex
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import takewhile, zip_longest
from typing import Any, NamedTuple

import yaml

from finetune.errors import brief
from finetune.io.image_sources import ImageSource

IMAGE_MARK = "<image>"
OPEN = "<think>"
CLOSE = "</think>"
# The text before and after reasoning, for models whose template may not write any.
CHANNELS = (("<|channel>thought\n", "\n<channel|>"), (f"{OPEN}\n", f"\n{CLOSE}\n\n"))
# This finds a mere mention of the closing tag, as in `split("</think>")` or "the </think> tag".
_MENTION = re.compile(rf"""[ "'`(]{CLOSE}(?!\n)""")
_HARMONY_HEADER = r"\s*(?:<\|start\|>assistant)?<\|channel\|>{}<\|message\|>"
# These match reasoning and its answer, as Gemma 4, Mistral's models and gpt-oss generate them.
_NOTATIONS = (
    re.compile(r"\s*<\|channel>thought(.*?)<channel\|>\s*(.*)", re.S),
    re.compile(r"\s*\[THINK\](.*?)\[/THINK\]\s*(.*)", re.S),
    re.compile(
        rf"(?:{_HARMONY_HEADER.format('analysis')}(.*?)<\|end\|>)?"
        rf"{_HARMONY_HEADER.format('final')}(.*?)(?:<\|(?:return|end)\|>\s*)?",
        re.S,
    ),
)


class RecordError(Exception):
    """One record can't be used. The reader adds the file and the line."""


class SetupError(RecordError):
    """The record shows that the run is set up wrongly, so skipping it would not help."""


def ignoring(ignored: Iterable[str], *more: str) -> str:
    """Returns the flag that ignores more fields. It replaces the setting, so it lists them all."""
    names = list(dict.fromkeys([*sorted(ignored), *more]))
    listed = yaml.safe_dump(names, default_flow_style=True, width=sys.maxsize, allow_unicode=True)
    return f"--data.ignore_fields {shlex.quote(listed.strip())}"


@dataclass(slots=True)
class Call:
    name: str
    arguments: dict[str, Any]
    id: str = ""

    def as_openai(self, text_arguments: bool) -> dict[str, Any]:
        arguments: dict[str, Any] | str = self.arguments
        if text_arguments:
            arguments = json.dumps(self.arguments, ensure_ascii=False)
        function = {"name": self.name, "arguments": arguments}
        return {"id": self.id, "type": "function", "function": function}


@dataclass(slots=True)
class Message:
    role: str
    content: str = ""
    calls: list[Call] = field(default_factory=list)
    call_id: str = ""
    name: str = ""
    reasoning: str = ""
    trained: bool = False
    # The message that this one was read from, where that wrote calls or results as tags.
    typed: "Message | None" = field(default=None, compare=False, repr=False)
    # If it has any, its content has an IMAGE_MARK for each, and no other.
    images: list[ImageSource] = field(default_factory=list)

    @property
    def texts(self) -> list[str]:
        """Its content before, between and after its images."""
        return self.content.split(IMAGE_MARK) if self.images else [self.content]

    def parts(self, of_images: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Returns its content as a list of parts, given one for each image."""
        parts = []
        for text, image in zip_longest(self.texts, of_images):
            parts += [{"type": "text", "text": text}] if text else []
            parts += [image] if image else []
        return parts

    def as_openai(self, text_arguments: bool = False) -> dict[str, Any]:
        message: dict[str, Any] = {"role": self.role, "content": self.content}
        if self.calls:
            message["tool_calls"] = [call.as_openai(text_arguments) for call in self.calls]
        if self.role == "tool":
            message |= {"tool_call_id": self.call_id, "name": self.name}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        return message


@dataclass(slots=True)
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    is_prompt_completion: bool = False  # read from a prompt and a completion, not from messages
    trimmed: bool = False
    has_text_prompt: bool = field(default=False, compare=False)  # and not a list of messages
    template_kwargs: dict[str, Any] = field(default_factory=dict)  # such as enable_thinking
    # Errors suggest a flag from these: data.ignore_fields, and the name that ignores reasoning.
    ignored: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
    reasoning_field: str = field(default="reasoning", compare=False, repr=False)
    # A run of data version 1 or 2 resumes with the tokens that it had: reasoning that has no
    # place is dropped, and the text of a control token is that token.
    is_of_an_earlier_run: bool = field(default=False, compare=False, repr=False)

    @property
    def images(self) -> list[ImageSource]:
        return [image for message in self.messages for image in message.images]

    @property
    def system_prompt(self) -> str:
        """The text of the system messages that open it, which is empty if there are none."""
        opening = takewhile(lambda message: message.role == "system", self.messages)
        return "\n\n".join(message.content for message in opening)

    def as_typed(self) -> "Conversation":
        """Returns it with its tags as text again, for a template that can't write tool calls."""
        messages = []
        previous = None
        for message in self.messages:
            typed = message.typed
            if typed is None:
                messages.append(message)
            elif typed is not previous:  # one message may have held several results
                messages.append(
                    replace(typed, reasoning=message.reasoning, trained=message.trained)
                )
            previous = typed
        return replace(self, messages=messages)

    def with_nine_character_ids(self) -> "Conversation":
        if not any(message.calls for message in self.messages):
            return self
        messages = []
        for message in self.messages:
            calls = [replace(call, id=_short_id(call.id)) for call in message.calls]
            messages.append(replace(message, call_id=_short_id(message.call_id), calls=calls))
        return replace(self, messages=messages)


def no_place_for_reasoning(conversation: Conversation, switch: str | None = None) -> SetupError:
    """Returns the error for untrainable reasoning. Template variable `switch` would allow it."""
    if switch is None:
        cause = "this model's chat format has no place for it"
        remedy = "choose a model that thinks, or write it in the answer's text"
    elif switch in conversation.template_kwargs:
        cause = f"the record's own {switch} turns thinking off"
        remedy = "set that to true"
    else:
        cause = "thinking is off"
        remedy = f"add --chat_template_kwargs.{switch} true to the command"
    without = ignoring(conversation.ignored, conversation.reasoning_field)
    return SetupError(
        f"an answer has reasoning, and {cause}. To train it, {remedy}. "
        f"To train the answers alone, add {without} to the command"
    )


def _short_id(call_id: str) -> str:
    if not call_id or re.fullmatch("[a-zA-Z0-9]{9}", call_id):
        return call_id
    return hashlib.sha256(call_id.encode()).hexdigest()[:9]


def _call_answered_by(result: Message, waiting: list[Call]) -> Call | None:
    """Returns the call with the result's id or name, or else the first that no id rules out."""
    if result.call_id:
        named = [call for call in waiting if call.id == result.call_id]
        possible = [call for call in waiting if not call.id]
    else:
        named = [call for call in waiting if call.name == result.name]
        possible = waiting
    return next(iter(named + possible), None)


def _linked_results(calls: list[Call], results: list[Message], first: int) -> list[Message]:
    """Gives each result the id and the name of its call, and puts them in the order of the calls.

    Most templates write no ids, so that only its place tells the model whose result it is.
    `first` is the first result's number among the messages.
    """
    is_anonymous = len(results) == 1 and not (results[0].call_id or results[0].name)
    answers_all = is_anonymous and not any(call.id for call in calls)  # as in LLaMA-Factory
    waiting = list(calls)
    result_of = {}
    for number, result in enumerate(results, first):
        call = _call_answered_by(result, waiting)
        if call is None:
            which = f" with id {brief(result.call_id, 40)}" if result.call_id else ""
            raise RecordError(
                f"message {number} is a tool result, but no call{which} is waiting for one"
            )
        waiting = [other for other in waiting if other is not call]
        call.id = call.id or result.call_id or new_call_id(number, call)
        result.call_id = call.id
        result.name = call.name
        result_of[id(call)] = result
    if waiting and not answers_all:
        raise RecordError(
            f"message {first + len(results)} comes before the result of the call to "
            f"{brief(waiting[0].name, 60)}"
        )
    return [result_of[id(call)] for call in calls if id(call) in result_of]


def _linked(messages: list[Message]) -> list[Message]:
    """Links results to calls, and gives each call an id. The final calls may lack results."""
    linked: list[Message] = []
    results: list[Message] = []
    for message in messages:
        if message.role == "tool":
            results.append(message)
            continue
        calls = linked[-1].calls if linked else []
        if calls or results:
            linked += _linked_results(calls, results, first=len(linked) + 1)
            results = []
        linked.append(message)
    for message in linked:
        for index, call in enumerate(message.calls):
            call.id = call.id or new_call_id(-index, call)
    return linked


def new_call_id(number: int, call: Call) -> str:
    return hashlib.sha256(f"{number} {call.name} {call.arguments}".encode()).hexdigest()[:9]


def checked(
    messages: list[Message],
    tools: list[dict[str, Any]],
    is_prompt_completion: bool = False,
    allows_empty_prompt: bool = False,
) -> Conversation:
    """Validates the messages, and returns a conversation that ends with the last answer."""
    answers = [index for index, message in enumerate(messages) if message.role == "assistant"]
    if not answers:
        raise RecordError("there is no assistant message to train on")
    kept = messages[: answers[-1] + 1]
    for number, message in enumerate(kept, 1):
        is_empty = not message.content.strip() and not message.calls
        is_excused = allows_empty_prompt and number == len(kept) - 1
        if is_empty and not is_excused and message.role in ("user", "assistant"):
            raise RecordError(f"message {number} ({message.role}) is empty")
    kept = _linked(kept)
    if kept[0].role == "assistant":
        raise RecordError("the assistant speaks first. Put a system or user message before it")
    return Conversation(kept, tools, is_prompt_completion, trimmed=len(kept) < len(messages))


class InlineReasoning(NamedTuple):
    text: str
    closing: str  # the tag, and the white space after it
    answer: str


def inline_reasoning(message: Message) -> InlineReasoning | None:
    """Returns the reasoning that the text starts with, whose opening tag a prompt may have had."""
    reasoning, tag, rest = message.content.partition(CLOSE)
    if message.reasoning or not tag:
        return None
    if reasoning.lstrip().startswith(OPEN):
        reasoning = reasoning.lstrip().removeprefix(OPEN)
    elif OPEN in reasoning or _MENTION.match(reasoning[-1:] + tag + rest[:1]):
        return None
    answer = rest.lstrip()
    return InlineReasoning(reasoning, tag + rest.removesuffix(answer), answer)


def with_reasoning_apart(message: Message) -> Message:
    """Moves reasoning in <think> tags from the message's text to its field."""
    inline = inline_reasoning(message)
    if inline is None:
        return message
    return replace(message, content=inline.answer, reasoning=inline.text.strip())


def reasoning_and_answer(text: str) -> tuple[str, str]:
    """Splits an answer's text, in any model's notation, into its reasoning or "", and the rest."""
    for notation in _NOTATIONS:
        if found := notation.fullmatch(text):
            return (found[1] or "").strip(), found[2]
    apart = with_reasoning_apart(Message("assistant", text))
    return apart.reasoning, apart.content


def with_reasoning_in_field(message: Message, keeps_think_tags: bool) -> Message:
    """Moves an answer's reasoning from its text to its field, where a chat format reads it.

    With `keeps_think_tags`, reasoning between <think> and </think> stays where it is.
    """
    reasoning, answer = reasoning_and_answer(message.content)
    if answer == message.content:
        return message
    if not any(notation.fullmatch(message.content) for notation in _NOTATIONS):
        is_opened = message.content.lstrip().startswith(OPEN)
        stays = not is_opened if message.reasoning else keeps_think_tags
        if stays:
            return message
    if reasoning and message.reasoning and reasoning != message.reasoning.strip():
        raise RecordError("an answer's text and its field hold different reasoning. Keep one")
    return replace(message, content=answer, reasoning=message.reasoning or reasoning)
