"""Opens the output of `generate --input`, whose journal proves which rows it may resume after.

The journal is a hidden file beside the output. Its first line is the job's identity, and each
further line is the checksum of one row. A checksum is on disk before its row is.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from finetune.errors import UserError
from finetune.files import atomic, make_parents, read_json_lines, try_lock

_REMEDY = "Choose a new path, or remove it first."


@dataclass(frozen=True)
class JournaledOutput:
    file: IO[bytes]
    journal: IO[bytes]
    resumed_rows: int

    def append(self, rows: list[bytes]) -> None:
        """Returns once the rows, which have no line ends yet, are on disk."""
        for file, lines in ((self.journal, list(map(_checksum, rows))), (self.file, rows)):
            file.writelines(line + b"\n" for line in lines)
            file.flush()
            os.fsync(file.fileno())


@contextmanager
def open_output(path: Path, identity: dict[str, Any]) -> Iterator[JournaledOutput]:
    """Locks the output, and refuses it unless all that it holds is the start of this job's rows."""
    if path.is_dir():
        raise UserError(f"--output: {path} already exists. {_REMEDY}")
    journal_path = path.with_name(f".{path.name}.job")
    make_parents(path)
    with path.open("a+b") as file:
        if not try_lock(file.fileno()):
            raise UserError(f"--output: another command is writing {path}. Wait for it.")
        checksums = []
        if path.stat().st_size:
            _require_same_job(path, journal_path, identity)
            checksums = _keep_whole_rows(path, file, journal_path.read_bytes().splitlines()[1:])
        with atomic(journal_path) as partial:
            lines = [json.dumps(identity).encode(), *checksums]
            partial.write_bytes(b"".join(line + b"\n" for line in lines))
        with journal_path.open("ab") as journal:
            yield JournaledOutput(file, journal, len(checksums))


def _checksum(row: bytes) -> bytes:
    return hashlib.sha256(row).hexdigest()[:16].encode()


def _require_same_job(path: Path, journal_path: Path, identity: dict[str, Any]) -> None:
    recorded = read_json_lines(journal_path)
    if not recorded:
        raise UserError(f"--output: {path} already exists. {_REMEDY}")
    if changed := [name for name in identity if recorded[0].get(name) != identity[name]]:
        raise UserError(
            f"--output: {path} holds answers from another job. "
            f"What differs: {', '.join(changed)}. {_REMEDY}"
        )


def _keep_whole_rows(path: Path, file: IO[bytes], checksums: list[bytes]) -> list[bytes]:
    """Drops a last row that a kill cut off, and returns the checksums of those before it."""
    count = 0
    size = 0
    file.seek(0)
    for line in file:
        is_journaled = count < len(checksums)
        is_unchanged = is_journaled and _checksum(line.removesuffix(b"\n")) == checksums[count]
        has_ended = line.endswith(b"\n")
        if is_journaled and not has_ended and (is_unchanged or not _is_json(line)):
            file.truncate(size)
            break
        if not is_unchanged:
            raise UserError(
                f"--output: {path}, line {count + 1:,} is not the row that was written there. "
                "Undo the edit, remove that line and all after it, or choose a new path."
            )
        count += 1
        size += len(line)
    return checksums[:count]


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return False
    return True
