"""Conversations, and the real templates and tokenizers to encode them with."""

from collections import Counter
from datetime import date
from functools import cache
from importlib import resources

import transformers
from mistral_common.integrations.chat_templates.chat_templates import (
    convert_tokenizer_to_chat_template,
)
from tokenizers import AddedToken

from finetune.data.records import parse_record
from finetune.tokenizer.files import from_sentencepiece
from finetune.tokenizer.hf_codec import HfCodec
from finetune.tokenizer.mistral_codec import MistralCodec
from tests.support import tiny

CHATML = ["<|im_start|>", "<|im_end|>"]
LLAMA = [
    "<|begin_of_text|>",
    "<|start_header_id|>",
    "<|end_header_id|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|python_tag|>",
]
GEMMA = ["<start_of_turn>", "<end_of_turn>"]
# template: vocabulary, special tokens, BOS, the token that ends a turn, takes a system prompt, takes tools
TEMPLATES = {
    "llama3": ("bpe", LLAMA, LLAMA[0], "<|eot_id|>", True, False),
    "llama3_1": ("bpe", LLAMA, LLAMA[0], "<|eot_id|>", True, True),
    "llama3_2": ("bpe", LLAMA, LLAMA[0], "<|eot_id|>", True, True),
    "qwen2_5": ("bpe", CHATML, None, "<|im_end|>", True, True),
    "qwen3": ("bpe", CHATML, None, "<|im_end|>", True, True),
    "smollm2": ("bpe", CHATML, None, "<|im_end|>", True, False),
    "gemma": ("spm", GEMMA, "<s>", "<end_of_turn>", False, False),
    "gemma3": ("spm", GEMMA, "<s>", "<end_of_turn>", True, False),
    "mistral": ("spm", [], "<s>", "</s>", True, False),
    "mistral_v2": ("spm", [], "<s>", "</s>", True, False),
    "mistral_v3": ("spm", [], "<s>", "</s>", False, False),
    "mistral_medium_3_5": (
        "spm",
        ["[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[ARGS]"],
        "<s>",
        "</s>",
        True,
        True,
    ),
    "from-mistral-common": ("spm", [], "<s>", "</s>", True, True),
    "phi3": (
        "spm",
        ["<|user|>", "<|assistant|>", "<|system|>", "<|end|>"],
        None,
        "<|end|>",
        True,
        False,
    ),
}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Its name"}},
    "required": ["city"],
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "description": "Today's weather", "parameters": SCHEMA},
    }
]


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def call(call_id, arguments):
    return {
        "id": call_id,
        "type": "function",
        "function": {"name": "weather", "arguments": arguments},
    }


CHAT = [
    said("system", "Be brief."),
    said("user", "Name a colour."),
    said("assistant", "Green, é ✓."),
    said("user", "Another?"),
    said("assistant", "Unwanted.", weight=0),
    said("user", "And a number?"),
    said("assistant", "Seven.\n\nOr 8."),
]
TOOL_CHAT = [
    said("system", "Be brief."),
    said("user", "Weather in Oslo?"),
    said("assistant", "", tool_calls=[call("abcdefgh1", {"city": "Oslo"})]),
    said("tool", '{"sky": "snow"}', tool_call_id="abcdefgh1", name="weather"),
    said("assistant", "It snows."),
    said("user", "And in Lima?"),
    said("assistant", "", tool_calls=[call("abcdefgh2", {"city": "Lima"})]),
    said("tool", '{"sky": "fog"}', tool_call_id="abcdefgh2", name="weather"),
    said("assistant", "Foggy."),
]


def template_text(name):
    if (
        name == "from-mistral-common"
    ):  # it moves the system prompt and the tools, and checks call ids
        return convert_tokenizer_to_chat_template(tiny.mistral_file(tiny.V3))
    return (resources.files("trl") / "chat_templates" / f"{name}.jinja").read_text()


@cache
def reference(name):
    vocabulary, special, bos, end, *_ = TEMPLATES[name]
    if vocabulary == "bpe":
        tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.SMOLLM)
    else:
        tokenizer = from_sentencepiece(tiny.mistral_file(tiny.V3))
    tokenizer.add_tokens([AddedToken(token, special=True, normalized=False) for token in special])
    tokenizer.bos_token, tokenizer.pad_token, tokenizer.chat_template = (
        bos,
        end,
        template_text(name),
    )
    return tokenizer


@cache
def hf_codec(name):
    return HfCodec(reference(name), None, date.today(), name)


@cache
def mistral_codec(name):
    return MistralCodec(tiny.mistral_file(name), "Extend it")


def turns(codec, record, notes=None):
    """(context, target) of each trained turn, read back from the samples that training would get."""
    samples = codec.samples(parse_record(record, {}), Counter() if notes is None else notes)
    return [
        (sample.tokens[:start], sample.tokens[start:stop])
        for sample in samples
        for start, stop in sample.spans
    ]
