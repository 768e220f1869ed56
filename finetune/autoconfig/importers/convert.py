"""Converts another trainer's config file, and says in the result what became of each key."""

import shlex
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from finetune.autoconfig.draft import Draft, require_new_config, write_new_config
from finetune.autoconfig.importers import axolotl, grpo, hf_trainer, llama_factory, torchtune, trl
from finetune.autoconfig.importers.conversion import (
    Conversion,
    Keys,
    Note,
    Outcome,
    key_name,
    note_unread_keys,
    shown,
)
from finetune.autoconfig.importers.torchtune import COMPONENT, Interpolation
from finetune.config.flags import Flags
from finetune.config.parsing import config_with, overridden, read_keys
from finetune.config.schema import UNSUPPORTED_KEY
from finetune.errors import MissingFile, UserError, log

_WIDTH = 100
# Each trainer's importer, and the tables of the keys that the importer does not read.
_IMPORTERS = {
    "Axolotl": (axolotl.convert, [axolotl.KNOWN, grpo.known("trl."), hf_trainer.KNOWN]),
    "LLaMA-Factory": (llama_factory.convert, [llama_factory.KNOWN, hf_trainer.KNOWN]),
    "torchtune": (torchtune.convert, [torchtune.KNOWN]),
    "TRL": (trl.convert, [trl.KNOWN, grpo.known(), hf_trainer.KNOWN]),
}


@dataclass(frozen=True)
class Converted:
    """The new config's path, and the original's keys that need a look, each with its reason."""

    path: Path
    unsupported: dict[str, str]
    differences: dict[str, str]


def convert(original: Path, out: Path, flags: Flags, devices: int | None) -> Converted:
    """Writes our config to `out`. The global batch size is the original's on `devices` GPUs."""
    require_new_config(out)
    if not original.is_file():
        raise MissingFile(
            f"--from: {original} is not a file. Give the other trainer's YAML config."
        )
    values = read_keys(original)
    try:
        conversion = _converted(original, values, flags, devices)
    except UserError as error:
        raise UserError(f"{original}: {error}") from None
    draft = conversion.draft
    config_with(overridden({}, list(draft.chosen.items())), flags, f"{original}, once converted")

    text = _header(conversion, shown(original.name))
    text += draft.as_yaml() + _footer(conversion)
    write_new_config(out, text)
    result = Converted(
        out,
        unsupported=_reasons(conversion, Outcome.UNSUPPORTED),
        differences=_reasons(conversion, Outcome.DIFFERS),
    )
    _log_next_steps(result, conversion, devices_are_given=devices is not None)
    return result


def _trainer_of(values: Any) -> str:
    keys = Keys(values if isinstance(values, dict) else {})
    model = keys.raw("model").value
    if isinstance(model, dict) and COMPONENT in model:
        return "torchtune"
    if keys.has("base_model"):
        return "Axolotl"
    if keys.has("model_id_or_path"):
        raise UserError("it needs no conversion. Give it to `finetune train`.")
    if isinstance(model, str) and keys.has("train_dataset", "peft_config", "model_class"):
        raise UserError(
            "this is LLaMA-Factory's v1 layout, which is not converted. Give a config in its "
            "usual layout (with model_name_or_path), or start from `finetune init --model MODEL "
            "--data FILE` and copy the rank, the rate and the batch."
        )
    is_llama_factory = keys.has("stage", "finetuning_type", "template", "cutoff_len", "dataset")
    if is_llama_factory and keys.has("model_name_or_path"):
        return "LLaMA-Factory"
    if not is_llama_factory and keys.has("model_name_or_path", "dataset_name", "use_peft"):
        return "TRL"
    raise UserError(
        "this is no training config of Axolotl (which has base_model), torchtune "
        "(model._component_), TRL or LLaMA-Factory (model_name_or_path). Give one of those."
    )


