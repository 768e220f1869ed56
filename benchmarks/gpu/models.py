"""The models' shapes. The tiny ones keep the real heads' widths, which decide a GPU's kernels."""

from typing import Any

from torch import Tensor

from benchmarks.common import shape
from tests.support.stock import HEADS, MROPE
from tests.support.tiny import VOCAB
from tests.support.vision import HALVES, QWEN_TOWER, TOWER

_TINY = shape(dim=64, hidden=128, layers=2, heads=4, kv_heads=2, vocab=VOCAB, eos_token_id=2)
# Every expert is chosen, so that rounding can't change the routing.
_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}

LLAMA = _TINY | {"head_dim": 16}
GEMMA2 = LLAMA | {
    "model_type": "gemma2",
    "attn_logit_softcapping": 2.0,
    "query_pre_attn_scalar": 16,
    "sliding_window": 40,
}
MIXTRAL = LLAMA | _EXPERTS | {"model_type": "mixtral"}
# Ranks then trade unequal numbers of rows. It needs float32, whose rounding seldom tips a router.
ROUTED_MIXTRAL = MIXTRAL | {"num_local_experts": 4}
GPT_OSS = _TINY | _EXPERTS | {"model_type": "gpt_oss", "head_dim": 64, "sliding_window": 40}
HYBRID = _TINY | {
    "model_type": "qwen3_5_text",
    "head_dim": 256,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
GEMMA4 = _TINY | {
    "model_type": "gemma4_text",
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", "full_attention"],
    "num_kv_shared_layers": 1,
    "head_dim": 256,
    "global_head_dim": 512,
    "sliding_window": 40,
    "final_logit_softcapping": 30.0,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": VOCAB,
}

# transformers' defaults for these two types give the rest of each model.
QWEN3_5_9B = shape(
    dim=4096, hidden=12288, layers=32, heads=16, kv_heads=4, vocab=248320, model_type="qwen3_5_text"
)
GPT_OSS_20B = shape(
    dim=2880, hidden=2880, layers=24, heads=64, kv_heads=8, vocab=201088, model_type="gpt_oss"
) | {"num_local_experts": 32, "num_experts_per_tok": 4}

TINY_OF_TYPE = {model["model_type"]: model for model in (LLAMA, HYBRID, GPT_OSS)}


def _with_images(kind: str, mark: str, **parts: Any) -> dict[str, Any]:
    """Returns `vision.write_model`'s arguments, with a chat template that needs no TRL."""
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        f"{{{{ '{mark}' if part.type == 'image' else part.text }}}}"
        "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    return {"kind": kind, "template_text": template, "end": "<|im_end|>", **parts}


def _qwen3_vl(tower: dict[str, Any], pixels: tuple[int, int], **text: Any) -> dict[str, Any]:
    rope = MROPE | {"mrope_section": [24, 20, 20]}
    text = HEADS | {"head_dim": 128, "rope_parameters": rope} | text
    size = dict(zip(("shortest_edge", "longest_edge"), pixels, strict=True))
    return _with_images(
        "qwen3_vl",
        "<|vision_start|><|image_pad|><|vision_end|>",
        config={"text_config": text, "vision_config": tower},
        images=("Qwen2VLImageProcessorPil", {"patch_size": tower["patch_size"], "size": size}),
    )


# An image has the real 256 tokens, which cross blocks of the mask and exceed this window.
GEMMA3_VL = _with_images(
    "gemma3",
    "<start_of_image>",
    config={
        "text_config": HEADS
        | {
            "head_dim": 256,
            "layer_types": ["sliding_attention", "full_attention"],
            "sliding_window": 100,
            "max_position_embeddings": 1024,
        },
        "vision_config": TOWER | {"image_size": 64, "patch_size": 4, "vision_use_head": False},
        "mm_tokens_per_image": 256,
    },
    processor=("Gemma3Processor", {"image_seq_length": 256}),
    images=("Gemma3ImageProcessorPil", HALVES | {"size": {"height": 64, "width": 64}}),
)
QWEN3_VL = _qwen3_vl(QWEN_TOWER | {"deepstack_visual_indexes": [0]}, pixels=(2**12, 2**13))
# transformers' defaults give the rest of the tower. The language model only has the real width.
QWEN3_VL_8B_TOWER = _qwen3_vl(
    {"patch_size": 16, "out_hidden_size": 4096},
    (2**16, 2**24),
    hidden_size=4096,
    num_hidden_layers=4,
)


def has_experts(model: dict[str, Any]) -> bool:
    return "num_local_experts" in model


def made_sensitive(model: dict[str, Any], name: str, weight: Tensor) -> Tensor:
    """Returns a random weight, changed if it would hide a fault, or magnify rounding."""
    if name.endswith("A_log"):
        return weight.new_full(weight.shape, -4.0)  # or a state would be gone within two tokens
    if model["model_type"] == "gemma4_text" and name.endswith("q_norm.weight"):
        return weight.new_full(weight.shape, 1 / 16)  # its attention has no other scale
    return weight
