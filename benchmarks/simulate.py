"""Traces one rank's step of a large run, with fake tensors and PyTorch's fake process group.

The real engine runs, uncompiled, and nothing is computed or sent. Memory is that of live tensors,
and traffic what a ring or an all-to-all would bring to this rank from the others.

Fake tensors have no values to route by, so every expert rank gets an equal share of the rows. A
scan's temporaries are those of its plain PyTorch form, measured on a short sequence and scaled.
The workspaces of attention and of grouped matmuls are left out, as are the CUDA libraries.
Of the plan, the libraries and the room for uneven routing are thus `unsimulated`.
The rank is the first, whereas the plan of a pipeline is for its fullest stage.
"""

import argparse
import json
import os
import weakref
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.distributed.pipelining import schedules
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.common import LLAMA_8B, planned, python, report, reports, shape
from benchmarks.large_models import DEEPSEEK_V3, MIXTRAL_8X22B, QWEN_3_5_27B
from finetune.backends.cpu import CpuRuntime
from finetune.backends.cuda import CUDA
from finetune.backends.runtime import GIB
from finetune.batching.scheduler import BatchSchedule
from finetune.config.schema import Config
from finetune.config.sections import OptimConfig
from finetune.engine.engine import Engine
from finetune.engine.optimizer import Optimizer, Rates
from finetune.objectives.sft import Supervised
from finetune.planning.layouts import best_layout
from finetune.planning.plan import Plan
from finetune.planning.planner import in_pipeline_rounds
from finetune.planning.traffic import Load, Traffic
from finetune.training.trainer import start_engine
from model.batch import forest
from model.device import Device, KernelTraits
from model.kernels.attention import Attend, ForestAttention, heads_first, tokens_first
from model.kernels.recurrence import NAMED_SCANS, Segments
from model.layers import experts
from model.sample import Sample

_SCAN_TOKENS = 512  # on which a scan's temporaries are measured

MODELS: dict[str, dict[str, Any]] = {
    "Llama 3.1 8B": LLAMA_8B,
    "Llama 3.1 70B": shape(dim=8192, hidden=28672, layers=80, heads=64, kv_heads=8, vocab=128256),
    "Mixtral 8x22B": MIXTRAL_8X22B,
    "DeepSeek V3": DEEPSEEK_V3,
    "Qwen3.5-27B": QWEN_3_5_27B,
}


class Case(NamedTuple):
    model: str
    ranks: int
    parallel: dict[str, Any] | None  # None is the layout that `plan` recommends
    length: int = 8192  # of each sample
    samples: int | None = None  # in a step. None is one for each rank.


