"""What training produced, and how it is merged into the base's weights."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from finetune.errors import UserError
from finetune.io.hub import Format, ModelFiles
from finetune.tokenizer.files import TokenizerChoice
from finetune.tokenizer.image_processor import SETTINGS_FILES
from finetune.weights.base import BaseModel
from finetune.weights.opening import open_vision
from finetune.weights.processor_files import processor_digest
from finetune.weights.record import BaseRecord, config_changes, tokenizer_changes
from finetune.weights.rounding import CHUNK, StochasticRounding, rounded
from finetune.weights.tensors import Lazy, Tensors, times, with_rows
from model.layers.quantize import dense, quantize
from model.lora import (
    ADAPTER_PARTS,
    adapter_name,
    embedding_of_rows,
    module_of,
    parse_adapter_name,
    weight_name,
)
from model.rows import Rows

Provenance = dict[str, Any]  # see provenance.py


@dataclass(frozen=True)
class AdapterInfo:
    """How trained tensors apply to their base. It is saved with them, under these names."""

    base: str | None = None
    fingerprint: str | None = None
    scaling: float | None = None
    dropout: float = 0.0
    quantize: str | None = None
    trained_rows: list[list[int]] = field(default_factory=list)  # as `Rows.bounds` gives them
    first_new_row: int = 0  # a stored adapter without trained_rows has one span, from here
    chat_template: str | dict[str, str] | None = None  # another trainer's may have several
    stop_token: int | None = None
    backbone: str = "auto"
    tokenizer: TokenizerChoice = "auto"
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    base_record: BaseRecord | None = None  # older runs and other trainers have none
    system_prompt: str | None = None  # the one that every trained conversation had
    table_changes: dict[str, Any] = field(default_factory=dict)  # for `BaseModel.with_embeddings`
    processor_kwargs: dict[str, Any] = field(default_factory=dict)
    has_tower: bool = False  # its tensors include the vision tower's: see `BaseModel.with_tower`
    processor_digest: str | None = None  # of the image processor's files, if it trained on images
    tower_fingerprint: str | None = None  # likewise

    @property
    def base_commit(self) -> str | None:
        return self.base_record["commit"] if self.base_record else None

    @property
    def base_format(self) -> Format | None:
        return self.base_record["format"] if self.base_record else None

    def tokenizer_changes(self, files: ModelFiles) -> list[str]:
        if self.base_record is None:
            return []
        return tokenizer_changes(self.base_record, files, self.tokenizer, bool(self.chat_template))

    def check_record(self, base: BaseModel, origin: Path | None, tokenizer: bool = True) -> None:
        """Raises if the base's config, tokenizer or processor has changed. It needs no weights."""
        if self.base_record is None:
            return
        changes = config_changes(self.base_record, base)
        if tokenizer:
            changes += self.tokenizer_changes(base.files)
            if self.processor_digest and self.processor_digest != processor_digest(base.files):
                changes.append(f"model image processor: {' or '.join(SETTINGS_FILES)} has changed")
        if not changes:
            return
        trained_on = f"{self.base}@{self.base_commit}" if self.base_commit else self.base
        trained_on = trained_on or "a model"
        listed = "".join(f"\n  {change}" for change in changes)
        raise UserError(
            f"{origin} was trained on {trained_on}, and {base.files.name} now differs from "
            f"that:{listed}\nUndo that, or give the model it was trained on."
        )


