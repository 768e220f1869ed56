"""Engines for tiny models on the second device, and what one training step costs there."""

import numpy as np

from finetune.batching.scheduler import BatchSchedule
from finetune.config.parsing import config_from
from finetune.engine.loading import build_engine
from finetune.objectives.sft import Supervised
from finetune.parallel.layout import Layout
from finetune.parallel.settings import Settings
from finetune.training.loop import Stepper
from finetune.training.steps import Step
from finetune.weights.opening import open_base
from model.backbone import Backbone
from model.batch import forest
from model.blueprint import Blueprint
from model.kernels.attention import DenseAttention
from model.lora import LoraArgs
from model.loss import Counts
from model.sample import Sample
from tests.device.counts import counting
from tests.device.runtime import SecondRuntime
from tests.support import tiny, vision
from tests.support.steps import fill

LORA = LoraArgs(4, 1.5)


def engine_for(
    model, gpu="A100", backbone="auto", dtype=None, lora=LORA, quantize=None, **settings
):
    """Returns an engine with random weights. `model` is a model's folder, or a `Backbone`.

    The dtype and the attention kernel are the GPU's own. `settings` are fields of `Settings`.
    """
    runtime = SecondRuntime(gpu)
    if not isinstance(model, Backbone):
        model = open_base(str(model), backbone).backbone
    blueprint = Blueprint(model, dtype or runtime.backend.auto_dtype, lora, quantize=quantize)
    attention = runtime.backend.attention if model.uses_our_attention else DenseAttention
    settings = {"layout": Layout(), "attention": attention, "max_tokens": 4096, **settings}
    engine = build_engine(blueprint, runtime, Settings(**settings))
    fill(engine)
    return engine


def vision_keys(folder):
    """Writes records with images and held-out ones, and returns their keys for `Zoo.config`."""
    path, _ = vision.write_records(folder)
    held_out = [
        vision.record("what is this", "a tall thing", "tall.png"),
        vision.record("and this", "dots", "b.png"),
    ]
    tiny.write_jsonl(folder / "held-out.jsonl", held_out)
    data = {"instruct_data": str(path), "eval_instruct_data": str(folder / "held-out.jsonl")}
    return {"data": data, "seq_len": 256}


def random_samples(count, length=12, shared=3):
    """Returns samples that branch after `shared` common tokens, and have `length` more each."""
    random = np.random.default_rng(0)
    samples = []
    for number in range(count):
        ids = np.r_[3 : 3 + shared, 3 + number, random.integers(3, 50, length - 1)]
        samples.append(Sample(ids, np.arange(len(ids)) > shared))
    return samples


def count_step(engine, samples, schedule=None):
    """Returns the counts of the second of two SFT steps, from the upload to the optimizer's update.

    The samples are one micro-batch, unless a `schedule` of them is given.
    """
    schedule = schedule or BatchSchedule([forest(samples, share=True)], samples=[[0]])
    config = config_from({"model_id_or_path": "-", "run_dir": "-", "data": {"instruct_data": "-"}})
    stepper = Stepper(config, engine, Supervised(), steps=10)
    step = Step(1, schedule, Counts.of(samples), epoch=0, locate=lambda numbers: [])
    stepper.train(step)
    with counting() as counts:
        pending = stepper.train(step)
    result = stepper.read(pending)
    assert result.has_finite_loss and result.grad_norm > 0, "The counted step learned nothing."
    return counts
