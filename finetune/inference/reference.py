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
from finetune.weights.opening import open_base, open_files
from finetune.weights.quantized.schemes import is_quantized
from finetune.weights.stock_model import load_in_transformers


def is_adapter(baseline: str) -> bool:
    return Path(baseline, peft.CONFIG_FILE).exists()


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
            if trained.origin and is_adapter(str(trained.origin)):
                return _with_adapter(base, trained.origin, dtype, scratch)
            (scratch / "adapter").mkdir()
            peft_writing.write_adapter(scratch / "adapter", base, trained, torch.float32)
            return _with_adapter(base, scratch / "adapter", dtype, scratch)
        log.info(f"To check the adapter against PEFT, run: {install_command('verify')}")
    return _whole_model(base, trained, dtype, scratch)


def _runs_in_peft(base: BaseModel, trained: Trained) -> bool:
    is_pefts = trained.origin is not None and is_adapter(str(trained.origin))
    if not (trained.adapted or is_pefts) or trained.info.quantize:
        return False
    if has_wrapped_twin(base) and _twin_files(base).format != "hf":
        return False
    return not peft_writing.has_dora_on_experts(trained.tensors)


def adapter_in_checkpoint(base: BaseModel, trained: Trained | None) -> str | None:
    """Returns the checkpoint's own PEFT folder, which users will serve, if PEFT can check it."""
    if not (trained and trained.origin and importlib.util.find_spec("peft")):
        return None
    folder = str(trained.origin / "peft")
    return folder if is_adapter(folder) and _runs_in_peft(base, trained) else None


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
    model = _whole_model(base.with_tables({}), None, dtype, scratch)
    if "vocab_size" in base.table_changes:
        model.resize_token_embeddings(base.backbone.vocab_size, mean_resizing=False)
    try:
        return library.PeftModel.from_pretrained(model, adapter)
    except (RuntimeError, ValueError) as error:
        raise UserError(
            f"PEFT can't load {adapter} on {base.files.name}: {brief(error)}"
        ) from error
