"""Conversations, and the real templates and tokenizers to encode them with."""

import re
from collections import Counter
from datetime import date
from functools import cache
from importlib import resources
from typing import NamedTuple

import transformers
from mistral_common.integrations.chat_templates.chat_templates import (
    convert_tokenizer_to_chat_template,
)
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from finetune.tokenizer.files import from_sentencepiece
from finetune.tokenizer.hf_codec import HfCodec
from finetune.tokenizer.mistral_codec import MistralCodec
from tests.support import tiny
from tests.support.records import parse_record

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


class Family(NamedTuple):
    """What a chat template expects of its tokenizer, and what it can write."""

    vocabulary: str
    special: list[str]
    bos: str | None
    turn_end: str
    takes_system: bool = True
    takes_tools: bool = False


_LLAMA = Family("bpe", LLAMA, bos=LLAMA[0], turn_end="<|eot_id|>")
_CHATML = Family("bpe", CHATML, bos=None, turn_end="<|im_end|>")
_GEMMA = Family("spm", GEMMA, bos="<s>", turn_end="<end_of_turn>")
_MISTRAL = Family("spm", [], bos="<s>", turn_end="</s>")
TEMPLATES = {
    "llama3": _LLAMA,
    "llama3_1": _LLAMA._replace(takes_tools=True),
    "llama3_2": _LLAMA._replace(takes_tools=True),
    "qwen2_5": _CHATML._replace(takes_tools=True),
    "qwen3": _CHATML._replace(takes_tools=True),
    "smollm2": _CHATML,
    "gemma": _GEMMA._replace(takes_system=False),
    "gemma3": _GEMMA,
    "mistral": _MISTRAL,
    "mistral_v2": _MISTRAL,
    "mistral_v3": _MISTRAL._replace(takes_system=False),
    "mistral_medium_3_5": _MISTRAL._replace(
        special=["[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[ARGS]"], takes_tools=True
    ),
    "from-mistral-common": _MISTRAL._replace(takes_tools=True),
    "phi3": Family(
        "spm", ["<|user|>", "<|assistant|>", "<|system|>", "<|end|>"], bos=None, turn_end="<|end|>"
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


# What the models' own tokenizers hold as special tokens, told by their look.
_SPECIAL = re.compile(
    r"<[|｜][^<>\s']+>|<[^<>\s']+[|｜]>|<\w+_of_\w+>|</s>|</assistant>|\[/?[A-Z_]{4,}\]"
)


def trl_templates():
    names = [path.name for path in (resources.files("trl") / "chat_templates").iterdir()]
    return sorted(name.removesuffix(".jinja") for name in names if name.endswith(".jinja"))


def byte_tokenizer(source):
    """A token for each byte, and for each marker that this template writes."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(sorted(set(_SPECIAL.findall(source))))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>", chat_template=source
    )


def byte_codec(source, template_kwargs=None):
    return HfCodec(byte_tokenizer(source), None, date.today(), "test", template_kwargs)


def template_text(name):
    if name == "from-mistral-common":
        # It moves the system prompt and the tools, and checks call ids.
        return convert_tokenizer_to_chat_template(tiny.mistral_file(tiny.V3))
    return (resources.files("trl") / "chat_templates" / f"{name}.jinja").read_text()


@cache
def reference(name):
    family = TEMPLATES[name]
    if family.vocabulary == "bpe":
        tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.SMOLLM)
    else:
        tokenizer = from_sentencepiece(tiny.mistral_file(tiny.V3))
    tokenizer.add_tokens(
        [AddedToken(token, special=True, normalized=False) for token in family.special]
    )
    tokenizer.bos_token = family.bos
    tokenizer.pad_token = family.turn_end
    tokenizer.chat_template = template_text(name)
    return tokenizer


@cache
def hf_codec(name):
    return HfCodec(reference(name), None, date.today(), name)


@cache
def mistral_codec(name):
    return MistralCodec(tiny.mistral_file(name), "Extend it")


def turns(codec, record, notes=None, template_kwargs=None):
    """(context, target) of each trained turn, read back from the samples for training."""
    item = parse_record(record, {})
    if template_kwargs:
        item.template_kwargs = template_kwargs
    samples = codec.samples(item, Counter() if notes is None else notes)
    return [
        (sample.tokens[:start], sample.tokens[start:stop])
        for sample in samples
        for start, stop in sample.spans
    ]
