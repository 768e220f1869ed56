"""From each model's losses and answers to what `evaluate` writes."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import zip_longest
from os.path import commonprefix
from typing import Any, Literal

import numpy as np
import torch

from finetune import significance
from finetune.data.encoding import REJECTED
from finetune.data.packing import Part
from finetune.evaluation import classifier
from finetune.evaluation.answers import Reader
from finetune.evaluation.eval_set import EvalSet
from finetune.evaluation.metrics import ALWAYS
from finetune.inference.losses import Label
from finetune.objectives.preference import Preference, Sides
from finetune.significance import BITS, LOSS, Estimate, Measurement, compare


def _by_side(parts: list[Part], values: np.ndarray) -> torch.Tensor:
    """From a value for each sample, (pairs, 2)."""
    sizes = [len(rows) for part in parts for rows in part.records()]
    pairs = np.repeat(np.arange(len(sizes)), sizes)
    is_rejected = np.concatenate([part.column("side") == REJECTED for part in parts])
    return torch.from_numpy(np.bincount(2 * pairs + is_rejected, values)).view(-1, 2)


def pair_figures(
    objective: Preference, parts: list[Part], losses: np.ndarray, reference_losses: np.ndarray
) -> dict[str, np.ndarray]:
    """Returns each figure of each pair, from the losses of the parts' samples."""
    sides = Sides(
        log_probs=_by_side(parts, -losses),
        targets=_by_side(parts, np.concatenate([part.column("targets") for part in parts])),
        reference=_by_side(parts, -reference_losses),
    )
    figures = objective.figures(sides)
    return {name: values.numpy() for name, values in figures.items()}


Role = Literal["base", "original", "reference", "checkpoint", "baseline"]
_EXAMPLES = 3  # that got better, for each checkpoint
_FAILURES = 12  # of each kind
# These stand beside `metrics` in a model's figures, as null where they don't apply.
_KEYS = (
    LOSS,
    *ALWAYS,
    BITS,
    "reward_accuracy",
    "reward_margin",
    "chosen_log_prob",
    "rejected_log_prob",
)


@dataclass(frozen=True)
class Predictions:
    """What one model, or one baseline, made of the eval set."""

    name: str
    role: Role
    checkpoint: str | None = None
    quantize: str | None = None
    losses: np.ndarray | None = None  # of each sample
    sizes: np.ndarray | None = None  # of its targets, in bytes
    answers: list[str] = field(default_factory=list)  # to each question
    scores: dict[str, np.ndarray] = field(default_factory=dict)  # by metric; NaN if not applying
    cut_off: int = 0
    labels: list[str] = field(default_factory=list)  # a classifier's likeliest, for each question
    confidences: np.ndarray | None = None  # in those

    @cached_property
    def are_right(self) -> np.ndarray:
        return np.all([self.scores[name] != 0 for name in ALWAYS], axis=0)

    @property
    def title(self) -> str:
        """What a sentence calls it."""
        if self.role in ("checkpoint", "baseline"):
            return self.name
        return f"the {self.role} model" + (f" in {self.quantize}" if self.quantize else "")