@dataclass(frozen=True)
class Trained:
    """LoRA adapters, trained embedding rows, and full tensors that replace the base's."""

    tensors: Tensors  # named as in model/lora.py
    info: AdapterInfo
    origin: Path | None = None
    provenance: Provenance | None = None
    towers: Tensors = field(default_factory=dict)  # trained ones, named as in the base's files

    @property
    def adapted(self) -> list[str]:
        """Names the modules that have an adapter."""
        parsed = filter(None, map(parse_adapter_name, self.tensors))
        return [module for module, part in parsed if part == "A"]

    @property
    def rows(self) -> Rows:
        """Returns the tokens whose trained embedding rows replace the base's."""
        first = self.info.first_new_row
        for name, lazy in self.tensors.items():
            if embedding_of_rows(name):
                return Rows.from_bounds(self.info.trained_rows or [[first, first + lazy.shape[0]]])
        return Rows()

    def changes_tower(self, base: BaseModel) -> bool:
        """Says whether it has anything for a vision or audio tower."""
        return bool(self.towers) or base.backbone.has_tower

    def adapter(self, module: str) -> Tensors:
        """Returns a module's "A", "B" and DoRA's "magnitude", or nothing if it has no adapter."""
        names = {part: adapter_name(module, part) for part in ADAPTER_PARTS}
        return {part: self.tensors[name] for part, name in names.items() if name in self.tensors}

    def at_scaling(self, scaling: float) -> "Trained":
        """Returns the same function under another scaling, with the difference folded into B."""
        assert self.info.scaling
        factor = self.info.scaling / scaling
        tensors = dict(self.tensors)
        for name in (adapter_name(module, "B") for module in self.adapted):
            tensors[name] = times(tensors[name], factor)
        return replace(self, tensors=tensors, info=replace(self.info, scaling=scaling))

    def changed_weights(self, base: Tensors) -> set[str]:
        """Names the base's tensors that were trained, directly or by an adapter."""
        return {*self.replacements(base), *map(weight_name, self.adapted)}

    def replacements(self, base: Tensors) -> Tensors:
        """Returns the full tensors that replace the base's, before any adapter is merged."""
        replaced = {name: lazy for name, lazy in self.tensors.items() if name in base}
        for name, rows in self.tensors.items():
            if embedding := embedding_of_rows(name):
                replaced[embedding] = with_rows(base[embedding], rows, list(self.rows))
        return replaced

    def check_base(self, base: BaseModel, tokenizer: bool = True) -> None:
        """Raises unless these tensors were trained on `base`, and if asked on its tokenizer."""
        if self.info.fingerprint not in (None, base.fingerprint):
            trained_on = self.info.base or "another model"  # an upload names no folder
            raise UserError(
                f"{self.origin} was trained on {trained_on}, and {base.files.name} has other "
                "weights. Give the model it was trained on."
            )
        self.info.check_record(base, self.origin, tokenizer)
        tower = self.info.tower_fingerprint
        if tower and tower != open_vision(base, {}).fingerprint:
            raise UserError(
                f"{self.origin} was trained on images, and the vision tower of {base.files.name} "
                "has other weights than it had then. Give the model it was trained on."
            )
        self.check_shapes(base.tensors, base.files.name, base.backbone.expert_counts)

    def check_shapes(
        self, base: Tensors, base_name: str, experts: dict[str, int] | None = None
    ) -> None:
        """Raises unless every tensor fits. `experts` counts those in each stacked projection."""
        for name in self.tensors:
            if not self._fits(name, base, experts or {}):
                raise UserError(
                    f"{self.origin}: {name} does not fit {base_name}. "
                    "Give the model it was trained on."
                )
        if self.adapted and not self.info.scaling:
            raise UserError(
                f"{self.origin} does not record its scaling, and has no params.json beside it "
                "that does. Put the checkpoint's params.json there, or give merge_lora --scaling "
                "(mistral-finetune's default is 2.0)."
            )

    def _fits(self, name: str, base: Tensors, experts: dict[str, int]) -> bool:
        shape = self.tensors[name].shape
        if embedding := embedding_of_rows(name):
            return embedding in base and shape[1:] == base[embedding].shape[1:]
        parsed = parse_adapter_name(name)
        if parsed is None:
            return name in base and shape == base[name].shape
        module, part = parsed
        adapter = self.adapter(module)
        if weight_name(module) not in base or "A" not in adapter or "B" not in adapter:
            return False
        rank = adapter["B"].shape[-1]
        rows, columns = base[weight_name(module)].shape
        expected = {
            "A": (experts.get(module, 1) * rank, columns),
            "B": (rows, rank),
            "magnitude": (rows,),
        }
        return shape == expected.get(part)


