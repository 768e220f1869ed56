"""The errors that a user can fix, each shown as one message, and the log."""

import difflib
import errno
import importlib
import logging
import os
import re
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

log = logging.getLogger("shardtune")
# It is set once a user's function has run out of time, and may have left threads hanging.
abandoned_a_call = threading.Event()

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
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
    """An error whose message names the file, line or key at fault, and the remedy."""

    kind = "invalid_input"  # what a script reads in place of the message


class MissingFile(UserError):
    """A data source, a model or a checkpoint is not where it was said to be."""

    kind = "missing_file"


class BadData(UserError):
    """The data was found, and can't be trained on as it is."""

    kind = "bad_data"


class Unavailable(UserError):
    """A hub or a store refused us, or could not be reached."""

    kind = "unavailable"


class MissingPackage(UserError):
    kind = "missing_package"


class DifferentRun(UserError):
    """The run folder, or its mirror, holds a run that this config can't resume."""

    kind = "different_run"


class NonFinite(UserError):
    kind = "diverged"


class RolloutFailed(UserError):
    """A step's answers can't be sampled or scored. Every rank raises this at the same step."""

    kind = "rollout_failed"


class NothingToLearn(RolloutFailed):
    """No answer has been better than another to the same prompt, since the run began."""

    kind = "nothing_to_learn"


class OutOfMemory(UserError):
    kind = "out_of_memory"


class DiskError(UserError):
    """The disk is full, or permission was denied."""

    kind = "disk"


class Failure(NamedTuple):
    """An error in the form that JSON output and a run's status report it."""

    kind: str
    message: str

    @staticmethod
    def of(error: BaseException) -> "Failure":
        message = explain(error)
        if message is None:
            return Failure("internal", "".join(traceback.format_exception(error)))
        if isinstance(error, UserError):
            return Failure(error.kind, message)
        if isinstance(error, FileNotFoundError):
            return Failure(MissingFile.kind, message)
        return Failure(DiskError.kind, message)

    @property
    def is_a_bug(self) -> bool:
        """Says whether it is a bug in shardtune, in which case its message is a traceback."""
        return self.kind == "internal"


def explain(error: BaseException) -> str | None:
    """Returns the message for an error that the user can fix, or None for a bug of ours."""
    if isinstance(error, UserError):
        return printable(str(error))
    if not isinstance(error, OSError) or not error.errno:
        return None
    remedy = _OS_REMEDIES.get(error.errno)
    if error.filename:
        return printable(f"{error.filename}: {error.strerror}. {remedy or 'Check the path.'}")
    if remedy:
        return printable(f"{error.strerror}. {remedy}")
    return None


def os_error_behind(error: BaseException | None) -> OSError | None:
    """Returns the OSError, such as a full disk, that torch.save or a Rust library wrapped."""
    while error is not None:
        if isinstance(error, OSError) and error.errno:
            return error
        if in_rust := re.search(r"\(os error (\d+)\)", str(error)):
            number = int(in_rust[1])
            return OSError(number, os.strerror(number))
        error = error.__context__
    return None


def cause_of(error: Exception) -> str:
    """Returns the cause as a sentence, for a warning that adds a remedy of its own."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        place = f"{error.filename}: " if error.filename else ""
        return f"{place}{error.strerror}."
    return f"{type(error).__name__}: {brief(error)}."


@contextmanager
def warning_on_failure(consequence: str) -> Iterator[None]:
    """Turns an exception into a warning, for work that is not worth ending a run for."""
    try:
        yield
    except Exception as error:
        log.warning(f"{cause_of(error)} {consequence}")


@contextmanager
def without_warnings() -> Iterator[None]:
    """Silences every library's log, and ours."""
    earlier = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(earlier)


def install_command(extra: str) -> str:
    return f"pip install 'shardtune[{extra}]'"


def need(module: str, feature: str, extra: str) -> Any:
    """Imports an optional dependency, which our `extra` installs."""
    try:
        return importlib.import_module(module)
    except Exception as error:  # one built for another torch fails in any way
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        if missing and f"{module}.".startswith(f"{missing}."):
            raise MissingPackage(
                f"{feature} needs {missing}. Run: {install_command(extra)}"
            ) from error
        raise MissingPackage(
            f"{feature} needs {module}, which is installed but fails to import "
            f"({type(error).__name__}: {brief(error)}). "
            "Install a version that suits the other packages here."
        ) from error


def note(message: str) -> None:
    """Logs a message that is no warning to standard error, to keep it out of piped output."""
    log.info(message, extra={"is_note": True})


def printable(text: str) -> str:
    """Escapes the characters with which users' text could drive a terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def brief(value: object, limit: int = 200) -> str:
    """Returns the value as one line of text, truncated to `limit` characters."""
    text = " ".join(str(value)[: 4 * limit].split())
    if len(text) > limit:
        return text[:limit] + "..."
    return text


def nearest(word: str, known: Iterable[str]) -> str:
    """Returns a sentence that suggests the closest known name, or lists them all."""
    known = list(known)
    matches = difflib.get_close_matches(word.lower().strip(), known, n=1, cutoff=0.5)
    if matches:
        return f"Did you mean {matches[0]}?"
    return f"Known: {', '.join(known)}."


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if hasattr(record, "is_on_the_bar"):  # the progress bar shows it already
            return
        message = printable(record.getMessage())
        # The streams are looked up each time: the progress bar replaces them while it is shown.
        if record.levelno >= logging.WARNING:
            print(f"warning: {message}", file=sys.stderr, flush=True)
        elif hasattr(record, "is_note"):
            print(message, file=sys.stderr, flush=True)
        else:
            print(message, file=sys.stdout, flush=True)


def start_logging(speak: bool = True) -> None:
    log.handlers = [_Handler()]
    log.propagate = False
    log.setLevel(logging.INFO if speak else logging.CRITICAL)
