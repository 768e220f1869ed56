"""Files in a bucket, on the web and in archives, against servers on loopback."""

import gzip
import hashlib
import io
import re
import zipfile
from pathlib import Path
from unittest import mock

import pytest
from fsspec.implementations.memory import MemoryFileSystem

from finetune import api
from finetune.config.secrets import public_values
from finetune.data.dataset import Dataset
from finetune.data.sources.source import sources_in
from finetune.errors import BadData, DifferentRun, MissingFile, Unavailable, UserError
from finetune.inference.saved_model import SavedModel
from finetune.inference.verify import first_samples
from finetune.io.files import read_json
from tests.data.helpers import jsonl, local_tokens, prepared, tokens_of, warnings_of
from tests.support.hub import XET_WITHOUT_ROOM
from tests.support.launch import run
from tests.support.s3 import serve_bucket
from tests.support.tiny import chats

ROWS = chats(24)
OTHERS = chats(24, seed=1)
FOLDER = {
    "b.jsonl": jsonl(ROWS[:3]),
    "a/z.jsonl.gz": gzip.compress(jsonl(ROWS[3:6])),
    "a-b.jsonl": jsonl(ROWS[6:9]),
    "test.jsonl": jsonl(ROWS[9:12]),
    ".hidden.jsonl": jsonl(OTHERS),
    ".git/old.jsonl": jsonl(OTHERS),
    "README.md": b"About it.",
}


@pytest.fixture
def bucket(machine, monkeypatch):
    """A function that stores a file, and gives its URL."""
    import boto3

    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "2")  # so that listings have pages
    with serve_bucket(monkeypatch) as served:
        client = boto3.client("s3")

        def put(key, content):
            client.put_object(Bucket=served.name, Key=key, Body=content)
            return f"{served.url}/{key}"

        yield put


def zipped(files):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as file:
        for name, content in files.items():
            file.writestr(name, content)
    return archive.getvalue()


def write_folder():
    for name, content in FOLDER.items():
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Path("set", name).write_bytes(content)


def test_a_buckets_file_has_the_local_tokens_and_is_never_stale(zoo, bucket, capsys):
    url = bucket("train.jsonl", jsonl(ROWS))
    assert tokens_of(zoo, url) == tokens_of(zoo, f"{url}:3") == local_tokens(zoo, ROWS)
    assert capsys.readouterr().err.count("Fetching") == 1
    bucket("train.jsonl", jsonl(ROWS[::-1]))
    assert tokens_of(zoo, url) == local_tokens(zoo, ROWS[::-1])
    with pytest.raises(MissingFile, match=f"{url}x does not exist"):
        sources_in("--data", f"{url}x")


def test_folders_and_patterns_are_read_as_local_ones(zoo, bucket):
    write_folder()
    root = bucket("set/", b"").rstrip("/")
    for name, content in FOLDER.items():
        bucket(f"set/{name}", content)
    for ending in ("", "/", "/*.jsonl", "/**/*.gz", "/a*"):
        assert tokens_of(zoo, root + ending) == tokens_of(zoo, "set" + ending), ending
    warnings = warnings_of(prepared(zoo, data={"instruct_data": root}))
    local_warnings = warnings_of(prepared(zoo, data={"instruct_data": "set"}))
    assert warnings.replace(root, "set") == local_warnings
    assert f"validation files of {root} are not trained on" in warnings
    bucket("set/scan.pdf", b"")
    with pytest.raises(BadData, match=f"{root}/scan.pdf"):
        prepared(zoo, data={"instruct_data": root})


def test_files_in_a_zip(zoo, web):
    write_folder()
    web.files["/set.zip"] = zipped(FOLDER)
    Path("set.zip").write_bytes(zipped(FOLDER))
    for inside in ("b.jsonl", "*.jsonl", "a", ""):
        wanted = tokens_of(zoo, f"set/{inside}")
        assert tokens_of(zoo, f"zip://{inside}::{web.url}/set.zip") == wanted
        assert tokens_of(zoo, f"zip://{inside}::set.zip:2") == wanted
    assert web.downloads("set.zip") == 1
    with pytest.raises(MissingFile, match="does not exist in its archive"):
        sources_in("--data", "zip://c.jsonl::set.zip")
    with pytest.raises(BadData, match="can't be unpacked"):
        sources_in("--data", "zip://c.jsonl::set/b.jsonl")


def test_a_resume_reads_the_first_rows_or_is_refused(zoo, bucket, machine):
    url = bucket("set/a.jsonl", jsonl(ROWS)).removesuffix("/a.jsonl")
    config = zoo.config("run", data={"instruct_data": url}, no_eval=True, max_steps=1)
    (record,) = read_json(run(config) / "run.json")["data_files"]
    assert record["files"][0]["name"] == "a.jsonl"
    assert record["files"][0]["sha256"] == hashlib.sha256(jsonl(ROWS)).hexdigest()
    bucket("set/b.jsonl", jsonl(OTHERS))
    machine("new")
    assert read_json(run(config | {"max_steps": 2}) / "run.json")["data_files"] == [record]
    bucket("set/a.jsonl", jsonl(OTHERS))
    sources_in("--data", url)  # as another run would
    assert read_json(run(config | {"max_steps": 3}) / "run.json")["data_files"] == [record]
    machine("third")
    with pytest.raises(UserError, match="holds a different run:\n  training data was"):
        run(config | {"max_steps": 4})


