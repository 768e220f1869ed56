"""The commands around a run that samples its own answers: evaluate, generate, export and more."""

import json
import re
import shlex
import shutil
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import torch
import yaml
from peft import PeftModel

from finetune import api
from finetune.errors import UserError
from finetune.inference.episodes import EpisodeRunner
from finetune.inference.generator import Context
from finetune.inference.sampling import Sampling
from finetune.inference.saved_model import SavedModel
from tests.support import rollouts, tiny
from tests.support.launch import config_file, execute, newest, run, run_file, torchrun
from utils import evaluate, validate_data

FUNCTIONS = """
from pathlib import Path

Path(__file__).with_suffix(".ran").touch()

def letters(completions, **columns):
    return [sum(map(str.isalpha, text)) for text in completions]

def reward(completions, bonus, **columns):
    return [len(note) + text.count("e") for text, note in zip(completions, bonus)]

class Counter:
    def reset(self, bonus, **row):
        self.value = len(bonus)
        return " under north"

    def get_reward(self):
        return self.value
"""
MAX_TOKENS = 6


def prompts(numbers):
    rows = []
    for number in numbers:
        first, second = tiny.WORDS[number % 12], tiny.WORDS[number // 12]
        rows.append({"prompt": f"{first} {second}", "bonus": f"a note of {'x ' * number}words"})
    return rows


def config_for(zoo, folder, rows, **keys):
    config = zoo.config(
        folder / "run",
        data__instruct_data=tiny.write_jsonl(folder / "train.jsonl", rows[4:]),
        data__eval_instruct_data=tiny.write_jsonl(folder / "held_out.jsonl", rows[:4]),
        objective__max_tokens=MAX_TOKENS,
        objective__group_size=4,
        **{"records_per_step": 2, "max_steps": 2, "checkpoint": False, "optim__lr": 0.05} | keys,
    )
    (folder / "mine.py").write_text(FUNCTIONS)
    return config


@pytest.fixture(scope="module")
def by_functions(zoo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("functions")
    rewards = [f"{folder}/mine.py:letters", f"{folder}/mine.py:reward"]
    keys = {"objective__rewards": rewards, "objective__reward_weights": [0.5, -2]}
    return run(config_for(zoo, folder, prompts(range(12)), **keys))


@pytest.fixture(scope="module")
def by_answers(zoo, tmp_path_factory):
    rows = [{"prompt": row["prompt"], "answer": "It is e"} for row in prompts(range(12))]
    keys = {"objective__rewards": "exact_match", "objective__answer_regex": "[a-z]"}
    folder = tmp_path_factory.mktemp("answers")
    return run(config_for(zoo, folder, rows, **keys, seq_len=4096))


def prompt_ids(prompt):
    chat = [{"role": "user", "content": prompt}]
    return tiny.tokenizer().apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


def greedy(model, prompt, max_tokens=MAX_TOKENS):
    """Returns transformers' answer."""
    tokenizer = tiny.tokenizer()
    ids = prompt_ids(prompt)
    start = len(ids)
    while len(ids) < start + max_tokens and tokenizer.eos_token_id not in ids[start:]:
        with torch.no_grad():
            ids.append(int(model(torch.tensor([ids])).logits[0, -1, : len(tokenizer)].argmax()))
    return tokenizer.decode(ids[start:], skip_special_tokens=True)


def both_models(zoo, run_dir):
    tuned = PeftModel.from_pretrained(tiny.load_hf(zoo.hf()), newest(run_dir) / "peft")
    return tiny.load_hf(zoo.hf()), tuned


@pytest.mark.parametrize("numbers", [None, range(20, 25)])
def test_prompts_alone_are_scored_by_the_weighted_rewards(zoo, by_functions, tmp_path, numbers):
    rows = prompts(numbers or range(4))
    result = api.evaluate(by_functions, numbers and rows, dtype="float32", out=tmp_path / "a.json")
    assert result["metric"] == "reward" and result["max_tokens"] == MAX_TOKENS
    for found, model in zip(result["models"], both_models(zoo, by_functions), strict=True):
        texts = [greedy(model, row["prompt"]) for row in rows]
        letters = fmean(sum(map(str.isalpha, text)) for text in texts)
        own = fmean(len(row["bonus"]) for row in rows) + fmean(text.count("e") for text in texts)
        expected = {"reward": 0.5 * letters - 2 * own, "letters": letters, "own_reward": own}
        assert found["metrics"] == pytest.approx(expected)
        assert found["loss"] is None and found["bits_per_byte"] is None
    assert [row["figure"] for row in result["comparisons"]] == ["reward"]


def test_records_with_answers_use_the_runs_regex_unless_flags_replace_it(zoo, by_answers, tmp_path):
    base, tuned = both_models(zoo, by_answers)
    rows = []
    for row in prompts(range(30, 40)):
        if found := re.findall("[a-z]", greedy(tuned, row["prompt"])):
            rows.append({"prompt": row["prompt"], "answer": f"so it is {found[-1]}"})
    assert len(rows) > 2
    result = api.evaluate(by_answers, rows, out=tmp_path / "a.json")
    assert result["models"][1]["metrics"] == {"reward": 1, "exact_match": 1}
    assert result["baselines"][0]["name"] == "the base, shown 3 training rows"
    total = count = 0
    for row in rows:
        answer = tiny.tokenizer().encode(row["answer"] + "<|im_end|>")
        ids = torch.tensor([prompt_ids(row["prompt"]) + answer])
        log_probs = base(ids).logits[0, -len(answer) - 1 : -1].log_softmax(-1)
        total -= log_probs[range(len(answer)), answer].sum().item()
        count += len(answer)
    assert result["models"][0]["loss"] == pytest.approx(total / count, rel=1e-4)

    keys = {"no_base": True, "answer_regex": r"so it is \w"}
    (other,) = api.evaluate(by_answers, rows, out=tmp_path / "b.json", **keys)["models"]
    assert other["metrics"]["reward"] == 0
    with pytest.raises(UserError, match="--metric FUNCTION"):
        api.evaluate(by_answers, [{"prompt": "lamp"}])

    def one(completions):
        return [1] * len(completions)

    keys = {"no_base": True, "metric": one, "out": tmp_path / "c.json"}
    (other,) = api.evaluate(by_answers, [{"prompt": "lamp"}], **keys)["models"]
    assert other["metrics"] == {"one": 1}


def test_a_copied_run_runs_nothing_until_the_suggested_flags_are_given(by_functions, tmp_path):
    copy = shutil.copytree(by_functions, tmp_path / "copy")
    marker = by_functions.parent / "mine.ran"
    marker.unlink()
    arguments = ["--checkpoint", str(copy)]
    with pytest.raises(UserError, match="never makes code run") as refusal:
        api.evaluate(copy)
    with pytest.raises(UserError, match="no loss"):
        api.evaluate(copy, loss_only=True)
    assert not marker.exists()
    evaluate.main([*arguments, *shlex.split(str(refusal.value).partition("add: ")[2])])
    metrics = json.loads((copy / "evaluations/1.json").read_text())["models"][1]["metrics"]
    assert metrics["reward"] == pytest.approx(0.5 * metrics["letters"] - 2 * metrics["own_reward"])
    assert "Evaluation loss" not in (copy / "report.html").read_text()


def test_an_environment_is_reset_and_scores_from_python(zoo, tmp_path):
    class Doubler:
        def reset(self, bonus, **row):
            self.value = 2 * len(bonus)
            return " under north"

        def get_reward(self):
            return self.value

    def length(completion_ids, **columns):
        return list(map(len, completion_ids))

    rows = prompts(range(8))
    config = config_for(zoo, tmp_path, rows, max_steps=1)
    objective = {"environment": Doubler, "rewards": [length]}
    with pytest.raises(UserError, match="can't load length for objective.rewards"):
        api.train(config, devices=2, objective=objective)
    with pytest.raises(UserError, match="A sweep starts other processes"):
        api.sweep(config, {"seed": [1, 2]}, objective=objective)
    trained = api.train(config, objective=objective)
    assert "eval_loss" not in trained.metrics and trained.metrics["eval_reward"] > 0
    status = run_file(trained.run_dir)["result"]
    assert status["eval_loss"] is None
    assert status["best_eval_reward"] == status["eval_reward"] == trained.metrics["eval_reward"]

    result = api.evaluate(trained, dtype="float32")
    size = fmean(len(row["bonus"]) for row in rows[:4])
    assert result["models"][0]["metrics"]["Doubler"] == 2 * size
    first = json.loads(Path(result["answers"]).read_text().splitlines()[0])
    answer = greedy(tiny.load_hf(zoo.hf()), rows[0]["prompt"] + " under north")
    assert first["answers"][result["models"][0]["name"]] == answer
    other = {"environment": f"{tmp_path}/mine.py:Counter"}
    result = api.evaluate(trained, objective=other, no_base=True)
    assert result["models"][0]["metrics"]["Counter"] == size


def test_tools_are_called_and_their_results_are_scored(zoo, tmp_path, monkeypatch):
    def results(completions):
        return [sum(turn["content"] == "green north" for turn in turns) for turns in completions]

    keys = {"max_steps": 1, "seq_len": 512, "metrics": rollouts.functions("id_sum")}
    run_dir = run(rollouts.grpo_config(zoo, tmp_path / "run", tools=True, **keys))
    result = api.evaluate(run_dir)
    assert result["metric"] == "id_sum" and result["models"][1]["loss"] is None

    # This model's likeliest token is always its stop token.
    monkeypatch.setattr("finetune.evaluation.run_task.Sampling", lambda: Sampling(temperature=1))
    monkeypatch.setattr(EpisodeRunner, "begin", with_other_seeds(EpisodeRunner.begin))
    result = api.evaluate(
        run_dir, rollouts.prompts(["plain"] * 20, 5), metric=results, no_base=True
    )
    rows = map(json.loads, Path(result["answers"]).read_text().splitlines())
    shown = fmean(text.count("green north") for row in rows for text in row["answers"].values())
    assert result["models"][0]["metrics"]["results"] == pytest.approx(shown) and shown > 0


def with_other_seeds(begin):
    return lambda runner, items, _: begin(runner, items, np.arange(len(items))[:, None])


def test_a_run_that_starts_from_another_says_once_from_which_step(
    zoo, by_answers, tmp_path, capsys
):
    run(zoo.config(tmp_path / "run", init_from=str(by_answers), max_steps=1, no_eval=True))
    assert capsys.readouterr().err.count("Using step 2") == 1


def test_a_tracker_gets_rewards_and_no_evaluation_loss(by_functions):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    tags = EventAccumulator(str(by_functions / "tb")).Reload().Tags()["scalars"]
    assert {"train.reward", "train.rewards/letters", "eval.eval_reward"} <= set(tags)
    assert "eval.eval_loss" not in tags


def test_on_policy_distillation_is_evaluated_with_or_without_answers(zoo, tmp_path):
    keys = {"objective__teacher": str(zoo.hf(num_hidden_layers=1)), "objective__on_policy": True}
    rows = [{"prompt": row["prompt"]} for row in prompts(range(8))]
    run_dir = run(config_for(zoo, tmp_path, rows, max_steps=1, **keys))
    result = api.evaluate(run_dir)
    assert result["metric"] is None and result["models"][1]["loss"] is None
    assert len(Path(result["answers"]).read_text().splitlines()) == 4
    result = api.evaluate(run_dir, [{"prompt": "slow bread", "answer": "stone"}])
    assert result["metric"] == "exact_match" and result["models"][1]["loss"] > 0


def test_generate_takes_the_columns_that_only_the_rewards_read(zoo, by_functions, tmp_path):
    rows = prompts(range(40, 43))
    keys = {"output": tmp_path / "out.jsonl", "max_tokens": 2, "dtype": "float32"}
    _, tuned = both_models(zoo, by_functions)
    answers = api.generate(by_functions, input=rows, **keys)
    assert [text.strip() for text in answers] == [
        greedy(tuned, row["prompt"], 2).strip() for row in rows
    ]


def test_a_saved_run_has_room_for_its_prompt_and_its_answer(by_answers):
    assert Context.of_saved(SavedModel(None, by_answers)).tokens == 4096 + MAX_TOKENS


@pytest.mark.extended
def test_ollama_is_given_a_context_where_the_answer_exceeds_its_own(by_answers, tmp_path):
    out = api.export(by_answers, tmp_path / "out", "ollama")
    assert "PARAMETER num_ctx" in (out / "Modelfile").read_text()


def test_validate_data_shows_prompts_and_no_trained_answer(by_answers, capsys):
    assert validate_data.main(["--train_yaml", str(by_answers / "args.yaml"), "--show", "1"]) == 0
    shown = capsys.readouterr().out
    assert "⟦" not in shown and " targets" not in shown
    assert "assistant\n\nIts own answer, which is not trained: It is e" in shown


@pytest.mark.parametrize("format", ["peft", "hf"])
def test_an_export_names_grpo_and_nothing_private(by_functions, by_answers, tmp_path, format):
    for run_dir, rewards in ((by_functions, ["a function"] * 2), (by_answers, ["exact_match"])):
        out = api.export(run_dir, tmp_path / rewards[0], format)
        made_by = json.loads((out / "shardtune.json").read_text())["provenance"]
        assert made_by["config"]["objective"]["rewards"] == rewards and "eval_loss" not in made_by
        assert made_by["eval_reward"] == run_file(run_dir)["result"]["eval_reward"]
        for file in out.iterdir():
            assert not re.search(rb"mine\.py|a note of|under river|rollouts", file.read_bytes())
        if format == "hf":
            card = (out / "README.md").read_text()
            assert "grpo" in yaml.safe_load(card.split("---\n")[1])["tags"]
            assert "(GRPO)" in card and "loss" not in card and "margin" not in card


@pytest.mark.slow
def test_two_ranks_give_the_same_scores(by_functions, tmp_path):
    command = [*torchrun(2), "-m", "utils.evaluate", "--checkpoint", by_functions]
    execute([*command, "--out", tmp_path / "two.json"])
    one = api.evaluate(by_functions, out=tmp_path / "one.json")
    two = json.loads((tmp_path / "two.json").read_text())
    assert [model["metrics"] for model in two["models"]] == [m["metrics"] for m in one["models"]]


@pytest.mark.slow
def test_an_imported_function_reaches_two_devices(zoo, tmp_path, monkeypatch):
    config = config_for(zoo, tmp_path, prompts(range(8)), max_steps=1)
    monkeypatch.syspath_prepend(tmp_path)
    objective = {"rewards": __import__("mine").letters}
    result = api.train(config_file(config), devices=2, objective=objective)
    assert result.metrics["eval_reward"] > 0
