"""Our tensors to and from the names and row orders of each file format."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from finetune.weights.families import FAMILIES
from finetune.weights.tensors import Lazy, Tensors
from model.native.args import ModelArgs

_ROTATED_ROWS = re.compile(r"\.w[qk]\.(weight|bias|lora\.B|lora\.magnitude)$")


def reorder_rope(tensors: Tensors, head_dim: int, interleave: bool) -> Tensors:
    """Mistral, Meta and GGUF rotate neighbouring rows of q and k; we pair rows half a head apart."""
    halves = (2, head_dim // 2) if interleave else (head_dim // 2, 2)

    def reorder(tensor: Tensor) -> Tensor:
        return tensor.unflatten(0, (-1, *halves)).transpose(1, 2).flatten(0, 2)

    return {
        name: lazy.map(reorder) if _ROTATED_ROWS.search(name) else lazy
        for name, lazy in tensors.items()
    }


@dataclass(frozen=True)
class HfLayout:
    family: str
    args: ModelArgs
    prefix: str | None = None
    head: str = "lm_head"

    def name(self, ours: str) -> str:
        family = FAMILIES[self.family]
        parts, names = ours.split("."), family.part_names(self.args)
        if parts[0] == "output":
            return ".".join([self.head, *parts[1:]])
        return (self.prefix or family.prefix) + ".".join(names.get(part, part) for part in parts)

    def groups(self, names: list[str]) -> dict[str, list[str]]:
        """Each file name with our tensors in it: three for Falcon's joined q, k and v, else one."""
        groups = defaultdict(list)
        for name in names:
            groups[self.name(name)].append(name)
        return groups

    def rows_in_joined(self, name: str) -> Tensor:
        """Falcon stores, for each key head, its query heads, then the key, then the value."""
        args, kind = self.args, re.findall(r"\.w([qkv])\b", name)[0]
        rows = torch.arange((args.n_heads + 2 * args.n_kv_heads) * args.head_dim)
        heads = {"q": slice(None, -2), "k": slice(-2, -1), "v": slice(-1, None)}[kind]
        return rows.view(args.n_kv_heads, -1, args.head_dim)[:, heads].flatten()

    def split(self, joined: Lazy, name: str) -> Lazy:
        rows = self.rows_in_joined(name)
        return joined.map(lambda tensor: tensor[rows], (len(rows), *joined.shape[1:]))

    def join(self, parts: Tensors) -> Lazy:
        first = next(iter(parts.values()))
        if len(parts) == 1:
            return first
        shape = (sum(part.shape[0] for part in parts.values()), *first.shape[1:])
        return Lazy(shape, first.dtype, partial(self._joined, parts))

    def _joined(self, parts: Tensors) -> Tensor:
        order = torch.cat([self.rows_in_joined(name) for name in parts]).argsort()
        return torch.cat([part.load() for part in parts.values()])[order]

    def to_file(self, tensors: Tensors) -> Tensors:
        groups = self.groups(list(tensors))
        return {
            theirs: self.join({name: tensors[name] for name in ours})
            for theirs, ours in groups.items()
        }
