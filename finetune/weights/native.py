"""A model of one of the native families, in Hugging Face's, Mistral's or Meta's files."""

import hashlib
from dataclasses import asdict
from operator import itemgetter
from pathlib import Path
from typing import Any

from finetune.errors import UserError, without_warnings
from finetune.io.hub import Format, ModelFiles, locate
from finetune.weights.base import BaseModel, StoredWeights, changed_config
from finetune.weights.config_json import modernised, read_hf_config
from finetune.weights.families import WRAPPERS, HfLayout, has_rotated_rows, reorder_rope
from finetune.weights.params import read_params, require_known_keys
from finetune.weights.quantized import declared
from finetune.weights.quantized.schemes import (
    is_quantized,
    read_config,
    refuse_other_schemes,
    unquantized_config,
)
from finetune.weights.tensors import Lazy, Tensors, concatenated, open_tensors
from model.native.args import ModelArgs
from model.native.backbone import NativeBackbone

_BUFFERS = ("rotary_emb.inv_freq", "rope.freqs")
_VISION = ("vision_", "multi_modal_projector.", "patch_merger.", "pre_mm_projector_norm.")
_SIZES = ("dim", "n_layers", "head_dim", "hidden_dim", "n_heads", "n_kv_heads", "vocab_size")


class NativeModel(BaseModel):
    head = "output.weight"

    def __init__(self, files: ModelFiles, table_changes: dict[str, Any] | None = None) -> None:
        self.table_changes = table_changes or {}
        self.config = changed_config(read_config(files.config), self.table_changes)
        refuse_other_schemes(self.config, files.config)
        if files.format == "hf":
            self.config = modernised(self.config)
            self.family, self.args = read_hf_config(unquantized_config(self.config), files.config)
            self.wrapped = self.config["model_type"] in WRAPPERS
        else:
            self.family, self.args = read_params(unquantized_config(self.config), files.config)
            require_known_keys(unquantized_config(self.config), files.config)
        _check_sizes(self.args, files.config)
        super().__init__(files, NativeBackbone(self.args, self.config.get("router_aux_loss_coef")))

    @staticmethod
    def open(model: str) -> "NativeModel":
        return NativeModel(locate(model))

    @property
    def adapter_layout(self) -> HfLayout:
        """Returns PEFT's names: those in memory, which a multimodal model's files don't use."""
        if self.wrapped:
            return HfLayout(self.family, self.args, prefix="model.language_model.")
        return HfLayout(self.family, self.args)

    @property
    def architecture(self) -> str:
        """Returns a digest of the main arguments. Runs store it, so its input must not change."""
        args = self.args
        windows = [args.window(layer) for layer in range(args.n_layers)]
        attention = args.n_heads, args.n_kv_heads, args.norm_eps, windows
        rope = {"theta": args.rope.theta, "kind": args.rope.kind, "factor": args.rope.factor}
        return hashlib.sha256(repr((attention, rope, args.activation)).encode()).hexdigest()[:12]

    def effective_config(self, config: dict[str, Any], file_format: Format) -> dict[str, Any]:
        read = read_hf_config if file_format == "hf" else read_params
        with without_warnings():  # opening the model has given them
            _, args = read(unquantized_config(config), self.files.config)
        return asdict(args) | {
            "windows": [args.window(layer) for layer in range(args.n_layers)],
            "tied": None,  # the fingerprint has the head, which Mistral's format stores either way
            "quantization": declared.statement(config),
        }

    def tensors_to_fingerprint(self) -> list[Lazy]:
        """Returns the tensors with the head first, tied or not: Mistral's format always has it."""
        if is_quantized(self.config):  # or every tensor would be dequantised for two of its rows
            return [lazy for _, lazy in sorted(self.open_files().items())]
        tensors = {self.head: self.tensors[self.embedding]} | self.tensors
        # The q and k projections would have to be read in full, to reorder their rows.
        return [lazy for name, lazy in tensors.items() if not has_rotated_rows(name)]

    def stored_in(self, found: Tensors) -> StoredWeights:
        language = {}
        vision = {}
        for name, lazy in found.items():
            if name.removeprefix("model.").startswith(_VISION):
                vision[name] = lazy
            elif not name.endswith(_BUFFERS):
                language[name] = lazy
        layout = self._hf_layout(language)
        if self.files.format == "mistral":
            return StoredWeights(self._from_mistral(language), layout, vision)
        language = _with_experts_split(language, layout)
        return StoredWeights(self._from_hf(language, layout), layout, vision)

    def open_files(self) -> Tensors:
        paths = self.files.weight_files()
        if len(paths) == 1 or paths[0].suffix != ".pth":
            return super().open_files()
        shards = [open_tensors(path) for path in paths]
        shapes = self.backbone.shapes
        found = {}
        for name in shards[0]:
            parts = [shard[name] for shard in shards if name in shard]
            found[name] = _from_metas_shards(parts, shapes.get(name, ()))
        return found

    def _hf_layout(self, found: Tensors) -> HfLayout:
        has_older_names = any(name.startswith("language_model.") for name in found)
        if self.wrapped and has_older_names:
            prefix, head = "language_model.model.", "language_model.lm_head"
            return HfLayout(self.family, self.args, prefix, head)
        return self.adapter_layout

    def _from_mistral(self, found: Tensors) -> Tensors:
        shapes = self.backbone.shapes
        self.adjust_embeddings(found, self.embedding, self.head)
        self.drop_tied_head(found, self.embedding, self.head)
        self.require_shapes(found, shapes)
        in_order = {name: found[name] for name in shapes}
        return reorder_rope(in_order, self.args.head_dim, interleave=False)

    def _from_hf(self, found: Tensors, layout: HfLayout) -> Tensors:
        shapes = self.backbone.shapes
        embeddings = layout.name(self.embedding), layout.name(self.head)
        self.adjust_embeddings(found, *embeddings)
        self.drop_tied_head(found, *embeddings)
        groups = layout.groups(list(shapes))
        expected = {}
        for theirs, ours in groups.items():
            rows = sum(shapes[name][0] for name in ours)
            expected[theirs] = (rows, *shapes[ours[0]][1:])
        self.require_shapes(found, expected)
        tensors = {}
        for name in shapes:
            theirs = layout.name(name)
            tensors[name] = found[theirs]
            if len(groups[theirs]) > 1:
                tensors[name] = layout.split(found[theirs], name)
        return tensors


