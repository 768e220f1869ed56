"""One forward pass over the tree cache: its attention, and the delta rule's step in place.

Both are operators that the compiler can't see into, so one compiled block serves every layer, and
a cache of any size. Each has a plain form here, and a fused kernel for each kind of device.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from model.device import is_out_of_memory
from model.images import two_way_spans
from model.kernels.attention import Attend, masked_attention
from model.kernels.cache import StepPlan, TreeCache, padded

# The queries in a tile of the plain attention. While decoding, they have few keys in common.
_PLAIN_TILE = 64
_PLAIN_DECODING_TILE = 4
_TWO_WAY_TILE = 512
_NORM_EPSILON = 1e-6
_running: ContextVar["CachedStep"] = ContextVar("running")


class FusedKernels(NamedTuple):
    # (q, keys, values, tiles, pages, positions, window, scale, softcap, sinks) -> like q.
    # q is (tokens, heads, width), and keys and values are (pages x PAGE, key heads, width), with
    # anything in the rows that are not in use. A token in no tile gets zeros. See `StepPlan`.
    attend: Callable[..., Tensor]
    # Takes and returns what `plain_delta_step` does.
    delta_step: Callable[..., Tensor]


def plain_delta_step(
    states: Tensor,
    sources: Tensor,
    targets: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    normalizes: bool,
) -> Tensor:
    """Advances the gated delta rule by one token for each row, and returns an output like `v`.

    `states` is (slots, heads, key width, width) in float32. A row reads its slot of `sources`, and
    writes its slot of `targets`, which may be the same. q and k are (rows, key heads, key width),
    and v is (rows, heads, width). `beta` is (rows, heads), and so is the log-decay `g`, unless it
    has a further axis for the key's width.
    """
    q, k = (x.float().repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
    if normalizes:
        q, k = (x * (x.square().sum(-1, keepdim=True) + _NORM_EPSILON).rsqrt() for x in (q, k))
    state = states.index_select(0, sources) * g.float().exp().reshape(*beta.shape, -1, 1)
    change = beta.float()[..., None, None] * (v.float()[:, :, None] - k[:, :, None] @ state)
    state = state.addcmul_(k[..., None], change)
    states.index_copy_(0, targets, state)
    return (q[:, :, None] @ state * q.shape[-1] ** -0.5)[:, :, 0].to(v.dtype)


class CachedStep:
    """Serves as the attention of one forward pass, which must run inside `running`.

    Layers are told apart by the order in which they call, since some models run a block twice.
    """

    def __init__(
        self,
        cache: TreeCache,
        plan: StepPlan,
        tables: dict[str, Tensor],
        fused: FusedKernels | None = None,
        static_shapes: bool = False,
        tokens: np.ndarray | None = None,
    ) -> None:
        """`tables` are the plan's, on the device. A fused kernel reads nothing else of the plan.

        A step that has images needs its `tokens` on the host.
        """
        self.cache = cache
        self.plan = plan
        self.tables = tables
        self.fused = fused
        self.static_shapes = static_shapes
        self.tokens = tokens
        self._attention_calls = itertools.count()
        self._scan_calls: Counter[Hashable] = Counter()
        self._plain_tiles: dict[tuple[int | None, bool], list[tuple[Tensor, Tensor]]] = {}

    @contextmanager
    def running(self) -> Iterator[None]:
        token = _running.set(self)
        try:
            yield
        finally:
            _running.reset(token)

    def attend(self, layer: int, window: int | None, two_way: bool = False) -> Attend:
        if not two_way or self.tokens is None or self.tokens.min() >= 0:
            return partial(_attend, window)

        def attend(
            q: Tensor,
            k: Tensor,
            v: Tensor,
            scale: float,
            softcap: float | None,
            sinks: Tensor | None = None,
        ) -> Tensor:
            keys, values = self.store(k, v)
            return self.read_plainly(q, keys, values, window, scale, softcap, sinks, two_way=True)

        return attend

    def state_key(self, place: Hashable) -> Hashable:
        """Returns the key of the states that belong to this call of the scan at `place`."""
        self._scan_calls[place] += 1
        return place, self._scan_calls[place]

    def store(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Adds the next layer's new keys and values to the cache, and returns all of them."""
        call = next(self._attention_calls)
        keys, values = (
            self.cache.pages.tensor((call, which), new).index_copy_(0, self.tables["slots"], new)
            for which, new in enumerate((k, v))
        )
        return keys, values

    def read(self, q: Tensor, keys: Tensor, values: Tensor, *settings: Any) -> Tensor:
        """Attends to the cache. `settings` are the window, scale, soft cap and sinks."""
        if self.fused is None:
            return self.read_plainly(q, keys, values, *settings)
        tables = [self.tables[name] for name in ("tiles", "pages", "positions")]
        return self.fused.attend(q, keys, values, *tables, *settings)

    def read_plainly(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        window: int | None,
        *settings: Any,
        two_way: bool = False,
    ) -> Tensor:
        """Copies out the keys that each tile of queries can see, and attends under a mask."""
        size = _PLAIN_DECODING_TILE if self.plan.is_decoding else _PLAIN_TILE
        if two_way:
            size = _TWO_WAY_TILE
        if self.static_shapes:
            size = len(q)
        if (window, two_way) not in self._plain_tiles:
            reach = positions = self.plan.tables["positions"]
            if two_way and self.tokens is not None:
                reach = positions[two_way_spans(self.tokens, positions)[1]]
            tiles = (range(len(q))[first : first + size] for first in range(0, len(q), size))
            masks = [self._plain_tile(tile, window, reach) for tile in tiles]
            self._plain_tiles[window, two_way] = masks
        outputs = []
        masks = self._plain_tiles[window, two_way]
        for queries, (slots, visible) in zip(q.split(size), masks, strict=True):
            k, v = (x.index_select(0, slots).to(q.dtype) for x in (keys, values))
            outputs.append(
                masked_attention(visible, queries, k, v, *settings, device=self.cache.device)
            )
        return torch.cat(outputs)

    def _plain_tile(
        self, tile: range, window: int | None, reach: np.ndarray
    ) -> tuple[Tensor, Tensor]:
        """Returns the rows of the cache that these queries read, and their mask.

        `reach` has the last position that each of the step's tokens sees.
        """
        numbers = np.array(tile)[:, None]
        positions = self.plan.tables["positions"][numbers]
        slots: list[int] = []
        masks = []
        for node, readers in self.plan.queries.items():
            if readers.start < tile.stop and tile.start < readers.stop:
                slots += node.slots(0, node.length)
                keys = np.arange(node.start, node.start + node.length)
                is_near = (keys <= reach[numbers]) & (positions - keys < (window or np.inf))
                masks.append(is_near & (readers.start <= numbers) & (numbers < readers.stop))
        # A power of two makes few graphs. There is always a column more, for padding to see.
        count = 1 << max(len(slots), 255).bit_length() if self.static_shapes else len(slots) + 1
        visible = np.concatenate([*masks, np.zeros((len(tile), count - len(slots)), bool)], 1)
        visible[:, -1] = ~visible.any(1)
        rows = padded(slots, count, self.plan.tables["slots"][0])
        upload = self.cache.device.upload
        return upload(torch.from_numpy(rows)), upload(torch.from_numpy(visible))

    def step_states(self, states: Tensor, *inputs: Any) -> Tensor:
        kernel = self.fused.delta_step if self.fused else plain_delta_step
        return kernel(states, self.tables["sources"], self.tables["targets"], *inputs)


