"""Context parallelism, which model/kernels/context.py implements."""

from model.kernels.context import ContextAttention, local_slice

__all__ = ["ContextAttention", "local_slice"]
