"""Scores the model from before a vocabulary extension, which is the one that a run must beat."""

import gc
import math
from dataclasses import replace

import numpy as np

from finetune.backends.runtime import Runtime
from finetune.errors import log, warning_on_failure
from finetune.evidence.paired import BITS
from finetune.inference.bits import bits_per_byte, target_bytes
from finetune.inference.losses import losses_of
from finetune.inference.original import NOT_COMPARED, Original
from finetune.inference.saved_model import SavedModel, load_engine
from finetune.training.job import Job, RunFiles
from finetune.weights import lineage


def _open_original(job: Job, files: RunFiles, runtime: Runtime) -> Original | None:
    stage = lineage.before_extension(files.base)
    is_scored = files.folder.saved.get("original", {}).get("bits_per_byte")
    if stage is None or is_scored or not job.data.evaluation:
        return None
    files.folder.note(original={"name": stage["model"]})
    if not runtime.backend.static_shapes:  # or it would compile graphs of its own
        with warning_on_failure(NOT_COMPARED):
            return Original(stage, files.base, job.data.config.quantize)
    return None


def score_original(job: Job, files: RunFiles | None, runtime: Runtime) -> None:
    """Every rank calls it, before the run's own model is loaded. run.json gets the result."""
    original = _open_original(job, files, runtime) if files else None
    parts = job.data.evaluation
    in_pieces = [pieces for part in parts for pieces in original.samples(part)] if original else []
    samples = [piece for pieces in in_pieces for piece in pieces]
    longest = runtime.from_rank0(lambda: max((len(ids) for ids, _ in samples), default=0))
    if not longest:
        return
    saved = original.saved if original else SavedModel(None, None)
    dtype = job.plan.blueprint.dtype
    engine = load_engine(runtime, saved, dtype, longest_pass=longest, for_many=True)
    losses = losses_of(engine, samples)
    del engine
    gc.collect()  # an engine's modules refer to each other
    runtime.free_cache()
    if not (original and files):
        return

    owners = [number for number, pieces in enumerate(in_pieces) for _ in pieces]
    stops = np.cumsum([len(part.rows) for part in parts])
    sizes = [target_bytes(original.saved.codec, sample) for sample in samples]
    sums_by_part, sizes_by_part = (
        np.split(np.bincount(owners, values, stops[-1]), stops[:-1]) for values in (losses, sizes)
    )
    bits = bits_per_byte(float(losses.sum()), sum(sizes))
    by_source = {
        part.source.name: bits_per_byte(float(sums.sum()), int(own.sum()))
        for part, sums, own in zip(parts, sums_by_part, sizes_by_part, strict=True)
    }
    files.folder.note(
        original={"name": original.name, "bits_per_byte": bits, "by_source": by_source}
    )
    if bits:
        log.info(f"To beat: {original.name}, from before the extension, at {bits:.4f} bits a byte")
        in_bits = [sums / math.log(2) for sums in sums_by_part]
        measurements = files.held_out.measurements(BITS, in_bits, sizes_by_part)
        files.held_out.original = [replace(own, baseline=original.name) for own in measurements]
