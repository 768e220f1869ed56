"""What a PEFT adapter does to the embedding and the head, in and out."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from finetune.errors import UserError
from finetune.weights.base import BaseModel
from finetune.weights.formats.peft_names import SUFFIXES, layout_of
from finetune.weights.merge import Trained
from finetune.weights.tensors import Lazy, Tensors
from model.names import adapter_name, module_of, table_of_rows

_ROWS = "token_adapter.trainable_tokens_delta"  # despite its name, it replaces the rows


def rows_to_peft(base: BaseModel, trained: Trained) -> tuple[Tensors, dict[str, list[int]]]:
    """The tensors and the trainable_token_indices, if only some of the tables' rows trained."""
    layout = layout_of(base)
    tensors = {}
    indices = {}
    for name, rows in trained.tensors.items():
        if table := table_of_rows(name):
            module = module_of(layout.name(table))
            tensors[f"{module}.{_ROWS}"] = rows
            indices[module] = list(trained.rows)
    return tensors, indices


def _transposed(lazy: Lazy) -> Lazy:
    return lazy.map(torch.t, lazy.shape[::-1])


def _are_equal(first: Lazy | None, second: Lazy | None) -> bool:
    if first is None or second is None:
        return first is None and second is None
    return torch.equal(first.load(), second.load())


def _with_rows(table: Lazy, rows: Lazy, indices: list[int]) -> Tensor:
    whole = table.load().to(torch.float32, copy=True)
    whole[indices] = rows.load().float()
    return whole


def _indices_of(module: str, config: dict[str, Any]) -> list[int]:
    """A bare list is for the embedding. A mapping names each table by the end of its name."""
    listed = config.get("trainable_token_indices") or []
    if isinstance(listed, list):
        return listed
    last = module.split(".")[-1]
    return next((own for name, own in listed.items() if name.split(".")[-1] == last), [])


def _claim_table(module: str, unclaimed: Tensors) -> Tensors:
    """By part: an adapter's, "whole" and "rows"."""
    keys = SUFFIXES | {"whole": "weight", "rows": _ROWS}
    parts = {}
    for part, suffix in keys.items():
        if f"{module}.{suffix}" in unclaimed:
            parts[part] = unclaimed.pop(f"{module}.{suffix}")
    # An embedding's adapter is that of the transposed table.
    for part, suffix in (("B", "lora_embedding_A"), ("A", "lora_embedding_B")):
        if f"{module}.{suffix}" in unclaimed:
            parts[part] = _transposed(unclaimed.pop(f"{module}.{suffix}"))
    return parts


def _module_names(base: BaseModel) -> dict[str, str]:
    """Returns PEFT's name for the module of each table."""
    layout = layout_of(base)
    return {table: module_of(layout.name(table)) for table in (base.embedding, base.head)}


def is_in_modules_to_save(base: BaseModel, config: dict[str, Any]) -> bool:
    """Says whether PEFT trained the whole of either table."""
    endings = tuple(config.get("modules_to_save") or ())
    return any(module.endswith(endings) for module in _module_names(base).values())


def changes_for(base: BaseModel, config: dict[str, Any], tensors: Tensors) -> dict[str, Any]:
    """Returns the config keys that describe the tables of the adapted model, where they differ."""
    embedding, head = (_claim_table(own, dict(tensors)) for own in _module_names(base).values())
    changes: dict[str, Any] = {}
    whole = embedding.get("whole") or head.get("whole")
    size, width = base.backbone.vocab_size, base.backbone.dim
    if whole and whole.shape[1:] == (width,) and whole.shape[0] != size:
        changes["vocab_size"] = whole.shape[0]
    compared = ["A", "B"]
    if is_in_modules_to_save(base, config) or ("whole" in embedding and "whole" in head):
        compared.append("whole")
    if "rows" in head:
        compared.append("rows")
    if base.tied and not all(_are_equal(embedding.get(own), head.get(own)) for own in compared):
        changes["tie_word_embeddings"] = False
    return changes


def claim_tables(
    folder: Path, base: BaseModel, config: dict[str, Any], unclaimed: Tensors, is_ours: bool
) -> Tensors:
    """Takes the tables' tensors out of `unclaimed`, and returns them under our names."""
    names = _module_names(base)
    found = {table: _claim_table(module, unclaimed) for table, module in names.items()}
    if magnitude := found[base.embedding].pop("magnitude", None):  # of columns, and not of rows
        unclaimed[f"{names[base.embedding]}.{SUFFIXES['magnitude']}"] = magnitude
    if base.tied:
        found = {base.embedding: found[base.head] | found[base.embedding]}

    tensors = {}
    for table, parts in found.items():
        whole = parts.pop("whole", None)
        rows = parts.pop("rows", None)
        is_only_a_copy = whole and parts and _are_equal(whole, base.tensors[table].to(whole.dtype))
        if is_only_a_copy:  # PEFT saves a table beside its adapter
            whole = None
        if rows and is_ours:
            tensors[f"{module_of(table)}.rows.weight"] = rows
        elif rows:
            indices = _indices_of(names[table], config)
            before = whole or base.tensors[table]
            fits = rows.shape == (len(indices), before.shape[1])
            if not fits or not all(0 <= index < before.shape[0] for index in indices):
                raise UserError(
                    f"{folder}: trainable_token_indices does not fit {base.files.name}. "
                    "Give the model it was trained on."
                )
            whole = Lazy(before.shape, torch.float32, partial(_with_rows, before, rows, indices))
        if whole:
            tensors[table] = whole
        tensors |= {adapter_name(module_of(table), part): lazy for part, lazy in parts.items()}
    return tensors
