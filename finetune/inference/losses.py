"""Computes each sample's loss, and the probabilities of a classifier's labels, over all ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from finetune.batching.scheduler import Scheduler
from finetune.checkpoint.locating import Run
from finetune.engine.engine import Engine
from finetune.errors import BadData, NonFinite
from finetune.inference.sampler import length_problem
from model.backbone import Backbone
from model.loss import Counts, LossFunction
from model.sample import Sample, image_ids

FLOAT16_OVERFLOWS = "This model's activations overflow float16. Give --dtype bfloat16 or float32."
_GROUP_TOKENS = 2**22  # the tokens that are built, sent to the ranks and scheduled at once


def losses_of(engine: Engine, samples: list[Sample]) -> np.ndarray:
    """Returns the summed loss of each of rank 0's samples. A collective."""
    groups = _in_groups(samples)
    losses = []
    while group := engine.runtime.from_rank0(lambda: next(groups, None)):
        losses.append(_group_losses(engine, group))
        if engine.blueprint.dtype == torch.float16 and not np.isfinite(losses[-1]).all():
            raise NonFinite(FLOAT16_OVERFLOWS)
    return np.concatenate(losses)


def _in_groups(samples: list[Sample]) -> Iterator[list[Sample]]:
    group: list[Sample] = []
    tokens = 0
    for sample in samples:
        if tokens > _GROUP_TOKENS:
            yield group
            group = []
            tokens = 0
        group.append(sample)
        tokens += len(sample)
    yield group


def _group_losses(engine: Engine, samples: list[Sample]) -> np.ndarray:
    runtime = engine.runtime
    backbone = engine.blueprint.backbone
    size = runtime.backend.full_speed.tokens
    scheduler = Scheduler(
        ranks=runtime.world,
        size=size if engine.settings.keeps_trunks else min(size, engine.settings.max_tokens),
        room=engine.settings.max_tokens,
        shares=backbone.shares_prefixes,
        keeps_trunks=engine.settings.keeps_trunks,
        one_sample_each=not backbone.packs_samples,
    )
    engine.images.prepare(image for sample in samples for image in image_ids(sample.ids))
    schedule = scheduler.schedule(samples, runtime.rank)
    totals = torch.zeros(len(samples), dtype=torch.float64)
    for numbers, (inputs, _) in zip(
        schedule.local_samples, engine.microbatch_inputs(schedule), strict=True
    ):
        losses = engine.infer(inputs, lambda outputs: -outputs.sum_by_sample(outputs.log_probs()))
        assert losses is not None
        index = torch.tensor(numbers, dtype=torch.long)
        totals.index_add_(0, index, losses[: len(numbers)].cpu().double())
    return np.sum(runtime.from_all_ranks(totals.numpy()), axis=0)


@dataclass(frozen=True)
class Label:
    """A class of a classifier, as run.json stores it under `classes`."""

    text: str
    tokens: list[int]  # of the whole answer, with the token that ends it
    records: int  # that have it, in the training data


def labels_of(run: Run | None) -> list[Label]:
    return [Label(**label) for label in run.record.get("classes", [])] if run else []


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
    """Returns each label's probability, normalised over the labels, as (prompts, labels).

    A collective. Only rank 0 needs the prompts and the labels.
    """
    longest = longest_branch(prompts, labels)
    size = max(_GROUP_TOKENS // max(longest * len(labels), 1), 1)
    starts = engine.runtime.from_rank0(lambda: range(0, len(prompts) if labels else 0, size))
    losses = [np.zeros(0)]
    for start in starts:
        samples = []
        for prompt in prompts[start : start + size]:
            for label in labels:
                ids = np.concatenate([prompt, label.tokens]).astype(np.int64)
                samples.append(Sample(ids, np.arange(len(ids)) >= len(prompt)))
        losses.append(losses_of(engine, samples))
    if not longest:
        return np.zeros((0, 0))
    log_probs = -np.concatenate(losses).reshape(len(prompts), len(labels))
    weights = np.exp(log_probs - log_probs.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)


@dataclass(frozen=True)
class Scores:
    loss: float
    metrics: dict[str, float]
    by_source: dict[str, float] = field(default_factory=dict)  # the loss, if there are several
    bits_per_byte: float | None = None
    bits_by_source: dict[str, float] = field(default_factory=dict)
    # The summed loss by source, and by row of its token cache, if the objective gives it.
    by_row: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(objective: LossFunction, counts: Counts, sums: list[float]) -> "Scores":
        """Returns the means, from `sums`: the loss and then the metrics, summed over `counts`."""
        normaliser = objective.normaliser(counts)
        loss, *metrics = (value / normaliser for value in sums)
        return Scores(loss, dict(zip(objective.metric_names, metrics, strict=True)))
