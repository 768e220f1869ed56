"""Decides whether a run folder is new, ours to resume, or not ours to touch. Rank 0 only."""

import errno
import fcntl
import os
import tempfile
import uuid
from datetime import date
from pathlib import Path
from typing import IO, Any

import yaml

from finetune.config.schema import Config
from finetune.config.secrets import public_dict
from finetune.errors import UserError
from finetune.files import PARTIAL, read_json, remove, write_json, write_text
from finetune.run import metrics
from finetune.run.checkpoint import Checkpoint
from finetune.weights import state

RUN_FILE = "run.json"
_OUTPUTS = ("checkpoints", *metrics.FILES.values(), "args.yaml", "report.html", "tb")


def settings_that_matter(config: Config, steps: int, packs_per_step: int) -> dict[str, Any]:
    """Those that change what is learned. Layout, precision, logging and saving may change."""
    settings: dict[str, Any] = {
        "seq_len": config.seq_len,
        "batch_size": config.batch_size,
        "seed": config.seed,
        "quantize": config.quantize,
        "steps (max_steps or num_epochs)": steps,
        "num_epochs": config.num_epochs,
        "packs per step (data-parallel ranks x num_microbatches)": packs_per_step,
        "max_norm": str(config.max_norm),  # JSON has no infinity
        "lora.enable": config.lora.enable,
        "optim.lr": config.optim.lr,
        "optim.weight_decay": config.optim.weight_decay,
        "optim.pct_start": config.optim.pct_start,
        "optim.schedule": config.optim.schedule,
    }
    if config.lora.enable:
        lora = config.lora.args
        settings |= {
            "lora.rank": lora.rank,
            "lora.scaling": lora.scaling,
            "lora.dropout": lora.dropout,
            "lora.dora": lora.dora,
            "lora.targets": list(config.lora.projections),
            "lora.train_embeddings": config.lora.train_embeddings,
        }
    return settings


def _require_writable(path: Path) -> None:
    try:
        candidates = [path, *path.resolve().parents]
        nearest_existing = next(folder for folder in candidates if os.path.lexists(folder))
        tempfile.TemporaryFile(dir=nearest_existing).close()
    except OSError as error:
        raise UserError(
            f"run_dir: {path} can't be written ({error.strerror}). Choose another folder."
        ) from error


class RunFolder:
    def __init__(self, path: Path) -> None:
        """Does not create the folder, so that a mistake found later leaves nothing behind."""
        self.path = path
        self.saved: dict[str, Any] = {}  # what run.json holds
        self._lock: IO[str] | None = None
        _require_writable(path)
        if path.exists():
            self._claim()

    def _claim(self) -> None:
        is_run = (self.path / RUN_FILE).exists()
        taken = [name for name in _OUTPUTS if (self.path / name).exists()]
        if taken and not is_run:
            raise UserError(
                f"run_dir: {self.path} holds {taken[0]}, but no run of ours. Choose another folder."
            )
        self._lock = (self.path / ".lock").open("a")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):  # any other: there are no locks here
                raise UserError(
                    f"run_dir: a live run is using {self.path}. Stop it, or choose another folder."
                ) from None
        if is_run:
            self.saved = read_json(self.path / RUN_FILE)
        version = self.saved.get("format_version", 0)
        if version > state.FORMAT_VERSION:
            raise UserError(f"{self.path} has format version {version}. Upgrade shardtune.")

    @property
    def has_results(self) -> bool:
        return bool(state.checkpoints(self.path) or self.saved.get("finished"))

    @property
    def today(self) -> date:
        """The day that a chat template prints, for as long as the run lasts."""
        if self.has_results:
            return date.fromisoformat(self.saved["date"])
        return date.today()

    def check(self, identity: dict[str, Any]) -> None:
        if not self.has_results:
            return
        changes = ""
        for key, old in self.saved.get("identity", {}).items():
            if key in identity and identity[key] != old:
                changes += f"\n  {key} was {old}, and is now {identity[key]}"
        if changes:
            raise UserError(
                f"{self.path} holds a different run:{changes}\n"
                "Undo that to resume it, or choose a new run_dir."
            )

    def newest_checkpoint(self) -> Checkpoint | None:
        """Sets damaged newer ones aside, since their steps will be saved again."""
        found = next(state.whole_checkpoints(self.path), None)
        newest = Checkpoint(*found) if found else None
        for step, path in state.checkpoints(self.path).items():
            if newest is None or step > newest.progress.step:
                path.rename(path.with_name(f"{path.name}.damaged-{uuid.uuid4().hex[:6]}"))
        return newest

    def begin(
        self, config: Config, config_file: Path | None, today: date, facts: dict[str, Any]
    ) -> None:
        if self._lock is None:
            self.path.mkdir(parents=True, exist_ok=True)
            self._claim()
            self.check(facts["identity"])  # another run may have been here in the meantime
        for leftover in self.path.glob(f"checkpoints/.checkpoint_*{PARTIAL}"):
            remove(leftover)
        is_same_run = self.has_results or self.saved.get("identity") == facts["identity"]
        self.saved = {
            "format_version": state.FORMAT_VERSION,
            "id": self.saved["id"] if is_same_run else uuid.uuid4().hex[:16],
            "date": today.isoformat(),
            **facts,
            "config": public_dict(config),
        }
        write_json(self.path / RUN_FILE, self.saved)
        args_file = self.path / "args.yaml"
        is_the_input = config_file is not None and config_file.resolve() == args_file.resolve()
        if not is_the_input:
            text = yaml.safe_dump(self.saved["config"], sort_keys=False, allow_unicode=True)
            write_text(args_file, text)

    def finish(self) -> None:
        write_json(self.path / RUN_FILE, self.saved | {"finished": True})

    def close(self) -> None:
        if self._lock:
            self._lock.close()
