"""A model's own processor, which says what tokens an image becomes and makes its tower's input."""

import hashlib
import importlib
import json
import re
import sys
from functools import cached_property, lru_cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from PIL import Image

from finetune.errors import UserError, brief, nearest, without_warnings
from finetune.io.files import read_json
from finetune.io.hub import ModelFiles
from finetune.tokenizer.conversation import RecordError
from finetune.tokenizer.files import hf_tokenizer

SETTINGS_FILES = ("preprocessor_config.json", "processor_config.json")
# The sizes of a patch and of a tile are not among these, since the tower's weights fix them.
_DECIDES_SIZE = re.compile(
    r"size|(max|min)_(pixels|(num_)?(tiles|patches)|\w*tokens)"
    r"|do_\w*(split|pan_and_scan)\w*|crop_to_patches"
)
_NOT_SETTINGS = {"return_tensors", "device", "data_format", "input_data_format"}


def has_image_processor(files: ModelFiles) -> bool:
    return files.format == "hf" and any((files.folder / name).exists() for name in SETTINGS_FILES)


def takes_no_images(files: ModelFiles) -> str:
    """Says why a model without an image processor can't be given images, and the remedy."""
    if files.format == "mistral" and "vision_encoder" in read_json(files.config):
        return (
            f"{files.name} takes images only from Hugging Face's files, and these are Mistral's. "
            "Set backbone: transformers"
        )
    return (
        f"{files.name} has no image processor, and so takes no images. Choose a vision-language "
        "model, or copy this one's preprocessor_config.json to its folder"
    )


def _processor_class(name: str) -> Any:
    """Returns transformers' class, made to do without the parts for video and audio."""
    import transformers

    module = f"transformers.{transformers._class_to_module[name]}"
    # Pixtral's imports a function from the torchvision form of its image processor.
    borrowed = module.replace(".processing_", ".image_processing_")
    with_pillow = module.replace(".processing_", ".image_processing_pil_")
    lends = not find_spec("torchvision") and borrowed not in sys.modules and find_spec(with_pillow)
    if lends:
        sys.modules[borrowed] = importlib.import_module(with_pillow)
    try:
        stock = getattr(importlib.import_module(module), name)
    finally:
        if lends:
            del sys.modules[borrowed]
    return type(name, (stock,), {"check_argument_for_proper_class": lambda *_: None})


