"""Quantised checkpoints are decoded on the device, to the same bits as on the host."""

import math
import sys
from dataclasses import replace

import pytest
import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from finetune.backends.launch import on_every_rank
from finetune.engine.loading import build_engine, load_base
from finetune.engine.streaming import stream
from finetune.parallel.layout import Layout
from finetune.parallel.settings import Settings
from finetune.weights.opening import open_base
from finetune.weights.quantized import blocks
from finetune.weights.quantized.schemes import dequantized
from finetune.weights.tensors import Lazy
from model.blueprint import Blueprint
from tests.device.backend import NAME, second_device
from tests.device.runtime import SecondRuntime
from tests.device.steps import LORA, engine_for
from tests.support import stock
from tests.support.launch import assert_same_tensors, execute, torchrun
from tests.support.quantized import FORMATS, quantize_tensors, write_quantized

WEIGHT = "model.layers.0.mlp.experts.0.up_proj.weight"
FUSED = "model.layers.0.mlp.experts.gate_up_proj"
_MOVES = ("_to_copy", "copy_", "empty", "index_select")


class AsOnAT4(TorchDispatchMode):
    """Refuses FP8 and 16-bit arithmetic on the device, and counts the bytes sent to it."""

    uploaded = 0
    largest_temporary = 0  # in bytes. Only the result and the scales have 16 bits.

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        tensors = [x for x in tree_leaves((args, result)) if torch.is_tensor(x)]
        on_device = [x for x in tensors if x.device.type == NAME]
        name = operator.overloadpacket.__name__
        for tensor in on_device:
            if tensor.is_floating_point() and tensor.dtype != torch.float32:
                assert tensor.itemsize == 2 and (operator.is_view or name in _MOVES), operator
            else:
                self.largest_temporary = max(self.largest_temporary, tensor.nbytes)
        if on_device:
            self.uploaded += sum(x.nbytes for x in tensors if x.is_cpu)
        return result


def encoded(kind, rows, columns):
    """Returns a weight as it is read from this format, its twin, and the bytes in the file."""
    name, shape = (FUSED, (2, columns, rows)) if kind == "mxfp4" else (WEIGHT, (rows, columns))
    stored, twin = quantize_tensors({name: torch.randn(shape).bfloat16()}, kind)
    config = {"model_type": "gpt_oss" if kind == "mxfp4" else "llama"} | FORMATS[kind][1]
    found = {key: Lazy.of(tensor) for key, tensor in stored.items()}
    size = sum(tensor.nbytes for tensor in stored.values())
    return dequantized(found, config, "the-model")[name], twin[name], size


@pytest.mark.parametrize("kind", FORMATS)
def test_only_the_codes_travel_and_the_device_makes_the_same_bits(monkeypatch, kind):
    monkeypatch.setattr(blocks, "DEVICE_CHUNK", 9000)
    lazy, twin, size = encoded(kind, 128, 256)
    with AsOnAT4() as device:
        decoded = lazy.load_on(second_device())
    assert decoded.device.type == NAME
    assert torch.equal(decoded.cpu(), twin)
    assert torch.equal(decoded.cpu().view(torch.int16), lazy.load().view(torch.int16))
    assert size / 2 < device.uploaded < size + 6000 < twin.nbytes  # the rest is codebooks


@pytest.mark.parametrize("kind", ["mxfp4", "fp8-block", "modelopt-nvfp4", "int4-reordered", "nf4"])
def test_temporaries_are_bounded_by_the_chunk(monkeypatch, kind):
    monkeypatch.setattr(blocks, "DEVICE_CHUNK", 2**13)
    lazy, _, _ = encoded(kind, 512, 512)
    with AsOnAT4() as device:
        lazy.load_on(second_device())
    assert device.largest_temporary == 4 * 2**13


def streamed_to(engine, tensors):
    """Returns the kinds of device on which the quantised tensors reach the engine."""
    places = {}
    stream(engine.runtime, tensors, lambda name, full: places.update({name: full.device.type}))
    return {places[name] for name, lazy in tensors.items() if lazy.decode}


def held_after_loading(engine, tensors):
    """Returns this rank's part of each parameter, none of it left from an earlier load."""
    parts = {
        name: (value.to_local() if isinstance(value, DTensor) else value).detach()
        for name, value in engine.parameters.items()
    }
    for part in parts.values():
        part.zero_()
    load_base(engine, tensors, seed=0)
    assert sum(bool(part.any()) for part in parts.values()) > len(parts) / 2
    return {name: part.cpu() for name, part in parts.items()}


@pytest.mark.parametrize(
    "model, kind, quantize",
    [("gpt_oss", "mxfp4", None), ("glm4_moe", "fp8-block", "int8"), ("falcon", "nvfp4", None)],
)
def test_an_engine_gets_the_weights_of_the_twin(zoo, tmp_path, model, kind, quantize):
    """These transpose, fuse and split tensors after they are decoded."""
    is_stock = model in stock.MODELS
    source = stock.saved(zoo, model, torch.bfloat16) if is_stock else zoo.hf(model, torch.bfloat16)
    quantized, twin = (open_base(str(folder)) for folder in write_quantized(source, tmp_path, kind))
    engine = engine_for(quantized.backbone, gpu="T4", quantize=quantize)
    experts = [lazy for name, lazy in quantized.tensors.items() if ".experts." in name]
    assert all(lazy.decode for lazy in experts if math.prod(lazy.shape) > 2**12)
    assert streamed_to(engine, quantized.tensors) == {NAME}
    held = [held_after_loading(engine, base.tensors) for base in (quantized, twin)]
    assert_same_tensors(*held, 0)


def test_the_host_decodes_for_a_device_that_is_full_or_compiles_its_work(zoo, monkeypatch):
    engine = engine_for(zoo.hf("llama"))
    runtime = engine.runtime
    tensors = {WEIGHT: encoded("fp8-block", 64, 64)[0]}
    assert streamed_to(engine, tensors) == {NAME}
    with monkeypatch.context() as patch:
        patch.setattr(runtime, "capacity", lambda: runtime.memory()[0] + 2**20)
        assert streamed_to(engine, tensors) == {"cpu"}
    monkeypatch.setattr(runtime, "backend", replace(runtime.backend, static_shapes=True))
    assert streamed_to(engine, tensors) == {"cpu"}


@pytest.mark.slow
def test_two_ranks_get_their_shards_of_the_twin(zoo, tmp_path):
    folders = write_quantized(zoo.hf("qwen3-moe", torch.bfloat16), tmp_path, "modelopt-mixed")
    result = execute([*torchrun(2), "-m", __name__, *folders])
    assert result.stdout.count("has the twin's shards") == 2


def _compare_shards(store):
    runtime = SecondRuntime("T4", store)
    quantized, twin = map(open_base, sys.argv[1:])
    blueprint = Blueprint(quantized.backbone, runtime.backend.auto_dtype, LORA)
    settings = Settings(Layout(2), runtime.backend.attention, max_tokens=64)
    engine = build_engine(blueprint, runtime, settings)
    on_rank0 = [base.tensors if runtime.rank == 0 else None for base in (quantized, twin)]
    assert_same_tensors(*(held_after_loading(engine, tensors) for tensors in on_rank0), 0)
    print(f"Rank {runtime.rank} has the twin's shards.")
    runtime.close()
    return 0


if __name__ == "__main__":
    sys.exit(on_every_rank(_compare_shards))
