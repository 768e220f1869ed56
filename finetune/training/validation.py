"""A run's validation set: which records are answered and when, and their scores. Rank 0 only.

Costs are counted in the time that one token takes to train. They are estimated and not timed, so
that the same config always scores the same records at the same steps.
"""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from finetune.config.schema import Config
from finetune.data.dataset import Dataset
from finetune.data.items import Item, conversations_in
from finetune.data.packing import Part, scramble
from finetune.errors import BadData, UserError, log
from finetune.evaluation import candidates
from finetune.evaluation.answers import AnswerParser
from finetune.evaluation.eval_set import Question, questions_in, record_numbers, token_limits
from finetune.evaluation.metrics import Answer, Metric, applies, default_metric, open_metrics
from finetune.evaluation.trained_rows import were_trained
from finetune.inference.bits_per_byte import target_bytes
from finetune.inference.losses import Label
from finetune.planning.planner import full_speed_tokens
from finetune.planning.workload import Workload
from finetune.significance import BITS, LOSS, MOST_GROUPS, Measurement, in_a_sentence
from finetune.tokenizer.conversation import RecordError
from model.backbone import Backbone
from model.sample import common_prefix

Answers = list[list[int]]  # without their stop tokens

_SHARE_OF_THE_RUN = 0.1
_FORWARD = 0.5  # a token of a prompt or an answer, which has no backward pass
_OVERRUN = 1.5  # how much longer than the references the answers are, over a run
_WANTED_RECORDS = 100  # before more evaluations are scored
_FEWEST_RECORDS = 20
_MOST_SOURCES = 20  # that are tested one by one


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
    """Decides how much generation for task metrics fits in a tenth of the run's time."""

    def __init__(self, config: Config, workload: Workload) -> None:
        plan = workload.plan
        self.backend = plan.backend
        self.backbone = plan.blueprint.backbone
        # A pipeline's stages wait for each other, and only plain data ranks divide the prompts.
        ranks = plan.layout.data * plan.layout.pipeline
        self.answering_ranks = ranks if plan.layout.data == plan.layout.world else 1
        self.run_cost = max(workload.computed_tokens / ranks, 1)
        self.step_cost = full_speed_tokens(plan) * plan.backend.full_speed.decode_share
        self.sample_tokens = config.sample_max_tokens if config.held_out_samples else 0
        self.is_requested = bool(config.metrics or config.early_stopping)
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
        rows = self.backend.full_speed.rows * self.answering_ranks
        tokens = 0.0
        longest = 0
        total_length = 0
        count = 0
        previous = np.zeros(0, np.int64)
        for questions in by_record:
            for question in questions:
                prompt, length = question.prompt, len(question.reference_tokens)
                shared = common_prefix(previous, prompt) if self.backbone.keeps_trunks else 0
                tokens += len(prompt) - shared + length
                if not self.backbone.caches:  # each token reruns the whole prompt
                    tokens += _OVERRUN * length * (len(prompt) + self.step_cost / _FORWARD)
                previous = prompt
                longest = max(longest, length)
                total_length += length
                count += 1
            decode_steps = max(longest, total_length / rows)
            # The sample answers take their steps in any case, and the questions share them.
            shared_steps = min(total_length / count, self.sample_tokens)
            decoding = _OVERRUN * (decode_steps - shared_steps) * self.step_cost
            yield questions, _FORWARD * tokens / self.answering_ranks + decoding

    def allocate(self, by_record: Iterator[list[Question]]) -> tuple[list[Question], ScorePlan]:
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
        if not self.is_requested:
            wanted_cost = costs[min(_WANTED_RECORDS, len(costs)) - 1]
            times = min(max(int(allowed / wanted_cost), 2), times)
            if times * costs[fewest - 1] > allowed:
                return [], ScorePlan()
        count = max([n for n, cost in enumerate(costs, 1) if times * cost <= allowed] + [fewest])
        places = np.linspace(0, len(self.evaluations) - 1, times).round().astype(int)
        questions = [question for record in records[:count] for question in record]
        plan = ScorePlan(
            prompts=[question.prompt.tolist() for question in questions],
            limits=token_limits([len(question.reference_tokens) for question in questions]),
            steps=frozenset(self.evaluations[place] for place in places),
            records=count,
            share=times * costs[count - 1] / self.run_cost,
        )
        return questions, plan


