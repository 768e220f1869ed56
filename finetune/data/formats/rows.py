"""What every reader yields, and the checks that they share."""

import re
from collections.abc import Callable, Iterator
from typing import IO, Any

from finetune.data.values import MAX_RECORD
from finetune.tokenizer.conversation import RecordError

# JSON text still to parse, a record, or the reason why there is none.
Raw = str | dict[str, Any] | RecordError
Rows = Iterator[tuple[int, Raw]]  # each with its line
# Takes a warning about the file: what follows its name in a sentence, and then the remedy.
Remark = Callable[[str], None]

# What the surrogateescape error handler makes of bytes that are not UTF-8.
UNDECODABLE = re.compile("[\udc80-\udcff]")
NOT_UTF8 = (
    "the text is not UTF-8, and guessing its encoding could change it. Save the file as UTF-8"
)
_SKIPPED_AT_ONCE = 2**20


class FileError(Exception):
    """A fault that hides the rest of the file."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(line, cause)
        self.line = line
        self.cause = cause


def is_undecodable(text: str) -> bool:
    return not text.isascii() and UNDECODABLE.search(text) is not None


def bounded_lines(file: IO[str]) -> Iterator[str]:
    """A line past the limit comes out cut just past it, and is never held whole."""
    while line := file.readline(MAX_RECORD + 2):
        if len(line) > MAX_RECORD:
            rest = line
            while rest and not rest.endswith("\n"):
                rest = file.readline(_SKIPPED_AT_ONCE)
        yield line
