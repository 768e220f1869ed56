"""A model's own processor, which says what tokens an image becomes and makes its tower's input."""

import copy
import hashlib
import importlib
import json
import math
import re
import sys
import zlib
from functools import cached_property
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
_NOT_SETTINGS = {
    "return_tensors",
    "device",
    "data_format",
    "input_data_format",
    "return_row_col_info",
}
_OF_THE_TOWER = {"patch_size", "temporal_patch_size", "merge_size", "pooling_kernel_size"}
# These change the pixels' values alone, which is most of the work and decides no token.
_WITHOUT_VALUES = {"do_rescale": False, "do_normalize": False, "resample": 0}
_MOST_EDGE = 4096  # to which processor_kwargs may have an image enlarged
_MOST_TILES_AN_EDGE = 32
_MOST_ASPECT = 200  # A processor may enlarge an image until its short edge has some length.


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


def _numbers_in(value: Any) -> list[float]:
    values = value.values() if isinstance(value, dict) else value
    listed = values if isinstance(value, dict | list) else [value]
    return [each for each in listed if isinstance(each, int | float)]


def _require_moderate_sizes(kwargs: dict[str, Any], default: Any) -> None:
    """Refuses settings under which one image would fill the memory, before they are tried."""
    # Qwen's size has numbers of pixels, and only the lower one enlarges.
    has_areas = "min_pixels" in default.valid_kwargs.__annotations__
    for name, value in kwargs.items():
        is_area = has_areas and name in ("size", "min_pixels", "max_pixels")
        if not is_area and not name.endswith("size"):
            continue
        if min(_numbers_in(value), default=1) < 1:
            raise UserError(f"processor_kwargs.{name} should be above 0.")
        if is_area and isinstance(value, dict):
            value = value.get("shortest_edge")
        limit = _MOST_EDGE**2 if is_area else _MOST_EDGE
        if name != "max_pixels" and max(_numbers_in(value), default=0) > limit:
            raise UserError(
                f"processor_kwargs.{name} could enlarge an image to over {_MOST_EDGE:,} x "
                f"{_MOST_EDGE:,} pixels. Lower it to {limit:,} or less."
            )
    if tile := _numbers_in(kwargs.get("max_image_size")):
        edges = _numbers_in(kwargs.get("size") or dict(default.size))
        if max(edges, default=0) > _MOST_TILES_AN_EDGE * min(tile):
            raise UserError(
                "processor_kwargs.max_image_size would cut an image into over "
                f"{_MOST_TILES_AN_EDGE**2:,} tiles. Raise it, or remove it."
            )
    if kwargs.get("min_pixels") and kwargs["min_pixels"] > (kwargs.get("max_pixels") or math.inf):
        raise UserError("processor_kwargs.min_pixels is above max_pixels. Lower it.")


def _refusal_of_kwargs(error: Exception) -> UserError:
    return UserError(
        f"The model's image processor refuses processor_kwargs ({brief(error)}). Correct them."
    )


