"""Exports of runs on images, their adapters read back, and runs that start from them."""

import json
import shutil
from contextlib import nullcontext

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from finetune import api
from finetune.backends.cpu import CpuRuntime
from finetune.errors import UserError
from finetune.export.model_card import model_card
from finetune.inference.sampler import Sampler, Vocabulary
from finetune.inference.saved_model import SavedModel, as_base_model, load_engine
from finetune.inference.scheduler import Request
from finetune.io.hub import locate
from tests.support import seeing, vision
from tests.support.against_peft import load_stock
from tests.support.launch import metric, newest, run_file
from tests.support.sampling import GREEDY, completions
from utils import extend_model_vocab, merge_lora, verify

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return vision.write_records(tmp_path_factory.mktemp("images"))


def our_loss(checkpoint, data, tmp_path, **options):
    """Returns the mean loss that `evaluate` finds, on trained and new records alike."""
    out = tmp_path / f"{len(list(tmp_path.iterdir()))}.json"
    result = api.evaluate(
        checkpoint, data[0], loss_only=True, no_base=bool(checkpoint), out=out, **options
    )
    (model,) = result["models"]
    return (model["trained"] or model)["loss"]


def stock_loss(data, *folders, **options):
    return seeing.Stock(*folders, **options).loss(data[1], data[0].parent)


def first_loss(model, data, run_dir, **keys):
    return metric(seeing.train(model, data[0], run_dir, records_per_step=7, max_steps=1, **keys))[0]


@pytest.mark.parametrize(
    "kind, kwargs",
    [
        ("qwen3_5", {"max_pixels": 512}),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8}),
        pytest.param("idefics3", {"do_image_splitting": False}, marks=slow),
        pytest.param("mistral3", {"size": {"longest_edge": 16}}, marks=slow),
    ],
)
def test_the_stock_processor_of_an_export_gives_the_trained_ids(zoo, data, tmp_path, kind, kwargs):
    base = shutil.copytree(vision.saved(zoo, kind), tmp_path / "base")
    if kind in ("qwen3_5", "idefics3"):  # as transformers 5 saves it
        outer = json.loads((base / "processor_config.json").read_text())
        outer["image_processor"] = json.loads((base / "preprocessor_config.json").read_text())
        (base / "processor_config.json").write_text(json.dumps(outer))
    path, records = data
    run = seeing.train(base, path, tmp_path / "run", processor_kwargs=kwargs, max_steps=1)
    exports = [api.export(run, tmp_path / kind, kind) for kind in ("hf", "peft")]
    codec = SavedModel(None, run).codec
    placeholder = codec.image_processor.placeholder
    prompts = seeing.prompts_of(codec, records, path.parent)
    trained = [[placeholder if token < 0 else token for token in each] for each in prompts]

    def ids_from(folder):
        theirs = seeing.Stock(base, processor=folder)
        return [theirs.inputs(each, path.parent)["input_ids"][0].tolist() for each in records]

    assert ids_from(base) != trained
    for folder in (*exports, newest(run) / "peft"):
        assert ids_from(folder) == trained
        for file in folder.iterdir():
            content = file.read_bytes()
            assert not any(sign in content for sign in (b".png", b"\x89PNG", bytes(path.parent)))
    want = stock_loss(data, exports[0])
    assert our_loss([], data, tmp_path, model=exports[0]) == pytest.approx(want, abs=1e-4)
    assert our_loss(exports[0], data, tmp_path, model=base) == pytest.approx(want, abs=1e-4)
    assert first_loss(base, data, tmp_path / "next", init_from=str(run)) == pytest.approx(want)
    assert run_file(tmp_path / "next")["config"]["processor_kwargs"] == kwargs
    adapted = json.loads((exports[1] / "adapter_config.json").read_text())["target_modules"]
    assert all(".language_model." in name or ".text_model." in name for name in adapted)

    other = shutil.copytree(base, tmp_path / "other")
    weights = load_file(other / "model.safetensors")
    tower = [name for name in weights if "vision" in name or "visual" in name]
    weights[max(tower, key=lambda name: weights[name].numel())] += 1
    save_file(weights, other / "model.safetensors", {"format": "pt"})
    for checkpoint in (run, exports[1]):
        with pytest.raises(UserError, match="vision tower of .* has other weights"):
            api.export(checkpoint, tmp_path / "refused", "hf", model=other)

    settings = base / "preprocessor_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"do_normalize": False}))
    for checkpoint in (run, exports[1]):
        with pytest.raises(UserError, match="model image processor: .* has changed"):
            api.generate(checkpoint, "what", model=base)


