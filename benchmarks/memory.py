"""Memory on the CPU: `python -m benchmarks.memory loading|length|plan|parallel|nf4`."""

import json
import os
import sys
import tempfile
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from benchmarks import workloads
from benchmarks.common import (
    GIB,
    LLAMA_8B,
    MIB,
    SMOLLM,
    RandomRun,
    planned,
    python,
    report,
    reports,
    shape,
    train,
    write_random_model,
)
from finetune.backends.peers import Peers
from finetune.backends.runtime import Runtime
from finetune.config.parsing import load_config
from finetune.parallel.mesh import local
from finetune.parallel.layout import Layout
from finetune.parallel.loading import load_base
from finetune.planning.memory import Sizes
from finetune.planning.plan import make_plan
from finetune.planning.plan import blueprint_for
from finetune.training.trainer import build_engine
from finetune.weights.native import NativeModel
from finetune.weights.export import merge_files
from finetune.weights.formats import peft
from finetune.weights.merge import AdapterInfo, Trained
from finetune.weights.tensors import Lazy

TWO_GB = shape(2048, 8192, 15, 16, 4, 32000)
SMALL = shape(512, 2048, 8, 8, 4, 8000)
SMOLLM_SHAPE = shape(576, 1536, 30, 9, 3, 49152, tie_word_embeddings=True)


def _private() -> int:
    return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) * 1024


def private_peak(work: Callable[[], object]) -> int:
    """The most anonymous memory above the present level, sampled every millisecond."""
    samples, done = [_private()], threading.Event()

    def sample() -> None:
        while not done.wait(0.001):
            samples.append(_private())

    threading.Thread(target=sample, daemon=True).start()
    work()
    done.set()
    return max(*samples, _private()) - samples[0]


def _runtime() -> Runtime:
    return Runtime(Peers().store if "RANK" in os.environ else None)


def load_rank(folder: str) -> None:
    runtime = _runtime()
    config, plan = planned(TWO_GB, {}, runtime)
    base, engines = NativeModel.open(folder) if runtime.rank == 0 else None, []
    build_engine(
        *planned(shape(64, 64, 1, 4, 4, 64), {}, runtime), runtime
    )  # an idle process has its imports done

    def load() -> None:
        engines.append(build_engine(config, plan, runtime))
        load_base(engines[0], base, 0)

    peak = private_peak(load)
    report(
        rank=runtime.rank,
        peak=peak,
        shard=sum(local(p).nbytes for p in engines[0].parameters.values()),
    )
    runtime.barrier()


def merge_alone(folder: str) -> None:
    _ = NativeModel.open(folder).tensors
    report(
        peak=private_peak(
            lambda: merge_files(folder, Path(folder, "adapter"), Path(folder, "merged"), None)
        )
    )


def loading() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_random_model(Path(folder), TWO_GB)
        base = NativeModel.open(folder)
        sizes = [lazy.nbytes for lazy in base.tensors.values()]
        print(f"{sum(sizes) / 1e9:.2f} GB, largest tensor {max(sizes) / MIB:.0f} MiB")
        for r in reports(python("benchmarks.memory", "load_rank", folder, ranks=4)):
            extra = (r["peak"] - r["shard"]) / max(sizes)
            print(
                f"rank {r['rank']}: {r['peak'] / MIB:.0f} MiB = a shard of {r['shard'] / MIB:.0f} + {extra:.2f} tensors"
            )
        shapes = planned(TWO_GB, {}, Runtime())[1].blueprint.trainable
        trained = Trained(
            {name: Lazy.of(torch.randn(size)) for name, size in shapes.items()},
            AdapterInfo(scaling=1.0),
        )
        peft.write_adapter(Path(folder, "adapter"), base, trained, torch.bfloat16)
        peak = reports(python("benchmarks.memory", "merge_alone", folder))[0]["peak"]
        print(f"merging: {peak / MIB:.0f} MiB = {peak / max(sizes):.2f} tensors")


def step_rank(model: str, keys: str) -> None:
    runtime = _runtime()
    run, kept = RandomRun(*planned(json.loads(model), json.loads(keys), runtime), runtime), {}
    weights = sum(local(p).nbytes for p in run.engine.parameters.values())

    def note(tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, torch.nn.Parameter) and tensor.dtype == torch.float32:
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        peak = private_peak(run.step)
    report(weights=weights, kept=sum(kept.values()), peak=peak)
    runtime.barrier()


