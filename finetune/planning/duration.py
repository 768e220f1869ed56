"""Estimates how long a run takes on a known GPU, as a range. Nothing here was timed on one."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from finetune.backends.gpus import Gpu
from finetune.config.schema import Config
from finetune.data.dataset import Dataset
from finetune.data.image_counts import ImageCounts
from finetune.data.packing import Part
from finetune.planning.images import TowerWork
from finetune.planning.plan import Plan
from finetune.planning.rollouts import Rollouts
from finetune.planning.traffic import Load, Traffic
from finetune.planning.workload import Workload
from model.blueprint import Blueprint


class _Speed(NamedTuple):
    """What one end of the range assumes."""

    # Shares of the peak. NVIDIA publishes about 0.4 for LoRA on a dense 8B model on an H100, and
    # 0.3 for mixtures of experts, counting only the experts that a token goes through.
    dense: float
    experts: float
    irregular: float  # with recurrent layers, or a sample at a time
    dequantizing: float  # of those, where each matmul first widens its weight
    fp8: float  # how much of the FP8 peak's lead over the 16-bit one is gained
    block_seconds: float  # for the host to launch a block, however short the micro-batch
    link: float  # share of its bandwidth
    memory: float  # the same, while decoding
    replay_seconds: float  # that a block's small kernels add to a step of decoding, in a graph
    answer_share: float  # of objective.max_tokens, that a sampled answer has
    value_seconds: float  # for the host to decode an image, for each value that the tower takes


_FAST = _Speed(
    dense=0.5,
    experts=0.3,
    irregular=0.4,
    dequantizing=0.95,
    fp8=0.5,
    block_seconds=1e-3,
    link=1,
    memory=0.8,
    replay_seconds=5e-5,
    answer_share=1 / 8,
    value_seconds=3e-9,
)
_SLOW = _Speed(
    dense=0.25,
    experts=0.1,
    irregular=0.15,
    dequantizing=0.7,
    fp8=0,
    block_seconds=4e-3,
    link=0.5,
    memory=0.5,
    replay_seconds=2.5e-4,
    answer_share=1,
    value_seconds=3e-8,
)
ABOUT_ANSWERS = (
    f"The low end is for answers with 1/{1 / _FAST.answer_share:g} of objective.max_tokens, and "
    "the high end for answers that all reach it. Rewards and tools take their own time."
)
_CAPTURES = 8  # of graphs, each time that a step opens the sampler
_FORWARD_LAUNCHES = 0.3  # of a block's
_SCORING_SHARE = 0.1  # of a run, that generating answers for its metric may add


@dataclass(frozen=True)
class Tokens:
    computed: float = 0
    targets: float = 0
    length: float = 0  # of the sample that a token is in, on average

    @staticmethod
    def of(parts: list[Part]) -> "Tokens":
        """Counts every token of the parts once."""
        if not parts:
            return Tokens()
        lengths = np.concatenate([part.column("length") for part in parts]).astype(float)
        total = max(lengths.sum(), 1)
        return Tokens(total, sum(part.targets for part in parts), (lengths**2).sum() / total)


@dataclass(frozen=True)
class Work:
    """All that a run computes."""

    steps: float
    microbatches: int  # on a rank in a step
    trained: Tokens
    epochs: float = 1
    evaluated: Tokens = Tokens()  # each time
    evaluations: int = 0
    # Where each step samples its answers, `trained` has one step's prompts.
    rollouts: Rollouts | None = None
    image_tokens: float = 0  # of each step's distinct images
    evaluated_image_tokens: float = 0  # each time

    @staticmethod
    def of(data: Dataset, workload: Workload) -> "Work":
        config = data.config
        epoch = Tokens.of(data.train)
        epochs = workload.computed_tokens / max(workload.forecast.share * epoch.computed, 1)
        work = Work(
            steps=workload.steps,
            microbatches=workload.forecast.most_microbatches,
            trained=Tokens(workload.computed_tokens, epochs * epoch.targets, epoch.length),
            epochs=epochs,
            image_tokens=workload.image_tokens,
        )
        if workload.rollouts:
            count = config.records_per_step or 1
            length = epoch.computed / sum(len(part.rows) for part in data.train)
            prompts = Tokens(count * length, 0, length)
            work = replace(work, trained=prompts, epochs=1, rollouts=workload.rollouts)
        if not config.evaluates:
            return work
        before_the_last = math.ceil(work.steps / config.eval_freq) if config.eval_freq > 0 else 1
        return replace(
            work,
            evaluated=Tokens.of(data.evaluation),
            evaluations=before_the_last + 1,
            evaluated_image_tokens=sum(ImageCounts.of(data.evaluation).lengths.values()),
        )

    @staticmethod
    def of_full_microbatches(config: Config, plan: Plan, tokens: float) -> "Work":
        """Describes so many tokens of unknown data, as targets in samples of seq_len."""
        steps = tokens / (plan.tokens * plan.microbatches * plan.layout.data)
        return Work(steps, plan.microbatches, Tokens(tokens, tokens, config.seq_len))

    @staticmethod
    def of_rollouts(config: Config, plan: Plan, rollouts: Rollouts, steps: int) -> "Work":
        """Describes so many steps of unknown prompts, each as long as the longest."""
        prompts = Tokens((config.records_per_step or 1) * rollouts.prompt, 0, rollouts.prompt)
        tokens = prompts.computed + rollouts.ranks * rollouts.answers * rollouts.max_tokens
        microbatches = math.ceil(tokens / plan.layout.data / plan.tokens)
        return Work(steps, microbatches, prompts, rollouts=rollouts)


def hours(config: Config, plan: Plan, work: Work, gpu: Gpu) -> tuple[float, float]:
    """Returns the fewest and the most hours that the work is likely to take, without start-up."""
    layout = plan.layout
    bubble = layout.bubble(plan.microbatches)

    def computing_and_talking(speed: _Speed) -> tuple[float, float]:
        trained = _with_answers(config, work, speed)
        microbatches = max(trained.microbatches, 1)
        tokens = trained.trained.computed / max(work.steps * layout.data, 1e-9)
        load = Load(microbatches, microbatches * plan.tokens if plan.fixed_length else tokens)
        talking = work.steps * Traffic.of_step(plan, load).seconds(1e9 * gpu.link)
        return bubble * _seconds(config, plan, trained, gpu, speed), talking / speed.link

    # At best, communication hides behind computation, and the answers to generate are short.
    fast = max(computing_and_talking(_FAST))
    slow = sum(computing_and_talking(_SLOW))
    if work.rollouts:
        fast += _sampling_seconds(config, plan, work, gpu, _FAST)
        slow += _sampling_seconds(config, plan, work, gpu, _SLOW)
    elif work.evaluations:
        slow *= 1 + _SCORING_SHARE
    if config.held_out_samples or config.sample_prompts:
        token_seconds = plan.blueprint.backbone.n_layers * _SLOW.block_seconds * _FORWARD_LAUNCHES
        slow += work.evaluations * config.sample_max_tokens * token_seconds
    for_images = tower_hours(config, plan, work, gpu)
    return fast / 3600 + for_images[0], slow / 3600 + for_images[1]


def _tower_passes(
    config: Config, plan: Plan, work: Work
) -> Iterator[tuple[TowerWork, float, float]]:
    """Yields each tower, with its passes over the average image: only forward, and both ways."""
    images = plan.images
    for tower in images.towers if images and work.image_tokens else ():
        assert images
        evaluated = work.evaluations * work.evaluated_image_tokens
        passes = images.passes(tower, work.image_tokens, evaluated)
        in_steps = work.image_tokens / images.tokens
        is_student = tower is images.towers[0]
        if tower.is_held and is_student:  # a sampler and a reference run it again
            passes += in_steps * (bool(work.rollouts) + plan.keeps_start)
            passes += config.objective.has_reference
        trained = in_steps if config.lora.vision and is_student else 0
        yield tower, passes - trained, trained


def tower_flops(config: Config, plan: Plan, work: Work) -> float:
    """Returns the FLOPs of the run's vision towers, with any recomputation."""
    total = 0.0
    for tower, forward, trained in _tower_passes(config, plan, work):
        recomputed = trained if plan.recomputed_blocks else 0
        total += (forward + recomputed) * tower.forward_flops + trained * tower.training_flops
    return total