@pytest.mark.parametrize(
    ("status", "kind"), [(404, MissingFile), (403, Unavailable), (429, Unavailable)]
)
def test_a_servers_refusal_shows_no_secret(web, status, kind):
    web.fail(status)
    url = web.url.replace("://", "://me:SECRET@")
    with pytest.raises(kind) as caught:
        sources_in("--data", f"{url}/a.jsonl?sig=SECRET")
    assert f"{web.url}/a.jsonl" in str(caught.value)
    assert "SECRET" not in str(caught.value)


def test_a_bucket_takes_no_login(machine):
    with pytest.raises(UserError, match="^--data: s3://bucket/a.jsonl takes no login"):
        sources_in("--data", "s3://key:SEC/RET@bucket/a.jsonl")


@pytest.mark.parametrize("states_lengths", [True, False])
def test_a_cut_download_and_a_damaged_copy_are_never_read(zoo, web, states_lengths):
    web.states_lengths = states_lengths
    web.files["/a.jsonl"] = jsonl(ROWS)
    web.cut_short = "a.jsonl"
    with pytest.raises(Unavailable):
        sources_in("--data", f"{web.url}/a.jsonl")
    web.cut_short = None
    (source,) = sources_in("--data", f"{web.url}/a.jsonl")
    Path(source.files[0]).write_bytes(jsonl(OTHERS))
    assert tokens_of(zoo, f"{web.url}/a.jsonl") == local_tokens(zoo, ROWS)


@pytest.mark.parametrize(
    ("location", "sent"),
    [
        ("/a%7E.jsonl?key=a%2Fb%3Ac&sig=x%2By%3D", "/a%7E.jsonl?key=a%2Fb%3Ac&sig=x%2By%3D"),
        ("/my rows.jsonl?name=a b", "/my%20rows.jsonl?name=a%20b"),
    ],
)
def test_a_redirect_is_followed_as_it_was_signed(zoo, web, location, sent):
    def answer(path, query):
        method, address = web.requests[-1]
        if path == "/latest.jsonl":
            return 302, {"Location": web.url + location}, b""
        # A signature covers the method too.
        return (200, {}, jsonl(ROWS)) if (method, address) == ("GET", sent) else (403, {}, b"")

    web.answer = answer
    assert tokens_of(zoo, f"{web.url}/latest.jsonl") == local_tokens(zoo, ROWS)


@pytest.mark.parametrize(("length", "states_lengths"), [(0, True), (0, False), (10**6, True)])
def test_a_head_that_does_not_describe_the_file_stops_no_download_and_keeps_no_copy(
    zoo, web, length, states_lengths
):
    web.head_headers = {"Content-Length": length, "ETag": '"always the same"'}
    web.states_lengths = states_lengths
    for rows in (ROWS, ROWS[::-1]):
        web.files["/a.jsonl"] = jsonl(rows)
        assert tokens_of(zoo, f"{web.url}/a.jsonl") == local_tokens(zoo, rows)


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_a_web_server_may_send_a_file_gzip_encoded(zoo, web, name):
    web.answer = lambda path, query: (200, {"Content-Encoding": "gzip"}, gzip.compress(jsonl(ROWS)))
    assert tokens_of(zoo, f"{web.url}/{name}") == local_tokens(zoo, ROWS)


class Transcoding(MemoryFileSystem):
    """A mock of gcsfs on gzip-encoded objects, which it lists as stored and delivers unpacked."""

    def info(self, path):
        info = super().info(path)
        return info | {"etag": str(hash(self.cat_file(path))), "contentEncoding": "gzip"}

    def get_file(self, path, target, callback, headers=None):
        if headers is None:
            raise OSError("gcsfs asks for a large object in ranges, which can't be unpacked")
        Path(target).write_bytes(gzip.decompress(self.cat_file(path)))


@pytest.mark.parametrize("content", [jsonl(ROWS), b'{"text": "a"}\n'], ids=["longer", "shorter"])
def test_a_gzip_encoded_object_is_fetched_once(machine, monkeypatch, capsys, content):
    monkeypatch.setattr(Transcoding, "store", {})
    store = Transcoding()
    store.pipe_file("/a.jsonl", gzip.compress(content))
    monkeypatch.setattr("finetune.data.sources.urls.open_store", lambda *_: (store, "/a.jsonl"))
    for _ in range(2):
        (source,) = sources_in("--data", "memory://a.jsonl")
        assert Path(source.files[0]).read_bytes() == content
    assert capsys.readouterr().err.count("Fetching") == 1


