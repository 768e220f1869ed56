"""Works out data.columns for a file whose fields have the user's own names."""

import itertools
import shlex
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from finetune.data import pairs
from finetune.data.account import Account
from finetune.data.copies import DataFile
from finetune.data.reading import UnknownColumns, decoded, read_file
from finetune.data.records import TURNS, read_record
from finetune.data.sources import Source
from finetune.data.values import clean_name
from finetune.errors import BadData, brief, log
from finetune.tokenizer.conversation import Conversation, RecordError

COLUMNS_FLAG = "--columns {field}={name}"  # of the commands that take no config
_LOOKED_AT = 200  # records
_TEXT_LOOKED_AT = 1000  # characters of a text file that make one
_TEXTS = {"text", "content"}
_PROMPTS = {
    *_TEXTS,
    *pairs.PROMPTS,
    *pairs.OTHER_PROMPTS,
    *("body", "comment", "description", "document", "email", "message", "note", "original"),
    *("problem", "raw", "request", "review", "sentence", "src", "ticket", "user", "utterance"),
}
_ANSWERS = {
    *pairs.ANSWERS,
    *pairs.OTHER_ANSWERS,
    *("assistant", "category", "class", "expected", "formatted", "intent", "json", "label"),
    *("reply", "result", "rewritten", "sentiment", "solution", "summary", "target", "tgt"),
}
_BOOKKEEPING = {"id", "idx", "index", "uuid", "row", "column_1", "unnamed:_0", "split"}
# Beside a text, these describe it and are nothing to answer with.
_METADATA = {"author", "date", "lang", "language", "license", "meta", "metadata", "score"}
_METADATA |= {"source", "timestamp", "title", "url"}


@dataclass(frozen=True)
class Mapping:
    columns: dict[str, str] = field(default_factory=dict)
    by_order: bool = False  # nothing but their order tells the prompt from the answer


def _first_records(path: DataFile, columns: dict[str, str]) -> list[Any]:
    records = []
    for _, raw in itertools.islice(
        read_file(path, columns, lambda _: None, _TEXT_LOOKED_AT), _LOOKED_AT
    ):
        with suppress(RecordError):
            records.append(decoded(raw))
    return records


def _peek(path: DataFile) -> tuple[list[Any], list[str]]:
    """The first records, and the names of the fields that hold something in any of them."""
    try:
        records = _first_records(path, {})
    except UnknownColumns as error:
        records = _first_records(path, {"prompt": error.names[0]})
    names = []
    for record in records:
        if isinstance(record, dict):
            names += [str(name) for name, value in record.items() if value not in (None, "")]
    return records, list(dict.fromkeys(names))


def has_columns(path: DataFile, columns: dict[str, str]) -> bool:
    _, names = _peek(path)
    wanted = [theirs for ours, theirs in columns.items() if ours not in ("role", "content")]
    return set(map(clean_name, wanted)) <= set(map(clean_name, names))


def holds_pairs(sources: list[Source], columns: dict[str, str]) -> bool:
    """Whether the first records have a chosen and a rejected answer, and no other is named."""
    if columns.keys() & {"chosen", "rejected"}:
        return True
    if columns.keys() & {"completion", "text"} or columns.get("messages") in ("chosen", "rejected"):
        return False
    _, names = _peek(sources[0].files[0])
    return any(set(map(clean_name, names)).issuperset(both) for both in pairs.PREFERENCES)


def _is_conversation(record: Any) -> bool:
    try:
        return isinstance(read_record(record, Account()), Conversation)
    except RecordError:
        return False


def _among(names: Iterable[str], known: set[str]) -> list[str]:
    """A name such as ticket_text or gold_label counts by its last word."""
    return [name for name in names if clean_name(name).rpartition("_")[2] in known]


def find_columns(path: DataFile, flag: str, asks: bool = False) -> Mapping:
    """With `asks`, a prompt is enough. `flag` is how a user gives a field and a name."""
    records, names = _peek(path)
    tidy = set(map(clean_name, names))
    has_a_form = pairs.names_a_pair(tidy) or not tidy.isdisjoint(TURNS)
    if not names or has_a_form or any(map(_is_conversation, records)):
        return Mapping()

    unused = set(_among(names, _BOOKKEEPING))
    unused |= {name for name in names if clean_name(name) in _BOOKKEEPING}
    has_text = not tidy.isdisjoint(_TEXTS)
    if has_text:
        unused |= set(_among(names, _METADATA))
    choices = [name for name in names if name not in unused] or names
    prompts = _among(choices, _PROMPTS)
    answers = _among(choices, _ANSWERS)
    if len(choices) == 1 or (has_text and len(choices) > 2 and not answers):
        if asks:
            return Mapping({"prompt": (prompts or choices)[0]})
        return Mapping() if has_text else Mapping({"text": choices[0]})
    if len(prompts) == 1 and len(answers) == 1:
        return Mapping({"prompt": prompts[0], "completion": answers[0]})
    if len(choices) == 2:
        first, second = choices
        if answers == [first] or prompts == [second]:
            first, second = second, first
        by_order = len(prompts) != 1 and len(answers) != 1
        return Mapping({"prompt": first, "completion": second}, by_order)
    if asks and len(prompts) == 1:
        return Mapping({"prompt": prompts[0]})
    raise _ambiguous(path, choices, (prompts or choices)[0], answers, flag)


def columns_of(sources: list[Source], flag: str, asks: bool = False) -> dict[str, str]:
    """As data.columns has them, which serves all sources at once."""
    columns: dict[str, str] = {}
    for source in sources:
        mapping = find_columns(source.files[0], flag, asks)
        if columns and mapping.columns and mapping.columns != columns:
            raise BadData(
                f"{source.name} names its columns otherwise than the sources before it. "
                f"Rename them to {brief(' and '.join(columns.values()))}."
            )
        if mapping.by_order and not columns:
            prompt, answer = (brief(name, 40) for name in mapping.columns.values())
            other_way = _flags(flag, mapping.columns["completion"], mapping.columns["prompt"])
            log.warning(
                f"{source.name}: by their order, {prompt} is taken for the prompt and {answer} "
                f"for the answer. For the other way round, add: {other_way}"
            )
        columns = mapping.columns or columns
    return columns


def _flags(flag: str, prompt: str, answer: str) -> str:
    return " ".join(
        flag.format(field=ours, name=shlex.quote(brief(theirs, 40)))
        for ours, theirs in (("prompt", prompt), ("completion", answer))
    )


def _ambiguous(
    path: DataFile, choices: list[str], prompt: str, answers: list[str], flag: str
) -> BadData:
    answer = (answers or [name for name in choices if name != prompt])[-1]
    return BadData(
        f"{path} has the columns {brief(', '.join(choices), 300)}, and it is not plain which is "
        f"the prompt and which the answer. Choose, as in: {_flags(flag, prompt, answer)}"
    )
