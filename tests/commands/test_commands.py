"""verify, generate and plan; the real SmolLM2; and the installed package."""

import io
import json
import re
import shutil
import sys
import sysconfig

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from finetune.generation import pick
from finetune.hub import locate
from tests import tiny
from tests.launch import ROOT, config_file, execute, metric, newest, run, torchrun
from tests.weights.test_families import their_eval_loss
from utils import export, generate, plan, verify
from utils.cli import COMMANDS


@pytest.mark.slow
def test_verify_passes_on_smollm2_and_fails_with_two_norms_swapped(tmp_path, capsys):
    assert verify.main(["--model", tiny.SMOLLM, "--batches", "3"]) == 0
    assert len(re.findall(r"largest \S+ mean \S+  loss error \S+  ok", capsys.readouterr().out)) == 3
    copy = shutil.copytree(locate(tiny.SMOLLM).folder, tmp_path / "copy")
    tensors = load_file(copy / "model.safetensors")
    first, second = (f"model.layers.{layer}.input_layernorm.weight" for layer in (11, 12))
    save_file(tensors | {first: tensors[second], second: tensors[first]}, copy / "model.safetensors")
    assert verify.main(["--model", str(copy), "--baseline", tiny.SMOLLM, "--batches", "2"]) == 1


def test_smollm2_loss_and_greedy_answer_match_transformers(zoo, tmp_path, capsys):
    data = tiny.write_jsonl(tmp_path / "a.jsonl", tiny.chats(3))
    question = "Why is the sky blue?"
    config = zoo.config(
        tmp_path / "run",
        tiny.SMOLLM,
        data={"instruct_data": data, "eval_instruct_data": data},
        max_steps=1,
        seq_len=256,
    )
    run_dir = run(config | {"sample_prompts": [question], "sample_max_tokens": 8})
    model, tokenizer = tiny.load_hf(tiny.SMOLLM), transformers.AutoTokenizer.from_pretrained(tiny.SMOLLM)
    loss = their_eval_loss(model, data, tokenizer)
    assert metric(run_dir, "eval_loss", "eval")[0] == pytest.approx(loss, abs=1e-4) == metric(run_dir)[0]

    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )
    want = model.generate(**inputs, max_new_tokens=32, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    assert metric(run_dir, "answer", "samples")[0] == tokenizer.decode(want[:8])
    capsys.readouterr()
    generate.main(["--model", tiny.SMOLLM, "--prompt", question, "--max_tokens", "32"])
    assert capsys.readouterr().out == tokenizer.decode(want, skip_special_tokens=True) + "\n"


@pytest.mark.parametrize("kind", ["hf", "mistral", "quantised"])
def test_verify_with_an_adapter_and_against_exports(zoo, tmp_path, kind):
    model = zoo.mistral()[0] if kind == "mistral" else zoo.hf("gemma2")
    run_dir = str(run(zoo.config(tmp_path / "run", model, quantize="int8" if kind == "quantised" else None)))
    source = ["--checkpoint", run_dir, "--data", zoo.eval, "--batches", "2"]
    for dtype in ("float32", "bfloat16"):
        export.main(["--checkpoint", run_dir, "--format", "hf", "--out", str(tmp_path / dtype), "--dtype", dtype])
        assert verify.main([*source, "--baseline", str(tmp_path / dtype)]) == 0
        assert verify.main([*source, "--dtype", dtype]) == 0
    assert verify.main([*source, "--baseline", str(model)]) == 1
    assert kind != "hf" or verify.main([*source, "--baseline", str(newest(run_dir) / "peft")]) == 0


def test_compare_chat_and_sampling(zoo, tmp_path, capsys, monkeypatch):
    history = tiny.chat("green", "lamp")["messages"] + tiny.chat("slow", "north")["messages"]
    data = tiny.write_jsonl(tmp_path / "a.jsonl", [{"messages": history}, tiny.chat("slow", "bread")])
    run_dir = run(
        zoo.config(tmp_path / "run", data={"instruct_data": data}, no_eval=True, max_steps=60, optim__lr=2e-2)
    )

    def output(*arguments):
        capsys.readouterr()
        generate.main(["--checkpoint", str(run_dir), "--max_tokens", "12", *arguments])
        return capsys.readouterr().out

    assert re.fullmatch(r"> slow\nbase:  (?!bread).*\ntuned: bread\n", output("--prompt", "slow", "--compare"), re.S)
    monkeypatch.setattr("sys.stdin", io.StringIO("green\n\nslow\n"))
    assert output() == "lamp\nnorth\n"
    sampled = [output("--prompt", "a", "--temperature", "2", "--seed", seed) for seed in "112"]
    assert sampled[0] == sampled[1] != sampled[2]


def test_sampling_follows_temperature_and_top_p():
    logits = (torch.tensor([0.1, 0.6, 0.3]).log() * 2).expand(4000, 3)
    counts = torch.tensor(pick(logits, 2.0, 0.8, torch.Generator().manual_seed(0))).bincount(minlength=3) / 4000
    assert counts.tolist() == pytest.approx([0, 2 / 3, 1 / 3], abs=0.03)


def test_plan_needs_only_the_config_and_its_advice_fits(zoo, tmp_path, capsys):
    sizes = dict(
        hidden_size=4096,
        intermediate_size=14336,
        num_hidden_layers=32,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=128256,
    )
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "rope_theta": 5e5, **sizes}))
    path = str(
        config_file(
            zoo.config(tmp_path / "run", tmp_path, device="auto", seq_len=4096, checkpoint=False, lora__rank=16)
        )
    )

    def planned(*arguments):
        status = plan.main([path, *arguments])
        return status, capsys.readouterr().out

    status, out = planned("--memory", "16")
    assert (
        status == 1 and "41,943,040 trainable of 8,072,204,288" in out and re.search(r"frozen weights +14.96 GiB", out)
    )
    assert "checkpoint: true, quantize: nf4" in out
    assert planned("--memory", "16", "--checkpoint", "true", "--quantize", "nf4")[0] == 0
    blocks = [
        int(re.search(r"(\d+) blocks recomputed", planned("--memory", size, "--checkpoint", "auto")[1])[1])
        for size in ("80", "32", "16")
    ]
    assert 0 == blocks[0] < blocks[1] < blocks[2] == 32
    status, out = planned("--memory", "40", "--devices", "8", "--seq_len", "131072", "--checkpoint", "true")
    assert status == 1 and re.search("Recommended layout: .*parallel.(context|tensor)", out)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(name, monkeypatch, capsys):
    from utils import cli

    monkeypatch.setattr(sys, "argv", ["finetune", name, "--help"])
    with pytest.raises(SystemExit) as exit_:
        cli.main()
    assert exit_.value.code == 0 and "usage:" in capsys.readouterr().out


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_installed_copy_trains_and_merges_from_an_empty_folder(zoo, tmp_path, source):
    checkout, venv, work = tmp_path / "checkout", tmp_path / "venv", tmp_path / "work"
    for name in ("finetune", "model", "utils"):
        shutil.copytree(ROOT / name, checkout / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, checkout)
    if source == "git":
        for command in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "Test"],
        ):
            execute(["git", *command], cwd=checkout)
    else:
        execute([sys.executable, "-m", "build", "--wheel"], cwd=checkout)
    execute([sys.executable, "-m", "venv", "--without-pip", venv])
    # The dependencies are borrowed. Their folder's own .pth files, and so the editable checkout, are not.
    (next(venv.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    python, target = (
        venv / "bin/python",
        f"git+{checkout.as_uri()}" if source == "git" else next(checkout.glob("dist/*.whl")),
    )
    execute([python, "-m", "pip", "install", "--no-deps", "--ignore-installed", target], cwd=tmp_path)
    shutil.rmtree(checkout)
    work.mkdir()
    assert str(venv) in execute([python, "-c", "import finetune; print(finetune.__file__)"], cwd=work).stdout
    config = config_file(zoo.config(tmp_path / "run"))
    train = (
        [python, *torchrun(2)[1:], "-m", "finetune.train"] if source == "wheel" else [venv / "bin/finetune", "train"]
    )
    execute([*train, config], cwd=work)
    (work / "utils.py").write_text("raise SystemExit('a user file shadowed the package')")
    execute(
        [
            venv / "bin/finetune",
            "merge-lora",
            "--initial_model_ckpt",
            zoo.hf(),
            "--lora_ckpt",
            tmp_path / "run",
            "--dump_ckpt",
            "merged",
        ],
        cwd=work,
    )
    loss = their_eval_loss(tiny.load_hf(work / "merged"), zoo.eval, tiny.tokenizer())
    assert loss == pytest.approx(metric(tmp_path / "run", "eval_loss", "eval")[-1], abs=1e-5)
