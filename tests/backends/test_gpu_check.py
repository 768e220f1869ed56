"""`make gpu-check`, rehearsed on the CPU."""

import sys

import pytest

from benchmarks.gpu import paths
from benchmarks.gpu.report import Report
from finetune.backends.cpu import CpuRuntime
from tests.support.launch import execute

COMMAND = [sys.executable, "-m", "benchmarks.gpu"]


def test_blocks_that_were_not_compiled_fail_the_check(monkeypatch, tmp_path):
    def no_compiler(*_, **__):
        raise RuntimeError("no compiler")

    monkeypatch.setattr("torch.compile", no_compiler)
    figures = paths.check_step(CpuRuntime(), paths.CASES["int8"])
    assert figures["error"] < figures["limit"]
    report = Report(tmp_path / "report.md", {})
    report.add_check("int8", figures)
    report.finish(1)
    assert report.failures == ["int8"]
    assert "FAILED. Compiled blocks failed their check" in (tmp_path / "report.md").read_text()


def test_a_wrong_grouped_product_fails_the_check(monkeypatch):
    assert not paths.check_grouped_products(CpuRuntime())["failure"]
    monkeypatch.setattr(paths, "grouped_matmul", lambda x, matrices, ends: x @ matrices[0].T)
    assert paths.check_grouped_products(CpuRuntime())["failure"]


@pytest.mark.slow
def test_the_speed_half_reports_both_sides_and_a_profile(tmp_path):
    options = "--device cpu --small --seq_len 128 --steps 2 --only speed --quantize int8"
    execute([*COMMAND, *options.split(), "--report", tmp_path / "report.md"])
    text = (tmp_path / "report.md").read_text()
    assert text.count("| Passed |") == 3 and "_LoraMatmulBackward" in text
