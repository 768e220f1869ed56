"""The loop against PEFT with PyTorch's own optimizer and schedule."""

import itertools
import json
import math
import re
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file

from finetune.config.parsing import config_from
from finetune.config.sections import OptimConfig
from finetune.data.dataset import Dataset
from finetune.errors import UserError
from finetune.io.hub import locate
from finetune.tokenizer.opening import open_codec
from finetune.training.loop import Stepper
from finetune.training.schedule import schedule
from finetune.weights.native import NativeModel
from model.blueprint import Blueprint
from model.lora import LoraArgs
from tests.support import tiny
from tests.support.launch import (
    Operators,
    assert_never_began,
    assert_same_run,
    assert_same_tensors,
    gradients,
    metric,
    newest,
    run,
    run_cases,
    weights,
)
from tests.support.records import ids_and_masks
from tests.support.reference import assert_logits, our_logits, their_logits

OURS = {
    "q_proj": "wq",
    "k_proj": "wk",
    "v_proj": "wv",
    "o_proj": "wo",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
}


def our_name(name):
    layer, group, projection, part = re.search(
        r"layers\.(\d+)\.(\w+)\.(\w+)\.lora_(A|B|magnitude)", name
    ).groups()
    owner = "feed_forward" if group == "mlp" else "attention"
    return f"layers.{layer}.{owner}.{OURS[projection]}.lora.{part}"


def reference_steps(model, config):
    """One sample at a time, with no packing. Yields each step's loss and gradients."""
    parsed = config_from(config)
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    groups = [
        {
            "params": [p for p in trained.values() if (p.ndim > 1) == decays],
            "weight_decay": 0.1 * decays,
        }
        for decays in (True, False)
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    rates = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, parsed.optim.lr, total_steps=10, pct_start=0.3
    )
    packs = Dataset.prepare(parsed, open_codec(locate(parsed.model_id_or_path))).packs()
    for _ in range(10):
        samples = [sample for pack in itertools.islice(packs, 2) for sample in pack.samples()]
        count, total = sum(mask.sum() for _, mask in ids_and_masks(samples)), 0
        for ids, mask in ids_and_masks(samples):
            labels = torch.tensor(ids).masked_fill(torch.tensor(~mask), -100)
            total = (
                total
                + model(input_ids=torch.tensor(ids)[None], labels=labels[None]).loss
                * mask.sum()
                / count
            )
        total.backward()
        yield total.item(), {name: p.grad.clone() for name, p in trained.items()}
        torch.nn.utils.clip_grad_norm_(trained.values(), parsed.max_norm)
        optimizer.step()
        rates.step()
        optimizer.zero_grad()


TEN_STEPS = dict(max_steps=10, num_microbatches=2, optim__pct_start=0.3, max_norm=0.5)


@pytest.mark.parametrize(
    "ours, theirs",
    [
        ({}, {"lora_alpha": 6}),
        (
            {"lora__alpha": 5, "lora__rslora": True, "lora__targets": ["q_proj", "wv"]},
            {"lora_alpha": 5, "use_rslora": True, "target_modules": ["q_proj", "v_proj"]},
        ),
        ({"lora__alpha": 5, "lora__dora": True}, {"lora_alpha": 5, "use_dora": True}),
    ],
)
def test_ten_steps_match_peft(zoo, tmp_path, capsys, ours, theirs):
    folder = zoo.hf("llama-biased")
    config = zoo.config(tmp_path / "run", folder, **TEN_STEPS, **ours)
    run_cases(1, [config])
    model = peft.get_peft_model(
        tiny.load_hf(folder), peft.LoraConfig(r=4, **{"target_modules": list(OURS), **theirs})
    )
    assert (
        "{:,} trainable of {:,} parameters".format(*model.get_nb_trainable_parameters())
        in capsys.readouterr().out
    )
    start = Blueprint(NativeModel.open(str(folder)).backbone, torch.float32, LoraArgs(4, 1))
    for name, parameter in model.named_parameters():
        if "lora_A" in name:
            parameter.data = start.initial_adapter(our_name(name), 0)
            assert 0.9 < parameter.abs().max() * math.sqrt(parameter.shape[1]) <= 1
    losses, grads = zip(*reference_steps(model, config), strict=True)
    torch.testing.assert_close(metric(tmp_path / "run"), list(losses), atol=1e-5, rtol=0)
    assert (
        min(metric(tmp_path / "run", "grad_norm")) > 0.1
        and max(metric(tmp_path / "run", "grad_norm")) > 0.5
    )  # it clipped
    assert_same_tensors(
        gradients(tmp_path / "run"),
        {f"{n}/{our_name(k)}": g for n, step in enumerate(grads, 1) for k, g in step.items()},
    )
    assert_same_tensors(
        weights(tmp_path / "run"),
        {our_name(k): p for k, p in model.named_parameters() if p.requires_grad},
        1e-4,
    )


