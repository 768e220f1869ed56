"""`sweep`, and the comparison of runs."""

import os
from pathlib import Path

import pytest

from finetune.config.request import grid, read_axes
from finetune.errors import UserError
from tests.support.launch import config_file, metric, run
from utils import report, sweep


@pytest.mark.extended
def test_a_sweep_survives_divergence_tokenizes_once_and_resumes(zoo, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("SHARDTUNE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CXX", "none")  # or each new cache would compile the kernels
    config = zoo.config(tmp_path / "runs", checkpoint=False)
    arguments = [str(config_file(config)), "--optim.lr", "1e30,1e-2", "--max_steps", "4"]
    assert sweep.main(arguments) == 0
    assert len(list((tmp_path / "cache/data").glob("*/"))) == 2  # training's and evaluation's
    table = capfd.readouterr().out.rpartition("Eval loss")[2]
    alone = run(
        config | {"run_dir": str(tmp_path / "alone"), "max_steps": 4, "optim": {"lr": 1e-2}}
    )
    best = tmp_path / "runs/optim.lr=1e-2"
    assert metric(best) == pytest.approx(metric(alone), abs=1e-5)
    assert f"{metric(best, 'eval_loss', 'eval')[-1]:.4f}" in table
    assert "diverged at step" in table and "Only optim.lr=1e-2 finished" in table
    page = (tmp_path / "runs/sweep.html").read_text().partition("Settings that differ")[2]
    assert "optim.lr" in page and "max_steps" not in page

    times = metric(best, "at")
    assert sweep.main(arguments) == 0
    assert metric(best, "at") == times and "has diverged before" in capfd.readouterr().out


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--optim.lrr 1,2", "optim.lrr.*Did you mean"),
        ("--optim.lr 1e-4,fast", "optim.lr"),
        ("--optim.lr 1e-4,0.0001", "same run"),
        ("--optim.lr 1e-4,", "empty value"),
        ("--optim.lr 1e-4", "Nothing to sweep"),
        ("--seed 1,2 --seed 3", "given twice"),
    ],
)
def test_a_mistake_is_named_before_any_run(zoo, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        sweep.main([str(config_file(zoo.config(tmp_path / "runs"))), *flags.split()])
    assert not (tmp_path / "runs").exists()


def test_a_grid_has_every_combination_each_in_a_folder_of_its_own(zoo):
    texts = [
        ("lora.targets", "[wq,wk],[w1]"),
        ("data.instruct_data", "../a/x,../a_x"),
        ("seed", "5"),
    ]
    folder, points = grid(zoo.config("runs"), read_axes(texts), "config")
    found = [(point.config.lora.targets, point.config.data.instruct_data) for point in points]
    assert found == [(t, d) for t in (["wq", "wk"], ["w1"]) for d in ("../a/x", "../a_x")]
    folders = {Path(os.path.normpath(point.config.run_dir)) for point in points}
    assert len(folders) == 4 and {own.parent for own in folders} == {folder} == {Path("runs")}


def test_a_comparison_shows_what_differs_and_replaces_only_itself(
    zoo, tmp_path, capsys, real_plots
):
    first = run(zoo.config(tmp_path / "<b>a"))
    second = run(zoo.config(tmp_path / "b", lora__rank=2, data__eval_instruct_data=zoo.train))
    out = tmp_path / "both.html"
    for _ in range(2):
        report.main([str(first), str(second), "--out", str(out)])
    assert "evaluated on different samples" in capsys.readouterr().err
    page = out.read_text()
    assert page.count("<svg") == 4 and "<b>" not in page and "lora.rank" in page
    out.write_text("mine")
    with pytest.raises(UserError, match="is no report"):
        report.main([str(first), str(second), "--out", str(out)])
