"""Turns each model's losses and answers into the scores and comparisons of `evaluate`."""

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
from finetune.evaluation.answers import AnswerParser
from finetune.evaluation.eval_set import EvalSet
from finetune.evaluation.metrics import PASS_FAIL
from finetune.evaluation.rewards import REWARD
from finetune.inference.losses import Label
from finetune.io import thumbnails
from finetune.objectives.preference import Preference, Sides
from finetune.significance import BITS, LOSS, Estimate, Measurement, compare

Role = Literal["base", "original", "reference", "checkpoint", "baseline"]
_EXAMPLES = 3  # that got better, for each checkpoint
_FAILURES = 12  # of each kind
_RENAMED = {REWARD: "greedy reward"}
# These stand beside `metrics` in a model's figures, as null where they don't apply.
_KEYS = (
    LOSS,
    *PASS_FAIL,
    BITS,
    "reward_accuracy",
    "reward_margin",
    "chosen_log_prob",
    "rejected_log_prob",
)


def _by_side(parts: list[Part], values: np.ndarray) -> torch.Tensor:
    """Sums a value for each sample into (preference pairs, 2): chosen, then rejected."""
    sizes = [len(rows) for part in parts for rows in part.records()]
    pairs = np.repeat(np.arange(len(sizes)), sizes)
    is_rejected = np.concatenate([part.column("side") == REJECTED for part in parts])
    return torch.from_numpy(np.bincount(2 * pairs + is_rejected, values)).view(-1, 2)


@dataclass(frozen=True)
class Predictions:
    """The losses, answers and scores of one model or baseline on the eval set."""

    name: str
    role: Role
    checkpoint: str | None = None
    quantize: str | None = None
    losses: np.ndarray | None = None  # of each sample
    sizes: np.ndarray | None = None  # of its targets, in bytes
    answers: list[str] = field(default_factory=list)  # to each question
    scores: dict[str, np.ndarray] = field(default_factory=dict)  # by metric; NaN if not applying
    cut_off: int = 0
    labels: list[str] = field(
        default_factory=list
    )  # a classifier's most probable, for each question
    confidences: np.ndarray | None = None  # in those

    @cached_property
    def are_right(self) -> np.ndarray:
        passed = [self.scores[name] != 0 for name in PASS_FAIL if name in self.scores]
        return np.all([np.ones(len(self.answers), bool), *passed], axis=0)

    def is_right(self, question: int) -> bool | None:
        """Returns None if it has only rewards that don't say what is right."""
        return bool(self.are_right[question]) if self.scores.keys() & set(PASS_FAIL) else None

    @property
    def title(self) -> str:
        """Returns the name to use in a sentence."""
        if self.role in ("checkpoint", "baseline"):
            return self.name
        return f"the {self.role} model" + (f" in {self.quantize}" if self.quantize else "")


