"""What `plan`, `validate-data` and `init` say of images, against transformers and real runs."""

import json
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

from finetune.backends.cpu import CpuRuntime
from finetune.config.parsing import config_from, load_config
from finetune.engine.images import Images, StepImages
from finetune.errors import OutOfMemory, UserError
from finetune.io import cache_folder
from finetune.plan import estimate
from finetune.planning.advice import advice
from finetune.planning.layouts import best_layout
from finetune.planning.plan import USABLE
from finetune.planning.planner import resolve_auto
from finetune.training.trainer import train
from model.hf import tower
from tests.support import tiny, vision
from tests.support.launch import ROOT, run
from utils import init, plan, validate_data

KINDS = ["qwen3_vl", "idefics3", "gemma3", "gemma4", "mistral3", "qwen3_5"]
GIB = 2**30
SMALLER = dict(size=dict(shortest_edge=64, longest_edge=128))


@pytest.fixture(autouse=True)
def records(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return vision.write_records(tmp_path)[1]


def keys_for(model, **keys):
    return {
        "model_id_or_path": str(model),
        "run_dir": "run",
        "data": {"instruct_data": "records.jsonl", "eval_fraction": 0},
        "records_per_step": 7,
        "num_epochs": 2,
        "seq_len": 512,
        "dtype": "float32",
        "no_ckpt": True,
    } | keys


def written(keys):
    Path("config.yaml").write_text(yaml.safe_dump(keys))
    return "config.yaml"


def planned(model, devices=1, **keys):
    return estimate(config_from(keys_for(model, **keys)), devices, None, gpu="h100")


def stock_inputs(model, name, **kwargs):
    processor = vision.stock_processor(model, **kwargs)
    inputs = processor(
        text=[processor.image_token], images=[[Image.open(name)]], return_tensors="pt"
    )
    return dict(inputs)


def stock_tokens(model, name, **kwargs):
    placeholder = transformers.AutoConfig.from_pretrained(model).image_token_id
    return int((stock_inputs(model, name, **kwargs)["input_ids"] == placeholder).sum())


def run_tower(network, inputs):
    features_of = tower.image_model_in(network).get_image_features
    return features_of(**tower.arguments_for(features_of, inputs), return_dict=True)


def resized(zoo, kind, folder, config=(), images=(), processor=()):
    """Returns a copy of a tiny model's files, without weights, and with other settings."""
    shutil.copytree(vision.saved(zoo, kind), folder, ignore=shutil.ignore_patterns("*.safetensors"))
    changes = {"config": config, "preprocessor_config": images, "processor_config": processor}
    for name, values in changes.items():
        path = Path(folder, f"{name}.json")
        settings = json.loads(path.read_text())
        for key, value in dict(values).items():
            settings[key] = settings[key] | value if key.endswith("_config") else value
        path.write_text(json.dumps(settings))
    return Path(folder)


# validate-data


def test_validate_data_counts_images_by_content_and_shows_each_as_a_marker(zoo, records, capsys):
    model = vision.saved(zoo, "qwen3_vl")
    Image.open("a.png").save("copy.bmp")
    records += [
        vision.record("what is it", "a red thing", "copy.bmp"),
        vision.record("are they alike", "yes", "b.png", "b.png"),
    ]
    tiny.write_jsonl(Path("records.jsonl"), records)
    arguments = ["--train_yaml", written(keys_for(model)), "--show", "9"]
    assert validate_data.main([*arguments, "--save_reports"]) == 0

    tokens = {
        name: stock_tokens(model, name) for name in ("a.png", "b.png", "copy.bmp", "tall.png")
    }
    shown = [name for record in records for name in record["images"]]
    (row,) = json.loads(Path("train_stats.json").read_text())["sources"]
    assert row["duplicates"] == 1  # the copy's record, and not the one that has b.png
    assert row["images"] == {
        "count": len(shown),
        "distinct": 3,
        "smallest": [24, 16],
        "largest": [16, 40],
        "fewest_tokens": tokens["a.png"],
        "most_tokens": tokens["tall.png"],
        "tokens": sum(map(tokens.get, shown)),
    }
    said = capsys.readouterr().out
    share = row["images"]["tokens"] / row["tokens"]
    assert "11 image(s), 3 distinct; 24 x 16 to 16 x 40 pixels; " in said
    assert f"tokens an image, {share:.0%} of all tokens" in said
    markers = re.findall(r"⟪image (\S+), \d+ x \d+: (\d+) tokens⟫", said)
    assert markers == [(name, str(tokens[name])) for name in shown]
    assert "<|image_pad|>" not in said and "⟫<|vision_end|>what is on it" in said


@pytest.mark.quick_every(2)
@pytest.mark.parametrize("kind", ["idefics3", "mistral3"])
def test_an_image_with_separators_is_one_marker_in_a_pair_and_in_a_prompt(zoo, kind, capsys):
    model = vision.saved(zoo, kind)
    pair = {"prompt": "<image><image>which", "chosen": "this", "rejected": "that"}
    tiny.write_jsonl(Path("records.jsonl"), [pair | {"images": ["a.png", "a.png"]}])
    keys = keys_for(model, objective={"kind": "dpo"})
    assert validate_data.main(["--train_yaml", written(keys), "--show", "1"]) == 0
    said = capsys.readouterr().out
    marker = rf"⟪image a.png, 24 x 16: {stock_tokens(model, 'a.png')} tokens and \d+ between them⟫"
    assert len(re.findall(marker, said)) == 4 and "2 image(s), 1 distinct" in said

    tiny.write_jsonl(Path("records.jsonl"), [{"prompt": "which", "answer": "1", "image": "a.png"}])
    keys = keys_for(model, objective={"kind": "grpo", "rewards": ["exact_match"]})
    assert validate_data.main(["--train_yaml", written(keys), "--show", "1"]) == 0
    assert len(re.findall(marker, capsys.readouterr().out)) == 1


def test_validate_data_lists_every_bad_image(zoo, records, capsys):
    Path("cut.png").write_bytes(Path("a.png").read_bytes()[:200])
    records += [vision.record("what", "that", name) for name in ("gone.png", "cut.png")]
    tiny.write_jsonl(Path("records.jsonl"), records)
    keys = keys_for(vision.saved(zoo, "qwen3_vl"))
    assert validate_data.main(["--train_yaml", written(keys), "--json"]) == 1
    gone, cut = json.loads(capsys.readouterr().out)["bad_records"]
    assert gone["line"] == 8 and "gone.png does not exist" in gone["cause"]
    assert cut["line"] == 9 and "cut.png is cut short" in cut["cause"]


# plan


@pytest.mark.quick_every(6)
@pytest.mark.parametrize("kind", KINDS)
def test_a_frozen_towers_flops_and_parameters_are_those_of_transformers(zoo, kind):
    model = vision.saved(zoo, kind)
    network = vision.random_model(kind)
    network.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        for name in ("a.png", "b.png", "tall.png"):
            run_tower(network, stock_inputs(model, name))
    found = planned(model, num_epochs=5)
    error = 0.05 if kind == "gemma4" else 0.02  # it pools with a matmul, which is not counted
    assert found.result().images.tower_flops == pytest.approx(counter.get_total_flops(), rel=error)
    outside = [
        each.numel()
        for name, each in network.named_parameters()
        if not re.search("language_model|text_model|lm_head", name)
    ]
    assert found.plan.images.towers[0].cost.parameters == pytest.approx(sum(outside), rel=0.01)


def test_the_disk_is_what_a_run_writes_and_a_full_cache_keeps_the_tower(
    zoo, tmp_path, monkeypatch, capsys
):
    model = vision.saved(zoo, "qwen3_vl")  # whose features are wider than the model
    for seed, name in enumerate(["a.png", "b.png", "tall.png"]):
        vision.noise(seed + 100, (32, 32)).save(name)
    found = planned(model)
    before = set(cache_folder.folder().glob("features-*"))
    run(keys_for(model, num_epochs=1))
    entries = set(cache_folder.folder().glob("features-*")) - before
    on_disk = sum(entry.stat().st_size for entry in entries)
    assert on_disk <= 1e9 * found.result().images.cache_gb <= on_disk + 4096 * len(entries)
    said = capsys.readouterr().out
    assert "8 image(s), 3 distinct; 32 x 32 pixels" in said and "once for each of 3 image" in said
    assert "the vision tower" not in found.plan.parts

    monkeypatch.setenv(cache_folder.LIMIT_VARIABLE, "0")
    full = planned(model)
    assert full.plan.parts["the vision tower"] > 4 * full.plan.images.towers[0].cost.parameters
    assert full.result().images.tower_flops == 2 * found.result().images.tower_flops  # 2 epochs
    assert full.result().hours > found.result().hours
    assert cache_folder.LIMIT_VARIABLE in "".join(full.about_steps)


def test_an_adapted_tower_is_counted_for_each_steps_images_as_a_run_computes_them(zoo, monkeypatch):
    # These micro-batches are so short that some wait, with their images, for a trunk's branches.
    keys = {"lora": {"vision": True}, "seq_len": 80, "batch_size": 2}
    for seed in range(6):
        vision.noise(seed, (32, 32)).save(f"{seed}.png")
    rows = [vision.record(f"what is {n}", "dots", f"{n % 6}.png") for n in range(14)]
    tiny.write_jsonl(Path("records.jsonl"), rows)
    model = vision.saved(zoo, "qwen3_vl")
    found = planned(model, **keys)
    computed, held = [], [0]
    features_of, finish = Images.features_of, StepImages.finish

    def noting(images, token, trains=False):
        computed.append(features := features_of(images, token, trains))
        held.append(held[-1] + len(features))
        return features

    def finishing(images, token):
        held.append(held[-1] - len(images.features_of(token)))
        finish(images, token)

    monkeypatch.setattr(Images, "features_of", noting)
    monkeypatch.setattr(StepImages, "finish", finishing)
    run(keys_for(model, **keys))
    assert found.work.image_tokens == sum(map(len, computed)) > 2 * found.plan.images.tokens
    peak = found.plan.peak
    assert peak.waiting
    assert found.plan.images.density * (peak.running + peak.waiting) == pytest.approx(max(held))
    record = json.loads(Path("run/run.json").read_text())
    result = found.result()
    assert (result.trainable_parameters, result.parameters) == (
        record["trainable"],
        record["total"],
    )
    stock_count = vision.random_model("qwen3_vl").num_parameters()
    assert result.parameters - result.trainable_parameters == stock_count
    frozen = planned(model).result().images
    passes = found.work.image_tokens / found.plan.images.tokens
    assert 1.9 < result.images.tower_flops / frozen.tower_flops / passes < 3
    assert result.images.cache_gb == 0

    # Ranks shard the model, and each holds all of the tower.
    sharded = planned(model, devices=4, **keys).plan.parts
    assert sharded["frozen weights"] == found.plan.parts["frozen weights"] / 4
    assert sharded["the vision tower"] == found.plan.parts["the vision tower"]


@pytest.mark.quick_every(6)
@pytest.mark.parametrize("kind", KINDS)
def test_an_adapted_towers_activations_are_about_what_autograd_saves(zoo, kind, monkeypatch):
    model = vision.saved(zoo, kind)
    tiny.write_jsonl(Path("records.jsonl"), [vision.record("what", "that", "tall.png")])
    keys = {"lora": {"vision": True, "rank": 1}, "checkpoint": False, "num_epochs": 1}
    saved = {}
    features_of = Images.features_of

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    def noting(images, token, trains=False):
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            features = features_of(images, token, trains)
        for weight in images.network.parameters():
            saved.pop(weight.untyped_storage().data_ptr(), None)
        return features

    monkeypatch.setattr(Images, "features_of", noting)
    run(keys_for(model, **keys))
    kept = planned(model, **keys).plan.parts["the tower's kept activations"]
    assert 0.85 < kept / sum(saved.values()) < 1.5


def test_the_tower_alone_can_turn_on_gradient_checkpointing_and_the_advice_names_it(zoo):
    found = planned(vision.saved(zoo, "qwen3_vl"), lora={"vision": True})
    config, images = found.config, found.plan.images
    (work,) = images.towers
    deep = replace(work, cost=replace(work.cost, blocks=10**5))
    with_it = replace(found.plan, images=replace(images, towers=(deep,)))
    capacity = with_it.total - with_it.parts["the tower's kept activations"] / 4
    assert resolve_auto(config, found.plan, capacity).recomputed_blocks == 0
    checkpointed = resolve_auto(config, with_it, capacity)
    assert checkpointed.recomputed_blocks == 1 and checkpointed.fits(capacity)

    too_little = 0.99 * checkpointed.total / USABLE
    assert re.search(
        "processor_kwargs.*max_pixels.*lora.vision", advice(config, with_it, too_little)
    )
    assert "processor_kwargs" not in advice(config, found.plan, GIB)  # text is most of its tokens


def test_running_out_of_memory_in_the_tower_names_processor_kwargs(zoo, monkeypatch):
    def too_large(*_):
        raise MemoryError

    vision.noise(200).save("a.png")
    monkeypatch.setattr(tower, "features_of", too_large)
    with pytest.raises(OutOfMemory, match="an image.* set processor_kwargs, .* max_pixels"):
        train(config_from(keys_for(vision.saved(zoo, "qwen3_vl"))), CpuRuntime())


def test_plan_refuses_what_a_run_refuses_and_recommends_nothing_of_it(zoo):
    model = vision.saved(zoo, "mistral3")
    with pytest.raises(UserError, match="Images don't work with parallel.tensor"):
        planned(model, devices=2, parallel={"tensor": 2})
    with pytest.raises(UserError, match="processor_kwargs.max_pixel is not a setting"):
        planned(model, processor_kwargs={"max_pixel": 1})
    found = planned(model, devices=2)
    sizes = replace(found.plan.sizes, frozen_blocks=[15 * GIB] * 2)
    large = replace(found.plan, sizes=sizes)
    for_text = best_layout(found.config, replace(large, images=None), 30 * GIB).layout
    assert for_text.tensor * for_text.pipeline == 2
    assert best_layout(found.config, large, 30 * GIB) is None

    keys = keys_for(model, static_shapes=True)
    assert validate_data.main(["--train_yaml", written(keys)]) == 1
    tiny.write_jsonl(Path("records.jsonl"), tiny.chats(4))
    with pytest.raises(UserError, match="the data has no image"):
        planned(vision.saved(zoo, "qwen3_vl"), lora={"vision": True})


@pytest.mark.extended
def test_a_teachers_tower_is_counted_beside_the_students(zoo):
    model = vision.saved(zoo, "qwen3_vl")
    alone = planned(model).result().images
    taught = planned(model, objective={"kind": "distill", "teacher": str(model)}).result().images
    assert (taught.tower_flops, taught.cache_gb) == (2 * alone.tower_flops, 2 * alone.cache_gb)
    other = {"kind": "distill", "teacher": str(resized(zoo, "qwen3_vl", "other", images=SMALLER))}
    with pytest.raises(UserError, match="makes other tokens of an image"):
        planned(model, objective=other)


@pytest.mark.extended
def test_data_that_is_too_large_to_read_is_planned_for_its_first_images(zoo, records):
    model = vision.saved(zoo, "qwen3_vl")
    with open("records.jsonl", "a") as file:
        file.writelines([json.dumps(tiny.chat("a" * 10**4, "b")) + "\n"] * 2100)
    found = estimate(config_from(keys_for(model, lora={"vision": True})), 1, 80)
    assert found.work is None and found.plan.parts["the tower's kept activations"]
    tokens = stock_tokens(model, "tall.png")
    assert f"16 x 40 pixels, which take {tokens} tokens" in "".join(found.about_steps)


@pytest.mark.extended
def test_the_example_fits_its_device_and_counts_as_transformers_does(zoo, capsys):
    text = dict(
        vocab_size=151936,
        hidden_size=5120,
        intermediate_size=25600,
        num_hidden_layers=64,
        num_attention_heads=64,
        num_key_value_heads=8,
        head_dim=128,
        max_position_embeddings=262144,
        rope_parameters=dict(rope_type="default", rope_theta=5e6, mrope_section=[24, 20, 20]),
    )
    sizes = transformers.Qwen3VLVisionConfig(out_hidden_size=5120).to_dict()
    config = dict(text_config=text, vision_config=sizes, dtype="bfloat16")
    images = dict(patch_size=16, size=dict(shortest_edge=2**16, longest_edge=2**24))
    model = resized(zoo, "qwen3_vl", "32b", config, images)
    with torch.device("meta"):
        stock = transformers.Qwen3VLForConditionalGeneration(
            transformers.AutoConfig.from_pretrained(model)
        )
    assert round(stock.num_parameters() / 1e9) == 33
    for number in range(40):
        Image.new("RGB", (1200, 1200), (number, 0, 0)).save(f"{number}.png")
    rows = [{"image": f"{n}.png", "question": "what", "answer": "that"} for n in range(40)]
    tiny.write_jsonl(Path("records.jsonl"), rows)

    arguments = [f"{ROOT}/example_configs/qwen3-vl-32b.yaml", "--model_id_or_path", str(model)]
    arguments += ["--data.instruct_data", "records.jsonl", "--devices", "1", "--json"]
    assert plan.main([*arguments, "--gpu", "h100"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["parameters"] - result["trainable_parameters"] == stock.num_parameters()
    assert (result["images"]["distinct"], result["images"]["most_tokens"]) == (40, 1024)
    assert 0 < result["images"]["tower_hours"][1] < result["hours"][1]
    assert plan.main([*arguments, "--memory", "16"]) == 1
    assert "processor_kwargs" in json.loads(capsys.readouterr().out)["advice"]


# init


def initialized(model, *flags):
    Path("config.yaml").unlink(missing_ok=True)
    assert init.main(["--model", str(model), "--data", "records.jsonl", *flags]) == 0
    return load_config(Path("config.yaml"))


@pytest.mark.quick_every(3)
@pytest.mark.parametrize(
    "kind, images, size, flag",
    [
        (
            "qwen3_vl",
            dict(size=dict(shortest_edge=4096, longest_edge=2**14)),
            (24, 16),
            "min_pixels",
        ),
        ("idefics3", {}, (16, 12), "do_image_splitting false"),
        ("gemma4", dict(max_soft_tokens=280), (32, 24), "max_soft_tokens 70"),
    ],
)
def test_init_names_the_flag_that_keeps_small_images_small(zoo, capsys, kind, images, size, flag):
    model = resized(zoo, kind, "model", images=images)
    vision.noise(0, size).save("a.png")
    tiny.write_jsonl(Path("records.jsonl"), [vision.record("what", "that", "a.png")])
    by_default = initialized(model)
    assert by_default.processor_kwargs == {}
    said = capsys.readouterr().err
    before, flags, after = re.search(r"to (\d+) tokens.* With (.*) it takes (\d+)", said).groups()
    assert f"--processor_kwargs.{flag}" in flags and flags in Path("config.yaml").read_text()
    assert int(before) == stock_tokens(model, "a.png") < by_default.seq_len

    advised = initialized(model, *shlex.split(flags))
    assert int(after) == stock_tokens(model, "a.png", **advised.processor_kwargs) < int(before)
    assert "enlarges" not in capsys.readouterr().err


@pytest.mark.quick_every(3)
@pytest.mark.parametrize(
    "kind, size", [("qwen3_vl", (32, 32)), ("idefics3", (32, 32)), ("gemma3", (4, 4))]
)
def test_init_advises_nothing_that_would_lose_pixels_or_break_the_tower(zoo, capsys, kind, size):
    vision.noise(0, size).save("a.png")
    tiny.write_jsonl(Path("records.jsonl"), [vision.record("what", "that", "a.png")])
    initialized(vision.saved(zoo, kind))
    assert "enlarges" not in capsys.readouterr().err


@pytest.mark.quick_every(3)
@pytest.mark.parametrize(
    "fields, flags, kind",
    [
        ({"chosen": "this", "rejected": "that"}, [], "dpo"),
        ({"answer": "7"}, ["--objective.rewards", "exact_match"], "grpo"),
        ({"completion": "that"}, ["--lora.vision"], "sft"),
    ],
)
def test_init_leaves_room_for_the_images_under_each_objective(zoo, fields, flags, kind):
    model = vision.saved(zoo, "qwen3_vl")
    vision.noise(0, (128, 128)).save("large.png")
    rows = [{"prompt": f"a longer question, number {n}"} | fields for n in range(210)]
    rows.append({"prompt": "which", "image": "large.png"} | fields)
    tiny.write_jsonl(Path("records.jsonl"), rows)
    config = initialized(model, "--processor_kwargs.max_pixels", "2e4", *flags)
    assert (config.objective.kind, config.lora.vision) == (kind, kind == "sft")
    assert config.seq_len > stock_tokens(model, "large.png", max_pixels=20000) == 256
    assert "the longest sample has 2" not in Path("config.yaml").read_text()  # the survey saw it


@pytest.mark.extended
def test_a_run_from_an_adapter_takes_its_processor_kwargs_and_plans_for_its_tower(zoo):
    model = vision.saved(zoo, "qwen3_vl")
    first = {"processor_kwargs": {"max_pixels": 256}, "lora": {"vision": True}}
    run(keys_for(model, run_dir="first", no_ckpt=False, num_epochs=1, **first))
    found = planned(model, init_from="first")
    assert found.plan.images.most_tokens == stock_tokens(model, "tall.png", max_pixels=256)
    assert found.plan.parts["the vision tower"] and not found.plan.sizes.trained_tower
    for epochs in (1, 2):  # it begins, and then resumes
        run(keys_for(model, init_from="first", no_ckpt=False, num_epochs=epochs))
        recorded = json.loads(Path("run/run.json").read_text())["config"]
        assert recorded["processor_kwargs"] == first["processor_kwargs"]
