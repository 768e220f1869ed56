"""Converts a checkpoint's tensors to what transformers holds in memory, and back, lazily.

The rules are transformers': they rename tensors, and fuse a file's separate experts.
"""

import copy
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import WeightConverter
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    Interleave,
    MergeModulelist,
    Transpose,
    apply_renamings,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from finetune.weights.tensors import Lazy, Tensors, concatenated, made_from

_MASKS_AND_FREQUENCIES = r"rotary_emb\.inv_freq|position_ids$|attn\.(masked_)?bias$"
_FIRST_EXPERT = ".0.gate_proj.weight"
_STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
# These keep experts apart too. They are not imported, since any release may drop them.
_ONE_MODELS_OPERATIONS = ("ErnieFuseAndSplitTextVisionExperts", "Inkling2LoopDequantizeExperts")

Sources = dict[str, Tensors]  # the files' tensors that one rule converts, by the pattern they match


def _as_meta(lazy: Lazy) -> Tensor:
    return torch.empty(lazy.shape, dtype=lazy.dtype, device="meta")


class _RuleOutputs:
    """The tensors that one rule makes together. Each is kept only until it is asked for."""

    def __init__(self, make: Callable[[Callable[[Lazy], Tensor]], dict[str, Tensor]]) -> None:
        self.make = make
        self.waiting: dict[str, Tensor] = {}

    def lazies(self, sources: list[Lazy]) -> Tensors:
        made = self.make(_as_meta)
        return {
            name: made_from(sources, tuple(tensor.shape), tensor.dtype, partial(self._take, name))
            for name, tensor in made.items()
        }

    def _take(self, name: str, device: torch.device) -> Tensor:
        if name not in self.waiting:
            self.waiting = self.make(lambda lazy: lazy.load_on(device))
        return self.waiting.pop(name).to(device)