class ImageProcessor:
    """Opens the processor when an image first needs it. Pickled, it needs none of the files."""

    def __init__(self, files: ModelFiles, kwargs: dict[str, Any] | None = None) -> None:
        self.folder: Path = files.folder
        self.model_name = files.name
        self.kwargs = kwargs or {}
        paths = [self.folder / name for name in SETTINGS_FILES]
        self.settings = {path.name: read_json(path) for path in paths if path.exists()}
        self._config = read_json(files.config)

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | {"_parts": self._parts, "placeholder": self.placeholder}
        return {name: state[name] for name in state.keys() - {"_processor", "text_for"}}

    @cached_property
    def identity(self) -> str:
        """Changes whenever the tokens or the tensors of an image could."""
        libraries = version("transformers"), version("pillow"), bool(find_spec("torchvision"))
        facts = [self.settings, self.kwargs, self._config, libraries]
        return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()

    @cached_property
    def placeholder(self) -> int:
        """The id that the model expects at each of an image's tokens."""
        import transformers

        config = transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        token = getattr(config, "image_token_id", None)
        if not isinstance(token, int):
            raise self._refusal("its config.json names no image token")
        return token

    @property
    def call_defaults(self) -> list[str]:
        """The settings whose defaults in the processor's class outrank its image processor's."""
        return list(getattr(self._processor, "images_kwargs", ()))

    def _refusal(self, cause: str) -> UserError:
        return UserError(
            f"{self.model_name} can't take images here, since {cause}. Use another model."
        )

    @cached_property
    def _parts(self) -> tuple[str, dict[str, Any]]:
        """The processor's class by name, and the arguments that make it."""
        import transformers
        from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

        stated = [each.get("processor_class") for each in reversed(self.settings.values())]
        names = [*stated, PROCESSOR_MAPPING_NAMES.get(self._config.get("model_type"))]
        name = next((name for name in names if name in transformers._class_to_module), None)
        if name is None:
            raise self._refusal("its processor is not in transformers")
        arguments = dict(self.settings.get("processor_config.json", {}))
        try:
            with without_warnings():
                arguments |= dict.fromkeys(_processor_class(name).get_attributes())
                arguments["image_processor"] = self._open_image_processor()
        except UserError:
            raise
        except Exception as error:  # whatever transformers raises of its files or its libraries
            raise self._refusal(f"its processor doesn't open ({brief(error)})") from error
        return name, arguments | {"tokenizer": hf_tokenizer(self.folder)}

    def _open_image_processor(self) -> Any:
        import transformers

        def opened(**kwargs: Any) -> Any:
            backend = "torchvision" if find_spec("torchvision") else "pil"
            return transformers.AutoImageProcessor.from_pretrained(
                self.folder, trust_remote_code=False, backend=backend, **kwargs
            )

        processor = opened()
        if not self.kwargs:
            return processor
        allowed = sorted(processor.valid_kwargs.__annotations__.keys() - _NOT_SETTINGS)
        for name in self.kwargs:
            if name not in allowed:
                raise UserError(
                    f"processor_kwargs.{brief(name, 60)} is not a setting of this model's image "
                    f"processor. {nearest(name, allowed)}"
                )
        try:
            processor = opened(**self.kwargs)
            processor([Image.new("RGB", (96, 64))])
        except Exception as error:  # whatever the processor raises of a value
            raise UserError(
                f"The model's image processor refuses processor_kwargs ({brief(error)}). "
                "Correct them."
            ) from error
        return processor

    @cached_property
    def _processor(self) -> Any:
        name, arguments = self._parts
        try:
            processor = _processor_class(name).from_dict(arguments)
        except Exception as error:  # such as for a token that the tokenizer lacks
            raise self._refusal(f"its processor doesn't open ({brief(error)})") from error
        # Some processors have defaults of their own, which outrank their image processor's.
        defaults = getattr(processor, "images_kwargs", {})
        processor.images_kwargs = {key: self.kwargs.get(key, defaults[key]) for key in defaults}
        return processor

    @property
    def mark(self) -> str:
        """What the chat template writes for an image, and the processor then replaces."""
        mark = getattr(self._processor, "image_token", None)
        if not mark:
            raise self._refusal("its processor has no image token")
        return str(mark)

    def run(self, text: str, images: list[Image.Image], **options: Any) -> dict[str, Any]:
        """Returns the processor's tensors for one text, which has a mark for each image."""
        outputs = self._processor(
            text=[text],
            images=[images] if images else None,
            return_tensors="pt",
            add_special_tokens=False,
            **options,
        )
        return dict(outputs)

    def encode(self, text: str) -> list[int]:
        return self._processor.tokenizer.encode(text, add_special_tokens=False)

    def tokens_for(self, size: tuple[int, int]) -> int:
        """Returns the tokens of an image of this (width, height), without any separators."""
        return self.encode(self.text_for(size)).count(self.placeholder)

    @property
    def size_settings(self) -> dict[str, Any]:
        """The settings that decide how many tokens an image becomes, with their values."""
        processor = self._parts[1]["image_processor"]
        names = filter(_DECIDES_SIZE.fullmatch, processor.valid_kwargs.__annotations__)
        values = processor.to_dict()
        return {name: values.get(name) for name in sorted(names)}

    def inputs_of(self, image: Image.Image) -> dict[str, Any]:
        """Returns the tensors for an image alone, with a little text after it."""
        outputs = self.run(f"{self.mark} and so", [image])
        return {name: value for name, value in outputs.items() if hasattr(value, "shape")}

    @cached_property
    def text_for(self) -> Any:
        """Gives the text that replaces the mark of an image of this (width, height)."""
        return lru_cache(2**12)(self._text_for)

    def _text_for(self, size: tuple[int, int]) -> str:
        mark = self.mark
        try:
            outputs = self.run(mark, [Image.new("RGB", size)], return_text_replacement_offsets=True)
        except MemoryError:
            raise
        except Exception as error:  # such as for an extreme shape
            raise RecordError(
                f"the model's processor refuses an image of {size[0]:,} x {size[1]:,} pixels "
                f"({brief(error, 120)}). Crop or pad it"
            ) from None
        if "text_replacement_offsets" not in outputs:
            raise self._refusal("its processor doesn't say which tokens an image becomes")
        ((replaced,),) = outputs["text_replacement_offsets"]
        return replaced["replacement"]
