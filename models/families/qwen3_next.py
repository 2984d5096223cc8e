"""Qwen3-Next: gated delta nets between layers of gated attention, and experts beside a shared one."""

from dataclasses import replace

from pagejax.models.config import MAX_HEAD_DIM, DecoderConfig, Fields
from pagejax.models.families.qwen3_moe import sparse_layers
from pagejax.models.families.shared import (
    Family,
    expert_tensor_names,
    read_experts,
    rope_parameters,
    rotary_decoder,
    with_experts,
)
from pagejax.models.layers.attention import GatedAttention
from pagejax.models.layers.delta_net import DeltaHeads
from pagejax.models.loading.tensor_names import Fusions

_LAYER_TYPES = ("full_attention", "linear_attention")
_MAX_TAPS = 64
_RENAMES = {
    "linear_attn.out_proj": "linear_attn.o_proj",
    "linear_attn": "self_attn",
    **{f"in_proj_{name}": f"{name}_proj" for name in "zba"},
    "shared_expert": "shared_experts",
    "shared_expert_gate": "shared_gate",
}


def describe(fields: Fields) -> DecoderConfig:
    fields = fields.with_defaults(
        vocab_size=151936,
        hidden_size=2048,
        intermediate_size=5632,
        num_hidden_layers=48,
        num_key_value_heads=2,
        num_experts=512,
        num_experts_per_tok=10,
        norm_topk_prob=True,
    )
    config = hybrid_decoder(fields)
    return config if fields.get("num_experts") == 0 else with_shared_expert(config, fields)


def hybrid_decoder(fields: Fields) -> DecoderConfig:
    fields = fields.with_defaults(
        num_attention_heads=16, head_dim=256, max_position_embeddings=32768, full_attention_interval=4
    )
    fields.require("attn_output_gate", True)
    if fields.get("output_gate_type") != "silu":
        fields.require("output_gate_type", "swish")
    # A text token has the same position along each of an image's axes, so their shares do not matter.
    rope = {name: value for name, value in rope_parameters(fields).items() if not name.startswith("mrope_")}
    plain = fields.with_values(
        layer_types=None, rope_scaling=None, rope_parameters={k: v for k, v in rope.items() if v is not None}
    )
    config, heads = rotary_decoder(plain, partial_rope=0.25), _read_heads(fields)
    layers = [
        replace(layer, mixer=heads, rope=None) if is_linear else replace(layer, mixer=GatedAttention)
        for layer, is_linear in zip(config.layers, _linear_layers(fields, len(config.layers)), strict=True)
    ]
    return replace(config, layers=tuple(layers), qk_norm=True, norm_offset=1.0)


def with_shared_expert(config: DecoderConfig, fields: Fields) -> DecoderConfig:
    fields = fields.with_defaults(moe_intermediate_size=512, shared_expert_intermediate_size=512)
    width, shared_width = fields.size("moe_intermediate_size"), fields.size("shared_expert_intermediate_size")
    experts = read_experts(fields, width, normalize=fields.flag("norm_topk_prob"))
    experts = replace(experts, shared_width=shared_width, shared_gate=True)
    return with_experts(config, experts, sparse_layers(fields))


def _linear_layers(fields: Fields, count: int) -> list[bool]:
    if (types := fields.get("layer_types")) is None:
        return [(layer + 1) % fields.size("full_attention_interval") > 0 for layer in range(count)]
    if not isinstance(types, list) or len(types) != count or any(kind not in _LAYER_TYPES for kind in types):
        raise fields.invalid("layer_types", f"{' or '.join(_LAYER_TYPES)} for each of {count} layers")
    return [kind == "linear_attention" for kind in types]


def _read_heads(fields: Fields) -> DeltaHeads:
    fields = fields.with_defaults(
        linear_num_key_heads=16,
        linear_num_value_heads=32,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        linear_conv_kernel_dim=4,
    )
    heads = DeltaHeads(
        key_heads=fields.size("linear_num_key_heads"),
        value_heads=fields.size("linear_num_value_heads"),
        key_dim=fields.size("linear_key_head_dim", maximum=MAX_HEAD_DIM),
        value_dim=fields.size("linear_value_head_dim", maximum=MAX_HEAD_DIM),
        taps=fields.size("linear_conv_kernel_dim", minimum=2, maximum=_MAX_TAPS),
    )
    if heads.value_heads % heads.key_heads:
        raise fields.invalid("linear_num_key_heads", f"a divisor of the {heads.value_heads} value heads")
    return heads


def _fusions(config: DecoderConfig) -> Fusions:
    """Qwen3.5 stores Q, K and V end to end, and Qwen3-Next all of one key head before the next."""
    heads = next((layer.mixer for layer in config.layers if isinstance(layer.mixer, DeltaHeads)), None)
    if heads is None:
        return {}
    widths, group = heads.widths, heads.value_heads // heads.key_heads
    of_head = {name: width // heads.key_heads for name, width in {**widths, "z": widths["v"]}.items()}
    return {
        "conv1d": {f"{name}_conv": width for name, width in widths.items()},
        "in_proj_qkv": {f"{name}_proj": width for name, width in widths.items()},
        "in_proj_qkvz": {f"{name}_proj": width for name, width in of_head.items()},
        "in_proj_ba": {"b_proj": group, "a_proj": group},
    }


QWEN3_NEXT = Family(
    architecture="Qwen3NextForCausalLM",
    model_type="qwen3_next",
    describe=describe,
    tensor_names=expert_tensor_names(
        _RENAMES,
        unused=r"^(mtp|visual)\.",
        fused=_fusions,
        joined=(".linear_attn.in_proj_qkvz", ".linear_attn.in_proj_ba", ".conv1d"),
        mixer_name=lambda layer: "linear_attn" if isinstance(layer.mixer, DeltaHeads) else "self_attn",
    ),
)
