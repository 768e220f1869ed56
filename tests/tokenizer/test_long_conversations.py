"""Long conversations give the samples that turn-by-turn work would, for much less."""

from collections import Counter

import pytest

from finetune.tokenizer.codec import head_past_limit
from finetune.tokenizer.conversation import Call, Conversation, Message, RecordError
from finetune.tokenizer.mistral_codec import MistralCodec
from finetune.tokenizer.template import Template
from tests.support import tiny
from tests.support.conversations import (
    TOOLS,
    byte_codec,
    mistral_codec,
    template_text,
    trl_templates,
)

NUMBERED = tiny.TEMPLATE.replace("{{ m.content }}", "{{ loop.index }}. {{ m.content }}")


def chat(count):
    messages = []
    for number in range(count):
        messages.append(Message("user", f"Question {number:04}?"))
        messages.append(Message("assistant", f"Answer {number:04}.", trained=number % 5 != 3))
    return Conversation(messages)


def agent(count, questions=1, reasoning=""):
    messages = []
    for question in range(questions):
        messages.append(Message("user", f"Question {question}?"))
        for number in range(count):
            call = Call("weather", {"city": f"{number:04}"}, f"{question:04}{number:05}")
            messages.append(Message("assistant", calls=[call], reasoning=reasoning, trained=True))
            messages.append(Message("tool", "Fog.", call_id=call.id, name=call.name))
        messages.append(Message("assistant", "Foggy.", trained=True))
    return Conversation(messages, TOOLS)


def codec_of(name):
    if name == tiny.V3:
        return mistral_codec(name)
    return byte_codec(NUMBERED if name == "numbered" else template_text(name))


def outcome(codec, conversation):
    notes = Counter()
    try:
        return codec.samples(conversation, notes), notes
    except RecordError as error:
        return str(error)


FEW = ["qwen2_5", "qwen3", "gptoss", "gemma4", "llama3_1", "lfm2_2_5", "numbered", tiny.V3]
REST = [pytest.param(name, marks=pytest.mark.slow) for name in trl_templates() if name not in FEW]


@pytest.mark.parametrize("name", FEW + REST)
def test_chained_turns_are_those_made_one_by_one(name, monkeypatch):
    codec = codec_of(name)
    conversations = [chat(22), agent(9, questions=2), agent(9, questions=2, reasoning="Hm.")]
    chained = [outcome(codec, conversation) for conversation in conversations]
    monkeypatch.setattr("finetune.tokenizer.codec.FEW_TURNS", 1000)
    assert chained == [outcome(codec, conversation) for conversation in conversations]


def kept(samples, limit):
    """Each target that truncation leaves, with all that precedes it."""
    return [
        (sample.tokens[:start], sample.tokens[start : min(stop, limit)])
        for sample in samples
        for start, stop in sample.spans
        if start < limit
    ]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "gptoss", tiny.V3])
def test_a_limit_loses_no_target_within_it(name):
    codec = codec_of(name)
    # Where a question drops the reasoning before it, a context past the limit comes back under.
    reasoning = "Hm. " * 150 if name in ("qwen3", "gptoss") else ""
    for conversation in (chat(30), agent(3, questions=5, reasoning=reasoning)):
        whole = codec.samples(conversation, Counter())
        longest = max(len(sample.tokens) for sample in whole)
        for limit in range(20, longest, longest // 12):
            limited = codec.samples(conversation, Counter(), limit)
            assert kept(limited, limit) == kept(whole, limit)
            assert max(len(sample.tokens) for sample in limited) > limit


@pytest.mark.parametrize("characters", [8, 0.1], ids=["guessed right", "guessed short"])
@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", tiny.V3])
def test_the_start_alone_gives_the_targets_of_the_whole(name, characters, monkeypatch):
    monkeypatch.setattr("finetune.tokenizer.codec.CHARACTERS_A_TOKEN", characters)
    codec = codec_of(name)
    conversation = chat(40)
    assert head_past_limit(conversation, 50 if characters > 1 else 200)
    for limit in (50, 200):
        limited = codec.samples(conversation, Counter(), limit)
        assert kept(limited, limit) == kept(codec.samples(conversation, Counter()), limit)
        assert max(len(sample.tokens) for sample in limited) > limit


def test_messages_far_past_the_limit_are_not_converted(monkeypatch):
    codec = codec_of("qwen2_5")
    sizes = []
    original = codec.turns

    def counting(conversation, notes):
        sizes.append(len(conversation.messages))
        return original(conversation, notes)

    monkeypatch.setattr(codec, "turns", counting)
    codec.samples(chat(1000), Counter(), 100)
    assert 0 < max(sizes) < 200


@pytest.fixture
def work(monkeypatch):
    """Counts the messages that are written out, which is steadier than a clock."""
    counts = []
    for owner, name in ((Template, "render"), (MistralCodec, "_context")):
        original = getattr(owner, name)

        def counting(self, messages, *args, original=original, **kwargs):
            counts.append(len(messages))
            return original(self, messages, *args, **kwargs)

        monkeypatch.setattr(owner, name, counting)

    def measure(name, conversation, limit):
        counts.clear()
        codec_of(name).samples(conversation, Counter(), limit)
        return sum(counts)

    return measure


@pytest.mark.parametrize("name, make", [("qwen2_5", chat), ("qwen2_5", agent), (tiny.V3, chat)])
def test_ten_times_the_turns_is_ten_times_the_work(work, name, make):
    assert work(name, make(1000), None) < 11 * work(name, make(100), None)


@pytest.mark.parametrize("make", [chat, agent])
@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", tiny.V3])
def test_turns_past_the_limit_are_not_written_out(work, name, make):
    assert work(name, make(1000), 1000) == work(name, make(100), 1000) > 0
