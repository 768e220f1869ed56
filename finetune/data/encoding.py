"""Tokenizes a source's records, in chunks, on every core."""

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from finetune.data.account import Account, LeftOut
from finetune.data.formats.rows import Raw
from finetune.data.reading import decoded, read_file
from finetune.data.records import read_record
from finetune.data.values import clean_name
from finetune.data.workers import map_in_workers, worker_count
from finetune.errors import UserError
from finetune.tokenizer.codec import Codec, TokenizedSample, starts_with
from finetune.tokenizer.conversation import Conversation, RecordError, SetupError

TARGET_BIT = np.uint32(1 << 31)
INDEX = np.dtype(
    [
        ("length", "<i4"),
        ("targets", "<i4"),
        ("file", "<i4"),
        ("piece", "<i4"),
        ("line", "<i8"),
        ("record", "<i8"),
        ("digest", "<u8"),
        ("origin", "<u8"),
    ]
)
CHUNK_CHARACTERS = 2**19
PLACES_KEPT = 3  # for each note

Chunk = list[tuple[int, int, int, Raw]]  # record number, file number, line, record


class _IndexRow(NamedTuple):
    """One sample, in the order of INDEX."""

    length: int
    targets: int
    file: int  # its number among the source's
    piece: int  # of a long text that was split; a conversation's samples are all piece 0
    line: int
    record: int  # counted through the whole source; one conversation may give several samples
    digest: int  # of the piece's tokens: it finds duplicates, and chooses what is held out
    origin: int  # shared by a text's pieces, and by conversations with the same first answer


