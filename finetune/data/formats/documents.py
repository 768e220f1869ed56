"""Plain text files."""

from typing import IO

from finetune.data.formats.rows import FileError, Gap, Rows
from finetune.data.values import MAX_RECORD, TOO_LARGE


def _record_length(text: str, limit: int) -> int:
    """All that fits, up to a blank line or else a line's end. 0 if there is neither."""
    if len(text) <= limit:
        return len(text)
    if "\n\n" in text:
        return text.rfind("\n\n") + 1
    return text.rfind("\n") + 1


def read_document(file: IO[str], text_limit: int | None = None) -> Rows:
    """One record, or several if the text is past the limit. A `text_limit` may cut a line."""
    limit = text_limit or MAX_RECORD
    line = 1
    rest = ""
    blank = Gap()
    while buffer := rest + file.read(limit + 1 - len(rest)):
        length = _record_length(buffer, limit) or text_limit
        if not length:
            raise FileError(line, TOO_LARGE)
        text = buffer[:length]
        rest = buffer[length:]
        line_ends = text.count("\n")
        if text.strip():
            yield line, {"text": text}
        else:
            blank.add(line, line_ends, len(text))
        line += line_ends
