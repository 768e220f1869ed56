"""The model in transformers and PEFT, for `verify` to compare ours with."""

import importlib.util
from pathlib import Path
from typing import Any

import torch

from finetune.errors import UserError, brief, log, need
from finetune.weights.base import BaseModel
from finetune.weights.export import export
from finetune.weights.formats import peft
from finetune.weights.merge import Trained
from finetune.weights.native import NativeModel
from finetune.weights.opening import open_base
from finetune.weights.quantized.schemes import is_quantized


def is_adapter(baseline: str) -> bool:
    return Path(baseline, peft.CONFIG_FILE).exists()


def load_in_transformers(base: BaseModel, dtype: torch.dtype) -> Any:
    import transformers

    transformers.logging.disable_progress_bar()
    base.files.weight_files()
    config = None  # transformers reads it
    if isinstance(base, NativeModel):  # which also knows Falcon's older names
        config = transformers.AutoConfig.for_model(**base.config)
    # Eager attention is the one that honours soft-capping.
    return getattr(transformers, base.stock_class).from_pretrained(
        base.files.folder,
        config=config,
        dtype=dtype,
        attn_implementation="eager",
        experts_implementation="eager",
    )


def load_reference(
    base: BaseModel,
    trained: Trained | None,
    baseline: str | None,
    dtype: torch.dtype,
    scratch: Path,
) -> Any:
    """`baseline`, or else the base with what was trained. Files go in `scratch`."""
    if baseline and is_adapter(baseline):
        return _with_adapter(base, Path(baseline), dtype, scratch)
    if baseline and baseline.endswith(".gguf"):
        raise UserError(
            "--baseline: transformers can't check a GGUF file. Verify the hf export instead."
        )
    if baseline:
        return _whole_model(open_base(baseline), None, dtype, scratch)
    has_peft = importlib.util.find_spec("peft") is not None
    if trained and trained.adapted and not trained.info.quantize and has_peft:
        export(base, trained, "peft", scratch / "adapter", torch.float32)
        return _with_adapter(base, scratch / "adapter", dtype, scratch)
    return _whole_model(base, trained, dtype, scratch)


def _whole_model(
    base: BaseModel, trained: Trained | None, dtype: torch.dtype, scratch: Path
) -> Any:
    if trained or base.files.format != "hf" or is_quantized(base.config):
        log.info(
            "transformers reads a converted copy, so this checks the arithmetic and not the "
            "conversion."
        )
        export(base, trained, "hf", scratch / "model", dtype if trained else None)
        base = open_base(str(scratch / "model"))
    return load_in_transformers(base, dtype)


def _with_adapter(base: BaseModel, adapter: Path, dtype: torch.dtype, scratch: Path) -> Any:
    library = need("peft", "--baseline with an adapter", "peft")
    model = _whole_model(base, None, dtype, scratch)
    try:
        return library.PeftModel.from_pretrained(model, adapter)
    except (RuntimeError, ValueError) as error:
        raise UserError(
            f"PEFT can't load {adapter} on {base.files.name}: {brief(error)}"
        ) from error
