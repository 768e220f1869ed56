"""Tells the unused fields that only describe a record from those whose content would be lost.

Most are judged by their name and value. Some look like metadata in any one record, and show only
over many: a classifier's labels beside plain text, thumbs up or down under a name such as `rating`,
and values that the answers quote though no prompt has them.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import date, time
from decimal import Decimal
from functools import lru_cache
from typing import Any

from finetune.data import media
from finetune.data.copies import DataFile
from finetune.data.fields import MESSAGE, ReadState
from finetune.data.formats.folders import names_a_held_out_split
from finetune.data.formats.reading import decoded, ignore_remark
from finetune.data.formats.rows import DOCUMENTS, suffix_of
from finetune.data.records.images import source_of
from finetune.data.records.preferences import Preference
from finetune.data.records.prompt_completion import ANSWERS, REFERENCES, TURNS, named_as_answers
from finetune.data.sources.mapping import Content, as_approval
from finetune.data.sources.source import Source
from finetune.data.suggestions import listed
from finetune.data.values import MAX_COLUMNS, as_flag, clean_name
from finetune.errors import brief
from finetune.io.image_sources import BadImage, is_url
from finetune.io.images import checked
from finetune.tokenizer.conversation import Conversation, Message, RecordError

_FIELDS_LISTED = 40
_WITHIN_A_FIELD = (MESSAGE, "tools.", "system.")  # the scopes of what is no column of a record
# A field counts by the last word of its name, so that order_id and created_at are among these.
_IDENTIFIERS = {
    *("id", "ids", "uuid", "uid", "guid", "idx", "hash", "sha", "sha1", "sha256", "md5", "hexsha"),
    *("url", "uri", "filename", "date", "datetime", "timestamp"),
}
_METADATA_NAMES = {"meta", "metadata", "original_question"}
# These are metadata only as one word, which a function's signature or a task's wording is not.
_CODES = {"signature", "task", "no", "number", "ref"}
# These are metadata only as a few words, since `source` or `file` may as well hold the task.
_TAGS = {
    *("index", "link", "path", "file", "time", "at", "on", "created", "updated", "modified"),
    *("source", "origin", "dataset", "subset", "split", "dump", "version", "format", "ext"),
    *("category", "subcategory", "topic", "domain", "type", "tag", "tags", "difficulty"),
    *("level", "lang", "language", "locale", "license", "licenses", "licence", "author"),
    *("annotator", "model", "generator", "score", "scores"),
}
_TAG_NAMES = {
    *("file_name", "model_name", "repo_name", "dataset_name", "pile_set_name", "finish_reason"),
    *("stop_reason", "tool_choice", "reasoning_effort"),
}
_OF_A_TURN = {"name", "status", "cache_control", "agent"}
# Under these names even a number is a part of the question, or of the answer or its judging.
_OF_THE_QUESTION = re.compile(
    r"(option|choice)s?(_?\w)?|(op)?[a-e]|context|input|passage"
    r"|(target|tgt|to|output|answer)_(lang|language|locale|format)"
)
_READ_TO_ANSWER = re.compile(r"contexts?|passages?|options|choices")
_OF_THE_ANSWER = re.compile(
    r"(.*_)?(labels?|kto_tag|feedback|thumbs?|vote|answers?|target|solution)"
)
# Under these, true or false says whether the answer is wanted.
_VERDICTS = re.compile(
    r"(.*_)?(correct|incorrect|wrong|accepted|approved|rejected|preferred|liked?|good|bad|helpful"
    r"|keep|wanted|desirable|valid|verified|passed|success|resolved|safe|unsafe|thumbs_(up|down))"
)
_COPIES_OF_ANSWERS = {*ANSWERS, *TURNS, "answer", "answers", "solution", "reply", "chosen"}
_ROLES = {"system", "user", "assistant", "human", "gpt"}
_NO_TEXT = re.compile(
    r"[-+]?[$€£]?\d[\d,. ]*(e[-+]?\d+)?%?|[-+]?\.\d+|true|false|nan|null|none|n/a"
    r"|\d{1,4}[-/]\d{1,2}[-/]\d{1,4}([ T][\d:.,]+ ?(z|utc|[ap]m|[-+][\d:]+)?)?|\d\d?:[\d:.]+"
    r"|[0-9a-f]{8}(-?[0-9a-f]{4}){3}-?[0-9a-f]{12,}",
    re.IGNORECASE,
)
_WORDS_OF_A_TAG = 5
_CHARACTERS_OF_A_TAG = 60
_SENTENCE_ENDS = tuple(".?!。？！")
_LONGEST_NUMBER = 200  # characters

_SAMPLE_FILES = 50
_SAMPLE_RECORDS = 200  # of each file
_RECORDS_OF_A_SORTED_FILE = 20_000  # read in search of a sorted file's second class
_FEWEST_RECORDS = 4
# A record with one of these is a document of a corpus, which has all kinds of tags.
_OF_A_CORPUS = re.compile(r"(.*_)?(url|uri|path|file_?name|dump|meta|metadata)")
_NAMES_OF_CLASSES = re.compile(
    r"(.*_)?(category|subcategory|topic|domain|type|difficulty|level|lang|language)"
    r"|(.*_)?(label|class|category|intent|topic)_(id|idx|index)"
)
# Under any other name, a whole number, true or false may be a class.
_NAMES_OF_NO_CLASS = re.compile(
    r"(.*_)?(u?u?id|idx|index|no|number|count|len|length|size|tokens|words|chars|page|chunk|part"
    r"|chapter|section|paragraph|line|year|month|day|time|version|score|weight|source)|n(um)?_.*"
)
_NAMES_OF_THUMBS = re.compile(r"(.*_)?(rating|reward)")
_WHOLE_NUMBER = re.compile(r"-?\d+(\.0)?")
_CODE_OR_AMOUNT = re.compile(r"(?=.*\d)\S{3,40}")


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    elif value is not None:
        yield value


def is_text(value: Any) -> bool:
    """Says whether a single value is more than a number, a date, a UUID, true or false."""
    if isinstance(value, int | float | Decimal | date | time):
        return False
    text = str(value).strip()
    return bool(text) and (len(text) > _LONGEST_NUMBER or not _NO_TEXT.fullmatch(text))


def _is_tag(value: Any) -> bool:
    """Says whether it is a name, a URL or a few words, and no sentence."""
    text = str(value).strip()
    words = text.split()
    if len(words) == 1 and text.isascii():
        return True
    is_short = len(words) <= _WORDS_OF_A_TAG and len(text) <= _CHARACTERS_OF_A_TAG
    return is_short and not text.endswith(_SENTENCE_ENDS)


@lru_cache(2 * MAX_COLUMNS)
def _base_name(name: str) -> str:
    """Returns a field's name in snake case, without the scope that it is in."""
    base = name.rpartition(".")[2] if name.startswith(_WITHIN_A_FIELD) else name
    return clean_name(re.sub("(?<=[a-z])(?=[A-Z])", "_", base))