def _stack_experts(found: Tensors, module: str, experts: Any) -> None:
    """Replaces the separate experts in `found` with the stacks that the module `experts` holds.

    Parts that don't fit stay as they are, and their stack is then reported as missing.
    """
    if getattr(experts, "is_transposed", True) or not experts.is_concatenated:
        return
    for stack, projections in _STACKS.items():
        count, rows, columns = getattr(experts, stack).shape
        keys = [f"{module}.{n}.{part}.weight" for n in range(count) for part in projections]
        shape = (rows // len(projections), columns)
        fits = all(key in found and found[key].shape == shape for key in keys)
        if fits and f"{module}.{stack}" not in found:
            joined = concatenated([found.pop(key) for key in keys])
            found[f"{module}.{stack}"] = joined.map_rows(
                partial(Tensor.unflatten, dim=0, sizes=(-1, rows)), (count, rows, columns)
            )


def _keeps_experts_apart(operation: Any) -> bool:
    """Says whether an operation makes each expert of a stack from that expert's tensors alone."""
    if isinstance(operation, MergeModulelist):
        return operation.dim == 0
    if isinstance(operation, Concatenate | Interleave):
        return operation.dim > 0
    if isinstance(operation, Transpose):
        return min(operation.dim0, operation.dim1) > 0
    return type(operation).__name__ in _ONE_MODELS_OPERATIONS


def _has_every_expert(tensors: Tensors, count: int) -> bool:
    """Says whether they are one stack of `count` experts, or runs of so many matrices."""
    shape = next(iter(tensors.values())).shape
    if len(shape) == 3:
        return len(tensors) == 1 and shape[0] == count
    return len(shape) == 2 and len(tensors) % count == 0


def _of_experts(tensors: Tensors, count: int, span: slice) -> Tensors:
    """Returns the part of such tensors that belongs to a span of the experts."""
    some = {}
    for number, (key, lazy) in enumerate(tensors.items()):
        if len(lazy.shape) == 3:
            some[key] = lazy.sliced(span)
        elif span.start <= number % count < span.stop:
            some[key] = lazy
    return some


def _flattened(sources: Sources) -> list[Lazy]:
    return [lazy for tensors in sources.values() for lazy in tensors.values()]


@dataclass(frozen=True)
class _Group:
    in_file: list[str]
    in_memory: list[str]
    is_converted: bool  # and not only renamed


class Conversion:
    def __init__(self, model: Any, found: Tensors) -> None:
        """Converts `found`, the files' tensors, for transformers' `model` on the meta device."""
        # Some rules cast to the model's dtype, which must lose nothing.
        self.model = model = copy.deepcopy(model).float()
        self.tensors: Tensors = {}  # by their names in memory
        self.groups: list[_Group] = []
        rules = get_model_conversion_mapping(model)
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        renamings = [rule for rule in rules if rule not in converters]
        by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        wanted = model.state_dict()
        prefix = model.base_model_prefix

        found = dict(found)
        # Quantisers write a tensor for each expert, also where transformers has no rule for that.
        for key in [key for key in found if key.endswith(_FIRST_EXPERT)]:
            name, pattern = rename_source_key(key, renamings, converters, prefix, wanted)
            module = name.removesuffix(_FIRST_EXPERT)
            if not pattern and f"{module}.gate_up_proj" in wanted:
                _stack_experts(found, key.removesuffix(_FIRST_EXPERT), model.get_submodule(module))
        self.found = found

        by_target: dict[str, Sources] = {}  # by the first tensor that they make
        for key in sorted(found, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, prefix, wanted)
            if name not in wanted and key in wanted:
                name = key
                pattern = None
            if name in wanted and pattern:
                by_target.setdefault(name, {}).setdefault(pattern, {})[key] = found[key]
            elif name in wanted:
                self.tensors[name] = found[key]
                self.groups.append(_Group([key], [name], is_converted=False))
        for name, sources in by_target.items():
            rule = by_pattern[next(iter(sources))]
            outputs = _RuleOutputs(partial(self._convert, rule, name, sources))
            try:
                made = outputs.lazies(_flattened(sources))
            except (RuntimeError, ValueError, KeyError):
                continue  # its parts don't fit together, so it is reported as missing
            for target, lazy in made.items():
                self.tensors[target] = self._sliceable(lazy, target, rule, name, sources)
            keys = [key for tensors in sources.values() for key in tensors]
            self.groups.append(_Group(keys, list(made), is_converted=True))
        model._weight_conversions = [rule for rule in rules if rule.was_used()]

    def _sliceable(self, stack: Lazy, target: str, rule: Any, name: str, sources: Sources) -> Lazy:
        """Lets a stack that the rule makes as `target` make some of its experts alone."""
        if len(stack.shape) != 3 or not all(map(_keeps_experts_apart, rule.operations)):
            return stack
        count = stack.shape[0]
        if not all(_has_every_expert(tensors, count) for tensors in sources.values()):
            return stack
        first, *others = _flattened(sources)
        is_optional = all(getattr(operation, "check_dims", False) for operation in rule.operations)
        if is_optional and not others and first.shape == self.model.get_parameter(target).shape:
            return first  # the rule goes by the whole shape, and would transpose any part

        def part(span: slice) -> Lazy:
            some = {pattern: _of_experts(each, count, span) for pattern, each in sources.items()}

            def make(device: torch.device) -> Tensor:
                return self._convert(rule, name, some, lambda lazy: lazy.load_on(device))[target]

            shape = (span.stop - span.start, *stack.shape[1:])
            return made_from(_flattened(some), shape, stack.dtype, make)

        return replace(stack, part=part)

    def _convert(
        self, rule: Any, name: str, sources: Sources, read: Callable[[Lazy], Tensor]
    ) -> dict[str, Tensor]:
        rule = copy.deepcopy(rule)
        for pattern, matching in sources.items():
            for key, lazy in matching.items():
                rule.add_tensor(name, key, pattern, partial(read, lazy))
        made = rule.convert(name, model=self.model, config=self.model.config)
        dtype = _flattened(sources)[0].dtype
        tensors = {
            name: value[0] if isinstance(value, list) else value for name, value in made.items()
        }
        return {name: tensor.to(dtype) for name, tensor in tensors.items()}

    def unused(self) -> list[str]:
        """Names the files' tensors that the model neither uses nor is known to ignore."""
        used = {key for group in self.groups for key in group.in_file}
        known = [_MASKS_AND_FREQUENCIES, *(self.model._keys_to_ignore_on_load_unexpected or ())]
        is_known = re.compile("|".join(f"({pattern})" for pattern in known)).search
        return [key for key in self.found if key not in used and not is_known(key)]

    def apart_from(self, names: set[str]) -> Tensors:
        """Returns the files' tensors that go into none of these in-memory tensors."""
        taken = set()
        for group in self.groups:
            if names.intersection(group.in_memory):
                taken.update(group.in_file)
        return {key: lazy for key, lazy in self.found.items() if key not in taken}

    def to_file(self, tensors: Tensors) -> Tensors:
        """Returns the tensors as the base's files have them, which other programs can read."""
        remaining = dict(tensors)
        in_file: Tensors = {}
        for group in self.groups:
            if not all(name in remaining for name in group.in_memory):
                continue
            members = {name: remaining.pop(name) for name in group.in_memory}
            if not group.is_converted:
                in_file[group.in_file[0]] = members[group.in_memory[0]]
                continue
            reverted = _RuleOutputs(partial(self._revert, members)).lazies(list(members.values()))
            if reverted.keys() != set(group.in_file):
                reverted = self._named_as_found(reverted, group.in_file)
            # Where the rules don't lead back, transformers reads the in-memory names too.
            if reverted.keys() == set(group.in_file):
                in_file |= {
                    key: self._transposed_as_found(key, lazy) for key, lazy in reverted.items()
                }
            else:
                in_file |= members
        return in_file | remaining

    def _named_as_found(self, reverted: Tensors, keys: list[str]) -> Tensors:
        """Undoes a reversed renaming that also caught names which the files never had changed."""
        renamed = renaming_of(self.model)
        as_found = {renamed(key): key for key in keys}
        return {as_found.get(renamed(key), key): lazy for key, lazy in reverted.items()}

    def _transposed_as_found(self, key: str, lazy: Lazy) -> Lazy:
        """Undoes a rule that transposes only where the shape needs it, and so has no reverse."""
        shape = self.found[key].shape
        if lazy.shape != shape and lazy.shape == (*shape[:-2], *reversed(shape[-2:])):
            return lazy.map(lambda tensor: tensor.mT, shape)
        return lazy

    def _revert(self, tensors: Tensors, read: Callable[[Lazy], Tensor]) -> dict[str, Tensor]:
        return revert_weight_conversion(
            self.model, {name: read(lazy) for name, lazy in tensors.items()}
        )


def _renamings(model: Any) -> list[Any]:
    rules = get_model_conversion_mapping(model, add_legacy=False)
    return [rule for rule in rules if not isinstance(rule, WeightConverter)]


def renaming_of(model: Any) -> Callable[[str], str]:
    """Returns a function that gives a key of the model's files its name in memory."""
    rules = _renamings(model)
    return lambda key: apply_renamings(key, rules)


def names_that_survive_renaming(model: Any, modules: list[str]) -> dict[str, str]:
    """Maps each module whose name the rules would change to the name that they turn into it."""
    rules = _renamings(model)
    names = {}
    for module in modules:
        key = f"{module}.weight"
        if apply_renamings(key, rules) == key:
            continue
        earlier = apply_renamings(key, [rule.reverse_transform() for rule in reversed(rules)])
        if apply_renamings(earlier, rules) == key:
            names[module] = earlier.removesuffix(".weight")
    return names
