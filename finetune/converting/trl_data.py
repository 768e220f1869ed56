"""The datasets of a TRL config, and what TRL trains of their records."""

import math
from dataclasses import replace

from finetune.converting import hf_trainer, leftovers, sources
from finetune.converting.conversion import Conversion
from finetune.converting.original import Keys, Setting
from finetune.converting.sources import EVALUATION, TRAINING, Dataset
from finetune.data.records import TURNS


def put_datasets(conversion: Conversion, keys: Keys) -> None:
    evaluates = hf_trainer.evaluation_strategy(keys).value != "no"
    training_split = keys.text("dataset_train_split", "train")
    test_split = keys.text("dataset_test_split", "test")
    name = keys.text("dataset_name")
    config = keys.text("dataset_config")
    mixture = keys.section("dataset_mixture") if keys.has("dataset_mixture") else keys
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
    for dataset in training + held_out:
        dataset.name_column(conversion, "text", keys.text("dataset_text_field"))
    sources.put_data(conversion, name, training, held_out)
    sources.put_held_out_share(conversion, mixture.number("test_split_size"))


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
            datasets.append(sources.locate(conversion, path, split, Keys({}).text("config")))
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


def check_what_is_trained(conversion: Conversion, keys: Keys) -> None:
    """TRL decides by the first record's form."""
    answers_only = keys.switch("assistant_only_loss")
    completion_only = keys.switch("completion_only_loss", default=True)
    for setting in (answers_only, completion_only):
        conversion.no_effect(setting, "the records' form decides what is trained")
    record = sources.first_record(conversion.value(TRAINING))
    fields = set(record) or _named_fields(keys)
    if {"prompt", "completion"} <= fields:
        if not completion_only.value and not answers_only.value:
            conversion.unsupported(completion_only, leftovers.PROMPTS)
        elif isinstance(record.get("prompt"), str):
            reason = "a prompt and a completion that are text go through any chat template here"
            conversion.differs(completion_only, reason)
    elif answers_only.value:
        conversion.used(answers_only)
    elif fields & set(TURNS):
        conversion.unsupported(answers_only, f"without it, {leftovers.PROMPTS}")
    elif fields:
        conversion.differs(keys.raw("max_length"), "a longer text is split, where TRL cuts it off")
    elif not (completion_only.is_given and completion_only.value):
        reason = (
            f"without it, {leftovers.PROMPTS}. The data could not be seen: if it is plain text, "
            "or prompts and completions, this does not apply"
        )
        conversion.unsupported(answers_only, reason)


def _named_fields(keys: Keys) -> set[str]:
    entries = keys.sections("datasets") + keys.section("dataset_mixture").sections("datasets")
    fields = {name for entry in entries for name in entry.names("columns").value}
    if keys.has("dataset_text_field"):
        fields.add(keys.text("dataset_text_field").value)
    return fields
