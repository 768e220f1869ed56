"""Finds the columns whose names settle their role, such as `review` and `sentiment`."""

import itertools
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from finetune.data import media
from finetune.data.copies import DataFile
from finetune.data.formats.reading import decoded, ignore_remark
from finetune.data.formats.rows import size_of
from finetune.data.records.generated import ORIGIN, OWN_FIELDS
from finetune.data.records.images import HAS_IMAGES, image_columns
from finetune.data.records.preferences import is_preference
from finetune.data.records.prompt_completion import (
    ALL_PROMPTS,
    PROMPT_NAMES,
    REFERENCES,
    TEXTS,
    TURNS,
    has_standard_names,
    named_among,
    named_as_answers,
)
from finetune.data.sources.mapping import RecordMapping
from finetune.data.sources.source import Source
from finetune.data.unused_fields import is_text
from finetune.data.values import MAX_RECORD, clean_name
from finetune.errors import BadData, brief
from finetune.tokenizer.conversation import Conversation, RecordError

Records = list[tuple[int, Any]]  # decoded, each with its line

SAMPLE_RECORDS = 200
_SAMPLE_CHARACTERS = 4 * MAX_RECORD  # of all those records, since they are held in memory
_SAMPLE_TEXT_LIMIT = 1000  # characters of a text file that make one record
# Beside an image and no other answer, a column that ends in one of these is what to say of it.
_CAPTIONS = {
    *("caption", "content", "description", "latex", "markdown", "sentence", "text", "transcript"),
    *("transcription", "truth"),
}
# An address, a URL or a code such as T-1042: a column of these is named for what it points to.
_A_REFERENCE = re.compile(r"\S+@\S+|\w+://\S+|[\w#./-]*\d[\w./-]*", re.ASCII)


def first_records(path: DataFile, mapping: RecordMapping) -> Records:
    records = []
    size = 0
    rows = mapping.rows(path, ignore_remark, _SAMPLE_TEXT_LIMIT)
    for line, raw in itertools.islice(rows, SAMPLE_RECORDS):
        with suppress(RecordError):
            records.append((line, decoded(raw)))
        size += size_of(raw)
        if size > _SAMPLE_CHARACTERS:
            break
    return records


def values_by_column(records: Records) -> dict[str, list[Any]]:
    """Returns each column's values that are not blank, under its name as it was first written."""
    written_names: dict[str, str] = {}
    columns: dict[str, list[Any]] = {}
    for _, record in records:
        for name, value in record.items() if isinstance(record, dict) else ():
            values = columns.setdefault(written_names.setdefault(clean_name(name), str(name)), [])
            if value.strip() if isinstance(value, str) else value is not None:
                values.append(value)
    return columns


def holds_preference_pairs(sources: list[Source]) -> bool:
    """Says whether the first records are preference pairs, with no single answer named."""
    mapping = sources[0].mapping
    columns = mapping.columns
    if columns.keys() & {"chosen", "rejected"}:
        return True
    if {*columns, *mapping.templates} & {"completion", "text"}:
        return False
    if "messages" in columns and clean_name(columns["messages"]).startswith(("chosen", "rejected")):
        return False
    for _, record in first_records(sources[0].files[0], mapping):
        if not isinstance(record, dict):
            continue
        kept = {name: record[name] for name in record if clean_name(name) not in mapping.ignored}
        if is_preference(kept, columns):
            return True
    return False


def holds_words(values: list[Any]) -> bool:
    """Says whether a column has more than numbers, dates, addresses and codes."""
    return any(is_text(item) and not _A_REFERENCE.fullmatch(str(item).strip()) for item in values)


def has_a_form(mapping: RecordMapping, records: Records) -> bool:
    """Says whether the records, valid or not, are conversations or prompts with answers."""
    filled = {clean_name(name) for name, values in values_by_column(records).items() if values}
    filled -= mapping.ignored
    filled |= {ours for ours, name in mapping.all_columns.items() if clean_name(name) in filled}
    filled |= mapping.templates.keys()
    if (
        mapping.prompt_is_image
        or has_standard_names(filled)
        or not filled.isdisjoint({*TURNS, "chat", "contents"})
    ):
        return True
    if filled.issuperset((ORIGIN, OWN_FIELDS)):
        return True
    for _, record in records:
        with suppress(RecordError):
            if is_preference(record, mapping.columns):
                return True
            if isinstance(mapping.read(record, mapping.new_read_state()), Conversation):
                return True
    return False