def judges_the_answer(name: str, value: Any) -> bool:
    """Says whether the field is an answer or a label, or says whether the answer is wanted."""
    is_verdict = _VERDICTS.fullmatch(_base_name(name)) and as_flag(value) is not None
    return bool(is_verdict or _OF_THE_ANSWER.fullmatch(_base_name(name)))


def is_metadata(name: str, value: Any, beside_plain_text: bool = False) -> bool:
    """Says whether the field may go unused without the user's consent. See docs/data.md."""
    base = _base_name(name)
    last_word = base.rpartition("_")[2]
    if last_word in _IDENTIFIERS or base in _METADATA_NAMES:
        return True
    if beside_plain_text and base == "title":
        return True
    if _OF_THE_QUESTION.fullmatch(base) or judges_the_answer(name, value):
        return False
    texts = [leaf for leaf in _leaves(value) if is_text(leaf)]
    if last_word in _CODES and base != "no":
        return all(len(str(text).split()) == 1 for text in texts)
    is_named_so = last_word in _TAGS or base in _TAG_NAMES
    if is_named_so or (base in _OF_A_TURN and base != clean_name(name)):
        return all(map(_is_tag, texts))
    return not texts


def split_fields(names: Iterable[str]) -> list[str]:
    """Returns the names of the fields that may say which split a record belongs to."""
    return [name for name in names if _base_name(name).rpartition("_")[2] in ("split", "subset")]


