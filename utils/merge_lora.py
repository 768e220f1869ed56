"""Merges a LoRA adapter into its base model, on the CPU, a tensor at a time."""

import argparse
from pathlib import Path

from finetune import command
from finetune.errors import log
from finetune.io.files import require_new
from utils._arguments import add_step, number


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--initial_model_ckpt", required=True, help="the base: a weights file, a folder or a hub id"
    )
    add("--lora_ckpt", type=Path, required=True, help="an adapter, a checkpoint or a run folder")
    add("--dump_ckpt", type=Path, required=True, help="a new .safetensors file, or a new folder")
    add("--scaling", type=number(float), help="default: the one that the checkpoint records")
    add_step(parser)
    args = parser.parse_args(arguments)
    require_new(args.dump_ckpt, "--dump_ckpt")

    from finetune.checkpoint.locating import checkpoint_at
    from finetune.export.merge_lora import merge_files

    adapter = checkpoint_at(args.lora_ckpt, args.step)
    scaling = merge_files(args.initial_model_ckpt, adapter, args.dump_ckpt, args.scaling)
    with_scaling = f", with a scaling of {scaling:g}" if scaling else ""
    log.info(f"Wrote {args.dump_ckpt}{with_scaling}")


if __name__ == "__main__":
    command.run(main)
