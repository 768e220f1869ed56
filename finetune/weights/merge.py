"""What training produced, and how it is merged into the base's weights."""

from collections.abc import Collection, Iterator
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
            scaling = trained.info.scaling
            load = partial(_merge, name, lazy, adapter, scaling, quantized_as, out_dtype)
            result[name] = Lazy(lazy.shape, out_dtype, load)
        elif name in replaced:
            result[name] = rounded(name, lazy, out_dtype)
        else:
            result[name] = lazy.to(out_dtype)
    return result


def _chunks(shape: tuple[int, ...], experts: int) -> Iterator[tuple[int, slice]]:
    """Yields an expert's number and a slice of its rows, a chunk at a time."""
    chunk_rows = max(CHUNK // shape[1], 1)
    expert_rows = shape[0] // experts
    for expert in range(experts):
        stop = (expert + 1) * expert_rows
        for start in range(stop - expert_rows, stop, chunk_rows):
            yield expert, slice(start, min(start + chunk_rows, stop))


def _merge(
    name: str,
    weight: Lazy,
    adapter: Tensors,
    scaling: float | None,
    quantized_as: str | None,
    dtype: torch.dtype,
) -> Tensor:
    source = weight.load()
    rounding = StochasticRounding(name)
    result = torch.empty(weight.shape, dtype=dtype)
    parts = {part: lazy.load().float() for part, lazy in adapter.items()}
    if parts:  # a stack of experts has an A for each
        parts["A"] = parts["A"].unflatten(0, (-1, parts["B"].shape[1]))
    for expert, rows in _chunks(weight.shape, experts=len(parts["A"]) if parts else 1):
        chunk = source[rows]
        if quantized_as:  # the adapter learned to correct the quantised weight, not the original
            chunk = dense(quantize(quantized_as, chunk), torch.float32)
        if parts:
            assert scaling
            chunk = torch.addmm(chunk.float(), parts["B"][rows], parts["A"][expert], alpha=scaling)
        if "magnitude" in parts:
            chunk *= (parts["magnitude"][rows] / chunk.norm(dim=1))[:, None]
        result[rows] = rounding.to(chunk, dtype)
    return result
