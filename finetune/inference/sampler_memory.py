"""How a sampler divides its memory. It needs no device, so that a plan can count the same."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from finetune.backends.runtime import FullSpeed
from finetune.inference.sampling import Sampling
from finetune.parallel.layout import Layout
from model.blueprint import Blueprint
from model.kernels.cache import LEVELS

CACHE_SHARE = 2 / 3  # of the memory that the weights leave
_GATHERED_SHARE = 2 / 3  # of the free memory, which gathered weights may take
_FEWEST_TOKENS = 64  # in a step, however little memory there is
_LOGIT_COPIES = 3  # in float32, for each row of a step
_SORTED_COPIES = 8
_NOISE_BYTES = 2**14  # of the random numbers for one row's draw, while they are hashed
_STATE_COPIES = 6  # of one layer's states, in a scan
_ACTIVATION_COPIES = 3  # of what a block would save for a backward pass


@dataclass(frozen=True)
class Budget:
    """What a sampler makes of the bytes that an engine in training has free between its steps."""

    weights: float  # that only the sampler holds
    rest: float  # for the cache and a step's temporaries
    gathers: bool

    @staticmethod
    def within(free: float, weights: float, trained: float, may_gather: bool) -> "Budget":
        """`weights` is the bytes of the whole model, and `trained` of the part that trains."""
        held = trained / 2  # a second time, in the compute dtype
        gathers = may_gather and weights <= _GATHERED_SHARE * (free - held)
        held += gathers * weights
        return Budget(held, CACHE_SHARE * (free - held), gathers)

    @staticmethod
    def in_layout(
        free: float,
        weights: float,
        trained: float,
        layout: Layout,
        *,
        keep_gathered: bool,
        reshards_adapters: bool,
        has_same_rows: bool,
    ) -> "Budget":
        """Does `within`, and gathers what the ranks lack if they can then decode apart."""
        holds_all = layout.holds_all_weights(keep_gathered, reshards_adapters)
        may_gather = not holds_all and not has_same_rows and layout.expert == 1
        budget = Budget.within(free, trained if keep_gathered else weights, trained, may_gather)
        if budget.gathers or (layout.expert == 1 and not reshards_adapters):
            return budget
        return Budget.within(free, 0, 0, may_gather=False)  # no rank ever has all the adapters


@dataclass(frozen=True)
class Division:
    """A budget, divided between a step's temporaries, the recurrent states and the KV pages."""

    rows: int  # that run at once
    tokens: int  # in a step
    states: float  # the most slots of each pool, which are infinite for one that isn't used
    pages: float
    row_bytes: float  # of a step's temporaries
    token_bytes: float


def bytes_of_a_slot(in_each_tensor: Sequence[int]) -> int:
    """Returns what a pool's slot costs. While a pool grows, it holds two copies of one tensor."""
    return sum(in_each_tensor) + max(in_each_tensor, default=0)


def divided(
    budget: float,
    blueprint: Blueprint,
    sampling: Sampling,
    full_speed: FullSpeed,
    token_ranks: int,
    page_bytes: int,
    state_bytes: int,
    largest_state: int,
) -> Division:
    """`page_bytes` and `state_bytes` are those of a slot, and `largest_state` is of one layer."""
    backbone = blueprint.backbone
    row_bytes = 4 * (_LOGIT_COPIES + _SORTED_COPIES * sampling.sorts) * backbone.vocab_size
    if sampling.temperature:
        row_bytes += _NOISE_BYTES
    row_bytes += _STATE_COPIES * largest_state
    costs = [backbone.block_cost(layer, None, False) for layer in range(backbone.n_layers)]
    values = max(cost.saved_sharded + cost.saved_replicated + cost.temporary for cost in costs)
    token_bytes = _ACTIVATION_COPIES * values * blueprint.dtype.itemsize

    rows = int(min(max(budget / 2 / (row_bytes + state_bytes), 1), full_speed.rows))
    most_tokens = full_speed.tokens * token_ranks
    tokens = int(min(max(budget / 4 / token_bytes, _FEWEST_TOKENS), most_tokens))
    rows = min(rows, tokens)
    room = max(budget - rows * row_bytes - tokens * token_bytes, 0)
    states = pages = math.inf
    if state_bytes:
        # Beside its own, a row may have a snapshot and a prompt's, or others may have paused.
        states = min(3 * rows + LEVELS, 2 / 3 * room // state_bytes)
        room -= states * state_bytes
    if page_bytes:
        pages = room // page_bytes
    return Division(rows, tokens, states, pages, row_bytes, token_bytes)
