"""A user's mistake is one exception type, shown as one message."""

import difflib
import errno
import importlib
import logging
import re
import sys
from collections.abc import Iterable
from typing import Any

log = logging.getLogger("shardtune")

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_OS_REMEDIES = {
    errno.ENOSPC: "Free some space, then run the same command again.",
    errno.EDQUOT: "Free some space, then run the same command again.",
    errno.EFBIG: "Raise the file size limit, then run the same command again.",
    errno.EACCES: "Check its permissions, or choose another path.",
    errno.EPERM: "Check its permissions, or choose another path.",
    errno.EROFS: "Choose a path on a writable disk.",
}


class UserError(Exception):
    """Names the file, line or key at fault, and the remedy."""


def explain(error: BaseException) -> str | None:
    """The message for a fault that the user can mend, or None for a defect of ours."""
    if isinstance(error, UserError):
        return printable(str(error))
    if (
        isinstance(error, OSError)
        and error.errno
        and (error.filename or error.errno in _OS_REMEDIES)
    ):
        place = f"{error.filename}: " if error.filename else ""
        return printable(
            f"{place}{error.strerror}. {_OS_REMEDIES.get(error.errno, 'Check the path.')}"
        )
    return None


def need(module: str, feature: str, package: str) -> Any:
    """Imports an optional dependency."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(f"{feature} needs {package}. Run: pip install {package}") from error


def printable(text: str) -> str:
    """Escapes the characters with which users' text could drive a terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def brief(value: object, limit: int = 200) -> str:
    text = " ".join(str(value)[: 4 * limit].split())
    return text if len(text) <= limit else text[:limit] + "..."


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest known name, or lists them all."""
    known = list(known)
    matches = difflib.get_close_matches(word.lower().strip(), known, 1, 0.5)
    return f"Did you mean {matches[0]}?" if matches else f"Known: {', '.join(known)}."


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        # The streams are looked up each time: the progress bar replaces them while it is shown.
        stream = sys.stderr if warning else sys.stdout
        print(
            ("warning: " if warning else "") + printable(record.getMessage()),
            file=stream,
            flush=True,
        )


def start_logging(speak: bool = True) -> None:
    log.handlers, log.propagate = [_Handler()], False
    log.setLevel(logging.INFO if speak else logging.CRITICAL)
