"""The mixture-of-experts layer of both backbones: its dispatchers, and its stacked projections.

A row is one token at one expert.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model.kernels.compiling import unaliased
from model.kernels.cpu import operators as cpu_ops
from model.kernels.grouped_matmul import grouped_matmul, grouped_outer
from model.layers.adapter import Adapter, Update
from model.layers.balance import Counted, counted
from model.layers.frozen_matmul import frozen_grouped_matmul, frozen_matmul
from model.layers.linear import Fuser, Linear, Projection
from model.layers.quantize import dense
from model.ranks import RankGroup


class Dispatcher(ABC):
    """Takes the tokens of one forward call to their experts, and brings the outputs back."""

    experts: Tensor  # (rows,): each row's expert, in rising order
    ends: Tensor  # (experts,): where each expert's rows end. Only grouped matmuls need it.

    @abstractmethod
    def dispatch(self, x: Tensor) -> Tensor:
        """Turns (tokens, dim) into (rows, dim), or into a view that `split` takes."""

    @abstractmethod
    def split(self, rows: Tensor) -> Sequence[Tensor]:
        """Returns each expert's rows, for a loop over the experts."""

    @abstractmethod
    def combine(self, outputs: Tensor, weights: Tensor) -> Tensor:
        """Sums (rows, dim) into (tokens, dim), by the router's (tokens, top_k) weights."""


