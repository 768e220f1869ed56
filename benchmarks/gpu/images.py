"""Checks runs and generation with images against PEFT, and times a vision tower."""

import os
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch.profiler import profile

from benchmarks.gpu import fallbacks
from benchmarks.gpu.case import Trial
from benchmarks.gpu.checks import (
    GRADIENT_TOLERANCE,
    RUN_TOLERANCE,
    TOKEN_TOLERANCE,
    answer_errors,
    in_peft,
    judge,
)
from benchmarks.gpu.models import QWEN3_VL
from benchmarks.gpu.speed import clock, profile_text
from finetune.backends.runtime import GIB
from finetune.checkpoint import format
from finetune.config.parsing import config_from
from finetune.config.schema import Config
from finetune.engine.engine import Engine
from finetune.engine.images import Images
from finetune.inference import decode_step
from finetune.inference.sampler import Sampler, Vocabulary
from finetune.inference.saved_model import SavedModel, load_engine
from finetune.inference.scheduler import Request
from finetune.io.image_sources import ImageSource
from finetune.io.images import checked
from finetune.objectives.objective import Objective
from finetune.training.job import Job
from finetune.training.steps import DataSteps, Step
from finetune.training.trainer import train
from tests.support import against_peft, sampling, tiny, vision

_SEQ_LEN = 1024
_ANSWER_TOKENS = 24
_STEPS_BEFORE_COMPILING = 8
_PHOTO_SIDE = 1024
_TIMED_IMAGES = 48
_PROFILED_IMAGES = 4


def _write_model(trial: Trial, model: dict[str, Any]) -> Path:
    """Also gives the case's process a cache of its own, so that the tower must run."""
    os.environ["SHARDTUNE_CACHE"] = str(trial.folder / "cache")
    vision.write_model(trial.folder / "model", dtype=torch.bfloat16, **model)
    return trial.folder / "model"


def _checked_id(path: Path) -> int:
    return checked(ImageSource(path.name, str(path))).id


class _WatchedSteps(DataSteps):
    def __init__(self) -> None:
        self.problems: list[str] = []

    def steps(self, job: Job, engine: Engine, objective: Objective, done: int) -> Iterator[Step]:
        self.ran_with = fallbacks.kernels_of(engine)
        graphs = fallbacks.graph_count()
        yield from super().steps(job, engine, objective, done)
        if engine.runtime.backend.compiles and fallbacks.graph_count() > graphs:
            self.problems.append("A graph was compiled after the warm-up.")


def check_images(trial: Trial) -> None:
    """Trains two compiled steps on all the records, and answers their questions with the result."""
    folder = _write_model(trial, trial.case.model)
    data, records = vision.write_records(trial.folder)
    keys = {
        "model_id_or_path": str(folder),
        "run_dir": str(trial.folder / "run"),
        "data": {"instruct_data": str(data)},
        "seq_len": _SEQ_LEN,
        "records_per_step": len(records),
        "no_eval": True,
        "compile": True,
    }
    config = config_from(against_peft.RUN_SETTINGS | keys | trial.case.keys)
    processor = vision.stock_processor(folder)
    source = _WatchedSteps()
    with fallbacks.collecting_warnings() as problems:
        train(config, trial.runtime, source=source)
        sampler, (token_error, log_prob_error) = _generate(trial, config, processor, records)
    trial.note({"ran_with": f"{source.ran_with}; sampling: {fallbacks.decode_path(sampler)}"})
    loss_of = partial(vision.stock_loss, processor=processor, records=records, folder=trial.folder)
    found = against_peft.compare(config, ranks=1, loss_of=loss_of)
    errors = {
        "The loss against PEFT": (found.loss, RUN_TOLERANCE),
        "Gradients against PEFT": (found.gradient, GRADIENT_TOLERANCE),
        "Greedy tokens against PEFT": (token_error, TOKEN_TOLERANCE),
        "Their log-probabilities": (log_prob_error, TOKEN_TOLERANCE),
    }
    judge(trial, errors, problems + source.problems + fallbacks.of_generation(sampler))


