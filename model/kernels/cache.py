"""The KV caches of generation. A token that several prompts share is computed and kept once."""

from abc import ABC, abstractmethod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from model.batch import Batch, unlabelled
from model.device import Device
from model.kernels.attention import Attend, masked_attention, sees, softmax_with_sinks

_PADDING = -1  # the owner of tokens that only fill a batch
FIRST_ROOM = 256  # how many generated tokens a decode cache has room for before it first grows


class KeyValueCache(ABC):
    """A cache builds each micro-batch with `admit`, and then serves as its attention."""

    def __init__(self, device: Device, states: dict[tuple[int, int], Any]) -> None:
        self.device = device
        self.states = states  # of recurrent layers, by call and owner
        self.owners = torch.zeros(0, dtype=torch.long)  # the prompt of each token in the batch

    @abstractmethod
    def attend(self, layer: int, window: int | None) -> Attend: ...


class PrefillCache(KeyValueCache):
    """Prefills a forest of prompts in chunks. Recurrent layers need one with no shared prefix."""

    def __init__(self, tree: Batch, device: Device) -> None:
        super().__init__(device, {})
        self.tree = tree
        self.buffers: dict[int, tuple[Tensor, Tensor]] = {}  # keys and values, by layer

    def admit(self, start: int, stop: int) -> tuple[Batch, list[int]]:
        """Returns the micro-batch of tokens `start` to `stop`, and the sample of each target."""
        tree = self.tree
        self.queries = torch.arange(start, stop)
        self.reachable = (tree.end[:stop] > start).nonzero()[:, 0]
        self.masks: dict[int | None, Tensor] = {}
        samples = F.pad(tree.target_sample, (0, 1), value=_PADDING)
        self.owners = samples[torch.searchsorted(tree.target_index, self.queries)]
        is_here = (start <= tree.target_index) & (tree.target_index < stop)
        rows = tree.target_index[is_here] - start
        if not len(rows):
            rows = torch.zeros(1, dtype=torch.long)  # the head needs one
        batch = unlabelled(tree.tokens[start:stop], tree.positions[start:stop], rows)
        return batch, tree.target_sample[is_here].tolist()

    def attend(self, layer: int, window: int | None) -> Attend:
        upload = self.device.upload
        if window not in self.masks:
            tree = self.tree
            visible = sees(self.queries[:, None], self.reachable, tree.end, tree.positions, window)
            self.masks[window] = upload(visible)

        def attend(
            q: Tensor,
            k: Tensor,
            v: Tensor,
            scale: float,
            softcap: float | None,
            sinks: Tensor | None = None,
        ) -> Tensor:
            if layer not in self.buffers:
                shape = (len(self.tree), *k.shape[1:])
                self.buffers[layer] = k.new_zeros(shape), v.new_zeros(shape)
            keys, values = self.buffers[layer]
            slots = upload(self.queries)
            reachable = upload(self.reachable)
            k = keys.index_copy_(0, slots, k).index_select(0, reachable)
            v = values.index_copy_(0, slots, v).index_select(0, reachable)
            visible = self.masks[window]
            return masked_attention(visible, q, k, v, scale, softcap, sinks, device=self.device)

        return attend


