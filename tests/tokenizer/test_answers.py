"""Reasoning, generation marks, template variables, and text that a template has written."""

import json
import shutil
from collections import Counter
from datetime import date

import pytest
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from finetune.errors import UserError
from finetune.io.hub import locate
from finetune.tokenizer.conversation import Conversation, Message, RecordError, SetupError
from finetune.tokenizer.files import copy_tokenizer, from_mistral_file
from finetune.tokenizer.hf_codec import HfCodec
from finetune.tokenizer.mistral_codec import MistralCodec
from finetune.tokenizer.opening import open_codec
from tests.support import tiny
from tests.support.conversations import (
    TOOL_CHAT,
    TOOLS,
    byte_codec,
    hf_codec,
    mistral_codec,
    said,
    template_text,
    turns,
)
from tests.tokenizer.kinds import KINDS

EMPTY_THOUGHT = "<think>\n\n</think>\n\n"
THINKING_OFF = {"enable_thinking": False}


def shown(codec, record, notes=None, template_kwargs=None):
    found = turns(codec, record, notes, template_kwargs)
    return [(codec.decode(context), codec.decode(target)) for context, target in found]


@pytest.mark.parametrize(
    "name, answer, target",
    [
        ("glm4_7", "Pear.", "</think>Pear.<eos>"),
        ("nemotron_3_nano", "Pear.", "</think>Pear.<|im_end|>"),
        ("olmo3_think", "Pear.", "</think>\n\nPear.<eos>"),
        ("qwen3_8", "<think>Hm.</think>No.", "Hm.\n</think>\n\nNo.<|im_end|>"),
        ("gemma4_v10", "Pear.", "Pear.<turn|>"),
        (
            "deepseek_r1_distill",
            "<think>\n7 times 13.\n</think>\n\nNo.",
            "7 times 13.\n</think>\n\nNo.<｜end▁of▁sentence｜>",
        ),
        (
            "deepseek_r1_distill",
            "7 times 13.</think>No.",
            "7 times 13.</think>No.<｜end▁of▁sentence｜>",
        ),
        (
            "qwen3",
            '<think>\nSplit.\n</think>\n\nUse s.split("</think>")[-1].',
            '<think>\nSplit.\n</think>\n\nUse s.split("</think>")[-1].<|im_end|>',
        ),
        (
            "qwen3",
            "Put it in <think> and </think>.",
            f"{EMPTY_THOUGHT}Put it in <think> and </think>.<|im_end|>",
        ),
        ("qwen3_5_nothink", "Cut at `</think>` first.", "Cut at `</think>` first.<|im_end|>"),
    ],
)
def test_the_target_goes_on_from_the_prompts_thought(name, answer, target):
    ((_, found),) = shown(byte_codec(template_text(name)), tiny.chat("Well?", answer))
    assert found == target


@pytest.mark.parametrize(
    "name, answer, cause",
    [
        ("deepseek_r1_distill", "Cut at `</think>` first.", "takes the </think> in an answer"),
        ("gemma4", "<|channel>thought\nHm.<channel|>No.", "thinking is off"),
        ("deepseek_r1_distill", "<think>\nIt never ends", "Close that tag"),
    ],
)
def test_an_answer_that_cannot_be_trained_whole_is_a_bad_record(name, answer, cause):
    with pytest.raises(RecordError, match=cause):
        turns(byte_codec(template_text(name)), tiny.chat("Well?", answer))


def test_a_prompt_that_opens_something_unknown_is_refused():
    source = tiny.TEMPLATE.replace("assistant\n{% endif", "assistant\n<plan>{% endif")
    with pytest.raises(RecordError, match="one way at inference"):
        turns(byte_codec(source), KINDS["plain"])


def test_a_templates_own_error_quotes_no_marker():
    source = "{{ raise_exception('Too long: ' + messages[0].content) }}"
    with pytest.raises(RecordError, match="Too long") as raised:
        turns(byte_codec(source), KINDS["plain"])
    assert "probe" not in str(raised.value)


def test_text_outside_the_generation_marks_is_context():
    answer = (
        "{% if m.role == 'assistant' %}Says: {% generation %}{{ m.content }}{% endgeneration %}"
        " (signed){% generation %} Bye.{% endgeneration %}{% else %}{{ m.content }}{% endif %}"
    )
    codec = byte_codec(tiny.TEMPLATE.replace("{{ m.content }}", answer))
    first, second = shown(codec, KINDS["plain"])
    assert first[0].endswith("assistant\nSays: ") and first[1] == "Pear."
    assert second[0].endswith("Pear. (signed)") and second[1] == " Bye.<|im_end|>"


