"""Whole runs of models with experts: what they show of the balance, and the loss that they add."""

import json

import pytest
import torch
import transformers
from transformers.models.mixtral import modeling_mixtral

from finetune.checkpoint.history import read_rows
from finetune.config.parsing import config_from
from finetune.data.dataset import Dataset
from finetune.errors import UserError
from finetune.io.hub import locate
from finetune.tokenizer.opening import open_codec
from tests.support import stock, tiny
from tests.support.against_peft import load_stock, samples_of_step
from tests.support.balance import stock_loads, stock_step
from tests.support.launch import (
    assert_identical,
    assert_same_run,
    facts,
    metric,
    run,
    run_cases,
    run_file,
)

KEY = "router_aux_loss_coef"
FULL = {"lora__enable": False, "optim__lr": 3e-4, "max_steps": 2}


def first_row(run_dir):
    return read_rows(run_dir, "train")[0]


@pytest.mark.parametrize(
    "backbone, stated, given, coefficient",
    [
        ("native", 0.1, None, 0.1),
        ("transformers", 0.1, None, 0.1),
        ("native", 0.1, 2, 2),
        ("native", 0.1, 0, 0),
        ("native", 0.9, None, 0.001),
    ],
)
def test_a_run_adds_the_models_own_loss_and_logs_it_apart(
    zoo, tmp_path, capsys, backbone, stated, given, coefficient
):
    folder = zoo.hf("mixtral", **{KEY: stated, "output_router_logits": True})
    keys = FULL | {"max_steps": 1, "backbone": backbone, "num_microbatches": 2, KEY: given}
    config = zoo.config(tmp_path / "run", folder, no_eval=True, **keys)
    row = first_row(run(config))

    model = load_stock(folder)
    loss, aux_loss = stock_step(model, samples_of_step(1, config_from(config), ranks=2))
    (loss + coefficient * aux_loss).backward()
    norm = torch.nn.utils.get_total_norm([each.grad for each in model.parameters()])
    assert row["loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert row["grad_norm"] == pytest.approx(norm.item(), rel=1e-5)
    assert row.get("aux_loss") == (
        pytest.approx(aux_loss.item(), rel=1e-5) if coefficient else None
    )
    assert run_file(tmp_path / "run")["identity"][KEY] == coefficient
    assert ("would outweigh" in capsys.readouterr().err) == (stated == 0.9)


def test_the_loss_scale_and_the_evaluation_leave_it_alone(zoo, tmp_path):
    runs = {"plain": {KEY: 0}, "wide": {KEY: 5}, "narrow": {KEY: 5, "dtype": "float16"}}
    for name, keys in runs.items():
        run(zoo.config(tmp_path / name, zoo.hf("mixtral"), **FULL | keys | {"max_steps": 1}))
    plain, wide, narrow = (first_row(tmp_path / name)["grad_norm"] for name in runs)
    assert narrow == pytest.approx(wide, rel=0.02) and wide > 1.2 * plain
    before = [metric(tmp_path / name, "eval_loss", "eval")[0] for name in ("plain", "wide")]
    assert before[0] == pytest.approx(before[1], rel=1e-6)


def test_a_config_that_states_no_coefficient_has_transformers_default(zoo, tmp_path):
    folder, _ = zoo.mistral("mixtral")
    run(zoo.config(tmp_path / "run", folder, no_eval=True, **FULL | {"max_steps": 1}))
    defaults = {transformers.MixtralConfig, transformers.Qwen3MoeConfig}
    assert {getattr(kind(), KEY) for kind in defaults} == {
        run_file(tmp_path / "run")["config"][KEY]
    }


def many_experts(zoo):
    """Returns a model with more experts than a short step reaches."""
    return zoo.hf("qwen3-moe", num_experts=64, num_experts_per_tok=1, moe_intermediate_size=8)


def test_the_user_sees_the_idle_experts(zoo, tmp_path):
    config = zoo.config(tmp_path / "run", many_experts(zoo), max_steps=1, no_eval=True)
    row = first_row(run(config))
    loads = stock_loads(load_stock(many_experts(zoo)), samples_of_step(1, config_from(config), 1))
    idle = int((loads == 0).sum())
    assert (row["idle_experts"], row["experts"]) == (idle, 128) and idle
    assert not row.keys() & {"aux_loss", "busiest_rank_share"}
    assert f"{idle}/128 experts idle" in (tmp_path / "run/run.log").read_text()
    assert f"{idle} of 128 experts got no tokens" in (tmp_path / "run/report.html").read_text()


# Resuming


def test_a_run_keeps_its_coefficient_and_an_earlier_releases_run_has_none(zoo, tmp_path):
    def config(name, **keys):
        return zoo.config(tmp_path / name, zoo.hf("mixtral", **{KEY: 0.05}), **FULL | keys)

    run_cases(1, [config("whole", **{KEY: 0}), config("run", stop_after=1, **{KEY: 0})])
    record = run_file(tmp_path / "run")
    del record["config"][KEY], record["identity"][KEY]
    (tmp_path / "run/run.json").write_text(json.dumps(record))
    with pytest.raises(UserError, match=f"{KEY} was 0.0, and is now 0.5"):
        run(config("run", **{KEY: 0.5}))
    assert_identical(run(config("run")), tmp_path / "whole")


# What has no such loss


def test_under_lora_the_key_is_refused_and_the_models_switch_is_remarked_on(zoo, tmp_path, capsys):
    with pytest.raises(UserError, match=f"{KEY} needs lora.enable: false"):
        config_from(zoo.config(tmp_path / "run", **{KEY: 0.1}))
    folder = zoo.hf("mixtral", output_router_logits=True)
    row = first_row(run(zoo.config(tmp_path / "run", folder, max_steps=1, no_eval=True)))
    assert "no load-balancing loss is added" in capsys.readouterr().err
    assert "aux_loss" not in row


def test_a_model_without_the_loss_gets_none(zoo, tmp_path, capsys):
    config = zoo.config(tmp_path / "run", stock.saved(zoo, "deepseek_v3"), no_eval=True, **FULL)
    with pytest.raises(UserError, match="transformers gives this model no load-balancing loss"):
        run(config | {KEY: 0.1})
    row = first_row(run(config))
    assert "aux_loss" not in row and row["experts"] == 4
    assert "The routers train without a load-balancing loss" in capsys.readouterr().err


def test_a_loss_of_another_form_is_told_of_by_name(zoo, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(modeling_mixtral, "load_balancing_loss_func", lambda *_: 0)
    keys = FULL | {"backbone": "transformers", "max_steps": 1, "no_eval": True}
    config = zoo.config(tmp_path / "run", zoo.hf("mixtral"), **keys)
    with pytest.raises(UserError, match="mixtral's load_balancing_loss_func differs"):
        run(config | {KEY: 0.1})
    assert "aux_loss" not in first_row(run(config))
    assert "train without a load-balancing loss: mixtral's" in capsys.readouterr().err


# Several ranks

BALANCED = FULL | {KEY: 0.7, "epsilon": 1e-6, "records_per_step": 6, "pass_size": 24}
# name: ranks, model, parallel keys, other keys
LAYOUTS = {
    "expert": (2, "gpt_oss", {"expert": 2}, {}),
    "one-microbatch-each": (2, "mixtral", {"expert": 2}, {"pass_size": 512}),
    "kept-gathered": (4, "mixtral", {}, {}),
    "expert-fsdp": (4, "mixtral", {"expert": 2, "reshard": True}, {}),
    "tensor-context": (4, "mixtral", {"tensor": 2, "context": 2}, {}),
    "pipeline-fsdp": (4, "mixtral", {"pipeline": 2}, {}),
    "expert-context": (4, "gpt_oss", {"expert": 2, "context": 2}, {}),
}


@pytest.fixture(scope="module")
def layout_runs(zoo, tmp_path_factory):
    """Gives a layout's config and its run on one process. Those of as many ranks share a launch."""
    root = tmp_path_factory.mktemp("balancing")

    def config(name, kind, **keys):
        folder = zoo.hf(kind) if kind in tiny.FAMILIES else stock.saved(zoo, kind)
        return zoo.config(root / name, folder, **BALANCED | keys)

    def of(name):
        ranks, kind, _, _ = LAYOUTS[name]
        if not (root / name).exists():
            chosen = [(other, *case) for other, case in LAYOUTS.items() if case[0] == ranks]
            run_cases(ranks, [config(n, k, parallel=p, **keys) for n, _, k, p, keys in chosen])
        if not (root / kind).exists():
            run_cases(1, [config(kind, kind, pass_size=512)])
        return root / name, root / kind

    return of


def cases(names):
    return [pytest.param(n, marks=pytest.mark.slow if LAYOUTS[n][0] > 2 else ()) for n in names]


@pytest.mark.parametrize("name", cases(LAYOUTS))
def test_several_ranks_balance_as_one_process_does(layout_runs, name):
    got, want = layout_runs(name)
    assert (facts(got, 0)["passes"] == [1, 1]) == (name == "one-microbatch-each")
    assert_same_run(got, want, 2e-5)
    assert metric(got, "aux_loss") == pytest.approx(metric(want, "aux_loss"), rel=1e-5)
    for key in ("experts", "idle_experts"):
        assert metric(got, key) == metric(want, key)


@pytest.mark.parametrize("name", cases(["expert", "expert-fsdp", "expert-context"]))
def test_the_busiest_ranks_share_is_that_of_transformers_routing(layout_runs, name):
    got, _ = layout_runs(name)
    config = config_from(run_file(got)["config"])
    data = Dataset.prepare(config, open_codec(locate(config.model_id_or_path), None))
    samples = [sample for pack in next(data.step_packs(1)) for sample in pack.samples()]
    loads = stock_loads(load_stock(config.model_id_or_path), samples)
    by_rank = loads.view(len(loads), 2, -1).sum(2)
    share = (by_rank.amax(1) / by_rank.sum(1)).mean().item()
    assert first_row(got)["busiest_rank_share"] == pytest.approx(share) and share > 0.5
    assert f"busiest rank {share:.1%} (even 50.0%)" in (got / "run.log").read_text()
    last = metric(got, "busiest_rank_share")[-1]
    assert f"busiest rank got {last:.1%}" in (got / "report.html").read_text()