def is_of_a_held_out_split(state: ReadState) -> bool:
    values = dict(state.unused_values)
    return any(names_a_held_out_split(str(values[name])) for name in split_fields(values))


def _turns(content: Content) -> list[Message]:
    """Returns the turns of each side. A plain text counts as one, which is no answer."""
    if isinstance(content, str):
        return [Message("user", content)]
    if isinstance(content, Preference):
        sides = content.conversations or content.texts or ()
        return [turn for side in sides for turn in _turns(side)]
    return content.messages


def _is_repeated(name: str, value: Any, content: Content) -> bool:
    """Says whether the record's turns repeat the field, as they often do in published datasets.

    Only a field that is named as an answer may be repeated by an answer. If the answer quotes any
    other field, the model needs that field in its prompt, or it learns to make it up.
    """
    base = _base_name(name)
    turns = _turns(content)
    if base == "text" and isinstance(value, str) and len(turns) > 1:  # Alpaca's formatted copy
        pieces = [piece.strip() for turn in turns for piece in turn.content.split("\n\n")]
        if all(piece in value for piece in pieces):
            return True
    if base.rpartition("_")[2] not in _COPIES_OF_ANSWERS:
        if judges_the_answer(name, value):
            return False
        turns = [turn for turn in turns if turn.role != "assistant"]
    said = "\n".join(text for turn in turns for text in (turn.content, turn.reasoning))
    leaves = [str(leaf).strip() for leaf in _leaves(value)]
    return all(leaf in said or (len(leaves) > 1 and leaf in _ROLES) for leaf in leaves)


def lost_fields(state: ReadState, content: Content, takes_images: bool = False) -> list[str]:
    """Returns the record's unused fields that are neither metadata nor a copy of what is used.

    To a model that `takes_images`, an image's name is no metadata.
    """
    lost = dict.fromkeys(_unused_images(state, content) if takes_images else ())
    for name, value in state.unused_values:
        if media.kind_named(clean_name(name)) == "image":  # as beside plain text
            lost |= {} if media.is_empty(value) else {name: None}
            continue
        if is_metadata(name, value, isinstance(content, str)):
            continue
        # An environment may show the model any column, but a reward can't.
        is_unseen = _READ_TO_ANSWER.fullmatch(_base_name(name)) and not state.allows_empty_prompt
        if state.passes_columns and not name.startswith(_WITHIN_A_FIELD) and not is_unseen:
            continue
        if state.is_sampled and _base_name(name) in (*REFERENCES, "reference"):
            continue
        # A record that is to be answered keeps its label and its earlier answers in the output.
        is_an_answer = _base_name(name).rpartition("_")[2] in (*ANSWERS, "reference")
        if state.asks and (is_an_answer or judges_the_answer(name, value)):
            continue
        if name not in lost and not _is_repeated(name, value, content):
            lost[name] = None
    return list(lost)


def _unused_images(state: ReadState, content: Content) -> Iterator[str]:
    """Yields the unused fields, such as `filename` or `url`, that have an image that isn't shown.

    Beside plain text or another image, a name that leads nowhere only says where that came from.
    """
    candidates = [item for item in state.unused_values if media.looks_like_images(item[1])]
    shown = [image for turn in _turns(content) for image in turn.images] if candidates else []
    for name, value in candidates:
        if not shown and not isinstance(content, str):
            yield name
            continue
        with suppress(RecordError, BadImage):
            source = source_of(media.items_in(value)[0], replace(state, notes=set()))
            if is_url(source.location):
                if source not in shown and any(is_url(image.location) for image in shown):
                    yield name
            elif checked(source).id not in {checked(image).id for image in shown}:
                yield name


