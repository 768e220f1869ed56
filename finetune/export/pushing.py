"""Writes an export that others may see, with its model card, and uploads it."""

import math
import shlex
import tempfile
from pathlib import Path

import torch

from finetune.checkpoint.history import as_shown, read_rows
from finetune.checkpoint.locating import run_of
from finetune.errors import Unavailable, UserError, log
from finetune.export.export import export, how_to_use, require_exportable
from finetune.export.model_card import Scores, licence_of, model_card
from finetune.export.repository import Repository
from finetune.io.files import cache_root, remove, write_text
from finetune.weights import privacy, provenance
from finetune.weights.base import BaseModel
from finetune.weights.lineage import write_provenance
from finetune.weights.merge import Provenance, Trained
from finetune.weights.provenance import shareable

_SCORES = (
    "eval_loss",
    "eval_reward",
    "perplexity",
    "bits_per_byte",
    "reward_accuracy",
    "reward_margin",
)


def push_export(
    repository: Repository,
    base: BaseModel,
    trained: Trained | None,
    out: Path | None,
    dtype: torch.dtype | None,
    gguf_type: str,
) -> None:
    """Exports and uploads. The files go to `out`, or else to the cache until they are uploaded."""
    kind = repository.format
    require_exportable(base, trained, kind)
    made_by = provenance.of_export(base, trained) or {}
    shared = shareable(made_by)
    base_name, _ = privacy.hub_base(base, made_by)
    if base_name and base_name.lower() == repository.name.lower():
        raise UserError(f"--push: {repository.name} is the base model. Choose another name.")
    _warn_of_omissions(base, base_name)
    title = repository.name.partition("/")[2]
    card = model_card(base.files, shared, kind, title, _scores(trained))
    repository.create()

    folder = out if out and kind != "gguf" else _new_folder_in_cache()
    try:
        if kind == "gguf":
            file = folder / f"{title}-{gguf_type}.gguf"
            export(base, trained, kind, out or file, dtype, gguf_type, title)
            if out:
                file.symlink_to(out.resolve())
            write_provenance(folder, shared)
        else:
            export(base, trained, kind, folder, dtype, gguf_type, title)
        write_text(folder / "README.md", card)
        if left := privacy.find_leak(folder, base, trained, made_by, repository.token):
            raise UserError(
                f"--push: {left[0]} would hold {left[1]}, so nothing is uploaded. It comes "
                "from the chat template, its variables, a label or one of the base's files. "
                "Export without --push, take it out, and upload that with `hf upload`."
            )
    except BaseException:
        if folder != out:
            remove(folder)
        raise
    if out:
        log.info(f"Wrote {out}")
    _upload(repository, folder, shared)
    if out is None:
        log.info(f"To get it: hf download {repository.name} --local-dir {title}")
    place = out or (Path(title, file.name) if kind == "gguf" else Path(title))
    log.info("\n".join(how_to_use(kind, folder, place, base, trained)))
    if folder != out:
        remove(folder)


def _new_folder_in_cache() -> Path:
    """Makes a folder in the cache, since the system's temporary one is often too small."""
    parent = cache_root() / "uploads"
    parent.mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(dir=parent))


def _upload(repository: Repository, folder: Path, shared: Provenance) -> None:
    message = f"Upload a {repository.format} export from shardtune"
    if "step" in shared:
        message += f", of step {shared['step']}"
    kept = (
        f"The export is kept. To upload it: hf upload {repository.name} "
        f"{shlex.quote(str(folder))} ."
    )
    if not repository.public:
        kept += " --private"
    try:
        address = repository.upload(folder, message)
    except Unavailable as error:
        raise Unavailable(f"{error} {kept}") from None
    except UserError as error:
        raise UserError(f"{error} The export is kept in {folder}.") from None
    except KeyboardInterrupt:
        log.warning(kept)
        raise
    log.info(f"Pushed to {address}, which is {'public' if repository.public else 'private'}")


def _warn_of_omissions(base: BaseModel, base_name: str | None) -> None:
    if base_name is None:
        log.warning(
            "The base is a folder here, so the upload can't name it, and an adapter's users must "
            "load it themselves. If it is on the hub, add --model OWNER/NAME."
        )
    if not licence_of(base.files):
        log.warning("The base's README.md states no licence, so the model card has none.")


def _scores(trained: Trained | None) -> Scores:
    """Returns the run's validation metrics, if the checkpoint still lies in its run folder."""
    run = run_of(trained.origin) if trained and trained.origin else None
    if run is None:
        return Scores()
    by_step = {}
    for row in map(as_shown, read_rows(run.folder, "eval")):
        numbers = {name: row[name] for name in _SCORES if isinstance(row.get(name), int | float)}
        by_step[row["step"]] = {
            name: value for name, value in numbers.items() if math.isfinite(value)
        }
    return Scores(before=by_step.get(0, {}), after=by_step.get(run.step, {}))
