"""Ranks load their experts without any holding a block's, and checkpoints ignore the layout."""

import json
import math
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.distributed.tensor import DTensor

from finetune.backends.cpu import CpuRuntime
from finetune.backends.launch import on_every_rank
from finetune.checkpoint import format
from finetune.engine import loading
from finetune.parallel.layout import Layout
from finetune.weights.opening import open_base
from finetune.weights.tensors import Lazy
from tests.support import stock, tiny
from tests.support.against_peft import load_stock
from tests.support.launch import (
    assert_same_tensors,
    execute,
    metric,
    newest,
    run_cases,
    torchrun,
    train_command,
    weights,
)
from tests.support.pieces import LargestTensor, dora_engine, stacks_of, wide_model
from tests.support.processes import kill_tree, start, wait_for
from tests.support.quantized import write_quantized
from tests.support.reference import their_eval_loss

RANKS = 4


def test_four_ranks_load_and_save_what_one_does_a_piece_at_a_time(zoo, tmp_path):
    # FSDP cuts through these experts, and splits the nine rows of three A matrices unevenly.
    six = wide_model(zoo, "gpt_oss", num_local_experts=6)
    mxfp4, _ = write_quantized(six, tmp_path, "mxfp4")
    native = zoo.hf("mixtral", num_local_experts=6)
    cases = [
        (wide_model(zoo, "deepseek_v3"), {"expert": 4}, "int8"),
        (mxfp4, {"expert": 2}, "int8"),
        (six, {"expert": 2, "replicate": 2}, None),
        (six, {}, "fp8"),
        (native, {"expert": 2}, "int8"),
        (native, {"tensor": 2}, None),
    ]
    result = execute([*torchrun(RANKS), "-m", __name__, json.dumps(cases, default=str)])
    assert result.stdout.count("loaded every case") == RANKS


def _full_parameter(engine, name):
    """Joins the shards with DTensor and an all-gather, and with none of our row arithmetic."""
    part = engine.parameters[name].detach()
    part = part.full_tensor() if isinstance(part, DTensor) else part
    if engine.layout.expert > 1 and engine.fusion.infos[name].of_experts:
        return torch.cat(engine.runtime.from_all_ranks(part)[: engine.layout.expert])
    return part


def _stored_tensors(engine):
    tensors = {}
    for name in engine.parameters:
        full = _full_parameter(engine, name)
        tensors.update(engine.fusion.split(name, full, engine.layout.tensor))
    return tensors


def _check_case(runtime, folder, axes, quantize):
    base = open_base(folder)
    tensors = base.tensors if runtime.rank == 0 else None
    alone = dora_engine(base, runtime, quantize)
    loading.load_base(alone, tensors, seed=3)
    want = _stored_tensors(alone)

    engine = dora_engine(base, runtime, quantize, Layout(RANKS, **axes))
    watch = LargestTensor(ignored=engine.parameters.values())
    with watch, mock.patch.object(loading, "quantize", wraps=loading.quantize) as quantizing:
        loading.load_base(engine, tensors, seed=3)
    assert_same_tensors(_stored_tensors(engine), want, 0)
    (count,) = base.backbone.routed_counts
    if stacks := stacks_of(base):
        one_expert = max(math.prod(base.tensors[name].shape) for name in stacks) // count
        assert watch.numbers <= one_expert * math.ceil(count / engine.layout.shard)
    if quantize:
        sizes = {True: 0, False: 0}
        for info in base.backbone.projections.values():
            sizes[info.of_experts] += math.prod(info.shape) * info.quantizes
        own = sizes[True] // count * math.ceil(count / RANKS)
        assert sum(call.args[1].numel() for call in quantizing.call_args_list) == sizes[False] + own

    generator = torch.Generator().manual_seed(0)
    shapes = engine.blueprint.trainable
    trained = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    # Some readers can make only a whole tensor.
    lazies = {name: replace(Lazy.of(tensor), part=None) for name, tensor in trained.items()}
    loading.load_trained(engine, lazies if runtime.rank == 0 else None)
    assert_same_tensors(_stored_tensors(engine), want | trained, 0)
    saved = dict(engine.full_state_dict(engine.trainable))
    if runtime.rank == 0:
        with torch.no_grad():
            for parameter in engine.trainable.values():
                parameter.zero_()  # as the next step would change them while the copies are written
        assert_same_tensors(saved, trained, 0)


def _check_cases(store):
    runtime = CpuRuntime(store)
    for case in json.loads(sys.argv[1]):
        _check_case(runtime, *case)
    print(f"Rank {runtime.rank} loaded every case.")
    runtime.close()
    return 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "backbone, lora", [("native", 1), ("transformers", 1), ("transformers", 0)]
)
def test_a_killed_run_resumes_under_another_expert_axis(zoo, tmp_path, backbone, lora):
    model = zoo.hf("mixtral") if backbone == "native" else stock.saved(zoo, "deepseek_v3")
    # With a smaller epsilon, Adam would turn the rounding of a tiny gradient into a real step.
    optim = {"lr": 5e-3 if lora else 3e-4, "epsilon": 1e-4}
    settings = {"max_steps": 6, "ckpt_freq": 1, "num_ckpt_keep": 6, "optim": optim}

    def config(name, ranks):
        keys = {"parallel__expert": ranks, "num_microbatches": RANKS // ranks}
        return zoo.config(tmp_path / name, model, lora__enable=bool(lora), **keys, **settings)

    killed = tmp_path / "killed"
    process = start(train_command(config("killed", 4), 4), tmp_path / "log")
    try:
        wait_for(lambda: format.checkpoint_path(killed, 2).exists(), process)
    finally:
        kill_tree(process)
    assert 2 <= max(format.checkpoints(killed)) < 5

    resumed = {"copy_of": str(killed), "quiet": True}
    run_cases(2, [config("two", 2) | resumed])
    run_cases(1, [config("one", 1) | resumed, config("unbroken", 1) | {"quiet": True}])
    for name in ("two", "one"):
        assert "Resuming" in Path(tmp_path, name, "run.log").read_text()
        assert_same_tensors(weights(tmp_path / name), weights(tmp_path / "unbroken"))
        assert metric(tmp_path / name) == pytest.approx(metric(tmp_path / "unbroken"), abs=1e-5)
    if lora:
        from peft import PeftModel  # here, since the ranks import this file too

        before, *_, after = metric(tmp_path / "two", "eval_loss", "eval")
        adapted = PeftModel.from_pretrained(load_stock(model), newest(tmp_path / "two") / "peft")
        theirs = their_eval_loss(adapted, zoo.eval, tiny.tokenizer())
        assert theirs == pytest.approx(after, abs=1e-5)
        assert before - after > 0.01


if __name__ == "__main__":
    sys.exit(on_every_rank(_check_cases))