@pytest.mark.parametrize("family", ["llama-biased", "gemma2"])
def test_full_fine_tuning_matches_transformers(zoo, tmp_path, family):
    config = zoo.config(
        tmp_path / "run", zoo.hf(family), **TEN_STEPS, lora__enable=False, optim__lr=1e-3
    )
    run(config)
    model = tiny.load_hf(zoo.hf(family))
    torch.testing.assert_close(
        metric(tmp_path / "run"),
        [loss for loss, _ in reference_steps(model, config)],
        atol=1e-5,
        rtol=0,
    )
    assert_logits(their_logits(tiny.load_hf(newest(tmp_path / "run") / "hf")), their_logits(model))


@pytest.mark.parametrize("dora", [False, True])
def test_dropout_matches_peft_under_the_same_mask(dora):
    from model.layers.adapter import Adapter
    from model.layers.quantize import Weight

    base, x = torch.nn.Sequential(torch.nn.Linear(8, 6, bias=False)), torch.randn(5, 8)
    theirs = peft.get_peft_model(
        base,
        peft.LoraConfig(
            r=2,
            lora_alpha=3,
            lora_dropout=0.4,
            use_dora=dora,
            target_modules=["0"],
            init_lora_weights=False,
        ),
    ).train()
    ours = Adapter(8, 6, LoraArgs(2, 1.5, 0.4, dora))
    for mine, other in zip(
        ours.parameters(), (p for p in theirs.parameters() if p.requires_grad), strict=True
    ):
        mine.data = other.data = other.data + 0.3
    outputs = []
    weight = Weight(base[0].weight)
    for module in (ours, theirs):
        torch.manual_seed(0)
        out = ours.update(weight, x.dtype).linear(x, weight) if module is ours else theirs(x)
        outputs.append(
            [
                out,
                *torch.autograd.grad(
                    out.square().sum(), [p for p in module.parameters() if p.requires_grad]
                ),
            ]
        )
    torch.testing.assert_close(*outputs)


@pytest.mark.parametrize("name", ["onecycle", "cosine", "linear", "constant"])
@pytest.mark.parametrize("steps", [1, 2, 20, 100])
@pytest.mark.parametrize("pct_start", [0, 0.05, 0.5, 1])
def test_schedules_work_for_any_length(name, steps, pct_start):
    rates = [
        schedule(OptimConfig(1.0, 0, pct_start, name), step, steps)[0]
        for step in range(1, steps + 1)
    ]
    peak = rates.index(max(rates))
    assert rates[: peak + 1] == sorted(rates[: peak + 1]) and rates[peak:] == sorted(
        rates[peak:], reverse=True
    )
    assert (
        min(rates) > 0
        and (0.5 if steps == 2 else 0.99) <= rates[peak] <= 1
        and abs(peak - pct_start * steps) <= 1
    )


@pytest.mark.parametrize("name", ["cosine", "linear", "constant"])
def test_schedules_decay_as_transformers_does(name):
    from transformers import get_scheduler

    theirs = get_scheduler(name, torch.optim.SGD([torch.zeros(1)], 1.0), 10, 100).lr_lambdas[0]
    assert [
        schedule(OptimConfig(1.0, 0, 0.1, name), n + 1, 100)[0] for n in range(10, 100)
    ] == pytest.approx([theirs(n) for n in range(10, 100)])


