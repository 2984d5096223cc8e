"""GLM-4.5 to 4.7: rope on half of each head, and DeepSeek's experts."""

from dataclasses import replace

from pagejax.models.config import DecoderConfig, Fields
from pagejax.models.families.deepseek_v3 import ROUTER_RENAMES, with_grouped_experts
from pagejax.models.families.shared import Family, expert_tensor_names, rotary_decoder


def describe(fields: Fields) -> DecoderConfig:
    fields = fields.with_defaults(
        vocab_size=151552,
        intermediate_size=10944,
        num_hidden_layers=46,
        num_attention_heads=96,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        rms_norm_eps=1e-5,
        moe_intermediate_size=1408,
        n_routed_experts=128,
        n_group=1,
        topk_group=1,
        routed_scaling_factor=1.0,
        first_k_dense_replace=1,
    )
    config = rotary_decoder(fields, partial_rope=0.5)
    return with_grouped_experts(
        replace(config, qk_norm=fields.flag("use_qk_norm"), output_bias=False), fields
    )


GLM4_MOE = Family(
    architecture="Glm4MoeForCausalLM",
    model_type="glm4_moe",
    describe=describe,
    tensor_names=expert_tensor_names(ROUTER_RENAMES),
)
