"""The sampler against transformers and the training pass, with refilling, pausing and eviction."""

from dataclasses import replace

import numpy as np
import pytest

from finetune.backends.cpu import CpuRuntime
from finetune.backends.runtime import FullSpeed
from finetune.inference.generator import Generator
from finetune.inference.sampler import Sampler, Vocabulary
from finetune.inference.sampling import Sampling
from finetune.inference.saved_model import SavedModel
from finetune.inference.scheduler import Request
from model.batch import forest
from model.kernels.cache import PAGE
from model.kernels.cached_step import FusedKernels
from model.loss import Outputs
from model.sample import Sample
from tests.support import stock
from tests.support.against_peft import load_stock
from tests.support.engines import VARIANTS, engine_for
from tests.support.sampling import (
    GREEDY,
    assert_as_in_transformers,
    completions,
    computed_tokens,
    converse,
    engine_of,
    tree_of_prompts,
)

PROMPTS = tree_of_prompts()
STOPS = Vocabulary(set(range(0, 400, 9)))
slow = pytest.mark.slow
KINDS = [
    "qwen3",
    "gemma2",  # with a window and soft caps
    "gpt_oss",  # with experts, a window and sinks
    "qwen3_5_moe",
    pytest.param("mixtral", marks=slow),
    pytest.param("gemma4", marks=slow),
    pytest.param("nemotron_h", marks=slow),
]


def folder_of(zoo, kind):
    return zoo.hf(kind) if kind in ("qwen3", "gemma2", "mixtral") else stock.saved(zoo, kind)


def small_runtime(**changes):
    """Has three rows, so that they are refilled, and steps that are shorter than the prompts."""
    runtime = CpuRuntime()
    runtime.backend = replace(runtime.backend, full_speed=FullSpeed(40, 0, rows=3), **changes)
    return runtime


@pytest.fixture(scope="module", params=KINDS)
def models(request, zoo):
    folder = folder_of(zoo, request.param)
    return engine_of(folder, small_runtime()), load_stock(folder)


@pytest.fixture(scope="module")
def dense(zoo):
    return engine_of(zoo.hf("qwen3"), small_runtime())


@pytest.mark.parametrize("is_fused", [True, False])
def test_greedy_answers_and_their_log_probabilities_are_those_of_transformers(models, is_fused):
    engine, theirs = models
    sampler = Sampler(engine, GREEDY, STOPS)
    assert sampler.step.fused
    if not is_fused:
        sampler.step.fused = None
    limits = [1 + 5 * number % 13 for number in range(len(PROMPTS))]
    answers = completions(sampler, map(Request, PROMPTS, limits))
    assert bool(sampler.step.fused) == is_fused
    for prompt, limit, answer in zip(PROMPTS, limits, answers, strict=True):
        assert_as_in_transformers(theirs, prompt, answer)
        assert not set(answer.content) & STOPS.stop_tokens
        if answer.tokens[-1] in STOPS.stop_tokens:
            assert answer.finish_reason == "stop" and answer.content == answer.tokens[:-1]
        else:
            assert answer.finish_reason == "length" and len(answer.tokens) == limit
    assert {answer.finish_reason for answer in answers} == {"stop", "length"}


@pytest.mark.parametrize("steps_per_read", [1, 8])
def test_a_paused_row_goes_on_without_reading_its_history(models, monkeypatch, steps_per_read):
    engine, theirs = models
    backend = replace(engine.runtime.backend, steps_per_read=steps_per_read)
    monkeypatch.setattr(engine.runtime, "backend", backend)
    sampler = Sampler(engine, GREEDY, Vocabulary(set(range(0, 400, 4))))
    counts = computed_tokens(sampler, monkeypatch)
    prompts = [list(range(start, start + 70)) for start in (3, 50, 90, 140)]
    turns = converse(sampler, prompts, turns=3, limit=6)
    for context, completion in turns:
        assert_as_in_transformers(theirs, context, completion)
    assert any(c.finish_reason == "stop" and len(c.tokens) < 5 for _, c in turns[:4])
    assert sum(counts) <= len(prompts) * (70 + 3 * (4 + 2 * 6))


