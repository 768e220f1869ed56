"""LLaMA-Factory's datasets, which its config only names. dataset_info.json describes them."""

import json
import os
from pathlib import Path
from typing import Any

from finetune.converting import leftovers, readings, sources, wording
from finetune.converting.conversion import Conversion
from finetune.converting.original import Keys, Setting, shown
from finetune.converting.sources import EVALUATION, TRAINING, Dataset
from finetune.errors import UserError

_INDEX = "dataset_info.json"
# An entry with no `columns` reads these. One that has them reads only those that it names.
_USUAL_COLUMNS = {
    "prompt": "instruction",
    "query": "input",
    "response": "output",
    "messages": "conversations",
}
_MEDIA = ("images", "videos", "audios")
_ROLE_TAGS = {
    "user_tag": "user",
    "assistant_tag": "assistant",
    "system_tag": "system",
    "observation_tag": "tool",
    "function_tag": "function_call",
}


def put_datasets(conversion: Conversion, keys: Keys) -> None:
    training = _datasets(conversion, keys, keys.names("dataset"), TRAINING)
    held_out = _datasets(conversion, keys, keys.names("eval_dataset"), EVALUATION)
    conversion.used(keys.raw("dataset_dir"))
    for key, datasets in ((TRAINING, training), (EVALUATION, held_out)):
        _limit(conversion, keys.count("max_samples"), datasets, key)
    on_prompts = keys.switch("train_on_prompt")
    conversion.no_effect(on_prompts, "it applies only to supervised tuning on conversations")
    for dataset in training + held_out:
        dataset.train_on_prompts = None if conversion.has_pairs else on_prompts
    sources.put_data(conversion, keys.raw("dataset"), training + held_out)
    readings.put_readings(conversion, training + held_out)
    sources.put_held_out_share(conversion, keys.number("val_size"))


def _datasets(
    conversion: Conversion, keys: Keys, names: Setting[list[str]], key: str
) -> list[Dataset]:
    if not names.value:
        return []
    folder = keys.text("dataset_dir", "data").value
    if folder == "ONLINE":
        index = {name: {"hf_hub_url": name} for name in names.value}
    elif os.path.isfile(os.path.join(folder, _INDEX)):
        index = _read_index(Path(folder, _INDEX))
    else:
        reason = f"dataset_dir has no {_INDEX} here; convert in the folder that you trained from"
        conversion.unsupported(names, reason, unless=key)
        return []
    datasets = []
    for name in names.value:
        if not isinstance(index.get(name), dict):
            conversion.unsupported(names, f"{shown(name)} is not in {_INDEX}", unless=key)
            continue
        entry = Keys(index[name], (_INDEX, name))
        dataset = Dataset(names, _sources(conversion, entry, folder, key), key)
        _name_columns(conversion, dataset, entry, is_text=keys.text("stage").value == "pt")
        datasets.append(dataset)
    return datasets


def _read_index(path: Path) -> dict[str, Any]:
    try:
        index = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        index = None
    if not isinstance(index, dict):
        raise UserError(f"{path} is not a JSON object. Mend it, or correct dataset_dir.")
    return index


def _sources(conversion: Conversion, entry: Keys, folder: str, key: str) -> list[Any]:
    for name in ("num_samples", "folder"):
        if entry.has(name):
            conversion.unsupported(entry.raw(name), "a source is read whole", unless=key)
    if entry.has("hf_hub_url"):
        hub_id = entry.text("hf_hub_url")
        split = entry.text("split", "train")
        return sources.locate(conversion, hub_id, split, entry.text("subset"), key=key).sources
    if entry.has("cloud_file_name"):
        return [entry.text("cloud_file_name").value]
    if entry.has("file_name") and not entry.has("script_url", "ms_hub_url", "om_hub_url"):
        return [os.path.join(folder, entry.text("file_name").value)]
    reason = "only files and Hugging Face datasets are read, and no script is run"
    conversion.unsupported(Setting(entry.path, None, is_given=True), reason, unless=key)
    return []


def _name_columns(conversion: Conversion, dataset: Dataset, entry: Keys, is_text: bool) -> None:
    columns = entry.section("columns")
    defaults = {} if entry.has("columns") else _USUAL_COLUMNS

    def named(theirs: str) -> Setting[str]:
        return columns.text(theirs, defaults.get(theirs, ""))

    if is_text:
        readings.name_column(conversion, dataset, "text", named("prompt"))
        return
    ours_by_theirs = {"system": "system", "tools": "tools"}
    if conversion.has_pairs:
        ours_by_theirs |= {"chosen": "chosen", "rejected": "rejected"}
    formatting = entry.text("formatting", "alpaca")
    if formatting.value == "alpaca":
        _read_alpaca_prompt(conversion, dataset, named("prompt"), named("query"), named("history"))
        if not conversion.has_pairs:
            ours_by_theirs["response"] = "completion"
    else:
        ours_by_theirs["messages"] = "messages"
    if formatting.value == "openai":
        conversion.differs(formatting, "no line about detailed thinking joins the system prompt")
    for theirs, ours in ours_by_theirs.items():
        readings.name_column(conversion, dataset, ours, named(theirs))
    for theirs in _MEDIA:
        if named(theirs).value:
            conversion.unsupported(named(theirs), leftovers.IMAGES, unless=TRAINING)
    tags = entry.section("tags")
    readings.name_column(conversion, dataset, "role", tags.text("role_tag"))
    readings.name_column(conversion, dataset, "content", tags.text("content_tag"))
    for tag, role in _ROLE_TAGS.items():
        sources.check_roles(conversion, role, tags.raw(tag), tags.names(tag).value)


def _read_alpaca_prompt(
    conversion: Conversion,
    dataset: Dataset,
    prompt: Setting[str],
    query: Setting[str],
    history: Setting[str],
) -> None:
    """The user's turn is the prompt and the query, with a line break if there are both."""
    if prompt.value and query.value:
        conversion.used(prompt, query)
        line_break = wording.where_filled(prompt.value, wording.where_filled(query.value, "\n"))
        template = wording.column(prompt.value) + line_break + wording.column(query.value)
        dataset.templates["prompt"] = template
    else:
        readings.name_column(conversion, dataset, "prompt", prompt if prompt.value else query)
    conversion.used(history)
    if history.value == "history":
        dataset.other_fields.add("history")
    elif history.value:
        conversion.unsupported(history, "rename that field to history in the data")


def _limit(conversion: Conversion, most: Setting[int], datasets: list[Dataset], key: str) -> None:
    """To the first records of each dataset."""
    if not most.is_given:
        return
    conversion.no_effect(most, "no source has more records")
    listed = [source for dataset in datasets for source in dataset.sources]
    if conversion.draft.is_given(key):
        listed = [conversion.value(key)]
    is_text = any("text" in dataset.columns for dataset in datasets)
    for source in listed:
        if isinstance(source, dict) and "[" not in source["split"]:
            source["split"] += f"[:{most.value}]"
            conversion.used(most)
            continue
        count = sources.count_records(source, splits_lines=is_text)
        if count is None or count > most.value:
            conversion.unsupported(most, "a file is read whole, so cut it to that many records")
