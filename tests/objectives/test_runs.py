"""Whole runs on pairs and from a teacher: layouts, the reference, resuming, and the commands."""

import json
import math
import os
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

from finetune import api
from finetune.checkpoint.history import read_rows
from finetune.config.parsing import load_config
from finetune.errors import UserError
from finetune.objectives.preference import Dpo
from finetune.report.verdict import verdict_of
from tests.support import stock, tiny
from tests.support.launch import (
    assert_same_run,
    assert_same_tensors,
    facts,
    metric,
    newest,
    run,
    run_cases,
    train_command,
    weights,
)
from tests.support.pairs import distill_config, pair_config, pairs
from tests.support.processes import kill_tree, start, wait_for

CONFIGS = {"dpo": pair_config, "distill": distill_config}
FULL = {"lora__enable": False, "optim__lr": 3e-4, "epsilon": 1e-6}
PACKS = {"records_per_step": None}
# name: ranks, parallel keys, other keys
LAYOUTS = {
    "fsdp": (2, {"reshard": True}, {}),
    "tensor": (2, {"tensor": 2}, {}),
    "pipeline": (2, {"pipeline": 2}, {}),
    "context": (2, {"context": 2}, {}),
    "three": (3, {}, {}),
    "tensor-full": (2, {"tensor": 2}, FULL),
    "fsdp-full": (2, {}, FULL),
    "context-static": (2, {"context": 2}, {"static_shapes": True}),
    "packs-int8": (2, {}, PACKS | {"quantize": "int8"}),
    "transformers": (2, {}, {"backbone": "transformers"}),
    "replicate-tensor": (4, {"replicate": 2, "tensor": 2}, {}),
    "pipeline-fsdp-packs": (4, {"pipeline": 2}, PACKS),
}
QUICK = ("fsdp", "tensor", "pipeline", "context")


@pytest.fixture(scope="module")
def launched(zoo, tmp_path_factory):
    """Gives a layout's folder. Those with the same ranks and speed share a launch."""
    root = tmp_path_factory.mktemp("layouts")

    def config(kind, name, ranks, parallel, other, share):
        if "records_per_step" in other:
            other = other | {"num_microbatches": 4 * parallel.get("pipeline", 1) // ranks}
        if kind == "distill":  # sharper distributions, so that gradients are far above rounding
            other = other | {"objective__temperature": 0.7}
        folder = root / f"{name}-{kind}-{ranks}-{share}"
        return CONFIGS[kind](zoo, folder, parallel=parallel, share_prefixes=share, **other)

    def runs(name):
        ranks, _, other = LAYOUTS[name]
        group = [n for n in LAYOUTS if LAYOUTS[n][0] == ranks and (n in QUICK) == (name in QUICK)]
        cases = [("dpo", True), ("dpo", False), ("distill", True)]
        if not (root / f"{name}-dpo-{ranks}-True").exists():
            run_cases(
                ranks, [config(k, n, *LAYOUTS[n], share) for n in group for k, share in cases]
            )
        run_cases(1, [config(kind, name, 1, {}, other, False) for kind in CONFIGS])
        return [
            (root / f"{name}-{kind}-{ranks}-{share}", root / f"{name}-{kind}-1-False")
            for kind, share in cases
        ]

    return runs


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in LAYOUTS]
)
def test_layouts_agree_with_one_process_that_shares_nothing(launched, name):
    compared = launched(name)
    for got, want in compared:
        assert_same_run(got, want)
    for got, want in compared[:2]:
        assert metric(got)[0] == pytest.approx(math.log(2), abs=1e-6)
        for key in ("reward_accuracy", "reward_margin", "chosen_log_prob", "rejected_log_prob"):
            assert metric(got, key)[1:] == pytest.approx(metric(want, key)[1:], abs=1e-4)
    shared, apart = (sum(metric(got, "computed_tokens")) for got, _ in compared[:2])
    assert shared < 0.8 * apart or name in ("context-static", "pipeline-fsdp-packs")


