"""A micro-batch as tensors: the one form in which the model and the objective see data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from model.device import Device
from model.images import ImageInputs, ImageRules, features_in, position_offsets
from model.sample import Sample, common_prefix, sorted_by_prefix

# The name under which `sample_values` numbers the samples' groups, from 0 in each batch.
GROUP = "group"


@dataclass(frozen=True)
class Batch:
    """A forest of tokens in depth-first order, and the targets that they predict."""

    # These are (tokens,). Token i attends to token j when j <= i < end[j].
    tokens: Tensor
    positions: Tensor
    end: Tensor
    # These are (targets,). At a fork, one token predicts several targets.
    target_index: Tensor  # the token whose output predicts it
    target_token: Tensor
    target_sample: Tensor  # counted in the order in which the samples were given
    target_weight: Tensor  # 1, or 0 for padding
    # This is (samples,): 1, or 0 for padding.
    sample_weight: Tensor
    # The samples' named values in float32, (targets,) and (samples,). Padding has zeros.
    target_values: dict[str, Tensor] = field(default_factory=dict)
    sample_values: dict[str, Tensor] = field(default_factory=dict)
    # The id and the `end` of each ancestor that earlier micro-batches computed, from the root down.
    # They stay on the host.
    trunk_tokens: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.long))
    trunk_end: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.long))
    images: ImageInputs | None = None  # it is added last, after any padding
    # This is (tokens,): how many samples have each token, and 0 for padding. It stays on the host.
    token_weight: Tensor | None = None  # None without samples

    def __len__(self) -> int:
        return self.tokens.shape[0]

    def map_tokens(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        """Returns the batch with `change` applied to every tensor that has a row for each token."""
        return replace(
            self,
            tokens=change(self.tokens),
            positions=change(self.positions),
            end=change(self.end),
            token_weight=None if self.token_weight is None else change(self.token_weight),
        )

    def map_targets(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        """Returns the batch with `change` applied to every tensor with a row for each target."""
        return replace(
            self,
            target_index=change(self.target_index),
            target_token=change(self.target_token),
            target_sample=change(self.target_sample),
            target_weight=change(self.target_weight),
            target_values={name: change(values) for name, values in self.target_values.items()},
        )

    def map_samples(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        """Returns the batch with `change` applied to every tensor with a row for each sample."""
        return replace(
            self,
            sample_weight=change(self.sample_weight),
            sample_values={name: change(values) for name, values in self.sample_values.items()},
        )

    def to(self, device: Device) -> "Batch":
        batch = replace(self, token_weight=None).map_tokens(device.upload)
        batch = batch.map_targets(device.upload).map_samples(device.upload)
        images = self.images and self.images.to(device)
        return replace(batch, images=images, token_weight=self.token_weight)

    def with_images(
        self,
        rules: ImageRules,
        features_of: Callable[[int], Tensor],
        offsets_of: Callable[[int], np.ndarray],
    ) -> "Batch":
        """Adds what its images need to a batch on the host. The functions take an image's id."""
        offsets = None
        if rules.position_axes:
            depth = len(self.trunk_tokens)
            tokens = torch.cat([self.trunk_tokens, self.tokens]).numpy()
            end = torch.cat([self.trunk_end, self.end]).numpy() + depth
            with_trunk = position_offsets(tokens, end, rules.position_axes, offsets_of)
            offsets = torch.from_numpy(with_trunk[:, depth:].copy())
        features = features_in(self.tokens.numpy(), features_of)
        return replace(self, images=ImageInputs(rules, features, offsets))

    def without_trunk(self, depth: int) -> "Batch":
        """Drops the first `depth` tokens, which are a trunk that earlier micro-batches computed."""
        is_kept = self.target_index >= depth
        rest = self.map_tokens(lambda values: values[depth:])
        rest = rest.map_targets(lambda values: values[is_kept])
        return replace(
            rest,
            end=rest.end - depth,
            target_index=rest.target_index - depth,
            trunk_tokens=self.tokens[:depth],
            trunk_end=self.end[:depth] - depth,
        )

    def with_blank_target(self, row: int) -> "Batch":
        """Adds a target of weight zero, which the token at `row` predicts."""
        more = self.map_targets(lambda values: _padded(values, len(values) + 1))
        more.target_index[-1] = row
        return more

    def with_blank_values(self, targets: Sequence[str], samples: Sequence[str]) -> "Batch":
        """Adds zeros for each of these named values that it lacks, as a batch of padding does."""
        target_zeros = {name: torch.zeros_like(self.target_weight) for name in targets}
        sample_zeros = {name: torch.zeros_like(self.sample_weight) for name in samples}
        return replace(
            self,
            target_values=target_zeros | self.target_values,
            sample_values=sample_zeros | self.sample_values,
        )

    def padded(self, length: int) -> "Batch":
        """Appends a chain of tokens that no real token attends to and that has no target."""
        extra = length - len(self)
        return replace(
            self,
            tokens=_padded(self.tokens, length),
            positions=torch.cat([self.positions, torch.arange(extra)]),
            end=torch.cat([self.end, self.end.new_full((extra,), length)]),
            token_weight=None if self.token_weight is None else _padded(self.token_weight, length),
        )

    def with_padded_targets(self, targets: int, samples: int) -> "Batch":
        """Pads the targets and the samples to these counts, for static shapes."""
        batch = self.map_targets(lambda values: _padded(values, targets))
        return batch.map_samples(lambda values: _padded(values, samples))