def tower_hours(config: Config, plan: Plan, work: Work, gpu: Gpu) -> tuple[float, float]:
    """Returns the part of `hours` that goes to decoding images and running the towers."""
    if plan.images is None:
        return 0, 0
    count = plan.images.count
    values = launches = 0.0
    for tower, forward, trained in _tower_passes(config, plan, work):
        values += (forward + trained) * tower.patches * tower.cost.patch_values
        launches += (_FORWARD_LAUNCHES * forward + trained) * count * tower.cost.blocks
    peak = gpu.peak_float32 if plan.blueprint.dtype == torch.float32 else gpu.peak_16_bit

    def at(speed: _Speed) -> float:
        computing = tower_flops(config, plan, work) / (1e12 * peak * speed.dense)
        seconds = max(computing, launches * speed.block_seconds) + values * speed.value_seconds
        return seconds / plan.layout.data / 3600

    return at(_FAST), at(_SLOW)


def _with_answers(config: Config, work: Work, speed: _Speed) -> Work:
    """Returns the work with the tokens of any sampled answers, at the length that is assumed."""
    rollouts = work.rollouts
    if not rollouts:
        return work
    prompts = work.trained
    length = speed.answer_share * rollouts.max_tokens
    sampled = (config.records_per_step or 1) * rollouts.group_size * length
    # An answer's token attends to all of the prompt, and on average to half of the answer.
    context = 2 * prompts.length + length
    trained = Tokens(work.steps * (prompts.computed + sampled), work.steps * sampled, context)
    evaluated = Tokens()
    if config.objective.teacher:  # rewards need no pass through the model
        answers = rollouts.ranks * rollouts.evaluated
        evaluated = Tokens(answers * (prompts.length + length), answers * length, context)
    longest = prompts.computed + sampled / speed.answer_share
    microbatches = math.ceil(work.microbatches * (prompts.computed + sampled) / longest)
    return replace(work, trained=trained, evaluated=evaluated, microbatches=microbatches)


