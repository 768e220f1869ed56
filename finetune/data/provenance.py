"""What a run records of its data: where each file came from, and how much was skipped."""

from collections import Counter
from typing import Any

from finetune.data.cache import TokenCache
from finetune.data.sources import Source, record_of

Entries = list[tuple[Source, TokenCache]]


def data_files(entries: Entries) -> list[dict[str, Any]]:
    return [record_of(source, entry.summary["digests"]) for source, entry in entries]


def skipped_records(entries: Entries) -> dict[str, int]:
    notes: Counter[str] = Counter()
    for _, entry in entries:
        notes.update(entry.summary["notes"])
    return {"bad": notes["bad"], "too_long": notes["skipped_long"], "of": notes["records"]}
