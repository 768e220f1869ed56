"""Compiles what one of gpt-oss's projections launches, for a GPU and each kind of weight given."""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from finetune.backends.cuda import backend_for_gpu
from model.device import Device
from model.kernels import grouped_matmul, grouped_triton
from model.kernels.grouped_gpu import GroupedKernels
from model.layers.frozen_matmul import frozen_grouped_matmul, lora_matmul
from model.layers.quantize import Weight, empty_codes
from tests.emulated.gpus import GPUS

POINTERS = {
    torch.float32: "*fp32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.int32: "*i32",
    torch.int8: "*i8",
    torch.uint8: "*u8",
}
# These have the same remainders as the real sizes, and so compile to the same code.
EXPERTS, ROWS, WIDTH, DEPTH, RANK = 2, 64, 384, 320, 16


class Compiler:
    """Takes a kernel's place, and compiles each launch as Triton would specialise it."""

    def __init__(self, kernel, gpu, binaries):
        self.kernel = kernel
        self.target = GPUTarget("cuda", 10 * gpu.major + gpu.minor, gpu.warp_size)
        self.binaries = binaries

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *arguments, num_warps, num_stages, **constants):
        signature = dict.fromkeys(self.kernel.arg_names, "constexpr")
        aligned = {}
        for index, (name, value) in enumerate(zip(signature, arguments, strict=False)):
            if value is None:
                constants[name] = None
                continue
            signature[name] = POINTERS[value.dtype] if torch.is_tensor(value) else "i32"
            if torch.is_tensor(value) or (value % 16 == 0 and name != "count"):
                aligned[index,] = [["tt.divisibility", 16]]
        tree = ASTSource(self.kernel, signature, constants, aligned)
        options = {"num_warps": num_warps, "num_stages": num_stages}
        self.binaries.append(triton.compile(tree, self.target, options))


def run_a_projection(kind, dtype):
    x = torch.zeros(ROWS, DEPTH, dtype=dtype, requires_grad=True)
    ends = torch.tensor([ROWS // 2, ROWS], dtype=torch.int32)
    shapes = (WIDTH, DEPTH), (RANK, DEPTH), (WIDTH, RANK)
    matrices, a, b = (x.new_zeros(EXPERTS, *shape).requires_grad_() for shape in shapes)
    if kind in ("trained", "float32"):
        out = grouped_matmul.grouped_matmul(x, matrices, ends)
    else:
        weight = Weight(matrices.detach().flatten(0, 1))
        if kind != "plain":
            weight = Weight(*empty_codes(kind, EXPERTS * WIDTH, DEPTH, dtype), kind)
        out = frozen_grouped_matmul(x, weight, ends, a, b, x.new_zeros(EXPERTS, WIDTH))
    out.backward(torch.zeros_like(out))


@torch.no_grad()
def run_few_rows(kind, dtype):
    """Runs a dense layer with each height of tile, and then with too many rows for any."""
    depth = 1024
    weight = Weight(*empty_codes(kind, WIDTH, depth, dtype), kind)
    a, b = torch.zeros(RANK, depth, dtype=dtype), torch.zeros(WIDTH, RANK, dtype=dtype)
    for rows in (8, 32, 64, 128, 513):
        lora_matmul(a.new_zeros(rows, depth), weight, a, b)


def main(name, *kinds):
    gpu = GPUS[name]
    backend = backend_for_gpu(gpu.capability, gpu.shared_memory_per_block_optin)
    binaries = []
    for kernel in ("matmul", "outer", "few_rows", "dequantize"):
        setattr(grouped_triton, kernel, Compiler(getattr(grouped_triton, kernel), gpu, binaries))
    GroupedKernels.check = lambda *_: None  # nothing runs
    grouped_matmul.use_gpu_kernels(Device(torch.device("cpu"), backend.kernels))
    facts = []
    for kind in kinds:
        binaries.clear()
        if kind.startswith("few "):
            run_few_rows(kind.removeprefix("few "), backend.auto_dtype)
        else:
            run_a_projection(kind, torch.float32 if kind == "float32" else backend.auto_dtype)
        for binary in binaries:
            has_mma = any(
                word in binary.asm["ptx"] for word in ("mma.sync", "wgmma", "tcgen05.mma")
            )
            fact = {"kind": kind, "name": binary.name, "shared": binary.metadata.shared}
            facts.append(fact | {"tensor_cores": has_mma})
    print(json.dumps(facts))


if __name__ == "__main__":
    main(*sys.argv[1:])
