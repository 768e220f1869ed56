"""Data sets on a mock hub."""

import hashlib
import io
import json
import sys
from pathlib import Path
from unittest import mock

import pytest

from finetune import api
from finetune.config.parsing import load_config
from finetune.data.sources.source import sources_in
from finetune.errors import BadData, DiskError, MissingFile, MissingPackage, Unavailable, UserError
from finetune.io.files import read_json
from tests.data.helpers import jsonl, local_tokens, tokens_of
from tests.support.data_hub import DATASET
from tests.support.hub import XET_WITHOUT_ROOM
from tests.support.launch import run
from tests.support.tiny import chats

ROWS = chats(25)
OTHERS = chats(25, seed=1)
SHARDS = {
    f"data/train-0000{n}-of-00005.jsonl": jsonl(ROWS[5 * n : 5 * n + 5]) for n in range(5)
} | {"data/test-00000-of-00001.jsonl": jsonl(OTHERS)}
CARD = b"""---
configs:
- {config_name: one, data_files: one.parquet}
- {config_name: two, data_files: two.json, field: rows}
---
"""


def test_a_data_set_has_the_tokens_of_its_files_and_is_fetched_once(zoo, hub):
    hub.commit(SHARDS)
    assert tokens_of(zoo, DATASET) == local_tokens(zoo, ROWS)
    assert tokens_of(zoo, [{"dataset": DATASET}]) == local_tokens(zoo, ROWS)
    assert hub.downloads("cursor=")  # the listing had pages
    assert hub.downloads("train-00004") == 1
    assert hub.downloads("test-00000") == 0


@pytest.mark.parametrize(
    ("split", "rows"),
    [
        ("train[3:12]", ROWS[3:12]),
        ("train[20%:60%]", ROWS[5:15]),
        ("train[-2:]+test[:1]+train[:1]", ROWS[-2:] + OTHERS[:1] + ROWS[:1]),
        ("test[:1000]", OTHERS),
    ],
)
def test_slices(zoo, hub, split, rows):
    hub.commit(SHARDS)
    assert tokens_of(zoo, [{"dataset": DATASET, "split": split}]) == local_tokens(zoo, rows)
    assert tokens_of(zoo, f"{DATASET}:{split}:2") == local_tokens(zoo, rows)


def test_two_slices_of_a_file_differ_and_need_no_later_file(zoo, hub):
    hub.commit(SHARDS)
    assert tokens_of(zoo, f"{DATASET}:train[:2]") == local_tokens(zoo, ROWS[:2])
    assert tokens_of(zoo, f"{DATASET}:train[2:4]") == local_tokens(zoo, ROWS[2:4])
    assert hub.downloads("train-00001") == 0


def test_configs_revisions_and_a_cards_settings(zoo, hub):
    import pyarrow.parquet

    parquet = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), parquet)
    hub.commit({"README.md": CARD, "one.parquet": parquet.getvalue(), "two.json": b"{}"}, "v1")
    card = b"---\nconfigs:\n- {config_name: two, data_files: two.json, field: rows}\n---\n"
    hub.commit({"README.md": card, "two.json": json.dumps({"rows": OTHERS}).encode()})
    entry = {"dataset": DATASET, "config": "one", "revision": "v1", "split": "train[1:]"}
    assert tokens_of(zoo, [entry]) == local_tokens(zoo, ROWS[1:])
    assert tokens_of(zoo, f"{DATASET}#two:train[:4]") == local_tokens(zoo, OTHERS[:4])
    with pytest.raises(UserError, match="several configs: one, two"):
        sources_in("--data", f"{DATASET}@v1")
    with pytest.raises(MissingFile, match="no config three. It has: one, two"):
        sources_in("--data", f"{DATASET}@v1#three")


def test_a_slice_of_a_table_with_its_own_column_names(zoo, hub):
    hub.commit({"train.csv": b"ask,say\na b,19.90\nc d,007\ne f,NA\n"})
    rows = [{"prompt": "c d", "completion": "007"}, {"prompt": "e f", "completion": "NA"}]
    columns = {"prompt": "ask", "completion": "say"}
    assert tokens_of(zoo, f"{DATASET}:train[1:]", data__columns=columns) == local_tokens(zoo, rows)


