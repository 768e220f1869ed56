"""Keeps the inputs of recomputed blocks in host memory until the backward pass needs them.

Copies run on a stream of their own. An input leaves while its block runs forward, and comes back
while the block after it runs backward.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from model.device import Device


class _Parked:
    """One tensor on its way to the host and back. Only the main stream allocates and frees."""

    def __init__(self, tensor: Tensor, offloader: "Offloader") -> None:
        self.offloader = offloader
        self.earlier = offloader.latest
        pinned = offloader.device.traits.pins_uploads
        self.on_host = torch.empty_like(tensor, device="cpu", pin_memory=pinned)
        self.on_device: Tensor | None = tensor.detach()
        self.copied = offloader.copy(self.on_host, self.on_device)

    def free(self) -> None:
        self.offloader.wait_for(self.copied)
        self.on_device = None

    def fetch(self) -> Tensor:
        if self.on_device is None:
            self.on_device = torch.empty_like(self.on_host, device=self.offloader.device.place)
            self.copied = self.offloader.copy(self.on_device, self.on_host)
        return self.on_device

    def take(self) -> Tensor:
        tensor = self.fetch()
        self.offloader.wait_for(self.copied)
        if self.earlier is not None:
            self.earlier.fetch()
        if self.offloader.latest is self:
            self.offloader.latest = None
        return tensor


class Offloader:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.streams: Any = torch.get_device_module(device.place)
        self.side = self.streams.Stream()
        self.latest: _Parked | None = None

    def copy(self, target: Tensor, source: Tensor) -> Any:
        """After all that is queued on the main stream. Returns the event of its end."""
        self.side.wait_stream(self.streams.current_stream())
        with self.streams.stream(self.side):
            target.copy_(source, non_blocking=True)
        return self.side.record_event()

    def wait_for(self, event: Any) -> None:
        self.streams.current_stream().wait_event(event)

    def run(self, is_first: bool, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A block's forward pass. `is_first` is for the stage's first, which begins a new pass."""
        hidden = args[0].data_ptr()
        if is_first:
            self._free_latest()
            self.latest = None

        def pack(tensor: Tensor) -> Tensor | _Parked:
            if tensor.data_ptr() != hidden:
                return tensor.detach()
            self._free_latest()
            self.latest = _Parked(tensor, self)
            return self.latest

        with torch.autograd.graph.saved_tensors_hooks(pack, _unpack):
            return forward(*args, **kwargs)

    def _free_latest(self) -> None:
        if self.latest is not None:
            self.latest.free()


def _unpack(kept: Tensor | _Parked) -> Tensor:
    if isinstance(kept, _Parked):
        return kept.take()
    return kept