CASES = [
    Case("Llama 3.1 8B", 8, {}),
    Case("Llama 3.1 70B", 64, {}),
    Case("Llama 3.1 70B", 64, {"replicate": 8}),
    Case("Llama 3.1 70B", 64, {"tensor": 2, "pipeline": 4}),
    Case("Mixtral 8x22B", 128, {"pipeline": 8}),
    Case("Mixtral 8x22B", 64, {}),
    Case("Mixtral 8x22B", 64, None),
    Case("DeepSeek V3", 64, {}),
    Case("DeepSeek V3", 64, None),
    Case("Qwen3.5-27B", 8, None, length=131072, samples=1),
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


def _traffic(operator: str, args: Any, result: Any) -> tuple[str, float]:
    """Returns a collective's kind, and the bytes that it brings here."""
    sizes = [leaf.nbytes for leaf in tree_leaves((args, result)) if isinstance(leaf, Tensor)]
    groups = [leaf for leaf in args if isinstance(leaf, torch.ScriptObject)]
    if "alltoall" in operator:
        output, _, _, by_rank, *_ = args
        ranks = dist.ProcessGroup.unbox(groups[0])
        own = by_rank[ranks.rank()] / max(sum(by_rank), 1) if by_rank else 1 / ranks.size()
        return "all-to-all", output.nbytes * (1 - own)
    if "gather" in operator:
        return "gather", max(sizes) - min(sizes)
    if "scatter" in operator:
        return "scatter", max(sizes) - min(sizes)
    if "allreduce" in operator:  # a ring scatters, and then gathers
        return "reduce", 2 * max(sizes) * (1 - 1 / dist.ProcessGroup.unbox(groups[0]).size())
    if "reduce" in operator:
        return "reduce", 2 * max(sizes)
    assert "recv" in operator, f"{operator} is not counted"
    return "recv", max(sizes)


def _is_host_work(operator: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Says whether an operator only handles the batch's indices, whose values the engine reads."""
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    if tensors:
        return not any(isinstance(each, FakeTensor) or each.is_meta for each in tensors)
    is_range = operator.overloadpacket is torch.ops.aten.arange
    return is_range or kwargs.get("dtype") in (torch.long, torch.bool)


class Ledger(TorchDispatchMode):
    """Counts the bytes of live tensors, and those that collectives bring."""

    def __init__(self, counted: type[Tensor] = FakeTensor) -> None:
        super().__init__()
        self.counted = counted
        self.sizes: dict[int, int] = {}  # by the id of each live storage
        self.live = 0
        self.peak = 0.0
        self.received: dict[str, float] = defaultdict(float)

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
        kwargs = kwargs or {}
        name = str(operator)
        with unset_fake_temporarily() if _is_host_work(operator, args, kwargs) else nullcontext():
            result = operator(*args, **kwargs)
        if name.startswith("shardtune.scan"):
            self.peak = max(self.peak, self.live + _scan_bytes(name, args))
        for leaf in tree_leaves(result):
            if isinstance(leaf, self.counted) and leaf.device.type == "cpu":
                self._note(leaf.untyped_storage())
        if _receives(name):
            kind, size = _traffic(name, args, result)
            self.received[kind] += size
        return result


def _scan_bytes(operator: str, args: Any) -> float:
    """Returns the most that a scan's operator holds beside its inputs. Fake tensors skip it."""
    trains = "backward" in operator
    inputs, _, _, _, name, setting = args[trains : trains + 6]
    tokens = len(inputs[0])
    shapes = tuple(
        ((_SCAN_TOKENS, *each.shape[1:]) if len(each) == tokens else each.shape, each.dtype)
        for each in inputs
    )
    with ThreadPoolExecutor(1) as thread:  # where tensors are real
        peak = thread.submit(_measured_scan, name, setting, shapes, trains).result()
    return peak * tokens / _SCAN_TOKENS


@cache
def _measured_scan(name: str, setting: int, shapes: tuple[Any, ...], trains: bool) -> float:
    device = Device(torch.device("cpu"), KernelTraits())
    segments = Segments([_SCAN_TOKENS], [0], incoming=0, outgoing=[], needed=1, device=device)
    inputs = [torch.zeros(size, dtype=dtype, requires_grad=trains) for size, dtype in shapes]
    with Ledger(Tensor) as ledger:
        output, _ = NAMED_SCANS[name](segments, None, setting, *inputs)
        if trains:
            output.sum().backward()
    return ledger.peak


def _even_rows(plan: Plan, length: int, leaving: Tensor, _: Tensor) -> tuple[list[int], list[int]]:
    """Takes the place of `rows_by_rank`."""
    routed = max(cost.routed for cost in plan.blueprint.block_costs(plan.static_shapes))
    ranks = len(leaving)
    rows = [length // plan.layout.context * routed // ranks] * ranks
    return rows, rows


def _agree_on_static_shapes(schedule: Any, stages: list[Any], *_: Any) -> None:
    """The stages' vote needs real values from the other ranks."""
    for stage in stages:
        stage._inference_mode = schedules.InferenceMode.STATIC


def _planned(case: Case, model: dict[str, Any], runtime: _FakeRuntime) -> tuple[Config, Plan]:
    keys = {
        "seq_len": case.length,
        "dtype": "bfloat16",
        "records_per_step": case.samples or case.ranks,
        "lora": {"rank": 16},
        "parallel": case.parallel or {},
    }
    config, plan = planned(model, keys, runtime)
    capacity = runtime.capacity()
    if case.parallel is not None:
        return config, in_pipeline_rounds(
            config, plan, Load.of(config, plan).microbatches, capacity
        )
    best = best_layout(config, plan, capacity)
    assert best, "no layout fits"
    return config, best


def trace(case: Case, blocks: int | None = None) -> dict[str, Any]:
    """Returns the simulated and the planned GiB. With `blocks`, the model has only so many."""
    os.environ.update(RANK="0", WORLD_SIZE=str(case.ranks))
    runtime = _FakeRuntime(FakeStore())
    model = MODELS[case.model] | ({"num_hidden_layers": blocks} if blocks else {})
    config, plan = _planned(case, model, runtime)
    load = Load.of(config, plan)
    length = round(load.tokens / load.microbatches)
    # A sample's last token is only predicted.
    sample = Sample(np.zeros(length + 1, dtype=np.int64), np.ones(length + 1, dtype=bool))
    schedule = BatchSchedule([forest([sample])] * load.microbatches)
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
        mock.patch.object(experts, "rows_by_rank", partial(_even_rows, plan, length)),
        FakeTensorMode(allow_non_fake_inputs=True),
        ledger,
    ):
        engine.allocate()
        optimizer = Optimizer(engine, OptimConfig(), max_norm=1.0)
        resting = ledger.live
        # Weights that stay gathered travel only in the first step.
        for _ in range(2 if plan.keep_gathered else 1):
            ledger.received.clear()
            engine.train(schedule, Supervised(), optimizer.loss_scale)
            norm = optimizer.squared_norm().sqrt()
            optimizer.step(norm, norm.isfinite(), Rates(lr=1e-4, embedding_lr=1e-4, beta1=0.9))
    traffic = Traffic.of_step(plan, load)
    memory = {"at rest": resting, "peak": ledger.peak, "planned": plan.total}
    memory["unsimulated"] = plan.parts["libraries"] + plan.parts.get("room for uneven routing", 0)

    def in_gib(sizes: dict[str, float]) -> dict[str, float]:
        return {name: round(size / GIB, 2) for name, size in sizes.items() if size}

    return {
        "layout": f"{plan.layout}; {plan.choices}",
        "memory": in_gib(memory),
        "received": in_gib({"total": sum(ledger.received.values()), **ledger.received}),
        "planned": in_gib({"total": traffic.total, **traffic.by_kind}),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help="the starts of their names (default: all)")
    parser.add_argument("--blocks", type=int, help="cut each model to so many")
    parser.add_argument("--case", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.case:
        report(**trace(Case(*json.loads(args.case)), args.blocks))
        return
    cases = [case for case in CASES if case.model.startswith(tuple(args.models or [""]))]
    if not cases:
        parser.error(f"choose from {', '.join(MODELS)}")
    depth = ["--blocks", args.blocks] if args.blocks else []
    for case in cases:  # each in a process of its own, which has one process group
        output = python("benchmarks.simulate", "--case", json.dumps(case), *depth)
        print(f"{case.model} on {case.ranks} ranks, GiB: {reports(output)[0]}", flush=True)


if __name__ == "__main__":
    main()
