"""Opens the data that a run trained on, and finds the held-out records that were among it."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, chdir, nullcontext
from dataclasses import replace
from datetime import date
from pathlib import Path

import numpy as np

from finetune.checkpoint.format import read_record
from finetune.checkpoint.locating import Run
from finetune.config.parsing import config_of_run
from finetune.config.schema import with_values
from finetune.data.dataset import Dataset
from finetune.data.packing import Part
from finetune.errors import BadData, warning_on_failure
from finetune.inference.new_data import function_of
from finetune.io.hub import ModelFiles
from finetune.tokenizer.codec import Codec
from finetune.tokenizer.opening import open_codec

UNCHECKED = "So it is not known whether any of the held-out rows were trained on there."
# A prompt with more answers than this, such as "Write a poem", gives none of them away.
_MOST_ANSWERS_A_PROMPT = 16


def in_working_folder(run: Run | None) -> AbstractContextManager[object]:
    """Changes to the folder that the paths of a run's config start from."""
    folder = run.record.get("working_folder") if run else None
    return chdir(folder) if folder and os.path.isdir(folder) else nullcontext()


def data_of(run: Run, codec: Codec, function: str | None) -> Dataset:
    """Returns the run's data as it was trained. `function` is the data.map that the user gave."""
    identity = run.record["identity"]
    config = config_of_run(run.record)
    config = with_values(config, {"data.map": function_of(run, function)})
    data = Dataset.prepare(
        config, codec, stored=identity, recorded=run.record.get("data_files", ())
    )
    if any(data.identity()[key] != identity[key] for key in ("training data", "evaluation data")):
        raise BadData(f"The data of {run.folder} has changed since it was trained.")
    return data


def _runs_behind(start: Path | None) -> Iterator[Run]:
    """Yields the run whose checkpoint `start` is, and then the one that it started from."""
    seen = set()
    while start and start not in seen:
        seen.add(start)
        within = [path.parent for path in start.parents[:3] if path.name == "checkpoints"]
        if not within or not (record := read_record(within[0])):
            return
        run = Run(within[0], record, step=0)
        yield run
        start = start_of(run)


def start_of(run: Run) -> Path | None:
    return Path(run.record["started_from"]["path"]) if "started_from" in run.record else None


def trained_before(start: Path | None, files: ModelFiles, codec: Codec) -> list[Part]:
    """Returns what the adapter at `start` was trained on, in the tokens of `codec`."""
    parts: list[Part] = []
    for run in _runs_behind(start):
        with warning_on_failure(UNCHECKED), in_working_folder(run):
            config = config_of_run(run.record)
            run_codec = open_codec(
                files,
                run.record.get("chat_template"),
                date.fromisoformat(run.record["date"]),
                template_kwargs=config.chat_template_kwargs,
                processor_kwargs=config.processor_kwargs,
                tokenizer=config.tokenizer,
                has_begun=True,
            )
            data = data_of(run, run_codec, function=None)
            sources = [part.source for part in data.train]
            retokenized = Dataset.of(sources, data.config, codec, False, run.record["identity"])
            for part, (_, entry) in zip(data.train, retokenized.sources, strict=True):
                rows = np.flatnonzero(np.isin(entry.index["record"], part.column("record")))
                parts.append(replace(part, cache=entry, rows=rows))
    return parts


def were_trained(part: Part, trained: Sequence[Part]) -> np.ndarray:
    """Returns which samples are in `trained`, or are the one answer to a prompt that is."""
    if not trained:
        return np.zeros(len(part.rows), bool)
    index = np.concatenate([other.cache.index[other.rows] for other in trained])
    digests, firsts = np.unique(index["digest"], return_index=True)
    prompts, answers = np.unique(index["prompt"][firsts], return_counts=True)
    leaked = prompts[(prompts != 0) & (answers <= _MOST_ANSWERS_A_PROMPT)]
    samples = part.cache.index[part.rows]
    has_one_answer = (
        (samples["origin"] == samples["digest"]) | (samples["label"] != 0) | (samples["side"] != 0)
    )
    return np.isin(samples["digest"], digests) | (
        has_one_answer & np.isin(samples["prompt"], leaked)
    )
