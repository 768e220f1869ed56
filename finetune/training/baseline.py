"""Scores the model from before a vocabulary extension, which is the one that a run must beat."""

import gc
from typing import Any

import numpy as np

from finetune.backends.runtime import Runtime
from finetune.errors import log, warning_on_failure
from finetune.inference.bits import bits_per_byte, target_bytes
from finetune.inference.losses import losses_of
from finetune.inference.original import NOT_COMPARED, Original
from finetune.inference.saved_model import SavedModel, load_engine
from finetune.training.job import Job, RunFiles
from finetune.weights import lineage
from model.batch import Sample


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


def _held_out_samples(job: Job, original: Original) -> dict[str, list[Sample]]:
    by_source: dict[str, list[Sample]] = {}
    for part in job.data.evaluation:
        own = by_source.setdefault(part.source.name, [])
        own += [piece for pieces in original.samples(part) for piece in pieces]
    return by_source


def score_original(job: Job, files: RunFiles | None, runtime: Runtime) -> None:
    """Every rank calls it, before the run's own model is loaded. run.json gets the result."""
    original = _open_original(job, files, runtime) if files else None
    by_source = _held_out_samples(job, original) if original else {}
    samples = [sample for own in by_source.values() for sample in own]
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
    if original and files:
        figures = _figures(original, by_source, losses)
        files.folder.note(original=figures)
        if bits := figures["bits_per_byte"]:
            log.info(
                f"To beat: {original.name}, from before the extension, at {bits:.4f} bits a byte"
            )


def _figures(
    original: Original, by_source: dict[str, list[Sample]], losses: np.ndarray
) -> dict[str, Any]:
    codec = original.saved.codec
    sizes = [sum(target_bytes(codec, sample) for sample in own) for own in by_source.values()]
    stops = np.cumsum([len(own) for own in by_source.values()])
    sums = [float(own.sum()) for own in np.split(losses, stops[:-1])]
    return {
        "name": original.name,
        "bits_per_byte": bits_per_byte(sum(sums), sum(sizes)),
        "by_source": dict(zip(by_source, map(bits_per_byte, sums, sizes), strict=True)),
    }