@pytest.mark.parametrize("pct_start", [0, 0.05, 0.3, 0.5, 0.9])
def test_a_run_of_two_steps_learns_in_its_second(pct_start):
    assert schedule(OptimConfig(1.0, 0, pct_start), 2, 2)[0] > 0.2


@pytest.mark.parametrize("steps", [3, 6, 100])
def test_longer_runs_keep_pytorchs_cycle(steps):
    optimizer = torch.optim.AdamW([torch.zeros(1)])
    theirs = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1.0, steps, pct_start=0.05)
    for step in range(1, steps + 1):
        assert schedule(OptimConfig(1.0), step, steps)[0] == pytest.approx(theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()


def test_epochs_metrics_and_the_run_folder(zoo, tmp_path):
    run_dir = run(
        zoo.config(
            tmp_path / "run",
            num_epochs=2,
            num_microbatches=7,
            eval_freq=4,
            ckpt_freq=2,
            num_ckpt_keep=2,
        )
    )
    assert metric(run_dir, "epoch")[-1] == 2
    stats = json.loads((run_dir / "run.json").read_text())["data"]
    assert sum(metric(run_dir, "target_tokens")) == 2 * stats["sources"][0]["targets"]
    assert metric(run_dir, "step", "eval") == sorted({*range(0, stats["steps"], 4), stats["steps"]})
    assert metric(run_dir, "perplexity", "eval") == pytest.approx(
        [math.exp(x) for x in metric(run_dir, "eval_loss", "eval")]
    )
    for key in (
        "lr",
        "percent_done",
        "peak_allocated_mem",
        "allocated_mem",
        "wps",
        "avg_wps",
        "eta_in_seconds",
        "at",
        "step_seconds",
    ):
        assert metric(run_dir, key)[0]
    assert sum(metric(run_dir, "computed_tokens")) < 0.9 * sum(metric(run_dir, "tokens"))
    assert len(list((run_dir / "checkpoints").iterdir())) == 2


@pytest.mark.slow
def test_one_row_on_four_ranks(zoo, tmp_path):
    row = tiny.write_jsonl(tmp_path / "row.jsonl", tiny.chats(1))
    configs = {
        ranks: [
            zoo.config(
                tmp_path / f"{ranks}-{n}",
                zoo.hf("mixtral"),
                data={"instruct_data": row, "eval_instruct_data": row},
                **length,
            )
            for n, length in enumerate(({"num_epochs": 1}, {"max_steps": 2}))
        ]
        for ranks in (1, 4)
    }
    for ranks, cases in configs.items():
        run_cases(ranks, cases)
    assert_same_run(tmp_path / "4-0", tmp_path / "1-0")
    assert metric(tmp_path / "4-1") == pytest.approx(metric(tmp_path / "1-1"), abs=1e-5)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bit_arithmetic_follows_fp32(zoo, tmp_path, dtype):
    for name in (dtype, "float32"):
        run(zoo.config(tmp_path / name, dtype=name, max_steps=6, lora__train_embeddings=True))
    assert metric(tmp_path / dtype) == pytest.approx(metric(tmp_path / "float32"), abs=0.03)
    assert metric(tmp_path / dtype, "grad_norm") == pytest.approx(
        metric(tmp_path / "float32", "grad_norm"), rel=0.05
    )


def test_an_fp16_overflow_skips_the_step_and_lowers_the_scale(zoo, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("finetune.engine.optimizer.FIRST_LOSS_SCALE", 2.0**24)
    run_dir = run(zoo.config(tmp_path / "run", dtype="float16", max_steps=12))
    skipped = metric(run_dir, "grad_norm").count(None)
    assert (
        0 < skipped < 12
        and metric(run_dir, "updates")[-1] == 12 - skipped
        and metric(run_dir, "loss_scale")[-1] == 2 ** (24 - skipped)
    )
    assert f"{skipped} of 12 steps overflowed float16" in capsys.readouterr().err


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.slow
def test_static_shapes_give_every_step_the_same_operators(zoo, tmp_path, family):
    """On two FSDP ranks, with the optimizer that compilers get, as on the native Neuron stack."""
    run_cases(
        2,
        [
            zoo.config(
                tmp_path / "static",
                zoo.hf(family),
                static_shapes=True,
                max_steps=4,
                num_microbatches=2,
                watch_shapes=True,
            )
        ],
    )
    run_cases(1, [zoo.config(tmp_path / "plain", zoo.hf(family), max_steps=4, num_microbatches=4)])
    for rank in range(2):
        steps = json.loads((tmp_path / f"static.rank{rank}").read_text())["operators"]
        assert steps[1] == steps[2] == steps[3] and len(steps[1]) > 500
        assert not [
            entry
            for entry in steps[1]
            if re.search("_local_scalar_dense|nonzero|masked_select|bincount", entry[0])
        ]
    assert len(set(metric(tmp_path / "static", "tokens"))) > 1
    assert_same_run(tmp_path / "static", tmp_path / "plain")


def test_a_step_reads_no_value_from_the_device(zoo, tmp_path, monkeypatch):
    operators, train = Operators(), Stepper.train

    def watched(stepper, step):
        with operators:
            return train(stepper, step)

    monkeypatch.setattr(Stepper, "train", watched)
    run(zoo.config(tmp_path / "run", num_microbatches=2))
    assert len(operators.seen) > 500 and not [
        entry for entry in operators.seen if "_local_scalar_dense" in entry[0]
    ]


@pytest.mark.parametrize("quantize", ["int8", "nf4"])
def test_quantised_runs_count_merge_and_export(zoo, tmp_path, capsys, quantize):
    from tests.support.reference import their_eval_loss
    from utils import export

    for name, kind in (("plain", None), ("run", quantize)):
        run(zoo.config(tmp_path / name, quantize=kind))
    assert len(set(re.findall(r"[\d,]+ trainable of [\d,]+", capsys.readouterr().out))) == 1
    assert 1e-6 < abs(metric(tmp_path / "run")[0] - metric(tmp_path / "plain")[0]) < 0.1
    export.main(
        ["--checkpoint", str(tmp_path / "run"), "--format", "hf", "--out", str(tmp_path / "out")]
    )
    loss = their_eval_loss(tiny.load_hf(tmp_path / "out"), zoo.eval, tiny.tokenizer())
    assert loss == pytest.approx(metric(tmp_path / "run", "eval_loss", "eval")[-1], abs=1e-5)


@pytest.mark.parametrize(
    "family, keys",
    [
        ("llama", {"lora__train_embeddings": True}),
        ("llama3", {"lora__train_embeddings": True}),
        ("gemma2", {"lora__train_embeddings": True}),
        ("llama-biased", {"lora__dora": True}),
        ("falcon-40b", {"lora__dora": True, "lora__targets": ["wq", "wv", "w1"]}),
        ("llama", {"lora__alpha": 3, "lora__rslora": True}),
        ("llama", {"save_adapters": False}),
    ],
)
def test_each_kind_of_adapter_saves_and_merges(zoo, tmp_path, family, keys):
    from tests.support.reference import their_eval_loss
    from utils import merge_lora

    folder = zoo.hf(family)
    run_dir = run(zoo.config(tmp_path / "run", folder, **keys))
    saved = newest(run_dir) / ("hf" if "save_adapters" in keys else "peft")
    served = (
        tiny.load_hf(saved)
        if saved.name == "hf"
        else peft.PeftModel.from_pretrained(tiny.load_hf(folder), saved)
    )
    merge_lora.main(
        [
            "--initial_model_ckpt",
            str(folder),
            "--lora_ckpt",
            str(saved),
            "--dump_ckpt",
            str(tmp_path / "out"),
        ]
    )
    for model in (served, tiny.load_hf(tmp_path / "out")):
        assert their_eval_loss(model, zoo.eval, tiny.tokenizer()) == pytest.approx(
            metric(run_dir, "eval_loss", "eval")[-1], abs=1e-5
        )
        assert_logits(their_logits(model), our_logits(None, run_dir))


def test_a_mistral_finetune_config_runs_unchanged(zoo, tmp_path, capsys):
    from finetune.train import main

    native, _ = zoo.mistral()
    shutil.copytree(native, tmp_path / "model")
    (tmp_path / "7B.yaml").write_text(
        f'data:\n  instruct_data: "{zoo.train}:5."\n  data: ""\n'
        f'  eval_instruct_data: "{zoo.eval}"\n'
        f'model_id_or_path: "{tmp_path}/model"\nlora:\n  rank: 64\n'
        "seq_len: 128\nbatch_size: 1\nmax_steps: 20\n"
        "optim:\n  lr: 6.e-5\n  weight_decay: 0.1\n  pct_start: 0.05\n"
        "seed: 0\nlog_freq: 1\neval_freq: 100\nno_eval: False\n"
        f'ckpt_freq: 100\nsave_adapters: True\nrun_dir: "{tmp_path}/run"\nworld_size: 8\n'
        'wandb:\n  project: ""\n  run_name: ""\n  key: ""\n  offline: False\n'
    )
    assert main([str(tmp_path / "7B.yaml")]) == 0
    saved = tmp_path / "run/checkpoints/checkpoint_000020/consolidated"
    assert sorted(path.name for path in saved.iterdir()) == [
        "lora.safetensors",
        "params.json",
        "tokenizer.model.v3",
    ]
    assert json.loads((saved / "params.json").read_text())["lora"] == {
        "enable": True,
        "rank": 64,
        "dropout": 0.0,
        "scaling": 2.0,
    }
    assert load_file(saved / "lora.safetensors")["layers.0.attention.wq.lora_A.weight"].shape == (
        64,
        64,
    )
    assert (
        main([str(tmp_path / "run/args.yaml")]) == 0
        and "already finished" in capsys.readouterr().out
    )


@pytest.mark.parametrize(
    "fault, message",
    [
        ("model path", "nowhere does not exist"),
        ("data path", "nowhere does not exist"),
        ("cut off", "cut off or damaged"),
        ("broken line", "a.jsonl, line 3: the record is not valid JSON"),
        ("no targets", "no target tokens.*seq_len"),
        ("too long", "line 1: it has 22 tokens, and seq_len is 4"),
    ],
)
def test_bad_input_leaves_nothing_behind(zoo, tmp_path, fault, message):
    model = shutil.copytree(zoo.hf(), tmp_path / "model")
    data = tiny.write_jsonl(tmp_path / "a.jsonl", tiny.chats(2))
    config = zoo.config(tmp_path / "run", model, data__instruct_data=data)
    if fault == "cut off":
        (model / "model.safetensors").write_bytes((model / "model.safetensors").read_bytes()[:-9])
    with open(data, "a") as file:
        file.write("{" * (fault == "broken line"))
    config |= {
        "model path": {"model_id_or_path": str(tmp_path / "nowhere")},
        "no targets": {"seq_len": 4},
        "too long": {"seq_len": 4},
    }.get(fault, {})
    config["data"]["too_long"] = "truncate" if fault == "no targets" else "stop"
    config["data"]["data"] = str(tmp_path / "nowhere") if fault == "data path" else ""
    with pytest.raises(UserError, match=message):
        run(config)
    assert_never_began(tmp_path / "run")


def test_skipped_records_are_listed(zoo, tmp_path, capsys):
    data = tiny.write_jsonl(tmp_path / "a.jsonl", [*tiny.chats(2), {"text": ""}])
    run(zoo.config(tmp_path / "run", data__instruct_data=data, data__on_error="skip"))
    assert "a.jsonl, line 3: the text is empty" in capsys.readouterr().err
