"""Tokenizes a source's records, in chunks, on every core."""

import multiprocessing
import os
import re
import signal
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, NamedTuple, TypeVar, get_args

import numpy as np

from finetune.backends.host import usable_cores
from finetune.data.copies import DataFile
from finetune.data.fields import FilteredOut, LeftOut
from finetune.data.formats.reading import decoded
from finetune.data.formats.rows import Raw, size_of
from finetune.data.image_list import ListedImage, listed_images
from finetune.data.records.preferences import Preference
from finetune.data.records.prompts import PromptForm
from finetune.data.samples import (
    Options,
    digest_of,
    encode_item,
    encode_preference,
    encode_prompt,
    image_tokens,
    label_digest,
    short_digest,
    to_stored,
    with_prompts_trained,
)
from finetune.data.sources.mapping import Content, RecordMapping
from finetune.data.unused_fields import is_of_a_held_out_split, lost_fields
from finetune.data.values import clean_name
from finetune.errors import UserError
from finetune.io import cache_folder
from finetune.tokenizer.codec import Codec
from finetune.tokenizer.conversation import Conversation, RecordError, SetupError
from model.sample import Sample

Item = TypeVar("Item")
Result = TypeVar("Result")

_ROW_NUMBER = re.compile("u?u?id|idx|index")
_MAX_WORKERS = 32
_PARENT_CHECK_SECONDS = 0.5
CHOSEN, REJECTED = 1, 2  # a sample's side, which is 0 outside a preference pair
CHUNK_CHARACTERS = 2**19
CHUNK_RECORDS_WITH_IMAGES = 32  # a short path stands for far more work than its text
PLACES_KEPT = 3  # for each note

Chunk = list[tuple[int, int, int, Raw]]  # record number, file number, line, record
# The index's column types, each with its NumPy dtype.
_Int32 = Annotated[int, "<i4"]
_Int64 = Annotated[int, "<i8"]
_Digest = Annotated[int, "<u8"]

_function: Callable[[Any], Any]  # set in each worker


def worker_count() -> int:
    return min(usable_cores(), _MAX_WORKERS)


def _start_worker(function: Callable[[Any], Any], parent: int) -> None:
    global _function
    _function = function
    cache_folder.hold_through(parent)
    if torch := sys.modules.get("torch"):  # An image processor may use it.
        torch.set_num_threads(1)  # Its threads don't survive a fork.

    def exit_if_orphaned(*_: object) -> None:
        # A worker that outlived a killed parent would hold its locks for ever.
        if os.getppid() != parent:
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGALRM, exit_if_orphaned)
    signal.setitimer(signal.ITIMER_REAL, _PARENT_CHECK_SECONDS, _PARENT_CHECK_SECONDS)


def _work(item: Any) -> Any:
    return _function(item)


def map_in_workers(
    function: Callable[[Item], Result], items: Iterable[Item], workers: int
) -> Iterator[Result]:
    """Maps in order in forked workers, reading a little ahead. `function` is never pickled."""
    with ProcessPoolExecutor(
        max_workers=workers,
        mp_context=multiprocessing.get_context("fork"),
        initializer=_start_worker,
        initargs=(function, os.getpid()),
    ) as pool:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(pool.submit(_work, item))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


class _IndexRow(NamedTuple):
    """One sample's row in the token cache's index."""

    length: _Int32
    targets: _Int32
    image_tokens: _Int64
    file: _Int32  # its number among the source's files
    piece: _Int32  # of a long text that was split; a conversation's samples are all piece 0
    line: _Int64
    record: _Int64  # counted through the source; one conversation may give several samples
    digest: _Digest  # of the piece's tokens: it finds duplicates, and chooses what is held out
    origin: _Digest  # shared by a text's pieces, and by conversations with the same first answer
    prompt: _Digest  # of all before a conversation's first answer, and 0 for a text
    side: _Int64
    label: _Digest  # of a record's one short answer, which may be a class. Otherwise 0.
    system: _Digest  # of a conversation's system prompt, and 0 without one


INDEX = np.dtype([(name, get_args(hint)[1]) for name, hint in _IndexRow.__annotations__.items()])


@dataclass(frozen=True)
class Problem:
    record: int
    file: int
    line: int
    cause: str
    fatal: bool  # even with on_error: skip