class DecodeCache(KeyValueCache):
    """Decodes after a prefill, one token of each prompt at a time.

    The shared keys are one matrix. The private ones have a row for each prompt, aligned at the
    right, so that no prompt is scored against another's.
    """

    def __init__(self, prompts: PrefillCache, steps: int, static_shapes: bool = False) -> None:
        """Moves the keys and values out of `prompts`, to serve at most `steps` decode steps.

        Unless shapes are static it grows with the answers, so a high limit costs no memory.
        """
        super().__init__(prompts.device, prompts.states)
        self.static_shapes = static_shapes
        room = steps if static_shapes else min(steps, FIRST_ROOM)
        tree = prompts.tree
        ends = tree.target_index[tree.target_sample.argsort()]
        on_path = (torch.arange(len(tree)) <= ends[:, None]) & (ends[:, None] < tree.end)
        is_shared = on_path.sum(0) > 1
        private_lengths = (on_path & ~is_shared).sum(1)
        self.columns = int(private_lengths.max())  # that are in use
        self.most_columns = self.columns + steps
        back = torch.arange(self.columns - 1, -1, -1)

        self.shared_positions = tree.positions[is_shared]
        # For each row:
        self.prompts = torch.arange(len(ends))
        self.positions = tree.positions[ends]  # of its latest token
        self.sees_shared = on_path[:, is_shared]
        self.sees_private = F.pad(back < private_lengths[:, None], (0, room), value=True)

        shared_slots = self.device.upload(is_shared.nonzero()[:, 0])
        private_slots = self.device.upload((ends[:, None] - back).clamp(min=0))
        # Keys and values, by layer: (heads, tokens, width), and (rows, heads, columns, width).
        self.shared: dict[int, list[Tensor]] = {}
        self.private: dict[int, list[Tensor]] = {}
        for layer in list(prompts.buffers):
            both = prompts.buffers.pop(layer)
            self.shared[layer] = [x[shared_slots].transpose(0, 1).contiguous() for x in both]
            private = [F.pad(x[private_slots].transpose(1, 2), (0, 0, 0, room)) for x in both]
            self.private[layer] = [x.contiguous() for x in private]

    def keep(self, rows: list[int]) -> None:
        """Drops every prompt but those in these rows."""
        index = torch.tensor(rows)
        self.prompts = self.prompts[index]
        self.positions = self.positions[index]
        self.sees_shared = self.sees_shared[index]
        self.sees_private = self.sees_private[index]
        kept = set(self.prompts.tolist())
        for call, owner in list(self.states):
            if owner not in kept:
                del self.states[call, owner]
        index = self.device.upload(index)
        for layer, both in self.private.items():
            self.private[layer] = [x.index_select(0, index) for x in both]

    def _grow(self) -> None:
        room = min(self.columns, self.most_columns - self.columns)
        self.sees_private = F.pad(self.sees_private, (0, room), value=True)
        for layer, both in self.private.items():
            self.private[layer] = [F.pad(x, (0, 0, 0, room)) for x in both]

    def admit(self, tokens: list[int], multiple: int = 1, positions: int | None = None) -> Batch:
        """Returns the micro-batch of one token for each row, within the model's `positions`."""
        if self.columns == self.sees_private.shape[1]:
            self._grow()
        self.positions = self.positions + 1
        self.column = self.device.upload(torch.tensor([self.columns]))
        self.columns += 1
        self.masks: dict[int | None, Tensor] = {}
        padding = (0, -len(tokens) % multiple)
        self.owners = F.pad(self.prompts, padding, value=_PADDING)
        places = self.positions
        if positions:  # a row that is past them has finished, and its output is ignored
            places = places.clamp(max=positions - 1)
        rows = torch.arange(len(tokens))
        return unlabelled(F.pad(torch.tensor(tokens), padding), F.pad(places, padding), rows)

    def _visible(self, columns: int, window: int | None) -> Tensor:
        """Returns each row's mask over the shared keys and then its private ones."""
        distance = self.columns - 1 - torch.arange(columns)
        private = self.sees_private[:, :columns] & (distance >= 0)
        shared = self.sees_shared
        if window is not None:
            private = private & (distance < window)
            shared = shared & (self.positions[:, None] - self.shared_positions < window)
        return self.device.upload(torch.cat([shared, private], 1)[:, None, None])

    def attend(self, layer: int, window: int | None) -> Attend:
        rows, columns = self.sees_private.shape
        if not self.static_shapes:
            columns = self.columns
        if window not in self.masks:
            self.masks[window] = self._visible(columns, window)

        def attend(
            q: Tensor,
            k: Tensor,
            v: Tensor,
            scale: float,
            softcap: float | None,
            sinks: Tensor | None = None,
        ) -> Tensor:
            shared_keys, shared_values = self.shared[layer]
            keys, values = self.private[layer]
            keys = keys.index_copy_(2, self.column, k[:rows, :, None])[:, :, :columns]
            values = values.index_copy_(2, self.column, v[:rows, :, None])[:, :, :columns]

            grouped = q[:rows].unflatten(1, (k.shape[1], -1))
            shared = shared_keys.shape[1]
            is_plain = not (shared or softcap or sinks is not None)
            if is_plain and len(q) == rows and not self.static_shapes:  # one kernel does it all
                visible = self.masks[window]
                out = F.scaled_dot_product_attention(grouped, keys, values, visible, scale=scale)
                return out.flatten(1, 2)

            # In float32, since some models' scores are too large for 16 bits to tell apart.
            grouped = grouped.float() * scale
            shared_scores = torch.einsum("rhgw,htw->rhgt", grouped, shared_keys.float())
            scores = torch.cat([shared_scores, grouped @ keys.float().mT], -1)
            if softcap:
                scores = softcap * torch.tanh(scores / softcap)
            scores = torch.where(self.masks[window], scores, -torch.inf)
            weights = softmax_with_sinks(scores.flatten(1, 2)[:, :, None], sinks)
            weights = weights.reshape(scores.shape).to(v.dtype)

            out = torch.einsum("rhgt,htw->rhgw", weights[..., :shared], shared_values)
            out = (out + weights[..., shared:] @ values).flatten(1, 2)
            return F.pad(out, (0, 0, 0, 0, 0, len(q) - rows))

        return attend
