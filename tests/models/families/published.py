"""The ways in which published checkpoints spell config.json.

An entry has the fields that matter and the oddities of its kind, with fewer layers.
"""

from tests.support.real_configs import REAL_CONFIGS, cut


def _config(architecture, model_type, hidden, width, heads, kv_heads, vocab, context, **fields):
    sizes = {"hidden_size": hidden, "intermediate_size": width, "num_attention_heads": heads}
    sizes |= {"num_key_value_heads": kv_heads, "vocab_size": vocab, "max_position_embeddings": context}
    given = {name: size for name, size in sizes.items() if size}
    names = {"architectures": [architecture], "model_type": model_type, "torch_dtype": "bfloat16"}
    return {**names, "num_hidden_layers": 6, **given, **fields}


def _llama(*sizes, **fields):
    return _config("LlamaForCausalLM", "llama", *sizes, **fields)


def _mistral(*sizes, **fields):
    return _config("MistralForCausalLM", "mistral", *sizes, **{"rms_norm_eps": 1e-5, **fields})


def _qwen2(context, **fields):
    return _config("Qwen2ForCausalLM", "qwen2", 3584, 18944, 28, 4, 152064, context, rope_theta=1e6, **fields)


def _qwen3(context, **fields):
    fields = {"head_dim": 128, "rope_theta": 1000000, "sliding_window": None, **fields}
    return _config("Qwen3ForCausalLM", "qwen3", 4096, 12288, 32, 8, 151936, context, **fields)


def _qwen3_moe(**fields):
    fields |= {"head_dim": 128, "moe_intermediate_size": 768, "norm_topk_prob": True, "mlp_only_layers": []}
    return _config("Qwen3MoeForCausalLM", "qwen3_moe", 2048, 6144, 32, 4, 151936, 262144, **fields)


def _gemma3_with_vision(**text_config):
    text_config |= {"model_type": "gemma3_text", "num_hidden_layers": 6, "sliding_window": 1024}
    return {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "model_type": "gemma3",
        "text_config": text_config,
    }


_LLAMA_2 = (4096, 11008, 32, 32, 32000)
_LLAMA_3_ROPE = {"factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_type": "llama3"}
_YARN = {"factor": 4.0, "original_max_position_embeddings": 32768}
_GEMMA_3_ROPE = {"factor": 8.0, "rope_type": "linear"}
_GPT2 = {"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2"}

# Each with the context that pagejax should serve.
PUBLISHED = {
    "llama_1": (
        _config("LLaMAForCausalLM", "llama", 4096, 11008, 32, None, 32000, None, max_sequence_length=2048),
        2048,
    ),
    "llama_2": (_llama(*_LLAMA_2, 4096, rope_scaling=None, pretraining_tp=1, torch_dtype="float16"), 4096),
    "llama_2_linear": (_llama(*_LLAMA_2, 4096, rope_scaling={"type": "linear", "factor": 4.0}), 16384),
    "llama_2_yarn": (
        _llama(*_LLAMA_2, 131072, rope_scaling={"type": "yarn", "finetuned": True, **_YARN}),
        131072,
    ),
    "llama_3_tied": (
        _llama(
            *(2048, 8192, 32, 8, 128256, 131072),
            rope_scaling={**_LLAMA_3_ROPE, "original_max_position_embeddings": 8192},
            rope_theta=500000.0,
            head_dim=64,
            tie_word_embeddings=True,
        ),
        131072,
    ),
    "llama_from_a_trainer": (_llama(*_LLAMA_2, 4096, architectures=["FSDPLlamaForCausalLM"]), 4096),
    "smollm": (_llama(576, 1536, 9, 3, 49152, 8192, rope_interleaved=False, rope_theta=100000), 8192),
    "mistral_window": (_mistral(4096, 14336, 32, 8, 32000, 32768, sliding_window=4096), 32768),
    "mistral_no_window": (
        _mistral(4096, 14336, 32, 8, 32768, 32768, sliding_window=None, head_dim=None),
        32768,
    ),
    "mistral_narrow_heads": (_mistral(5120, 14336, 32, 8, 131072, 131072, head_dim=128), 131072),
    "ministral": (
        _mistral(
            *(4096, 12288, 32, 8, 131072, 32768),
            head_dim=128,
            sliding_window=32768,
            layer_types=["full_attention", "sliding_attention", "sliding_attention"] * 2,
        ),
        32768,
    ),
    "mixtral": (
        _config("MixtralForCausalLM", "mixtral", 4096, 14336, 32, 8, 32000, 32768, num_local_experts=8),
        32768,
    ),
    "qwen2_unused_window": (
        _qwen2(32768, sliding_window=131072, use_sliding_window=False, max_window_layers=70, use_mrope=False),
        32768,
    ),
    "qwen2_yarn_added_by_hand": (_qwen2(32768, rope_scaling={"type": "yarn", **_YARN}), 131072),
    "qwen2_dual_chunk": (
        _qwen2(1010000, dual_chunk_attention_config={"chunk_size": 262144, "local_size": 8192}),
        262144,
    ),
    "qwen3": (_qwen3(40960, rope_scaling=None, attention_bias=False), 40960),
    "qwen3_attn_factor": (
        _qwen3(131072, rope_scaling={"rope_type": "yarn", "attn_factor": 0.8782488562869419, **_YARN}),
        131072,
    ),
    "qwen3_moe": (_qwen3_moe(num_experts=128, use_qk_norm=True, shared_expert_intermediate_size=0), 262144),
    "qwen3_moe_saved_again": (
        _qwen3_moe(num_local_experts=64, rope_parameters={"rope_theta": 1e7, "rope_type": "default"}),
        262144,
    ),
    "gemma2": (
        _config(
            *("Gemma2ForCausalLM", "gemma2", 4608, 36864, 32, 16, 256000, 8192),
            head_dim=128,
            query_pre_attn_scalar=144,
            hidden_act="gelu_pytorch_tanh",
            sliding_window_size=4096,
            cache_implementation="hybrid",
        ),
        8192,
    ),
    "gemma3_text": (
        _config(
            *("Gemma3ForCausalLM", "gemma3_text", 1152, 6912, 4, 1, 262144, 32768),
            rope_local_base_freq=10000,
            rope_scaling=None,
            sliding_window=512,
            attn_logit_softcapping=None,
            final_logit_softcapping=None,
        ),
        32768,
    ),
    "gemma3_sparse_text_config": (
        _gemma3_with_vision(hidden_size=2560, intermediate_size=10240, rope_scaling=_GEMMA_3_ROPE),
        131072,
    ),
    "gemma3_dtype_in_text_config": (_gemma3_with_vision(dtype="bfloat16", _sliding_window_pattern=6), 131072),
    "gpt2": ({**_GPT2, "n_embd": 768, "n_head": 12, "n_layer": 6, "n_ctx": 1024, "vocab_size": 50257}, 1024),
    "gpt2_without_architectures": ({"model_type": "gpt2", "n_layer": 2, "n_inner": None}, 1024),
    "gpt2_common_names": (
        {**_GPT2, "hidden_size": 256, "num_attention_heads": 4, "num_hidden_layers": 2}
        | {"max_position_embeddings": 2048, "activation_function": "gelu_fast"},
        2048,
    ),
}
PUBLISHED |= {
    name: (cut(config, layers), config.get("text_config", config)["max_position_embeddings"])
    for name, (config, layers) in REAL_CONFIGS.items()
}
