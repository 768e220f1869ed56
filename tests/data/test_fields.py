"""Every field is used, or is named, or makes its record bad. Every dialect reads alike."""

import copy
import json
import random

import pytest

from finetune.config.flags import read_flags
from finetune.config.parsing import overridden
from finetune.data import encoding
from finetune.data.checks import skipped_records
from finetune.data.diagnostics import statistics
from finetune.data.fields import ReadState
from finetune.data.records.forms import as_record, read_record
from finetune.data.sources.mapping import RecordMapping
from finetune.errors import BadData
from finetune.tokenizer.conversation import RecordError
from tests.data.helpers import offered, prepared, records, share_gpt, warnings_of, without_ids
from tests.support import tiny
from tests.support.conversations import hf_codec, said
from tests.support.records import ANSWER, ASK, FUNCTION, TOOL, damaged, parse_record
from utils import reformat_data

SCHEMA = FUNCTION["parameters"]
NAMED = {"name": "add", "description": "Adds"}
CALLS = [{"name": "add", "arguments": {"a": number}} for number in (1, 2)]
RESULTS = [{"sum": 1}, {"sum": 2}]
RESULT_TEXTS = [json.dumps(result) for result in RESULTS]
SYSTEM = said("system", "Help.")
OPENAI = {
    "tools": [TOOL],
    "messages": [
        SYSTEM,
        said("user", [{"type": "text", "text": "1+2?"}]),
        said("assistant", "Wait.", tool_calls=[{"type": "function", "function": c} for c in CALLS]),
        *(said("tool", text) for text in RESULT_TEXTS),
        ANSWER | {"reasoning_content": "Hm."},
    ],
}
SHARE_GPT_ANSWER = {"from": "gpt", "value": "3", "thinking": "Hm."}


def tagged(tag, texts):
    return "\n".join(f"<{tag}>\n{text}\n</{tag}>" for text in texts)


def valued(kind, value):
    return {"type": kind, "value": value}


DIALECTS = {
    "openai": OPENAI,
    "anthropic": {
        "system": [{"type": "text", "text": "Help."}],
        "tools": [NAMED | {"input_schema": SCHEMA}],
        "messages": [
            ASK,
            said(
                "assistant",
                [
                    {"type": "text", "text": "Wait."},
                    *(
                        {"type": "tool_use", "id": f"t{n}", "name": "add", "input": {"a": n}}
                        for n in (1, 2)
                    ),
                ],
            ),
            said(
                "user",
                [
                    {"type": "tool_result", "tool_use_id": "t1", "content": RESULT_TEXTS[0]},
                    {
                        "type": "tool_result",
                        "tool_use_id": "t2",
                        "content": [{"type": "text", "text": RESULT_TEXTS[1]}],
                    },
                ],
            ),
            said(
                "assistant",
                [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "3"}],
            ),
        ],
    },
    "bedrock": {
        "system": [{"text": "Help."}],
        "toolConfig": {"tools": [{"toolSpec": NAMED | {"inputSchema": {"json": SCHEMA}}}]},
        "messages": [
            said("user", [{"text": "1+2?"}]),
            said(
                "assistant",
                [
                    {"text": "Wait."},
                    *(
                        {"toolUse": {"toolUseId": f"t{n}", "name": "add", "input": {"a": n}}}
                        for n in (1, 2)
                    ),
                ],
            ),
            said(
                "user",
                [
                    {"toolResult": {"toolUseId": "t1", "content": [{"json": RESULTS[0]}]}},
                    {"toolResult": {"toolUseId": "t2", "content": [{"text": RESULT_TEXTS[1]}]}},
                ],
            ),
            said(
                "assistant",
                [{"reasoningContent": {"reasoningText": {"text": "Hm."}}}, {"text": "3"}],
            ),
        ],
    },
    "gemini": {
        "systemInstruction": {"role": "system", "parts": [{"text": "Help."}]},
        "tools": [{"functionDeclarations": [NAMED | {"parameters": {"type": "OBJECT"}}]}],
        "contents": [
            {"role": "user", "parts": [{"text": "1+2?"}]},
            {
                "role": "model",
                "parts": [
                    {"text": "Wait."},
                    *({"functionCall": {"name": "add", "args": {"a": n}}} for n in (1, 2)),
                ],
            },
            {
                "role": "function",
                "parts": [{"functionResponse": {"name": "add", "response": r}} for r in RESULTS],
            },
            {"role": "model", "parts": [{"text": "Hm.", "thought": True}, {"text": "3"}]},
        ],
    },
    "hermes": {
        "tools": json.dumps([TOOL]),
        "conversations": [
            *share_gpt(
                ("system", "Help."),
                ("human", "1+2?"),
                ("gpt", "Wait.\n" + tagged("tool_call", map(json.dumps, CALLS))),
                ("tool", tagged("tool_response", RESULT_TEXTS)),
            ),
            SHARE_GPT_ANSWER,
        ],
    },
    "one observation": {
        "system": "Help.",
        "tool_defs": [FUNCTION],
        "conversations": [
            *share_gpt(
                ("human", "1+2?"),
                ("gpt", "Wait."),
                ("function_call", json.dumps(CALLS)),
                ("observation", json.dumps(RESULTS)),
            ),
            SHARE_GPT_ANSWER,
        ],
    },
    "llama-factory": {
        "messages": [
            said("system", [valued("text", "Help."), valued("tools", json.dumps([TOOL]))]),
            said("user", [valued("text", "1+2?")], loss_weight=0.0),
            said(
                "assistant",
                [valued("text", "Wait."), *(valued("tool_call", json.dumps(c)) for c in CALLS)],
            ),
            *(said("tool", [valued("text", text)]) for text in RESULT_TEXTS),
            said("assistant", [valued("reasoning", "Hm."), valued("text", "3")], loss_weight=1.0),
        ]
    },
    "cohere, with arguments encoded twice": {
        "messages": [
            said("System", "Help.", tools=[TOOL]),
            said("User", "1+2?"),
            said(
                "Chatbot",
                "Wait.",
                tool_calls=[
                    {"name": "add", "arguments": json.dumps(json.dumps({"a": n}))} for n in (1, 2)
                ],
            ),
            *(said("Tool", result) for result in RESULTS),
            {"role": "CHATBOT", "message": "3", "reasoning": "Hm."},
        ]
    },
}
FORMS = DIALECTS | {
    "bare list": [ASK, ANSWER],
    "alpaca": {"instruction": "a", "input": "b", "output": "c", "history": [["d", "e"]]},
    "question": {"question": "a", "answer": [{"type": "text", "text": "b"}]},
    "trl": {"prompt": [ASK], "completion": [ANSWER]},
    "glaive": {"system": "SYSTEM: a", "chat": "USER: a\n\nASSISTANT: b"},
    "functions": {
        "functions": [FUNCTION],
        "interactions": [ASK, {"role": "assistant", "function_call": CALLS[0]}],
    },
    "text": {"text": "a"},
}


