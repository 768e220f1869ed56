"""Says what went wrong when a loss or a gradient is not finite."""

import math

from finetune.parallel.optimizer import Optimizer
from finetune.training.stepper import StepResult

_NAMED_SAMPLES = 12
_SMALLEST_LOSS_SCALE = 2**-10  # below it, an overflow is not the scale's fault


def diagnose_step(result: StepResult, optimizer: Optimizer) -> str | None:
    """The message to end the run with, if it must end."""
    if math.isfinite(result.scores.loss):
        if math.isfinite(result.grad_norm):
            return None
        # fp16 skips a step that overflows, and lowers its loss scale.
        if optimizer.scales_loss and optimizer.counters()["loss_scale"] > _SMALLEST_LOSS_SCALE:
            return None
    what = "loss" if result.diverged_packs else "gradient"
    suspects = result.diverged_packs or result.packs
    places = [place for pack in suspects for place in pack.places()]
    named = "; ".join(places[:_NAMED_SAMPLES])
    if len(places) > _NAMED_SAMPLES:
        named += f"; and {len(places) - _NAMED_SAMPLES} more"
    return (
        f"Step {result.number} has a non-finite {what}, so it was not applied. "
        f"Its samples: {named}. Lower optim.lr, use dtype: bfloat16 or float32, or check them."
    )


def diagnose_evaluation(step: int, loss: float) -> str | None:
    if math.isfinite(loss):
        return None
    remedy = "Lower optim.lr"
    if step == 0:
        remedy = "Check the model with utils.verify, or use dtype: float32"
    return f"The evaluation loss at step {step} is non-finite. {remedy}."
