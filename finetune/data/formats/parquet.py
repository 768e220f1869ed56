"""Parquet files. A row's number stands for its line."""

from pathlib import Path
from typing import Any

from finetune.data.formats.rows import FileError, Rows
from finetune.data.values import MAX_RECORD, TOO_LARGE, check_depth
from finetune.errors import brief, need
from finetune.tokenizer.conversation import RecordError

_BATCH_ROWS = 256


def _without_nulls(value: Any) -> Any:
    """Parquet gives each struct the fields of all its siblings."""
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value


def read_parquet(path: Path) -> Rows:
    parquet = need("pyarrow.parquet", f"{path}: Parquet", "pyarrow")
    number = 0
    try:
        for batch in parquet.ParquetFile(path).iter_batches(_BATCH_ROWS):
            for row in batch.to_pylist():
                number += 1
                check_depth(row)
                if batch.nbytes > MAX_RECORD and len(str(row)) > MAX_RECORD:
                    yield number, RecordError(TOO_LARGE)
                else:
                    yield number, _without_nulls(row)
    except Exception as error:
        cause = f"the Parquet file can't be read ({brief(error)}). Write it again"
        raise FileError(number + 1, cause) from error
