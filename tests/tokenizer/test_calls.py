"""Calls and results in each spelling give what transformers writes for the plainest one."""

import json
import shutil
from collections import Counter

import pytest
import transformers

from finetune.data.fields import ReadState
from finetune.data.records.forms import read_record
from finetune.export.hf_tokenizer import write_served
from finetune.io.hub import locate
from finetune.tokenizer.conversation import RecordError
from finetune.tokenizer.opening import open_codec
from finetune.weights.merge import AdapterInfo
from tests.support import tiny
from tests.support.conversations import (
    TOOLS,
    byte_codec,
    byte_tokenizer,
    call,
    said,
    template_text,
    turns,
)
from tests.tokenizer.flags import pasted

ASK = said("user", "How is it?")
ANSWER = said("assistant", "Mixed.")
OSLO, LIMA = call("abcdefgh1", {"city": "Oslo"}), call("abcdefgh2", {"city": "Lima"})
SNOW, FOG = (
    said("tool", "Snow", tool_call_id=OSLO["id"]),
    said("tool", "Fog", tool_call_id=LIMA["id"]),
)
FUNCTIONS = [OSLO["function"], LIMA["function"]]


def asks(*calls):
    return said("assistant", "", tool_calls=list(calls))


def item(kind, made, **more):
    return {"type": kind, "call_id": made["id"], "id": "item", "status": "completed", **more}


PLAINEST = [ASK, asks(OSLO, LIMA), SNOW, FOG, ANSWER]
SPELLINGS = {
    "results out of order": [ASK, asks(OSLO, LIMA), FOG, SNOW, ANSWER],
    "blocks out of order": [
        ASK,
        asks(OSLO, LIMA),
        said(
            "user",
            [
                {"type": "tool_result", "tool_use_id": m["tool_call_id"], "content": m["content"]}
                for m in (FOG, SNOW)
            ],
        ),
        ANSWER,
    ],
    "bare JSON": [
        ASK,
        said("assistant", json.dumps(FUNCTIONS)),
        said("tool", "Snow"),
        said("tool", "Fog"),
        ANSWER,
    ],
    "gemma": [
        ASK,
        ANSWER
        | {
            "tool_calls": [{"function": function} for function in FUNCTIONS],
            "tool_responses": [{"name": "weather", "response": text} for text in ("Snow", "Fog")],
        },
    ],
    "items": [
        ASK | {"type": "message"},
        {"type": "reasoning", "id": "item", "summary": [], "encrypted_content": "gAAA"},
        *(item("function_call", made, **made["function"]) for made in (OSLO, LIMA)),
        item("function_call_output", LIMA, output="Fog"),
        item("function_call_output", OSLO, output="Snow"),
        ANSWER,
    ],
    "harmony": [
        ASK,
        *(
            said("assistant", text, channel="commentary", recipient="functions.weather")
            for text in ('{"city": "Oslo"}', '{"city": "Lima"}')
        ),
        *(
            said("tool", text, name="functions.weather", channel="commentary", to="assistant")
            for text in ("Snow", "Fog")
        ),
        ANSWER | {"channel": "final"},
    ],
}


def assert_written_as(name, record, messages, tools=TOOLS):
    codec, account = byte_codec(template_text(name)), ReadState()
    samples = codec.samples(read_record(record, account), Counter())
    tokenizer = byte_tokenizer(template_text(name))
    wanted = tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)
    assert codec.decode(samples[-1].tokens) == wanted.rstrip() and not account.unused


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_results_follow_their_calls_in_every_spelling(spelling):
    assert_written_as("qwen2_5", {"tools": TOOLS, "messages": SPELLINGS[spelling]}, PLAINEST)


