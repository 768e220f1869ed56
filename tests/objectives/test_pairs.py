"""Preference pairs as people have them."""

import csv
import json
from importlib.resources import files

import pytest

from finetune.config.parsing import config_from
from finetune.data.dataset import Dataset
from finetune.data.diagnostics import statistics
from finetune.data.encoding import CHOSEN, REJECTED
from finetune.data.fields import ReadState
from finetune.data.inspection import show_samples
from finetune.data.records.forms import read_record
from finetune.data.records.preferences import is_preference
from finetune.errors import UserError
from finetune.io.hub import locate
from finetune.tokenizer.conversation import RecordError
from finetune.tokenizer.opening import codec_for
from tests.data.helpers import prepared, share_gpt, warnings_of
from tests.support import tiny
from tests.support.records import ids_and_masks
from tests.tokenizer.flags import pasted

QWEN3 = str(files("trl") / "chat_templates/qwen3.jinja")


def said(role, content, **more):
    return {"role": role, "content": content, **more}


ASKED = [said("user", "green lamp"), said("assistant", "north"), said("user", "slow river")]
GOOD, BAD = said("assistant", "a stone"), said("assistant", "a window, and music")
HH = "\n\nHuman: green lamp\n\nAssistant: north\n\nHuman: slow river\n\nAssistant:"
FORMS = {
    "explicit": {"prompt": ASKED, "chosen": [GOOD], "rejected": [BAD]},
    "implicit": {"chosen": [*ASKED, GOOD], "rejected": [*ASKED, BAD]},
    "repeated": {
        "prompt": "green lamp",
        "chosen": [*ASKED, GOOD],
        "rejected": [*ASKED, BAD],
        "messages": [*ASKED, GOOD],
    },
    "text answers": {"Messages": ASKED, "Chosen": "a stone", "Rejected": "a window, and music"},
    "sharegpt": {
        "conversations": share_gpt(
            ("human", "green lamp"), ("gpt", "north"), ("human", "slow river")
        ),
        "chosen": {"from": "gpt", "value": "a stone"},
        "rejected": {"from": "gpt", "value": "a window, and music"},
    },
    "alpaca": {
        "instruction": "slow river",
        "input": "",
        "history": [["green lamp", "north"]],
        "chosen": "a stone",
        "rejected": "a window, and music",
    },
    "openai": {
        "input": {"messages": ASKED, "tools": [], "parallel_tool_calls": True},
        "preferred_output": [GOOD],
        "non_preferred_output": [BAD],
    },
    "side columns": {"chosen_messages": [*ASKED, GOOD], "rejected_messages": [*ASKED, BAD]},
    "named answers": {"prompt": ASKED, "answer_chosen": [GOOD], "answer_rejected": [BAD]},
    "a rejected response": {"messages": [*ASKED, GOOD], "rejected_response": BAD["content"]},
    "rejected messages": {"messages": [*ASKED, GOOD], "rejected_messages": [*ASKED, BAD]},
    "a response and a rejected one": {
        "query": "slow river",
        "history": [["green lamp", "north"]],
        "response": GOOD["content"],
        "rejected_response": BAD["content"],
    },
    "records": {"chosen": {"messages": [*ASKED, GOOD]}, "rejected": {"messages": [*ASKED, BAD]}},
    "records as text": {
        "chosen": json.dumps({"messages": [*ASKED, GOOD]}),
        "rejected": json.dumps({"messages": [*ASKED, BAD]}),
    },
    "hh": {"chosen": f"{HH} a stone", "rejected": f"{HH} a window, and music"},
    "hh with a prompt": {"prompt": HH, "chosen": " a stone", "rejected": " a window, and music"},
}
NO_ONE_SIDE = ("hh", "openai", "records")  # data.columns can't name their better conversation


def read(zoo, tmp_path, records, strict=True, data=None, **changes):
    path = tiny.write_jsonl(tmp_path / "pairs.jsonl", records)
    data = {"instruct_data": path} | (data or {})
    return prepared(zoo, strict, data=data, objective__kind="dpo", **changes)


