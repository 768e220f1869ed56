"""Ranks split the experts of a saved model that is too large to stay gathered."""

import json
import runpy
import sys
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

from finetune import api
from finetune.backends.cpu import CpuRuntime
from finetune.inference import saved_model
from finetune.io.files import read_json
from tests.support import stock
from tests.support.launch import assert_same_run, execute, run, run_cases, torchrun
from utils import generate

PROMPTS = ["--prompt", "green lamp", "--prompt", "slow", "--compare", "--max_tokens", "5"]


def on_two_ranks(room, module, *arguments):
    """Runs a command where so many bytes may stay gathered. Returns its output, and its layouts."""
    result = execute([*torchrun(2), "-m", __name__, room, module, *arguments])
    layouts = [line for line in result.stderr.splitlines() if line.startswith("expert:")]
    return result, layouts


@pytest.fixture(scope="module")
def tuned(zoo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts") / "run"
    model = stock.saved(zoo, "gpt_oss")
    return run(zoo.config(folder, model, lora__targets="all-linear", optim__lr=2e-2))


@pytest.fixture(scope="module")
def on_one_expert(zoo, tmp_path_factory):
    """Returns an adapter that the native backbone can't stack."""
    folder = tmp_path_factory.mktemp("one-expert")
    module = "base_model.model.model.layers.0.block_sparse_moe.experts.1.w2"
    shapes = {"A": (2, 128), "B": (64, 2)}
    tensors = {f"{module}.lora_{part}.weight": torch.randn(size) for part, size in shapes.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "base_model_name_or_path": str(zoo.hf("mixtral"))}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def assert_generates_as_one_process(checkpoint, room, layout, capsys):
    arguments = ["--checkpoint", str(checkpoint), *PROMPTS]
    capsys.readouterr()
    generate.main(arguments)
    alone = [line for line in capsys.readouterr().out.splitlines() if line]
    result, layouts = on_two_ranks(room, "utils.generate", *arguments)
    assert layouts == [layout]
    lines = [line for line in result.stdout.splitlines() if line and "differ in their" not in line]
    assert lines == alone and sum(line.startswith("tuned: ") for line in alone) == 2
    return result


def test_generate_splits_the_experts_and_keeps_the_rest_gathered(tuned, capsys):
    assert_generates_as_one_process(tuned, 400_000, "expert: 2, gathered: True", capsys)


@pytest.mark.slow
def test_a_model_that_fits_keeps_all_its_experts_gathered(tuned, capsys):
    assert_generates_as_one_process(tuned, 2**24, "expert: 1, gathered: True", capsys)


@pytest.mark.slow
def test_adapters_on_some_experts_fall_back_to_fsdp(on_one_expert, capsys):
    result = assert_generates_as_one_process(on_one_expert, 0, "expert: 1, gathered: False", capsys)
    assert "differ in their adapters" in result.stdout + result.stderr


@pytest.mark.slow
def test_evaluate_splits_the_experts_and_shards_the_rest(zoo, tuned, tmp_path):
    alone = api.evaluate(tuned, zoo.eval, max_tokens=4, out=tmp_path / "alone.json")
    arguments = ["--checkpoint", tuned, "--data", zoo.eval, "--max_tokens", "4"]
    _, layouts = on_two_ranks(0, "utils.evaluate", *arguments, "--out", tmp_path / "two.json")
    assert set(layouts) == {"expert: 2, gathered: False"}
    want, got = (_figures(each) for each in (alone, read_json(tmp_path / "two.json")))
    assert got == pytest.approx(want, abs=1e-4) and any("loss" in key for key in want)
    answers = [(tmp_path / f"{name}.answers.jsonl").read_text() for name in ("alone", "two")]
    assert answers[0] and answers[0] == answers[1]


def _figures(results, path=""):
    """Returns every fraction in nested results, by its path."""
    if isinstance(results, float):
        return {path: results}
    items = results.items() if isinstance(results, dict) else ()
    items = enumerate(results) if isinstance(results, list) else items
    return {k: v for key, each in items for k, v in _figures(each, f"{path}/{key}").items()}


@pytest.mark.slow
def test_a_teacher_splits_its_experts_if_it_can(zoo, tuned, on_one_expert, tmp_path):
    def configs(ranks):
        shared = {"objective__kind": "distill", "max_steps": 2, "num_microbatches": 2 // ranks}
        dense = zoo.config(tmp_path / f"dense{ranks}", objective__teacher=str(tuned), **shared)
        keys = {"objective__teacher": str(on_one_expert), "parallel__expert": ranks}
        return [dense, zoo.config(tmp_path / f"moe{ranks}", zoo.hf("mixtral"), **keys, **shared)]

    (tmp_path / "cases.json").write_text(json.dumps(configs(2)))
    _, layouts = on_two_ranks(0, "tests.support.shortcuts", tmp_path / "cases.json")
    assert layouts == ["expert: 2, gathered: False", "expert: 1, gathered: False"]
    run_cases(1, configs(1))
    for name in ("dense", "moe"):
        assert_same_run(tmp_path / f"{name}2", tmp_path / f"{name}1")


def _run_command():
    _, room, module, *arguments = sys.argv
    build = saved_model.build_engine

    def reporting(blueprint, runtime, settings):
        if runtime.rank == 0:
            expert, gathered = settings.layout.expert, settings.keep_gathered
            print(f"\nexpert: {expert}, gathered: {gathered}", file=sys.stderr, flush=True)
        return build(blueprint, runtime, settings)

    capacity = 2**32
    with (
        mock.patch.object(CpuRuntime, "capacity", lambda _: capacity),
        mock.patch.object(saved_model, "GATHERED_SHARE", int(room) / capacity),
        mock.patch("finetune.planning.planner.GATHERED_SHARE", int(room) / capacity),
        mock.patch.object(saved_model, "build_engine", reporting),
        mock.patch.object(sys, "argv", [module, *arguments]),
    ):
        runpy.run_module(module, run_name="__main__")


if __name__ == "__main__":
    _run_command()
