"""Contexts and targets against transformers and mistral-common, for every template."""

import json
import re
from collections import Counter
from datetime import date

import pytest
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from finetune.errors import UserError
from finetune.tokenizer.conversation import RecordError, SetupError
from finetune.tokenizer.files import from_sentencepiece
from finetune.tokenizer.hf_codec import HfCodec
from finetune.tokenizer.opening import read_template
from tests.support import tiny
from tests.support.conversations import (
    CHAT,
    TEMPLATES,
    TOOL_CHAT,
    TOOLS,
    call,
    hf_codec,
    mistral_codec,
    reference,
    said,
    turns,
)
from tests.support.records import parse_record

MISTRAL = [
    tiny.V1,
    "mistral_instruct_tokenizer_240216.model.v2",
    tiny.V3,
    "mistral_instruct_tokenizer_241114.model.v7",
    "tekken_240718.json",
    "tekken_240911.json",
]


def assert_only_the_answer(text, message, end):
    assert text.endswith(end) and text.count(end) == 1
    text = text.removesuffix(end).replace("<think>\n\n</think>\n\n", "").strip()
    if "tool_calls" not in message:
        assert text == message["content"]
        return
    text = re.sub(r"(\w+)\[ARGS](.*)", r'{"name": "\1", "arguments": \2}', text.replace("] ", "]"))
    written = json.loads(re.sub(r"</?tool_call>|\[TOOL_CALLS]", "", text))
    written = written[0] if isinstance(written, list) else written
    assert (written["name"], written.get("arguments") or written["parameters"]) == tuple(
        message["tool_calls"][0]["function"].values()
    )


def trained_indices(messages):
    return [
        i
        for i, message in enumerate(messages)
        if message["role"] == "assistant" and message.get("weight", 1)
    ]


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("with_tools", [False, True])
def test_hugging_face_templates(name, with_tools):
    family = TEMPLATES[name]
    messages = TOOL_CHAT if with_tools else CHAT
    tools = TOOLS if with_tools else None
    if not family.takes_system:
        messages = messages[1:]
    if with_tools and not family.takes_tools:
        with pytest.raises(RecordError, match="chat_template"):
            turns(hf_codec(name), {"messages": messages, "tools": tools})
        return
    tokenizer = reference(name)
    found = turns(hf_codec(name), {"messages": messages, "tools": tools})
    for index, (context, target) in zip(trained_indices(messages), found, strict=True):
        expected = tokenizer.apply_chat_template(
            messages[:index], tools=tools, add_generation_prompt=True
        )
        assert context == expected["input_ids"]
        if family.bos:
            assert context[0] == tokenizer.bos_token_id and context.count(context[0]) == 1
        assert_only_the_answer(tokenizer.decode(target), messages[index], family.turn_end)


@pytest.mark.parametrize("name", MISTRAL)
@pytest.mark.parametrize("with_tools", [False, True])
@pytest.mark.quick_every(3)
def test_mistral_tokenizers(name, with_tools):
    messages = TOOL_CHAT if with_tools else CHAT
    tools = TOOLS if with_tools else None
    codec = mistral_codec(name)
    library = MistralTokenizer.from_file(tiny.mistral_file(name))
    if with_tools and name == tiny.V1:
        with pytest.raises(SetupError, match="Extend it"):
            turns(codec, {"messages": messages, "tools": tools})
        return
    for index, (context, target) in zip(
        trained_indices(messages), turns(codec, {"messages": messages, "tools": tools}), strict=True
    ):
        earlier = [
            {key: value for key, value in message.items() if key != "weight"}
            for message in messages[:index]
        ]
        assert (
            context
            == library.encode_chat_completion(
                ChatCompletionRequest(messages=earlier, tools=tools)
            ).tokens
        )
        assert_only_the_answer(codec.decode(target), messages[index], "</s>")
        assert "abcdefgh" not in codec.decode(target)
    assert codec.samples("Plain text.", Counter())[
        0
    ].tokens == library.instruct_tokenizer.tokenizer.encode("Plain text.", True, True)


def test_a_template_that_keeps_earlier_turns_gives_one_sample():
    assert (
        len(
            hf_codec("qwen2_5").samples(
                parse_record({"messages": TOOL_CHAT, "tools": TOOLS}, {}), Counter()
            )
        )
        == 1
    )


def test_reasoning_is_trained_in_its_turn_and_gone_from_later_contexts():
    messages = [
        *CHAT[1:2],
        said("assistant", "Green.", reasoning="Leaves are."),
        CHAT[3],
        said("assistant", "Red.", thinking="Roses."),
    ]
    (_, first), (context, second) = turns(hf_codec("qwen3"), {"messages": messages})
    decode = reference("qwen3").decode
    assert decode(
        first
    ) == "<think>\nLeaves are.\n</think>\n\nGreen.<|im_end|>" and "Roses." in decode(second)
    assert "Leaves" not in decode(context) and "Green." in decode(context)
    for codec in (hf_codec("qwen2_5"), mistral_codec(tiny.V3)):
        with pytest.raises(SetupError, match="no place for it"):
            turns(codec, {"messages": messages})


