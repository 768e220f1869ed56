"""Preparing a large file of chats, or long ones: `python -m benchmarks.data [MEGABYTES|turns]`."""

import json
import multiprocessing
import os
import random
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import psutil

from benchmarks.common import SMOLLM, python, report, reports
from benchmarks.workloads import conversation
from finetune.backends.runtime import GIB
from finetune.config.parsing import config_from
from finetune.config.schema import Config
from finetune.data.dataset import Dataset
from finetune.data.diagnostics import statistics
from finetune.data.encoding import worker_count
from finetune.io.hub import locate
from finetune.tokenizer.opening import open_codec

_LINES_A_CALL = 500
_LONG_CHATS = 100
_tokenizer: Any = None  # forked workers inherit it


def _config(path: str) -> Config:
    return config_from(
        {
            "model_id_or_path": SMOLLM,
            "run_dir": "none",
            "data": {"instruct_data": path, "too_long": "truncate"},
            "num_epochs": 1,
            "seq_len": 2048,
        }
    )


def prepare(path: str) -> None:
    codec = open_codec(locate(SMOLLM))
    start = time.perf_counter()
    statistics(Dataset.prepare(_config(path), codec), packs_per_step=1)
    report(seconds=time.perf_counter() - start)


def _template_and_tokenize(lines: list[str]) -> int:
    conversations = [json.loads(line)["messages"] for line in lines]
    return len(_tokenizer.apply_chat_template(conversations)["input_ids"])


def _batches_of_lines(path: str) -> Iterator[list[str]]:
    with open(path) as file:
        while lines := list(islice(file, _LINES_A_CALL)):
            yield lines


def alone(path: str) -> None:
    """transformers' own batched call, on as many processes, keeping nothing."""
    global _tokenizer
    from transformers import AutoTokenizer

    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    _tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    start = time.perf_counter()
    with multiprocessing.get_context("fork").Pool(worker_count()) as pool:
        sum(pool.imap(_template_and_tokenize, _batches_of_lines(path)))
    report(seconds=time.perf_counter() - start)


def _memory_of_children() -> int:
    """Proportional, so that pages that forked workers share count once."""
    children = psutil.Process().children(recursive=True)
    return sum(child.memory_full_info().pss for child in children)


@contextmanager
def peak_memory_of_children() -> Iterator[Callable[[], int]]:
    samples = [0]
    done = threading.Event()

    def sample() -> None:
        while not done.wait(1):
            with suppress(psutil.Error):
                samples.append(_memory_of_children())

    threading.Thread(target=sample, daemon=True).start()
    yield lambda: max(samples)
    done.set()


def measure(title: str, task: str, path: Path) -> None:
    start = time.perf_counter()
    with peak_memory_of_children() as peak:
        seconds = reports(python("benchmarks.data", task, path))[0]["seconds"]
    with_imports = time.perf_counter() - start
    print(
        f"{title:36}{seconds:7.1f} s ({with_imports:.1f} with imports), {peak() / GIB:.2f} GiB",
        flush=True,
    )


def _write_chats(path: Path, megabytes: float, rng: random.Random) -> None:
    with path.open("w") as file:
        written = 0
        while written < megabytes * 1e6:
            turns = []
            for _ in range(rng.randint(1, 3)):
                turns += conversation(rng)["messages"]
            written += file.write(json.dumps({"messages": turns}) + "\n")


def _cpu_seconds() -> float:
    times = os.times()
    return times.user + times.system + times.children_user + times.children_system


def long_chats(scratch: Path, rng: random.Random) -> None:
    """Both lengths fill seq_len, so the longer should cost only the reading of its other turns."""
    codec = open_codec(locate(SMOLLM))
    for turns in (100, 1000):
        path = scratch / f"{turns}-turns.jsonl"
        with path.open("w") as file:
            for _ in range(_LONG_CHATS):
                messages = []
                for _ in range(turns):
                    messages += conversation(rng)["messages"]
                file.write(json.dumps({"messages": messages}) + "\n")
        start = _cpu_seconds()
        stats = statistics(Dataset.prepare(_config(str(path)), codec), packs_per_step=1)
        milliseconds = 1000 * (_cpu_seconds() - start) / _LONG_CHATS
        kept = stats["sources"][0]["tokens"] / _LONG_CHATS
        print(
            f"{turns:5,} turns: {milliseconds:.1f} ms of CPU for each chat, {kept:,.0f} tokens kept"
        )


def large_files(scratch: Path, megabytes: int, rng: random.Random) -> None:
    for size in (megabytes / 10, megabytes):
        path = scratch / f"{size}.jsonl"
        _write_chats(path, size, rng)
        measure(f"{size:g} MB", "prepare", path)
    measure("a second start", "prepare", path)
    measure("the template and tokenizer alone", "alone", path)


def main(what: str = "500") -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SHARDTUNE_CACHE"] = scratch
        if what == "turns":
            long_chats(Path(scratch), random.Random(0))
        else:
            large_files(Path(scratch), int(what), random.Random(0))


if __name__ == "__main__":
    if len(sys.argv) > 2:  # one of the processes that `measure` starts
        tasks = {"prepare": prepare, "alone": alone}
        tasks[sys.argv[1]](sys.argv[2])
    else:
        main(*sys.argv[1:])
