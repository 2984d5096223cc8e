"""Qwen3-MoE: a Qwen3 with experts in some or all layers."""

from collections.abc import Callable
from dataclasses import replace

from pagejax.models.config import DecoderConfig, Fields
from pagejax.models.families.qwen2 import qwen_decoder
from pagejax.models.families.shared import (
    Family,
    expert_tensor_names,
    read_experts,
    refuse_mixed_windows,
    with_experts,
)


def describe(fields: Fields) -> DecoderConfig:
    fields = fields.with_defaults(
        hidden_size=2048,
        intermediate_size=6144,
        moe_intermediate_size=768,
        num_hidden_layers=24,
        num_key_value_heads=4,
        num_experts=128,
        num_experts_per_tok=8,
    )
    if fields.flag("use_sliding_window"):
        refuse_mixed_windows(fields.with_defaults(sliding_window=4096))
    # Here a window covers every layer, whatever max_window_layers says.
    config = replace(qwen_decoder(fields.with_values(max_window_layers=0)), qk_norm=True)
    width, normalize = fields.size("moe_intermediate_size"), fields.flag("norm_topk_prob")
    return with_experts(config, read_experts(fields, width, normalize=normalize), sparse_layers(fields))


def sparse_layers(fields: Fields) -> Callable[[int], bool]:
    step = fields.with_defaults(decoder_sparse_step=1).size("decoder_sparse_step")
    dense_layers = fields.get("mlp_only_layers") or []
    if not isinstance(dense_layers, list) or not all(isinstance(layer, int) for layer in dense_layers):
        raise fields.invalid("mlp_only_layers", "a list of layer numbers")
    return lambda layer: layer not in dense_layers and (layer + 1) % step == 0


QWEN3_MOE = Family(
    architecture="Qwen3MoeForCausalLM",
    model_type="qwen3_moe",
    describe=describe,
    tensor_names=expert_tensor_names({}),
)
