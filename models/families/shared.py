"""How each family's config.json describes the one decoder. Defaults for absent fields are transformers'."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from pagejax.models.config import DecoderConfig, Experts, Fields, LayerConfig
from pagejax.models.layers.dense import ACTIVATIONS
from pagejax.models.layers.rope import read_rope

_LAYER_TYPES = ("full_attention", "sliding_attention")


def llama(fields: Fields) -> DecoderConfig:
    config = _base(fields.with_defaults(max_position_embeddings=2048))
    if (fields.optional_size("sliding_window") or config.max_model_len) < config.max_model_len:
        raise fields.invalid("sliding_window", "null in a Llama; MistralForCausalLM has a window")
    return replace(config, mlp_bias=fields.flag("mlp_bias"))


def mistral(fields: Fields) -> DecoderConfig:
    fields = fields.with_defaults(num_key_value_heads=8, max_position_embeddings=131072, sliding_window=4096)
    return _with_windows(_base(fields), fields, lambda layer: True)


def mixtral(fields: Fields) -> DecoderConfig:
    fields = fields.with_defaults(
        sliding_window=None, rope_theta=1e6, rms_norm_eps=1e-5, num_experts_per_tok=2
    )
    config = mistral(fields)
    return _with_experts(config, _experts(fields, config.mlp_width, normalize=True), lambda layer: True)


def qwen2(fields: Fields) -> DecoderConfig:
    return replace(_qwen(fields), qkv_bias=True, output_bias=False)


def qwen3(fields: Fields) -> DecoderConfig:
    return replace(_qwen(fields.with_defaults(head_dim=128)), qk_norm=True)


def qwen3_moe(fields: Fields) -> DecoderConfig:
    fields = fields.with_defaults(num_key_value_heads=4, num_experts_per_tok=8, decoder_sparse_step=1)
    # Here a window covers every layer, whatever max_window_layers says.
    config = replace(_qwen(Fields({**fields.values, "max_window_layers": 0})), qk_norm=True)
    experts = _experts(fields, fields.size("moe_intermediate_size"), normalize=fields.flag("norm_topk_prob"))
    step, dense_layers = fields.size("decoder_sparse_step"), fields.get("mlp_only_layers") or []
    if not isinstance(dense_layers, list) or not all(isinstance(layer, int) for layer in dense_layers):
        raise fields.invalid("mlp_only_layers", "a list of layer numbers")
    return _with_experts(config, experts, lambda layer: layer not in dense_layers and (layer + 1) % step == 0)


def gemma2(fields: Fields) -> DecoderConfig:
    fields = fields.with_defaults(
        max_position_embeddings=8192, attn_logit_softcapping=50.0, final_logit_softcapping=30.0
    )
    return _gemma(fields, full_attention_every=2)


def gemma3_text(fields: Fields) -> DecoderConfig:
    fields = fields.with_defaults(
        max_position_embeddings=131072,
        vocab_size=262208,
        rope_theta=1e6,
        rope_local_base_freq=1e4,
        sliding_window_pattern=6,
    )
    fields.require("attn_logit_softcapping", None)
    ropes = Fields(fields.section("rope_parameters"))
    if ropes.values.keys() - set(_LAYER_TYPES):
        raise fields.invalid("rope_parameters", f"one entry for each of {' and '.join(_LAYER_TYPES)}")
    full = {**ropes.section("full_attention"), **fields.section("rope_scaling")}
    local = {"rope_theta": fields.get("rope_local_base_freq"), **ropes.section("sliding_attention")}
    config = _gemma(
        Fields({**fields.values, "rope_scaling": None, "rope_parameters": full}),
        full_attention_every=fields.size("sliding_window_pattern"),
    )
    local_rope, _ = read_rope(local, config.head_dim, config.max_model_len)
    layers = [replace(layer, rope=local_rope) if layer.sliding_window else layer for layer in config.layers]
    return replace(config, layers=tuple(layers), qk_norm=True)


def gemma3(fields: Fields) -> DecoderConfig:
    """The text decoder of a Gemma 3 that also has a vision tower."""
    return gemma3_text(Fields(fields.section("text_config")))


def gpt2(fields: Fields) -> DecoderConfig:
    fields = fields.with_defaults(
        n_positions=1024,
        activation_function="gelu_new",
        layer_norm_epsilon=1e-5,
        scale_attn_weights=True,
        tie_word_embeddings=True,
    )
    fields.require("add_cross_attention", False)
    hidden_size, num_heads = fields.size("n_embd"), fields.size("n_head")
    if hidden_size % num_heads:
        raise fields.invalid("n_head", f"a divisor of n_embd, {hidden_size}")
    scale = (hidden_size // num_heads) ** -0.5 if fields.flag("scale_attn_weights") else 1.0
    by_depth = fields.flag("scale_attn_by_inverse_layer_idx")
    scales = [scale / (layer + 1) if by_depth else scale for layer in range(fields.size("n_layer"))]
    return DecoderConfig(
        layers=tuple(LayerConfig(rope=None, scale=scale) for scale in scales),
        num_heads=num_heads,
        num_kv_heads=num_heads,
        head_dim=hidden_size // num_heads,
        hidden_size=hidden_size,
        mlp_width=fields.optional_size("n_inner") or 4 * hidden_size,
        vocab_size=fields.size("vocab_size"),
        max_model_len=fields.size("n_positions"),
        activation=_activation(fields, "activation_function"),
        norm_eps=fields.number("layer_norm_epsilon"),
        tied_head=fields.flag("tie_word_embeddings"),
        layer_norm=True,
        gated_mlp=False,
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
        learned_positions=True,
    )


# The name under "architectures", the "model_type", and the description.
FAMILIES: Sequence[tuple[str, str, Callable[[Fields], DecoderConfig]]] = (
    ("LlamaForCausalLM", "llama", llama),
    ("MistralForCausalLM", "mistral", mistral),
    ("MixtralForCausalLM", "mixtral", mixtral),
    ("Qwen2ForCausalLM", "qwen2", qwen2),
    ("Qwen3ForCausalLM", "qwen3", qwen3),
    ("Qwen3MoeForCausalLM", "qwen3_moe", qwen3_moe),
    ("Gemma2ForCausalLM", "gemma2", gemma2),
    ("Gemma3ForCausalLM", "gemma3_text", gemma3_text),
    ("Gemma3ForConditionalGeneration", "gemma3", gemma3),
    ("GPT2LMHeadModel", "gpt2", gpt2),
)


def _base(fields: Fields, activation_field: str = "hidden_act") -> DecoderConfig:
    """What the families with rotary embeddings share."""
    fields = fields.with_defaults(hidden_act="silu", rms_norm_eps=1e-6, rope_theta=1e4)
    fields.require("partial_rotary_factor", 1.0)
    fields.require("rope_interleaved", False)
    fields.require("use_bidirectional_attention", False)
    fields.require("is_causal", True)
    for name in ("per_layer_config", "dual_chunk_attention_config", "attention_chunk_size"):
        if fields.get(name):
            raise fields.invalid(name, "null: nothing else is supported")
    hidden_size, num_heads = fields.size("hidden_size"), fields.size("num_attention_heads")
    num_kv_heads = fields.optional_size("num_key_value_heads") or num_heads
    if num_heads % num_kv_heads:
        raise fields.invalid("num_key_value_heads", f"a divisor of num_attention_heads, {num_heads}")
    head_dim = fields.optional_size("head_dim") or hidden_size // num_heads
    rope, max_model_len = read_rope(
        _rope_parameters(fields), head_dim, fields.size("max_position_embeddings")
    )
    return DecoderConfig(
        layers=(LayerConfig(rope=rope),) * fields.size("num_hidden_layers"),
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        hidden_size=hidden_size,
        mlp_width=fields.size("intermediate_size"),
        vocab_size=fields.size("vocab_size"),
        max_model_len=max_model_len,
        activation=_activation(fields, activation_field),
        norm_eps=fields.number("rms_norm_eps"),
        tied_head=fields.flag("tie_word_embeddings"),
        qkv_bias=fields.flag("attention_bias"),
        output_bias=fields.flag("attention_bias"),
    )


def _qwen(fields: Fields) -> DecoderConfig:
    fields = fields.with_defaults(
        num_key_value_heads=32, max_position_embeddings=32768, sliding_window=4096, max_window_layers=28
    )
    if not fields.flag("use_sliding_window"):
        return _base(fields)
    first_sliding = fields.size("max_window_layers", minimum=0)
    return _with_windows(_base(fields), fields, lambda layer: layer >= first_sliding)


def _gemma(fields: Fields, full_attention_every: int) -> DecoderConfig:
    activation = fields.get("hidden_activation") or "gelu_pytorch_tanh"
    fields = Fields({**fields.values, "hidden_activation": activation}).with_defaults(
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=256,
        query_pre_attn_scalar=256,
        sliding_window=4096,
        tie_word_embeddings=True,
    )
    config = _base(fields, "hidden_activation")
    config = _with_windows(config, fields, lambda layer: (layer + 1) % full_attention_every != 0)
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


def _rope_parameters(fields: Fields) -> dict[str, Any]:
    """One dictionary from either spelling: `rope_parameters`, or `rope_theta` beside `rope_scaling`."""
    parameters = {"rope_theta": fields.get("rope_theta"), **fields.section("rope_parameters")}
    if scaling := fields.section("rope_scaling"):
        parameters = {"rope_theta": parameters["rope_theta"], **scaling}
    if original := fields.optional_size("original_max_position_embeddings"):
        parameters["original_max_position_embeddings"] = original
    return parameters


def _activation(fields: Fields, name: str) -> str:
    if str(fields.get(name)) not in ACTIVATIONS:
        raise fields.invalid(name, f"one of {', '.join(ACTIVATIONS)}")
    return str(fields.get(name))


def _with_windows(config: DecoderConfig, fields: Fields, slides: Callable[[int], bool]) -> DecoderConfig:
    """Gives the window to the layers that `layer_types` names or, without that field, that `slides`."""
    count, window = len(config.layers), fields.optional_size("sliding_window")
    types = fields.get("layer_types") or [_LAYER_TYPES[slides(layer)] for layer in range(count)]
    if not isinstance(types, list) or len(types) != count or any(kind not in _LAYER_TYPES for kind in types):
        raise fields.invalid("layer_types", f"{' or '.join(_LAYER_TYPES)} for each of {count} layers")
    layers = [
        replace(layer, sliding_window=window) if kind == "sliding_attention" else layer
        for layer, kind in zip(config.layers, types, strict=True)
    ]
    return replace(config, layers=tuple(layers))


def _experts(fields: Fields, width: int, *, normalize: bool) -> Experts:
    count = fields.optional_size("num_local_experts") or fields.size("num_experts")
    per_token = fields.size("num_experts_per_tok")
    if per_token > count:
        raise fields.invalid("num_experts_per_tok", f"at most the number of experts, {count}")
    return Experts(count=count, per_token=per_token, width=width, normalize=normalize)


def _with_experts(config: DecoderConfig, experts: Experts, is_sparse: Callable[[int], bool]) -> DecoderConfig:
    layers = [
        replace(layer, experts=experts) if is_sparse(i) else layer for i, layer in enumerate(config.layers)
    ]
    return replace(config, layers=tuple(layers))
