"""Tokenized sources on disk, written once and mapped by every rank."""

import fcntl
import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from finetune import tokenizer
from finetune.data.encoding import INDEX, TARGET_BIT, Options, Problem, encode_files
from finetune.data.sources import suffix_of
from finetune.errors import UserError, log
from finetune.files import atomic, cache_root, file_digest, read_json, remove, write_json
from finetune.tokenizer.codec import Codec

_FILES = ("tokens.bin", "index.bin", "problems.jsonl")


@dataclass(frozen=True)
class TokenCache:
    key: str

    def __reduce__(self) -> tuple[Any, ...]:
        return TokenCache, (self.key,)  # the other ranks map the files for themselves

    @property
    def folder(self) -> Path:
        return cache_root() / "data" / self.key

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
    def _tokens(self) -> np.ndarray:
        return np.asarray(np.memmap(self.folder / "tokens.bin", np.uint32, "r"))

    def sample(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        """Its tokens, and which of them are targets."""
        stored = self._tokens[self._offsets[row] : self._offsets[row + 1]]
        return (stored & ~TARGET_BIT).astype(np.int64), stored >= TARGET_BIT

    def problems(self) -> Iterator[Problem]:
        with (self.folder / "problems.jsonl").open() as lines:
            yield from (Problem(*json.loads(line)) for line in lines)

    def is_whole(self) -> bool:
        try:
            sizes = read_json(self.folder / "summary.json")["sizes"]
            return all((self.folder / name).stat().st_size == sizes[name] for name in _FILES)
        except (OSError, UserError, KeyError):
            return False

    def fill(self, write: Callable[[Path], None]) -> None:
        """Calls `write` unless the entry is there. A second run waits for the first, then uses its work."""
        if self.is_whole():
            return
        try:
            self.folder.parent.mkdir(parents=True, exist_ok=True)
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
                    write(partial)


@cache
def _code_digest() -> str:
    """Tokens that another release made are not reused."""
    folders = [Path(__file__).parent, Path(tokenizer.__file__).parent]
    return "".join(file_digest(path) for folder in folders for path in sorted(folder.glob("*.py")))


def tokenized(
    codec: Codec,
    options: Options,
    files: tuple[Path, ...],
    on_problems: Callable[[list[Problem]], None],
) -> TokenCache:
    """`on_problems` hears of bad records as they are found, and may raise to stop early."""
    for path in files:
        if not path.is_file():
            raise UserError(f"{path} is not a regular file. Save the data to one first.")
    contents = [(suffix_of(path), file_digest(path)) for path in files]
    entry = TokenCache(
        hashlib.sha256(
            repr((_code_digest(), codec.identity, options, contents)).encode()
        ).hexdigest()[:32]
    )

    def write(folder: Path) -> None:
        if (size := sum(path.stat().st_size for path in files)) > 2**24:
            log.info(
                f"Tokenizing {size / 1e6:,.0f} MB. The result is kept in {entry.folder.parent}."
            )
        notes, used = Counter[str](), np.zeros(max(codec.size, *codec.added.values(), 0) + 1, bool)
        tokens_path, index_path, problems_path = (folder / name for name in _FILES)
        with (
            tokens_path.open("wb") as tokens,
            index_path.open("wb") as index,
            problems_path.open("w") as problems,
        ):
            for chunk in encode_files(codec, options, files):
                on_problems(chunk.problems)
                tokens.write(chunk.tokens.data)
                index.write(chunk.index.tobytes())
                problems.writelines(
                    json.dumps(astuple(problem)) + "\n" for problem in chunk.problems
                )
                notes += chunk.notes + Counter(bad=len(chunk.problems))
                used[chunk.tokens & ~TARGET_BIT] = True
        summary = {
            "notes": notes,
            "largest_token": int(np.flatnonzero(used).max(initial=0)),
            "special_used": {text: token for text, token in codec.added.items() if used[token]},
            "sizes": {name: (folder / name).stat().st_size for name in _FILES},
        }
        write_json(folder / "summary.json", summary)

    entry.fill(write)
    return entry
