"""GRPO against TRL's, on sums: the median step of 2 prompts with 8 answers of up to 16 tokens."""

import argparse
import json
import random
import tempfile
from pathlib import Path
from statistics import fmean, median
from typing import Any

from benchmarks.common import SMOLLM, python, reports, train

_PROMPTS = 2
_GROUP_SIZE = 8
_MAX_TOKENS = 16
_RATE = 2e-4
_RULE = "Read the question with care, and give the result in digits."  # 13 tokens of SmolLM2's


def sums(count: int, system: str = "") -> list[dict[str, Any]]:
    """Returns records as TRL reads them."""
    rng = random.Random(0)
    opening = [{"role": "system", "content": system}] if system else []
    records = []
    for _ in range(count):
        first, second = rng.randint(1, 20), rng.randint(1, 20)
        question = {"role": "user", "content": f"What is {first} + {second}?"}
        records.append({"prompt": [*opening, question], "answer": str(first + second)})
    return records


def _compare(
    name: str, records: list[dict[str, Any]], model: str, batch_size: int, scratch: Path
) -> None:
    data = scratch / f"{name}.jsonl"
    data.write_text("".join(json.dumps(record) + "\n" for record in records))
    rows = train(
        scratch / name,
        model_id_or_path=model,
        data={"instruct_data": str(data)},
        objective={
            "rewards": "benchmarks.peers.trl_grpo_side:last_number",
            "group_size": _GROUP_SIZE,
            "max_tokens": _MAX_TOKENS,
        },
        optim={"lr": _RATE, "schedule": "constant", "pct_start": 0},
        records_per_step=_PROMPTS,
        num_epochs=1,
        no_ckpt=True,
    )
    seconds, sampling = (
        median(row[key] for row in rows) for key in ("step_seconds", "sample_seconds")
    )
    print(
        f"{name}: shardtune {seconds:.2f} s, {sampling:.2f} of them sampling; "
        f"{rows[-1]['peak_allocated_mem']:.2f} GiB; "
        f"{fmean(row['flat_group_share'] for row in rows):.0%} of groups flat",
        flush=True,
    )
    job = {
        "model": model,
        "records": records,
        "prompts": _PROMPTS,
        "group_size": _GROUP_SIZE,
        "max_tokens": _MAX_TOKENS,
        "rate": _RATE,
        "batch_size": batch_size,
    }
    (scratch / "job.json").write_text(json.dumps(job))
    trl = reports(python("benchmarks.peers.trl_grpo_side", scratch / "job.json"))[-1]
    ratio = trl["seconds"] / seconds
    print(f"{name}: TRL {trl['seconds']:.2f} s, {ratio:.1f} times ours; {trl['peak']:.2f} GiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--only", choices=("plain", "prompted"))
    parser.add_argument("--batch-size", type=int, default=4, choices=(1, 2, 4, 8, 16), help="TRL's")
    args = parser.parse_args()
    systems = {"plain": "", "prompted": " ".join([_RULE] * 39)}  # about 500 tokens
    with tempfile.TemporaryDirectory() as scratch:
        for name in [args.only] if args.only else systems:
            records = sums(args.steps * _PROMPTS, systems[name])
            _compare(name, records, args.model, args.batch_size, Path(scratch))


if __name__ == "__main__":
    main()