@dataclass
class Figures:
    eval_set: EvalSet
    reader: AnswerParser
    models: list[Predictions]  # the base's first
    baselines: list[Predictions]
    labels: list[Label]
    metric: str | None  # the one that decides
    settings: dict[str, object]  # for each figure, all that two measurements of it must share

    @cached_property
    def headline(self) -> np.ndarray:
        """Returns the mask of the samples that count: those that were not trained on."""
        return ~self.eval_set.was_trained

    @property
    def _has_rewards(self) -> bool:
        """Says whether the run was not trained to imitate the references, so no loss judges it."""
        return bool(
            self.eval_set.sampling and self.eval_set.sampling.kind == "grpo" and self.metric
        )

    @cached_property
    def _wanted(self) -> list[str]:
        return [self.reader.plain(q.reference.written) for q in self.eval_set.questions]

    def _measurement(
        self, figure: str, samples: np.ndarray, records: Any, sums: Any, sizes: Any
    ) -> Measurement:
        digest = self.eval_set.digest(samples, self.settings.get(figure))
        return Measurement.of(figure, digest, records, sums, sizes)

    def measurements(self, model: Predictions, samples: np.ndarray) -> dict[str, Measurement]:
        """Returns every figure that applies, by record, over the chosen samples."""
        eval_set = self.eval_set
        found = []
        records = eval_set.records[samples]
        if model.losses is not None and model.sizes is not None and np.isfinite(model.losses).all():
            losses = model.losses[samples]
            if isinstance(eval_set.objective, Preference):
                return self._pair_measurements(model.losses, samples)
            if model.role != "original":  # it has another tokenizer
                targets = np.array([sample.loss_mask.sum() for sample in eval_set.samples])[samples]
                found.append(self._measurement(LOSS, samples, records, losses, targets))
            bits = losses / math.log(2)
            found.append(self._measurement(BITS, samples, records, bits, model.sizes[samples]))
        asked = eval_set.question_mask(samples)
        question_records = np.array([question.record for question in eval_set.questions])[asked]
        scores = dict(model.scores)
        if model.labels:
            scores["label_accuracy"] = np.equal(model.labels, self._wanted).astype(float)
        for name, values in scores.items():
            sums, sizes = np.nan_to_num(values[asked]), ~np.isnan(values[asked])
            found.append(self._measurement(name, samples, question_records, sums, sizes))
        return {each.figure: each for each in found if each.sizes.any()}

    def _pair_measurements(self, losses: np.ndarray, samples: np.ndarray) -> dict[str, Measurement]:
        eval_set = self.eval_set
        references = [model for model in self.models if model.role == "reference"]
        reference = (references or self.models)[0].losses
        assert reference is not None
        if not np.isfinite(reference).all() or not samples.any():
            return {}
        assert isinstance(eval_set.objective, Preference)
        sides = Sides(
            log_probs=_by_side(eval_set.parts, -losses),
            targets=_by_side(eval_set.parts, eval_set.column("targets")),
            reference=_by_side(eval_set.parts, -reference),
        )
        firsts = np.flatnonzero(np.diff(eval_set.records, prepend=-1))
        chosen = samples[firsts]
        records = eval_set.records[firsts][chosen]
        sizes = np.ones(len(records))
        return {
            name: self._measurement(name, samples, records, values.numpy()[chosen], sizes)
            for name, values in eval_set.objective.figures(sides).items()
        }

    def _figures(self, model: Predictions, samples: np.ndarray) -> dict[str, Any]:
        estimates: dict[str, Estimate] = {}
        for name, measurement in self.measurements(model, samples).items():
            if name in _KEYS and not (measurement.is_loss or significance.is_percentage(name)):
                estimates[name] = significance.mean(measurement.sums, measurement.sizes)
            else:
                estimates[name] = measurement.estimate()
        wanted, predicted = self._labels_of(model, samples)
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
                if name in (*model.scores, "label_accuracy", "macro_f1")
            },
            "intervals": {name: list(e.interval) for name, e in estimates.items() if e.interval},
        }

    def _labels_of(self, model: Predictions, samples: np.ndarray) -> tuple[list[str], list[str]]:
        """Returns the wanted labels of the chosen samples, and the most probable ones."""
        numbers = (
            np.flatnonzero(self.eval_set.question_mask(samples)).tolist() if model.labels else []
        )
        return [self._wanted[n] for n in numbers], [model.labels[n] for n in numbers]

    def _class_figures(self, model: Predictions) -> dict[str, Any]:
        wanted, predicted = self._labels_of(model, self.headline)
        if not predicted:
            return {}
        asked = self.eval_set.question_mask(self.headline)
        known = {label.text for label in self.labels}
        given = [self.reader.plain(model.answers[number]) for number in np.flatnonzero(asked)]
        figures = classifier.class_figures(wanted, predicted)
        figures["outside"] = sum(answer not in known for answer in given)
        if model.confidences is not None:
            is_right = np.equal(wanted, predicted)
            figures["coverage"] = classifier.coverage_table(is_right, model.confidences[asked])
        return figures

    def _changed(self, model: Predictions, to_right: bool) -> list[int]:
        """Returns the questions that `model` answers better than the base, or else worse."""
        base = self.models[0]
        if base.role != "base" or not model.answers:
            return []
        changed = (base.are_right != model.are_right) & (model.are_right == to_right)
        if self.eval_set.sampling and self.metric:  # which may have any scale
            gains = model.scores[self.metric] - base.scores[self.metric]
            changed = gains > 0 if to_right else gains < 0
        return np.flatnonzero(changed & self.eval_set.question_mask(self.headline)).tolist()

    def _entry(self, model: Predictions) -> dict[str, Any]:
        eval_set = self.eval_set
        sources = dict.fromkeys(part.source.name for part in eval_set.parts)
        trained = eval_set.was_trained
        return {
            "name": model.name,
            "role": model.role,
            "checkpoint": model.checkpoint,
            "quantize": model.quantize,
            **self._figures(model, self.headline),
            **self._class_figures(model),
            "better": len(self._changed(model, to_right=True)),
            "worse": len(self._changed(model, to_right=False)),
            "cut_off": model.cut_off,
            "sources": {
                name: self._figures(model, self.headline & (eval_set.sources == name))
                for name in sources
            },
            "trained": self._figures(model, trained) if trained.any() else None,
        }

    def _comparisons(self) -> list[dict[str, Any]]:
        """Tests each checkpoint against every model before it, and against each baseline."""
        everyone = [*self.models, *self.baselines]
        measured = {model.name: self.measurements(model, self.headline) for model in everyone}
        any_scored = self._has_rewards or any(
            found[self.metric].sums.any() for found in measured.values() if self.metric in found
        )
        rows = []
        for number, model in enumerate(self.models):
            opponents = [*self.models[:number], *self.baselines]
            for opponent in opponents if model.role == "checkpoint" else []:
                figure = self.metric if self.metric and any_scored else LOSS
                if opponent.role == "original":
                    rows += self._against_the_original(model, opponent)
                elif figure in measured[model.name].keys() & measured[opponent.name].keys():
                    pair = measured[model.name][figure], measured[opponent.name][figure]
                    rows.append(_comparison(model, opponent.name, opponent.title, *pair))
        return rows

    def _against_the_original(
        self, model: Predictions, original: Predictions
    ) -> list[dict[str, Any]]:
        rows = []
        for source in dict.fromkeys(self.eval_set.sources.tolist()):
            samples = self.headline & (self.eval_set.sources == source)
            ours, theirs = (self.measurements(m, samples).get(BITS) for m in (model, original))
            if ours and theirs:
                title = f"the original on {source}"
                rows.append(_comparison(model, original.name, title, ours, theirs))
        return rows

    @cached_property
    def _trained_questions(self) -> np.ndarray:
        return self.eval_set.question_mask(self.eval_set.was_trained)

    def answer_row(self, number: int) -> dict[str, Any]:
        question = self.eval_set.questions[number]
        models = self.models
        row: dict[str, Any] = {
            "file": str(question.item.path),
            "line": question.item.line,
            "prompt": question.last_message,
            "reference": question.reference.written,
            "trained": bool(self._trained_questions[number]),
            "answers": {model.name: model.answers[number] for model in models},
            "right": {model.name: model.is_right(number) for model in models},
            "scores": {
                model.name: {
                    name: float(values[number])
                    for name, values in model.scores.items()
                    if not np.isnan(values[number])
                }
                for model in models
            },
        }
        if images := question.conversation.images:
            row["images"] = [image.name for image in images]
        for model in models:
            if model.confidences is not None:
                row.setdefault("predicted_label", {})[model.name] = model.labels[number]
                row.setdefault("confidence", {})[model.name] = float(model.confidences[number])
        if self.baselines:
            row["baselines"] = {model.name: model.answers[number] for model in self.baselines}
        return row

    def _spread(self, numbers: list[int], count: int) -> list[int]:
        """Draws from each class in turn, the one with most first, or else from the whole file."""
        if not self.labels:
            return numbers[:: max(len(numbers) // count, 1)][:count]
        by_class: dict[str, list[int]] = {}
        for number in numbers:
            by_class.setdefault(self._wanted[number], []).append(number)
        rounds = zip_longest(*sorted(by_class.values(), key=len, reverse=True))
        return [number for row in rounds for number in row if number is not None][:count]

    @cached_property
    def _differing(self) -> list[str]:
        return differing_parts([question.text for question in self.eval_set.questions])

    def _examples(self, model: Predictions) -> list[dict[str, Any]]:
        if not model.answers:
            return []
        worse = self._changed(model, to_right=False)
        wrong = np.flatnonzero(~model.are_right & ~self._trained_questions).tolist()
        kinds = {
            "better": self._spread(self._changed(model, to_right=True), _EXAMPLES),
            "worse": self._spread(worse, _FAILURES),
            "still wrong": self._spread(sorted(set(wrong) - set(worse)), _FAILURES),
        }
        return [
            {"model": model.name, "change": kind, "shown": self._differing[n], **self.answer_row(n)}
            | thumbnails.fields_for(self.eval_set.questions[n].prompt)
            for kind, numbers in kinds.items()
            for n in numbers
        ]

    def result(self) -> dict[str, Any]:
        eval_set = self.eval_set
        tuned = [model for model in self.models if model.role == "checkpoint"]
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
            "examples": [row for model in tuned for row in self._examples(model)],
        }

    def history_measurements(self, model: Predictions, step: int | None) -> list[Measurement]:
        """Returns what a run's history keeps of one of its steps, or with None of a baseline."""
        measured = self.measurements(model, self.headline)
        kept = [measured[name] for name in (LOSS, self.metric) if name in measured and name]
        if self._has_rewards:  # training's own reward is that of sampled answers
            kept = [one for one in kept if one.figure != LOSS]
            kept = [replace(one, figure=_RENAMED.get(one.figure, one.figure)) for one in kept]
        baseline = model.title if step is None else None
        return [replace(one, step=step or 0, baseline=baseline) for one in kept]


def _comparison(
    model: Predictions, opponent: str, title: str, ours: Measurement, theirs: Measurement
) -> dict[str, Any]:
    comparison = compare(ours, theirs)
    return {
        "model": model.name,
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
    end = len(commonprefix([prompt_words[start:][::-1] for prompt_words in words]))
    return [" ".join(prompt_words[start : len(prompt_words) - end]) for prompt_words in words]
