"""Memory on the CPU: `python -m benchmarks.memory loading|length|plan|parallel|nf4`."""

import inspect
import json
import sys
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import workloads
from benchmarks.common import (
    LLAMA_8B,
    MIB,
    SMOLLM,
    RandomRun,
    on_each_rank,
    planned,
    python,
    report,
    reports,
    shape,
    train,
    write_random_model,
)
from finetune.backends.cpu import CPU, CpuRuntime
from finetune.backends.runtime import GIB, Runtime
from finetune.config.parsing import load_config
from finetune.engine.engine import Engine
from finetune.engine.loading import load_base
from finetune.export import peft_adapter
from finetune.export.merge_lora import merge_files
from finetune.parallel.layout import Layout
from finetune.parallel.mesh import local
from finetune.planning.plan import Plan
from finetune.planning.planner import blueprint_for, make_plan
from finetune.planning.sizes import Sizes
from finetune.training.trainer import start_engine
from finetune.weights.merge import AdapterInfo, Trained
from finetune.weights.native import NativeModel
from finetune.weights.opening import open_base
from finetune.weights.tensors import Lazy
from model.blueprint import Blueprint

TINY = shape(dim=64, hidden=64, layers=1, heads=4, kv_heads=4, vocab=64)
SMALL = shape(dim=512, hidden=2048, layers=8, heads=8, kv_heads=4, vocab=8000)
TWO_GB = shape(dim=2048, hidden=8192, layers=15, heads=16, kv_heads=4, vocab=32000)
TWO_GB_OF_EXPERTS = TWO_GB | {
    "model_type": "mixtral",
    "intermediate_size": 1024,
    "num_local_experts": 8,
}
SMOLLM_SHAPE = shape(
    dim=576, hidden=1536, layers=30, heads=9, kv_heads=3, vocab=49152, tie_word_embeddings=True
)


def _private_bytes() -> int:
    status = Path("/proc/self/status").read_text()
    kib = status.split("RssAnon:")[1].split()[0]
    return int(kib) * 1024


def private_peak(work: Callable[[], object]) -> int:
    """The most anonymous memory above the present level, sampled every millisecond."""
    samples = [_private_bytes()]
    done = threading.Event()

    def sample() -> None:
        while not done.wait(0.001):
            samples.append(_private_bytes())

    threading.Thread(target=sample, daemon=True).start()
    work()
    done.set()
    samples.append(_private_bytes())
    return max(samples) - samples[0]


def _blueprint(model: dict[str, Any]) -> Blueprint:
    _, run_plan = planned(model, {}, CpuRuntime())
    return run_plan.blueprint


def _own_bytes(engine: Engine) -> int:
    return sum(local(parameter).nbytes for parameter in engine.parameters.values())


def load_rank(folder: str, backbone: str) -> None:
    on_each_rank(partial(_measure_loading, folder, backbone))


def _measure_loading(folder: str, backbone: str, runtime: Runtime) -> None:
    config, native_plan = planned(TWO_GB, {}, runtime)
    base = open_base(folder, backbone) if runtime.rank == 0 else None
    tensors = base.tensors if base else None

    def plan_of_base() -> Plan:
        assert base
        blueprint = blueprint_for(config, base, torch.float32)
        return make_plan(config, blueprint, native_plan.layout, CPU, runtime.capacity())

    run_plan = runtime.from_rank0(plan_of_base)
    tiny_config, tiny_plan = planned(TINY, {}, runtime)
    start_engine(tiny_config, tiny_plan, runtime)  # an idle process has its imports done
    engines = []

    def load() -> None:
        engine = start_engine(config, run_plan, runtime)
        load_base(engine, tensors, seed=0)
        engines.append(engine)

    peak = private_peak(load)
    report(peak=peak, shard=_own_bytes(engines[0]))


