"""Workbooks, Arrow, compressions and code pages, and files that are not what their names say."""

import csv
import datetime
import json

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from xopen import xopen

from finetune.data.formats.reading import read_file
from finetune.data.sources.entries import local_files
from finetune.errors import BadData, UserError
from finetune.tokenizer.conversation import RecordError
from tests.data.helpers import offered, prepared, records
from tests.support import tiny
from tests.support.records import ANSWER, ASK
from tests.support.tiny import chat

CHATS = [chat("Où est-il ?", "Là, “près” d’ici"), chat("2 + 2", "4")]
LINES = "".join(json.dumps(record) + "\n" for record in CHATS)
TABLE = "prompt;completion\nOù est-il ?;Là, “près” d’ici\n2 + 2;4\n"
LISTS = [record["messages"] for record in CHATS]


def saved(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize("suffix", [".zst", ".bz2", ".xz"])
def test_compressed_files_are_found_and_read(tmp_path, suffix):
    for name, text in (("a.jsonl", LINES), ("b.csv", TABLE)):
        with xopen(tmp_path / (name + suffix), "wt", threads=0) as file:
            file.write(text)
    assert [records(path) for path in local_files(str(tmp_path)).files] == [CHATS, CHATS]
    whole = (tmp_path / f"a.jsonl{suffix}").read_bytes()
    with pytest.raises(UserError, match="cut off"):
        records(saved(tmp_path / f"c.jsonl{suffix}", whole[:-20]))


@pytest.mark.parametrize(
    "name, text",
    [
        ("a.md", '{"text": "An example."}\n'),
        ("a.txt", "Check the text, content, and layout\nof each page, twice, by hand\n"),
        ("a.txt", '{"colour": "red"}\nThat is what the server sends.\n'),
        ("a.txt", "[1] A footnote.\n"),
    ],
)
def test_a_document_that_only_resembles_something_else(tmp_path, name, text):
    assert records(saved(tmp_path / name, text)) == [{"text": text}]


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.txt", TABLE.replace(";", "\t").encode("utf-16")),
        ("a.txt", "Answers, March\n\n" + TABLE),
        ("a.txt", json.dumps(CHATS, indent=1)),
        ("a.txt", "".join(json.dumps(turns) + "\n" for turns in LISTS)),
        ("a.jsonl", "".join(json.dumps(turns) + "\n" for turns in LISTS)),
        ("a.jsonl", "".join(json.dumps(turns, indent=1) for turns in LISTS)),
        ("a.json", json.dumps(LISTS)),
    ],
    ids=range(7),
)
def test_records_are_read_as_what_they_are(tmp_path, name, content):
    assert records(saved(tmp_path / name, content)) == CHATS


def test_a_table_with_unknown_columns_is_trained_as_text_only_on_request(zoo, tmp_path):
    path = saved(tmp_path / "a.txt", "en\tfr\none\tun\n")
    with pytest.raises(BadData, match="don't settle") as stop:
        prepared(zoo, data={"data": str(path)})
    assert offered(stop.value)[-1] == ["--data.columns.text", "text"]
    assert records(path, {"text": "text"}) == [{"text": "en\tfr\none\tun\n"}]
    assert records(path, {"prompt": "en", "completion": "fr"}) == [chat("one", "un")]


def test_a_code_page_is_read_only_on_request(tmp_path):
    path = saved(tmp_path / "a.csv", TABLE.encode("cp1252"))
    with pytest.raises(BadData, match="“près” d’ici\n +--data.encoding cp1252"):
        records(path)
    assert records(path, encoding="cp1252") == CHATS


@pytest.mark.parametrize(
    "content",
    [
        TABLE.encode() + b"caf\xe9;x\n",
        "prompt;completion\n".encode("utf-8-sig") + b"caf\xe9;x\n",
        "prompt;completion\nпривет;мир\n".encode("cp1251"),
        "prompt;completion\n你好;世界\n".encode("gbk"),
    ],
    ids=["damaged", "marked as UTF-8", "cp1251", "gbk"],
)
def test_a_table_with_other_bytes_is_refused(tmp_path, content):
    with pytest.raises(BadData, match="line .: the bytes are not UTF-8"):
        records(saved(tmp_path / "a.csv", content))


def numpy_repr(turns):
    return str(np.array(turns, object))


