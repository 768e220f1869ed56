"""Runs that sample their own answers, on the second device: their waits, graphs and memory."""

import gc
from collections import namedtuple
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters

from benchmarks.gpu.case import Trial
from benchmarks.gpu.cases import CASES
from benchmarks.gpu.models import LLAMA
from finetune.backends.runtime import FullSpeed, MemoryTraits
from finetune.config.parsing import config_from
from finetune.errors import OutOfMemory
from finetune.inference import decode_step
from finetune.inference.sampler import Sampler, Vocabulary
from finetune.inference.scheduler import Request
from finetune.training.loop import Stepper
from finetune.training.rollouts import RolloutSteps
from finetune.training.trainer import train
from model.kernels.cache import Pool
from model.layers.adapter import adapters_disabled
from model.layers.linear import Linear
from tests.device.counts import counter, counting
from tests.device.runtime import SecondRuntime
from tests.device.steps import engine_for
from tests.support import rollouts, stock, tiny
from tests.support.sampling import GREEDY, completions

MIB = 2**20

Counted = namedtuple("Counted", "step before sampling training")


class CountedSteps(RolloutSteps):
    """Counts each step's sampling and its training. No token stops an answer."""

    def evaluator(self, job, *others):
        return super().evaluator(replace(job, vocabulary=Vocabulary(())), *others)

    def steps(self, job, *others):
        self.workload = job.workload
        self.counted = []
        steps = super().steps(job, *others)
        for _ in range(job.steps):
            before = counter("live_bytes").value
            with counting() as sampling:
                step = next(steps)
            with counting() as training:
                yield step
            self.counted.append(Counted(step, before, sampling, training))


def counted_run(zoo, run_dir, runtime, model=None, **keys):
    settings = dict(device="cuda", max_steps=2, no_eval=True, no_ckpt=True, compile=False)
    settings |= dict(objective__rewards=rollouts.functions("id_sum"), objective__reward_weights=[1])
    config = rollouts.grpo_config(zoo, run_dir, model, **settings | keys)
    source = CountedSteps()
    train(config_from(config), runtime, source=source)
    return source


def runtime_with(capacity=None, **traits):
    runtime = SecondRuntime()
    runtime.backend = replace(runtime.backend, **traits)
    if capacity:
        runtime.capacity = lambda: capacity
    return runtime


def test_a_steps_waits_grow_with_neither_its_answers_nor_its_microbatches(zoo, tmp_path):
    def second_step(prompts):
        runtime = runtime_with(full_speed=FullSpeed(tokens=48, multiply_adds=0))
        keys = dict(records_per_step=prompts, objective__beta=0.1, objective__max_tokens=12)
        return counted_run(zoo, tmp_path / str(prompts), runtime, **keys).counted[1]

    def in_training(step):
        return [wait for wait in step.training.waits if "Stepper.train" in wait.functions]

    few, many = second_step(1), second_step(3)
    assert len(few.step.schedule.batches) < len(many.step.schedule.batches)
    assert len(in_training(few)) == len(in_training(many)) == 1  # for the reference
    assert len(few.sampling.waits) == len(many.sampling.waits) == 2  # each after eight tokens


def test_a_graph_is_captured_at_each_opening_and_checked_at_the_first(zoo, monkeypatch):
    engine = engine_for(zoo.hf("qwen3"))
    captures = mock.Mock(wraps=engine.runtime.capture)
    monkeypatch.setattr(engine.runtime, "capture", captures)
    monkeypatch.setattr(decode_step, "STEPS_BEFORE_COMPILING", 8)
    sampler = Sampler(engine, GREEDY, Vocabulary(()))

    def opening():
        captures.reset_mock()
        completions(sampler, [Request([3, 4, 5], 2)])
        return [call.kwargs["is_warm"] for call in captures.mock_calls]

    assert [opening(), opening()] == [[False], [True]]
    with adapters_disabled(engine.roots[0]):  # which leaves other kernels
        assert opening() == [False]
    assert not sampler.step.replica.is_compiled
    # The eighth step is the second of the fourth opening.
    assert [opening(), opening()] == [[False, False], [True]]
    assert sampler.step.replica.is_compiled


