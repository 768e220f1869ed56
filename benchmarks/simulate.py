"""Traces one rank's step of a large run, with fake tensors and PyTorch's fake process group.

Nothing is computed or sent. Memory is that of live tensors, and traffic what a ring would deliver to this rank.
"""

import json
import os
import sys
import weakref
from collections import Counter
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.pipelining import schedules
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.common import GIB, planned, python, report, reports, shape
from finetune.backends.runtime import Runtime
from finetune.parallel.engine import Engine
from finetune.parallel.optimizer import Optimizer
from finetune.training.trainer import build_engine
from model.batch import Batch
from model.kernels import log_probs as loss
from model.kernels.attention import Attend, ForestAttention, heads_first
from model.native.experts import MixtureOfExperts

MODELS = {
    "Llama 3.1 70B": shape(8192, 28672, 80, 64, 8, 128256),
    "Mixtral 8x22B": shape(
        6144, 16384, 56, 48, 8, 32000, model_type="mixtral", num_local_experts=8
    ),
}
# Every case takes the same number of packs a step as its model has ranks.
CASES: list[tuple[str, int, dict[str, int]]] = [
    ("Llama 3.1 70B", 64, {}),
    ("Llama 3.1 70B", 64, {"replicate": 8}),
    ("Llama 3.1 70B", 64, {"tensor": 2, "pipeline": 4}),
    ("Mixtral 8x22B", 128, {}),
    ("Mixtral 8x22B", 128, {"replicate": 16}),
    ("Mixtral 8x22B", 128, {"pipeline": 8}),
]


class _FakeRuntime(Runtime):
    backend = "fake"
    fused_optimizer = False

    def join(self, store: dist.Store | None) -> None:
        dist.init_process_group("fake", store=store, rank=self.rank, world_size=self.world)

    def capacity(self) -> int:
        return 80 * GIB


class _Causal(ForestAttention):
    """One sample a pack, through a kernel that keeps what FlexAttention keeps."""

    def plan(self, window: int | None) -> Attend:
        attention: Any = partial(
            torch.nn.functional.scaled_dot_product_attention, is_causal=True, enable_gqa=True
        )
        return lambda q, k, v, scale, _: attention(*map(heads_first, (q, k, v)), scale=scale)[
            0
        ].transpose(0, 1)


class Ledger(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}
        self.live = self.peak = 0
        self.received: Counter[str] = Counter()

    def resize(self, key: int, size: int) -> None:
        self.live += size - self.sizes.get(key, 0)
        self.sizes[key], self.peak = size, max(self.peak, self.live)

    def forget(self, key: int) -> None:
        self.live -= self.sizes.pop(key)

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if DTensor in types:
            return NotImplemented
        result = operator(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, FakeTensor) and tensor.device.type == "cpu":
                if id(storage := tensor.untyped_storage()) not in self.sizes:
                    weakref.finalize(storage, self.forget, id(storage))
                self.resize(id(storage), storage.nbytes())
        name = str(operator)
        if "c10d" in name and "wait" not in name and "wrap" not in name and "send" not in name:
            sizes = [
                tensor.nbytes
                for tensor in tree_leaves((args, result))
                if isinstance(tensor, torch.Tensor)
            ]
            kind = next(
                (kind for kind in ("gather", "scatter", "reduce", "recv") if kind in name), name
            )
            self.received[kind] += {"reduce": 2 * max(sizes), "recv": max(sizes)}.get(
                kind, max(sizes) - min(sizes)
            )
        return result


def _evenly_routed(moe: MixtureOfExperts, slots: Any) -> list[int]:
    return [len(part) for part in np.array_split(np.arange(slots.numel()), len(moe.experts))]


def _agree_on_static_shapes(schedule: Any, stages: list[Any], *_: Any) -> None:
    """The stages' vote needs real values from the other ranks."""
    for stage in stages:
        stage._inference_mode = schedules.InferenceMode.STATIC


def trace(model: str, world: str, axes: str) -> None:
    os.environ.update(RANK="0", WORLD_SIZE=world)
    runtime, ledger, parallel = _FakeRuntime(FakeStore()), Ledger(), json.loads(axes)
    runtime.mask, loss.CPU_CHUNK_LOGITS = _Causal, loss.ACCELERATOR_CHUNK_LOGITS
    microbatches = parallel.get("tensor", 1) * parallel.get("pipeline", 1)
    keys = {
        "seq_len": 8192,
        "dtype": "bfloat16",
        "num_microbatches": microbatches,
        "parallel": parallel | {"reshard": True},
    }
    config, plan = planned(MODELS[model], keys, runtime, "cuda")
    fake, resize = FakeTensorMode(allow_non_fake_inputs=True), torch.UntypedStorage.resize_

    def resized(
        storage: torch.UntypedStorage, size: int
    ) -> None:  # how FSDP frees gathered weights
        resize(storage, size)
        if id(storage) in ledger.sizes:
            ledger.resize(id(storage), size)

    with mock.patch.object(Engine, "allocate"):
        engine = build_engine(config, plan, runtime)
    with (
        mock.patch.object(MixtureOfExperts, "count_tokens", _evenly_routed),
        mock.patch.object(torch.UntypedStorage, "resize_", resized),
        mock.patch.object(schedules._PipelineSchedule, "_warmup_p2p", _agree_on_static_shapes),
        fake,
        ledger,
    ):
        engine.allocate(engine.roots[0])
        engine.trainable = {
            name: p for name, p in engine.roots[0].model.named_parameters() if p.requires_grad
        }
        optimizer, index = Optimizer(engine, 0.1, 1.0), torch.arange(config.seq_len)
        resting = ledger.live
        engine.train(
            [Batch(index, index, index, index, index, index.float())] * microbatches,
            optimizer.loss_scale,
        )
        norm = optimizer.squared_norm().sqrt()
        optimizer.step(norm, norm.isfinite(), 1e-4, 0.9)
    figures = {"at rest": resting, "peak": ledger.peak, "planned": plan.total, **ledger.received}
    report(
        layout=str(plan.layout), **{name: round(size / GIB, 2) for name, size in figures.items()}
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        trace(*sys.argv[1:])
    for name, ranks, layout in [] if sys.argv[1:] else CASES:
        print(
            name,
            "on",
            ranks,
            "ranks, GiB:",
            reports(python("benchmarks.simulate", name, ranks, json.dumps(layout)))[0],
            flush=True,
        )
