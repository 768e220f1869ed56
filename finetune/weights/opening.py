"""Opens a model with the backbone that suits it, or loads it with transformers itself."""

from typing import TYPE_CHECKING, Any

import torch

from finetune.config.schema import Config
from finetune.errors import UserError, without_warnings
from finetune.io.hub import Format, ModelFiles, locate
from finetune.tokenizer.image_processor import ImageProcessor, has_image_processor, takes_no_images
from finetune.weights.base import BaseModel
from finetune.weights.config_json import NotNative
from finetune.weights.native import NativeModel
from finetune.weights.tensors import Tensors

if TYPE_CHECKING:
    from finetune.weights.vision import VisionFiles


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


def open_for(config: Config, model: str | None = None, prefer: Format | None = None) -> BaseModel:
    """Opens the config's model, or `model` in its place, with its tower if that is adapted."""
    backbone = config.backbone
    if config.lora.vision and backbone == "auto":
        backbone = "transformers"
    base = open_base(model or config.model_id_or_path, backbone, prefer)
    return base.with_tower() if config.lora.vision else base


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


def open_vision(
    base: BaseModel, processor_kwargs: dict[str, Any], changed: Tensors | None = None
) -> "VisionFiles":
    """Opens the model's vision tower. `changed` is as `Trained.towers`."""
    if not has_image_processor(base.files):
        raise UserError(f"{takes_no_images(base.files)}.")
    with without_warnings():
        from finetune.weights.vision import VisionFiles  # slow to import
    return VisionFiles(base, ImageProcessor(base.files, processor_kwargs), changed)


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
