"""The names of the native blocks' projections, and what other trainers call them."""

PROJECTIONS = ("wq", "wk", "wv", "wo", "w1", "w2", "w3")

HF_PROJECTIONS = dict(
    zip(
        ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "down_proj", "up_proj"),
        PROJECTIONS,
        strict=True,
    )
)
TARGET_NAMES: dict[str, tuple[str, ...]] = {
    **{name: (name,) for name in PROJECTIONS},
    **{name: (ours,) for name, ours in HF_PROJECTIONS.items()},
    "query_key_value": ("wq", "wk", "wv"),
    "dense": ("wo",),
    "dense_h_to_4h": ("w1",),
    "dense_4h_to_h": ("w2",),
    "all-linear": PROJECTIONS,
}
