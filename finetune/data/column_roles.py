"""Checks that each column of a source has a role or may go unused, and stops the run otherwise.

The error suggests flags for the sensible readings, each of which is first tried on the records.
A source is *settled* once it has passed `settled_sources`.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from finetune.config.sections import TEMPLATES, ObjectiveConfig
from finetune.data import media
from finetune.data.columns import (
    Records,
    first_records,
    has_a_form,
    holds_words,
    media_columns,
    require_named_columns,
    values_by_column,
    with_found_columns,
)
from finetune.data.copies import DataFile
from finetune.data.fields import LeftOut
from finetune.data.formats.reading import decoded, ignore_remark
from finetune.data.formats.rows import DOCUMENTS, TABLES, suffix_of
from finetune.data.records import prompt_completion
from finetune.data.records.messages import messages_in
from finetune.data.records.prompt_completion import ALL_PROMPTS, REFERENCES, TURNS, named_as_answers
from finetune.data.records.prompts import PromptForm
from finetune.data.sources.mapping import RecordMapping, as_approval
from finetune.data.sources.source import Source
from finetune.data.suggestions import Choice, listed, stop_with_choices
from finetune.data.unused_fields import (
    UnusedValues,
    is_metadata,
    is_text,
    judges_the_answer,
    lost_fields,
)
from finetune.data.values import clean_name
from finetune.errors import BadData, brief
from finetune.tokenizer.conversation import RecordError

_PROMPTS_OFFERED = 3
_NAMES_LISTED = 12


@dataclass
class _Trial:
    """The outcome of reading some records with a mapping."""

    kept: int = 0
    bad: int = 0
    texts: int = 0
    lost: dict[str, None] = field(default_factory=dict)  # the fields, in their order

    @staticmethod
    def of(mapping: RecordMapping, records: Records) -> "_Trial":
        trial = _Trial()
        unused = UnusedValues()
        for _, record in records:
            state = mapping.new_read_state()
            try:
                content = mapping.read(record, state)
            except RecordError as error:
                trial.bad += not isinstance(error, LeftOut)
                continue
            trial.kept += 1
            trial.texts += isinstance(content, str)
            trial.lost |= dict.fromkeys(lost_fields(state, content))
            unused.add(state, content)
        trial.lost |= dict.fromkeys(unused.content())
        return trial


def _changed(mapping: RecordMapping, keys: dict[str, Any]) -> RecordMapping:
    """Returns the mapping as it would be with these keys under `data`."""
    columns = {key.removeprefix("columns."): keys[key] for key in keys if "." in key}
    return replace(
        mapping,
        columns=mapping.columns | columns,
        found_columns={},
        templates=mapping.templates | {key: keys[key] for key in TEMPLATES if key in keys},
        ignore_fields=tuple(keys.get("ignore_fields", mapping.ignore_fields)),
        header=keys.get("header", mapping.header),
    )


def _working_choices(
    choices: Iterable[Choice], source: Source, more_records: Records, lost: Iterable[str]
) -> list[Choice]:
    """Returns the choices that leave the fewest bad records: none, unless some are bad anyway.

    Each also ignores the text that it does not use.
    """
    path = source.files[0]
    mapping = source.mapping
    tried = []
    for purpose, keys in choices:
        changed = _changed(mapping, keys)
        try:
            records = first_records(path, changed)
        except BadData:
            continue
        changed = with_found_columns(changed, records)
        trial = _Trial.of(changed, records + more_records)
        used = {*changed.all_columns.values(), *changed.template_columns}
        others = [name for name in {**dict.fromkeys(lost), **trial.lost} if name not in used]
        if others:
            keys = keys | {"ignore_fields": [*mapping.ignore_fields, *others]}
            changed = with_found_columns(_changed(mapping, keys), records)
            trial = _Trial.of(changed, records + more_records)
            purpose = " and ".join(filter(None, [purpose, f"leave out {_names(others)}"]))
        if trial.kept and not trial.lost:
            tried.append((trial.bad, Choice(f"To {purpose}", keys)))
    # Plain text is never bad, so it is no measure for the others.
    fewest = min((bad for bad, way in tried if "columns.text" not in way.keys), default=0)
    return [choice for bad, choice in tried if bad <= fewest]


def _names(names: Iterable[str]) -> str:
    return listed((brief(name, 60) for name in names), _NAMES_LISTED)


def _labelled(columns: Iterable[str]) -> list[str]:
    """Returns a template's line for each column."""
    return [f"{name}: {{{name}}}" for name in columns]