def _sampling_seconds(config: Config, plan: Plan, work: Work, gpu: Gpu, speed: _Speed) -> float:
    """Returns the time to sample the answers of all steps and evaluations."""
    rollouts, model = work.rollouts, plan.blueprint
    assert rollouts
    prompt = work.trained.length
    length = speed.answer_share * rollouts.max_tokens
    sharing_ranks = plan.layout.world / rollouts.ranks

    def seconds_for(answers: int) -> float:
        if not answers:
            return 0
        rounds = math.ceil(answers / rollouts.at_once(answers, length))
        cached = prompt / rollouts.group_size + length / 2
        decoding = (
            rounds * length * _token_seconds(plan, rollouts, answers / rounds, cached, gpu, speed)
        )
        prompts = Tokens(answers / rollouts.group_size * prompt, 0, prompt)
        flops = model.forward_flops(prompts.computed, 0, _pairs(model, prompts))
        prefill = flops / sharing_ranks / _flops_per_second(model, gpu, speed)
        capturing = _CAPTURES * model.backbone.n_layers * speed.block_seconds * _FORWARD_LAUNCHES
        return decoding + prefill + capturing

    evaluation = seconds_for(rollouts.evaluated) * (2 if config.metrics else 1)  # also greedily
    return work.steps * seconds_for(rollouts.answers) + work.evaluations * evaluation


