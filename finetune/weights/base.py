"""A base model on disk: its backbone at once, and its tensors, checked, when they are needed."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from finetune.errors import UserError, brief
from finetune.files import file_digest, read_json
from finetune.hub import NOTES_FILE, ModelFiles
from finetune.weights.layout import FileLayout
from finetune.weights.quantized.schemes import dequantized
from finetune.weights.tensors import Lazy, Tensors, open_tensors
from model.backbone import Backbone

Shapes = dict[str, tuple[int, ...]]
_NAMED_PROBLEMS = 3


@dataclass(frozen=True)
class Stored:
    tensors: Tensors  # under the backbone's names
    layout: FileLayout = FileLayout()  # how Hugging Face's files hold those
    vision: Tensors = field(default_factory=dict)  # not trained, only carried along


def fingerprint_rows(tensor: Tensor) -> Tensor:
    """Enough of a tensor to tell it from another."""
    if tensor.ndim == 1:
        return tensor.contiguous()
    return tensor[[len(tensor) // 2, -1]]


class BaseModel:
    """The files' side of the backbone seam.

    As it is, it serves a backbone whose parameters have the names that its files give them.
    """

    head = "lm_head.weight"  # the head's name, also where it is tied and has no tensor of its own
    wrapped = False  # the language model is part of a model with vision

    def __init__(self, files: ModelFiles, backbone: Backbone) -> None:
        self.files = files
        self.backbone = backbone

    @cached_property
    def config(self) -> dict[str, Any]:
        return read_json(self.files.config)

    @cached_property
    def stored(self) -> Stored:
        """Downloads the weights, for a hub model."""
        found = self.read_files()
        shapes = self.backbone.shapes
        self.require_shapes(found, shapes)
        return Stored({name: found[name] for name in shapes})

    @property
    def adapter_layout(self) -> FileLayout:
        """How PEFT names the modules."""
        return FileLayout()

    @property
    def architecture(self) -> str:
        """A digest of what, beside the weights, decides the arithmetic."""
        return file_digest(self.files.config)[:12]

    def fingerprinted(self) -> list[Lazy]:
        return list(self.tensors.values())

    @property
    def tensors(self) -> Tensors:
        return self.stored.tensors

    @property
    def embedding(self) -> str:
        return self.backbone.tables[0]

    @property
    def tied(self) -> bool:
        return len(self.backbone.tables) == 1

    @property
    def dtype(self) -> torch.dtype:
        return self.dtype_of(self.tensors)

    def dtype_of(self, tensors: Tensors) -> torch.dtype:
        """That of the projections. Norms are often stored wider."""
        first_projection = next(iter(self.backbone.projections))
        return tensors[first_projection].dtype

    @property
    def new_tokens(self) -> range:
        """The ids that a vocabulary extension added."""
        notes = self.files.folder / NOTES_FILE
        if not notes.exists():
            return range(0)
        return range(*read_json(notes).get("new_tokens", [0]))

    @cached_property
    def fingerprint(self) -> str:
        """Tells models apart from two rows of each tensor, whatever their format and dtype."""
        digest = hashlib.sha256()
        for lazy in self.fingerprinted():
            rows = fingerprint_rows(lazy.load()).bfloat16()
            digest.update(rows.view(torch.int16).numpy().tobytes())
        return digest.hexdigest()[:32]

    def check_weights(self) -> None:
        """Raises if the files don't hold the tensors that the config promises."""
        _ = self.stored

    def read_files(self) -> Tensors:
        """Every tensor, under its name in the files."""
        found: Tensors = {}
        for path in self.files.weight_files():
            shard = open_tensors(path)
            if found.keys() & shard.keys():
                raise UserError(
                    f"{self.files.name} holds some tensors twice, in "
                    f"{brief(', '.join(self.files.weights))}. "
                    "Remove the files that an earlier save left behind."
                )
            found |= shard
        return dequantized(found, self.config, self.files.name)

    def require_shapes(self, found: Tensors, expected: Shapes) -> None:
        problems = [f"{name} is missing" for name in expected if name not in found]
        problems += [f"{name} is not part of the model" for name in found if name not in expected]
        for name, shape in expected.items():
            if name in found and found[name].shape != shape:
                problems.append(f"{name} is {list(found[name].shape)}, not {list(shape)}")
        if not problems:
            return
        named = "; ".join(problems[:_NAMED_PROBLEMS])
        if len(problems) > _NAMED_PROBLEMS:
            named += f", and {len(problems) - _NAMED_PROBLEMS} more"
        raise UserError(
            f"The weights in {self.files.name} don't match its {self.files.config.name}: {named}. "
            "Check that every file is there, and from the same model."
        )
