"""The config of a tiny model of each family."""

VOCABULARY = 211
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 24,
}


LLAMA_SHAPE = {"hidden_size": 64, "intermediate_size": 104, "num_hidden_layers": 2, "num_attention_heads": 8}
LLAMA_SHAPE |= {"num_key_value_heads": 2, "max_position_embeddings": 128, "rms_norm_eps": 1e-3, "pad_token_id": None}
GPT_SHAPE = {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 128, "layer_norm_epsilon": 1e-3}
GPT_SHAPE |= {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
GEMMA_SHAPE = LLAMA_SHAPE | {"head_dim": 12, "query_pre_attn_scalar": 20, "sliding_window": 17}
MIXED_LAYERS = ["sliding_attention", "full_attention"]
GROWING_QUERIES = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 32}
GROWING_QUERIES |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5}
DELTA_SHAPE = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 16}
DELTA_SHAPE |= {"linear_value_head_dim": 16, "layer_types": ["linear_attention", "full_attention"], "head_dim": 24}
GEMMA4_SHAPE = LLAMA_SHAPE | {"head_dim": 8, "global_head_dim": 16, "sliding_window": 17, "pad_token_id": 0}
GEMMA4_SHAPE |= {"layer_types": MIXED_LAYERS}
# As in E2B: per-layer inputs, and blocks that borrow their keys and values.
SMALL_GEMMA4 = GEMMA4_SHAPE | {"num_hidden_layers": 5, "layer_types": [*MIXED_LAYERS * 2, "full_attention"]}
SMALL_GEMMA4 |= {"num_kv_shared_layers": 3, "use_double_wide_mlp": True, "final_logit_softcapping": 3.0}
SMALL_GEMMA4 |= {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": VOCABULARY}
# As in 12B and 31B.
LARGE_GEMMA4 = GEMMA4_SHAPE | {"attention_k_eq_v": True, "num_key_value_heads": 4, "num_global_key_value_heads": 2}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 24, "router_aux_loss_coef": 0.5}

# Of 12 experts in 4 groups, 3 are chosen from the best 2 groups.
GROUPED_EXPERTS = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 24, "n_group": 4}
GROUPED_EXPERTS |= {"topk_group": 2, "routed_scaling_factor": 1.6}
# llama.cpp gives the latents' norms the model's epsilon, and transformers always 1e-6.
LATENT_SHAPE = LLAMA_SHAPE | {"num_attention_heads": 4, "num_key_value_heads": 4, "rms_norm_eps": 1e-6}
LATENT_SHAPE |= {"q_lora_rank": 24, "kv_lora_rank": 16, "qk_nope_head_dim": 12, "qk_rope_head_dim": 8, "v_head_dim": 10}
MAMBA_SHAPE = {"mamba_n_heads": 8, "mamba_n_groups": 2, "mamba_d_state": 16, "mamba_chunk_size": 32}
NEMOTRON = {"hidden_size": 64, "intermediate_size": 104, "num_attention_heads": 8, "num_key_value_heads": 2}
NEMOTRON |= {"head_dim": 12, "max_position_embeddings": 128, "layer_norm_epsilon": 1e-3, "pad_token_id": None}
NEMOTRON |= {"mamba_num_heads": 8, "mamba_head_dim": 12, "n_groups": 2, "ssm_state_size": 16, "chunk_size": 32}
NEMOTRON |= GROUPED_EXPERTS | {"hybrid_override_pattern": "ME*E", "moe_shared_expert_intermediate_size": 40}
FALCON = LLAMA_SHAPE | MAMBA_SHAPE | {"mamba_d_ssm": 96, "mamba_rms_norm": True, "mamba_norm_before_gate": False}
FALCON |= {"embedding_multiplier": 2.0, "lm_head_multiplier": 0.7, "key_multiplier": 0.6, "mlp_multipliers": [1.3, 0.8]}
FALCON |= {"attention_in_multiplier": 1.2, "attention_out_multiplier": 0.7, "ssm_in_multiplier": 0.8}
FALCON |= {"ssm_out_multiplier": 0.6, "ssm_multipliers": [1.2, 0.9, 0.7, 1.4, 0.5]}
MULTIPLIERS = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.6}
MULTIPLIERS |= {"logits_scaling": 2.0}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 32}
LFM2 = LLAMA_SHAPE | {"layer_types": ["conv", "full_attention"], "norm_eps": 1e-3}


def three_axes(*sections):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": list(sections)}}


