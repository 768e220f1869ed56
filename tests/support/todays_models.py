"""Tiny Qwen3.5, Gemma 4 and gpt-oss models, with real templates and their kinds of tokenizer."""

import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, trainers
from tokenizers import pre_tokenizers as splitters
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX

from tests.support import stock, tiny
from tests.support.conversations import template_text

# llama.cpp rounds the ends of YaRN's ramp to whole pairs, which gpt-oss's own config does not.
WHOLE_RAMP = dict(stock.YARN, rope_theta=1.5e5, original_max_position_embeddings=128)
_LOWER, _UPPER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_ENDING = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_O200K = "|".join(
    [
        rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+{_ENDING}",
        rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*{_ENDING}",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)
_CORPUS = [" " + " ".join(tiny.WORDS[:4]), "it's 12345"] * 3
_QWEN = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_QWEN_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
_HARMONY = [f"<|{name}|>" for name in ("startoftext", "endoftext", "return", "call")]
_HARMONY += ["<|start|>", "<|end|>", "<|message|>", "<|channel|>", "<|constrain|>"]
_GEMMA = ["<pad>", "<eos>", "<bos>", "<unk>", "<|turn>", "<turn|>", "<|channel>", "<channel|>"]
_GEMMA += ["<|tool>", "<tool|>", "<|tool_call>", "<tool_call|>", "<|tool_response>"]
_GEMMA += ["<tool_response|>", '<|"|>', "<|think|>"]


def _byte_level(pattern, special):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = splitters.Sequence(
        [
            splitters.Split(Regex(pattern), "isolated"),
            splitters.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=special,
        initial_alphabet=splitters.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(_CORPUS, trainer)
    return backend


def _gemmas():
    """Spaces are ▁, nothing splits the text, and what has no token is written in bytes."""
    merges = [("e", "r"), ("▁", "s"), ("▁s", "t"), ("o", "n"), ("▁", "▁"), ("\n", "\n"), ("i", "v")]
    pieces = [*_GEMMA, *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [*"▁\nabcdefghijklmnopqrstuvwxyz", *map("".join, merges)]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    backend.add_special_tokens(_GEMMA)
    return backend


def _tokenizer(kind):
    """Returns it with its usual template's name, and its stop tokens."""
    if kind.startswith("gemma"):
        backend, bos, template = _gemmas(), "<bos>", "gemma4"
        stops = ["<eos>", "<turn|>", "<|tool_response>"]
    elif kind == "gpt_oss":
        backend, bos, template = _byte_level(_O200K, _HARMONY), _HARMONY[0], "gptoss"
        stops = ["<|return|>", "<|call|>"]
    else:
        backend, bos, template = _byte_level(PRETOKENIZE_REGEX, _QWEN), None, "qwen3_5_think"
        backend.add_tokens([AddedToken(tag, normalized=False) for tag in _QWEN_TAGS])
        stops = ["<|im_end|>"]
    made = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=bos, eos_token=stops[0]
    )
    return made, template, made.convert_tokens_to_ids(stops)


def todays_model(folder, kind, template=None, window=None, **changes):
    tokenizer, usual_template, stops = _tokenizer(kind)
    tokenizer.chat_template = template_text(template or usual_template)
    model = stock.random_model(kind, **changes)
    for config in (model.config.get_text_config(), model.generation_config):
        config.eos_token_id, config.bos_token_id = stops, tokenizer.bos_token_id
    text_config = model.config.get_text_config()
    text_config.max_position_embeddings = 4096
    if window and hasattr(text_config, "sliding_window"):
        text_config.sliding_window = window
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
