"""Warnings about what the sources hold: one for each cause, however many sources have it."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from finetune.config.data_schema import DataConfig
from finetune.data.account import FUNCTION, MEDIA
from finetune.data.cache import TokenCache
from finetune.data.copies import DataFile
from finetune.data.encoding import PLACES_KEPT
from finetune.data.sources import Source
from finetune.data.suffixes import MARKDOWN, suffix_of
from finetune.data.values import clean_name
from finetune.errors import brief

Entries = list[tuple[Source, TokenCache]]

_NOTES = {
    "bad": "are bad, and are left out",
    "truncated": "are longer than seq_len, and are cut",
    "skipped_long": "are longer than seq_len, and are left out",
    "targetless": "have no target token, and are left out",
    "unwanted": (
        "have a label or kto_tag that is false or 0, and are left out. "
        "If it doesn't mark an unwanted answer, add it to data.ignore_fields"
    ),
    "partly_masked": "mask a turn's text or its calls but not both, so the whole turn is context",
    "context_marked": "mark a user, system or tool turn as trained, but only answers are trained",
    "null_fill_ins": (
        "have nulls in a call's arguments or result that look like Arrow's fill-ins, and are "
        "dropped. To keep them, write those as JSON text"
    ),
    "answer_nulls": (
        "have nulls in an answer that is an object, and are trained to write them. If Arrow or "
        "Parquet filled those in, save the answers as JSON text"
    ),
    "joined": "are joined without a chat template, since the model has none",
    "promptless": (
        "have no prompt, so what their two texts begin with stands for it, without a chat "
        "template. If another field is the prompt, name it with data.columns"
    ),
    "trimmed": "end with unanswered turns, which are trimmed",
    "special_text": "hold the text of a special token in their content",
    "text_before_call": (
        "have text before a tool call, which mistral-common can't send to this model when serving"
    ),
    "reasoning_dropped": (
        "have reasoning that this model's chat format leaves out. "
        "To train it, write it in the answer as <think>...</think>, change chat_template, "
        "or set enable_thinking in chat_template_kwargs"
    ),
    "unread_template_kwargs": (
        "have chat_template_kwargs that this model's chat format doesn't read. "
        "Check their spelling, or set chat_template"
    ),
    "lost_characters": (
        "hold characters that this model's tokenizer drops or garbles. Replace or remove them"
    ),
}
_NAMES_LISTED = 5
_FILES_LISTED = 10
_FIELDS_LISTED = 40
_HELD_OUT_WORDS = {"test", "tests", "valid", "validation", "val", "dev", "eval", "evaluation"}
_BOOKKEEPING = re.compile(
    r"(.*_)?(id|uuid|idx|index|url|source|date|meta|metadata|kwargs)|column_1|unnamed:_0"
)
_LIKE_A_PROMPT = ("question", "query", "input", "title")
_PLAIN_IN_YAML = re.compile(r"(?!(y|n|yes|no|on|off|true|false|null)$)[a-z_][\w.]*", re.I)


def listed(names: Iterable[object], limit: int = _NAMES_LISTED) -> str:
    unique = list(dict.fromkeys(map(str, names)))
    if len(unique) <= limit:
        return ", ".join(unique)
    return f"{', '.join(unique[:limit])} and {len(unique) - limit:,} more"


def _yaml(text: str) -> str:
    if _PLAIN_IN_YAML.fullmatch(text):
        return text
    return json.dumps(text, ensure_ascii=False)


def _yaml_list(values: Iterable[object]) -> str:
    return f"[{', '.join(_yaml(str(value)) for value in values)}]"


def _first_places(entries: Entries, note: str) -> str:
    """A sentence, unless the note has none: bad records are listed with their causes."""
    places = [
        (source.files[file], line)
        for source, entry in entries
        for file, line in entry.summary["places"].get(note, [])
    ]
    words = []
    previous = None
    for path, line in places[:PLACES_KEPT]:
        words.append(f"line {line}" if path == previous else f"{path}, line {line}")
        previous = path
    return f" First in {', '.join(words)}." if words else ""


def _notes(entries: Entries) -> Iterator[str]:
    for note, text in _NOTES.items():
        noted = {source.name: entry.summary["notes"] for source, entry in entries}
        noted = {name: notes for name, notes in noted.items() if notes.get(note)}
        if noted:
            count = sum(notes[note] for notes in noted.values())
            records = sum(notes["records"] for notes in noted.values())
            places = _first_places(entries, note)
            yield f"{listed(noted)}: {count:,} of {records:,} records {text}.{places}"


def _stray_texts(entries: Entries) -> Iterator[str]:
    names = []
    count = 0
    for source, entry in entries:
        notes = entry.summary["notes"]
        good_records = notes.get("records", 0) - notes.get("bad", 0)
        if 0 < notes.get("texts", 0) < good_records:
            names.append(source.name)
            count += notes["texts"]
    if names:
        yield (
            f"{listed(names)} holds {count:,} plain texts among its conversations, "
            "and trains all their tokens. Check for a stray .txt file."
        )


def _columns_line(forms: dict[str, str], columns: dict[str, str]) -> str | None:
    """A likely way to use one of the unused fields, each given with its records' form."""
    names = [name for name in forms if "." not in name and not MEDIA.fullmatch(clean_name(name))]
    name = next((name for name in names if not _BOOKKEEPING.fullmatch(clean_name(name))), None)
    if name is None:
        return None
    form = forms[name]
    if form == "conversation":
        columns = columns | {"system": name}
    elif form == "pair":
        columns = columns | {"input": name}
    else:
        text = columns.get("text", form)
        columns = {ours: theirs for ours, theirs in columns.items() if ours != "text"}
        if clean_name(name) in _LIKE_A_PROMPT:
            columns |= {"prompt": name, "completion": text}
        else:
            columns |= {"prompt": text, "completion": name}
    return "{" + ", ".join(f"{ours}: {_yaml(theirs)}" for ours, theirs in columns.items()) + "}"


