"""Records as prompts, for the objectives that sample their own answers."""

import json
import re

import pytest

from finetune.data.dataset import Dataset
from finetune.data.diagnostics import statistics
from finetune.errors import BadData
from tests.support.conversations import TOOLS, call, said
from tests.support.prompts import config_for, items_in, qwen
from tests.support.tiny import write_jsonl

MATCH = {"rewards": "exact_match"}
FUNCTION = {"rewards": "rewards.py:score"}
TEACHER = {"on_policy": True, "teacher": "any"}
ASKED = [said("user", "How cold?")]
SHOTS = [said("user", "How warm?"), said("assistant", "Nine"), *ASKED]
LOOKING = [
    said("assistant", "", tool_calls=[call("abcdefgh1", {"city": "Oslo"})]),
    said("tool", "4", tool_call_id="abcdefgh1"),
]
ANSWERED = [said("assistant", "4")]
NEW = {"completion": "Mine", "reasoning": "", "tool_calls": [], "finish_reason": "stop"}


def generated(record, **more):
    return record | NEW | more | {"fields_before_generation": " ".join(record)}


def prepared(tmp_path, content, objective, data=None, name="a.jsonl", **keys):
    if not isinstance(content, str):
        records = content if isinstance(content, list) else [content]
        content = "".join(json.dumps(record) + "\n" for record in records)
    (tmp_path / name).write_text(content)
    return Dataset.prepare(config_for(tmp_path / name, objective, data, **keys), qwen())


def read(parts):
    """Returns the texts of each prompt, and its reference or None."""
    found = []
    for item in items_in(parts):
        *asked, answer = item.content.messages
        found.append(([each.content for each in asked], answer.content if answer.trained else None))
    return found


@pytest.mark.parametrize("objective", [MATCH, FUNCTION, TEACHER])
@pytest.mark.parametrize(
    "record",
    [
        {"question": "How cold?", "answer": 4},
        {"question": "How cold?", "answer": 4.0},
        {"problem": "How cold?", "solution": "It is 2 + 2.", "answer": "4"},
        {"prompt": "How cold?", "reasoning": "It is 2 + 2.", "completion": "4"},
        {"prompt": ASKED, "solution": "4"},
        {"prompt": ASKED, "ground_truth": "4"},
        {"prompt": ASKED, "completion": LOOKING + ANSWERED, "tools": []},
        {"messages": ASKED, "answer": "4"},
        {"messages": ASKED + ANSWERED},
        {"messages": [*ASKED, said("assistant", "It is 2 + 2."), *ANSWERED]},
        {"messages": [*ASKED, said("assistant", "It is 2 + 2.")], "answer": "4"},
        generated({"question": "How cold?", "answer": "4"}),
        generated({"prompt": "How cold?", "reference": "4"}),
        generated({"messages": ASKED + ANSWERED}, generated_from={"messages": ASKED}),
        generated({"q": "cold"}, generated_from={"prompt": ASKED}, completion="4"),
    ],
)
@pytest.mark.quick_every(2)
def test_the_answer_is_the_reference_and_no_part_of_the_prompt(tmp_path, record, objective):
    assert read(prepared(tmp_path, record, objective).train) == [(["How cold?"], "4")]


@pytest.mark.parametrize(
    "name, content, data",
    [
        ("a.jsonl", {"prompt": "How cold?"}, {}),
        ("a.jsonl", {"text": "How cold?"}, {}),
        ("a.jsonl", {"messages": ASKED}, {}),
        ("a.jsonl", {"prompt": "How cold?", "answer": ["4", "four"]}, {}),
        ("a.jsonl", generated({"prompt": "How cold?"}, finish_reason="length"), {}),
        ("a.csv", "question\nHow cold?\n", {}),
        ("a.txt", "\nHow cold?\n\n", {"split_lines": True}),
    ],
)
def test_only_a_built_in_reward_needs_an_answer(tmp_path, name, content, data):
    assert read(prepared(tmp_path, content, FUNCTION, data, name).train) == [(["How cold?"], None)]
    with pytest.raises(BadData, match="no answer for a built-in reward|is a list of texts"):
        prepared(tmp_path, content, MATCH, data, name)


@pytest.mark.parametrize(
    "answer, text", [(0, "0"), (False, "false"), ([1, 2], "[1, 2]"), ({"x": 1}, '{"x": 1}')]
)
def test_an_answer_that_is_no_text_is_compared_as_json(tmp_path, answer, text):
    data = prepared(tmp_path, {"messages": SHOTS, "answer": answer}, MATCH)
    assert read(data.train) == [(["How warm?", "Nine", "How cold?"], text)]


