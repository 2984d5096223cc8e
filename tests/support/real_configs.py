"""The config.json of published models of the recent families: the fields that bear on the text decoder."""

import copy


def _sizes(layers, hidden, mlp, heads, kv_heads, vocab, context):
    sizes = {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "vocab_size": vocab,
    }
    return sizes | {
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": context,
    }


def _model(architecture, model_type, **fields):
    return {"architectures": [architecture], "model_type": model_type, "torch_dtype": "bfloat16", **fields}


def _full_attention_every(period, layers):
    return ["sliding_attention" if (layer + 1) % period else "full_attention" for layer in range(layers)]


def _yarn(factor, original, **more):
    return {
        "factor": factor,
        "original_max_position_embeddings": original,
        "beta_fast": 32,
        "beta_slow": 1,
        **more,
    }


def cut(config, layers, **fields):
    """Only the layers that have these numbers."""
    config = copy.deepcopy(config)
    text = config.get("text_config", config)
    text |= {
        name: [text[name][i] for i in layers] for name in ("layer_types", "no_rope_layers") if name in text
    }
    if "first_k_dense_replace" in text:
        text["first_k_dense_replace"] = sum(layer < text["first_k_dense_replace"] for layer in layers)
    if shared := text.get("num_kv_shared_layers"):
        text["num_kv_shared_layers"] = sum(layer >= text["num_hidden_layers"] - shared for layer in layers)
    text |= {"num_hidden_layers": len(layers), **fields}
    return config


# fmt: off
def _gemma4(sizes, period, kind="gemma4", **fields):
    text = {
        **sizes, "model_type": f"{kind}_text", "head_dim": 256, "global_head_dim": 512,
        "layer_types": _full_attention_every(period, sizes["num_hidden_layers"]), "attention_k_eq_v": True,
        "hidden_activation": "gelu_pytorch_tanh", "final_logit_softcapping": 30.0, "rms_norm_eps": 1e-6,
        "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 262144, "num_kv_shared_layers": 0,
        "enable_moe_block": False, "num_experts": None, "top_k_experts": None, "use_double_wide_mlp": False,
        "use_bidirectional_attention": "vision", "tie_word_embeddings": True, "sliding_window": 1024,
        "rope_parameters": {
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        },
    }
    architecture = f"{kind.title().replace('_', '')}ForConditionalGeneration"
    return _model(architecture, kind, text_config=text | fields, tie_word_embeddings=True)


GEMMA4_E2B = _gemma4(
    _sizes(35, 1536, 6144, 8, 1, 262144, 131072), 5, sliding_window=512, attention_k_eq_v=False,
    hidden_size_per_layer_input=256, num_kv_shared_layers=20, use_double_wide_mlp=True,
    use_bidirectional_attention=None,
)
GEMMA4_12B = _gemma4(
    _sizes(48, 3840, 15360, 16, 8, 262144, 262144), 6, "gemma4_unified", num_global_key_value_heads=1,
)
GEMMA4_26B_A4B = _gemma4(
    _sizes(30, 2816, 2112, 16, 8, 262144, 262144), 6, num_global_key_value_heads=2,
    enable_moe_block=True, num_experts=128, top_k_experts=8, moe_intermediate_size=704,
)
GEMMA4_31B = _gemma4(_sizes(60, 5376, 21504, 32, 16, 262144, 262144), 6, num_global_key_value_heads=4)

GPT_OSS_20B = {
    "architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss",  # it states no dtype
    **_sizes(24, 2880, 2880, 64, 8, 201088, 131072), "head_dim": 64, "attention_bias": True,
    "layer_types": _full_attention_every(2, 24), "sliding_window": 128, "rms_norm_eps": 1e-5,
    "num_local_experts": 32, "num_experts_per_tok": 4, "experts_per_token": 4, "swiglu_limit": 7.0,
    "rope_theta": 150000, "rope_scaling": _yarn(32.0, 4096, rope_type="yarn", truncate=False),
    "quantization_config": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": [
            "model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head",
        ],
    },
}

