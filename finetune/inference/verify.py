"""Runs our model and transformers' on the same samples, one model in memory at a time."""

import gc
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor

from finetune.backends.runtime import Runtime
from finetune.errors import UserError
from finetune.inference.reference import is_adapter
from finetune.inference.saved_model import SavedModel, load_engine
from finetune.weights.formats import peft
from finetune.weights.merge import merged
from finetune.weights.opening import open_base
from model.batch import Sample, forest
from model.objective import Outputs

# The mean logit error allowed, as a share of the logits' standard deviation.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}
_LARGEST_OVER_MEAN = 20
_ROUNDED_WEIGHTS = 0.25  # of a dtype's tolerance, where only the weights have that dtype
_REROUTED_SHARE = 0.1  # of a sample's tokens
_COMPARED_WEIGHTS = 32
_MOST_LOST = 0.02  # of training's change, beyond so many standard errors:
_STANDARD_ERRORS = 4


@dataclass(frozen=True)
class Difference:
    tokens: int
    largest: float  # these two are errors of the logits
    mean: float
    loss: float
    spread: float  # the logits' standard deviation
    rerouted: int = 0  # tokens that the errors leave out

    def within(self, tolerance: float) -> bool:
        allowed = tolerance * self.spread
        logits_agree = self.mean <= allowed and self.largest <= _LARGEST_OVER_MEAN * allowed
        return logits_agree and self.loss <= allowed


def default_tolerance(saved: SavedModel, baseline: str | None, dtype: torch.dtype) -> float:
    """An export rounds what was trained to its own dtype. No comparison can be finer than that."""
    if not saved.trained or not baseline or baseline.endswith(".gguf"):
        return TOLERANCE[dtype]
    if is_adapter(baseline):
        stored = next(iter(peft.tensors_in(Path(baseline)).values())).dtype
    else:
        stored = open_base(baseline).dtype
    return max(TOLERANCE[dtype], _ROUNDED_WEIGHTS * TOLERANCE.get(stored, 0))


def may_reroute(saved: SavedModel, tolerance: float) -> bool:
    """Rounding turns a near tie between experts the other way, which changes a token's logits."""
    counts = saved.base.backbone.expert_counts
    has_experts = any(count > 1 or peft.is_expert(module) for module, count in counts.items())
    return has_experts and tolerance > TOLERANCE[torch.float32]


def _differs_from_base(saved: SavedModel) -> bool:
    """A whole model that is given as a checkpoint is its own base."""
    origin = saved.trained.origin if saved.trained else None
    return origin is not None and origin.resolve() != saved.base.files.folder


def run_ours(
    runtime: Runtime,
    saved: SavedModel,
    samples: list[Sample],
    dtype: torch.dtype,
    scratch: Path,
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
def their_logits(reference: Any, sample: Sample) -> Tensor:
    ids = torch.from_numpy(sample[0])
    return reference(input_ids=ids[None, :-1].to(reference.device)).logits[0].float().cpu()


def difference(
    theirs: Tensor, sample: Sample, our_results: Path, rerouted_past: float | None = None
) -> Difference:
    """With `rerouted_past`, a tolerance, the few tokens that lie furthest past it are left out."""
    tokens, is_target = sample
    ours = load_file(our_results)
    if theirs.shape != ours["logits"].shape:
        raise UserError(
            f"--baseline has {theirs.shape[1]:,} tokens, and the model {ours['logits'].shape[1]:,}."
        )
    errors = (theirs - ours["logits"]).abs()
    spread = theirs.std(-1).mean().item()
    kept = torch.ones(len(errors), dtype=torch.bool)
    if rerouted_past is not None:
        worst = errors.mean(-1).topk(min(math.ceil(_REROUTED_SHARE * len(kept)), len(kept) - 1))
        kept[worst.indices[worst.values > rerouted_past * spread]] = False
        # So that they add nothing to the loss's error either.
        theirs = torch.where(kept[:, None], theirs, ours["logits"].float())
    ids = torch.from_numpy(tokens)
    their_loss = F.cross_entropy(theirs[is_target[1:]], ids[1:][is_target[1:]])
    return Difference(
        tokens=len(tokens),
        largest=errors[kept].max().item(),
        mean=errors[kept].mean().item(),
        loss=(their_loss - ours["loss"]).abs().item(),
        spread=spread,
        rerouted=int((~kept).sum()),
    )


@dataclass(frozen=True)
class Kept:
    """How much of what training changed in the weights a baseline has."""

    share: float
    error: float  # the share's standard error, from the rounding of each weight

    @property
    def is_all(self) -> bool:
        return abs(self.share - 1) <= _MOST_LOST + _STANDARD_ERRORS * self.error


def training_kept_by(baseline: str, saved: SavedModel) -> Kept | None:
    """Projects the baseline's change from the base onto training's, in some of the weights.

    An update may be smaller than what rounding does to the logits, but it shows in their sum.
    Returns None if nothing was trained.
    """
    base, trained = saved.base, saved.trained
    if trained is None or not _differs_from_base(saved):
        return None
    if is_adapter(baseline):
        theirs = merged(base, peft.read_adapter(Path(baseline), base), torch.float32)
    else:
        theirs = open_base(baseline, base.backbone_name).tensors
    before = merged(base, saved.untrained().trained, torch.float32)
    ours = merged(base, trained, torch.float32)
    changed = sorted(trained.changed_weights(base.tensors))
    shared = [name for name in changed if name in theirs and theirs[name].shape == ours[name].shape]
    whole = missed = variance = 0.0
    for name in shared[:: max(len(shared) // _COMPARED_WEIGHTS, 1)]:
        exact = ours[name].load()
        update = exact - before[name].load()
        terms = (exact - theirs[name].load()) * update
        whole += update.square().sum().item()
        missed += terms.sum().item()
        variance += terms.square().sum().item()
    return Kept(1 - missed / whole, math.sqrt(variance) / whole) if whole else None
