"""Loads a base model whole, as transformers itself does."""

from typing import Any

import torch

from finetune.weights.base import BaseModel
from finetune.weights.native import NativeModel


def load_in_transformers(base: BaseModel, dtype: torch.dtype) -> Any:
    """Returns the model as its files have it, without any changes to its tables."""
    import transformers

    transformers.logging.disable_progress_bar()
    base.files.weight_files()
    config = None  # transformers reads it
    if isinstance(base, NativeModel):  # which also knows Falcon's older names
        config = transformers.AutoConfig.for_model(**base.with_tables({}).config)
    # Eager attention is the one that honours soft-capping.
    return getattr(transformers, base.stock_class).from_pretrained(
        base.files.folder,
        config=config,
        dtype=dtype,
        attn_implementation="eager",
        experts_implementation="eager",
    )