def _may_be_a_class(name: str, value: str) -> bool:
    if _NAMES_OF_CLASSES.fullmatch(name):
        return True
    is_countable = _WHOLE_NUMBER.fullmatch(value) or as_flag(value) is not None
    return bool(is_countable) and not _NAMES_OF_NO_CLASS.fullmatch(name)


def _only_the_answers_quote(value: str, conversation: Conversation) -> bool:
    quoted = re.compile(rf"(?<!\w){re.escape(value)}(?!\w)")
    turns = [turn for turn in conversation.messages if value in turn.content]
    return {turn.role for turn in turns if quoted.search(turn.content)} == {"assistant"}


@dataclass
class _Column:
    values: list[str] = field(default_factory=list)
    classes: int = 0  # how many of the values may be a class label
    quoted: int = 0  # how many of the values only the answers quote

    def is_content(self, full_name: str) -> bool:
        """Says whether the values are class labels, quoted only by the answers, or thumbs."""
        name = _base_name(full_name)
        distinct = set(self.values)
        if len(self.values) < _FEWEST_RECORDS or len(distinct) < 2:
            return False
        if self.classes == len(self.values) and 2 * len(distinct) <= len(self.values):
            return True
        is_an_answer = named_as_answers([name]) or name.endswith("truth")
        if 2 * self.quoted > len(self.values) and not is_an_answer:
            return True
        # Under most names, plain true and false say nothing of the answer.
        is_worded = any(as_flag(value) is None for value in distinct)
        is_two_sided = set(map(as_approval, distinct)) == {True, False}
        return is_two_sided and bool(is_worded or _NAMES_OF_THUMBS.fullmatch(name))


class UnusedValues:
    """Collects the values of unused fields over many records, to find those that are content."""

    def __init__(self) -> None:
        self._columns: dict[str, _Column] = defaultdict(_Column)

    def add(self, state: ReadState, content: Content) -> None:
        if state.asks or state.passes_columns:
            return
        names = [_base_name(name) for name, _ in state.unused_values]
        is_loose_text = isinstance(content, str) and not any(map(_OF_A_CORPUS.fullmatch, names))
        for base, (name, value) in zip(names, state.unused_values, strict=True):
            if isinstance(value, dict | list):
                continue
            text = str(value).strip()
            column = self._columns[name]
            column.values.append(text)
            column.classes += is_loose_text and _may_be_a_class(base, text)
            if isinstance(content, Conversation) and _CODE_OR_AMOUNT.fullmatch(text):
                column.quoted += _only_the_answers_quote(text, content)

    @property
    def has_a_single_class(self) -> bool:
        """Says whether a column may be a label that the file is sorted by."""
        columns = self._columns.values()
        return any(item.classes and item.values[0] == item.values[-1] for item in columns)

    def content(self) -> list[str]:
        return [name for name, column in self._columns.items() if column.is_content(name)]


def _sample_records(source: Source, tally: UnusedValues) -> Iterator[tuple[DataFile, int, Any]]:
    files = [path for path in source.files if suffix_of(path) not in DOCUMENTS] or source.files[:1]
    for path in files[:_SAMPLE_FILES]:
        rows = itertools.islice(source.mapping.rows(path, ignore_remark), _RECORDS_OF_A_SORTED_FILE)
        for count, (line, raw) in enumerate(rows):
            if count >= _SAMPLE_RECORDS and not (path == files[0] and tally.has_a_single_class):
                break
            yield path, line, raw


def disguised_fields(source: Source) -> dict[str, tuple[DataFile, int]]:
    """Returns the unused fields that only look like metadata, each with its first record."""
    tally = UnusedValues()
    places: dict[str, tuple[DataFile, int]] = {}
    for path, line, raw in _sample_records(source, tally):
        state = source.mapping.new_read_state()
        with suppress(RecordError):
            tally.add(state, source.mapping.read(decoded(raw), state))
            for name in state.unused:
                places.setdefault(name, (path, line))
    return {name: places[name] for name in tally.content()}


def counted_fields(counts: dict[str, int]) -> str:
    fields = [f"{brief(name, 80)} ({count:,} record(s))" for name, count in counts.items()]
    return listed(fields, _FIELDS_LISTED)