def counted_fields(counts: dict[str, int]) -> str:
    fields = [f"{brief(name, 80)} ({count:,} record(s))" for name, count in counts.items()]
    return listed(fields, _FIELDS_LISTED)


def _unused_fields(entries: Entries, config: DataConfig) -> Iterator[str]:
    counts: Counter[str] = Counter()
    forms: dict[str, str] = {}
    names = []
    for source, entry in entries:
        for name, form, count in entry.summary["unused"]:
            counts[name] += count
            forms.setdefault(name, form)
            names.append(source.name)
    if not counts:
        return
    ranked = dict(counts.most_common())
    passed_on = {name: count for name, count in ranked.items() if name.startswith(FUNCTION)}
    unused = {name: count for name, count in ranked.items() if name not in passed_on}
    message = f"{listed(names)}:"
    if unused:
        message += f" these fields are not used: {counted_fields(unused)}."
    if passed_on:
        message += (
            f" These go to the chat format, which may not write them: {counted_fields(passed_on)}."
        )
    if line := _columns_line(forms, config.columns):
        message += f"\n  To train on one, set data.columns, such as:  columns: {line}"
    ignored = [*config.ignore_fields, *list(ranked)[:_FIELDS_LISTED]]
    yield (
        f"{message}\n  If that is as it should be, set data.ignore_fields:  "
        f"ignore_fields: {_yaml_list(ignored)}"
    )


def _remarks(entries: Entries) -> Iterator[str]:
    by_cause: dict[str, list[tuple[DataFile, str]]] = {}
    for source, entry in entries:
        for file, text in entry.summary["remarks"]:
            advice = text.rpartition(". ")[2]  # the same for every remark of a kind
            by_cause.setdefault(advice, []).append((source.files[file], text))
    for (path, text), *others in by_cause.values():
        more = f" The same goes for {listed(path for path, _ in others)}." if others else ""
        yield f"{path} {text}.{more}"


def _left_out_files(sources: list[Source]) -> Iterator[str]:
    read = {str(path) for source in sources for path in source.files}
    paths = [path for source in sources for path in source.left_out if str(path) not in read]
    if not paths:
        return
    message = f"{len(paths):,} file(s) are left out of the data: {listed(paths, _FILES_LISTED)}."
    if any(suffix_of(path) in MARKDOWN for path in paths):
        message += " Markdown beside other data is read only as its own source, such as DIR/*.md."
    yield message


def _is_held_out(name: str) -> bool:
    words = re.findall("[a-z]+", name.lower())
    return not _HELD_OUT_WORDS.isdisjoint(words) and "train" not in words


def _paths_line(paths: Sequence[DataFile | str]) -> str:
    if len(paths) > _FIELDS_LISTED:
        return _yaml_list([*paths[:_NAMES_LISTED], "..."])
    return _yaml_list(paths)


def _other_splits(sources: list[Source]) -> Iterator[str]:
    """A published data set often keeps its test and validation files beside the training ones."""
    held_out = []
    kept: list[DataFile | str] = []
    for source in sources:
        if source.is_eval:
            continue
        named = zip(source.files, source.file_names(), strict=True)
        found = [path for path, name in named if _is_held_out(name)]
        if 0 < len(found) < len(source.files) and not source.dataset:
            held_out += found
            kept += sorted(set(source.files) - set(found), key=str)
        else:
            kept.append(source.name)
    if held_out:
        yield (
            f"These files are trained on, but are named as test or validation data: "
            f"{listed(held_out, _FILES_LISTED)}. To evaluate on them instead, set no_eval: false, "
            f"and under data:\n  instruct_data: {_paths_line(kept)}"
            f"\n  eval_instruct_data: {_paths_line(held_out)}"
        )


def source_warnings(entries: Entries, config: DataConfig) -> list[str]:
    sources = [source for source, _ in entries]
    return [
        *_left_out_files(sources),
        *_other_splits(sources),
        *_remarks(entries),
        *_unused_fields(entries, config),
        *_notes(entries),
        *_stray_texts(entries),
    ]
