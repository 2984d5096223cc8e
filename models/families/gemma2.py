"""Gemma 2: alternating windows, soft caps, and a norm after each branch."""

from dataclasses import replace

from pagejax.models.config import DecoderConfig, Fields
from pagejax.models.families.shared import Family, rotary_decoder, with_windows
from pagejax.models.loading.tensor_names import TensorNames

_RENAMES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "attn_output_norm",
    "pre_feedforward_layernorm": "mlp_norm",
    "post_feedforward_layernorm": "mlp_output_norm",
}


def gemma_decoder(fields: Fields, full_attention_every: int) -> DecoderConfig:
    """What Gemma 2 and 3 share."""
    fields = fields.with_values(hidden_activation=fields.get("hidden_activation") or "gelu_pytorch_tanh")
    fields = fields.with_defaults(
        hidden_size=2304,
        intermediate_size=9216,
        num_hidden_layers=26,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=256,
        query_pre_attn_scalar=256,
        sliding_window=4096,
        tie_word_embeddings=True,
    )
    config = rotary_decoder(fields, "hidden_activation")
    config = with_windows(config, fields, lambda layer: (layer + 1) % full_attention_every != 0)
    scale = fields.number("query_pre_attn_scalar") ** -0.5
    return replace(
        config,
        layers=tuple(replace(layer, scale=scale) for layer in config.layers),
        norm_offset=1.0,
        output_norms=True,
        embedding_scale=config.hidden_size**0.5,
        attention_soft_cap=fields.optional_number("attn_logit_softcapping"),
        logit_soft_cap=fields.optional_number("final_logit_softcapping"),
    )


def describe(fields: Fields) -> DecoderConfig:
    fields = fields.with_defaults(
        vocab_size=256000,
        max_position_embeddings=8192,
        attn_logit_softcapping=50.0,
        final_logit_softcapping=30.0,
    )
    return gemma_decoder(fields, full_attention_every=2)


GEMMA2 = Family(
    architecture="Gemma2ForCausalLM",
    model_type="gemma2",
    describe=describe,
    tensor_names=TensorNames(renames=_RENAMES),
)