@dataclass
class Figures:
    eval_set: EvalSet
    reader: Reader
    models: list[Predictions]  # the base's first
    baselines: list[Predictions]
    labels: list[Label]
    metric: str | None  # the one that decides
    settings: dict[str, object]  # for each figure, all that two measurements of it must share

    @cached_property
    def headline(self) -> np.ndarray:
        """Which samples count: those that were not trained on."""
        return ~self.eval_set.was_trained

    @cached_property
    def _wanted(self) -> list[str]:
        return [self.reader.plain(own.reference.written) for own in self.eval_set.questions]

    def _measurement(
        self, figure: str, samples: np.ndarray, records: Any, sums: Any, sizes: Any
    ) -> Measurement:
        digest = self.eval_set.digest(samples, self.settings.get(figure))
        return Measurement.of(figure, digest, records, sums, sizes)

    def measurements(self, own: Predictions, samples: np.ndarray) -> dict[str, Measurement]:
        """Returns every figure that applies, by record, over the chosen samples."""
        eval_set = self.eval_set
        found = []
        records = eval_set.records[samples]
        if own.losses is not None and own.sizes is not None and np.isfinite(own.losses).all():
            losses = own.losses[samples]
            if isinstance(eval_set.objective, Preference):
                return self._pair_measurements(own.losses, samples)
            if own.role != "original":  # its tokens are others
                targets = eval_set.column("targets")[samples]
                found.append(self._measurement(LOSS, samples, records, losses, targets))
            bits = losses / math.log(2)
            found.append(self._measurement(BITS, samples, records, bits, own.sizes[samples]))
        asked = eval_set.asks(samples)
        owners = np.array([question.record for question in eval_set.questions])[asked]
        scores = dict(own.scores)
        if own.labels:
            scores["label_accuracy"] = np.equal(own.labels, self._wanted).astype(float)
        for name, values in scores.items():
            sums, sizes = np.nan_to_num(values[asked]), ~np.isnan(values[asked])
            found.append(self._measurement(name, samples, owners, sums, sizes))
        return {own.figure: own for own in found if own.sizes.any()}

    def _pair_measurements(self, losses: np.ndarray, samples: np.ndarray) -> dict[str, Measurement]:
        eval_set = self.eval_set
        references = [own for own in self.models if own.role == "reference"]
        reference = (references or self.models)[0].losses
        assert reference is not None
        if not np.isfinite(reference).all() or not samples.any():
            return {}
        assert isinstance(eval_set.objective, Preference)
        figures = pair_figures(eval_set.objective, eval_set.parts, losses, reference)
        firsts = np.flatnonzero(np.diff(eval_set.records, prepend=-1))
        chosen = samples[firsts]
        records = eval_set.records[firsts][chosen]
        return {
            name: self._measurement(name, samples, records, values[chosen], np.ones(len(records)))
            for name, values in figures.items()
        }

    def _figures(self, own: Predictions, samples: np.ndarray) -> dict[str, Any]:
        estimates: dict[str, Estimate] = {}
        for name, measurement in self.measurements(own, samples).items():
            if name in _KEYS and not (measurement.is_loss or significance.is_percentage(name)):
                estimates[name] = significance.mean(measurement.sums, measurement.sizes)
            else:
                estimates[name] = measurement.estimate()
        wanted, predicted = self._labels_of(own, samples)
        if predicted:
            estimates["macro_f1"] = classifier.macro_f1(wanted, predicted)
        values = {name: estimate.value for name, estimate in estimates.items()}
        return {
            "rows": len(np.unique(self.eval_set.records[samples])),
            **dict.fromkeys(_KEYS),
            **{name: value for name, value in values.items() if name in (*_KEYS, "macro_f1")},
            "metrics": {
                name: value
                for name, value in values.items()
                if name in (*own.scores, "label_accuracy", "macro_f1")
            },
            "intervals": {name: list(e.interval) for name, e in estimates.items() if e.interval},
        }

    def _labels_of(self, own: Predictions, samples: np.ndarray) -> tuple[list[str], list[str]]:
        """Returns the wanted labels of the chosen samples, and the likeliest ones."""
        numbers = np.flatnonzero(self.eval_set.asks(samples)).tolist() if own.labels else []
        return [self._wanted[n] for n in numbers], [own.labels[n] for n in numbers]

    def _class_figures(self, own: Predictions) -> dict[str, Any]:
        wanted, predicted = self._labels_of(own, self.headline)
        if not predicted:
            return {}
        asked = self.eval_set.asks(self.headline)
        known = {label.text for label in self.labels}
        given = [self.reader.plain(own.answers[number]) for number in np.flatnonzero(asked)]
        figures = classifier.class_figures(wanted, predicted)
        figures["outside"] = sum(answer not in known for answer in given)
        if own.confidences is not None:
            is_right = np.equal(wanted, predicted)
            figures["coverage"] = classifier.coverage_table(is_right, own.confidences[asked])
        return figures

    def _changed(self, own: Predictions, to_right: bool) -> list[int]:
        """Returns the questions that this one has right and the base wrong, or the reverse."""
        base = self.models[0]
        if base.role != "base" or not own.answers:
            return []
        changed = (base.are_right != own.are_right) & (own.are_right == to_right)
        return np.flatnonzero(changed & self.eval_set.asks(self.headline)).tolist()

    def _entry(self, own: Predictions) -> dict[str, Any]:
        eval_set = self.eval_set
        sources = dict.fromkeys(part.source.name for part in eval_set.parts)
        trained = eval_set.was_trained
        return {
            "name": own.name,
            "role": own.role,
            "checkpoint": own.checkpoint,
            "quantize": own.quantize,
            **self._figures(own, self.headline),
            **self._class_figures(own),
            "better": len(self._changed(own, to_right=True)),
            "worse": len(self._changed(own, to_right=False)),
            "cut_off": own.cut_off,
            "sources": {
                name: self._figures(own, self.headline & (eval_set.sources == name))
                for name in sources
            },
            "trained": self._figures(own, trained) if trained.any() else None,
        }

    def _comparisons(self) -> list[dict[str, Any]]:
        """Tests each checkpoint against every model before it, and against each baseline."""
        everyone = [*self.models, *self.baselines]
        measured = {own.name: self.measurements(own, self.headline) for own in everyone}
        is_telling = any(
            own[self.metric].sums.any() for own in measured.values() if self.metric in own
        )
        rows = []
        for number, own in enumerate(self.models):
            opponents = [*self.models[:number], *self.baselines]
            for opponent in opponents if own.role == "checkpoint" else []:
                figure = self.metric if self.metric and is_telling else LOSS
                if opponent.role == "original":
                    rows += self._against_the_original(own, opponent)
                elif figure in measured[own.name].keys() & measured[opponent.name].keys():
                    pair = measured[own.name][figure], measured[opponent.name][figure]
                    rows.append(_comparison(own, opponent.name, opponent.title, *pair))
        return rows

    def _against_the_original(
        self, own: Predictions, original: Predictions
    ) -> list[dict[str, Any]]:
        rows = []
        for source in dict.fromkeys(self.eval_set.sources.tolist()):
            samples = self.headline & (self.eval_set.sources == source)
            ours, theirs = (self.measurements(m, samples).get(BITS) for m in (own, original))
            if ours and theirs:
                title = f"the original on {source}"
                rows.append(_comparison(own, original.name, title, ours, theirs))
        return rows

    @cached_property
    def _trained_questions(self) -> np.ndarray:
        return self.eval_set.asks(self.eval_set.was_trained)

    def answer_row(self, number: int) -> dict[str, Any]:
        question = self.eval_set.questions[number]
        models = self.models
        row: dict[str, Any] = {
            "file": str(question.item.path),
            "line": question.item.line,
            "prompt": question.asked,
            "reference": question.reference.written,
            "trained": bool(self._trained_questions[number]),
            "answers": {own.name: own.answers[number] for own in models},
            "right": {own.name: bool(own.are_right[number]) for own in models},
            "scores": {
                own.name: {
                    name: float(values[number])
                    for name, values in own.scores.items()
                    if not np.isnan(values[number])
                }
                for own in models
            },
        }
        for own in models:
            if own.confidences is not None:
                row.setdefault("predicted_label", {})[own.name] = own.labels[number]
                row.setdefault("confidence", {})[own.name] = float(own.confidences[number])
        if self.baselines:
            row["baselines"] = {own.name: own.answers[number] for own in self.baselines}
        return row

    def _spread(self, numbers: list[int], count: int) -> list[int]:
        """Draws from each class in turn, the one with most first, or else from the whole file."""
        if not self.labels:
            return numbers[:: max(len(numbers) // count, 1)][:count]
        by_class: dict[str, list[int]] = {}
        for number in numbers:
            by_class.setdefault(self._wanted[number], []).append(number)
        rounds = zip_longest(*sorted(by_class.values(), key=len, reverse=True))
        return [number for own in rounds for number in own if number is not None][:count]

    @cached_property
    def _differing(self) -> list[str]:
        return differing_parts([question.text for question in self.eval_set.questions])

    def _examples(self, own: Predictions) -> list[dict[str, Any]]:
        if not own.answers:
            return []
        worse = self._changed(own, to_right=False)
        wrong = np.flatnonzero(~own.are_right & ~self._trained_questions).tolist()
        kinds = {
            "better": self._spread(self._changed(own, to_right=True), _EXAMPLES),
            "worse": self._spread(worse, _FAILURES),
            "still wrong": self._spread(sorted(set(wrong) - set(worse)), _FAILURES),
        }
        return [
            {"model": own.name, "change": kind, "shown": self._differing[n], **self.answer_row(n)}
            for kind, numbers in kinds.items()
            for n in numbers
        ]

    def result(self) -> dict[str, Any]:
        eval_set = self.eval_set
        tuned = [own for own in self.models if own.role == "checkpoint"]
        return {
            "models": list(map(self._entry, self.models)),
            "baselines": list(map(self._entry, self.baselines)),
            "metric": self.metric,
            "comparisons": self._comparisons(),
            "records": len(np.unique(eval_set.records)),
            "questions": len(eval_set.questions),
            "also_trained": len(np.unique(eval_set.records[eval_set.was_trained])),
            "skipped": eval_set.skipped,
            "answer_regex": self.reader.regex.pattern if self.reader.regex else None,
            "examples": [row for own in tuned for row in self._examples(own)],
        }

    def for_a_run(self, own: Predictions, step: int | None) -> list[Measurement]:
        """Returns what a run's history keeps of one of its steps, or with None of a baseline."""
        measured = self.measurements(own, self.headline)
        kept = [measured[name] for name in (LOSS, self.metric) if name in measured and name]
        baseline = own.title if step is None else None
        return [replace(one, step=step or 0, baseline=baseline) for one in kept]


def _comparison(
    own: Predictions, opponent: str, title: str, ours: Measurement, theirs: Measurement
) -> dict[str, Any]:
    comparison = compare(ours, theirs)
    return {
        "model": own.name,
        "against": opponent,
        "figure": ours.figure,
        "outcome": comparison.outcome,
        "rows_needed": comparison.records_needed,
        "text": significance.sentence(comparison, title),
    }


def differing_parts(prompts: list[str]) -> list[str]:
    """Returns each prompt without the lines, the opening and the ending that all of them have."""
    if len(set(prompts)) < 2:
        return prompts
    shared = set.intersection(*(set(prompt.splitlines()) for prompt in prompts))
    words = [
        " ".join(line for line in prompt.splitlines() if line not in shared).split()
        for prompt in prompts
    ]
    start = len(commonprefix(words))
    end = len(commonprefix([own[start:][::-1] for own in words]))
    return [" ".join(own[start : len(own) - end]) for own in words]
