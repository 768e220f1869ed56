"""The held-out records of a run: which are answered and when, and what they show. Rank 0 only."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from finetune.data.dataset import Dataset
from finetune.data.items import Item, conversations_in
from finetune.data.packing import Part, scramble
from finetune.errors import BadData, UserError, log
from finetune.evidence.paired import BITS, LOSS, MOST_GROUPS, Measurement
from finetune.inference.bits import target_bytes
from finetune.inference.generation import Answers
from finetune.inference.labels import Label
from finetune.planning.workload import Workload
from finetune.scoring import baselines
from finetune.scoring.answers import Reader
from finetune.scoring.metrics import Answer, Metric, applies, open_metrics, usual_metric
from finetune.scoring.questions import Question, questions_in, record_numbers
from finetune.scoring.trained_rows import were_trained
from finetune.tokenizer.conversation import RecordError
from finetune.training.score_budget import ScoreBudget, ScorePlan
from model.backbone import Backbone

_MOST_SOURCES = 20  # that are tested one by one


@dataclass
class HeldOut:
    data: Dataset
    reader: Reader
    trained_before: list[Part]  # by the adapter that the run starts from
    labels: list[Label]
    metrics: list[Metric]  # the first one decides
    is_extended: bool  # the base's vocabulary, so that the run is judged in bits a byte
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
        """Says of each part's samples whether their records were never trained on."""
        trained = self.data.train + self.trained_before
        pairs = zip(self._parts, self._records, strict=True)
        return [~np.isin(own, own[were_trained(part, trained)]) for part, own in pairs]

    @cached_property
    def _digest(self) -> str:
        pairs = zip(self._parts, self._is_fresh, strict=True)
        digests = b"".join(part.column("digest")[is_fresh].tobytes() for part, is_fresh in pairs)
        return hashlib.sha256(digests).hexdigest()[:16]

    def tell_of_trained_rows(self) -> None:
        pairs = zip(self._records, self._is_fresh, strict=True)
        if count := sum(len(np.unique(records[~is_fresh])) for records, is_fresh in pairs):
            log.info(
                f"{count:,} held-out record(s) were trained on, so the score and the verdict "
                "leave them out."
            )

    # The task's score

    def _conversations(self) -> list[Item]:
        """Returns the fresh held-out conversations, or a thousand of them, in a random order."""
        keys = [scramble(part.column("digest"), 0) for part in self._parts]
        fresh = np.concatenate(
            [own[flags] for own, flags in zip(keys, self._is_fresh, strict=True)]
        )
        wanted = np.unique(fresh)[:MOST_GROUPS]
        found = []
        for part, own_keys in zip(self._parts, keys, strict=True):
            key_of = dict(zip(part.column("record").tolist(), own_keys.tolist(), strict=True))
            is_chosen = np.isin(own_keys, wanted) & (part.column("prompt") != 0)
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
        items = self._conversations() if self._parts and (may_choose or self.metrics) else []
        if not self.metrics:
            conversations = [item.content for item in items if not isinstance(item.content, str)]
            usual = usual_metric(conversations)
            self.metrics = open_metrics([usual] if usual else [], "metrics")
        budget = ScoreBudget(config, workload)
        by_record = self._questions_by_record(items, plan.blueprint.backbone)
        self.questions, scoring = budget.spent_on(by_record if self.metrics else iter(()))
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
        eval_set = self._digest + hashlib.sha256(metric.digest.encode()).hexdigest()[:8]
        sums, sizes = np.nan_to_num(scores), ~np.isnan(scores)
        return Measurement.of(metric.name, eval_set, records, sums, sizes) if sizes.any() else None

    def scores(self, step: int, tokens: Answers) -> list[Measurement]:
        """Returns each metric's measurement of these answers to the questions.

        A user's function that fails stops the run if nothing is trained yet. Later, the run goes
        on without it.
        """
        codec = self.reader.codec
        # Rows past the tokenizer's only pad the table, and have no text.
        answers = [Answer(codec.decode([t for t in own if t < codec.size]), own) for own in tokens]
        measurements = []
        for metric in self.metrics:
            if metric.name in self._failed:
                continue
            try:
                measurement = self._scored(metric, answers)
            except UserError as error:
                if step == 0:
                    raise
                log.warning(f"{error} From step {step:,}, training goes on without it.")
                self._failed.add(metric.name)
                continue
            if measurement:
                measurements.append(replace(measurement, step=step))
        return measurements

    def baselines(self) -> list[Measurement]:
        """Returns what the run must beat, beside its own step 0."""
        found = list(self.original)
        if self.labels and self.questions and not self.metrics[0].digest:
            label = baselines.commonest(self.labels)
            answers = [Answer(label.text, label.tokens[:-1])] * len(self.questions)
            if measurement := self._scored(self.metrics[0], answers):
                found.append(replace(measurement, baseline=baselines.COMMONEST))
        return found

    # The loss

    def measurements(
        self, figure: str, sums: list[np.ndarray], sizes: list[np.ndarray]
    ) -> list[Measurement]:
        """From values for each part's samples, returns one over all, and one for each source."""
        columns = [
            [own[is_fresh] for own, is_fresh in zip(column, self._is_fresh, strict=True)]
            for column in (self._records, sums, sizes)
        ]
        found = [Measurement.of(figure, self._digest, *map(np.concatenate, columns))]
        if 1 < len(self._parts) <= _MOST_SOURCES:
            for part, *own in zip(self._parts, *columns, strict=True):
                measurement = Measurement.of(figure, self._digest, *own)
                found.append(replace(measurement, source=part.source.name))
        return [own for own in found if own.sizes.any()]

    @cached_property
    def target_bytes(self) -> list[np.ndarray]:
        """Of each part's samples."""
        codec = self.reader.codec
        return [np.array([target_bytes(codec, own) for own in p.samples()]) for p in self._parts]

    def losses(self, step: int, by_row: dict[str, Any]) -> list[Measurement]:
        """Returns the loss by record, from the `by_row` of an evaluation's scores."""
        if not any(by_row.values()):  # the objective gives none
            return []
        sums = []
        sizes = []
        for part, records in zip(self._parts, self._records, strict=True):
            sums.append(np.array([by_row[part.source.name][row] for row in part.rows.tolist()]))
            is_first = np.diff(records, prepend=-1) != 0
            sizes.append(is_first if part.has_pairs else part.column("targets"))
        found = self.measurements(LOSS, sums, sizes)
        if self.is_extended:
            found += self.measurements(BITS, [own / math.log(2) for own in sums], self.target_bytes)
        return [replace(own, step=step) for own in found]
