"""What a script can tell of the data: the kind of a failure, and how much was skipped."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

import pytest

from finetune import api
from finetune.config.parsing import load_config
from finetune.errors import BadData, MissingFile
from finetune.io.files import read_json, write_json
from tests.data.helpers import jsonl
from tests.support.launch import assert_never_began, run
from tests.support.tiny import chat, chats
from utils import validate_data

pytestmark = pytest.mark.usefixtures("machine")
LONG = chat("Why?", "so " * 400)


def config_for(zoo, content, **data):
    if content is not None:
        Path("a.jsonl").write_bytes(content)
    return zoo.config("run", data={"instruct_data": "a.jsonl", **data}, no_eval=True, max_steps=1)


def test_a_run_stops_past_max_bad_share_and_records_what_it_skips(zoo):
    content = jsonl([*chats(7), LONG]) + b"{oops\n" * 2
    skipping = {"on_error": "skip", "too_long": "skip"}
    with pytest.raises(BadData, match=r"a.jsonl: 3 of 10 records \(30.0%\) would be skipped"):
        run(config_for(zoo, content, max_bad_share=0.29, **skipping))
    assert_never_began("run")
    config = config_for(zoo, content, max_bad_share=0.3, **skipping)
    facts = read_json(run(config) / "run.json")
    assert facts["skipped_records"] == {"bad": 2, "too_long": 1, "left_out": 0, "cut": 0, "of": 10}
    (record,) = facts.pop("data_files")
    assert record["files"] == [{"name": "a.jsonl", "sha256": hashlib.sha256(content).hexdigest()}]

    write_json(Path("run/run.json"), facts)  # as an earlier release left it
    assert read_json(run(config | {"max_steps": 2}) / "run.json")["id"] == facts["id"]


def test_a_large_source_does_not_hide_a_bad_one(zoo):
    Path("large.jsonl").write_bytes(jsonl(chats(100)))
    data = {"data": "large.jsonl", "on_error": "skip", "max_bad_share": 0.1}
    with pytest.raises(BadData, match="a.jsonl: 2 of 3"):
        run(config_for(zoo, jsonl(chats(1, seed=1)) + b"{oops\n" * 2, **data))


def test_init_writes_a_lower_share(zoo):
    Path("a.jsonl").write_bytes(jsonl(chats(3)))
    assert load_config(api.init(zoo.hf(), "a.jsonl", device="cpu")).data.max_bad_share < 0.5
    Path("a.jsonl").write_bytes(jsonl(chats(3)) + b"{oops\n" * 97)
    with pytest.raises(BadData, match="97 of 100"):
        api.init(zoo.hf(), "a.jsonl", "other.yaml", device="cpu", **{"data.on_error": "skip"})


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        (None, MissingFile),
        (b"", BadData),
        (b"{oops\n", BadData),
        (b"\x1f\x8b\x08cut", BadData),
        (jsonl(chats(3)) + b"{oops\n", BadData),
    ],
)
def test_train_and_validate_data_give_the_kind(zoo, capsys, content, kind):
    config = config_for(zoo, content)
    with pytest.raises(kind):
        run(config)
    write_json(Path("config.yaml"), config)
    capsys.readouterr()
    with suppress(kind):  # which the command shows, and exits 1 for
        assert validate_data.main(["--train_yaml", "config.yaml", "--json"]) == 1
    result = json.loads(capsys.readouterr().out)
    assert (result["ok"], result["error"]["kind"]) == (False, kind.kind)
    assert "a.jsonl" in result["error"]["message"]


def test_json_stands_alone_on_standard_output(zoo, capsys):
    arguments = ["--train_yaml", "config.yaml", "--json", "--show", "1"]
    write_json(Path("config.yaml"), config_for(zoo, jsonl(chats(5))))
    capsys.readouterr()
    assert validate_data.main(arguments) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["ok"], result["error"], result["sources"][0]["records"]) == (True, None, 5)
    Path("a.jsonl").write_bytes(jsonl(chats(5)) + b"{oops\n")
    assert validate_data.main(arguments) == 1
    (bad,) = json.loads(capsys.readouterr().out)["bad_records"]
    assert (bad["file"], bad["line"]) == ("a.jsonl", 6)