def test_a_records_template_kwargs_override_the_runs():
    plain = byte_codec(template_text("qwen3"))
    off = byte_codec(template_text("qwen3"), THINKING_OFF)
    ((context, target),) = shown(off, KINDS["plain"])
    assert context.endswith(EMPTY_THOUGHT) and target == "Pear.<|im_end|>"
    assert shown(plain, KINDS["plain"], template_kwargs=THINKING_OFF) == [(context, target)]
    ((_, target),) = shown(off, KINDS["plain"], template_kwargs={"enable_thinking": True})
    assert target == f"{EMPTY_THOUGHT}Pear.<|im_end|>"
    assert off.decode(off.prompt(Conversation([Message("user", "Name a fruit.")]))) == context
    assert off.identity != plain.identity == byte_codec(template_text("qwen3"), {}).identity


def test_template_kwargs_without_an_effect_are_reported(zoo, capsys):
    for codec, count in (
        (hf_codec("qwen3"), 0),
        (hf_codec("qwen2_5"), 1),
        (mistral_codec(tiny.V3), 1),
    ):
        turns(codec, KINDS["plain"], notes := Counter(), THINKING_OFF)
        assert notes["unread_template_kwargs"] == count
    files = locate(str(zoo.hf()))
    open_codec(files, template_kwargs=THINKING_OFF)
    assert "sets enable_thinking" in capsys.readouterr().err
    with pytest.raises(UserError, match="can't set tools"):
        open_codec(files, template_kwargs={"tools": []})
    with pytest.raises(RecordError, match="can't set messages"):
        turns(hf_codec("qwen3"), KINDS["plain"], template_kwargs={"messages": []})


def test_the_tokenizer_can_be_chosen(zoo, tmp_path):
    both = shutil.copytree(zoo.hf("mistral", vocab_size=32768), tmp_path / "both")
    with pytest.raises(UserError, match="has no tekken.json"):
        open_codec(locate(str(both)), tokenizer="mistral")
    shutil.copy(tiny.mistral_file(tiny.V3), both / "tokenizer.model.v3")
    files = locate(str(both))
    assert isinstance(open_codec(files), HfCodec)
    assert isinstance(open_codec(files, tokenizer="mistral"), MistralCodec)
    with pytest.raises(UserError, match="can't use a chat template"):
        open_codec(files, tiny.TEMPLATE, tokenizer="mistral")
    (tmp_path / "out").mkdir()
    copy_tokenizer(files, tmp_path / "out", tokenizer="mistral")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["tokenizer.model.v3"]

    native = shutil.copytree(zoo.mistral()[0], tmp_path / "native")
    converted = open_codec(locate(str(native)), tokenizer="hf")
    assert isinstance(converted, HfCodec) and converted.size == 32768
    tiny.tokenizer().save_pretrained(native)
    assert isinstance(open_codec(locate(str(native))), MistralCodec)
    assert open_codec(locate(str(native)), tokenizer="hf").size == len(tiny.tokenizer())


def test_the_tokenizer_key_outranks_a_template_in_the_models_folder(zoo, tmp_path):
    native = shutil.copytree(zoo.mistral()[0], tmp_path / "native")
    (native / "chat_template.jinja").write_text(tiny.TEMPLATE)
    assert isinstance(open_codec(locate(str(native))), HfCodec)
    assert isinstance(open_codec(locate(str(native)), tokenizer="mistral"), MistralCodec)
    for choice in ("auto", "mistral"):
        (tmp_path / choice).mkdir()
        copy_tokenizer(locate(str(native)), tmp_path / choice, tokenizer=choice)
        assert (tmp_path / choice / "chat_template.jinja").exists() == (choice == "auto")


def test_reasoning_is_given_as_a_part_to_a_template_that_reads_only_that():
    parts = (
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{{ '[THINK]' ~ part.thinking ~ '[/THINK]' if part.type == 'thinking' else part.text }}"
        "{% endfor %}{% endif %}"
    )
    codec = byte_codec(tiny.TEMPLATE.replace("{{ m.content }}", parts))
    (_, target), _ = shown(codec, KINDS["reasoning"])
    assert target == "[THINK]Orchards have them.[/THINK]Pear.<|im_end|>"
    with pytest.raises(SetupError, match="no place for it"):  # and no list of parts is written
        turns(byte_codec(tiny.TEMPLATE), KINDS["reasoning"])


