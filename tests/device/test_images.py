"""What images add to a GPU's waits, graphs and start-up checks. test_commands.py has results."""

from unittest import mock

import numpy as np
import pytest
import torch

from benchmarks.gpu.case import Trial
from benchmarks.gpu.cases import CASES
from benchmarks.gpu.fallbacks import collecting_warnings, graph_breaks, graph_count
from finetune.config.parsing import config_from
from finetune.data.dataset import Dataset
from finetune.inference.losses import losses_of
from finetune.inference.saved_model import SavedModel, load_engine
from finetune.training.loop import Stepper
from finetune.training.trainer import train
from model.kernels.attention import TiledAttention
from model.kernels.cuda_attention import FlexAttention
from tests.device.counts import counting
from tests.device.runtime import SecondRuntime
from tests.device.steps import vision_keys
from tests.support import vision
from tests.support.launch import metric


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture
def config_for(zoo, tmp_path):
    def config_for(kind, name="run", **changes):
        keys = dict(device="cuda", dtype="float32", checkpoint=False, max_steps=2, no_ckpt=True)
        keys |= vision_keys(tmp_path) | changes
        return config_from(zoo.config(tmp_path / name, vision.saved(zoo, kind), **keys))

    return config_for


@pytest.fixture
def watched(monkeypatch):
    """Returns a function that trains, and gives each step's settings, earlier graphs and counts."""
    stock = Stepper.train

    def run(config):
        steps = []

        def counted(stepper, step):
            with counting() as counts:
                steps.append((stepper.engine.settings, graph_count(), counts))
                return stock(stepper, step)

        monkeypatch.setattr(Stepper, "train", counted)
        train(config, SecondRuntime())
        return steps

    return run


@pytest.mark.parametrize(
    "kind", ["gemma3", "qwen3_vl", slow("qwen3_5"), slow("idefics3"), slow("mistral3")]
)
def test_a_step_on_cached_features_never_waits(config_for, watched, kind):
    for _, _, counts in watched(config_for(kind, no_eval=True)):
        assert counts.launches > 100
        assert counts.waits == []


@pytest.mark.parametrize(
    "kind, adapts_tower", [slow("gemma4", False), slow("gemma3", True), slow("qwen3_vl", True)]
)
def test_other_steps_wait_only_in_transformers_code(config_for, watched, kind, adapts_tower):
    for _, _, counts in watched(config_for(kind, no_eval=True, lora__vision=adapts_tower)):
        ours = [wait for wait in counts.waits if wait.line.startswith(("finetune/", "model/"))]
        assert counts.launches > 100 and ours == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind, adapts_tower, checks_blocks",
    [
        ("gemma3", False, True),
        ("gemma4", True, True),
        ("qwen3_vl", True, True),
        ("qwen3_vl", True, False),
    ],
)
def test_a_run_compiles_nothing_after_it_starts(
    config_for, watched, monkeypatch, kind, adapts_tower, checks_blocks
):
    """Each step is one record, which has no image, one or two.

    Only the first block is recomputed, so it shares no graph with the others.
    """
    if not checks_blocks:  # which leaves every graph to the warm-up
        monkeypatch.setattr("finetune.training.trainer.compiles_correctly", lambda *_: True)
    keys = dict(compile=True, lora__vision=adapts_tower, records_per_step=1, max_steps=7)
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    with torch.compiler.set_stance(force_backend="eager"), collecting_warnings() as warnings:
        (settings, graphs, _), *_ = watched(config_for(kind, eval_freq=3, checkpoint=1, **keys))
    assert settings.compile and settings.attention is FlexAttention
    assert not warnings and not graph_breaks()
    assert 0 < graphs == graph_count()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["idefics3", "mistral3", "qwen3_5"])
def test_the_blocks_check_takes_a_model_whose_tower_trains(config_for, watched, kind):
    config = config_for(kind, compile=True, lora__vision=True, no_eval=True, max_steps=1)
    ((settings, *_),) = watched(config)
    assert settings.compile


def break_the_two_way_mask(monkeypatch):
    right = FlexAttention.plan
    monkeypatch.setattr(FlexAttention, "plan", lambda self, window, _: right(self, window, None))


def test_training_drops_a_kernel_that_is_wrong_for_images(
    config_for, watched, monkeypatch, tmp_path
):
    keys = dict(compile=False, no_eval=True)
    (settings, *_), _ = watched(config_for("gemma3", "right", **keys))
    assert settings.attention is FlexAttention
    break_the_two_way_mask(monkeypatch)
    with collecting_warnings() as warnings:
        (settings, *_), _ = watched(config_for("gemma3", "wrong", **keys))
    assert settings.attention is TiledAttention
    assert len(warnings) == 1 and "attention kernel failed its check" in warnings[0]
    assert metric(tmp_path / "wrong") == pytest.approx(metric(tmp_path / "right"), rel=1e-5)


@pytest.mark.slow
def test_a_teacher_drops_such_a_kernel_too(zoo, config_for, watched, monkeypatch, tmp_path):
    """It is the student's base, from which the student does not differ at first."""
    objective = {"kind": "distill", "teacher": str(vision.saved(zoo, "gemma3"))}
    keys = dict(compile=True, no_eval=True, max_steps=1, objective=objective)
    break_the_two_way_mask(monkeypatch)
    with collecting_warnings() as warnings:
        watched(config_for("gemma3", **keys))
    assert sum("attention kernel failed its check" in warning for warning in warnings) == 2
    assert metric(tmp_path / "run") == pytest.approx([0], abs=1e-5)


def test_scoring_drops_such_a_kernel_at_its_first_image(config_for, monkeypatch):
    config = config_for("gemma3")
    saved = SavedModel(config.model_id_or_path, None)
    samples = next(iter(Dataset.prepare(config, saved.codec).packs())).samples()
    assert any((sample.ids < 0).any() for sample in samples)

    def started():
        return load_engine(
            SecondRuntime(), saved, torch.float32, longest_microbatch=256, for_many=True
        )

    engine = started()
    want = losses_of(engine, samples)
    assert engine.settings.attention is FlexAttention
    break_the_two_way_mask(monkeypatch)
    with collecting_warnings() as warnings:
        engine = started()
        assert engine.settings.attention is FlexAttention
        got = [losses_of(engine, samples) for _ in range(2)]
    assert engine.settings.attention is TiledAttention and len(warnings) == 1
    np.testing.assert_allclose(got, [want, want], rtol=1e-5)


@pytest.mark.parametrize(
    "name",
    ["images-qwen", *map(slow, ["images-two-way", "images-qwen-tower", "images-two-way-tower"])],
)
def test_the_device_passes_gpu_check(tmp_path, monkeypatch, name):
    """In bfloat16 and against PEFT, with decode graphs after the prompts' images."""
    monkeypatch.setenv("SHARDTUNE_CACHE", str(tmp_path))  # so that it is restored
    runtime = SecondRuntime("H100")
    figures = {}
    with mock.patch.object(runtime, "capture", wraps=runtime.capture) as capture:
        CASES[name].run(Trial(CASES[name], runtime, tmp_path, figures.update))
    assert not figures["problems"] and capture.called
    assert figures["ran_with"] == (
        "FlexAttention, compiled; sampling: fused kernels, CUDA graphs, compiled"
    )