def _image_choices(
    free: list[str], columns: dict[str, list[Any]], mapping: RecordMapping
) -> Iterator[Choice]:
    """Yields the readings in which an image is all of the prompt."""
    if "prompt" in mapping.columns.keys() | mapping.templates.keys():
        return
    images = [name for name in free if media.looks_like_images(columns[name][0])][:1]
    if not (images or mapping.has_images):
        return
    named = {} if mapping.has_images else {"columns.images": images[0]}
    others = [name for name in free if name not in images]
    for answer in (named_as_answers(others) or others)[:_PROMPTS_OFFERED]:
        keys = named | {"columns.completion": answer}
        yield Choice(f"answer each image with {_names([answer])}", keys)


def _prompt_completion_choices(
    columns: dict[str, list[Any]], mapping: RecordMapping
) -> Iterator[Choice]:
    """Yields readings of columns that have no role yet, the most plausible first."""
    given = mapping.columns.keys() | mapping.templates.keys()
    taken = {*mapping.columns.values(), *mapping.template_columns, *mapping.ignore_fields}
    taken.update(media_columns(mapping, columns))
    free = [name for name in columns if columns[name] and name not in taken]
    yield from _image_choices(free, columns, mapping)
    named = named_as_answers(free)
    free = [
        name
        for name in free
        if name in named or not all(is_metadata(name, value) for value in columns[name])
    ] or free
    if len(free) < 2 and len(columns) == 2:  # the other may hold numbers, as a sum's answer does
        free = [name for name in columns if columns[name] and name not in taken]
    longest_first = sorted(free, key=lambda name: -len("".join(map(str, columns[name]))))
    if "prompt" in given:
        for name in (named or free)[:_PROMPTS_OFFERED]:
            yield Choice(f"answer with {_names([name])}", {"columns.completion": name})
        return
    answers: list[str | None] = [None]
    if not mapping.asks and "completion" not in given:
        # An answer is in every record, and is more often the shorter text.
        likely = sorted(reversed(longest_first), key=lambda name: -len(columns[name]))
        answers = [*named[:_PROMPTS_OFFERED]] or [*likely[:2]]
    for answer in answers:
        to_answer = {"columns.completion": answer} if answer else {}
        with_what = f" with {_names([answer])}" if answer else ""
        hidden = {answer}
        if mapping.prompts:  # a reward's reference must stay out of the prompt
            hidden |= {name for name in free if name in named or clean_name(name) in REFERENCES}
        others = [name for name in longest_first if name not in hidden]
        prompts = [name for name in others if holds_words(columns[name])] or others
        for prompt in prompts[:_PROMPTS_OFFERED]:
            keys = {"columns.prompt": prompt} | to_answer
            yield Choice(f"answer {_names([prompt])}{with_what}", keys)
        if len(others) > 1:
            template = "\n".join(_labelled(name for name in free if name not in hidden))
            yield Choice(f"answer all the rest{with_what}", {"prompt": template} | to_answer)
    if longest_first and not (mapping.asks or mapping.prompts) and "completion" not in given:
        text = longest_first[0]
        yield Choice(f"train on {_names([text])} as plain text", {"columns.text": text})


def _could_be_a_value(name: str, values: list[Any]) -> bool:
    """Returns whether a column's name resembles its values in kind and in length."""
    words = [len(str(value).split()) for value in values if is_text(value) == is_text(name)]
    return not values or (bool(words) and 2 * len(name.split()) >= min(words))


def _reading_choices(source: Source, records: Records) -> Iterator[Choice]:
    path = source.files[0]
    mapping = source.mapping
    columns = values_by_column(records)
    suffix = suffix_of(path)
    may_lack_a_header = suffix in (*TABLES, ".xlsx", ".txt") and mapping.header
    may_lack_a_header &= not (mapping.mapped or mapping.columns or named_as_answers(columns))
    may_lack_a_header &= all(_could_be_a_value(name, columns[name]) for name in columns)
    # A "name" that stands in its own column too is one of its values.
    header_is_a_record = any(name in columns[name] for name in columns)
    if not (may_lack_a_header and header_is_a_record):
        yield from _prompt_completion_choices(columns, mapping)
    if may_lack_a_header:
        without = replace(mapping, header=False)
        numbered = values_by_column(first_records(path, without))
        for purpose, keys in _prompt_completion_choices(numbered, without):
            if "columns.text" not in keys or len(numbered) == 1:
                yield Choice(f"read it with no header, and {purpose}", {"header": False} | keys)
    if suffix == ".txt" and not (mapping.asks or mapping.prompts):
        yield Choice("train on the whole file as one text", {"columns.text": "text"})


