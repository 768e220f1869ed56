"""Converts where another trainer's data is, and how it reads the records, to our data keys.

By default, shardtune finds a record's form by its fields' names. The other trainers read only the
fields that they are told of, so the converted config names those and ignores the rest.
"""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from string import Formatter
from typing import Any

from finetune.autoconfig.importers.conversion import Conversion, Keys, Setting, invalid, shown
from finetune.data.columns import Records, first_records, values_by_column
from finetune.data.formats.folders import Listing
from finetune.data.formats.reading import ignore_remark
from finetune.data.formats.rows import COMPRESSIONS, DOCUMENTS, SUFFIXES, suffix_of
from finetune.data.records import prompt_completion
from finetune.data.sources.entries import entries_in, local_files
from finetune.data.sources.mapping import RecordMapping, Template
from finetune.data.values import clean_name
from finetune.errors import UserError

TRAINING = "data.instruct_data"  # This key takes plain text too.
EVALUATION = "data.eval_instruct_data"

_FILE_READERS = ("json", "csv", "parquet", "arrow", "text")  # `datasets` takes them for a path
_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
# The words by which `datasets` sorts a folder's files into splits.
_SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev"},
    "test": {"test", "testing", "eval", "evaluation"},
}
_MESSAGE_FIELDS = ("role", "content")
_MAX_COUNTED_BYTES = 200 * 10**6
_TEXT_PIECE = 10**6  # characters of a text file that make a record
_FALLBACK_EVAL_FRACTION = 0.01

# Names under which a field is found with no setting.
_USUAL_NAMES = {
    "messages": prompt_completion.TURNS,
    "prompt": prompt_completion.PROMPTS,
    "completion": prompt_completion.ANSWERS,
    "tools": ("tools",),
    "images": ("images", "image"),
    "role": ("role", "from"),
    "content": ("content", "value"),
    "reasoning": ("reasoning", "reasoning_content", "thinking"),
}
# data.columns would demand these.
_MAY_BE_MISSING = ("tools", "images", "role", "content", "reasoning")
# In data that can't be read here, these fields would be trained unnoticed. Others stop the run.
_OPTIONAL_FIELDS = ("input", "context", "history", "system", "system_prompt", "tools")
_PROMPT_COMPLETION_FIELDS = ("instruction", "question", "query", "output", "response", "answer")


@dataclass
class Dataset:
    """A dataset of the original config, and how the original reads its records."""

    origin: Setting[Any]
    sources: list[Any]
    key: str = TRAINING  # our key that lists the sources
    columns: dict[str, str] = field(default_factory=dict)  # their column for each of our fields
    templates: dict[str, str] = field(default_factory=dict)  # for data.prompt and data.system
    other_fields: set[str] = field(default_factory=set)  # read only where a record has them
    train_on_prompts: Setting[Any] | None = None  # their key, with our value

    @property
    def required_fields(self) -> set[str]:
        """The clean names of the fields that the data must have."""
        names = [name for ours, name in self.columns.items() if ours not in _MESSAGE_FIELDS]
        for template in self.templates.values():
            names += Template.parse(template).required_columns
        return set(map(clean_name, names))

    @property
    def fields_read(self) -> set[str]:
        """The clean names of all the fields that the original reads."""
        names = list(self.other_fields)
        for template in self.templates.values():
            names += Template.parse(template).columns
        return self.required_fields | set(map(clean_name, names))


def locate(
    conversion: Conversion,
    path: Setting[str],
    split: Setting[str],
    config: Setting[str],
    entry: Keys | None = None,
    key: str = TRAINING,
) -> Dataset:
    """Finds a dataset as `load_dataset` does. `entry` may have data_dir, data_files, revision."""
    entry = entry or Keys({})
    revision = entry.text("revision")
    folder = entry.text("data_dir")
    split_name = split.value.partition("[")[0]
    files = [os.path.join(folder.value, name) for name in _data_files(conversion, entry, split)]
    conversion.used(path, split, folder)
    if _is_on_the_hub(path.value) and not files and not folder.value:
        conversion.used(config, revision)
        source = {"dataset": path.value, "config": config.value, "split": split.value}
        source["revision"] = revision.value
        return Dataset(path, [{name: value for name, value in source.items() if value}], key)

    if _is_on_the_hub(path.value):
        conversion.used(revision)
        if not files and split_name == "train":  # a run leaves out a folder's test files too
            files = [folder.value]
        at = f"@{revision.value}" if revision.value else ""
        files = [f"hf://datasets/{path.value}{at}/{name}" for name in files]
    elif not files:
        root = "" if path.value in _FILE_READERS else path.value
        place = os.path.join(root, folder.value) if folder.value else root
        files = _files_of_split(place, split_name) if place else []
    if not files:
        conversion.unsupported(split, "no file of this split was found", unless=key)
    elif re.search(r"[\[+]", split.value):
        conversion.unsupported(split, "a file is read whole, so save that part of it", unless=key)
    return Dataset(path, files, key)


