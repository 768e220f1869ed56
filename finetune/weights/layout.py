"""A backbone's tensors to and from the names and row orders of each file format."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor

from finetune.weights.families import FAMILIES
from finetune.weights.tensors import Lazy, Tensors, concatenated
from model.native.args import ModelArgs

_ROTATED_ROWS = re.compile(r"\.w[qk]\.(weight|bias|lora\.B|lora\.magnitude)$")
_HEADS_IN_JOINED = {"wq": slice(None, -2), "wk": slice(-2, -1), "wv": slice(-1, None)}


def has_rotated_rows(name: str) -> bool:
    return _ROTATED_ROWS.search(name) is not None


def reorder_rope(tensors: Tensors, head_dim: int, interleave: bool) -> Tensors:
    """Mistral, Meta and GGUF rotate adjacent rows of q and k. We pair rows half a head apart."""
    halves = (2, head_dim // 2) if interleave else (head_dim // 2, 2)

    def reorder(tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, (-1, *halves)).transpose(1, 2).flatten(0, 2)

    reordered = dict(tensors)
    for name in filter(has_rotated_rows, tensors):
        reordered[name] = tensors[name].map(reorder)
    return reordered


@dataclass(frozen=True)
class FileLayout:
    """How Hugging Face's files hold a backbone's tensors. Here, each under its own name."""

    def name(self, ours: str) -> str:
        """Several tensors with one name are stored as one, with their rows joined."""
        return ours

    def rows_in_joined(self, name: str) -> Tensor:
        raise NotImplementedError("a layout that joins tensors needs this")

    def groups(self, names: list[str]) -> dict[str, list[str]]:
        """Each name in the files, with our tensors that it holds."""
        groups: dict[str, list[str]] = {}
        for name in names:
            groups.setdefault(self.name(name), []).append(name)
        return groups

    def split(self, joined: Lazy, name: str) -> Lazy:
        rows = self.rows_in_joined(name)
        return joined.map(lambda tensor: tensor[rows], (len(rows), *joined.shape[1:]))

    def join(self, parts: Tensors) -> Lazy:
        if len(parts) == 1:
            return next(iter(parts.values()))
        order = torch.cat([self.rows_in_joined(name) for name in parts]).argsort()
        return concatenated(list(parts.values())).map(lambda tensor: tensor[order])

    def to_file(self, tensors: Tensors) -> Tensors:
        in_file = {}
        for theirs, ours in self.groups(list(tensors)).items():
            in_file[theirs] = self.join({name: tensors[name] for name in ours})
        return in_file


@dataclass(frozen=True)
class HfLayout(FileLayout):
    """The native backbone's tensors, under their family's names."""

    family: str
    args: ModelArgs
    prefix: str | None = None  # in place of the family's
    head: str = "lm_head"

    def name(self, ours: str) -> str:
        parts = ours.split(".")
        if parts[0] == "output":
            return ".".join([self.head, *parts[1:]])
        family = FAMILIES[self.family]
        names = family.part_names(self.args)
        renamed = ".".join(names.get(part, part) for part in parts)
        return (self.prefix or family.prefix) + renamed

    def rows_in_joined(self, name: str) -> Tensor:
        """Falcon stores, for each key head, its query heads, then the key, then the value."""
        args = self.args
        (projection,) = _HEADS_IN_JOINED.keys() & name.split(".")
        rows = torch.arange((args.n_heads + 2 * args.n_kv_heads) * args.head_dim)
        by_key_head = rows.view(args.n_kv_heads, -1, args.head_dim)
        return by_key_head[:, _HEADS_IN_JOINED[projection]].flatten()
