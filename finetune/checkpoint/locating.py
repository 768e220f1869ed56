"""Finds a run's checkpoints and what they trained, and says which is the last and the best."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from finetune.checkpoint import format
from finetune.checkpoint.format import Manifest, RunRecord, read_record
from finetune.checkpoint.history import History
from finetune.checkpoint.provenance import provenance_in
from finetune.errors import MissingFile, UserError, log, need, note
from finetune.io.files import read_json
from finetune.significance import Comparison, figures_of
from finetune.weights import mistral, peft
from finetune.weights.base import BaseModel
from finetune.weights.merge import AdapterInfo, Provenance, Trained
from finetune.weights.native import NativeModel
from finetune.weights.opening import open_base
from finetune.weights.processor_files import settings_beside
from finetune.weights.provenance import in_folder
from finetune.weights.record import at_recorded_commit
from finetune.weights.tensors import Tensors

STEPS_KEY = "steps (max_steps or num_epochs)"  # in a run's identity
Manifests = dict[Path, Manifest]
_CONFIG_FILES = (peft.CONFIG_FILE, "params.json", "config.json")


@dataclass(frozen=True)
class Run:
    folder: Path
    record: RunRecord
    step: int  # of the checkpoint that led here


def run_of(checkpoint: Path) -> Run | None:
    """Returns the checkpoint's run, or None unless it still lies in that run's folder."""
    if not (checkpoint / format.MANIFEST).exists():
        return None
    folder = Path(os.path.normpath(checkpoint / os.pardir / os.pardir))
    record = read_record(folder)
    if "id" not in record:
        return None
    manifest = format.read_manifest(checkpoint, verify=False)
    return Run(folder, record, manifest["step"]) if record["id"] == manifest["run_id"] else None


def manifests_of_run(run_dir: Path, run_id: str) -> Manifests:
    """Returns the manifests of the checkpoints that this run saved, newest first."""
    manifests = {}
    for path in format.checkpoints(run_dir).values():
        try:
            manifest = format.read_manifest(path, verify=False)
        except (UserError, OSError):
            continue
        if manifest["run_id"] == run_id:
            manifests[path] = manifest
    return manifests


def leading_checkpoints(manifests: Manifests) -> list[Path]:
    """Returns the one with the highest score, and then the one with the lowest evaluation loss.

    Either may turn out to be better than the last step, so a run keeps both.
    """
    losses, scores = {}, {}
    for path, manifest in manifests.items():
        if (loss := manifest["eval_loss"]) is not None:
            losses[path] = loss
            if (score := manifest.get("eval_score")) is not None:
                scores[path] = score
    by_loss = sorted(losses, key=lambda path: losses[path])
    by_score = sorted(scores, key=lambda path: (-scores[path], losses[path]))
    return list(dict.fromkeys(by_score[:1] + by_loss[:1]))


@dataclass(frozen=True)
class Best:
    checkpoint: Path
    step: int
    evidence: Comparison | None  # against the last step, if this is an earlier one

    @property
    def description(self) -> str:
        if self.evidence is None:
            return f"step {self.step:,}, since no earlier step is shown to be better"
        last = self.evidence.theirs.step
        return (
            f"step {self.step:,}, which is better than step {last:,}: {figures_of(self.evidence)}"
        )


def best_of_run(run_dir: Path, run_id: str) -> Best | None:
    """Returns the newest checkpoint, unless an earlier one is shown to be better."""
    manifests = manifests_of_run(run_dir, run_id)
    return _best_among(manifests, History.of(run_dir, run_id)) if manifests else None


def _best_among(manifests: Manifests, history: History) -> Best:
    by_step = {manifest["step"]: path for path, manifest in manifests.items()}
    evidence = history.earlier_and_better(kept=list(by_step))
    step = evidence.ours.step if evidence else max(by_step)
    return Best(by_step[step], step, evidence)


def best_checkpoint(run_dir: Path, run_id: str, manifests: Manifests) -> Path | None:
    """Returns what `--step best` stands for, or None if no checkpoint was evaluated."""
    history = History.of(run_dir, run_id)
    if manifests and history.last_step:
        return _best_among(manifests, history).checkpoint
    # Release 0.1 kept no figures by record, so the lowest loss is all that there is to go by.
    return next(iter(leading_checkpoints(manifests)), None)


def checkpoint_at(path: Path, step: str | int | None, flag: str = "--step") -> Path:
    """Returns the checkpoint that a run folder stands for, or else `path` for `find` to open.

    `step` is best, last or a number. Best and a number need a run folder. With None, a run folder
    stands for its last step, unless an earlier one is shown to be better.
    """
    run_id = read_record(path).get("id", "")
    if step is None and (best := best_of_run(path, run_id) if run_id else None) and best.evidence:
        note(f"Using {best.description}. For the last step, add {flag} last.")
        return best.checkpoint
    if step in (None, "last") or not path.exists():
        return path
    by_step = format.checkpoints(path)
    if not by_step:
        raise UserError(f"{flag} {step} needs a run folder with checkpoints, and {path} is none.")
    kept = ", ".join(map(str, reversed(by_step)))
    if isinstance(step, int):
        if step not in by_step:
            raise MissingFile(f"{flag}: {path} has no step {step}. It has {kept}.")
        return by_step[step]
    checkpoint = best_checkpoint(path, run_id, manifests_of_run(path, run_id))
    if checkpoint is None:
        raise UserError(f"{flag}: no checkpoint in {path} was evaluated. Choose from {kept}.")
    note(f"Using the run's best checkpoint: {checkpoint}")
    return checkpoint


def find(path: Path) -> Path:
    """Resolves a path to a checkpoint, a PEFT folder, a Mistral adapter file or a model folder."""
    if not path.exists():
        raise MissingFile(
            f"{path} does not exist. Give a run folder, a checkpoint folder or an adapter."
        )
    if path.is_file():
        return path.parent if path.name in peft.ADAPTER_FILES else path
    if (path / format.RUN_FILE).exists():
        return _newest_complete_checkpoint(path)
    if by_step := format.checkpoints(path):  # a run of mistral-finetune's
        note(f"Using step {max(by_step):,}, the newest checkpoint in {path}")
        return find(by_step[max(by_step)])
    if (path / format.MANIFEST).exists():
        format.hold(path)
        format.read_manifest(path)  # raises if the checkpoint is damaged
        return path
    for folder in (path, path / "consolidated", path / "peft", path / "hf"):
        if (folder / mistral.ADAPTER_FILE).exists():
            return folder / mistral.ADAPTER_FILE
        if any((folder / name).exists() for name in _CONFIG_FILES):
            return folder
    raise MissingFile(
        f"{path} holds no checkpoint. Give a run folder, a checkpoint folder or an adapter."
    )


def _newest_complete_checkpoint(run_dir: Path) -> Path:
    for checkpoint, manifest in format.complete_checkpoints(run_dir):
        step = manifest["step"]
        note(f"Using step {step:,}, the run's newest checkpoint: {checkpoint}")
        record = read_record(run_dir)
        steps = record.get("last_step") or record.get("identity", {}).get(STEPS_KEY, step)
        if step < steps:
            log.warning(f"The run is unfinished: this is step {step:,} of {steps:,}.")
        return checkpoint
    raise MissingFile(f"{run_dir} has no whole checkpoint yet. Train until one is saved.")


def recorded_info(place: Path) -> AdapterInfo:
    """Returns how the weights at `place`, which `find` returned, were trained."""
    if place.is_file():
        return replace(mistral.read_adapter(place, head_dim=None).info, backbone="native")
    if (place / format.MANIFEST).exists():
        return AdapterInfo(**format.read_manifest(place, verify=False)["recipe"])  # `find` verified
    if not (place / peft.CONFIG_FILE).exists():
        return AdapterInfo(base=str(place))  # a full model is its own base
    info = peft.info_of(place)
    revision = read_json(place / peft.CONFIG_FILE).get("revision")
    if revision and info.base and not info.base_record and not Path(info.base).exists():
        info = replace(info, base=f"{info.base}@{revision}")  # another trainer's record
    if peft.targeted_parameters(place):  # only that backbone holds experts fused, as PEFT did
        return replace(info, backbone="transformers")
    return info


def fitting_base(place: Path, base: BaseModel) -> BaseModel:
    """Returns the base with the embeddings, and any vision tower, that were trained."""
    info = recorded_info(place)
    if info.has_tower:
        base = base.with_tower()
    changes = info.table_changes
    if not changes and (place / peft.CONFIG_FILE).exists():
        changes = peft.table_changes(place, base)
    return base.with_embeddings(changes) if changes else base


def read(place: Path, base: BaseModel) -> Trained:
    """Returns the trained weights at `place`, which `find` returned."""
    if place.is_file():
        assert isinstance(base, NativeModel)
        mistral.check_rope(place, base)
        return mistral.read_adapter(place, base.args.head_dim)
    if (place / format.MANIFEST).exists():
        info = recorded_info(place)
        made_by = provenance_of_checkpoint(place)
        return Trained(format.read_tensors(place, "weights"), info, place, made_by)
    if (place / peft.CONFIG_FILE).exists():
        return peft.read_adapter(place, base)
    full = open_base(str(place), base.backbone_name)
    if base.backbone.has_tower:
        full = full.with_tower()
    info = AdapterInfo(processor_kwargs=settings_beside(place, base.files))
    return Trained(full.tensors, info, place, in_folder(place), _changed_towers(full, base))


def _changed_towers(full: BaseModel, base: BaseModel) -> Tensors:
    """Returns the tower's tensors that differ from the base's by more than their dtype."""
    if full.files.folder.resolve() == base.files.folder.resolve():
        return {}
    changed = {}
    for name, lazy in full.stored.vision.items():
        own = base.stored.vision.get(name)
        if own and own.shape == lazy.shape:
            narrower = min(own.dtype, lazy.dtype, key=lambda dtype: dtype.itemsize)
            if not own.to(narrower).load().equal(lazy.to(narrower).load()):
                changed[name] = lazy
    return changed


def open_model(
    model: str | None, checkpoint: Path | None, step: str | int | None = None
) -> tuple[BaseModel, Trained | None]:
    """Returns a base model and what was trained on it. Either argument may be None."""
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


def provenance_of_checkpoint(checkpoint: Path) -> Provenance:
    """Returns its provenance, with the config from run.json if the manifest has none."""
    provenance = provenance_in(format.read_manifest(checkpoint, verify=False))
    if "config" not in provenance and (run := run_of(checkpoint)) and "config" in run.record:
        provenance["config"] = run.record["config"]
    return provenance