@pytest.mark.slow
@pytest.mark.parametrize("kind", CONFIGS)
def test_compiled_blocks_and_float16(zoo, tmp_path, kind):
    cases = {"eager": {}, "compiled": {"compile": True}, "half": {"dtype": "float16"}}
    for name, keys in cases.items():
        run(CONFIGS[kind](zoo, tmp_path / name, **keys))
    for key in ("loss", "grad_norm"):
        want = metric(tmp_path / "eager", key)
        assert metric(tmp_path / "compiled", key) == pytest.approx(want, rel=1e-3)
        assert metric(tmp_path / "half", key) == pytest.approx(want, rel=0.05)


def test_a_pair_is_never_cut_and_has_room_for_two_whole_answers(zoo, tmp_path):
    records = [{"prompt": "a", "chosen": "lamp " * n, "rejected": "stone " * n} for n in (50, 60)]
    data = {"instruct_data": tiny.write_jsonl(tmp_path / "long.jsonl", records + pairs(3))}
    common = dict(data=data | {"too_long": "truncate"}, no_eval=True, seq_len=47)
    configs = [
        pair_config(zoo, tmp_path / "whole", **common),
        pair_config(zoo, tmp_path / "short-passes", pass_size=8, **common),
        pair_config(zoo, tmp_path / "static", static_shapes=True, share_prefixes=False, **common),
    ]
    run_cases(1, configs)
    for config in configs[1:]:
        assert_same_run(config["run_dir"], configs[0]["run_dir"])
        assert facts(config["run_dir"], 0)["passes"][0] > 2


@pytest.fixture(scope="module")
def supervised(zoo, tmp_path_factory):
    return run(zoo.config(tmp_path_factory.mktemp("supervised") / "run", optim__lr=3e-2))


@pytest.mark.parametrize("changes", [{}, dict(dtype="bfloat16"), dict(quantize="int8")], ids=str)
def test_dpo_starts_at_ln_2_after_init_from_and_with_dropout(zoo, supervised, tmp_path, changes):
    config = pair_config(
        zoo, tmp_path / "run", init_from=str(supervised), lora__dropout=0.3, **changes
    )
    result = api.train(config)
    first = [result.history["train"][0]["loss"], result.history["eval"][0]["eval_loss"]]
    assert first == pytest.approx([math.log(2)] * 2, abs=1e-6)
    assert result.metrics["eval_loss"] < 0.69 and result.metrics["eval_reward_accuracy"] > 0.5
    assert (
        metric(result.run_dir, "step_seconds")[0] - result.history["train"][0]["reference_seconds"]
        > 0
    )

    models = api.evaluate(result, config["data"]["eval_instruct_data"])["models"]
    assert [model["role"] for model in models] == ["base", "reference", "checkpoint"]
    tolerance = 0.02 if "dtype" in changes else 1e-4
    for model, row in zip(models[1:], result.history["eval"], strict=True):
        row = row | {"loss": row["eval_loss"]}
        for key in ("loss", "reward_margin", "chosen_log_prob", "rejected_log_prob"):
            assert model[key] == pytest.approx(row[key], abs=tolerance, rel=tolerance)
    assert models[2]["reward_accuracy"] == pytest.approx(row["reward_accuracy"])
    page = (result.run_dir / "report.html").read_text()
    assert page.count("Reward accuracy") > 1 and "Log-probability of an answer" in page


@pytest.fixture
def scored(monkeypatch):
    """The digests that the reference has been run on."""
    seen = []
    score = Dpo.score

    def counting(*arguments):
        table = score(*arguments)
        seen.extend(table)
        return table

    monkeypatch.setattr(Dpo, "score", counting)
    return seen