def _padded(values: Tensor, length: int) -> Tensor:
    assert len(values) <= length, "negative padding would cut values off"
    return F.pad(values, (0, length - len(values)))


def unlabelled(tokens: Tensor, positions: Tensor, rows: Tensor) -> Batch:
    """Returns a batch that asks what follows each of `rows`. A KV cache supplies its mask."""
    return Batch(
        tokens=tokens,
        positions=positions,
        end=torch.zeros_like(tokens),
        target_index=rows,
        target_token=torch.zeros_like(rows),
        target_sample=torch.arange(len(rows), device=rows.device),
        target_weight=torch.ones(len(rows), device=rows.device),
        sample_weight=torch.ones(len(rows), device=rows.device),
    )


def _empty_batch() -> Batch:
    """Returns one token of padding, since a rank without data still joins every collective."""
    zero = torch.zeros(1, dtype=torch.long)
    batch = unlabelled(zero, zero, zero)
    return replace(batch, end=zero + 1, target_weight=torch.zeros(1), sample_weight=torch.zeros(1))


def _concatenated(parts: list[np.ndarray], dtype: type = np.int64) -> Tensor:
    return torch.from_numpy(np.concatenate(parts).astype(dtype))


def forest(samples: Sequence[Sample], share: bool = False, stem: np.ndarray | None = None) -> Batch:
    """Lays samples out one after another. With `share`, a common prefix is laid out once.

    `stem` has the ids of a prefix that some of the samples have, and that is to come first.
    """
    if not samples:
        return _empty_batch()
    inputs = [sample.inputs for sample in samples]
    order = sorted_by_prefix(inputs) if share else list(range(len(samples)))
    if stem is not None:
        order.sort(key=lambda number: -common_prefix(inputs[number], stem))

    tokens, positions, end = np.zeros((3, sum(map(len, inputs))), dtype=np.int64)
    token_weight = np.zeros(len(tokens), dtype=np.float32)
    size = 0
    previous = np.zeros(0, dtype=np.int64)  # the latest sample's input
    path = np.zeros(0, dtype=np.int64)  # where each of its tokens lies
    target_index = []
    target_token = []
    target_sample = []
    target_values: dict[str, list[np.ndarray]] = {name: [] for name in samples[0].token_values}
    for number in order:
        sample = samples[number]
        length = len(inputs[number])
        shared = common_prefix(previous, inputs[number]) if share else 0
        end[path[shared:]] = size  # no later token attends to the rest of the previous sample
        new = np.arange(size, size + length - shared)
        tokens[new] = sample.ids[shared:length]
        positions[new] = np.arange(shared, length)
        previous = inputs[number]
        path = np.concatenate([path[:shared], new])
        size += len(new)
        token_weight[path] += 1

        predicts_target = sample.loss_mask[1:]
        target_index.append(path[predicts_target])
        target_token.append(sample.ids[1:][predicts_target])
        target_sample.append(np.full(predicts_target.sum(), number))
        for name, parts in target_values.items():
            parts.append(sample.token_values[name][1:][predicts_target])
    end[path] = size

    return Batch(
        tokens=torch.from_numpy(tokens[:size].copy()),
        positions=torch.from_numpy(positions[:size].copy()),
        end=torch.from_numpy(end[:size].copy()),
        target_index=_concatenated(target_index),
        target_token=_concatenated(target_token),
        target_sample=_concatenated(target_sample),
        target_weight=torch.ones(sum(len(part) for part in target_index)),
        sample_weight=torch.ones(len(samples)),
        target_values={
            name: _concatenated(parts, np.float32) for name, parts in target_values.items()
        },
        sample_values=_sample_values(samples),
        token_weight=torch.from_numpy(token_weight[:size].copy()),
    )


def _sample_values(samples: Sequence[Sample]) -> dict[str, Tensor]:
    columns = {name: [sample.values[name] for sample in samples] for name in samples[0].values}
    if samples[0].group is not None:
        numbers: dict[int | None, int] = {}
        columns[GROUP] = [numbers.setdefault(sample.group, len(numbers)) for sample in samples]
    return {name: torch.tensor(column, dtype=torch.float32) for name, column in columns.items()}
