"""A transformers model that runs our batches."""

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from model.backbone import BuildOptions, Network
from model.batch import Batch
from model.hf import fusing, layers, merging, replacements, scans, shrinking, stock, tower
from model.hf.attention import attending
from model.hf.findings import FOREST, Findings, is_listed_expert, pattern
from model.images import ImageRules
from model.kernels.attention import Attention, ForestAttention
from model.kernels.cached_step import CachedStep
from model.kernels.context import ContextAttention
from model.kernels.log_probs import Head
from model.kernels.recurrence import BlockScans, CachedRecurrence, ForestRecurrence
from model.kernels.trunk import TrunkAttention, slot
from model.layers.adapter import Adapter
from model.layers.embedding import Embedding
from model.layers.experts import Experts, stacks_of
from model.layers.linear import Fuser, projections
from model.lora import module_of, weight_name
from model.parameters import stored_buffers
from model.ranks import ALONE, RankGroup

_ORIGINAL_FREQUENCIES = "original_inv_freq"


@dataclass(frozen=True)
class AfterHead:
    """What the config says of the logits. If the model does anything else, the proof finds out."""

    scale: float
    softcap: float | None

    @staticmethod
    def of(text_config: Any) -> "AfterHead":
        def setting(name: str) -> float | None:
            return getattr(text_config, name, None)

        scale = (setting("logit_scale") or 1) * (setting("lm_head_multiplier") or 1)
        softcap = setting("final_logit_softcapping") or setting("logits_soft_cap")
        return AfterHead(scale / (setting("logits_scaling") or 1), softcap)


class _InComputeDtype:
    """A first base class for a wrapper, which would cast images to its first weight's dtype."""

    compute_dtype: torch.dtype

    @property
    def dtype(self) -> torch.dtype:
        return self.compute_dtype