def _print_loading(folder: str, backbone: str) -> None:
    sizes = [lazy.nbytes for lazy in NativeModel.open(folder).read_files().values()]
    largest = max(sizes)
    ranks = reports(python("benchmarks.memory", "load_rank", folder, backbone, ranks=4))
    extra = max(figures["peak"] - figures["shard"] for figures in ranks)
    print(
        f"{backbone}: {sum(sizes) / 1e9:.2f} GB, largest tensor {largest / MIB:.0f} MiB: "
        f"a shard of {ranks[0]['shard'] / MIB:.0f} MiB + {extra / largest:.2f} tensors",
        flush=True,
    )


def merge_alone(folder: str) -> None:
    NativeModel.open(folder).check_weights()  # an idle process has its imports done

    def merge() -> None:
        merge_files(folder, Path(folder, "adapter"), Path(folder, "merged"), scaling=None)

    report(peak=private_peak(merge))


def loading() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_random_model(Path(folder), TWO_GB_OF_EXPERTS)
        print("With experts that are fused as they load,", end=" ")
        _print_loading(folder, "transformers")
    with tempfile.TemporaryDirectory() as folder:
        write_random_model(Path(folder), TWO_GB)
        for backbone in ("transformers", "native"):
            _print_loading(folder, backbone)
        base = NativeModel.open(folder)
        largest = max(lazy.nbytes for lazy in base.tensors.values())
        shapes = _blueprint(TWO_GB).trainable
        adapters = {name: Lazy.of(torch.randn(size)) for name, size in shapes.items()}
        trained = Trained(adapters, AdapterInfo(scaling=1.0))
        peft_adapter.write_adapter(Path(folder, "adapter"), base, trained, torch.bfloat16)
        peak = reports(python("benchmarks.memory", "merge_alone", folder))[0]["peak"]
        print(f"merging: {peak / MIB:.0f} MiB = {peak / largest:.2f} tensors")


def step_rank(model: str, keys: str) -> None:
    on_each_rank(partial(_measure_step, model, keys))


