"""`plan` for runs that sample their own answers: the cache, the hours and the advice."""

import json
import re
import shutil

import pytest

from benchmarks.common import LLAMA_8B
from finetune import api
from finetune.config.parsing import config_from, load_config
from finetune.plan import estimate
from tests.support import tiny
from tests.support.launch import config_file
from utils import plan

TOKEN_BYTES = 32 * 2 * 8 * 128 * 2  # of Llama 3 8B's keys and values in 16 bits
WEIGHT_BYTES = 16e9


@pytest.fixture
def keys(zoo, tmp_path):
    model = tmp_path / "model"
    shutil.copytree(zoo.hf(), model, ignore=shutil.ignore_patterns("*.safetensors*"))
    (model / "config.json").write_text(json.dumps(LLAMA_8B))
    data = {"instruct_data": tiny.write_jsonl(tmp_path / "data.jsonl", tiny.chats(64))}

    def with_objective(records_per_step=4, data=data, **objective):
        return {
            "model_id_or_path": str(model),
            "run_dir": str(tmp_path / "run"),
            "data": data,
            "seq_len": 64,
            "records_per_step": records_per_step,
            "max_steps": 100,
            "objective": {"rewards": ["exact_match"], "max_tokens": 4096} | objective,
        }

    return with_objective


def planned(keys, devices=1, memory=None):
    return estimate(config_from(keys), devices, memory, "h100")


def test_the_cache_holds_every_answer_at_its_longest_or_what_the_device_leaves(keys):
    few = planned(keys())
    needed = 32 * 4096 * TOKEN_BYTES
    assert needed < few.plan.sampler < 1.7 * needed
    assert "they run 32 at a time" in " ".join(few.about_steps)

    many = planned(keys(records_per_step=64))
    at_once = int(re.search(r"they run (\d+) at a time", " ".join(many.about_steps))[1])
    assert many.plan.fits(many.capacity)
    assert many.plan.in_training == pytest.approx(few.plan.in_training, rel=0.01)
    assert 32 < at_once < many.plan.sampler / (4096 * TOKEN_BYTES) < 1.2 * at_once
    assert "samples 64 answer(s)" in " ".join(planned(keys(64), devices=8).about_steps)


def test_the_hours_count_a_read_of_the_weights_for_each_token_of_an_answer(keys):
    fewest, most = api.plan(keys(1, group_size=2), gpu="h100").hours
    for hours, tokens in ((fewest, 4096 / 8), (most, 4096)):
        reading = 100 * tokens * WEIGHT_BYTES / 3.35e12 / 3600
        assert reading < hours < 5 * reading
    # The H200 computes no faster, and reads faster.
    assert api.plan(keys(1, group_size=2), gpu="h200").hours[0] < 0.85 * fewest
    assert api.plan(keys(1, group_size=2, beta=0.1), gpu="h100").hours[0] > fewest


def test_ranks_that_cannot_hold_the_weights_are_said_to_be_slow(keys):
    roomy, tight = (planned(keys(8, max_tokens=512), 8, memory) for memory in (80, 20))
    assert tight.plan.fits(tight.capacity)
    said = ["Every token gathers" in " ".join(each.about_steps) for each in (roomy, tight)]
    assert said == [False, True]
    assert tight.hours_and_cost()[0][0] > 3 * roomy.hours_and_cost()[0][0]


def test_the_advice_shortens_the_answers_until_they_fit(keys):
    advice = api.plan(keys(max_tokens=65536), memory=12, device="cuda").advice
    shorter = int(re.search(r"quantize: nf4, objective.max_tokens: (\d+)", advice)[1])
    for tokens, fits in ((shorter, True), (2 * shorter, False)):
        changed = keys(max_tokens=tokens) | {"quantize": "nf4", "offload_activations": True}
        assert api.plan(changed, memory=12, device="cuda").fits == fits


def test_unread_data_still_gets_a_step_a_cache_and_hours(keys, capsys):
    unread = keys(None, data={"instruct_data": "none.jsonl"})
    assert plan.main([str(config_file(unread)), "--gpu", "h100"]) == 0
    said = capsys.readouterr().out
    assert re.search(r"A step takes \d+ prompt\(s\) x 8 answer", said) and "the KV cache" in said
    assert "Every 100 steps take" in said and "1/8 of objective.max_tokens" in said


@pytest.mark.slow
def test_init_replicates_weights_that_sampling_would_gather_for_each_token(keys, tmp_path):
    given = keys()

    def replicas(memory):
        path = api.init(
            given["model_id_or_path"],
            given["data"]["instruct_data"],
            tmp_path / f"{memory}.yaml",
            devices=8,
            memory=memory,
            objective=given["objective"],
        )
        return load_config(path).parallel.replicate

    assert (replicas(24), replicas(80)) == (8, 1)