def test_a_tools_result_is_context_only_if_the_model_cannot_get_it(tmp_path):
    record = {"messages": ASKED + LOOKING + ANSWERED, "tools": TOOLS}
    assert read(prepared(tmp_path, record, MATCH).train) == [(["How cold?", "", "4"], "4")]
    with_tools = MATCH | {"tools": "tools.py:weather"}
    assert read(prepared(tmp_path, record, with_tools).train) == [(["How cold?"], "4")]
    (item,) = items_in(prepared(tmp_path, record, {"rewards": "tool_call_accuracy"}).train)
    assert [len(message.calls) for message in item.content.messages] == [0, 1]


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.jsonl", {"prompt": ASKED + ANSWERED, "answer": "4"}, "ends with an assistant's"),
        ("a.jsonl", {"prompt": "How cold?", "image": "a.png"}, "it has an image, but"),
        ("a.jsonl", {"question": "How cold?", "passage": "It snows."}, "To put passage in the"),
        ("a.jsonl", {"prompt": "How cold?", "weight": 70}, "weight should be 0 or 1"),
        ("a.txt", "How cold?\nHow warm?\n", "--data.split_lines true"),
    ],
)
def test_what_would_be_lost_from_a_prompt_stops_the_run(tmp_path, name, content, message):
    with pytest.raises(BadData, match=re.escape(message)):
        prepared(tmp_path, content, FUNCTION, name=name)


@pytest.mark.parametrize(
    "one, other", [("response", "solution"), ("response", "label"), ("solution", "final_answer")]
)
def test_a_built_in_reward_never_guesses_between_two_answers(tmp_path, one, other):
    record = {"prompt": "How cold?", one: "It is 3.", other: "4"}
    with pytest.raises(BadData, match=f"--data.columns.completion {other}"):
        prepared(tmp_path, record, MATCH)
    data = {"columns": {"completion": other}, "ignore_fields": [one]}
    assert read(prepared(tmp_path, record, MATCH, data).train) == [(["How cold?"], "4")]


def test_an_environments_rows_that_differ_only_in_their_ids_are_held_out_together(tmp_path):
    records = [{"id": number, "prompt": "Play.", "seed": number % 20} for number in range(100)]
    data = prepared(tmp_path, records, {"environment": "game.py:Game"}, {"eval_fraction": 0.2})
    trained, held_out = (
        {item.fields["seed"] for item in items_in(parts)} for parts in (data.train, data.evaluation)
    )
    assert len(held_out) == 4 and trained.isdisjoint(held_out)


def test_no_suggestion_puts_the_reference_in_the_prompt(tmp_path):
    record = {"Frage": "Wie kalt ist es?", "Ort": "In der Stadt Oslo.", "ground_truth": "Vier Grad"}
    with pytest.raises(BadData, match=r"Ort: \{Ort\}") as raised:
        prepared(tmp_path, record, FUNCTION)
    assert not re.search(r"\{ground_truth\}|prompt ground_truth", str(raised.value))


def test_templates_a_function_and_masks_choose_and_make_the_prompts(tmp_path):
    (tmp_path / "mapping.py").write_text(
        "def doubled(row):\n    return row | {'solution': 2 * row['n']} if row['n'] else None"
    )
    records = [{"n": n, "ok": n != 1, "weight": int(n != 2), "hint": "Add it."} for n in range(4)]
    keys = {"prompt": "Double {n}.", "system": "Be brief.", "columns": {"keep": "ok"}}
    data = prepared(tmp_path, records, FUNCTION, keys | {"map": f"{tmp_path}/mapping.py:doubled"})
    assert read(data.train) == [(["Be brief.", "Double 3."], "6")]
    assert items_in(data.train)[0].fields == records[3] | {"solution": 6}
    assert statistics(data, 1)["fields_for_functions"] == {"hint": 1}


def test_a_prompt_that_is_too_long_is_never_cut(tmp_path):
    records = [{"prompt": "How cold?", "answer": "4 " * 200}, {"prompt": "a " * 200, "answer": "4"}]
    data = prepared(tmp_path, records, MATCH, {"too_long": "skip"}, seq_len=200)
    assert [asked for asked, _ in read(data.train)] == [["How cold?"]]


def test_equal_prompts_are_held_out_together_across_sources(tmp_path):
    records = [{"id": n, "question": f"Add {n % 20}.", "answer": n} for n in range(60)]
    chats = [{"prompt": [said("user", f"Add {n}.")], "solution": "x"} for n in range(20)]
    files = [write_jsonl(tmp_path / "a.jsonl", records), write_jsonl(tmp_path / "b.jsonl", chats)]
    data = Dataset.prepare(config_for(",".join(files), MATCH, {"eval_fraction": 0.2}), qwen())
    trained, held_out = ({text for (text,), _ in read(p)} for p in (data.train, data.evaluation))
    assert (len(trained), len(held_out)) == (16, 4)


def test_a_prompt_that_an_evaluation_file_shares_is_reported(tmp_path):
    records = [{"id": n, "question": f"Add {n}.", "answer": n} for n in range(4)]
    shared = write_jsonl(tmp_path / "eval.jsonl", [records[0] | {"id": 9}])
    data = prepared(tmp_path, records, MATCH, {"eval_instruct_data": shared})
    assert read(data.evaluation) == [(["Add 0."], "0")]
    assert any(
        "1 evaluation records have a prompt" in warning
        for warning in statistics(data, 1)["warnings"]
    )
