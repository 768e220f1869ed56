"""Every piece of text reaches the tokens, is ignored by the user or by a rule, or stops the run."""

import csv
import itertools
import json
import random
import shutil
from pathlib import Path

import pytest

from finetune.autoconfig.defaults import data_with_defaults
from finetune.config.flags import read_flags
from finetune.config.parsing import config_with
from finetune.data.checks import skipped_records
from finetune.errors import BadData
from finetune.tokenizer.opening import open_codec
from finetune.weights.opening import open_base
from tests.data.helpers import offered
from tests.support import tiny
from tests.support.conversations import byte_tokenizer, template_text
from tests.support.records import ids_and_masks

INPUTS = Path(__file__).parent / "inputs" / "defaults"


@pytest.fixture(scope="module")
def read(zoo, tmp_path_factory):
    """Prepares a file as a run with only these flags would, with a token for each byte."""
    model = tmp_path_factory.mktemp("bytes")
    byte_tokenizer(template_text("qwen2_5")).save_pretrained(model)
    settings = json.loads((zoo.hf() / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(settings | {"max_position_embeddings": 8192}))
    base = open_base(str(model))
    codec = open_codec(base.files)

    def prepare(path, *flags):
        keys = {
            "model_id_or_path": str(model),
            "run_dir": "r",
            "data": {"instruct_data": str(path)},
        }
        config = config_with(keys, read_flags(flags), "The config")
        data = data_with_defaults(config, base, codec, data_ranks=1)
        data.check(base.files, vocab_size=10**6)
        data.texts = [
            (codec.decode(tokens[~targets].tolist()), codec.decode(tokens[targets].tolist()))
            for part in data.train
            for tokens, targets in ids_and_masks(part.samples())
        ]
        return data

    return prepare


def choices(read, path, *flags):
    with pytest.raises(BadData) as stop:
        read(path, *flags)
    return offered(stop.value)


@pytest.mark.parametrize(
    "name, records, prompt, answer",
    [
        ("answer_first.csv", 30, "Order 8901 has not arrived.", "delivery"),
        ("email_as_prompt.csv", 30, "user\nOrder 5440 has not arrived.", "delivery"),
        ("ticket_number_as_prompt.csv", 30, "user\nI was charged twice for order 9322.", "billing"),
        ("long_column_names.csv", 30, "Order 1220 has not arrived.", "delivery"),
        ("no_header.csv", 30, "I want to send order 2149 back.", "returns"),
        ("passage_unused.csv", 30, "passage: The code is 7588.\nWhat is the code?", "7588"),
        ("choices_unused.csv", 30, "A: seven\nB: window\nWhich word is item 0?", "B"),
        ("chat_context_unused.jsonl", 30, "system\ncontext: The code is 4196.", "4196"),
        ("label_is_class_id.csv", 60, "I want to send order 8644 back.", "returns"),
        ("label_zero_is_safe.csv", 10, "Order 1627 has not arrived.", "Go away."),
        ("empty_prompt_column.csv", 4, "", "t left the depot today."),
        ("with_test_split", 30, "I want to send order 3257 back.", "returns"),
    ],
)
def test_a_doubtful_file_stops_and_each_line_of_flags_works(read, name, records, prompt, answer):
    first, *others = [read(INPUTS / name, *flags) for flags in choices(read, INPUTS / name)]
    assert len(first.texts) == records
    assert prompt in first.texts[0][0] and first.texts[0][1].startswith(answer)
    assert all(data.texts for data in others)


def test_files_whose_names_settle_everything_need_no_setting(read):
    assert len(read(INPUTS / "two_sheets.xlsx").texts) == 50
    prompt, answer = read(INPUTS / "text_label.csv").texts[0]
    assert "user\nI was charged twice for order 8328." in prompt and answer.startswith("billing")
    assert not any("doc" in "".join(own) for own in read(INPUTS / "text_and_filename.jsonl").texts)


def test_a_code_page_is_shown_beside_its_flag(read):
    with pytest.raises(BadData, match="będzie jutro, dziękujemy.\n +--data.encoding cp1250"):
        read(INPUTS / "polish_cp1250.csv")
    data = read(INPUTS / "polish_cp1250.csv", "--data.encoding", "cp1250")
    assert data.texts[0][1].startswith("Przesyłka będzie")


def test_a_folders_test_file_evaluates(read, tmp_path):
    folder = shutil.copytree(INPUTS / "with_test_split", tmp_path / "set")
    (folder / "notes.txt").unlink()
    data = read(folder)
    assert [len(part.rows) for part in data.train + data.evaluation] == [30, 10]
    assert not read(folder, "--no_eval", "true").evaluation


def test_a_column_that_the_answer_quotes_is_no_copy(read, tmp_path):
    rows = [{"table": "t-1", "question": "How many?", "answer": "SELECT COUNT(*) FROM t-1"}]
    using, _ = choices(read, tiny.write_jsonl(tmp_path / "a.jsonl", rows))
    assert using == ["--data.prompt", "table: {table}\\n{question}"]


def test_thumbs_choose_the_records_only_on_request(read, tmp_path):
    thumbs = ["thumbs_up", "Thumbs down", "👍", "👎", ""]
    rows = [{"prompt": "a", "response": f"b{n}", "feedback": own} for n, own in enumerate(thumbs)]
    path = tiny.write_jsonl(tmp_path / "a.jsonl", rows)
    keeping, _ = choices(read, path)
    data = read(path, *keeping)
    assert [answer[:2] for _, answer in data.texts] == ["b0", "b2", "b4"]
    assert skipped_records(data.sources)["left_out"] == 2
    tiny.write_jsonl(Path(path), [*rows, rows[0] | {"feedback": "so-so"}])
    with pytest.raises(BadData, match="line 6: feedback is neither true nor false"):
        read(path, *keeping)


CHAT = tiny.chat("Name a fruit.", "A pear.")


@pytest.mark.parametrize(
    "record",
    [
        {"instruction": "Name it.", "context": "", "response": "A pear.", "category": "open_qa"},
        CHAT | {"prompt": "Name a fruit.", "prompt_id": "9f" * 32, "category": "Open QA"},
        CHAT | {"id": "oasst1_5921", "source": "ai2-adapt-dev/oasst1_converted"},
        CHAT | {"source": "synthetic_math", "problem": "Name a fruit.", "solution": "A pear."},
        CHAT | {"created_at": "3 March 2026", "Rating": 4, "reward": "0.25", "reviewed": True},
        CHAT | {"metadata": {"note": "Checked twice, by two people."}},
        {
            "instruction": "Translate.",
            "input": "Merci.",
            "output": "Thanks.",
            "text": "### Instruction:\nTranslate.\n\n### Input:\nMerci.\n\n### Response:\nThanks.",
        },
        {"id": "12", "url": "https://example.org/Tide", "title": "Why tides turn.", "text": "Sea."},
        CHAT | {"created_on": "3 March 2026", "ticket_no": "T-1042", "task": "cot_gsm8k"},
        {"query": "What is x?", "response": "4", "type": "MATH_SV", "original_question": "And y?"},
        {"text": "Sea.", "dump": "CC-MAIN-2024-10", "language": "en", "file_path": "s3://a/b.gz"},
    ],
)
def test_the_metadata_of_well_known_layouts_passes(read, tmp_path, record):
    assert len(read(tiny.write_jsonl(tmp_path / "a.jsonl", [record])).texts) == 1


@pytest.mark.parametrize(
    "name, value",
    [
        ("task", "Translate into French"),
        ("target_language", "French"),
        ("table_metadata", "users(id, name)"),
        ("function_signature", "def add(a, b)"),
        ("opa", 12),
    ],
)
def test_a_part_of_the_question_is_no_metadata(read, tmp_path, name, value):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [{"input": "a", "output": "b", name: value}])
    using, _ = choices(read, path)
    assert f"{name}: {value}\na" in read(path, *using).texts[0][0]


