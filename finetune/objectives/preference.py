"""DPO, ORPO and SimPO: the objectives over a chosen and a rejected answer."""

from abc import abstractmethod
from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from finetune.batching.scheduler import Scheduler
from finetune.config.sections import ObjectiveConfig
from finetune.data.encoding import REJECTED
from finetune.data.packing import Pack
from finetune.engine.engine import Engine
from finetune.objectives import reference
from finetune.objectives.objective import Objective, RunContext
from model.batch import GROUP, Batch
from model.loss import Counts, Loss, Outputs
from model.sample import Sample

_MAX_LOG_PROB = -1e-7  # a log-probability of 0, as padding has, would have infinite odds
_LR_DIVISOR = 10  # SFT's default learning rate is divided by this


class Sides(NamedTuple):
    """Sums over each side of some preference pairs: (pairs, 2), with the chosen answer first."""

    log_probs: Tensor  # summed over its targets
    targets: Tensor
    reference: Tensor  # its log_probs as the run began, where the objective has a reference
    prompt_log_probs: Tensor | float = 0.0  # (pairs,), summed, where the prompt is trained too
    prompt_targets: Tensor | float = 0.0

    @property
    def mean_log_probs(self) -> Tensor:
        return self.log_probs / self.targets.clamp_min(1)

    @property
    def cross_entropy(self) -> Tensor:
        """The mean loss over the chosen side's targets and those of its prompt, (pairs,)."""
        targets = self.targets[:, 0] + self.prompt_targets
        return -(self.log_probs[:, 0] + self.prompt_log_probs) / targets.clamp_min(1)


def _by_pair(values: Tensor) -> Tensor:
    return F.pad(values, (0, len(values) % 2)).view(-1, 2)  # padding may be of any length


def _side_numbers(batch: Batch) -> Tensor:
    """Returns each sample's place among the batch's sides. A side may be several samples."""
    return (2 * batch.sample_values[GROUP] + batch.sample_values["is_rejected"]).long()


def _with_prompt_trained(sample: Sample, is_first: bool) -> Sample:
    """Makes targets of the prompt in a pair's first sample, and marks them as `in_prompt`."""
    in_prompt = np.zeros(len(sample), bool)
    if is_first:
        prompt = slice(1, sample.loss_mask.argmax())
        in_prompt[prompt] = sample.ids[prompt] >= 0  # an image's tokens are never predicted
    mask = sample.loss_mask | in_prompt
    return replace(sample, loss_mask=mask, token_values={"in_prompt": in_prompt})


class Preference(Objective):
    """A loss over preference pairs. A subclass gives the rewards, and a pair's loss."""

    metric_names = ("reward_accuracy", "reward_margin", "chosen_log_prob", "rejected_log_prob")
    sample_values: tuple[str, ...] = (GROUP, "is_rejected")
    most_epochs = 3

    def __init__(self, config: ObjectiveConfig, trains_prompts: bool = False) -> None:
        self.config = config
        self.name = config.kind
        self.target_values = ("in_prompt",) if trains_prompts else ()
        if not config.supervised_weight:
            self.rate_divisor = _LR_DIVISOR, "only the pairs hold it back"

    @abstractmethod
    def rewards(self, sides: Sides) -> Tensor:
        """Returns each side's reward, (pairs, 2)."""

    @abstractmethod
    def pair_losses(self, sides: Sides, margins: Tensor) -> Tensor:
        """Returns each pair's loss. `margins` is the chosen reward less the rejected one."""

    def samples_of(self, packs: list[Pack]) -> list[Sample]:
        """Makes a group of each pair. A step that spans two epochs may hold one pair twice."""
        samples: list[Sample] = []
        for pack in packs:
            stored = pack.samples()
            sides = pack.column("side").tolist()
            for pair in pack.records():
                group = len(samples)
                for row in pair:
                    values = {"is_rejected": sides[row] == REJECTED}
                    sample = replace(stored[row], values=values, group=group)
                    if self.target_values:
                        sample = _with_prompt_trained(sample, is_first=row == pair.start)
                    samples.append(sample)
        return samples

    def figures(self, sides: Sides) -> dict[str, Tensor]:
        """Returns each pair's loss and metrics, by name."""
        chosen, rejected = self.rewards(sides).unbind(1)
        margins = chosen - rejected
        supervised = self.config.supervised_weight * sides.cross_entropy
        return {
            "loss": self.pair_losses(sides, margins) + supervised,
            "reward_accuracy": (margins > 0).to(margins.dtype),
            "reward_margin": margins,
            "chosen_log_prob": sides.log_probs[:, 0],
            "rejected_log_prob": sides.log_probs[:, 1],
        }

    def loss(self, outputs: Outputs) -> Loss:
        """Returns the sums over the pairs. In `by_sample`, a pair's first sample has its loss."""
        batch = outputs.batch
        side = _side_numbers(batch)
        zeros = torch.zeros_like(batch.sample_weight)

        def over_targets(values: Tensor) -> Tensor:
            return _by_pair(outputs.sum_by_sample(values, into=side))

        def over_samples(values: Tensor) -> Tensor:
            return _by_pair(zeros.index_add(0, side, values))

        log_probs = outputs.log_probs()
        in_prompt = batch.target_values.get("in_prompt")
        in_answer = torch.ones_like(log_probs) if in_prompt is None else 1 - in_prompt
        sides = Sides(
            log_probs=over_targets(log_probs * in_answer),
            targets=over_targets(in_answer),
            reference=over_samples(batch.sample_values.get("reference", zeros)),
        )
        if in_prompt is not None:
            sides = sides._replace(
                prompt_log_probs=over_targets(log_probs * in_prompt)[:, 0],
                prompt_targets=over_targets(in_prompt)[:, 0],
            )
        is_real = over_samples(batch.sample_weight)[:, 0].clamp_max(1)
        figures = {name: values * is_real for name, values in self.figures(sides).items()}
        sums = {name: values.sum() for name, values in figures.items()}
        group = batch.sample_values[GROUP]
        is_first = (group != F.pad(group[:-1], (1, 0), value=-1)) * batch.sample_weight
        return Loss(sums.pop("loss"), sums, figures["loss"].detach()[group.long()] * is_first)

    def normaliser(self, counts: Counts) -> float:
        return counts.groups


