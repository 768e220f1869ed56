"""Tokenized sources on disk, written once and memory-mapped by every rank."""

import fcntl
import hashlib
import json
import os
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from finetune.data.copies import Copy, DataFile
from finetune.data.encoding import INDEX, PLACES_KEPT, Encoded, Lost, Problem, encode_files
from finetune.data.formats.reading import unreadable
from finetune.data.formats.rows import suffix_of
from finetune.data.image_list import ImageCount, ListedImage, changes_in
from finetune.data.samples import STORED_IMAGE, TARGET_BIT, Options, from_stored
from finetune.data.sources.mapping import folder_of
from finetune.errors import BadData, UserError, log
from finetune.io import cache_folder
from finetune.io.files import atomic, file_digest, read_json, remove, write_json
from finetune.io.image_sources import public_name
from finetune.tokenizer.codec import Codec
from model.sample import Sample, image_ids

_FILES = ("tokens.bin", "index.bin", "problems.jsonl", "image_tokens.bin", "images.jsonl")
_PACKAGE = Path(__file__).parents[1]
_TOKENIZING_CODE = ("data/**/*.py", "tokenizer/**/*.py", "io/files.py", "io/image*.py")
_ANNOUNCED_BYTES = 2**24
_CHECKSUM_BLOCK = 2**20
_OPEN_MAPS = 64  # each holds a file open, and a process may have only so many


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(_CHECKSUM_BLOCK):
            checksum = zlib.crc32(block, checksum)
    return checksum


@lru_cache(_OPEN_MAPS)
def _mapped(entry: "TokenCache", name: str, dtype: type) -> np.ndarray:
    return np.asarray(np.memmap(entry.folder / name, dtype, "r"))


# Compared by identity, so that an entry that was built again is mapped again.
@dataclass(frozen=True, eq=False)
class TokenCache:
    key: str

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenCache, (self.key,)  # the other ranks map the files for themselves

    @property
    def folder(self) -> Path:
        return cache_folder.folder() / self.key

    @cached_property
    def summary(self) -> dict[str, Any]:
        return read_json(self.folder / "summary.json")

    @cached_property
    def index(self) -> np.ndarray:
        return np.fromfile(self.folder / "index.bin", INDEX)

    @cached_property
    def _offsets(self) -> np.ndarray:
        return np.concatenate([[0], np.cumsum(self.index["length"], dtype=np.int64)])

    @cached_property
    def _image_offsets(self) -> np.ndarray:
        return np.concatenate([[0], np.cumsum(self.index["image_tokens"])])

    def image_tokens(self, row: int) -> np.ndarray:
        """Returns the ids of a sample's image tokens, in order."""
        if not self.index["image_tokens"][row]:
            return np.zeros(0, np.int64)
        first, stop = self._image_offsets[row : row + 2]
        return _mapped(self, "image_tokens.bin", np.int64)[first:stop]

    def images_by_row(self) -> dict[int, set[int]]:
        """Returns the ids of the images of each sample that has any."""
        rows = np.flatnonzero(self.index["image_tokens"]).tolist()
        return {row: image_ids(self.image_tokens(row)) for row in rows}

    def sample(self, row: int) -> Sample:
        stored = _mapped(self, "tokens.bin", np.uint32)[self._offsets[row] : self._offsets[row + 1]]
        has_images = self.index["image_tokens"][row]
        return from_stored(stored, self.image_tokens(row) if has_images else None)

    def images(self) -> Iterator[ListedImage]:
        """Yields each image that a record names, even one that is bad or is not trained on."""
        with (self.folder / "images.jsonl").open() as lines:
            for line in lines:
                yield ListedImage(*json.loads(line))

    def problems(self) -> Iterator[Problem]:
        with (self.folder / "problems.jsonl").open() as lines:
            for line in lines:
                yield Problem(*json.loads(line))

    def lost(self) -> dict[str, Lost]:
        return {name: Lost(*values) for name, values in self.summary["lost"].items()}

    def is_whole(self) -> bool:
        """Verifies the checksums, and protects the entry from pruning until this process ends."""
        cache_folder.hold(self.key)
        try:
            checksums = read_json(self.folder / "summary.json")["checksums"]
            return all(_checksum(self.folder / name) == checksums[name] for name in _FILES)
        except (OSError, UserError, KeyError, TypeError):
            return False

    def fill(self, write: Callable[[Path], None]) -> None:
        """Calls `write` unless the entry is there. A second run waits for the first one's work."""
        if self.is_whole():
            return
        try:
            cache_folder.create()
            lock = self.folder.with_suffix(".lock").open("w")
        except OSError as error:
            raise UserError(
                f"{self.folder.parent}: {error.strerror}. Set SHARDTUNE_CACHE to a writable folder."
            ) from error
        with lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not self.is_whole():
                remove(self.folder)
                with atomic(self.folder, folder=True) as partial:
                    partial.chmod(0o700)
                    write(partial)
                    for file in partial.iterdir():
                        file.chmod(0o600)
        cache_folder.prune()


def code_digest(package: Path) -> str:
    """Returns a digest of all the code in `package` that can change tokens."""
    paths = [path for pattern in _TOKENIZING_CODE for path in sorted(package.glob(pattern))]
    return "".join(map(file_digest, paths))


_cached_code_digest = cache(code_digest)


