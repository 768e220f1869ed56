"""A generated answer is parsed into a row that trains the very tokens that were generated."""

import json
from collections import Counter
from dataclasses import replace

import pytest
from trl.chat_template_utils import add_response_schema, parse_response

from finetune.data.records.generated import answer_fields, row_of
from finetune.data.sources.mapping import RecordMapping
from finetune.tokenizer.conversation import RecordError
from finetune.tokenizer.parsing import is_malformed, parse_answer
from tests.support import tiny
from tests.support.conversations import (
    byte_codec,
    byte_tokenizer,
    call,
    hf_codec,
    mistral_codec,
    said,
    template_text,
    trl_templates,
)
from tests.support.records import parse_record

ARGUMENTS = {
    "city": 'São "Paulo", (b): {c}',
    "code": "7",
    "script": "  if a:\n    b",
    "days": 3,
    "scale": 2.0,
    "exact": True,
    "more": {"list": [1, "x"]},
}
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", dict: "object"}
_PROPERTIES = {
    name: {"type": _TYPES[type(value)], "description": "It"} for name, value in ARGUMENTS.items()
}
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": []}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "", "parameters": _SCHEMA}}
]
CALL, OTHER = call("abcdefgh1", ARGUMENTS), call("abcdefgh2", {})
QUESTION = said("user", "Well?")
RESULT = said("tool", "Snow", tool_call_id="abcdefgh1", name="weather")
THINKING = {"enable_thinking": True, "thinking": True}
WHY = {"reasoning_content": "First this.\n\nThen that."}
TURNS = {
    "text": [said("assistant", 'Pear, é ✓.\n\n{"name": "pear", "arguments": {}} f(x)')],
    "reasoning": [said("assistant", "Pear.", **WHY)],
    "tags": [said("assistant", "<think>First this.</think> Pear.")],
    "call": [said("assistant", "", tool_calls=[CALL])],
    "call after text": [said("assistant", "I will look.", tool_calls=[CALL])],
    "call after reasoning": [said("assistant", "", tool_calls=[CALL], **WHY)],
    "calls": [said("assistant", "", tool_calls=[CALL, OTHER])],
    "call answered": [
        said("assistant", "", tool_calls=[CALL], **WHY),
        RESULT,
        said("assistant", "It snows.", **WHY),
    ],
}
FAMILIES = "qwen2_5 qwen3 qwen3_5_think gptoss llama3_1 gemma4_v5 glm4moe glm5"
MORE_FAMILIES = "lfm2_2_5 deepseekv3 deepseekv4_1_flash mistral_large_4 inkling muse_spark cohere2"
QUICK = f"{FAMILIES} {MORE_FAMILIES}".split()


def last_turns(codec, conversation):
    """The context and targets of the last answer's turns. Some formats give each call a turn."""
    for message in conversation.messages[:-1]:
        message.trained = False
    samples = codec.samples(conversation, Counter())
    return [(s.tokens[:start], s.tokens[start:stop]) for s in samples for start, stop in s.spans]


def generated(codec, kinds=TURNS):
    """Yields each answer that the format can write in one turn, with its tokens."""
    for kind in kinds:
        for tools in (TOOLS, []) if "call" in kind else ([],):
            record = {"messages": [QUESTION, *TURNS[kind]], "tools": tools}
            conversation = parse_record(record, {})
            try:
                turns = last_turns(codec, conversation)
            except RecordError:
                continue
            if len(turns) == 1:
                yield kind, record, conversation, *turns[0]
            break


