"""What training produced, and the model that it makes of a base."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from finetune.errors import UserError
from finetune.weights.base import BaseModel
from finetune.weights.tensors import Lazy, Tensors
from model.layers.quantize import dense, quantize
from model.native.projections import PROJECTIONS

_CHUNK = 2**18  # numbers in fp32 at a time


@dataclass(frozen=True)
class AdapterInfo:
    """How trained tensors apply to their base. Saved with them."""

    base: str | None = None
    fingerprint: str | None = None
    scaling: float | None = None
    dropout: float = 0.0
    quantize: str | None = None
    first_new_row: int = 0
    chat_template: str | None = None
    stop_token: int | None = None


@dataclass(frozen=True)
class Trained:
    """Adapters (`X.lora.A`, `.B`, `.magnitude`), rows (`X.rows.weight`), and tensors that replace the base's."""

    tensors: Tensors
    recipe: AdapterInfo
    origin: Path | None = None

    @property
    def adapted(self) -> list[str]:
        return [name.removesuffix(".lora.A") for name in self.tensors if name.endswith(".lora.A")]

    def adapter(self, module: str) -> Tensors:
        parts = {
            part: self.tensors.get(f"{module}.lora.{part}") for part in ("A", "B", "magnitude")
        }
        return {part: lazy for part, lazy in parts.items() if lazy}

    def replacements(self, base: Tensors) -> Tensors:
        """The whole tensors that differ from the base's, adapters aside."""
        whole = {name: lazy for name, lazy in self.tensors.items() if name in base}
        for name, rows in self.tensors.items():
            if name.endswith(".rows.weight"):
                table = name.replace(".rows.", ".")
                load = partial(_with_rows, base[table], rows, self.recipe.first_new_row)
                whole[table] = Lazy(base[table].shape, rows.dtype, load)
        return whole

    def check_shapes(self, base: Tensors, base_name: str) -> None:
        for name, lazy in self.tensors.items():
            module, _, part = name.partition(".lora.")
            weight = base.get(f"{module}.weight" if part else name.replace(".rows.", "."))
            adapter = self.adapter(module)
            if weight is None or (part and not {"A", "B"} <= adapter.keys()):
                fits = False
            elif part:
                rank, (rows, columns) = adapter["A"].shape[0], weight.shape
                fits = lazy.shape == {
                    "A": (rank, columns),
                    "B": (rows, rank),
                    "magnitude": (rows,),
                }.get(part)
            else:
                fits = lazy.shape[1:] == weight.shape[1:] and (
                    ".rows." in name or lazy.shape == weight.shape
                )
            if not fits:
                raise UserError(
                    f"{self.origin}: {name} does not fit {base_name}. Give the model it was trained on."
                )
        if self.adapted and not self.recipe.scaling:
            raise UserError(
                f"{self.origin} does not record its scaling, and has no params.json beside it that does. Put the "
                "checkpoint's params.json there, or give merge_lora --scaling (mistral-finetune's default is 2.0)."
            )

    def check_base(self, base: BaseModel) -> None:
        if self.recipe.fingerprint not in (None, base.fingerprint):
            raise UserError(
                f"{self.origin} was trained on {self.recipe.base}, and {base.files.name} has other weights. "
                "Give the model it was trained on."
            )
        self.check_shapes(base.tensors, base.files.name)


def _with_rows(table: Lazy, rows: Lazy, start: int) -> Tensor:
    whole = table.load().to(rows.dtype, copy=True)
    whole[start : start + rows.shape[0]] = rows.load()
    return whole


def _merge(weight: Lazy, adapter: Tensors, recipe: AdapterInfo, dtype: torch.dtype) -> Tensor:
    source, result = weight.load(), torch.empty(weight.shape, dtype=dtype)
    parts = {part: lazy.load().float() for part, lazy in adapter.items()}
    step = max(_CHUNK // weight.shape[1], 1)
    for start in range(0, len(source), step):
        rows = slice(start, start + step)
        # The adapter learned to correct the quantised weight, not the original.
        chunk = (
            dense(*quantize(recipe.quantize, source[rows]), torch.float32)
            if recipe.quantize
            else source[rows]
        )
        if parts:
            chunk = torch.addmm(
                chunk.float(), parts["B"][rows], parts["A"], alpha=recipe.scaling or 0
            )
        if "magnitude" in parts:
            chunk *= (parts["magnitude"][rows] / chunk.norm(dim=1))[:, None]
        result[rows] = chunk
    return result


def is_projection(name: str) -> bool:
    return name.endswith(tuple(f".{kind}.weight" for kind in PROJECTIONS))


def merged(base: Tensors, trained: Trained | None, dtype: torch.dtype | None = None) -> Tensors:
    """Sums in fp32 and rounds once: to `dtype`, or to each base tensor's own."""
    trained = trained or Trained({}, AdapterInfo())
    result = {}
    for name, lazy in (base | trained.replacements(base)).items():
        adapter = trained.adapter(name.removesuffix(".weight"))
        width = dtype or base[name].dtype
        if adapter or (trained.recipe.quantize and is_projection(name)):
            result[name] = Lazy(
                lazy.shape, width, partial(_merge, lazy, adapter, trained.recipe, width)
            )
        else:
            result[name] = lazy.to(width)
    return result
