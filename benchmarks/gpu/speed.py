"""Times and profiles a real run at its default settings, on random weights and random text."""

import math
import string
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import DeviceType
from torch.profiler import profile

from benchmarks.common import planned
from benchmarks.gpu import fallbacks
from benchmarks.gpu.case import Trial
from benchmarks.gpu.models import TINY_OF_TYPE
from finetune.backends.runtime import GIB, Runtime
from finetune.config.parsing import config_from
from finetune.engine.engine import Engine
from finetune.errors import UserError
from finetune.io.files import write_json
from finetune.objectives.objective import Objective
from finetune.training.job import Job
from finetune.training.steps import DataSteps, Step
from finetune.training.trainer import train
from finetune.weights.base import BaseModel, StoredWeights
from finetune.weights.opening import open_base
from finetune.weights.tensors import Lazy
from tests.support import tiny

# Random weights are this small, beside an embedding of 1, so that tokens stay distinct through the
# blocks. Otherwise they would all go to the same few experts.
SPREAD = 0.01
# With this many steps' records in the data, the default step has this many.
_STEPS_IN_AN_EPOCH = 100
RECORDS_PER_STEP = {"chats": 32, "documents": 8}
_DOCUMENT_TOKENS = 2048
_LETTERS = np.array(list(string.ascii_uppercase + string.digits + string.punctuation))
_WARM_UP_STEPS = 2
_TIMED_STEPS = 8
_PROFILED_KERNELS = 20
_PROFILED_OPERATORS = 8


def model_to_time(trial: Trial) -> dict[str, Any]:
    model = trial.case.model
    if trial.is_rehearsal:
        return TINY_OF_TYPE[model["model_type"]]
    return model | {"num_hidden_layers": trial.layers or model["num_hidden_layers"]}


