"""Runs that the released commit began go on here, to the result that it reaches unbroken."""

import json
import shutil
import sys

import pytest

from tests.support import tiny
from tests.support.launch import ROOT, assert_same_tensors, execute, metric, run, weights
from tests.support.reference import their_eval_loss
from utils import export

RELEASED = "769d528"
CASES = {
    "dora-tables": ("llama", {"lora__dora": True, "lora__train_embeddings": True, "max_steps": 6}),
    "mixtral": ("mixtral", {"num_microbatches": 2, "max_steps": 6}),
    "int8-epochs": ("llama", {"quantize": "int8", "num_epochs": 2, "batch_size": 8}),
    "dropout": ("gemma2", {"lora__dropout": 0.2, "max_steps": 6}),
    "every-weight": ("falcon", {"lora__enable": False, "optim__lr": 3e-4, "max_steps": 6}),
}


def config_of(zoo, run_dir, name):
    family, keys = CASES[name]
    return zoo.config(run_dir, zoo.hf(family), **keys)


@pytest.fixture(scope="module")
def released(zoo, tmp_path_factory):
    """Each case twice, by the released code: whole, and stopped after three steps."""
    root = tmp_path_factory.mktemp("released")
    archive = ["git", "archive", "--output", root / "code.tar", RELEASED]
    if not shutil.which("git") or execute(archive, check=False, cwd=ROOT).returncode:
        pytest.skip("needs the repository's history")
    shutil.unpack_archive(root / "code.tar", root / "code")
    cases = []
    for name in CASES:
        cases.append(config_of(zoo, root / f"{name}-whole", name) | {"quiet": True})
        cases.append(config_of(zoo, root / name, name) | {"quiet": True, "stop_after": 3})
    (root / "cases.json").write_text(json.dumps(cases))
    execute([sys.executable, "-m", "tests.worker", root / "cases.json"], cwd=root / "code")
    return root


@pytest.mark.parametrize("name", CASES)
def test_a_released_run_resumes_to_its_own_result_and_exports(zoo, released, tmp_path, name):
    run_dir, whole = released / name, released / f"{name}-whole"
    assert metric(run_dir, "step") == [1, 2, 3] and len(metric(whole, "step")) > 3
    run(config_of(zoo, run_dir, name))
    for key, kind in (("loss", "train"), ("grad_norm", "train"), ("eval_loss", "eval")):
        assert metric(run_dir, key, kind) == pytest.approx(metric(whole, key, kind), rel=1e-6)
    assert_same_tensors(weights(run_dir), weights(whole), 1e-6)

    export.main(["--checkpoint", str(run_dir), "--format", "hf", "--out", str(tmp_path / "out")])
    loss = their_eval_loss(tiny.load_hf(tmp_path / "out"), zoo.eval, tiny.tokenizer())
    assert loss == pytest.approx(metric(whole, "eval_loss", "eval")[-1], abs=1e-5)
