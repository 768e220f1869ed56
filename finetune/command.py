"""Runs a command, and shows a user's mistake as one message."""

import atexit
import gc
import json
import logging
import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any, NoReturn

from finetune.errors import Failure, explain, log, start_logging

_COLLECTIONS_BEFORE_A_FULL_ONE = 1000


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


def _quieten_libraries() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # torchao reports each GPU kernel that it can't load.
    logging.getLogger("torchao").setLevel(logging.ERROR)
    logging.getLogger("torch.utils._pytree").addFilter(_is_error)
    # matplotlib reports a slow font cache, and a home folder that it can't write to.
    logging.getLogger("matplotlib").setLevel(logging.ERROR)


def prepare_logging() -> None:
    """A program that has given our log a handler of its own keeps that."""
    if not log.handlers:
        start_logging()
    _quieten_libraries()


def print_as_json(work: Callable[[], dict[str, Any]]) -> int:
    """Leaves standard output to the one object that `work` gives, whose `ok` is the exit status."""
    try:
        with redirect_stdout(sys.stderr):
            result = work()
    except Exception as error:
        print(json.dumps({"ok": False, "error": Failure.of(error)._asdict()}, indent=2))
        raise
    print(json.dumps(result, indent=2))
    return 0 if result["ok"] else 1


def _collect_garbage_less_often() -> None:
    """Each full collection walks all that torch and transformers hold, and one more ends Python.

    By default, they took over a third of a short command's time.
    """
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, _COLLECTIONS_BEFORE_A_FULL_ONE)
    atexit.register(gc.freeze)


def run(main: Callable[[], int | None]) -> NoReturn:
    _collect_garbage_less_often()
    start_logging()
    _quieten_libraries()
    # A notebook names its own backend here. Where that is missing, matplotlib can't be imported.
    os.environ.pop("MPLBACKEND", None)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        sys.exit(main() or 0)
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
        sys.exit(1)
