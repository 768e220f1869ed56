"""A block's experts load in pieces, and give the same bits as when they load whole."""

import math
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from finetune.backends.cpu import CpuRuntime
from finetune.checkpoint import format
from finetune.engine import loading
from finetune.weights import merge, rounding
from finetune.weights.merge import AdapterInfo, Trained, merged
from finetune.weights.opening import open_base
from finetune.weights.quantized.schemes import dequantized
from finetune.weights.tensors import Lazy
from model.lora import adapter_name, module_of
from tests.support import tiny
from tests.support.against_peft import load_stock
from tests.support.pieces import EXPERTS, LargestTensor, dora_engine, stacks_of, wide_model
from tests.support.quantized import FORMATS, bitsandbytes, write_quantized

SPANS = [slice(0, 1), slice(1, 3), slice(3, EXPERTS)]
# The model, the format of its files, and whether a quantiser wrote a tensor for each expert.
FILES = [
    ("deepseek_v3", None, False),  # a tensor for each expert
    ("gpt_oss", "mxfp4", False),
    ("gemma4-moe", None, False),  # fused
    ("gemma4-moe", "modelopt-nvfp4", True),
    ("gpt_oss", None, False),  # fused and transposed
    ("gemma4-moe", "fp8-ragged", False),
    ("qwen3_vl_moe", None, False),  # transposed only if its shape needs it
    ("deepseek_v3", "fp8-block", False),
    ("gemma4-moe", "int4-zero-points", True),
    ("deepseek_v3", "nf4-double", False),
    ("gemma4-moe", "fp8-tensor", False),
    ("llama4", "fbgemm", False),
]


def assert_pieces_are(base, want):
    """`want` has transformers' tensors, as (experts, out, in)."""
    assert want
    for name, stack in want.items():
        height = stack.shape[1]
        for span in SPANS:
            piece = base.tensors[name].sliced(slice(span.start * height, span.stop * height))
            with LargestTensor() as largest:
                rows = piece.load()
            assert (rows.shape, rows.dtype) == (piece.shape, piece.dtype)
            assert torch.equal(rows, stack[span].flatten(0, 1)), name
            assert largest.numbers <= stack[span].numel(), name


def in_transformers(base, folder):
    model = load_stock(folder, torch.bfloat16)
    stacks = {}
    for name in stacks_of(base):
        form = base.backbone.forms[name]
        stack = model.get_parameter(form.name).detach()
        stacks[name] = stack.mT if form.transposed else stack
    return stacks


@pytest.mark.parametrize("model, kind, apart", FILES)
@pytest.mark.quick_every(2)
def test_some_experts_are_read_without_the_others(zoo, tmp_path, model, kind, apart):
    source = folder = twin = wide_model(zoo, model)
    if kind:
        folder, twin = write_quantized(source, tmp_path, kind, experts_apart=apart)
    base = open_base(str(folder))
    if not apart:
        assert_pieces_are(base, in_transformers(base, twin))
        return
    matrices = load_file(twin / "model.safetensors")  # which transformers does not stack
    want = {}
    for name in stacks_of(base):
        module, stack, _ = name.rsplit(".", 2)
        parts = ("gate_proj", "up_proj") if stack == "gate_up_proj" else (stack,)
        rows = [matrices[f"{module}.{n}.{part}.weight"] for n in range(EXPERTS) for part in parts]
        want[name] = torch.cat(rows).unflatten(0, (EXPERTS, -1))
    assert_pieces_are(base, want)


def test_files_whose_stacks_need_transposing_are_read_in_pieces(zoo, tmp_path):
    source = wide_model(zoo, "qwen3_vl_moe")
    want = in_transformers(open_base(str(source)), source)
    tensors = load_file(source / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name]:
        tensors[name] = tensors[name].mT.contiguous()
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes((source / "config.json").read_bytes())
    assert_pieces_are(open_base(str(tmp_path)), want)


def test_the_native_backbone_decodes_one_expert_of_a_fused_file(tmp_path):
    model = tiny.random_model("qwen3-moe", moe_intermediate_size=64)
    model.save_pretrained(tmp_path / "fused", save_original_format=False)
    quantized, twin = write_quantized(tmp_path / "fused", tmp_path, "fp8-block")
    want = load_file(twin / "model.safetensors")["model.layers.1.mlp.experts.gate_up_proj"]
    lazy = open_base(str(quantized)).tensors["layers.1.feed_forward.experts.2.w3.weight"]
    with LargestTensor() as largest:
        assert torch.equal(lazy.load(), want[2, 64:])
    assert largest.numbers == want[2].numel()


