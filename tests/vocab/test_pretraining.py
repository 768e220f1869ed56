"""Training an extended model: its rows' rates, bits per byte, the verdict, and the next stage."""

import json
import math
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers
from peft import PeftModel

from finetune import api
from finetune.config.parsing import config_from, load_config
from finetune.data.dataset import Dataset
from finetune.data.diagnostics import statistics
from finetune.errors import UserError
from finetune.io.hub import locate
from finetune.tokenizer.opening import open_codec
from finetune.weights.opening import open_base
from tests.support import tiny
from tests.support.launch import assert_same_run, gradients, metric, newest, run, run_cases, weights
from tests.support.reference import their_logits
from tests.vocab.texts import extend, learned, prose

GREEK = [prose(words, seed=words) for words in (12, 20, 25)]
ENGLISH = ["green lamp under the north window", "a slow river, and a stone"]


def documents(path, texts):
    return tiny.write_jsonl(path, [{"text": text} for text in texts])


@pytest.fixture(scope="module")
def extended(zoo, tmp_path_factory):
    return learned(zoo.hf(), tmp_path_factory.mktemp("extended") / "model")


@pytest.fixture
def data(tmp_path):
    return {
        "data": documents(tmp_path / "train.jsonl", [prose(30, seed) for seed in range(100, 140)]),
        "eval_data": [
            documents(tmp_path / "greek.jsonl", GREEK),
            documents(tmp_path / "english.jsonl", ENGLISH),
        ],
    }


