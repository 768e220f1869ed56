"""Compares a short run on Neuron cores with the same run on the CPU.

Offline. Exits 1 if they differ.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import workloads
from benchmarks.common import shape, train, write_random_model
from finetune.backends import neuron

_TOLERANCE = 1e-2


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("neuron", "xla"), default=neuron.detect() or "neuron")
    parser.add_argument("--ranks", type=int, default=2 if neuron.instance_family() == "trn1" else 4)
    parser.add_argument("--tensor", type=int, default=1)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        workloads.write(scratch)
        model = shape(dim=256, hidden=512, layers=2, heads=8, kv_heads=8, vocab=512)
        write_random_model(scratch / "model", model)
        common: dict[str, Any] = {
            "model_id_or_path": f"{scratch}/model",
            "data": {"data": f"{scratch}/text.jsonl"},
            "seq_len": 256,
            "max_steps": 10,
            "dtype": "float32",
            "optim": {"lr": 1e-3},
        }
        got = train(
            scratch / "device",
            args.ranks,
            device=args.device,
            parallel={"tensor": args.tensor},
            **common,
        )
        packs = args.ranks // args.tensor
        want = train(scratch / "cpu", device="cpu", num_microbatches=packs, **common)
    errors = []
    for ours, plain in zip(got, want, strict=True):
        errors += [abs(ours[key] / plain[key] - 1) for key in ("loss", "grad_norm")]
        print(
            f"step {ours['step']:2}: loss {ours['loss']:.5f} / {plain['loss']:.5f}, "
            f"gradient norm {ours['grad_norm']:.5f} / {plain['grad_norm']:.5f}, "
            f"{ours['step_seconds']:.2f} s"
        )
    largest = max(errors)
    verdict = "Passed" if largest < _TOLERANCE else "FAILED"
    print(f"{verdict}: the largest relative difference is {largest:.1e}.")
    return 1 if largest >= _TOLERANCE else 0


if __name__ == "__main__":
    sys.exit(main())
