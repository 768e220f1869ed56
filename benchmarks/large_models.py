"""The sizes of some large models, as a config.json would state them."""

from benchmarks.common import shape

MIXTRAL_8X22B = shape(
    dim=6144,
    hidden=16384,
    layers=56,
    heads=48,
    kv_heads=8,
    vocab=32000,
    model_type="mixtral",
    num_local_experts=8,
)
DEEPSEEK_V3 = shape(
    dim=7168,
    hidden=18432,
    layers=61,
    heads=128,
    kv_heads=128,
    vocab=129280,
    model_type="deepseek_v3",
    first_k_dense_replace=3,
    n_routed_experts=256,
    n_shared_experts=1,
    num_experts_per_tok=8,
    moe_intermediate_size=2048,
    q_lora_rank=1536,
    kv_lora_rank=512,
    qk_nope_head_dim=128,
    qk_rope_head_dim=64,
    v_head_dim=128,
    max_position_embeddings=163840,
)
# Its language model, with three gated delta-net blocks to each attention block.
QWEN_3_5_27B = shape(
    dim=5120,
    hidden=17408,
    layers=64,
    heads=24,
    kv_heads=4,
    vocab=248320,
    model_type="qwen3_5_text",
    head_dim=256,
    full_attention_interval=4,
    linear_num_key_heads=16,
    linear_num_value_heads=48,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
    max_position_embeddings=262144,
)