def media_columns(mapping: RecordMapping, values: dict[str, list[Any]]) -> list[str]:
    """Returns the columns that hold the images, and any that are named for audio or video."""
    names = {clean_name(name): name for name in values if not media.is_empty(values[name])}
    images = image_columns(names, mapping.new_read_state())
    return [names[name] for name in names if name in images or media.kind_named(name)]


def _found_columns(mapping: RecordMapping, records: Records) -> dict[str, str]:
    """Returns a column for each field that lacks one, if exactly one is named for it."""
    values = values_by_column(records)
    present = set(map(clean_name, values))
    given = {ours for ours, name in mapping.columns.items() if clean_name(name) in present}
    given |= mapping.templates.keys()
    if OWN_FIELDS in present and mapping.ignored.isdisjoint(("completion", OWN_FIELDS)):
        given.add("completion")  # any other answer is an earlier one
    if mapping.prompts and not (present - mapping.ignored).isdisjoint(REFERENCES):
        given.add("completion")
    if "text" in given or mapping.has_pairs or has_a_form(mapping, records):
        return {}
    taken = mapping.ignored | set(map(clean_name, mapping.columns.values()))
    taken |= set(map(clean_name, mapping.template_columns if "prompt" in given else ()))
    taken |= set(map(clean_name, media_columns(mapping, values)))
    free = [name for name in values if values[name] and clean_name(name) not in taken]
    worded = [name for name in free if holds_words(values[name])]
    # A column with one of the standard names is a prompt whatever it holds.
    usual = [name for name in free if clean_name(name) in ALL_PROMPTS]
    candidates = {
        "prompt": usual or named_among(worded, PROMPT_NAMES),
        "completion": named_as_answers(free),
    }
    if "target" in map(clean_name, free) and not candidates["prompt"]:
        candidates["prompt"] = named_among(worded, {"source"})
    if mapping.has_images and not candidates["completion"] and "completion" not in given:
        captions = named_among(free, _CAPTIONS)
        if mapping.asks and "prompt" not in given and set(captions) & set(candidates["prompt"]):
            return {}  # A run may have had it as either.
        if len(captions) == 1 and not mapping.asks:
            candidates["completion"] = captions
            candidates["prompt"] = [name for name in candidates["prompt"] if name not in captions]
    wanted = [ours for ours in candidates if ours not in given]
    if mapping.has_images and not candidates["prompt"]:
        wanted = [ours for ours in wanted if ours != "prompt"]
    if (mapping.asks or mapping.prompts) and len(candidates["completion"]) != 1:
        wanted = [ours for ours in wanted if ours == "prompt"]
    if all(len(candidates[ours]) == 1 for ours in wanted):
        return {ours: candidates[ours][0] for ours in wanted}
    texts = named_among(worded, TEXTS)
    has_usual_text = not present.isdisjoint({"text", "content"})
    if len(texts) == 1 and not (
        has_usual_text or usual or mapping.has_images or given - {"system", "keep"}
    ):
        return {"text": texts[0]}
    return {}


def with_found_columns(mapping: RecordMapping, records: Records) -> RecordMapping:
    """Returns the mapping for a source that begins with these records.

    A source that has none of the templates' columns, such as general text, is read without them.
    """
    values = values_by_column(records)
    present = set(map(clean_name, values))
    templates = dict(mapping.templates)
    for keys in (("prompt", "completion"), ("system",)):
        parsed = [mapping.parsed[key] for key in keys if key in templates]
        columns = [name for item in parsed for name in item.required_columns or item.columns]
        if columns and present.isdisjoint(map(clean_name, columns)):
            templates = {key: text for key, text in templates.items() if key not in keys}
    mapping = replace(mapping, templates=templates, found_columns={}, prompt_is_image=False)
    mapping = _with_image_columns(mapping, values)
    found = mapping.found_columns | _found_columns(mapping, records)
    mapping = replace(mapping, found_columns=found)
    if not mapping.has_images:
        return replace(mapping, has_images=_show_images(mapping, records))
    return replace(mapping, prompt_is_image=_has_only_images_to_answer(mapping, records))


