"""A classifier's confidence in each label, from the labels as branches of one prompt."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from finetune.errors import BadData
from finetune.inference.generation import length_problem
from finetune.inference.losses import losses_of
from finetune.parallel.engine import Engine
from finetune.weights.standing import Run
from model.backbone import Backbone

_TOKENS_AT_ONCE = 2**22  # of the samples that are made together


@dataclass(frozen=True)
class Label:
    """As run.json has it, under `classes`."""

    text: str
    tokens: list[int]  # of the whole answer, with the token that ends it
    records: int  # that have it, in the training data


def labels_of(run: Run | None) -> list[Label]:
    return [Label(**own) for own in run.facts.get("classes", [])] if run else []


def longest_branch(prompts: Sequence[np.ndarray], labels: Sequence[Label]) -> int:
    """Returns the length of the longest sample that `label_probabilities` makes, or 0."""
    if not prompts or not labels:
        return 0
    return max(map(len, prompts)) + max(len(label.tokens) for label in labels)


def require_room(
    backbone: Backbone, prompts: Sequence[np.ndarray], labels: Sequence[Label]
) -> None:
    if problem := length_problem(backbone, longest_branch(prompts, labels) - 1):
        raise BadData(f"With the longest label after it, a {problem}.")


def label_probabilities(
    engine: Engine, prompts: Sequence[np.ndarray], labels: Sequence[Label]
) -> np.ndarray:
    """Returns (prompts, labels): each whole answer's probability, as a share of all the labels'.

    Every rank calls it, and only rank 0 needs to have the prompts and the labels.
    """
    longest = longest_branch(prompts, labels)
    size = max(_TOKENS_AT_ONCE // max(longest * len(labels), 1), 1)
    starts = engine.runtime.from_rank0(lambda: range(0, len(prompts) if labels else 0, size))
    losses = [np.zeros(0)]
    for start in starts:
        samples = []
        for prompt in prompts[start : start + size]:
            for label in labels:
                ids = np.concatenate([prompt, label.tokens]).astype(np.int64)
                samples.append((ids, np.arange(len(ids)) >= len(prompt)))
        losses.append(losses_of(engine, samples))
    if not longest:
        return np.zeros((0, 0))
    log_probs = -np.concatenate(losses).reshape(len(prompts), len(labels))
    weights = np.exp(log_probs - log_probs.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)