@pytest.mark.parametrize("kind", ["nf4", "nf4-double"])
def test_a_stack_in_bitsandbytes_blocks_that_span_experts_decodes_in_pieces(kind):
    library = bitsandbytes()
    name = "model.layers.0.mlp.experts.down_proj"
    stack = torch.randn(EXPERTS, 101, 91)
    codes, state = library.quantize_4bit(
        stack, quant_type="nf4", compress_statistics="double" in kind
    )
    stored = {f"{name}.{key}": value for key, value in state.as_dict(packed=True).items()}
    found = {key: Lazy.of(tensor) for key, tensor in (stored | {name: codes}).items()}
    lazy = dequantized(found, {"dtype": "float32"} | FORMATS[kind][1], "the-model")[name]
    want = library.dequantize_4bit(codes, state).reshape(stack.shape)
    for span in SPANS:
        assert torch.equal(lazy.sliced(span).load(), want[span])


@pytest.mark.parametrize("trains", ["lora", "dora on int8", "nothing on int8", "everything"])
def test_merged_pieces_are_rounded_as_the_whole_is(zoo, monkeypatch, trains):
    for module in (merge, rounding):
        monkeypatch.setattr(module, "CHUNK", 2500)  # which ends within experts, and within rows
    base = open_base(str(wide_model(zoo, "gpt_oss")))
    name = stacks_of(base)[0]
    rows, columns = base.tensors[name].shape
    shapes = {"A": (EXPERTS * 2, columns), "B": (rows, 2)}
    if "dora" in trains:
        shapes["magnitude"] = (rows,)
    shapes = {adapter_name(module_of(name), part): shape for part, shape in shapes.items()}
    shapes = {"everything": {name: (rows, columns)}, "nothing on int8": {}}.get(trains, shapes)
    tensors = {key: Lazy.of(torch.randn(shape)) for key, shape in shapes.items()}
    info = AdapterInfo(scaling=1.5, quantize="int8" if "int8" in trains else None)
    weights = merged(base, Trained(tensors, info))
    whole = weights[name].load().unflatten(0, (EXPERTS, -1))
    exact = merged(base, Trained(tensors, info), torch.float32)[name].load().view(whole.shape)
    assert 0.1 < (whole != exact.bfloat16()).float().mean() < 0.4
    base.stored = replace(base.stored, tensors=weights)
    assert_pieces_are(base, {name: whole})


def test_a_checkpoints_rows_are_read_without_the_others(tmp_path):
    saved = {"a": torch.randn(7), "b": torch.randn(EXPERTS * 50, 9), "c": torch.randn(9, 40).T}
    format.write_part(tmp_path, 0, {f"weights/{name}": each for name, each in saved.items()})
    tensors = format.read_tensors(tmp_path, "weights")
    for name, want in saved.items():
        assert torch.equal(tensors[name].sliced(slice(2, 5)).load(), want[2:5])
    with LargestTensor() as largest:
        tensors["b"].sliced(slice(50, 60)).load()
    assert largest.numbers <= saved["b"][50:60].nbytes < saved["b"].numel()


@pytest.mark.parametrize("model, quantize", [("gpt_oss", "nf4"), ("deepseek_v3", None)])
def test_an_engine_that_loads_an_expert_at_a_time_holds_the_same(zoo, monkeypatch, model, quantize):
    base = open_base(str(wide_model(zoo, model)))
    whole, in_pieces = (dora_engine(base, CpuRuntime(), quantize) for _ in range(2))
    loading.load_base(whole, base.tensors, seed=3)
    monkeypatch.setattr(loading, "PIECE_BYTES", 1)
    with LargestTensor(ignored=in_pieces.parameters.values()) as largest:
        loading.load_base(in_pieces, base.tensors, seed=3)
    if not quantize:  # torchao measures each number's distance to all 16 levels
        assert largest.numbers < min(
            math.prod(base.tensors[name].shape) for name in stacks_of(base)
        )
    for name, want in whole.parameters.items():
        assert torch.equal(in_pieces.parameters[name], want), name