class Dpo(Preference):
    """Direct preference optimisation. With label smoothing, it is TRL's `robust` loss."""

    sample_values = (*Preference.sample_values, "reference")
    _reference: reference.Reference | None = None  # until the run starts

    def samples_of(self, packs: list[Pack]) -> list[Sample]:
        """Gives the first sample of each side the reference's log-probability of that side."""
        samples = super().samples_of(packs)
        if self._reference is None:
            return samples
        seen = set()
        for number, digest in enumerate(reference.digests_of(packs)):
            sample = samples[number]
            side = int(sample.values["is_rejected"])
            log_prob = 0.0 if (sample.group, side) in seen else self._reference[digest][side]
            seen.add((sample.group, side))
            samples[number] = replace(sample, values={**sample.values, "reference": log_prob})
        return samples

    def start(self, run: RunContext) -> dict[str, float]:
        score = partial(self.score, run.engine)
        if run.engine.runtime.traces_only:
            for scheduler, packs in reference.unscored(run, {})[:1]:
                score(scheduler, packs)
            self._reference = defaultdict(lambda: (0.0, 0.0))
            return {}
        self._reference, seconds = reference.read_or_compute(run, score)
        return {"reference_seconds": seconds} if seconds else {}

    def score(self, engine: Engine, scheduler: Scheduler, packs: list[Pack]) -> reference.Reference:
        """Returns the engine's log-probabilities of each pair's two sides. A collective."""

        def by_side(outputs: Outputs) -> Tensor:
            return outputs.sum_by_sample(outputs.log_probs(), into=_side_numbers(outputs.batch))

        samples = Preference.samples_of(self, packs)
        pack_sizes = [len(pack.rows) for pack in packs]
        schedule = scheduler.schedule(samples, engine.sharding.data_rank, pack_sizes)
        results = []
        for inputs, _ in engine.microbatch_inputs(schedule, self):
            results.append(engine.infer(inputs, by_side))
            engine.runtime.end_graph()
        digests = reference.digests_of(packs)
        local = {}
        for numbers, sums in zip(schedule.local_samples, results, strict=True):
            if sums is not None and engine.reports_losses:
                digest_by_group = {samples[number].group: digests[number] for number in numbers}
                pairs = _by_pair(sums.cpu()).tolist()
                for digest, sides in zip(digest_by_group.values(), pairs, strict=False):
                    local[digest] = tuple(sides)
        parts = engine.runtime.from_all_ranks(local)
        return {digest: sides for part in parts for digest, sides in part.items()}

    def rewards(self, sides: Sides) -> Tensor:
        return self.config.beta * (sides.log_probs - sides.reference)

    def pair_losses(self, sides: Sides, margins: Tensor) -> Tensor:
        flipped = self.config.label_smoothing
        losses = -(1 - flipped) * F.logsigmoid(margins) + flipped * F.logsigmoid(-margins)
        return losses / (1 - 2 * flipped)


class Orpo(Preference):
    """ORPO: supervised tuning on the chosen answer, and a penalty on the two answers' odds."""

    def rewards(self, sides: Sides) -> Tensor:
        return self.config.beta * sides.mean_log_probs

    def pair_losses(self, sides: Sides, margins: Tensor) -> Tensor:
        log_probs = sides.mean_log_probs.clamp_max(_MAX_LOG_PROB)
        log_odds = log_probs - (-torch.expm1(log_probs)).log()
        return -self.config.beta * F.logsigmoid(log_odds[:, 0] - log_odds[:, 1])


class Simpo(Preference):
    """SimPO: an answer's reward is its mean log-probability, and there is no reference."""

    def rewards(self, sides: Sides) -> Tensor:
        return self.config.beta * sides.mean_log_probs

    def pair_losses(self, sides: Sides, margins: Tensor) -> Tensor:
        flipped = self.config.label_smoothing
        excess = margins - self.config.margin
        return -(1 - flipped) * F.logsigmoid(excess) - flipped * F.logsigmoid(-excess)
