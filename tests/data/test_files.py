"""Every form of record, and every way of saving a file, gives what the clean one gives."""

import csv
import gzip
import io
import json
import random
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from finetune.config.sections import DataConfig
from finetune.data.formats.reading import read_file
from finetune.data.records.forms import as_record
from finetune.data.sources.source import sources_of
from finetune.errors import UserError
from finetune.tokenizer.conversation import RecordError
from tests.data.helpers import records, share_gpt, without_ids
from tests.support.records import ANSWER, ASK, CALL, FUNCTION, TOOL, parse_record
from tests.support.tiny import chat

PAIRS = [
    ('Où, "exactly"; when?', "Line one\nline two\u2028three"),
    ("2 + 2", "4"),
    ("tab\there", "[done]"),
]
CLEAN = [chat(*pair) for pair in PAIRS]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in CLEAN)


def table(separator=",", header=("prompt", "completion"), above="", **options):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n", **options).writerows(
        [header, PAIRS[0], ("", ""), *PAIRS[1:]]
    )
    return above + text.getvalue()


TEXTS = {
    "a.jsonl": LINES,
    "blank.jsonl": "\n \n" + LINES.replace("}\n", "}\n\n").rstrip("\n"),
    "pretty.jsonl": "\n".join(json.dumps(record, indent=2) for record in CLEAN),
    "array.json": json.dumps(CLEAN, indent=1),
    "one-line.json": json.dumps(CLEAN),
    "lines.json": LINES,
    "lines.txt": LINES,
    "case.jsonl": LINES.replace('"role": "user"', '" Role": "USER "').replace(
        '"messages"', '"tools": null, "Messages "'
    ),
    "a.csv": table(),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "semicolons.csv": table(";", above="sep=;\n"),
    "titled.csv": table(header=(" Prompt", "COMPLETION "), above="Support answers, March\n,\n"),
    "titled-text.csv": table(above="Text\n"),
    "a.tsv": table("\t"),
    "pipes.CSV": table("|"),
}


