"""Images in each form that people have them, through to the tokens."""

import json
import os
import shutil
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from finetune.data.formats.reading import read_file
from finetune.data.items import conversations_in
from finetune.data.records.generated import ORIGIN, origin_of, row_of, text_fields
from finetune.data.reformat import reformat
from finetune.data.sources.entries import saved_as_a_file
from finetune.errors import BadData, UserError
from finetune.tokenizer.conversation import Conversation
from model.sample import image_ids
from tests.data.helpers import offered
from tests.data.images.records import (
    A64,
    A_URL,
    ANSWER,
    B_URL,
    ONE_IMAGE,
    QA,
    TEXT,
    A,
    B,
    chat,
    tokens,
    write,
)
from tests.support.conversations import said


@pytest.mark.parametrize("form", ONE_IMAGE)
def test_each_form_gives_the_same_tokens(prepare, expected, monkeypatch, form):
    monkeypatch.setenv("HOME", os.path.abspath("data"))
    data = prepare(write("a.jsonl", ONE_IMAGE[form]))
    assert tokens(data) == expected("a.png")
    assert data.sources[0][1].summary["unused"].keys() <= {"id"}


TWO_IMAGES = [
    *(f'images,question,answer\n"{cell}",What?,Dots' for cell in (
        "b.png;a.png", "b.png, a.png", "b.png|a.png", "b.png\na.png", "['b.png', 'a.png']",
        "['b.png' 'a.png']", '[""b.png"", ""a.png""]', "[b.png, a.png]", f"{B_URL},{A_URL}",
    )),
    "image_10;image_2;question;answer\na.png;b.png;What?;Dots",
]  # fmt: skip


@pytest.mark.parametrize("table", TWO_IMAGES, ids=range(len(TWO_IMAGES)))
def test_several_images_keep_their_order(prepare, expected, table):
    assert tokens(prepare(write("a.csv", table))) == expected("b.png", "a.png")


def test_a_parts_index_and_a_template_choose_the_order(prepare, expected):
    parts = [{"type": "image", "index": 1}, {"type": "image", "index": 0}, TEXT]
    wanted = expected("b.png", "a.png")
    assert wanted != expected("a.png", "b.png")
    assert tokens(prepare(write("a.jsonl", chat(*parts, images=["a.png", "b.png"])))) == wanted
    table = write("a.csv", "image_1,image_2,answer\na.png,b.png,Dots")
    assert tokens(prepare(table, prompt="{image_2}{image_1}\nWhat?")) == wanted
    with pytest.raises(BadData, match="only data.prompt can show"):
        prepare(table, prompt="What?", system="See {image_1}")


def test_a_workbook_with_empty_cells_and_a_named_column(prepare, expected):
    import openpyxl

    book = openpyxl.Workbook()
    write("my scan, 1.png", A)
    for cell in (
        "Scan",
        "my scan, 1.png",
        None,
        "N/A",
        Path("data/my scan, 1.png").absolute().as_uri(),
    ):
        book.active.append([cell, *(QA if cell == "Scan" else QA.values())])
    book.save("data/a.xlsx")
    found = tokens(prepare("data/a.xlsx", columns={"images": "scan"}))
    assert found == expected("a.png") + expected() * 2 + expected("a.png")


@pytest.mark.parametrize("name", ["answer", "label", "caption", "text", "ground_truth"])
def test_an_image_alone_is_the_prompt(prepare, expected, name):
    table = write("a.csv", f"image,{name}\na.png,Dots")
    assert tokens(prepare(table)) == expected("a.png", question="")
    assert tokens(prepare(table, prompt="What?")) == expected("a.png")


@pytest.mark.parametrize(
    "table, flags",
    [
        ("image,species\na.png,Dots", "--data.columns.completion species"),
        (
            "scan,species\na.png,Dots",
            "--data.columns.images scan --data.columns.completion species",
        ),
        ("filename,question,answer\na.png,What?,Dots", "--data.columns.images filename"),
        ("image,frage,answer\na.png,Was ist das?,Dots", "--data.prompt frage: {frage}"),
    ],
)
def test_unclear_columns_stop_the_run_with_flags_that_show_the_image(prepare, table, flags):
    with pytest.raises(BadData) as stop:
        prepare(write("a.csv", table))
    assert " ".join(offered(stop.value)[0]) == flags


def test_columns_are_still_found_by_their_names(prepare, expected):
    assert tokens(prepare(write("a.csv", "image,problem,solution\na.png,What?,Dots"))) == expected(
        "a.png"
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"image": {"bytes": A, "path": "elsewhere.png"}},
        {"images": [{"bytes": A, "path": None}]},
        {"image": {"bytes": None, "path": "a.png"}},
        {"image": A},
        {"page": {"bytes": A, "path": None}},
    ],
    ids=["struct", "list", "path", "bytes", "any name"],
)
def test_parquet(prepare, expected, fields):
    source = write("a.parquet", [QA | fields, QA | dict.fromkeys(fields)])
    assert tokens(prepare(source)) == expected("a.png") + expected()


@pytest.mark.slow
def test_a_large_row_group_is_read_a_little_at_a_time(machine):
    rows = [{"image": {"bytes": os.urandom(2**17), "path": "a"}} for _ in range(1500)]
    pq.write_table(pa.Table.from_pylist(rows), "a.parquet", compression="none", write_batch_size=8)
    del rows
    before = pa.total_allocated_bytes()
    held = max(pa.total_allocated_bytes() for _ in read_file(Path("a.parquet")))
    assert held - before < os.path.getsize("a.parquet") / 2


