"""torchtune's dataset builders, with their defaults."""

from dataclasses import replace
from typing import NamedTuple

from finetune.converting import leftovers, sources
from finetune.converting.conversion import Conversion
from finetune.converting.original import Keys, Setting, shown
from finetune.converting.sources import EVALUATION, TRAINING, Dataset

COMPONENT = "_component_"


class _Builder(NamedTuple):
    columns: dict[str, str]  # our field, by the key of its column_map
    source: str = ""
    is_alpaca: bool = False


_ALPACA = {"instruction": "prompt", "input": "input", "output": "completion"}
_PAIRS = {"chosen": "chosen", "rejected": "rejected"}
_BUILDERS = {
    "alpaca_dataset": _Builder(_ALPACA, "tatsu-lab/alpaca", is_alpaca=True),
    "alpaca_cleaned_dataset": _Builder(_ALPACA, "yahma/alpaca-cleaned", is_alpaca=True),
    "instruct_dataset": _Builder({"input": "prompt", "output": "completion"}),
    "chat_dataset": _Builder({}),
    "slimorca_dataset": _Builder({"conversations": "messages"}, "Open-Orca/SlimOrca-Dedup"),
    "text_completion_dataset": _Builder({}),
    "preference_dataset": _Builder(_PAIRS),
    "hh_rlhf_helpful_dataset": _Builder(_PAIRS, "RLHFlow/HH-RLHF-Helpful-standard"),
}


def component(keys: Keys) -> Setting[str]:
    """The last part of its dotted name."""
    found = keys.text(COMPONENT)
    return replace(found, value=found.value.rpartition(".")[2])


def put_datasets(conversion: Conversion, keys: Keys) -> None:
    training = [_dataset(conversion, entry, TRAINING) for entry in keys.sections("dataset")]
    held_out = []
    if keys.has("run_val_every_n_steps"):
        held_out = [_dataset(conversion, own, EVALUATION) for own in keys.sections("dataset_val")]
    else:
        conversion.no_effect(keys.raw("dataset_val"), "run_val_every_n_steps is not set")
    sources.put_data(conversion, keys.raw("dataset"), training, held_out)


def packing(conversion: Conversion, keys: Keys) -> Setting[bool]:
    switches = [entry.switch("packed") for entry in keys.sections("dataset")]
    conversion.used(*switches)
    return next((own for own in switches if own.value), Keys({}).switch("packed"))


def _dataset(conversion: Conversion, entry: Keys, key: str) -> Dataset:
    kind = component(entry)
    builder = _BUILDERS.get(kind.value)
    if builder is None:
        whole = Setting(entry.path, None, is_given=True)
        conversion.unsupported(whole, f"{shown(kind.value)} is not known, and is not run", key)
        return Dataset(kind, [])
    conversion.used(kind)
    source = entry.text("source", builder.source)
    if not source.value:
        source = entry.required_text("source")
    split = entry.text("split", "train")
    dataset = sources.locate(conversion, source, split, entry.text("name"), entry, key)
    if not source.is_given:
        dataset.origin = kind

    column_map = entry.section("column_map")
    for theirs, ours in builder.columns.items():
        dataset.name_column(conversion, ours, column_map.text(theirs))
    dataset.name_column(conversion, "messages", entry.text("conversation_column"))
    dataset.name_column(conversion, "text", entry.text("column"))
    conversion.no_effect(entry.raw("conversation_style"), "the records' form is recognised")

    on_input = entry.switch("train_on_input", default=builder.is_alpaca)
    conversion.used(on_input)
    if on_input.value:
        default = "" if on_input.is_given else "by this dataset's default, "
        conversion.unsupported(on_input, default + leftovers.PROMPTS)
    if builder.is_alpaca:
        conversion.differs(kind, "Alpaca's preamble and headings are not added to the prompt")
    return dataset