class _ChangingRope(nn.Module):
    """A first base class for a RoPE that reads the length, of which a context rank has a slice."""

    context_ranks: RankGroup = ALONE

    def forward(self, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.context_ranks.size == 1:
            return super().forward(x, position_ids, *args, **kwargs)
        furthest = self.context_ranks.stack(position_ids.max()).max()
        one_more = torch.cat([position_ids, furthest.expand(*position_ids.shape[:-1], 1)], -1)
        rotations = super().forward(x, one_more, *args, **kwargs)
        return tree_map_only(Tensor, lambda each: each[..., :-1, :], rotations)


class HfNetwork(Network):
    """Holds the model's children as its own, so that its parameters have transformers' names."""

    def __init__(
        self,
        settings: stock.Settings,
        findings: Findings,
        dtype: torch.dtype,
        options: BuildOptions,
        first_blocks: int | None = None,
        has_tower: bool = False,
    ) -> None:
        super().__init__()
        self.findings = findings
        self.dtype = dtype
        self.static_shapes = options.static_shapes
        self.is_ours = findings.attention == FOREST
        attention = "eager" if self.is_ours else findings.attention
        model = stock.language_model(settings, dtype, attention, first_blocks)
        self.derived_buffers = stock.derived_buffers(model) if options.runs else {}
        layers.refuse_shared_weights(model)
        self.block_names = list(stock.blocks_of(model))
        self.max_positions = stock.max_positions(model)
        self.after_head = AfterHead.of(model.config.get_text_config())
        ropes = [name for name in self.derived_buffers if name.endswith(_ORIGINAL_FREQUENCIES)]
        self.changing_ropes = ropes if shrinking.exact_length(settings) else []
        self.has_scans = self.is_ours and scans.follow_the_forest(model)
        self.loaded_dtypes = layers.loaded_dtypes(model, dtype)
        self.forms = layers.convert_blocks(model, findings, dtype, options.static_shapes)
        head = layers.convert_embedding_and_head(model, findings.chunks_head, dtype)
        self._hold_as_ours(model)
        replacements.use_our_kernels(model)
        merging.merge_without_waiting(model)
        for owner in {name.rpartition(".")[0] for name in self.changing_ropes}:
            layers.add_base_class(model.get_submodule(owner), _ChangingRope)
        if self.has_scans:
            for number, block in enumerate(stock.blocks_of(model).values()):
                layers.add_base_class(block, scans.BlockWithScans)
                block.scan_slot = slot(number)
        for number, module in enumerate(model.modules()):
            if self.is_ours and hasattr(module, "config"):
                module.config._attn_implementation = FOREST
                module.trunk_slot = slot(number)
            if hasattr(module, "get_image_features"):
                layers.add_base_class(module, _InComputeDtype)
                module.compute_dtype = dtype
        self.tower_names: list[str] = []
        if has_tower:
            self._add_tower(model, tower.HfTower(settings, dtype, options.runs))

        self.parts = (model, head)  # in a tuple, so that neither becomes a second child
        self._modules = model._modules
        self._parameters = model._parameters
        self._buffers = model._buffers
        self._non_persistent_buffers_set = model._non_persistent_buffers_set

    def _add_tower(self, model: nn.Module, vision: tower.HfTower) -> None:
        for name, _ in vision.model.named_parameters():
            if not name.startswith(tuple(f"{module}." for module in vision.names)):
                # It would be sharded with the language model, where the tower can't read it.
                raise stock.Unsupported(f"its tower may read {name}, which lies outside it")
        self.tower_names = vision.names
        self.derived_buffers |= vision.derived_buffers
        self.loaded_dtypes |= vision.loaded_dtypes
        self.forms |= vision.forms
        self._hold_as_ours(vision.model)
        for name in vision.names:
            stock.put(model, name, vision.model.get_submodule(name))

    def is_of_tower(self, name: str) -> bool:
        return any(f"{name}.".startswith(f"{module}.") for module in self.tower_names)

    def tower_modules(self) -> list[nn.Module]:
        return [self.get_submodule(name) for name in self.tower_names]

    def tower_blocks(self) -> list[nn.Module]:
        return [block for part in self.tower_modules() for block in stock.blocks_of(part).values()]

    def image_features(self, inputs: dict[str, Tensor], rules: ImageRules) -> Tensor:
        return tower.features_of(self.parts[0], inputs, rules, self.dtype)

    def _hold_as_ours(self, model: nn.Module) -> None:
        """Makes every parameter float32 and trainable, as a blueprint expects, or else a buffer."""
        for name, parameter in list(model.named_parameters()):
            owner, _, attribute = name.rpartition(".")
            if parameter.is_floating_point():
                parameter.data = parameter.data.float()
                parameter.requires_grad_(True)
            else:
                delattr(model.get_submodule(owner), attribute)
                model.get_submodule(owner).register_buffer(attribute, parameter.data)
        for name, buffer in stored_buffers(model).items():
            buffer.data = buffer.data.to(self.loaded_dtypes[name])

    def fixed_dtypes(self) -> dict[str, torch.dtype]:
        embedding_names = [
            name for name, module in self.named_modules() if isinstance(module, Embedding)
        ]
        ours = {weight_name(name) for name in [*projections(self), *embedding_names]}
        fixed = {}
        for name, _ in self.named_parameters():
            is_read = pattern(module_of(name)) in self.findings.read or self.is_of_tower(name)
            if name in self.loaded_dtypes and (is_read or name not in ours):
                fixed[name] = self.loaded_dtypes[name]
        return fixed

    def fill_buffers(self) -> None:
        for name, values in self.derived_buffers.items():
            self.get_buffer(name).copy_(values)

    def train(self, mode: bool = True) -> Self:
        """Sets only the adapters' mode: the model's own dropout and jitter stay off."""
        self.training = mode
        for module in self.modules():
            if isinstance(module, Adapter):
                module.train(mode)
        return self

    def forward(self, batch: Batch, attention: Attention, hidden: Tensor | None) -> Tensor:
        model, head = self.parts
        self._give_every_adapter_a_gradient()
        whole, ranks = attention, ALONE  # the attention over all the micro-batch's tokens
        if isinstance(attention, ContextAttention):
            whole, ranks = attention.inner, attention.ranks
        self._prepare_ropes(ranks)
        arguments: dict[str, Any] = {}
        if isinstance(whole, CachedStep):  # its padding is at position 0
            arguments["position_ids"] = batch.positions[None]
        elif self.is_ours:
            # Padding may lie beyond the learned positions, or change a RoPE that reads the length.
            if ranks.size == 1:
                furthest = batch.positions.index_select(0, batch.target_index).max()
            else:
                kernel = _kernel_of(whole)
                furthest = kernel.device.upload(torch.tensor([kernel.furthest_target]))
            arguments["position_ids"] = batch.positions.minimum(furthest)[None]
        if self.has_scans:
            arguments[scans.KEYWORD] = self._scans(batch, whole, ranks)
        head.target_index = batch.target_index
        inputs = {"input_ids": batch.tokens[None]} | arguments
        if batch.images:
            inputs |= self._image_arguments(
                batch, inputs.get("position_ids", batch.positions[None])
            )
        with (
            attending(attention, batch.images.rules if batch.images else None),
            merging.without_checks() if batch.images else nullcontext(),
        ):
            outputs = model(**inputs, use_cache=False, return_dict=True)
        result = outputs.logits[0]
        if head.chunked:
            assert head.hidden is not None
            result = (head.hidden * self.after_head.scale).to(self.dtype)
            head.hidden = None
        if result.grad_fn is not None:
            # The scans' backward passes find their micro-batch only while something refers to it.
            result.grad_fn.metadata["arguments"] = arguments
        return result

    def _image_arguments(self, batch: Batch, positions: Tensor) -> dict[str, Any]:
        images = batch.images
        assert images
        arguments: dict[str, Any] = {}
        if images.offsets is not None:
            arguments["position_ids"] = positions + images.offsets[:, None]
        if images.features is not None:
            placeholder = images.rules.placeholder
            # The model would take a placeholder that it drew itself for a part of an image.
            tokens = torch.where(batch.tokens == placeholder, 0, batch.tokens)
            arguments["input_ids"] = torch.where(tokens < 0, placeholder, tokens)[None]
            dim = self.parts[1].output_embedding.weight.shape[1]
            output = tower.as_tower_output(images.features, images.rules, dim)
            arguments["mm_encoder_outputs"] = {"image": output}
        return arguments

    def _give_every_adapter_a_gradient(self) -> None:
        """Starts experts' gradients at zero: all ranks reduce them, even with no tokens there."""
        if not torch.is_grad_enabled():
            return
        for name, linear in projections(self).items():
            if linear.lora is not None and is_listed_expert(name):
                for parameter in linear.lora.parameters():
                    if parameter.grad is None:
                        parameter.grad = torch.zeros_like(parameter)

    def _prepare_ropes(self, ranks: RankGroup) -> None:
        """Resets a dynamic RoPE, which would keep the frequencies of the longest sample so far."""
        for name in self.changing_ropes:
            owner, _, original = name.rpartition(".")
            rope: Any = self.get_submodule(owner)
            rope.context_ranks = ranks
            layer_type = original.removesuffix(_ORIGINAL_FREQUENCIES)
            setattr(rope, f"{layer_type}inv_freq", getattr(rope, original).clone())
            setattr(rope, f"{layer_type}max_seq_len_cached", rope.original_max_seq_len)

    def _scans(
        self, batch: Batch, attention: Attention, ranks: RankGroup
    ) -> BlockScans | scans.Restarts:
        outside_blocks = slot(-1)
        if isinstance(attention, CachedStep):
            return BlockScans(CachedRecurrence(attention), outside_blocks, ranks)
        if self.static_shapes:
            return scans.Restarts(ranks.stack(batch.positions).flatten(), ranks)
        assert isinstance(attention, ForestAttention | TrunkAttention)
        return BlockScans(ForestRecurrence(attention), outside_blocks, ranks)

    def fuse(self, fuser: Fuser) -> None:
        fusing.fuse(self, self.findings.fusable, fuser)

    def blocks(self) -> dict[int, nn.Module]:
        return {layer: self.get_submodule(name) for layer, name in enumerate(self.block_names)}

    def head(self) -> Head | None:
        _, head = self.parts
        if not head.chunked:
            return None
        return head.output_embedding.as_head(self.after_head.softcap)

    def compilable(self) -> list[nn.Module]:
        modules = []
        for block in self.blocks().values():
            if _has_fixed_shapes(block):
                modules.append(block)
            else:
                children = [child for child in block.children() if projections(child)]
                modules += filter(_has_fixed_shapes, children)
        return modules


def _kernel_of(attention: Attention) -> ForestAttention:
    kernel = attention.kernel if isinstance(attention, TrunkAttention) else attention
    assert isinstance(kernel, ForestAttention)
    return kernel


def _has_fixed_shapes(module: nn.Module) -> bool:
    """Returns whether the module can be compiled. Loops and all-to-alls stay eager."""
    for inner in module.modules():
        if isinstance(inner, nn.ModuleList):
            return False
        if stacks_of(inner) and not (isinstance(inner, Experts) and inner.has_fixed_shapes):
            return False
    return True
