"""A source's records as conversations and texts, for the commands that need more than tokens."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from finetune.config.data_schema import DataConfig
from finetune.data.account import Account, LeftOut
from finetune.data.problems import Causes
from finetune.data.reading import decoded, read_file
from finetune.data.records import read_record
from finetune.data.values import clean_name
from finetune.tokenizer.conversation import Conversation, RecordError


@dataclass(frozen=True)
class Item:
    record: int  # counted through the source, as the token cache counts
    path: Path
    line: int
    fields: Any  # as written
    content: Conversation | str


def read_items(
    files: Iterable[Path], config: DataConfig, faults: Causes, asks: bool = False
) -> Iterator[Item]:
    """Bad records go to `faults`. With `asks`, a record needs no answer, and none is left out."""
    ignored = frozenset(map(clean_name, config.ignore_fields))
    every_turn = config.instruct.dynamic_chunk_fn_call
    rows = ((path, row) for path in files for row in read_file(path, config.columns, _unsaid))
    for record, (path, (line, raw)) in enumerate(rows):
        try:
            fields = decoded(raw)
            content = read_record(fields, Account(config.columns, ignored, asks=asks), every_turn)
        except LeftOut:
            continue
        except RecordError as error:
            faults.add(path, line, str(error))
            continue
        yield Item(record, path, line, fields, content)


def _unsaid(remark: str) -> None:
    """Tokenizing the file reports these."""