def _converted(file: Path, values: Any, flags: Flags, devices: int | None) -> Conversion:
    trainer = _trainer_of(values)
    convert_keys, known = _IMPORTERS[trainer]
    conversion = Conversion(trainer, file, Draft(flags), devices)
    references = Interpolation(values)
    if trainer == "torchtune":
        values = references.filled(values)
    convert_keys(conversion, Keys(values))
    for path in sorted(references.referred_to - conversion.notes.keys()):
        if len(path) == 1:
            conversion.note(path, Note(Outcome.NO_EFFECT, "only filled in where it is referred to"))
    note_unread_keys(conversion, values.items(), known, parent=())
    for path, note in list(conversion.notes.items()):
        calls_a_resolver = any(key[: len(path)] == path for key in references.unresolved)
        if calls_a_resolver and note.outcome != Outcome.NO_EFFECT:
            reason = "its ${...} resolver is not run, so write the value out"
            conversion.note(path, Note(Outcome.UNSUPPORTED, reason))
    return conversion


def _log_next_steps(result: Converted, conversion: Conversion, devices_are_given: bool) -> None:
    if not devices_are_given:
        log.info(
            f"The batch is the original's on --devices {conversion.devices}. "
            "If it ran on more, convert it again with that number."
        )
    for keys, reason in _grouped(result.differences).items():
        log.warning(f"Differs: {keys}: {reason}.")
    for keys, reason in _grouped(result.unsupported).items():
        log.warning(f"UNSUPPORTED: {keys}: {reason}.")
    if result.unsupported:
        log.warning(f"{result.path} won't train until you delete the list at its top.")
        return
    on_devices = f" --devices {conversion.devices}" if conversion.devices != 1 else ""
    log.info(f"To train: finetune train {shlex.quote(str(result.path))}{on_devices}")


def _reasons(conversion: Conversion, outcome: Outcome) -> dict[str, str]:
    """Returns the reason for each key of the original that has this outcome."""
    notes = conversion.notes.items()
    return {key_name(path): note.reason for path, note in notes if note.outcome == outcome}


def _grouped(by_key: dict[str, str]) -> dict[str, str]:
    """Merges the keys that have the same reason into one comma-separated key."""
    names: dict[str, list[str]] = {}
    for key, reason in by_key.items():
        names.setdefault(reason, []).append(key)
    return {", ".join(keys): reason for reason, keys in names.items()}


def _comment(text: str, first: str = "# ", later: str = "# ") -> list[str]:
    return textwrap.wrap(
        text,
        _WIDTH,
        initial_indent=first,
        subsequent_indent=later,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _comment_list(title: str, by_key: dict[str, str]) -> list[str]:
    if not by_key:
        return []
    lines = ["", f"# {title}"]
    for keys, reason in _grouped(by_key).items():
        lines += _comment(f"{keys}: {reason}", first="# - ", later="#   ")
    return lines


def _header(conversion: Conversion, file_name: str) -> str:
    lines = _comment(
        f"Converted from {conversion.trainer}'s {file_name}, "
        f"with the effective batch that it has on --devices {conversion.devices}."
    )
    if unsupported := _reasons(conversion, Outcome.UNSUPPORTED):
        lines += [
            "",
            "# UNSUPPORTED. Without these, the run learns something other than the original would.",
            "# It does not start until you delete this list.",
            yaml.safe_dump(
                {UNSUPPORTED_KEY: unsupported}, sort_keys=False, allow_unicode=True, width=_WIDTH
            ).rstrip(),
        ]
    lines += _comment_list("These differ here:", _reasons(conversion, Outcome.DIFFERS))
    return "\n".join(lines) + "\n\n"


def _footer(conversion: Conversion) -> str:
    lines = _comment_list("These have no effect here:", _reasons(conversion, Outcome.NO_EFFECT))
    lines += ["", *_comment("Converted: " + ", ".join(_reasons(conversion, Outcome.CONVERTED)))]
    return "\n".join(lines) + "\n"
