"""The sampler on two ranks, with the weights gathered or left sharded."""

import json
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from finetune.backends.cpu import CpuRuntime
from finetune.backends.launch import on_every_rank
from finetune.backends.runtime import FullSpeed
from finetune.engine.loading import build_engine
from finetune.inference.sampler import Sampler, Vocabulary
from finetune.inference.sampling import Sampling
from finetune.inference.scheduler import Completion, Request
from finetune.parallel import mesh
from finetune.parallel.layout import Layout
from finetune.parallel.settings import Settings
from model.batch import forest
from model.blueprint import Blueprint
from model.lora import LoraArgs
from model.loss import Outputs
from model.native.backbone import NativeBackbone
from model.sample import Sample
from tests.support import stock
from tests.support.against_peft import load_stock
from tests.support.engines import ARGS
from tests.support.launch import execute, torchrun
from tests.support.sampling import (
    GREEDY,
    assert_as_in_transformers,
    completions,
    converse,
    engine_of,
    tree_of_prompts,
)

PROMPTS = tree_of_prompts()
STOPS = Vocabulary(set(range(0, 400, 9)))
LONG = 50  # tokens in an answer, which takes more than one round


def sampled_tokens(engine, **options):
    sampler = Sampler(engine, Sampling(1, 0.9, top_k=50), STOPS, **options)
    requests = [Request(prompt, 4, seeds=[n, 99]) for n, prompt in enumerate(PROMPTS)]
    return [answer.tokens for answer in completions(sampler, requests)]


def test_two_ranks_answer_as_transformers_and_sample_as_one_rank_does(zoo, tmp_path):
    # The ranks can't divide three experts. Those that they do divide are never gathered.
    divided = stock.saved(zoo, "qwen3_5_moe")
    folders = [zoo.hf("gemma2"), stock.saved(zoo, "gpt_oss", num_local_experts=3), divided]
    execute([*torchrun(2), "-m", __name__, tmp_path, *folders])
    reports = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for folder in folders:
        theirs = load_stock(folder)
        on_one_rank = sampled_tokens(engine_of(folder))
        for report in reports:
            gathered, sharded = report[str(folder)]
            for found in (gathered, sharded):
                assert found["sampled"] == on_one_rank
                assert len(found["greedy"]) > len(PROMPTS)
                for context, completion in found["greedy"]:
                    assert_as_in_transformers(theirs, context, Completion(**completion))
            assert sharded["gathers"][0] < sharded["gathers"][1]
            assert 0 < gathered["rows"] < len(PROMPTS)
            assert gathered["expert_ranks"] == (2 if folder == divided else 1)
            if folder != divided:
                assert gathered["gathers"][0] == gathered["gathers"][1] > 0
                assert gathered["host_collectives"] < LONG / 2


def _report(engine, gathers):
    rank = engine.runtime.rank
    sampler = Sampler(engine, GREEDY, STOPS, gathers=gathers)
    with mock.patch.object(sampler, "add", wraps=sampler.add) as add:
        answers = completions(sampler, [Request(p, 5) for p in PROMPTS] if rank == 0 else [])
    greedy = list(zip(PROMPTS, answers, strict=True))
    greedy += converse(sampler, PROMPTS[: 1 + 3 * rank], turns=2, limit=3)

    group = engine.sharding.fsdp_mesh.get_group()
    counts = []
    for limit in (1, LONG if gathers else 3):
        before = group._get_sequence_number_for_group()
        with (
            mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce,
            mock.patch.object(dist, "all_gather_object", wraps=dist.all_gather_object) as gather,
        ):
            endless = Sampler(engine, GREEDY, Vocabulary(()), gathers=gathers)
            completions(endless, [Request([3, 4], limit)])
        counts.append(group._get_sequence_number_for_group() - before)
    return {
        "greedy": [(context, vars(completion)) for context, completion in greedy],
        "sampled": sampled_tokens(engine, gathers=gathers),
        "rows": sum(len(call.args[0]) for call in add.call_args_list),
        "gathers": counts,
        "expert_ranks": engine.layout.expert,
        "host_collectives": reduce.call_count + gather.call_count,
    }


def _require_the_latest_weights(runtime, lora):
    """Changes the weights with no backward pass, after a sampler that ended in an error."""
    blueprint = Blueprint(NativeBackbone(ARGS), torch.float32, lora)
    settings = Settings(Layout(2), runtime.backend.attention, 64, keep_gathered=True)
    engine = build_engine(blueprint, runtime, settings)
    torch.manual_seed(0)
    for name, info in blueprint.parameters.items():
        engine.load_tensor(name, torch.randn(info.shape) * 0.2)
    sampler = Sampler(engine, GREEDY, Vocabulary(()))
    with suppress(KeyError), sampler.opened():
        raise KeyError
    for parameter in engine.trainable.values():
        mesh.local(parameter).data.mul_(3)
    (answer,) = completions(sampler, [Request([3, 4], 1)])
    engine.release(always=True)
    batch = forest([Sample(np.r_[3, 4, answer.tokens], np.arange(3) == 2)])
    want = engine.infer(engine.inputs(batch), Outputs.log_probs).tolist()
    assert answer.log_probs == pytest.approx(want, abs=1e-5)


def _on_each_rank(store):
    runtime = CpuRuntime(store)
    runtime.backend = replace(runtime.backend, full_speed=FullSpeed(40, 0, rows=3))
    for lora in (LoraArgs(3, 1.5), None):
        _require_the_latest_weights(runtime, lora)
    out, *folders = sys.argv[1:]
    reports = {}
    for folder in folders:
        with mock.patch.object(runtime, "capacity", return_value=1):  # so that they are sharded
            engine = engine_of(folder, runtime)
        reports[folder] = [_report(engine, gathers) for gathers in (True, False)]
    Path(out, f"{runtime.rank}.json").write_text(json.dumps(reports))
    runtime.close()
    return 0


if __name__ == "__main__":
    sys.exit(on_every_rank(_on_each_rank))