DEEPSEEK_V3 = _model(
    "DeepseekV3ForCausalLM", "deepseek_v3", **_sizes(61, 7168, 18432, 128, 128, 129280, 163840),
    q_lora_rank=1536, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128,
    n_routed_experts=256, n_shared_experts=1, num_experts_per_tok=8, moe_intermediate_size=2048, n_group=8,
    topk_group=4, routed_scaling_factor=2.5, first_k_dense_replace=3, moe_layer_freq=1, norm_topk_prob=True,
    scoring_func="sigmoid", topk_method="noaux_tc", num_nextn_predict_layers=1, rms_norm_eps=1e-6,
    rope_theta=10000, rope_scaling=_yarn(40, 4096, type="yarn", mscale=1.0, mscale_all_dim=1.0),
    auto_map={"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"},
    quantization_config={
        "quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128],
    },
)
KIMI_K2 = DEEPSEEK_V3 | _sizes(61, 7168, 18432, 64, 64, 163840, 131072) | {
    "model_type": "kimi_k2", "n_routed_experts": 384, "n_group": 1, "topk_group": 1, "rope_theta": 50000.0,
    "routed_scaling_factor": 2.827, "first_k_dense_replace": 1, "num_nextn_predict_layers": 0,
    "rope_scaling": _yarn(32.0, 4096, type="yarn", mscale=1.0, mscale_all_dim=1.0, beta_fast=1.0),
}
GLM_4_5_AIR = _model(
    "Glm4MoeForCausalLM", "glm4_moe", **_sizes(46, 4096, 10944, 96, 8, 151552, 131072), head_dim=128,
    attention_bias=True, use_qk_norm=False, partial_rotary_factor=0.5, rope_theta=1000000, rope_scaling=None,
    n_routed_experts=128, n_shared_experts=1, num_experts_per_tok=8, moe_intermediate_size=1408, n_group=1,
    topk_group=1, routed_scaling_factor=1.0, first_k_dense_replace=1, norm_topk_prob=True, rms_norm_eps=1e-5,
)

PHI_3_MINI = _model(
    "Phi3ForCausalLM", "phi3", **_sizes(32, 3072, 8192, 32, 32, 32064, 4096), rms_norm_eps=1e-5,
    original_max_position_embeddings=4096, rope_theta=1e4, rope_scaling=None, sliding_window=2047,
    auto_map={"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"},
)
PHI_4_MINI = PHI_3_MINI | _sizes(32, 3072, 8192, 24, 8, 200064, 131072) | {
    "partial_rotary_factor": 0.75, "sliding_window": 262144, "tie_word_embeddings": True,
    "full_attn_mod": 1, "interpolate_factor": 1, "lm_head_bias": False, "mlp_bias": False,
    "rope_scaling": {
        "type": "longrope", "short_factor": [1.0] * 48,
        "long_factor": [min(1.11832**pair, 32.0) for pair in range(48)],  # the last 17 are a little larger
    },
}
PHI_4 = _model(
    "Phi3ForCausalLM", "phi3", **_sizes(40, 5120, 17920, 40, 10, 100352, 16384), rms_norm_eps=1e-5,
    original_max_position_embeddings=16384, rope_theta=250000.0, rope_scaling=None, sliding_window=None,
)

OLMO_3_32B = _model(
    "Olmo3ForCausalLM", "olmo3", **_sizes(64, 5120, 27648, 40, 8, 100278, 65536), rms_norm_eps=1e-6,
    layer_types=_full_attention_every(4, 64), sliding_window=4096, rope_theta=500000,
    rope_scaling=_yarn(8.0, 8192, rope_type="yarn", attention_factor=1.2079441541679836),
)
SMOLLM3 = _model(
    "SmolLM3ForCausalLM", "smollm3", **_sizes(36, 2048, 11008, 16, 4, 128256, 65536), rope_theta=5e6,
    no_rope_layers=[1, 1, 1, 0] * 9, no_rope_layer_interval=4, layer_types=["full_attention"] * 36,
    use_sliding_window=False, sliding_window=None, max_window_layers=28, tie_word_embeddings=True,
)
DEVSTRAL_SMALL_2 = _model(
    "Mistral3ForConditionalGeneration", "mistral3", tie_word_embeddings=False,
    text_config={
        **_sizes(40, 5120, 32768, 32, 8, 131072, 393216), "model_type": "ministral3", "head_dim": 128,
        "rms_norm_eps": 1e-5, "sliding_window": None,
        "rope_parameters": _yarn(
            48.0, 8192, rope_type="yarn", type="yarn", rope_theta=1e8, mscale=1.0, mscale_all_dim=1.0,
            llama_4_scaling_beta=0.1,
        ),
    },
    quantization_config={
        "quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None, "dequantize": False,
        "modules_to_not_convert": ["model.vision_tower", "model.multi_modal_projector", "lm_head"],
    },
)

