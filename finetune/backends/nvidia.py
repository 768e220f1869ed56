"""Tells the user of an NVIDIA card that PyTorch can't use, and why."""

import os
import warnings
from pathlib import Path

import torch

from finetune.errors import UserError, brief

DEVICE_FILES = Path("/dev")
_OR_THE_CPU = "To run on the CPU, set the device to cpu."


def _has_visible_card() -> bool:
    """The driver makes a file for each card. A container has only those that it was given."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and any(DEVICE_FILES.glob("nvidia[0-9]*"))


def require_usable_cards() -> None:
    """Does nothing on a machine that has none."""
    if not _has_visible_card():
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return
    if torch.version.cuda is None:
        cause = "is built without CUDA. Install a CUDA build from pytorch.org"
    else:
        reason = brief(caught[0].message, 200) if caught else "it finds no device"
        cause = (
            f"can't use it ({reason}). It is built for CUDA {torch.version.cuda}: update the "
            "driver, or install a build for the CUDA version that nvidia-smi shows"
        )
    raise UserError(
        f"This machine has an NVIDIA card, and torch {torch.__version__} {cause}. {_OR_THE_CPU}"
    )


def require_kernels(index: int) -> None:
    """A build leaves out cards that are too old or too new for it, and still lists them."""
    try:
        torch.ones(1, device=torch.device("cuda", index)).item()
    except RuntimeError as error:
        raise UserError(
            f"torch {torch.__version__} can't run on {torch.cuda.get_device_name(index)} "
            f"({brief(error, 100)}). Check that the card is free, and that this build has it: "
            f"it has {' '.join(torch.cuda.get_arch_list())}. {_OR_THE_CPU}"
        ) from error
