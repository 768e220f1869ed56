"""Makes an earlier result the first values of what a run trains, with the same function."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from finetune.errors import UserError, log
from finetune.weights.base import BaseModel
from finetune.weights.merge import Trained, merged
from finetune.weights.tensors import Lazy, Tensors
from finetune.weights.untrained import starting_rows
from model.blueprint import Blueprint
from model.names import adapter_name, parse_adapter_name, table_of_rows, weight_name

_MERGE = "merge it with `finetune export --format hf`, and give that as model_id_or_path"


@dataclass(frozen=True)
class StartingPoint:
    trainable: Tensors  # those that it lacks start as usual, and so add nothing at first
    frozen: Tensors  # what this run can't train, such as an adapter on a router, at its scaling


def starting_point(
    base: BaseModel, trained: Trained, blueprint: Blueprint, seed: int
) -> StartingPoint:
    lora = blueprint.lora
    if trained.towers:
        raise UserError(
            f"init_from: {trained.origin} trained a vision or audio tower, which a run can't hold. "
            f"So {_MERGE}."
        )
    if lora is None:
        whole = merged(base, trained, torch.float32)
        return StartingPoint({name: whole[name] for name in blueprint.trainable}, {})
    if trained.info.quantize != blueprint.quantize:
        log.warning(
            f"init_from: {trained.origin} was trained with quantize: "
            f"{trained.info.quantize or 'null'}, so it starts a little off in this run."
        )
    tensors = _tables(base, trained, blueprint)
    frozen = {
        name: lazy
        for name, lazy in trained.tensors.items()
        if name in base.tensors and name not in tensors
    }
    if frozen.keys() & base.backbone.projections.keys():
        raise _refusal(trained, "trained whole weights", "Set lora.enable: false")
    rescaled = trained.at_scaling(lora.scaling) if trained.adapted else trained
    for module in trained.adapted:
        if adapter_name(module, "A") in blueprint.trainable:
            tensors |= _adapter(module, rescaled, blueprint, seed)
        elif weight_name(module) in base.backbone.projections and (
            lora.targets or blueprint.quantize
        ):
            raise _refusal(
                trained, f"adapts {module}, and this run doesn't", "Add it to lora.targets"
            )
        elif weight_name(module) not in tensors:
            frozen |= {
                adapter_name(module, part): own for part, own in rescaled.adapter(module).items()
            }
    changed = {
        weight_name(own[0]) if (own := parse_adapter_name(name)) else name for name in frozen
    }
    for table in changed.intersection(base.backbone.tables if blueprint.trained_rows else ()):
        raise _refusal(trained, f"trained {table}", "Set lora.train_embeddings: true")
    return StartingPoint(tensors, frozen)


def _refusal(trained: Trained, what: str, remedy: str) -> UserError:
    return UserError(f"init_from: {trained.origin} {what}. {remedy}. Or {_MERGE}.")


def _tables(base: BaseModel, trained: Trained, blueprint: Blueprint) -> Tensors:
    """Returns the tables that this run trains whole, or the rows that it trains of them."""
    exact = merged(base, trained, torch.float32)
    tensors = {name: exact[name] for name in base.backbone.tables if name in blueprint.trainable}
    rows = blueprint.trained_rows
    for name in trained.tensors:
        table = table_of_rows(name)
        if table is None or table in tensors:
            continue
        if not set(trained.rows) <= set(rows):
            raise _refusal(trained, f"trained rows of {table}", "Remove lora.train_embeddings")
        tensors[name] = exact[table].map(partial(starting_rows, rows), blueprint.trainable[name])
    return tensors


def _adapter(module: str, trained: Trained, blueprint: Blueprint, seed: int) -> Tensors:
    lora = blueprint.lora
    assert lora
    parts = trained.adapter(module)
    a, b = adapter_name(module, "A"), adapter_name(module, "B")
    has_magnitude = "magnitude" in parts
    if has_magnitude != lora.dora:
        kind = "DoRA" if has_magnitude else "plain LoRA"
        raise _refusal(trained, f"is {kind}", f"Set lora.dora: {str(has_magnitude).lower()}")
    rank = parts["B"].shape[1]
    if rank > lora.rank:
        highest = max(trained.adapter(other)["B"].shape[1] for other in trained.adapted)
        raise _refusal(trained, f"has rank {highest}", f"Set lora.rank: {highest}")

    fresh_a = partial(blueprint.initial_adapter, a, seed)

    def load_a() -> Tensor:
        by_expert = fresh_a().unflatten(0, (-1, lora.rank))
        by_expert[:, :rank] = parts["A"].load().unflatten(0, (-1, rank))
        return by_expert.flatten(0, 1)

    def load_b() -> Tensor:
        widened = torch.zeros(blueprint.trainable[b])
        widened[:, :rank] = parts["B"].load()
        return widened

    tensors = {
        a: Lazy(blueprint.trainable[a], torch.float32, load_a),
        b: Lazy(blueprint.trainable[b], torch.float32, load_b),
    }
    if has_magnitude:
        tensors[adapter_name(module, "magnitude")] = parts["magnitude"]
    return tensors
