"""Generation against transformers' two ways, in float32 on the CPU, a process each."""

import argparse
import json
import math
import random
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import todays_models
from benchmarks.common import SMOLLM, python, reports
from benchmarks.peers.generation_job import Answers, Job, measure
from benchmarks.workloads import problem, worked
from finetune.backends.cpu import CpuRuntime
from finetune.inference.generator import Generator, prompt_tokens
from finetune.inference.sampling import Sampling
from finetune.inference.saved_model import SavedModel, load_engine
from finetune.tokenizer.conversation import Message

Figures = dict[str, Any]

OURS = "shardtune"
_SIDES = (OURS, "generate", "continuous")
# The batch sizes at which each peer is tried. Its fastest counts, and --rows tries others.
_PEER_ROWS = {
    "sampled": {"generate": [64], "continuous": [16, 32]},
    "groups": {"generate": [32], "continuous": [16, 32]},
    "uneven": {"generate": [16], "continuous": [16, 32, 64]},
    "hybrid": {"generate": [32, 64], "continuous": [32]},
    "one": {"generate": [1], "continuous": [1]},
}


def _job(case: str, shrink: int, scratch: Path) -> Job:
    codec = SavedModel(SMOLLM, checkpoint=None).codec
    rng = random.Random(0)
    texts = [problem(rng)[0] for _ in range(640)]
    questions = [prompt_tokens(codec, [Message("user", text)]) for text in texts]
    if case == "sampled":
        job = Job(SMOLLM, questions[:64], [48] * 64, temperature=1.0)
    elif case == "groups":
        prompts = [codec.text(worked(rng, 6))[:300] for _ in range(16)]
        job = Job(SMOLLM, prompts, [32] * 16, temperature=1.0, n=8)
    elif case == "uneven":
        openings = [Message("user", text.partition(".")[0]) for text in texts[:256]]
        lengths = [rng.randint(4, 16) for _ in range(240)] + list(range(23, 129, 7))
        rng.shuffle(lengths)
        job = Job(SMOLLM, [prompt_tokens(codec, [opening]) for opening in openings], lengths)
    elif case == "hybrid":
        job = Job(todays_models.written("hybrid", scratch), questions[:64], [32] * 64)
    elif case == "one":
        job = Job(SMOLLM, questions[:1], [128])
    else:
        job = Job(SMOLLM, questions, [8] * 640, temperature=1.0)
    lengths = [math.ceil(length / shrink) for length in job.lengths[::shrink]]
    return replace(job, prompts=job.prompts[::shrink], lengths=lengths)


def _measure_ours(job: Job) -> None:
    saved = SavedModel(job.model, checkpoint=None)
    engine = load_engine(CpuRuntime(), saved, torch.float32)
    generator = Generator(engine, saved, Sampling(max(job.lengths), job.temperature, n=job.n))
    generator.sampler.vocabulary = replace(generator.sampler.vocabulary, stop_tokens=())

    def answer(job: Job) -> Answers:
        batches = generator.answer_all(list(map(np.array, job.prompts)), limits=job.lengths)
        return [[each.tokens for each in group] for batch in batches for group in batch]

    measure(answer, job)


def _run(side: str, job: Job, scratch: Path, rows: int = 0) -> Figures:
    path = scratch / "job.json"
    path.write_text(json.dumps(asdict(job)))
    if side == OURS:
        output = python("benchmarks.generation", "--job", path)
    else:
        output = python("benchmarks.peers.transformers_side", path, side, rows)
    figures = reports(output)[-1]
    lengths = [list(map(len, group)) for group in figures["answers"]]
    if lengths != [[length] * job.n for length in job.lengths]:
        raise ValueError(f"{side}'s answers don't have the lengths that were asked for.")
    return figures | {"rows": rows, "rate": job.n * sum(job.lengths) / figures["seconds"]}


def _cells(figures: Figures) -> str:
    return f"{figures['seconds']:.1f} | {figures['rate']:.0f} | {figures['peak']:.2f}"


def _compare(case: str, job: Job, sides: list[str], rows: list[int], scratch: Path) -> None:
    """Prints a line for each side. Ours is last, with its ratio to the faster peer."""
    peers = []
    for side in sides:
        if side == OURS:
            continue
        try:
            runs = [_run(side, job, scratch, size) for size in rows or _PEER_ROWS[case][side]]
        except SystemExit as failure:  # continuous batching has no cache for a hybrid's states
            print(f"| `{case}` | {side} | | | | fails: {str(failure).strip().splitlines()[-1]} |")
            continue
        peers.append(min(runs, key=lambda figures: figures["seconds"]))
        note = f"batch size {peers[-1]['rows']}"
        print(f"| `{case}` | {side} | {_cells(peers[-1])} | {note} |", flush=True)
    if OURS not in sides:
        return
    ours = _run(OURS, job, scratch)
    note = ""
    if peers:
        faster = min(peers, key=lambda figures: figures["seconds"])
        note = f"**{faster['seconds'] / ours['seconds']:.2f} times** as fast as the faster peer"
        if not job.temperature:
            pairs = zip(ours["answers"], faster["answers"], strict=True)
            same = sum(own == other for own, other in pairs)
            note += f"; {same} of {len(job.prompts)} answers are the same"
    print(f"| `{case}` | {OURS} | {_cells(ours)} | {note} |", flush=True)


def _scale(job: Job, scratch: Path) -> None:
    print("| Prompts | Seconds | Tokens a second | Peak GiB |\n|---|---|---|---|")
    for count in (math.ceil(len(job.prompts) / 10), len(job.prompts)):
        part = replace(job, prompts=job.prompts[:count], lengths=job.lengths[:count])
        print(f"| {count} | {_cells(_run(OURS, part, scratch))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=_PEER_ROWS, default=list(_PEER_ROWS))
    add("--sides", nargs="+", choices=_SIDES, default=_SIDES)
    add("--rows", nargs="+", type=int, default=[], help="batch sizes; a peer's fastest counts")
    add("--shrink", type=int, default=1, help="divides the prompts and the answers' lengths")
    add("--scaling", action="store_true", help="only our side, on 64 prompts and on 640")
    add("--job", help=argparse.SUPPRESS)  # in our side's own process
    args = parser.parse_args()
    if args.job:
        _measure_ours(Job.read(args.job))
        return
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        if args.scaling:
            _scale(_job("scaling", args.shrink, scratch), scratch)
            return
        print("| Case | Side | Seconds | Tokens a second | Peak GiB | |\n|---|---|---|---|---|---|")
        for case in args.only:
            _compare(case, _job(case, args.shrink, scratch), args.sides, args.rows, scratch)


if __name__ == "__main__":
    main()