@pytest.mark.parametrize("write", [json.dumps, repr, numpy_repr])
def test_messages_in_cells(tmp_path, write):
    turns = [ASK | {"content": "It's " + "long " * 20}, ANSWER | {"weight": None}]
    expected = [{"messages": [turns[0], ANSWER]}]
    for rows in (
        [("prompt", "completion"), (write(turns[:1]), write(turns[1:]))],
        [("prompt", "completion"), (write(turns[:1]), "3")],
        [("messages",), (write(turns),)],
        [("text",), (write(turns),)],
    ):
        with (tmp_path / "a.csv").open("w") as file:
            csv.writer(file).writerows(rows)
        assert records(tmp_path / "a.csv") == expected


def test_code_in_a_cell_is_not_run_and_a_cut_cell_is_not_trained(tmp_path):
    code = f"[{{'role': 'user', 'content': open('{tmp_path}/ran', 'w').name}}]"
    for cell in (code, repr([ASK])[:-5]):
        with pytest.raises(RecordError, match="not valid JSON"):
            records(saved(tmp_path / "a.csv", f'prompt,completion\n"{cell}",b\n'))
    assert not (tmp_path / "ran").exists()


def test_numbers_are_trained_as_typed(tmp_path):
    numbers = ["19.90", "3.10", "1e3", "7"]
    text = "".join(f'{{"prompt": "a", "completion": {number}}}\n' for number in numbers)
    assert records(saved(tmp_path / "a.jsonl", text)) == [chat("a", n) for n in numbers]
    table = pa.table({"prompt": ["a"], "completion": pa.array([19.9], pa.float32())})
    pq.write_table(table, tmp_path / "a.parquet")
    assert records(tmp_path / "a.parquet") == [chat("a", "19.9")]


def test_a_stray_quote_is_named_by_its_line(tmp_path, capsys):
    text = 'prompt\tcompletion\nok\tfine\nQuote\t"To be\n2+2?\tFour\nNail?\tIt is 3"\n'
    _, (line, error) = read_file(saved(tmp_path / "a.tsv", text))
    assert line == 3 and "swallows the next 2 row" in str(error)
    records(saved(tmp_path / "a.csv", text.replace("\t", ",")))
    assert "line 3. Check there for a stray quote" in capsys.readouterr().err

    code = "def f():\n\treturn 1"
    assert records(saved(tmp_path / "b.tsv", f'prompt\tcompletion\na\t"{code}"\n')) == [
        chat("a", code)
    ]
    records(saved(tmp_path / "b.csv", 'prompt,completion\na,"Hello\nand so, goodbye"\n'))
    assert not capsys.readouterr().err


def test_a_workbook_reads_as_its_sheet_shows(tmp_path):
    book = openpyxl.Workbook()
    book.active.title = "Notes"
    book.active.append(["Made in March"])
    sheet = book.create_sheet("Data")
    rows = [("price", 19.9), ("share", 0.25), ("day", datetime.date(2024, 3, 1)), ("sum", 4)]
    for row in [("Answers",), (), (" Question", "ANSWER"), *rows, (), ("", "")]:
        sheet.append(row)
    sheet["B4"].number_format = "0.00"
    sheet["B5"].number_format = "0%"
    book.save(tmp_path / "a.xlsx")
    shown = [("price", "19.90"), ("share", "25%"), ("day", "2024-03-01"), ("sum", "4")]
    assert records(tmp_path / "a.xlsx") == [chat(*row) for row in shown]

    sheet["B7"] = "#DIV/0!"
    book.save(tmp_path / "a.xlsx")
    line, error = list(read_file(tmp_path / "a.xlsx"))[-1]
    assert line == 7 and "#DIV/0!" in str(error)


def test_a_folder_that_datasets_saved(zoo, tmp_path):
    import datasets

    split = datasets.Dataset.from_list(CHATS)
    datasets.DatasetDict(train=split, test=split).save_to_disk(tmp_path / "set")
    datasets.load_from_disk(tmp_path / "set/train").map(lambda row: {"extra": 1})
    (path,) = local_files(str(tmp_path / "set/train")).files
    assert records(path) == CHATS
    folder = str(tmp_path / "set")
    data = prepared(zoo, data={"data": folder, "eval_data": folder})
    assert [own.parent.name for source, _ in data.sources for own in source.files] == [
        "train",
        "test",
    ]

    pyarrow.feather.write_feather(pa.Table.from_pylist(CHATS), tmp_path / "a.arrow")
    assert records(tmp_path / "a.arrow") == CHATS


