"""Reads Parquet and Arrow files. A row's number stands for its line."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from finetune.data.copies import DataFile
from finetune.data.formats.rows import MAX_GAP, FileError, Gap, Rows
from finetune.data.values import MAX_DEPTH, MAX_RECORD, TOO_LARGE, check_depth, without_nulls
from finetune.errors import brief, need
from finetune.tokenizer.conversation import RecordError

BATCH_ROWS = 256
_BATCH_BYTES = 4 * MAX_RECORD  # the most that a Parquet dictionary's values may expand to
_BYTES_A_CHARACTER = 4  # at most
_SIZE_OF_A_VALUE = 2  # beside its text, as a digit and a comma take in JSON
# Without these, all of a row group is read at once, and one of images may have gigabytes.
_BY_PAGES = {"buffer_size": 2**20, "pre_buffer": False}
_FILE_MARK = b"ARROW1"  # A stream, as datasets writes it, has no such mark.


def read_parquet(path: DataFile) -> Rows:
    parquet = need("pyarrow.parquet", f"{path}: Parquet", "parquet")

    def batches() -> Iterator[Any]:
        with parquet.ParquetFile(Path(path), **_BY_PAGES) as file:
            columns = [column.path for column in file.schema]
            keywords = {"metadata": file.metadata, "read_dictionary": columns, **_BY_PAGES}
            with parquet.ParquetFile(Path(path), **keywords) as with_dictionaries:
                line = 1
                for number in range(file.num_row_groups):
                    group = file.metadata.row_group(number)
                    if group.num_rows:
                        _require_small_rows(group, line)
                        size = _rows_at_once(with_dictionaries, number)
                        yield from file.iter_batches(size, [number])
                    line += group.num_rows

    return _rows(batches(), "Parquet")


def read_arrow(path: DataFile) -> Rows:
    ipc = need("pyarrow.ipc", f"{path}: Arrow", "parquet")

    def batches() -> Iterator[Any]:
        with Path(path).open("rb") as file:
            if file.peek(len(_FILE_MARK)).startswith(_FILE_MARK):
                reader = ipc.open_file(file)
                yield from map(reader.get_batch, range(reader.num_record_batches))
            else:
                yield from ipc.open_stream(file)

    return _rows(batches(), "Arrow")


def _require_small_rows(group: Any, first_line: int) -> None:
    """Refuses a row group, before it is unpacked, if its stated sizes are far past the limit."""
    chunks = [group.column(index) for index in range(group.num_columns)]
    characters = sum(chunk.total_uncompressed_size for chunk in chunks) // _BYTES_A_CHARACTER
    values = sum(chunk.num_values for chunk in chunks)
    size = max(characters, values * _SIZE_OF_A_VALUE)
    if size > MAX_RECORD * group.num_rows:
        raise FileError(first_line, f"in the row group that starts here, {TOO_LARGE}")


def _rows_at_once(with_dictionaries: Any, number: int) -> int:
    """Returns how many rows of a row group to read together.

    A column stores a repeated value once, in its dictionary, and reading copies it to each row.
    """
    group = with_dictionaries.metadata.row_group(number)
    chunks = map(group.column, range(group.num_columns))
    values_a_row = max(chunk.num_values for chunk in chunks) / group.num_rows
    if group.total_byte_size * values_a_row * BATCH_ROWS <= MAX_GAP:
        return BATCH_ROWS
    first_row = next(with_dictionaries.iter_batches(1, [number]))
    longest = sum(map(_longest_in_dictionaries, first_row.columns))
    size = max(longest * values_a_row, group.total_byte_size / group.num_rows)
    return int(np.clip(_BATCH_BYTES / (1 + size), 1, BATCH_ROWS))


def _longest_in_dictionaries(array: Any) -> int:
    import pyarrow as pa

    if isinstance(array, pa.DictionaryArray):
        return int(_sizes(array.dictionary).max(initial=0))
    if isinstance(array, pa.StructArray):
        return sum(map(_longest_in_dictionaries, array.flatten()))
    if isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        return _longest_in_dictionaries(array.values)
    return 0


def _with_short_floats(batch: Any) -> Any:
    """Widens float32 columns through text, so that 19.9 does not read 19.899999618530273."""
    for index, column in enumerate(batch.schema):
        if column.type == "float32":
            widened = batch.column(index).cast("string").cast("float64")
            batch = batch.set_column(index, column.name, widened)
    return batch


def _sizes(array: Any) -> np.ndarray:
    """Returns about how many characters each value has, without making a Python object of it."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if isinstance(array, pa.ExtensionArray):
        return _sizes(array.storage)
    if isinstance(array, pa.DictionaryArray):
        entries = np.append(_sizes(array.dictionary), 0)
        return entries[array.indices.cast("int64").fill_null(-1).to_numpy()]
    if isinstance(array, pa.StructArray):
        return sum(map(_sizes, array.flatten()), np.zeros(len(array), np.int64))
    if isinstance(array, pa.MapArray):
        return _sizes(array.cast(pa.list_(array.type.field(0))))
    if pa.types.is_nested(array.type) and hasattr(array, "flatten"):  # the kinds of list
        counts = pc.list_value_length(array).fill_null(0).to_numpy()
        running = np.append(0, _sizes(array.flatten()).cumsum())
        return np.diff(running[counts.cumsum()], prepend=0) + _SIZE_OF_A_VALUE
    if isinstance(array, pa.StringViewArray | pa.BinaryViewArray):
        lengths = np.frombuffer(array.buffers()[1], np.int32)[::4]  # a view begins with its length
        return lengths[array.offset : array.offset + len(array)].astype(np.int64)
    if isinstance(array, pa.StringArray | pa.LargeStringArray):
        return pc.utf8_length(array).fill_null(0).to_numpy().astype(np.int64) + _SIZE_OF_A_VALUE
    if isinstance(array, pa.BinaryArray | pa.LargeBinaryArray):
        return pc.binary_length(array).fill_null(0).to_numpy().astype(np.int64) + _SIZE_OF_A_VALUE
    return np.full(len(array), _SIZE_OF_A_VALUE)


