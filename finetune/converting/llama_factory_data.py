"""LLaMA-Factory's datasets, which its config only names. dataset_info.json describes them."""

import json
import os
from pathlib import Path
from typing import Any

from finetune.converting import leftovers, sources
from finetune.converting.conversion import Conversion
from finetune.converting.original import Keys, Setting, shown
from finetune.converting.sources import EVALUATION, TRAINING, Dataset
from finetune.errors import UserError

_INDEX = "dataset_info.json"
_COLUMNS = {
    "prompt": "prompt",
    "query": "input",
    "response": "completion",
    "messages": "messages",
    "system": "system",
    "tools": "tools",
    "chosen": "chosen",
    "rejected": "rejected",
}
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
    sources.put_data(conversion, keys.raw("dataset"), training, held_out)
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
        dataset = Dataset(names, _sources(conversion, entry, folder, key))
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
    if is_text:
        dataset.name_column(conversion, "text", columns.text("prompt", "instruction"))
        return
    for theirs in columns.values:
        column = columns.text(theirs)
        if theirs in _COLUMNS:
            dataset.name_column(conversion, _COLUMNS[theirs], column)
        elif theirs in ("images", "videos", "audios"):
            conversion.unsupported(column, leftovers.IMAGES, unless=TRAINING)
        elif column.value not in ("", theirs):
            conversion.unsupported(column, f"rename that field to {shown(theirs)} in the data")
    tags = entry.section("tags")
    dataset.name_column(conversion, "role", tags.text("role_tag"))
    dataset.name_column(conversion, "content", tags.text("content_tag"))
    for tag, role in _ROLE_TAGS.items():
        sources.check_roles(conversion, role, tags.raw(tag), tags.names(tag).value)


def _limit(conversion: Conversion, most: Setting[int], datasets: list[Dataset], key: str) -> None:
    """To the first records of each dataset."""
    if not most.is_given:
        return
    conversion.no_effect(most, "no source has more records")
    listed = [source for dataset in datasets for source in dataset.sources]
    if conversion.draft.is_given(key):
        listed = [conversion.value(key)]
    for source in listed:
        if isinstance(source, dict) and "[" not in source["split"]:
            source["split"] += f"[:{most.value}]"
            conversion.used(most)
            continue
        count = sources.count_records(source)
        if count is None or count > most.value:
            conversion.unsupported(most, "a file is read whole, so cut it to that many records")
