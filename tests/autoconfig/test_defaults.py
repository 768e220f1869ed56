"""A hand-written config gets `init`'s rules, and a run remembers how it read its data."""

import json
import random
import shutil
from pathlib import Path

import pytest
import yaml

from finetune import api, train
from finetune.checkpoint.history import read_rows
from finetune.config.parsing import config_from, load_config
from finetune.errors import BadData, UserError
from tests.data.helpers import offered
from tests.support import tiny
from utils import evaluate, generate, validate_data


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def facts(run_dir):
    return json.loads(Path(run_dir, "run.json").read_text())


def validated(keys, capsys, *flags):
    Path("by_hand.yaml").write_text(yaml.safe_dump(keys))
    capsys.readouterr()
    validate_data.main(["--train_yaml", "by_hand.yaml", "--json", *flags])
    return json.loads(capsys.readouterr().out)


def test_keys_that_are_left_out_get_the_values_of_init_and_keep_them(zoo):
    data = {
        "data": tiny.write_jsonl(Path("a.jsonl"), tiny.chats(12)),
        "eval_instruct_data": zoo.eval,
    }
    keys = {"model_id_or_path": str(zoo.hf()), "run_dir": "run", "data": data}
    run = api.train(keys)
    ours = config_from(facts("run")["config"])
    given = {"data.eval_instruct_data": zoo.eval}
    theirs = load_config(api.init(zoo.hf(), "a.jsonl", **given))
    assert (ours.optim.lr, ours.records_per_step, ours.num_epochs, ours.seq_len) == (
        theirs.optim.lr,
        theirs.records_per_step,
        theirs.num_epochs,
        theirs.seq_len,
    )
    assert len(run.history["train"]) == 30 and len(run.history["eval"]) == 2
    assert facts("run")["identity"]["training data"][0].endswith("shuffled")
    assert api.plan(keys).fits

    # As if an earlier rule had chosen otherwise.
    stored = facts("run")
    stored["config"]["optim"]["lr"] = stored["identity"]["optim.lr"] = 1e-4
    Path("run/run.json").write_text(json.dumps(stored))
    api.train(keys, num_epochs=11)
    assert facts("run")["config"]["optim"]["lr"] == 1e-4 and facts("run")["last_step"] == 33


def test_keys_that_are_set_keep_their_meaning(zoo, capsys):
    path = tiny.write_jsonl(Path("a.jsonl"), tiny.chats(2000))
    keys = {"model_id_or_path": str(zoo.hf()), "run_dir": "run", "data": {"instruct_data": path}}
    result = validated(keys | {"seq_len": 96}, capsys)
    assert result["records_per_step"] is None and result["sources"][0]["epochs"] == 1
    assert result["steps"] > 200
    assert validated(keys | {"max_steps": 7}, capsys)["steps"] == 7


def test_an_unset_seq_len_holds_a_sample_that_has_few_characters(zoo, capsys):
    rng = random.Random(0)
    wordy = [tiny.chat("window " * 40, tiny.sentence(rng, 2, 4)) for _ in range(250)]
    path = tiny.write_jsonl(Path("a.jsonl"), [*wordy, tiny.chat("?" * 270, "lamp")])
    keys = {"model_id_or_path": str(zoo.hf()), "run_dir": "run", "data": {"instruct_data": path}}
    result = validated(keys, capsys)
    longest = result["sources"][0]["longest"]
    assert result["ok"] and result["sources"][0]["records"] == 251 and longest > 256
    assert load_config(api.init(zoo.hf(), path)).seq_len >= longest

    result = validated(keys | {"seq_len": 128}, capsys)
    assert not result["ok"] and "line 251" in result["error"]["message"]
    counts = []
    for flags in offered(result["error"]["message"]):
        result = validated(keys | {"seq_len": 128}, capsys, *flags)
        assert result["ok"]
        counts.append(result["skipped_records"]["too_long"])
    assert counts == [0, 1, 1]  # cut, it would have no answer left

    short = keys | {"model_id_or_path": str(zoo.hf(max_position_embeddings=128))}
    with pytest.raises(BadData, match="The model's context has 128"):
        api.train(short)


