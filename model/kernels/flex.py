"""The CUDA attention kernel: FlexAttention on the forest mask."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from model.kernels.attention import Attend, ForestAttention, heads_first, sees, tokens_first

BLOCK = 128


@cache
def _compiled_flex() -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=False)


class _FlexAttend:
    def __init__(self, block_mask: BlockMask) -> None:
        self.block_mask = block_mask

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        softcap: float | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        def capped(score: Tensor, *_: Tensor) -> Tensor:
            assert softcap
            return softcap * torch.tanh(score / softcap)

        # Uncompiled, FlexAttention would form the whole score matrix.
        kernel: Any = flex_attention if torch.compiler.is_compiling() else _compiled_flex()
        run = partial(
            kernel,
            heads_first(q),
            heads_first(k),
            heads_first(v),
            score_mod=capped if softcap else None,
            block_mask=self.block_mask,
            scale=scale,
            enable_gqa=True,
        )
        if sinks is None:
            return tokens_first(run())
        out, aux = run(return_aux=AuxRequest(lse=True))
        share_of_keys = torch.sigmoid(tokens_first(aux.lse) - sinks.float())
        return (tokens_first(out) * share_of_keys[..., None]).to(q.dtype)


class FlexAttention(ForestAttention):
    """Blocks are classed from their extremes, so that no square mask is formed."""

    multiple = BLOCK

    def plan(self, window: int | None) -> Attend:
        # For each pair of a query block and a key block: does any query see any key, or all all?
        first_end, last_end = self.end.view(-1, BLOCK).aminmax(dim=1)
        key = torch.arange(len(first_end))
        query = key[:, None]
        touched = (key <= query) & (last_end > query * BLOCK)
        full = (key < query) & (first_end >= (query + 1) * BLOCK)
        if window is not None:
            lowest, highest = self.positions.view(-1, BLOCK).aminmax(dim=1)
            touched &= lowest[:, None] - highest < window
            full &= highest[:, None] - lowest < window

        end = self.device.upload(self.end)
        positions = self.device.upload(self.positions)
        block_mask = BlockMask.from_kv_blocks(
            *self._listed(touched & ~full),
            *self._listed(full),
            BLOCK_SIZE=BLOCK,
            mask_mod=lambda _batch, _head, q, k: sees(q, k, end, positions, window),
        )
        return _FlexAttend(block_mask)

    def _listed(self, blocks: Tensor) -> tuple[Tensor, Tensor]:
        """For each query block, how many key blocks are marked, and which."""
        counts = blocks.sum(1).int()
        order = blocks.int().argsort(dim=1, descending=True, stable=True).int()
        return self.device.upload(counts[None, None]), self.device.upload(order[None, None])