def read(record, *ignored, **columns):
    state = ReadState(columns, frozenset(ignored))
    return as_record(read_record(record, state)), state


def trained(record, *ignored):
    item = read_record(record, ReadState(ignored=frozenset(ignored)))
    return [message.content for message in item.messages if message.trained]


@pytest.mark.parametrize("name", DIALECTS)
def test_every_dialect_gives_the_same_conversation(name):
    calls = [
        {"type": "function", "function": {"name": "add", "arguments": f'{{"a": {number}}}'}}
        for number in (1, 2)
    ]
    record, state = read(DIALECTS[name])
    assert without_ids(record) == {
        "tools": [TOOL],
        "messages": [
            SYSTEM,
            ASK,
            said("assistant", "Wait.", tool_calls=calls),
            *(said("tool", text, name="add") for text in RESULT_TEXTS),
            ANSWER | {"reasoning_content": "Hm."},
        ],
    }
    assert not state.unused and not state.notes


def objects_in(value):
    """Each object of the form itself. Arguments, schemas and results are trained as they are."""
    if isinstance(value, list):
        for item in value:
            yield from objects_in(item)
    elif isinstance(value, dict) and "sum" not in value:
        yield value
        for name, item in value.items():
            if name not in ("arguments", "args", "input", "parameters", "input_schema", "json"):
                yield from objects_in(item)


@pytest.mark.parametrize("name", FORMS)
def test_an_unknown_field_at_any_level_is_reported(name):
    rng = random.Random(name)
    assert not read(FORMS[name])[1].unused
    for index in range(len(list(objects_in(FORMS[name])))):
        for value in ("word", 0, False, rng.random(), ["x"], {"y": 1}):
            record = json.loads(json.dumps(FORMS[name]))
            field = "".join(rng.choices("qxzQXZ", k=6))
            list(objects_in(record))[index][field] = value
            (path,) = read(record)[1].unused
            assert path.rpartition(".")[2] == field
            assert not read(record, path.lower())[1].unused
            assert not read(record, field.lower())[1].unused