def _token_seconds(
    plan: Plan, rollouts: Rollouts, rows: float, cached: float, gpu: Gpu, speed: _Speed
) -> float:
    """Returns the time for one more token of each row, which has `cached` tokens of its own."""
    model, layout = plan.blueprint, plan.layout
    blocks = model.backbone.n_layers
    weights, _ = plan.weight_bytes()
    weights -= sum(plan.sizes.frozen_experts) * (1 - 1 / layout.expert)
    flops = rows * model.forward_flops(1, 1, 0)
    # Rows read the weights together, but no expert that none of them reaches.
    read = min(weights, flops / 2 * model.dtype.itemsize) / layout.tensor
    read += rows * (cached * sum(plan.kv_bytes()) * layout.pipeline + 2 * sum(plan.state_bytes()))
    reading = read / (1e9 * gpu.bandwidth * speed.memory)
    on_the_gpu = max(reading, flops / layout.tensor / _flops_per_second(model, gpu, speed))
    if rollouts.is_local:
        return on_the_gpu + blocks * speed.replay_seconds
    talking = Traffic.of_forward(plan, Load(1, rows)).seconds(1e9 * gpu.link) / speed.link
    launching = blocks * speed.block_seconds * _FORWARD_LAUNCHES  # without graphs
    return max(on_the_gpu, launching, talking)


def _seconds(config: Config, plan: Plan, work: Work, gpu: Gpu, speed: _Speed) -> float:
    """Returns the time to compute the work, or to launch it where that takes longer."""

    def seconds(blueprint: Blueprint, flops: float) -> float:
        return flops / (plan.layout.world * _flops_per_second(blueprint, gpu, speed))

    def forward(blueprint: Blueprint, tokens: Tokens) -> float:
        pairs = _pairs(blueprint, tokens)
        return seconds(blueprint, blueprint.forward_flops(tokens.computed, tokens.targets, pairs))

    model, trained = plan.blueprint, work.trained
    blocks = model.backbone.n_layers
    training = seconds(
        model, model.flops(trained.computed, trained.targets, _pairs(model, trained))
    )
    training += forward(model, replace(trained, targets=0)) * plan.recomputed_blocks / blocks
    if plan.teacher:
        training += forward(plan.teacher, trained)
    if plan.keeps_start:  # the KL term's reference
        training += forward(model, trained)
    if plan.balances and work.microbatches > 1:
        training += forward(model, replace(trained, targets=0))
    block_runs = work.steps * work.microbatches * blocks / plan.layout.pipeline
    total = max(training, block_runs * speed.block_seconds)

    total += work.evaluations * sum(forward(each, work.evaluated) for each in plan.blueprints)
    if config.objective.has_reference:  # which scores each pair once
        total += forward(model, trained) / max(work.epochs, 1) + forward(model, work.evaluated)
    return total


def _flops_per_second(blueprint: Blueprint, gpu: Gpu, speed: _Speed) -> float:
    backbone = blueprint.backbone
    share = speed.dense
    if backbone.has_experts:
        share = speed.experts
    elif backbone.has_scans or not backbone.packs_samples:
        share = speed.irregular
    peak = gpu.peak_float32 if blueprint.dtype == torch.float32 else gpu.peak_16_bit
    if blueprint.quantize == "fp8" and gpu.peak_fp8 and not backbone.has_experts:
        peak += speed.fp8 * (gpu.peak_fp8 - peak)
    elif blueprint.quantize:
        share *= speed.dequantizing
    return 1e12 * peak * share


def _pairs(blueprint: Blueprint, tokens: Tokens) -> float:
    """Returns the query-key pairs in an attention layer, averaged over those with a window too."""
    backbone = blueprint.backbone
    shapes = filter(None, map(backbone.attention_shape, range(backbone.n_layers)))
    keys = [min(tokens.length / 2, shape.window or math.inf) for shape in shapes]
    return tokens.computed * sum(keys) / max(len(keys), 1)