class _Gather(torch.autograd.Function):
    """Sums each token's gradient in a fixed order, where autograd would use atomic adds."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, tokens: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return unaliased(x.index_select(0, tokens))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows,) = ctx.saved_tensors
        if rows.shape[1] == 1:
            return grad.index_select(0, rows[:, 0]), None, None
        if cpu_ops.can_take(grad):
            return cpu_ops.sum_rows(grad, rows), None, None
        return grad[rows].sum(1), None, None


class _ByRow(torch.autograd.Function):
    """Gives each row its expert's vector, and sums the vectors' gradients in a fixed order."""

    @staticmethod
    def forward(ctx: Any, vectors: Tensor, experts: Tensor, ends: Tensor) -> Tensor:
        ctx.save_for_backward(ends)
        return unaliased(vectors.index_select(0, experts))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (ends,) = ctx.saved_tensors
        return grouped_outer(grad, grad.new_ones(grad.shape[0], 1), ends)[:, :, 0], None, None


class SortedDispatcher(Dispatcher):
    """Gives each expert the tokens that chose it. Only `split` waits for the device."""

    def __init__(self, chosen: Tensor, count: int) -> None:
        self.experts, slots = chosen.flatten().sort(stable=True)
        numbers = torch.arange(slots.shape[0], device=chosen.device)
        self.rows = torch.empty_like(slots).scatter(0, slots, numbers).view(chosen.shape)
        every = torch.arange(count, device=chosen.device)
        self.ends = torch.searchsorted(self.experts, every, right=True, out_int32=True)
        self.slots = slots  # (rows,): each row's place in the flattened `chosen`
        self.tokens = slots // chosen.shape[1]
        self.counts: list[int] | None = None

    def dispatch(self, x: Tensor) -> Tensor:
        return _Gather.apply(x, self.tokens, self.rows)

    def split(self, rows: Tensor) -> Sequence[Tensor]:
        if self.counts is None:
            self.counts = self.experts.bincount(minlength=len(self.ends)).tolist()
        return rows.split(self.counts)

    def combine(self, outputs: Tensor, weights: Tensor) -> Tensor:
        if cpu_ops.can_take(outputs, weights):
            return cpu_ops.CpuCombine.apply(outputs, self.rows, weights)
        by_token = self.unsorted(outputs).unflatten(0, self.rows.shape)
        return (by_token * weights[:, :, None]).sum(1)

    def unsorted(self, outputs: Tensor) -> Tensor:
        """Puts (rows, dim) back in the order of the flattened `chosen`."""
        return _Gather.apply(outputs, self.rows.flatten(), self.slots[:, None])


def rows_by_rank(leaving: Tensor, arriving: Tensor) -> tuple[list[int], list[int]]:
    """Sums two (ranks, local experts) counts of rows by rank. It waits for the device."""
    sent, received = torch.stack([leaving, arriving]).sum(2).tolist()
    return sent, received


class AllToAllDispatcher(Dispatcher):
    """Sends each row to the rank that holds its expert. Making one is a collective.

    Each rank holds an equal run of the experts. `experts` and `ends` describe the rows that
    arrive here, and count from this rank's first expert.
    """

    def __init__(self, chosen: Tensor, count: int, ranks: RankGroup) -> None:
        self.ranks = ranks
        self.outgoing = SortedDispatcher(chosen, count)
        ends = self.outgoing.ends
        leaving = ends.diff(prepend=ends.new_zeros(1)).view(ranks.size, -1)
        arriving = ranks.all_to_all(leaving)
        self.sent, self.received = rows_by_rank(leaving, arriving)

        # Rows arrive in the order of their ranks, and are sorted by expert once more.
        local_count = count // ranks.size
        local = torch.arange(count, device=chosen.device) % local_count
        self.is_idle = not any(self.received)
        if self.is_idle:  # it computes one row of zeros, so its backward pass is like the others'
            experts = local[:1]
        else:
            experts = local.repeat_interleave(arriving.flatten(), output_size=sum(self.received))
        self.incoming = SortedDispatcher(experts[:, None], local_count)
        self.experts = self.incoming.experts
        self.ends = self.incoming.ends

    def dispatch(self, x: Tensor) -> Tensor:
        rows = self.ranks.exchange(self.outgoing.dispatch(x), self.sent, self.received)
        if self.is_idle:
            rows = F.pad(rows, (0, 0, 0, 1))
        return self.incoming.dispatch(rows)

    def split(self, rows: Tensor) -> Sequence[Tensor]:
        return self.incoming.split(rows)

    def combine(self, outputs: Tensor, weights: Tensor) -> Tensor:
        as_they_came = self.incoming.unsorted(outputs)
        if self.is_idle:
            as_they_came = as_they_came[:0]
        returned = self.ranks.exchange(as_they_came, self.received, self.sent)
        return self.outgoing.combine(returned, weights)


class DenseDispatcher(Dispatcher):
    """Gives every expert every token: the one routing with static shapes that drops none."""

    def __init__(self, chosen: Tensor, count: int) -> None:
        every = torch.arange(count, device=chosen.device)
        self.shape = (count, len(chosen))
        self.experts = every[:, None].expand(self.shape).flatten()
        self.is_chosen = chosen == every[:, None, None]  # (experts, tokens, top_k)

    def dispatch(self, x: Tensor) -> Tensor:
        return x.expand(*self.shape, -1)

    def split(self, rows: Tensor) -> Sequence[Tensor]:
        return rows.reshape(*self.shape, -1).unbind()

    def combine(self, outputs: Tensor, weights: Tensor) -> Tensor:
        by_expert = (weights * self.is_chosen).sum(2, keepdim=True)
        total = outputs.new_zeros(self.shape[1], outputs.shape[1])
        # One expert at a time, or the weighted outputs of all would exist at once.
        for output, weight in zip(self.split(outputs), by_expert, strict=True):
            total = total + output * weight
        return total


class StackedLinear(Linear):
    """One projection of every expert. The matrices lie one below the other, and shard as one."""

    def __init__(self, in_features: int, out_features: int, projection: Projection) -> None:
        super().__init__(in_features, projection.experts * out_features, projection=projection)
        self.experts = projection.experts

    def _by_expert(self, stacked: Tensor) -> Tensor:
        return stacked.unflatten(0, (self.experts, -1))

    def _update(self, dtype: torch.dtype) -> Update | None:
        update = self.update(dtype)
        return None if update is None else update.by_expert(self.experts)

    def grouped(self, x: Tensor, dispatcher: Dispatcher, bias: Tensor | None = None) -> Tensor:
        """Turns (rows, in) into (rows, out). `bias` is (experts, out), where a model holds it."""
        ends = dispatcher.ends
        weight = self.packed_weight
        update = self._update(x.dtype)
        if self.bias is not None:
            bias = self._by_expert(self.bias)
        a, b = (None, None) if update is None else (update.a, update.b)

        def by_row(vectors: Tensor) -> Tensor:
            return _ByRow.apply(vectors.to(x.dtype), dispatcher.experts, ends)

        if self.weight.requires_grad:
            out = grouped_matmul(x, self._by_expert(self.weight.to(x.dtype)), ends)
        elif update is not None and update.dropout:
            dropped = F.dropout(x, update.dropout)
            out = frozen_grouped_matmul(x, weight, ends)
            change = grouped_matmul(grouped_matmul(dropped, update.a, ends), update.b, ends)
            if update.gain is not None:
                # As in PEFT, all that DoRA changes sees the dropped input.
                base = frozen_grouped_matmul(dropped, weight, ends)
                change = by_row(update.gain - 1) * base + by_row(update.gain) * change
            out = out + change
        elif update is not None and update.gain is not None:
            out = frozen_grouped_matmul(x, weight, ends, a, b) * by_row(update.gain)
        elif bias is not None and bias.requires_grad:
            out = frozen_grouped_matmul(x, weight, ends, a, b)
        else:
            return frozen_grouped_matmul(x, weight, ends, a, b, bias)
        return out if bias is None else out + by_row(bias)

    def looped(self, x: Tensor, dispatcher: Dispatcher) -> Tensor:
        """Turns (rows, in) into (rows, out), one expert at a time. It adds no bias."""
        if self.weight.requires_grad:
            matrices = self._by_expert(self.weight.to(x.dtype)).unbind()
        update = self._update(x.dtype)
        updates = [] if update is None else update.unbind()
        height = len(self.weight) // self.experts
        outputs = []
        for expert, rows in enumerate(dispatcher.split(x)):
            if not len(rows):
                continue
            weight = self.packed_weight.rows(slice(expert * height, (expert + 1) * height))
            if updates:
                outputs.append(updates[expert].linear(rows, weight))
            elif self.weight.requires_grad:
                outputs.append(F.linear(rows, matrices[expert]))
            else:
                outputs.append(frozen_matmul(rows, weight))
        return torch.cat(outputs)

    def merged(self, dtype: torch.dtype) -> Tensor:
        """Returns the matrices as (experts, out, in), with a LoRA update added."""
        matrices = self._by_expert(dense(self.packed_weight, dtype))
        update = self._update(dtype)
        return matrices if update is None else torch.baddbmm(matrices, update.b, update.a)


class Experts(Counted):
    """A block's routed experts. A subclass holds the weights, and says what an expert computes."""

    dispatcher_type: type[SortedDispatcher | DenseDispatcher]
    expert_ranks: RankGroup | None = None  # which each hold some of the experts

    def set_routing(self, count: int, static_shapes: bool) -> None:
        self.expert_count = count
        self.dispatcher_type = DenseDispatcher if static_shapes else SortedDispatcher

    def split_over(self, ranks: RankGroup) -> None:
        """Shrinks its empty parameters to one rank's experts. All have the expert first."""
        assert self.is_grouped
        self.expert_ranks = ranks
        for module in self.modules():
            for name, whole in list(module.named_parameters(recurse=False)):
                part = whole.new_empty(len(whole) // ranks.size, *whole.shape[1:])
                setattr(module, name, nn.Parameter(part, whole.requires_grad))
            if isinstance(module, StackedLinear | Adapter):
                module.experts //= ranks.size

    @property
    def is_grouped(self) -> bool:
        """Says whether the experts run as grouped matmuls."""
        return bool(stacks_of(self)) and self.dispatcher_type is not DenseDispatcher

    @property
    def has_fixed_shapes(self) -> bool:
        """Says whether no shape depends on the routing, so that the layer can be compiled."""
        return self.is_grouped and self.expert_ranks is None

    def forward(
        self, x: Tensor, chosen: Tensor, weights: Tensor, only: Tensor | None = None
    ) -> Tensor:
        """Takes (tokens, dim), and the router's experts and weights, each (tokens, top_k).

        With `only`, it counts all the tokens, and computes those. It is a collective of
        `expert_ranks`, and so is its backward pass.
        """
        if self.load_slot is not None:
            chosen = counted(chosen, self.load_slot)
        if only is not None:
            x, chosen, weights = (each.index_select(0, only) for each in (x, chosen, weights))
        dispatcher: Dispatcher
        if self.expert_ranks is None:
            dispatcher = self.dispatcher_type(chosen, self.expert_count)
        else:
            dispatcher = AllToAllDispatcher(chosen, self.expert_count, self.expert_ranks)
        outputs = self.run_experts(dispatcher.dispatch(x), dispatcher)
        return dispatcher.combine(outputs, weights).to(x.dtype)

    def run_experts(self, rows: Tensor, dispatcher: Dispatcher) -> Tensor:
        """Returns each row's output from its own expert, as (rows, dim)."""
        raise NotImplementedError


def clamped_gate(pairs: Tensor, alpha: float, limit: float) -> Tensor:
    """Returns gpt-oss's gate. In a row of `pairs`, gates alternate with what they multiply."""
    if cpu_ops.takes_clamped_gate(pairs):
        return cpu_ops.CpuClampedGate.apply(pairs, alpha, limit)
    gate, up = pairs.unflatten(1, (-1, 2)).unbind(2)
    gate = gate.clamp(max=limit)
    return gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + 1)


