"""The sampler on the second device: its launches, waits and bytes, its graphs and fallbacks."""

import sys
from dataclasses import replace
from functools import cache
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from benchmarks.gpu.case import Trial
from benchmarks.gpu.cases import CASES
from benchmarks.gpu.checks import check_generation
from finetune.backends.launch import on_every_rank
from finetune.backends.runtime import FullSpeed
from finetune.engine.loading import build_engine
from finetune.errors import log
from finetune.inference import decode_step
from finetune.inference.sampler import Sampler, Vocabulary
from finetune.inference.sampling import Sampling
from finetune.inference.scheduler import Request
from finetune.parallel.layout import Layout
from finetune.parallel.settings import Settings
from finetune.weights.opening import open_base
from model.blueprint import Blueprint
from tests.device.counts import counting
from tests.device.runtime import SecondRuntime
from tests.device.steps import LORA, engine_for
from tests.support import stock, tiny
from tests.support.against_peft import load_stock
from tests.support.launch import execute, torchrun
from tests.support.sampling import (
    GREEDY,
    assert_as_in_transformers,
    completions,
    converse,
    engine_of,
    tree_of_prompts,
)
from tests.support.steps import fill

DENSE, HYBRID, EXPERTS = "qwen3", "qwen3_5", "qwen3-moe"
FILTERED = Sampling(1, temperature=0.8, top_p=0.9, top_k=20, min_p=0.01)
SORTED = Sampling(1, temperature=1.0, top_p=0.9)
NO_STOPS = Vocabulary(())
STOPS = Vocabulary(set(range(0, 400, 9)))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def folder_of(zoo, kind):
    return zoo.hf(kind) if kind in tiny.FAMILIES else stock.saved(zoo, kind)


@cache
def adapted(folder):
    """Returns an engine with unmerged adapters, as training has."""
    return engine_for(folder)


def with_rows(engine, monkeypatch, rows, tokens):
    backend = replace(engine.runtime.backend, full_speed=FullSpeed(tokens, 0, rows=rows))
    monkeypatch.setattr(engine.runtime, "backend", backend)
    return engine


def random_prompts(count, length):
    return np.random.default_rng(0).integers(3, 300, (count, length)).tolist()


@pytest.fixture(autouse=True)
def warnings(monkeypatch):
    """Collects the log's warnings. A test fails unless it takes them all."""
    found = []
    monkeypatch.setattr(log, "warning", found.append)
    yield found
    assert not found


def count_eight_tokens(engine, sampling, rows):
    """Returns the counts of the second eight tokens, during which the cache does not grow."""
    sampler = Sampler(engine, sampling, NO_STOPS)
    with sampler.opened():
        groups = sampler.add([Request([3 + row], 16, seeds=[row]) for row in range(rows)])
        sampler.advance()
        with counting() as counts:
            sampler.advance()
        assert sampler.step._graphs
    assert {len(row.completion.tokens) for (row,) in groups} == {16}
    return counts


@pytest.mark.parametrize(
    "kind, sampling",
    [
        (DENSE, FILTERED),
        (HYBRID, GREEDY),
        (EXPERTS, SORTED),
        slow(DENSE, GREEDY),
        slow(HYBRID, FILTERED),
        slow(EXPERTS, GREEDY),
        slow(EXPERTS, FILTERED),
        slow("gpt_oss", GREEDY),
        slow("nemotron_h", GREEDY),
    ],
)
def test_a_token_of_64_rows_launches_as_much_as_one_of_1(zoo, kind, sampling):
    engine = adapted(folder_of(zoo, kind))
    one, many = (count_eight_tokens(engine, sampling, rows) for rows in (1, 64))
    print(f"{kind}: {one.launches / 8} and {many.launches / 8} launches for a token")
    assert many.launches <= one.launches
    assert len(one.waits) == len(many.waits) == 1


