"""Finds what a run trained, given its folder, one of its checkpoints, or an adapter alone."""

import os
from dataclasses import replace
from pathlib import Path

from finetune.errors import MissingFile, UserError, need, note
from finetune.files import read_json
from finetune.weights import provenance, state
from finetune.weights.base import BaseModel
from finetune.weights.formats import mistral, peft
from finetune.weights.merge import AdapterInfo, Trained
from finetune.weights.native import NativeModel
from finetune.weights.opening import open_base
from finetune.weights.record import at_recorded_commit
from finetune.weights.standing import checkpoint_at, say_which

_CONFIG_FILES = (peft.CONFIG_FILE, "params.json", "config.json")


def find(path: Path) -> Path:
    """A checkpoint with its state, a PEFT folder, a Mistral adapter file, or a model's folder."""
    if not path.exists():
        raise MissingFile(
            f"{path} does not exist. Give a run folder, a checkpoint folder or an adapter."
        )
    if path.is_file():
        return path.parent if path.name in peft.ADAPTER_FILES else path
    if (path / state.RUN_FILE).exists():
        return _newest_whole_checkpoint(path)
    if by_step := state.checkpoints(path):  # a run of mistral-finetune's
        note(f"Using step {max(by_step):,}, the newest checkpoint in {path}")
        return find(by_step[max(by_step)])
    if (path / state.MANIFEST).exists():
        state.hold(path)
        state.read_manifest(path)  # raises if the checkpoint is damaged
        return path
    for folder in (path, path / "consolidated", path / "peft", path / "hf"):
        if (folder / mistral.ADAPTER_FILE).exists():
            return folder / mistral.ADAPTER_FILE
        if any((folder / name).exists() for name in _CONFIG_FILES):
            return folder
    raise MissingFile(
        f"{path} holds no checkpoint. Give a run folder, a checkpoint folder or an adapter."
    )


def _newest_whole_checkpoint(run_dir: Path) -> Path:
    for checkpoint, manifest in state.whole_checkpoints(run_dir):
        say_which(run_dir, checkpoint, manifest)
        return checkpoint
    raise MissingFile(f"{run_dir} has no whole checkpoint yet. Train until one is saved.")


def _info_in_manifest(checkpoint: Path) -> AdapterInfo:
    manifest = state.read_manifest(checkpoint, verify=False)  # `find` has verified it
    return AdapterInfo(**manifest["recipe"])


def recorded_info(place: Path) -> AdapterInfo:
    """`place` is what `find` gave."""
    if place.is_file():
        return replace(mistral.read_adapter(place, head_dim=None).info, backbone="native")
    if (place / state.MANIFEST).exists():
        return _info_in_manifest(place)
    if not (place / peft.CONFIG_FILE).exists():
        return AdapterInfo(base=str(place))  # a whole model is its own base
    info = peft.info_of(place)
    revision = read_json(place / peft.CONFIG_FILE).get("revision")
    if revision and info.base and not info.base_record and not Path(info.base).exists():
        info = replace(info, base=f"{info.base}@{revision}")  # another trainer's record
    if peft.targeted_parameters(place):  # only that backbone holds experts fused, as PEFT did
        return replace(info, backbone="transformers")
    return info


def fitting_base(place: Path, base: BaseModel) -> BaseModel:
    """Returns the base with its tables untied or resized, if what was trained has them so."""
    changes = recorded_info(place).table_changes
    if not changes and (place / peft.CONFIG_FILE).exists():
        changes = peft.table_changes(place, base)
    return base.with_tables(changes) if changes else base


def read(place: Path, base: BaseModel) -> Trained:
    """`place` is what `find` gave."""
    if place.is_file():
        assert isinstance(base, NativeModel)
        mistral.check_rope(place, base)
        return mistral.read_adapter(place, base.args.head_dim)
    if (place / state.MANIFEST).exists():
        info = _info_in_manifest(place)
        made_by = provenance.of_checkpoint(place)
        return Trained(state.read_tensors(place, "weights"), info, place, made_by)
    if (place / peft.CONFIG_FILE).exists():
        return peft.read_adapter(place, base)
    whole = open_base(str(place), base.backbone_name)
    return Trained(whole.tensors, AdapterInfo(), place, provenance.in_folder(place))


def open_model(
    model: str | None, checkpoint: Path | None, step: str | int | None = None
) -> tuple[BaseModel, Trained | None]:
    """A base, and what was trained on it. Either one may be left out."""
    if checkpoint is None:
        if not model:
            raise UserError("Give --model or --checkpoint.")
        if step not in (None, "last"):
            raise UserError("--step needs --checkpoint.")
        return open_base(model), None
    place = find(checkpoint_at(checkpoint, step))
    info = recorded_info(place)
    if not model and info.base and os.path.isabs(info.base) and not os.path.exists(info.base):
        raise MissingFile(f"The base of {place}, {info.base}, does not exist. Give --model.")
    model = model or info.base
    if model is None:
        raise UserError(f"{place} does not name its base. Give --model.")
    if info.quantize == "nf4":
        need("torchao", f"{place} was trained on nf4 weights, so it", "nf4")
    model = at_recorded_commit(model, info.base, info.base_record)
    base = fitting_base(place, open_base(model, info.backbone, info.base_format))
    if base.files.needs_download:
        info.check_record(base, place)
    trained = read(place, base)
    trained.check_base(base)
    return base, trained