def test_stray_files_in_a_folder_stop_the_run(zoo, tmp_path):
    def files(**keys):
        data = prepared(zoo, data={"data": str(tmp_path)} | keys)
        return [file.name for source, _ in data.sources for file in source.files]

    for name in ("guide.md", "scan.pdf", ".DS_Store", "LICENSE", "config.yaml"):
        saved(tmp_path / name, "green lamp")
    with pytest.raises(BadData, match=f"1 file.*: {tmp_path}/scan.pdf\\.") as stop:
        files()
    assert offered(stop.value) == [["--data.ignore_files", "[scan.pdf]"]]
    assert files(ignore_files=["*.pdf"]) == ["guide.md"]

    tiny.write_jsonl(tmp_path / "a.jsonl", tiny.chats(2))
    saved(tmp_path / "notes.txt", "green lamp")
    saved(tmp_path / "README.txt", "green lamp")
    with pytest.raises(BadData, match="2 file") as stop:
        files(ignore_files=["scan.pdf"])
    assert offered(stop.value) == [["--data.ignore_files", "[scan.pdf, notes.txt, guide.md]"]]
    listed_too = {"instruct_data": f"{tmp_path}/notes.txt,{tmp_path}/*.md"}
    assert files(ignore_files=["scan.pdf"], **listed_too) == ["notes.txt", "guide.md", "a.jsonl"]


@pytest.mark.parametrize(
    "trained, held_out",
    [
        (["contest.jsonl", "train.jsonl"], ["set_valid-00.jsonl", "test.jsonl"]),
        (["data.jsonl", "license_faq.jsonl"], ["data_test.jsonl", "dev/a.jsonl"]),
        (["sql.jsonl"], ["held-out.jsonl", "sqlTest.jsonl", "testing.jsonl", "testset.jsonl"]),
        (["train_test_split/train.jsonl"], ["train_test_split/test.jsonl"]),
        (["blood_test.txt", "x-ray.txt"], ["Validation set.txt"]),
        (["test.jsonl", "valid.jsonl"], []),
    ],
)
def test_test_and_validation_files_are_never_trained_on(zoo, tmp_path, trained, held_out):
    folder = tmp_path / "test"  # only what lies below the source counts
    for name in trained + held_out:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        tiny.write_jsonl(folder / name, tiny.chats(2))
    keys = {"data": str(folder), "eval_data": str(folder) if held_out else ""}
    names = [
        [str(file.relative_to(folder)) for file in source.files]
        for source, _ in prepared(zoo, data=keys).sources
    ]
    assert names == [own for own in (trained, held_out) if own]
    (earlier,) = prepared(zoo, data={"data": str(folder)}, stored={"data version": 2}).train
    assert len(earlier.source.files) == len(trained + held_out)


def test_a_file_that_may_be_test_data_stops_the_run(zoo, tmp_path):
    for name in ("blood_test.jsonl", "x-ray.jsonl"):
        tiny.write_jsonl(tmp_path / name, tiny.chats(2))
    with pytest.raises(BadData, match="blood_test.jsonl may be test data") as stop:
        prepared(zoo, data={"data": str(tmp_path)})
    assert offered(stop.value) == [["--data.ignore_files", "[blood_test.jsonl]"]]


def test_sheets_with_the_same_columns_are_read_and_others_stop(tmp_path):
    book = openpyxl.Workbook()
    sheets = {
        "March": [("prompt", "completion"), ("a", "b")],
        "April": [("Completion", "Prompt"), ("d", "c")],
        "Test rows": [("prompt", "completion"), ("e", "f")],
        "Prices": [("item", "price"), ("lamp", 3)],
    }
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(BadData, match="Test rows, Prices would be left out") as stop:
        records(tmp_path / "a.xlsx")
    assert offered(stop.value) == [["--data.ignore_files", '["Test rows", Prices]']]
    read = records(tmp_path / "a.xlsx", ignore_files=("Test rows", "Prices"))
    assert read == [chat("a", "b"), chat("c", "d")]

    book.create_sheet("May")["A40"] = "prompt"
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(BadData, match="May can't be read: its first 30 rows are empty"):
        records(tmp_path / "a.xlsx", ignore_files=("Test rows", "Prices"))
