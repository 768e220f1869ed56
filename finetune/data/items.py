"""A source's records as conversations and texts, for the commands that need more than tokens."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from finetune.config.data_schema import DataConfig
from finetune.data.account import Account, LeftOut
from finetune.data.copies import DataFile
from finetune.data.packing import Part
from finetune.data.preferences import read_preference
from finetune.data.problems import Causes
from finetune.data.reading import decoded, read_file
from finetune.data.records import read_record
from finetune.data.values import clean_name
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
    files: Iterable[DataFile],
    config: DataConfig,
    faults: Causes,
    asks: bool = False,
    warns: bool = False,
    text_limit: int | None = None,
    has_pairs: bool = False,
) -> Iterator[Item]:
    """Bad records go to `faults`. With `asks`, a record needs no answer, and none is left out.

    A caller whose files are not tokenized too sets `warns`, to tell of how they were read.
    """
    ignored = frozenset(map(clean_name, config.ignore_fields))
    every_turn = config.instruct.dynamic_chunk_fn_call
    remark = None if warns else _unsaid
    rows = (
        (path, row) for path in files for row in read_file(path, config.columns, remark, text_limit)
    )
    for record, (path, (line, raw)) in enumerate(rows):
        try:
            fields = decoded(raw)
            account = Account(config.columns, ignored, asks=asks, every_tool_turn=every_turn)
            if has_pairs:
                pair = read_preference(fields, account)
                sides = pair.conversations or pair.texts
                assert sides
                item = Item(record, path, line, fields, *sides)
            else:
                item = Item(record, path, line, fields, read_record(fields, account))
        except LeftOut:
            continue
        except RecordError as error:
            faults.add(path, line, str(error))
            continue
        yield item


def conversations_in(part: Part, config: DataConfig) -> Iterator[tuple[Item, Conversation]]:
    records = set(part.column("record").tolist())
    for item in read_items(part.source.files, config, Causes(), has_pairs=part.has_pairs):
        if item.record in records and isinstance(item.content, Conversation):
            yield item, item.content


def _unsaid(remark: str) -> None:
    """Tokenizing the file reports these."""