@dataclass
class HeldOut:
    """The validation set, and the measurements of loss and task metrics on it."""

    data: Dataset
    reader: AnswerParser
    trained_before: list[Part]  # by the adapter that the run starts from
    labels: list[Label]
    metrics: list[Metric]  # the first one decides
    is_extended: bool  # the base's vocabulary is, so the run is judged in bits per byte
    questions: list[Question] = field(default_factory=list)
    original: list[Measurement] = field(default_factory=list)  # from before an extension
    _failed: set[str] = field(default_factory=set)  # the names of metrics

    @cached_property
    def _parts(self) -> list[Part]:
        return self.data.evaluation

    @cached_property
    def _records(self) -> list[np.ndarray]:
        return record_numbers(self._parts)

    @cached_property
    def _is_fresh(self) -> list[np.ndarray]:
        """Returns, for each part, a mask of the samples whose records were never trained on."""
        trained = self.data.train + self.trained_before
        pairs = zip(self._parts, self._records, strict=True)
        return [~np.isin(ids, ids[were_trained(part, trained)]) for part, ids in pairs]

    @cached_property
    def digest(self) -> str:
        pairs = zip(self._parts, self._is_fresh, strict=True)
        digests = b"".join(part.column("digest")[is_fresh].tobytes() for part, is_fresh in pairs)
        return hashlib.sha256(digests).hexdigest()[:16]

    def log_trained_records(self) -> None:
        pairs = zip(self._records, self._is_fresh, strict=True)
        if count := sum(len(np.unique(records[~is_fresh])) for records, is_fresh in pairs):
            log.info(
                f"{count:,} held-out record(s) were trained on, so the score and the verdict "
                "leave them out."
            )

    # The task's score

    def conversations(self) -> list[Item]:
        """Returns the fresh held-out conversations, or a thousand of them, in a random order."""
        keys = [scramble(part.column("digest"), 0) for part in self._parts]
        pairs = zip(keys, self._is_fresh, strict=True)
        fresh = np.concatenate([part_keys[is_fresh] for part_keys, is_fresh in pairs])
        wanted = np.unique(fresh)[:MOST_GROUPS]
        found = []
        for part, part_keys in zip(self._parts, keys, strict=True):
            key_of = dict(zip(part.column("record").tolist(), part_keys.tolist(), strict=True))
            is_chosen = np.isin(part_keys, wanted) & (part.column("prompt") != 0)
            chosen = replace(part, rows=part.rows[is_chosen])
            found += [(key_of[item.record], item) for item, _ in conversations_in(chosen)]
        return [item for _, item in sorted(found, key=lambda pair: pair[0])][:MOST_GROUPS]

    def _questions_by_record(
        self, items: list[Item], backbone: Backbone
    ) -> Iterator[list[Question]]:
        for number, item in enumerate(items):
            try:
                questions = list(questions_in(number, item, self.reader.codec, backbone))
            except RecordError as error:
                raise BadData(
                    f"{item.path}, line {item.line}: {error}. It is held out, and so is answered."
                ) from None
            asked = [q for q in questions if any(applies(m, self.reader, q) for m in self.metrics)]
            if asked:
                yield asked

    def plan_scoring(self, workload: Workload, is_supervised: bool) -> ScorePlan:
        """Chooses the metric if the config has none, and the questions that the run can afford."""
        config = self.data.config
        plan = workload.plan
        # Decoding would compile graphs of its own, which is left to those who ask for metrics.
        may_choose = is_supervised and not plan.static_shapes
        items = self.conversations() if self._parts and (may_choose or self.metrics) else []
        if not self.metrics:
            conversations = [item.content for item in items if not isinstance(item.content, str)]
            usual = default_metric(conversations)
            self.metrics = open_metrics([usual] if usual else [], "metrics")
        budget = ScoreBudget(config, workload)
        by_record = self._questions_by_record(items, plan.blueprint.backbone)
        self.questions, scoring = budget.allocate(by_record if self.metrics else iter(()))
        if config.metrics and not self.questions and not config.no_eval:
            raise UserError(
                "metrics needs held-out conversations that were not trained on, and that its "
                "metrics apply to. Set data.eval_fraction or data.eval_instruct_data, or remove it."
            )
        if self.metrics and items:
            log.info(scoring.summary(self.metrics[0].name, len(items)))
        return scoring

    def _scored(self, metric: Metric, answers: list[Answer]) -> Measurement | None:
        scores = metric.scores(self.reader, self.questions, answers)
        records = np.array([question.record for question in self.questions])
        eval_set = self.digest + hashlib.sha256(metric.digest.encode()).hexdigest()[:8]
        sums, sizes = np.nan_to_num(scores), ~np.isnan(scores)
        return Measurement.of(metric.name, eval_set, records, sums, sizes) if sizes.any() else None

    def scores(self, step: int, tokens: Answers) -> list[Measurement]:
        """Returns each metric's measurement of these answers to the questions.

        A user's function that fails stops the run if nothing is trained yet. Later, the run
        continues without it.
        """
        codec = self.reader.codec
        answers = [Answer(codec.decode(ids), ids) for ids in tokens]
        measurements = []
        for metric in self.metrics:
            if metric.name in self._failed:
                continue
            try:
                measurement = self._scored(metric, answers)
            except UserError as error:
                if step == 0:
                    raise
                log.warning(f"{error} From step {step:,}, training continues without it.")
                self._failed.add(metric.name)
                continue
            if measurement:
                measurements.append(replace(measurement, step=step))
        return measurements

    def baselines(self) -> list[Measurement]:
        """Returns what the run must beat, beside its own step 0."""
        found = list(self.original)
        if self.labels and self.questions and not self.metrics[0].digest:
            label = candidates.commonest(self.labels)
            answers = [Answer(label.text, label.tokens[:-1])] * len(self.questions)
            if measurement := self._scored(self.metrics[0], answers):
                found.append(replace(measurement, baseline=candidates.COMMONEST))
        return found

    # The loss

    def measurements(
        self, figure: str, sums: list[np.ndarray], sizes: list[np.ndarray]
    ) -> list[Measurement]:
        """Makes one measurement over all sources and one for each, from the samples' values."""
        columns = [
            [values[is_fresh] for values, is_fresh in zip(column, self._is_fresh, strict=True)]
            for column in (self._records, sums, sizes)
        ]
        found = [Measurement.of(figure, self.digest, *map(np.concatenate, columns))]
        if 1 < len(self._parts) <= _MOST_SOURCES:
            for part, *values in zip(self._parts, *columns, strict=True):
                measurement = Measurement.of(figure, self.digest, *values)
                found.append(replace(measurement, source=part.source.name))
        return [each for each in found if each.sizes.any()]

    @cached_property
    def target_bytes(self) -> list[np.ndarray]:
        """Returns, for each part, the bytes of text in each sample's targets."""
        codec = self.reader.codec
        return [np.array([target_bytes(codec, s) for s in p.samples()]) for p in self._parts]

    def losses(self, step: int, by_row: dict[str, Any]) -> list[Measurement]:
        """Returns the loss by record, from the `by_row` of an evaluation's scores."""
        if not any(by_row.values()):  # the objective gives none
            return []
        sums = []
        sizes = []
        for part, records in zip(self._parts, self._records, strict=True):
            sums.append(np.array([by_row[part.source.name][row] for row in part.rows.tolist()]))
            is_first = np.diff(records, prepend=-1) != 0
            sizes.append(is_first if part.has_groups else part.column("targets"))
        found = self.measurements(LOSS, sums, sizes)
        if self.is_extended:
            found += self.measurements(
                BITS, [nats / math.log(2) for nats in sums], self.target_bytes
            )
        return [replace(each, step=step) for each in found]
