"""Starts other processes of ours, and passes on the signals that ask them to stop."""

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
from finetune.backends.launch import SIGNAL_STATUS, hearing_stop_signals, under_torchrun
from finetune.errors import OutOfMemory, UserError, brief

_POLL_SECONDS = 0.1
_PACKAGES = Path(__file__).parents[2]


def rank_count(devices: str | int, device: str) -> int:
    """Of `--devices`, for the config's `device`."""
    from finetune.backends.detection import device_count, is_on_the_host

    if under_torchrun():
        raise UserError("--devices starts torchrun itself. Under torchrun, leave it out.")
    present = device_count(device)
    if devices == "all":
        if present is None and not is_on_the_host(device):
            raise UserError("--devices all can't count these devices. Give their number.")
        return present or 1
    if not str(devices).isdecimal() or int(devices) < 1:
        raise UserError(
            f"--devices takes a whole number above 0, or all, not {brief(devices, 40)}."
        )
    if present is not None and int(devices) > present:
        raise UserError(f"--devices is {devices}, and this machine has {present}. Use all.")
    return int(devices)


def _finding_our_packages() -> dict[str, str]:
    """`python -m` would let a folder of the user's, such as model or utils, stand in for ours."""
    paths = [os.environ.get("PYTHONPATH"), str(_PACKAGES)]
    return {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join(filter(None, paths))}


def _status(code: int) -> int:
    return SIGNAL_STATUS - code if code < 0 else code


def run_module(module: str, arguments: list[str]) -> tuple[int, int]:
    """In a process of its own. Gives its status, and the first stop signal that was heard."""
    heard: list[int] = []
    command = [sys.executable, "-m", module, *arguments]
    with subprocess.Popen(command, env=os.environ | _finding_our_packages()) as process:

        def pass_on(number: int, _: object) -> None:
            heard.append(number)
            process.send_signal(number)

        with hearing_stop_signals(pass_on):
            return _status(process.wait()), next(iter(heard), 0)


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
    """Under torchrun, on this machine. Gives the status of the first rank that fails, or 0."""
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
        with _environment(_finding_our_packages() | {"OMP_NUM_THREADS": threads}):
            _passing_signals_on(lambda: torchrun.run(parsed), ranks)
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        if failure.exitcode == -signal.SIGKILL:
            raise OutOfMemory(
                f"Rank {rank} was killed, perhaps for lack of memory. `finetune plan` says what "
                "fits. Run the same command to go on from the last checkpoint."
            ) from None
        return _status(failure.exitcode)
    return 0


def _passing_signals_on(launch: Callable[[], None], ranks: int) -> None:
    """In the main thread, torchrun would hear them, and kill ranks that need over 30 s to save."""
    heard: list[int] = []
    others = set(psutil.Process().children())
    with hearing_stop_signals(lambda number, _: heard.append(number)), ThreadPoolExecutor() as pool:
        launcher = pool.submit(launch)
        while wait([launcher], _POLL_SECONDS).not_done:
            children = set(psutil.Process().children()) - others if heard else set()
            if len(children) >= ranks:
                number = heard.pop(0)
                for child in children:
                    with suppress(psutil.NoSuchProcess):
                        child.send_signal(number)
        launcher.result()