def check_round_trips(codec, tried=TURNS):
    kinds = []
    for kind, record, conversation, context, target in generated(codec, tried):
        if kind == "tags" and "reasoning" in kinds:
            continue  # The format has white space of its own around the reasoning.
        *history, wanted = conversation.messages
        asked = replace(conversation, messages=history)
        assert codec.prompt(asked) == context, kind
        text = codec.decode(target[:-1])
        answer = parse_answer(codec, context, text, asked.tools)
        assert not is_malformed(answer, asked.tools), text
        if kind == "tags":
            wanted = replace(wanted, content="Pear.", reasoning="First this.")
        if kind == "call after text" and "analysis" in text:  # gpt-oss's template makes it that
            wanted = replace(wanted, content="", reasoning=wanted.content)
        assert (answer.content, answer.reasoning) == (wanted.content, wanted.reasoning), text
        ours, theirs = ([[c.name, c.arguments] for c in each.calls] for each in (answer, wanted))
        assert json.dumps(ours, sort_keys=True) == json.dumps(theirs, sort_keys=True), text

        # The record keeps another answer, which must not be the one that is trained.
        record["messages"][-1] = said("assistant", "An earlier answer.")
        fields = answer_fields(codec, asked, answer, text) | {"finish_reason": "stop"}
        mapping = RecordMapping()
        state = mapping.new_read_state()
        read = mapping.read(json.loads(json.dumps(row_of(record, fields))), state)
        (sample,) = codec.samples(read, Counter())
        assert codec.decode(sample.tokens) == codec.decode(context + target), kind
        assert sample.tokens == context + target
        assert sample.spans == [(len(context), len(sample.tokens))] and not state.unused
        kinds.append(kind)
    return kinds


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[] if n in QUICK else [pytest.mark.slow]) for n in trl_templates()],
)
def test_a_templates_own_answers_train_the_same_tokens(name):
    source = template_text(name)
    # This one does not escape the quotation marks in an argument, so its own call is malformed.
    tried = ["text", "reasoning"] if name == "lfm2_2_5_vl_v2" else TURNS
    kinds = check_round_trips(byte_codec(source), tried)
    if "thinking" in source:
        kinds += check_round_trips(byte_codec(source, THINKING), tried)
    assert "text" in kinds and {"reasoning", "tags"} & set(kinds)
    assert "call" in kinds or name not in QUICK[:-1]


@pytest.mark.parametrize(
    "name",
    [
        tiny.V3,
        "mistral_instruct_tokenizer_241114.model.v7",
        pytest.param("tekken_240911.json", marks=pytest.mark.slow),
    ],
)
def test_mistrals_own_answers_train_the_same_tokens(name):
    assert {"text", "call", "calls"} <= set(check_round_trips(mistral_codec(name)))


def test_reasoning_that_the_prompt_has_opened_is_not_opened_again():
    codec = byte_codec(template_text("deepseekv3_v5_training"), {"thinking": True})
    ((_, _, _, context, target),) = generated(codec, ["tags"])
    assert codec.decode(context + target).count("<think>") == 1


@pytest.mark.parametrize("name", FAMILIES.split())
def test_trl_parses_the_same_message(name):
    codec = byte_codec(template_text(name), {"enable_thinking": True})
    tokenizer = add_response_schema(byte_tokenizer(template_text(name)))
    answers = list(generated(codec, ["reasoning", "call", "call after reasoning"]))
    assert answers
    for _, _, _, context, target in answers:
        ours = parse_answer(codec, context, codec.decode(target[:-1]), TOOLS)
        theirs = parse_response(tokenizer, target, prefix=context, tools=TOOLS)
        assert ours.content == theirs["content"]
        assert ours.reasoning == (theirs.get("reasoning_content") or theirs.get("thinking") or "")
        for own, other in zip(ours.calls, theirs.get("tool_calls", []), strict=True):
            function = other["function"]
            function["arguments"]["script"] = own.arguments["script"]  # it strips the indent
            assert (own.name, own.arguments) == (function["name"], function["arguments"])


@pytest.mark.parametrize("name", QUICK[:-1])
def test_an_answer_that_ends_early_loses_nothing_and_is_not_clean(name):
    codec = byte_codec(template_text(name), THINKING)
    answers = list(generated(codec, ["reasoning", "call"]))
    assert answers
    for kind, _, _, context, target in answers:
        last_words = "Then th" if kind == "reasoning" else "Paulo"
        text = "".join(codec.decode(target).partition(last_words)[:2])
        answer = parse_answer(codec, context, text, TOOLS)
        assert is_malformed(answer, TOOLS) and not answer.calls
        if kind == "reasoning":
            assert (answer.reasoning, answer.content) == ("First this.\n\nThen th", "")
        else:
            assert "weather" in answer.content and answer.content.endswith("Paulo")