def test_a_killed_run_resumes_without_computing_its_reference_again(zoo, tmp_path, scored):
    settings = dict(
        num_epochs=12, ckpt_freq=2, lora__enable=False, optim__lr=1e-4, checkpoint=False
    )
    whole = run(pair_config(zoo, tmp_path / "whole", **settings))
    assert len(scored) == len(set(scored)) == 14 + 5
    config = pair_config(zoo, tmp_path / "killed", **settings)
    process = start(train_command(config), tmp_path / "log")
    wait_for(lambda: list((tmp_path / "killed").glob("checkpoints/checkpoint_*")), process)
    kill_tree(process)
    assert not json.loads((tmp_path / "killed/run.json").read_text()).get("finished")
    killed = run(config)
    assert len(scored) == 19
    assert metric(killed) == pytest.approx(metric(whole), abs=1e-6)
    assert_same_tensors(weights(killed), weights(whole), 1e-6)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_new_pairs_of_an_extended_run_meet_the_model_as_it_began(zoo, supervised, tmp_path, ranks):
    first = shutil.copytree(supervised, tmp_path / "first")
    optim = {"lr": 3e-3, "schedule": "constant", "pct_start": 0}
    settings = dict(init_from=str(first), optim=optim, checkpoint=False)
    whole = run(pair_config(zoo, tmp_path / "whole", max_steps=3, **settings))
    for name in ("extended", "damaged", "orphaned"):
        run(pair_config(zoo, tmp_path / name, max_steps=1, **settings))
    os.truncate(tmp_path / "damaged/reference.safetensors", 50)
    names = ("extended", "damaged")
    run_cases(ranks, [pair_config(zoo, tmp_path / n, max_steps=3, **settings) for n in names])
    for name in names:
        assert metric(tmp_path / name) == pytest.approx(metric(whole), abs=1e-5)
    shutil.rmtree(first)
    run(zoo.config(first, optim__lr=1e-2))  # another adapter, under the same path
    with pytest.raises(UserError, match="needs init_from as it was.*has changed"):
        run(pair_config(zoo, tmp_path / "orphaned", max_steps=3, **settings))


def test_a_reference_with_one_changed_bit_is_computed_again(zoo, tmp_path, scored, capsys):
    optim = {"lr": 3e-3, "schedule": "constant", "pct_start": 0}
    settings = dict(optim=optim, checkpoint=False, no_eval=True)
    whole = run(pair_config(zoo, tmp_path / "whole", max_steps=6, **settings))
    damaged = run(pair_config(zoo, tmp_path / "damaged", max_steps=5, **settings))
    released = shutil.copytree(damaged, tmp_path / "released")
    tensors = load_file(damaged / "reference.safetensors")
    assert len(tensors["digests"]) == 14  # all of them, so only damage calls for more

    without_checksum = {name: tensors[name] for name in ("run", "digests", "log_probs")}
    save_file(without_checksum, released / "reference.safetensors")
    scored.clear()
    run(pair_config(zoo, released, max_steps=6, **settings))
    assert not scored and metric(released) == pytest.approx(metric(whole), abs=1e-6)

    content = bytearray((damaged / "reference.safetensors").read_bytes())
    content[content.index(tensors["log_probs"].tobytes()) + 2] ^= 0x40
    (damaged / "reference.safetensors").write_bytes(content)
    run(pair_config(zoo, damaged, max_steps=6, **settings))
    assert "reference.safetensors is damaged" in capsys.readouterr().err
    assert scored and metric(damaged) == pytest.approx(metric(whole), abs=1e-6)


@pytest.mark.parametrize("count", [1, 3])
def test_a_pair_that_is_twice_in_a_step_counts_as_two(zoo, tmp_path, count):
    """That happens where a step spans two epochs. Twice the same pairs have the same mean loss."""
    data = {"instruct_data": tiny.write_jsonl(tmp_path / "pairs.jsonl", pairs(count))}
    settings = dict(data=data, max_steps=2, optim__lr=2e-2, no_eval=True, no_ckpt=True)
    once = run(pair_config(zoo, tmp_path / "once", records_per_step=count, **settings))
    twice = run(pair_config(zoo, tmp_path / "twice", records_per_step=2 * count, **settings))
    for name in ("loss", "grad_norm", "chosen_log_prob"):
        assert metric(twice, name) == pytest.approx(metric(once, name), rel=1e-4)


