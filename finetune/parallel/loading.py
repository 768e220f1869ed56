"""Rank 0 reads a tensor at a time, and every rank keeps its own part."""

from collections.abc import Callable

import torch
from torch import Tensor

from finetune.errors import log
from finetune.parallel.engine import Engine
from finetune.weights.base import BaseModel
from finetune.weights.tensors import Tensors
from model.layers.quantize import dense, quantize

_QUANTIZE_NUMBERS = 2**21


def stream(engine: Engine, tensors: Tensors | None, take: Callable[[str, Tensor], None]) -> None:
    """Calls take(name, whole tensor) on every rank. Only rank 0 needs `tensors`."""
    runtime = engine.runtime
    headers = runtime.from_rank0(
        lambda: {name: (lazy.shape, lazy.dtype) for name, lazy in (tensors or {}).items()}
    )
    for name, (shape, dtype) in headers.items():
        take(name, runtime.broadcast(tensors[name].load() if tensors else None, shape, dtype))


def load_base(engine: Engine, base: BaseModel | None, seed: int) -> None:
    blueprint = engine.blueprint

    def take(name: str, whole: Tensor) -> None:
        if name not in engine.parameters:
            return  # another stage's
        module, scales = name.removesuffix(".weight"), None
        if f"{module}.scales" in engine.parameters:
            chunks = whole.split(max(_QUANTIZE_NUMBERS // whole.shape[1], 1))
            parts = (
                quantize(str(blueprint.quantize), chunk.to(engine.runtime.device))
                for chunk in chunks
            )
            whole, scales = (torch.cat(part) for part in zip(*parts, strict=True))
            engine.put(f"{module}.scales", scales)
        engine.put(name, whole)
        if f"{module}.lora.A" in engine.parameters:
            for part in (f"{module}.lora.A", f"{module}.lora.B"):
                engine.put(part, blueprint.initial_adapter(part, seed))
        if f"{module}.lora.magnitude" in engine.parameters:
            stored = whole if scales is not None else whole.to(engine.parameters[name].dtype)
            engine.put(f"{module}.lora.magnitude", dense(stored, scales, torch.float32).norm(dim=1))
        if f"{module}.rows.weight" in engine.parameters:
            engine.put(
                f"{module}.rows.weight",
                whole[blueprint.trained_rows.start : blueprint.trained_rows.stop],
            )

    stream(engine, base.tensors if base else None, take)
    engine.runtime.end_graph()


def warn_of_untrained_tokens(base: BaseModel, used: dict[str, int], trained_rows: range) -> None:
    """A base model's chat tokens often have rows that are zero, or all alike: pre-training never saw them."""
    table = base.tensors["tok_embeddings.weight"].load()
    typical = table[:: max(len(table) // 512, 1)].float().norm(dim=1).median()
    untrained = []
    for text, token in used.items():
        row, neighbours = table[token].float(), table[max(token - 2, 0) : token + 3].float()
        alike = ((neighbours - row).norm(dim=1) < 0.02 * typical).sum() > 1
        if token not in trained_rows and (
            token in base.new_tokens or row.norm() < 0.02 * typical or alike
        ):
            untrained.append(text)
    if untrained:
        setting = "new" if all(used[text] in base.new_tokens for text in untrained) else "true"
        log.warning(
            f"The data uses {', '.join(untrained[:8])}, whose embeddings look untrained, and LoRA leaves them frozen. "
            f"The model may never learn to write them. Set lora.train_embeddings: {setting}."
        )
