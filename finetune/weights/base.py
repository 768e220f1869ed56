"""A base model on disk: its arguments at once, and its tensors, checked, when they are needed."""

import hashlib
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from finetune.errors import UserError, brief
from finetune.files import read_json
from finetune.hub import NOTES_FILE, ModelFiles, locate
from finetune.weights.families import WRAPPERS, modernised, read_hf_config
from finetune.weights.layout import HfLayout, reorder_rope
from finetune.weights.params import read_params
from finetune.weights.tensors import Lazy, Tensors, open_tensors
from model.native.args import ModelArgs
from model.native.transformer import tensor_shapes

_BUFFERS = ("rotary_emb.inv_freq", "rope.freqs")
_VISION = ("vision_", "multi_modal_projector.", "patch_merger.", "pre_mm_projector_norm.")
Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Stored:
    tensors: Tensors  # under our names
    vision: Tensors  # under the file's names: not trained, only carried along
    layout: HfLayout


def _check_sizes(args: ModelArgs, path: Path) -> None:
    counts = {
        name: getattr(args, name)
        for name in ("dim", "n_layers", "head_dim", "hidden_dim", "n_heads")
    }
    counts |= {"n_kv_heads": args.n_kv_heads, "vocab_size": args.vocab_size}
    counts |= {
        f"sliding_window[{n}]": window
        for n, window in enumerate(args.windows)
        if window is not None
    }
    if args.experts:
        counts |= {"num_experts": args.experts.count, "num_experts_per_tok": args.experts.per_token}
    for name, value in counts.items():
        if not isinstance(value, int) or value < 1:
            raise UserError(
                f"{path}: {name} should be a positive whole number. Get the file again."
            )
    if args.n_heads % args.n_kv_heads or args.head_dim % 2 or not isinstance(args.norm_eps, float):
        raise UserError(
            f"{path}: the heads must divide into key heads of even size, and the epsilon be a number."
        )


class BaseModel:
    def __init__(self, files: ModelFiles) -> None:
        self.files = files
        self.config: dict[str, Any] = read_json(files.config)
        if files.format == "hf":
            self.config = modernised(self.config)
        self.family, self.args = (read_hf_config if files.format == "hf" else read_params)(
            self.config, files.config
        )
        _check_sizes(self.args, files.config)

    @staticmethod
    def open(model: str) -> "BaseModel":
        return BaseModel(locate(model))

    @property
    def wrapped(self) -> bool:
        return self.files.format == "hf" and self.config["model_type"] in WRAPPERS

    @property
    def tensors(self) -> Tensors:
        return self.stored.tensors

    @property
    def dtype(self) -> torch.dtype:
        return self.tensors["layers.0.attention.wo.weight"].dtype

    @property
    def new_tokens(self) -> range:
        """The ids that a vocabulary extension added."""
        notes = self.files.folder / NOTES_FILE
        return range(*read_json(notes).get("new_tokens", [0])) if notes.exists() else range(0)

    @cached_property
    def stored(self) -> Stored:
        shapes, paths = tensor_shapes(self.args), self.files.weight_files()
        shards = [open_tensors(path) for path in paths]
        if len(paths) > 1 and paths[0].suffix == ".pth":
            found = {
                name: _joined([s[name] for s in shards if name in s], shapes.get(name))
                for name in shards[0]
            }
        else:
            found = {name: lazy for shard in shards for name, lazy in shard.items()}
            if len(found) < sum(map(len, shards)):
                raise UserError(
                    f"{self.files.name} holds some tensors twice, in {brief(', '.join(self.files.weights))}. "
                    "Remove the files that an earlier save left behind."
                )
        vision = {
            name: found.pop(name)
            for name in list(found)
            if name.removeprefix("model.").startswith(_VISION)
        }
        found = {name: lazy for name, lazy in found.items() if not name.endswith(_BUFFERS)}
        layout = HfLayout(self.family, self.args)
        if self.files.format == "mistral":
            self._drop_tied_head(found, "tok_embeddings.weight", "output.weight")
            self._check(found, shapes)
            tensors = reorder_rope(
                {name: found[name] for name in shapes}, self.args.head_dim, interleave=False
            )
            return Stored(tensors, vision, layout)
        if self.wrapped:
            old = any(name.startswith("language_model.") for name in found)
            places = (
                ("language_model.model.", "language_model.lm_head")
                if old
                else ("model.language_model.",)
            )
            layout = HfLayout(self.family, self.args, *places)
        self._drop_tied_head(
            found, layout.name("tok_embeddings.weight"), layout.name("output.weight")
        )
        groups = layout.groups(list(shapes))
        self._check(
            found,
            {
                n: (sum(shapes[m][0] for m in ours), *shapes[ours[0]][1:])
                for n, ours in groups.items()
            },
        )
        joined = {name for ours in groups.values() if len(ours) > 1 for name in ours}
        tensors = {name: found[layout.name(name)] for name in shapes}
        return Stored(
            {n: layout.split(t, n) if n in joined else t for n, t in tensors.items()},
            vision,
            layout,
        )

    def _drop_tied_head(self, found: Tensors, embedding: str, head: str) -> None:
        if self.args.tied and head in found:
            copy = found.pop(head)
            if not torch.equal(
                _sample(found.setdefault(embedding, copy).load()), _sample(copy.load())
            ):
                raise UserError(
                    f"{self.files.config} ties the embeddings, but {head} differs from them. "
                    "Set tie_word_embeddings to false there."
                )

    def _check(self, found: Tensors, expected: Shapes) -> None:
        problems = [f"{name} is missing" for name in expected if name not in found]
        problems += [f"{name} is not part of the model" for name in found if name not in expected]
        problems += [
            f"{name} is {list(found[name].shape)}, not {list(shape)}"
            for name, shape in expected.items()
            if name in found and found[name].shape != shape
        ]
        if problems:
            more = f", and {len(problems) - 3} more" if len(problems) > 3 else ""
            raise UserError(
                f"The weights in {self.files.name} don't match its {self.files.config.name}: "
                f"{'; '.join(problems[:3])}{more}. Check that every file is there, and from the same model."
            )

    @cached_property
    def fingerprint(self) -> str:
        """Tells models apart from two rows of each tensor, whatever their format and width."""
        digest = hashlib.sha256()
        for name, lazy in (
            {"output.weight": self.tensors["tok_embeddings.weight"]} | self.tensors
        ).items():
            if (
                ".wq." not in name and ".wk." not in name
            ):  # these would be read whole, to be reordered
                digest.update(_sample(lazy.load()).bfloat16().view(torch.int16).numpy().tobytes())
        return digest.hexdigest()[:32]


def _sample(tensor: Tensor) -> Tensor:
    return tensor[[len(tensor) // 2, -1]] if tensor.ndim > 1 else tensor.contiguous()


def _joined(parts: list[Lazy], shape: tuple[int, ...] | None) -> Lazy:
    """One tensor from Meta's shards, which split it along whichever axis falls short."""
    first = parts[0]
    axes = [
        axis
        for axis, sizes in enumerate(zip(first.shape, shape or (), strict=False))
        if sizes[0] != sizes[1]
    ]
    if len(axes) != 1 or any(part.shape != first.shape for part in parts):
        return first
    whole = tuple(
        size * len(parts) if axis in axes else size for axis, size in enumerate(first.shape)
    )
    return Lazy(whole, first.dtype, partial(_concatenate, parts, axes[0]))


def _concatenate(parts: list[Lazy], axis: int) -> Tensor:
    return torch.cat([part.load() for part in parts], axis)
