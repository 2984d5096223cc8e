"""The one decoder behind every built-in family. Its attribute names are the keys of the params tree."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx

from pagejax.models.causal_lm import Attend, CausalLM, StepContext
from pagejax.models.config import DecoderConfig, LayerConfig
from pagejax.models.layers.dense import MLP, Embedding, FusedLinear, Linear, Norm, linear, soft_capped
from pagejax.models.layers.moe import MixtureOfExperts
from pagejax.models.layers.rope import Rotation, rotate, rotation_at
from pagejax.models.sharding import MeshLayout


class Decoder(CausalLM):
    def __init__(self, config: DecoderConfig, *, fuse_qkv: bool = False, fuse_mlp: bool = False) -> None:
        """A fused decoder is the step's own, and its weights are no params tree: see `step_form`."""
        self.config, self.shape = config, config.shape
        table = (config.vocab_size, config.hidden_size)
        self.embed_tokens = Embedding(table, "vocab")
        self.embed_positions = (
            Embedding((config.max_model_len, config.hidden_size), None) if config.learned_positions else None
        )
        self.layers = nnx.List([Layer(config, layer, fuse_qkv, fuse_mlp) for layer in config.layers])
        self.norm = Norm(config.hidden_size, config)
        self.lm_head = None if config.tied_head else Embedding(table, "vocab")

    def hidden_states(self, token_ids: jax.Array, positions: jax.Array, attend: Attend) -> jax.Array:
        config, layout = self.config, self.layout
        x = self.embed_tokens(token_ids, layout)
        if config.embedding_scale is not None:
            x *= config.embedding_scale
        if self.embed_positions is not None:
            x += self.embed_positions(positions, layout)
        x = layout.constrain(x, "tokens", None)
        ropes = dict.fromkeys(layer.rope for layer in config.layers)
        rotations = {rope: rotation_at(positions, rope, layout.platform) if rope else None for rope in ropes}
        is_live = attend.is_live if isinstance(attend, StepContext) else None
        for index, (layer, options) in enumerate(zip(self.layers, config.layers, strict=True)):
            with jax.named_scope(f"layer_{index}"):
                attended = attend(
                    index,
                    *_before_attention(layer, x, rotations[options.rope], layout),
                    scale=options.scale,
                    sliding_window=options.sliding_window,
                    soft_cap=config.attention_soft_cap,
                )
                x = _after_attention(layer, x, attended, is_live, layout)
        return self.norm(x)

    def logits(self, hidden: jax.Array) -> jax.Array:
        head = self.embed_tokens if self.lm_head is None else self.lm_head
        with jax.named_scope("logits"):
            logits = linear(hidden, head.weight[...], self.layout, jnp.float32)
            return soft_capped(self.layout.constrain(logits, "tokens", "vocab"), self.config.logit_soft_cap)


class Attention(nnx.Module):
    """The projections around attention."""

    def __init__(self, config: DecoderConfig, fuse: bool) -> None:
        hidden, self.head_dim = config.hidden_size, config.head_dim
        q_width, kv_width = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
        self.is_fused = fuse
        if fuse:
            self.qkv_proj = FusedLinear((q_width, kv_width, kv_width), hidden, "heads", bias=config.qkv_bias)
        else:
            self.q_proj = Linear((q_width, hidden), ("heads", None), bias=config.qkv_bias)
            self.k_proj = Linear((kv_width, hidden), ("kv_heads", None), bias=config.qkv_bias)
            self.v_proj = Linear((kv_width, hidden), ("kv_heads", None), bias=config.qkv_bias)
        self.o_proj = Linear((hidden, q_width), (None, "heads"), bias=config.output_bias)
        self.q_norm = Norm(config.head_dim, config) if config.qk_norm else None
        self.k_norm = Norm(config.head_dim, config) if config.qk_norm else None

    def project(self, x: jax.Array, layout: MeshLayout) -> list[jax.Array]:
        """Q, K and V, each [tokens, heads, head_dim]."""
        if self.is_fused:
            parts = self.qkv_proj.parts(x, layout)
        else:
            parts = [each(x, layout) for each in (self.q_proj, self.k_proj, self.v_proj)]
        return [part.reshape(len(x), -1, self.head_dim) for part in parts]


class Layer(nnx.Module):
    """The weights of one layer."""

    def __init__(self, config: DecoderConfig, options: LayerConfig, fuse_qkv: bool, fuse_mlp: bool) -> None:
        self.attn_norm = Norm(config.hidden_size, config)
        self.self_attn = Attention(config, fuse_qkv)
        self.attn_output_norm = Norm(config.hidden_size, config) if config.output_norms else None
        self.mlp_norm = Norm(config.hidden_size, config)
        self.mlp = (
            MixtureOfExperts(config, options.experts, fuse_mlp) if options.experts else MLP(config, fuse_mlp)
        )
        self.mlp_output_norm = Norm(config.hidden_size, config) if config.output_norms else None


# The two halves of a layer are jitted so that all like layers share one trace. XLA inlines them.
@functools.partial(jax.jit, static_argnames="layout")
def _before_attention(
    layer: Layer, x: jax.Array, rotation: Rotation | None, layout: MeshLayout
) -> tuple[jax.Array, jax.Array, jax.Array]:
    attention = layer.self_attn
    q, k, v = attention.project(layer.attn_norm(x), layout)
    q, k = _maybe(attention.q_norm, q), _maybe(attention.k_norm, k)
    if rotation is not None:
        q, k = rotate(q, rotation), rotate(k, rotation)
    return q, k, v


@functools.partial(jax.jit, static_argnames="layout")
def _after_attention(
    layer: Layer, x: jax.Array, attended: jax.Array, is_live: jax.Array | None, layout: MeshLayout
) -> jax.Array:
    attended = layout.constrain(attended.reshape(len(x), -1), "tokens", "heads")
    x += _maybe(layer.attn_output_norm, layer.self_attn.o_proj(attended, layout))
    mlp, normed = layer.mlp, layer.mlp_norm(x)
    mixed = mlp(normed, layout, is_live) if isinstance(mlp, MixtureOfExperts) else mlp(normed, layout)
    return x + _maybe(layer.mlp_output_norm, mixed)


def _maybe(norm: Norm | None, x: jax.Array) -> jax.Array:
    return x if norm is None else norm(x)
