"""Tiny random models of the types that only the transformers backbone runs."""

import copy

import torch
import transformers

from tests.support.tiny import VOCAB, tokenizer

S, A, L = "sliding_attention", "full_attention", "linear_attention"
DENSE = dict(
    vocab_size=VOCAB,
    hidden_size=64,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=512,
    bos_token_id=0,
    eos_token_id=2,
    pad_token_id=0,
)
HEADS = dict(DENSE, head_dim=16)
ROUTED = dict(moe_intermediate_size=64, num_experts_per_tok=2)
GROUPED = dict(ROUTED, n_routed_experts=4, n_group=2, topk_group=1, first_k_dense_replace=1)
MROPE = dict(rope_type="default", rope_theta=1e4, mrope_interleaved=True)
DELTA = dict(
    HEADS,
    layer_types=[L, A],
    linear_key_head_dim=16,
    linear_value_head_dim=16,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    rope_parameters=dict(MROPE, partial_rotary_factor=0.5, mrope_section=[2, 1, 1]),
)
TOWER = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
QWEN_TOWER = dict(
    depth=1,
    hidden_size=8,
    intermediate_size=8,
    num_heads=1,
    out_hidden_size=64,
    num_position_embeddings=4,
    patch_size=2,
)
GEMMA4 = dict(
    HEADS,
    num_hidden_layers=4,
    layer_types=[S, A, S, A],
    sliding_window=8,
    global_head_dim=32,
    final_logit_softcapping=3.0,
    vocab_size_per_layer_input=VOCAB,
)
GEMMA4_TOWER = dict(
    TOWER, num_key_value_heads=1, head_dim=8, position_embedding_size=4, patch_size=2
)
YARN = dict(rope_type="yarn", rope_theta=1e4, factor=32.0, original_max_position_embeddings=16)
MINISTRAL = dict(HEADS, rope_parameters=dict(YARN, llama_4_scaling_beta=0.5))
MLA = dict(
    DENSE,
    num_key_value_heads=4,
    kv_lora_rank=16,
    q_lora_rank=24,
    qk_rope_head_dim=8,
    qk_nope_head_dim=16,
    v_head_dim=8,
)

