"""Opens a model with the backbone that suits it, or loads it with transformers itself."""

from typing import Any

import torch

from finetune.errors import UserError, without_warnings
from finetune.io.hub import Format, ModelFiles, locate
from finetune.weights.base import BaseModel
from finetune.weights.config_json import NotNative
from finetune.weights.native import NativeModel


def open_base(model: str, backbone: str = "auto", prefer: Format | None = None) -> BaseModel:
    """Opens a model without downloading weights. `prefer` picks the format, if it has both."""
    files = locate(model, prefer_hf=backbone == "transformers", prefer=prefer)
    try:
        return open_files(files, backbone)
    except UserError:
        # Mistral's folders hold both formats, and its newer models are only in transformers.
        if backbone != "auto" or files.format == "hf":
            raise
        other = locate(model, prefer_hf=True)
        if other.format != "hf" or not other.weights:
            raise
        base = open_files(other, backbone)
        if isinstance(base, NativeModel):
            raise  # its params.json is at fault, and the user should hear of that
        return base


def open_files(files: ModelFiles, backbone: str = "auto") -> BaseModel:
    if backbone != "transformers":
        try:
            return NativeModel(files)
        except NotNative as error:
            if backbone == "native":
                raise UserError(f"{error} That needs backbone: transformers.") from None
    # transformers imports torchao where it is installed, which warns of kernels that we don't use.
    with without_warnings():
        from finetune.weights.transformers_model import TransformersModel  # slow to import
    return TransformersModel(files)


def load_in_transformers(base: BaseModel, dtype: torch.dtype) -> Any:
    """Returns transformers' model of the files, ignoring `base.table_changes`."""
    import transformers

    transformers.logging.disable_progress_bar()
    base.files.weight_files()
    config = None  # transformers reads it
    if isinstance(base, NativeModel):  # which also knows Falcon's older names
        config = transformers.AutoConfig.for_model(**base.with_embeddings({}).config)
    # Eager attention is the one that honours soft-capping.
    return getattr(transformers, base.auto_class).from_pretrained(
        base.files.folder,
        config=config,
        dtype=dtype,
        attn_implementation="eager",
        experts_implementation="eager",
    )
