"""Reads one source's records through its columns, its templates and its data.map function.

The function runs again for each command, and its result is stored under the result's digest. So the
tokens are never stale, even if the function depends on other files.
"""

import copy
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from finetune.config.sections import TEMPLATES, DataConfig
from finetune.data import media
from finetune.data.copies import Copy, DataFile, holds_saved_records
from finetune.data.fields import FilteredOut, ReadState
from finetune.data.formats.reading import decoded, read_file
from finetune.data.formats.rows import DOCUMENTS, FileOptions, Raw, Remark, Rows, suffix_of
from finetune.data.records import generated
from finetune.data.records.forms import read_record
from finetune.data.records.images import TEMPLATE_IMAGES, image_columns
from finetune.data.records.messages import role_in
from finetune.data.records.preferences import Preference, read_preference
from finetune.data.records.prompt_completion import (
    ALL_ANSWERS,
    ALL_PROMPTS,
    INPUTS,
    PREFERENCES,
    REFERENCES,
)
from finetune.data.records.prompts import PromptForm, read_prompt
from finetune.data.values import Fields, as_flag, as_json, clean_name, fields_of, json_text, text_of
from finetune.errors import BadData, brief
from finetune.io import cache_folder
from finetune.io.files import file_digest, publish, scratch
from finetune.io.image_sources import is_url
from finetune.tokenizer.conversation import IMAGE_MARK, Conversation, RecordError

KEY = "data.map"
# Each line of a stored file is a line number, one of these, and a text.
_RECORD, _BAD, _LEFT_OUT, _ORIGINAL = "record", "bad", "left out", "original"

Content = Conversation | str | Preference

# A doubled brace, or a column's name in braces. JSON and an empty pair of braces are only text.
_IN_A_TEMPLATE = re.compile(r"""\{\{|\{([^{}\s"'][^{}\n]*)\}|\}\}""")
_USUAL_NAMES = {"prompt": ALL_PROMPTS, "completion": ALL_ANSWERS}
_ANSWER_COLUMNS = ("completion", "messages", "text")
_APPROVAL = {
    True: "up thumbs_up thumbsup 👍 good positive like liked accepted approved correct helpful y",
    False: "down thumbs_down thumbsdown 👎 bad negative dislike disliked rejected incorrect "
    "unhelpful n",
}
_APPROVAL_WORDS = {word: flag for flag, words in _APPROVAL.items() for word in words.split()}


def as_approval(value: Any) -> bool | None:
    """Reads a value of data.columns.keep. Returns None if it is neither true nor false."""
    if str(value).strip() in ("-1", "-1.0"):
        return False
    flag = as_flag(value)
    return _APPROVAL_WORDS.get(clean_name(str(value))) if flag is None else flag


class _Piece(NamedTuple):
    """A template's text, and the column that follows it, if any."""

    text: str
    column: str | None
    conditions: dict[str, bool]  # for each section around it, whether its column must be filled


@dataclass(frozen=True)
class Template:
    """Text with {column} in it.

    As in Mustache, a section {#column}...{/column} is written only where that column is filled,
    and {^column}...{/column} only where it is empty or missing.
    """

    pieces: tuple[_Piece, ...]

    @staticmethod
    def parse(template: str) -> "Template":
        pieces = []
        conditions: dict[str, bool] = {}
        text = ""
        end = 0
        open_braces = 0
        for match in _IN_A_TEMPLATE.finditer(template):
            text += template[end : match.start()]
            end = match.end()
            if match[1]:
                mark, name = match[1][0], match[1][1:]
                if mark in "#^" and f"{{/{name}}}" in template[end:]:
                    pieces.append(_Piece(text, None, conditions))
                    conditions = conditions | {name: mark == "#"}
                elif mark == "/" and name in conditions:
                    pieces.append(_Piece(text, None, conditions))
                    conditions = {other: conditions[other] for other in conditions if other != name}
                else:
                    pieces.append(_Piece(text, match[1], conditions))
                text = ""
            elif match[0] == "{{":
                open_braces += 1
                text += "{"
            elif open_braces:
                open_braces -= 1
                text += "}"
            else:  # the end of nested JSON
                text += "}}"
        return Template((*pieces, _Piece(text + template[end:], None, conditions)))

    @cached_property
    def columns(self) -> list[str]:
        names = [name for piece in self.pieces for name in (*piece.conditions, piece.column)]
        return [name for name in dict.fromkeys(names) if name]

    @cached_property
    def required_columns(self) -> list[str]:
        """The columns that the data must have, which are those without a section."""
        optional = {name for piece in self.pieces for name in piece.conditions}
        return [name for name in self.columns if name not in optional]

    def _values(self, fields: Fields) -> dict[str, str]:
        values = {}
        for column in self.columns:
            value = fields.get(clean_name(column))
            write = json_text if isinstance(value, dict | list) else text_of
            values[column] = write(value, brief(column, 60))
        return values

    def _written(self, values: dict[str, str]) -> Iterator[_Piece]:
        for piece in self.pieces:
            if all(bool(values[name]) == wanted for name, wanted in piece.conditions.items()):
                yield piece

    def filled(self, fields: Fields, key: str) -> str:
        values = self._values(fields)
        if values and not "".join(values.values()).strip() and key != "system":
            raise RecordError(f"every column of data.{key} is empty")
        pieces = self._written(values)
        return "".join(each.text + (values[each.column] if each.column else "") for each in pieces)

    def columns_written(self, fields: Fields) -> list[str]:
        """Returns the clean name of a column for each time that `filled` writes it."""
        pieces = self._written(self._values(fields))
        return [clean_name(piece.column) for piece in pieces if piece.column]


