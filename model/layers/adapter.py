"""LoRA and DoRA: the adapter's parameters, the update that it makes, and its off switch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model.layers.frozen_matmul import Blocks, frozen_matmul, lora_matmul
from model.layers.quantize import Weight, dense
from model.lora import LoraArgs
from model.ranks import ALONE, RankGroup


class Update(NamedTuple):
    """An adapter, ready to compute with. It turns x W^T into gain * (x W^T + x A^T B^T)."""

    a: Tensor  # (rank, in)
    b: Tensor  # (out, rank), with the scaling in it
    gain: Tensor | None = None  # (out,), for DoRA
    dropout: float = 0.0
    blocks: Blocks | None = None

    def linear(self, x: Tensor, weight: Weight, in_fp8: bool = False) -> Tensor:
        """Returns the adapted layer's output: (tokens, in) -> (tokens, out)."""
        if not self.dropout:
            out = lora_matmul(x, weight, self.a, self.b, in_fp8, self.blocks)
            return out if self.gain is None else out * self.gain.to(out.dtype)
        dropped = F.dropout(x, self.dropout)
        out = frozen_matmul(x, weight, in_fp8)
        change = F.linear(F.linear(dropped, self.a), self.b)
        if self.gain is not None:
            # As in PEFT, all that DoRA changes sees the dropped input.
            change = (self.gain - 1) * frozen_matmul(dropped, weight, in_fp8) + self.gain * change
        return out + change.to(out.dtype)

    def by_expert(self, experts: int) -> "Update":
        """Gives each tensor of stacked experts' update a leading axis for the expert."""
        each = (experts, -1)
        gain = None if self.gain is None else self.gain.unflatten(0, each)
        return Update(self.a.unflatten(0, each), self.b.unflatten(0, each), gain, self.dropout)

    def unbind(self) -> list["Update"]:
        """Splits the result of `by_expert` into an update for each expert."""
        gains = [None] * len(self.a) if self.gain is None else self.gain.unbind()
        parts = zip(self.a.unbind(), self.b.unbind(), gains, strict=True)
        return [Update(a, b, gain, self.dropout) for a, b, gain in parts]


class Adapter(nn.Module):
    """The trained parameters of one projection, or of the stacked matrices of several `experts`.

    `input_ranks` are the ranks that each hold some of the weight's input features.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        args: LoraArgs,
        input_ranks: RankGroup = ALONE,
        experts: int = 1,
    ) -> None:
        super().__init__()
        self.args = args
        self.input_ranks = input_ranks
        self.experts = experts
        self.enabled = True
        self.A = nn.Parameter(torch.empty(experts * args.rank, in_features))
        self.B = nn.Parameter(torch.empty(out_features, args.rank))
        self.magnitude = nn.Parameter(torch.empty(out_features)) if args.dora else None

    def update(
        self, weight: Weight, dtype: torch.dtype, rows: slice | None = None
    ) -> Update | None:
        """Returns the update of `weight`, or of those `rows` of it, or None while disabled."""
        if not self.enabled:
            return None
        gain = None
        if self.magnitude is not None:
            gain = self.magnitude / self._row_norms(weight if rows is None else weight.rows(rows))
        dropout = self.args.dropout if self.training else 0.0
        return Update(self.A.to(dtype), (self.B * self.args.scaling).to(dtype), gain, dropout)

    def _row_norms(self, weight: Weight) -> Tensor:
        """Returns the norm of each adapted row. A collective of `input_ranks`."""
        each = (self.experts, -1)
        with torch.no_grad():  # DoRA treats the norm as a constant
            adapted = torch.baddbmm(
                dense(weight, torch.float32).unflatten(0, each),
                self.B.unflatten(0, each),
                self.A.unflatten(0, each),
                alpha=self.args.scaling,
            )
            return self.input_ranks.sum(adapted.square_().sum(2).flatten()).sqrt()


def block_diagonal(parts: Sequence[tuple[slice, Update]], height: int) -> Update:
    """Returns one update that does the work of several, each on its rows of a fused weight."""
    b_parts = []
    blocks = []
    rank = 0
    gain = None
    for rows, update in parts:
        margins = (rows.start, height - rows.stop)
        b_parts.append(F.pad(update.b, (0, 0, *margins)))
        blocks.append((rows, slice(rank, rank + len(update.a))))
        rank += len(update.a)
        if update.gain is not None:
            padded = F.pad(update.gain, margins, value=1.0)
            gain = padded if gain is None else gain * padded
    a = torch.cat([update.a for _, update in parts])
    return Update(a, torch.cat(b_parts, 1), gain, blocks=tuple(blocks))


@contextmanager
def adapters_disabled(network: nn.Module) -> Iterator[None]:
    """Runs the network without its LoRA and DoRA adapters. Every rank must enter it.

    Other trained parameters, such as token rows, still apply. Compiled blocks keep a graph for
    each state. A checkpointed block must run backward in the state in which it ran forward.
    """
    adapters = [each for each in network.modules() if isinstance(each, Adapter) and each.enabled]
    for adapter in adapters:
        adapter.enabled = False
    try:
        yield
    finally:
        for adapter in adapters:
            adapter.enabled = True
