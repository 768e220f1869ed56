"""Checks that GRPO and on-policy distillation learn on the device, and times GRPO's steps."""

import random
import time
from collections.abc import Iterator
from functools import partial
from statistics import fmean
from typing import Any
from unittest import mock

import torch
from transformers import AutoModelForCausalLM

from benchmarks.gpu import fallbacks
from benchmarks.gpu.case import Trial
from benchmarks.gpu.checks import judge, train_on_inputs, write_inputs
from benchmarks.gpu.speed import clock, fits_the_device, model_to_time, random_base
from finetune.backends.cpu import CpuRuntime
from finetune.backends.runtime import GIB
from finetune.checkpoint.history import read_rows
from finetune.config.parsing import config_from
from finetune.engine.engine import Engine
from finetune.inference import decode_step
from finetune.io.files import write_json
from finetune.objectives.objective import Objective
from finetune.training.job import Job
from finetune.training.rollouts import RolloutSteps
from finetune.training.steps import Step
from finetune.training.trainer import train
from tests.support import tiny

_TOY_RUN = {
    "max_steps": 12,
    "optim": {"lr": 1e-2, "schedule": "constant", "pct_start": 0},
    "data": {"eval_fraction": 0.25},
    "held_out_samples": 0,
    "no_ckpt": True,
    "compile": True,
}
_TOY_TOKENS = 8
_STEPS_BEFORE_COMPILING = 36  # which are reached after the first update
_LARGEST_GAP = 0.05  # in log p. Adapters that are one update old give several times that.
_STILL_TO_LEARN = 0.75  # at most, of the reward that was missing or of the KL
_KL_TOLERANCE = 0.15  # rounding changes a few of the answers
_TEACHER_NOISE = 0.5  # of a matrix's standard deviation
_WARM_UP_STEPS = 2
_TIMED_STEPS = 2