def _with_experts_split(found: Tensors, layout: HfLayout) -> Tensors:
    """Splits fused experts into a tensor each, under the names of the family's original files."""
    args = layout.args
    tensors = dict(found)
    for layer in range(args.n_layers):
        experts = args.experts_of(layer)
        if not experts:
            continue
        ours = f"layers.{layer}.feed_forward"
        fused = layout.name(f"layers.{layer}") + ".mlp"
        gate_up = found.get(f"{fused}.experts.gate_up_proj")
        down = found.get(f"{fused}.experts.down_proj")
        width = experts.hidden_dim
        if not gate_up or gate_up.shape != (experts.count, 2 * width, args.dim):
            continue
        if not down or down.shape != (experts.count, args.dim, width):
            continue
        del tensors[f"{fused}.experts.gate_up_proj"], tensors[f"{fused}.experts.down_proj"]
        if router := tensors.pop(f"{fused}.gate.weight", None):
            tensors[layout.name(f"{ours}.gate.weight")] = router
        parts: dict[str, tuple[Lazy, slice, tuple[int, int]]] = {
            "w1": (gate_up, slice(None, width), (width, args.dim)),
            "w3": (gate_up, slice(width, None), (width, args.dim)),
            "w2": (down, slice(None), (args.dim, width)),
        }
        for expert in range(experts.count):
            for kind, (stack, rows, shape) in parts.items():
                name = layout.name(f"{ours}.experts.{expert}.{kind}.weight")
                tensors[name] = stack.sliced(slice(expert, expert + 1)).map(
                    itemgetter((0, rows)), shape
                )
    return tensors


def _check_sizes(args: ModelArgs, path: Path) -> None:
    counts = {name: getattr(args, name) for name in _SIZES}
    for number, window in enumerate(args.windows):
        if window is not None:
            counts[f"sliding_window[{number}]"] = window
    if args.experts:
        counts["num_experts"] = args.experts.count
        counts["num_experts_per_tok"] = args.experts.per_token
    for name, value in counts.items():
        if not isinstance(value, int) or value < 1:
            raise UserError(
                f"{path}: {name} should be a positive whole number. Get the file again."
            )
    if args.n_heads % args.n_kv_heads or args.head_dim % 2 or not isinstance(args.norm_eps, float):
        raise UserError(
            f"{path}: the heads must divide into key heads of even size, "
            "and the epsilon be a number."
        )


def _from_metas_shards(parts: list[Lazy], shape: tuple[int, ...]) -> Lazy:
    """Concatenates Meta's shards along the axis that falls short. Small tensors are replicated."""
    first = parts[0]
    sizes = enumerate(zip(first.shape, shape, strict=False))
    short_axes = [axis for axis, (size, wanted) in sizes if size != wanted]
    if len(short_axes) != 1 or any(part.shape != first.shape for part in parts):
        return first
    return concatenated(parts, axis=short_axes[0])