@pytest.mark.parametrize("kind", [DENSE, slow(HYBRID), slow(EXPERTS)])
def test_the_host_waits_once_in_eight_steps_while_rows_are_refilled(zoo, monkeypatch, kind):
    sampler = Sampler(with_rows(adapted(folder_of(zoo, kind)), monkeypatch, 4, 8), SORTED, STOPS)
    steps = mock.Mock(wraps=sampler.step.run)
    monkeypatch.setattr(sampler.step, "run", steps)
    prompts = random_prompts(40, 3)
    with sampler.opened():
        groups = sampler.add([Request(prompt, 3 + prompt[0] % 20) for prompt in prompts])
        sampler.advance()  # which checks the graph
        steps.reset_mock()
        with counting() as counts:
            for _ in range(5):
                sampler.advance()
        assert sampler.scheduler.waiting
    reasons = [row.completion.finish_reason for (row,) in groups]
    assert reasons.count("stop") + reasons.count("length") > 4 and len(set(reasons)) == 3
    assert steps.call_count == 40 and len(counts.waits) == 5, counts.waits


@pytest.mark.parametrize(
    "kind, sampling, budget",
    [
        (DENSE, SORTED, 900_000),
        slow(DENSE, GREEDY, 1_000_000),
        slow(HYBRID, GREEDY, 4_000_000),
        slow(EXPERTS, FILTERED, 1_200_000),
        slow(EXPERTS, GREEDY, 1_000_000),
    ],
)
def test_live_bytes_stay_within_a_budget_that_binds(zoo, kind, sampling, budget):
    sampler = Sampler(adapted(folder_of(zoo, kind)), sampling, NO_STOPS, budget=budget)
    requests = [Request(prompt, 3, seeds=[0, 1]) for prompt in random_prompts(32, 40)]
    with counting() as counts, sampler.opened():
        rows = [row for group in sampler.add(requests) for row in group]
        sampler.advance()
        assert sampler.scheduler.waiting, "the budget did not bind"
        while sampler.is_busy():
            sampler.advance()
    assert [len(row.completion.tokens) for row in rows] == [3] * 64
    print(f"{kind}: a peak of {counts.peak_bytes / budget:.0%} of the budget")
    assert budget / 4 < counts.peak_bytes <= budget


@pytest.mark.parametrize(
    "kind",
    [
        "gemma2",
        HYBRID,
        *map(slow, (EXPERTS, "gpt_oss", "qwen3_5_moe", "nemotron_h", "gemma4", "deepseek_v3")),
        *map(slow, ("lfm2", "phi3", "olmo3", "glm4_moe", "qwen3_vl", "gpt2", "falcon")),
    ],
)
def test_answers_through_graphs_are_those_of_transformers(zoo, monkeypatch, kind):
    folder = folder_of(zoo, kind)
    engine = with_rows(engine_of(folder, SecondRuntime()), monkeypatch, 3, 40)
    captures = mock.Mock(wraps=engine.runtime.capture)
    monkeypatch.setattr(engine.runtime, "capture", captures)
    theirs = load_stock(folder)
    sampler = Sampler(engine, GREEDY, STOPS)
    turns = converse(sampler, tree_of_prompts()[:5], turns=2, limit=5)
    assert captures.called
    captures.reset_mock()
    again = converse(sampler, random_prompts(1, 3), turns=1, limit=2)
    assert captures.call_args.kwargs["is_warm"]  # in a second opening
    for context, completion in [*turns, *again]:
        assert_as_in_transformers(theirs, context, completion)


