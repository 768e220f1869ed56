"""Rewords what a chat template cannot write, and checks that it leaves nothing out.

Made-up exchanges show what the template can't write. Any other conversation is left as it is.
"""

from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import takewhile
from typing import Any, NamedTuple

from finetune.tokenizer import probes
from finetune.tokenizer.answers import AnswerFinder
from finetune.tokenizer.conversation import Call, Conversation, Message, SetupError
from finetune.tokenizer.template import REMEDY, Dicts, Template

_QUESTION = Message("user", probes.QUESTION)
_BLANKS: dict[str, Any] = {"description": "", "parameters": {"type": "object", "properties": {}}}


class Fitting:
    def __init__(self, template: Template) -> None:
        self.template = template

    def fitted(self, conversation: Conversation) -> Conversation:
        has_tags = any(message.typed for message in conversation.messages)
        if has_tags and not self.template.writes_calls:
            conversation = conversation.as_typed()
        messages = conversation.messages
        systems = list(takewhile(lambda message: message.role == "system", messages))
        if len(systems) > 1 and not self._takes_two_system_messages:
            joined = "\n\n".join(message.content for message in systems if message.content)
            messages = [Message("system", joined), *messages[len(systems) :]]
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

    def _text(self, messages: list[Message], tools: Dicts) -> str:
        return self.template.try_render(self.template.messages(messages), tools, prompt=False)

    @cached_property
    def _takes_two_system_messages(self) -> bool:
        texts = (probes.THOUGHT, probes.ANSWER)
        written = self._text([*(Message("system", text) for text in texts), _QUESTION], [])
        return all(text in written for text in texts)

    @cached_property
    def _writes_one_call_a_turn(self) -> bool:
        calls = [Call(f"probe_{n}_call", probes.ARGUMENTS, id=f"{n:09}") for n in range(2)]
        written = self._text([_QUESTION, Message("assistant", calls=calls)], [probes.TOOL])
        return self.template.writes_calls and not all(call.name in written for call in calls)

    @cached_property
    def _refuses_text_beside_a_thought(self) -> bool:
        """Before a call, gpt-oss's writes either one in the analysis channel, but not both."""
        calls = probes.tool_exchange().messages[1].calls
        thinking = Message("assistant", calls=calls, reasoning=probes.THOUGHT)
        both = replace(thinking, content=probes.ANSWER)
        writes_thought = probes.THOUGHT in self._text([_QUESTION, thinking], [probes.TOOL])
        return writes_thought and not self._text([_QUESTION, both], [probes.TOOL])

    def _with_one_preface(self, message: Message) -> Message:
        has_both = message.calls and message.content and message.reasoning
        if not has_both or not self._refuses_text_beside_a_thought:
            return message
        return replace(message, content="", reasoning=f"{message.reasoning}\n\n{message.content}")

    @cached_property
    def _needed_blanks(self) -> dict[str, Any]:
        """Empty values for those optional fields of a tool without which the template fails."""
        needed = {}
        for name, blank in _BLANKS.items():
            function = dict(probes.FUNCTION)
            del function[name]
            if not self._text([_QUESTION], [probes.TOOL | {"function": function}]):
                needed[name] = blank
        return needed


def _with_one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Parallel calls become turns that follow each other, each with its result after it."""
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


class _Verdict(NamedTuple):
    dropped: str | None
    keeps_reasoning: bool


class OmissionCheck:
    def __init__(self, finder: AnswerFinder) -> None:
        self.finder = finder
        self.template = finder.template
        self._verdict = lru_cache(4096)(self._try_shape)

    def check_turn(self, shape: probes.Shape, has_tools: bool) -> bool:
        """Raises if the last turn, or its context, would lack anything.

        Returns whether the turn keeps its reasoning.
        """
        verdict = self._verdict(shape, has_tools)
        if verdict.dropped:
            raise SetupError(f"the chat template would drop {verdict.dropped}. {REMEDY}")
        return verdict.keeps_reasoning

    def _try_shape(self, shape: probes.Shape, has_tools: bool) -> _Verdict:
        """Renders a conversation of this shape with a marker in every place, and looks for them."""
        stand_ins = probes.stand_ins(shape)
        *earlier, last = stand_ins
        tools = [probes.TOOL] if has_tools else []
        answer = self.finder.find(self.template.messages(stand_ins), tools, len(earlier), last)
        if has_tools and probes.TOOL_NAME not in answer.context:
            return _Verdict(dropped="the tools", keeps_reasoning=False)
        dropped = probes.missing(probes.markers(last, len(stand_ins)), answer.text)
        expected: dict[str, str] = {}
        for number, message in enumerate(earlier, 1):
            expected |= probes.markers(message, number)
            if message.calls and message.trained:
                # Some templates take such text for reasoning, which later turns don't see.
                expected.pop(message.content, None)
        dropped += probes.missing(expected, answer.context)
        return _Verdict(next(iter(dropped), None), last.reasoning in answer.text)
