"""`evaluate`, against the trainer and against transformers with PEFT."""

import json
import math
import shutil
from importlib.resources import files
from pathlib import Path

import pytest
from peft import PeftModel

from finetune import api
from finetune.errors import UserError
from finetune.io.files import publish
from tests.support import tiny
from tests.support.launch import execute, metric, newest, run, torchrun
from tests.support.reference import their_answer, their_eval_loss
from utils import evaluate

# The tiny tokenizer has fewer tokens than the tiny models, unless they are told.
EXACT = dict(vocab_size=len(tiny.tokenizer()))
PAIRS = dict(zip(tiny.WORDS, [*tiny.WORDS[1:], "[1]"], strict=True))
LAST = ["--step", "last"]


@pytest.fixture(scope="module")
def learned(zoo, tmp_path_factory):
    """A run that has learned eight of the pairs by heart."""
    folder = tmp_path_factory.mktemp("learned")
    chats = [tiny.chat(*pair) for pair in PAIRS.items()]
    data = {
        "instruct_data": tiny.write_jsonl(folder / "train.jsonl", chats[4:]),
        "eval_instruct_data": tiny.write_jsonl(folder / "all.jsonl", chats),
    }
    settings = dict(max_steps=80, optim__lr=2e-2, ckpt_freq=40, eval_freq=40, checkpoint=False)
    return run(zoo.config(folder / "run", zoo.hf(**EXACT), data=data, **settings))


def test_losses_and_answers_are_the_trainers_and_transformers(zoo, learned, tmp_path, capsys):
    out = tmp_path / "scores.json"
    evaluate.main(["--checkpoint", str(learned), "--out", str(out), "--max_tokens", "12", *LAST])
    said = capsys.readouterr()
    result = json.loads(out.read_text())
    base, tuned = result["models"]
    assert (result["records"], tuned["rows"], tuned["trained"]["rows"]) == (12, 4, 8)

    rows = tiny.read_jsonl(tmp_path / "scores.answers.jsonl")
    assert [(row["line"], row["prompt"]) for row in rows] == list(enumerate(PAIRS, 1))
    tokenizer = tiny.tokenizer()
    model = tiny.load_hf(zoo.hf(**EXACT))
    for figures in (base, tuned):
        if figures is tuned:
            model = PeftModel.from_pretrained(model, newest(learned) / "peft")
        asked = [[{"role": "user", "content": word}] for word in PAIRS]
        answers = [their_answer(model, tokenizer, messages, 12) for messages in asked]
        assert [row["answers"][figures["name"]] for row in rows] == answers
        for own, chosen in ((figures, slice(4)), (figures["trained"], slice(4, None))):
            pairs = list(PAIRS.items())[chosen]
            wanted = [answer for _, answer in pairs]
            right = sum(map(str.__eq__, map(str.strip, answers[chosen]), wanted))
            assert own["exact_match"] == own["metrics"]["exact_match"] == right / len(pairs)
            file = tiny.write_jsonl(tmp_path / "part.jsonl", [tiny.chat(*pair) for pair in pairs])
            loss = their_eval_loss(model, file, tokenizer)
            targets = sum(len(tokenizer.encode(answer)) + 1 for answer in wanted)
            bits = loss * targets / math.log(2) / len("".join(wanted))
            assert [own["loss"], own["bits_per_byte"]] == pytest.approx([loss, bits], abs=1e-4)
            for name in ("loss", "exact_match"):
                low, high = own["intervals"][name]
                assert low <= own[name] <= high and low < high
    assert (base["trained"]["valid_json"], tuned["trained"]["valid_json"]) == (0, 1)
    assert (tuned["exact_match"], tuned["trained"]["exact_match"]) == (0, 1)
    assert (tuned["better"], tuned["worse"], tuned["tool_call_accuracy"]) == (0, 0, None)
    assert [row["trained"] for row in rows] == [False] * 4 + [True] * 8
    assert result["also_trained"] == 8 and "8 of these records were also trained on" in said.err
    assert "Still wrong: " in said.out and "Exact match, on trained rows" in said.out