def _measure_step(model: str, keys: str, runtime: Runtime) -> None:
    config, run_plan = planned(json.loads(model), json.loads(keys), runtime)
    run = RandomRun(config, run_plan, runtime)
    weights = _own_bytes(run.engine)
    kept = {}  # by address, so that views of one tensor count once

    def note(tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, torch.nn.Parameter) and tensor.dtype == torch.float32:
            storage = tensor.untyped_storage()
            kept[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        peak = private_peak(run.step)
    report(weights=weights, kept=sum(kept.values()), peak=peak)


def _step(model: dict[str, Any], ranks: int = 1, **keys: Any) -> dict[str, float]:
    """In MiB, the most that any rank has of each figure."""
    arguments = ["step_rank", json.dumps(model), json.dumps(keys)]
    by_rank = reports(python("benchmarks.memory", *arguments, ranks=ranks))
    return {key: max(figures[key] for figures in by_rank) / MIB for key in by_rank[0]}


def length(layers: str | None = None) -> None:
    """One sample of each length through SmolLM2's shape, or `layers` of it, with recompute."""
    model = dict(SMOLLM_SHAPE)
    if layers is not None:
        model["num_hidden_layers"] = int(layers)
    for tokens in (2048, 8192, 20480):
        peak = _step(model, seq_len=tokens, checkpoint=True)["peak"]
        print(
            f"{tokens:6} tokens: {peak:5.0f} MiB above the weights, "
            f"{peak * 1024 / tokens:.0f} KiB a token",
            flush=True,
        )


def _print_axis(axis: str, ranks: int) -> None:
    axes: dict[str, int] = {"reshard": True}
    if axis != "shard":  # which takes the ranks that the others leave
        axes[axis] = ranks
    microbatches = axes.get("pipeline", 1)
    figures = _step(
        SMALL, ranks, seq_len=1024, checkpoint=False, parallel=axes, num_microbatches=microbatches
    )
    line = f"{axis:9}{ranks} rank(s): weights {figures['weights']:.1f} MiB"
    if axis != "pipeline":
        line += f", kept activations {figures['kept']:.0f} MiB"
    print(line, flush=True)


def parallel() -> None:
    _print_axis("shard", ranks=1)
    for axis in ("shard", "tensor", "pipeline", "context"):
        for ranks in (2, 4):
            _print_axis(axis, ranks)


@dataclass(frozen=True)
class _Case:
    keys: dict[str, Any]
    model: str = SMOLLM
    ranks: int = 1


def _plan_cases(dense: str, mixture: str) -> dict[str, _Case]:
    return {
        "SmolLM2, 2,048 tokens": _Case({"checkpoint": False}),
        "SmolLM2, 4,096 tokens, recompute": _Case({"batch_size": 2, "checkpoint": True}),
        "SmolLM2, every weight, 512 tokens": _Case(
            {"seq_len": 512, "checkpoint": False, "lora": {"enable": False}}
        ),
        "SmolLM2, 2 ranks, 1,024 tokens": _Case({"seq_len": 1024, "checkpoint": False}, ranks=2),
        "SmolLM2, nf4, 1,536 tokens, 15 recomputed": _Case(
            {"seq_len": 1536, "quantize": "nf4", "checkpoint": 15}
        ),
        "1B, int8, 256 tokens, recompute": _Case(
            {"seq_len": 256, "quantize": "int8", "checkpoint": True}, model=dense
        ),
        "4 experts, 2,048 tokens": _Case({"checkpoint": False}, model=mixture),
    }


def plan() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        workloads.write(scratch)
        dense = scratch / "1b"
        mixture = scratch / "moe"
        write_random_model(dense, TWO_GB)
        write_random_model(mixture, SMALL | {"model_type": "mixtral", "num_local_experts": 4})
        for number, (title, case) in enumerate(_plan_cases(str(dense), str(mixture)).items()):
            run_dir = scratch / f"run{number}"
            # The random models have no chat template.
            data = "chat.jsonl" if case.model == SMOLLM else "text.jsonl"
            rows = train(
                run_dir,
                case.ranks,
                model_id_or_path=case.model,
                device="cpu",
                data={"data": str(scratch / data)},
                share_prefixes=False,
                max_steps=3,
                no_ckpt=True,
                **case.keys,
            )
            measured = rows[-1]["peak_allocated_mem"]
            config = load_config(run_dir.with_suffix(".yaml"))
            blueprint = blueprint_for(config, NativeModel.open(case.model), torch.float32)
            run_plan = make_plan(config, blueprint, Layout(case.ranks), CPU, capacity=2**40)
            estimate = run_plan.total / GIB
            print(
                f"{title:43} planned {estimate:.2f} GiB, "
                f"measured {measured:.2f} ({estimate / measured - 1:+.0%})",
                flush=True,
            )


def _bytes_in_blocks(blueprint: Blueprint, quantize: str | None) -> int:
    return sum(Sizes.of(replace(blueprint, quantize=quantize)).frozen_blocks)


def nf4() -> None:
    for name, model in (("SmolLM2-135M", SMOLLM_SHAPE), ("Llama 3 8B", LLAMA_8B)):
        blueprint = _blueprint(model)
        whole = _bytes_in_blocks(blueprint, None)
        as_int8 = _bytes_in_blocks(blueprint, "int8") / whole
        as_nf4 = _bytes_in_blocks(blueprint, "nf4") / whole
        print(f"{name}: the blocks take {as_int8:.1%} of bf16 as int8, and {as_nf4:.1%} as nf4")


_TASKS: dict[str, Callable[..., None]] = {
    "loading": loading,
    "length": length,
    "plan": plan,
    "parallel": parallel,
    "nf4": nf4,
    # The tasks above start these, each in a process of its own.
    "load_rank": load_rank,
    "merge_alone": merge_alone,
    "step_rank": step_rank,
}


def main(name: str = "", *arguments: str) -> None:
    if name not in _TASKS:
        sys.exit(__doc__)
    task = _TASKS[name]
    taken = len(inspect.signature(task).parameters)
    task(*arguments[:taken])


if __name__ == "__main__":
    main(*sys.argv[1:])
