"""torchtune's dataset builders, with their defaults."""

from dataclasses import replace
from typing import NamedTuple

from finetune.converting import readings, sources, wording
from finetune.converting.conversion import Conversion
from finetune.converting.original import Keys, Setting, shown
from finetune.converting.sources import EVALUATION, TRAINING, Dataset

COMPONENT = "_component_"


class _Builder(NamedTuple):
    columns: dict[str, tuple[str, str]]  # our field and its usual column, by column_map's key
    source: str = ""
    data_dir: str = ""
    is_alpaca: bool = False


_ALPACA = {"output": ("completion", "output")}
_INSTRUCT = {"input": ("prompt", "input"), "output": ("completion", "output")}
_PAIRS = {"chosen": ("chosen", "chosen"), "rejected": ("rejected", "rejected")}
_STACK_EXCHANGE = {
    "prompt": ("prompt", "question"),
    "chosen": ("chosen", "response_j"),
    "rejected": ("rejected", "response_k"),
}
_BUILDERS = {
    "alpaca_dataset": _Builder(_ALPACA, "tatsu-lab/alpaca", is_alpaca=True),
    "alpaca_cleaned_dataset": _Builder(_ALPACA, "yahma/alpaca-cleaned", is_alpaca=True),
    "instruct_dataset": _Builder(_INSTRUCT),
    "chat_dataset": _Builder({}),
    "slimorca_dataset": _Builder(
        {"conversations": ("messages", "conversations")}, "Open-Orca/SlimOrca-Dedup"
    ),
    "text_completion_dataset": _Builder({}),
    "preference_dataset": _Builder(_PAIRS),
    "hh_rlhf_helpful_dataset": _Builder(_PAIRS, "RLHFlow/HH-RLHF-Helpful-standard"),
    "stack_exchange_paired_dataset": _Builder(
        _STACK_EXCHANGE, "lvwerra/stack-exchange-paired", data_dir="data/rl"
    ),
}


def component(keys: Keys) -> Setting[str]:
    """The last part of its dotted name."""
    found = keys.text(COMPONENT)
    return replace(found, value=found.value.rpartition(".")[2])


def put_datasets(conversion: Conversion, keys: Keys) -> None:
    datasets = [_dataset(conversion, entry, TRAINING) for entry in keys.sections("dataset")]
    if keys.has("run_val_every_n_steps"):
        datasets += [_dataset(conversion, own, EVALUATION) for own in keys.sections("dataset_val")]
    else:
        conversion.no_effect(keys.raw("dataset_val"), "run_val_every_n_steps is not set")
    sources.put_data(conversion, keys.raw("dataset"), datasets)
    readings.put_readings(conversion, datasets)
    has_turns = any("text" not in dataset.columns for dataset in datasets)
    if has_turns and not conversion.value("chat_template"):
        conversion.differs(
            component(keys.section("tokenizer")),
            "turns are written by the model's chat template, with any default system prompt, or "
            "joined plainly if it has none. For torchtune's own format, set chat_template",
        )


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
        return Dataset(kind, [], key)
    conversion.used(kind)
    source = entry.text("source", builder.source)
    if not source.value:
        source = entry.required_text("source")
    split = entry.text("split", "train")
    place = entry
    if builder.data_dir:
        place = replace(entry, values=entry.values | {"data_dir": builder.data_dir})
    dataset = sources.locate(conversion, source, split, entry.text("name"), place, key)
    if not source.is_given:
        dataset.origin = kind
    if kind.value == "text_completion_dataset":
        readings.name_column(conversion, dataset, "text", entry.text("column", "text"))
    else:
        _read_turns(conversion, dataset, entry, builder)
    return dataset


def _read_turns(conversion: Conversion, dataset: Dataset, entry: Keys, builder: _Builder) -> None:
    column_map = entry.section("column_map")
    for theirs, (ours, usual) in builder.columns.items():
        readings.name_column(conversion, dataset, ours, column_map.text(theirs, usual))
    readings.name_column(conversion, dataset, "messages", entry.text("conversation_column"))
    conversion.no_effect(entry.raw("conversation_style"), "the records' form is recognised")
    if builder.is_alpaca:
        instruction, context = (column_map.text(name, name) for name in ("instruction", "input"))
        conversion.used(instruction, context)
        dataset.templates["prompt"] = wording.alpaca(instruction.value, context.value)

    system = entry.text("new_system_prompt")
    conversion.used(system)
    if system.value:
        dataset.templates["system"] = wording.constant(system.value)
        if "prompt" not in dataset.columns:
            conversion.differs(system, "a record with another system prompt is bad, not rewritten")

    on_input = entry.switch("train_on_input", default=builder.is_alpaca)
    conversion.used(on_input)
    if not conversion.has_pairs:
        dataset.train_on_prompts = on_input
        if on_input.value and (system.value or "messages" in dataset.columns):
            conversion.differs(on_input, "a system prompt is trained too")
    elif on_input.value:
        conversion.unsupported(on_input, "DPO compares only the answers here")
