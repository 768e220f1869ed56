"""Writes a checkpoint as a PEFT adapter or as a merged model, and may upload it.

With --model alone, converts a base model.
"""

import argparse
from pathlib import Path

from finetune import command
from finetune.export import FORMATS, GGUF_TYPES, export_to
from utils._arguments import add_step


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--checkpoint", type=Path, help="a checkpoint, an adapter, or a run folder")
    add("--model", help="the base model (default: the one that the checkpoint records)")
    add("--format", required=True, choices=FORMATS)
    add("--out", type=Path, help="a new folder, or for gguf a new file; optional with --push")
    add(
        "--dtype",
        type=str.lower,
        choices=GGUF_TYPES,
        metavar="TYPE",
        help="bfloat16, float16 or float32 (default: the base's). For gguf and ollama also q8_0, "
        "q4_k_m and llama.cpp's other types (default: f16)",
    )
    add("--push", metavar="OWNER/NAME", help="upload it to this repository on the Hugging Face hub")
    add("--public", action="store_true", help="with --push: for all to see (default: private)")
    add_step(parser)
    args = parser.parse_args(arguments)
    if args.out is None and args.push is None:
        parser.error("the following arguments are required: --out, or --push")
    export_to(
        args.out,
        args.format,
        args.model,
        args.checkpoint,
        args.step,
        args.dtype,
        push=args.push,
        public=args.public,
    )


if __name__ == "__main__":
    command.run(main)
