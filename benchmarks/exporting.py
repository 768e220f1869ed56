"""CPU time to load and export a tiny model with few and with many experts."""

import argparse
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import torch

from benchmarks.common import SMOLLM
from finetune.checkpoint import format
from finetune.checkpoint.locating import open_model
from finetune.export.export import export
from finetune.io.hub import locate
from finetune.tokenizer.files import copy_tokenizer
from finetune.weights.merge import AdapterInfo
from finetune.weights.opening import open_base
from model.blueprint import Blueprint
from model.lora import LoraArgs

_LAYERS = 8


def _write_model(folder: Path, experts: int) -> None:
    import transformers

    config = transformers.MixtralConfig(
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=_LAYERS,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_local_experts=experts // _LAYERS,
        vocab_size=49152,
    )
    transformers.MixtralForCausalLM(config).save_pretrained(folder)
    copy_tokenizer(locate(SMOLLM), folder)


def _write_checkpoint(folder: Path, model: Path, backbone: str) -> None:
    base = open_base(str(model), backbone)
    shapes = Blueprint(base.backbone, torch.float32, LoraArgs(rank=2, scaling=2.0)).trainable
    format.write_part(folder, 0, {f"weights/{name}": torch.randn(shapes[name]) for name in shapes})
    info = AdapterInfo(str(model), base.fingerprint, scaling=2.0, backbone=backbone)
    manifest: format.Manifest = {
        "run_id": "benchmark",
        "step": 1,
        "packs": None,
        "seed": 0,
        "eval_loss": None,
        "evaluation_owed": False,
        "optimizer": None,
        "recipe": asdict(info),
    }
    format.write_manifest(folder, manifest)


def _cpu_seconds(work: Callable[[Path], object], scratch: Path) -> float:
    with tempfile.TemporaryDirectory(dir=scratch) as name:
        start = time.process_time()
        work(Path(name, "out"))
        return time.process_time() - start


def _measure(scratch: Path, model: Path, backbone: str) -> dict[str, float]:
    checkpoint = scratch / backbone
    _write_checkpoint(checkpoint, model, backbone)

    def load(_: Path) -> None:
        for lazy in open_base(str(model), backbone).tensors.values():
            lazy.load().sum()

    def exporter(kind: str) -> Callable[[Path], None]:
        return lambda out: export(*open_model(None, checkpoint), kind, out)

    kinds = ["peft", "hf", "gguf"] if backbone == "native" else ["peft", "hf"]
    jobs = {"load": load} | {kind: exporter(kind) for kind in kinds}
    return {name: _cpu_seconds(work, scratch) for name, work in jobs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experts", type=int, nargs="+", default=[64, 2048], help="in all")
    torch.set_num_threads(1)
    warm_up = 2 * _LAYERS  # it pays for the imports
    for experts in (warm_up, *parser.parse_args().experts):
        with tempfile.TemporaryDirectory() as name:
            model = Path(name, "model")
            _write_model(model, experts)
            tensors = len(open_base(str(model)).tensors)
            for backbone in ("native", "transformers"):
                seconds = _measure(Path(name), model, backbone)
                figures = "  ".join(f"{job} {own:.2f} s" for job, own in seconds.items())
                if experts != warm_up:
                    print(
                        f"{experts} experts, {tensors} tensors, {backbone}: {figures}", flush=True
                    )


if __name__ == "__main__":
    main()
