"""Finds a classifier's labels, and computes its scores by class and by confidence."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from finetune import significance
from finetune.data.items import conversations_in
from finetune.data.packing import Part
from finetune.data.samples import are_classes
from finetune.evaluation.answers import AnswerParser
from finetune.evaluation.eval_set import questions_in
from finetune.inference.losses import Label
from finetune.significance import Estimate
from model.backbone import Backbone

_THRESHOLDS = (0.0, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99, 0.999)


def labels_in(parts: Sequence[Part], reader: AnswerParser, backbone: Backbone) -> list[Label]:
    """Returns the classes of these records in alphabetical order, or nothing if they have none."""
    digests = np.concatenate([part.column("label") for part in parts]) if parts else np.zeros(0)
    if not are_classes(digests):
        return []
    counts = Counter(digests.tolist())
    labels: dict[str, Label] = {}
    for part in parts:
        _, firsts = np.unique(part.column("label"), return_index=True)
        examples = replace(part, rows=part.rows[np.sort(firsts)])
        digest_of = dict(zip(examples.column("record"), examples.column("label"), strict=True))
        for item, _ in conversations_in(examples):
            for question in questions_in(0, item, reader.codec, backbone):
                text = reader.plain(question.reference.written)
                records = counts[int(digest_of[item.record])]
                labels.setdefault(text, Label(text, question.reference_tokens, records))
    return [labels[text] for text in sorted(labels)]


def macro_f1(wanted: Sequence[str], predicted: Sequence[str]) -> Estimate:
    """Returns the mean F1 of the classes that are wanted or predicted."""
    names, numbers = np.unique([*wanted, *predicted], return_inverse=True)
    pairs, of_record = np.unique(numbers.reshape(2, -1).T, axis=0, return_inverse=True)
    repeats = np.bincount(of_record.ravel())

    def value(counts: np.ndarray) -> float:
        hits = np.bincount(pairs[:, 0], counts * (pairs[:, 0] == pairs[:, 1]), len(names))
        mentions = np.bincount(pairs.ravel(), np.repeat(counts, 2), len(names))
        return float((2 * hits[mentions > 0] / mentions[mentions > 0]).mean())

    records = len(wanted)
    overall = value(repeats)
    if records < 2:
        return Estimate(overall, None)
    without_each = [value(repeats - (np.arange(len(pairs)) == n)) for n in range(len(pairs))]
    error = significance.jackknife_error(np.repeat(without_each, repeats))
    count = significance.effective_count(overall, error, records)
    return significance.wilson(overall, min(count or records, records))


def class_figures(wanted: Sequence[str], predicted: Sequence[str]) -> dict[str, Any]:
    """Returns `classes`, and `confusion`, which counts by wanted and then by predicted label."""
    counts = Counter(zip(wanted, predicted, strict=True))
    wanted_counts, predicted_counts = Counter(wanted), Counter(predicted)
    classes = {}
    for name in sorted(wanted_counts | predicted_counts):
        hits = counts[name, name]
        classes[name] = {
            "rows": wanted_counts[name],
            "precision": hits / max(predicted_counts[name], 1),
            "recall": hits / max(wanted_counts[name], 1),
            "f1": 2 * hits / (wanted_counts[name] + predicted_counts[name]),
        }
    confusion: dict[str, dict[str, int]] = {}
    for (name, given), count in sorted(counts.items()):
        confusion.setdefault(name, {})[given] = count
    return {"classes": classes, "confusion": confusion}


def coverage_table(is_right: np.ndarray, confidences: np.ndarray) -> list[dict[str, Any]]:
    """Returns, for some thresholds, the share of rows that reach each, and their accuracy."""
    table = []
    for threshold in _THRESHOLDS:
        correct = is_right[confidences >= threshold].astype(float)
        if len(correct):
            accuracy, interval = significance.share(correct, np.ones(len(correct)))
            row = {"threshold": threshold, "coverage": len(correct) / len(is_right)}
            table.append(row | {"accuracy": accuracy, "interval": list(interval or ())})
    return table
