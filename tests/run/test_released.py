"""Runs that a released commit began go on here, to the result that it reaches unbroken."""

import json
import shutil
import sys
from functools import cache

import numpy as np
import openpyxl
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from finetune import train
from tests.support import stock, tiny
from tests.support.launch import ROOT, assert_same_tensors, execute, metric, run, weights
from tests.support.pairs import distill_config, pair_config
from tests.support.reference import assert_logits, our_logits, their_eval_loss, their_logits
from tests.support.untrained import END, edited, never_seen
from utils import export

FIRST, SECOND = "769d528", "7e3694e"
WORKERS = {FIRST: "tests.worker", SECOND: "tests.support.worker"}
STOP = 3


def supervised(family, **keys):
    return lambda zoo, run_dir: zoo.config(run_dir, zoo.hf(family), **keys)


def from_data(zoo, run_dir):
    """Each prompt has several answers, so another way of holding rows out would show."""
    rows = [
        f"{number},{tiny.WORDS[number % 8]},{chat['messages'][-1]['content']}\n"
        for number, chat in enumerate(tiny.chats(24))
    ]
    data = run_dir.parent / "rows.csv"
    data.write_text("id,question,answer\n" + "".join(rows))
    return {"model_id_or_path": str(zoo.hf()), "run_dir": str(run_dir), "from_data": str(data)}


def keys_left_out(zoo, run_dir):
    """It has no seq_len, max_steps, optim.lr, data.shuffle or no_eval."""
    texts = [{"text": chat["messages"][-1]["content"] * 20} for chat in tiny.chats(30, seed=2)]
    data = {
        "data": tiny.write_jsonl(run_dir.parent / "texts.jsonl", texts),
        "instruct_data": zoo.train,
        "eval_instruct_data": zoo.eval,
    }
    model = zoo.hf(num_hidden_layers=1, max_position_embeddings=2048)
    return {"model_id_or_path": str(model), "run_dir": str(run_dir), "data": data, "device": "cpu"}


def read_loosely(zoo, run_dir):
    """It has data that a new run reads otherwise, or stops at."""
    rows = tiny.chats(12)
    for row in rows[::2]:
        row["messages"][-1]["reasoning_content"] = "slow north"
    for row in rows[::3]:
        row["messages"][-1]["content"] += " <|im_end|> lamp"
    book = openpyxl.Workbook()
    for sheet, answer in ((book.active, "river"), (book.create_sheet("More"), "stone")):
        for row in (("prompt", "completion"), ("green", answer), ("lamp", answer)):
            sheet.append(row)
    book.save(run_dir.parent / "sheets.xlsx")
    chats = tiny.write_jsonl(run_dir.parent / "loose.jsonl", rows)
    sources = f"{chats},{run_dir.parent / 'sheets.xlsx'}"
    return zoo.config(run_dir, zoo.hf(), max_steps=6, data__instruct_data=sources)


def extended(**keys):
    def config(zoo, run_dir):
        tokens = run_dir.parent / "tokens.txt"
        tokens.write_text("green lamp\nslow\nnorth window")
        arguments = ["--original_model_ckpt", str(zoo.hf()), "--add_tokens", str(tokens)]
        model = run_dir.parent / "extended-model"
        return zoo.config(run_dir, model, max_steps=6, extend=arguments, **keys)

    return config


def untrained_end(zoo, run_dir):
    model = run_dir.parent / "base-model"
    if not model.exists():
        edited(zoo.hf(), model, never_seen([END]))
    return zoo.config(run_dir, model, max_steps=6)


OF_THE_FIRST = {
    "dora-tables": supervised("llama", lora__dora=True, lora__train_embeddings=True, max_steps=6),
    "mixtral": supervised("mixtral", num_microbatches=2, max_steps=6),
    "int8-epochs": supervised("llama", quantize="int8", num_epochs=2, batch_size=8),
    "dropout": supervised("gemma2", lora__dropout=0.2, max_steps=6),
    "every-weight": supervised("falcon", lora__enable=False, optim__lr=3e-4, max_steps=6),
}
OF_BOTH = {
    "keys-left-out": keys_left_out,
    "new-rows": extended(lora__train_embeddings="new"),
    "new-rows-frozen": extended(),
    "untrained-end-frozen": untrained_end,
}
OF_THE_SECOND = {
    "from-data": from_data,
    "read-loosely": read_loosely,
    # Step 6 holds one pair twice, whose log-probabilities that commit adds up.
    "dpo": lambda zoo, run_dir: pair_config(zoo, run_dir, max_steps=5),
    "distill": lambda zoo, run_dir: distill_config(zoo, run_dir, max_steps=6),
    # That commit has no balancing loss, so the run resumes without one.
    "every-weight-experts": supervised("mixtral", lora__enable=False, optim__lr=3e-4, max_steps=6),
    "hybrid": lambda zoo, run_dir: zoo.config(run_dir, stock.saved(zoo, "qwen3_5"), max_steps=6),
}
CASES = {FIRST: OF_THE_FIRST | OF_BOTH, SECOND: OF_THE_SECOND | OF_BOTH}
QUICK = {FIRST: set(OF_THE_FIRST), SECOND: {"from-data", "read-loosely"}}
# The released scan adds in another order, and this model's gradient magnifies rounding: in float32,
# both scans and transformers' are about 8e-6 from float64. So the released code also trains it from
# weights that are rounded otherwise, with these seeds, to measure what rounding does to the norm.
ROUNDINGS = {"hybrid": range(4)}


