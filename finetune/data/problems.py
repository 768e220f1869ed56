"""Reports bad records, with one message and a count for each cause."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from finetune.data.column_roles import LostFields
from finetune.data.copies import DataFile
from finetune.data.encoding import Encoded, Problem
from finetune.data.sources.source import Source
from finetune.errors import BadData

LISTED = 10
_PLACES_LISTED = 5
# A run that must stop reads this much further, for a count, and not a huge file to its end.
_CHUNKS_READ_PAST_A_FAULT = 32
# This matches what differs between records with the same fault: numbers, ids, names and details.
_PARTICULARS = re.compile(
    r"\d[\d,]*|\([^()]{12,}\)|(?<=with id )\S+|(?<=call to )\S+|(?<=text of )\S+"
    r"|(?<=arguments of )\S+|(?<=has the role )[^.]+"
    r"|(?<=the image ).+?(?= (is|was|has|does|can't|redirects) )"
)


def describe(path: DataFile, line: int, cause: str) -> str:
    return f"{path}, line {line}: {cause}."


@dataclass
class _Cause:
    text: str
    count: int = 0
    places: list[tuple[DataFile, int]] = field(default_factory=list)  # the first few

    def message(self) -> str:
        (path, line), *others = self.places
        message = describe(path, line, self.text)
        if not others:
            return message
        places = []
        for other_path, other_line in others:
            same_file = other_path == path
            places.append(f"line {other_line}" if same_file else f"{other_path}:{other_line}")
        if self.count > len(self.places):
            places.append("...")
        return f"{message} {self.count:,} records have this fault (also {', '.join(places)})."


class Causes:
    """Groups bad records by the cause of their fault."""

    def __init__(self) -> None:
        self._causes: dict[str, _Cause] = {}

    def add(self, path: DataFile, line: int, text: str) -> None:
        cause = self._causes.setdefault(_PARTICULARS.sub("", text), _Cause(text))
        cause.count += 1
        if len(cause.places) < _PLACES_LISTED:
            cause.places.append((path, line))

    def messages(self, limit: int | None = LISTED) -> list[str]:
        causes = list(self._causes.values())
        messages = [cause.message() for cause in causes[:limit]]
        if rest := causes[len(messages) :]:
            count = sum(cause.count for cause in rest)
            messages.append(f"{count:,} more records are bad, for {len(rest):,} other cause(s).")
        return messages


class BadRecordCheck:
    """Stops a run at one source's bad records, as data.on_error says, and at unused text."""

    def __init__(self, source: Source, stops: bool, is_new_run: bool) -> None:
        self.lost = LostFields()
        self.is_new_run = is_new_run
        self.source = source
        self.stops = stops
        self.causes = Causes()
        self.chunks_since_fault = 0

    def _add(self, problems: Iterable[Problem]) -> None:
        for problem in problems:
            path = self.source.files[problem.file]
            if problem.fatal:
                raise BadData(describe(path, problem.line, problem.cause))
            if self.stops:
                self.causes.add(path, problem.line, problem.cause)

    def _stop(self, *more: str) -> None:
        advice = (
            "Fix these, or set data.on_error: skip. "
            "`finetune validate-data --save_reports` lists every bad record."
        )
        if self.source.is_eval:  # such as a contest's test file, which has no answers
            advice += " To train without evaluating, add:\n    --no_eval true"
        raise BadData("\n".join([*self.causes.messages(), *more, advice]))

    def check_chunk(self, chunk: Encoded) -> None:
        """Takes a chunk as it is tokenized, and stops the run some chunks after the first fault."""
        self._add(chunk.problems)
        for name, lost in chunk.lost.items() if self.is_new_run else ():
            self.lost.add(name, self.source, self.source.files[lost.file], lost.line, lost.count)
        if self.causes.messages() or self.lost.counts:
            self.chunks_since_fault += 1
        if self.chunks_since_fault > _CHUNKS_READ_PAST_A_FAULT:
            self.lost.require_none()
            self._stop(f"The rest of {self.source.name} was not read, and may hold more.")

    def check_all(self, problems: Iterable[Problem]) -> None:
        """Takes all of the source's problems, and stops the run if they call for that."""
        self.causes = Causes()
        self._add(problems)
        if self.causes.messages():
            self._stop()
