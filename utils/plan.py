"""Estimates memory on each device, and says whether a run fits. Downloads no weights."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from finetune import command
from finetune.config.parsing import load_config
from finetune.config.schema import Config
from finetune.errors import UserError, log
from utils._arguments import number

if TYPE_CHECKING:
    from finetune.hub import ModelFiles

_QUICK_DATA_BYTES = 20 * 10**6


def _describe_data(config: Config, files: "ModelFiles", packs_per_step: int) -> None:
    from finetune.data.dataset import Dataset
    from finetune.data.sources import sources_of
    from finetune.data.statistics import statistics
    from finetune.tokenizer.opening import open_codec, read_template

    try:
        if (
            sum(file.stat().st_size for s in sources_of(config.data) for file in s.files)
            > _QUICK_DATA_BYTES
        ):
            raise UserError("The data is large; utils.validate_data tokenizes it and counts them.")
        codec = open_codec(
            files, read_template(config.chat_template) if config.chat_template else None
        )
        stats = statistics(Dataset.prepare(config, codec), packs_per_step)
    except UserError as error:
        log.info(f"Steps and epochs are not counted. {error}")
        return
    epochs = ", ".join(
        f"{row['epochs']:.3g} epochs of {row['source']}"
        for row in stats["sources"]
        if "epochs" in row
    )
    log.info(f"{stats['steps']:,} steps: {epochs}")


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Config keys can be overridden.", allow_abbrev=False
    )
    parser.add_argument("config", type=Path)
    parser.add_argument(
        "--devices",
        type=number(int),
        help="how many ranks (default: this machine's GPUs, or the fewest)",
    )
    parser.add_argument(
        "--memory",
        type=number(float),
        metavar="GIB",
        help="of each device (default: this machine's)",
    )
    args, overrides = parser.parse_known_args(arguments)
    config = load_config(args.config, overrides)

    import torch

    from finetune.backends import detection as devices
    from finetune.parallel.layout import Layout
    from finetune.planning.memory import GIB, advice, best_layout, make_plan
    from finetune.training.preflight import blueprint_for
    from finetune.weights.base import BaseModel

    # Someone who names a memory size is asking about an accelerator, even from a laptop.
    device = (
        "cuda"
        if config.device == "auto" and args.memory and devices.detect("auto") == "cpu"
        else devices.detect(config.device)
    )
    layout = Layout.of(config, args.devices or torch.cuda.device_count() or None)
    capacity = args.memory * GIB if args.memory else devices.typical_capacity(device, layout.world)
    dtype = config.dtype if config.dtype != "auto" else "float32" if device == "cpu" else "bfloat16"
    base = BaseModel.open(config.model_id_or_path)
    layout.check(config, base.args, device)
    plan = make_plan(
        config, blueprint_for(config, base, getattr(torch, dtype)), layout, device, capacity
    )
    trainable, total = plan.blueprint.counts()
    log.info(f"{base.files.name}: {trainable:,} trainable of {total:,} parameters")
    log.info(
        f"{layout.world} x {device} in {dtype}, {layout}; {plan.recomputed_blocks} blocks recomputed\n"
    )
    for part, size in {**plan.parts, "total on each device": plan.total}.items():
        log.info(f"  {part:38}{size / GIB:8.2f} GiB")
    log.info(
        f"\nA step takes up to {layout.data * config.num_microbatches * config.pack_size:,} tokens."
    )
    _describe_data(config, base.files, layout.data * config.num_microbatches)
    if layout.world > 1 and (best := best_layout(config, plan, capacity)):
        log.info(
            f"Recommended layout: {best.layout} ({best.total / GIB:.1f} GiB, {best.layout.data} data-parallel ranks)"
        )
    fits = plan.fits(capacity)
    log.info(
        f"It fits in {capacity / GIB:.3g} GiB."
        if fits
        else f"It does not fit in {capacity / GIB:.3g} GiB. {advice(config, plan, capacity)}"
    )
    return int(not fits)


if __name__ == "__main__":
    command.run(main)