@pytest.mark.parametrize(
    "keys, answer",
    [
        ({"optimizer": "adamw_8bit"}, "one optimizer, AdamW"),
        ({"optim": {"name": "sgd"}}, "one optimizer, AdamW"),
        ({"optim": "paged_adamw_32bit"}, "one optimizer, AdamW"),
        ({"optim": {"momentum": 0.9}}, "one optimizer, AdamW"),
        ({"load_in_4bit": True}, "quantize: nf4"),
        ({"gradient_accumulation_steps": 4}, "records_per_step"),
        ({"lora": {"bias": "all"}}, "The keys under lora are: enable, rank"),
        ({"max_step": 3}, "Did you mean max_steps"),
    ],
)
def test_a_setting_that_we_lack_is_answered_with_what_we_have(keys, answer):
    with pytest.raises(UserError, match=answer):
        config_from({"model_id_or_path": "m", "run_dir": "r", "data": {"data": "a"}} | keys)


def test_evaluate_and_generate_read_new_files_as_the_run_did(zoo, capsys):
    rng = random.Random(0)
    rows = [f"{tiny.sentence(rng, 2, 4)},{tiny.sentence(rng, 2, 4)},lamp\n" for _ in range(24)]
    Path("a.csv").write_text("left,right,sum\n" + "".join(rows))
    templates = ["--data.system", "quick bread", "--data.prompt", "{left}\\nunder {right}"]
    command = ["--model", str(zoo.hf()), "--data", "a.csv", "--sample_max_tokens", "2"]
    train.main([*command, *templates, "--data.completion", "{sum}", "--max_steps", "2"])
    assert "\nunder " in read_rows(Path("runs/a"), "samples")[0]["prompt"]
    assert train.main(command) == 0

    long = "green " * 150  # which is past the run's seq_len
    Path("new.csv").write_text(f"right,left,sum\nnorth,slow,river\nstone,{long},lamp\n")
    system = {"role": "system", "content": "quick bread"}
    pairs = [("slow\nunder north", "river"), (f"{long}\nunder stone", "lamp")]
    chats = [{"messages": [system, *tiny.chat(*pair)["messages"]]} for pair in pairs]
    unset = {"data.prompt": None, "data.system": None, "data.completion": None}
    ours, written = (
        api.evaluate("runs/a", data, max_tokens=2, **keys)
        for data, keys in (("new.csv", {}), (chats, unset))
    )
    assert ours["models"][1]["loss"] == written["models"][1]["loss"]
    assert len(Path(ours["answers"]).read_text().splitlines()) == 2

    Path("asked.csv").write_text("right,left\nnorth,slow\n")
    sampled = {"temperature": 1.0, "max_tokens": 8}
    answer = api.generate("runs/a", input="asked.csv", output="1.jsonl", **sampled)
    assert answer == api.generate("runs/a", pairs[0][0], **sampled)
    assert answer == api.generate("runs/a", input=chats[:1], output="2.jsonl", **sampled, **unset)

    Path("other.csv").write_text("question,answer\nnorth,slow\n")
    with pytest.raises(BadData, match="data.system|data.prompt: no record has a field named left"):
        api.evaluate("runs/a", "other.csv")
    Path("more.csv").write_text("right,left,sum,aside\nnorth,slow,lamp,seven windows\n")
    for main, arguments in (
        (evaluate.main, ["--data", "more.csv", "--loss_only"]),
        (generate.main, ["--input", "more.csv", "--max_tokens", "1", "--output", "3.jsonl"]),
    ):
        with pytest.raises(BadData, match="unused: aside") as stop:
            main(["--checkpoint", "runs/a", *arguments])
        for flags in offered(stop.value):
            Path("3.jsonl").unlink(missing_ok=True)
            main(["--checkpoint", "runs/a", *arguments, *flags])


FUNCTION = """
open("ran", "w").close()
def convert(row):
    return {"prompt": row["a"], "completion": %r}
"""


