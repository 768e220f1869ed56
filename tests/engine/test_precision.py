"""A Gemma 3 whose activations overflow float16, on a GPU that has no bfloat16."""

from pathlib import Path

import pytest
import torch

from finetune import api
from finetune.config.parsing import config_from
from finetune.errors import NonFinite
from finetune.inference.saved_model import SavedModel, default_dtype, load_engine
from finetune.plan import estimate
from finetune.training.trainer import train
from finetune.weights import precision
from finetune.weights.opening import open_base
from tests.emulated.gpus import GPUS, EmulatedRuntime
from tests.support import tiny
from tests.support.launch import metric, run


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """As in the real ones, every weight fits float16, and the residual stream does not."""
    folder = tmp_path_factory.mktemp("gemma")
    model = tiny.random_model("gemma3")
    for layer in model.model.layers:
        layer.post_feedforward_layernorm.weight.data[:4] = 5e4
    model.to(torch.bfloat16).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    assert tiny.load_hf(folder, torch.float16)(torch.arange(32)[None]).logits.isnan().any()
    return folder


def on_a_t4(config):
    return train(config_from(config), EmulatedRuntime("T4")).run_dir


@pytest.mark.parametrize(
    "backbone", ["native", pytest.param("transformers", marks=pytest.mark.slow)]
)
def test_it_trains_evaluates_and_generates_as_on_the_cpu(
    zoo, gemma, tmp_path, monkeypatch, backbone
):
    keys = dict(model=gemma, backbone=backbone, max_steps=2, held_out_samples=0)
    want = run(zoo.config(tmp_path / "cpu", **keys))
    got = on_a_t4(zoo.config(tmp_path / "t4", **keys))
    assert metric(got) == pytest.approx(metric(want), rel=1e-4)
    answers = api.generate(got, "river", max_tokens=4)

    runtime = EmulatedRuntime("T4")
    monkeypatch.setattr(api, "start_on_device", lambda place: runtime)
    assert api.generate(got, "river", max_tokens=4) == answers
    api.evaluate(got, loss_only=True)
    with pytest.raises(NonFinite, match="overflow float16. Give --dtype"):
        api.evaluate(got, loss_only=True, dtype="float16")

    saved = SavedModel(None, Path(got))
    engine = load_engine(runtime, saved, default_dtype(runtime, saved, None))
    assert engine.blueprint.dtype == torch.float32
    held = engine.blueprint.parameters
    for name in saved.base.backbone.parameters:
        # transformers' own code computes in the dtype of its norms, and of Gemma's embedding.
        is_read = backbone == "transformers" and ("norm" in name or "embed_tokens" in name)
        assert held[name].dtype == (torch.float32 if is_read else torch.bfloat16), name


@pytest.mark.parametrize("keys", [{"dtype": "float16"}, {"no_eval": True}])
def test_an_overflow_stops_the_run_and_names_the_remedy(zoo, gemma, tmp_path, monkeypatch, keys):
    """The second case is a type of model that is not known to overflow."""
    monkeypatch.setattr(precision, "OVERFLOWING_TYPES", frozenset())
    with pytest.raises(NonFinite, match="overflows float16. Set dtype: float32"):
        on_a_t4(zoo.config(tmp_path / "run", gemma, compile=False, **keys))


def test_the_remedy_works_for_a_reference_that_overflowed(zoo, gemma, tmp_path):
    pair = {"prompt": "river", "chosen": "stone", "rejected": "cloud"}
    pairs = tiny.write_jsonl(tmp_path / "pairs.jsonl", [pair])
    config = zoo.config(tmp_path / "run", gemma, objective__kind="dpo", no_eval=True, max_steps=1)
    config |= {"data": {"instruct_data": pairs}, "compile": False}
    with pytest.raises(NonFinite):
        on_a_t4(config | {"dtype": "float16"})
    assert metric(on_a_t4(config | {"dtype": "float32"})) == pytest.approx([0.6931], abs=1e-3)


def test_a_teacher_has_a_dtype_of_its_own(zoo, gemma, tmp_path):
    keys = dict(objective={"kind": "distill", "teacher": str(gemma)}, compile=False, max_steps=1)
    want = run(zoo.config(tmp_path / "cpu", **keys))
    got = on_a_t4(zoo.config(tmp_path / "t4", **keys))
    assert metric(got, "loss_scale")[0] > 1  # the student is in float16
    assert metric(got) == pytest.approx(metric(want), rel=0.01)


@pytest.mark.parametrize("gpu, want", [("T4", torch.float32), ("A100", torch.bfloat16)])
def test_a_plan_is_for_this_machines_gpu(zoo, gemma, tmp_path, monkeypatch, gpu, want):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: GPUS[gpu])
    config = config_from(zoo.config(tmp_path / "run", gemma, device="auto"))
    blueprint = estimate(config, devices=1, memory=None).plan.blueprint
    assert blueprint.dtype == want
    assert {i.dtype for i in blueprint.parameters.values() if not i.trains} == {torch.bfloat16}


def test_a_language_model_is_known_inside_its_wrapper(zoo):
    assert precision.overflows_float16(open_base(str(zoo.hf("gemma3-vision"))))
    assert not precision.overflows_float16(open_base(str(zoo.hf("mistral3-vision"))))
