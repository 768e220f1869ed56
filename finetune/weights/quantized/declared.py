"""Reads which quantisation scheme a config declares."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

# In the order in which they count: MLX adds `quantization` to a config that it leaves as it was.
KEYS = (
    "quantization",
    "quantization_config",
    "compression_config",
    "quantization_args",
    "quantization_bit",
)

Block = tuple[int | None, int | None]  # the rows and columns that share a scale. None is all.
BY_TENSOR: Block = (None, None)
BY_ROW: Block = (1, None)
MICROSCALED: Block = (1, 32)
_USUAL_BLOCK: Block = (128, 128)
_CONV1D_MODELS = ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt")


class OtherScheme(Exception):
    """The config declares a scheme that can't be read. The message is its name."""


@dataclass(frozen=True)
class Fp8:
    blocks: tuple[Block, ...]  # a weight's scales must fit one of these
    fp4_experts: bool = False
    experts_by_column: bool = False  # fused experts have a scale for each column
    title = "FP8"


@dataclass(frozen=True)
class Mxfp4:
    title = "MXFP4"


@dataclass(frozen=True)
class Bnb4Bit:
    transposed: bool  # the model's projections are Conv1D, which is quantised as a Linear
    title = "bitsandbytes 4-bit"


Scheme = Fp8 | Mxfp4 | Bnb4Bit


def is_sub_config(key: str, value: object) -> bool:
    return key.endswith("_config") and key not in KEYS and isinstance(value, dict)


def sections(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields the config, and then those within it, the language model's first."""
    yield config
    for key in sorted(config, key=lambda key: key != "text_config"):
        if is_sub_config(key, config[key]):
            yield from sections(config[key])


def statement(config: dict[str, Any]) -> tuple[str, Any] | None:
    """Returns the key that says how the model is quantised, and its value."""
    for section in sections(config):
        for key in KEYS:
            if section.get(key):
                return key, section[key]
    return None


def scheme(config: dict[str, Any]) -> Scheme | None:
    stated = statement(config)
    if stated is None:
        return None
    key, settings = stated
    if not isinstance(settings, dict):
        raise OtherScheme(f"{key}: {settings}")
    if "qformat_weight" in settings:
        return _mistral_fp8(settings)
    if key == "quantization" and "bits" in settings:
        raise OtherScheme(f"MLX {settings['bits']}-bit")
    # Older bitsandbytes configs have no quant_method.
    if settings.get("load_in_8bit"):
        raise OtherScheme("bitsandbytes 8-bit")
    if settings.get("load_in_4bit"):
        return Bnb4Bit(transposed=config.get("model_type") in _CONV1D_MODELS)

    method = settings.get("quant_method")
    if method == "fp8":
        return _fine_grained(settings, config)
    if method == "mxfp8":
        return Fp8((MICROSCALED,))
    if method == "fbgemm_fp8":
        return Fp8((BY_ROW,), experts_by_column=True)
    if method == "compressed-tensors":
        return _compressed_tensors(settings)
    if method == "mxfp4":
        if config.get("model_type") != "gpt_oss":  # the files don't say which axis is which
            raise OtherScheme("mxfp4, in a model other than gpt-oss")
        return Mxfp4()
    names = [str(name) for name in (method, settings.get("quant_algo")) if name]
    raise OtherScheme(" ".join(names) or f"a {key} with no quant_method")


def _block(sizes: object) -> Block:
    if isinstance(sizes, list | tuple) and len(sizes) == 2:
        rows, columns = sizes
        if isinstance(rows, int) and isinstance(columns, int) and min(rows, columns) > 0:
            return rows, columns
    raise OtherScheme(f"FP8 in blocks of {sizes}")


def _fine_grained(settings: dict[str, Any], config: dict[str, Any]) -> Fp8:
    experts = settings.get("expert_dtype")
    for section in sections(config):
        experts = experts or section.get("expert_dtype")
    if experts not in (None, "fp8", "fp4"):
        raise OtherScheme(f"FP8 with {experts} experts")

    blocks: tuple[Block, ...]
    if "weight_block_size" not in settings:  # transformers then assumes blocks, and vLLM none
        blocks = (_USUAL_BLOCK, BY_ROW)
    elif settings["weight_block_size"] is None:
        blocks = (BY_TENSOR, BY_ROW)
    else:
        blocks = (_block(settings["weight_block_size"]),)
    return Fp8(blocks, fp4_experts=experts == "fp4")


def _mistral_fp8(settings: dict[str, Any]) -> Fp8:
    if settings["qformat_weight"] != "fp8_e4m3":
        raise OtherScheme(f"Mistral's {settings['qformat_weight']}")
    if settings.get("qscheme_weight") == "BLOCK":
        return Fp8((_block([settings.get("block_size_out"), settings.get("block_size_in")]),))
    return Fp8((BY_TENSOR, BY_ROW))


def _compressed_tensors(settings: dict[str, Any]) -> Fp8:
    if settings.get("transform_config"):  # its weights are right only for rotated activations
        raise OtherScheme("compressed-tensors with transforms")
    sparsity = settings.get("sparsity_config")
    if isinstance(sparsity, dict) and sparsity.get("format", "dense") != "dense":
        raise OtherScheme(f"compressed-tensors {sparsity['format']}")
    groups = settings.get("config_groups") or {}
    if not isinstance(groups, dict):
        raise OtherScheme("compressed-tensors with malformed config_groups")
    blocks = []
    for group in groups.values():
        if not isinstance(group, dict):
            raise OtherScheme(f"compressed-tensors {group}")
        if group.get("weights"):  # or only its activations are quantised
            blocks.append(_group_block(group["weights"]))
    return Fp8(tuple(blocks) or (BY_TENSOR,))


def _group_block(weights: object) -> Block:
    if not isinstance(weights, dict):
        raise OtherScheme(f"compressed-tensors {weights}")
    number_format = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
    if number_format != "float8":
        raise OtherScheme(f"compressed-tensors {number_format}")
    if not weights.get("symmetric", True):
        raise OtherScheme("compressed-tensors FP8 with zero points")
    strategy = weights.get("strategy") or "tensor"
    if strategy == "tensor":
        return BY_TENSOR
    if strategy == "channel":
        return BY_ROW
    if strategy == "group":
        return _block([1, weights.get("group_size")])
    if strategy == "block":
        return _block(weights.get("block_structure"))
    raise OtherScheme(f"compressed-tensors FP8 by {strategy}")