_DELTA_HEADS = {
    "linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128,
    "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4, "full_attention_interval": 4, "head_dim": 256,
}
_SHARED_EXPERT = {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}


def _qwen3_5(sizes, kind="qwen3_5", tied=False, **fields):
    text = {
        **{name: size for name, size in sizes.items() if size}, **_DELTA_HEADS, "model_type": f"{kind}_text",
        "layer_types": [*["linear_attention"] * 3, "full_attention"] * (sizes["num_hidden_layers"] // 4),
        "attn_output_gate": True, "mamba_ssm_dtype": "float32", "mtp_num_hidden_layers": 1,
        "dtype": "bfloat16", "rms_norm_eps": 1e-6, "mlp_only_layers": [], "tie_word_embeddings": tied,
        "rope_parameters": {
            "rope_type": "default", "rope_theta": 10000000, "partial_rotary_factor": 0.25,
            "mrope_interleaved": True, "mrope_section": [11, 11, 10],
        },
    }
    architecture = f"Qwen3_5{'Moe' * ('moe' in kind)}ForConditionalGeneration"
    names = {"architectures": [architecture], "model_type": kind}
    return {**names, "text_config": text | fields, "tie_word_embeddings": tied}


QWEN3_5_0_8B = _qwen3_5(_sizes(24, 1024, 3584, 8, 2, 248320, 262144), tied=True, linear_num_value_heads=16)
QWEN3_6_27B = _qwen3_5(
    _sizes(64, 5120, 17408, 24, 4, 248320, 262144), linear_num_value_heads=48, output_gate_type="swish",
)
QWEN3_5_35B_A3B = _qwen3_5(
    _sizes(40, 2048, None, 16, 2, 248320, 262144), "qwen3_5_moe", num_experts=256, num_experts_per_tok=8,
    **_SHARED_EXPERT,
)
QWEN3_NEXT_80B_A3B = _model(
    "Qwen3NextForCausalLM", "qwen3_next", **_sizes(48, 2048, 5120, 16, 2, 151936, 262144), **_DELTA_HEADS,
    num_experts=512, num_experts_per_tok=10, **_SHARED_EXPERT, norm_topk_prob=True, decoder_sparse_step=1,
    mlp_only_layers=[], partial_rotary_factor=0.25, rope_theta=10000000, rope_scaling=None,
    use_sliding_window=False,
)
# fmt: on

# Each with the fewest layers that show every kind of layer that it has.
REAL_CONFIGS = {
    "gemma4_e2b": (GEMMA4_E2B, (0, 4, 33, 34)),
    "gemma4_12b": (GEMMA4_12B, (0, 5)),
    "gemma4_26b_a4b": (GEMMA4_26B_A4B, (0, 5)),
    "gemma4_31b": (GEMMA4_31B, (0, 5)),
    "qwen3_5_0_8b": (QWEN3_5_0_8B, (0, 3)),
    "qwen3_6_27b": (QWEN3_6_27B, (0, 3)),
    "qwen3_5_35b_a3b": (QWEN3_5_35B_A3B, (0, 3)),
    "qwen3_next_80b_a3b": (QWEN3_NEXT_80B_A3B, (0, 1, 2, 3)),
    "gpt_oss_20b": (GPT_OSS_20B, (0, 1)),
    "deepseek_v3": (DEEPSEEK_V3, (0, 3)),
    "kimi_k2": (KIMI_K2, (0, 1)),
    "glm_4_5_air": (GLM_4_5_AIR, (0, 1)),
    "phi_3_mini": (PHI_3_MINI, (0,)),
    "phi_4_mini": (PHI_4_MINI, (0,)),
    "phi_4": (PHI_4, (0,)),
    "olmo_3_32b": (OLMO_3_32B, (0, 3)),
    "smollm3": (SMOLLM3, (0, 3)),
    "devstral_small_2": (DEVSTRAL_SMALL_2, (0,)),
}
