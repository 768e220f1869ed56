"""Small files that unpack to much: each is read, or refused by its limit, in little time."""

import csv
import gzip
import json
import time
import tracemalloc
import zipfile

import openpyxl
import pyarrow as pa
import pyarrow.feather as feather
import pyarrow.parquet as parquet
import pytest

from finetune.data.columns import first_records
from finetune.data.formats.reading import decoded, read_file
from finetune.data.sources.mapping import RecordMapping
from finetune.data.unused_fields import lost_fields
from finetune.data.values import MAX_RECORD
from finetune.errors import BadData
from finetune.tokenizer.conversation import RecordError
from tests.data.helpers import offered, records

MIB = 2**20
PAIR = {"prompt": "a", "completion": "b"}


def rows(path):
    """Each line with its record, or with the reason why it has none."""
    return [
        (line, str(raw) if isinstance(raw, RecordError) else decoded(raw))
        for line, raw in read_file(path)
    ]


def write_gzip(path, *parts):
    """Each part is some bytes and how often they repeat. Members of a gzip file may be joined."""
    path.write_bytes(b"".join(gzip.compress(content, 1) * count for content, count in parts))
    return path


def cell(place, text):
    return f'<c r="{place}" t="inlineStr"><is><t>{text}</t></is></c>'


def row(number, *texts, more=""):
    cells = [cell(f"{letter}{number}", text) for letter, text in zip("AB", texts, strict=False)]
    return f'<row r="{number}">{"".join(cells)}{more}</row>'


def write_workbook(path, *sheet_rows, shared=None):
    """Writes the XML itself, since openpyxl writes nothing that is past Excel's limits."""
    openpyxl.Workbook().save(path)
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    space = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
    body = row(1, *PAIR) + "".join(sheet_rows)
    parts["xl/worksheets/sheet1.xml"] = (
        f'<worksheet {space}><dimension ref="A1"/><sheetData>{body}</sheetData></worksheet>'
    )
    parts["xl/sharedStrings.xml"] = f"<sst {space}><si><t>{shared or ''}</t></si></sst>"
    kind = "application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"
    parts["[Content_Types].xml"] = parts["[Content_Types].xml"].replace(
        "</Types>", f'<Override PartName="/xl/sharedStrings.xml" ContentType="{kind}"/></Types>'
    )
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, text in parts.items():
            archive.writestr(name, text)
    return path


