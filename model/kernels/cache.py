"""Attention for generation: keys and values of several sequences, kept in one flat buffer."""

import torch
from torch import Tensor

from model.batch import upload
from model.kernels.attention import Attend, masked_attention


class KeyValueCache:
    def __init__(self, capacity: int, device: torch.device, static_shapes: bool = False) -> None:
        self.capacity, self.device, self.static_shapes = capacity, device, static_shapes
        self.owners = torch.full((capacity,), -2)
        self.positions = torch.zeros(capacity, dtype=torch.long)
        self.buffers: dict[int, tuple[Tensor, Tensor]] = {}
        self.used = self.start = 0

    def admit(self, owners: Tensor, positions: Tensor) -> None:
        """Says which sequence each token of the next forward pass belongs to, and where it stands."""
        self.start, self.used = self.used, self.used + len(owners)
        self.owners[self.start : self.used], self.positions[self.start : self.used] = (
            owners,
            positions,
        )
        self.slots = upload(torch.arange(self.start, self.used), self.device)
        self.visible: dict[int | None, Tensor] = {}

    def attend(self, layer: int, window: int | None) -> Attend:
        length = self.capacity if self.static_shapes else self.used
        if window not in self.visible:
            new = slice(self.start, self.used)
            distance = self.positions[new, None] - self.positions[:length]
            visible = (self.owners[new, None] == self.owners[:length]) & (distance >= 0)
            self.visible[window] = upload(
                visible if window is None else visible & (distance < window), self.device
            )

        def attend(q: Tensor, k: Tensor, v: Tensor, scale: float, softcap: float | None) -> Tensor:
            if layer not in self.buffers:
                shape = (self.capacity, *k.shape[1:])
                self.buffers[layer] = k.new_zeros(shape), v.new_zeros(shape)
            keys, values = self.buffers[layer]
            keys.index_copy_(0, self.slots, k)
            values.index_copy_(0, self.slots, v)
            return masked_attention(
                self.visible[window], q, keys[:length], values[:length], scale, softcap
            )

        return attend