def _generate(
    trial: Trial, config: Config, processor: Any, records: list[dict[str, Any]]
) -> tuple[Sampler, list[float]]:
    """Returns the sampler, which compiles on the way, and the worst of `answer_errors`."""
    checkpoint = format.checkpoint_path(Path(config.run_dir), 1)
    saved = SavedModel(None, checkpoint)
    engine = load_engine(trial.runtime, saved, trial.runtime.dtype(config.dtype), merge=False)
    placeholder = saved.open_vision().processor.placeholder
    all_inputs = []
    requests = []
    for record in records:
        paths = [trial.folder / name for name in record["images"]]
        images = list(map(Image.open, paths))
        all_inputs.append(vision.stock_inputs(processor, record["messages"][:-1], images))
        ids = all_inputs[-1]["input_ids"][0].numpy().copy()
        edges = np.flatnonzero(np.diff(ids == placeholder)) + 1
        for path, (first, stop) in zip(paths, edges.reshape(-1, 2), strict=True):
            ids[first:stop] = _checked_id(path)
        requests.append(Request(ids.tolist(), _ANSWER_TOKENS))
    # transformers would take a drawn placeholder for a part of an image.
    text_tokens = len(tiny.tokenizer())
    sampler = Sampler(engine, sampling.GREEDY, Vocabulary((), text_tokens))
    with mock.patch.object(decode_step, "STEPS_BEFORE_COMPILING", _STEPS_BEFORE_COMPILING):
        answers = sampling.completions(sampler, requests)

    model = in_peft(config, checkpoint)
    errors = []
    for inputs, answer in zip(all_inputs, answers, strict=True):
        prompt = inputs.pop("input_ids")[0]
        del inputs["attention_mask"]
        for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            inputs[name] = F.pad(inputs[name], (0, len(answer.tokens)))
        with_images = partial(model, **inputs, use_cache=False)
        errors.append(answer_errors(with_images, [(prompt, answer)], text_tokens))
    return sampler, np.max(errors, axis=0).tolist()


def time_tower(trial: Trial) -> None:
    """Times a run's first phase, from JPEG files that were checked to features in the cache."""
    began = time.perf_counter()
    runtime = trial.runtime
    folder = _write_model(trial, QWEN3_VL if trial.is_rehearsal else trial.case.model)
    side, count = (64, 4) if trial.is_rehearsal else (_PHOTO_SIDE, _TIMED_IMAGES)
    ids = []
    for seed in range(count + 2 * _PROFILED_IMAGES):
        path = trial.folder / f"{seed}.jpg"
        vision.noise(seed, (side // 8, side // 8)).resize((side, side)).save(path)
        ids.append(_checked_id(path))
    timed, first, profiled = ids[:count], ids[count::2], ids[count + 1 :: 2]
    images = Images(runtime, runtime.dtype("auto"), network=None)
    images.open_files = SavedModel(str(folder), None).open_vision
    with fallbacks.collecting_warnings() as problems:
        images.prepare(first)  # which also proves the model's rules, and loads the tower
        start = clock(runtime)
        images.prepare(timed)
        seconds = clock(runtime) - start
        with profile() as profiler:
            images.prepare(profiled)
            clock(runtime)
    tokens = len(images.features_of(timed[0]))
    figures = {
        "rate": count * tokens / seconds,
        "peak": runtime.memory()[1] / GIB,
        "ran_with": (
            f"{count / seconds:.1f} images a second, of {tokens:,} tokens each. "
            f"The profile's step is {len(profiled)} images."
        ),
        "start_up": start - began,
        "profile": profile_text(profiler.events(), seconds * len(profiled) / count),
    }
    trial.note(figures | {"problems": problems})
