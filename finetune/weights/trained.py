"""Finds what a run trained, given its folder, one of its checkpoints, or an adapter alone."""

from pathlib import Path

from finetune.errors import UserError
from finetune.weights import state
from finetune.weights.formats import mistral, peft
from finetune.weights.merge import AdapterInfo, Trained
from finetune.weights.native import NativeModel


def find(path: Path) -> Path:
    """A checkpoint with its state, a PEFT folder, a Mistral adapter file, or a whole model's folder."""
    if not path.exists():
        raise UserError(
            f"{path} does not exist. Give a run folder, a checkpoint folder or an adapter."
        )
    if path.is_file():
        return path.parent if path.name == peft.ADAPTER_FILE else path
    if (path / "run.json").exists():
        newest = next(state.whole_checkpoints(path), None)
        if newest is None:
            raise UserError(f"{path} has no whole checkpoint yet. Train until one is saved.")
        return newest[0]
    if saved := state.checkpoints(path):  # a run of mistral-finetune's
        return find(next(iter(saved.values())))
    if (path / state.MANIFEST).exists():
        state.read_manifest(path)
        return path
    for folder in (path, path / "consolidated", path / "peft", path / "hf"):
        if (folder / mistral.ADAPTER_FILE).exists():
            return folder / mistral.ADAPTER_FILE
        if any(
            (folder / name).exists() for name in (peft.CONFIG_FILE, "params.json", "config.json")
        ):
            return folder
    raise UserError(
        f"{path} holds no checkpoint. Give a run folder, a checkpoint folder or an adapter."
    )


def _recorded_base(place: Path) -> str | None:
    if place.is_file():
        return mistral.read_adapter(place, None).info.base
    if (place / state.MANIFEST).exists():
        return state.read_manifest(place, verify=False)["recipe"]["base"]
    return peft.info_of(place).base if (place / peft.CONFIG_FILE).exists() else str(place)


def read(place: Path, base: NativeModel) -> Trained:
    if place.is_file():
        mistral.check_rope(place, base)
        return mistral.read_adapter(place, base.args.head_dim)
    if (place / state.MANIFEST).exists():
        info = AdapterInfo(**state.read_manifest(place, verify=False)["recipe"])
        return Trained(state.read_tensors(place, "weights"), info, place)
    if (place / peft.CONFIG_FILE).exists():
        return peft.read_adapter(place, base)
    return Trained(NativeModel.open(str(place)).tensors, AdapterInfo(), place)


def open_model(model: str | None, checkpoint: Path | None) -> tuple[NativeModel, Trained | None]:
    """A base, and what was trained on it. Either one may be left out."""
    place = find(checkpoint) if checkpoint else None
    model = model or (_recorded_base(place) if place else None)
    if model is None:
        raise UserError(
            f"{place} does not name its base. Give --model."
            if place
            else "Give --model or --checkpoint."
        )
    base = NativeModel.open(model)
    trained = read(place, base) if place else None
    if trained:
        trained.check_base(base)
    return base, trained
