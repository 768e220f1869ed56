"""Runs training in this process, as a command, or many cases in one torchrun."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile

import torch
import yaml
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from finetune.backends.cpu import CpuRuntime
from finetune.checkpoint import format
from finetune.checkpoint.history import read_rows
from finetune.config.parsing import config_from
from finetune.training.trainer import train
from tests.support import fork_server

ROOT = Path(__file__).parents[2]
_SECONDS_FOR_STACKS = 10


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.seen.append(
            (
                str(operator),
                *(
                    tuple(t.shape)
                    for t in tree_leaves((args, result))
                    if isinstance(t, torch.Tensor)
                ),
            )
        )
        return result


def run(config):
    assert train(config_from(config), CpuRuntime()).stopped_by == 0
    return Path(config["run_dir"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(ranks, *options):
    local = ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    return [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        str(ranks),
        *local,
        *options,
    ]


def config_file(config):
    path = Path(config["run_dir"] + ".yaml")
    path.write_text(yaml.safe_dump(config))
    return path


def train_command(config, ranks=0, *options):
    return [
        *(torchrun(ranks, *options) if ranks else [sys.executable]),
        "-m",
        "finetune.train",
        str(config_file(config)),
    ]


def execute(command, check=True, timeout=900, env=None, fresh=False, **options):
    """Runs a command to its end. One of ours is forked, unless it needs a `fresh` interpreter."""
    command = list(map(str, command))
    options.setdefault("cwd", ROOT)
    if not (fresh or env or options.keys() - {"cwd", "input"}) and fork_server.can_fork(command):
        result = _run_forked(command, timeout, **options)
    else:
        env = os.environ | (env or {})
        result = subprocess.run(
            command, capture_output=True, text=True, timeout=timeout, env=env, **options
        )
    assert not (check and result.returncode), result.stdout[-3000:] + result.stderr[-6000:]
    return result


def _run_forked(command, timeout, cwd, input=""):
    with ExitStack() as stack:
        stdin, stdout, stderr = (stack.enter_context(TemporaryFile("a+")) for _ in range(3))
        stdin.write(input)
        stdin.seek(0)
        process = fork_server.fork(command, cwd, stdin, stdout, stderr)
        stack.callback(process.terminate)
        status = process.wait(timeout)
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(command, status, stdout.read(), stderr.read())


def run_cases(ranks, configs, env=None, timeout=900):
    """Each run also records its gradients. See worker.py. A hang shows every thread's stack."""
    if ranks == 1 and env is None:
        from tests.support.worker import run_case

        for config in configs:
            run_case(config, CpuRuntime())
        return
    cases = Path(configs[0]["run_dir"] + ".cases.json")
    cases.write_text(json.dumps(configs))
    launcher = torchrun(ranks) if ranks > 1 else [sys.executable]
    hangs_at = time.time() + timeout - _SECONDS_FOR_STACKS
    try:
        execute(
            [*launcher, "-m", "tests.support.shortcuts", cases, hangs_at],
            timeout=timeout,
            env=env,
            # A long launch can afford it, and its ranks then order sets differently, as real ones.
            fresh=len(configs) >= 12,
        )
    except (AssertionError, subprocess.TimeoutExpired) as error:
        begun = [config["run_dir"] for config in configs if Path(config["run_dir"]).exists()]
        error.add_note(f"The last run to begin: {begun[-1] if begun else 'none'}")
        for path in sorted(cases.parent.glob(f"{cases.name}.stacks*")):
            if stacks := path.read_text():
                error.add_note(f"Rank {path.suffix.removeprefix('.stacks')}: {stacks}")
        raise


def metric(run_dir, key="loss", kind="train"):
    return [row[key] for row in read_rows(Path(run_dir), kind)]


def run_file(run_dir):
    return json.loads(Path(run_dir, "run.json").read_text())


def assert_never_began(run_dir):
    """The launch was refused, and has left only the record of that."""
    assert sorted(os.listdir(run_dir)) == [".lock", "run.json", "run.log"]
    assert run_file(run_dir)["status"] == "failed"


def newest(run_dir):
    return next(iter(format.checkpoints(Path(run_dir)).values()))


def weights(run_dir):
    return {
        name: lazy.load() for name, lazy in format.read_tensors(newest(run_dir), "weights").items()
    }


def gradients(run_dir):
    return load_file(f"{run_dir}.grads")


def assert_same_tensors(got, want, tolerance=1e-5):
    assert got.keys() == want.keys() and want
    for name in want:
        torch.testing.assert_close(
            got[name],
            want[name],
            atol=tolerance,
            rtol=tolerance,
            msg=lambda text, n=name: f"{n}: {text}",
        )


def assert_identical(got, want):
    assert_same_tensors(weights(got), weights(want), 0)
    for key, kind in (
        ("step", "train"),
        ("loss", "train"),
        ("step", "eval"),
        ("eval_loss", "eval"),
    ):
        assert metric(got, key, kind) == metric(want, key, kind)


def assert_same_run(got, want, tolerance=1e-5):
    """Loss, gradient norm, evaluation, sample answers, and every gradient of every step."""
    for key, kind in (("loss", "train"), ("grad_norm", "train"), ("eval_loss", "eval")):
        torch.testing.assert_close(
            metric(got, key, kind), metric(want, key, kind), atol=tolerance, rtol=tolerance
        )
    for key, kind in (("tokens", "train"), ("target_tokens", "train"), ("answer", "samples")):
        assert metric(got, key, kind) == metric(want, key, kind)
    assert_same_tensors(gradients(got), gradients(want), tolerance)
    assert max(tensor.abs().max() for tensor in gradients(want).values()) > 1000 * min(
        tolerance, 1e-5
    )


def facts(run_dir, rank):
    return json.loads(Path(f"{run_dir}.rank{rank}").read_text())