class _Version(NamedTuple):
    """A file's state. The time shows an undone change, and the digest one within a clock tick."""

    modified: int
    digest: str


def _version_of(file: DataFile) -> _Version:
    if isinstance(file, Copy):  # hashed when it was fetched, and never edited
        return _Version(0, file.sha256)
    try:
        return _Version(file.stat().st_mtime_ns, file_digest(file))
    except OSError as error:
        raise unreadable(error) from None


def _key(codec: Codec, options: Options, versions: dict[DataFile, _Version]) -> str:
    """Returns an entry's key. It covers the code, so that another release's tokens go unused."""
    contents = []
    for file, version in versions.items():
        rows = file.rows if isinstance(file, Copy) else None
        contents.append((suffix_of(file), version.digest, rows, options.mapping.mapped.get(file)))
    for_images = None
    if codec.image_processor:  # their paths start at the data file
        folders = [
            file.label if isinstance(file, Copy) else as_path(folder_of(file))
            for file in versions
            for as_path in (os.path.abspath, os.path.realpath)
        ]
        for_images = codec.image_processor.identity, folders
    inputs = (
        for_images,
        _cached_code_digest(_PACKAGE),
        codec.identity,
        codec.has_mistral_twin,
        options,
        contents,
    )
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]


def _write_entry(
    folder: Path,
    codec: Codec,
    options: Options,
    versions: dict[DataFile, _Version],
    on_chunk: Callable[[Encoded], None],
) -> None:
    files = tuple(versions)
    notes: Counter[str] = Counter()
    unused: Counter[str] = Counter()
    lost: dict[str, Lost] = {}
    places: dict[str, list[tuple[int, int]]] = {}
    remarks: list[tuple[int, str]] = []
    listed = set()
    count = ImageCount()
    chunks = encode_files(codec, options, files, lambda file, text: remarks.append((file, text)))
    largest_possible = max(codec.size, *codec.added.values(), 0)
    is_used = np.zeros(largest_possible + 1, bool)
    with (
        (folder / "tokens.bin").open("wb") as tokens,
        (folder / "index.bin").open("wb") as index,
        (folder / "problems.jsonl").open("w") as problems,
        (folder / "image_tokens.bin").open("wb") as image_tokens,
        (folder / "images.jsonl").open("w") as images,
    ):
        for chunk in chunks:
            on_chunk(chunk)
            tokens.write(chunk.tokens.data)
            index.write(chunk.index.tobytes())
            image_tokens.write(chunk.image_tokens.data)
            for image in chunk.images:
                if image[:2] not in listed:
                    listed.add(image[:2])
                    images.write(json.dumps(image) + "\n")
                    count.add(1)
            for problem in chunk.problems:
                problems.write(json.dumps(astuple(problem)) + "\n")
                notes["bad"] += 1
            notes += chunk.notes
            for note, found in chunk.places.items():
                places[note] = [*places.get(note, []), *found][:PLACES_KEPT]
            unused.update(chunk.unused)
            for name, field in chunk.lost.items():
                lost.setdefault(name, Lost(field.file, field.line)).count += field.count
            is_used[chunk.tokens[chunk.tokens != STORED_IMAGE] & ~TARGET_BIT] = True
    summary = {
        "notes": notes,
        "places": places,
        "unused": unused,
        "lost": {name: astuple(field) for name, field in lost.items()},
        "remarks": remarks,
        "digests": [version.digest for version in versions.values()],
        "largest_token": int(np.flatnonzero(is_used).max(initial=0)),
        "special_used": {text: token for text, token in codec.added.items() if is_used[token]},
        "sizes": {name: (folder / name).stat().st_size for name in _FILES},
        "checksums": {name: _checksum(folder / name) for name in _FILES},
    }
    write_json(folder / "summary.json", summary)


def tokenized(
    codec: Codec,
    options: Options,
    files: tuple[DataFile, ...],
    on_chunk: Callable[[Encoded], None],
) -> TokenCache:
    """Returns the files' cache entry, and tokenizes them first if it is missing.

    `on_chunk` sees each chunk's bad records as they are found, and may raise to stop early.
    """
    versions = {path: _version_of(path) for path in files}
    entry = TokenCache(_key(codec, options, versions))

    is_new = False

    def write(folder: Path) -> None:
        nonlocal is_new
        is_new = True
        size = sum(Path(path).stat().st_size for path in files)
        if size > _ANNOUNCED_BYTES:
            log.info(
                f"Tokenizing {size / 1e6:,.0f} MB. The result is kept in {entry.folder.parent}."
            )
        _write_entry(folder, codec, options, versions, on_chunk)
        for path, version in versions.items():
            if _version_of(path) != version:
                raise BadData(
                    f"{path} changed while it was being tokenized. "
                    "Run the same command again once it is written."
                )

    entry.fill(write)
    # The data files don't show an edited image. What has changed then names the next entry.
    while True:
        # A bad one has only just been tried.
        images = (image for image in entry.images() if image.facts or not is_new)
        changes = changes_in(images, options.mapping.image_hosts)
        if not changes:
            return entry
        if is_new:
            raise BadData(
                f"{public_name(changes[0][0])} changed while the data was being tokenized. "
                "Run the same command again."
            )
        entry = TokenCache(hashlib.sha256(repr([entry.key, changes]).encode()).hexdigest()[:32])
        entry.fill(write)
