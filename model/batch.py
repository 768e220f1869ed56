"""The one form in which the model, the objective and the parallel code see data."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from model.device import Device

# Its tokens, and which of them are targets.
Sample = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Batch:
    """A forest of tokens in depth-first order, and the targets that they predict."""

    # For each token. Token i sees token j when j <= i < end[j].
    tokens: Tensor
    positions: Tensor
    end: Tensor
    # For each target. At a fork, one token has several.
    target_index: Tensor  # the token whose output predicts it
    target_token: Tensor
    target_sample: Tensor  # counted in the order in which the samples were given
    target_weight: Tensor  # 1, or 0 for padding
    # For each sample: 1, or 0 for padding.
    sample_weight: Tensor
    # Of preference pairs, the samples are each pair's chosen side and then its rejected one, and
    # this is the log-probability that the reference gave each.
    sample_reference: Tensor | None = None
    # For each target, where a pair's prompt is trained too: 1 if it is of the prompt, and else 0.
    target_in_prompt: Tensor | None = None
    # The `end` of each ancestor that earlier passes computed, from the root down. On the host.
    trunk_end: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.long))

    def __len__(self) -> int:
        return self.tokens.shape[0]

    def to(self, device: Device) -> "Batch":
        names = [entry.name for entry in fields(self) if entry.name != "trunk_end"]
        tensors = {name: getattr(self, name) for name in names}
        moved = {name: device.upload(own) for name, own in tensors.items() if own is not None}
        return replace(self, **moved)

    def behind(self, depth: int) -> "Batch":
        """Without its first tokens, which are a chain that earlier passes computed."""
        is_own = self.target_index >= depth
        return Batch(
            tokens=self.tokens[depth:],
            positions=self.positions[depth:],
            end=self.end[depth:] - depth,
            target_index=self.target_index[is_own] - depth,
            target_token=self.target_token[is_own],
            target_sample=self.target_sample[is_own],
            target_weight=self.target_weight[is_own],
            sample_weight=self.sample_weight,
            trunk_end=self.end[:depth] - depth,
        )

    def with_blank_target(self, row: int) -> "Batch":
        """Adds one that counts for nothing."""
        more = self.with_padded_targets(len(self.target_index) + 1, len(self.sample_weight))
        more.target_index[-1] = row
        return more

    def padded(self, length: int) -> "Batch":
        """Appends a chain that no real token sees and that has no target."""
        extra = length - len(self)
        return replace(
            self,
            tokens=_padded(self.tokens, length),
            positions=torch.cat([self.positions, torch.arange(extra)]),
            end=torch.cat([self.end, self.end.new_full((extra,), length)]),
        )

    def with_padded_targets(self, targets: int, samples: int) -> "Batch":
        """Gives the lists of targets and of samples fixed lengths."""
        reference = self.sample_reference
        in_prompt = self.target_in_prompt
        return replace(
            self,
            target_index=_padded(self.target_index, targets),
            target_token=_padded(self.target_token, targets),
            target_sample=_padded(self.target_sample, targets),
            target_weight=_padded(self.target_weight, targets),
            sample_weight=_padded(self.sample_weight, samples),
            sample_reference=None if reference is None else _padded(reference, samples),
            target_in_prompt=None if in_prompt is None else _padded(in_prompt, targets),
        )


def _padded(values: Tensor, length: int) -> Tensor:
    assert len(values) <= length, "negative padding would cut values off"
    return F.pad(values, (0, length - len(values)))


def unlabelled(tokens: Tensor, positions: Tensor, rows: Tensor) -> Batch:
    """Asks what follows each of `rows`. A key-value cache says which tokens see each other."""
    return Batch(
        tokens=tokens,
        positions=positions,
        end=torch.zeros_like(tokens),
        target_index=rows,
        target_token=torch.zeros_like(rows),
        target_sample=torch.arange(len(rows)),
        target_weight=torch.ones(len(rows)),
        sample_weight=torch.ones(len(rows)),
    )


def _empty_batch() -> Batch:
    """A rank without data still has to take part in every collective."""
    zero = torch.zeros(1, dtype=torch.long)
    return Batch(
        tokens=zero,
        positions=zero,
        end=zero + 1,
        target_index=zero,
        target_token=zero,
        target_sample=zero,
        target_weight=torch.zeros(1),
        sample_weight=torch.zeros(1),
    )


def common_prefix(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    if len(differences):
        return int(differences[0])
    return length


def _joined(parts: list[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.concatenate(parts).astype(np.int64))


def forest(samples: Sequence[Sample], share: bool = False, stem: np.ndarray | None = None) -> Batch:
    """Lays samples out one after another. With `share`, a common prefix is laid out once.

    `stem` is a prefix of some of them, which is to come first.
    """
    if not samples:
        return _empty_batch()
    inputs = [ids[:-1] for ids, _ in samples]  # the last token predicts nothing
    order = list(range(len(samples)))
    if share:
        # Sorted, each sample shares all that it can with the one before it.
        order.sort(key=lambda number: inputs[number].tobytes())
    if stem is not None:
        order.sort(key=lambda number: -common_prefix(inputs[number], stem))

    room = sum(len(ids) for ids in inputs)
    tokens = np.zeros(room, dtype=np.int64)
    positions = np.zeros(room, dtype=np.int64)
    end = np.zeros(room, dtype=np.int64)
    size = 0
    path = np.zeros(0, dtype=np.int64)  # where each token of the latest sample lies
    target_index = []
    target_token = []
    target_sample = []
    for number in order:
        own = inputs[number]
        shared = common_prefix(tokens[path], own) if share else 0
        end[path[shared:]] = size  # no later token sees the rest of the previous sample
        new = np.arange(size, size + len(own) - shared)
        tokens[new] = own[shared:]
        positions[new] = np.arange(shared, len(own))
        path = np.concatenate([path[:shared], new])
        size += len(new)

        ids, is_target = samples[number]
        predicts_target = is_target[1:]
        target_index.append(path[predicts_target])
        target_token.append(ids[1:][predicts_target])
        target_sample.append(np.full(predicts_target.sum(), number))
    end[path] = size

    return Batch(
        tokens=torch.from_numpy(tokens[:size]),
        positions=torch.from_numpy(positions[:size]),
        end=torch.from_numpy(end[:size]),
        target_index=_joined(target_index),
        target_token=_joined(target_token),
        target_sample=_joined(target_sample),
        target_weight=torch.ones(sum(len(part) for part in target_index)),
        sample_weight=torch.ones(len(samples)),
    )