def sides_of(data):
    """Each sample's side, whole text and trained text."""
    (part,) = data.train
    decode = tiny.tokenizer().decode
    return [
        (side, decode(ids), decode(ids[is_target]))
        for side, (ids, is_target) in zip(
            part.column("side"), ids_and_masks(part.samples()), strict=True
        )
    ]


def rendered(messages):
    return tiny.tokenizer().apply_chat_template(messages, tokenize=False).removesuffix("\n")


WANTED = [
    (CHOSEN, rendered([*ASKED, GOOD]), "a stone<|im_end|>"),
    (REJECTED, rendered([*ASKED, BAD]), "a window, and music<|im_end|>"),
]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_templates_text_and_trains_only_the_answers(zoo, tmp_path, form):
    data = read(zoo, tmp_path, [FORMS[form]])
    assert sides_of(data) == WANTED and "not used" not in warnings_of(data)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_is_recognised_and_is_a_bad_record_for_supervised_tuning(form):
    assert is_preference(FORMS[form], {})
    with pytest.raises(RecordError, match="preference data.*--objective.kind dpo"):
        read_record(FORMS[form], ReadState())


@pytest.mark.parametrize("form", [name for name in FORMS if name.split()[0] not in NO_ONE_SIDE])
def test_the_flags_for_the_better_side_alone_work_when_pasted(form):
    with pytest.raises(RecordError) as raised:
        read_record(FORMS[form], ReadState(ignored=frozenset({"id"})))
    flags = pasted(str(raised.value).partition("To train on both")[0])
    columns = {key.rpartition(".")[2]: name for key, name in flags.items() if "columns" in key}
    account = ReadState(columns, frozenset(map(str.lower, flags["data.ignore_fields"])))
    item = read_record(FORMS[form], account)
    assert "id" in account.ignored
    assert item.messages[-1].content == "a stone" and len(item.messages) == 4


def test_a_verdict_or_a_named_answer_makes_no_pair():
    record = {"prompt": "a", "completion": "b"}
    assert not is_preference(record | {"rejected": "too short"}, {})
    assert not is_preference(record | {"chosen": True, "rejected": False}, {})
    assert not is_preference(FORMS["explicit"], {"completion": "chosen"})
    assert not is_preference(FORMS["side columns"], {"messages": "chosen_messages"})
    assert not is_preference([GOOD], {})
    assert is_preference({"good": "a", "bad": "b"}, {"chosen": "good", "rejected": "bad"})


@pytest.mark.parametrize("names", [("prompt", "chosen", "rejected"), ("Ask", "good one", "bad")])
def test_tables(zoo, tmp_path, names):
    with open(tmp_path / "pairs.csv", "w", newline="", encoding="utf-8-sig") as file:
        row = [json.dumps(ASKED), GOOD["content"], BAD["content"], "7"]
        csv.writer(file).writerows([[*names, "response"], row])
    columns = dict(zip(("prompt", "chosen", "rejected"), names, strict=True))
    source = {"instruct_data": str(tmp_path / "pairs.csv"), "columns": columns}
    data = prepared(zoo, data=source, objective__kind="dpo")
    assert sides_of(data) == WANTED and statistics(data, 1)["unused_fields"] == {"response": 1}


def test_texts_without_a_prompt_are_trained_from_where_they_differ(zoo, tmp_path):
    data = read(zoo, tmp_path, [{"chosen": "a green lamp", "rejected": "a green stone river"}])
    assert sides_of(data) == [
        (CHOSEN, "a green lamp<|im_end|>", " lamp<|im_end|>"),
        (REJECTED, "a green stone river<|im_end|>", " stone river<|im_end|>"),
    ]
    assert "have no prompt" in warnings_of(data)


