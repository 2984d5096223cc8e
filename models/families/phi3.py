"""Phi-3, 3.5 and 4: a Mistral with fused tensors, partial rope and LongRoPE."""

from pagejax.models.config import DecoderConfig, Fields
from pagejax.models.families.shared import (
    LLAMA_RENAMES,
    Family,
    refuse_mixed_windows,
    rotary_decoder,
    with_windows,
)
from pagejax.models.loading.tensor_names import TensorNames


def describe(fields: Fields) -> DecoderConfig:
    fields = fields.with_defaults(
        vocab_size=32064,
        hidden_size=3072,
        intermediate_size=8192,
        max_position_embeddings=4096,
        original_max_position_embeddings=4096,
        rms_norm_eps=1e-5,
    )
    for name in ("attention_bias", "mlp_bias", "lm_head_bias"):
        fields.require(name, False)
    for name in ("rope_scaling", "rope_parameters"):
        rope = fields.section(name)
        if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # LongRoPE's first names
            fields = fields.with_values(**{name: {**rope, "rope_type": "longrope"}})
    refuse_mixed_windows(fields)
    return with_windows(rotary_decoder(fields, partial_rope=1.0), fields, lambda layer: True)


PHI3 = Family(
    architecture="Phi3ForCausalLM",
    model_type="phi3",
    describe=describe,
    tensor_names=TensorNames(renames=LLAMA_RENAMES, joined=(".qkv_proj", ".gate_up_proj")),
)