@dataclass
class Lost:
    """The records in which a field's content would go unused."""

    file: int  # of the first
    line: int
    count: int = 0


@dataclass
class Encoded:
    tokens: np.ndarray
    index: np.ndarray
    notes: Counter[str]
    problems: list[Problem] = field(default_factory=list)
    unused: Counter[str] = field(default_factory=Counter)  # records, by field
    lost: dict[str, Lost] = field(default_factory=dict)  # those fields that are no metadata
    places: dict[str, list[tuple[int, int]]] = field(default_factory=dict)  # file and line, by note
    image_tokens: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    images: list[ListedImage] = field(default_factory=list)  # also of bad records
    image_texts: dict[tuple[int, int], bytes] = field(default_factory=dict)  # the processor's


def _origin(first: Sample) -> int:
    """Returns the digest of all up to the end of a sample's first trained stretch."""
    last_target = first.loss_mask.tobytes().find(b"\1\0")
    return digest_of([first if last_target < 0 else first.prefix(last_target + 1)])


def _system_digest(content: Content) -> int:
    if isinstance(content, Preference):
        content = content.conversations[0] if content.conversations else ""
    if isinstance(content, str) or not content.system_prompt:
        return 0
    return short_digest(content.system_prompt.encode(errors="replace"))


def index_rows(
    groups: list[list[Sample]], content: Content, first: Sample, **place: int
) -> list[_IndexRow]:
    """Returns an index row for each of a record's samples.

    `groups` are its pieces, or the two sides of a preference pair, which count as one piece.
    `first` is its first sample, with only the answers in its loss mask.
    """
    is_preference = isinstance(content, Preference)
    digests = [digest_of(samples) for samples in groups]
    origin = prompt = _origin(first)
    if not isinstance(content, str):
        prompt = digest_of([first.prefix(int(first.loss_mask.argmax()))])
    if is_preference:
        digests = [digest_of([*groups[0], *groups[1]])] * 2
        origin = prompt
    system = _system_digest(content)
    rows = []
    for number, samples in enumerate(groups):
        for sample in samples:
            row = _IndexRow(
                length=len(sample),
                targets=int(np.count_nonzero(sample.loss_mask)),
                image_tokens=len(image_tokens(sample)),
                piece=0 if is_preference else number,
                digest=digests[number],
                origin=origin,
                prompt=0 if isinstance(content, str) else prompt,
                label=label_digest(content) if isinstance(content, Conversation) else 0,
                system=system,
                side=(CHOSEN, REJECTED)[number] if is_preference else 0,
                **place,
            )
            rows.append(row)
    return rows


def _with_fields(row: _IndexRow, fields: Any, form: PromptForm) -> _IndexRow:
    """Returns a prompt's row with digests that cover its record, since the rewards read that."""
    digest = short_digest(f"{row.digest} {fields!r}".encode(errors="replace"))
    prompt = row.prompt
    if form.has_environment and isinstance(fields, dict):  # any column may be a part of the task
        task = [item for item in fields.items() if not _ROW_NUMBER.fullmatch(clean_name(item[0]))]
        prompt = short_digest(f"{row.prompt} {task!r}".encode(errors="replace"))
    return row._replace(digest=digest, origin=prompt, prompt=prompt)