def _is_on_the_hub(path: str) -> bool:
    if path in _FILE_READERS or os.path.exists(path) or path.endswith((*SUFFIXES, *COMPRESSIONS)):
        return False
    return bool(_HUB_ID.fullmatch(path))


def _data_files(conversion: Conversion, entry: Keys, split: Setting[str]) -> list[str]:
    found = entry.raw("data_files", [])
    if isinstance(found.value, dict):
        by_split = entry.section("data_files")
        for name in by_split.values:
            conversion.no_effect(by_split.raw(name), "its split is not used")
        found = by_split.raw(split.value.partition("[")[0])
        if not found.is_given:
            raise UserError(f"{found.name} is missing. Add it, or choose another {split.name}.")
    files = [found.value] if isinstance(found.value, str) else found.value
    if not isinstance(files, list) or not all(isinstance(name, str) for name in files):
        raise invalid(found, "a file or a list of files")
    conversion.used(found)
    return files


def _files_of_split(path: str, split: str) -> list[str]:
    is_one_saved_split = os.path.isfile(os.path.join(path, "state.json"))  # by save_to_disk
    if not os.path.isdir(path) or is_one_saved_split:
        return [path]
    if os.path.isdir(os.path.join(path, split)):
        return [os.path.join(path, split)]
    words = {
        str(file): set(re.split(r"[-._ /0-9]+", os.path.relpath(file, path)))
        for file in local_files(path).files
    }
    has_splits = any(found & known for found in words.values() for known in _SPLIT_WORDS.values())
    if split == "train" and not has_splits:
        return [path]
    return [file for file, found in words.items() if found & _SPLIT_WORDS.get(split, {split})]


def put_data(conversion: Conversion, origin: Setting[Any], datasets: list[Dataset]) -> None:
    """Sets the sources and how they are read. `origin` is the key that should name the data."""
    training = [dataset for dataset in datasets if dataset.key == TRAINING]
    if not any(dataset.sources for dataset in training):
        conversion.put(TRAINING, "YOUR_DATA", reason="to be filled in")
        if not training and origin.path not in conversion.notes:
            conversion.unsupported(origin, "no training data is named", unless=TRAINING)
    for key in (TRAINING, EVALUATION):
        listed = [dataset for dataset in datasets if dataset.key == key]
        if sources := [source for dataset in listed for source in dataset.sources]:
            conversion.put(key, sources, *(dataset.origin for dataset in listed))
    if conversion.value(EVALUATION):
        conversion.put("no_eval", False, reason="there is evaluation data")
    for dataset in datasets:
        if "text" in dataset.columns and _has_documents(_sources_of(conversion, dataset)):
            conversion.put("data.split_lines", True, reason="the original has a record a line")
            conversion.differs(dataset.origin, "a blank line is no record here")
    splits_lines = conversion.value("data.split_lines") is True
    conversion.records = count_records(conversion.value(TRAINING), splits_lines)
    _put_record_mapping(conversion, datasets)


def _sources_of(conversion: Conversion, dataset: Dataset) -> Any:
    """Returns the dataset's sources, or those of the flag that takes their place."""
    if conversion.draft.is_given(dataset.key):
        return conversion.value(dataset.key)
    return dataset.sources


def _has_documents(sources: Any) -> bool:
    named = sources if isinstance(sources, list) else [sources]
    names = [name.partition("?")[0] for name in named if isinstance(name, str)]
    return any(suffix_of(file) in DOCUMENTS for file in _files_if_local(sources) or names)


def put_held_out_share(conversion: Conversion, size: Setting[float]) -> None:
    """Sets the size of the validation set. `size` is a share if below 1, and else a count."""
    if not size.value:
        conversion.no_effect(size, "turned off")
        return
    share = size.value
    if share >= 1 and conversion.records:
        share = round(size.value / conversion.records, 6)
    elif share >= 1:
        share = _FALLBACK_EVAL_FRACTION
        conversion.differs(size, "a share is held out, not a number; check data.eval_fraction")
    conversion.put("data.eval_fraction", share, size)
    if conversion.records:
        conversion.records = round(conversion.records * (1 - share))


