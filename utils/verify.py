"""Compares our logits and loss with transformers' on the same batches. Exits 1 if they differ."""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from finetune import command
from finetune.backends.launch import on_torchruns_ranks
from finetune.errors import UserError, log, warning_on_failure
from utils._arguments import DTYPES, add_reading_flags, add_step, number

if TYPE_CHECKING:
    from torch.distributed import Store

    from finetune.inference.saved_model import SavedModel
    from model.sample import Sample


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", help="a folder or a hub id (default: the checkpoint's base)")
    add("--checkpoint", type=Path, help="a checkpoint, an adapter, or a run folder")
    add_step(parser)
    add("--baseline", help="what transformers loads instead: an export, or a copy of the model")
    add("--data", metavar="SOURCE", help="default: the run's held-out rows, or built-in text")
    add_reading_flags(parser)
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
    from finetune.inference.saved_model import SavedModel

    baseline_device = exact_device(args.baseline_device or args.device)
    runtime = start_on_device(usable_device(args.device), store)
    dtype = runtime.dtype(args.dtype)
    saved = SavedModel(args.model, args.checkpoint, args.step)
    samples = runtime.from_rank0(lambda: _samples(args, saved))
    baseline = args.baseline or runtime.from_rank0(
        lambda: verify.adapter_in_checkpoint(saved.base, saved.trained)
    )
    if baseline:
        log.info(f"The baseline is {baseline}.")
    tolerance = args.tolerance
    if tolerance is None:
        tolerance = runtime.from_rank0(lambda: verify.default_tolerance(saved, baseline, dtype))

    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        our_results = verify.run_ours(runtime, saved, samples, dtype, scratch)

        def compare() -> bool:
            reference = verify.load_reference(saved.base, saved.trained, baseline, dtype, scratch)
            reference = reference.to(baseline_device).eval()
            may_reroute = verify.may_reroute(saved, tolerance)
            processor = saved.codec.image_processor
            if not verify.logits_agree(
                reference, samples, our_results, tolerance, may_reroute, processor
            ):
                return False
            del reference
            if kept := baseline and verify.retained_update(baseline, saved):
                log.info(
                    f"The baseline has {kept.share:.1%} of what training added to the weights."
                )
                if not kept.is_all:
                    log.info("FAILED: it should have all of it. Export this checkpoint again.")
                    return False
            log.info(f"Passed, within {tolerance:g} of the logits' standard deviation.")
            return True

        passed = runtime.from_rank0(compare)
    runtime.close()
    return 0 if passed else 1


def _samples(args: argparse.Namespace, saved: "SavedModel") -> list["Sample"]:
    from finetune.inference.verify import built_in_samples, first_samples

    seq_len = max(args.seq_len, 2)
    if args.data is None:
        samples = _held_out_samples(args, saved, seq_len)
        samples = samples or built_in_samples(saved.codec, args.batches, seq_len)
    else:
        samples = first_samples(saved, args.data, args.reading, args.batches, seq_len)
    if max(sample.ids.max() for sample in samples) >= saved.base.backbone.vocab_size:
        raise UserError(
            f"The tokenizer of {saved.base.files.name} has more tokens than the model. "
            "Use the model's own."
        )
    if any(sample.ids.min() < 0 for sample in samples):
        saved.require_vision()
    return samples


def _held_out_samples(
    args: argparse.Namespace, saved: "SavedModel", seq_len: int
) -> list["Sample"]:
    """Returns samples from all through the run's validation set, where training shows best."""
    from finetune.data.sources.mapping import KEY
    from finetune.evaluation import trained_rows

    run = saved.run
    if run is None or not run.record["identity"]["evaluation data"]:
        return []
    samples = []
    with warning_on_failure("So built-in text is used."), trained_rows.in_working_folder(run):
        parts = trained_rows.data_of(run, saved.codec, dict(args.reading).get(KEY)).evaluation
        rows = [(part.cache, row) for part in parts for row in part.rows]
        for entry, row in rows[:: max(len(rows) // args.batches, 1)][: args.batches]:
            sample = entry.sample(row)
            if sample.ids[seq_len - 1 :].min(initial=0) >= 0:  # an image is never cut
                sample = sample.prefix(seq_len)
            if sample.loss_mask.any():
                samples.append(sample)
        log.info(f"On {len(samples)} of the {len(rows):,} samples that {run.folder} held out.")
    return samples


if __name__ == "__main__":
    command.run(main)
