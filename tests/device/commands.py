"""Runs `finetune` commands in this process, and compares what two folders' commands produced.

As a module, it runs folders' commands on torchrun's ranks, each with a second device.
"""

import io
import json
import logging
import os
import shlex
import sys
from contextlib import ExitStack, chdir, redirect_stdout
from importlib import import_module
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters

from finetune.backends.launch import on_every_rank
from finetune.checkpoint.format import read_tensors
from finetune.checkpoint.history import read_rows
from finetune.errors import log
from tests.device.counts import counting
from tests.device.runtime import machine_with
from tests.support import shortcuts
from tests.support.launch import newest
from tests.support.steps import worst_error

SCRIPT = "script.json"  # a folder's `commands`, its `gpu` if any, and whether that `traces`
_FIGURES = {
    "train": (
        *("step", "tokens", "target_tokens", "loss", "grad_norm", "reward_margin"),
        *("reward", "kl", "sampler_gap", "tool_calls", "logged/checksum"),
    ),
    "eval": ("step", "eval_loss", "eval_answer_tokens"),
}


def record_path(folder, rank=0):
    return Path(folder, f"rank{rank}.json")


def run_script(folder, rank=0, ranks=1):
    """Runs a folder's commands in it, and records what this rank printed, warned and waited for."""
    script = json.loads(Path(folder, SCRIPT).read_text())
    warnings = io.StringIO()
    printed = []
    earlier_graphs = counters["stats"]["unique_graphs"]
    with ExitStack() as stack:
        stack.enter_context(chdir(folder))
        stack.enter_context(mock.patch.object(log, "handlers", [logging.StreamHandler(warnings)]))
        log.handlers[0].setLevel(logging.WARNING)
        stack.enter_context(mock.patch("finetune.sweep.run_module", _run_here))
        if script["traces"]:
            stack.enter_context(torch.compiler.set_stance(force_backend="aot_eager"))
        if script["gpu"]:
            stack.enter_context(machine_with(script["gpu"], ranks))
        else:  # compiling the CPU's own kernels would outlast these tests
            stack.enter_context(mock.patch("finetune.backends.cpu.start_kernels"))
        counts = stack.enter_context(counting())
        for command in script["commands"]:
            name, *arguments = shlex.split(command)
            module = "finetune.train" if name == "train" else f"utils.{name.replace('-', '_')}"
            with redirect_stdout(io.StringIO()) as output:
                assert _run_here(module, arguments) == (0, 0), f"{command}: {warnings.getvalue()}"
            if name == "generate":
                printed.append(output.getvalue())
            if ranks > 1:
                dist.barrier()
    record = {
        "printed": printed,
        "warnings": warnings.getvalue().splitlines(),
        "launches": counts.launches,
        "graphs": counters["stats"]["unique_graphs"] - earlier_graphs,
        "waits": [[repr(wait), wait.functions] for wait in counts.waits],
    }
    record_path(folder, rank).write_text(json.dumps(record))


def _run_here(module, arguments):
    return import_module(module).main(arguments) or 0, 0


def assert_same_results(got, want, tolerance):
    """Compares every run, evaluation and answer in two folders whose commands have run."""
    runs = sorted(path.parent.relative_to(want) for path in want.rglob("run.json"))
    assert runs
    for run in runs:
        for kind, keys in _FIGURES.items():
            figures = [_figures(folder / run, kind, keys) for folder in (got, want)]
            assert figures[0] == pytest.approx(figures[1], rel=tolerance, abs=tolerance)
        # Adam's first moment is a weighted sum of every step's gradients.
        moments = [_first_moments(folder / run) for folder in (got, want)]
        assert worst_error(*moments) < 10 * tolerance
    for path in want.glob("*/evaluations/*.json"):
        losses = [
            [model["loss"] for model in json.loads(file.read_text())["models"]]
            for file in (got / path.relative_to(want), path)
        ]
        assert losses[0] == pytest.approx(losses[1], rel=tolerance, abs=tolerance)
    assert _answers(got) == _answers(want)


def _figures(run, kind, keys):
    rows = enumerate(read_rows(run, kind))
    figures = {(number, key): row.get(key) for number, row in rows for key in keys}
    return {place: figure for place, figure in figures.items() if figure is not None}


def _first_moments(run):
    """Leaves out those that are all zero, such as an idle expert's gradient."""
    tensors = {name: lazy.load() for name, lazy in read_tensors(newest(run), "exp_avg").items()}
    return {name: tensor for name, tensor in tensors.items() if torch.any(tensor)}


def _answers(folder):
    answers = {"printed": json.loads(record_path(folder).read_text())["printed"]}
    for pattern in ("*answers.jsonl", "metrics.samples.jsonl", "rollouts.jsonl"):
        for path in folder.rglob(pattern):
            rows = map(json.loads, path.read_text().splitlines())
            answers[path.relative_to(folder)] = [row | {"at": None} for row in rows]
    return answers


def _on_ranks(store):
    def on_these_ranks(work, **_):
        return work(store)

    with (
        shortcuts.without_fsync(),
        shortcuts.with_empty_plots(),
        mock.patch("finetune.backends.launch.on_every_rank", on_these_ranks),
        mock.patch("finetune.train.on_every_rank", on_these_ranks),
    ):
        for folder in sys.argv[1:]:
            run_script(folder, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    dist.destroy_process_group()
    return 0


if __name__ == "__main__":
    on_every_rank(_on_ranks)
