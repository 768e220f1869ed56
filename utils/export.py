"""Writes a checkpoint as a PEFT adapter or as a merged model.

With --model alone, converts a base model.
"""

import argparse
from pathlib import Path

from finetune import command
from finetune.errors import UserError, log
from finetune.files import require_new

# Each spelling that --dtype takes, with GGUF's.
_GGUF_TYPES = {
    "f16": "f16",
    "bf16": "bf16",
    "q8_0": "q8_0",
    "f32": "f32",
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "f32",
}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--checkpoint", type=Path, help="a checkpoint, an adapter, or a run folder for its newest"
    )
    parser.add_argument(
        "--model", help="the base model (default: the one that the checkpoint records)"
    )
    parser.add_argument("--format", required=True, choices=("peft", "hf", "mistral", "gguf"))
    parser.add_argument(
        "--out", type=Path, required=True, help="a new folder, or for gguf a new file"
    )
    parser.add_argument(
        "--dtype",
        choices=_GGUF_TYPES,
        help="default: the base's, or f16 for gguf; q8_0 is for gguf",
    )
    args = parser.parse_args(arguments)
    require_new(args.out, "--out")
    if args.dtype == "q8_0" and args.format != "gguf":
        raise UserError("--dtype q8_0 needs --format gguf.")
    if args.format == "gguf" and args.out.is_dir():
        raise UserError(
            f"--out: {args.out} is a folder. Name a file, such as {args.out / 'model.gguf'}."
        )

    import torch

    from finetune.weights.export import export
    from finetune.weights.trained import open_model

    base, trained = open_model(args.model, args.checkpoint)
    if args.dtype is None:
        export(base, trained, args.format, args.out)
    else:
        gguf_type = _GGUF_TYPES[args.dtype]
        dtypes = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}
        dtype = dtypes.get(gguf_type)  # PyTorch has no q8_0
        export(base, trained, args.format, args.out, dtype=dtype, gguf_type=gguf_type)
    log.info(f"Wrote {args.out}")


if __name__ == "__main__":
    command.run(main)
