"""Images at URLs, and in data that is elsewhere."""

import base64
import os
import re
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from finetune.errors import BadData
from finetune.io import cache_folder
from tests.data.helpers import jsonl
from tests.data.images.records import (
    LOCAL,
    QA,
    TEXT,
    A,
    chat,
    tokens,
    write,
)
from tests.support import data_hub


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
