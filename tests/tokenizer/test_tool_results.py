"""The tokens that an episode puts between a call and the next answer, in every chat format."""

from contextlib import suppress

import pytest
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from finetune.errors import UserError
from finetune.inference.tools import end_of_a_call, result_tokens
from finetune.tokenizer.conversation import Call, Conversation, Message
from tests.support import tiny
from tests.support.conversations import (
    TOOLS,
    byte_codec,
    byte_tokenizer,
    call,
    mistral_codec,
    said,
    template_text,
    trl_templates,
)

CALLS = [Call("weather", {"city": "Oslo"}, "abcdefgh1"), Call("weather", {"city": "Rio"}, "a" * 9)]
RESULTS = [
    Message("tool", text, call_id=each.id, name=each.name)
    for text, each in zip(("Minus four", "Damp air"), CALLS, strict=True)
]
ASKED = Conversation([Message("system", "Be brief."), Message("user", "How is it?")], TOOLS)


def exchange(count):
    calls = [call(each.id, each.arguments) for each in CALLS[:count]]
    results = [result.as_openai() for result in RESULTS[:count]]
    return [said("user", "How is it?"), said("assistant", "", tool_calls=calls), *results]


def rendered(tokenizer, count):
    """Returns the exchange's text, or None if the template refuses or drops a part of it."""
    with suppress(Exception):
        text = tokenizer.apply_chat_template(
            exchange(count), tools=TOOLS, tokenize=False, add_generation_prompt=True
        )
        parts = [each.arguments["city"] for each in CALLS] + [each.content for each in RESULTS]
        if all(part in text for part in parts[:count] + parts[2 : 2 + count]):
            return text


@pytest.mark.parametrize("name", [name for name in trl_templates() if "_training" not in name])
@pytest.mark.quick_every(4)
def test_a_call_ends_and_its_results_follow_as_the_template_writes_them(name):
    tokenizer = byte_tokenizer(template_text(name))
    codec = byte_codec(template_text(name))
    try:
        end = end_of_a_call(codec, TOOLS)
    except UserError as error:
        text = rendered(tokenizer, 1)
        assert text is None or TOOLS[0]["function"]["description"] not in text, error
        return
    assert rendered(tokenizer, 1)
    for count in (1, 2):
        if text := rendered(tokenizer, count):
            _, _, after_the_calls = text.rpartition(CALLS[count - 1].arguments["city"])
            _, _, wanted = after_the_calls.partition(codec.decode([end]))
            assert RESULTS[0].content in wanted
            tokens = result_tokens(codec, ASKED, CALLS[:count], RESULTS[:count], end)
            assert tokens == tokenizer.encode(wanted, add_special_tokens=False)
            assert result_tokens(codec, ASKED, CALLS[:count], RESULTS[:count], -1) == [end, *tokens]


@pytest.mark.parametrize("name", [tiny.V3, "mistral_instruct_tokenizer_241114.model.v7"])
def test_mistrals_own_tokenizer_writes_the_same_results(name):
    codec = mistral_codec(name)
    request = ChatCompletionRequest(messages=exchange(2), tools=TOOLS)
    whole = MistralTokenizer.from_file(tiny.mistral_file(name)).encode_chat_completion(request)
    end = whole.tokens.index(end_of_a_call(codec, TOOLS))
    assert result_tokens(codec, ASKED, CALLS, RESULTS, codec.eos) == whole.tokens[end + 1 :]
    unknown = [Call("no such tool!", {}, CALLS[0].id)]
    assert "Minus four" in codec.decode(
        result_tokens(codec, ASKED, unknown, RESULTS[:1], codec.eos)
    )


def test_a_format_without_tools_is_refused():
    for codec in (mistral_codec(tiny.V1), byte_codec(tiny.TEMPLATE), byte_codec("")):
        with pytest.raises(UserError, match="can't be given tools"):
            end_of_a_call(codec, TOOLS)