@pytest.mark.parametrize(
    "kind", ["qwen3_5", "idefics3", "mistral3", "qwen3_vl", "gemma3", "gemma4"]
)
@pytest.mark.quick_every(12)
def test_an_adapted_tower_comes_back_from_its_peft_folder(zoo, data, tmp_path, kind):
    base = vision.saved(zoo, kind)
    adapter = api.export(seeing.trained(zoo, kind, adapts_tower=True), tmp_path / "peft", "peft")
    theirs = seeing.Stock(base, adapter)
    tensors = load_file(adapter / "adapter_model.safetensors")
    assert sum(".lora_" in name for name, _ in theirs.model.named_parameters()) == len(tensors)
    assert any(tensor.any() for name, tensor in tensors.items() if "vis" in name and "_B" in name)
    want = pytest.approx(theirs.loss(data[1], data[0].parent), abs=1e-4)
    assert our_loss(adapter, data, tmp_path) == want

    merged = api.export(adapter, tmp_path / "hf")
    assert stock_loss(data, merged) == want
    assert our_loss(merged, data, tmp_path, model=base) == want
    checked = ["--checkpoint", adapter, "--baseline", merged, "--data", data[0], "--batches", 1]
    assert verify.main(list(map(str, checked))) == 0
    files = ["--initial_model_ckpt", base, "--lora_ckpt", adapter, "--dump_ckpt", tmp_path / "m"]
    merge_lora.main(list(map(str, files)))
    assert stock_loss(data, tmp_path / "m") == want
    for adapts_tower in (True, False):
        options = dict(init_from=str(adapter), adapts_tower=adapts_tower)
        assert first_loss(base, data, tmp_path / f"run-{adapts_tower}", **options) == want
    # The tower's adapters stayed frozen in that run, and its own adapter still has them.
    kept = load_file(newest(tmp_path / "run-False") / "peft" / "adapter_model.safetensors")
    for name in (name for name in tensors if "vis" in name):
        torch.testing.assert_close(kept[name], tensors[name])
    with pytest.raises(UserError, match="tower, which full fine-tuning leaves alone"):
        first_loss(base, data, tmp_path / "full", init_from=str(adapter), lora={"enable": False})
    for format in ("gguf", "ollama"):
        with pytest.raises(UserError, match="holds only the language model, and .* tower"):
            api.export(adapter, tmp_path / format, format)


@slow
def test_a_run_with_lora_vision_starts_from_one_whose_tower_was_frozen(zoo, data, tmp_path):
    base, start = vision.saved(zoo, "qwen3_vl"), seeing.trained(zoo, "qwen3_vl")
    want = pytest.approx(stock_loss(data, base, newest(start) / "peft"), abs=1e-4)
    options = dict(init_from=str(start), adapts_tower=True)
    assert first_loss(base, data, tmp_path / "run", **options) == want
    result = api.evaluate(tmp_path / "run", data[0], loss_only=True, out=tmp_path / "out.json")
    assert result["baselines"][0]["trained"]["loss"] == want

    options["init_from"] = str(seeing.trained(zoo, "gemma3"))
    with pytest.raises(UserError, match="native backbone, and lora.vision needs"):
        first_loss(vision.saved(zoo, "gemma3"), data, tmp_path / "refused", **options)