class ImageProcessor:
    """Opens the processor when an image first needs it. Pickled, it needs none of the files."""

    def __init__(self, files: ModelFiles, kwargs: dict[str, Any] | None = None) -> None:
        self.folder: Path = files.folder
        self.model_name = files.name
        self.kwargs = kwargs or {}
        paths = [self.folder / name for name in SETTINGS_FILES]
        self.settings = {path.name: read_json(path) for path in paths if path.exists()}
        self._config = read_json(files.config)
        self.texts: dict[tuple[int, int], bytes] = {}  # what `text_for` has found, compressed

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | {"_parts": self._parts, "placeholder": self.placeholder}
        return {name: state[name] for name in state.keys() - {"_processor"}}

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

    def _refusal(self, cause: str, remedy: str = "Use another model") -> UserError:
        return UserError(f"{self.model_name} can't take images here, since {cause}. {remedy}.")

    def _does_not_open(self, error: Exception) -> UserError:
        cause = f"its processor doesn't open ({brief(error)})"
        if isinstance(error, ImportError):
            return self._refusal(cause, "Install the package that it asks for")
        return self._refusal(cause)

    @cached_property
    def _parts(self) -> tuple[str, dict[str, Any]]:
        """The processor's class by name, and the arguments that make it."""
        import transformers
        from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

        stated = [each.get("processor_class") for each in reversed(self.settings.values())]
        names = [*stated, PROCESSOR_MAPPING_NAMES.get(self._config.get("model_type"))]
        known = {name for name in transformers._class_to_module if name.endswith("Processor")}
        name = next((name for name in names if isinstance(name, str) and name in known), None)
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
            raise self._does_not_open(error) from error
        return name, arguments | {"tokenizer": hf_tokenizer(self.folder)}

    def _open_image_processor(self) -> Any:
        import transformers
        from huggingface_hub.dataclasses import validate_typed_dict

        def opened(**kwargs: Any) -> Any:
            return transformers.AutoImageProcessor.from_pretrained(
                self.folder, trust_remote_code=False, **kwargs
            )

        processor = opened()
        if not self.kwargs:
            return processor
        allowed = sorted(processor.valid_kwargs.__annotations__.keys() - _NOT_SETTINGS)
        for name in self.kwargs:
            if name in _OF_THE_TOWER:
                raise UserError(
                    f"processor_kwargs.{name} is fixed by the model's weights. Remove it."
                )
            if name not in allowed:
                raise UserError(
                    f"processor_kwargs.{brief(name, 60)} is not a setting of this model's image "
                    f"processor. {nearest(str(name), allowed)}"
                )
        # In older files of Qwen's, these would outrank a size that is given.
        outranking = {"min_pixels", "max_pixels"} & {*allowed} if "size" in self.kwargs else ()
        try:
            validate_typed_dict(processor.valid_kwargs, self.kwargs)
            _require_moderate_sizes(self.kwargs, processor)
            return opened(**dict.fromkeys(outranking) | copy.deepcopy(self.kwargs))
        except UserError:
            raise
        except Exception as error:  # whatever the processor raises of a value
            raise _refusal_of_kwargs(error) from error

    @cached_property
    def _processor(self) -> Any:
        name, arguments = self._parts
        try:
            return _processor_class(name).from_dict(arguments)
        except Exception as error:  # such as for a token that the tokenizer lacks
            raise self._does_not_open(error) from error

    def check_kwargs(self) -> None:
        """Refuses processor_kwargs that are unknown, or with which no image could be processed."""
        mark = self.mark
        try:
            self.run(mark, [Image.new("RGB", (96, 64))])
        except Exception as error:  # whatever the processor raises of a value
            raise _refusal_of_kwargs(error) from error

    @property
    def mark(self) -> str:
        """What the chat template writes for an image, and the processor then replaces."""
        mark = getattr(self._processor, "image_token", None)
        if not mark:
            raise self._refusal("its processor has no image token")
        return str(mark)

    def run(self, text: str, images: list[Image.Image], **options: Any) -> dict[str, Any]:
        """Returns the processor's tensors for one text, which has a mark for each image."""
        given = {name: self.kwargs[name] for name in self.call_defaults if name in self.kwargs}
        options |= given | {"return_tensors": "pt", "add_special_tokens": False}
        return dict(self._processor(text=[text], images=[images] if images else None, **options))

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

    def text_for(self, size: tuple[int, int]) -> str:
        """Returns the text that replaces the mark of an image of this (width, height)."""
        if size not in self.texts:
            self.texts[size] = zlib.compress(self._text_for(size).encode())
        return zlib.decompress(self.texts[size]).decode()

    def _text_for(self, size: tuple[int, int]) -> str:
        mark = self.mark
        shape = f"an image of {size[0]:,} x {size[1]:,} pixels"
        if max(size) > _MOST_ASPECT * min(size):
            raise RecordError(
                f"{shape} is over {_MOST_ASPECT} times as long as wide. Crop or pad it"
            )
        valid = self._processor.image_processor.valid_kwargs.__annotations__
        options = {name: value for name, value in _WITHOUT_VALUES.items() if name in valid}
        try:
            blank = Image.new("RGB", size)
            outputs = self.run(mark, [blank], return_text_replacement_offsets=True, **options)
        except MemoryError:
            raise
        except Exception as error:  # such as for an extreme shape
            raise RecordError(
                f"the model's processor refuses {shape} ({brief(error, 120)}). Crop or pad it"
            ) from None
        if "text_replacement_offsets" not in outputs:
            raise self._refusal("its processor doesn't say which tokens an image becomes")
        ((replaced,),) = outputs["text_replacement_offsets"]
        return replaced["replacement"]
