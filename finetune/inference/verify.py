"""Runs our model and transformers' on the same samples, one model in memory at a time."""

import gc
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from finetune.backends.runtime import Runtime
from finetune.errors import UserError
from finetune.inference.reference import is_adapter
from finetune.inference.saved_model import SavedModel, load_engine
from finetune.weights.formats import peft
from finetune.weights.opening import open_base
from model.batch import Sample, forest
from model.objective import Outputs

# The mean logit error allowed, as a share of the logits' standard deviation.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}
_LARGEST_OVER_MEAN = 20
_ROUNDED_WEIGHTS = 0.25  # of a dtype's tolerance, where only the weights have that dtype


@dataclass(frozen=True)
class Difference:
    tokens: int
    largest: float  # these two are errors of the logits
    mean: float
    loss: float
    spread: float  # the logits' standard deviation

    def within(self, tolerance: float) -> bool:
        allowed = tolerance * self.spread
        logits_agree = self.mean <= allowed and self.largest <= _LARGEST_OVER_MEAN * allowed
        return logits_agree and self.loss <= allowed


def default_tolerance(saved: SavedModel, baseline: str | None, dtype: torch.dtype) -> float:
    """An export rounds what was trained to its own dtype. No comparison can be finer than that."""
    if not saved.trained or not baseline or baseline.endswith(".gguf"):
        return TOLERANCE[dtype]
    if is_adapter(baseline):
        tensors = peft.read_adapter(Path(baseline), saved.base).tensors
        stored = next(iter(tensors.values())).dtype
    else:
        stored = open_base(baseline).dtype
    return max(TOLERANCE[dtype], _ROUNDED_WEIGHTS * TOLERANCE.get(stored, 0))


def run_ours(
    runtime: Runtime, saved: SavedModel, samples: list[Sample], dtype: torch.dtype, scratch: Path
) -> list[Path]:
    """Every rank runs each sample. Rank 0 writes its logits and loss to a file in `scratch`."""
    longest = max(len(tokens) for tokens, _ in samples)
    engine = load_engine(runtime, saved, dtype, merge=False, longest_pass=longest)
    paths = [scratch / f"{number}.safetensors" for number in range(len(samples))]
    for (tokens, is_target), path in zip(samples, paths, strict=True):
        targets = forest([(tokens, is_target)])
        every_token = forest([(tokens, np.ones_like(is_target))])
        log_prob = engine.infer(engine.inputs(targets), Outputs.summed_log_probs)
        logits = engine.infer(engine.inputs(every_token), Outputs.logits)
        assert log_prob is not None and logits is not None
        if runtime.rank == 0:
            loss = -log_prob / len(targets.target_token)
            save_file({"logits": logits.cpu().contiguous(), "loss": loss.cpu()}, path)
    del engine
    gc.collect()
    runtime.free_cache()
    return paths


@torch.no_grad()
def difference(reference: Any, sample: Sample, our_results: Path) -> Difference:
    tokens, is_target = sample
    ids = torch.from_numpy(tokens)
    ours = load_file(our_results)
    theirs = reference(input_ids=ids[None, :-1].to(reference.device)).logits[0].float().cpu()
    if theirs.shape != ours["logits"].shape:
        raise UserError(
            f"--baseline has {theirs.shape[1]:,} tokens, and the model {ours['logits'].shape[1]:,}."
        )
    their_loss = F.cross_entropy(theirs[is_target[1:]], ids[1:][is_target[1:]])
    errors = (theirs - ours["logits"]).abs()
    return Difference(
        tokens=len(tokens),
        largest=errors.max().item(),
        mean=errors.mean().item(),
        loss=(their_loss - ours["loss"]).abs().item(),
        spread=theirs.std(-1).mean().item(),
    )
