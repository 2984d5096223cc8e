"""Qwen 1.5 to 2.5: biases on Q, K and V, and an optional window in the upper layers."""

from dataclasses import replace

from pagejax.models.config import DecoderConfig, Fields
from pagejax.models.families.shared import LLAMA_RENAMES, Family, rotary_decoder, with_windows
from pagejax.models.loading.tensor_names import TensorNames


def qwen_decoder(fields: Fields) -> DecoderConfig:
    """What all Qwens share."""
    fields = fields.with_defaults(
        vocab_size=151936,
        intermediate_size=22016,
        num_key_value_heads=32,
        max_position_embeddings=32768,
        sliding_window=4096,
        max_window_layers=28,
    )
    if not fields.flag("use_sliding_window"):
        return rotary_decoder(fields)
    first_sliding = fields.size("max_window_layers", minimum=0)
    return with_windows(rotary_decoder(fields), fields, lambda layer: layer >= first_sliding)


def describe(fields: Fields) -> DecoderConfig:
    return replace(qwen_decoder(fields), qkv_bias=True, output_bias=False)


QWEN2 = Family(
    architecture="Qwen2ForCausalLM",
    model_type="qwen2",
    describe=describe,
    tensor_names=TensorNames(renames=LLAMA_RENAMES),
)
