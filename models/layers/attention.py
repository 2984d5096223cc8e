"""The part of a layer that mixes tokens, and its usual kind: attention over pages of K and V."""

from typing import Any

import jax
from flax import nnx

from pagejax.models.causal_lm import Attend
from pagejax.models.config import DecoderConfig, LayerConfig
from pagejax.models.layer_cache import PagedKV
from pagejax.models.layers.dense import FusedLinear, Linear, Norm, normed
from pagejax.models.layers.rope import Rotation, rotate, rotate_queries
from pagejax.models.sharding import MeshLayout


class Mixer(nnx.Module):
    """Built as `LayerConfig.mixer(config, options, fuse)`. It runs in three parts, of which only `mix` sees
    other tokens. The other two are traced once for all like layers.
    """

    cache: PagedKV  # what it keeps of earlier tokens
    width: int  # elements in the widest activation of one token

    def prepare(self, x: jax.Array, rotation: Rotation | None, layout: MeshLayout) -> Any:
        """A tree of arrays for `mix`, from [tokens, hidden]."""
        raise NotImplementedError

    def mix(self, context: Attend, index: int, prepared: Any) -> Any:
        """A tree of arrays for `finish`. `index` is the number of the layer."""
        raise NotImplementedError

    def finish(self, mixed: Any, layout: MeshLayout) -> jax.Array:
        """[tokens, hidden]"""
        raise NotImplementedError


class Attention(Mixer):
    queries_per_head = 1  # vectors that q_proj gives each head

    def __init__(self, config: DecoderConfig, options: LayerConfig, fuse: bool) -> None:
        hidden, self.head_dim = config.hidden_size, config.head_dim
        q_width = self.queries_per_head * config.num_heads * config.head_dim
        kv_width = config.num_kv_heads * config.head_dim
        self.is_fused = fuse
        if fuse:
            self.qkv_proj = FusedLinear((q_width, kv_width, kv_width), hidden, "heads", bias=config.qkv_bias)
        else:
            self.q_proj = Linear((q_width, hidden), ("heads", None), bias=config.qkv_bias)
            self.k_proj = Linear((kv_width, hidden), ("kv_heads", None), bias=config.qkv_bias)
            self.v_proj = Linear((kv_width, hidden), ("kv_heads", None), bias=config.qkv_bias)
        self.o_proj = Linear(
            (hidden, config.num_heads * config.head_dim), (None, "heads"), bias=config.output_bias
        )
        self.q_norm = Norm(config.head_dim, config) if config.qk_norm else None
        self.k_norm = Norm(config.head_dim, config) if config.qk_norm else None
        self.scale, self.window, self.soft_cap = (
            options.scale,
            options.sliding_window,
            config.attention_soft_cap,
        )
        self.cache = PagedKV(num_kv_heads=config.num_kv_heads, head_dim=config.head_dim)
        self.width = q_width + 2 * kv_width

    def project(self, x: jax.Array, layout: MeshLayout) -> list[jax.Array]:
        """Q, K and V, each [tokens, heads, head_dim]."""
        if self.is_fused:
            parts = self.qkv_proj.parts(x, layout)
        else:
            parts = [each(x, layout) for each in (self.q_proj, self.k_proj, self.v_proj)]
        return [part.reshape(len(x), -1, self.head_dim) for part in parts]

    def prepare(self, x: jax.Array, rotation: Rotation | None, layout: MeshLayout) -> Any:
        q, k, v = self.project(x, layout)
        return *self.place(q, k, rotation), v

    def place(self, q: jax.Array, k: jax.Array, rotation: Rotation | None) -> tuple[jax.Array, jax.Array]:
        """Normalises Q and K, and rotates them to their positions."""
        q, k = normed(self.q_norm, q), normed(self.k_norm, k)
        return (q, k) if rotation is None else (rotate_queries(q, rotation), rotate(k, rotation))

    def mix(self, context: Attend, index: int, prepared: Any, **more: Any) -> Any:
        return context(
            index, *prepared, scale=self.scale, sliding_window=self.window, soft_cap=self.soft_cap, **more
        )

    def finish(self, mixed: Any, layout: MeshLayout) -> jax.Array:
        return self.o_proj(layout.constrain(mixed.reshape(len(mixed), -1), "tokens", "heads"), layout)


class GatedAttention(Attention):
    """After each head's query, q_proj gives a gate for that head's output."""

    queries_per_head = 2

    def prepare(self, x: jax.Array, rotation: Rotation | None, layout: MeshLayout) -> Any:
        both, k, v = self.project(x, layout)
        both = both.reshape(len(x), -1, 2, self.head_dim)
        return (*self.place(both[:, :, 0], k, rotation), v), both[:, :, 1]

    def mix(self, context: Attend, index: int, prepared: Any, **more: Any) -> Any:
        qkv, gate = prepared
        return super().mix(context, index, qkv, **more), gate

    def finish(self, mixed: Any, layout: MeshLayout) -> jax.Array:
        attended, gate = mixed
        return super().finish(attended * jax.nn.sigmoid(gate), layout)