def routed_experts(module: nn.Module) -> list[Experts]:
    return [each for each in module.modules() if isinstance(each, Experts)]


def stacks_of(module: nn.Module) -> dict[str, StackedLinear]:
    return {name: each for name, each in module.named_children() if isinstance(each, StackedLinear)}


def can_stack(parts: Sequence[Linear]) -> bool:
    """Returns whether the same projection is stored and adapted alike in every expert."""
    layouts = set()
    for part in parts:
        dtypes = [(name, each.dtype) for name, each in part.named_parameters(recurse=False)]
        layouts.add((part.lora.args if part.lora else None, *dtypes))
    return len(layouts) == 1


def stack(parts: Sequence[Linear], fuser: Fuser) -> StackedLinear:
    """Returns one layer in place of the same projection of each expert."""
    first = parts[0]
    assert first.projection
    projection = replace(first.projection, experts=len(parts))
    stacked = StackedLinear(first.in_features, first.out_features, projection)
    stacked.take_weights(parts, fuser)
    if first.lora is None:
        return stacked
    stacked.lora = Adapter(
        first.in_features, stacked.out_features, first.lora.args, first.lora.input_ranks, len(parts)
    )
    for name, _ in first.lora.named_parameters():
        setattr(stacked.lora, name, fuser.concatenated([part.lora for part in parts], name))
    return stacked
