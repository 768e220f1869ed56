"""Tokenizes a source's records, in chunks, on every core."""

import hashlib
import itertools
import multiprocessing
import os
import signal
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from finetune.data.reading import Raw, decoded, read_file
from finetune.data.records import parse_record
from finetune.data.values import clean_name
from finetune.tokenizer.codec import Codec, Sample
from finetune.tokenizer.conversation import Conversation, RecordError, SetupError

TARGET_BIT = np.uint32(1 << 31)
# The pieces of a long text count apart, in shuffling and in the digest. A conversation's samples are all piece 0.
INDEX = np.dtype(
    [(name, "<i4") for name in ("length", "targets", "file", "piece")]
    + [("line", "<i8"), ("record", "<i8"), ("digest", "<u8")]
)
_CHUNK_CHARACTERS = 2**19
_MAX_WORKERS = 32

Chunk = list[tuple[int, int, int, Raw]]  # record number, file number, line, record


@dataclass(frozen=True)
class Options:
    seq_len: int
    too_long: str
    columns: dict[str, str]
    every_tool_turn: bool


@dataclass(frozen=True)
class Problem:
    record: int
    file: int
    line: int
    cause: str
    fatal: bool  # even with on_error: skip


@dataclass
class Encoded:
    tokens: np.ndarray
    index: np.ndarray
    notes: Counter[str]
    problems: list[Problem] = field(default_factory=list)


def _fit(
    item: Conversation | str, samples: list[Sample], options: Options, notes: Counter[str]
) -> list[Sample]:
    limit, longest = options.seq_len, max((len(sample.tokens) for sample in samples), default=0)
    if longest <= limit:
        return samples
    if isinstance(item, str):  # pieces overlap by a token, so that each token is a target once
        notes["split"] += 1
        pieces = [
            samples[0].tokens[start : start + limit] for start in range(0, longest - 1, limit - 1)
        ]
        return [Sample(piece, [(1, len(piece))]) for piece in pieces]
    if options.too_long == "stop":
        raise SetupError(
            f"it has {longest:,} tokens, and seq_len is {limit:,}. Raise seq_len, or change data.too_long"
        )
    notes["skipped_long" if options.too_long == "skip" else "truncated"] += 1
    cut = [
        Sample(s.tokens[:limit], [(a, min(b, limit)) for a, b in s.spans if a < limit])
        for s in samples
    ]
    return [] if options.too_long == "skip" else cut


def _marked(sample: Sample) -> np.ndarray:
    array = np.array(sample.tokens[: sample.spans[-1][1]], np.uint32)
    for start, stop in sample.spans:
        array[start:stop] |= TARGET_BIT
    return array


def encode_chunk(codec: Codec, options: Options, chunk: Chunk) -> Encoded:
    notes, problems, arrays, rows = Counter[str](), [], [np.zeros(0, np.uint32)], []
    for record, file, line, raw in chunk:
        notes["records"] += 1
        try:
            fields = decoded(raw)
            if options.columns and isinstance(fields, dict):
                names = set(map(clean_name, fields))
                notes.update(
                    f"column {ours}"
                    for ours, theirs in options.columns.items()
                    if clean_name(theirs) in names
                )
            item = parse_record(fields, options.columns, options.every_tool_turn)
            whole = codec.samples(item, notes)
            samples = _fit(item, whole, options, notes)
        except RecordError as error:
            problems.append(Problem(record, file, line, str(error), isinstance(error, SetupError)))
            continue
        notes["trimmed"] += isinstance(item, Conversation) and item.trimmed
        notes["texts"] += isinstance(item, str)
        if whole and not samples:
            continue
        kept = [
            _marked(sample)
            for sample in samples
            if any(start < stop for start, stop in sample.spans)
        ]
        notes["targetless"] += not kept
        arrays += kept
        for piece, group in enumerate(
            [[array] for array in kept] if isinstance(item, str) else [kept]
        ):
            content = b"".join(array.tobytes() for array in group)
            digest = int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")
            rows += [
                (len(a), np.count_nonzero(a >= TARGET_BIT), file, piece, line, record, digest)
                for a in group
            ]
    return Encoded(np.concatenate(arrays), np.array(rows, INDEX), notes, problems)


def _chunks(files: tuple[Path, ...], columns: dict[str, str]) -> Iterator[Chunk]:
    chunk: Chunk = []
    size, numbers = 0, itertools.count()
    for file, path in enumerate(files):
        for line, raw in read_file(path, columns):
            chunk.append((next(numbers), file, line, raw))
            size += len(raw if isinstance(raw, str) else str(raw))
            if size >= _CHUNK_CHARACTERS:
                yield chunk
                chunk, size = [], 0
    yield chunk


_job: tuple[Codec, Options]


def _start_worker(codec: Codec, options: Options, parent: int) -> None:
    global _job
    _job = codec, options
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # A worker that outlived a killed parent would hold its locks for ever.
    signal.signal(signal.SIGALRM, lambda *_: os.getppid() == parent or os._exit(1))
    signal.setitimer(signal.ITIMER_REAL, 0.5, 0.5)


def _work(chunk: Chunk) -> Encoded:
    return encode_chunk(*_job, chunk)


def worker_count() -> int:
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    return min(cores, _MAX_WORKERS)


def encode_files(codec: Codec, options: Options, files: tuple[Path, ...]) -> Iterator[Encoded]:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its threads don't survive a fork
    chunks, workers = _chunks(files, options.columns), worker_count()
    for chunk in itertools.islice(chunks, None if workers == 1 else 1):
        yield encode_chunk(codec, options, chunk)
    # Forked workers share the loaded tokenizer. None starts until there is a second chunk.
    fork = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(workers, fork, _start_worker, (codec, options, os.getpid())) as pool:
        pending: deque[Future[Encoded]] = deque()
        for chunk in chunks:
            pending.append(pool.submit(_work, chunk))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
