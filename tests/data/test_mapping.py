"""data.prompt, data.completion, data.system, data.map and data.train_on_prompts."""

import os
import stat
import subprocess
import sys

import numpy as np
import pytest

from finetune.config.flags import flag_text, flag_value
from finetune.data.checks import skipped_records
from finetune.data.records.forms import as_record
from finetune.data.sources.mapping import RecordMapping
from finetune.errors import UserError
from finetune.io.hub import locate
from tests.data.helpers import prepared
from tests.support import tiny
from tests.support.launch import ROOT
from tests.support.records import ids_and_masks


def samples(data):
    return [
        (ids.tolist(), mask.tolist())
        for part in data.train
        for ids, mask in ids_and_masks(part.samples())
    ]


def turns(record, **templates):
    mapping = RecordMapping(templates=templates)
    messages = as_record(mapping.read(record, mapping.new_read_state()))["messages"]
    return [message["content"] for message in messages]


@pytest.mark.parametrize(
    "template, text",
    [
        ("{First name} is {age}", "Ann is 7"),
        ("{first_name}{tags}{missing}", 'Ann["a", "b"]'),
        ('Reply as {"a": {"b": {age}}}', 'Reply as {"a": {"b": 7}}'),
        ('{{"a": {age}}} and {{age}}', '{"a": 7} and {age}'),
        ("Put it in \\boxed{}: {note}", "Put it in \\boxed{}: {age} stays"),
        ("{age.__class__}{age}", "7"),
        ("{age}{#note}: {note}{/note}{#missing}!{/missing}", "7: {age} stays"),
        ("{^missing}no {#age}{age}{/age}{/missing}{^age}?{/age}.", "no 7."),
        ("{#age}{age} {{#note}}", "7 {#note}"),
    ],
)
def test_a_template_fills_in_columns_and_nothing_else(template, text):
    record = {"First name": "Ann", "age": 7, "tags": ["a", "b"], "note": "{age} stays"}
    assert turns(record, prompt=template, completion="Yes.") == [text, "Yes."]


@pytest.mark.parametrize("text", ["a\nb", "a \\neq b", "a\\\\nb", "[{a}]", "{a}: {b}"])
def test_a_template_survives_being_a_flag(text):
    assert "\n" not in flag_text("data.prompt", text)
    assert flag_value("data.prompt", flag_text("data.prompt", text)) == text


def test_templates_give_the_tokens_of_the_same_chats(zoo, tmp_path):
    (tmp_path / "a.csv").write_text("Title\n\nleft;right;sum\ngreen;lamp;river\nslow;north;stone\n")
    (tmp_path / "b.txt").write_text("green lamp")
    keys = {"system": "quick bread", "prompt": "{left} under {right}", "completion": "{sum} seven"}
    made = prepared(zoo, data={"data": f"{tmp_path}/a.csv,{tmp_path}/b.txt"} | keys)
    system = {"role": "system", "content": "quick bread"}
    chats = [
        {"messages": [system, *tiny.chat(prompt, answer)["messages"]]}
        for prompt, answer in [
            ("green under lamp", "river seven"),
            ("slow under north", "stone seven"),
        ]
    ]
    written = tiny.write_jsonl(tmp_path / "c.jsonl", chats)
    assert samples(made) == samples(prepared(zoo, data={"data": f"{written},{tmp_path}/b.txt"}))


@pytest.mark.parametrize(
    "keys, message",
    [
        ({"prompt": "{questoin}"}, "data.prompt: no record has a field named questoin.* has: que"),
        ({"prompt": "{question}"}, r"unused: context \(1"),
        (
            {
                "system": "a",
                "columns": {"text": "context"},
                "ignore_fields": ["question", "answer"],
            },
            "plain text",
        ),
        ({"map": "nowhere.py:f"}, "nowhere.py does not exist"),
        ({"map": "json"}, "should be file.py:name or module:name"),
        ({"map": "json:nothing"}, "json has no function nothing"),
        ({"map": "json:dumps"}, "line 1: data.map .json:dumps. failed.* returned a str"),
        ({"map": "json:loads"}, "line 1: data.map .json:loads. failed.*TypeError"),
        ({"encoding": "base64"}, "not a text encoding"),
    ],
)
def test_a_mistake_in_them_is_named(zoo, tmp_path, keys, message):
    record = {"question": "green", "context": "slow lamp", "answer": "river"}
    with pytest.raises(UserError, match=message):
        data = prepared(zoo, data={"data": tiny.write_jsonl(tmp_path / "a.jsonl", [record])} | keys)
        data.check(locate(data.config.model_id_or_path), vocab_size=10**6)


def test_a_function_makes_none_one_or_many_and_is_never_stale(zoo, tmp_path):
    (tmp_path / "a.csv").write_text("word,times\ngreen,0\nlamp,1\nriver,2\n")
    (tmp_path / "answer.txt").write_text("north")
    (tmp_path / "prepare.py").write_text(
        "from pathlib import Path\n"
        "def convert(row):\n"
        "    answer = Path(__file__).with_name('answer.txt').read_text()\n"
        "    made = [{'prompt': row['word'], 'completion': answer}] * int(row['times'])\n"
        "    return made[0] if len(made) == 1 else made or None\n"
    )
    keys = {"data": str(tmp_path / "a.csv"), "map": f"{tmp_path}/prepare.py:convert"}
    for answer in ("north", "stone"):
        (tmp_path / "answer.txt").write_text(answer)
        data = prepared(zoo, data=keys)
        chats = [tiny.chat(word, answer) for word in ("lamp", "river", "river")]
        plain = prepared(zoo, data={"data": tiny.write_jsonl(tmp_path / "b.jsonl", chats)})
        assert samples(data) == samples(plain)
    assert data.train[0].column("line").tolist() == [3, 4, 4]
    assert skipped_records(data.sources)["left_out"] == 1