@pytest.mark.parametrize("steps_per_read", [1, 8])
def test_rows_that_lose_their_room_give_the_same_answers(models, monkeypatch, steps_per_read):
    engine, theirs = models
    backend = replace(engine.runtime.backend, steps_per_read=steps_per_read)
    monkeypatch.setattr(engine.runtime, "backend", backend)
    sampler = Sampler(engine, GREEDY, Vocabulary(()))
    counts = computed_tokens(sampler, monkeypatch)
    prompts = [[*range(40, 50), token] for token in (3, 4, 5)]
    with sampler.opened():
        pages = sampler.scheduler.cache.pages
        pages.limit = 8
        rows = [row for (row,) in sampler.add([Request(p, 2 * PAGE + 2) for p in prompts])]
        while sampler.is_busy():
            sampler.advance()
    assert pages.size == 8 and sum(counts) > 10 + 3 * (2 * PAGE + 2)
    for prompt, row in zip(prompts, rows, strict=True):
        assert_as_in_transformers(theirs, prompt, row.completion)


def test_a_prefix_and_a_groups_prompt_are_computed_once(models, monkeypatch):
    engine, theirs = models
    sampler = Sampler(engine, Sampling(1, temperature=0.7), Vocabulary(()))
    counts = computed_tokens(sampler, monkeypatch)
    # These are more than a rank is given at once.
    prompts = [[*range(40, 90), number, 5, 6] for number in range(3, 10)]
    requests = [
        Request(prompt, 3, seeds=range(4 * n, 4 * n + 4)) for n, prompt in enumerate(prompts)
    ]
    answers = completions(sampler, requests)
    assert sum(counts) == 50 + 7 * (2 + 4 * 3)
    for number, answer in enumerate(answers):
        assert_as_in_transformers(theirs, prompts[number // 4], answer, temperature=0.7)
    assert len({tuple(answer.tokens) for answer in answers[:4]}) > 1


@pytest.mark.parametrize("variant", ["dense", "window", "moe", "softcap"])
def test_log_probabilities_are_those_of_the_training_pass_as_the_adapters_change(variant):
    engine = engine_for(VARIANTS[variant])
    sampler = Sampler(engine, Sampling(1, temperature=1.0), Vocabulary(()))
    prompt = list(range(3, 40))
    for _ in range(2):
        answers = completions(sampler, [Request(prompt, 20, seeds=range(3))])
        samples = [Sample(np.r_[prompt, a.tokens], np.arange(57) >= 37) for a in answers]
        batch = forest(samples, share=True)
        trained = engine.infer(engine.inputs(batch), Outputs.log_probs)
        for number, answer in enumerate(answers):
            want = trained[batch.target_sample == number].tolist()
            assert answer.log_probs == pytest.approx(want, abs=1e-4)
        for parameter in engine.trainable.values():
            parameter.data.neg_().add_(0.05)


def test_seeds_follow_the_prompt_and_a_repeated_prompt_gets_a_new_answer(zoo, dense):
    def answers(prompts, done=0, **options):
        sampling = Sampling(6, temperature=1.0, **options)
        generator = Generator(dense, SavedModel(str(zoo.hf("qwen3")), None), sampling)
        batches = generator.answer_all(list(map(np.array, prompts)), done)
        return [each.tokens for batch in batches for group in batch for each in group]

    first, second, again = answers([[3, 4], [5], [3, 4]])
    assert first != again and answers([[5], [3, 4]]) == [second, first]
    assert answers([[3, 4]], n=2) == [first, again]
    assert answers([[3, 4], [5], [3, 4]], done=2) == [again]
    assert answers([[3, 4]], seed=1) != [first]


def test_a_finished_rows_place_is_refilled_at_once(dense, monkeypatch):
    sampler = Sampler(dense, GREEDY, Vocabulary(()))
    counts = computed_tokens(sampler, monkeypatch)
    completions(sampler, [Request([3 + n], limit) for n, limit in enumerate([12, *[2] * 12])])
    assert counts == [3] * 12


def test_paused_rows_give_up_their_room_and_can_be_resumed_later(zoo, dense, monkeypatch):
    sampler = Sampler(dense, GREEDY, Vocabulary(()))
    counts = computed_tokens(sampler, monkeypatch)
    with sampler.opened():
        sampler.scheduler.cache.pages.limit = 8
        groups = sampler.add([Request([3 + n], 4, pauses=True) for n in range(12)])
        while sampler.is_busy():
            sampler.advance()
    assert counts == [3] * 16

    (row,) = groups[-1]
    context = [14, *row.completion.tokens, 9]
    with sampler.opened():
        sampler.resume(row, [9], 3)
        while sampler.is_busy():
            sampler.advance()
    assert_as_in_transformers(load_stock(zoo.hf("qwen3")), context, row.completion)


def test_an_answer_does_not_depend_on_its_neighbours(dense):
    sampler = Sampler(dense, Sampling(1, temperature=1.0, top_p=0.9), STOPS)
    requests = [Request(prompt, 10, seeds=[number]) for number, prompt in enumerate(PROMPTS)]
    together = [answer.tokens for answer in completions(sampler, requests)]
    backwards = [answer.tokens for answer in completions(sampler, requests[::-1])]
    assert together == backwards[::-1]
    assert together[5] == completions(sampler, requests[5:6])[0].tokens
    assert PROMPTS[2] == PROMPTS[9] and together[2] != together[9]


def test_memory_follows_the_tokens_in_use_and_not_the_rows_or_their_limit(dense):
    def pages_after(count):
        sampler = Sampler(dense, GREEDY, Vocabulary(set(range(400))))
        with sampler.opened():
            sampler.add([Request([3 + n, *range(40, 100)], 10**12) for n in range(count)])
            while sampler.is_busy():
                sampler.advance()
            pages = sampler.scheduler.cache.pages
            pages.limit = 8
            assert pages.has_room(7), "some were never given back"
            return pages.size

    assert pages_after(3) == pages_after(30) <= 2 * 3 * 64 // PAGE


def test_a_row_runs_even_if_it_alone_exceeds_the_budget(models):
    engine, theirs = models
    answers = completions(Sampler(engine, GREEDY, STOPS, budget=0), map(Request, PROMPTS, [3] * 3))
    for prompt, answer in zip(PROMPTS[:3], answers, strict=True):
        assert_as_in_transformers(theirs, prompt, answer)


def test_a_stop_text_ends_an_answer_even_across_tokens(dense):
    token_bytes = [f"<{token}>".encode() for token in range(400)]

    def answer(*stop):
        sampler = Sampler(dense, Sampling(1, 1.0, stop=stop), Vocabulary((), None, token_bytes))
        return completions(sampler, [Request(PROMPTS[0], 8)])[0]

    free = answer().tokens
    stopped = answer("never", f"{free[2]}><{free[3]}")
    assert (stopped.content, stopped.finish_reason) == (free[:4], "stop")


@pytest.mark.parametrize("fault", ["raises", "differs"])
def test_a_wrong_fused_kernel_is_dropped_with_a_warning(zoo, capsys, fault):
    folder = stock.saved(zoo, "qwen3_5_moe")
    sampler = Sampler(engine_of(folder), GREEDY, STOPS)
    attend, delta_step = sampler.step.fused

    def forgets_to_store(states, *inputs):
        return delta_step(states.clone(), *inputs)

    wrong = (None, delta_step) if fault == "raises" else (attend, forgets_to_store)
    sampler.step.fused = FusedKernels(*wrong)
    (answer,) = completions(sampler, [Request(PROMPTS[1], 5)])
    assert "kernels for generation failed their check" in capsys.readouterr().err
    assert_as_in_transformers(load_stock(folder), PROMPTS[1], answer)