@pytest.mark.parametrize("kind", ["qwen3_5", "idefics3", "gemma3", "mistral3"])
@pytest.mark.quick_every(8)
def test_another_trainers_adapter_brings_its_tower_and_its_processor(zoo, data, tmp_path, kind):
    base, adapter = vision.saved(zoo, kind), tmp_path / "adapter"
    config = peft.LoraConfig(r=2, lora_alpha=3, target_modules="all-linear")
    config.init_lora_weights = False
    peft.get_peft_model(load_stock(base), config).save_pretrained(adapter)
    shutil.copy(base / "processor_config.json", adapter)
    processor = vision.stock_processor(base, image_mean=[0.1] * 3)
    processor.image_processor.save_pretrained(adapter)
    processor.tokenizer.save_pretrained(adapter)
    want = pytest.approx(stock_loss(data, base, adapter, processor=adapter), abs=1e-4)
    assert stock_loss(data, base, adapter) != want
    assert our_loss(adapter, data, tmp_path) == want
    assert stock_loss(data, api.export(adapter, tmp_path / "hf")) == want
    saved = SavedModel(None, adapter)
    engine = load_engine(CpuRuntime(), saved, torch.float32, merge=False)
    request = Request(seeing.prompts_of(saved.codec, data[1][:1], data[0].parent)[0], 1)
    for is_base in (False, True, False):  # as --compare takes turns
        theirs = seeing.Stock(base, None if is_base else adapter, processor=adapter)
        with as_base_model(engine, saved) if is_base else nullcontext():
            (answer,) = completions(Sampler(engine, GREEDY, Vocabulary(())), [request])
        theirs.assert_greedy(data[1][0], data[0].parent, answer)
    with pytest.raises(UserError, match="set lora.vision: true"):
        first_loss(base, data, tmp_path / "refused", init_from=str(adapter))
    options = dict(init_from=str(adapter), adapts_tower=True)
    assert first_loss(base, data, tmp_path / "run", **options) == want
    with pytest.raises(UserError, match="tower|native backbone"):
        api.export(adapter, tmp_path / "mistral", "mistral")


@pytest.mark.extended
def test_a_format_without_the_tower_says_that_it_cannot_see(zoo, tmp_path, capsys):
    run = seeing.trained(zoo, "mistral3")
    capsys.readouterr()
    api.export(run, tmp_path / "model.gguf", "gguf")
    assert "trained on images, but --format gguf holds only" in capsys.readouterr().err
    files = locate(str(vision.saved(zoo, "mistral3")))
    assert "can't see images" in model_card(files, kind="gguf")
    assert "image-text-to-text" in model_card(files, kind="peft")


@slow
def test_a_model_with_added_tokens_trains_and_is_compared_on_images(zoo, data, tmp_path):
    base, extended = vision.saved(zoo, "qwen3_vl"), tmp_path / "extended"
    (tmp_path / "tokens.txt").write_text("differ\nthing\n")
    files = ["--original_model_ckpt", base, "--extended_model_ckpt", extended]
    extend_model_vocab.main(list(map(str, [*files, "--add_tokens", tmp_path / "tokens.txt"])))
    sources = dict(instruct_data=str(data[0]), eval_instruct_data=str(data[0]))
    kwargs = {"max_pixels": 512}
    run = seeing.train(extended, data[0], tmp_path / "run", data=sources, processor_kwargs=kwargs)
    exported = api.export(run, tmp_path / "hf", step="last")
    assert stock_loss(data, exported) == pytest.approx(metric(run, "eval_loss", "eval")[-1])
    original = next(each for each in api.evaluate(run)["models"] if each["role"] == "original")
    bits = run_file(run)["original"]["bits_per_byte"]
    assert original["trained"]["bits_per_byte"] == pytest.approx(bits)
