"""Finds the adapter that a run starts from, checks it against the base, and reads it, on rank 0."""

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


@dataclass
class InitFrom:
    place: Path
    base: BaseModel
    fingerprint: str | None = None  # once it is read

    @staticmethod
    def find(
        config: Config, folder: RunFolder, base: BaseModel, template: str | None
    ) -> "InitFrom | None":
        """Returns the config's init_from, if it has one, after checking that it suits the run."""
        if not config.init_from:
            return None
        if folder.has_results and "started_from" in folder.record:
            # The recorded path is used, since init_from's run may have newer checkpoints by now.
            place = locating.find(Path(folder.record["started_from"]["path"]))
        else:
            place = init_from_path(config, is_announced=True)
        info = locating.recorded_info(place)
        if info.backbone == "native" and config.lora.vision:
            raise UserError(
                f"init_from: {place} was trained on the native backbone, and lora.vision needs "
                f"transformers'. Remove lora.vision. Or {_MERGE}."
            )
        if info.backbone not in ("auto", base.backbone_name):
            raise UserError(
                f"init_from: {place} was trained on another backbone. "
                f"Set backbone: {info.backbone}."
            )
        info.check_record(base, place)
        if not info.fingerprint and (place / peft.CONFIG_FILE).exists():
            _require_same_tokens(place, base, config)
        if info.base_record and info.chat_template and not template and not folder.has_results:
            searched = place.parent if place.is_file() else place
            files = sorted(searched.glob("**/chat_template.jinja"))
            file = shlex.quote(str(files[0])) if files else "FILE"
            raise UserError(
                f"init_from: {place} was trained with a chat_template of its own, and this run "
                f"sets none.\n  --chat_template {file}  keeps it"
                f"\n  --chat_template {shlex.quote(config.model_id_or_path)}  takes the model's"
            )
        if info.base_record and info.chat_template != template:
            log.warning(f"init_from: {place} was trained with another chat_template.")
        if info.processor_digest and info.processor_kwargs != config.processor_kwargs:
            log.warning(f"init_from: {place} was trained with other processor_kwargs.")
        return InitFrom(place, base)

    def _read_trained(self) -> Trained:
        trained = locating.read(self.place, self.base)
        trained.check_base(self.base)
        return trained

    def rows(self) -> Rows:
        return self._read_trained().rows

    def read(self, blueprint: Blueprint, seed: int) -> StartingPoint:
        trained = self._read_trained()
        self.fingerprint = SavedModel.of(self.base, trained).fingerprint
        return _starting_point(self.base, trained, blueprint, seed)

    def started_from(self) -> StartedFrom:
        """Returns its entry in run.json. It must have been read."""
        assert self.fingerprint
        return {"path": str(self.place.absolute()), "fingerprint": self.fingerprint}


def _require_same_tokens(adapter: Path, base: BaseModel, config: Config) -> None:
    """Refuses an adapter that added tokens, since a run reads data with the base's tokenizer."""
    if not has_own_tokenizer(adapter):
        return
    with without_warnings():
        theirs = hf_tokenizer(adapter, model_folder=base.files.folder).get_vocab()
        ours = as_hf_tokenizer(base.files, tokenizer=config.tokenizer).get_vocab()
    if added := sorted(theirs.items() - ours.items()):
        raise UserError(
            f"init_from: {adapter} has tokens that {base.files.name} lacks, such as "
            f"{brief(added[0][0])}. {_MERGE.capitalize()}."
        )


def _starting_point(
    base: BaseModel, trained: Trained, blueprint: Blueprint, seed: int
) -> StartingPoint:
    """Divides the earlier run's tensors into those that this run trains and those it freezes."""
    lora = blueprint.lora
    if trained.towers:
        raise UserError(
            f"init_from: {trained.origin} trained a vision or audio tower, which this run doesn't "
            f"hold. For LoRA on a vision tower, set lora.vision: true. Or {_MERGE}."
        )
    if lora is None:
        weights = merged(base, trained, torch.float32)
        return StartingPoint({name: weights[name] for name in blueprint.trainable}, {})
    if trained.info.quantize != blueprint.quantize:
        log.warning(
            f"init_from: {trained.origin} was trained with quantize: "
            f"{trained.info.quantize or 'null'}, so it starts a little off in this run."
        )
    tensors = _embeddings(base, trained, blueprint)
    frozen = {
        name: lazy
        for name, lazy in trained.tensors.items()
        if name in base.tensors and name not in tensors
    }
    backbone = base.backbone
    if frozen.keys() & backbone.projections.keys():
        raise _refusal(trained, "trained full weights", "Set lora.enable: false")
    rescaled = trained.at_scaling(lora.scaling) if trained.adapted else trained
    for module in trained.adapted:
        # The tower is neither quantised nor chosen by lora.targets.
        weight = weight_name(module)
        is_projection = weight in backbone.projections and not backbone.is_of_tower(weight)
        if adapter_name(module, "A") in blueprint.trainable:
            tensors |= _adapter(module, rescaled, blueprint, seed)
        elif is_projection and (lora.targets or blueprint.quantize):
            raise _refusal(
                trained, f"adapts {module}, and this run doesn't", "Add it to lora.targets"
            )
        elif weight not in tensors:
            for part, lazy in rescaled.adapter(module).items():
                frozen[adapter_name(module, part)] = lazy
    changed = {
        weight_name(parsed[0]) if (parsed := parse_adapter_name(name)) else name for name in frozen
    }
    for embedding in changed.intersection(base.backbone.tables if blueprint.trained_rows else ()):
        raise _refusal(trained, f"trained {embedding}", "Set lora.train_embeddings: true")
    return StartingPoint(tensors, frozen)


def _embeddings(base: BaseModel, trained: Trained, blueprint: Blueprint) -> Tensors:
    """Returns the embeddings that this run trains in full, or the rows that it trains of them."""
    exact = merged(base, trained, torch.float32)
    tensors = {name: exact[name] for name in base.backbone.tables if name in blueprint.trainable}
    rows = blueprint.trained_rows
    for name in trained.tensors:
        embedding = embedding_of_rows(name)
        if embedding is None or embedding in tensors:
            continue
        if not set(trained.rows) <= set(rows):
            raise _refusal(trained, f"trained rows of {embedding}", "Remove lora.train_embeddings")
        tensors[name] = exact[embedding].map(
            partial(starting_rows, rows), blueprint.trainable[name]
        )
    return tensors


def _adapter(module: str, trained: Trained, blueprint: Blueprint, seed: int) -> Tensors:
    """Returns one module's adapter at this run's rank. Added ranks have a fresh A and a zero B."""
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

    def load_a() -> Tensor:
        by_expert = blueprint.initial_adapter(a, seed).unflatten(0, (-1, lora.rank))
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


def _refusal(trained: Trained, what: str, remedy: str) -> UserError:
    return UserError(f"init_from: {trained.origin} {what}. {remedy}. Or {_MERGE}.")
