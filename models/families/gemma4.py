"""The text decoder of Gemma 4: wider heads in the global layers, late layers that read an earlier layer's KV,
an input for each layer, and experts beside the MLP."""

from dataclasses import replace
from typing import Any

from pagejax.models.config import MAX_HEAD_DIM, DecoderConfig, Experts, Fields, LayerConfig
from pagejax.models.families.gemma2 import GEMMA2
from pagejax.models.families.shared import (
    Family,
    read_experts,
    ropes_by_layer_type,
    rotary_decoder,
    text_fields,
    with_windows,
)
from pagejax.models.layers.gemma4 import Gemma4Block, KeysAsValues, NormedValues, ScaledRouter, SharedKeys
from pagejax.models.layers.rope import read_rope
from pagejax.models.loading.tensor_names import TensorNames

_ROPES = {
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    "sliding_attention": {"rope_theta": 1e4},
}
_RENAMES = {
    **GEMMA2.tensor_names.renames,
    "router.proj.weight": "router.weight",
    "router": "moe.router",
    "experts": "moe.experts",
    "post_feedforward_layernorm_1": "dense_output_norm",
    "pre_feedforward_layernorm_2": "moe_norm",
    "post_feedforward_layernorm_2": "moe_output_norm",
    "embed_tokens_per_layer": "layer_inputs.table",
    "per_layer_model_projection": "layer_inputs.projection",
    "per_layer_projection_norm": "layer_inputs.norm",
    "per_layer_input_gate": "own_input_gate",
    "per_layer_projection": "own_input_proj",
    "post_per_layer_input_norm": "own_input_norm",
}


def describe(fields: Fields) -> DecoderConfig:
    fields = text_fields(fields, tied=True)
    if str(fields.get("model_type")).startswith("gemma4_unified"):
        fields = fields.with_defaults(max_position_embeddings=262144, sliding_window=1024)
        fields = fields.with_values(hidden_size_per_layer_input=0, enable_moe_block=False)
    fields = fields.with_defaults(
        vocab_size=262144,
        hidden_size=2304,
        intermediate_size=9216,
        num_hidden_layers=30,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=256,
        global_head_dim=512,
        hidden_activation="gelu_pytorch_tanh",
        max_position_embeddings=131072,
        tie_word_embeddings=True,
        sliding_window=512,
        vocab_size_per_layer_input=262144,
        hidden_size_per_layer_input=256,
        num_kv_shared_layers=0,
    )
    fields.require("use_bidirectional_attention", "vision")  # which leaves text causal
    fields.require("attn_logit_softcapping", None)
    fields.require("rope_scaling", None)
    fields.size("sliding_window")  # below, it is what marks a local layer
    plain = dict.fromkeys(("rope_parameters", "per_layer_config", "use_bidirectional_attention"))
    config = rotary_decoder(fields.with_values(**plain), "hidden_activation")
    config = with_windows(config, fields, lambda layer: (layer + 1) % 6 != 0)
    is_local = [bool(layer.sliding_window) for layer in config.layers[:-1]] + [False]
    if layer_input_width := fields.size("hidden_size_per_layer_input", minimum=0):
        fields.require("vocab_size_per_layer_input", config.vocab_size)
    return replace(
        config,
        layers=tuple(_layer(fields, config, is_local, index) for index in range(len(is_local))),
        qk_norm=True,
        output_norms=True,
        embedding_scale=config.hidden_size**0.5,
        logit_soft_cap=fields.optional_number("final_logit_softcapping"),
        layer_input_width=layer_input_width,
    )


def _layer(fields: Fields, config: DecoderConfig, is_local: list[bool], index: int) -> LayerConfig:
    head_dim, num_kv_heads = heads = _heads(fields, config, index, is_local[index])
    ropes = ropes_by_layer_type(fields.with_values(rope_parameters=fields.get("rope_parameters") or _ROPES))
    layer = LayerConfig(
        rope=read_rope(ropes[is_local[index]], head_dim, config.max_model_len)[0],
        scale=1.0,
        sliding_window=fields.size("sliding_window") if is_local[index] else None,
        experts=_experts(fields),
        mixer=KeysAsValues if fields.flag("attention_k_eq_v") and not is_local[index] else NormedValues,
        block=Gemma4Block,
        head_dim=head_dim,
        num_kv_heads=num_kv_heads,
    )
    num_writers = len(is_local) - fields.size("num_kv_shared_layers", minimum=0)
    if index < num_writers:
        return layer
    alike = [other for other in range(num_writers) if is_local[other] == is_local[index]]
    if not alike or _heads(fields, config, alike[-1], is_local[index]) != heads:
        raise fields.invalid(
            "num_kv_shared_layers", f"an earlier layer of its kind for layer {index} to read"
        )
    mlp_width = config.mlp_width * (1 + fields.flag("use_double_wide_mlp"))
    return replace(layer, mixer=SharedKeys, kv_layer=alike[-1], mlp_width=mlp_width)


def _heads(fields: Fields, config: DecoderConfig, index: int, is_local: bool) -> tuple[int, int]:
    """A layer's head_dim and KV heads. transformers reads `global_head_dim`, and saves `per_layer_config`."""
    own: dict[str, Any] = {}
    if "per_layer_config" in fields.values:
        listed = Fields(fields.section("per_layer_config"))
        for key in listed.values:
            if not key.isdecimal() or listed.section(key).keys() - {"head_dim", "num_key_value_heads"}:
                raise fields.invalid("per_layer_config", "only head_dim and num_key_value_heads, by layer")
            own |= listed.section(key) if int(key) == index else {}
    elif not is_local:
        own["head_dim"] = fields.size("global_head_dim", maximum=MAX_HEAD_DIM)
        if fields.flag("attention_k_eq_v") and (count := fields.optional_size("num_global_key_value_heads")):
            own["num_key_value_heads"] = count
    sizes = Fields(own).with_defaults(head_dim=config.head_dim, num_key_value_heads=config.num_kv_heads)
    if config.num_heads % sizes.size("num_key_value_heads"):
        raise sizes.invalid("num_key_value_heads", f"a divisor of num_attention_heads in layer {index}")
    return sizes.size("head_dim", maximum=MAX_HEAD_DIM), sizes.size("num_key_value_heads")


def _experts(fields: Fields) -> Experts | None:
    if not fields.flag("enable_moe_block"):
        return None
    width = fields.size("moe_intermediate_size")
    return replace(read_experts(fields, width, normalize=True, chosen="top_k_experts"), router=ScaledRouter)


GEMMA4 = Family(
    architecture="Gemma4ForCausalLM",
    model_type="gemma4_text",
    describe=describe,
    tensor_names=TensorNames(
        renames=_RENAMES,
        transposed=r"\.experts\.",
        experts_in="moe",
        joined=(".experts.gate_up_proj",),
        unused=r"^((vision|audio)_(tower|embedder)|embed_(vision|audio))\.",
    ),
)
GEMMA4_VARIANTS = (
    replace(GEMMA4, architecture="Gemma4ForConditionalGeneration", model_type="gemma4"),
    replace(GEMMA4, architecture="Gemma4UnifiedForCausalLM", model_type="gemma4_unified_text"),
    replace(GEMMA4, architecture="Gemma4UnifiedForConditionalGeneration", model_type="gemma4_unified"),
)
