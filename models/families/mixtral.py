"""Mixtral: a Mistral with experts in every layer."""

from pagejax.models.config import DecoderConfig, Fields
from pagejax.models.families.mistral import MISTRAL
from pagejax.models.families.shared import (
    Family,
    expert_tensor_names,
    read_experts,
    refuse_mixed_windows,
    with_experts,
)


def describe(fields: Fields) -> DecoderConfig:
    fields = fields.with_defaults(
        sliding_window=None, rope_theta=1e6, rms_norm_eps=1e-5, num_experts=8, num_experts_per_tok=2
    )
    refuse_mixed_windows(fields)
    config = MISTRAL.describe(fields)
    return with_experts(config, read_experts(fields, config.mlp_width, normalize=True), lambda layer: True)


MIXTRAL = Family(
    architecture="MixtralForCausalLM",
    model_type="mixtral",
    describe=describe,
    tensor_names=expert_tensor_names(
        {"block_sparse_moe": "mlp", "w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
    ),
)
