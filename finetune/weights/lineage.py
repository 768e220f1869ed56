"""A model folder's shardtune.json: which tokens are new, and what the model was made from."""

from pathlib import Path
from typing import Any, Literal

from finetune.errors import MissingFile, UserError
from finetune.files import write_json
from finetune.hub import NOTES_FILE
from finetune.weights.base import BaseModel
from finetune.weights.merge import Provenance

Stage = dict[str, Any]  # how, and the model that went in: its name, commit and fingerprint


def write_notes(
    folder: Path,
    base: BaseModel,
    how: Literal["extended", "trained"] | None,
    provenance: Provenance | None = None,
    **facts: Any,
) -> None:
    """For a model that is made from `base`. One that is only converted has no `how`."""
    notes = base.notes | facts
    if how:
        files = base.files
        stage: Stage = {
            "how": how,
            "model": files.name,
            "commit": files.commit,
            "fingerprint": base.fingerprint,
        }
        earlier = notes.pop("provenance", None)  # it is the base's, and so no longer this model's
        if earlier and earlier != provenance:
            stage["provenance"] = earlier
        notes["made_from"] = [*notes.get("made_from", []), stage]
    if provenance:
        notes["provenance"] = provenance
    if notes:
        write_json(folder / NOTES_FILE, notes)


def write_provenance(folder: Path, provenance: Provenance | None) -> None:
    """Beside an adapter or a GGUF file, for people. The file has it too, as it may travel alone."""
    if provenance:
        write_json(folder / NOTES_FILE, {"provenance": provenance})


def before_extension(base: BaseModel) -> Stage | None:
    """The last model with a smaller vocabulary whose rows were all trained."""
    stages = list(base.notes.get("made_from", []))
    while stages and stages[-1]["how"] != "extended":
        stages.pop()
    first = None
    while stages and stages[-1]["how"] == "extended":
        first = stages.pop()
    return first


def has_untrained_tokens(base: BaseModel) -> bool:
    stages = base.notes.get("made_from", [])
    return bool(stages) and stages[-1]["how"] == "extended"


def name_of(stage: Stage) -> str:
    if stage["model"] is None:  # an upload leaves it out
        raise MissingFile("This model was made from a folder on another machine.")
    return f"{stage['model']}@{stage['commit']}" if stage["commit"] else stage["model"]


def require_unchanged(stage: Stage, model: BaseModel) -> None:
    if model.fingerprint != stage["fingerprint"]:
        raise UserError(f"{stage['model']} has other weights than when it was extended.")
