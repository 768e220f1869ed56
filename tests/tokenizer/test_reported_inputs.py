"""Model-written inputs, after public bug reports, each with the text that must be trained."""

import json
from collections import Counter

import pytest

from finetune.data.fields import ReadState
from finetune.data.records.forms import read_record
from finetune.data.records.preferences import is_preference, read_preference
from tests.support.conversations import byte_codec, template_text
from tests.support.launch import ROOT

INPUTS = ROOT / "tests/data/inputs/models"
CASES = json.loads((INPUTS / "expected.json").read_text())


@pytest.mark.parametrize("name", CASES)
def test_an_input_gives_its_right_targets(name):
    case = CASES[name]
    codec = byte_codec(template_text(case["template"]), case.get("kwargs"))
    record = json.loads((INPUTS / f"{name}.jsonl").read_text())
    account, notes = ReadState(), Counter()
    if is_preference(record, {}):
        sides = read_preference(record, account).conversations
        items = dict(zip(("chosen", "rejected"), sides, strict=True))
    else:
        items = {"trained": read_record(record, account)}
    assert items.keys() >= case.keys() & {"chosen", "rejected", "trained"}

    for side, item in items.items():
        samples = codec.samples(item, notes)
        trained = "|".join(codec.decode(s.tokens[a:b]) for s in samples for a, b in s.spans)
        whole = codec.decode(samples[-1].tokens)
        assert all(trained.count(text) == 1 for text in case.get(side, [])), trained
        assert not any(text in trained for text in case.get("untrained", []))
        assert not any(text in whole for text in case.get("absent", []))
        places = [whole.index(text) for text in case.get("order", [])]
        assert places == sorted(places)
    assert account.unused <= {"id"} and not account.notes and not notes
