"""A source's records as conversations and texts, for the commands that need more than tokens."""

from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from finetune.data.column_roles import LostFields
from finetune.data.copies import DataFile
from finetune.data.fields import LeftOut
from finetune.data.formats.reading import decoded, ignore_remark
from finetune.data.packing import Part
from finetune.data.problems import Causes
from finetune.data.records.preferences import Preference
from finetune.data.sources.source import Source
from finetune.data.unused_fields import lost_fields
from finetune.tokenizer.conversation import Conversation, RecordError


@dataclass(frozen=True)
class Item:
    record: int  # counted through the source, as the token cache counts
    path: DataFile
    line: int
    fields: Any  # as written
    content: Conversation | str  # of a preference pair, its chosen side
    rejected: Conversation | str | None = None


def read_items(
    source: Source,
    faults: Causes,
    lost: LostFields | None = None,
    warns: bool = False,
    text_limit: int | None = None,
    only: Container[int] | None = None,
    notes: Counter[str] | None = None,
) -> Iterator[Item]:
    """Yields a settled source's records. Bad records go to `faults`, and unused text to `lost`.

    A caller whose files are not tokenized too sets `warns`, to tell of how they were read.
    With `only`, other records than those numbers are skipped. `notes` counts the records that
    are yielded, and the notes on them, as the token cache does.
    """
    mapping = source.mapping
    remark = None if warns else ignore_remark
    rows = ((path, row) for path in source.files for row in mapping.rows(path, remark, text_limit))
    for record, (path, (line, raw)) in enumerate(rows):
        if only is not None and record not in only:
            continue
        state = mapping.new_read_state(path)
        try:
            fields = decoded(raw)
            content = mapping.read(fields, state)
        except LeftOut:
            continue
        except RecordError as error:
            faults.add(path, line, str(error))
            continue
        if notes is not None:
            notes.update(["records", *state.notes])
        if lost is not None:
            for name in lost_fields(state, content, lost.takes_images):
                lost.add(name, source, path, line)
        if isinstance(content, Preference):
            sides = content.conversations or content.texts
            assert sides
            yield Item(record, path, line, fields, *sides)
        else:
            yield Item(record, path, line, fields, content)


def conversations_in(part: Part) -> Iterator[tuple[Item, Conversation]]:
    records = set(part.column("record").tolist())
    for item in islice(read_items(part.source, Causes(), only=records), len(records)):
        if isinstance(item.content, Conversation):
            yield item, item.content


def constant_system_prompt(parts: list[Part]) -> str | None:
    """Returns the system prompt that every conversation has, if there is one. Texts don't count."""
    chats = [replace(part, rows=part.rows[part.column("prompt") != 0]) for part in parts]
    digests = {digest for part in chats for digest in np.unique(part.column("system")).tolist()}
    if len(digests) != 1 or 0 in digests:
        return None
    part = next(part for part in chats if len(part.rows))
    _, conversation = next(conversations_in(replace(part, rows=part.rows[:1])))
    return conversation.system_prompt