def records_to_time(trial: Trial) -> list[dict[str, Any]]:
    """Returns chats of 300 tokens on average, or documents. Each letter is a token."""
    random = np.random.default_rng(0)
    shrinking = 16 if trial.is_rehearsal else 1

    def text(tokens: int) -> str:
        return "".join(random.choice(_LETTERS, tokens // shrinking))

    count = _STEPS_IN_AN_EPOCH * RECORDS_PER_STEP[str(trial.case.timed_on)] // shrinking
    if trial.case.timed_on == "documents":
        return [{"text": text(_DOCUMENT_TOKENS - 2)} for _ in range(count)]
    lengths = random.integers([30, 60], [150, 340], (count, 2))
    return [tiny.chat(text(question), text(answer)) for question, answer in lengths]


def clock(runtime: Runtime) -> float:
    """Returns the time, once the device has done all its work."""
    place = runtime.device.torch_device
    torch.get_device_module(place).synchronize(place)
    return time.perf_counter()


def random_base(runtime: Runtime, folder: str) -> BaseModel:
    """Opens a config, with weights that are overlapping views of one random vector on the host."""
    base = open_base(folder)
    shapes = base.backbone.shapes
    size = max(map(math.prod, shapes.values())) + len(shapes)
    pool = torch.empty(size, dtype=torch.bfloat16, device=runtime.device.torch_device)
    pool = pool.normal_(0, SPREAD).cpu()

    def weight(name: str, offset: int) -> Tensor:
        if "norm" in name:
            return pool.new_ones(shapes[name])
        view = pool[offset : offset + math.prod(shapes[name])].view(shapes[name])
        return view / SPREAD if name == base.embedding else view

    tensors = {
        name: Lazy(shapes[name], pool.dtype, partial(weight, name, offset))
        for offset, name in enumerate(shapes)
    }
    vars(base).update(stored=StoredWeights(tensors), fingerprint="random")
    return base


def _slowest(title: str, events: list[tuple[str, float]], count: int) -> list[str]:
    """Returns a table of the names that took longest. Each event has a name and microseconds."""
    calls = Counter(name for name, _ in events)
    times = dict.fromkeys(calls, 0.0)
    for name, microseconds in events:
        times[name] += microseconds / 1000
    total = sum(times.values())
    lines = ["", f"{title}: {len(events):,} calls in {total:,.1f} ms"]
    for name in sorted(times, key=times.__getitem__, reverse=True)[:count]:
        share = times[name] / total
        lines.append(f"{share:6.1%} {times[name]:8.1f} ms {calls[name]:6} x {name[:120]}")
    return lines


def profile_text(events: Any, step_seconds: float) -> str:
    kernels, operators = [], []
    for event in events:
        if event.device_type == DeviceType.CPU:
            operators.append((event.name, event.self_cpu_time_total))
        elif not event.is_user_annotation:  # those span the kernels within them
            kernels.append((event.name, event.time_range.elapsed_us()))
    lines = [f"A step takes {1000 * step_seconds:,.1f} ms without the profiler."]
    lines += _slowest("The device's kernels", kernels, _PROFILED_KERNELS)
    lines += _slowest("The host's operators, with its waits", operators, _PROFILED_OPERATORS)
    return "\n".join(lines)


class _TimedSteps(DataSteps):
    """Yields the data's steps. It times those after the warm-up, and profiles the last."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self.began = time.perf_counter()
        self.problems: list[str] = []

    def steps(self, job: Job, engine: Engine, objective: Objective, done: int) -> Iterator[Step]:
        runtime = engine.runtime
        steps = super().steps(job, engine, objective, done)
        for _ in range(_WARM_UP_STEPS):
            yield next(steps)
        graphs = fallbacks.graph_count()
        start = clock(runtime)
        timed = []
        for _ in range(job.steps - _WARM_UP_STEPS - 1):
            timed.append(next(steps))
            yield timed[-1]
        seconds = clock(runtime) - start
        self.trial.note(
            self._figures(job, engine, timed, seconds) | {"start_up": start - self.began}
        )
        if runtime.backend.compiles and fallbacks.graph_count() > graphs:
            self.problems.append("A graph was compiled among the timed steps.")

        with profile() as profiler:
            yield next(steps)
            clock(runtime)
        events = profiler.events()
        self.trial.note({"profile": profile_text(events, seconds / len(timed))})
        names = {event.name for event in events}
        self.problems += fallbacks.silent_fallbacks(engine, model_to_time(self.trial), names)

    def _figures(
        self, job: Job, engine: Engine, timed: list[Step], seconds: float
    ) -> dict[str, Any]:
        runtime = engine.runtime
        tokens = sum(step.counts.tokens for step in timed)
        microbatches = sum(len(step.schedule.batches) for step in timed)
        flops = 0.0  # of this rank
        for step in timed:
            schedule, targets = step.schedule, step.counts.targets // runtime.world
            flops += job.plan.flops(schedule.computed_tokens, targets, schedule.attended_pairs)
        peak_flops = runtime.peak_flops()
        _, peak_bytes = runtime.memory()
        return {
            "rate": tokens / seconds,
            "utilisation": flops / seconds / peak_flops if peak_flops else None,
            "peak": peak_bytes / GIB,
            "planned": job.plan.total / GIB,
            "ran_with": (
                f"{fallbacks.kernels_of(engine)}, {engine.settings.recomputed_blocks} of "
                f"{engine.blueprint.backbone.n_layers} blocks recomputed, steps of "
                f"{tokens // len(timed):,} tokens in {microbatches / len(timed):.1f} micro-batches"
            ),
        }


def fits_the_device(trial: Trial, keys: dict[str, Any]) -> bool:
    """Returns whether the model to time can run with these keys, or else notes why it can't."""
    try:
        _, plan = planned(model_to_time(trial), keys, trial.runtime)
    except UserError as refusal:
        trial.note({"skipped": str(refusal)})
        return False
    fits = plan.fits(trial.runtime.capacity())
    if not fits:
        trial.note({"planned": plan.total / GIB, "skipped": "It does not fit. Give --layers."})
    return fits


def time_training(trial: Trial) -> None:
    """Times a run with the defaults, except that it compiles, as a longer one would."""
    runtime, folder, model = trial.runtime, trial.folder, model_to_time(trial)
    keys = {"compile": True, **trial.case.keys}
    if not fits_the_device(trial, keys | {"seq_len": _DOCUMENT_TOKENS}):
        return
    if runtime.rank == 0:
        tiny.tokenizer().save_pretrained(folder / "model")
        write_json(folder / "model/config.json", model)
        tiny.write_jsonl(folder / "data.jsonl", records_to_time(trial))
    data_key = "instruct_data" if trial.case.timed_on == "chats" else "data"
    keys |= {
        "model_id_or_path": str(folder / "model"),
        "run_dir": str(folder / "run"),
        "data": {data_key: str(folder / "data.jsonl")},
        "max_steps": _WARM_UP_STEPS + (1 if trial.is_rehearsal else _TIMED_STEPS) + 1,
        "no_ckpt": True,
    }
    source = _TimedSteps(trial)
    with fallbacks.collecting_warnings() as problems:
        train(config_from(keys), runtime, source=source, open_base=partial(random_base, runtime))
    trial.note({"problems": problems + source.problems})
