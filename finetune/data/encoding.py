"""Tokenizes a source's records, in chunks, on every core."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from finetune.data.account import Account, LeftOut
from finetune.data.copies import DataFile
from finetune.data.formats.rows import Raw
from finetune.data.preferences import read_preference
from finetune.data.reading import decoded, read_file
from finetune.data.records import read_record
from finetune.data.samples import TARGET_BIT, Options, digest_of, encode_item, encode_pair
from finetune.data.values import clean_name
from finetune.data.workers import map_in_workers, worker_count
from finetune.errors import UserError
from finetune.tokenizer.codec import Codec
from finetune.tokenizer.conversation import RecordError, SetupError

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
        ("side", "<i8"),
    ]
)
CHOSEN, REJECTED = 1, 2  # a sample's side, which is 0 outside a preference pair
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
    side: int


def unmarked(stored: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Stored tokens as their ids, and which of them are targets."""
    return (stored & ~TARGET_BIT).astype(np.int64), stored >= TARGET_BIT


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


def _note_columns(fields: Any, columns: dict[str, str], notes: Counter[str]) -> None:
    """Counts the uses of each of data.columns, so that a misspelt one can be reported."""
    if not columns or not isinstance(fields, dict):
        return
    names = set(map(clean_name, fields))
    for ours, theirs in columns.items():
        if clean_name(theirs) in names:
            notes[f"column {ours}"] += 1


def _origin(first_sample: np.ndarray) -> int:
    """The digest of all up to the end of the first trained stretch."""
    is_target = (first_sample >= TARGET_BIT).tobytes()
    last_target = is_target.find(b"\1\0")
    if last_target < 0:
        return digest_of([first_sample])
    return digest_of([first_sample[: last_target + 1]])


def _index_rows(groups: list[list[np.ndarray]], is_pair: bool, **place: int) -> list[_IndexRow]:
    """`groups` are a record's pieces, or the two sides of a pair, which is one piece."""
    if not groups:
        return []
    first = groups[0][0]
    digests = [digest_of(samples) for samples in groups]
    origin = _origin(first)
    if is_pair:
        digests = [digest_of([*groups[0], *groups[1]])] * 2
        origin = digest_of([first[: (first >= TARGET_BIT).argmax()]])  # its prompt
    rows = []
    for number, samples in enumerate(groups):
        for sample in samples:
            row = _IndexRow(
                length=len(sample),
                targets=int(np.count_nonzero(sample >= TARGET_BIT)),
                piece=0 if is_pair else number,
                digest=digests[number],
                origin=origin,
                side=(CHOSEN, REJECTED)[number] if is_pair else 0,
                **place,
            )
            rows.append(row)
    return rows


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
        account = Account(options.columns, ignored, every_tool_turn=options.every_tool_turn)
        try:
            fields = decoded(raw)
            _note_columns(fields, options.columns, notes)
            if options.has_pairs:
                pieces = encode_pair(codec, options, read_preference(fields, account), found)
            else:
                item = read_record(fields, account)
                pieces = encode_item(codec, options, item, found)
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
        rows += _index_rows(pieces, options.has_pairs, file=file, line=line, record=record)
        arrays += [sample for samples in pieces for sample in samples]
    return Encoded(np.concatenate(arrays), np.array(rows, INDEX), notes, problems, unused, places)


def _chunks(
    files: tuple[DataFile, ...], columns: dict[str, str], remark: Callable[[int, str], None]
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
    codec: Codec, options: Options, files: tuple[DataFile, ...], remark: Callable[[int, str], None]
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