def unmarked(stored: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Stored tokens as their ids, and which of them are targets."""
    return (stored & ~TARGET_BIT).astype(np.int64), stored >= TARGET_BIT


@dataclass(frozen=True)
class Options:
    seq_len: int
    too_long: str
    columns: dict[str, str]
    every_tool_turn: bool
    ignore_fields: tuple[str, ...] = ()
    bos_on_pieces: bool = True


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
    unused: Counter[tuple[str, str]] = field(default_factory=Counter)  # by field and record form
    places: dict[str, list[tuple[int, int]]] = field(default_factory=dict)  # file and line, by note


def _split(tokens: list[int], limit: int, bos: list[int]) -> list[TokenizedSample]:
    """The pieces overlap by a token, so that each token is a target once."""
    if not starts_with(tokens, bos) or limit < len(bos) + 2:  # no room for a target after it
        bos = []
    samples = [TokenizedSample(tokens[:limit], [(1, limit)])]
    room = limit - len(bos)
    for start in range(limit - 1, len(tokens) - 1, room - 1):
        piece = bos + tokens[start : start + room]
        samples.append(TokenizedSample(piece, [(len(bos) + 1, len(piece))]))
    return samples


def _truncated(sample: TokenizedSample, limit: int) -> TokenizedSample:
    spans = [(start, min(stop, limit)) for start, stop in sample.spans if start < limit]
    return TokenizedSample(sample.tokens[:limit], spans)


def _fit(
    codec: Codec,
    item: Conversation | str,
    samples: list[TokenizedSample],
    options: Options,
    notes: Counter[str],
) -> list[TokenizedSample]:
    limit = options.seq_len
    longest = max((len(sample.tokens) for sample in samples), default=0)
    if longest <= limit:
        return samples
    if isinstance(item, str):
        bos = codec.text("") if options.bos_on_pieces else []
        return _split(samples[0].tokens, limit, bos)
    if options.too_long == "stop":
        raise SetupError(
            f"it has {longest:,} tokens, and seq_len is {limit:,}. "
            "Raise seq_len, or change data.too_long"
        )
    if options.too_long == "skip":
        notes["skipped_long"] += 1
        return []
    notes["truncated"] += 1
    return [_truncated(sample, limit) for sample in samples]


def _has_targets(sample: TokenizedSample) -> bool:
    return any(start < stop for start, stop in sample.spans)


def _marked(sample: TokenizedSample) -> np.ndarray:
    """The tokens up to the last target, with TARGET_BIT on each target."""
    _, end = sample.spans[-1]
    array = np.array(sample.tokens[:end], np.uint32)
    for start, stop in sample.spans:
        array[start:stop] |= TARGET_BIT
    return array


def _note_columns(fields: Any, columns: dict[str, str], notes: Counter[str]) -> None:
    """Counts the uses of each of data.columns, so that a misspelt one can be reported."""
    if not columns or not isinstance(fields, dict):
        return
    names = set(map(clean_name, fields))
    for ours, theirs in columns.items():
        if clean_name(theirs) in names:
            notes[f"column {ours}"] += 1


def _encode_item(
    codec: Codec, options: Options, item: Conversation | str, notes: Counter[str]
) -> list[list[np.ndarray]]:
    """The record's samples, grouped in the pieces that are shuffled whole."""
    if not isinstance(item, str) and not any(message.trained for message in item.messages):
        notes["targetless"] += 1
        return []
    # The message that stops a run gives the whole length.
    whole = codec.samples(item, notes, None if options.too_long == "stop" else options.seq_len)
    samples = _fit(codec, item, whole, options, notes)

    if isinstance(item, str):
        notes["texts"] += 1
    else:
        if item.trimmed:
            notes["trimmed"] += 1
    if whole and not samples:  # too long, and counted as that
        return []
    arrays = [_marked(sample) for sample in samples if _has_targets(sample)]
    if not arrays:
        notes["targetless"] += 1
        return []
    if isinstance(item, str):
        return [[array] for array in arrays]
    return [arrays]


def _digest(arrays: list[np.ndarray]) -> int:
    content = b"".join(array.tobytes() for array in arrays)
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")


def _origin(first_sample: np.ndarray) -> int:
    """The digest of all up to the end of the first trained stretch."""
    is_target = (first_sample >= TARGET_BIT).tobytes()
    last_target = is_target.find(b"\1\0")
    if last_target < 0:
        return _digest([first_sample])
    return _digest([first_sample[: last_target + 1]])


def encode_chunk(codec: Codec, options: Options, chunk: Chunk) -> Encoded:
    notes: Counter[str] = Counter()
    unused: Counter[tuple[str, str]] = Counter()
    ignored = frozenset(map(clean_name, options.ignore_fields))
    places: dict[str, list[tuple[int, int]]] = {}
    found: Counter[str] = Counter()  # of one record, and dropped if that is bad
    problems = []
    arrays = [np.zeros(0, np.uint32)]
    rows = []
    for record, file, line, raw in chunk:
        notes["records"] += 1
        found.clear()
        account = Account(options.columns, ignored)
        try:
            fields = decoded(raw)
            _note_columns(fields, options.columns, notes)
            item = read_record(fields, account, options.every_tool_turn)
            pieces = _encode_item(codec, options, item, found)
        except LeftOut:
            pieces = []
        except RecordError as error:
            fatal = isinstance(error, SetupError)
            problems.append(Problem(record, file, line, cause=str(error), fatal=fatal))
            continue
        for note in (*found, *account.notes):
            notes[note] += 1
            if notes[note] <= PLACES_KEPT:
                places.setdefault(note, []).append((file, line))
        for name in sorted(account.unused):
            unused[name, account.form] += 1
        origin = _origin(pieces[0][0]) if pieces else 0
        for piece, samples in enumerate(pieces):
            digest = _digest(samples)
            for sample in samples:
                row = _IndexRow(
                    length=len(sample),
                    targets=int(np.count_nonzero(sample >= TARGET_BIT)),
                    file=file,
                    piece=piece,
                    line=line,
                    record=record,
                    digest=digest,
                    origin=origin,
                )
                rows.append(row)
                arrays.append(sample)
    return Encoded(np.concatenate(arrays), np.array(rows, INDEX), notes, problems, unused, places)


def _chunks(
    files: tuple[Path, ...], columns: dict[str, str], remark: Callable[[int, str], None]
) -> Iterator[Chunk]:
    """At least one, which may be empty."""
    chunk: Chunk = []
    characters = 0
    record = 0
    for file, path in enumerate(files):
        for line, raw in read_file(path, columns, partial(remark, file)):
            chunk.append((record, file, line, raw))
            record += 1
            characters += len(str(raw))
            if characters >= CHUNK_CHARACTERS:
                yield chunk
                chunk = []
                characters = 0
    yield chunk


def encode_files(
    codec: Codec, options: Options, files: tuple[Path, ...], remark: Callable[[int, str], None]
) -> Iterator[Encoded]:
    """`remark` takes a file's number, and a warning about it."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its threads don't survive a fork
    encode = partial(encode_chunk, codec, options)
    chunks = _chunks(files, options.columns, remark)
    workers = worker_count()
    # No worker starts until there is a second chunk. Forked, they share the loaded tokenizer.
    yield encode(next(chunks))
    if workers == 1:
        yield from map(encode, chunks)
        return
    try:
        yield from map_in_workers(encode, chunks, workers)
    except BrokenProcessPool:
        raise UserError(
            f"A process that was tokenizing {files[0]} was killed, perhaps for lack of memory. "
            "Free some memory, or allow fewer cores with taskset, and run the same command again."
        ) from None