def write_pairs(path, pairs):
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(pair, ensure_ascii=False) + "\n" for pair in pairs))
    elif path.suffix == ".json":
        path.write_text(json.dumps(pairs, ensure_ascii=False))
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([PAIR, *(pair.values() for pair in pairs)])
    elif path.suffix == ".xlsx":
        write_workbook(path, *(row(n, *pair.values()) for n, pair in enumerate(pairs, 2)))
    elif path.suffix == ".parquet":
        parquet.write_table(pa.Table.from_pylist(pairs), path)
    else:
        feather.write_feather(pa.Table.from_pylist(pairs), path)
    return path


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv", ".xlsx", ".parquet", ".arrow"])
def test_one_limit_holds_for_a_record_of_any_file_type(tmp_path, suffix):
    def pair(size):
        return {"prompt": "a" * (size // 2), "completion": "b" * (size // 2)}

    within = [PAIR, pair(MAX_RECORD - 1000), PAIR]
    path = write_pairs(tmp_path / f"a{suffix}", within)
    assert [record for _, record in rows(path)] == within
    with pytest.raises((BadData, RecordError), match="over 16 MiB"):
        records(write_pairs(path, [PAIR, pair(MAX_RECORD + 1000)]))


@pytest.mark.parametrize("piece", ["a" * MIB, "a" * MIB + "\n"], ids=["one line", "many lines"])
def test_a_tables_row_counts_all_its_cells_and_lines(tmp_path, piece):
    start = b"prompt,completion\n" + b"a,b\n" * 40
    large = f'"{piece * 9}"'.encode()
    path = write_gzip(tmp_path / "a.csv.gz", (start + large + b"," + large + b"\n", 1))
    with pytest.raises(BadData, match="line 42: the record is over 16 MiB"):
        rows(path)


@pytest.mark.parametrize(
    "name, start, blank",
    [
        ("a.jsonl.gz", b"", b"\n"),
        ("a.json.gz", b'[{"text": "a"},', b"\n"),
        ("a.txt.gz", b"", b"\n"),
        ("a.csv.gz", b"prompt,completion\na,b\n", b",\n"),
    ],
)
def test_a_gibibyte_of_blank_lines_is_refused(tmp_path, name, start, blank):
    path = write_gzip(tmp_path / name, (start, 1), (blank * (MIB // len(blank)), 1024))
    with pytest.raises(BadData, match="over 1,048,576 lines or 256 MiB are blank"):
        rows(path)


def test_blank_lines_count_only_up_to_the_next_record(tmp_path, monkeypatch):
    monkeypatch.setattr("finetune.data.formats.rows.MAX_GAP_LINES", 5)
    path = tmp_path / "a.jsonl"
    path.write_text((json.dumps(PAIR) + "\n" * 6) * 3)
    assert rows(path) == [(1, PAIR), (7, PAIR), (13, PAIR)]
    path.write_text(path.read_text() + "\n")
    with pytest.raises(BadData, match="line 14: from here on"):
        rows(path)


def test_a_long_line_can_be_skipped_and_an_endless_one_is_refused(tmp_path):
    def with_a_line_of(mebibytes):
        after = b"\n" + json.dumps(PAIR).encode()
        return write_gzip(tmp_path / "a.jsonl.gz", (b"a" * MIB, mebibytes), (after, 1))

    (_, fault), good = rows(with_a_line_of(40))
    assert "over 16 MiB" in fault and good == (2, PAIR)
    with pytest.raises(BadData, match="line 1: the record is over 16 MiB"):
        rows(with_a_line_of(1024))


def test_pythons_notation_has_a_limit_on_its_values_and_not_on_their_text(tmp_path):
    def with_cell(text):
        return write_gzip(tmp_path / "a.csv.gz", (f'messages\n"{text}"\n'.encode(), 1))

    text = "it, is; [long] " * 100_000
    turns = [{"role": "user", "content": text}, {"role": "assistant", "content": "b"}]
    assert records(with_cell(turns)) == [{"messages": turns}]
    with pytest.raises(RecordError, match="over 200,000 values in Python's notation"):
        records(with_cell("['a'" + ",1" * 200_000 + "]"))


def repeated(text, count):
    return pa.DictionaryArray.from_arrays(pa.array([0] * count, pa.int32()), [text])


def test_a_parquet_dictionary_is_not_copied_to_every_row_at_once(tmp_path):
    path = tmp_path / "a.parquet"
    turns = pa.StructArray.from_arrays([repeated("a" * 17 * MIB, 64)], ["content"])
    table = pa.table({"messages": pa.ListArray.from_arrays(range(65), turns)})
    parquet.write_table(table, path, store_schema=False, dictionary_pagesize_limit=2**30)
    before = pa.total_allocated_bytes()
    held = []
    with pytest.raises(BadData, match="line 1: the record is over 16 MiB"):
        for _ in read_file(path):
            held.append(pa.total_allocated_bytes() - before)
    assert max(held) < 300 * MIB


def test_a_parquet_row_group_is_refused_by_its_stated_size(tmp_path):
    table = pa.table({"text": ["a", "a" * 65 * MIB]})
    parquet.write_table(table, tmp_path / "a.parquet", row_group_size=1, compression="zstd")
    with pytest.raises(BadData, match="line 2: in the row group that starts here.* over 16 MiB"):
        rows(tmp_path / "a.parquet")


@pytest.mark.parametrize(
    "kind, wrap",
    [
        (pa.large_string(), str),
        (pa.string_view(), str),
        (pa.binary(), str.encode),
        (pa.dictionary(pa.int8(), pa.string()), str),
        (pa.list_(pa.string()), lambda text: [text[:60], None, text[60:]]),
        (pa.list_(pa.string(), 1), lambda text: [text]),
        (pa.large_list(pa.struct({"a": pa.string()})), lambda text: [{"a": text}, None]),
        (pa.map_(pa.string(), pa.string()), lambda text: [("a", text)]),
        (pa.list_(pa.int64()), lambda text: [1] * (len(text) // 2)),
    ],
    ids=lambda value: str(value) if isinstance(value, pa.DataType) else "",
)
def test_an_arrow_row_is_measured_whatever_its_type(tmp_path, monkeypatch, kind, wrap):
    monkeypatch.setattr("finetune.data.formats.arrow.MAX_RECORD", 100)
    monkeypatch.setattr("finetune.data.formats.arrow.BATCH_ROWS", 3)
    values = [wrap("a" * 70), None, wrap("a" * 110), wrap("a" * 70), wrap("a" * 110), None]
    feather.write_feather(pa.table({"value": pa.array(values, kind)}), tmp_path / "a.arrow")
    assert [line for line, raw in rows(tmp_path / "a.arrow") if isinstance(raw, str)] == [3, 5]


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_workbooks_cell_is_refused_before_it_is_unpacked(tmp_path, is_shared):
    text = "a" * 80 * MIB
    if is_shared:
        path = write_workbook(tmp_path / "a.xlsx", shared=text)
    else:
        path = write_workbook(tmp_path / "a.xlsx", row(7, text, "b"))
    place = "in one of its rows, " if is_shared else "line 7: "
    tracemalloc.start()
    try:
        with pytest.raises(BadData, match=f"{place}the record is over 16 MiB"):
            rows(path)
        assert tracemalloc.get_traced_memory()[1] < 40 * MIB
    finally:
        tracemalloc.stop()


def test_a_workbooks_shared_text_counts_in_each_cell(tmp_path):
    cells = '<c t="s"><v>0</v></c>' * 17
    path = write_workbook(tmp_path / "a.xlsx", row(2, more=cells), shared="a" * MIB)
    with pytest.raises(BadData, match="line 2: the record is over 16 MiB"):
        rows(path)


def test_a_sheet_ends_where_excels_does(tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", row(2**20, "a", "b"))
    assert rows(path) == [(2**20, PAIR)]
    with pytest.raises(BadData, match="may have 1,048,576 rows"):
        rows(write_workbook(path, row(2**20 + 1, "a", "b")))


def test_a_sheet_takes_time_in_proportion_to_its_filled_cells(tmp_path):
    def seconds(column):
        styled = [row(n, "a", "b", more=f'<c r="{column}{n}" s="0"/>') for n in range(2, 500)]
        path = write_workbook(tmp_path / "a.xlsx", *styled)
        start = time.thread_time()
        assert [record for _, record in rows(path)] == [PAIR] * 498
        return time.thread_time() - start

    assert seconds("XFD") < 5 * seconds("C") + 0.2


def test_a_far_cell_is_kept_and_the_empty_ones_before_it_are_not(tmp_path):
    want = [(2, PAIR | {"column_16384": "far"})]
    far = row(2, "a", "b", more=cell("XFD2", "far"))
    assert rows(write_workbook(tmp_path / "a.xlsx", far)) == want
    padding = "," * 16382
    (tmp_path / "a.csv").write_text(f"prompt,completion{padding}\na,b{padding}far\n")
    assert rows(tmp_path / "a.csv") == want


def test_a_table_has_a_limit_on_its_columns_however_long_their_names(tmp_path):
    def with_columns(count):
        names = [*PAIR, *(f"{'long ' * 8}{number}" for number in range(count - 2))]
        (tmp_path / "a.csv").write_text(f"{','.join(names)}\n{','.join('1' * count)}\n")
        return tmp_path / "a.csv"

    ((_, record),) = rows(with_columns(2000))
    assert len(record) == 2000
    for count in (2001, 50_000):
        with pytest.raises(BadData, match="line 1: the table has over 2,000 columns"):
            rows(with_columns(count))


def test_a_records_fields_take_time_in_proportion_to_their_number():
    def seconds(count):
        record = PAIR | {f"Field {number}": "some words" for number in range(count)}
        mapping = RecordMapping()
        state = mapping.new_read_state()
        start = time.thread_time()
        lost = lost_fields(state, mapping.read(record, state))
        assert lost == list(record)[2:]
        return time.thread_time() - start

    assert seconds(20_000) < 30 * seconds(2000)


def test_large_records_are_not_all_held_to_find_the_columns(tmp_path):
    line = json.dumps({"text": "a" * 15 * MIB}).encode() + b"\n"
    path = write_gzip(tmp_path / "a.jsonl.gz", (line, 12))
    assert len(first_records(path, RecordMapping())) == 5


def test_reading_a_table_leaves_the_csv_modules_limit_alone(tmp_path):
    pairs = [{"prompt": "a" * 5000, "completion": "b"}] * 2
    path = write_pairs(tmp_path / "a.csv", pairs)
    usual = csv.field_size_limit(1234)
    try:
        assert [(raw, csv.field_size_limit()) for _, raw in read_file(path)] == [
            (pair, 1234) for pair in pairs
        ]
    finally:
        csv.field_size_limit(usual)


def test_a_sheet_that_starts_far_down_is_passed_over_if_hidden_or_ignored(tmp_path):
    path = tmp_path / "a.xlsx"
    book = openpyxl.Workbook()
    book.active.append(list(PAIR))
    book.active.append(list(PAIR.values()))
    book.create_sheet("Lists")["A40"] = "yes"
    book.save(path)
    with pytest.raises(BadData, match="Lists can't be read") as stop:
        rows(path)
    assert offered(stop.value) == [["--data.ignore_files", "[Lists]"]]
    assert len(records(path, ignore_files=("Lists",))) == 1
    book["Lists"].sheet_state = "hidden"
    book.save(path)
    assert rows(path) == [(2, PAIR)]
