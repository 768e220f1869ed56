"""Opens a model with the backbone that suits it."""

from finetune.hub import locate
from finetune.weights.base import BaseModel
from finetune.weights.native import NativeModel


def open_base(model: str, backbone: str = "auto") -> BaseModel:
    """Downloads no weights."""
    return NativeModel(locate(model))
