"""gpt-oss: attention sinks, a short window in every other layer, and experts with biases and clamps."""

from dataclasses import replace

from pagejax.models.config import DecoderConfig, Fields
from pagejax.models.families.shared import (
    LLAMA_RENAMES,
    Family,
    read_experts,
    rotary_decoder,
    with_experts,
    with_mixer,
    with_windows,
)
from pagejax.models.layers.attention import SinkAttention
from pagejax.models.layers.clamped import Clamps
from pagejax.models.loading.tensor_names import TensorNames

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
_INTERLEAVED = {
    "experts.gate_up_proj": {"experts.gate_proj": 1, "experts.up_proj": 1},
    "gate_up_proj_bias": {"gate_bias": 1, "up_bias": 1},
}


def describe(fields: Fields) -> DecoderConfig:
    fields = fields.with_values(rope_parameters=fields.get("rope_parameters") or _YARN).with_defaults(
        vocab_size=201088,
        hidden_size=2880,
        intermediate_size=2880,
        num_hidden_layers=36,
        num_attention_heads=64,
        num_key_value_heads=8,
        head_dim=64,
        max_position_embeddings=131072,
        rms_norm_eps=1e-5,
        rope_theta=150000.0,
        sliding_window=128,
        attention_bias=True,
        num_experts=128,
        num_experts_per_tok=4,
        swiglu_alpha=1.702,
        swiglu_limit=7.0,
    )
    fields.require("hidden_act", "silu")
    config = with_windows(rotary_decoder(fields), fields, lambda layer: layer % 2 == 0)
    clamps = Clamps(slope=fields.number("swiglu_alpha"), limit=fields.number("swiglu_limit"))
    experts = replace(read_experts(fields, config.mlp_width, normalize=True), bias=True, weights=clamps)
    return with_experts(with_mixer(config, SinkAttention), experts, lambda layer: True)


GPT_OSS = Family(
    architecture="GptOssForCausalLM",
    model_type="gpt_oss",
    describe=describe,
    tensor_names=TensorNames(
        renames={**LLAMA_RENAMES, "down_proj_bias": "down_bias"},
        fused=lambda config: _INTERLEAVED,
        joined=(".experts.gate_up_proj", ".gate_up_proj_bias"),
    ),
)