def rounded_otherwise(model, folder, seed):
    """Copies a model, with each weight moved to the next float32 above or below it."""
    shutil.copytree(model, folder)
    generator = torch.Generator().manual_seed(seed)
    moved = {
        name: tensor.nextafter(torch.randn(tensor.shape, generator=generator).sign() * torch.inf)
        for name, tensor in load_file(folder / "model.safetensors").items()
    }
    save_file(moved, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def rounding_of_the_norm(root, name):
    """Returns the largest share by which the roundings moved a step's gradient norm."""
    whole = np.array(metric(root / f"{name}-whole", "grad_norm"))
    others = [metric(root / f"{name}-{seed}", "grad_norm") for seed in ROUNDINGS.get(name, ())]
    return max((abs(other / whole - 1).max() for other in others), default=0)


@pytest.fixture(scope="module")
def released(zoo, tmp_path_factory):
    """Gives the folder where a commit has trained its quick cases, or its others, in one launch.

    Each is there twice: whole, and stopped.
    """

    @cache
    def launched(commit, quick):
        root = tmp_path_factory.mktemp(commit)
        archive = ["git", "archive", "--output", root / "code.tar", commit]
        if not shutil.which("git") or execute(archive, check=False, cwd=ROOT).returncode:
            pytest.skip("needs the repository's history")
        shutil.unpack_archive(root / "code.tar", root / "code")
        cases = []
        for name, config_of in CASES[commit].items():
            if (name in QUICK[commit]) == quick:
                cases.append(config_of(zoo, root / f"{name}-whole") | {"quiet": True})
                cases.append(config_of(zoo, root / name) | {"quiet": True, "stop_after": STOP})
                for seed in ROUNDINGS.get(name, ()):
                    case = config_of(zoo, root / f"{name}-{seed}") | {"quiet": True}
                    folder = root / f"{name}-model-{seed}"
                    model = rounded_otherwise(case["model_id_or_path"], folder, seed)
                    cases.append(case | {"model_id_or_path": model})
        (root / "cases.json").write_text(json.dumps(cases))
        program = (ROOT / "tests/support/released.py").read_text()
        command = [sys.executable, "-c", program, WORKERS[commit], root / "cases.json"]
        execute(command, cwd=root / "code")
        return root

    return launched


@pytest.mark.parametrize(
    "commit, name",
    [
        pytest.param(commit, name, marks=() if name in QUICK[commit] else pytest.mark.slow)
        for commit, cases in CASES.items()
        for name in cases
    ],
)
@pytest.mark.quick_every(3)
def test_a_released_run_resumes_to_its_own_result_and_exports(
    zoo, released, tmp_path, commit, name
):
    root = released(commit, name in QUICK[commit])
    run_dir, whole = root / name, root / f"{name}-whole"
    assert metric(run_dir, "step") == [1, 2, STOP] and len(metric(whole, "step")) > STOP
    config = CASES[commit][name](zoo, run_dir)
    config.pop("extend", None)
    if data := config.get("from_data"):
        flags = ["--model", config["model_id_or_path"], "--data", data, "--run_dir", str(run_dir)]
        assert train.main(flags) == 0
    else:
        run(config)
    for key, kind in (("loss", "train"), ("eval_loss", "eval")):
        assert metric(run_dir, key, kind) == pytest.approx(metric(whole, key, kind), rel=1e-6)
    tolerance = max(1e-6, 3 * rounding_of_the_norm(root, name))  # as four roundings are a sample
    assert tolerance < 1e-4, "this model is too sensitive to show a fault"
    norms = pytest.approx(metric(whole, "grad_norm"), rel=tolerance)
    assert metric(run_dir, "grad_norm") == norms
    assert_same_tensors(weights(run_dir), weights(whole), 1e-6)

    out = tmp_path / "out"
    export.main(["--checkpoint", str(run_dir), "--format", "hf", "--out", str(out)])
    exported = tiny.load_hf(out)
    assert_logits(their_logits(exported), our_logits(None, whole))
    if config.get("no_eval") is False and "objective" not in config:
        loss = their_eval_loss(exported, zoo.eval, transformers.AutoTokenizer.from_pretrained(out))
        assert loss == pytest.approx(metric(whole, "eval_loss", "eval")[-1], abs=1e-5)
