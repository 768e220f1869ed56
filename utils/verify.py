"""Compares our logits and loss with transformers' on the same batches. Exits 1 if they differ."""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from finetune import command
from finetune.backends.launch import on_torchruns_ranks
from finetune.errors import UserError, log
from utils._arguments import DTYPES, number

if TYPE_CHECKING:
    from torch.distributed import Store

    from finetune.inference.saved_model import SavedModel
    from model.batch import Sample


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", help="a folder or a hub id (default: the checkpoint's base)")
    add("--checkpoint", type=Path, help="a checkpoint, an adapter, or a run folder for its newest")
    add("--baseline", help="what transformers loads instead: an export, or a copy of the model")
    add("--data", help="a data file (default: built-in text)")
    add("--columns", nargs="*", default=[], metavar="FIELD=NAME", help="as data.columns")
    add("--batches", type=number(int), default=10)
    add("--seq_len", type=number(int), default=2048)
    add("--dtype", choices=DTYPES, default="float32")
    add("--device", default="auto", help="for our model")
    add("--baseline_device", help="for transformers' (default: the same)")
    add("--tolerance", type=number(float), help="mean error, as a share of the logits' deviation")
    return parser.parse_args(arguments)


def main(arguments: list[str] | None = None) -> int:
    return on_torchruns_ranks(partial(_verify, _parse(arguments)))


def _verify(args: argparse.Namespace, store: "Store | None") -> int:
    from finetune.backends.detection import exact_device, start_on_device, usable_device
    from finetune.inference import verify
    from finetune.inference.reference import load_reference
    from finetune.inference.saved_model import SavedModel

    their_place = exact_device(args.baseline_device or args.device)
    runtime = start_on_device(usable_device(args.device), store)
    dtype = runtime.dtype(args.dtype)
    saved = SavedModel(args.model, args.checkpoint)
    samples = runtime.from_rank0(lambda: _samples(args, saved))
    tolerance = args.tolerance
    if tolerance is None:
        tolerance = runtime.from_rank0(
            lambda: verify.default_tolerance(saved, args.baseline, dtype)
        )

    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        our_results = verify.run_ours(runtime, saved, samples, dtype, scratch)

        def compare() -> bool:
            reference = load_reference(saved.base, saved.trained, args.baseline, dtype, scratch)
            return _report(reference.to(their_place).eval(), samples, our_results, tolerance)

        passed = runtime.from_rank0(compare)
    runtime.close()
    return 0 if passed else 1


def _samples(args: argparse.Namespace, saved: "SavedModel") -> list["Sample"]:
    from finetune.inference.verify_samples import built_in_samples, first_samples

    seq_len = max(args.seq_len, 2)
    if args.data is None:
        samples = built_in_samples(saved.codec, args.batches, seq_len)
    else:
        columns = {}
        for pair in args.columns:
            field, _, name = pair.partition("=")
            columns[field] = name
        samples = first_samples(saved.codec, args.data, columns, args.batches, seq_len)
    if max(tokens.max() for tokens, _ in samples) >= saved.base.backbone.vocab_size:
        raise UserError(
            f"The tokenizer of {saved.base.files.name} has more tokens than the model. "
            "Use the model's own."
        )
    return samples


def _report(
    reference: Any, samples: list["Sample"], our_results: list[Path], tolerance: float
) -> bool:
    """Prints each sample's errors. Returns whether all are within the tolerance."""
    from finetune.inference.verify import difference

    failures = 0
    for count, (sample, ours) in enumerate(zip(samples, our_results, strict=True), 1):
        error = difference(reference, sample, ours)
        verdict = "ok"
        if not error.within(tolerance):
            verdict = "DIFFERENT"
            failures += 1
        log.info(
            f"batch {count:2}: {error.tokens:5} tokens  logit error largest {error.largest:.2e} "
            f"mean {error.mean:.2e}  loss error {error.loss:.2e}  {verdict}"
        )
    bound = f"{tolerance:g} of the logits' standard deviation"
    if failures:
        log.info(f"FAILED: {failures} of {len(samples)} batches differ by more than {bound}.")
    else:
        log.info(f"Passed, within {bound}.")
    return failures == 0


if __name__ == "__main__":
    command.run(main)
