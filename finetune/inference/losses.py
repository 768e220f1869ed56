"""Scores without gradients, over all ranks: samples, a classifier's labels, and held-out packs."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from finetune.batching.prefix_tree import in_order
from finetune.batching.scheduler import Cutter, counts_of, passes_of
from finetune.checkpoint.locating import Run
from finetune.data.packing import Pack
from finetune.engine.engine import Engine
from finetune.errors import BadData
from finetune.inference.sampler import length_problem
from model.backbone import Backbone
from model.batch import Sample
from model.objective import Objective, Outputs

_TREE_TOKENS = 2**22  # that are sent to the ranks and cut at once


def losses_of(engine: Engine, samples: list[Sample]) -> np.ndarray:
    """Every rank calls it, and only rank 0's samples count."""
    groups = _in_groups(samples)
    losses = []
    while group := engine.runtime.from_rank0(lambda: next(groups, None)):
        losses.append(_group_losses(engine, group))
    return np.concatenate(losses)


def _in_groups(samples: list[Sample]) -> Iterator[list[Sample]]:
    group: list[Sample] = []
    tokens = 0
    for sample in samples:
        if tokens > _TREE_TOKENS:
            yield group
            group = []
            tokens = 0
        group.append(sample)
        tokens += len(sample[0])
    yield group


def _losses(outputs: Outputs) -> Tensor:
    return -outputs.sum_by_sample(outputs.log_probs())


def _group_losses(engine: Engine, samples: list[Sample]) -> np.ndarray:
    runtime = engine.runtime
    backbone = engine.blueprint.backbone
    size = runtime.backend.full_speed.tokens
    cutter = Cutter(
        ranks=runtime.world,
        size=size if engine.settings.keeps_trunks else min(size, engine.settings.pack_size),
        room=engine.settings.pack_size,
        shares=backbone.shares_prefixes,
        keeps_trunks=engine.settings.keeps_trunks,
        one_sample_each=not backbone.packs_samples,
    )
    cuts = list(in_order(cutter.cuts([], samples)[runtime.rank]))
    passes = passes_of(cuts, samples, cutter.shares)
    totals = torch.zeros(len(samples), dtype=torch.float64)
    for cut, (inputs, _) in zip(cuts, engine.in_turn(passes), strict=True):
        losses = engine.infer(inputs, _losses)
        assert losses is not None
        numbers = torch.tensor([number for number, _ in cut.samples], dtype=torch.long)
        totals.index_add_(0, numbers, losses[: len(numbers)].cpu().double())
    return np.sum(runtime.from_all_ranks(totals.numpy()), axis=0)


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


_PACKS_A_RANK = 128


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
    def of(objective: Objective, packs: list[Pack], sums: list[float]) -> "Scores":
        """`sums` has the loss and then the metrics, each summed over all of `packs`."""
        normaliser = objective.normaliser(counts_of(packs))
        loss, *metrics = (value / normaliser for value in sums)
        return Scores(loss, dict(zip(objective.metric_names, metrics, strict=True)))


def by_source(packs: list[Pack]) -> dict[str, list[Pack]]:
    sources: dict[str, list[Pack]] = {}
    for pack in packs:
        sources.setdefault(pack.source.name, []).append(pack)
    return sources


def in_groups(packs: list[Pack], ranks: int) -> list[list[Pack]]:
    """Each is one tree."""
    size = _PACKS_A_RANK * ranks
    return [packs[start : start + size] for start in range(0, len(packs), size)]


def evaluate(engine: Engine, objective: Objective, packs: list[Pack], cutter: Cutter) -> Scores:
    """Every rank calls it, and gets the same result."""
    runtime = engine.runtime
    sources = by_source(packs)
    rows, losses = zip(
        *(_own_sums(engine, objective, own, cutter) for own in sources.values()), strict=True
    )
    sums = runtime.sum_over_ranks(torch.stack(rows))
    runtime.end_graph()
    sums = sums.cpu()
    scores = Scores.of(objective, packs, sums.sum(0).tolist())
    if len(sources) > 1:
        for (name, own), row in zip(sources.items(), sums.tolist(), strict=True):
            scores.by_source[name] = Scores.of(objective, own, row).loss
    for of_a_rank in runtime.from_all_ranks(losses):
        for name, own_losses in zip(sources, of_a_rank, strict=True):
            scores.by_row.setdefault(name, Counter()).update(own_losses)
    return scores


def _own_sums(
    engine: Engine, objective: Objective, packs: list[Pack], cutter: Cutter
) -> tuple[Tensor, dict[int, float]]:
    """Returns this rank's sums for one source, and its losses by row of the token cache."""
    sums = engine.runtime.device.upload(torch.zeros(1 + len(objective.metric_names)))
    by_row: dict[int, float] = defaultdict(float)
    for group in in_groups(packs, cutter.ranks):
        passes = cutter.passes(group, engine.sharding.data_rank)
        own_sums, by_sample = engine.evaluate(passes, objective)
        sums = sums + own_sums
        engine.runtime.end_graph()
        rows = np.concatenate([pack.rows for pack in group])
        index = group[0].entry.index
        for numbers, losses in zip(passes.samples, by_sample, strict=False):
            own_rows = rows[numbers].tolist()
            if group[0].has_pairs:  # a pair's loss goes to its first row
                pairs = itertools.groupby(own_rows, index["record"].__getitem__)
                own_rows = [next(members) for _, members in pairs]
            values = [] if losses is None else losses.cpu().tolist()
            for row, loss in zip(own_rows, values, strict=False):  # padding follows
                by_row[row] += loss
    return sums, by_row