def _sized_rows(batch: Any) -> Iterator[tuple[int, dict[str, Any] | None]]:
    """Yields each row's size, and the row unless it is too large."""
    all_sizes = sum(map(_sizes, batch.columns), np.zeros(len(batch), np.int64))
    for start in range(0, len(batch), BATCH_ROWS):
        part = _with_short_floats(batch.slice(start, BATCH_ROWS))
        sizes = all_sizes[start : start + BATCH_ROWS].tolist()
        if sum(sizes) <= MAX_RECORD:
            yield from zip(sizes, part.to_pylist(), strict=True)
            continue
        for index, size in enumerate(sizes):
            yield size, part.slice(index, 1).to_pylist()[0] if size <= MAX_RECORD else None


def _rows(batches: Iterator[Any], kind: str) -> Rows:
    number = 0
    too_large = Gap(TOO_LARGE)
    try:
        for batch in batches:
            # A type's name has a bracket for each level that its values can nest.
            may_be_deep = any(str(kind).count("<") >= MAX_DEPTH for kind in batch.schema.types)
            for size, row in _sized_rows(batch):
                number += 1
                if row is None:
                    too_large.add(number, 1, size)
                    yield number, RecordError(TOO_LARGE)
                    continue
                if may_be_deep:
                    check_depth(row)
                yield number, without_nulls(row)
    except FileError:
        raise
    except MemoryError as error:
        cause = (
            "the rows that are packed together here don't fit in memory. Write fewer together, "
            f"and none of over {MAX_RECORD >> 20} MiB"
        )
        raise FileError(number + 1, cause) from error
    except Exception as error:
        cause = f"the {kind} file can't be read ({brief(error)}). Write it again"
        raise FileError(number + 1, cause) from error
