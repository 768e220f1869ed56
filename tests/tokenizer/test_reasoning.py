"""Reasoning reaches the model's own channel in every spelling, or stops the run."""

import json
import re
from collections import Counter
from functools import cache

import pytest

from finetune.data.fields import ReadState
from finetune.data.records.forms import read_record
from finetune.tokenizer.conversation import RecordError, SetupError
from tests.support import tiny
from tests.support.conversations import (
    byte_codec,
    byte_tokenizer,
    mistral_codec,
    said,
    template_text,
    trl_templates,
)
from tests.tokenizer.flags import pasted

ASK = said("user", "Why?")
ANSWER = said("assistant", "So.")
HARMONY = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>"
IN_TEXT = {
    "gemma": "<|channel>thought\nHm.\n<channel|>So.",
    "harmony": f"{HARMONY}So.<|return|>",
    "mistral": "[THINK]Hm.[/THINK]So.",
    "think": "<think>\nHm.\n</think>\n\nSo.",
    "think, unopened": "Hm.\n</think>\n\nSo.",
}
SUMMARY = [{"type": "summary_text", "text": "Hm."}]
SPELLINGS = {
    **{name: tiny.chat("Why?", text) for name, text in IN_TEXT.items()},
    **{
        f"the message's {name}": {"messages": [ASK, ANSWER | {name: "Hm."}]}
        for name in ("reasoning_content", "reasoning", "thinking", "thought")
    },
    **{
        f"the record's {name}": {"question": "Why?", name: "Hm.", "answer": "So."}
        for name in ("reasoning", "thinking")
    },
    "part": tiny.chat("Why?", [{"type": "thinking", "thinking": "Hm."}, {"text": "So."}]),
    "channels": {
        "messages": [
            ASK,
            said("assistant", "Hm.", channel="analysis"),
            ANSWER | {"channel": "final"},
        ]
    },
    "item": {"input": "Why?", "output": [{"type": "reasoning", "summary": SUMMARY}, ANSWER]},
    "twice": {"messages": [ASK, said("assistant", IN_TEXT["think"], reasoning="Hm.")]},
    "beside a setting": {"messages": [ASK, ANSWER | {"thinking": "Hm."}], "reasoning": "on"},
}
GEMMA_4 = [name for name in trl_templates() if re.fullmatch(r"gemma4(_v\d+)?", name)]


@cache
def codec_of(name, kwargs="{}"):
    if name == "mistral-common":
        return mistral_codec(tiny.V3)
    return byte_codec(template_text(name), json.loads(kwargs))


def text_of(codec, record, ignored=()):
    (sample,) = codec.samples(read_record(record, ReadState(ignored=frozenset(ignored))), Counter())
    return codec.decode(sample.tokens)


@pytest.mark.parametrize("name", ["gptoss", "gemma4_v10", "qwen3", "qwen3_5_think"])
def test_every_spelling_gives_what_transformers_writes_for_the_field(name):
    messages = [ASK, ANSWER | {"reasoning_content": "Hm.", "thinking": "Hm."}]
    tokenizer = byte_tokenizer(template_text(name))
    wanted = tokenizer.apply_chat_template(messages, tokenize=False, enable_thinking=True)
    for spelling, record in SPELLINGS.items():
        found = text_of(codec_of(name, '{"enable_thinking": true}'), record)
        assert found == wanted.rstrip(), spelling


@pytest.mark.parametrize("name", GEMMA_4)
def test_each_gemma_4_template_trains_the_thought_in_its_channel(name):
    for spelling, record in SPELLINGS.items():
        text = text_of(codec_of(name, '{"enable_thinking": true}'), record)
        assert text.endswith("<|turn>model\n<|channel>thought\nHm.\n<channel|>So.<turn|>"), spelling


@pytest.mark.parametrize(
    "name, thinks",
    [
        ("gemma4", True),
        ("qwen3_5_nothink", True),
        ("deepseekv3_v5", True),
        ("qwen2_5", False),
        ("mistral-common", False),
    ],
)
def test_without_a_place_for_it_the_run_stops_with_flags_that_work(name, thinks):
    for spelling, record in SPELLINGS.items():
        if spelling.startswith("think") and not thinks:  # it is the answer's own text there
            assert "Hm.\n</think>" in text_of(codec_of(name), record)
            continue
        with pytest.raises(SetupError, match="has reasoning") as raised:
            text_of(codec_of(name), record, ["id"])
        flags = pasted(str(raised.value))
        ignored = flags.pop("data.ignore_fields")
        assert "id" in ignored and bool(flags) == thinks
        plain = text_of(codec_of(name), {"messages": [ASK, ANSWER]})
        assert text_of(codec_of(name), record, ignored) == plain, spelling
        if thinks:
            kwargs = {key.partition(".")[2]: value for key, value in flags.items()}
            assert text_of(codec_of(name, json.dumps(kwargs)), record).count("Hm.") == 1, spelling


def test_ignoring_reasoning_leaves_out_every_spelling_and_reports_none():
    for spelling, record in SPELLINGS.items():
        account = ReadState(ignored=frozenset({"reasoning"}))
        answer = read_record(record, account).messages[-1]
        # A record's own `reasoning` that is no thought is all that the name means there.
        kept = "Hm." if spelling == "beside a setting" else ""
        assert (answer.content, answer.reasoning, account.unused) == ("So.", kept, set()), spelling


def test_two_thoughts_for_one_answer_make_a_bad_record():
    record = {"messages": [ASK, said("assistant", IN_TEXT["think"], reasoning="No.")]}
    with pytest.raises(RecordError, match="text and its field hold different reasoning"):
        text_of(codec_of("gptoss"), record)
