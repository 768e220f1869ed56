"""`make gpu-check`: its runner, its report, and that its checks can fail."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial

import psutil
import pytest

from benchmarks.gpu import checks
from benchmarks.gpu.case import Case, Trial
from benchmarks.gpu.cases import CASES
from benchmarks.gpu.report import Report
from benchmarks.gpu.runner import Options, run_cases
from finetune.backends.cpu import CpuRuntime
from finetune.errors import UserError
from tests.support.launch import execute
from tests.support.processes import wait_for

MACHINE = {"device": "cpu"}


def passes(trial):
    began = time.monotonic()
    time.sleep(0.1)
    trial.note({"began": began, "ended": time.monotonic()})


def differs(trial):
    trial.note({"problems": ["It differs."]})


def faults(trial):
    os.kill(os.getpid(), signal.SIGSEGV)


def hangs(trial):
    child = subprocess.Popen(["sleep", "600"])
    trial.note({"pids": [os.getpid(), child.pid], "rate": 1234})
    child.wait()


def results_in(folder):
    return json.loads((folder / "report.json").read_text())["cases"]


def have_ended(pids):
    try:
        return all(
            psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
            for pid in pids
            if psutil.pid_exists(pid)
        )
    except psutil.NoSuchProcess:
        return False  # one went meanwhile, so look again


def figures_of(case, folder):
    figures = {}
    case.run(Trial(case, CpuRuntime(), folder, figures.update))
    return figures


def test_a_hang_and_a_fault_spoil_no_other_case_and_timed_cases_run_alone(tmp_path):
    CpuRuntime()  # so that no case spends its time on the kernels
    cases = {
        "hangs": Case(hangs, "", seconds=3),
        "faults": Case(faults, ""),
        "differs": Case(differs, ""),
        "before": Case(passes, ""),
        "timed": Case(passes, "", timed_on="chats"),
        "after": Case(passes, ""),
    }
    report = Report(tmp_path / "report.md", MACHINE, cases)
    run_cases(cases, Options("cpu", at_once=6), report)
    results = results_in(tmp_path)
    assert report.has_failed and report.summary() == "FAILED: 1 TIMED OUT; 2 FAILED; 3 passed."
    assert results["hangs"]["status"] == "TIMED OUT" and results["hangs"]["rate"] == 1234
    assert "in hangs" in results["hangs"]["output"] and "in faults" in results["faults"]["output"]
    assert "| FAILED. It differs. |" in (tmp_path / "report.md").read_text()
    assert results["before"]["ended"] < results["timed"]["began"]
    assert results["timed"]["ended"] < results["after"]["began"]
    wait_for(partial(have_ended, results["hangs"]["pids"]))


def test_a_killed_check_leaves_a_report_to_continue_and_no_process(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))  # a killed runner leaves its scratch
    cases = {"first": Case(passes, ""), "second": Case(hangs, ""), "third": Case(passes, "")}
    path = tmp_path / "report.md"
    arguments = cases, Options("cpu", at_once=1), Report(path, MACHINE, cases)
    runner = multiprocessing.get_context("fork").Process(target=run_cases, args=arguments)
    runner.start()
    try:
        wait_for(lambda: "pids" in results_in(tmp_path)["second"])
    finally:
        runner.kill()
        runner.join()
    earlier = results_in(tmp_path)
    wait_for(partial(have_ended, earlier["second"]["pids"]))
    assert "Unfinished: 1 passed; 1 started, not ended; 1 not reached." in path.read_text()

    with pytest.raises(UserError, match="its device was cpu, and here it is H100"):
        Report(path, {"device": "H100"}, cases, continues=True)
    report = Report(path, MACHINE, cases, continues=True)
    assert report.unfinished() == ["second", "third"]
    run_cases(dict.fromkeys(report.unfinished(), cases["first"]), Options("cpu", 2), report)
    assert "Passed: 3 passed." in path.read_text()
    assert results_in(tmp_path)["first"] == earlier["first"]


def test_blocks_that_were_not_compiled_and_a_loop_over_experts_fail(monkeypatch, tmp_path):
    def no_compiler(*_, **__):
        raise RuntimeError("no compiler")

    monkeypatch.setattr("torch.compile", no_compiler)
    figures = figures_of(replace(CASES["mixtral"], keys={"static_shapes": True}), tmp_path)
    assert figures["error"] < figures["limit"]
    warning, *silent = figures["problems"]
    assert "no compiler" in warning
    assert "The blocks were not compiled." in silent
    assert "The experts ran without the grouped matmul." in silent


def test_a_wrong_grouped_matmul_fails(monkeypatch, tmp_path):
    assert not figures_of(CASES["grouped"], tmp_path)["problems"]
    monkeypatch.setattr(checks, "grouped_matmul", lambda x, matrices, *_: x @ matrices[0].T)
    assert figures_of(CASES["grouped"], tmp_path)["problems"]


@pytest.mark.slow
def test_the_whole_check_passes_as_a_rehearsal(tmp_path):
    path = tmp_path / "report.md"
    execute([sys.executable, "-m", "benchmarks.gpu", "--device", "cpu", "--report", path])
    results = results_in(tmp_path)
    others = {name: each["status"] for name, each in results.items() if each["status"] != "passed"}
    without_vllm = [case.vllm for case in CASES.values() if case.vllm]
    assert others == dict.fromkeys(["offload", *without_vllm], "skipped")
    for name, case in CASES.items():
        if case.peer:
            assert results[name]["rate"] > 0 and results[case.peer]["rate"] > 0
            assert " ms " in results[name]["profile"].splitlines()[-1]