def test_a_full_disk_that_a_stores_client_hides_is_named(machine, monkeypatch):
    monkeypatch.setattr(MemoryFileSystem, "store", {})
    MemoryFileSystem().pipe_file("/a.jsonl", jsonl(ROWS))
    failing = mock.Mock(side_effect=RuntimeError(XET_WITHOUT_ROOM))
    monkeypatch.setattr(MemoryFileSystem, "get_file", failing)
    with pytest.raises(OSError, match="No space left on device.*sources"):
        sources_in("--data", "memory://a.jsonl")


def test_a_file_without_a_version_is_fetched_again(zoo, web):
    web.has_etags = False
    for rows in (ROWS, ROWS[::-1]):
        web.files["/a.jsonl"] = jsonl(rows)
        assert tokens_of(zoo, f"{web.url}/a.jsonl") == local_tokens(zoo, rows)


def test_a_bad_record_is_named_by_its_url(zoo, web):
    web.files["/a.jsonl"] = jsonl(ROWS[:1]) + b"{oops\n"
    with pytest.raises(BadData, match=f"^{web.url}/a.jsonl, line 2: "):
        tokens_of(zoo, f"{web.url}/a.jsonl?sig=SECRET")


@pytest.mark.parametrize(
    ("given", "saved"),
    [
        ("https://h/a?s=x:3,b.jsonl", "https://h/a:3,b.jsonl"),
        (
            "my file.csv, https://u:p,q@h/a?r=1,2&s=x,s3://b/c:2",
            "my file.csv, https://h/a,s3://b/c:2",
        ),
        ("https://h/my file?a=attachment; f=x&s=x", "https://h/my file"),
        ("https://h?mail=a@b.org&s=x", "https://h"),
        ("https://u:p/q@r@h/a@b", "https://h/a@b"),
        (["https://h/a?s=x,y:0.5"], ["https://h/a:0.5"]),
        ([{"path": "zip://a::https://u:p@h/z?s=x"}], [{"path": "zip://a::https://h/z"}]),
        ("a=1/b.jsonl:2,o/n@v1#c:train[:5]", "a=1/b.jsonl:2,o/n@v1#c:train[:5]"),
    ],
)
def test_a_saved_config_keeps_all_but_the_secrets(given, saved):
    assert public_values({"data": {"data": given}}) == {"data": {"data": saved}}


def test_every_command_takes_a_signed_url_and_no_file_holds_it(zoo, web, capsys, monkeypatch):
    web.files["/a.jsonl"] = jsonl(ROWS)
    url = web.url.replace("://", "://me:SECRET@") + "/a.jsonl?sig=SECRET%2F%3D"
    keys = {"device": "cpu", "max_steps": 1, "sample_prompts": []}
    result = api.train(model=zoo.hf(), data=url, **keys)
    assert result.run_dir == Path("runs/a")
    assert {address for _, address in web.requests} == {"/a.jsonl?sig=SECRET%2F%3D"}
    assert web.authorization
    assert len(api.generate("runs/a", input=url, output="out.jsonl", max_tokens=1)) == len(ROWS)
    assert api.evaluate("runs/a", url, max_tokens=1)["models"]
    assert len(first_samples(SavedModel(None, Path("runs/a")), url, [], 2, 96)) == 2
    assert web.downloads("a.jsonl") == 1

    web.fail(503)
    api.train(model=zoo.hf(), data=url, **keys | {"max_steps": 2})
    calls = []
    prepare = Dataset.prepare
    monkeypatch.setattr(Dataset, "prepare", lambda *a, **k: calls.append(a) or prepare(*a, **k))
    api.evaluate("runs/a", loss_only=True)
    assert len(calls) == 1

    assert "SECRET" not in "".join(capsys.readouterr())
    for path in Path().rglob("*"):
        assert "SECRET" not in str(path)
        assert path.is_dir() or b"SECRET" not in path.read_bytes(), path


def test_a_query_that_chooses_other_rows_is_another_run(zoo, web):
    web.answer = lambda path, query: (200, {}, jsonl(OTHERS if "2" in str(query) else ROWS))
    keys = {"model": zoo.hf(), "device": "cpu", "max_steps": 1, "sample_prompts": []}
    url = f"{web.url}/rows.jsonl"
    api.train(data=f"{url}?id=1&sig=old", **keys)
    api.train(data=f"{url}?id=1&sig=new", **keys)
    with pytest.raises(DifferentRun, match="training data"):
        api.train(data=f"{url}?id=2&sig=new", **keys)
    with pytest.raises(UserError, match="Write the whole URLs into the config"):
        api.train(data=f"{url}?id=1", general_data=f"{url}?id=2", run_dir="both", **keys)


def test_an_archives_path_alone_is_told_how_to_be_read(zoo, machine):
    Path("rows.zip").write_bytes(zipped({"a.jsonl": jsonl(ROWS)}))
    with pytest.raises(BadData, match="give it as") as refusal:
        tokens_of(zoo, "rows.zip")
    url = re.search(r"zip://\S*zip", str(refusal.value))[0]
    assert tokens_of(zoo, url) == local_tokens(zoo, ROWS)
    assert "runs/rows" in api.init(zoo.hf(), url, device="cpu").read_text()
