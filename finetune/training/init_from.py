"""The adapter that a run starts from: found, checked against the base, and read. Rank 0 only."""

import shlex
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from finetune.autoconfig.init_from import init_from_path
from finetune.checkpoint import locating
from finetune.checkpoint.format import StartedFrom
from finetune.config.schema import Config
from finetune.errors import UserError, brief, log, without_warnings
from finetune.inference.saved_model import SavedModel
from finetune.run.folder import RunFolder
from finetune.tokenizer.files import as_hf_tokenizer, hf_tokenizer
from finetune.weights import peft
from finetune.weights.base import BaseModel
from finetune.weights.merge import Trained, merged
from finetune.weights.served import has_own_tokenizer
from finetune.weights.tensors import Lazy, Tensors
from finetune.weights.untrained import starting_rows
from model.blueprint import Blueprint
from model.lora import adapter_name, embedding_of_rows, parse_adapter_name, weight_name
from model.rows import Rows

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
        table = embedding_of_rows(name)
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


def _require_same_tokens(adapter: Path, base: BaseModel, config: Config) -> None:
    """A run reads its data with the model's tokenizer, which lacks any that an adapter added."""
    if not has_own_tokenizer(adapter):
        return
    with without_warnings():
        theirs = hf_tokenizer(adapter, model_folder=base.files.folder).get_vocab()
        ours = as_hf_tokenizer(base.files, tokenizer=config.tokenizer).get_vocab()
    if added := sorted(theirs.items() - ours.items()):
        raise UserError(
            f"init_from: {adapter} has tokens that {base.files.name} lacks, such as "
            f"{brief(added[0][0])}. Merge it with `finetune export --format hf`, and give that as "
            "model_id_or_path."
        )


@dataclass
class InitFrom:
    place: Path
    base: BaseModel
    fingerprint: str | None = None  # once it is read

    @staticmethod
    def find(
        config: Config, folder: RunFolder, base: BaseModel, template: str | None
    ) -> "InitFrom | None":
        if not config.init_from:
            return None
        if folder.has_results and "started_from" in folder.record:
            # Its run may have gone on.
            place = locating.find(Path(folder.record["started_from"]["path"]))
        else:
            place = init_from_path(config)
        info = locating.recorded_info(place)
        if info.backbone not in ("auto", base.backbone_name):
            raise UserError(
                f"init_from: {place} was trained on another backbone. "
                f"Set backbone: {info.backbone}."
            )
        info.check_record(base, place)
        if not info.fingerprint and (place / peft.CONFIG_FILE).exists():
            _require_same_tokens(place, base, config)
        if info.base_record and info.chat_template and not template and not folder.has_results:
            files = sorted(
                (place.parent if place.is_file() else place).glob("**/chat_template.jinja")
            )
            own = shlex.quote(str(files[0])) if files else "FILE"
            raise UserError(
                f"init_from: {place} was trained with a chat_template of its own, and this run "
                f"sets none.\n  --chat_template {own}  keeps it"
                f"\n  --chat_template {shlex.quote(config.model_id_or_path)}  takes the model's"
            )
        if info.base_record and info.chat_template != template:
            log.warning(f"init_from: {place} was trained with another chat_template.")
        return InitFrom(place, base)

    def _earlier(self) -> Trained:
        earlier = locating.read(self.place, self.base)
        earlier.check_base(self.base)
        return earlier

    def rows(self) -> Rows:
        return self._earlier().rows

    def read(self, blueprint: Blueprint, seed: int) -> StartingPoint:
        earlier = self._earlier()
        self.fingerprint = SavedModel.of(self.base, earlier).fingerprint
        return starting_point(self.base, earlier, blueprint, seed)

    def read_again(self, blueprint: Blueprint, seed: int, folder: RunFolder) -> StartingPoint:
        """Only if it is still what the run in `folder` began with."""
        start = self.read(blueprint, seed)
        if folder.record.get("started_from", {}).get("fingerprint") != self.fingerprint:
            raise UserError(f"{self.place} has changed.")
        return start

    def started_from(self) -> StartedFrom:
        """Returns its entry in run.json. It must have been read."""
        assert self.fingerprint
        return {"path": str(self.place.absolute()), "fingerprint": self.fingerprint}