def test_a_function_runs_only_for_its_own_user_and_an_edit_is_noticed(zoo):
    Path("a.csv").write_text("a\n" + "".join(f"{'green ' * n}lamp\n" for n in range(22)))
    Path("prepare.py").write_text(FUNCTION % "river")
    command = ["--model", str(zoo.hf()), "--data", "a.csv", "--held_out_samples", "0"]
    train.main([*command, "--data.map", "prepare.py:convert", "--max_steps", "1"])
    assert train.main(command) == 0
    loss = api.evaluate("runs/a", loss_only=True)["models"][1]["loss"]
    api.generate("runs/a", input="a.csv", output="out.jsonl", max_tokens=1)
    row = json.loads(Path("out.jsonl").read_text().splitlines()[0])
    origin = json.loads(row.pop("generated_from"))
    assert origin == {"prompt": [{"role": "user", "content": "lamp"}]}
    added = {"completion", "reasoning", "tool_calls", "finish_reason", "fields_before_generation"}
    assert row.keys() == {"a", *added}

    shutil.copytree("runs/a", "theirs")
    config = Path("theirs/config.yaml")
    config.write_text(config.read_text().replace("runs/a", "theirs"))
    Path("ran").unlink()
    for attempt in (
        lambda: api.evaluate("theirs", "a.csv"),
        lambda: api.generate("theirs", input="a.csv", output="other.jsonl"),
        lambda: train.main([*command, "--run_dir", "theirs"]),
        lambda: api.evaluate("theirs"),
    ):
        with pytest.raises(UserError, match="If you trust that function, add: --data.map"):
            attempt()
    assert not Path("ran").exists()
    trusted = api.evaluate("theirs", loss_only=True, **{"data.map": "prepare.py:convert"})
    assert trusted["models"][1]["loss"] == loss

    Path("prepare.py").write_text(FUNCTION % "stone")
    with pytest.raises(UserError, match="has been edited"):
        api.evaluate("runs/a", "a.csv")
    with pytest.raises(UserError, match="training data was"):
        train.main(["runs/a/config.yaml"])


def test_generate_keeps_each_row_with_its_own_answer_under_a_function(zoo, caplog):
    rows = [{"a": word} for word in ("green", "", "lamp", "river")]
    Path("one-line.json").write_text(json.dumps(rows))

    def convert(row):
        return {"prompt": row["a"]} if row["a"] else None

    keys = {"input": "one-line.json", "output": "out.jsonl", "data.map": convert}
    api.generate(model=zoo.hf(), max_tokens=1, **keys)
    written = map(json.loads, Path("out.jsonl").read_text().splitlines())
    assert [row["a"] for row in written] == ["green", "lamp", "river"]
    assert "data.map leaves out 1 record(s)" in caplog.text


def test_generate_keeps_a_column_that_the_answers_template_quotes(zoo):
    Path("a.csv").write_text("question,answer\n" + "green,lamp\nslow,north\n" * 3)
    keys = {"data.completion": "{question} under {answer}", "max_steps": 1}
    api.train(model=zoo.hf(), data="a.csv", run_dir="run", **keys)
    sampled = {"temperature": 1.0, "max_tokens": 8}
    answers = api.generate("run", input=[{"question": "green"}], output="out.jsonl", **sampled)
    assert answers == api.generate("run", "green", **sampled)


def test_the_api_takes_records_in_memory_and_a_callable(zoo):
    import datasets
    import pandas

    rows = [{"id": n, "word": "green " * n + "lamp", "hint": None} for n in range(8)]
    rows[3]["hint"] = "slow"

    def convert(row):
        return tiny.chat(f"{row.get('hint') or ''} {row['word']}", "river")

    written = tiny.write_jsonl(Path("a.jsonl"), [convert(row) for row in rows])
    keys = {"max_steps": 1, "model": zoo.hf(), "run_dir": "file"}
    wanted = api.train(data=written, **keys).metrics["loss"]
    tables = [
        rows,
        pandas.DataFrame(rows).set_index("id", drop=False),
        datasets.Dataset.from_list(rows),
    ]
    for number, table in enumerate(tables):
        run = api.train(data=table, **keys | {"run_dir": f"run{number}", "data.map": convert})
        assert run.metrics["loss"] == wanted
    assert api.evaluate(run, tables[1], loss_only=True)["models"][1]["trained"]["loss"] > 0
    config = zoo.config("dict", data={"instruct_data": tables[2], "map": convert}, no_eval=None)
    assert api.train(config, max_steps=1).checkpoint
    with pytest.raises(UserError, match="has the splits train"):
        api.train(model=zoo.hf(), data=datasets.DatasetDict(train=tables[2]))
