"""A run that the released commit began keeps its pieces, its split and its order."""

import json
import random
import shutil
import sys

import pytest

from tests.support import tiny
from tests.support.launch import ROOT, assert_same_tensors, execute, metric, run, weights

pytestmark = pytest.mark.slow

RELEASED = "769d528"
CASES = ("long-text", "eval-fraction", "many-epochs")


def config_of(zoo, root, run_name, name):
    keys = {
        "long-text": {"model": zoo.mistral()[0], "seq_len": 24, "max_steps": 8},
        "eval-fraction": {"seq_len": 48, "max_steps": 8, "data__eval_fraction": 0.25},
        "many-epochs": {"seq_len": 48, "num_epochs": 70},
    }
    data = {"instruct_data": str(root / f"{name}.jsonl")}
    return zoo.config(root / run_name, data=data, no_eval=None, **keys[name])


def write_data(root):
    rng = random.Random(0)
    texts = [{"text": tiny.sentence(rng, 60, 60)} for _ in range(6)]
    tiny.write_jsonl(root / "long-text.jsonl", texts)
    tiny.write_jsonl(root / "eval-fraction.jsonl", texts + tiny.chats(8))
    tiny.write_jsonl(root / "many-epochs.jsonl", tiny.chats(3))


@pytest.fixture(scope="module")
def released(zoo, tmp_path_factory):
    """Each case twice, by the released code: whole, and stopped after three steps."""
    root = tmp_path_factory.mktemp("released")
    archive = ["git", "archive", "--output", root / "code.tar", RELEASED]
    if not shutil.which("git") or execute(archive, check=False, cwd=ROOT).returncode:
        pytest.skip("needs the repository's history")
    shutil.unpack_archive(root / "code.tar", root / "code")
    write_data(root)
    cases = []
    for name in CASES:
        cases.append(config_of(zoo, root, f"{name}-whole", name) | {"quiet": True})
        cases.append(config_of(zoo, root, name, name) | {"quiet": True, "stop_after": 3})
    (root / "cases.json").write_text(json.dumps(cases))
    execute([sys.executable, "-m", "tests.worker", root / "cases.json"], cwd=root / "code")
    return root


@pytest.mark.parametrize("name", CASES)
def test_it_resumes_to_its_own_result(zoo, released, name):
    run_dir, whole = released / name, released / f"{name}-whole"
    assert metric(run_dir, "step") == [1, 2, 3] and len(metric(whole, "step")) > 3
    run(config_of(zoo, released, name, name))
    assert metric(run_dir, "loss") == pytest.approx(metric(whole, "loss"), rel=1e-5)
    if name == "eval-fraction":
        evaluated = metric(whole, "eval_loss", "eval")
        assert metric(run_dir, "eval_loss", "eval") == pytest.approx(evaluated, rel=1e-5)
    assert_same_tensors(weights(run_dir), weights(whole), 1e-5)