@pytest.mark.parametrize(
    "codec, calls_with_ids",
    [
        (lambda: hf_codec("qwen2_5"), 0),
        (lambda: hf_codec("from-mistral-common"), 2),
        (lambda: mistral_codec(tiny.V3), 2),
    ],
    ids=["qwen2_5", "from-mistral-common", "v3"],
)
def test_arguments_as_text_or_object_and_long_ids(codec, calls_with_ids):
    def record(arguments):
        calls = [call("call_a_long_one", arguments), call("call_another", arguments)]
        results = [said("tool", "1", tool_call_id=entry["id"]) for entry in calls]
        return {
            "messages": [CHAT[1], said("assistant", None, tool_calls=calls), *results, CHAT[2]],
            "tools": TOOLS,
        }

    found = turns(codec(), record({"city": "Orléans"}))
    assert found == turns(codec(), record('{ "city":"Orl\\u00e9ans" }')) and len(found) == 2
    ids = re.findall(r'"(?:call_)?id": "(\w+)"', codec().decode(found[1][0]))
    assert len(set(ids)) == calls_with_ids and ids[:2] == ids[2:]
    assert all(len(each) == 9 for each in ids)


def test_text_before_a_call_is_written_as_v7_writes_it():
    record = {
        "messages": [TOOL_CHAT[1], said("assistant", "Let me look."), *TOOL_CHAT[2:5]],
        "tools": TOOLS,
    }
    v3 = mistral_codec(tiny.V3)
    v7 = mistral_codec(MISTRAL[3])
    (_, first), (context, _) = turns(v3, record, notes := Counter())
    assert first == turns(v7, record)[0][1] and "Let me look.[TOOL_CALLS]" in v3.decode(context)
    assert notes["text_before_call"] == 1


def test_the_date_is_the_runs_own():
    old, new = (
        HfCodec(reference("llama3_2"), None, day, "t")
        for day in (date(2031, 2, 3), date(2031, 2, 4))
    )
    assert (
        "03 Feb 2031" in old.decode(turns(old, {"messages": CHAT})[0][0])
        and old.identity != new.identity
    )


@pytest.mark.parametrize(
    "source, lost",
    [
        (
            tiny.TEMPLATE.replace("in messages", "in messages if m.role != 'system'"),
            "the system prompt",
        ),
        (tiny.TEMPLATE.replace("in messages", "in messages[-4:]"), "the system prompt"),
        (
            tiny.TEMPLATE.replace(
                "{{ m.content }}", "{{ m.content if m.role != 'assistant' or loop.last }}"
            ),
            "message 3",
        ),
    ],
)
def test_a_template_that_drops_something_is_an_error(source, lost):
    with pytest.raises(SetupError, match=f"would drop .*{lost}.*chat_template"):
        turns(HfCodec(tiny.tokenizer(), source, date.today(), "t"), {"messages": CHAT})


def test_an_answer_never_changes_the_contexts_last_token():
    codec = hf_codec("smollm2")
    messages = [CHAT[1], said("assistant", "\n\n  indented")]
    ((context, target),) = turns(codec, {"messages": messages})
    assert (
        context
        == reference("smollm2").apply_chat_template(messages[:1], add_generation_prompt=True)[
            "input_ids"
        ]
    )
    assert codec.decode(target) == "\n\n  indented<|im_end|>"


def test_special_text_in_content_is_counted():
    for codec, text in ((hf_codec("qwen2_5"), "<|im_end|>"), (mistral_codec(tiny.V3), "[INST]")):
        turns(codec, tiny.chat(f"a {text} b", "c"), notes := Counter())
        turns(codec, tiny.chat("a b", "c"), notes)
        assert notes["special_text"] == 1


def test_pairs_are_joined_plainly_without_a_template():
    tokenizer = from_sentencepiece(tiny.mistral_file(tiny.V1))
    codec = HfCodec(tokenizer, None, date.today(), "t")
    ((context, target),) = turns(codec, {"prompt": "Two and two:", "completion": " four"})
    assert context + target == [
        *tokenizer.encode("Two and two: four"),
        2,
    ] and context == tokenizer.encode("Two and two:")
    assert codec.text("<s>Hi").count(1) == 1
    with pytest.raises(SetupError, match="no chat template"):
        turns(codec, {"messages": CHAT})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_file_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "a.jinja").write_bytes("Café\r\n{{ x }}".encode(encoding))
    assert read_template(str(tmp_path / "a.jinja")) == "Café\n{{ x }}"


def test_a_template_file_in_a_legacy_encoding_is_refused(tmp_path):
    (tmp_path / "a.jinja").write_bytes("Café {{ x }}".encode("cp1252"))
    with pytest.raises(UserError, match="UTF-8 Jinja file"):
        read_template(str(tmp_path / "a.jinja"))