def test_no_damaged_dialect_causes_a_traceback():
    rng = random.Random(0)
    forms = list(FORMS.values())
    chunk = [(n, 0, n, json.dumps(damaged(rng.choice(forms), rng))) for n in range(1500)]
    options = encoding.Options(512, "truncate", RecordMapping())
    result = encoding.encode_chunk(hf_codec("qwen3"), options, chunk)
    assert len(result.problems) > 200 and len(result.index) > 200


def test_unused_fields_are_counted_with_lines_that_can_be_pasted(zoo, tmp_path):
    (tmp_path / "a.csv").write_text("id,text,Mood: 1\n1,cold,sour\n2,warm,glad\n3,wet,\n")
    data = {"data": str(tmp_path / "a.csv")}
    with pytest.raises(BadData, match=r"unused: Mood: 1 \(2 record\(s\)\)\.") as stop:
        prepared(zoo, data=data)
    (ignoring,) = offered(stop.value)  # as an answer, it would spoil the third record
    quiet = prepared(zoo, data=overridden({"data": data}, read_flags(ignoring))["data"])
    assert statistics(quiet, 1)["unused_fields"] == {"id": 3}


def test_a_field_that_a_column_outranks_or_that_finds_no_use_is_named():
    record = {"q": "a", "prompt": "old", "completion": "b"}
    assert read(record, prompt="q")[1].unused == {"prompt"}
    assert read({"text": "a", "Reply": "b"}, completion="reply")[1].unused == {"Reply"}
    assert not read(tiny.chat("a", "b") | {"chat_template_kwargs": {"x": 1}})[1].unused


@pytest.mark.parametrize(
    "flag",
    [
        {"loss": False},
        {"train": False},
        {"Training": "false"},
        {"trainable": 0},
        {"loss_mask": 0},
        {"loss_weight": 0.0},
        {"weight": "0.00"},
        {"masked": True},
        {"weight": 1, "loss": False},
    ],
    ids=str,
)
def test_a_mask_makes_a_turn_or_a_record_context(flag):
    messages = [ASK, said("assistant", "bad", **flag), ASK, ANSWER]
    assert trained({"messages": messages}) == ["3"]
    assert trained({"messages": messages}, *(f"messages.{name.lower()}" for name in flag)) == [
        "bad",
        "3",
    ]
    assert trained({"prompt": "a", "completion": "bad"} | flag) == []
    with pytest.raises(RecordError, match="not to be trained"):
        parse_record({"text": "bad"} | flag, {})


@pytest.mark.parametrize("text_weight, call_weight", [(1, 0), (0, 1)])
def test_a_mask_on_only_one_row_of_a_turn_is_refused(text_weight, call_weight):
    rows = [
        said("assistant", "Wait.", weight=text_weight),
        said("tool_call", json.dumps(CALLS[0]), weight=call_weight),
    ]
    record = {"messages": [ASK, *rows, said("tool", "1"), ANSWER]}
    with pytest.raises(RecordError, match="one weight"):
        read(record)


def test_masked_and_unwanted_records_are_left_out_and_counted(zoo, tmp_path):
    rows = [
        tiny.chat("a", "b") | {"label": False},
        {"prompt": "a", "completion": "b", "Label": "false"},
        {"prompt": "a", "completion": "b", "weight": 0},
        {"messages": [ASK, ANSWER], "label": True},
    ]
    settings = {"data": tiny.write_jsonl(tmp_path / "a.jsonl", rows)}
    data = prepared(zoo, data=settings | {"columns": {"keep": "label"}})
    assert data.train[0].column("line").tolist() == [4]
    assert skipped_records(data.sources)["left_out"] == 3
    warnings = warnings_of(data)
    for text in ("2 of 4 records are left out", "1 of 4 records have no"):
        assert text in warnings
    data = prepared(zoo, data=settings | {"ignore_fields": ["Label"]})
    assert data.train[0].column("line").tolist() == [1, 2, 4]
    # A run that release 0.1 began has left them out.
    earlier = prepared(zoo, data=settings, stored={"data version": 2})
    assert earlier.train[0].column("line").tolist() == [4]