@pytest.mark.parametrize(
    ("source", "kind", "message"),
    [
        (f"{DATASET}:dev", MissingFile, "no split dev. It has: train, test"),
        (f"{DATASET}@v9", MissingFile, "no revision v9"),
        ("owner/other", MissingFile, "owner/other does not exist, as a path from"),
        (f"{DATASET}:train[30:]", BadData, "holds no records"),
        (f"{DATASET}:train[1]", UserError, r"Write it as train, train\[:1000\]"),
        ([{"dataset": DATASET, "slpit": "test"}], UserError, "Did you mean split"),
        ([{"dataset": DATASET, "revision": 1.10}], UserError, "Put it in quotes"),
    ],
)
def test_mistakes(hub, source, kind, message):
    hub.commit(SHARDS)
    with pytest.raises(kind, match=message):
        sources_in("--data", source)


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ((401, {"X-Error-Message": "Invalid credentials in Authorization header"}), "your token"),
        ((403, {}), "no permission"),
        ((429, {"Retry-After": "7"}), "Try again in 7 seconds"),
        ((429, {"Retry-After": "7"}, "/tree/"), "Try again in 7 seconds"),
    ],
)
def test_refusals(hub, failure, message, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    hub.commit(SHARDS)
    hub.fail(*failure)
    with pytest.raises(Unavailable, match=message):
        sources_in("--data", DATASET)


def test_a_rate_limit_on_a_file_is_waited_out(zoo, hub, monkeypatch):
    hub.commit(SHARDS)
    hub.fail(429, {"Retry-After": "7"}, "train-00002")
    monkeypatch.setattr("time.sleep", lambda _: setattr(hub, "failure", None))
    assert tokens_of(zoo, DATASET) == local_tokens(zoo, ROWS)


def test_a_gated_data_set(hub):
    hub.commit(SHARDS)
    hub.is_gated = True
    with pytest.raises(Unavailable, match=f"huggingface.co/datasets/{DATASET}"):
        sources_in("--data", DATASET)


def test_a_download_that_is_cut_short_is_never_read(zoo, hub, monkeypatch):
    hub.commit(SHARDS)
    hub.cut_short = "train-00001"
    with monkeypatch.context() as patch, pytest.raises(Unavailable):
        patch.setattr("time.sleep", lambda _: None)
        sources_in("--data", DATASET)
    hub.cut_short = None
    assert tokens_of(zoo, DATASET) == local_tokens(zoo, ROWS)


@pytest.mark.parametrize("name", ["rows.py", "train.pkl"])
def test_no_script_is_run_and_nothing_is_unpickled(hub, name):
    hub.commit({name: b"open('ran', 'w')"})
    with pytest.raises(UserError, match="never run|no data file|format, which is not read"):
        sources_in("--data", DATASET)
    assert not Path("ran").exists()


@pytest.mark.parametrize("slip", ["data/trian", "other/train.jsnol", "train", "a/b/c", "./a"])
def test_a_slip_in_a_path_is_not_sent_to_the_hub(hub, slip):
    Path("data").mkdir()
    with pytest.raises(MissingFile, match="does not exist. Relative paths"):
        sources_in("--data", f"{DATASET},{slip}")
    assert not hub.requests


def test_a_local_path_wins_unless_the_hub_is_named(zoo, hub):
    hub.commit(SHARDS)
    Path(DATASET).mkdir(parents=True)
    Path(DATASET, "own.jsonl").write_bytes(jsonl(OTHERS))
    assert tokens_of(zoo, f"{DATASET}:2") == local_tokens(zoo, OTHERS)
    assert not hub.requests
    assert tokens_of(zoo, f"hf:{DATASET}") == local_tokens(zoo, ROWS)
    assert tokens_of(zoo, [{"dataset": DATASET}]) == local_tokens(zoo, ROWS)


def test_the_missing_extra_is_named(hub, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(MissingPackage, match=r"shardtune\[hub\]"):
        sources_in("--data", DATASET)
    assert not hub.requests


def test_a_bad_record_is_named_by_its_source(zoo, hub):
    hub.commit({"train.jsonl": jsonl(ROWS[:3]) + b"{oops\n"})
    with pytest.raises(BadData, match=r"^owner/rows:train\[2:\] \(train.jsonl\), line 4: "):
        tokens_of(zoo, f"{DATASET}:train[2:]")


def test_a_new_run_follows_the_branch_and_uses_an_old_copy_only_offline(zoo, hub, monkeypatch):
    hub.commit({"train.jsonl": jsonl(ROWS)})
    tokens_of(zoo, DATASET)
    hub.commit({"train.jsonl": jsonl(OTHERS)})
    assert tokens_of(zoo, DATASET) == local_tokens(zoo, OTHERS)
    hub.fail(503)
    with pytest.raises(Unavailable):
        tokens_of(zoo, DATASET)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert tokens_of(zoo, DATASET) == local_tokens(zoo, OTHERS)


@pytest.mark.parametrize(
    "source",
    [DATASET, pytest.param(f"hf://datasets/{DATASET}/train.jsonl", marks=pytest.mark.slow)],
)
def test_a_run_keeps_its_revision(zoo, hub, machine, source):
    commit = hub.commit({"train.jsonl": jsonl(ROWS)})
    config = zoo.config("run", data={"instruct_data": source, "eval_fraction": 0.2}, max_steps=1)
    first = read_json(run(config) / "run.json")
    (record,) = first["data_files"]
    assert (record["source"], record["revision"]) == (source, commit)
    assert record["files"][0]["sha256"] == hashlib.sha256(jsonl(ROWS)).hexdigest()

    hub.commit({"train.jsonl": jsonl(OTHERS)})
    machine("new")
    assert read_json(run(config | {"max_steps": 2}) / "run.json")["data_files"] == [record]
    hub.requests.clear()
    last = read_json(run(config | {"max_steps": 3}) / "run.json")
    assert (last["id"], last["last_step"]) == (first["id"], 3)
    assert not hub.requests

    machine("third")
    assert api.evaluate("run", loss_only=True, out="scores.json")["models"]


def test_init_and_plan_take_a_data_set(zoo, hub):
    hub.commit(SHARDS | {"data/test-00000-of-00001.jsonl": b"\n" * 21_000_000})
    config = load_config(api.init(zoo.hf(), f"{DATASET}:train[:22]", device="cpu"))
    assert config.data.instruct_data == f"{DATASET}:train[:22]"
    assert config.run_dir == "runs/rows"
    assert api.plan("config.yaml", data={"instruct_data": f"{DATASET}:test"}).fits
    assert hub.downloads("test-00000") == 0


def test_a_disk_that_fills_under_xet_is_named(hub, monkeypatch):
    hub.commit(SHARDS)
    failing = mock.Mock(side_effect=RuntimeError(XET_WITHOUT_ROOM))
    monkeypatch.setattr("huggingface_hub.file_download.http_get", failing)
    with pytest.raises(DiskError, match="caches/hub: No space left on device"):
        sources_in("--data", DATASET)
