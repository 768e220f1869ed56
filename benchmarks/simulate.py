"""Traces one rank's step of a large run, with fake tensors and PyTorch's fake process group.

Nothing is computed or sent. Memory is that of live tensors, and traffic what a ring would
deliver to this rank.
"""

import json
import os
import sys
import weakref
from collections import Counter
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.pipelining import schedules
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.common import LLAMA_8B, planned, python, report, reports, shape
from finetune.backends.cpu import CpuRuntime
from finetune.backends.cuda import CUDA
from finetune.backends.runtime import GIB
from finetune.batching.scheduler import BatchSchedule
from finetune.config.sections import OptimConfig
from finetune.engine.engine import Engine
from finetune.engine.optimizer import Optimizer, Rates
from finetune.objectives.sft import Supervised
from finetune.training.trainer import start_engine
from model.batch import Batch
from model.kernels.attention import Attend, ForestAttention, heads_first, tokens_first

MODELS = {
    "Llama 3.1 8B": LLAMA_8B,
    "Llama 3.1 70B": shape(dim=8192, hidden=28672, layers=80, heads=64, kv_heads=8, vocab=128256),
    "Mixtral 8x22B": shape(
        dim=6144,
        hidden=16384,
        layers=56,
        heads=48,
        kv_heads=8,
        vocab=32000,
        model_type="mixtral",
        num_local_experts=8,
    ),
}
# Every case takes the same number of packs a step as its model has ranks.
CASES: list[tuple[str, int, dict[str, int]]] = [
    ("Llama 3.1 8B", 8, {}),
    ("Llama 3.1 70B", 64, {}),
    ("Llama 3.1 70B", 64, {"replicate": 8}),
    ("Llama 3.1 70B", 64, {"tensor": 2, "pipeline": 4}),
    ("Mixtral 8x22B", 128, {}),
    ("Mixtral 8x22B", 128, {"replicate": 16}),
    ("Mixtral 8x22B", 128, {"pipeline": 8}),
]


class _CausalAttention(ForestAttention):
    """One sample a pack, through a kernel that keeps what FlexAttention keeps."""

    def plan(self, window: int | None, start: Tensor | None) -> Attend:
        def attend(
            q: Tensor,
            k: Tensor,
            v: Tensor,
            scale: float,
            softcap: float | None,
            sinks: Tensor | None = None,
        ) -> Tensor:
            q = heads_first(q)
            k = heads_first(k)
            v = heads_first(v)
            out = F.scaled_dot_product_attention(
                q, k, v, is_causal=True, scale=scale, enable_gqa=True
            )
            return tokens_first(out)

        return attend


class _FakeRuntime(CpuRuntime):
    # A GPU, but for what fake tensors on the CPU can't do.
    backend = replace(
        CUDA,
        attention=_CausalAttention,
        kernels=replace(CUDA.kernels, pins_uploads=False),
        compiles=False,
        fused_optimizer=False,
    )

    def join(self, store: dist.Store | None) -> None:
        dist.init_process_group("fake", store=store, rank=self.rank, world_size=self.world)

    def capacity(self) -> int:
        return 80 * GIB


def _receives(operator: str) -> bool:
    return "c10d" in operator and not any(word in operator for word in ("wait", "wrap", "send"))


def _traffic(operator: str, sizes: list[int]) -> tuple[str, int]:
    """A collective's kind, and the bytes that it brings here, from the sizes of its tensors."""
    from_other_ranks = max(sizes) - min(sizes)
    if "gather" in operator:
        return "gather", from_other_ranks
    if "scatter" in operator:
        return "scatter", from_other_ranks
    if "reduce" in operator:
        return "reduce", 2 * max(sizes)  # a ring scatters, and then gathers
    if "recv" in operator:
        return "recv", max(sizes)
    return operator, from_other_ranks