@dataclass(frozen=True)
class MappedFile:
    """The records that data.map made of one file, stored in the cache folder."""

    digest: str

    @property
    def path(self) -> Path:
        return cache_folder.folder() / f"mapped-{self.digest}"

    def _lines(self) -> Iterator[list[Any]]:
        with self.path.open() as lines:
            yield from map(json.loads, lines)

    def rows(self) -> Rows:
        """Yields the function's records, each with the line of the one that it was made from."""
        for line, kind, text in self._lines():
            if kind == _RECORD:
                yield line, text
            elif kind != _ORIGINAL:
                yield line, (RecordError if kind == _BAD else FilteredOut)(text)

    def originals(self) -> Iterator[Any]:
        """Yields, for each of `rows`, the record that the function got, if those were kept."""
        original = None
        for _, kind, text in self._lines():
            if kind == _ORIGINAL:
                original = decoded(text)
            else:
                yield original


def map_file(
    function: Callable[[Any], Any], name: str, path: DataFile, rows: Rows, keeps_originals: bool
) -> MappedFile:
    """Runs the function called `name` over the `rows` of a file, and stores what it returns."""
    with scratch(cache_folder.create() / "mapped") as partial:
        partial.chmod(0o600)
        with partial.open("w") as file:
            for line, raw in rows:
                try:
                    stored = list(_stored_lines(function, raw, keeps_originals))
                except (Exception, SystemExit) as error:
                    raise BadData(
                        f"{path}, line {line}: {KEY} ({name}) failed on this record "
                        f"({type(error).__name__}: {brief(error)}). Fix the function, or have "
                        "it return None to leave such a record out."
                    ) from error
                file.writelines(json.dumps([line, *item]) + "\n" for item in stored)
        mapped = MappedFile(file_digest(partial))
        cache_folder.hold(mapped.path.name)
        publish(partial, mapped.path)
    cache_folder.prune()
    return mapped


def _stored_lines(
    function: Callable[[Any], Any], raw: Raw, keeps_originals: bool
) -> Iterator[tuple[str, str]]:
    try:
        record = decoded(raw)
    except RecordError as error:
        yield _BAD, str(error)
        return
    if keeps_originals:
        yield _ORIGINAL, raw if isinstance(raw, str) else as_json(record)
    results = _results(function, record)
    for text in results:
        yield _RECORD, text
    if not results:
        yield _LEFT_OUT, f"{KEY} leaves it out"


def _results(function: Callable[[Any], Any], record: Any) -> list[str]:
    """Returns the JSON text of each record that the function makes of this one."""
    result = function(copy.deepcopy(record))
    if isinstance(result, Iterator | tuple):
        result = list(result)
    if not isinstance(result, list) or (result and role_in(result[0], {})):
        result = [result]  # a list of messages is one record
    for item in result:
        if not isinstance(item, Mapping | list | None):
            raise TypeError(f"it returned a {type(item).__name__}, and not a dict, a list or None")
    return [as_json(item) for item in result if item is not None]


@lru_cache(1)
def folder_of(path: Path) -> str:
    """Returns where the paths of a file's images start: for Python data, the working folder."""
    return "" if holds_saved_records(path) else os.path.dirname(path)