def test_checkpoints_and_sources_side_by_side_and_in_the_report(zoo, learned, tmp_path):
    table = tmp_path / "new.csv"
    table.write_text("message,label\nlamp,quick\n<b>,<i>\n")
    earlier = learned / "checkpoints/checkpoint_000040"
    result = api.evaluate([earlier, learned / "checkpoints/checkpoint_000080"], f"{table}")
    assert [model["name"] for model in result["models"][1:]] == [
        f"{learned} step 40",
        f"{learned} step 80",
    ]
    last = result["models"][2]
    assert (last["exact_match"], last["trained"]["exact_match"]) == (0, 1)
    page = (learned / "report.html").read_text()
    assert "100.0%" in page and "&lt;i&gt;" in page and "<i>" not in page

    both = f"{zoo.eval},{learned.parent / 'all.jsonl'}"
    _, tuned = api.evaluate(learned, both, step=40, loss_only=True)["models"]
    other, own = tuned["sources"].values()
    assert (other["rows"], own["rows"], tuned["rows"]) == (7, 4, 11)
    low, high = sorted([other["loss"], own["loss"]])
    assert low < tuned["loss"] < high and tuned["exact_match"] is None
    assert len(list(learned.glob("evaluations/?.json"))) == 2


@pytest.mark.parametrize(
    "changes",
    [
        dict(quantize="int8"),
        dict(backbone="transformers", lora__dora=True),
        dict(lora__enable=False),
        dict(dtype="bfloat16"),
    ],
    ids=str,
)
def test_a_runs_held_out_rows_from_another_folder(zoo, tmp_path, monkeypatch, changes):
    monkeypatch.chdir(tmp_path)
    tiny.write_jsonl(Path("a.jsonl"), tiny.branching_chats(120))
    data = {"instruct_data": "a.jsonl", "eval_fraction": 0.5}
    run(zoo.config("run", data=data, seq_len=64, **changes))
    monkeypatch.chdir(zoo.root)
    result = api.evaluate(tmp_path / "run", max_tokens=2)
    tolerance = 5e-3 if "dtype" in changes else 1e-5
    losses = [model["loss"] for model in result["models"]]
    assert losses == pytest.approx(metric(tmp_path / "run", "eval_loss", "eval"), abs=tolerance)
    assert result["models"][0]["quantize"] == changes.get("quantize")
    assert result["also_trained"] == 0 and result["records"] == result["questions"] > 40

    tiny.write_jsonl(tmp_path / "a.jsonl", tiny.chats(20))
    with pytest.raises(UserError, match="(?s)has changed since.*--data"):
        api.evaluate(tmp_path / "run")


def test_tool_calls_and_plain_text(zoo, tmp_path):
    def record(word, number):
        call = {"function": {"name": word, "arguments": {"n": number}}}
        answer = {"role": "assistant", "tool_calls": [call]}
        return {"messages": [{"role": "user", "content": word}, answer]}

    template = str(files("trl") / "chat_templates/qwen2_5.jinja")
    data = tiny.write_jsonl(tmp_path / "a.jsonl", [record("slow", 2)])
    settings = dict(max_steps=60, optim__lr=1e-2, lora__enable=False, checkpoint=False)
    config = zoo.config(tmp_path / "run", data={"instruct_data": data}, no_eval=True, **settings)
    run(config | {"chat_template": template, "seq_len": 256})
    exam = [record("slow", 2), record("slow", 3), {"text": "green river"}]
    result = api.evaluate(tmp_path / "run", tiny.write_jsonl(tmp_path / "b.jsonl", exam))
    shares = ("tool_name_accuracy", "tool_call_accuracy", "exact_match")
    base, tuned = ([model["trained"][name] for name in shares] for model in result["models"])
    assert (base, tuned) == ([0, 0, None], [1, 0.5, None])
    assert (result["records"], result["questions"]) == (3, 2)


