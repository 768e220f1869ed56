"""The folder that the configs in originals.py were trained from."""

import json
from pathlib import Path

import pytest

from tests.support import tiny


@pytest.fixture
def originals_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.write_jsonl(Path("chats.jsonl"), tiny.chats(40))
    chats = {"file_name": "../chats.jsonl", "formatting": "sharegpt"}
    index = {
        "chats": chats | {"columns": {"messages": "messages"}},
        "remote": {"hf_hub_url": "owner/set", "subset": "en", "columns": {"prompt": "problem"}},
        "alpaca": {"hf_hub_url": "owner/alpaca"},
        "films": {"file_name": "../chats.jsonl", "columns": {"videos": "videos"}},
    }
    Path("data").mkdir()
    Path("data/dataset_info.json").write_text(json.dumps(index))