def test_no_second_thought_follows_one_that_the_prompt_has_closed():
    source = tiny.TEMPLATE.replace(
        "{{ m.content }}", "{{ '<think></think>' if m.role == 'assistant' }}{{ m.content }}"
    )
    codec = byte_codec(source + "{{ '<think></think>' if add_generation_prompt }}")
    with pytest.raises(SetupError, match="no place for it"):
        turns(codec, KINDS["inline-reasoning"])
    ((_, target),) = shown(codec, tiny.chat("Well?", "<think>\n\n</think>Pear."))
    assert target == "Pear.<|im_end|>"


def test_tags_stay_text_for_a_template_that_writes_no_calls():
    calls = '<tool_call>{"name": "weather", "arguments": {}}</tool_call>' * 2
    results = "<tool_response>Snow</tool_response>" * 2
    messages = [
        said("user", "Twice?"),
        said("assistant", calls),
        said("tool", results),
        said("assistant", "Yes."),
    ]
    codec = byte_codec(tiny.TEMPLATE)
    (_, target), (context, _) = shown(codec, {"messages": messages})
    assert target == f"{calls}<|im_end|>" and context.count(results) == 1
    assert len(shown(codec, {"messages": messages, "only_last": True})) == 1


@pytest.mark.parametrize(
    "name, text",
    [
        (tiny.V1, "<s>[INST] Name a metal. [/INST] Tin.</s>"),
        (tiny.V3, "<s>[INST] Name a metal.[/INST] Tin.</s>\n"),
        (tiny.V3, "[INST] Name a metal.[/INST] Tin."),
        ("tekken_240718.json", "<s>[INST]Name a metal.[/INST]Tin.</s>"),
    ],
)
def test_text_in_mistrals_format_gets_its_control_tokens_once(name, text):
    library = MistralTokenizer.from_file(tiny.mistral_file(name))
    request = ChatCompletionRequest(messages=[said("user", "Name a metal.")])
    answer = library.instruct_tokenizer.tokenizer.encode("Tin.", bos=False, eos=True)
    (sample,) = mistral_codec(name).samples(text, Counter())
    assert sample.tokens == library.encode_chat_completion(request).tokens + answer


def test_html_stays_letters_for_mistral():
    codec = mistral_codec(tiny.V3)
    (sample,) = codec.samples("Now <s>9</s> 7, not <s>8</s>", Counter())
    assert sample.tokens == codec.raw.encode("Now <s>9</s> 7, not <s>8</s>", True, True)


@pytest.mark.parametrize("gap", ["", "\n"])
def test_text_that_ends_a_turn_gets_no_second_end_token(gap):
    text = "<|im_start|>assistant\nTin.<|im_end|>"
    for codec in (hf_codec("qwen2_5"), byte_codec(tiny.TEMPLATE)):  # with that EOS, and another
        (sample,) = codec.samples(text + gap, Counter())
        assert codec.decode(sample.tokens) == text


def test_a_v11_call_has_its_id_in_later_contexts_only(tmp_path):
    tekken = json.loads(tiny.mistral_file("tekken_240718.json").read_text())
    old = mistral_codec("tekken_240718.json")
    names = [old.raw.id_to_piece(index) for index in range(20)] + ["[ARGS]", "[CALL_ID]"]
    tekken["config"] |= {"version": "v11", "default_vocab_size": 2000}
    tekken["vocab"] = tekken["vocab"][:1000]
    tekken["special_tokens"] = [
        {"rank": rank, "token_str": name, "is_control": True} for rank, name in enumerate(names)
    ]
    path = tmp_path / "tekken.json"
    path.write_text(json.dumps(tekken))
    converted = HfCodec(from_mistral_file(path), None, date.today(), "test")
    for codec in (MistralCodec(path, ""), converted):
        (_, target), (context, _) = shown(codec, {"messages": TOOL_CHAT[:5], "tools": TOOLS})
        assert target == '[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}</s>'
        assert "weather[CALL_ID]abcdefgh1[ARGS]" in context


@pytest.mark.parametrize("text, lost", [("0104\x1d17", "001D"), ("It is \U00040b41.", "40B41")])
def test_characters_that_the_tokenizer_loses_make_a_bad_record(text, lost):
    for record in (tiny.chat("Show it.", text), {"text": text}):
        with pytest.raises(RecordError, match=f"drops or garbles .such as U.{lost}"):
            turns(hf_codec("smollm2"), record)
    assert turns(hf_codec("smollm2"), {"text": "Café ✓\n\t中"})


def test_text_in_a_variable_that_the_template_does_not_read_stops_the_run():
    for value in ("Answer in French.", [{"text": "a"}]):
        with pytest.raises(SetupError, match=r"hold notes.*ignore_fields '\[chat_template_kwargs"):
            turns(hf_codec("qwen3"), KINDS["plain"], template_kwargs={"notes": value})