@pytest.mark.parametrize("after, warns", [(-5.0, False), (-15.8, True)])
def test_the_verdict_tells_when_the_chosen_answers_fade(tmp_path, after, warns):
    rows = [
        {"step": 0, "eval_loss": 0.69, "chosen_log_prob": -4.5},
        {"step": 9, "eval_loss": 0.01, "chosen_log_prob": after},
    ]
    tiny.write_jsonl(tmp_path / "metrics.eval.jsonl", rows)
    verdict = verdict_of(tmp_path, {"id": "a", "config": {"no_ckpt": True}})
    assert any("less likely" in text for text in verdict.warnings) == warns


def test_a_run_resumes_under_no_other_objective_or_teacher(zoo, tmp_path):
    run(pair_config(zoo, tmp_path / "a", max_steps=1))
    with pytest.raises(UserError, match="objective was dpo, and is now simpo"):
        run(pair_config(zoo, tmp_path / "a", kind="simpo"))
    with pytest.raises(UserError, match="objective.beta was 0.1"):
        run(pair_config(zoo, tmp_path / "a", objective__beta=0.2))
    run(distill_config(zoo, tmp_path / "b", max_steps=1))
    with pytest.raises(UserError, match="teacher's weights was"):
        run(distill_config(zoo, tmp_path / "b", teacher=zoo.hf("qwen3")))


def test_the_teacher_is_planned_and_quantised(zoo, tmp_path):
    config = distill_config(zoo, tmp_path / "run", teacher=zoo.hf("qwen3"), max_steps=1)
    sizes = [
        api.plan(config, objective={"quantize_teacher": kind}).parts["the teacher"]
        for kind in ("none", "int8")
    ]
    assert sizes[0] > sizes[1] > 0
    same = distill_config(zoo, tmp_path / "same", teacher=zoo.hf(), max_steps=1, quantize="int8")
    assert abs(api.train(same).metrics["loss"]) < 1e-6  # it is quantised as the student is
    exact = api.train(same, run_dir=tmp_path / "exact", objective={"quantize_teacher": "none"})
    assert exact.metrics["loss"] > 1e-5


def test_from_a_file_of_pairs_to_answers_and_an_export(zoo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = tiny.write_jsonl(Path("ranked.jsonl"), pairs(40))
    result = api.train(model=zoo.hf(), data=data, num_epochs=1)
    config = load_config(result.run_dir / "config.yaml")
    assert (config.objective.kind, config.objective.sft_weight) == ("dpo", 1)
    assert len(read_rows(result.run_dir, "samples")) >= 3
    tuned = api.evaluate(result)["models"][-1]
    assert tuned["loss"] == pytest.approx(result.metrics["eval_loss"], abs=1e-5)
    assert len(api.generate(result, input=data, output="answers.jsonl", max_tokens=1)) == 40
    assert api.evaluate(result, zoo.eval, loss_only=True)["models"][-1]["reward_margin"] is None
    assert tiny.load_hf(api.export(newest(result.run_dir), "merged"))

    chosen = load_config(
        api.init(zoo.hf(), data, "a.yaml", **{"data.columns.completion": "chosen"})
    )
    assert chosen.objective.kind == "sft" and chosen.optim.lr == config.optim.lr
    plain = load_config(api.init(zoo.hf(), data, "d.yaml", objective={"sft_weight": 0}))
    assert plain.optim.lr == pytest.approx(config.optim.lr / 10)
    higher = run(zoo.config("higher", lora__rank=32, max_steps=1))
    assert load_config(api.init(zoo.hf(), data, "c.yaml", init_from=higher)).lora.rank == 32
    taught = api.init(zoo.hf(), zoo.train, "b.yaml", objective={"teacher": zoo.hf("qwen3")})
    assert load_config(taught).objective.kind == "distill"


@pytest.mark.slow
def test_a_model_that_runs_one_sample_at_a_time_is_refused_pairs(zoo, tmp_path):
    with pytest.raises(
        UserError, match="objective.kind: dpo needs both answers in one micro-batch"
    ):
        run(pair_config(zoo, tmp_path / "run", stock.saved(zoo, "jamba")))