class CheckedStep(CachedStep):
    """Runs the plain forms in float32, and compares the fused kernels with them at each layer."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.errors: list[Tensor] = []  # each as a share of the plain result's norm
        self.failure: Exception | None = None

    def _compare(self, run: Callable[[], list[Tensor]], wanted: list[Tensor]) -> None:
        if self.failure:
            return
        try:
            for got, want in zip(run(), wanted, strict=True):
                self.errors.append((got - want).float().norm() / (want.float().norm() + 1e-30))
        except Exception as error:  # whatever a compiler or a driver raises
            if is_out_of_memory(error):
                raise
            self.failure = error

    def read(self, q: Tensor, keys: Tensor, values: Tensor, *settings: Any) -> Tensor:
        real = max(readers.stop for readers in self.plan.queries.values())
        want = self.read_plainly(q.float(), keys, values, *settings)
        fused = partial(super().read, q, keys, values, *settings)
        self._compare(lambda: [fused()[:real]], [want[:real]])
        return want.to(q.dtype)

    def step_states(self, states: Tensor, *inputs: Any) -> Tensor:
        copy = states.clone()
        targets = self.tables["targets"]
        want = plain_delta_step(states, self.tables["sources"], targets, *inputs)
        fused = partial(super().step_states, copy, *inputs)
        self._compare(lambda: [fused(), copy[targets]], [want, states[targets]])
        return want


def _attend(
    window: int | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None = None,
) -> Tensor:
    run = _attention_operator if torch.compiler.is_compiling() else _attention
    return run(q, k, v, window, scale, softcap, sinks)


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window: int | None,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    step = _running.get()
    return step.read(q, *step.store(k, v), window, scale, softcap, sinks).contiguous()


_attention_operator = torch.library.custom_op(
    "shardtune::cached_attention", _attention, mutates_args=()
)
_attention_operator.register_fake(lambda q, *_: q.new_empty(q.shape))


@torch.library.custom_op("shardtune::delta_step", mutates_args=())
def delta_step(inputs: list[Tensor], slot: Tensor, call: int, normalizes: bool) -> Tensor:
    """Advances the states of a block's scan by q, k, v, g and beta, in a step that is decoding."""
    step = _running.get()
    states = step.cache.states.tensors[step.state_key((int(slot), call))]
    return step.step_states(states, *inputs, normalizes).contiguous()


delta_step.register_fake(lambda inputs, *_: inputs[2].new_empty(inputs[2].shape))
