"""Recurrent layers over a forest: each unbranched segment starts from its parent's last state.

A *scan* is a differentiable function `(segments, incoming, *inputs) -> (output, outgoing)`. Its
inputs have a row for each token. `incoming` stacks the states that earlier micro-batches left, and
`outgoing` those that later ones need. Either may be None.

In a compiled block, a scan runs inside an operator that the compiler can't see into, since its work
depends on the shape of the tree. That operator saves only its inputs, and scans again for backward.
"""

import itertools
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from model.device import Device
from model.kernels.attention import ForestAttention
from model.kernels.cached_step import CachedStep, delta_step
from model.kernels.compiling import mark_dynamic
from model.kernels.trunk import TrunkAttention
from model.ranks import ALONE, RankGroup

T = TypeVar("T")
Scan = Callable[..., tuple[Tensor, Tensor | None]]

# Operators take only tensors and constants. So they find a scan by its name, and a micro-batch by
# its number.
NAMED_SCANS: dict[str, Scan] = {}
_numbers = itertools.count()
_recurrences: "WeakValueDictionary[int, Recurrence]" = WeakValueDictionary()


@dataclass(frozen=True, eq=False)
class Segments:
    """A micro-batch's unbranched runs of tokens, in order, and the state that each starts from.

    State 0 is all zeros. The `incoming` states follow it, and then each segment's last state.
    """

    lengths: list[int]
    parents: list[int]  # a state for each segment
    incoming: int
    outgoing: list[int]  # the states that later micro-batches need
    needed: int  # how many of the segments have outputs that are used. The rest are padding.
    device: Device
    plans: dict[Hashable, Any] = field(default_factory=dict)  # made once for all the layers

    def state_after(self, segment: int) -> int:
        return 1 + self.incoming + segment

    @property
    def bounds(self) -> list[int]:
        return list(itertools.accumulate(self.lengths, initial=0))

    def planned(self, plan: Callable[..., T], *settings: Hashable) -> T:
        """Returns `plan(self, *settings)`, which is computed at the first call."""
        if (plan, settings) not in self.plans:
            self.plans[plan, settings] = plan(self, *settings)
        return self.plans[plan, settings]

    def upload(self, indices: np.ndarray | Sequence[int]) -> Tensor:
        return self.device.upload(torch.as_tensor(indices, dtype=torch.long))


def _segments_begun(segments: Segments) -> Tensor:
    """Returns, for each token, how many segments have begun."""
    numbers = np.arange(1, 1 + len(segments.lengths))
    return mark_dynamic(segments.upload(np.repeat(numbers, segments.lengths)), 0)


class Recurrence(ABC):
    """Runs one micro-batch's scans. It must live until that has run backward."""

    is_decoding = False  # each segment is one token, whose state is in a cache

    def __init__(self, segments: Segments) -> None:
        self.segments = segments
        number = next(_numbers)
        _recurrences[number] = self
        count = len(segments.lengths)
        # Its length tells the compiler how many segments there are, and is never one.
        self.ticket = mark_dynamic(torch.full((1 + count,), number, device="cpu"), 0)
        self.segments_begun = segments.planned(_segments_begun)

    @abstractmethod
    def run(self, place: Hashable, scan: Scan, *inputs: Any) -> Tensor:
        """Returns the scan's output. `place` tells this call from the network's other ones."""