def check_roles(conversion: Conversion, role: str, theirs: Setting[Any], names: list[str]) -> None:
    """Refuses any of `names`, which the data calls `role`, that our readers don't know."""
    usual = {"user": "human", "assistant": "gpt", "tool": "observation"}
    if others := set(names) - {role, usual.get(role)}:
        conversion.unsupported(
            theirs, f"rename the role {shown(min(others))} to {role} in the data"
        )
    conversion.no_effect(theirs, "shardtune reads these roles anyway")


def _files_if_local(sources: Any) -> list[Path]:
    """Returns the sources' files, or none unless all are local: the converter fetches nothing."""
    if not isinstance(sources, str | list):
        return []
    try:
        places = [entry.place for entry in entries_in(TRAINING, sources)]
    except UserError:
        return []
    files = []
    for place in places:
        if not isinstance(place, Listing):
            return []
        files += place.files
    return files


def count_records(sources: Any, splits_lines: bool = False) -> int | None:
    """Returns the number of records, or None if the files are remote, large or unreadable."""
    files = _files_if_local(sources)
    if not files or sum(file.stat().st_size for file in files) > _MAX_COUNTED_BYTES:
        return None
    mapping = RecordMapping({"text": "text"}, split_lines=True) if splits_lines else RecordMapping()
    try:
        return sum(1 for file in files for _ in mapping.rows(file, ignore_remark, _TEXT_PIECE))
    except UserError:  # Training will report it.
        return None


def local_files_of(conversion: Conversion, dataset: Dataset) -> list[Path]:
    return _files_if_local(_sources_of(conversion, dataset))


def sample_of(conversion: Conversion, dataset: Dataset) -> Records:
    """Returns the dataset's first records, or none if they can't be read here."""
    files = local_files_of(conversion, dataset)
    try:
        return first_records(files[0], RecordMapping(dataset.columns)) if files else []
    except UserError:  # Training will report it.
        return []


def column(name: str) -> str:
    return f"{{{name}}}"


def where_filled(name: str, template: str) -> str:
    """Returns a section that is written only where the column has text."""
    return f"{{#{name}}}{template}{{/{name}}}"


def where_empty(name: str, template: str) -> str:
    """Returns a section that is written only where the column is empty or missing."""
    return f"{{^{name}}}{template}{{/{name}}}"


def constant(text: str) -> str:
    """Returns the template that writes this text, doubling each `{` and the `}` that closes it."""
    template = ""
    open_braces = 0
    for character in text:
        if character == "{":
            open_braces += 1
            character = "{{"
        elif character == "}" and open_braces:
            open_braces -= 1
            character = "}}"
        template += character
    return template


def from_format(python_format: Setting[str], columns: dict[str, str]) -> str:
    """Returns the template for a Python format string. `columns` has each field's column."""
    fields = ", ".join(map(column, columns))
    mistake = invalid(python_format, f"text with no fields but {fields}, and other braces doubled")
    try:
        parts = list(Formatter().parse(python_format.value))
    except ValueError:
        raise mistake from None
    marked = ""  # with a NUL for each field, so that braces are paired across the whole text
    names = []
    for text, field_name, specification, conversion in parts:
        if "\0" in text or specification or conversion or field_name not in (*columns, None):
            raise mistake
        marked += text
        if field_name is not None:
            marked += "\0"
            names.append(columns[field_name])
    first, *texts = constant(marked).split("\0")
    return first + "".join(column(name) + text for name, text in zip(names, texts, strict=True))


def alpaca(instruction: str, context: str) -> str:
    """Returns Alpaca's prompt format, which a model must see letter for letter."""
    return (
        "Below is an instruction that describes a task"
        + where_filled(context, ", paired with an input that provides further context")
        + ". Write a response that appropriately completes the request.\n\n"
        + f"### Instruction:\n{column(instruction)}\n\n"
        + where_filled(context, f"### Input:\n{column(context)}\n\n")
        + "### Response:\n"
    )


def name_column(conversion: Conversion, dataset: Dataset, ours: str, theirs: Setting[str]) -> None:
    """Notes that the original takes our field `ours` from this column, if it names one."""
    conversion.used(theirs)
    if not theirs.value:
        return
    if ours in _MAY_BE_MISSING and theirs.value in _USUAL_NAMES[ours]:
        dataset.other_fields.add(theirs.value)
    else:
        dataset.columns[ours] = theirs.value


