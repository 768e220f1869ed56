"""Says what went wrong when a loss or a gradient is not finite, and how to get past it."""

from pathlib import Path

from finetune.errors import NonFinite
from finetune.training.stepper import StepResult

_NAMED_SAMPLES = 12
_MAY_CHANGE = "Until the run is past that step, its data, optim.* and max_norm may change."


class Diverged(NonFinite):
    """Every rank raises it, at the same step."""


def diagnose_step(result: StepResult, newest: Path | None) -> str:
    """`newest` is the checkpoint that the same command would go on from."""
    what = "loss" if result.diverged_packs else "gradient"
    suspects = result.diverged_packs or result.packs
    places = list(dict.fromkeys(place for pack in suspects for place in pack.places()))
    named = "; ".join(places[:_NAMED_SAMPLES])
    if len(places) > _NAMED_SAMPLES:
        named += f"; and {len(places) - _NAMED_SAMPLES} more"
    problem = (
        f"Step {result.number} has a non-finite {what}, so it was not applied. "
        f"Its samples: {named}."
    )
    if newest is None:
        return f"{problem} Mend or remove them, lower optim.lr, or use dtype: bfloat16 or float32."
    return (
        f"{problem}\nThe run is saved in {newest}. Mend or remove those samples, or use "
        "dtype: bfloat16 or float32, and run the same command. If the loss had been rising, lower "
        f"optim.lr instead, and remove the checkpoints saved since it began to. {_MAY_CHANGE}"
    )


def diagnose_evaluation(step: int, newest: Path | None) -> str:
    problem = f"The evaluation loss at step {step} is non-finite."
    if step == 0:
        return f"{problem} Check the model with `finetune verify`, or use dtype: float32."
    if newest is None:
        return f"{problem} Lower optim.lr, or use dtype: float32."
    return (
        f"{problem} Lower optim.lr or use dtype: float32, and run the same command "
        f"to go on from {newest}. {_MAY_CHANGE}"
    )
