"""Our attention kernels, in transformers' registries.

A model asks for a mask for each kind of layer, and hands it to the attention function unread. Ours
is the kernel itself, planned for that window.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

from model.hf.findings import FOREST
from model.hf.stock import Unsupported
from model.images import ImageRules
from model.kernels.attention import Attend, Attention, tokens_first
from model.kernels.context import ContextAttend
from model.kernels.trunk import BehindTrunk

_kernel_for: ContextVar[Callable[[int | None], Attend]] = ContextVar("kernel_for")


class _Mask:
    def __init__(self, attend: Attend) -> None:
        self.attend = attend

    def __getitem__(self, index: tuple[slice, ...]) -> "_Mask":
        """Allows only a slice of the whole mask, which Gemma 4 takes."""
        if any(part.start or part.stop or part.step for part in index):
            raise Unsupported("its attention reads the mask")
        return self


@contextmanager
def attending(attention: Attention, images: ImageRules | None = None) -> Iterator[None]:
    """Makes the models that run in this context use this micro-batch's attention."""

    def kernel_for(window: int | None) -> Attend:
        return attention.attend(0, window, images is not None and images.is_two_way(window))

    token = _kernel_for.set(kernel_for)
    try:
        yield
    finally:
        _kernel_for.reset(token)


def _make_mask(local_size: int | None = None, **_: Any) -> _Mask:
    return _Mask(_kernel_for.get()(local_size))


_find_packed_samples = masking_utils.find_packed_sequence_indices


def _find_packed_samples_unless_ours(position_ids: Tensor) -> Tensor | None:
    """Spares our micro-batches a search that waits for the device. Our kernels know the packs."""
    if torch.compiler.is_compiling() or _kernel_for.get(None) is None:
        return _find_packed_samples(position_ids)
    return None


def _padded(x: Tensor, width: int) -> Tensor:
    return x if x.shape[-1] == width else F.pad(x, (0, width - x.shape[-1]))


class _LayerAttend:
    """One layer's use of a kernel that all the layers of its kind share."""

    def __init__(self, shared: Attend, module: Any) -> None:
        self.shared = shared
        self.module = module

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        scale: float,
        softcap: float | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        # The kernels take one width. Zeros add nothing to a score, and are cut from the output.
        value_width = v.shape[-1]
        width = max(q.shape[-1], value_width)
        q, k, v = (_padded(x, width) for x in (q, k, v))
        v = v.contiguous()  # attention keeps it, and a view of a fused output would keep all that
        attend = self.shared
        if isinstance(attend, BehindTrunk):  # each layer has keys of its own there
            k, v = attend.with_trunk(k, v, self.module.trunk_slot)
            attend = attend.inner
        return attend(q, k, v, scale, softcap, sinks)[..., :value_width]


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes (1, heads, tokens, width), and returns (1, tokens, heads, width)."""
    if not isinstance(attention_mask, _Mask):
        raise Unsupported("its attention makes a mask of its own")
    for name in ("position_bias", "indices"):
        if others.get(name) is not None:
            raise Unsupported(f"its attention takes {name}")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    attend = attention_mask.attend
    if isinstance(attend, ContextAttend):
        attend = ContextAttend(_LayerAttend(attend.inner, module), attend.ranks)
    else:
        attend = _LayerAttend(attend, module)
    q, k, v = (tokens_first(x).to(value.dtype) for x in (query, key, value))
    return attend(q, k, v, scale, softcap, s_aux)[None].contiguous(), None


AttentionInterface.register(FOREST, _attend)
AttentionMaskInterface.register(FOREST, _make_mask)
masking_utils.find_packed_sequence_indices = _find_packed_samples_unless_ours