def _require_a_form(source: Source, records: Records) -> None:
    mapping = source.mapping
    if mapping.has_pairs or not records:
        return
    trial = _Trial.of(mapping, records)
    unfit = trial.bad + (trial.texts if mapping.has_images else 0)  # plain text shows no image
    if unfit < len(records) or has_a_form(mapping, records):
        return
    columns = values_by_column(records)
    if {"role", "from"} & set(map(clean_name, columns)):
        return  # these records are single messages, which have their own error
    has_prompts = any(columns[name] and clean_name(name) in ALL_PROMPTS for name in columns)
    if mapping.prompts and mapping.asks and has_prompts:
        return  # so the records have another fault
    if source.is_eval:  # flags for its columns would change how the training data is read
        raise BadData(
            f"{source.files[0]} is for evaluation, and its columns ({_names(columns)}) make no "
            "prompt and answer. Give it those of the training data. To train without "
            "evaluating, add:\n    --no_eval true"
        )
    choices = _working_choices(_reading_choices(source, records), source, [], ())
    if choices:
        line, sample = records[0]
        empty = [name for name in columns if not columns[name]]
        problem = (
            f"{source.files[0]}, line {line}: the names of its columns don't settle which is the "
            f"prompt and which the answer{f', and {_names(empty)} is empty' if empty else ''}."
        )
        raise stop_with_choices(problem, sample, choices)


def _refuse_a_file_as_one_prompt(source: Source, records: Records) -> None:
    mapping, path = source.mapping, source.files[0]
    if len(source.files) > 1 or suffix_of(path) not in DOCUMENTS or mapping.split_lines:
        return
    is_text = records and all(isinstance(each, dict) and [*each] == ["text"] for _, each in records)
    if is_text and not mapping.mapped and "prompt" not in mapping.columns:
        raise BadData(
            f"{path} is one text, and the objective answers prompts.\n"
            "  To make a prompt of each line:\n    --data.split_lines true\n"
            "  To take all of it as one prompt:\n    --data.columns.prompt text"
        )


def read_for(objective: ObjectiveConfig, sources: list[Source]) -> list[Source]:
    """Returns the sources, set to read the form of record that the objective needs."""
    form: dict[str, Any] = {"has_pairs": objective.has_pairs}
    if prompts := PromptForm.of(objective):
        form |= {"prompts": prompts, "asks": not prompts.needs_answers}
    return [replace(source, mapping=replace(source.mapping, **form)) for source in sources]


def settled_sources(sources: list[Source]) -> list[Source]:
    """Returns the sources with the columns that their names settle, or stops with the choices."""
    if not sources:
        return []
    require_named_columns(sources, sources[0].mapping)
    settled = []
    for source in sources:
        mapping = source.mapping
        records = first_records(source.files[0], mapping)
        source = replace(source, mapping=with_found_columns(mapping, records))
        if len(sources) > 1:  # one that has some of a template's columns needs them all
            require_named_columns([source], replace(source.mapping, columns={}))
        if mapping.prompts:
            _refuse_a_file_as_one_prompt(source, records)
        _require_a_form(source, records)
        settled.append(source)
    return settled


