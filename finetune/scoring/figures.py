"""From each model's losses and answers to what `evaluate` writes."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from finetune.run.scores import FIGURES
from finetune.scoring import intervals
from finetune.scoring.answers import Judge
from finetune.scoring.exam import Exam
from finetune.scoring.intervals import Estimate
from finetune.scoring.preferences import pair_estimates

Marks = dict[str, bool]
Role = Literal["base", "original", "reference", "checkpoint"]
_EXAMPLES = 3  # of each kind, for each checkpoint


@dataclass(frozen=True)
class Attempt:
    """One model's."""

    name: str
    role: Role
    checkpoint: str | None
    losses: np.ndarray  # of each sample
    sizes: np.ndarray  # of its targets, in bytes
    answers: list[str]  # to each question
    marks: list[Marks]
    cut_off: int


def _is_right(marks: Marks) -> bool:
    return all(marks.values())


@dataclass
class Figures:
    exam: Exam
    judge: Judge
    attempts: list[Attempt]  # the base's first

    @cached_property
    def _samples(self) -> dict[str, np.ndarray]:
        """Columns, with a row for each."""
        parts = self.exam.parts
        return {
            "source": np.repeat([p.source.name for p in parts], [len(p.rows) for p in parts]),
            "record": np.concatenate(
                [p.column("record") * len(parts) + n for n, p in enumerate(parts)]
            ),
            "targets": np.concatenate([part.column("targets") for part in parts]),
        }

    def _estimates(self, attempt: Attempt, source: str | None) -> dict[str, Estimate]:
        """Of one source, or of all."""
        samples = self._samples
        chosen = samples["source"] == source if source else np.ones(len(attempt.losses), bool)
        if self.exam.objective.has_pairs:
            return self._pair_estimates(attempt, source, chosen)
        _, records = np.unique(samples["record"][chosen], return_inverse=True)
        losses = np.bincount(records, attempt.losses[chosen])
        sizes = np.bincount(records, attempt.sizes[chosen])
        estimates = {}
        if np.isfinite(losses).all():
            targets = np.bincount(records, samples["targets"][chosen])
            if attempt.role != "original":  # its tokens are others
                estimates["loss"] = intervals.ratio(losses, targets)
            if sizes.any():
                estimates["bits_per_byte"] = intervals.ratio(losses / math.log(2), sizes)
        by_share: dict[str, list[bool]] = {}
        for question, marks in zip(self.exam.questions, attempt.marks, strict=True):
            if source in (None, question.source):
                for name, mark in marks.items():
                    by_share.setdefault(name, []).append(mark)
        return estimates | {name: intervals.share(marks) for name, marks in by_share.items()}

    def _pair_estimates(
        self, attempt: Attempt, source: str | None, chosen: np.ndarray
    ) -> dict[str, Estimate]:
        base = self.attempts[0]
        reference = next((own for own in self.attempts if own.role == "reference"), base)
        if not np.isfinite([attempt.losses, reference.losses]).all():
            return {}
        parts = [part for part in self.exam.parts if source in (None, part.source.name)]
        return pair_estimates(
            self.exam.objective, parts, attempt.losses[chosen], reference.losses[chosen]
        )

    def _figures(self, attempt: Attempt, source: str | None = None) -> dict[str, Any]:
        estimates = self._estimates(attempt, source)
        figures: dict[str, Any] = dict.fromkeys(FIGURES)
        figures |= {name: estimate.value for name, estimate in estimates.items()}
        known = {name: list(own.interval) for name, own in estimates.items() if own.interval}
        return figures | {"intervals": known}

    def _changed(self, attempt: Attempt, to_right: bool) -> list[int]:
        pairs = enumerate(zip(self.attempts[0].marks, attempt.marks, strict=True))
        return [n for n, (old, new) in pairs if _is_right(old) != _is_right(new) == to_right]

    def _model(self, attempt: Attempt) -> dict[str, Any]:
        sources = [part.source.name for part in self.exam.parts]
        return {
            "name": attempt.name,
            "role": attempt.role,
            "checkpoint": attempt.checkpoint,
            **self._figures(attempt),
            "better": len(self._changed(attempt, to_right=True)),
            "worse": len(self._changed(attempt, to_right=False)),
            "cut_off": attempt.cut_off,
            "sources": {source: self._figures(attempt, source) for source in sources},
        }

    def answer_row(self, number: int) -> dict[str, Any]:
        question = self.exam.questions[number]
        return {
            "file": str(question.path),
            "line": question.line,
            "prompt": question.asked,
            "reference": question.reference.written,
            "answers": {attempt.name: attempt.answers[number] for attempt in self.attempts},
            "right": {attempt.name: _is_right(attempt.marks[number]) for attempt in self.attempts},
        }

    def _examples(self, attempt: Attempt) -> list[dict[str, Any]]:
        worse = self._changed(attempt, to_right=False)
        wrong = [n for n, marks in enumerate(attempt.marks) if not _is_right(marks)]
        kinds = {
            "better": self._changed(attempt, to_right=True),
            "worse": worse,
            "still wrong": sorted(set(wrong) - set(worse)),
        }
        return [
            {"model": attempt.name, "change": kind, **self.answer_row(number)}
            for kind, numbers in kinds.items()
            for number in numbers[:_EXAMPLES]
        ]

    def result(self) -> dict[str, Any]:
        tuned = [attempt for attempt in self.attempts if attempt.role == "checkpoint"]
        return {
            "models": [self._model(attempt) for attempt in self.attempts],
            "records": len(np.unique(self._samples["record"])),
            "questions": len(self.exam.questions),
            "also_trained": self.exam.also_trained,
            "answer_regex": self.judge.regex.pattern if self.judge.regex else None,
            "examples": [row for attempt in tuned for row in self._examples(attempt)],
        }