def even_tokens(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [fmean(token % 2 == 0 for token in ids) for ids in completion_ids]


_REWARDS = [f"{__name__}:{even_tokens.__name__}"]


def _prompts(count: int, words: int) -> list[dict[str, Any]]:
    generator = random.Random(0)
    texts = (tiny.sentence(generator, words // 2, words) for _ in range(count))
    return [{"prompt": [{"role": "user", "content": text}]} for text in texts]


class _WatchedSteps(RolloutSteps):
    """Times the steps after a warm-up, and notes any fast path that they left."""

    def __init__(self, trial: Trial, warm_up_steps: int) -> None:
        self.trial = trial
        self.warm_up_steps = warm_up_steps
        self.problems: list[str] = []

    def steps(self, job: Job, engine: Engine, objective: Objective, done: int) -> Iterator[Step]:
        runtime = engine.runtime
        steps = super().steps(job, engine, objective, done)
        for _ in range(self.warm_up_steps):
            yield next(steps)
        graphs = fallbacks.graph_count()
        self.began = clock(runtime)
        self.timed = []
        for step in steps:
            self.timed.append(step)
            yield step
        self.seconds = clock(runtime) - self.began
        self.plan = job.plan
        if runtime.backend.compiles and fallbacks.graph_count() > graphs:
            self.problems.append("A graph was compiled after the warm-up.")
        self.problems += fallbacks.of_generation(self._sampler)
        decoding = fallbacks.decode_path(self._sampler)
        self.trial.note({"ran_with": f"{fallbacks.kernels_of(engine)}; sampling: {decoding}"})


def _toy_run(trial: Trial, keys: dict[str, Any]) -> list[str]:
    """Trains in the folder "run", and returns the problems. Decoding is compiled on the way."""
    source = _WatchedSteps(trial, warm_up_steps=8)
    with (
        fallbacks.collecting_warnings() as problems,
        mock.patch.object(decode_step, "STEPS_BEFORE_COMPILING", _STEPS_BEFORE_COMPILING),
    ):
        train_on_inputs(trial, "run", _TOY_RUN | keys, source=source)
    return problems + source.problems


def check_grpo(trial: Trial) -> None:
    """Teaches a random model to write even token ids, at a temperature and with a KL term."""
    if trial.runtime.rank == 0:
        write_inputs(trial, _prompts(64, words=8))
    objective = {"rewards": _REWARDS, "max_tokens": _TOY_TOKENS, "temperature": 0.8, "beta": 0.01}
    problems = _toy_run(trial, {"objective": objective, "records_per_step": 8})
    if trial.runtime.rank != 0:
        return
    first, *_, last = (row["eval_reward"] for row in read_rows(trial.folder / "run", "eval"))
    gaps = [row["sampler_gap"] for row in read_rows(trial.folder / "run", "train")]
    errors = {
        "The held-out reward that is still missing": ((1 - last) / (1 - first), _STILL_TO_LEARN),
        "The sampler's log-probabilities against training's": (
            max(filter(None, gaps)),
            _LARGEST_GAP,
        ),
    }
    judge(trial, errors, problems)


@torch.no_grad()
def _write_teacher(trial: Trial) -> str:
    """Saves the student with noise in its blocks, which adapters can make up for."""
    teacher = AutoModelForCausalLM.from_pretrained(trial.folder / "model")
    for weight in teacher.get_decoder().layers.parameters():
        if weight.ndim == 2:
            weight += _TEACHER_NOISE * weight.std() * torch.randn_like(weight)
    teacher.save_pretrained(trial.folder / "teacher")
    tiny.tokenizer().save_pretrained(trial.folder / "teacher")
    return str(trial.folder / "teacher")


def check_on_policy(trial: Trial) -> None:
    """Compares the first held-out KL with that of the plain path in float32, and sees it fall."""
    write_inputs(trial, _prompts(192, words=8))
    objective = {"teacher": _write_teacher(trial), "on_policy": True, "max_tokens": _TOY_TOKENS}
    keys = {"objective": objective, "records_per_step": 32}
    problems = _toy_run(trial, keys)
    plain = {"dtype": "float32", "compile": False, "max_steps": 1}
    train_on_inputs(trial, "plain", _TOY_RUN | keys | plain, CpuRuntime())
    got, want = (
        [row["eval_loss"] for row in read_rows(trial.folder / name, "eval")]
        for name in ("run", "plain")
    )
    errors = {
        "The first KL against plain PyTorch": (abs(got[0] / want[0] - 1), _KL_TOLERANCE),
        "The held-out KL that is left": (got[-1] / got[0], _STILL_TO_LEARN),
    }
    judge(trial, errors, problems)


def time_grpo(trial: Trial) -> None:
    """Times steps of the default size. A random model's answers all run to max_tokens."""
    began = time.perf_counter()
    runtime, folder, model = trial.runtime, trial.folder, model_to_time(trial)
    keys: dict[str, Any] = {"compile": True, "objective": {"rewards": _REWARDS}}
    if trial.is_rehearsal:
        keys["objective"]["max_tokens"] = _TOY_TOKENS
    if not fits_the_device(trial, keys | {"seq_len": 256}):
        return
    if runtime.rank == 0:
        tiny.tokenizer().save_pretrained(folder / "model")
        write_json(folder / "model/config.json", model)
        prompts = _prompts(256, words=8 if trial.is_rehearsal else 128)
        tiny.write_jsonl(folder / "data.jsonl", prompts)
    keys |= {
        "model_id_or_path": str(folder / "model"),
        "run_dir": str(folder / "run"),
        "data": {"instruct_data": str(folder / "data.jsonl")},
        "max_steps": _WARM_UP_STEPS + _TIMED_STEPS,
        "no_ckpt": True,
    }
    source = _WatchedSteps(trial, _WARM_UP_STEPS)
    with (
        fallbacks.collecting_warnings() as problems,
        mock.patch.object(decode_step, "STEPS_BEFORE_COMPILING", 1),
    ):
        train(config_from(keys), runtime, source=source, open_base=partial(random_base, runtime))
    _, peak = runtime.memory()
    if peak > source.plan.total and not trial.is_rehearsal:
        problems.append("Its peak is above the plan.")
    figures = {
        "step_seconds": source.seconds / _TIMED_STEPS,
        "sample_seconds": fmean(step.figures["sample_seconds"] for step in source.timed),
        "rate": sum(step.counts.targets for step in source.timed) / source.seconds,
        "peak": peak / GIB,
        "planned": source.plan.total / GIB,
        "start_up": source.began - began,
    }
    trial.note(figures | {"problems": problems + source.problems})