# Each family's config turns on what sets it apart, at sizes (such as windows) that short rows are affected by.
FAMILIES = {
    "llama": LLAMA_SHAPE | {"head_dim": 12, "rope_parameters": LLAMA3},
    "mistral": LLAMA_SHAPE | {"head_dim": 12, "sliding_window": 17},
    "mixtral": LLAMA_SHAPE | {"num_local_experts": 4, "router_aux_loss_coef": 0.5},
    "granite": LLAMA_SHAPE | MULTIPLIERS,
    "gpt_bigcode": GPT_SHAPE,
    "gpt2": GPT_SHAPE,
    "qwen2": LLAMA_SHAPE | {"use_sliding_window": True, "sliding_window": 17, "max_window_layers": 1},
    "qwen3": LLAMA_SHAPE | {"head_dim": 12, "tie_word_embeddings": True},
    "gemma2": GEMMA_SHAPE | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA_SHAPE | {"layer_types": MIXED_LAYERS},
    "phi3": LLAMA_SHAPE | {"sliding_window": 17, "partial_rotary_factor": 0.75},
    "ministral3": LLAMA_SHAPE | {"head_dim": 12, "rope_parameters": GROWING_QUERIES},
    "qwen3_5_text": LLAMA_SHAPE | DELTA_SHAPE | three_axes(1, 1, 1),
    "qwen3_moe": LLAMA_SHAPE | EXPERTS | {"head_dim": 12, "norm_topk_prob": True},
    "qwen3_5_moe_text": LLAMA_SHAPE
    | DELTA_SHAPE
    | three_axes(1, 1, 1)
    | EXPERTS
    | {"shared_expert_intermediate_size": 40},
    "gemma4_text": SMALL_GEMMA4,
    "lfm2": LFM2 | {"block_multiple_of": 8},
    "smollm3": LLAMA_SHAPE | {"num_hidden_layers": 4},
    "lfm2_moe": LFM2 | {"num_dense_layers": 1, "num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 24},
    "olmo3": LLAMA_SHAPE
    | {"num_hidden_layers": 4, "sliding_window": 17}
    | {"rope_parameters": {"full_attention": YARN, "sliding_attention": {"rope_type": "default", "rope_theta": 500.0}}},
    "glm4": LLAMA_SHAPE | {"head_dim": 12},
    "glm4_moe": LLAMA_SHAPE | GROUPED_EXPERTS | {"head_dim": 12, "use_qk_norm": True, "attention_bias": True},
    "glm4_moe_lite": LATENT_SHAPE | GROUPED_EXPERTS | {"n_group": 1, "topk_group": 1},
    "deepseek_v2": LATENT_SHAPE | GROUPED_EXPERTS | {"q_lora_rank": None, "first_k_dense_replace": 1},
    "deepseek_v3": LATENT_SHAPE
    | GROUPED_EXPERTS
    | {"first_k_dense_replace": 1, "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "gpt_oss": LLAMA_SHAPE
    | {"head_dim": 12, "intermediate_size": 32, "num_local_experts": 6, "num_experts_per_tok": 3}
    | {"sliding_window": 17, "rope_parameters": YARN, "router_aux_loss_coef": 0.5},
    "granitemoehybrid": LLAMA_SHAPE
    | MAMBA_SHAPE
    | MULTIPLIERS
    | {"layer_types": ["linear_attention", "full_attention"], "mamba_n_groups": 1}
    | {"num_local_experts": 6, "intermediate_size": 24, "shared_intermediate_size": 40},
    "nemotron_h": NEMOTRON,
    "falcon_h1": FALCON,
}
VIT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}
QWEN_VIT = {"depth": 1, "hidden_size": 16, "num_heads": 2, "patch_size": 2}
QWEN3_VIT = QWEN_VIT | {"intermediate_size": 16, "out_hidden_size": 64, "num_position_embeddings": 4}
# llama.cpp 9222 never reads this family's epsilon, and takes it for 0.
QWEN2_VL = LLAMA_SHAPE | three_axes(2, 1, 1) | {"rms_norm_eps": 1e-9}
# The text model's settings, and the vision tower's.
MULTIMODAL = {
    "gemma3": (FAMILIES["gemma3_text"], VIT | {"patch_size": 14}),
    "mistral3": (FAMILIES["ministral3"] | {"model_type": "ministral3"}, VIT | {"patch_size": 14, "head_dim": 8}),
    "qwen2_vl": (QWEN2_VL, QWEN_VIT | {"embed_dim": 16}),
    "qwen2_5_vl": (QWEN2_VL, QWEN_VIT | {"intermediate_size": 16, "out_hidden_size": 64}),
    "qwen3_vl": (LLAMA_SHAPE | {"head_dim": 12} | three_axes(2, 2, 2), QWEN3_VIT | {"deepstack_visual_indexes": [0]}),
    "qwen3_5": (FAMILIES["qwen3_5_text"], QWEN3_VIT),
    "qwen3_5_moe": (FAMILIES["qwen3_5_moe_text"], QWEN3_VIT),
    "gemma4": (SMALL_GEMMA4, VIT | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4}),
    "gemma4_unified": (
        LARGE_GEMMA4,
        {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 4, "output_proj_dims": 16},
    ),
    "lfm2_vl": (FAMILIES["lfm2"], VIT | {"num_patches": 4, "patch_size": 2}),
    "muse_glimmer": (
        LLAMA_SHAPE | {"head_dim": 12, "num_hidden_layers": 4, "sliding_window": 17, "post_norm_eps": 0.05},
        VIT | {"patch_size": 2, "pos_emb_height": 2, "pos_emb_width": 2},
    ),
}
SMALL_PROJECTORS = {"muse_glimmer": {"out_hidden_size": 64, "projector_hidden_size": 16}}
SMALL_PROJECTORS |= {"lfm2_vl": {"projector_hidden_size": 16}}
# Mistral 4 is published only inside Mistral 3's class, and these are its text model's settings there.
MISTRAL4 = LATENT_SHAPE | GROUPED_EXPERTS | {"model_type": "mistral4", "rope_parameters": GROWING_QUERIES}
MISTRAL4 |= {"head_dim": 20, "n_group": 1, "topk_group": 1}
# Gemma 4 26B-A4B has experts beside each MLP.
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 3, "moe_intermediate_size": 24}
# Full tuning adds a load-balancing loss for these.
BALANCED = ["mixtral", "qwen3_moe", "qwen3_5_moe_text", "gpt_oss"]
MIXTURES = [*BALANCED, "lfm2_moe", "glm4_moe", "glm4_moe_lite", "deepseek_v2", "deepseek_v3", "granitemoehybrid"]
MIXTURES += ["nemotron_h"]
