"""Rewrites what a chat template can't express, and checks that it leaves nothing out."""

from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import takewhile
from typing import Any

from finetune.tokenizer import probes
from finetune.tokenizer.answers import AnswerFinder
from finetune.tokenizer.conversation import Call, Conversation, Message, SetupError
from finetune.tokenizer.template import REMEDY, Template

_BLANKS: dict[str, Any] = {"description": "", "parameters": {"type": "object", "properties": {}}}


class Rewriter:
    """Changes a conversation only where made-up ones show that the template can't write it."""

    def __init__(self, template: Template) -> None:
        self.template = template

    def rewritten(self, conversation: Conversation) -> Conversation:
        has_tags = any(message.typed for message in conversation.messages)
        if has_tags and not self.template.writes_calls:
            conversation = conversation.as_typed()
        messages = conversation.messages
        systems = list(takewhile(lambda message: message.role == "system", messages))
        if len(systems) > 1 and not self._takes_two_system_messages:
            merged = "\n\n".join(message.content for message in systems if message.content)
            messages = [Message("system", merged), *messages[len(systems) :]]
        if any(len(message.calls) > 1 for message in messages) and self._writes_one_call_a_turn:
            messages = _with_one_call_a_turn(messages)
        messages = [self._with_one_preface(message) for message in messages]
        tools = [
            tool | {"function": self._needed_blanks | tool["function"]}
            if _BLANKS.keys() - tool["function"].keys() and self._needed_blanks
            else tool
            for tool in conversation.tools
        ]
        return replace(conversation, messages=messages, tools=tools)

    def _turn_text(self, answer: Message) -> str:
        return self.template.probe([probes.ASKED, answer], [probes.TOOL])

    @cached_property
    def _takes_two_system_messages(self) -> bool:
        texts = (probes.REASONING, probes.ANSWER)
        systems = [Message("system", text) for text in texts]
        written = self.template.probe([*systems, probes.ASKED], [])
        return all(text in written for text in texts)

    @cached_property
    def _writes_one_call_a_turn(self) -> bool:
        calls = [Call(f"probe_{n}_call", probes.ARGUMENTS, id=f"{n:09}") for n in range(2)]
        written = self._turn_text(Message("assistant", calls=calls))
        return self.template.writes_calls and not all(call.name in written for call in calls)

    @cached_property
    def _refuses_text_beside_reasoning(self) -> bool:
        """Says whether it writes text or reasoning before a call but not both, like gpt-oss."""
        thinking = Message("assistant", calls=[probes.CALL], reasoning=probes.REASONING)
        both = replace(thinking, content=probes.ANSWER)
        return probes.REASONING in self._turn_text(thinking) and not self._turn_text(both)

    def _with_one_preface(self, message: Message) -> Message:
        has_both = message.calls and message.content and message.reasoning
        if not has_both or not self._refuses_text_beside_reasoning:
            return message
        return replace(message, content="", reasoning=f"{message.reasoning}\n\n{message.content}")

    @cached_property
    def _needed_blanks(self) -> dict[str, Any]:
        """Returns empty values for a tool's optional fields without which the template fails."""
        needed = {}
        for name, blank in _BLANKS.items():
            function = dict(probes.FUNCTION)
            del function[name]
            if not self.template.probe([probes.ASKED], [probes.TOOL | {"function": function}]):
                needed[name] = blank
        return needed


def _with_one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Splits parallel calls into consecutive turns, each followed by its result."""
    split = []
    later: list[Message] = []  # a turn for each call that is still to be made
    for index, message in enumerate(messages):
        if len(message.calls) > 1:
            first, *others = message.calls
            split.append(replace(message, calls=[first]))
            later = [Message("assistant", calls=[c], trained=message.trained) for c in others]
            results = takewhile(lambda other: other.role == "tool", messages[index + 1 :])
            if len(list(results)) < len(message.calls):  # it has none, or one for them all
                split += later
                later = []
            continue
        split.append(message)
        if later:
            split.append(later.pop(0))
    return split


class OmissionCheck:
    def __init__(self, finder: AnswerFinder) -> None:
        self.finder = finder
        self.template = finder.template
        self._cached_probe = lru_cache(4096)(self._probe)

    def check_turn(self, shape: probes.Shape, has_tools: bool) -> bool:
        """Returns whether the last turn keeps its reasoning. Raises if anything else is dropped."""
        dropped, keeps_reasoning = self._cached_probe(shape, has_tools)
        if dropped:
            raise SetupError(f"the chat template would drop {dropped[0]}. {REMEDY}")
        return keeps_reasoning

    def _probe(self, shape: probes.Shape, has_tools: bool) -> tuple[list[str], bool]:
        """Renders markers in this shape. Returns what is dropped, and whether reasoning is kept."""
        messages = probes.placeholders(shape)
        *earlier, last = messages
        tools = [probes.TOOL] if has_tools else []
        answer = self.finder.find(self.template.messages(messages), tools, len(earlier), last)
        if has_tools and probes.TOOL_NAME not in answer.context:
            return ["the tools"], False
        dropped = probes.missing(probes.markers(last, len(messages)), answer.text)
        expected: dict[str, str] = {}
        for number, message in enumerate(earlier, 1):
            expected |= probes.markers(message, number)
            if message.calls and message.trained:
                # Some templates take such text for reasoning, which later turns don't see.
                expected.pop(message.content, None)
        dropped += probes.missing(expected, answer.context)
        return dropped, last.reasoning in answer.text
