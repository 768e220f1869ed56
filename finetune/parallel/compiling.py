"""Compiles a module so that one graph serves every number of tokens."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from model.kernels.compiling import may_vary

Forward = Callable[..., Any]

# Each kind of block has a graph for evaluation, and for training with and without recomputation.
_MOST_GRAPHS = 128


def configure_compiler() -> None:
    import torch._functorch.config  # slow to import, so only for a run that compiles

    torch._dynamo.config.recompile_limit = _MOST_GRAPHS
    # Merging equal expressions would keep the forward pass's dequantised weights for backward.
    torch._functorch.config.cse = False


def _recomputed(forward: Forward, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)


def _mark_tokens(arguments: Any) -> None:
    """The first tensor is the hidden states. Tensor ranks have fewer of those than of the rest."""
    tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]
    tokens = tensors[0].shape[:-1].numel()
    for tensor in tensors:
        long_axes = [axis for axis, size in enumerate(tensor.shape) if size >= tokens]
        may_vary(tensor, *long_axes[:1])


def compiled(forward: Forward, recomputes: bool, fixed_length: bool) -> Forward:
    """Recomputing inside the graph skips what backward doesn't need, such as the last product."""
    dynamic = False if fixed_length else None
    plain = torch.compile(forward, dynamic=dynamic)
    in_training = plain
    if recomputes:
        in_training = partial(torch.compile(_recomputed, dynamic=dynamic), forward)

    def run(*args: Any, **kwargs: Any) -> Any:
        if not fixed_length:
            _mark_tokens((args, kwargs))
        if torch.is_grad_enabled():
            return in_training(*args, **kwargs)
        return plain(*args, **kwargs)

    return run