def test_a_column_with_a_section_may_be_missing_and_others_may_not(zoo, tmp_path):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [{"ask": "green", "output": "lamp"}])
    plain = prepared(zoo, data={"data": path, "prompt": "{ask}"})
    optional = prepared(zoo, data={"data": path, "prompt": "{ask}{#hint} {hint}{/hint}"})
    assert samples(optional) == samples(plain)
    with pytest.raises(UserError, match="no record has a field named tip"):
        prepared(zoo, data={"data": path, "prompt": "{ask}{#hint} {tip}{/hint}"})


def test_split_lines_makes_a_record_of_each_line(zoo, tmp_path):
    (tmp_path / "a.txt").write_bytes(b"green lamp\r\n\r\n slow river\r\nstone")
    rows = [{"text": text} for text in ("green lamp", " slow river", "stone")]
    as_records = prepared(zoo, data={"data": tiny.write_jsonl(tmp_path / "a.jsonl", rows)})
    as_lines = prepared(zoo, data={"data": str(tmp_path / "a.txt"), "split_lines": True})
    assert samples(as_lines) == samples(as_records)
    assert as_lines.train[0].column("line").tolist() == [1, 3, 4]


def test_train_on_prompts_makes_every_token_a_target_once(zoo, tmp_path):
    chat = {"messages": tiny.chat("green", "lamp")["messages"] * 3}
    keys = {"data": tiny.write_jsonl(tmp_path / "a.jsonl", [chat])}
    ((ids, _),) = samples(prepared(zoo, data=keys))
    everything = keys | {"train_on_prompts": True}
    assert samples(prepared(zoo, data=everything)) == [(ids, [False] + [True] * (len(ids) - 1))]

    # This template rewrites earlier turns, so each answer has a sample of its own.
    rewritten = samples(prepared(zoo, data=everything, chat_template=None, model=zoo.mistral()[0]))
    targets = [tuple(ids[: n + 1]) for ids, mask in rewritten for n in np.flatnonzero(mask)]
    assert sorted(targets) == sorted(
        {tuple(ids[: n + 1]) for ids, _ in rewritten for n in range(1, len(ids))}
    )
    with pytest.raises(UserError, match="train_on_prompts does not go with objective.kind: dpo"):
        prepared(zoo, data=everything, objective={"kind": "dpo"})


@pytest.mark.parametrize("prompts, answers", [(40, 5), (4, 25), (2, 10)])
@pytest.mark.parametrize("train_on_prompts", [False, True])
def test_no_held_out_prompt_is_trained_on(zoo, tmp_path, prompts, answers, train_on_prompts):
    rows = [
        {"prompt": "green " * (prompt + 1), "completion": "lamp " * (answer + 1)}
        for prompt in range(prompts)
        for answer in range(answers)
    ]
    keys = {"data": tiny.write_jsonl(tmp_path / "a.jsonl", rows), "eval_fraction": 0.1}
    data = prepared(zoo, data=keys | {"train_on_prompts": train_on_prompts}, seq_len=512)
    trained, held_out = (
        {rows[record]["prompt"] for record in parts[0].column("record")}
        for parts in (data.train, data.evaluation)
    )
    assert not trained & held_out and len(held_out) == max(prompts // 10, 1)


def test_a_prompt_is_held_out_of_every_weighted_source(zoo, tmp_path):
    paths = []
    for answer in ("lamp", "river"):
        chats = [tiny.chat("green " * (number + 1), answer) for number in range(30)]
        paths.append(tiny.write_jsonl(tmp_path / f"{answer}.jsonl", chats))
    keys = {"data": f"{paths[0]}:3,{paths[1]}", "eval_fraction": 0.2}
    data = prepared(zoo, data=keys, num_epochs=1)
    trained, held_out = (
        {record for part in parts for record in part.column("record")}
        for parts in (data.train, data.evaluation)
    )
    assert len(held_out) >= 6 and not trained & held_out


def test_the_cache_is_private_and_keeps_to_its_size(zoo, tmp_path, monkeypatch):
    folder = tmp_path / "cache" / "data"
    folder.mkdir(0o755, parents=True)
    monkeypatch.setenv("SHARDTUNE_CACHE", str(folder.parent))
    for age, name in enumerate(["newer", "older"]):
        (folder / name).mkdir()
        (folder / name / "tokens.bin").write_bytes(bytes(10**6))
        os.utime(folder / name, (1000 - age, 1000 - age))

    def entry_of(count):
        path = tiny.write_jsonl(tmp_path / f"{count}.jsonl", tiny.chats(count))
        return prepared(zoo, data={"data": path}).sources[0][1].folder

    monkeypatch.setenv("SHARDTUNE_CACHE_GB", "0.0015")
    first = entry_of(3)
    assert (folder / "newer").exists() and not (folder / "older").exists()
    for path in (folder, first, *first.iterdir()):
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077, path

    # Another process prunes all that it can, which is nothing that this one uses.
    monkeypatch.setenv("SHARDTUNE_CACHE_GB", "0")
    prune = "from finetune.io.cache_folder import prune; prune()"
    subprocess.run([sys.executable, "-c", prune], cwd=ROOT, check=True)
    assert first.exists() and not (folder / "newer").exists()
