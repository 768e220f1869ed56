"""The sampler on prompts with images, against transformers with each prompt alone."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

from finetune.backends.cpu import CpuRuntime
from finetune.backends.launch import on_every_rank
from finetune.backends.runtime import FullSpeed
from finetune.inference.sampler import Sampler, Vocabulary
from finetune.inference.saved_model import SavedModel, as_base_model, load_engine
from finetune.inference.scheduler import Completion, Request
from model.kernels.cache import PAGE
from tests.support import seeing, vision
from tests.support.launch import execute, newest, torchrun
from tests.support.sampling import GREEDY, completions, computed_tokens

slow = pytest.mark.slow
KINDS = [
    "qwen3_5",
    "gemma3",
    *(pytest.param(kind, marks=slow) for kind in ("qwen3_vl", "gemma4", "mistral3", "idefics3")),
]


def with_short_steps(runtime):
    """Has three rows, and steps that are shorter than an image."""
    runtime.backend = replace(runtime.backend, full_speed=FullSpeed(6, 0, rows=3))
    return runtime


def vocabulary_of(saved):
    """transformers would take a placeholder in an answer for a part of an image."""
    return Vocabulary({saved.codec.image_processor.placeholder})


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    return folder, vision.write_records(folder)[1]


@pytest.fixture(scope="module", params=KINDS)
def models(request, zoo):
    folder = vision.saved(zoo, request.param)
    saved = SavedModel(str(folder), None)
    return load_engine(CpuRuntime(), saved, torch.float32), saved, seeing.Stock(folder)


@pytest.mark.parametrize("tokens, steps_per_read", [(512, 1), (6, 4)])
def test_greedy_answers_are_those_of_transformers(
    models, data, monkeypatch, tokens, steps_per_read
):
    engine, saved, theirs = models
    folder, records = data
    backend = replace(
        engine.runtime.backend,
        full_speed=FullSpeed(tokens, 0, rows=3 if tokens < 10 else 16),
        steps_per_read=steps_per_read,
    )
    monkeypatch.setattr(engine.runtime, "backend", backend)
    sampler = Sampler(engine, GREEDY, vocabulary_of(saved))
    counts = computed_tokens(sampler, monkeypatch)
    prompts = seeing.prompts_of(saved.codec, records, folder)
    answers = completions(sampler, [Request(p, 3 + n % 4) for n, p in enumerate(prompts)])
    for record, answer in zip(records, answers, strict=True):
        theirs.assert_greedy(record, folder, answer)
    # These two differ only in their image, and three prompts share the first.
    assert len(prompts[0]) == len(prompts[3])
    assert answers[0].log_probs[0] != pytest.approx(answers[3].log_probs[0], abs=1e-3)
    assert sum(counts) < sum(map(len, prompts))


def test_rows_that_lose_their_room_read_their_images_again(models, data, monkeypatch):
    engine, saved, theirs = models
    folder, records = data
    records = [records[0], records[3]]
    sampler = Sampler(engine, GREEDY, Vocabulary((), saved.codec.image_processor.placeholder))
    counts = computed_tokens(sampler, monkeypatch)
    requests = [Request(p, 3 * PAGE) for p in seeing.prompts_of(saved.codec, records, folder)]
    sampler.shares_prefixes = False
    sampler.prepare_images(requests)
    with sampler.opened():
        sampler.scheduler.cache.pages.limit = 2 * -(-len(requests[0].prompt) // PAGE) + 3
        rows = [row for (row,) in sampler.add(requests)]
        while sampler.is_busy():
            sampler.advance()
    assert sum(counts) > 3 * len(requests[0].prompt) + 6 * PAGE - 4
    for record, row in zip(records, rows, strict=True):
        tokens = row.completion.tokens
        want = theirs.logits(record, folder, tokens).log_softmax(-1)[range(len(tokens)), tokens]
        assert row.completion.log_probs == pytest.approx(want.tolist(), abs=1e-4)


@pytest.mark.parametrize("kind", ["qwen3_5", pytest.param("idefics3", marks=slow)])
def test_an_adapted_tower_answers_as_in_peft_and_as_the_base_when_it_is_off(zoo, data, kind):
    folder, records = data
    run = seeing.trained(zoo, kind, adapts_tower=True)
    saved = SavedModel(None, run)
    requests = [Request(p, 3) for p in seeing.prompts_of(saved.codec, records, folder)]
    base = seeing.Stock(vision.saved(zoo, kind))
    tuned = seeing.Stock(vision.saved(zoo, kind), newest(run) / "peft")

    def check(engine, theirs):
        answers = completions(Sampler(engine, GREEDY, vocabulary_of(saved)), requests)
        for record, answer in zip(records, answers, strict=True):
            theirs.assert_greedy(record, folder, answer)

    check(load_engine(CpuRuntime(), saved, torch.float32), tuned)
    engine = load_engine(with_short_steps(CpuRuntime()), saved, torch.float32, merge=False)
    with as_base_model(engine, saved):
        check(engine, base)
    check(engine, tuned)


@slow
def test_two_ranks_answer_as_transformers_with_gathered_and_with_sharded_weights(zoo, data):
    folder, records = data
    run = seeing.trained(zoo, "idefics3", adapts_tower=True)
    bases = [vision.saved(zoo, kind) for kind in ("qwen3_5", "gemma3")]
    execute([*torchrun(2), "-m", __name__, folder, *bases, run])
    tuned = seeing.Stock(vision.saved(zoo, "idefics3"), newest(run) / "peft")
    found = json.loads((folder / "answers.json").read_text())
    for theirs, both in zip([*map(seeing.Stock, bases), tuned], found, strict=True):
        for record, answer in zip(2 * records, both, strict=True):
            theirs.assert_greedy(record, folder, Completion(**answer))


def _on_each_rank(store):
    runtime = with_short_steps(CpuRuntime(store))
    folder, *bases, run = map(Path, sys.argv[1:])
    records = [json.loads(line) for line in (folder / "records.jsonl").read_text().splitlines()]
    found = []
    for saved in [*(SavedModel(str(base), None) for base in bases), SavedModel(None, run)]:
        with mock.patch.object(runtime, "capacity", return_value=1):  # so that they are sharded
            engine = load_engine(runtime, saved, torch.float32, merge=False)
        prompts = seeing.prompts_of(saved.codec, records, folder) if runtime.rank == 0 else []
        found.append([])
        for gathers in (True, False):
            sampler = Sampler(engine, GREEDY, vocabulary_of(saved), gathers=gathers)
            found[-1] += map(vars, completions(sampler, [Request(p, 3) for p in prompts]))
    if runtime.rank == 1:
        (folder / "answers.json").write_text(json.dumps(found))
    runtime.close()
    return 0


if __name__ == "__main__":
    sys.exit(on_every_rank(_on_each_rank))
