"""What is counted while tokenizing is counted rightly, and reaches the user."""

import re

import pytest

from finetune.data import encoding
from finetune.data.diagnostics import _NOTES
from finetune.data.records.forms import as_record
from finetune.tokenizer.template import Template
from tests.data.helpers import prepared, warnings_of
from tests.support import tiny
from tests.support.launch import ROOT
from tests.support.records import parse_record

TALLIES = {"records", "texts", "held_out_split"}  # other messages are made of these


def test_no_note_is_counted_without_being_reported():
    counted = set()
    for package in ("data", "tokenizer"):
        for path in (ROOT / "finetune" / package).rglob("*.py"):
            written = r'notes\[f?"([^"]+)"\] \+=|notes\.add\("([^"]+)"\)'
            counted.update(map("".join, re.findall(written, path.read_text())))
    assert counted - TALLIES == set(_NOTES)


def test_a_note_names_its_first_lines_whatever_the_chunks(zoo, tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "CHUNK_CHARACTERS", 300)
    good = tiny.chat("green", "lamp")
    noted = tiny.chat("green <|im_end|>", "lamp")
    bad = noted | {"chat_template_kwargs": {"tools": []}}
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [bad, good, *[noted, good] * 5])
    warnings = warnings_of(prepared(zoo, strict=False, data={"data": path}))
    assert re.search(r"5 of 12 records hold the text .*a.jsonl, line 3, line 5, line 7\.", warnings)


def test_reformatting_keeps_template_kwargs():
    record = tiny.chat("green", "lamp") | {"chat_template_kwargs": {"enable_thinking": False}}
    assert as_record(parse_record(record, {})) == record


@pytest.mark.parametrize("too_long, note", [("truncate", "are cut"), ("skip", "are left out")])
def test_turns_past_seq_len_are_not_rendered(zoo, tmp_path, monkeypatch, too_long, note):
    lengths = []
    render = Template.render

    def counting(self, messages, *args, **kwargs):
        lengths.append(len(messages))
        return render(self, messages, *args, **kwargs)

    monkeypatch.setattr(Template, "render", counting)
    short = tiny.chat("green", "lamp")
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [{"messages": short["messages"] * 200}, short])
    data = prepared(zoo, data={"data": path, "too_long": too_long})
    assert f"1 of 2 records are longer than seq_len, and {note}" in warnings_of(data)
    assert 0 < max(lengths) < 40