def _put_record_mapping(conversion: Conversion, datasets: list[Dataset]) -> None:
    """Sets the columns, templates and ignored fields, which hold for all of a run's sources."""
    _put_train_on_prompts(conversion, datasets)
    described = []
    for dataset in datasets:
        fields = list(values_by_column(sample_of(conversion, dataset)))
        if _is_read_by_flags(conversion, dataset, fields):
            reason = "your flags give other records, which are read by their own fields' names"
            conversion.differs(dataset.origin, reason)
        else:
            described.append((dataset, fields))
    _put_columns(conversion, [dataset for dataset, _ in described])
    _put_templates(conversion, [dataset for dataset, _ in described])
    _put_ignored_fields(conversion, described)


def _is_read_by_flags(conversion: Conversion, dataset: Dataset, fields: list[str]) -> bool:
    """Says whether the user's data or function replaces the records that were described."""
    if conversion.draft.is_given("data.map"):
        return True
    if not conversion.draft.is_given(dataset.key) or not fields:
        return False
    return not dataset.required_fields <= set(map(clean_name, fields))


def _conflict(conversion: Conversion, dataset: Dataset, what: str, key: str) -> None:
    reason = f"its datasets differ in {what}, and one setting holds for all"
    conversion.unsupported(dataset.origin, reason, unless=key)


def _put_train_on_prompts(conversion: Conversion, datasets: list[Dataset]) -> None:
    conversations = [dataset for dataset in datasets if "text" not in dataset.columns]
    settings = [data.train_on_prompts for data in conversations if data.train_on_prompts]
    if not settings:
        return
    if len({setting.value for setting in settings}) > 1:
        _conflict(conversion, conversations[-1], "training on prompts", "data.train_on_prompts")
    conversion.used(*settings)
    if settings[0].value:
        conversion.copy("data.train_on_prompts", settings[0])


def _put_columns(conversion: Conversion, datasets: list[Dataset]) -> None:
    """Sets data.columns. A name applies only to records that have it, so datasets can share it."""
    columns: dict[str, Any] = {}
    for ours in dict.fromkeys(name for dataset in datasets for name in dataset.columns):
        naming = [dataset for dataset in datasets if ours in dataset.columns]
        names = list(dict.fromkeys(dataset.columns[ours] for dataset in naming))
        if len(names) > 1:
            names = [name for name in names if name not in _USUAL_NAMES.get(ours, ())]
        if len(names) > 1:
            _conflict(conversion, naming[-1], f"the field for the {ours}", "data.columns")
        if names:
            columns[ours] = names[0]
    if columns:
        conversion.put("data.columns", columns, reason="the fields that the original reads")


def _put_templates(conversion: Conversion, datasets: list[Dataset]) -> None:
    conversations = [dataset for dataset in datasets if "text" not in dataset.columns]
    prompted = [data for data in datasets if "prompt" in data.columns or "prompt" in data.templates]
    for ours, affected in (("prompt", prompted), ("system", conversations)):
        templates = [dataset.templates.get(ours) for dataset in affected]
        if not any(templates) or conversion.draft.is_given(f"data.columns.{ours}"):
            continue
        if len(set(templates)) > 1:
            _conflict(conversion, affected[-1], f"the {ours}'s wording", f"data.{ours}")
        template = next(filter(None, templates))
        conversion.put(f"data.{ours}", template, reason="as the original words it")


def _put_ignored_fields(conversion: Conversion, described: list[tuple[Dataset, list[str]]]) -> None:
    if not all(dataset.fields_read for dataset, _ in described):  # its form is unsupported
        return
    read_by_any = {name for dataset, _ in described for name in dataset.fields_read}
    ignored = []
    for dataset, fields in described:
        guessed = _OPTIONAL_FIELDS + (() if dataset.required_fields else _PROMPT_COMPLETION_FIELDS)
        unread = [name for name in fields or guessed if clean_name(name) not in dataset.fields_read]
        ignored += [name for name in unread if clean_name(name) not in read_by_any]
        shared = [shown(name) for name in unread if clean_name(name) in read_by_any]
        if shared and fields:
            _conflict(conversion, dataset, f"whether {shared[0]} is read", "data.ignore_fields")
        elif shared:
            reason = f"a field named {' or '.join(shared)} is read in every dataset that has it"
            conversion.differs(dataset.origin, reason)
        if "reasoning" in map(clean_name, unread):
            reason = "ignoring its field named reasoning also drops any reasoning in the answers"
            conversion.differs(dataset.origin, reason)
    if ignored:
        reason = "the original does not read these"
        conversion.put("data.ignore_fields", list(dict.fromkeys(ignored)), reason=reason)