def test_data_in_python_has_pillow_images_bytes_and_paths(prepare, expected):
    rows = [QA | {"image": each} for each in (Image.open("data/a.png"), A, Path("data/a.png"))]
    assert tokens(prepare(saved_as_a_file(rows, "data"))) == expected("a.png") * 3
    table = datasets.Dataset.from_list([QA | {"image": {"bytes": A, "path": None}}])
    table = table.cast_column("image", datasets.Image())
    assert A64 in Path(saved := saved_as_a_file(table, "data")).read_text()
    table.save_to_disk("on_disk")
    assert tokens(prepare(saved)) == tokens(prepare("on_disk")) == expected("a.png")
    with pytest.raises(BadData, match="a bytes is neither text"):
        saved_as_a_file([QA | {"answer": b"Dots"}], "data")


def test_map_takes_and_returns_images(prepare, expected):
    Path("maps.py").write_text(
        "import io\nfrom PIL import Image\n"
        "def same(row): return row\n"
        "def opened(row): return row | {'image': Image.open(io.BytesIO(row['image']['bytes']))}\n"
    )
    source = write("a.parquet", QA | {"image": {"bytes": A, "path": None}})
    for name in ("same", "opened"):
        assert tokens(prepare(source, map=f"maps.py:{name}")) == expected("a.png")


@pytest.mark.parametrize(
    "name, content, names",
    [
        ("metadata.csv", "file_name,question,answer\na.png,What?,Dots", ["a.png"]),
        ("metadata.jsonl", QA | {"file_names": ["b.png", "a.png"]}, ["b.png", "a.png"]),
        (
            "metadata.parquet",
            QA | {"x_file_name": "b.png", "y_file_name": "a.png"},
            ["b.png", "a.png"],
        ),
        ("records.jsonl", QA | {"image": "a.png"}, ["a.png"]),
    ],
    ids=["csv", "jsonl", "parquet", "records"],
)
def test_a_folder_with_its_images(prepare, expected, name, content, names):
    write(name, content)
    assert tokens(prepare("data")) == expected(*names)


def test_a_folder_with_splits(prepare, expected):
    for split, image in (("train", A), ("test", B)):
        write(f"set/{split}/1.png", image)
        write(f"set/{split}/metadata.csv", "file_name,text\n1.png,Dots")
    data = prepare("data/set", eval_instruct_data="data/set")
    assert tokens(data) == expected("a.png", question="")
    assert data.evaluation[0].samples()[0].ids.tolist() == expected("b.png", question="")[0][0]


def test_images_that_no_record_names_are_strays(prepare):
    with pytest.raises(UserError, match="put a metadata.csv"):
        prepare("data")
    write("a.jsonl", QA)
    with pytest.raises(BadData, match="2 file.s. lie among the data"):
        prepare("data")


def test_preference_pairs(prepare, expected):
    asked = said("user", [{"type": "image"}, TEXT])
    other = said("assistant", "Lines")
    forms = [
        {"prompt": [asked], "chosen": [ANSWER], "rejected": [other], "images": ["a.png"]},
        {"chosen": [asked, ANSWER], "rejected": [asked, other], "image": A_URL},
        {"question": "What?", "chosen": "Dots", "rejected": "Lines", "image": "a.png"},
    ]
    found = tokens(prepare(write("a.jsonl", forms), {"objective": {"kind": "dpo"}}))
    assert found == found[:2] * 3 and found[:1] == expected("a.png")
    assert image_ids(found[1][0]) == image_ids(found[0][0])


def test_prompts_for_grpo_are_duplicates_by_their_pixels(prepare, expected):
    shutil.copy("data/a.png", "data/copy.png")
    rows = [QA | {"image": image} for image in ("a.png", "copy.png", A_URL, "b.png")]
    data = prepare(write("a.jsonl", rows), {"objective": {"rewards": "exact_match"}})
    digests = data.train[0].column("digest").tolist()
    assert digests[0] == digests[1] == digests[2] != digests[3]
    ((whole, mask),) = expected("a.png")
    assert tokens(data)[0][0][:-1] == whole[: mask.index(True)]


def test_reformat_keeps_the_images(prepare):
    rows = [*ONE_IMAGE.values(), chat({"type": "image"}, TEXT | {"text": "\nx"}, image="b.png")]
    rows.remove(ONE_IMAGE["home"])
    source = write("a.jsonl", rows)
    before = tokens(prepare(source))
    reformat(Path(source))
    os.rename("data", "moved")
    assert tokens(prepare("moved/a.jsonl")) == before
    reformat(Path(write("metadata.csv", "file_name,question,answer\n../moved/a.png,What?,Dots")))
    assert tokens(prepare("data/metadata.jsonl")) == before[:1]


def test_rows_that_generate_wrote(prepare, expected):
    answer = text_fields("Dots") | {"finish_reason": "stop"}
    beside = [
        row_of({"question": "What?", "image": each}, answer) for each in ("a.png", {"bytes": A})
    ]
    assert tokens(prepare(write("a.jsonl", beside))) == expected("a.png") * 2
    ((_, whole),) = conversations_in(prepare(write("a.jsonl", QA | {"image": "a.png"})).train[0])
    origin = {ORIGIN: json.dumps(origin_of(Conversation(whole.messages[:-1])))}
    elsewhere = write(
        "other/a.jsonl", row_of({"question": "What?", "scan": "a.png"}, answer | origin)
    )
    assert tokens(prepare(elsewhere, columns={"images": "scan"})) == expected("a.png")
