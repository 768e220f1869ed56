"""A model folder's shardtune.json: which tokens are new, and what the model was made from."""

from pathlib import Path
from typing import Any, Literal

from finetune.errors import UserError
from finetune.files import write_json
from finetune.hub import NOTES_FILE
from finetune.weights.base import BaseModel

Stage = dict[str, Any]  # how, and the model that went in: its name, commit and fingerprint


def write_notes(
    folder: Path, base: BaseModel, how: Literal["extended", "trained"] | None, **facts: Any
) -> None:
    """For a model that is made from `base`. One that is only converted has no `how`."""
    notes = base.notes | facts
    if how:
        files = base.files
        stage = {
            "how": how,
            "model": files.name,
            "commit": files.commit,
            "fingerprint": base.fingerprint,
        }
        notes["made_from"] = [*notes.get("made_from", []), stage]
    if notes:
        write_json(folder / NOTES_FILE, notes)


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
    return f"{stage['model']}@{stage['commit']}" if stage["commit"] else stage["model"]


def require_unchanged(stage: Stage, model: BaseModel) -> None:
    if model.fingerprint != stage["fingerprint"]:
        raise UserError(f"{stage['model']} has other weights than when it was extended.")
