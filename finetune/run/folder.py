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
from finetune.weights import state

RUN_FILE = "run.json"
_OURS = (
    "checkpoints",
    "metrics.train.jsonl",
    "metrics.eval.jsonl",
    "samples.jsonl",
    "args.yaml",
    "report.html",
    "tb",
)


def settings_that_matter(config: Config, steps: int, packs_per_step: int) -> dict[str, Any]:
    """Those that change what is learned. Layout, precision, logging and saving may change on resume."""
    lora, optim = config.lora, config.optim
    settings: dict[str, Any] = {
        name: getattr(config, name) for name in ("seq_len", "batch_size", "seed", "quantize")
    }
    settings |= {
        "steps (max_steps or num_epochs)": steps,
        "num_epochs": config.num_epochs,
        "packs per step (data-parallel ranks x num_microbatches)": packs_per_step,
        "max_norm": str(config.max_norm),
        "lora.enable": lora.enable,
    }
    settings |= {
        f"optim.{name}": getattr(optim, name)
        for name in ("lr", "weight_decay", "pct_start", "schedule")
    }
    if lora.enable:
        settings |= {
            f"lora.{name}": getattr(lora.args, name)
            for name in ("rank", "scaling", "dropout", "dora")
        }
        settings |= {
            "lora.targets": list(lora.args.targets),
            "lora.train_embeddings": lora.train_embeddings,
        }
    return settings


class RunFolder:
    def __init__(self, path: Path) -> None:
        """Checks the folder without creating it, so that a mistake found later leaves nothing behind."""
        self.path = path
        self._lock: IO[str] | None = None
        self.saved: dict[str, Any] = {}
        try:
            nearest = next(
                folder for folder in (path, *path.resolve().parents) if os.path.lexists(folder)
            )
            tempfile.TemporaryFile(dir=nearest).close()
        except OSError as error:
            raise UserError(
                f"run_dir: {path} can't be written ({error.strerror}). Choose another folder."
            ) from error
        if path.exists():
            self._claim()

    def _claim(self) -> None:
        is_run = (self.path / RUN_FILE).exists()
        if not is_run and (taken := [name for name in _OURS if (self.path / name).exists()]):
            raise UserError(
                f"run_dir: {self.path} holds {taken[0]}, but no run of ours. Choose another folder."
            )
        self._lock = (self.path / ".lock").open("a")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (
                errno.EAGAIN,
                errno.EACCES,
            ):  # any other: this file system has no locks
                raise UserError(
                    f"run_dir: a live run is using {self.path}. Stop it, or choose another folder."
                ) from None
        self.saved = read_json(self.path / RUN_FILE) if is_run else {}
        if self.saved.get("format_version", 0) > state.FORMAT_VERSION:
            raise UserError(
                f"{self.path} has format version {self.saved['format_version']}. Upgrade shardtune."
            )

    @property
    def has_results(self) -> bool:
        return bool(state.checkpoints(self.path) or self.saved.get("finished"))

    @property
    def today(self) -> date:
        """The day that a chat template prints, for as long as the run lasts."""
        return date.fromisoformat(self.saved["date"]) if self.has_results else date.today()

    def check(self, identity: dict[str, Any]) -> None:
        before = self.saved.get("identity", {}) if self.has_results else {}
        changed = [
            f"{key} was {old}, and is now {identity.get(key)}"
            for key, old in before.items()
            if identity.get(key, old) != old
        ]
        if changed:
            listed = "".join(f"\n  {change}" for change in changed)
            raise UserError(
                f"{self.path} holds a different run:{listed}\nUndo that to resume it, or choose a new run_dir."
            )

    def newest_checkpoint(self) -> tuple[Path, dict[str, Any]] | None:
        """Sets damaged newer ones aside, since their steps will be saved again."""
        newest = next(state.whole_checkpoints(self.path), None)
        for step, path in state.checkpoints(self.path).items():
            if newest is None or step > newest[1]["step"]:
                path.rename(path.with_name(f"{path.name}.damaged-{uuid.uuid4().hex[:6]}"))
        return newest

    def begin(
        self, config: Config, config_file: Path | None, today: date, facts: dict[str, Any]
    ) -> None:
        if self._lock is None:
            self.path.mkdir(parents=True, exist_ok=True)
            self._claim()
            self.check(facts["identity"])
        for leftover in self.path.glob(f"checkpoints/.checkpoint_*{PARTIAL}"):
            remove(leftover)
        same_run = self.saved.get("identity") == facts["identity"] or self.has_results
        run_id = self.saved["id"] if same_run else uuid.uuid4().hex[:16]
        self.saved = {
            "format_version": state.FORMAT_VERSION,
            "id": run_id,
            "date": today.isoformat(),
            **facts,
        }
        self.saved["config"] = public_dict(config)
        write_json(self.path / RUN_FILE, self.saved)
        if config_file is None or config_file.resolve() != (self.path / "args.yaml").resolve():
            write_text(
                self.path / "args.yaml",
                yaml.safe_dump(self.saved["config"], sort_keys=False, allow_unicode=True),
            )

    def finish(self) -> None:
        write_json(self.path / RUN_FILE, self.saved | {"finished": True})

    def close(self) -> None:
        if self._lock:
            self._lock.close()
