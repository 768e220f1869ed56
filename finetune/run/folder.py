"""Decides whether a run folder is new, ours to resume, or not ours to touch. Rank 0 only."""

import os
import tempfile
import uuid
from datetime import date
from pathlib import Path
from typing import IO, Any

import yaml

from finetune.config.data_schema import DataConfig
from finetune.config.schema import Config
from finetune.config.secrets import public_dict
from finetune.errors import UserError, log, warning_on_failure
from finetune.files import (
    PARTIAL,
    cache_root,
    read_json,
    remove,
    still_names,
    try_lock,
    write_json,
    write_text,
)
from finetune.run import changes, metrics
from finetune.run.progress import Checkpoint
from finetune.weights import state
from finetune.weights.record import BaseRecord
from finetune.weights.standing import STEPS_KEY
from finetune.weights.state import RUN_FILE

REFERENCE_FILE = "reference.safetensors"
_LOCK_FILE = ".lock"
_KEPT_ON_RESUMING = ("diverged_at", "original", "started_from")
_OUTPUTS = (
    "checkpoints",
    *metrics.FILES.values(),
    "args.yaml",
    "report.html",
    "tb",
    REFERENCE_FILE,
)


def settings_that_matter(config: Config, steps: int, packs_per_step: int) -> dict[str, Any]:
    """Those that change what is learned. Layout, precision, logging and saving may change.

    List a new key even where it has its default, which is what earlier runs are taken to have.
    """
    settings: dict[str, Any] = {
        "seq_len": config.seq_len,
        "records_per_step": config.records_per_step,
        "seed": config.seed,
        "init_from": config.init_from,
        "init_from_step": config.init_from_step,
        "quantize": config.quantize,
        "tokenizer": config.tokenizer,
        "chat_template_kwargs": config.chat_template_kwargs,
        STEPS_KEY: steps,
        "num_epochs": config.num_epochs,
        "max_norm": str(config.max_norm),  # JSON has no infinity
        "lora.enable": config.lora.enable,
        "objective.beta": config.objective.beta,
        "objective.margin": config.objective.margin,
        "objective.label_smoothing": config.objective.label_smoothing,
        "objective.sft_weight": config.objective.supervised_weight,
        "objective.temperature": config.objective.temperature,
        "objective.quantize_teacher": config.objective.quantize_teacher,
        "optim.lr": config.optim.lr,
        "optim.weight_decay": config.optim.weight_decay,
        "optim.embedding_lr": config.optim.embedding_lr,
        "optim.embedding_weight_decay": config.optim.embedding_weight_decay,
        "optim.pct_start": config.optim.pct_start,
        "optim.schedule": config.optim.schedule,
    }
    if not config.records_per_step:
        settings["batch_size"] = config.batch_size
        settings["packs per step (data-parallel ranks x num_microbatches)"] = packs_per_step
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


def _default_settings() -> dict[str, Any]:
    config = Config(model_id_or_path="any", run_dir="any", data=DataConfig(data="any"))
    return settings_that_matter(config, steps=1, packs_per_step=1)


def set_aside(checkpoint: Path, why: str) -> Path:
    """Under a name that is neither resumed nor pruned."""
    return checkpoint.rename(
        checkpoint.with_name(f"{checkpoint.name}.{why}-{uuid.uuid4().hex[:6]}")
    )


def require_writable(path: Path, key: str = "run_dir") -> None:
    try:
        candidates = [path, *path.resolve().parents]
        nearest_existing = next(folder for folder in candidates if os.path.lexists(folder))
        tempfile.TemporaryFile(dir=nearest_existing).close()
    except OSError as error:
        raise UserError(
            f"{key}: {path} can't be written ({error.strerror}). Choose another folder."
        ) from error


