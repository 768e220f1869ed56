"""One model on both backbones: the same steps, each in its own process."""

import argparse
import tempfile
from pathlib import Path

from benchmarks import workloads
from benchmarks.common import SMOLLM, train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--checkpoint", nargs="+", default=["true", "false"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        workloads.write(scratch)
        for checkpoint in args.checkpoint:
            for backbone in ("native", "transformers"):
                run_dir = scratch / f"{backbone}-{checkpoint}"
                rows = train(
                    run_dir,
                    model_id_or_path=args.model,
                    backbone=backbone,
                    data={"data": str(scratch / "chat.jsonl")},
                    checkpoint=checkpoint == "true",
                    max_steps=args.steps,
                    no_ckpt=True,
                )
                seconds = sum(row["step_seconds"] for row in rows)
                losses = " ".join(f"{row['loss']:.6f}" for row in rows)
                print(
                    f"checkpoint: {checkpoint:6}{backbone:13}{seconds:6.1f} s "
                    f"{rows[-1]['peak_allocated_mem']:5.2f} GiB  losses {losses}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
