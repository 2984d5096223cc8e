"""Mistral: a Llama with a sliding window."""

from dataclasses import replace

from pagejax.models.config import DecoderConfig, Fields
from pagejax.models.families.shared import LLAMA_RENAMES, Family, rotary_decoder, with_windows
from pagejax.models.loading.tensor_names import TensorNames


def describe(fields: Fields) -> DecoderConfig:
    fields = fields.with_defaults(
        vocab_size=32000,
        intermediate_size=14336,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        sliding_window=4096,
    )
    return with_windows(rotary_decoder(fields), fields, lambda layer: True)


MISTRAL = Family(
    architecture="MistralForCausalLM",
    model_type="mistral",
    describe=describe,
    tensor_names=TensorNames(renames=LLAMA_RENAMES),
)
# transformers saves a Mistral that has `layer_types` under these names.
MINISTRAL = replace(MISTRAL, architecture="MinistralForCausalLM", model_type="ministral")
