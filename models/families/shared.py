"""What a family is, and the parts of config.json that several of them spell alike."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from pagejax.models.config import MAX_HEAD_DIM, MAX_LAYERS, DecoderConfig, Experts, Fields, LayerConfig
from pagejax.models.layers.dense import ACTIVATIONS
from pagejax.models.layers.rope import read_rope
from pagejax.models.loading.tensor_names import TensorNames

LAYER_TYPES = ("full_attention", "sliding_attention")
LLAMA_RENAMES = {"input_layernorm": "attn_norm", "post_attention_layernorm": "mlp_norm"}
_SAME_ACTIVATION = {
    "gelu_python": "gelu",
    **dict.fromkeys(("gelu_fast", "gelu_accurate", "gelu_python_tanh"), "gelu_pytorch_tanh"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    architecture: str  # as listed under "architectures"
    model_type: str
    describe: Callable[[Fields], DecoderConfig]  # its defaults for absent fields are transformers'
    tensor_names: TensorNames


def text_fields(fields: Fields, *, tied: bool) -> Fields:
    """Beside a vision tower they are nested, and either level may overrule the default `tied` head."""
    if not (nested := fields.section("text_config")):
        return fields
    outer = fields.with_defaults(tie_word_embeddings=tied).flag("tie_word_embeddings")
    return Fields(nested) if outer == tied else Fields(nested).with_values(tie_word_embeddings=outer)


def rotary_decoder(
    fields: Fields, activation_field: str = "hidden_act", *, partial_rope: float | None = None
) -> DecoderConfig:
    """A Llama-shaped decoder with full attention in every layer.

    `partial_rope` is the default `partial_rotary_factor` of a family that applies that field.
    """
    fields = fields.with_defaults(
        hidden_size=4096,
        num_hidden_layers=32,
        num_attention_heads=32,
        hidden_act="silu",
        rms_norm_eps=1e-6,
        rope_theta=1e4,
    )
    parameters = rope_parameters(fields)
    if partial_rope is None:
        fields.require("partial_rotary_factor", 1.0)
    else:
        parameters.setdefault("partial_rotary_factor", fields.get("partial_rotary_factor") or partial_rope)
    fields.require("rope_interleaved", False)
    fields.require("use_bidirectional_attention", False)
    fields.require("is_causal", True)
    for name in ("per_layer_config", "attention_chunk_size"):
        if fields.get(name):
            raise fields.invalid(name, "null: nothing else is supported")
    _listed_layer_types(fields)
    hidden_size, num_heads = fields.size("hidden_size"), fields.size("num_attention_heads")
    num_kv_heads = fields.optional_size("num_key_value_heads") or num_heads
    if num_heads % num_kv_heads:
        raise fields.invalid("num_key_value_heads", f"a divisor of num_attention_heads, {num_heads}")
    if not (head_dim := fields.optional_size("head_dim") or hidden_size // num_heads):
        raise fields.invalid("num_attention_heads", f"at most hidden_size, {hidden_size}")
    if head_dim > MAX_HEAD_DIM:
        name = "head_dim" if fields.get("head_dim") else "hidden_size"
        raise fields.invalid(name, f"heads of at most {MAX_HEAD_DIM} elements")
    rope, max_model_len = read_rope(
        parameters, head_dim, fields.size("max_position_embeddings"), partial=partial_rope is not None
    )
    if chunks := fields.section("dual_chunk_attention_config"):  # within one chunk, it is plain attention
        max_model_len = min(max_model_len, Fields(chunks).size("chunk_size"))
    return DecoderConfig(
        layers=(LayerConfig(rope=rope),) * fields.size("num_hidden_layers", maximum=MAX_LAYERS),
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        hidden_size=hidden_size,
        mlp_width=fields.size("intermediate_size"),
        vocab_size=fields.size("vocab_size"),
        max_model_len=max_model_len,
        activation=read_activation(fields, activation_field),
        norm_eps=fields.number("rms_norm_eps"),
        tied_head=fields.flag("tie_word_embeddings"),
        qkv_bias=fields.flag("attention_bias"),
        output_bias=fields.flag("attention_bias"),
    )


def rope_parameters(fields: Fields) -> dict[str, Any]:
    """One dictionary from either spelling: `rope_parameters`, or `rope_theta` beside `rope_scaling`."""
    parameters = {"rope_theta": fields.get("rope_theta"), **fields.section("rope_parameters")}
    if scaling := fields.section("rope_scaling"):
        parameters = {"rope_theta": parameters["rope_theta"], **scaling}
    if original := fields.optional_size("original_max_position_embeddings"):
        parameters["original_max_position_embeddings"] = original
    return parameters


def read_activation(fields: Fields, name: str) -> str:
    given = str(fields.get(name))
    if (activation := _SAME_ACTIVATION.get(given, given)) not in ACTIVATIONS:
        raise fields.invalid(name, f"one of {', '.join([*ACTIVATIONS, *_SAME_ACTIVATION])}")
    return activation


def _listed_layer_types(fields: Fields) -> list[str]:
    types = fields.get("layer_types") or []
    if not isinstance(types, list) or any(kind not in (*LAYER_TYPES, "attention") for kind in types):
        raise fields.invalid("layer_types", f"a list of {' and '.join(LAYER_TYPES)}")
    return types


def with_windows(config: DecoderConfig, fields: Fields, slides: Callable[[int], bool]) -> DecoderConfig:
    """Gives the window to the layers that `layer_types` names or, without that field, that `slides`."""
    count, window = len(config.layers), fields.optional_size("sliding_window")
    types = _listed_layer_types(fields) or [LAYER_TYPES[slides(layer)] for layer in range(count)]
    if len(types) != count:
        raise fields.invalid("layer_types", f"one entry for each of {count} layers")
    layers = [
        replace(layer, sliding_window=window) if kind == "sliding_attention" else layer
        for layer, kind in zip(config.layers, types, strict=True)
    ]
    return replace(config, layers=tuple(layers))


def refuse_mixed_windows(fields: Fields) -> None:
    """For a family in which transformers gives the window to every layer, whatever `layer_types` says."""
    if fields.get("sliding_window") and set(_listed_layer_types(fields)) - {"sliding_attention"}:
        raise fields.invalid("layer_types", "null: this family has its window in every layer")


def ropes_by_layer_type(fields: Fields) -> tuple[dict[str, Any], dict[str, Any]]:
    """The rope parameters of the global layers, which `rope_scaling` joins, and of the local ones."""
    ropes = Fields(fields.section("rope_parameters"))
    if ropes.values.keys() - set(LAYER_TYPES):
        raise fields.invalid("rope_parameters", f"one entry for each of {' and '.join(LAYER_TYPES)}")
    full = {**ropes.section("full_attention"), **fields.section("rope_scaling")}
    return full, ropes.section("sliding_attention")


def with_local_rope(config: DecoderConfig, parameters: Mapping[str, Any]) -> DecoderConfig:
    rope, _ = read_rope(parameters, config.head_dim, config.max_model_len)
    layers = [replace(layer, rope=rope) if layer.sliding_window else layer for layer in config.layers]
    return replace(config, layers=tuple(layers))


def with_mixer(config: DecoderConfig, mixer: Callable[..., Any]) -> DecoderConfig:
    return replace(config, layers=tuple(replace(layer, mixer=mixer) for layer in config.layers))


def read_experts(
    fields: Fields,
    width: int,
    *,
    normalize: bool,
    count: str = "num_experts",
    chosen: str = "num_experts_per_tok",
) -> Experts:
    """`count` and `chosen` name the fields."""
    number, per_token = fields.optional_size("num_local_experts") or fields.size(count), fields.size(chosen)
    if per_token > number:
        raise fields.invalid(chosen, f"at most the number of experts, {number}")
    return Experts(count=number, per_token=per_token, width=width, normalize=normalize)


def with_experts(config: DecoderConfig, experts: Experts, is_sparse: Callable[[int], bool]) -> DecoderConfig:
    layers = [
        replace(layer, experts=experts) if is_sparse(i) else layer for i, layer in enumerate(config.layers)
    ]
    return replace(config, layers=tuple(layers))


def expert_tensor_names(renames: Mapping[str, str], **more: Any) -> TensorNames:
    """Checkpoints hold an expert's matrices as [out, in], and the decoder as [in, out]."""
    return TensorNames(
        renames={**LLAMA_RENAMES, "gate": "router", **renames}, transposed=r"\.experts\.", **more
    )
