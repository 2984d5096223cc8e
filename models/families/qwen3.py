"""Qwen3: norms on Q and K in place of the biases."""

from dataclasses import replace

from pagejax.models.config import DecoderConfig, Fields
from pagejax.models.families.qwen2 import QWEN2, qwen_decoder
from pagejax.models.families.shared import Family


def describe(fields: Fields) -> DecoderConfig:
    return replace(qwen_decoder(fields.with_defaults(head_dim=128)), qk_norm=True)


QWEN3 = Family(
    architecture="Qwen3ForCausalLM", model_type="qwen3", describe=describe, tensor_names=QWEN2.tensor_names
)
