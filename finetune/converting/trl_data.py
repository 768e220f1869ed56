"""The datasets of a TRL config, and what TRL trains of their records."""

import math
from dataclasses import replace
from typing import Any

from finetune.converting import hf_trainer, readings, sources
from finetune.converting.conversion import Conversion
from finetune.converting.original import Keys, Setting
from finetune.converting.sources import EVALUATION, TRAINING, Dataset

_TURNS = {"messages", "conversations"}
_FOR_THE_TEMPLATE = {"tools", "chat_template_kwargs"}


def _mixture(keys: Keys) -> Keys:
    return keys.section("dataset_mixture") if keys.has("dataset_mixture") else keys


def datasets_of(conversion: Conversion, keys: Keys) -> list[Dataset]:
    """Returns those that are trained on, and then those that are held out."""
    evaluates = hf_trainer.evaluation_strategy(keys).value != "no"
    training_split = keys.text("dataset_train_split", "train")
    test_split = keys.text("dataset_test_split", "test")
    name = keys.text("dataset_name")
    config = keys.text("dataset_config")
    mixture = _mixture(keys)
    training = []
    held_out = []
    if mixture.has("datasets"):
        training = [_entry(conversion, entry) for entry in mixture.sections("datasets")]
    elif keys.has("dataset_mixer"):
        training = _mixer(conversion, keys, "train")
        held_out = _mixer(conversion, keys, "test")
    elif name.value:
        training = [sources.locate(conversion, name, training_split, config)]
        if evaluates:
            held_out = [sources.locate(conversion, name, test_split, config, key=EVALUATION)]
    for setting in (name, config, training_split, test_split):
        conversion.no_effect(setting, "TRL does not read it either, beside the other keys")
    return training + held_out


def _entry(conversion: Conversion, entry: Keys) -> Dataset:
    """The handbook has `id` and `config` for TRL's `path` and `name`."""
    path = entry.required_text(entry.spelling("path", "id"))
    config = entry.text(entry.spelling("name", "config"))
    split = _part(conversion, entry.text("split", "train"), entry.number("weight", 1))
    return sources.locate(conversion, path, split, config, entry)


def _mixer(conversion: Conversion, keys: Keys, purpose: str) -> list[Dataset]:
    """The handbook's earlier form: a share for each dataset, and the splits of them all."""
    shares = keys.section("dataset_mixer")
    splits = keys.names("dataset_splits", "train,test")
    datasets = []
    for name in shares.values:
        share = shares.number(name, 1)
        for own in splits.value:
            if purpose not in own:
                continue
            split = Setting(splits.path, own, splits.is_given)
            if purpose == "train":
                split = _part(conversion, split, share)
            path = Setting(share.path, str(name), is_given=True)
            key = TRAINING if purpose == "train" else EVALUATION
            config = Keys({}).text("config")
            datasets.append(sources.locate(conversion, path, split, config, key=key))
    return datasets


def _part(conversion: Conversion, split: Setting[str], share: Setting[float]) -> Setting[str]:
    """The handbook's weight is the share of a dataset that is kept, and not one of the mix."""
    conversion.used(share)
    if share.value == 1:
        return split
    percent = round(100 * share.value)
    if "[" in split.value or not 0 < percent < 100 or not math.isclose(percent, 100 * share.value):
        conversion.unsupported(share, "only whole percents of a split can be kept", unless=TRAINING)
        return split
    conversion.differs(share, "the first records are kept, and not a random choice")
    return replace(split, value=f"{split.value}[:{percent}%]")


def _first_record(conversion: Conversion, dataset: Dataset) -> dict[str, Any]:
    """Returns the record by which TRL decides the dataset's form, if it can be read here."""
    records = [record for _, record in sources.sample_of(conversion, dataset)]
    return records[0] if records and isinstance(records[0], dict) else {}


def _selected_columns(conversion: Conversion, keys: Keys, dataset: Dataset) -> set[str]:
    """Returns the only columns that a mixture keeps of the dataset, if it lists them."""
    for entry in _mixture(keys).sections("datasets"):
        if entry.path == dataset.origin.path[:-1] and not conversion.draft.is_given(dataset.key):
            conversion.used(entry.names("columns"))
            return set(entry.names("columns").value)
    return set()


def fields_of(conversion: Conversion, keys: Keys, dataset: Dataset) -> set[str]:
    """Returns the fields that TRL's trainer gets. It is empty where they are not known."""
    return _selected_columns(conversion, keys, dataset) or set(_first_record(conversion, dataset))


def put_datasets(conversion: Conversion, keys: Keys, datasets: list[Dataset]) -> None:
    for dataset in datasets:
        fields = fields_of(conversion, keys, dataset)
        if conversion.has_pairs:
            dataset.other_fields = {"prompt", "chosen", "rejected", *_FOR_THE_TEMPLATE}
        else:
            _read_supervised(conversion, keys, dataset, fields)
        if selected := _selected_columns(conversion, keys, dataset):
            dataset.other_fields &= selected
        answer = "chosen" if conversion.has_pairs else "completion"
        is_a_list = isinstance(_first_record(conversion, dataset).get(answer), list)
        if answer in dataset.other_fields and not is_a_list:
            reason = "a prompt and an answer that are text go through any chat template here"
            conversion.differs(dataset.origin, reason)
    sources.put_data(conversion, keys.raw("dataset_name"), datasets)
    readings.put_readings(conversion, datasets)
    sources.put_held_out_share(conversion, _mixture(keys).number("test_split_size"))


def _read_supervised(
    conversion: Conversion, keys: Keys, dataset: Dataset, fields: set[str]
) -> None:
    """TRL takes a prompt with its completion, or else messages, or else plain text."""
    answers_only = keys.switch("assistant_only_loss")
    completion_only = keys.switch("completion_only_loss", default=True)
    text = keys.text("dataset_text_field", "text")
    for setting in (answers_only, completion_only, text):
        conversion.no_effect(setting, "it is not for records of this form")

    if {"prompt", "completion"} <= fields:
        dataset.columns = {"prompt": "prompt", "completion": "completion"}
        dataset.other_fields = {"completion", *_FOR_THE_TEMPLATE}
    elif fields & _TURNS:
        dataset.other_fields = _TURNS | _FOR_THE_TEMPLATE
    elif fields or (text.is_given and text.value not in _TURNS and not answers_only.value):
        readings.name_column(conversion, dataset, "text", text)
        return
    else:
        dataset.other_fields = {"prompt", "completion", "text", *_TURNS, *_FOR_THE_TEMPLATE}
        reason = "if the data is plain text, a longer one is split, and all its pieces are trained"
        conversion.differs(keys.raw(keys.spelling("max_length", "max_seq_length")), reason)

    if answers_only.value:
        dataset.train_on_prompts = replace(answers_only, value=False)
    elif not completion_only.value:
        dataset.train_on_prompts = replace(completion_only, value=True)
    else:
        conversion.used(completion_only)
        dataset.train_on_prompts = Setting(answers_only.path, "messages", answers_only.is_given)
