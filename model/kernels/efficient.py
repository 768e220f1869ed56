"""Attention for cards before Ampere, on which Triton's kernels don't use the tensor cores.

PyTorch's memory-efficient kernel does. It needs the mask whole, but keeps no scores.
"""

from functools import partial

import torch

from model.kernels.attention import Attend, DenseAttention, masked_attention
from model.kernels.compiling import may_vary


class EfficientAttention(DenseAttention):
    multiple = 64  # the kernel would copy a mask whose rows are not aligned
    longest = 8192  # where the mask is 128 MiB
    changes_scores = False

    def plan(self, window: int | None) -> Attend:
        # Added to the scores. Of a boolean mask, each layer would make and keep this for itself.
        visible = self.visible(window)
        bias = torch.zeros_like(visible, dtype=torch.float16).masked_fill_(~visible, -torch.inf)
        return partial(masked_attention, may_vary(bias, 0, 1), device=self.device)
