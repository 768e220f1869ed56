"""Attention for generation. A token that several prompts share is computed and kept once."""

from abc import ABC, abstractmethod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from model.batch import Batch, unlabelled
from model.device import Device
from model.kernels.attention import Attend, masked_attention, sees, softmax_with_sinks

_PADDING = -1  # the owner of tokens that only fill a batch
FIRST_ROOM = 256  # for an answer's tokens


class KeyValueCache(ABC):
    """It makes each pass, and is then that pass's attention."""

    def __init__(self, device: Device, states: dict[tuple[int, int], Any]) -> None:
        self.device = device
        self.states = states  # of recurrent layers, by call and owner
        self.owners = torch.zeros(0, dtype=torch.long)  # the prompt of each token of the pass

    @abstractmethod
    def attend(self, layer: int, window: int | None) -> Attend: ...


class PrefillCache(KeyValueCache):
    """Takes a forest in stretches. Recurrent layers need one that shares nothing."""

    def __init__(self, tree: Batch, device: Device) -> None:
        super().__init__(device, {})
        self.tree = tree
        self.buffers: dict[int, tuple[Tensor, Tensor]] = {}  # keys and values, by layer

    def admit(self, start: int, stop: int) -> tuple[Batch, list[int]]:
        """The pass over those tokens, and the sample of each of its targets."""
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
    """Goes on from whole prompts, a token of each at a time.

    The shared keys are one matrix. The others have a row for each prompt, aligned at the right,
    so that no prompt is scored against another's.
    """

    def __init__(self, prompts: PrefillCache, passes: int, static_shapes: bool = False) -> None:
        """It empties `prompts`, and serves at most `passes` passes.

        Unless shapes are static it grows with the answers, so a high limit costs no memory.
        """
        super().__init__(prompts.device, prompts.states)
        self.static_shapes = static_shapes
        room = passes if static_shapes else min(passes, FIRST_ROOM)
        tree = prompts.tree
        ends = tree.target_index[tree.target_sample.argsort()]
        on_path = (torch.arange(len(tree)) <= ends[:, None]) & (ends[:, None] < tree.end)
        is_shared = on_path.sum(0) > 1
        own_lengths = (on_path & ~is_shared).sum(1)
        self.columns = int(own_lengths.max())  # that are in use
        self.most_columns = self.columns + passes
        back = torch.arange(self.columns - 1, -1, -1)

        self.shared_positions = tree.positions[is_shared]
        # For each row:
        self.prompts = torch.arange(len(ends))
        self.positions = tree.positions[ends]  # of its latest token
        self.sees_shared = on_path[:, is_shared]
        self.sees_own = F.pad(back < own_lengths[:, None], (0, room), value=True)

        shared_slots = self.device.upload(is_shared.nonzero()[:, 0])
        own_slots = self.device.upload((ends[:, None] - back).clamp(min=0))
        # Keys and values, by layer: (heads, tokens, width), and (rows, heads, columns, width).
        self.shared: dict[int, list[Tensor]] = {}
        self.own: dict[int, list[Tensor]] = {}
        for layer in list(prompts.buffers):
            both = prompts.buffers.pop(layer)
            self.shared[layer] = [x[shared_slots].transpose(0, 1).contiguous() for x in both]
            own = [F.pad(x[own_slots].transpose(1, 2), (0, 0, 0, room)) for x in both]
            self.own[layer] = [x.contiguous() for x in own]

    def keep(self, rows: list[int]) -> None:
        index = torch.tensor(rows)
        self.prompts = self.prompts[index]
        self.positions = self.positions[index]
        self.sees_shared = self.sees_shared[index]
        self.sees_own = self.sees_own[index]
        kept = set(self.prompts.tolist())
        for call, owner in list(self.states):
            if owner not in kept:
                del self.states[call, owner]
        index = self.device.upload(index)
        for layer, both in self.own.items():
            self.own[layer] = [x.index_select(0, index) for x in both]

    def _grow(self) -> None:
        room = min(self.columns, self.most_columns - self.columns)
        self.sees_own = F.pad(self.sees_own, (0, room), value=True)
        for layer, both in self.own.items():
            self.own[layer] = [F.pad(x, (0, 0, 0, room)) for x in both]

    def admit(self, tokens: list[int], multiple: int = 1, positions: int | None = None) -> Batch:
        """The pass over a token for each row. The model has only so many `positions`."""
        if self.columns == self.sees_own.shape[1]:
            self._grow()
        self.positions = self.positions + 1
        self.column = self.device.upload(torch.tensor([self.columns]))
        self.columns += 1
        self.masks: dict[int | None, Tensor] = {}
        padding = (0, -len(tokens) % multiple)
        self.owners = F.pad(self.prompts, padding, value=_PADDING)
        places = self.positions
        if positions:  # a row that is past them is finished, and only rides along
            places = places.clamp(max=positions - 1)
        rows = torch.arange(len(tokens))
        return unlabelled(F.pad(torch.tensor(tokens), padding), F.pad(places, padding), rows)

    def _visible(self, columns: int, window: int | None) -> Tensor:
        """Of the shared keys, and then of each row's own."""
        own_distance = self.columns - 1 - torch.arange(columns)
        own = self.sees_own[:, :columns] & (own_distance >= 0)
        shared = self.sees_shared
        if window is not None:
            own = own & (own_distance < window)
            shared = shared & (self.positions[:, None] - self.shared_positions < window)
        return self.device.upload(torch.cat([shared, own], 1)[:, None, None])

    def attend(self, layer: int, window: int | None) -> Attend:
        rows, columns = self.sees_own.shape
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
            keys, values = self.own[layer]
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
