"""Compiles what generation launches for a GPU, through Triton's own specialisation and cache.

Each further argument is a dtype, a head's width and a group's size, as `bfloat16:128:4`.
"""

import json
import sys
from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from finetune.backends.cuda import backend_for_gpu
from model.kernels.cache import LEVELS, PAGE
from model.kernels.decoding_gpu import gpu_kernels
from tests.emulated.binaries import facts
from tests.emulated.gpus import GPUS

KEY_HEADS = 2


def launch_steps(kernels, dtype, width, group):
    """Launches steps of several sizes, whose tables lie at every alignment."""
    for tokens, pages in ((1, 1), (16, 64), (35, 301)):
        q = torch.zeros(tokens, KEY_HEADS * group, width, dtype=dtype)
        keys = torch.zeros(pages * PAGE, KEY_HEADS, width, dtype=dtype)
        table = torch.zeros(1 + LEVELS * tokens * 6, dtype=torch.long)[tokens % 2 :]
        tiles = table[: LEVELS * tokens * 6].view(-1, 6)
        softcap, sinks = (30.0, q[0, :, 0]) if width in (64, 256) else (None, None)
        window = tokens if tokens > 1 else None
        kernels.attend(q, keys, keys, tiles, table, table, window, 0.1, softcap, sinks)
        k = torch.zeros(tokens, KEY_HEADS, 128, dtype=dtype)
        beta = k[:, :, 0]
        states = torch.zeros(2, KEY_HEADS, 128, 128)
        kernels.delta_step(states, table, table, k, k, k, beta.float(), beta, True)


def main(name, *shapes):
    gpu = GPUS[name]
    target = GPUTarget("cuda", 10 * gpu.major + gpu.minor, gpu.warp_size)
    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: target,
        )
    )
    binaries = {}
    stock_run = JITFunction.run

    def compile_only(kernel, *arguments, warmup, **options):
        binary = stock_run(kernel, *arguments, warmup=True, **options)
        binaries[binary.hash] = binary

    JITFunction.run = compile_only
    backend = backend_for_gpu(gpu.capability, gpu.shared_memory_per_block_optin)
    found = {}
    for shape in shapes:
        binaries.clear()
        dtype, width, group = shape.split(":")
        launch_steps(gpu_kernels(backend.kernels), getattr(torch, dtype), int(width), int(group))
        found[shape] = [facts(binary.name, binary) for binary in binaries.values()]
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
