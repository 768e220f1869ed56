"""The model in transformers and PEFT, for `verify` to compare ours with."""

import importlib.util
from pathlib import Path
from typing import Any

import torch

from finetune.errors import UserError, brief, install_command, log, need
from finetune.hub import ModelFiles, locate
from finetune.weights.base import BaseModel
from finetune.weights.export import export
from finetune.weights.formats import peft, peft_writing
from finetune.weights.formats.peft_names import has_wrapped_twin
from finetune.weights.merge import Trained
from finetune.weights.native import NativeModel
from finetune.weights.opening import open_base, open_files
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
    if trained and _runs_in_peft(base, trained):
        if importlib.util.find_spec("peft"):
            (scratch / "adapter").mkdir()
            peft_writing.write_adapter(scratch / "adapter", base, trained, torch.float32)
            return _with_adapter(base, scratch / "adapter", dtype, scratch)
        log.info(f"To check the adapter against PEFT, run: {install_command('verify')}")
    return _whole_model(base, trained, dtype, scratch)


def _runs_in_peft(base: BaseModel, trained: Trained) -> bool:
    if not trained.adapted or trained.info.quantize:
        return False
    if has_wrapped_twin(base) and _twin_files(base).format != "hf":
        return False
    experts = filter(peft.is_expert, trained.adapted)
    return not any("magnitude" in trained.adapter(module) for module in experts)


def _twin_files(base: BaseModel) -> ModelFiles:
    """Hugging Face's, if the folder has its weights beside Mistral's."""
    return locate(str(base.files.folder), prefer_hf=True)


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
    library = need("peft", "--baseline with an adapter", "verify")
    if has_wrapped_twin(base):  # the adapter's keys are that model's
        base = open_files(_twin_files(base))
        if base.files.format != "hf":
            raise UserError(
                f"PEFT needs Hugging Face's weights for {adapter}, and {base.files.name} has only "
                "Mistral's. Verify the hf export instead."
            )
    model = _whole_model(base, None, dtype, scratch)
    try:
        return library.PeftModel.from_pretrained(model, adapter)
    except (RuntimeError, ValueError) as error:
        raise UserError(
            f"PEFT can't load {adapter} on {base.files.name}: {brief(error)}"
        ) from error
