"""The one form in which the model, the loss and the parallel code see data."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Batch:
    """A forest of tokens in depth-first order.

    Token i sees token j when j <= i < end[j]. The output at target_index[n] should predict
    target_token[n], and counts target_weight[n] times.
    """

    tokens: Tensor
    positions: Tensor
    end: Tensor
    target_index: Tensor
    target_token: Tensor
    target_weight: Tensor

    def __len__(self) -> int:
        return self.tokens.shape[0]

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(upload(getattr(self, field.name), device) for field in fields(self)))

    def padded(self, length: int) -> "Batch":
        """Appends a chain that no real token sees and that has no target."""
        extra = length - len(self)
        return Batch(
            torch.cat([self.tokens, self.tokens.new_zeros(extra)]),
            torch.cat([self.positions, torch.arange(extra)]),
            torch.cat([self.end, self.end.new_full((extra,), length)]),
            self.target_index,
            self.target_token,
            self.target_weight,
        )

    def with_a_target_per_token(self) -> "Batch":
        """Gives the targets a fixed shape. Needs unshared chains: one target a token at most."""
        where = (self.target_index,)
        token = torch.zeros_like(self.tokens).index_put(where, self.target_token)
        weight = torch.zeros(len(self)).index_put(where, self.target_weight)
        return Batch(self.tokens, self.positions, self.end, torch.arange(len(self)), token, weight)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies to the device without making the host wait for the work queued there."""
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def common_prefix(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def forest(samples: Sequence[tuple[np.ndarray, np.ndarray]], share: bool = False) -> Batch:
    """Lays out (tokens, is_target) pairs. With `share`, a common prefix is laid out once."""
    if not samples:
        # A rank without data still has to take part in every collective.
        zero = torch.zeros(1, dtype=torch.long)
        return Batch(zero, zero, zero + 1, zero, zero, zero.float())
    if share:
        samples = sorted(samples, key=lambda sample: sample[0][:-1].tobytes())
    tokens, positions, end = np.zeros((3, sum(len(ids) for ids, _ in samples)), dtype=np.int64)
    target_index, target_token = [], []
    path = np.zeros(0, dtype=np.int64)  # where each token of the latest sample lies
    size = 0
    for ids, is_target in samples:
        inputs = ids[:-1]  # the last token predicts nothing
        shared = common_prefix(tokens[path], inputs) if share else 0
        end[path[shared:]] = size
        new = np.arange(size, size + len(inputs) - shared)
        tokens[new], positions[new] = inputs[shared:], np.arange(shared, len(inputs))
        path = np.concatenate([path[:shared], new])
        size += len(new)
        target_index.append(path[is_target[1:]])
        target_token.append(ids[1:][is_target[1:]])
    end[path] = size
    index, token = np.concatenate(target_index), np.concatenate(target_token).astype(np.int64)
    arrays = (
        tokens[:size],
        positions[:size],
        end[:size],
        index,
        token,
        np.ones(len(index), np.float32),
    )
    return Batch(*map(torch.from_numpy, arrays))