@pytest.mark.parametrize(
    "fault, message",
    [
        ("differs", "can't run as a CUDA graph (its logits differ"),
        ("waits", "can't run as a CUDA graph (called a synchronizing"),
        ("compiles", "compiled decode step failed (no compiler"),
    ],
)
def test_a_faulty_graph_gives_way_with_one_warning(zoo, monkeypatch, warnings, fault, message):
    engine = engine_of(zoo.hf(DENSE), SecondRuntime())
    sampler = Sampler(engine, GREEDY, NO_STOPS)
    stock_capture = engine.runtime.capture

    def capture(run, is_warm):
        def faulty():
            results, logits = run()
            return results, logits.roll(1, 1) if fault == "differs" else logits.cpu()

        return stock_capture(faulty, is_warm)

    if fault == "compiles":
        monkeypatch.setattr(decode_step, "STEPS_BEFORE_COMPILING", 3)
        broken = mock.Mock(side_effect=RuntimeError("no compiler"))
        monkeypatch.setattr(torch, "compile", lambda *_, **__: broken)
    else:
        monkeypatch.setattr(engine.runtime, "capture", capture)
    prompts = random_prompts(2, 5)
    answers = completions(sampler, [Request(prompt, 5) for prompt in prompts])
    assert message in warnings.pop()
    assert sampler.step.captures == (fault == "compiles")
    theirs = load_stock(zoo.hf(DENSE))
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_as_in_transformers(theirs, prompt, answer)


def figures_of_gpu_check(name, folder, monkeypatch):
    monkeypatch.undo()  # the check collects the warnings itself
    figures = {}
    CASES[name].run(Trial(CASES[name], SecondRuntime("H100"), folder, figures.update, True))
    print(name, figures.get("errors"))
    return figures


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [*(name for name in CASES if CASES[name].run is check_generation), "speed-generate-groups"],
)
def test_a_gpu_passes_gpu_check(tmp_path, monkeypatch, name):
    """So its limits leave room for bfloat16, and it runs long enough to compile."""
    figures = figures_of_gpu_check(name, tmp_path, monkeypatch)
    assert not figures["problems"]
    assert figures["ran_with"] == "fused kernels, CUDA graphs, compiled"


@pytest.mark.slow
def test_gpu_check_sees_a_lost_adapter_and_a_fallback(tmp_path, monkeypatch):
    with (
        mock.patch("finetune.inference.saved_model.load_trained"),
        mock.patch.object(SecondRuntime, "capture", side_effect=RuntimeError("no graphs")),
    ):
        problems = " ".join(
            figures_of_gpu_check("generate-dense", tmp_path, monkeypatch)["problems"]
        )
    assert "Greedy tokens against PEFT" in problems and "sampled groups" in problems
    assert "no graphs" in problems and "It decoded with fused kernels, eager." in problems


@pytest.mark.slow
def test_two_ranks_with_gathered_weights_decode_without_a_collective(zoo):
    result = execute([*torchrun(2), "-m", __name__, zoo.hf(DENSE)])
    assert result.stdout.count("decoded alone") == 2


def _count_collectives(store):
    runtime = SecondRuntime("A100", store)
    blueprint = Blueprint(open_base(sys.argv[1]).backbone, torch.float32, LORA)
    engine = build_engine(blueprint, runtime, Settings(Layout(2), runtime.backend.attention, 64))
    fill(engine)
    requests = [Request(prompt, 12) for prompt in random_prompts(4, 5)]

    def collectives(gathers, limit):
        """Returns how many the device's group ran, and the answers."""
        before = dist.group.WORLD._get_sequence_number_for_group()
        sampler = Sampler(engine, GREEDY, NO_STOPS, gathers=gathers)
        answers = completions(sampler, [replace(each, max_tokens=limit) for each in requests])
        count = dist.group.WORLD._get_sequence_number_for_group() - before
        return count, [answer.tokens for answer in answers]

    short, long, sharded = collectives(True, 1), collectives(True, 12), collectives(False, 12)
    assert 0 < short[0] == long[0] < sharded[0] and long[1] == sharded[1], (short, long, sharded)
    print(f"Rank {runtime.rank} decoded alone: {long[0]} collectives, against {sharded[0]}.")
    return 0


if __name__ == "__main__":
    sys.exit(on_every_rank(_count_collectives))
