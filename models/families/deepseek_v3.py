"""DeepSeek V3 and R1, and Kimi K2: latent attention, and grouped experts beside a shared one."""

import math
from dataclasses import replace

from pagejax.models.config import MAX_HEAD_DIM, DecoderConfig, Fields
from pagejax.models.families.shared import (
    Family,
    expert_tensor_names,
    read_experts,
    rope_parameters,
    rotary_decoder,
    text_fields,
    with_experts,
)
from pagejax.models.layers.latent import Latent
from pagejax.models.layers.routers import Groups
from pagejax.models.loading.tensor_names import Fusions

ROUTER_RENAMES = {"e_score_correction_bias": "correction_bias"}
_RENAMES = {"q_a_layernorm": "q_a_norm", "kv_a_layernorm": "kv_a_norm", "kv_a_proj_with_mqa": "kv_a_proj"}


def with_grouped_experts(config: DecoderConfig, fields: Fields) -> DecoderConfig:
    """What GLM shares."""
    fields = fields.with_defaults(n_shared_experts=1, num_experts_per_tok=8, norm_topk_prob=True)
    fields.require("scoring_func", "sigmoid")
    fields.require("topk_method", "noaux_tc")
    fields.require("moe_layer_freq", 1)
    width, normalize = fields.size("moe_intermediate_size"), fields.flag("norm_topk_prob")
    experts = read_experts(fields, width, normalize=normalize, count="n_routed_experts")
    count = fields.size("n_group")
    if experts.count % count or experts.count < 2 * count:
        raise fields.invalid("n_group", f"equal groups of two or more of the {experts.count} experts")
    fewest = math.ceil(experts.per_token / (experts.count // count))
    per_token, scale = fields.size("topk_group", fewest, count), fields.number("routed_scaling_factor")
    experts = replace(
        experts,
        router=Groups(count=count, per_token=per_token, scale=scale),
        shared_width=width * fields.size("n_shared_experts", minimum=0),
    )
    num_dense = fields.size("first_k_dense_replace", minimum=0)
    return with_experts(config, experts, lambda layer: layer >= num_dense)


def describe(fields: Fields) -> DecoderConfig:
    fields = text_fields(fields, tied=False).with_defaults(
        vocab_size=129280,
        hidden_size=7168,
        intermediate_size=18432,
        num_hidden_layers=61,
        num_attention_heads=128,
        max_position_embeddings=4096,
        kv_lora_rank=512,
        q_lora_rank=1536,
        qk_nope_head_dim=128,
        qk_rope_head_dim=64,
        v_head_dim=128,
        rope_interleave=True,
        moe_intermediate_size=2048,
        n_routed_experts=256,
        n_group=8,
        topk_group=4,
        routed_scaling_factor=2.5,
        first_k_dense_replace=3,
    )
    latent = Latent(
        rank=fields.size("kv_lora_rank"),
        query_rank=fields.optional_size("q_lora_rank"),
        plain_dim=fields.size("qk_nope_head_dim"),
        rope_dim=fields.size("qk_rope_head_dim", maximum=MAX_HEAD_DIM),
        value_dim=fields.size("v_head_dim"),
        interleaved=fields.flag("rope_interleave"),
    )
    config = rotary_decoder(fields.with_values(head_dim=latent.rope_dim, num_key_value_heads=1))
    scale = (latent.plain_dim + latent.rope_dim) ** -0.5 * _yarn_gain(Fields(rope_parameters(fields))) ** 2
    layers = tuple(replace(layer, mixer=latent, scale=scale) for layer in config.layers)
    return with_grouped_experts(
        replace(config, layers=layers, head_dim=latent.rank + latent.rope_dim), fields
    )


def _yarn_gain(rope: Fields) -> float:
    """Rope's own magnitude reaches only the rotated part of a head. This is for all of it."""
    if rope.values.get("rope_type", rope.get("type")) in (None, "default") or not rope.get("mscale_all_dim"):
        return 1.0
    return 1 + 0.1 * rope.number("mscale_all_dim") * math.log(max(rope.number("factor"), 1))


def _fused(config: DecoderConfig) -> Fusions:
    latent = config.layers[0].mixer
    assert isinstance(latent, Latent)
    return {"kv_b_proj": {"k_b_proj": latent.plain_dim, "v_b_proj": latent.value_dim}}


DEEPSEEK_V3 = Family(
    architecture="DeepseekV3ForCausalLM",
    model_type="deepseek_v3",
    describe=describe,
    tensor_names=expert_tensor_names(
        {**ROUTER_RENAMES, **_RENAMES},
        fused=_fused,
        joined=(".kv_b_proj",),
        unused=r"^(vision_tower|mm_projector)\.",
    ),
)
KIMI_K2 = replace(DEEPSEEK_V3, model_type="kimi_k2")
KIMI_K2_WITH_VISION = replace(
    DEEPSEEK_V3, architecture="KimiK25ForConditionalGeneration", model_type="kimi_k25"
)
