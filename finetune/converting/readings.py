"""How the original reads its datasets' records, as the data keys that make us read them alike.

Left alone, shardtune finds a record's form by its fields' names. The other trainers read only the
fields that they are told of, so those are named, and the rest are ignored.
"""

from typing import Any

from finetune.converting.conversion import Conversion
from finetune.converting.original import Setting, shown
from finetune.converting.sources import Dataset, sample_of
from finetune.data import pairs
from finetune.data.columns import values_by_column
from finetune.data.values import clean_name

# Names under which a field is found with no setting.
_USUAL_NAMES = {
    "messages": pairs.TURNS,
    "prompt": pairs.PROMPTS,
    "completion": pairs.ANSWERS,
    "tools": ("tools",),
    "role": ("role", "from"),
    "content": ("content", "value"),
    "reasoning": ("reasoning", "reasoning_content", "thinking"),
}
_MAY_BE_MISSING = ("tools", "role", "content", "reasoning")  # data.columns would demand them
# In data that can't be seen, these would be trained in silence. Other fields stop the run.
_BESIDE_A_FORM = ("input", "context", "history", "system", "system_prompt", "tools")
_OF_A_PAIR = ("instruction", "question", "query", "output", "response", "answer")


def name_column(conversion: Conversion, dataset: Dataset, ours: str, theirs: Setting[str]) -> None:
    """Notes that the original takes our field `ours` from this column, if it names one."""
    conversion.used(theirs)
    if not theirs.value:
        return
    if ours in _MAY_BE_MISSING and theirs.value in _USUAL_NAMES[ours]:
        dataset.other_fields.add(theirs.value)
    else:
        dataset.columns[ours] = theirs.value


def put_readings(conversion: Conversion, datasets: list[Dataset]) -> None:
    """One reading holds for all of a run's sources, so a dataset that needs another is named."""
    _put_train_on_prompts(conversion, datasets)
    fields_of_each = [list(values_by_column(sample_of(conversion, own))) for own in datasets]
    described = []
    for dataset, fields in zip(datasets, fields_of_each, strict=True):
        if _is_read_by_flags(conversion, dataset, fields):
            reason = "your flags give other records, which are read by their own fields' names"
            conversion.differs(dataset.origin, reason)
        else:
            described.append((dataset, fields))
    _put_columns(conversion, [dataset for dataset, _ in described])
    _put_templates(conversion, [dataset for dataset, _ in described])
    _put_ignored_fields(conversion, described)


def _is_read_by_flags(conversion: Conversion, dataset: Dataset, fields: list[str]) -> bool:
    """Whether the user's data or function takes the place of the records that were described."""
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
    settings = [own.train_on_prompts for own in conversations if own.train_on_prompts]
    if not settings:
        return
    if len({setting.value for setting in settings}) > 1:
        _conflict(conversion, conversations[-1], "training on prompts", "data.train_on_prompts")
    conversion.used(*settings)
    if settings[0].value:
        conversion.copy("data.train_on_prompts", settings[0])


def _put_columns(conversion: Conversion, datasets: list[Dataset]) -> None:
    """A column's name applies to the records that have it, so most datasets can share a list."""
    columns: dict[str, Any] = {}
    for ours in dict.fromkeys(field for dataset in datasets for field in dataset.columns):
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
    prompted = [own for own in datasets if "prompt" in own.columns or "prompt" in own.templates]
    for ours, affected in (("prompt", prompted), ("system", conversations)):
        templates = [dataset.templates.get(ours) for dataset in affected]
        if not any(templates) or conversion.draft.is_given(f"data.columns.{ours}"):
            continue
        if len(set(templates)) > 1:
            _conflict(conversion, affected[-1], f"the {ours}'s wording", f"data.{ours}")
        template = next(own for own in templates if own)
        conversion.put(f"data.{ours}", template, reason="as the original words it")


def _put_ignored_fields(conversion: Conversion, described: list[tuple[Dataset, list[str]]]) -> None:
    if not all(dataset.fields_read for dataset, _ in described):  # its form is unsupported
        return
    read_by_any = {name for dataset, _ in described for name in dataset.fields_read}
    ignored = []
    for dataset, fields in described:
        possible = fields or [*_BESIDE_A_FORM, *(() if dataset.required_fields else _OF_A_PAIR)]
        unread = [name for name in possible if clean_name(name) not in dataset.fields_read]
        ignored += [name for name in unread if clean_name(name) not in read_by_any]
        shared = [shown(name) for name in unread if clean_name(name) in read_by_any]
        if shared and fields:
            _conflict(conversion, dataset, f"whether {shared[0]} is read", "data.ignore_fields")
        elif shared:
            reason = f"a field named {' or '.join(shared)} is read in every dataset that has it"
            conversion.differs(dataset.origin, reason)
        if "reasoning" in map(clean_name, unread):
            reason = "ignoring its field named reasoning also drops any thought in the answers"
            conversion.differs(dataset.origin, reason)
    if ignored:
        reason = "the original does not read these"
        conversion.put("data.ignore_fields", list(dict.fromkeys(ignored)), reason=reason)