@pytest.mark.parametrize(
    "kind, capacity",
    [
        ("qwen3", None),
        pytest.param("qwen3", 16 * MIB, marks=pytest.mark.slow),
        pytest.param("qwen3_5", None, marks=pytest.mark.slow),
    ],
)
def test_the_plan_bounds_the_peak_when_every_answer_has_max_tokens(zoo, tmp_path, kind, capacity):
    """The heads are wide, so that the cache is large. With a capacity, not all answers fit."""
    model = (zoo.hf if kind in tiny.FAMILIES else partial(stock.saved, zoo))(kind, head_dim=256)
    full_speed = FullSpeed(tokens=32, multiply_adds=0)
    runtime = runtime_with(capacity, memory=MemoryTraits(libraries=0), full_speed=full_speed)
    keys = dict(records_per_step=2, objective__group_size=12, objective__max_tokens=32)
    # Flat groups are not trained, which saves this test most of its time.
    keys |= dict(objective__rewards=["valid_json"], data__ignore_fields=["mode"])
    gc.collect()
    idle = counter("live_bytes").value
    with ExitStack() as stack:
        gc.disable()  # a cache that waits for the collector would be there while the step trains
        stack.callback(gc.enable)
        source = counted_run(zoo, tmp_path / "run", runtime, model, dtype="float32", **keys)
    plan, planned = source.workload.plan, source.workload.rollouts
    assert plan.fits(runtime.capacity())
    assert (planned.at_once(24, 32) < 24) == bool(capacity)
    for step, before, sampling, _ in source.counted:
        print(f"{kind}: a peak of {sampling.peak_bytes / plan.sampler:.0%} of the sampler's plan")
        assert step.figures["cut_off_share"] == 1
        assert sampling.live_bytes < 0.01 * sampling.peak_bytes
        assert 0.5 * planned.cache_bytes < sampling.peak_bytes <= plan.sampler
        assert before - idle + sampling.peak_bytes <= plan.total


def test_running_out_of_memory_while_sampling_names_the_keys_that_size_the_cache(zoo, tmp_path):
    full = mock.patch.object(Pool, "grow", side_effect=torch.OutOfMemoryError("out of memory"))
    with full, pytest.raises(OutOfMemory, match="was sampling.*objective.max_tokens.*group_size"):
        counted_run(zoo, tmp_path / "run", SecondRuntime())


@pytest.mark.slow
def test_nothing_is_traced_again_after_an_update(zoo, tmp_path, monkeypatch):
    """A graph's capture must not meet the compiler, and the reference's pass is warmed up."""
    monkeypatch.setattr(decode_step, "STEPS_BEFORE_COMPILING", 2)
    traced = {}
    train_step = Stepper.train

    def counted(stepper, step):
        traced[step.number] = counters["stats"]["unique_graphs"]
        return train_step(stepper, step)

    monkeypatch.setattr(Stepper, "train", counted)
    torch.compiler.reset()
    before = counters["stats"]["unique_graphs"]
    keys = dict(compile=True, max_steps=3, objective__beta=0.1)
    with torch.compiler.set_stance(force_backend="eager"):
        counted_run(zoo, tmp_path / "run", SecondRuntime(), **keys)
    assert before < traced[1] == counters["stats"]["unique_graphs"]


@pytest.mark.slow
@pytest.mark.parametrize("is_stale", [False, True])
def test_gpu_check_passes_in_bfloat16_and_sees_stale_adapters(tmp_path, monkeypatch, is_stale):
    first_updates = {}
    fix_update = Linear.fix_update

    def keep_the_first(linear, dtype):
        fix_update(linear, dtype)
        if dtype:
            linear.fixed_update = first_updates.setdefault(linear, linear.fixed_update)

    if is_stale:
        monkeypatch.setattr(Linear, "fix_update", keep_the_first)
    figures = {}
    case = replace(CASES["grpo-dense"], model=LLAMA)
    runtime = runtime_with(full_speed=FullSpeed(tokens=256, multiply_adds=0))
    case.run(Trial(case, runtime, tmp_path, figures.update, is_rehearsal=True))
    print(figures["errors"])
    assert figures["ran_with"].endswith("sampling: fused kernels, CUDA graphs, compiled")
    assert bool(figures["problems"]) == is_stale
    assert any("The sampler's log-prob" in problem for problem in figures["problems"]) == is_stale
