"""Runs a command, and shows a user's mistake as one message."""

import logging
import os
import sys
from collections.abc import Callable
from typing import NoReturn

from finetune.errors import explain, start_logging


def run(main: Callable[[], int | None]) -> NoReturn:
    start_logging()
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    logging.getLogger("torchao").setLevel(
        logging.ERROR
    )  # it reports each GPU kernel that it can't load
    logging.getLogger("torch.utils._pytree").addFilter(
        lambda record: record.levelno >= logging.ERROR
    )
    for stream in (sys.stdout, sys.stderr):
        getattr(stream, "reconfigure", lambda **_: None)(errors="backslashreplace")
    try:
        sys.exit(main() or 0)
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # as with `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except Exception as error:
        if (message := explain(error)) is None:
            raise
        print(f"error: {message}", file=sys.stderr)
        sys.exit(1)
