"""The names of the native blocks' projections, and what other trainers call them."""

from collections.abc import Iterable

PROJECTIONS = ("wq", "wk", "wv", "wo", "w1", "w2", "w3")

HF_PROJECTIONS = {
    "q_proj": "wq",
    "k_proj": "wk",
    "v_proj": "wv",
    "o_proj": "wo",
    "gate_proj": "w1",
    "down_proj": "w2",
    "up_proj": "w3",
}
TARGET_NAMES: dict[str, tuple[str, ...]] = {
    **{name: (name,) for name in PROJECTIONS},
    **{name: (ours,) for name, ours in HF_PROJECTIONS.items()},
    "query_key_value": ("wq", "wk", "wv"),
    "dense": ("wo",),
    "dense_h_to_4h": ("w1",),
    "dense_4h_to_h": ("w2",),
    "all-linear": PROJECTIONS,
}


def resolve_targets(names: Iterable[str]) -> tuple[str, ...]:
    """Returns the projections that these TARGET_NAMES mean, each once and in a block's order."""
    chosen = {projection for name in names for projection in TARGET_NAMES[name]}
    return tuple(projection for projection in PROJECTIONS if projection in chosen)