GOOD = '<tool_call>\n{"name": "weather", "arguments": {}}\n</tool_call>'


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>{"name": "weather", "arguments": {"a": }}</tool_call>',
        '<tool_call>{"name": "weather", "arguments": [1]}</tool_call>',
        '<tool_call>{"name": "weather", "arguments": {}, "city": "Oslo"}</tool_call>',
        '<tool_call>{"name": "weather", "arguments": {}} and more</tool_call>',
        "<tool_call><function=weather>Oslo</function></tool_call>",
        "<tool_call>weather<arg_key>city</arg_key></tool_call>",
        "<tool_call></tool_call>",
        "[TOOL_CALLS][]",
        "[TOOL_CALLS]weather(",
        "<|tool_call>call:weather{city:Oslo}<tool_call|>",
        "<|tool_call_start|>[weather(city=Oslo)]<|tool_call_end|>",
        f"Looking.\n{GOOD}\n{GOOD[:-3]}",
    ],
)
def test_a_malformed_call_stays_text(text):
    answer = parse_answer(mistral_codec(tiny.V3), [1], text, TOOLS)
    assert (answer.content, answer.calls) == (text, []) and is_malformed(answer, TOOLS)


@pytest.mark.parametrize(
    "text", ['Use `split("</think>")`.', "It opens with <think>.", "print(1)", " a\n", "[1, 2]", ""]
)
def test_ordinary_text_is_left_as_it_is(text):
    answer = parse_answer(mistral_codec(tiny.V3), [1], text, TOOLS)
    assert (answer.content, answer.reasoning) == (text, "") and not is_malformed(answer, TOOLS)


def test_gpt_oss_names_its_tool_after_the_channel_unlike_its_template():
    text = (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>"
        "Looking.<|end|><|start|>assistant<|channel|>commentary to=functions.weather "
        '<|constrain|>json<|message|>{"days":3}'
    )
    answer = parse_answer(byte_codec(template_text("gptoss")), [1], text, TOOLS)
    assert (answer.reasoning, answer.content) == ("Hm.", "Looking.")
    assert [(each.name, each.arguments) for each in answer.calls] == [("weather", {"days": 3})]


def test_calls_stay_in_the_row_as_text_where_the_template_writes_none():
    codec = byte_codec(tiny.TEMPLATE)
    asked = parse_record(tiny.chat("a", "b"), {})
    answer = parse_answer(codec, [1], GOOD, [])
    assert answer.calls
    fields = answer_fields(codec, asked, answer, GOOD)
    assert fields == {"completion": GOOD, "reasoning": "", "tool_calls": []}


@pytest.mark.parametrize(
    "opened",
    [
        pytest.param(lambda: hf_codec("qwen3"), id="byte-level"),
        pytest.param(lambda: hf_codec("gemma3"), id="byte fallback"),
        pytest.param(lambda: mistral_codec(tiny.V3), id="SentencePiece"),
        pytest.param(
            lambda: mistral_codec("tekken_240911.json"), id="Tekken", marks=pytest.mark.slow
        ),
    ],
)
def test_each_tokens_bytes_are_what_decoding_adds(opened):
    codec = opened()
    table = codec.token_bytes()
    assert len(table) == codec.size
    anchor = codec.text("a")[-1:]
    for token in [*range(1100), *range(1100, codec.size, 37), *codec.special_ids]:
        assert table[token].decode(errors="replace") == codec.decode_after(anchor, [token])
    text = "a 。🦩𒀀 é\n\n  end"
    tokens = [token for token in codec.text(text) if token not in codec.special_ids]
    assert any("\ufffd" in codec.decode([token]) for token in tokens)
    assert b"".join(table[token] for token in tokens).decode().lstrip() == text
