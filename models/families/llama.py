"""Llama 1 to 3, and the many models that take its shape."""

from dataclasses import replace

from pagejax.models.config import DecoderConfig, Fields
from pagejax.models.families.shared import LLAMA_RENAMES, Family, rotary_decoder
from pagejax.models.loading.tensor_names import TensorNames


def describe(fields: Fields) -> DecoderConfig:
    fields = fields.with_defaults(vocab_size=32000, intermediate_size=11008, max_position_embeddings=2048)
    positions = fields.size("max_position_embeddings")
    if (fields.optional_size("sliding_window") or positions) < positions:
        raise fields.invalid("sliding_window", "null in a Llama; MistralForCausalLM has a window")
    return replace(rotary_decoder(fields), mlp_bias=fields.flag("mlp_bias"))


LLAMA = Family(
    architecture="LlamaForCausalLM",
    model_type="llama",
    describe=describe,
    tensor_names=TensorNames(renames=LLAMA_RENAMES),
)