class _FromBranches(torch.autograd.Function):
    """Gives a trunk's states the gradients that its branches have left in `kept`."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, states: Tensor, kept: list[Tensor]) -> Tensor:
        (ctx.kept,) = kept
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, ctx.kept.grad, None


class ForestRecurrence(Recurrence):
    """Serves training and scoring. A trunk keeps its states at each fork, for later branches."""

    def __init__(self, attention: ForestAttention | TrunkAttention) -> None:
        self.above: dict[Hashable, Tensor] = {}  # by place: the trunk's states, as leaf tensors
        self.kept: dict[Hashable, Tensor] = {}
        forks_above: Sequence[int] = ()
        forks: Sequence[int] = ()
        if isinstance(attention, TrunkAttention):
            self.kept = attention.states
            forks = attention.forks
            if attention.parent and attention.kernel.depth:
                self.above = attention.parent.states
                forks_above = attention.parent.forks
            attention = attention.kernel
        super().__init__(_segments_of(attention, forks_above, forks))

    def run(self, place: Hashable, scan: Scan, *inputs: Any) -> Tensor:
        incoming = self.above[place] if self.segments.incoming else None
        trains = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs)
        if incoming is not None and not trains:
            # Nothing before the scan trains. A graph that began here would take a rank that has a
            # trunk back through blocks, and so through collectives, that the others never reach.
            incoming = incoming.detach()
        elif incoming is not None and incoming.grad is None:
            # Left to autograd, it could be a view that keeps a whole activation's gradient alive.
            incoming.grad = torch.zeros_like(incoming)
        output, outgoing = scan(self.segments, incoming, *inputs)
        if outgoing is None:
            return output
        if place not in self.kept:  # a recomputed scan comes here again
            self.kept[place] = outgoing.detach().float().requires_grad_()
        return _FromBranches.apply(output, outgoing, [self.kept[place]])


def _segments_of(
    kernel: ForestAttention, forks_above: Sequence[int], forks: Sequence[int]
) -> Segments:
    """Finds the segments. A fork is the position at which a branch leaves a trunk."""
    ends = kernel.end[kernel.first_query :].numpy() - kernel.first_query
    positions = kernel.positions[kernel.first_query :].numpy()
    # The tokens of an unbranched segment have the same subtree after them.
    changes = (np.flatnonzero(np.diff(ends)) + 1).tolist()
    fork_rows = [fork - kernel.depth for fork in forks]  # a trunk starts its micro-batch
    bounds = sorted({0, len(ends), *changes, *fork_rows})

    state_at_fork = {fork: state for state, fork in enumerate([0, *forks_above])}
    state_before_row = {row: state for state, row in enumerate(bounds, len(forks_above))}
    parents = []
    ancestors: list[int] = []  # the last row of each of their segments
    for start, stop in itertools.pairwise(bounds):
        while ancestors and ends[ancestors[-1]] <= start:
            ancestors.pop()
        if ancestors:
            parents.append(state_before_row[ancestors[-1] + 1])
        else:
            parents.append(state_at_fork[positions[start]])
        ancestors.append(stop - 1)
    outgoing = [state_before_row[row] for row in fork_rows]
    needed = bisect_left(bounds, max([kernel.needed_tokens, *fork_rows]))
    lengths = np.diff(bounds).tolist()
    return Segments(lengths, parents, len(forks_above), outgoing, needed, kernel.device)


class CachedRecurrence(Recurrence):
    """Serves generation. A segment takes its first state from the cache, and stores its last."""

    def __init__(self, step: CachedStep) -> None:
        self.step = step
        plan = step.plan
        self.is_decoding = plan.is_decoding
        count = len(plan.lengths)
        incoming = len(plan.tables["sources"])
        outgoing = list(range(1 + incoming, 1 + incoming + count))
        segments = Segments(
            plan.lengths, plan.parents, incoming, outgoing, count, step.cache.device
        )
        if plan.is_decoding:  # such steps are all alike, so their scans are planned once
            segments = step.cache.decoding_segments.setdefault(count, segments)
        super().__init__(segments)

    def run(self, place: Hashable, scan: Scan, *inputs: Any) -> Tensor:
        step = self.step
        key = step.state_key(place)
        incoming = None
        if self.segments.incoming:
            incoming = step.cache.states.tensors[key].index_select(0, step.tables["sources"])
        output, outgoing = scan(self.segments, incoming, *inputs)
        assert outgoing is not None
        states = step.cache.states.tensor(key, outgoing)
        states.index_copy_(0, step.tables["targets"], outgoing.to(states.dtype))
        return output


class BlockScans:
    """One block's use of a micro-batch's recurrence. It is made anew for each run of the block.

    Under context parallelism, its scans take all the tokens, and this rank's heads or channels.
    """

    def __init__(self, recurrence: Recurrence, slot: Tensor, ranks: RankGroup = ALONE) -> None:
        self.recurrence = recurrence
        self.slot = slot  # the block's number
        self.ranks = ranks
        self.calls = 0

    def in_block(self, slot: Tensor) -> "BlockScans":
        return BlockScans(self.recurrence, slot, self.ranks)

    def run(self, scan: Scan, *inputs: Any) -> Tensor:
        """Runs a scan under ordinary autograd. The compiler can't trace this."""
        self.calls += 1
        return self.recurrence.run((int(self.slot), self.calls), scan, *inputs)

    def run_opaque(self, name: str, setting: int, *inputs: Tensor, added_rows: int = 0) -> Tensor:
        """Runs the named scan on `setting` and the inputs, and saves only those for backward.

        The output must be like the first input, with `added_rows` more for each segment.
        """
        self.calls += 1
        ticket = self.recurrence.ticket
        return _scan(list(inputs), ticket, self.slot, self.calls, name, setting, added_rows)

    def step_delta_rule(self, normalizes: bool, *inputs: Tensor) -> Tensor:
        """Takes the place of the delta rule's scan while decoding, and changes states in place."""
        self.calls += 1
        return delta_step(list(inputs), self.slot, self.calls, normalizes)