# By our name for it: the class, and its config.
MODELS = {
    "qwen3_5": (
        "Qwen3_5ForConditionalGeneration",
        dict(text_config=DELTA, vision_config=QWEN_TOWER),
    ),
    "qwen3_5_moe": (
        "Qwen3_5MoeForConditionalGeneration",
        dict(
            text_config=dict(DELTA, **ROUTED, num_experts=4, shared_expert_intermediate_size=64),
            vision_config=QWEN_TOWER,
        ),
    ),
    "qwen3_vl": (
        "Qwen3VLForConditionalGeneration",
        dict(
            text_config=dict(HEADS, rope_parameters=dict(MROPE, mrope_section=[4, 2, 2])),
            vision_config=dict(QWEN_TOWER, deepstack_visual_indexes=[0]),
        ),
    ),
    "qwen3_vl_moe": (
        "Qwen3VLMoeForConditionalGeneration",
        dict(
            text_config=dict(
                HEADS,
                moe_intermediate_size=24,
                num_experts=4,
                num_experts_per_tok=2,
                rope_parameters=dict(MROPE, mrope_section=[4, 2, 2]),
            ),
            vision_config=dict(QWEN_TOWER, deepstack_visual_indexes=[0]),
        ),
    ),
    "gemma4": (
        "Gemma4ForConditionalGeneration",
        dict(
            text_config=dict(
                GEMMA4,
                num_kv_shared_layers=2,
                hidden_size_per_layer_input=8,
                use_double_wide_mlp=True,
            ),
            vision_config=GEMMA4_TOWER,
        ),
    ),
    "gemma4-unified": (
        "Gemma4UnifiedForConditionalGeneration",
        dict(
            text_config={key: value for key, value in GEMMA4.items() if "per_layer" not in key}
            | dict(attention_k_eq_v=True, num_global_key_value_heads=1),
            vision_config=dict(patch_size=2, mm_embed_dim=8, mm_posemb_size=4, output_proj_dims=8),
        ),
    ),
    "gemma4-moe": (
        "Gemma4ForCausalLM",
        dict(
            GEMMA4,
            enable_moe_block=True,
            num_experts=4,
            top_k_experts=2,
            moe_intermediate_size=32,
            attention_k_eq_v=True,
            num_global_key_value_heads=1,
            hidden_size_per_layer_input=0,
        ),
    ),
    "gpt_oss": (
        "GptOssForCausalLM",
        dict(
            HEADS,
            intermediate_size=64,
            num_local_experts=4,
            num_experts_per_tok=2,
            sliding_window=8,
        ),
    ),
    "ministral3": ("Ministral3ForCausalLM", MINISTRAL),
    "mistral3": (
        "Mistral3ForConditionalGeneration",
        dict(
            text_config=dict(MINISTRAL, model_type="ministral3"),
            vision_config=dict(TOWER, model_type="pixtral"),
            tie_word_embeddings=False,
        ),
    ),
    "nemotron_h": (
        "NemotronHForCausalLM",
        dict(
            {key: value for key, value in HEADS.items() if key != "num_hidden_layers"},
            **ROUTED,
            hybrid_override_pattern="ME*-",
            n_routed_experts=4,
            moe_shared_expert_intermediate_size=64,
            mamba_num_heads=8,
            mamba_head_dim=16,
            n_groups=2,
            ssm_state_size=8,
            chunk_size=8,
        ),
    ),
    "phi3": ("Phi3ForCausalLM", dict(DENSE, sliding_window=8)),
    "glm4_moe": ("Glm4MoeForCausalLM", dict(HEADS, **GROUPED, attention_bias=True)),
    "deepseek_v3": ("DeepseekV3ForCausalLM", dict(MLA, **GROUPED)),
    "lfm2": ("Lfm2ForCausalLM", dict(DENSE, layer_types=["conv", A], block_multiple_of=8)),
    "olmo3": ("Olmo3ForCausalLM", dict(DENSE, layer_types=[S, A], sliding_window=8)),
    "smollm3": ("SmolLM3ForCausalLM", dict(DENSE, no_rope_layer_interval=2)),
    "granite": (
        "GraniteForCausalLM",
        dict(
            DENSE,
            logits_scaling=4.0,
            embedding_multiplier=3.0,
            residual_multiplier=0.5,
            attention_multiplier=0.2,
        ),
    ),
    "gpt2": (
        "GPT2LMHeadModel",
        dict(
            vocab_size=VOCAB,
            n_embd=64,
            n_head=4,
            n_layer=2,
            n_positions=96,
            bos_token_id=0,
            eos_token_id=2,
        ),
    ),
    # PEFT's renaming spoils the name of its shared experts.
    "laguna": (
        "LagunaForCausalLM",
        dict(HEADS, **ROUTED, num_experts=4, shared_expert_intermediate_size=64),
    ),
    "phi": ("PhiForCausalLM", DENSE),  # its head has a bias
    "jamba": (
        "JambaForCausalLM",
        dict(
            DENSE,
            attn_layer_period=2,
            attn_layer_offset=1,
            num_experts=4,
            mamba_d_state=8,
            use_mamba_kernels=False,
        ),
    ),
    "llama4": (
        "Llama4ForCausalLM",
        dict(
            HEADS,
            intermediate_size=64,
            intermediate_size_mlp=128,
            num_local_experts=4,
            no_rope_layer_interval=2,
            attention_chunk_size=8,
            floor_scale=8,
            attn_scale=0.5,
        ),
    ),
    "deepseek_v4": (
        "DeepseekV4ForCausalLM",
        dict(
            DENSE,
            **ROUTED,
            num_hidden_layers=4,
            num_key_value_heads=1,
            head_dim=64,
            n_routed_experts=4,
            q_lora_rank=32,
            o_groups=2,
            o_lora_rank=32,
            sliding_window=8,
            index_topk=4,
            index_head_dim=32,
            index_n_heads=8,
            compress_rates=dict(compressed_sparse_attention=4, heavily_compressed_attention=8),
        ),
    ),
}


def random_model(kind, **changes):
    name, settings = MODELS[kind]
    model_class = getattr(transformers, name)
    torch.manual_seed(1)
    model = model_class(model_class.config_class(**copy.deepcopy(settings | changes)))
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if not tensor.is_floating_point():
                tensor.random_(0, 4)  # the experts of each token
            elif tensor.ndim > 1:
                tensor.normal_(0, tensor.shape[-1] ** -0.5)
            else:
                tensor += 0.1 * torch.randn_like(tensor)
            if "gemma4" in kind and name.endswith("q_norm.weight"):
                tensor /= 4  # its attention has no other scale
    return model.eval()


def saved(zoo, kind, dtype=torch.float32, **changes):
    folder = zoo.root / "-".join(map(str, ["stock", kind, dtype, *changes]))
    if not folder.exists():
        random_model(kind, **changes).to(dtype).save_pretrained(folder)
        tokenizer().save_pretrained(folder)
    return folder
