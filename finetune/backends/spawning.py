"""Starts shardtune's subprocesses and ranks, and forwards stop signals to them."""

import logging
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from finetune.backends.host import usable_cores
from finetune.backends.launch import SIGNAL_STATUS, handling_stop_signals, under_torchrun
from finetune.errors import OutOfMemory, UserError, brief

_POLL_SECONDS = 0.1
_PACKAGES = Path(__file__).parents[2]


def rank_count(devices: str | int, device: str) -> int:
    """Returns the number of ranks that `--devices` asks for, on the config's `device`."""
    from finetune.backends.detection import detect, gpu_count

    if under_torchrun():
        raise UserError("--devices starts torchrun itself. Under torchrun, leave it out.")
    kind = detect(device)
    present = gpu_count() if kind == "cuda" else None  # any number of ranks may share a CPU
    if devices == "all":
        if present is None and kind != "cpu":
            raise UserError("--devices all can't count these devices. Give their number.")
        return present or 1
    if not str(devices).isdecimal() or int(devices) < 1:
        raise UserError(
            f"--devices takes a whole number above 0, or all, not {brief(devices, 40)}."
        )
    if present is not None and int(devices) > present:
        raise UserError(f"--devices is {devices}, and this machine has {present}. Use all.")
    return int(devices)


def _import_environment() -> dict[str, str]:
    """Returns variables that keep a user's `model` or `utils` folder from shadowing ours."""
    paths = [os.environ.get("PYTHONPATH"), str(_PACKAGES)]
    return {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join(filter(None, paths))}


def _exit_status(code: int) -> int:
    return SIGNAL_STATUS - code if code < 0 else code


def run_module(module: str, arguments: list[str]) -> tuple[int, int]:
    """Runs a module in a subprocess. Returns its status, and the first stop signal or 0."""
    received: list[int] = []
    command = [sys.executable, "-m", module, *arguments]
    with subprocess.Popen(command, env=os.environ | _import_environment()) as process:

        def forward(number: int, _: object) -> None:
            received.append(number)
            process.send_signal(number)

        with handling_stop_signals(forward):
            return _exit_status(process.wait()), next(iter(received), 0)


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    earlier = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(earlier)


def run_ranks(module: str, arguments: list[str], ranks: int) -> int:
    """Runs a module under torchrun on this machine. Returns the first failure's status, or 0."""
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    # The ranks explain their own failures. torchrun would add a page about each.
    for name in list(logging.root.manager.loggerDict):
        if name.startswith(("torch.distributed.elastic", "torch.distributed.run")):
            logging.getLogger(name).setLevel(logging.CRITICAL)
    options = ["--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", str(ranks)]
    parsed = torchrun.parse_args([*options, "-m", module])
    parsed.training_script_args = arguments  # or it would take those that look like its own
    threads = os.environ.get("OMP_NUM_THREADS") or str(max(usable_cores() // ranks, 1))
    try:
        with _environment(_import_environment() | {"OMP_NUM_THREADS": threads}):
            _run_forwarding_signals(lambda: torchrun.run(parsed), ranks)
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode == -signal.SIGKILL:
            raise OutOfMemory(
                f"Rank {rank} was killed, perhaps for lack of memory. `finetune plan` says what "
                "fits. Run the same command to resume from the last checkpoint."
            ) from None
        return _exit_status(failure.exitcode)
    return 0


def _run_forwarding_signals(launch: Callable[[], None], ranks: int) -> None:
    """Runs torchrun in a thread to hide signals from it, or it would kill ranks after 30 s."""
    queue: list[int] = []
    others = set(psutil.Process().children())
    with (
        handling_stop_signals(lambda number, _: queue.append(number)),
        ThreadPoolExecutor() as pool,
    ):
        launcher = pool.submit(launch)
        while wait([launcher], _POLL_SECONDS).not_done:
            children = set(psutil.Process().children()) - others if queue else set()
            if len(children) >= ranks:
                number = queue.pop(0)
                for child in children:
                    with suppress(psutil.NoSuchProcess):
                        child.send_signal(number)
        launcher.result()
