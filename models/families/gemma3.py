"""The text decoder of Gemma 3: a Gemma 2 with norms on Q and K, and a rope of its own in the local layers."""

from dataclasses import replace

from pagejax.models.config import DecoderConfig, Fields
from pagejax.models.families.gemma2 import GEMMA2, gemma_decoder
from pagejax.models.families.shared import Family, ropes_by_layer_type, text_fields, with_local_rope


def describe(fields: Fields) -> DecoderConfig:
    fields = text_fields(fields, tied=True).with_defaults(
        vocab_size=262208,
        max_position_embeddings=131072,
        rope_theta=1e6,
        rope_local_base_freq=1e4,
        sliding_window=4096,
        sliding_window_pattern=6,
    )
    fields.require("attn_logit_softcapping", None)
    fields.size("sliding_window")  # below, it is what marks a local layer
    full, local = ropes_by_layer_type(fields)
    config = gemma_decoder(
        fields.with_values(rope_scaling=None, rope_parameters=full),
        full_attention_every=fields.size("sliding_window_pattern"),
    )
    if full.get("rope_type", full.get("type")) == "linear":  # Gemma 3 states the context after that scaling
        config = replace(config, max_model_len=fields.size("max_position_embeddings"))
    config = with_local_rope(config, {"rope_theta": fields.get("rope_local_base_freq"), **local})
    return replace(config, qk_norm=True)


GEMMA3 = Family(
    architecture="Gemma3ForCausalLM",
    model_type="gemma3_text",
    describe=describe,
    tensor_names=replace(GEMMA2.tensor_names, unused=r"^(vision_tower|multi_modal_projector)\."),
)
GEMMA3_WITH_VISION = replace(GEMMA3, architecture="Gemma3ForConditionalGeneration", model_type="gemma3")
