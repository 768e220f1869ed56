"""Preparing a large file of chats: `python -m benchmarks.data [MEGABYTES]`."""

import itertools
import json
import multiprocessing
import os
import random
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks.common import GIB, SMOLLM, python, report, reports
from benchmarks.workloads import conversation

_tokenizer: Any = None


def prepare(path: str) -> None:
    from finetune.config.parsing import config_from
    from finetune.data.dataset import Dataset
    from finetune.data.statistics import statistics
    from finetune.hub import locate
    from finetune.tokenizer.opening import open_codec

    config = config_from(
        {
            "model_id_or_path": SMOLLM,
            "run_dir": "none",
            "data": {"instruct_data": path},
            "num_epochs": 1,
        }
    )
    codec, start = open_codec(locate(SMOLLM)), time.perf_counter()
    statistics(Dataset.prepare(config, codec), 1)
    report(seconds=time.perf_counter() - start)


def _template_and_tokenize(lines: list[str]) -> int:
    return len(
        _tokenizer.apply_chat_template([json.loads(line)["messages"] for line in lines])[
            "input_ids"
        ]
    )


def alone(path: str) -> None:
    """transformers' own batched call, on as many processes, keeping nothing."""
    global _tokenizer
    from transformers import AutoTokenizer

    from finetune.data.encoding import worker_count

    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    _tokenizer, start = AutoTokenizer.from_pretrained(SMOLLM), time.perf_counter()
    with open(path) as file, multiprocessing.get_context("fork").Pool(worker_count()) as pool:
        sum(pool.imap(_template_and_tokenize, iter(lambda: list(itertools.islice(file, 500)), [])))
    report(seconds=time.perf_counter() - start)


def measure(title: str, task: str, path: Path) -> None:
    peaks, done = [0], threading.Event()

    def sample() -> None:
        while not done.wait(1):
            with suppress(
                psutil.Error
            ):  # proportional, so that pages that forked workers share count once
                peaks.append(
                    sum(
                        child.memory_full_info().pss
                        for child in psutil.Process().children(recursive=True)
                    )
                )

    threading.Thread(target=sample, daemon=True).start()
    start = time.perf_counter()
    seconds = reports(python("benchmarks.data", task, path))[0]["seconds"]
    done.set()
    print(
        f"{title:36}{seconds:7.1f} s ({time.perf_counter() - start:.1f} with imports), {max(peaks) / GIB:.2f} GiB",
        flush=True,
    )


def main(megabytes: str = "500") -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SHARDTUNE_CACHE"], rng = scratch, random.Random(0)
        for size in (int(megabytes) / 10, int(megabytes)):
            with (path := Path(scratch, f"{size}.jsonl")).open("w") as file:
                written = 0
                while written < size * 1e6:
                    turns = [
                        turn
                        for _ in range(rng.randint(1, 3))
                        for turn in conversation(rng)["messages"]
                    ]
                    written += file.write(json.dumps({"messages": turns}) + "\n")
            measure(f"{size:g} MB", "prepare", path)
        measure("a second start", "prepare", path)
        measure("the template and tokenizer alone", "alone", path)


if __name__ == "__main__":
    {"prepare": prepare, "alone": alone}[sys.argv[1]](sys.argv[2]) if sys.argv[2:] else main(
        *sys.argv[1:]
    )
