"""The run folder's copy of what a run says, with the time of each line."""

import logging
from contextlib import suppress
from datetime import UTC, datetime

from finetune.errors import printable
from finetune.run.folder import LOG_FILE, RunFolder


class LogFile(logging.Handler):
    """It opens the file for each message, and so follows a run that has moved."""

    def __init__(self, folder: RunFolder) -> None:
        super().__init__()
        self.folder = folder

    def emit(self, record: logging.LogRecord) -> None:
        self.write(record.levelname, record.getMessage())

    def write(self, level: str, message: str) -> None:
        run_dir = self.folder.path
        if not self.folder.holds(run_dir):
            return
        time = datetime.now(UTC).isoformat(timespec="seconds")
        lines = [f"{time} {level:7} {line}\n" for line in printable(message).splitlines() if line]
        # The terminal has had the message, and a full disk is reported by what needs the room.
        with suppress(OSError), (run_dir / LOG_FILE).open("a", encoding="utf-8") as file:
            file.writelines(lines)
