"""Prompts and limits on answers that are past the model's context."""

import pytest

from finetune import api
from finetune.errors import UserError
from finetune.inference.generator import Context
from finetune.inference.saved_model import SavedModel
from finetune.tokenizer.conversation import Conversation, Message, RecordError
from tests.support import stock, tiny
from tests.support.launch import run
from utils import generate

LONG = "slow river " * 400
TOO_LONG = r"the prompt has [\d,]+ tokens, and the model's context has 512"
TOO_MANY = "max_tokens is 1,000,000,000, and the model's context has 512"


@pytest.fixture
def no_weights(monkeypatch):
    for module in ("api", "inference.saved_model", "inference.answer_file"):
        monkeypatch.setattr(f"finetune.{module}.load_engine", None)


@pytest.mark.parametrize(
    "prompt, limit, message",
    [(LONG, 8, TOO_LONG), ("a", 10**9, TOO_MANY)],
    ids=["prompt", "max_tokens"],
)
def test_each_way_to_generate_refuses_before_the_weights(
    zoo, tmp_path, no_weights, prompt, limit, message
):
    flags = ["--model", str(zoo.hf()), "--max_tokens", str(limit)]
    with pytest.raises(UserError, match=message):
        generate.main([*flags, "--prompt", prompt])
    source = tiny.write_jsonl(tmp_path / "in.jsonl", [{"prompt": prompt}])
    with pytest.raises(UserError, match=message):
        generate.main([*flags, "--input", str(source), "--output", str(tmp_path / "out.jsonl")])
    with pytest.raises(UserError, match=message):
        api.generate(model=zoo.hf(), prompts=prompt, max_tokens=limit)


def test_a_typed_prompt_is_held_to_the_context(zoo, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda _: LONG)
    with pytest.raises(UserError, match=TOO_LONG):
        generate.main(["--model", str(zoo.hf()), "--max_tokens", "1"])


@pytest.mark.parametrize(
    "keys, message",
    [
        ({"sample_prompts": [LONG]}, TOO_LONG),
        ({"sample_max_tokens": 513}, "sample_max_tokens is 513"),
    ],
    ids=["sample_prompts", "sample_max_tokens"],
)
def test_a_runs_samples_are_held_to_the_context(zoo, tmp_path, keys, message):
    with pytest.raises(UserError, match=message):
        run(zoo.config(tmp_path / "run") | keys)


def test_a_huge_prompt_is_refused_by_its_start(zoo):
    codec = SavedModel(str(zoo.hf()), None).codec
    with pytest.raises(RecordError, match="has over 1,024 tokens"):
        Context(512).prompt(codec, Conversation([Message("user", LONG * 100)]))


def test_a_longer_seq_len_extends_the_context_unless_positions_are_a_table(zoo):
    assert Context.of(SavedModel(str(zoo.hf()), None).base, 2000).tokens == 2000
    base = SavedModel(str(stock.saved(zoo, "gpt2")), None).base
    assert Context.of(base, 2000).tokens == base.backbone.max_positions < 2000