@pytest.mark.parametrize(
    "name, values",
    [
        ("rating", (1, 5)),
        ("is_spam", (True, False)),
        ("label_id", (3, 7)),
        ("language", ("fr", "de")),
        ("topic", ("sport", "tax law")),
    ],
)
@pytest.mark.parametrize("count", [8, 600])
def test_classes_beside_a_text_stop_even_in_a_sorted_file(read, tmp_path, name, values, count):
    rows = [{"text": f"Note {n}.", name: values[2 * n // count]} for n in range(count)]
    path = tiny.write_jsonl(tmp_path / "a.jsonl", rows)
    classifying, *_, ignoring = choices(read, path)
    prompt, answer = read(path, *classifying).texts[-1]
    assert f"Note {count - 1}." in prompt and answer.startswith(json.dumps(values[1]).strip('"'))
    assert len(read(path, *ignoring).texts) == count

    corpus = [row | {"url": "https://example.org"} for row in rows]
    for passing in (corpus, rows[: count // 2]):
        assert len(read(tiny.write_jsonl(tmp_path / "b.jsonl", passing)).texts) == len(passing)


def test_classes_in_a_folders_later_file_stop(read, tmp_path):
    tiny.write_jsonl(tmp_path / "a.jsonl", [{"text": "Plain."}])
    rows = [{"text": f"Note {n}.", "category": "ab"[n % 2]} for n in range(8)]
    tiny.write_jsonl(tmp_path / "b.jsonl", rows)
    with pytest.raises(BadData, match="b.jsonl, line 1: .* unused: category"):
        read(tmp_path)


@pytest.mark.parametrize(
    "name, values", [("feedback_type", ("up", "down")), ("score", (1, -1)), ("rating", (1, 0))]
)
def test_thumbs_stop_under_a_name_that_would_pass(read, tmp_path, name, values):
    rows = [{"prompt": "a", "response": f"b{n}", name: values[n % 2]} for n in range(6)]
    path = tiny.write_jsonl(tmp_path / "a.jsonl", rows)
    keeping, _ = choices(read, path)
    assert [answer[:2] for _, answer in read(path, *keeping).texts] == ["b0", "b2", "b4"]


def test_a_number_that_only_the_answers_quote_stops(read, tmp_path):
    rows = [
        {"id": n, "price": 120 + n, "question": "How much?", "answer": f"It is ${120 + n}."}
        for n in range(6)
    ]
    path = tiny.write_jsonl(tmp_path / "a.jsonl", rows)
    using, _ = choices(read, path)
    assert "price: 120\nHow much?" in read(path, *using).texts[0][0]
    asked = [row | {"question": f"Is it {row['price']}?"} for row in rows]
    assert len(read(tiny.write_jsonl(tmp_path / "b.jsonl", asked)).texts) == 6


def test_a_file_with_a_training_and_a_test_split_stops(read, tmp_path):
    rows = [CHAT | {"split": "train"}] * 300 + [CHAT | {"split": "test"}] * 2
    path = tiny.write_jsonl(tmp_path / "a.jsonl", rows)
    with pytest.raises(BadData, match="split marks 2 of its records as test") as stop:
        read(path)
    assert len(read(path, *offered(stop.value)[0]).texts) == 302
    assert len(read(tiny.write_jsonl(tmp_path / "b.jsonl", rows[-2:])).texts) == 2


def test_a_test_file_without_answers_can_be_left_unread(read, tmp_path):
    (tmp_path / "train.csv").write_text("question,answer\na,b\n")
    (tmp_path / "test.csv").write_text("question\nc\n")
    for flags in choices(read, tmp_path):
        data = read(tmp_path, *flags)
        assert len(data.texts) == 1 and not data.evaluation


@pytest.mark.parametrize(
    "text",
    [
        "Reviews, March\nreview,sentiment\nFine.,good\nDull.,bad\n",
        'review;sentiment;"Number\nof words"\nFine.;good;1\nDull.;bad;1\n',
        'review;sentiment\nFine.;good\n"Dull:\nprompt,completion\na,b";bad\n',
    ],
)
def test_the_header_is_neither_a_title_nor_a_line_of_a_cell(read, tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    (fine, good), (dull, bad) = read(tmp_path / "a.csv").texts
    assert "Fine." in fine and good.startswith("good") and "Dull" in dull and bad.startswith("bad")


@pytest.mark.parametrize(
    "above, message",
    [("Frage,Antwort\na,b\nc,d\n", "line 4: .* 3 rows above"), ("\n" * 30, "30 rows are empty")],
)
def test_no_rows_are_lost_for_where_the_header_stands(read, tmp_path, above, message):
    (tmp_path / "a.csv").write_text(f"{above}prompt,completion\ne,f\n")
    with pytest.raises(BadData, match=message):
        read(tmp_path / "a.csv")


# The property test.

LAYOUTS = {
    "pair": ("prompt", "completion"),
    "alpaca": ("instruction", "input", "output"),
    "question": ("Question", "Answer"),
    "classifier": ("text", "label"),
    "unknown": ("Frage", "Antwort"),
    "text": ("text",),
    "preference": ("prompt", "chosen", "rejected"),
    "chat": (),
}
ANY_VALUE_PASSES = {"id", "order id", "url", "metadata"}  # as docs/data.md has it
A_WORD_PASSES = {"source", "language", "category"}
OTHER_NAMES = [
    *("passage", "context", "notes", "B", "feedback", "label", "hint", "title", "system", "yes"),
    *("2024", "null", "What's it about?", "a, b", "-x", "größe", "x.y", "$HOME", "a: b", "[c]"),
]
VALUES = {
    "sentence": lambda rng, mark: f"Here it says {mark}, and more.",
    "word": lambda rng, mark: mark,
    "number": lambda rng, mark: rng.randint(2, 99),
    "flag": lambda rng, mark: rng.choice([0, 1, 1]),
    "date": lambda rng, mark: "2026-03-01",
}


def random_file(rng, folder):
    """Returns it, its flags, and each record's marks with their column and kind of value."""
    numbers = itertools.count()
    layout = rng.choice(list(LAYOUTS))
    own = LAYOUTS[layout]
    names = [name for name in [*ANY_VALUE_PASSES, *A_WORD_PASSES, *OTHER_NAMES] if name not in own]
    names = [name for name in sorted(names) if not (name == "context" and "input" in own)]
    extra = {name: rng.choice(list(VALUES)) for name in rng.sample(names, rng.randint(0, 3))}
    rows = []
    marks = []

    def cell(name, kind):
        mark = f"zq{next(numbers)}x"
        if kind in ("sentence", "word"):
            marks[-1].append((mark, name, kind))
        return VALUES[kind](rng, mark)

    for number in range(6):
        marks.append([])
        row = {name: cell(name, "sentence") for name in own}
        if layout == "chat":
            row = tiny.chat(cell("messages", "sentence"), cell("messages", "sentence"))
            if rng.random() < 0.1:
                row["messages"][0]["aside"] = cell("messages.aside", "sentence")
        for name, kind in extra.items():
            if number == 5 or name in ("label", "category") or rng.random() < 0.6:
                row[name] = cell(name, kind)
        rows.append(row)
    flags = ["--objective.kind", "dpo"] if layout == "preference" else []
    if rng.random() < 0.5:
        return tiny.write_jsonl(folder / "a.jsonl", rows), flags, marks
    header = list(dict.fromkeys(name for row in rows for name in row))
    rng.shuffle(header)
    with (folder / "a.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, header, delimiter=rng.choice(",;\t"))
        writer.writeheader()
        for row in rows:
            writer.writerow(row | ({"messages": json.dumps(row["messages"])} if not own else {}))
    return folder / "a.csv", flags, marks


def assert_nothing_is_lost(data, marks):
    said = "".join(text for pair in data.texts for text in pair)
    keys = data.config.data
    is_plain_text = not data.sources[0][1].index["prompt"].any()
    lines_kept = set(data.train[0].column("record").tolist())
    assert len(marks) - len(lines_kept) <= skipped_records(data.sources)["left_out"]
    for record, own in enumerate(marks):
        if not keys.header:  # the names are a record too, and the user ignores by number
            continue
        for mark, name, kind in own if record in lines_kept else ():
            by_rule = name in ANY_VALUE_PASSES or (name in A_WORD_PASSES and kind == "word")
            by_rule |= name == "title" and is_plain_text
            assert mark in said or by_rule or name in keys.ignore_fields, (name, kind)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.quick_every(4)
def test_no_text_is_lost_in_random_tables_and_chats(read, tmp_path, seed):
    rng = random.Random(seed)
    stops = 0
    for case in range(40):
        folder = tmp_path / str(case)
        folder.mkdir()
        path, flags, marks = random_file(rng, folder)
        try:
            readings = [read(path, *flags)]
        except BadData as stop:
            stops += 1
            assert offered(stop), str(stop)
            readings = [read(path, *flags, *line) for line in offered(stop)]
        for data in readings:
            assert_nothing_is_lost(data, marks)
    assert 10 < stops < 35
