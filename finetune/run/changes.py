"""The settings that a run must keep in order to resume, and the refusal when they differ."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from finetune.checkpoint.format import RunRecord
from finetune.checkpoint.locating import STEPS_KEY
from finetune.config.schema import Config
from finetune.config.sections import DataConfig
from finetune.data.dataset import EXTENDED_KEY
from finetune.errors import DifferentRun, log

# Raise it in a release that tokenizes some files differently. A run that lacks it has 1.
READER = 3
_LENGTH = (STEPS_KEY, "num_epochs", EXTENDED_KEY)
_DATA = ("training data", "evaluation data")


def settings_that_matter(config: Config, steps: int, packs_per_step: int) -> dict[str, Any]:
    """Returns the settings that change what is learned, unlike layout, precision or logging.

    List a new key even where it has its default, which is what earlier runs are taken to have.
    """
    settings: dict[str, Any] = {
        "seq_len": config.seq_len,
        "records_per_step": config.records_per_step,
        "seed": config.seed,
        "init_from": config.init_from,
        "init_from_step": config.init_from_step or "last",
        "quantize": config.quantize,
        "tokenizer": config.tokenizer,
        "chat_template_kwargs": config.chat_template_kwargs,
        "processor_kwargs": config.processor_kwargs,
        STEPS_KEY: steps,
        "num_epochs": config.num_epochs,
        "max_norm": str(config.max_norm),  # JSON has no infinity
        "lora.enable": config.lora.enable,
        "router_aux_loss_coef": config.router_aux_loss_coef or 0.0,
        **config.objective_settings,
        "optim.lr": config.optim.lr,
        "optim.weight_decay": config.optim.weight_decay,
        "optim.embedding_lr": config.optim.embedding_lr,
        "optim.embedding_weight_decay": config.optim.embedding_weight_decay,
        "optim.pct_start": config.optim.pct_start,
        "optim.schedule": config.optim.schedule,
        "optim.beta1": config.optim.beta1,
        "optim.beta2": config.optim.beta2,
        "optim.epsilon": config.optim.epsilon,
        "optim.warmup_steps": config.optim.warmup_steps,
        "optim.min_lr_ratio": config.optim.min_lr_ratio,
    }
    if config.objective.has_tools:  # a first observation may show that it must rise
        del settings["seq_len"]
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
            "lora.vision": lora.vision,
            "lora.targets": list(config.lora.projections),
            "lora.train_embeddings": config.lora.train_embeddings or False,
        }
    return settings


@dataclass(frozen=True)
class Change:
    key: str
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"\n  {self.key} was {self.old}, and is now {self.new}"


def check(
    run_dir: Path,
    record: RunRecord,
    identity: dict[str, Any],
    newest_step: int,
    base_changes: list[str],
) -> None:
    """Raises unless the run may resume. A setting that its record lacks counts as the default."""
    default = Config(model_id_or_path="any", run_dir="any", data=DataConfig(data="any"))
    stored = settings_that_matter(default, steps=1, packs_per_step=1)
    stored |= {"objective": "sft", "step source": "data"} | record.get("identity", {})
    if "base" in record:  # that replaces the digest, and allows for harmless edits
        stored.pop("model config", None)
    changes = _differences(stored, identity)
    if newest_step and _is_longer(stored, identity):
        changes = [change for change in changes if change.key not in _LENGTH]
    if not changes and not base_changes:
        return
    refused = changes
    if is_stuck(record, newest_step):
        refused = [change for change in changes if not _is_remedy(change, identity, newest_step)]
    if not refused and not base_changes:
        step = record["diverged_at"]
        log.warning(f"Since step {step} diverged, the run resumes with changes:{_list(changes)}")
        return
    remedy = "Undo that to resume it, or choose a new run_dir."
    holder = str(run_dir)
    if record.get("config", {}).get("mirror"):
        holder += ", or its mirror,"
        remedy = "Undo that to resume it, or choose a new run_dir and a new mirror."
    if newest_step and all(change.key in _LENGTH for change in refused) and not base_changes:
        remedy += " To extend it, raise the key that it began with."
    reads_differently = any(change.key in _DATA for change in refused) and not base_changes
    if record.get("reader", 1) < READER and reads_differently:
        remedy += _advice_for_an_earlier_reader(run_dir)
    listed = _list(refused) + "".join(f"\n  {change}" for change in base_changes)
    raise DifferentRun(f"{holder} holds a different run:{listed}\n{remedy}")


def is_stuck(record: RunRecord, newest_step: int) -> bool:
    return newest_step < record.get("diverged_at", 0) and not record.get("finished")


def _is_longer(old: dict[str, Any], new: dict[str, Any]) -> bool:
    """Says whether the run's own length key rose. max_steps and num_epochs shuffle differently."""
    if STEPS_KEY not in new or bool(old["num_epochs"]) != bool(new["num_epochs"]):
        return False
    key = "num_epochs" if new["num_epochs"] else STEPS_KEY
    return new[key] > old[key]


def _differences(old: dict[str, Any], new: dict[str, Any]) -> list[Change]:
    """Returns the changed keys. One that the old identity did not record can't be compared."""
    old, new = json.loads(json.dumps([old, new]))  # which makes lists of tuples, as storing does
    return [Change(key, old[key], new[key]) for key in new if key in old and old[key] != new[key]]


def _list(changes: list[Change]) -> str:
    return "".join(map(str, changes))


def _is_remedy(change: Change, identity: dict[str, Any], newest_step: int) -> bool:
    if change.key == STEPS_KEY:  # with num_epochs, fixing the data may change their number
        return bool(identity["num_epochs"]) and change.new >= newest_step
    return change.key in (*_DATA, "max_norm") or change.key.startswith("optim.")


def _advice_for_an_earlier_reader(run_dir: Path) -> str:
    run = shlex.quote(str(run_dir))
    out = shlex.quote(str(run_dir / "merged"))
    return (
        "\nIf you changed nothing: an earlier release of shardtune began this run, and this one "
        "reads some files into other tokens, as `finetune validate-data --show 3` shows. "
        "Finish the run with that release, or keep what it has learned:\n"
        f"  finetune export --checkpoint {run} --format hf --out {out}\n"
        f"and train on from there, with --model_id_or_path {out} and a new run_dir."
    )