class Ledger(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}  # by the id of each live storage
        self.live = 0
        self.peak = 0
        self.received: Counter[str] = Counter()

    def resize(self, key: int, size: int) -> None:
        self.live += size - self.sizes.get(key, 0)
        self.sizes[key] = size
        self.peak = max(self.peak, self.live)

    def forget(self, key: int) -> None:
        self.live -= self.sizes.pop(key)

    def _note(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self.sizes:
            weakref.finalize(storage, self.forget, id(storage))
        self.resize(id(storage), storage.nbytes())

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if DTensor in types:
            return NotImplemented
        result = operator(*args, **(kwargs or {}))
        for leaf in tree_leaves(result):
            if isinstance(leaf, FakeTensor) and leaf.device.type == "cpu":
                self._note(leaf.untyped_storage())
        name = str(operator)
        if _receives(name):
            leaves = tree_leaves((args, result))
            sizes = [leaf.nbytes for leaf in leaves if isinstance(leaf, Tensor)]
            kind, size = _traffic(name, sizes)
            self.received[kind] += size
        return result


def _agree_on_static_shapes(schedule: Any, stages: list[Any], *_: Any) -> None:
    """The stages' vote needs real values from the other ranks."""
    for stage in stages:
        stage._inference_mode = schedules.InferenceMode.STATIC


def _full_batch(length: int) -> Batch:
    """One sample in which every token has a target. Only the shapes matter."""
    index = torch.arange(length)
    return Batch(
        tokens=index,
        positions=index,
        end=index,
        target_index=index,
        target_token=index,
        target_sample=index,
        target_weight=torch.ones(length),
        sample_weight=torch.ones(1),
    )


def trace(model: str, world: str, axes: str) -> None:
    os.environ.update(RANK="0", WORLD_SIZE=world)
    runtime = _FakeRuntime(FakeStore())
    parallel = json.loads(axes)
    microbatches = parallel.get("tensor", 1) * parallel.get("pipeline", 1)
    keys = {
        "seq_len": 8192,
        "dtype": "bfloat16",
        "num_microbatches": microbatches,
        "parallel": parallel,
    }
    config, plan = planned(MODELS[model], keys, runtime)
    ledger = Ledger()
    real_resize = torch.UntypedStorage.resize_

    def noted_resize(storage: torch.UntypedStorage, size: int) -> None:
        """This is how FSDP frees gathered weights."""
        real_resize(storage, size)
        if id(storage) in ledger.sizes:
            ledger.resize(id(storage), size)

    with mock.patch.object(Engine, "allocate"):  # it waits until tensors are fake
        engine = start_engine(config, plan, runtime)
    with (
        mock.patch.object(torch.UntypedStorage, "resize_", noted_resize),
        mock.patch.object(schedules._PipelineSchedule, "_warmup_p2p", _agree_on_static_shapes),
        FakeTensorMode(allow_non_fake_inputs=True),
        ledger,
    ):
        engine.allocate()
        optimizer = Optimizer(engine, OptimConfig(), max_norm=1.0)
        schedule = BatchSchedule([_full_batch(config.seq_len)] * microbatches)
        resting = ledger.live
        # Weights that stay gathered travel only in the first step.
        for _ in range(2 if plan.keep_gathered else 1):
            ledger.received.clear()
            engine.train(schedule, Supervised(), optimizer.loss_scale)
            norm = optimizer.squared_norm().sqrt()
            optimizer.step(norm, norm.isfinite(), Rates(lr=1e-4, embedding_lr=1e-4, beta1=0.9))
    sizes = {"at rest": resting, "peak": ledger.peak, "planned": plan.total, **ledger.received}
    figures = {name: round(size / GIB, 2) for name, size in sizes.items()}
    report(layout=str(plan.layout), recomputed=plan.recomputed_blocks, **figures)


def main() -> None:
    for name, ranks, layout in CASES:
        output = python("benchmarks.simulate", name, ranks, json.dumps(layout))
        print(f"{name} on {ranks} ranks, GiB: {reports(output)[0]}", flush=True)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        trace(*sys.argv[1:])
    else:
        main()
