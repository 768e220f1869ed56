"""Images in each form that people have them, through to the tokens."""

import base64
import io
import itertools
import json
import os
import random
import re
import shutil
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from finetune.config.parsing import config_from
from finetune.data import encoding
from finetune.data.dataset import Dataset
from finetune.data.formats.reading import read_file
from finetune.data.items import conversations_in
from finetune.data.records.generated import ORIGIN, origin_of, row_of, text_fields
from finetune.data.reformat import reformat
from finetune.data.sources.entries import saved_as_a_file
from finetune.errors import BadData, UserError
from finetune.io import cache_folder, images
from finetune.io.hub import locate
from finetune.tokenizer.conversation import Conversation
from finetune.tokenizer.opening import open_codec
from model.sample import image_ids
from tests.data.helpers import jsonl, offered
from tests.support import data_hub, vision
from tests.support.conversations import said
from tests.support.records import damaged


def png(seed, size=(24, 16)):
    file = io.BytesIO()
    vision.noise(seed, size).save(file, "PNG")
    return file.getvalue()


A, B = png(0), png(1)
A64, B64 = (base64.b64encode(each).decode() for each in (A, B))
A_URL, B_URL = (f"data:image/png;base64,{each}" for each in (A64, B64))
TEXT = {"type": "text", "text": "What?"}
ANSWER = said("assistant", "Dots")
QA = {"question": "What?", "answer": "Dots"}
LOCAL = {"image_hosts": ["127.0.0.1"]}


def chat(*parts, **fields):
    return {"messages": [said("user", list(parts)), ANSWER], **fields}


def marked(text, **fields):
    return {"messages": [said("user", text), ANSWER], **fields}