@pytest.mark.parametrize("name", ["gptoss", "llama3_1"])
def test_parallel_calls_follow_each_other_where_a_turn_has_only_one(name):
    record = {"tools": TOOLS, "messages": SPELLINGS["results out of order"]}
    assert_written_as(name, record, [ASK, asks(OSLO), SNOW, asks(LIMA), FOG, ANSWER])
    unanswered = {"tools": TOOLS, "messages": [ASK, asks(OSLO, LIMA)]}
    assert_written_as(name, unanswered, [ASK, asks(OSLO), asks(LIMA)])
    assert len(turns(byte_codec(template_text(name)), record)) == 3


def test_a_result_with_an_id_answers_only_its_own_call():
    with pytest.raises(RecordError, match="before the result of the call"):
        read_record({"messages": [ASK, asks(OSLO, LIMA), FOG, ANSWER]}, ReadState())


@pytest.mark.parametrize("write", [json.dumps, list])
def test_xlams_answers_are_calls_and_its_parameters_get_a_schema(write):
    parameters = {
        "city": {"description": "Its name", "type": "str"},
        "days": {"description": "Which", "type": "List[int], optional"},
    }
    properties = {
        "city": {"description": "Its name", "type": "string"},
        "days": {"description": "Which", "type": "array", "items": {"type": "integer"}},
    }
    schema = {"type": "object", "properties": properties, "required": ["city"]}
    function = TOOLS[0]["function"]
    record = {
        "query": ASK["content"],
        "answers": write(FUNCTIONS),
        "tools": write([function | {"parameters": parameters}]),
    }
    tools = [{"type": "function", "function": function | {"parameters": schema}}]
    assert_written_as("qwen2_5", record, [ASK, asks(OSLO, LIMA)], tools)


def test_json_that_calls_no_listed_tool_stays_text():
    messages = [ASK, said("assistant", '{"name": "rain", "arguments": {}}')]
    assert_written_as("qwen2_5", {"tools": TOOLS, "messages": messages}, messages)


def test_only_a_template_that_needs_it_gets_a_description_or_one_system_message():
    bare = {"name": "weather", "parameters": TOOLS[0]["function"]["parameters"]}
    systems = [said("system", "Be brief."), said("system", "Be kind.")]
    tools = [{"type": "function", "function": bare}]
    record = {"tools": tools, "messages": [*systems, ASK, ANSWER]}
    assert_written_as("qwen2_5", record, record["messages"], tools)
    joined = [said("system", "Be brief.\n\nBe kind."), ASK, ANSWER]
    assert_written_as("gptoss", record, joined, [{"function": bare | {"description": ""}}])


def test_a_mark_that_cannot_be_followed_makes_a_bad_record():
    record = {"messages": [ASK | {"train": True}, ANSWER]}
    with pytest.raises(RecordError, match="only answers can be") as raised:
        read_record(record, ReadState())
    ignored = pasted(str(raised.value))["data.ignore_fields"]
    assert read_record(record, ReadState(ignored=frozenset(ignored))).messages[-1].trained
    rows = [said("assistant", "Wait.", weight=0), said("tool_call", json.dumps(FUNCTIONS))]
    with pytest.raises(RecordError, match="give them one weight"):
        read_record({"messages": [ASK, *rows]}, ReadState())


def test_the_template_for_tools_is_read_from_its_folder_and_exported(zoo, tmp_path):
    folder = shutil.copytree(zoo.hf(), tmp_path / "model")
    templates = {"default": tiny.TEMPLATE, "tool_use": template_text("qwen2_5")}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = templates
    tokenizer.save_pretrained(folder)
    assert (folder / "additional_chat_templates/tool_use.jinja").exists()
    files = locate(str(folder))
    ((context, _),) = turns(open_codec(files), {"tools": TOOLS, "messages": [ASK, ANSWER]})
    wanted = tokenizer.apply_chat_template([ASK], tools=TOOLS, add_generation_prompt=True)
    assert context == wanted["input_ids"]
    (tmp_path / "out").mkdir()
    write_served(tmp_path / "out", files, AdapterInfo())
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == templates
