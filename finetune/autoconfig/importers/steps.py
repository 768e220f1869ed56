"""Converts the batch size, the sequence length, the length of the run and its intervals."""

import math
from typing import Any

from finetune.autoconfig.importers.conversion import Conversion, Keys, Setting
from finetune.autoconfig.importers.datasets import EVALUATION
from finetune.errors import UserError

_FALLBACK_SEQ_LEN = 4096  # tokens


def data_ranks(
    conversion: Conversion, axes: dict[str, Setting[int]], replicas: list[Setting[int]]
) -> int:
    """Converts the model-parallel `axes`, and returns the number of data-parallel ranks."""
    split = math.prod(size.value for size in axes.values())
    if conversion.devices is None:
        conversion.devices = split * math.prod(max(size.value, 1) for size in replicas)
    if conversion.devices % split:
        names = " x ".join(size.name for size in axes.values() if size.is_given)
        raise UserError(f"--devices should be a multiple of {names}, which is {split}.")
    for axis, size in axes.items():
        conversion.copy_if_given(f"parallel.{axis}", size)
    conversion.used(*replicas)
    return conversion.devices // split


def put_batch(
    conversion: Conversion,
    per_device: Setting[int],
    accumulation: Setting[int],
    ranks: int,
    packing: Setting[bool],
) -> None:
    """Sets the global batch size from the micro-batch size, gradient accumulation and ranks."""
    if packing.value:
        conversion.copy("batch_size", per_device)
        conversion.copy("num_microbatches", accumulation)
        conversion.differs(
            packing,
            f"a step has the same room for tokens if you train with --devices {conversion.devices}."
            " Samples are packed whole and apart, so the number of steps may differ",
        )
        return
    records = per_device.value * accumulation.value * ranks
    reason = f"{per_device.value} on a device x {accumulation.value} accumulated x {ranks} devices"
    if ranks == 1:
        reason = reason.removesuffix("s")
    conversion.put("records_per_step", records, per_device, accumulation, packing, reason=reason)


def put_length_limit(conversion: Conversion, limit: Setting[int]) -> None:
    conversion.copy("seq_len", limit)
    conversion.put("data.too_long", "truncate", reason="the original cuts longer samples")
    if conversion.value("data.columns.text"):
        conversion.differs(limit, "a longer text is split, and all of its pieces are trained")


def put_unlimited_length(conversion: Conversion, limit: Setting[Any]) -> None:
    """Converts a config with no length limit, so that no sample is cut here either."""
    if conversion.draft.is_given("seq_len"):
        return
    if not conversion.value("data.columns.text") and conversion.value("records_per_step"):
        conversion.no_effect(limit, "an unset seq_len holds the longest conversation")
        conversion.put("data.too_long", "stop", reason="the original has no limit")
        return
    conversion.put("seq_len", _FALLBACK_SEQ_LEN, reason="the original has no limit")
    conversion.put("data.too_long", "stop", reason="so that nothing is cut")
    conversion.differs(limit, "there is a limit here; raise seq_len if a record is longer")


def steps_in_an_epoch(conversion: Conversion) -> int | None:
    size = conversion.value("records_per_step")
    if conversion.records and isinstance(size, int) and size > 0:
        return math.ceil(conversion.records / size)
    return None


def total_steps(conversion: Conversion) -> int | None:
    steps = conversion.value("max_steps")
    if isinstance(steps, int):
        return steps
    epochs = conversion.value("num_epochs")
    in_an_epoch = steps_in_an_epoch(conversion)
    if isinstance(epochs, int) and in_an_epoch:
        return epochs * in_an_epoch
    return None


def put_length(conversion: Conversion, epochs: Setting[float], steps: Setting[int]) -> None:
    """Sets the length of the run, as max_steps or as num_epochs."""
    if conversion.draft.is_given("max_steps", "num_epochs"):
        conversion.no_effect(epochs, "your flag sets the length")
        conversion.no_effect(steps, "your flag sets the length")
        return
    if steps.value > 0:
        conversion.copy("max_steps", steps)
        conversion.no_effect(epochs, f"{steps.name} takes its place")
        return
    conversion.no_effect(steps, "turned off")
    if epochs.value % 1 == 0:
        conversion.put("num_epochs", int(epochs.value), epochs)
    elif in_an_epoch := steps_in_an_epoch(conversion):
        conversion.put("max_steps", math.ceil(epochs.value * in_an_epoch), epochs)
    else:
        conversion.put("num_epochs", math.ceil(epochs.value), epochs)
        conversion.unsupported(epochs, "epochs are whole here", unless="max_steps")


def evaluates(conversion: Conversion) -> bool:
    has_data = conversion.value(EVALUATION) or conversion.value("data.eval_fraction")
    return bool(has_data) and conversion.value("no_eval") is not True


def put_interval(
    conversion: Conversion, key: str, steps: float | None, *origins: Setting[Any]
) -> None:
    """Sets `key` to `steps`, which is a share of the run if below 1, and None if unknown."""
    if key == "eval_freq" and not evaluates(conversion):
        for origin in origins:
            conversion.no_effect(origin, "there is no evaluation data")
        return
    if steps and steps < 1:
        total = total_steps(conversion)
        steps = math.ceil(total * steps) if total else None
    if steps is not None:
        conversion.put(key, int(steps), *origins)
        return
    for origin in origins:
        conversion.no_effect(origin, f"the steps can't be counted yet; set {key}")


def put_early_stopping(conversion: Conversion, keys: Keys, name: str) -> None:
    patience = keys.integer(name)
    if not patience.value:
        conversion.no_effect(patience, "turned off")
    elif conversion.value("eval_freq"):
        conversion.copy("early_stopping", patience)
    else:
        reason = "it needs evaluations every so many steps: set eval_freq and early_stopping"
        conversion.unsupported(patience, reason)
