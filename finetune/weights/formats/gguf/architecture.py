"""A model as llama.cpp needs it described."""

from abc import ABC, abstractmethod
from typing import Any

from finetune.errors import UserError
from finetune.weights.tensors import Tensors


class Architecture(ABC):
    """Making one reads no weights, and refuses a model that llama.cpp would compute differently."""

    name: str  # llama.cpp's
    context_length: int

    @abstractmethod
    def add_settings(self, writer: Any) -> None:
        """Gives the model's sizes and constants to a `gguf.GGUFWriter`."""

    @abstractmethod
    def file_tensors(self, tensors: Tensors) -> Tensors:
        """Returns the backbone's tensors with the names and layouts that GGUF gives them."""


def cannot_express(family: str, feature: str) -> UserError:
    return UserError(f"GGUF export can't express this {family} model's {feature}. Use --format hf.")
