"""The cases for which transformers' answers are recorded, by make_fixtures.py."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from pagejax.models import load_model, open_model, save_checkpoint
from tests.support.recent import RECENT
from tests.support.tiny import FAMILIES, write_json, write_tiny_checkpoint

FIXTURES = Path(__file__).parent / "fixtures"
REAL_MODELS = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2": "openai-community/gpt2"}
TOKEN_IDS = np.random.RandomState(0).randint(0, 509, 24)  # three sliding windows long
KEPT_LOGITS = slice(None, None, 13)

_SCALED = {"factor": 4.0, "original_max_position_embeddings": 128}
_GEMMA4_MOE = {
    **{"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 32},
    **{"attention_k_eq_v": True, "num_global_key_value_heads": 2, "use_bidirectional_attention": "vision"},
    **{"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0, "num_hidden_layers": 2},
    "layer_types": ["sliding_attention", "full_attention"],
}
_PLAIN_QUERIES = {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True, "rope_scaling": None}
RECENT_CASES = {
    **{family: (family, {}) for family in RECENT},
    "gemma4_moe": ("gemma4_text", _GEMMA4_MOE),
    "deepseek_plain_queries": ("deepseek_v3", {**_PLAIN_QUERIES, "norm_topk_prob": False}),
    "phi3_short": ("phi3", {"original_max_position_embeddings": 32}),
}
CASES = {
    **RECENT_CASES,
    **{family: (family, {}) for family in FAMILIES},
    "llama3_rope": (
        "llama",
        {"rope_scaling": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_SCALED}},
    ),
    "linear_rope_biased_tied": (
        "llama",
        {
            "rope_scaling": {"type": "linear", "factor": 4.0},
            "attention_bias": True,
            "mlp_bias": True,
            "tie_word_embeddings": True,
            "hidden_act": "gelu",
        },
    ),
    "yarn_rope": ("llama", {"rope_scaling": {"type": "yarn", **_SCALED}}),
    "yarn_rope_tuned": (
        "qwen3",
        {
            "rope_scaling": {
                "rope_type": "yarn",
                **{
                    "beta_fast": 8.0,
                    "beta_slow": 2.0,
                    "mscale": 2.0,
                    "mscale_all_dim": 0.5,
                    "truncate": False,
                },
                **_SCALED,
            },
            "use_sliding_window": False,
        },
    ),
    "yarn_rope_attn_factor": (
        "qwen3",
        {"rope_scaling": {"rope_type": "yarn", "attn_factor": 0.878, **_SCALED}, "use_sliding_window": False},
    ),
    "ministral": (
        "mistral",
        {"layer_types": ["full_attention", "sliding_attention"], "hidden_act": "gelu_fast"},
    ),
    "gpt2_odd_vocabulary": (
        "gpt2",
        {"vocab_size": 509, "n_inner": 96, "scale_attn_by_inverse_layer_idx": True},
    ),
    "qwen3_moe_mixed": (
        "qwen3_moe",
        {"mlp_only_layers": [0], "norm_topk_prob": False, "use_sliding_window": True, "sliding_window": 8},
    ),
}

# The tiny Qwen3-MoE that fixtures/checkpoint_v1 was saved from.
VERSION_1_CONFIG = {
    **{"hidden_size": 8, "intermediate_size": 8, "moe_intermediate_size": 4, "vocab_size": 264},
    **{"num_attention_heads": 2, "num_key_value_heads": 1, "num_experts": 4, "mlp_only_layers": [0]},
}


def write_case(folder, case, seed=0):
    family, overrides = CASES[case]
    return write_tiny_checkpoint(folder, family, seed=seed, **overrides)


# The case that each stands on, its architecture, and further fields.
HEADS = {
    "reward": (
        "llama",
        "LlamaForSequenceClassification",
        {"num_labels": 1, "pad_token_id": int(TOKEN_IDS[8])},
    ),
    "classifier": ("gpt2", "GPT2ForSequenceClassification", {"id2label": dict(enumerate("abc"))}),
    "gemma_classifier": ("gemma3_text", "Gemma3TextForSequenceClassification", {}),
    "embedder": ("mistral", "MistralModel", {}),
}
POOLED_LENGTHS = (1, 9, 24)
# The names of each case beside a vision tower.
WRAPPERS = {
    "gemma3_text": ("Gemma3ForConditionalGeneration", "gemma3"),
    "gemma4_text": ("Gemma4ForConditionalGeneration", "gemma4"),
    "qwen3_5_moe_text": ("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe"),
    "deepseek_v3": ("KimiK25ForConditionalGeneration", "kimi_k25"),
    "ministral3": ("Mistral3ForConditionalGeneration", "mistral3"),
    "mistral": ("Mistral3ForConditionalGeneration", "mistral3"),
}


def write_with_head(folder, name):
    case, architecture, fields = HEADS[name]
    folder = write_case(folder, case)
    config = json.loads((folder / "config.json").read_text()) | fields | {"architectures": [architecture]}
    write_json(folder / "config.json", config)
    tensors = {
        key: x for key, x in load_file(folder / "model.safetensors").items() if key != "lm_head.weight"
    }
    if "SequenceClassification" in architecture:
        shape = fields.get("num_labels") or len(fields.get("id2label", "ab")), config.get("n_embd", 64)
        tensors["score.weight"] = np.random.RandomState(0).normal(0, 0.1, shape).astype(np.float32)
    else:
        tensors = {key.removeprefix("model."): x for key, x in tensors.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def write_wrapped(folder, case):
    folder, (architecture, model_type) = write_case(folder, case), WRAPPERS[case]
    text = json.loads((folder / "config.json").read_text())
    outer = {"architectures": [architecture], "model_type": model_type, "vision_config": {}}
    del text["architectures"]
    write_json(
        folder / "config.json",
        outer | {"text_config": text, "tie_word_embeddings": text["tie_word_embeddings"]},
    )
    return folder


def export(folder, target, **options):
    source = open_model(folder)
    save_checkpoint(source, load_model(source, **options).params, target, format="huggingface")
    return target


def assert_matches_transformers(logits, case):
    """`logits` are [len(TOKEN_IDS), vocab]."""
    with np.load(FIXTURES / "tiny_logits.npz") as expected:
        np.testing.assert_allclose(np.asarray(logits)[:, KEPT_LOGITS], expected[case], rtol=0, atol=1e-4)
