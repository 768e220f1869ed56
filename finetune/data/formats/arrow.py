"""Parquet and Arrow files. A row's number stands for its line."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from finetune.data.copies import DataFile
from finetune.data.formats.rows import FileError, Rows
from finetune.data.nulls import without_nulls
from finetune.data.values import MAX_RECORD, TOO_LARGE, check_depth
from finetune.errors import brief, need
from finetune.tokenizer.conversation import RecordError

_BATCH_ROWS = 256
_FILE_MARK = b"ARROW1"  # a stream, as datasets writes it, has none


def read_parquet(path: DataFile) -> Rows:
    parquet = need("pyarrow.parquet", f"{path}: Parquet", "parquet")

    def batches() -> Iterator[Any]:
        with parquet.ParquetFile(Path(path)) as file:
            yield from file.iter_batches(_BATCH_ROWS)

    return _rows(batches(), "Parquet")


def read_arrow(path: DataFile) -> Rows:
    ipc = need("pyarrow.ipc", f"{path}: Arrow", "parquet")

    def batches() -> Iterator[Any]:
        with Path(path).open("rb") as file:
            if file.peek(len(_FILE_MARK)).startswith(_FILE_MARK):
                reader = ipc.open_file(file)
                stored = map(reader.get_batch, range(reader.num_record_batches))
            else:
                stored = ipc.open_stream(file)
            for batch in stored:
                for start in range(0, batch.num_rows, _BATCH_ROWS):
                    yield batch.slice(start, _BATCH_ROWS)

    return _rows(batches(), "Arrow")


def _with_short_floats(batch: Any) -> Any:
    """Widened as it is, a float32's 19.9 would read 19.899999618530273."""
    for index, column in enumerate(batch.schema):
        if column.type == "float32":
            widened = batch.column(index).cast("string").cast("float64")
            batch = batch.set_column(index, column.name, widened)
    return batch


def _rows(batches: Iterator[Any], kind: str) -> Rows:
    number = 0
    try:
        for batch in batches:
            may_be_too_large = batch.nbytes > MAX_RECORD
            for row in _with_short_floats(batch).to_pylist():
                number += 1
                check_depth(row)
                if may_be_too_large and len(str(row)) > MAX_RECORD:
                    yield number, RecordError(TOO_LARGE)
                else:
                    yield number, without_nulls(row)
    except Exception as error:
        cause = f"the {kind} file can't be read ({brief(error)}). Write it again"
        raise FileError(number + 1, cause) from error