class RunFolder:
    def __init__(self, path: Path) -> None:
        """Does not create the folder, so that a mistake found later leaves nothing behind."""
        self.path = path
        self.saved: dict[str, Any] = {}  # what run.json holds
        self._lock: IO[str] | None = None
        require_writable(path)
        if path.exists():
            self._claim()

    def _claim(self) -> None:
        is_run = (self.path / RUN_FILE).exists()
        taken = [name for name in _OUTPUTS if (self.path / name).exists()]
        if taken and not is_run:
            raise UserError(
                f"run_dir: {self.path} holds {taken[0]}, but no run of ours. Choose another folder."
            )
        if not self._take_lock(self.path):
            raise UserError(
                f"run_dir: a live run is using {self.path}. Stop it, or choose another folder."
            )
        if is_run:
            self.saved = read_json(self.path / RUN_FILE)
        version = self.saved.get("format_version", 0)
        if version > state.FORMAT_VERSION:
            raise UserError(f"{self.path} has format version {version}. Upgrade shardtune.")

    def _take_lock(self, folder: Path) -> bool:
        lock = (folder / _LOCK_FILE).open("a")
        if not try_lock(lock.fileno()):
            lock.close()
            return False
        self.close()
        self._lock = lock
        self._locked_file = os.fstat(lock.fileno())
        return True

    @property
    def has_results(self) -> bool:
        return bool(state.checkpoints(self.path) or self.saved.get("finished"))

    @property
    def today(self) -> date:
        """The day that a chat template prints, for as long as the run lasts."""
        if self.has_results:
            return date.fromisoformat(self.saved["date"])
        return date.today()

    @property
    def base_record(self) -> BaseRecord | None:
        """That of the run to resume, if there is one and it kept one."""
        return self.saved.get("base") if self.has_results else None

    def check(self, identity: dict[str, Any], base_changes: list[str]) -> None:
        if not self.has_results:
            return
        newest_step = max(state.checkpoints(self.path), default=0)
        changes.check(
            self.path, self.saved, identity, _default_settings(), newest_step, base_changes
        )

    def newest_checkpoint(self) -> Checkpoint | None:
        """Sets damaged newer ones aside, since their steps will be saved again."""
        found = next(state.whole_checkpoints(self.path, held=False), None)
        newest = Checkpoint(*found) if found else None
        for step, path in state.checkpoints(self.path).items():
            if newest is None or step > newest.progress.step:
                set_aside(path, "damaged")
        return newest

    def begin(
        self, config: Config, config_file: Path | None, today: date, facts: dict[str, Any]
    ) -> None:
        if self._lock is None:
            self.path.mkdir(parents=True, exist_ok=True)
            self._claim()
            # Another run may have been here in the meantime.
            is_same_base = self.base_record in (None, facts["base"])
            self.check(facts["identity"], [] if is_same_base else ["the model is another"])
        if not config.no_ckpt:
            require_writable(self.path / "checkpoints")
        self._remove_leftovers()
        earlier = self.saved
        is_same_run = self.has_results or earlier.get("identity") == facts["identity"]
        self.saved = {
            "format_version": state.FORMAT_VERSION,
            "id": earlier["id"] if is_same_run else uuid.uuid4().hex[:16],
            "date": today.isoformat(),
            "reader": changes.READER,
            "working_folder": str(Path.cwd()),  # where the config's paths start from
            **facts,
            "config": public_dict(config),
        }
        if self.has_results:
            self.saved |= {key: earlier[key] for key in _KEPT_ON_RESUMING if key in earlier}
        write_json(self.path / RUN_FILE, self.saved)
        args_file = self.path / "args.yaml"
        is_the_input = config_file is not None and config_file.resolve() == args_file.resolve()
        if not is_the_input:
            self._write_args()

    def _write_args(self) -> None:
        text = yaml.safe_dump(self.saved["config"], sort_keys=False, allow_unicode=True)
        write_text(self.path / "args.yaml", text)

    def _remove_leftovers(self) -> None:
        """Of writes that a kill cut short."""
        for within in ("", "checkpoint_*/", "checkpoint_*/state/"):
            for leftover in list(self.path.glob(f"checkpoints/{within}.*{PARTIAL}")):
                with warning_on_failure(f"Remove {leftover} yourself: nothing needs it."):
                    remove(leftover)

    def holds(self, path: Path) -> bool:
        """Whether `path` is still the folder that this run locked. From any thread."""
        if path != self.path or self._lock is None:
            return False
        return still_names(path / _LOCK_FILE, self._locked_file) and (path / RUN_FILE).exists()

    def current(self) -> Path:
        """Where to write now. A folder that was removed, emptied or replaced is left alone."""
        if not self.holds(self.path) and not self._regain_lock():
            self._move()
        return self.path

    def _regain_lock(self) -> bool:
        """If only the lock's file was removed, as cleaners of scratch disks do."""
        try:
            is_ours = read_json(self.path / RUN_FILE).get("id") == self.saved["id"]
            return is_ours and self._take_lock(self.path)
        except (OSError, UserError):
            return False

    def _move(self) -> None:
        lost = self.path
        name = f"{lost.absolute().name}.rescued-{uuid.uuid4().hex[:6]}"
        for parent in (lost.absolute().parent, cache_root(), Path(tempfile.gettempdir())):
            try:
                (parent / name).mkdir()
                write_json(parent / name / RUN_FILE, self.saved)
                self._take_lock(parent / name)
            except OSError:
                continue
            self.path = parent / name
            log.warning(
                f"{lost} was removed or replaced during this run, which now saves to {self.path}. "
                f"To resume it, add --run_dir {self.path}"
            )
            self.note(config=self.saved["config"] | {"run_dir": str(self.path)})
            with warning_on_failure("The config is in run.json too."):
                self._write_args()
            return
        raise UserError(f"{lost} was removed during this run, and no other folder can be written.")

    def note(self, **facts: Any) -> None:
        self.saved |= facts
        with warning_on_failure(f"{RUN_FILE} is not up to date."):
            write_json(self.path / RUN_FILE, self.saved)

    def note_divergence(self, step: int) -> None:
        """Lets the next launch change what it takes to get past that step."""
        self.current()
        self.note(diverged_at=step)

    def finish(self, step: int) -> None:
        self.current()
        self.note(finished=True, last_step=step)

    def close(self) -> None:
        if self._lock:
            self._lock.close()