def _lost_field_choices(
    lost: list[str], mapping: RecordMapping, records: Records
) -> Iterator[Choice]:
    columns = values_by_column(records)
    names = set(lost)
    top_level = [name for name in columns if name.strip() in names]  # not a message's fields
    images = [name for name in top_level if any(map(media.looks_like_images, columns[name][:1]))]
    for name in images if "images" not in mapping.columns else ():
        yield Choice(f"show the images in {_names([name])}", {"columns.images": name})
    top_level = [name for name in top_level if name not in images]
    keeping = {}  # by column
    for name in (
        top_level if (mapping.prompts or not mapping.asks) and "keep" not in mapping.columns else ()
    ):
        if None not in map(as_approval, columns[name]):
            purpose = f"train only on the records whose {_names([name])} is true, 1 or good"
            keeping[name] = Choice(purpose, {"columns.keep": name})
    if _Trial.of(mapping, records).texts:
        texts = [name for name in columns if clean_name(name) in ("text", "content")]
        text = mapping.all_columns.get("text") or next(iter(texts), None)
        for name in top_level[:_PROMPTS_OFFERED] if text and "text" not in mapping.columns else ():
            for prompt, answer in ((text, name), (name, text)):
                keys = {"columns.prompt": prompt, "columns.completion": answer}
                yield Choice(f"answer {prompt} with {answer}", keys)
        for name, choice in keeping.items():
            if False in map(as_approval, columns[name]):  # or 1 may be the first of many classes
                yield choice
        return

    yield from keeping.values()
    keep = next((choice.keys for choice in keeping.values()), {})
    context = [
        name
        for name in top_level
        if name not in keep.values() and not judges_the_answer(name, columns[name][0])
    ]
    if not context:
        return
    kept = f" and go by {_names(keep.values())}" if keep else ""
    prompt = _prompt_template(mapping, columns)
    if prompt or mapping.prompt_is_image:
        template = "\n".join(filter(None, [*_labelled(context), prompt]))
        yield Choice(f"put {_names(context)} in the prompt{kept}", {"prompt": template} | keep)
    else:
        lines = filter(None, [mapping.templates.get("system"), *_labelled(context)])
        keys = {"system": "\n".join(lines)} | keep
        yield Choice(f"put {_names(context)} in the system prompt{kept}", keys)


def _prompt_template(mapping: RecordMapping, columns: dict[str, list[Any]]) -> str | None:
    """Returns a template that makes the prompt as it is made now. A list of turns has none."""
    if "prompt" in mapping.templates:
        return mapping.templates["prompt"]
    filled = {clean_name(name): name for name in columns if columns[name]}
    usual = [*prompt_completion.PROMPTS, *prompt_completion.OTHER_PROMPTS]
    wanted = [clean_name(mapping.all_columns.get("prompt", "")), *usual]
    prompt = next((filled[name] for name in wanted if name in filled), None)
    has_turns = "prompt" not in mapping.all_columns and not filled.keys().isdisjoint(TURNS)
    if prompt is None or has_turns:
        return None
    with suppress(RecordError):
        if messages_in(columns[prompt][0], "the prompt", mapping.columns):
            return None
    inputs = [clean_name(mapping.columns.get("input", "")), *prompt_completion.INPUTS]
    parts = [prompt, *(filled[name] for name in inputs if name in filled)]
    used = [name for name in dict.fromkeys(parts) if clean_name(name) not in mapping.ignored]
    return "\n\n".join(f"{{{name}}}" for name in used)


@dataclass
class LostFields:
    """Collects the fields whose content would go unused, over all sources."""

    takes_images: bool = False  # the model does
    counts: dict[str, int] = field(default_factory=dict)
    places: dict[str, tuple[Source, DataFile, int]] = field(default_factory=dict)  # first seen

    def add(self, name: str, source: Source, path: DataFile, line: int, count: int = 1) -> None:
        self.counts[name] = self.counts.get(name, 0) + count
        self.places.setdefault(name, (source, path, line))

    def require_none(self) -> None:
        if not self.counts:
            return
        lost = list(self.counts)
        source, path, line = self.places[lost[0]]
        samples = self._first_records_with_them(source)
        records = first_records(source.files[0], source.mapping) + samples
        ways = [*_lost_field_choices(lost, source.mapping, records), Choice("", {})]
        choices = _working_choices(ways, source, samples, lost)
        if not choices:  # this source's first records are all bad
            ignored = [*source.mapping.ignore_fields, *lost]
            choices = [Choice(f"To leave out {_names(lost)}", {"ignore_fields": ignored})]
        counted = [
            f"{brief(name, 60)} ({count:,} record(s))" for name, count in self.counts.items()
        ]
        problem = (
            f"{path}, line {line}: nothing says what these fields are for, so they would go "
            f"unused: {listed(counted, _NAMES_LISTED)}."
        )
        raise stop_with_choices(problem, samples[0][1], choices, first_shown=lost)

    def _first_records_with_them(self, source: Source) -> Records:
        records = []
        places = [(path, line) for owner, path, line in self.places.values() if owner is source]
        for path, line in list(dict.fromkeys(places))[:_NAMES_LISTED]:
            for number, raw in source.mapping.rows(path, ignore_remark):
                if number == line and not isinstance(raw, RecordError):
                    records.append((line, decoded(raw)))
                    break
        return records