def _run(
    inputs: list[Tensor], ticket: Tensor, slot: Tensor, call: int, name: str, setting: int
) -> Tensor:
    recurrence = _recurrences[int(ticket[0])]
    return recurrence.run((int(slot), call), NAMED_SCANS[name], setting, *inputs)


@torch.library.custom_op("shardtune::scan", mutates_args=())
def _scan(
    inputs: list[Tensor],
    ticket: Tensor,
    slot: Tensor,
    call: int,
    name: str,
    setting: int,
    added_rows: int,
) -> Tensor:
    return _run(inputs, ticket, slot, call, name, setting)


@_scan.register_fake
def _(inputs: list[Tensor], ticket: Tensor, *rest: Any) -> Tensor:
    rows = inputs[0].shape[0] + rest[-1] * (ticket.shape[0] - 1)
    return inputs[0].new_empty(rows, *inputs[0].shape[1:])


# `custom_op` turns autograd off inside an operator, and this one needs it.
_library = torch.library.Library("shardtune", "FRAGMENT")
_library.define(
    "scan_backward(Tensor grad, Tensor[] inputs, Tensor ticket, Tensor slot, SymInt call, "
    "str name, SymInt setting) -> Tensor[]"
)


@torch.enable_grad()
def _scan_backward(grad: Tensor, inputs: list[Tensor], *rest: Any) -> list[Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    _run(leaves, *rest).backward(grad)  # which also reaches the states of the trunk above
    return [leaf.grad.contiguous() for leaf in leaves]  # type: ignore[union-attr]


_library.impl("scan_backward", _scan_backward, "CompositeExplicitAutograd")
_library.impl("scan_backward", torch.library.fallthrough_kernel, "Autograd")


@torch.library.register_fake("shardtune::scan_backward", lib=_library)
def _(grad: Tensor, inputs: list[Tensor], *rest: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in inputs]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    tensors, ticket, slot, *ctx.constants, _ = inputs
    ctx.save_for_backward(*tensors, ticket, slot)


def _backward(ctx: Any, grad: Tensor) -> tuple[list[Tensor] | None, ...]:
    *tensors, ticket, slot = ctx.saved_tensors
    grads = torch.ops.shardtune.scan_backward(grad, tensors, ticket, slot, *ctx.constants)
    return grads, None, None, None, None, None, None


_scan.register_autograd(_backward, setup_context=_save)
