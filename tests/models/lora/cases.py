"""The adapters for which peft's answers are recorded, by make_fixtures.py."""

from tests.models.reference import FIXTURES
from tests.support.adapters import with_random_lora

PEFT = FIXTURES / "peft"
_ALL = {"target_modules": "all-linear"}
# Options of peft's LoraConfig, for cases of reference.py.
CASES = {
    "llama": {
        **_ALL,
        **{"r": 2, "lora_alpha": 6, "use_rslora": True, "lora_dropout": 0.1},
        "rank_pattern": {"[kv]_proj": 1, "^model.layers.1.mlp.up_proj": 3},
        "alpha_pattern": {"layers.0.self_attn.q_proj": 12, "proj": 100},
    },
    "gpt2": {**_ALL, "fan_in_fan_out": True},
    "phi3": _ALL,
    "gemma4_text": _ALL,
    "qwen3_5_text": _ALL,
    "qwen3_next": {"target_modules": r".*(in_proj_qkvz|in_proj_ba|out_proj|q_proj|o_proj)"},
    "deepseek_v3": {"target_modules": r".*(q_a_proj|q_b_proj|kv_a_proj_with_mqa)"},
}
OUR_OPTIONS = {"rank": 2, "alpha": 1, "use_rslora": True, "rank_pattern": {"up_proj": 3}}


def our_adapter(model):
    return with_random_lora(model, **OUR_OPTIONS, alpha_pattern={r"0\.self_attn\.o_proj|k_proj": 0.5})
