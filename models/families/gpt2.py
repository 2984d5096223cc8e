"""GPT-2: learned positions, LayerNorm and a plain MLP."""

from pagejax.models.config import MAX_LAYERS, DecoderConfig, Fields, LayerConfig
from pagejax.models.families.shared import Family, read_activation
from pagejax.models.loading.tensor_names import TensorNames

# transformers takes the other families' names too, and prefers them.
_ALIASES = {
    "hidden_size": "n_embd",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
    "max_position_embeddings": "n_positions",
}
_RENAMES = {
    "wte": "embed_tokens",
    "wpe": "embed_positions",
    "h": "layers",
    "ln_f": "norm",
    "ln_1": "attn_norm",
    "ln_2": "mlp_norm",
    "attn.c_attn": "self_attn.qkv_proj",
    "attn.c_proj": "self_attn.o_proj",
    "mlp.c_fc": "mlp.up_proj",
    "mlp.c_proj": "mlp.down_proj",
}


def describe(fields: Fields) -> DecoderConfig:
    aliased = {name: fields.size(alias) for alias, name in _ALIASES.items() if fields.get(alias) is not None}
    fields = fields.with_values(**aliased).with_defaults(
        vocab_size=50257,
        n_embd=768,
        n_head=12,
        n_layer=12,
        n_positions=1024,
        activation_function="gelu_new",
        layer_norm_epsilon=1e-5,
        scale_attn_weights=True,
        tie_word_embeddings=True,
    )
    fields.require("add_cross_attention", False)
    fields.require("is_causal", True)
    hidden_size, num_heads = fields.size("n_embd"), fields.size("n_head")
    if hidden_size % num_heads:
        raise fields.invalid("n_head", f"a divisor of n_embd, {hidden_size}")
    scale = (hidden_size // num_heads) ** -0.5 if fields.flag("scale_attn_weights") else 1.0
    by_depth = fields.flag("scale_attn_by_inverse_layer_idx")
    depths = range(1, fields.size("n_layer", maximum=MAX_LAYERS) + 1)
    scales = [scale / depth if by_depth else scale for depth in depths]
    return DecoderConfig(
        layers=tuple(LayerConfig(rope=None, scale=scale) for scale in scales),
        num_heads=num_heads,
        num_kv_heads=num_heads,
        head_dim=hidden_size // num_heads,
        hidden_size=hidden_size,
        mlp_width=fields.optional_size("n_inner") or 4 * hidden_size,
        vocab_size=fields.size("vocab_size"),
        max_model_len=fields.size("n_positions"),
        activation=read_activation(fields, "activation_function"),
        norm_eps=fields.number("layer_norm_epsilon"),
        tied_head=fields.flag("tie_word_embeddings"),
        layer_norm=True,
        gated_mlp=False,
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
        learned_positions=True,
    )


GPT2 = Family(
    architecture="GPT2LMHeadModel",
    model_type="gpt2",
    describe=describe,
    tensor_names=TensorNames(
        renames=_RENAMES,
        unused=r"\.attn\.(masked_)?bias$",
        transposed=r"_proj\.",
        joined=(".c_attn",),
        prefix="transformer.",
    ),
)
