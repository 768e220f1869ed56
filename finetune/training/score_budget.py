"""Keeps the cost of answering held-out questions within a tenth of a run.

Costs are counted in the time that one token takes to train. They are estimated and not timed, so
that the same config always scores the same records at the same steps.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from finetune.config.schema import Config
from finetune.evidence.wording import in_a_sentence
from finetune.inference.windows import rows_at_once
from finetune.planning.planner import full_speed_tokens
from finetune.planning.workload import Workload
from finetune.scoring.questions import Question, token_limits
from model.batch import common_prefix

_SHARE_OF_THE_RUN = 0.1
_FORWARD = 0.5  # a token of a prompt or an answer, which has no backward pass
_OVERRUN = 1.5  # how much longer than the references the answers are, over a run
_WANTED_RECORDS = 100  # before more evaluations are scored
_FEWEST_RECORDS = 20


@dataclass(frozen=True)
class ScorePlan:
    """What every rank needs in order to answer the questions."""

    prompts: list[list[int]] = field(default_factory=list)
    limits: list[int] = field(default_factory=list)
    steps: frozenset[int] = frozenset()
    records: int = 0
    share: float = 0.0  # of the run's time

    def summary(self, metric: str, held_out: int) -> str:
        name = in_a_sentence(metric)
        if not self.steps:
            return (
                f"The run goes by its loss, since {name} would take over a tenth of its time. "
                f"To score that anyway, add --metrics {metric}."
            )
        return (
            f"The run goes by {name}, on {self.records:,} of {held_out:,} held-out record(s), at "
            f"{len(self.steps):,} evaluations. That adds about {self.share:.0%} to its time."
        )


class ScoreBudget:
    def __init__(self, config: Config, workload: Workload) -> None:
        plan = workload.plan
        self.backend = plan.backend
        self.backbone = plan.blueprint.backbone
        # All data ranks answer the same prompts, and a pipeline's stages wait for each other.
        ranks = plan.layout.data * plan.layout.pipeline
        self.run_cost = max(workload.computed_tokens / ranks, 1)
        self.step_cost = full_speed_tokens(plan) * plan.backend.full_speed.decode_share
        self.sample_tokens = config.sample_max_tokens if config.held_out_samples else 0
        self.is_asked_for = bool(config.metrics or config.early_stopping)
        between = range(0, workload.steps, config.eval_freq) if config.eval_freq > 0 else [0]
        self.evaluations = [*between, workload.steps]
        self.allowed = _SHARE_OF_THE_RUN * self.run_cost
        if config.early_stopping:
            # It compares the scores from before and after an extension, so they need the same
            # records. What each evaluation may cost then must not depend on the run's length.
            interval_cost = config.eval_freq * workload.forecast.first_step / ranks
            self.allowed = _SHARE_OF_THE_RUN * interval_cost * len(self.evaluations)

    def _costs(self, by_record: Iterator[list[Question]]) -> Iterator[tuple[list[Question], float]]:
        """Yields each record's questions, with the cost of answering all so far once."""
        tokens = 0.0
        decode_steps = 0  # of the groups that are full
        longest = 0
        total_length = 0
        count = 0
        previous = np.zeros(0, np.int32)
        for questions in by_record:
            for question in questions:
                prompt, length = question.prompt, len(question.reference_tokens)
                shared = common_prefix(previous, prompt) if self.backbone.keeps_trunks else 0
                tokens += len(prompt) - shared + length
                if not self.backbone.caches:  # each token takes a pass over the whole prompt
                    tokens += _OVERRUN * length * (len(prompt) + self.step_cost / _FORWARD)
                previous = prompt
                longest = max(longest, length)
                total_length += length
                count += 1
                if count % rows_at_once(self.backend) == 0:
                    decode_steps += longest
                    longest = 0
            # The sample answers take their steps in any case, and the questions share them.
            shared_steps = min(total_length / count, self.sample_tokens)
            decoding = _OVERRUN * (decode_steps + longest - shared_steps) * self.step_cost
            yield questions, _FORWARD * tokens + decoding

    def spent_on(self, by_record: Iterator[list[Question]]) -> tuple[list[Question], ScorePlan]:
        """Returns the first records' questions, and the steps at which they are answered.

        Where not all is affordable, fewer evaluations are scored, and then fewer records. With
        `metrics` or `early_stopping`, every evaluation is, on twenty records at the least.
        """
        allowed = self.allowed
        records: list[list[Question]] = []
        costs: list[float] = []
        for questions, cost in self._costs(by_record):
            records.append(questions)
            costs.append(cost)
            if 2 * cost > allowed and len(records) >= _FEWEST_RECORDS:
                break
        if not records:
            return [], ScorePlan()
        fewest = min(_FEWEST_RECORDS, len(records))
        times = len(self.evaluations)
        if not self.is_asked_for:
            wanted_cost = costs[min(_WANTED_RECORDS, len(costs)) - 1]
            times = min(max(int(allowed / wanted_cost), 2), times)
            if times * costs[fewest - 1] > allowed:
                return [], ScorePlan()
        count = max([n for n, cost in enumerate(costs, 1) if times * cost <= allowed] + [fewest])
        places = np.linspace(0, len(self.evaluations) - 1, times).round().astype(int)
        questions = [question for own in records[:count] for question in own]
        plan = ScorePlan(
            prompts=[question.prompt.tolist() for question in questions],
            limits=token_limits([len(question.reference_tokens) for question in questions]),
            steps=frozenset(self.evaluations[place] for place in places),
            records=count,
            share=times * costs[count - 1] / self.run_cost,
        )
        return questions, plan