@pytest.mark.parametrize("name", TEXTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline, zipped", [("\n", False), ("\r\n", False), ("\r\n", True)])
def test_files_as_people_save_them(tmp_path, name, encoding, newline, zipped):
    content = TEXTS[name].replace("\n", newline).encode(encoding)
    if zipped:
        name += ".gz"
        content = gzip.compress(content)
    path = tmp_path / name
    path.write_bytes(content)
    if encoding in ("utf-16-le", "utf-16-be"):  # with no byte-order mark
        with pytest.raises(UserError, match="data.encoding"):
            records(path)
        assert records(path, encoding=encoding) == CLEAN
        return
    assert records(path) == CLEAN
    if encoding != "utf-8":  # its mark outranks the key
        assert records(path, encoding="cp1252") == CLEAN


def test_compression_is_told_by_content_and_not_by_name(tmp_path):
    (tmp_path / "packed.jsonl").write_bytes(gzip.compress(LINES.encode()))
    (tmp_path / "plain.jsonl.gz").write_bytes(LINES.encode())
    assert records(tmp_path / "packed.jsonl") == records(tmp_path / "plain.jsonl.gz") == CLEAN


def test_a_corrupt_gzip_stream_is_named(tmp_path):
    header = gzip.compress(b"")[:10]
    (tmp_path / "a.jsonl.gz").write_bytes(header + b"\xff" * 100)
    with pytest.raises(UserError, match="cut off or damaged"):
        records(tmp_path / "a.jsonl.gz")


@pytest.mark.parametrize("text", ["a", "ou", "“Q", "```\n\n", "第一章 The start of it all"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_tiny_text_is_not_taken_for_another_encoding(tmp_path, text, encoding):
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    assert records(tmp_path / "a.txt") == [{"text": text}]


@pytest.mark.parametrize("text, encoding", [("“Quoted” sta", "cp1252"), ("你好，世界。", "gbk")])
def test_a_short_legacy_text_is_refused_and_not_taken_for_utf16(tmp_path, text, encoding):
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    with pytest.raises(UserError, match=f"(?s)line 1.* not UTF-8.*{text}"):
        records(tmp_path / "a.txt")


def test_a_damaged_line_in_utf8_is_named_and_no_code_page_is_offered(tmp_path):
    line = '{"text": "café"}\n'
    (tmp_path / "a.jsonl").write_bytes(line.encode() + line.encode("cp1252"))
    with pytest.raises(UserError, match="line 2: the bytes are not UTF-8. Fix") as stop:
        records(tmp_path / "a.jsonl")
    assert "cp1252" not in str(stop.value)


def test_an_array_read_in_small_blocks_keeps_records_and_lines(tmp_path, monkeypatch):
    monkeypatch.setattr("finetune.data.formats.json_files.BLOCK", 7)
    (tmp_path / "a.json").write_text(TEXTS["array.json"])
    assert records(tmp_path / "a.json") == CLEAN
    assert [line for line, _ in read_file(tmp_path / "a.json")] == [2, 14, 26]


def test_parquet_and_txt(tmp_path):
    pq.write_table(
        pa.Table.from_pylist([record | {"tools": None} for record in CLEAN]), tmp_path / "a.parquet"
    )
    assert records(tmp_path / "a.parquet") == CLEAN
    (tmp_path / "a.txt").write_bytes(b"\xef\xbb\xbfOne.\r\n\r\nTwo.")
    assert records(tmp_path / "a.txt") == [{"text": "One.\n\nTwo."}]


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.jsonl", LINES.encode() + '{"text": "é"}'.encode("cp1252"), "not UTF-8"),
        ("a.csv", b"frage,antwort\na,b\n", "frage, antwort.*data.columns"),
        ("a.csv", b"kind,body\nimage,a\ntext,b\nimage,c\n", "kind, body.*data.columns"),
        ("a.csv", b"prompt,completion\na,b,c\n", "more cells"),
        ("a.csv", b'prompt,completion\na,b\n"c,d\n', "line 3.*quoting"),
        ("a.csv", b"text,Text\na,b\n", "two columns"),
        ("a.json", TEXTS["array.json"][:-2].encode(), "never ends"),
        ("a.json", TEXTS["array.json"].replace('"4"', "four").encode(), "line 22.*broken"),
        ("a.jsonl.gz", gzip.compress(LINES.encode() * 50)[:-30], "cut off"),
        ("a.parquet", b"PAR1", "can't be read"),
        ("a.csv", b"PK\x03\x04", "Excel"),
        ("a.jsonl", b'{"text": ' + b"[" * 70 + b"]" * 70 + b"}", "nested"),
        ("a.jsonl", b'{"text": ' + b"[" * 10**6, "nested"),
        ("a.json", b"[" * 10**6, "nested"),
        ("a.jsonl", b'{"text": "' + b"a" * 2**25 + b'"}', "over 16 MiB"),
        ("a.json", b'[{"text": "' + b"a" * 2**26 + b'"}]', "over 16 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_faults_are_named_quickly(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    start = time.process_time()
    with pytest.raises((UserError, RecordError), match=message):
        records(tmp_path / name)
    assert time.process_time() - start < 5


GLAIVE_CALL = """{"name": "add", "arguments": '{"a": "it\\'s"}'}"""


@pytest.mark.parametrize(
    "record",
    [
        {
            "system": "Help.",
            "tools": [TOOL],
            "messages": [
                ASK,
                {
                    "role": "assistant",
                    "content": None,
                    "tool_calls": [{"id": "c", "function": CALL}],
                },
                {"role": "tool", "tool_call_id": "c", "content": 3},
                ANSWER,
                ASK,
            ],
        },
        {
            "functions": [FUNCTION],
            "messages": [
                {"role": "developer", "content": [{"type": "text", "text": "Help."}]},
                ASK,
                {"role": "assistant", "function_call": CALL},
                {"role": "function", "name": "add", "content": "3"},
                ANSWER,
            ],
        },
        {
            "system_prompt": "Help.",
            "available_tools": [TOOL],
            "interactions": [
                {"role": "user", "text": "1+2?"},
                {"role": "assistant", "tool_calls": [{"id": "null", "function": CALL}]},
                {"role": "tool", "tool_call_id": "x", "text": "3"},
                ANSWER,
            ],
        },
        {
            "system": "Help.",
            "tools": json.dumps([FUNCTION]),
            "conversations": share_gpt(
                ("human", "1+2?"),
                ("function_call", json.dumps(CALL)),
                ("observation", "3"),
                ("gpt", "3"),
            ),
        },
        {
            "system": "Help.",
            "tools": [
                {"name": "add", "description": "Adds", "inputSchema": FUNCTION["parameters"]}
            ],
            "messages": [
                ASK,
                {"role": "assistant", "tool_calls": [{"name": "add", "args": {"a": "it's"}}]},
                {"role": "tool", "content": "3"},
                ANSWER,
            ],
        },
        {
            "function_description": json.dumps(FUNCTION, indent=2),
            "conversations": share_gpt(
                ("system", "Help. -\n" + json.dumps(FUNCTION)),
                ("human", "1+2?"),
                ("function-call", GLAIVE_CALL),
                ("function-response", "3"),
                ("gpt", "3"),
            ),
        },
        {
            "system": "SYSTEM: Help. -\n" + json.dumps(FUNCTION, indent=2) + "\n",
            "chat": f"USER: 1+2?\n\n\nASSISTANT: <functioncall> {GLAIVE_CALL} <|endoftext|>"
            "\n\n\nFUNCTION RESPONSE: 3\n\n\nASSISTANT: 3 <|endoftext|>\n\n\n",
        },
    ],
)
def test_every_form_of_a_tool_conversation(record):
    calls = {"role": "assistant", "tool_calls": [{"type": "function", "function": CALL}]}
    messages = [
        {"role": "system", "content": "Help."},
        ASK,
        calls,
        {"role": "tool", "content": "3", "name": "add"},
        ANSWER,
    ]
    assert without_ids(as_record(parse_record(record, {}))) == {
        "messages": messages,
        "tools": [TOOL],
    }


@pytest.mark.parametrize(
    "record, columns, expected",
    [
        ({"instruction": "a", "input": "b", "output": "c", "text": "all"}, {}, chat("a\n\nb", "c")),
        ({"instruction": "a", "input": "", "output": 7, "system": "s"}, {}, chat("a", "7", "s")),
        ({"prompt": [ASK], "completion": [ANSWER]}, {}, chat("1+2?", "3")),
        (
            {"Question": "a", "answer": "b", "text": "x"},
            {"prompt": "question", "completion": "Answer"},
            chat("a", "b"),
        ),
        (
            {"log": [{"who": "user", "said": "a"}, {"who": "bot", "said": "b"}]},
            {"messages": "log", "role": "who", "content": "said"},
            chat("a", "b"),
        ),
        ({"content": "a", "id": 3}, {}, {"text": "a"}),
        (
            {"messages": [ASK, ANSWER, ASK, ANSWER], "only_last": True},
            {},
            {"messages": [ASK, ANSWER | {"weight": 0}, ASK, ANSWER]},
        ),
    ],
)
def test_simple_forms(record, columns, expected):
    assert as_record(parse_record(record, columns)) == expected


@pytest.mark.parametrize(
    "record, message",
    [
        ({"frage": "a", "antwort": "b"}, "data.columns"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "preference data"),
        ({"instruction": "a", "output": "", "text": "a"}, r"\(assistant\) is empty"),
        ({"prompt": "", "completion": None}, "completion is empty"),
        ({"text": "a", "content": "b"}, "both text and content"),
        ({"prompt": "a", "completion": ["b", "c"]}, "parts or alternatives"),
        (
            {
                "messages": [
                    ASK,
                    {"role": "assistant", "function_call": {"name": "f", "params": {}}},
                ]
            },
            "params, but no",
        ),
        ({"messages": [ASK]}, "no assistant message"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "role robot"),
        ({"messages": [ASK, ANSWER | {"weight": 0.5}]}, "0 or 1"),
        ({"messages": [ASK, {"role": "tool", "content": "a"}, ANSWER]}, "no call"),
        (
            {"messages": [ASK, {"role": "assistant", "function_call": CALL}, ASK, ANSWER]},
            "before the result",
        ),
        (
            {"messages": [ASK, {"role": "assistant", "function_call": CALL | {"arguments": "{a"}}]},
            "not valid JSON",
        ),
        ({"messages": [{"role": "user", "content": [{"type": "video_url"}]}, ANSWER]}, "video_url"),
    ],
)
def test_malformed_records(record, message):
    with pytest.raises(RecordError, match=message):
        parse_record(record, {})


def test_paths_with_colons_commas_and_spaces(tmp_path):
    (tmp_path / "set/deep").mkdir(parents=True)
    names = [
        "a, b:2",
        "c [1].jsonl",
        "set/z.csv",
        "set/deep/y.jsonl.gz",
        "set/.hidden.jsonl",
        "set/README.md",
        "g1.txt",
        "g2.txt",
    ]
    for name in names:
        (tmp_path / name).touch()
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked/x.json").touch()
    (tmp_path / "set/link").symlink_to(tmp_path / "linked")
    (tmp_path / "set/deep/loop").symlink_to(tmp_path / "set")
    found = sources_of(
        DataConfig(
            data=f"{tmp_path}/a, b:2, {tmp_path}/c [1].jsonl:0.5,"
            f"{tmp_path}/set:3.,{tmp_path}/g*.txt"
        )
    )
    assert [([f.name for f in s.files], s.weight) for s in found] == [
        (["a, b:2"], 1),
        (["c [1].jsonl"], 0.5),
        (["y.jsonl.gz", "x.json", "z.csv"], 3),
        (["g1.txt", "g2.txt"], 1),
    ]
    assert (
        sources_of(DataConfig(data=[{"path": f"{tmp_path}/a, b:2", "weight": "2e0"}]))[0].weight
        == 2
    )
    for value, message in (
        (f"{tmp_path}/set:0", "above 0"),
        (f"{tmp_path}/set,{tmp_path}/set/z.csv", "twice"),
        ("nowhere", "not exist"),
    ):
        with pytest.raises(UserError, match=message):
            sources_of(DataConfig(data=value))


@pytest.mark.parametrize("name", TEXTS)
def test_no_damage_to_a_file_causes_a_traceback(tmp_path, name):
    rng = random.Random(name)
    outcomes = set()
    for _ in range(300):
        content = bytearray(TEXTS[name].encode())
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(content) + 1)
            content[at : at + rng.choice([0, 1, 9, 999])] = rng.choice(
                [b"", b'"', b"\0", b"\xff", b"]", b"{", b"\n", b"\\ud83d", b",", b"\r"]
            )
        (tmp_path / name).write_bytes(content)
        try:
            outcomes.add(bool(records(tmp_path / name)))
        except (UserError, RecordError):
            outcomes.add("refused")
    assert "refused" in outcomes


def test_a_text_file_past_the_limit_is_cut_at_blank_lines(tmp_path, monkeypatch):
    monkeypatch.setattr("finetune.data.formats.reading.MAX_RECORD", 20)
    (tmp_path / "a.txt").write_text("One.\nTwo.\n\nThree.\nFour.\n\nFive and six.")
    texts = [record["text"] for record in records(tmp_path / "a.txt")]
    assert texts == ["One.\nTwo.\n", "\nThree.\nFour.\n", "\nFive and six."]