@pytest.mark.slow
def test_three_ranks_score_and_answer_as_one_does(zoo, learned, tmp_path):
    """Long shared prompts make trunks, and the ranks' answers end at different times."""
    chats = [tiny.chat(word, "stone " * 90, system="river " * 400) for word in tiny.WORDS[:7]]
    data = tiny.write_jsonl(tmp_path / "a.jsonl", chats + [tiny.chat("a lamp", "quick")])
    alone = api.evaluate(learned, data, seq_len=900, max_tokens=6, out=tmp_path / "1.json")
    want = their_eval_loss(tiny.load_hf(zoo.hf(**EXACT)), data, tiny.tokenizer())
    assert alone["models"][0]["loss"] == pytest.approx(want, abs=1e-5)
    flags = ["--checkpoint", learned, "--data", data, "--seq_len", 900, "--max_tokens", 6]
    execute([*torchrun(3), "-m", "--", "utils.evaluate", *flags, "--out", tmp_path / "3.json"])
    sharded = json.loads((tmp_path / "3.json").read_text())
    for got, own in zip(sharded["models"], alone["models"], strict=True):
        assert got["intervals"]["loss"] == pytest.approx(own["intervals"]["loss"], abs=1e-5)
    assert tiny.read_jsonl(sharded["answers"]) == tiny.read_jsonl(alone["answers"])


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--data", "empty.csv"], "empty.csv .*holds no records"),
        (["--data", "wide.csv"], "(?s)don't settle which.*--data.columns.prompt a"),
        (["--data", "wide.csv", "--columns", "promt=a"], "Did you mean prompt"),
        (["--answer_regex", "[0-9"], "not a regular expression"),
        (["--max_tokens", "1000000000"], "is 1,000,000,000, and the model's context has 512"),
        (["--out", "wide.csv"], "already exists"),
        (["--step", "7"], "has no step 7. It has 40, 80"),
        (["--seq_len", "9"], "need --data"),
        (["--metric", "rouge"], "Did you mean rouge_l"),
        (["--metric", "absent.py:score"], "absent.py does not exist"),
        (["--metric", "tool_call_accuracy"], "applies to none of these records"),
        (["--metric", "f1", "--loss_only"], "generates none"),
    ],
)
def test_mistakes_come_before_the_weights(learned, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("finetune.evaluation.evaluator.load_engine", None)
    Path("empty.csv").touch()
    Path("wide.csv").write_text("a,b,c\n1,2,3\n")
    with pytest.raises(UserError, match=message):
        evaluate.main(["--checkpoint", str(learned), *flags])


def test_the_same_command_runs_after_a_kill_between_its_two_files(zoo, tmp_path, monkeypatch):
    folder = tmp_path / "out"
    out, answers = folder / "a.json", folder / "a.answers.jsonl"
    killed = tmp_path / "killed"
    command = ["--model", str(zoo.hf()), "--data", zoo.eval, "--max_tokens", "2", "--out", str(out)]

    def publishing(partial, path, new=False):
        if path == out and not killed.exists():  # a kill would leave the folder as it is now
            shutil.copytree(folder, killed)
        publish(partial, path, new)

    def as_after_the_kill():
        shutil.rmtree(folder)
        shutil.copytree(killed, folder)
        assert answers.exists() and not out.exists()

    monkeypatch.setattr("finetune.io.files.publish", publishing)
    evaluate.main(command)
    whole = {path: path.read_bytes() for path in (out, answers)}
    as_after_the_kill()
    evaluate.main(command)
    assert {path: path.read_bytes() for path in folder.iterdir()} == whole

    out.unlink()  # the answers of a command that finished are the user's, and so are edited ones
    with pytest.raises(UserError, match="a.answers.jsonl already exists"):
        evaluate.main(command)
    as_after_the_kill()
    answers.write_text("mine")
    with pytest.raises(UserError, match="a.answers.jsonl already exists"):
        evaluate.main(command)
    assert answers.read_text() == "mine"


def test_a_base_alone_and_an_adapter_without_its_run(zoo, learned, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    adapter = shutil.copytree(newest(learned) / "peft", tmp_path / "adapter")
    with pytest.raises(UserError, match="no run to take rows from"):
        api.evaluate(adapter)
    base, tuned = api.evaluate(adapter, learned.parent / "all.jsonl")["models"]
    (alone,) = api.evaluate(data=learned.parent / "all.jsonl", model=zoo.hf(**EXACT))["models"]
    assert alone == base and tuned["exact_match"] == 8 / 12  # an adapter doesn't say what it saw
    with pytest.raises(UserError, match="was trained on"):
        api.evaluate([learned, run(zoo.config(tmp_path / "other", zoo.hf("qwen3")))])


def test_rows_that_an_earlier_stage_trained_on_stay_out_too(zoo, learned, tmp_path):
    """The second stage has a template of its own, and so other tokens for the same rows."""
    template = str(files("trl") / "chat_templates/qwen2_5.jinja")
    data = {"instruct_data": zoo.train, "eval_instruct_data": str(learned.parent / "all.jsonl")}
    config = zoo.config(tmp_path / "run", zoo.hf(**EXACT), data=data, init_from=str(learned))
    second = api.train(config, chat_template=template, seq_len=256)
    own_prompts = {row["messages"][0]["content"] for row in tiny.read_jsonl(zoo.train)}
    fresh = len(set(list(PAIRS)[:4]) - own_prompts)
    assert f"on {fresh} held-out record(s)" in second.verdict
    result = api.evaluate(second, loss_only=True)
    assert (result["models"][1]["rows"], result["also_trained"]) == (fresh, 12 - fresh)
    (start,) = result["baselines"]
    assert f"against {start['loss']:.4f}, on {fresh}" in second.verdict


def test_a_file_that_was_all_trained_on_has_no_headline(learned, tmp_path, capsys):
    result = api.evaluate(learned, learned.parent / "train.jsonl", out=tmp_path / "a.json")
    tuned = result["models"][1]
    assert (tuned["rows"], tuned["exact_match"], result["comparisons"]) == (0, None, [])
    assert "Every record was trained on" in capsys.readouterr().out


def test_every_row_is_scored_and_one_long_reference_lengthens_no_other(zoo, learned, tmp_path):
    chats = [tiny.chat("stone " * 150 + word, "0") for word in tiny.WORDS[:4]]
    chats.append(tiny.chat("seven lamps", "river " * 60))
    data = tiny.write_jsonl(tmp_path / "long.jsonl", chats)
    result = api.evaluate(learned, data, out=tmp_path / "a.json")
    tokenizer = tiny.tokenizer()
    model = tiny.load_hf(zoo.hf(**EXACT))
    assert result["models"][0]["loss"] == pytest.approx(their_eval_loss(model, data, tokenizer))
    assert [own["rows"] for own in result["models"]] == [5, 5]
    for chat, row in zip(chats, tiny.read_jsonl(result["answers"]), strict=True):
        asked, wanted = chat["messages"]
        limit = 2 * (len(tokenizer.encode(wanted["content"])) + 1) + 16
        assert row["answers"][str(zoo.hf(**EXACT))] == their_answer(
            model, tokenizer, [asked], limit
        )
    assert result["models"][0]["cut_off"] == 5


def test_a_quantised_base_is_named_and_the_real_one_is_scored(zoo, tmp_path, capsys, monkeypatch):
    trained = api.train(zoo.config(tmp_path / "run", quantize="int8"))
    assert "the base model in int8" in trained.verdict
    result = api.evaluate(trained, loss_only=True)
    (real,) = result["baselines"]
    want = their_eval_loss(tiny.load_hf(zoo.hf()), zoo.eval, tiny.tokenizer())
    assert real["loss"] == pytest.approx(want, abs=1e-5) != result["models"][0]["loss"]
    assert "base (int8)" in capsys.readouterr().out

    monkeypatch.setattr("finetune.backends.cpu.CpuRuntime.capacity", lambda _: 1000)
    assert api.evaluate(trained, loss_only=True)["baselines"] == []
    assert "scored only as quantised" in capsys.readouterr().err


def test_the_base_is_shown_training_rows_unless_it_is_skipped(zoo, learned, tmp_path):
    data = tiny.write_jsonl(tmp_path / "a.jsonl", [tiny.chat("seven lamps", "stone")])
    result = api.evaluate(learned, data, max_tokens=5, out=tmp_path / "a.json")
    (row,) = tiny.read_jsonl(result["answers"])
    tokenizer = tiny.tokenizer()
    model = tiny.load_hf(zoo.hf(**EXACT))
    by_length = sorted(list(PAIRS.items())[4:], key=lambda pair: len("".join(pair)))
    shown = [message for pair in by_length[1:4] for message in tiny.chat(*pair)["messages"]]
    want = their_answer(model, tokenizer, [*shown, {"role": "user", "content": "seven lamps"}], 5)
    assert row["baselines"] == {"the base, shown 3 training rows": want}

    alone = api.evaluate(learned, data, max_tokens=5, no_base=True, out=tmp_path / "b.json")
    assert [own["role"] for own in alone["models"]] == ["checkpoint"] and not alone["baselines"]
    assert alone["models"][0]["loss"] == result["models"][1]["loss"]
