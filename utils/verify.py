"""Compares our logits and loss with transformers' on the same batches. Exits 1 if they differ."""

import argparse
from pathlib import Path

from finetune import command
from finetune.errors import UserError, log
from utils._arguments import DTYPES, number


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a folder or a hub id (default: the checkpoint's base)")
    parser.add_argument(
        "--checkpoint", type=Path, help="a checkpoint, an adapter, or a run folder for its newest"
    )
    parser.add_argument(
        "--baseline",
        help="what transformers loads instead: an export, or another copy of the model",
    )
    parser.add_argument("--data", help="a data file (default: built-in text)")
    parser.add_argument(
        "--columns", nargs="*", default=[], metavar="FIELD=NAME", help="as data.columns"
    )
    parser.add_argument("--batches", type=number(int), default=10)
    parser.add_argument("--seq_len", type=number(int), default=2048)
    parser.add_argument("--dtype", choices=DTYPES, default="float32")
    parser.add_argument("--device", default="auto", help="for our model")
    parser.add_argument("--baseline_device", help="for transformers' (default: the same)")
    parser.add_argument(
        "--tolerance", type=number(float), help="mean error, as a share of the logits' deviation"
    )
    args = parser.parse_args(arguments)

    import torch

    from finetune.inference import verify
    from finetune.inference.generator import device_named
    from finetune.tokenizer.opening import open_codec
    from finetune.weights.trained import open_model

    devices = device_named(args.device), device_named(args.baseline_device or args.device)
    base, trained = open_model(args.model, args.checkpoint)
    codec = open_codec(base.files, trained.recipe.chat_template if trained else None)
    columns = dict(pair.partition("=")[::2] for pair in args.columns)
    samples = verify.batches(codec, args.data, columns, args.batches, max(args.seq_len, 2))
    if max(tokens.max() for tokens, _ in samples) >= base.args.vocab_size:
        raise UserError(
            f"The tokenizer of {base.files.name} has more tokens than the model. Use the model's own."
        )
    dtype = getattr(torch, args.dtype)
    tolerance = args.tolerance or verify.tolerance(base, trained, args.baseline, dtype)
    failures = 0
    for count, d in enumerate(
        verify.compare(base, trained, args.baseline, samples, devices, dtype), 1
    ):
        failures += not d.within(tolerance)
        log.info(
            f"batch {count:2}: {d.tokens:5} tokens  logit error largest {d.largest:.2e} mean {d.mean:.2e}  "
            f"loss error {d.loss:.2e}  {'ok' if d.within(tolerance) else 'DIFFERENT'}"
        )
    verdict = (
        f"FAILED: {failures} of {len(samples)} batches differ by more than"
        if failures
        else "Passed, within"
    )
    log.info(f"{verdict} {tolerance:g} of the logits' standard deviation.")
    return int(failures > 0)


if __name__ == "__main__":
    command.run(main)
