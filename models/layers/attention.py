"""The part of a layer that mixes tokens, and its usual kind: attention over pages of K and V."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from pagejax.models.causal_lm import Attend
from pagejax.models.config import DecoderConfig, LayerConfig
from pagejax.models.layer_cache import LayerCache, PagedKV
from pagejax.models.layers.dense import FusedLinear, Linear, Norm, normed, param
from pagejax.models.layers.rope import Rotation, rotate, rotate_queries
from pagejax.models.sharding import MeshLayout


class Mixer(nnx.Module):
    """Built as `LayerConfig.mixer(config, options, fuse)`. It runs in three parts, of which only `mix` sees
    other tokens. The other two are traced once for all like layers.
    """

    cache: LayerCache  # what it keeps of earlier tokens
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
    projections = "qkv"
    queries_per_head = 1  # vectors that q_proj gives each head

    def __init__(self, config: DecoderConfig, options: LayerConfig, fuse: bool) -> None:
        hidden, bias = config.hidden_size, config.qkv_bias
        self.head_dim = head_dim = options.head_dim or config.head_dim
        num_kv_heads = options.num_kv_heads or config.num_kv_heads
        q_width, kv_width = self.queries_per_head * config.num_heads * head_dim, num_kv_heads * head_dim
        # The mesh is only known to divide the decoder's own number of KV heads.
        kv_axis = None if num_kv_heads % config.num_kv_heads else "kv_heads"
        self.is_fused = fuse and self.projections == "qkv" and kv_axis is not None
        if self.is_fused:
            self.qkv_proj = FusedLinear((q_width, kv_width, kv_width), hidden, "heads", bias=bias)
        else:
            self.q_proj = Linear((q_width, hidden), ("heads", None), bias=bias)
            for name in self.projections[1:]:
                setattr(self, f"{name}_proj", Linear((kv_width, hidden), (kv_axis, None), bias=bias))
        self.o_proj = Linear((hidden, config.num_heads * head_dim), (None, "heads"), bias=config.output_bias)
        self.q_norm = Norm(head_dim, config) if config.qk_norm else None
        self.k_norm = Norm(head_dim, config) if config.qk_norm and "k" in self.projections else None
        self.scale, self.window = options.scale, options.sliding_window
        self.soft_cap = config.attention_soft_cap
        self.cache = PagedKV(num_kv_heads=num_kv_heads, head_dim=head_dim, window=self.window)
        self.width = q_width + 2 * kv_width

    def project(self, x: jax.Array, layout: MeshLayout) -> list[jax.Array]:
        """Q, K and V, each [tokens, heads, head_dim]."""
        if self.is_fused:
            parts = self.qkv_proj.parts(x, layout)
        else:
            parts = [getattr(self, f"{name}_proj")(x, layout=layout) for name in self.projections]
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
        return self.o_proj(layout.constrain(mixed.reshape(len(mixed), -1), "tokens", "heads"), layout=layout)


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


class SinkAttention(Attention):
    """Each head's softmax has one more logit, which is learned and has no value."""

    def __init__(self, config: DecoderConfig, options: LayerConfig, fuse: bool) -> None:
        super().__init__(config, options, fuse)
        self.sinks = param((config.num_heads,), ("heads",), float32=True)

    def mix(self, context: Attend, index: int, prepared: Any, **more: Any) -> Any:
        return super().mix(context, index, prepared, sinks=self.sinks[...].astype(jnp.float32), **more)


class JointlyNormedAttention(Attention):
    """Q and K are each normalised over all of their heads at once."""

    def __init__(self, config: DecoderConfig, options: LayerConfig, fuse: bool) -> None:
        super().__init__(config, options, fuse)
        self.all_q_norm = Norm(config.num_heads * config.head_dim, config)
        self.all_k_norm = Norm(config.num_kv_heads * config.head_dim, config)

    def project(self, x: jax.Array, layout: MeshLayout) -> list[jax.Array]:
        q, k, v = super().project(x, layout)
        q = self.all_q_norm(q.reshape(len(x), -1)).reshape(q.shape)
        return [q, self.all_k_norm(k.reshape(len(x), -1)).reshape(k.shape), v]