@pytest.mark.parametrize(
    "record, expected, unused",
    [
        ({"question": "a", "answer": "b", "content": "c"}, tiny.chat("a", "b"), {"content"}),
        ({"input": "a", "output": "b", "text": "ab"}, tiny.chat("a", "b"), {"text"}),
        ({"prompt": "a", "output": "b", "answer": 7}, tiny.chat("a", "b"), {"answer"}),
        ({"text": "a", "label": 0}, {"text": "a"}, {"label"}),
        ({"prompt": "a", "output": "b", "reasoning": "on"}, tiny.chat("a", "b"), {"reasoning"}),
        ({"messages": [ASK], "response": "3"}, tiny.chat("1+2?", "3"), set()),
        (
            {"instruction": "1+2?", "reasoning": "Hm.", "output": "3"},
            {"messages": [ASK, ANSWER | {"reasoning_content": "Hm."}]},
            set(),
        ),
        # Tags with no tools and no result, and a conversation as the answer, are only text.
        *(
            ({"prompt": "a", "completion": text}, tiny.chat("a", text), set())
            for text in (tagged("tool_call", ['{"name": "f"}']), json.dumps([ASK, ANSWER]))
        ),
    ],
)
def test_pairs(record, expected, unused):
    written, state = read(record)
    assert (written, state.unused) == (expected, unused)


CHAT = {"messages": [ASK, ANSWER]}


@pytest.mark.parametrize(
    "record, path",
    [
        (CHAT | {"videos": ["bird.mp4"]}, "videos"),
        ({"question": "a", "answer": "b", "Audio": {"bytes": b"x"}}, "Audio"),
        (CHAT | {"audio_path": "a.wav"}, "audio_path"),
        ({"messages": [ASK, ANSWER | {"images": ["aGk="]}]}, "messages.images"),
        ({"messages": [ASK, ANSWER | {"mask": 1}]}, "messages.mask"),
        ({"messages": [ASK, ANSWER | {"loss": 0.5}]}, "messages.loss"),
        (CHAT | {"loss_mask": [0, 1]}, "loss_mask"),
        (CHAT | {"apis": [TOOL]}, "apis"),
        ({"prompt": "a", "completion": "b", "tool_calls": CALLS}, "tool_calls"),
        (
            {"messages": [ASK, said("assistant", [{"text": "a", "train": False}])]},
            "messages.content.train",
        ),
        (
            {"messages": [ASK, ANSWER | {"tool_calls": [CALLS[0] | {"weight": 0}]}]},
            "messages.tool_calls.weight",
        ),
    ],
)
def test_a_field_that_matters_and_cant_be_followed_makes_the_record_bad(record, path):
    with pytest.raises(RecordError, match=f"add {path} to data.ignore_fields"):
        read(record)
    assert not read(record, path.lower())[1].unused


def test_an_image_in_a_result_is_refused_and_an_empty_image_column_is_not():
    record = copy.deepcopy(OPENAI)
    record["messages"][3]["content"] = [{"type": "image_url", "image_url": {"url": "a.png"}}]
    with pytest.raises(RecordError, match="image_url"):
        read(record)
    assert read(CHAT | {"images": [], "videos": "[]"})[0] == CHAT


def test_arrows_nulls_are_dropped_and_meant_ones_are_kept():
    def record(ask, properties):
        call = {"name": "f", "arguments": {"a": 1, "b": None}}
        return {
            "messages": [ask, said("assistant", None, tool_calls=[call])],
            "tools": [{"name": "f", "parameters": {"properties": properties}}],
        }

    def arguments_and_properties(record):
        item = parse_record(record, {})
        properties = item.tools[0]["function"]["parameters"]["properties"]
        return item.messages[1].calls[0].arguments, properties

    filled = record(ASK | {"tool_calls": None}, {"a": {"default": None}, "b": None})
    assert arguments_and_properties(filled) == ({"a": 1}, {"a": {}})
    assert read(filled)[1].notes == {"null_fill_ins"}
    meant = {"b": {"default": None}}
    assert arguments_and_properties(record(ASK, meant)) == ({"a": 1, "b": None}, meant)
    assert arguments_and_properties(record(ASK, {"a": {}, "b": None}))[1] == {"a": {}}


def test_reformatting_names_what_it_drops_once(tmp_path, capsys):
    path = tmp_path / "a.jsonl"
    tiny.write_jsonl(path, [CHAT | {"topic": "sums"}] * 2 + [{"text": ""}] * 30)
    reformat_data.main([str(path)])
    err = capsys.readouterr().err
    assert "topic (2 record(s))" in err and "30 records" in err and err.count("is empty") == 1
    assert records(path) == [CHAT] * 2


def test_reformatting_keeps_what_training_must_not_miss(tmp_path):
    record = CHAT | {"label": False, "context": "It is green."}
    reformat_data.main([tiny.write_jsonl(tmp_path / "a.jsonl", [record])])
    assert json.loads((tmp_path / "a.jsonl").read_text()) == record