def write(name, content):
    path = Path("data", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = [content] if isinstance(content, dict) else content
    if isinstance(content, str | bytes):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    elif path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    else:
        path.write_bytes(jsonl(rows))
    return str(path)


@cache
def codec_of(folder):
    return open_codec(locate(str(folder)))


@pytest.fixture
def prepare(zoo, machine):
    """Prepares a source with keys under `data`. Two images lie in the folder `data`."""
    model = vision.saved(zoo, "idefics3")
    write("a.png", A)
    write("b.png", B)

    def prepare(source, config=None, strict=True, **data):
        keys = {"seq_len": 512, "no_eval": None} | (config or {})
        parsed = config_from(
            zoo.config("unused", model, data={"instruct_data": source, **data}, **keys)
        )
        prepared = Dataset.prepare(parsed, codec_of(model), strict)
        prepared.check(locate(str(model)), vision.VOCAB)
        return prepared

    return prepare


def tokens(data):
    samples = [sample for part in data.train for sample in part.samples()]
    return [(sample.ids.tolist(), sample.loss_mask.tolist()) for sample in samples]


@pytest.fixture
def expected(prepare):
    """Gives the tokens of TRL's form, which tests/tokenizer compares with the stock processor."""

    def expected(*names, question="What?"):
        found = tokens(
            prepare(
                write(
                    "../trl.jsonl",
                    vision.record(question, "Dots", *[f"data/{name}" for name in names]),
                )
            )
        )
        assert len(image_ids(found[0][0])) == len(set(names))
        return found

    return expected


ONE_IMAGE = {
    **{name: QA | {name: "a.png"} for name in ("image", "img", "Image Path", "image_url", "photo")},
    "a list": QA | {"images": ["a.png"]},
    "backslashes": QA | {"image": "..\\data\\a.png"},
    "home": QA | {"image": "~/a.png"},
    "a data URL": QA | {"image": A_URL},
    "bare base64": QA | {"image_base64": A64},
    "bytes and their origin": QA | {"image": A_URL, "image_path": "coco/1.png"},
    "an empty second column": QA | {"image_1": "a.png", "image_2": "", "video": None},
    "TRL's image": chat({"type": "image"}, TEXT, image="a.png"),
    "TRL's without a mark": marked("What?", images=["a.png"]),
    "TRL's prompt": {
        "prompt": [said("user", [{"type": "image"}, TEXT])],
        "completion": [ANSWER],
        "images": ["a.png"],
    },
    "TRL's, filled in": chat({"type": "image", "image": "a.png"}, TEXT, images=["a.png"]),
    "null padding": chat(
        {"type": "image", "text": None, "index": 0, "image_url": {"url": None}},
        TEXT | {"index": None, "image_url": {"url": None}},
        images=[{"bytes": None, "path": "a.png"}],
    ),
    "OpenAI": chat({"type": "image_url", "image_url": {"url": A_URL, "detail": "low"}}, TEXT),
    "Responses": {
        "input": [
            said("user", [{"type": "input_image", "image_url": A_URL, "detail": "auto"}, TEXT]),
            ANSWER,
        ]
    },
    "Anthropic": chat(
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": A64}},
        TEXT,
    ),
    "Bedrock": chat({"image": {"format": "png", "source": {"bytes": A64}}}, {"text": "What?"}),
    **{
        f"Gemini's {name}": {
            "contents": [
                {
                    "role": "user",
                    "parts": [{name: {kind: "image/png", "data": A64}}, {"text": "What?"}],
                },
                {"role": "model", "parts": [{"text": "Dots"}]},
            ]
        }
        for name, kind in (("inline_data", "mime_type"), ("inlineData", "mimeType"))
    },
    "Ollama": {"messages": [said("user", "What?", images=[A64]), ANSWER]},
    "LLaVA": {
        "id": "7",
        "image": "a.png",
        "conversations": [
            {"from": "human", "value": "<image>\nWhat?"},
            {"from": "gpt", "value": "Dots"},
        ],
    },
    "LLaMA-Factory": {
        "instruction": "<image>What?",
        "input": "",
        "output": "Dots",
        "images": ["a.png"],
    },
}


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


# What is refused, and what stays text


def after_answer(*messages):
    return {"messages": [said("user", "What?"), ANSWER, *messages]}


SHOWN = [{"type": "image", "image": "a.png"}]
REFUSED = [
    (marked("<image><image>What?", images=["a.png"]), "1 image(s), and 2 mark(s)"),
    (marked("<image>What?", images=["a.png", "b.png"]), "2 image(s), and 1 mark(s)"),
    (marked("<image>What?", images=[]), "0 image(s), and 1 mark(s)"),
    (chat({"type": "image"}, TEXT), "0 image(s), and 1 mark(s)"),
    (chat(*SHOWN, TEXT, images=["b.png"]), "1 image(s), and 0 mark(s)"),
    (QA | {"image": "a.png", "photo": "b.png"}, "both image and photo hold images"),
    (QA | {"image": "a.png", "answer": "<image>"}, "only a user's message may show"),
    (after_answer(said("user", SHOWN)), "follows the last answer"),
    (after_answer(said("assistant", SHOWN)), "(assistant) has an image"),
    ({"messages": [said("system", SHOWN), *after_answer()["messages"]]}, "(system) has an image"),
    (chat({"type": "tool_result", "content": SHOWN}), "Only a user's message may show an image"),
    (chat({"type": "input_image", "file_id": "file-1"}, TEXT), "only named by its id"),
    (QA | {"image": "s3://bucket/a.png"}, "a kind of URL that is not fetched"),
    (QA | {"image": "data:image/png;base64,é"}, "not valid base64"),
    (QA | {"image": 7}, "should be a path, a URL or"),
    (QA | {"image": "a.mp4"}, "the image a.mp4 is video"),
    (QA | {"image": "data:audio/wav;base64,AAAA"}, "is audio"),
    (marked("<video>What?", videos=["a.mp4"]), "videos holds video"),
    (marked("<audio>What?", audios=["a.wav"]), "audios holds audio"),
    ({"text": "Dots", "audio_path": "a.wav"}, "audio_path holds audio"),
    (
        chat({"type": "input_audio", "input_audio": {"data": "AAAA"}}),
        "input_audio. Audio and video",
    ),
    (chat({"inline_data": {"mime_type": "video/mp4", "data": "AAAA"}}), "is video"),
    (chat({"video": {"format": "mp4", "source": {"bytes": "AAAA"}}}), "video. Audio and video"),
]


def test_what_cant_be_shown_is_refused_with_its_line(prepare):
    source = write("a.jsonl", [QA, *(record for record, _ in REFUSED)])
    problems = prepare(source, on_error="skip", max_bad_share=1).bad_records()
    assert len(problems) == len(REFUSED)
    for line, (problem, (_, message)) in enumerate(zip(problems, REFUSED, strict=True), 2):
        assert problem.startswith(f"{source}, line {line}: ") and message in problem


def test_a_damaged_record_is_bad_or_keeps_its_image(prepare):
    rng = random.Random(0)
    forms = [form for form in ONE_IMAGE.values() if "~/a.png" not in form.values()]
    rows = [*forms, *(damaged(form, rng) for form in forms * 20)]
    data = prepare(write("a.jsonl", rows), strict=False, on_error="skip", max_bad_share=1)
    ((_, entry),) = data.sources
    kept = set(entry.index["line"].tolist())
    assert len(kept) + len(data.bad_records()) == len(rows) > len(kept) > 2 * len(forms)
    without = entry.index["line"][entry.index["image_tokens"] == 0].tolist()
    for line in without:
        assert not re.search(f"a.png|{A64[:20]}", json.dumps(rows[line - 1]))


def test_an_image_beside_plain_text_is_not_dropped(prepare):
    source = write("a.jsonl", [QA, {"text": "Dots", "image_path": "a.png"}])
    with pytest.raises(BadData, match="line 2: .* would go unused: image_path"):
        prepare(source)


@pytest.mark.parametrize("text_records", [0, 250])
def test_a_mark_is_text_only_in_a_source_without_images(prepare, text_records):
    rows = [marked("<image>What?"), *[QA] * text_records]
    as_text = tokens(prepare(write("a.jsonl", rows)))
    assert min(as_text[0][0]) >= 0
    source = write("a.jsonl", [*rows, QA | {"image": "a.png"}])
    with pytest.raises(BadData, match=r"line 1: there are 0 image\(s\), and 1 mark"):
        prepare(source)
    assert tokens(prepare(source, ignore_fields=["image"]))[:-1] == as_text


def test_an_ignored_image_column_is_not_opened_and_may_be_text(prepare, expected):
    table = write("a.csv", "image,answer\nmissing.png,Dots")
    found = prepare(table, prompt="{image}", ignore_fields=["image"])
    assert tokens(found) == expected(question="missing.png")
    table = write("a.csv", "picture,source,answer\nA calm sea,gone.png,Dots")
    assert tokens(prepare(table, prompt="{picture}")) == expected(question="A calm sea")


# Bad images


def test_bad_images_are_found_together_and_noticed_once_they_are_replaced(prepare, expected):
    write("cut.png", A[:200])
    write("page.png", "<html>")
    names = ["a.png", "cut.png", "page.png", "gone.png", "also gone.png"]
    source = write("a.jsonl", [QA | {"image": name} for name in names])
    with pytest.raises(BadData) as stop:
        prepare(source)
    cut, page, gone, _ = str(stop.value).splitlines()
    assert cut.startswith(f"{source}, line 2: the image cut.png is cut short")
    assert page.startswith(f"{source}, line 3: the image page.png is not an image")
    assert re.match(f"{source}, line 4: the image gone.png does not exist.* 2 records have", gone)
    skipping = {"on_error": "skip", "max_bad_share": 1}
    assert tokens(prepare(source, **skipping)) == expected("a.png")
    for count, name in enumerate(names[1:], 1):
        write(name, B)
        assert tokens(prepare(source, **skipping)) == expected("a.png") + expected("b.png") * count


def test_an_edited_image_changes_the_identity_and_another_format_does_not(prepare):
    source = write("a.jsonl", QA | {"image": "a.png"})
    before = prepare(source).identity()
    vision.noise(0).save("data/a.png", "BMP")
    assert prepare(source).identity() == before
    write("a.png", B)
    assert prepare(source).identity() != before


def test_no_length_cuts_an_image(prepare):
    turns = [said("user", "<image>What?"), ANSWER] * 2
    source = write("a.jsonl", {"messages": turns, "images": ["a.png", "b.png"]})
    ((whole, mask),) = tokens(prepare(source))
    each = sum(token < 0 for token in whole) // 2
    counts = set()
    for seq_len in range(len(whole) - 1, mask.index(True), -9):
        ((ids, _),) = tokens(prepare(source, {"seq_len": seq_len}, too_long="truncate"))
        counts.add(sum(token < 0 for token in ids))
    assert counts == {each, 2 * each}
    for too_long in ("stop", "skip", "truncate"):
        with pytest.raises(BadData, match="set processor_kwargs"):
            prepare(
                source,
                {"seq_len": len(whole) - 2 * each if too_long == "stop" else 16},
                too_long=too_long,
            )


# URLs and remote data


def test_urls_are_fetched_once_and_only_from_allowed_hosts(prepare, expected, web):
    web.files["/a%20b.png"] = A
    url = web.url.replace("//", "//me:hush@") + "/a b.png?token=hush"
    anthropic = chat({"type": "image", "source": {"type": "url", "url": url}}, TEXT)
    source = write("a.jsonl", [QA | {"image": url}, anthropic])
    with pytest.raises(BadData, match="line 1: .* data.image_hosts") as stop:
        prepare(source)
    assert not web.requests and "hush" not in str(stop.value)
    for seq_len in (500, 501):
        assert tokens(prepare(source, {"seq_len": seq_len}, **LOCAL)) == expected("a.png") * 2
    assert web.requests == [("GET", "/a%20b.png?token=hush")]
    assert web.authorization == "Basic " + base64.b64encode(b"me:hush").decode()
    with pytest.raises(BadData, match="data.image_hosts"):  # though the cache has it
        prepare(source)


def test_a_redirect_needs_an_allowed_host_and_gets_no_login(prepare, expected, web):
    with data_hub.serving(data_hub.Server()) as other:
        other.files["/a.png"] = A
        web.fail(302, {"Location": f"{other.url}/a.png?signature=hush"})
        source = write("a.jsonl", QA | {"image": web.url.replace("//", "//me:hush@") + "/a.png"})
        with pytest.raises(BadData, match="redirects to 127.0.0.1") as stop:
            prepare(source, image_hosts=[web.url])
        assert not other.requests and "hush" not in str(stop.value)
        assert tokens(prepare(source, image_hosts=[web.url, other.url])) == expected("a.png")
        assert other.authorization is None


def test_a_bad_answer_is_not_kept(prepare, expected, web):
    source = write("a.jsonl", QA | {"image": f"{web.url}/a.png"})
    for body, message in ((None, "status 404"), (b"<html>", "is not an image")):
        web.files = {"/a.png": body} if body else {}
        with pytest.raises(BadData, match=message):
            prepare(source, {"seq_len": 400 + len(message)}, **LOCAL)
    web.files["/a.png"] = A
    again = {"seq_len": 400 + len(message)}
    assert tokens(prepare(source, again, **LOCAL)) == expected("a.png")
    (kept,) = cache_folder.folder().glob("url-*")
    kept.write_bytes(A[:100])
    assert tokens(prepare(source, again, **LOCAL)) == expected("a.png")


def test_paths_in_data_at_a_url_are_on_its_server(prepare, expected, web):
    web.files = {"/set/a.jsonl": jsonl([QA | {"image": "b.png"}]), "/set/b.png": A}
    assert tokens(prepare(f"{web.url}/set/a.jsonl", **LOCAL)) == expected("a.png")
    local = Path("data/a.png").absolute()
    for image, message in (
        (str(local), "status 404"),
        (local.as_uri(), "may not name local files"),
    ):
        web.files["/set/a.jsonl"] = jsonl([QA | {"image": image}])
        with pytest.raises(BadData, match=message):
            prepare(f"{web.url}/set/a.jsonl", **LOCAL)


def test_a_hub_data_set_has_its_bytes_and_no_local_file(prepare, expected, hub):
    local = os.path.abspath("data/b.png")
    rows = [QA | {"image": {"bytes": content, "path": local}} for content in (A, None)]
    hub.commit({"train.parquet": Path(write("a.parquet", rows)).read_bytes()})
    data = prepare(f"hf:{data_hub.DATASET}", on_error="skip", max_bad_share=1)
    assert tokens(data) == expected("a.png")
    (problem,) = data.bad_records()
    assert "line 2" in problem and "may not name local files" in problem


def test_hub_data_that_datasets_reads_for_us(prepare, expected, hub):
    card = "---\nconfigs:\n- config_name: default\n  data_files: a.parquet\n  batch_size: 7\n---\n"
    local = os.path.abspath("data/b.png")
    rows = [QA | {"image": {"bytes": content, "path": local}} for content in (A, None)]
    features = {"question": datasets.Value("string"), "answer": datasets.Value("string")}
    schema = datasets.Features(features | {"image": datasets.Image()}).arrow_schema
    pq.write_table(pa.Table.from_pylist(rows, schema), "a.parquet")
    hub.commit({"README.md": card.encode(), "a.parquet": Path("a.parquet").read_bytes()})
    data = prepare(f"hf:{data_hub.DATASET}", on_error="skip", max_bad_share=1)
    assert tokens(data) == expected("a.png")
    assert re.search("the rows of train.*may not name local files", data.bad_records()[0])

    hub.commit({"train/a.png": A, "train/metadata.csv": b"file_name,text\na.png,Dots"})
    with pytest.raises(BadData, match=f"Run `hf download {data_hub.DATASET} "):
        prepare(f"hf:{data_hub.DATASET}")


# The held-out split


def questions(*groups):
    """Returns a record for each group of seeds, with those images and a question of its own."""
    for seed in {seed for group in groups for seed in group}:
        write(f"{seed}.png", png(seed, (8, 8)))
    return [
        {
            "question": f"Is it {number}?",
            "answer": f"It is {number}",
            "images": [f"{seed}.png" for seed in group],
        }
        for number, group in enumerate(groups)
    ]


def sides(data):
    def images_in(parts):
        return {image for part in parts for each in part.samples() for image in image_ids(each.ids)}

    return images_in(data.train), images_in(data.evaluation)


@pytest.mark.parametrize("weight", [1, 3])
def test_records_that_share_an_image_stay_on_one_side(prepare, weight):
    rows = questions(*[[n] for n in range(24)] * 2, *[[n, n + 12] for n in range(6)])
    sources = [{"path": write("a.jsonl", rows[:24]), "weight": weight}, write("b.jsonl", rows[24:])]
    for seed in range(3):
        trained, held_out = sides(
            prepare(sources, {"seed": seed, "num_epochs": 1}, eval_fraction=0.2)
        )
        assert len(trained) > len(held_out) > 0 and not trained & held_out


def test_an_example_that_every_record_shows_joins_none(prepare):
    source = write("a.jsonl", questions(*[[99, n] for n in range(10)] * 3))
    trained, held_out = sides(prepare(source, eval_fraction=0.2))
    assert (len(trained), len(held_out), len(trained & held_out)) == (9, 3, 1)


def test_questions_about_one_image_are_still_split(prepare):
    data = prepare(write("a.jsonl", questions(*[[0]] * 10)), eval_fraction=0.2)
    assert [len(parts[0].rows) for parts in (data.train, data.evaluation)] == [8, 2]


# The work


def test_workers_decode_each_image_once_and_their_copies_outlive_them(prepare, monkeypatch):
    decode = images.decoded

    def noted(content):
        with open("decoded.txt", "a") as file:
            print(os.getpid(), file=file)
        return decode(content)

    monkeypatch.setattr(images, "decoded", noted)
    monkeypatch.setattr(encoding, "worker_count", lambda: 2)
    monkeypatch.setattr(encoding, "CHUNK_RECORDS_WITH_IMAGES", 4)
    monkeypatch.setenv(cache_folder.LIMIT_VARIABLE, "0")
    contents = [png(1000 + seed, (8, 8 + seed % 3)) for seed in range(20)]
    source = write("a.parquet", [QA | {"image": content} for content in contents])
    for seq_len in (400, 401):
        data = prepare(source, {"seq_len": seq_len})
    processes = Path("decoded.txt").read_text().split()
    assert (len(processes), processes.count(str(os.getpid()))) == (20, 4)
    cache_folder.prune()
    firsts = [int(np.min(sample.ids)) for sample in data.train[0].samples()]
    assert [images.known[image].read() for image in firsts] == contents


def test_a_long_check_says_how_far_it_is(prepare, monkeypatch, capsys):
    source = write("a.jsonl", [QA | {"image": name} for name in ("a.png", "b.png")])
    prepare(source)
    assert "Checked" not in capsys.readouterr().out
    clock = SimpleNamespace(monotonic=itertools.count(step=60).__next__)
    monkeypatch.setattr("finetune.data.image_list.time", clock)
    prepare(source)
    assert "Checked 2 images so far." in capsys.readouterr().out
