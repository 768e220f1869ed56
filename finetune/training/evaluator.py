"""What a run shows of its model as it goes: the held-out loss, and its answers."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, takewhile

import numpy as np

from finetune.data.dataset import Dataset
from finetune.data.items import constant_system_prompt, conversations_in
from finetune.inference.bits import bits_per_byte
from finetune.inference.context import Context
from finetune.inference.evaluation import Scores, evaluate
from finetune.inference.generation import Answers, generate
from finetune.inference.generator import prompt_tokens
from finetune.inference.windows import state_bytes, windows
from finetune.parallel.engine import Engine
from finetune.planning.plan import USABLE
from finetune.tokenizer.codec import Codec
from finetune.tokenizer.conversation import Message
from finetune.training.held_out import HeldOut
from finetune.training.job import Job
from finetune.weights.base import BaseModel
from model.objective import Objective

_LONGEST_HELD_OUT_PROMPT = 600  # characters of its last turn
_CACHE_SHARE = 1 / 3  # of the memory that is free between steps


def sample_prompts(data: Dataset, codec: Codec, base: BaseModel) -> list[tuple[str, list[int]]]:
    """Returns the text and the tokens of each prompt that is answered at every evaluation."""
    config = data.config
    context = Context.of(base, config.seq_len)
    context.require_room_for(config.sample_max_tokens, "sample_max_tokens")
    system = constant_system_prompt(data.train) if config.sample_prompts else None
    opening = [Message("system", system)] if system else []
    prompts = [
        (text, prompt_tokens(codec, [*opening, Message("user", text)], context))
        for text in config.sample_prompts
    ]
    return prompts + list(islice(_held_out_prompts(data, codec), config.held_out_samples))


def _held_out_prompts(data: Dataset, codec: Codec) -> Iterator[tuple[str, list[int]]]:
    """Yields the opening of each held-out conversation that is short enough to show."""
    seen = set()
    for part in data.evaluation:
        for _, conversation in conversations_in(part):
            opening = list(takewhile(lambda turn: turn.role != "assistant", conversation.messages))
            text = opening[-1].content
            if len(text) <= _LONGEST_HELD_OUT_PROMPT and text not in seen:
                seen.add(text)
                yield text, codec.prompt(replace(conversation, messages=opening))


class Evaluator:
    def __init__(
        self, job: Job, engine: Engine, objective: Objective, held_out: HeldOut | None
    ) -> None:
        """Only the rank that reports needs `held_out`."""
        self.held_out = held_out
        self.job = job
        self.engine = engine
        self.objective = objective
        self.packs = job.data.eval_packs()

    @property
    def has_work(self) -> bool:
        return bool(self.packs or self.job.prompts)

    def scores(self) -> Scores | None:
        if not self.packs:
            return None
        cutter = self.job.workload.evaluation_cutter
        scores = evaluate(self.engine, self.objective, self.packs, cutter)
        self.engine.release()
        if self.held_out and self.objective.is_cross_entropy:
            return self._with_bits(scores, self.held_out.target_bytes)
        return scores

    def _with_bits(self, scores: Scores, sizes: list[np.ndarray]) -> Scores:
        """`sizes` has the bytes of the targets, for each evaluation source."""
        parts = self.job.data.evaluation
        by_source = {}
        for part, own in zip(parts, sizes, strict=True):
            loss = scores.by_source.get(part.source.name)
            if loss and (bits := bits_per_byte(loss * part.targets, int(own.sum()))):
                by_source[part.source.name] = bits
        total = scores.loss * sum(part.targets for part in parts)
        overall = bits_per_byte(total, int(np.concatenate(sizes).sum()))
        return replace(scores, bits_per_byte=overall, bits_by_source=by_source)

    def answers(self, step: int) -> tuple[Answers, Answers]:
        """Returns those to the sample prompts, and to the questions if this step is scored.

        They are generated together, since a step of decoding costs little more for more rows.
        """
        job = self.job
        prompts = list(job.prompts)
        limits = [job.answer_tokens] * len(prompts)
        groups = [range(len(prompts))] if prompts else []
        if step in job.scoring.steps:
            prompts += job.scoring.prompts
            limits += job.scoring.limits
            groups = self._groups(prompts, limits)
        answers: Answers = []
        for group in groups:
            own = slice(group.start, group.stop)
            share = job.data.config.share_prefixes
            *_, more = generate(
                self.engine, prompts[own], job.stop_tokens, limits[own], share_prefixes=share
            )
            answers += more
        if groups:
            self.engine.release()
        return answers[: len(job.prompts)], answers[len(job.prompts) :]

    def _groups(self, prompts: list[list[int]], limits: list[int]) -> list[range]:
        """Divides the prompts so that each group's cache fits where a step has its activations."""
        engine = self.engine
        row_state = state_bytes(engine)

        def divide() -> list[range]:
            plan = self.job.plan
            spare = max(USABLE * engine.runtime.capacity() - plan.total, 0)
            budget = _CACHE_SHARE * (spare + plan.parts["kept activations"])
            return list(windows(engine, list(map(np.array, prompts)), limits, row_state, budget))

        return engine.runtime.from_rank0(divide)