def _lines_of(rows: Rows) -> Rows:
    """Yields a record for each line of a document that is not blank."""
    for first_line, raw in rows:
        if not isinstance(raw, dict) or raw.keys() != {"text"}:  # the file holds records
            yield first_line, raw
            continue
        for number, line in enumerate(raw["text"].split("\n"), first_line):
            if line.strip():
                yield number, {"text": line}


@dataclass(frozen=True)
class RecordMapping:
    """How one source's files are read, and how its records become conversations or texts."""

    columns: dict[str, str] = field(default_factory=dict)  # as the user gave them
    found_columns: dict[str, str] = field(default_factory=dict)  # as their names suggest
    templates: dict[str, str] = field(default_factory=dict)  # by system, prompt and completion
    ignore_fields: tuple[str, ...] = ()
    ignore_files: tuple[str, ...] = ()
    image_hosts: tuple[str, ...] = ()
    encoding: str = "utf-8"
    header: bool = True
    split_lines: bool = False
    every_tool_turn: bool = True
    has_pairs: bool = False  # the records are preference pairs
    asks: bool = False  # the records are prompts to generate from, so they need no answers
    prompts: PromptForm | None = None  # the objective samples its own answers to the records
    default_system: str = ""  # for conversations that have no system prompt
    is_of_an_earlier_run: bool = False  # the run began with data version 1 or 2
    has_images: bool = False  # as far as is known
    lists_files: bool = False  # the files are a folder's metadata, whose file_name is an image
    prompt_is_image: bool = False  # the records have images and answers, and no other prompt
    prompt_images: tuple[str, ...] = ()  # columns of data.prompt that hold nothing but images
    mapped: dict[DataFile, MappedFile] = field(default_factory=dict, repr=False)  # by data.map

    @staticmethod
    def of(data: DataConfig, **others: Any) -> "RecordMapping":
        return RecordMapping(
            columns=data.columns,
            templates={key: getattr(data, key) for key in TEMPLATES if getattr(data, key)},
            ignore_fields=tuple(data.ignore_fields),
            ignore_files=tuple(data.ignore_files),
            image_hosts=tuple(data.image_hosts),
            encoding=data.encoding,
            header=data.header,
            split_lines=data.split_lines,
            every_tool_turn=data.instruct.dynamic_chunk_fn_call,
            **others,
        )

    @cached_property
    def parsed(self) -> dict[str, Template]:
        return {key: Template.parse(text) for key, text in self.templates.items()}

    @cached_property
    def all_columns(self) -> dict[str, str]:
        """The given and the found columns, except for the fields that a template makes."""
        named = self.found_columns | self.columns
        return {ours: name for ours, name in named.items() if ours not in self.templates}

    @cached_property
    def template_columns(self) -> list[str]:
        return [column for template in self.parsed.values() for column in template.columns]

    @cached_property
    def ignored(self) -> frozenset[str]:
        """The clean names of data.ignore_fields, and the rejected side of a named chosen one."""
        named = {clean_name(self.columns[ours]) for ours in self.columns if ours in _ANSWER_COLUMNS}
        others = [
            rejected for chosen, rejected in PREFERENCES if chosen in named and not self.has_pairs
        ]
        return frozenset([*map(clean_name, self.ignore_fields), *others])

    @cached_property
    def file_options(self) -> FileOptions:
        columns = self.all_columns
        if self.template_columns:  # a header is known by its prompt's column
            columns = {"prompt": self.template_columns[-1]} | columns
        return FileOptions(
            columns, self.encoding, self.header, self.ignore_files, self.is_of_an_earlier_run
        )

    def rows(self, path: DataFile, remark: Remark | None, text_limit: int | None = None) -> Rows:
        if path in self.mapped:
            return self.mapped[path].rows()
        if self.split_lines and suffix_of(path) in DOCUMENTS:
            return _lines_of(read_file(path, self.file_options, remark))
        return read_file(path, self.file_options, remark, text_limit)

    def new_read_state(self, path: DataFile | None = None) -> ReadState:
        """Returns the state for one record. Its images can be opened only if `path` is given."""
        columns = {ours: name for ours, name in self.all_columns.items() if ours != "keep"}
        return ReadState(
            columns | {key: f"data.{key}" for key in self.templates},
            self.ignored,
            asks=self.asks or bool(self.prompts),
            is_sampled=bool(self.prompts),
            allows_empty_prompt=bool(self.prompts and self.prompts.has_environment),
            passes_columns=bool(self.prompts and self.prompts.passes_columns),
            default_system=self.default_system,
            every_tool_turn=self.every_tool_turn,
            is_of_an_earlier_run=self.is_of_an_earlier_run,
            folder=folder_of(path) if isinstance(path, Path) else "",
            remote=path.label if isinstance(path, Copy) else "",
            image_hosts=self.image_hosts,
            has_images=self.has_images,
            lists_files=self.lists_files,
            prompt_is_image=self.prompt_is_image,
        )

    def read(self, record: Any, state: ReadState) -> Content:
        """Returns what a decoded record holds. `state` learns which fields were not used."""
        if self.templates or self.ignored or "keep" in self.columns:
            record = self._apply_templates(record, state)
        if self.prompts:
            if generated.is_generated(record):
                record = generated.as_prompt(record, state)
            return read_prompt(record, state, self.prompts)
        if generated.is_generated(record):
            if not self.has_pairs:
                return generated.read_row(record, state)
            record = generated.without_answer(record, state)
        elif isinstance(record, dict) and record.get("finish_reason") == "length":
            state.notes.add("cut_off")
        if self.has_pairs:
            return read_preference(record, state)
        return read_record(record, state)

    def _apply_templates(self, record: Any, state: ReadState) -> dict[str, Any]:
        """Returns the record with its templates' texts in place of the columns that they took."""
        if isinstance(record, list):
            record = {"messages": record}
        fields = fields_of(record, "the record")
        if "keep" in self.columns and (self.prompts or not self.asks):
            self._require_kept(fields)
        images = self._mark_images(fields, state) if self.template_columns else {}
        made: dict[str, Any] = {
            f"data.{key}": self.parsed[key].filled(fields, key) for key in self.parsed
        }
        taken = set(self._taken_columns()) - images.keys()
        if images and (shown := self._images_shown(fields, images)):
            made[TEMPLATE_IMAGES] = [item for name in shown for item in images[name]]
            taken.update(shown)
        if "prompt" in self.templates:  # It is the entire prompt, so no input is appended.
            inputs = {*INPUTS, clean_name(self.columns.get("input", "input"))} - taken
            state.set_aside(fields, inputs)
            taken |= inputs
        kept = {name: value for name, value in record.items() if clean_name(name) not in taken}
        return kept | made

    def _mark_images(self, fields: Fields, state: ReadState) -> dict[str, list[Any]]:
        """Puts marks in the image columns that the templates name, and returns their images."""
        images = {}
        names = {*image_columns(fields, state), *self.prompt_images} & fields.keys()
        for name in names & set(map(clean_name, self.template_columns)):
            value = fields[name]
            is_a_place = isinstance(value, str) and (
                is_url(value) or os.path.isfile(os.path.join(state.folder, value))
            )
            if state.has_images or is_a_place or media.looks_like_images(value):  # or it is text
                images[name] = media.items_in(value)
                fields[name] = IMAGE_MARK * len(images[name])
        return images

    def _images_shown(self, fields: Fields, images: dict[str, list[Any]]) -> list[str]:
        """Returns the image columns in the order in which data.prompt writes them."""
        shown: list[str] = []
        for key, template in self.parsed.items():
            names = [name for name in template.columns_written(fields) if name in images]
            if names and key != "prompt":
                raise RecordError(
                    f"data.{key} has the image column {brief(names[0], 60)}, which only "
                    "data.prompt can show. To use it as text, add it to data.ignore_fields"
                )
            shown += names
        return shown

    def _taken_columns(self) -> Iterator[str]:
        """Yields the columns that are ignored or used up, unless they also have a field to fill."""
        named = {clean_name(name) for ours, name in self.all_columns.items() if ours != "keep"}
        yield from self.ignored - named
        for key, names in _USUAL_NAMES.items():
            if key not in self.templates and key not in self.all_columns:
                named.update(names)
                named.update(REFERENCES if self.prompts and key == "completion" else ())
        for column in (*self.template_columns, self.columns.get("keep", "")):
            if column and clean_name(column) not in named:
                yield clean_name(column)

    def _require_kept(self, fields: Fields) -> None:
        name = self.columns["keep"]
        value = fields.get(clean_name(name), "")
        is_kept = as_approval(value)
        if is_kept is False:
            raise FilteredOut(f"its {name} is false")
        if is_kept is None and str(value).strip():
            raise RecordError(
                f"{brief(name, 60)} is neither true nor false, as data.columns.keep needs. "
                "Choose the records with data.map"
            )