def their_bits(model, folder, texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    nats = size = 0
    for text in texts:
        ids = [*tokenizer.encode(text), tokenizer.eos_token_id]
        logits = their_logits(model, ids[:-1])
        nats += torch.nn.functional.cross_entropy(logits, torch.tensor(ids[1:]), reduction="sum")
        size += len(text.encode()) - len(tokenizer.convert_ids_to_tokens(ids[0]))  # not predicted
    return float(nats) / math.log(2) / size


def test_bits_per_byte_are_transformers_for_each_model_and_source(zoo, extended, data, tmp_path):
    settings = dict(data=data, seq_len=256, lora__train_embeddings="new")
    folder = run(zoo.config(tmp_path / "run", extended, **settings))
    result = api.evaluate(folder)
    assert [model["role"] for model in result["models"]] == ["base", "original", "checkpoint"]
    models = [tiny.load_hf(extended), tiny.load_hf(zoo.hf())]
    models.append(PeftModel.from_pretrained(tiny.load_hf(extended), newest(folder) / "peft"))
    by_source = metric(folder, "bits_per_byte_by_source", "eval")
    original = json.loads((folder / "run.json").read_text())["original"]
    in_training = [by_source[0], original["by_source"], by_source[-1]]
    folders = [extended, zoo.hf(), extended]
    for figures, seen, *theirs in zip(result["models"], in_training, models, folders, strict=True):
        assert figures["bits_per_byte"] == pytest.approx(their_bits(*theirs, GREEK + ENGLISH), 1e-5)
        for source, texts in zip(data["eval_data"], (GREEK, ENGLISH), strict=True):
            want = pytest.approx(their_bits(*theirs, texts), rel=1e-5)
            assert figures["sources"][source]["bits_per_byte"] == want and seen[source] == want
    assert result["models"][1]["loss"] is None
    overall = [model["bits_per_byte"] for model in result["models"]]
    assert [*metric(folder, "bits_per_byte", "eval"), original["bits_per_byte"]] == pytest.approx(
        [overall[0], overall[2], overall[1]], rel=1e-5
    )
    assert "the original on" in (folder / "report.html").read_text()


def test_a_falling_loss_does_not_pass_for_beating_the_original(zoo, data, tmp_path, capsys):
    data["eval_data"] = documents(tmp_path / "more.jsonl", [prose(20, seed) for seed in range(12)])
    settings = dict(data=data, seq_len=256, checkpoint=False)
    whole = dict(max_steps=40, optim__lr=1e-2, lora__enable=False, lora__scaling=None)
    fluent = api.export(run(zoo.config(tmp_path / "a", **settings, **whole)), tmp_path / "fluent")
    model = learned(fluent, tmp_path / "new", 60, "--init", "mean")
    config = zoo.config(tmp_path / "b", model, lora__train_embeddings="new", **settings)
    result = api.train(config)
    losses = metric(result.run_dir, "eval_loss", "eval")
    assert losses[-1] < losses[0] and result.verdict.startswith("Worse than the original model")
    longer = api.train(config, max_steps=4)  # which keeps the figure, and scores nothing again
    assert longer.verdict.startswith("Worse than the original")
    assert capsys.readouterr().out.count("To beat") == 1

    shutil.rmtree(fluent)
    api.train(config, run_dir=tmp_path / "c")
    said = capsys.readouterr().err
    assert "is not scored" in said and "may still be worse" in said


def test_the_original_answers_too_and_reads_added_tokens_as_text(zoo, tmp_path):
    (tmp_path / "tokens.txt").write_text("een la\nriver stone\n")
    model = extend(zoo.hf(), tmp_path / "new", "--add_tokens", tmp_path / "tokens.txt")
    chats = [tiny.chat("a green lamp", "the river stone is a green lamp")]
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", chats)
    answers = []
    for number, own in enumerate((model, zoo.hf())):
        result = api.evaluate(model=own, data=rows, max_tokens=4, out=tmp_path / f"{number}.json")
        figures = result["models"][-1]
        row = json.loads(Path(result["answers"]).read_text())
        answers.append((figures["name"], round(figures["bits_per_byte"], 4), len(row["answers"])))
    assert answers[0][:2] == answers[1][:2] and (answers[0][2], answers[1][2]) == (2, 1)


@pytest.mark.parametrize("fused", [True, False])
def test_rows_have_their_own_rate_and_decay(zoo, extended, data, tmp_path, fused):
    optim = dict(lr=1e-3, weight_decay=0.5, embedding_lr=3e-2, embedding_weight_decay=0.1)
    optim |= dict(schedule="linear", pct_start=0)
    settings = dict(data=data, optim=optim, lora__train_embeddings="new", max_norm=1e9)
    config = zoo.config(tmp_path / "run", extended, no_eval=True, **settings)
    run_cases(1, [config | {"watch_shapes": not fused}])
    start = weights(run(config | {"run_dir": str(tmp_path / "start"), "optim": {"lr": 0}}))
    rows = [name for name in start if ".lora." not in name]
    groups = [
        dict(params=[start[name] for name in rows], lr=3e-2, weight_decay=0.1),
        dict(params=[start[name] for name in start.keys() - rows], lr=1e-3, weight_decay=0.5),
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    rates = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: 1 - done / 3)
    recorded = gradients(config["run_dir"])
    for step in (1, 2, 3):
        for name, parameter in start.items():
            parameter.grad = recorded[f"{step}/{name}"]
        optimizer.step()
        rates.step()
    assert len(rows) == 2
    torch.testing.assert_close(weights(config["run_dir"]), start, atol=1e-6, rtol=0)
    with pytest.raises(UserError, match="optim.embedding_lr needs lora.train_embeddings"):
        config_from(zoo.config("run", optim__embedding_lr=1e-3))


@pytest.mark.slow
def test_two_ranks_train_the_rows_and_score_the_original_as_one_does(zoo, extended, data, tmp_path):
    def config(name, **parallel):
        settings = dict(data=data, lora__train_embeddings="new", records_per_step=4, epsilon=1e-6)
        return zoo.config(tmp_path / name, extended, parallel=parallel, optim__lr=3e-4, **settings)

    layouts = [config("fsdp", reshard=True), config("tensor", tensor=2), config("pipe", pipeline=2)]
    run_cases(1, [config("one")])
    run_cases(2, layouts)
    want = json.loads((tmp_path / "one/run.json").read_text())["original"]["by_source"]
    for folder in (Path(own["run_dir"]) for own in layouts):
        assert_same_run(folder, tmp_path / "one")
        got = json.loads((folder / "run.json").read_text())["original"]["by_source"]
        assert got == pytest.approx(want, rel=1e-5)


def test_init_and_the_stage_after_it(zoo, extended, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    greek = documents(Path("greek.jsonl"), [prose(30, seed) for seed in range(40)])
    general = tiny.write_jsonl(Path("general.jsonl"), tiny.chats(400))
    for _ in range(2):  # the second finds its config
        first = api.train(model=extended, data=greek, general_data=general, num_epochs=1)
    config = load_config(first.run_dir / "config.yaml")
    assert config.data.shuffle and not config.data.instruct_data
    assert config.lora.train_embeddings == "new" and config.optim.embedding_weight_decay == 0
    assert config.optim.embedding_lr > 0
    sources = json.loads((first.run_dir / "run.json").read_text())["data"]["sources"]
    trained = [row["epochs"] * row["tokens"] for row in sources if row["role"] == "train"]
    assert sources[0]["epochs"] == 1 and trained[1] / sum(trained) == pytest.approx(0.2)
    assert len(first.metrics["bits_per_byte_by_source"]) == 2

    for kind in ("mistral", "hf"):
        merged = api.export(first, kind, kind)
        notes = open_base(str(merged)).notes
        assert notes["new_tokens"] == [len(tiny.tokenizer()), len(tiny.tokenizer()) + 60]
        stages = [(stage["how"], stage["model"]) for stage in notes["made_from"]]
        assert stages == [("extended", str(zoo.hf())), ("trained", str(extended))]
    second = api.train(model=merged, data=zoo.train, max_steps=2)
    assert any(".rows." in name for name in weights(second.run_dir))
    assert api.evaluate(second, loss_only=True)["models"][1]["name"] == str(zoo.hf())


def prepared(zoo, **settings):
    config = config_from(zoo.config("run", **settings))
    return Dataset.prepare(config, open_codec(locate(config.model_id_or_path)))


@pytest.mark.parametrize("records_per_step", [None, 5])
def test_weighted_sources_count_epochs_in_the_heaviest(zoo, tmp_path, records_per_step):
    chats = tiny.chats(3000, seed=3)
    for number, chat in enumerate(chats):  # a shared prompt would be held out of both sources
        next(own for own in chat["messages"] if own["role"] == "user")["content"] += f" {number}"
    vast = tiny.write_jsonl(tmp_path / "vast.jsonl", chats)
    sources = {"instruct_data": f"{vast}:1,{zoo.train}:3", "eval_fraction": 0.2}
    data = prepared(zoo, data=sources, num_epochs=2, records_per_step=records_per_step)
    steps = list(data.step_packs(2))
    assert len(steps) == data.steps(2)
    rows = Counter()
    tokens = Counter()
    for pack in (pack for step in steps for pack in step):
        tokens[pack.source.name] += pack.tokens
        rows.update(pack.rows.tolist() if pack.source.name == zoo.train else [])
    assert rows == dict.fromkeys(data.train[1].rows.tolist(), 2)
    assert tokens[zoo.train] / tokens[vast] == pytest.approx(3, rel=0.1)
    assert [len(part.rows) for part in data.evaluation] == pytest.approx([4, 12], abs=1)
    assert not any("is trained on" in text for text in statistics(data, 2)["warnings"])


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_part_of_the_documents_in_file_order_is_warned_of(zoo, data, shuffle):
    warnings = statistics(prepared(zoo, data=data | {"shuffle": shuffle}), 1)["warnings"]
    assert any("in file order" in text and "data.shuffle" in text for text in warnings) != shuffle
