"""The run's JSON Lines files."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from finetune.files import write_text

FILES = {"train": "metrics.train.jsonl", "eval": "metrics.eval.jsonl", "samples": "samples.jsonl"}
Row = dict[str, Any]


def read_rows(run_dir: Path, kind: str) -> list[Row]:
    """A kill may have cut the last line off, and a live run may be writing it."""
    path = run_dir / FILES[kind]
    if not path.exists():
        return []
    rows = []
    for line in path.read_bytes().splitlines():
        try:
            row = json.loads(line)
        except ValueError:
            continue
        if isinstance(row, dict) and "step" in row:
            rows.append(row)
    return rows


def rewind(run_dir: Path, last_step: int) -> None:
    """Forgets the steps that will be run again."""
    for kind, name in FILES.items():
        if (run_dir / name).exists():
            rows = [row for row in read_rows(run_dir, kind) if row["step"] <= last_step]
            write_text(run_dir / name, "".join(json.dumps(row) + "\n" for row in rows))


def append(run_dir: Path, kind: str, row: Row) -> None:
    now = datetime.now(UTC).replace(tzinfo=None).isoformat()
    path = run_dir / FILES[kind]
    try:
        with path.open("a") as file:
            file.write(json.dumps(row | {"at": now}) + "\n")
    except OSError as error:
        error.filename = str(path)
        raise
