"""What an H100 would launch, move and keep for one block of Llama 3.1 8B, at rank 16.

A launch's bytes are those of the tensors that it is given, each read or written once. No kernel
runs, and no memory is touched. `make bench-block` prints the table.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.common import LLAMA_8B, planned
from finetune.engine.loading import build_engine
from finetune.parallel.settings import Settings
from model.batch import forest
from model.layers.rope import rotation
from model.sample import Sample
from tests.emulated.gpus import EmulatedRuntime
from tests.emulated.inductor import Emulation
from tests.emulated.kernels import journal

aten = torch.ops.aten
TOKENS = 4096


@dataclass(frozen=True)
class Counts:
    kernels: int  # forward and backward
    moved: int
    kept: int
    planned: float
    multiply_adds: int  # in the matmuls


class LibraryCalls(TorchDispatchMode):
    """Notes what generated code leaves to cuBLAS and to our operators, and computes nothing."""

    supports_higher_order_operators = True

    def __init__(self):
        super().__init__()
        self.multiply_adds = 0

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator.namespace == "shardtune":
            with self:  # to see what it launches
                host = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
                return operator.redispatch(host, *args, **kwargs)
        packet = operator.overloadpacket
        if packet not in (aten.mm, aten.addmm, aten.addmm_, aten._scaled_mm):
            result = operator(*args, **kwargs)
            launches = not operator.is_view and "empty" not in operator.name()
            if launches and operator.namespace == "aten":
                journal.note(operator.name(), *args, result)
            return result
        left, right = args[1:3] if packet in (aten.addmm, aten.addmm_) else args[:2]
        out = args[0] if packet is aten.addmm_ else kwargs.get("out")
        if out is None:
            out = left.new_empty(len(left), right.shape[1], dtype=kwargs.get("out_dtype"))
        self.multiply_adds += left.numel() * right.shape[1]
        # Unless it is in place, addmm first copies its input to its output.
        copied = (args[0], out) if packet is aten.addmm else ()
        journal.note(operator.name(), *args, out, *copied)
        return out


def count(emulation, quantize=None, adapters=True, recomputed=False, gpu="H100", tokens=TOKENS):
    emulation.use(gpu, runs_kernels=False)
    runtime = EmulatedRuntime(gpu)
    keys = {"seq_len": tokens, "quantize": quantize, "lora": {"rank": 16}}
    _, plan = planned(LLAMA_8B | {"num_hidden_layers": 1}, keys, runtime)
    blueprint = plan.blueprint
    if not adapters:
        blueprint = replace(blueprint, lora=None, saved_adapters={})
    settings = Settings(
        plan.layout, runtime.backend.attention, tokens, recomputed_blocks=recomputed, compile=True
    )
    engine = build_engine(blueprint, runtime, settings)
    block = engine.roots[0].stage.network.blocks()[0]
    args = blueprint.backbone.args
    ids = np.arange(tokens + 1)
    inputs = engine.inputs(forest([Sample(ids, ids >= 0)]))
    rope = rotation(args.rope, args.head_dim, inputs.batch.positions, blueprint.dtype)
    attend = inputs.attention.attend(0, None)
    x = torch.empty(tokens, args.dim, dtype=blueprint.dtype, requires_grad=True)

    storages = {}

    def keep(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    for _ in range(2):  # the first time compiles
        storages.clear()
        journal.launches.clear()
        with LibraryCalls() as calls:
            with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
                out = block(x, rope, attend, None)
            for unhooked in getattr(out.grad_fn, "_tensors_no_vc_check", ()):
                keep(unhooked)
            torch.autograd.grad(out, [x, *engine.trainable.values()], torch.empty_like(out))
    for shared in (*engine.parameters.values(), *rope):
        storages.pop(shared.untyped_storage().data_ptr(), None)
    return Counts(
        kernels=len(journal.launches),
        moved=sum(size for _, size in journal.launches),
        kept=sum(storages.values()),
        planned=plan.hidden_bytes if recomputed else plan.kept_by_block(0),
        multiply_adds=calls.multiply_adds,
    )


def main():
    emulation = Emulation()
    cases = {
        "bf16": {},
        "bf16, no adapters": {"adapters": False},
        "bf16, recomputed": {"recomputed": True},
        "int8": {"quantize": "int8"},
        "nf4": {"quantize": "nf4"},
        "fp8": {"quantize": "fp8"},
    }
    print("| Block | Kernels | GB moved | TFLOP in products | MiB kept | MiB planned |")
    for name, options in cases.items():
        counts = count(emulation, **options)
        print(
            f"| {name} | {counts.kernels} | {counts.moved / 1e9:.2f} "
            f"| {2 * counts.multiply_adds / 1e12:.2f} "
            f"| {counts.kept / 2**20:.0f} | {counts.planned / 2**20:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