def merged(base: BaseModel, trained: Trained | None, dtype: torch.dtype | None = None) -> Tensors:
    """Returns the merged weights: summed in float32, and rounded once to `dtype` or the base's."""
    trained = trained or Trained({}, AdapterInfo())
    tensors = merged_tensors(base.tensors, base.backbone.quantized_weights, trained, dtype)
    if dtype and base.never_downcast:
        as_stored = merged_tensors(base.tensors, base.backbone.quantized_weights, trained)
        for name in base.never_downcast & tensors.keys():
            stored = as_stored[name]
            if not stored.dtype.is_floating_point or stored.nbytes > tensors[name].nbytes:
                tensors[name] = stored
    return tensors


def unrounded(base: BaseModel, trained: Trained | None) -> Tensors:
    """Returns the merged tensors for a writer that rounds them itself.

    Those that differ from the base's are in float32, and the others are as they are stored.
    """
    if trained is None:
        return base.tensors
    changed = trained.changed_weights(base.tensors)
    if trained.info.quantize:
        changed |= base.backbone.quantized_weights
    exact = merged(base, trained, torch.float32)
    return base.tensors | {name: exact[name] for name in changed}


def merged_tensors(
    base: Tensors, projections: Collection[str], trained: Trained, dtype: torch.dtype | None = None
) -> Tensors:
    """Merges lazily into bare tensors. `projections` names the weights that QLoRA quantises."""
    result = {}
    replaced = trained.replacements(base)
    for name, lazy in (base | replaced).items():
        adapter = trained.adapter(module_of(name))
        quantized_as = trained.info.quantize if name in projections else None
        out_dtype = dtype or base[name].dtype
        if adapter or quantized_as:
            merge = _Merge(name, lazy, adapter, trained.info.scaling, quantized_as, out_dtype)
            whole = merge.rows(slice(0, lazy.shape[0]))
            result[name] = replace(whole, part=merge.rows if lazy.part else None)
        elif name in replaced:
            result[name] = rounded(name, lazy, out_dtype)
        else:
            result[name] = lazy.to(out_dtype)
    return result


@dataclass(frozen=True)
class _Merge:
    """Merges a weight a chunk of rows at a time. No chunk spans two adapted experts."""

    name: str
    weight: Lazy
    adapter: Tensors
    scaling: float | None
    quantized_as: str | None
    dtype: torch.dtype

    def rows(self, span: slice) -> Lazy:
        shape = (span.stop - span.start, self.weight.shape[1])
        return Lazy(shape, self.dtype, partial(self._load, span))

    def _load(self, span: slice) -> Tensor:
        height, columns = self.weight.shape
        chunk_rows = max(CHUNK // columns, 1)
        parts = {}
        if self.adapter:  # a stack of experts has an A for each
            rank = self.adapter["B"].shape[1]
            height //= self.adapter["A"].shape[0] // rank
            of_a = slice(span.start // height * rank, math.ceil(span.stop / height) * rank)
            for part, lazy in self.adapter.items():
                parts[part] = lazy.sliced(of_a if part == "A" else span).load().float()
            parts["A"] = parts["A"].unflatten(0, (-1, rank))

        # The noise is that which these rows get when the whole weight is merged.
        first_expert, first_row = divmod(span.start, height)
        full_chunks, last_rows = divmod(height, chunk_rows)
        rounding = StochasticRounding(self.name)
        rounding.skip(first_expert * full_chunks + first_row // chunk_rows, chunk_rows * columns)
        if last_rows:
            rounding.skip(first_expert, last_rows * columns)

        source = self.weight.sliced(span).load()
        result = torch.empty(source.shape, dtype=self.dtype)
        done = 0
        while done < len(source):
            expert, row = divmod(first_row + done, height)
            within_chunk = row % chunk_rows
            rows = slice(done, done + min(chunk_rows - within_chunk, height - row))
            chunk = source[rows]
            if self.quantized_as:  # the adapter learned to correct the quantised weight
                chunk = dense(quantize(self.quantized_as, chunk.contiguous()), torch.float32)
            if parts:
                assert self.scaling
                b, a = parts["B"][rows], parts["A"][expert]
                chunk = torch.addmm(chunk.float(), b, a, alpha=self.scaling)
            if "magnitude" in parts:
                chunk *= (parts["magnitude"][rows] / chunk.norm(dim=1))[:, None]
            result[rows] = rounding.to(chunk, self.dtype, offset=within_chunk * columns)
            done = rows.stop
        return result
