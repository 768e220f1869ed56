"""Checks that a chat template leaves out nothing that a conversation says."""

from functools import lru_cache
from typing import NamedTuple

from finetune.tokenizer import probes
from finetune.tokenizer.answers import AnswerFinder
from finetune.tokenizer.conversation import SetupError
from finetune.tokenizer.template import REMEDY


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
