"""A frozen tower's output on disk: an entry of the cache folder for each image."""

import hashlib
import shutil
import zlib
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from finetune.errors import UserError
from finetune.io import cache_folder
from finetune.io.files import file_digest

_ROOT = Path(__file__).parents[2]
_CODE = ("finetune/io/images.py", "finetune/tokenizer/image_processor.py", "model/hf/tower.py")
_SHARE_OF_FREE_DISK = 0.5  # the run's checkpoints may need the rest


def _checksum(*tensors: Tensor) -> str:
    checksum = 0
    for tensor in tensors:
        checksum = zlib.crc32(f"{tensor.dtype}{tensor.shape}".encode(), checksum)
        checksum = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, checksum)
    return str(checksum)


def entry_of(features: Tensor, offsets: np.ndarray) -> bytes:
    """Returns the content of an image's entry."""
    tensors = {"features": features.cpu().contiguous(), "offsets": torch.from_numpy(offsets.copy())}
    return save(tensors, {"checksum": _checksum(*tensors.values())})


def room() -> float:
    """Returns how many more bytes the cache may take on this machine."""
    free = shutil.disk_usage(cache_folder.create()).free
    return min(cache_folder.room(), _SHARE_OF_FREE_DISK * free)


class FeatureCache:
    def __init__(self, *facts: object) -> None:
        """`facts` are all that the features depend on, beside the image and our code."""
        code = [file_digest(_ROOT / name) for name in _CODE]
        self.key = hashlib.sha256(repr([facts, code]).encode()).hexdigest()[:24]

    def _name(self, image: int) -> str:
        return f"features-{self.key}{image:x}"

    def hold(self, images: list[int]) -> None:
        cache_folder.hold(*map(self._name, images))

    def is_whole(self, image: int) -> bool:
        try:
            with safe_open(cache_folder.folder() / self._name(image), "pt") as entry:
                tensors = entry.get_tensor("features"), entry.get_tensor("offsets")
                return _checksum(*tensors) == entry.metadata()["checksum"]
        except (OSError, SafetensorError, KeyError, TypeError):
            return False

    def store(self, image: int, entry: bytes) -> None:
        cache_folder.store(self._name(image), entry)

    def read(self, image: int, name: str) -> Tensor:
        """Returns an image's "features" or "offsets"."""
        path = cache_folder.folder() / self._name(image)
        try:
            with safe_open(path, "pt") as entry:
                return entry.get_tensor(name)
        except (OSError, SafetensorError):
            raise UserError(
                f"{path}, which held an image's features, was removed or damaged while the "
                "command ran. Run the same command again."
            ) from None