def encode_chunk(
    codec: Codec, options: Options, chunk: Chunk, files: tuple[DataFile, ...] = ()
) -> Encoded:
    notes: Counter[str] = Counter()
    unused: Counter[str] = Counter()
    lost: dict[str, Lost] = {}
    places: dict[str, list[tuple[int, int]]] = {}
    found: Counter[str] = Counter()  # of one record, and dropped if that is bad
    problems = []
    arrays = [np.zeros(0, np.uint32)]
    of_images = [np.zeros(0, np.int64)]
    images: list[ListedImage] = []
    rows = []
    prompts = options.mapping.prompts
    for record, file, line, raw in chunk:
        notes["records"] += 1
        found.clear()
        state = options.mapping.new_read_state(files[file] if files else None)
        try:
            fields = decoded(raw)
            content = options.mapping.read(fields, state)
            if codec.image_processor:
                images += listed_images(content, codec.image_processor)
            if isinstance(content, Preference):
                pieces = encode_preference(codec, options, content, found)
            elif prompts and isinstance(content, Conversation):
                pieces = encode_prompt(codec, options, content, found)
            else:
                pieces = encode_item(codec, options, content, found)
        except LeftOut as reason:
            pieces = []
            if isinstance(reason, FilteredOut):
                state.notes.add("unwanted")
        except RecordError as error:
            fatal = isinstance(error, SetupError)
            problems.append(Problem(record, file, line, cause=str(error), fatal=fatal))
            continue
        if pieces and state.unused:
            notes["held_out_split"] += is_of_a_held_out_split(state)
        for note in (*found, *state.notes):
            notes[note] += 1
            if notes[note] <= PLACES_KEPT:
                places.setdefault(note, []).append((file, line))
        if not pieces:
            continue
        unused.update(sorted(state.unused))
        for name in lost_fields(state, content, takes_images=bool(codec.image_processor)):
            lost.setdefault(name, Lost(file, line)).count += 1
        first = pieces[0][0]
        if options.trains_prompts_of(content):
            pieces = [with_prompts_trained(samples) for samples in pieces]
        rows += index_rows(pieces, content, first, file=file, line=line, record=record)
        if prompts and isinstance(content, Conversation):
            if content.images:  # which count by their pixels, and not by how the record gives them
                fields = dict(state.unused_values) | {"completion": content.messages[-1]}
            rows[-1] = _with_fields(rows[-1], fields, prompts)
        for sample in (sample for samples in pieces for sample in samples):
            of_images.append(image_tokens(sample))
            arrays.append(to_stored(sample))
    tokens = np.concatenate(arrays)
    index = np.array(rows, INDEX)
    encoded = Encoded(
        tokens, index, notes, problems, unused, lost, places, np.concatenate(of_images), images
    )
    if processor := codec.image_processor:
        sizes = {image.facts[1:] for image in images if image.facts}
        encoded.image_texts = {
            size: processor.texts[size] for size in sizes & processor.texts.keys()
        }
    return encoded


def _chunks(
    files: tuple[DataFile, ...],
    mapping: RecordMapping,
    remark: Callable[[int, str], None],
    has_images: Callable[[], bool],
) -> Iterator[Chunk]:
    """Yields the files' records in chunks: always at least one, which may be empty."""
    chunk: Chunk = []
    characters = 0
    record = 0
    for file, path in enumerate(files):
        for line, raw in mapping.rows(path, partial(remark, file)):
            chunk.append((record, file, line, raw))
            record += 1
            characters += size_of(raw)
            is_full = len(chunk) % CHUNK_RECORDS_WITH_IMAGES == 0 and has_images()
            if is_full or characters >= CHUNK_CHARACTERS:
                yield chunk
                chunk = []
                characters = 0
    yield chunk


def encode_files(
    codec: Codec, options: Options, files: tuple[DataFile, ...], remark: Callable[[int, str], None]
) -> Iterator[Encoded]:
    """Yields the tokenized chunks in order. `remark` takes a file's number and a warning on it."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its threads don't survive a fork
    has_images = options.mapping.has_images  # or they turn up later
    chunks = _chunks(files, options.mapping, remark, lambda: has_images)
    for encoded in _encoded(partial(encode_chunk, codec, options, files=files), chunks, files[0]):
        if encoded.images and codec.image_processor:
            has_images = True
            codec.image_processor.texts |= encoded.image_texts  # in case it is tokenized again
        yield encoded


def _encoded(
    encode: Callable[[Chunk], Encoded], chunks: Iterator[Chunk], path: DataFile
) -> Iterator[Encoded]:
    workers = worker_count()
    # No worker starts until there is a second chunk. Forked, they share the loaded tokenizer.
    yield encode(next(chunks))
    if workers == 1:
        yield from map(encode, chunks)
        return
    cache_folder.hold()  # The workers add to this process's holds.
    try:
        yield from map_in_workers(encode, chunks, workers)
    except BrokenProcessPool:
        raise UserError(
            f"A process that was tokenizing {path} was killed, perhaps for lack of memory. "
            "Free some memory, or allow fewer cores with taskset, and run the same command again."
        ) from None