def test_tools_and_reasoning_in_answers_of_several_turns(zoo, tmp_path, capsys):
    call = {"type": "function", "function": {"name": "find", "arguments": {"what": "lamp"}}}
    chosen = [
        said("assistant", "", tool_calls=[call], reasoning_content="must look"),
        said("tool", "north"),
        said("assistant", "It is north."),
        said("user", "sure?"),
        said("assistant", "Yes."),
    ]
    tools = [{"name": "find", "description": "finds", "parameters": {}}]
    record = {"prompt": ASKED, "chosen": chosen, "rejected": [BAD], "tools": tools}
    config = read(zoo, tmp_path, [record], strict=False, chat_template=QWEN3, seq_len=1500).config
    codec = codec_for(config, locate(str(zoo.hf())))
    data = Dataset.prepare(config, codec)
    sides = sides_of(data)
    trained = "".join(text for side, _, text in sides if side == CHOSEN)
    assert [side for side, _, _ in sides].count(CHOSEN) > 1  # the template rewrites a thought
    assert all(part in trained for part in ("must look", '"what": "lamp"', "It is north.", "Yes."))
    assert "sure?" not in trained and all("finds" in text for _, text, _ in sides)
    show_samples(data, codec, 1)
    shown = capsys.readouterr().out
    assert "line 1, chosen" in shown and "line 1, rejected" in shown and "music<|im_end|>⟧" in shown


@pytest.mark.parametrize(
    "record, cause",
    [
        ({"prompt": "a", "chosen": "b", "rejected": "b"}, "are the same"),
        ({"chosen": "a b", "rejected": "a b"}, "are the same"),
        ({"prompt": "a", "chosen": "b", "rejected": " "}, "rejected is missing or empty"),
        ({"prompt": "a", "rejected": "b"}, "chosen is missing"),
        ({"prompt": "a", "completion": "b"}, "no chosen and rejected answers"),
        ({"prompt": "", "chosen": "a b", "rejected": "a c"}, "the prompt is empty"),
        ({"ticket": "a", "chosen": "b", "rejected": "c"}, "there is no prompt"),
        ({"chosen": [ASKED[0], GOOD], "rejected": [ASKED[2], BAD]}, "needs the same prompt"),
        (
            {
                "chosen": {"messages": [*ASKED, GOOD], "tools": [{"name": "find"}]},
                "rejected": {"messages": [*ASKED, BAD]},
            },
            "differ in their tools",
        ),
        ({"chosen": ASKED[:2], "rejected": [*ASKED, BAD]}, "only continues the other"),
        ({"prompt": "a", "chosen": [GOOD | {"weight": 0}], "rejected": [BAD]}, "one side has no"),
        (
            {"prompt": "a", "chosen": "lamp " * 99 + "a", "rejected": "lamp " * 99},
            "cut to a seq_len",
        ),
        ({"prompt": "lamp " * 99, "chosen": "a", "rejected": "b"}, "cut to a seq_len of 96"),
    ],
)
def test_bad_pairs_are_named_with_their_line(zoo, tmp_path, record, cause):
    cutting = {"too_long": "truncate"}
    with pytest.raises(UserError, match=f"(?s)pairs.jsonl, line 2: .*{cause}"):
        read(zoo, tmp_path, [FORMS["explicit"], record], data=cutting)
    kept = read(zoo, tmp_path, [FORMS["explicit"], record], data=cutting | {"on_error": "skip"})
    assert sides_of(kept) == WANTED


def test_pairs_of_one_prompt_are_held_out_together(zoo, tmp_path):
    records = [
        {"prompt": f"lamp {n // 3}", "chosen": f"a {n}", "rejected": f"b {n}"} for n in range(60)
    ]
    data = read(zoo, tmp_path, records, data={"eval_fraction": 0.2})
    held_out = data.evaluation[0].column("record")
    assert len(held_out) == 24 and len(set(held_out // 3)) == 4


@pytest.mark.parametrize(
    "changes, message",
    [
        (dict(objective__beta=0.3), "objective.beta has no effect with objective.kind: sft"),
        (dict(objective={"kind": "dpo", "margin": 1}), "Remove it, or choose simpo"),
        (dict(objective={"kind": "orpo", "label_smoothing": 0.1}), "choose dpo or simpo"),
        (dict(objective={"kind": "dpo", "label_smoothing": 0.5}), "label_smoothing"),
        (dict(objective__kind="distill"), "needs objective.teacher"),
        (dict(data__columns={"chosen": "a"}), "data.columns.chosen is not read"),
    ],
)
def test_keys_that_would_have_no_effect_are_refused(zoo, changes, message):
    with pytest.raises(UserError, match=message):
        config_from(zoo.config("run", **changes))
