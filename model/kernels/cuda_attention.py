"""Attention on NVIDIA GPUs: FlexAttention, or PyTorch's memory-efficient kernel before Ampere."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from model.kernels.attention import (
    Attend,
    DenseAttention,
    ForestAttention,
    heads_first,
    masked_attention,
    sees,
    tokens_first,
)
from model.kernels.compiling import mark_dynamic

BLOCK = 128
_HOPPER_SHARED_MEMORY = 227 * 1024


def kernel_options(head_dim: int, itemsize: int, shared_memory: int | None) -> dict[str, Any]:
    """Returns PyTorch's tiles, or smaller ones where shared memory or registers would overflow."""
    # Micro-batches are padded to whole blocks, which a graph for every length can't know.
    options: dict[str, Any] = {"IS_DIVISIBLE": True}
    if shared_memory is None:
        return options
    row_bytes = head_dim * itemsize
    is_roomy = shared_memory >= _HOPPER_SHARED_MEMORY
    if row_bytes <= (512 if is_roomy else 256):
        return options
    tile = 32 if row_bytes <= (1024 if is_roomy else 512) else 16
    for name in ("bwd_BLOCK_M1", "bwd_BLOCK_N1", "bwd_BLOCK_M2", "bwd_BLOCK_N2", "fwd_BLOCK_N"):
        options[name] = tile
    return options | {"fwd_BLOCK_M": 2 * tile, "num_stages": 2, "num_warps": 4}


@dataclass(frozen=True)
class _FlexAttend:
    """Holds the mask as tensors alone, so that a graph is not tied to one length."""

    lists: dict[str, Any]  # of blocks, by BlockMask's names for them
    end: Tensor
    positions: Tensor
    first_query: Tensor  # among the keys
    window: int | None
    start: Tensor | None
    shared_memory: int | None

    def block_mask(self, queries: int, keys: int) -> BlockMask:
        def is_visible(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            query = query + self.first_query
            return sees(query, key, self.end, self.positions, self.window, self.start)

        return BlockMask(
            seq_lengths=(queries, keys),
            BLOCK_SIZE=(BLOCK, BLOCK),
            mask_mod=is_visible,
            **self.lists,
        )

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        softcap: float | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        if torch.compiler.is_compiling():
            return _attend(self, q, k, v, scale, softcap, sinks)
        # Uncompiled, FlexAttention would form the whole score matrix.
        for x in (q, k, v):
            mark_dynamic(x, 0)
        return _compiled_attend()(self, q, k, v, scale, softcap, sinks)


def _attend(
    plan: _FlexAttend,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    def capped(score: Tensor, *_: Tensor) -> Tensor:
        assert softcap
        return softcap * torch.tanh(score / softcap)

    run: Any = partial(
        flex_attention,
        heads_first(q),
        heads_first(k),
        heads_first(v),
        score_mod=capped if softcap else None,
        block_mask=plan.block_mask(q.shape[0], k.shape[0]),
        scale=scale,
        enable_gqa=True,
        kernel_options=kernel_options(q.shape[2], q.dtype.itemsize, plan.shared_memory),
    )
    if sinks is None:
        return tokens_first(run())
    out, aux = run(return_aux=AuxRequest(lse=True))
    share_of_keys = torch.sigmoid(tokens_first(aux.lse) - sinks.float())
    return (tokens_first(out) * share_of_keys[..., None]).to(q.dtype)


@cache
def _compiled_attend() -> Callable[..., Tensor]:
    return torch.compile(_attend, dynamic=False)


class EfficientAttention(DenseAttention):
    """The memory-efficient kernel, which needs the full mask but saves no scores."""

    multiple = 64  # the kernel would copy a mask whose rows are not aligned
    longest = 8192  # where the mask is 128 MiB
    changes_scores = False

    def plan(self, window: int | None, start: Tensor | None) -> Attend:
        # Given a boolean mask, each layer would make and save its own copy of this bias.
        visible = self.visible(window, start)
        bias = torch.zeros_like(visible, dtype=torch.float16).masked_fill_(~visible, -torch.inf)
        biases = {bias.dtype: mark_dynamic(bias, 0, 1)}

        def attend(
            q: Tensor,
            k: Tensor,
            v: Tensor,
            scale: float,
            softcap: float | None,
            sinks: Tensor | None = None,
        ) -> Tensor:
            if q.dtype not in biases and not torch.compiler.is_compiling():
                biases[q.dtype] = bias.to(q.dtype)
            shared = biases.get(q.dtype, bias)
            return masked_attention(shared, q, k, v, scale, softcap, sinks, device=self.device)

        return attend


class FlexAttention(ForestAttention):
    """Classes each block of the mask by its extremes, so that no square mask is formed."""

    multiple = BLOCK
    uncompiled = EfficientAttention

    def plan(self, window: int | None, start: Tensor | None) -> Attend:
        # For each pair of a query block and a key block: is any key visible, and is every key?
        first_end, last_end = self.end.view(-1, BLOCK).aminmax(dim=1)
        key = torch.arange(len(first_end))
        query = key[:, None]
        # The first block of queries that sees any of a block's keys.
        first_seen = key if start is None else start[::BLOCK] // BLOCK
        touched = (first_seen <= query) & (last_end > query * BLOCK)
        full = (key < query) & (first_end >= (query + 1) * BLOCK)
        if window is not None:
            lowest, highest = self.positions.view(-1, BLOCK).aminmax(dim=1)
            touched &= lowest[:, None] - highest < window
            full &= highest[:, None] - lowest < window

        touched = touched[self.first_query // BLOCK :]
        full = full[self.first_query // BLOCK :]
        in_part = touched & ~full
        lists = {
            **self._listed("kv", in_part),
            **self._listed("full_kv", full),
            **self._listed("q", in_part.T),
            **self._listed("full_q", full.T),
        }
        end = mark_dynamic(self.device.upload(self.end), 0)
        positions = mark_dynamic(self.device.upload(self.positions), 0)
        first_query = self.device.upload(torch.tensor(self.first_query))
        shared_memory = self.device.traits.shared_memory
        if start is not None:
            start = mark_dynamic(self.device.upload(start), 0)
        return _FlexAttend(lists, end, positions, first_query, window, start, shared_memory)

    def _listed(self, name: str, blocks: Tensor) -> dict[str, Tensor]:
        """Returns BlockMask's two tensors: how many blocks each row has marked, and which."""
        counts = blocks.sum(1).int()
        order = blocks.int().argsort(dim=1, descending=True, stable=True).int().contiguous()
        return {
            f"{name}_num_blocks": mark_dynamic(self.device.upload(counts[None, None].clone()), 2),
            f"{name}_indices": mark_dynamic(self.device.upload(order[None, None].clone()), 2, 3),
        }