def _has_only_images_to_answer(mapping: RecordMapping, records: Records) -> bool:
    """Says whether the records have what answers they need, and no column that may be a prompt."""
    given = {*mapping.all_columns, *mapping.templates}
    if given & {"prompt", "messages", "text"} or has_a_form(mapping, records):
        return False
    values = values_by_column(records)
    taken = [
        *mapping.all_columns.values(),
        *mapping.template_columns,
        *media_columns(mapping, values),
    ]
    free = {clean_name(name): values[name] for name in values if values[name]}
    free = {name: free[name] for name in free.keys() - mapping.ignored - {*map(clean_name, taken)}}
    has_references = bool(mapping.prompts and free.keys() & REFERENCES)
    if not (mapping.asks or has_references or "completion" in given):
        return False
    worded = [name for name in free if name not in REFERENCES and holds_words(free[name])]
    if mapping.prompts and mapping.prompts.passes_columns:  # so none would be reported as unused
        return not worded
    return not (free.keys() & ALL_PROMPTS or named_among(worded, PROMPT_NAMES))


def _with_image_columns(mapping: RecordMapping, values: dict[str, list[Any]]) -> RecordMapping:
    """Returns the mapping with what the columns say of its images, and whether there are any."""
    firsts = {
        name: next((value for value in values[name] if not media.is_empty(value)), None)
        for name in values
        if clean_name(name) not in mapping.ignored
    }
    filled = {clean_name(name): value for name, value in firsts.items() if value is not None}
    files = [filled[name] for name in filled if media.FILE_COLUMN.fullmatch(name)]
    lists_files = mapping.lists_files and bool(media.MENTIONS_A_FILE.search(str(files)))
    in_prompt = mapping.parsed["prompt"].columns if "prompt" in mapping.templates else ()
    shown = filled.keys() & map(clean_name, in_prompt)
    prompt_images = tuple(
        clean_name(name)
        for name in firsts
        if clean_name(name) in shown
        and all(media.is_empty(value) or media.looks_like_images(value) for value in values[name])
    )
    mapping = replace(mapping, lists_files=lists_files, prompt_images=prompt_images)
    names = [*image_columns(filled, mapping.new_read_state()), *prompt_images]
    in_templates = set(map(clean_name, mapping.template_columns))  # which may use them as text
    if any(name not in in_templates or media.looks_like_images(filled[name]) for name in names):
        return replace(mapping, has_images=True)
    features = [name for name, value in firsts.items() if media.is_an_image_feature(value)]
    if len(features) == 1 and "images" not in mapping.columns:
        return replace(mapping, has_images=True, found_columns={"images": features[0]})
    return replace(mapping, has_images=False)


def _show_images(mapping: RecordMapping, records: Records) -> bool:
    """Says whether any record has an image, which may be among its messages."""
    for _, record in records:
        state = mapping.new_read_state()
        with suppress(RecordError):
            mapping.read(record, state)
        if HAS_IMAGES in state.notes:
            return True
    return False


def _missing_from(sources: list[Source], names: Iterable[str]) -> set[str]:
    """Returns the names that no record has. It reads only until it has found them all."""
    missing = set(map(clean_name, names))
    for source in sources:
        for path in source.files if missing else ():
            for _, raw in source.mapping.rows(path, ignore_remark):
                with suppress(RecordError):
                    record = decoded(raw)
                    missing -= set(map(clean_name, record if isinstance(record, dict) else ()))
                if not missing:
                    return missing
    return missing


def has_column(sources: list[Source], name: str) -> bool:
    return not _missing_from(sources, [name])


def require_named_columns(sources: list[Source], mapping: RecordMapping) -> None:
    """Refuses a column that `mapping` names and none of these sources has."""
    named = [
        (f"data.columns.{ours}", name)
        for ours, name in mapping.columns.items()
        if ours not in ("role", "content")  # these name a message's fields, not a record's
    ]
    for key, template in mapping.parsed.items():
        named += [(f"data.{key}", name) for name in template.required_columns]
    missing = _missing_from(sources, [name for _, name in named])
    for key, name in named:
        if clean_name(name) not in missing:
            continue
        path = sources[0].files[0]
        columns = values_by_column(first_records(path, sources[0].mapping))
        remedy = "Check the name"
        if not key.startswith("data.columns."):
            remedy += f", or set {key} anew. For braces as text, write {{{{{brief(name, 60)}}}}}"
        raise BadData(
            f"{key}: no record has a field named {brief(name, 60)}. "
            f"{path} has: {brief(', '.join(columns), 300)}. {remedy}."
        )