def _step(model: dict[str, Any], ranks: int = 1, **keys: Any) -> dict[str, float]:
    by_rank = reports(
        python("benchmarks.memory", "step_rank", json.dumps(model), json.dumps(keys), ranks=ranks)
    )
    return {key: max(figures[key] for figures in by_rank) / MIB for key in by_rank[0]}


def length() -> None:
    """One sample of each length through SmolLM2's shape, with recompute. An argument cuts the blocks short."""
    model = SMOLLM_SHAPE | ({"num_hidden_layers": int(sys.argv[2])} if sys.argv[2:] else {})
    for tokens in (2048, 8192, 20480):
        peak = _step(model, seq_len=tokens)["peak"]
        print(
            f"{tokens:6} tokens: {peak:5.0f} MiB above the weights, {peak * 1024 / tokens:.0f} KiB a token",
            flush=True,
        )


def parallel() -> None:
    for axis, ranks in [("shard", 1)] + [
        (a, n) for a in ("shard", "tensor", "pipeline", "context") for n in (2, 4)
    ]:
        axes = {"reshard": True} | ({} if axis == "shard" else {axis: ranks})
        figures = _step(
            SMALL,
            ranks,
            seq_len=1024,
            checkpoint=False,
            parallel=axes,
            num_microbatches=axes.get("pipeline", 1),
        )
        kept = "" if axis == "pipeline" else f", kept activations {figures['kept']:.0f} MiB"
        print(f"{axis:9}{ranks} rank(s): weights {figures['weights']:.1f} MiB{kept}", flush=True)


def plan() -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        workloads.write(scratch)
        write_random_model(scratch / "1b", TWO_GB)
        write_random_model(
            scratch / "moe", SMALL | {"model_type": "mixtral", "num_local_experts": 4}
        )
        cases: dict[str, tuple[object, int, dict[str, Any]]] = {
            "SmolLM2, 2,048 tokens": (SMOLLM, 1, {"checkpoint": False}),
            "SmolLM2, 4,096 tokens, recompute": (SMOLLM, 1, {"batch_size": 2}),
            "SmolLM2, every weight, 512 tokens": (
                SMOLLM,
                1,
                {"seq_len": 512, "checkpoint": False, "lora": {"enable": False}},
            ),
            "SmolLM2, 2 ranks, 1,024 tokens": (SMOLLM, 2, {"seq_len": 1024, "checkpoint": False}),
            "SmolLM2, nf4, 1,536 tokens, 15 recomputed": (
                SMOLLM,
                1,
                {"seq_len": 1536, "quantize": "nf4", "checkpoint": 15},
            ),
            "1B, int8, 256 tokens, recompute": (
                scratch / "1b",
                1,
                {"seq_len": 256, "quantize": "int8"},
            ),
            "4 experts, 2,048 tokens": (scratch / "moe", 1, {"checkpoint": False}),
        }
        for number, (title, (model, ranks, keys)) in enumerate(cases.items()):
            keys |= {
                "data": {
                    "data": str(scratch / ("chat.jsonl" if model == SMOLLM else "text.jsonl"))
                },
                "share_prefixes": False,
                "max_steps": 3,
                "no_ckpt": True,
            }
            rows = train(
                scratch / f"run{number}", ranks, model_id_or_path=str(model), device="cpu", **keys
            )
            config = load_config(scratch / f"run{number}.yaml")
            blueprint = blueprint_for(config, NativeModel.open(str(model)), torch.float32)
            estimate = make_plan(config, blueprint, Layout(ranks), "cpu", 2**40).total / GIB
            measured = rows[-1]["peak_allocated_mem"]
            print(
                f"{title:43} planned {estimate:.2f} GiB, measured {measured:.2f} ({estimate / measured - 1:+.0%})",
                flush=True,
            )


def nf4() -> None:
    for name, model in (("SmolLM2-135M", SMOLLM_SHAPE), ("Llama 3 8B", LLAMA_8B)):
        plain = planned(model, {}, Runtime())[1].blueprint
        whole, *packed = (
            sum(Sizes.of(replace(plain, quantize=kind)).frozen_blocks)
            for kind in (None, "int8", "nf4")
        )
        print(
            f"{name}: the blocks take {packed[0] / whole:.1%} of bf16 as int8, and {packed[1] / whole:.1%} as nf4"
        )


if __name__ == "__main__":
    tasks: list[Callable[..., None]] = [
        loading,
        length,
        plan,
        parallel,
        nf4,
        load_rank,
        merge_alone,
        step_rank,
    ]
    task = {task.__name__: task for task in tasks}.get(sys.argv[1] if sys.argv[1:] else "")
    sys.exit(task(*sys.argv[2 : 2 + task.__code__.co_argcount]) if task else __doc__)
