"""Runs a command, and shows a user's mistake as one message."""

import atexit
import gc
import json
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any, NoReturn

from finetune.errors import Failure, abandoned_a_call, explain, log, start_logging

_COLLECTIONS_BEFORE_A_FULL_ONE = 1000
_OBJECTS_BEFORE_A_COLLECTION = 10**7
_SECONDS_FOR_THREADS = 5
_UNUSED_BY_PLANNING = ("scipy", "torchao")  # transformers imports them wherever they are installed


def _quieten_libraries() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # torchao reports each GPU kernel that it can't load.
    logging.getLogger("torchao").setLevel(logging.ERROR)
    logging.getLogger("torch.utils._pytree").addFilter(lambda line: line.levelno >= logging.ERROR)
    # matplotlib reports a slow font cache, and a home folder that it can't write to.
    logging.getLogger("matplotlib").setLevel(logging.ERROR)


def prepare_logging() -> None:
    """Starts logging for the Python API, unless the caller has given our log a handler."""
    if not log.handlers:
        start_logging()
    _quieten_libraries()


@contextmanager
def starting_quickly() -> Iterator[None]:
    """Saves seconds in a command that only plans, most of whose time goes to imports."""
    if "torch" not in sys.modules:
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # the proof's tensors are too small for more
    hidden = [package for package in _UNUSED_BY_PLANNING if package not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BEFORE_A_COLLECTION)
    try:
        from transformers import utils

        # transformers remembers these answers. Any other code can still import the packages.
        utils.is_scipy_available()
        utils.is_torchao_available()
    finally:
        for package in hidden:
            del sys.modules[package]
    try:
        yield
    finally:
        # This makes every object old without looking at it, so that no long collection follows.
        gc.freeze()
        gc.unfreeze()
        gc.set_threshold(*thresholds)


def print_as_json(work: Callable[[], dict[str, Any]]) -> int:
    """Prints only `work`'s result on standard output. Returns the exit status for its `ok`."""
    try:
        with redirect_stdout(sys.stderr):
            result = work()
    except Exception as error:
        print(json.dumps({"ok": False, "error": Failure.of(error)._asdict()}, indent=2))
        raise
    print(json.dumps(result, indent=2))
    return 0 if result["ok"] else 1


def _collect_garbage_less_often() -> None:
    """Makes full garbage collections rare, and skips the one at exit.

    Each walks all that torch and transformers hold, which costs over a third of a short command.
    """
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, _COLLECTIONS_BEFORE_A_FULL_ONE)
    atexit.register(gc.freeze)


def run(main: Callable[[], int | None]) -> NoReturn:
    """Runs a command's `main`, and exits with its status."""
    _collect_garbage_less_often()
    start_logging()
    _quieten_libraries()
    # A notebook names its own backend here. Where that is missing, matplotlib can't be imported.
    os.environ.pop("MPLBACKEND", None)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        _exit(main() or 0)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except Exception as error:
        message = explain(error)
        if message is None:
            raise
        print(f"error: {message}", file=sys.stderr)
        _exit(1)


def _exit(status: int) -> NoReturn:
    if abandoned_a_call.is_set():  # Python would wait for those threads for ever.
        sys.stdout.flush()
        timer = threading.Timer(_SECONDS_FOR_THREADS, os._exit, [status])
        timer.daemon = True
        timer.start()
    sys.exit(status)
