"""A classifier from training to its report, against scikit-learn and transformers."""

import csv
import random
import sys
from collections import Counter

import numpy as np
import pytest
import torch
from peft import PeftModel
from sklearn import metrics

from finetune import api
from finetune.data.encoding import INDEX
from finetune.data.holdout import held_out_by_prompt
from finetune.data.samples import are_classes
from tests.support import tiny
from tests.support.launch import execute, newest, torchrun
from tests.support.reference import their_logits

EXACT = dict(vocab_size=len(tiny.tokenizer()))
# One label begins as another does, and one is markup.
LABELS = ["<b>odd", "north", "north window", "slow"]


def table(path, count, seed):
    """The last word tells the class, except in one row of five."""
    rng = random.Random(seed)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label"])
        for number in range(count):
            kind = rng.choice([0, 1, 2, 3, 3, 3])
            label = LABELS[kind] if number % 5 else rng.choice(LABELS)
            words = " ".join(rng.choices(tiny.WORDS[4:], k=3))
            writer.writerow([f"Sort this: {seed}{number} {words} {tiny.WORDS[kind]}", label])
    return path


@pytest.fixture(scope="module")
def trained(zoo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    data = table(folder / "train.csv", 200, seed=1)
    settings = {"optim.lr": 1e-2, "num_epochs": 3, "held_out_samples": 0}
    return api.train(model=zoo.hf(**EXACT), data=data, run_dir=folder / "run", **settings)


@pytest.fixture(scope="module")
def scored(trained):
    test = table(trained.run_dir.parent / "test.csv", 60, seed=2)
    result = api.evaluate(trained, test, step="last")
    return result, tiny.read_jsonl(result["answers"])


def their_confidences(model, prompt):
    tokenizer = tiny.tokenizer()
    asked = [{"role": "user", "content": prompt}]
    context = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
    sums = []
    for label in LABELS:
        whole = tokenizer.apply_chat_template([*asked, {"role": "assistant", "content": label}])
        tokens = whole["input_ids"][:-1]  # less the last newline
        log_probs = their_logits(model, tokens)[len(context) - 1 : -1].log_softmax(-1)
        sums.append(log_probs.gather(1, torch.tensor(tokens[len(context) :])[:, None]).sum())
    return torch.stack(sums).softmax(0).numpy()


def test_confidences_are_those_of_transformers(zoo, trained, scored, tmp_path):
    result, rows = scored
    base, tuned = (own["name"] for own in result["models"])
    api.generate(trained, step="last", input=rows[0]["file"], output=tmp_path / "out.jsonl")
    model = tiny.load_hf(zoo.hf(**EXACT))
    listed = "\n".join(LABELS)
    for row in rows[:8]:
        assert row["confidence"][base] == pytest.approx(
            their_confidences(model, row["prompt"]).max(), abs=1e-4
        )
        told = f"Classify the text. Answer with exactly one of these labels:\n{listed}\n\nText: "
        likeliest = their_confidences(model, told + row["prompt"]).argmax()
        assert row["baselines"]["the base, told the labels"] == LABELS[likeliest]
    model = PeftModel.from_pretrained(model, newest(trained.run_dir) / "peft")
    for row, generated in zip(rows[:20], tiny.read_jsonl(tmp_path / "out.jsonl"), strict=False):
        theirs = their_confidences(model, row["prompt"])
        label = LABELS[theirs.argmax()]
        assert row["predicted_label"][tuned] == generated["predicted_label"] == label
        ours = [row["confidence"][tuned], generated["confidence"]]
        assert ours == pytest.approx([theirs.max()] * 2, abs=1e-4)


def test_class_scores_are_scikit_learns(scored):
    result, rows = scored
    wanted = [row["reference"] for row in rows]
    for model in [*result["models"], *result["baselines"]]:
        key = "baselines" if model["role"] == "baseline" else "predicted_label"
        given = [row[key][model["name"]] for row in rows]
        assert model["rows"] == 60 and list(model["classes"]) == LABELS
        assert model["macro_f1"] == pytest.approx(metrics.f1_score(wanted, given, average="macro"))
        accuracy = metrics.accuracy_score(wanted, given)
        assert model["metrics"]["label_accuracy"] == pytest.approx(accuracy)
        theirs = metrics.precision_recall_fscore_support(wanted, given, zero_division=0)
        for name, values in zip(("precision", "recall", "f1", "rows"), theirs, strict=True):
            assert [own[name] for own in model["classes"].values()] == pytest.approx(values)
        ours = [[model["confusion"][a].get(b, 0) for b in LABELS] for a in LABELS]
        assert ours == metrics.confusion_matrix(wanted, given).tolist()


def test_free_answers_coverage_and_baselines(scored):
    result, rows = scored
    base, tuned = result["models"]
    for model in (base, tuned):
        answers = [row["answers"][model["name"]].strip() for row in rows]
        assert model["outside"] == sum(answer not in LABELS for answer in answers)
    assert base["outside"] == 60 and base["exact_match"] == 0 and tuned["exact_match"] > 0.6
    name = tuned["name"]
    assert len(tuned["coverage"]) > 2
    for entry in tuned["coverage"]:
        kept = [row for row in rows if row["confidence"][name] >= entry["threshold"]]
        right = np.mean([row["predicted_label"][name] == row["reference"] for row in kept])
        assert [entry["coverage"], entry["accuracy"]] == pytest.approx([len(kept) / 60, right])

    _, likeliest, commonest, tf_idf = result["baselines"]
    assert likeliest["exact_match"] == base["metrics"]["label_accuracy"]
    assert commonest["exact_match"] == np.mean([row["reference"] == "slow" for row in rows])
    assert tf_idf["exact_match"] > 0.7
    outcomes = {row["against"]: row["outcome"] for row in result["comparisons"]}
    assert outcomes[base["name"]] == outcomes["the commonest class"] == "better"
    assert outcomes["TF-IDF"] != "better"


def test_the_verdict_and_the_report_take_in_what_evaluate_found(trained, scored):
    assert "exact match" in trained.verdict and "the commonest class" in trained.verdict
    result, rows = scored
    page = (trained.run_dir / "report.html").read_text()
    verdict = page.partition('class="verdict')[2].partition("</p>")[0]
    assert "TF-IDF" in verdict and "on 60 held-out record(s)" in verdict
    assert 'class="matrix"' in page and "&lt;b&gt;odd" in page and "<b>odd" not in page
    wrong = [row for row in result["examples"] if row["change"] == "still wrong"]
    failing = {row["reference"] for row in rows if not list(row["right"].values())[1]}
    assert {row["reference"] for row in wrong[: len(failing)]} == failing
    assert all("Sort this" not in row["shown"] and row["shown"] in row["prompt"] for row in wrong)


def test_the_score_in_training_is_that_of_evaluate(trained, tmp_path):
    evaluations = trained.history["eval"]
    base, tuned = api.evaluate(trained, step="last", out=tmp_path / "a.json")["models"]
    assert [evaluations[0]["score"], evaluations[-1]["score"]] == [0, tuned["exact_match"]]
    rows = tiny.read_jsonl(tmp_path / "a.answers.jsonl")
    everything = Counter(row["label"] for row in csv.DictReader(open(rows[0]["file"])))  # noqa: SIM115
    for label, count in Counter(row["reference"] for row in rows).items():
        assert abs(count - everything[label] / 10) <= 1


def test_without_scikit_learn_the_other_baselines_are_scored(
    trained, tmp_path, monkeypatch, capsys
):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    result = api.evaluate(trained, out=tmp_path / "a.json")
    assert len(result["baselines"]) == 3 and "shardtune[metrics]" in capsys.readouterr().err


@pytest.mark.parametrize(
    "labels, wanted",
    [
        ([1, 2] * 3, True),
        ([1] * 20 + [2] * 20 + [3], True),
        ([1] * 20, False),
        ([1] * 20 + [2] * 20 + [0], False),  # one record has a long answer
        ([1] * 40 + list(range(2, 12)), False),  # as the numbers that answer sums
        (list(range(1, 300)) * 5, False),
    ],
)
def test_what_is_a_classifier(labels, wanted):
    assert are_classes(np.array(labels)) == wanted


@pytest.mark.parametrize("seed", range(5))
def test_the_split_is_stratified(seed):
    sizes = [200, 50, 30, 10, 10, 1]
    index = np.zeros(sum(sizes), INDEX)
    index["label"] = np.repeat(np.arange(1, 7), sizes)
    index["digest"] = index["prompt"] = index["origin"] = np.arange(1, len(index) + 1)
    held_out = np.isin(index["digest"], held_out_by_prompt(index, 0.1, seed))
    assert np.bincount(index["label"][held_out].astype(int), minlength=7)[1:].tolist() == [
        20,
        5,
        3,
        1,
        1,
        0,
    ]


@pytest.mark.slow
def test_two_ranks_give_the_same_figures(trained, scored, tmp_path):
    result, rows = scored
    flags = ["--checkpoint", trained.run_dir, "--step", "last", "--data", rows[0]["file"]]
    execute([*torchrun(2), "-m", "--", "utils.evaluate", *flags, "--out", tmp_path / "a.json"])
    for ours, theirs in zip(tiny.read_jsonl(tmp_path / "a.answers.jsonl"), rows, strict=True):
        assert ours["confidence"] == pytest.approx(theirs["confidence"], abs=1e-4)
        assert ours["baselines"] == theirs["baselines"]
