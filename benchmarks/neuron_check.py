"""Compares a short run on Neuron cores with the same run on the CPU. Offline. Exits 1 if they differ."""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import workloads
from benchmarks.common import shape, train, write_random_model
from finetune.backends import neuron


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("neuron", "xla"), default=neuron.detect() or "neuron")
    parser.add_argument("--ranks", type=int, default=2 if neuron.instance_family() == "trn1" else 4)
    parser.add_argument("--tensor", type=int, default=1)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch, packs = Path(name), args.ranks // args.tensor
        workloads.write(scratch)
        write_random_model(scratch / "model", shape(256, 512, 2, 8, 8, 512))
        common: dict[str, Any] = {
            "model_id_or_path": f"{scratch}/model",
            "data": {"data": f"{scratch}/text.jsonl"},
            "seq_len": 256,
        }
        common |= {"max_steps": 10, "dtype": "float32", "optim": {"lr": 1e-3}}
        got = train(
            scratch / "device",
            args.ranks,
            device=args.device,
            parallel={"tensor": args.tensor},
            **common,
        )
        want = train(scratch / "cpu", device="cpu", num_microbatches=packs, **common)
    errors = []
    for ours, plain in zip(got, want, strict=True):
        errors += [abs(ours[key] / plain[key] - 1) for key in ("loss", "grad_norm")]
        print(
            f"step {ours['step']:2}: loss {ours['loss']:.5f} / {plain['loss']:.5f}, gradient norm "
            f"{ours['grad_norm']:.5f} / {plain['grad_norm']:.5f}, {ours['step_seconds']:.2f} s"
        )
    print(
        f"{'Passed' if max(errors) < 1e-2 else 'FAILED'}: the largest relative difference is {max(errors):.1e}."
    )
    return int(max(errors) >= 1e-2)


if __name__ == "__main__":
    sys.exit(main())
