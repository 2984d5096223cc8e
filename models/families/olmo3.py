"""OLMo 3: norms after the branches and over all heads, and windows whose rope is not stretched."""

from dataclasses import replace

from pagejax.models.config import DecoderConfig, Fields
from pagejax.models.families.shared import (
    Family,
    ropes_by_layer_type,
    rotary_decoder,
    with_local_rope,
    with_mixer,
    with_windows,
)
from pagejax.models.layers.attention import JointlyNormedAttention
from pagejax.models.loading.tensor_names import TensorNames

_RENAMES = {
    "post_attention_layernorm": "attn_output_norm",
    "post_feedforward_layernorm": "mlp_output_norm",
    "q_norm": "all_q_norm",
    "k_norm": "all_k_norm",
}


def describe(fields: Fields) -> DecoderConfig:
    fields = fields.with_defaults(
        vocab_size=50304,
        intermediate_size=11008,
        max_position_embeddings=2048,
        rms_norm_eps=1e-5,
        rope_theta=5e5,
        sliding_window=4096,
    )
    fields.size("sliding_window")  # below, it is what marks a local layer
    full, local = ropes_by_layer_type(fields)
    config = rotary_decoder(fields.with_values(rope_scaling=None, rope_parameters=full))
    config = with_windows(config, fields, lambda layer: (layer + 1) % 4 != 0)
    config = with_local_rope(config, {"rope_theta": fields.get("rope_theta"), **local})
    return replace(with_mixer(config, JointlyNormedAttention), input_norms=False, output_norms=True)


OLMO3 = Family(
    architecture="Olmo3ForCausalLM",
    model_type="olmo3",
    describe=describe,
    tensor_names=TensorNames(renames=_RENAMES),
)
