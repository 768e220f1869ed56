"""Attention for generation: keys and values of several sequences, kept in one flat buffer."""

from typing import Any

import torch
from torch import Tensor

from model.device import Device
from model.kernels.attention import Attend, masked_attention

PADDING = -1  # the owner of tokens that only fill a batch
_UNUSED = -2


class KeyValueCache:
    def __init__(self, capacity: int, device: Device, static_shapes: bool = False) -> None:
        self.capacity = capacity
        self.device = device
        self.static_shapes = static_shapes
        self.owners = torch.full((capacity,), _UNUSED)
        self.last_owners = self.owners.clone()  # a shared token is also the next sequences'
        self.positions = torch.zeros(capacity, dtype=torch.long)
        self.buffers: dict[int, tuple[Tensor, Tensor]] = {}  # keys and values, by layer
        self.states: dict[tuple[int, int], Any] = {}  # of recurrent layers, by call and owner
        self.newest = slice(0, 0)  # the slots of the pass at hand
        self.masks: dict[int | None, Tensor] = {}  # of that pass, by window

    def admit(self, owners: Tensor, positions: Tensor, last_owners: Tensor | None = None) -> None:
        """Says which sequence each token of the next pass belongs to, and where it stands."""
        used = self.newest.stop
        self.newest = slice(used, used + len(owners))
        self.owners[self.newest] = owners
        self.last_owners[self.newest] = owners if last_owners is None else last_owners
        self.positions[self.newest] = positions
        self.slots = self.device.upload(torch.arange(used, self.newest.stop))
        self.masks = {}

    def _mask(self, length: int, window: int | None) -> Tensor:
        distance = self.positions[self.newest, None] - self.positions[:length]
        asking = self.owners[self.newest, None]
        is_own = (self.owners[:length] <= asking) & (asking <= self.last_owners[:length])
        visible = is_own & (distance >= 0)
        if window is not None:
            visible &= distance < window
        return self.device.upload(visible)

    def attend(self, layer: int, window: int | None) -> Attend:
        length = self.capacity if self.static_shapes else self.newest.stop
        if window not in self.masks:
            self.masks[window] = self._mask(length, window)
        visible = self.masks[window]

        def attend(
            q: Tensor,
            k: Tensor,
            v: Tensor,
            scale: float,
            softcap: float | None,
            sinks: Tensor | None = None,
        ) -> Tensor:
            if layer not in self.buffers:
                shape = (self.capacity, *k.shape[1:])
                self.buffers[layer] = k.new_zeros(shape), v.new_zeros(shape)
            keys, values = self.buffers[layer]
            keys.index_copy_(0, self.slots, k)
            values.index_copy_(0, self.slots, v)
            return masked_attention(
                visible,
                q,
                keys[:length],
                values[:length],
                scale,
                softcap,
                sinks,
                device=self.device,
            )

        return attend
