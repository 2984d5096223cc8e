"""The layers that only Gemma 4 has."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from pagejax.models.config import DecoderConfig, Experts, LayerConfig
from pagejax.models.layer_cache import SharedKV
from pagejax.models.layers.attention import Attention
from pagejax.models.layers.block import Block
from pagejax.models.layers.dense import ACTIVATIONS, Embedding, Linear, Norm, normed, param
from pagejax.models.layers.moe import MixtureOfExperts, Routing
from pagejax.models.layers.rope import Rotation, rotate_queries
from pagejax.models.layers.routers import Router
from pagejax.models.sharding import MeshLayout


def _unit_rms(x: jax.Array, eps: float) -> jax.Array:
    """An RMSNorm without a weight, in float32."""
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + eps)


class NormedValues(Attention):
    def __init__(self, config: DecoderConfig, options: LayerConfig, fuse: bool) -> None:
        super().__init__(config, options, fuse)
        self.eps = config.norm_eps

    def prepare(self, x: jax.Array, rotation: Rotation | None, layout: MeshLayout) -> Any:
        q, k, v = super().prepare(x, rotation, layout)
        return q, k, _unit_rms(v, self.eps).astype(v.dtype)


class KeysAsValues(NormedValues):
    """V is K before its norm and its rotation."""

    projections = "qk"

    def project(self, x: jax.Array, layout: MeshLayout) -> list[jax.Array]:
        q, k = super().project(x, layout)
        return [q, k, k]


class SharedKeys(Attention):
    """Reads the K and V of an earlier layer."""

    projections = "q"

    def __init__(self, config: DecoderConfig, options: LayerConfig, fuse: bool) -> None:
        super().__init__(config, options, fuse)
        assert options.kv_layer is not None
        self.cache = SharedKV(layer=options.kv_layer)

    def prepare(self, x: jax.Array, rotation: Rotation | None, layout: MeshLayout) -> Any:
        assert rotation is not None
        return rotate_queries(normed(self.q_norm, self.project(x, layout)[0]), rotation), None, None


class ScaledRouter(Router):
    """Has a norm of its own, and a learned factor for each expert's share."""

    def __init__(self, config: DecoderConfig, experts: Experts) -> None:
        super().__init__(config, experts)
        self.scale, self.per_expert_scale = param((config.hidden_size,)), param((experts.count,))
        self.eps = config.norm_eps

    def __call__(
        self, x: jax.Array, layout: MeshLayout, given: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        scaled = _unit_rms(x, self.eps) * self.scale[...] * x.shape[-1] ** -0.5
        chosen, shares = super().__call__(scaled.astype(x.dtype), layout, given)
        return chosen, shares * self.per_expert_scale[...][chosen]


class LayerEmbeddings(nnx.Module):
    """An input of its own for each layer: a second embedding, plus a projection of the first."""

    def __init__(self, config: DecoderConfig) -> None:
        self.own_width, self.width = config.layer_input_width, config.layer_input_width * len(config.layers)
        self.table = Embedding((config.vocab_size, self.width), "vocab")
        self.projection = Linear((self.width, config.hidden_size), (None, None))
        self.norm = Norm(self.own_width, config)

    def __call__(self, token_ids: jax.Array, x: jax.Array, layout: MeshLayout) -> tuple[jax.Array, ...]:
        """[tokens, own_width] for each layer."""
        by_layer = (len(x), -1, self.own_width)
        looked_up = self.table(token_ids, layout).reshape(by_layer) * self.own_width**0.5
        projected = self.norm(self.projection(x, layout=layout).reshape(by_layer) * x.shape[-1] ** -0.5)
        return jnp.unstack((looked_up + projected) * 2**-0.5, axis=1)


class Gemma4Block(Block):
    """Experts run beside the MLP, the layer's own input is a third branch, and the output is scaled."""

    def __init__(self, config: DecoderConfig, options: LayerConfig, fuse_qkv: bool, fuse_mlp: bool) -> None:
        super().__init__(config, dataclasses.replace(options, experts=None), fuse_qkv, fuse_mlp)
        hidden, own_width = config.hidden_size, config.layer_input_width
        self.moe = MixtureOfExperts(config, options.experts, fuse_mlp) if options.experts else None
        if self.moe is not None:
            self.dense_output_norm = Norm(hidden, config)
            self.moe_norm, self.moe_output_norm = Norm(hidden, config), Norm(hidden, config)
            self.width = max(self.width, self.moe.width)
        if own_width:
            self.own_input_gate = Linear((own_width, hidden), (None, None))
            self.own_input_proj = Linear((hidden, own_width), (None, None))
            self.own_input_norm = Norm(hidden, config)
        self.layer_scalar, self.activation = param((1,)), config.activation

    def feed_forward(
        self, x: jax.Array, own_input: jax.Array | None, routing: Routing, layout: MeshLayout
    ) -> tuple[jax.Array, jax.Array | None]:
        assert not isinstance(self.mlp, MixtureOfExperts)
        y, chosen = self.mlp(normed(self.mlp_norm, x), layout), None
        if self.moe is not None:
            routed, chosen = self.moe(self.moe_norm(x), layout, routing, routed_by=x)
            y = self.dense_output_norm(y) + self.moe_output_norm(routed)
        x += normed(self.mlp_output_norm, y)
        if own_input is not None:
            gated = ACTIVATIONS[self.activation](self.own_input_gate(x, layout=layout)) * own_input
            x += self.own_input_norm(self.own_input_proj(gated, layout=layout))
        return x * self.layer_scalar[...], chosen
