"""DPO against TRL's: one epoch of the same pairs, with the reference's time counted."""

import argparse
import json
import random
import tempfile
from pathlib import Path

from benchmarks import workloads
from benchmarks.common import SMOLLM, python, reports, train

_PAIRS = 12
_PAIRS_A_STEP = 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="pairs as TRL reads them (default: generated)")
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--batch-size", type=int, default=1, choices=(1, 2, 4), help="TRL's")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        data = args.data or scratch / "pairs.jsonl"
        if not args.data:
            rng = random.Random(0)
            data.write_text("".join(json.dumps(workloads.pair(rng)) + "\n" for _ in range(_PAIRS)))
        rows = train(
            scratch / "run",
            model_id_or_path=args.model,
            data={"instruct_data": str(data)},
            objective={"kind": "dpo"},
            records_per_step=_PAIRS_A_STEP,
            num_epochs=1,
            no_ckpt=True,
        )
        seconds = sum(row["step_seconds"] for row in rows)
        tokens, computed = (sum(row[key] for row in rows) for key in ("tokens", "computed_tokens"))
        print(
            f"shardtune: {seconds:.1f} s, {rows[0]['reference_seconds']:.1f} of them for the "
            f"reference; {rows[-1]['peak_allocated_mem']:.2f} GiB; "
            f"{computed:,} of {tokens:,} tokens computed",
            flush=True,
        )
        job = {
            "model": args.model,
            "samples": [json.loads(line) for line in data.read_text().splitlines()],
            "batch_size": args.batch_size,
            "accumulation": _PAIRS_A_STEP // args.batch_size,
            "packing": False,
            "recomputes": False,
        }
        (scratch / "job.json").write_text(json.dumps(job))
        trl = reports(python("benchmarks.peers.trl_dpo_side", scratch / "job.json"))[-1]
        ratio = trl["seconds"] / seconds
        print(f"TRL: {trl['seconds']:.1f} s, {ratio:.2f} times ours; {trl['peak']:.2f} GiB")


if __name__ == "__main__":
    main()
