"""Multi-head latent attention, in the absorbed form: the cache holds one short vector for each token.

A head's key and value are linear in that latent. So its query is mapped into the latent's space instead, all
heads attend to the latents themselves, and only the result is mapped to the head's value.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from pagejax.models.causal_lm import Attend
from pagejax.models.config import DecoderConfig, LayerConfig
from pagejax.models.layer_cache import PagedLatent
from pagejax.models.layers.attention import Mixer
from pagejax.models.layers.dense import Linear, Norm
from pagejax.models.layers.rope import Rotation, rotate
from pagejax.models.sharding import MeshLayout


@dataclasses.dataclass(frozen=True, kw_only=True)
class Latent:
    rank: int  # of the latent
    query_rank: int | None  # queries may pass through a latent of their own
    plain_dim: int  # of the part of a key that has no position
    rope_dim: int  # of the rotated part, which all heads share
    value_dim: int
    interleaved: bool  # rope pairs neighbours

    def __call__(self, config: DecoderConfig, options: LayerConfig, fuse: bool) -> "LatentAttention":
        return LatentAttention(config, options, self)


class LatentAttention(Mixer):
    def __init__(self, config: DecoderConfig, options: LayerConfig, sizes: Latent) -> None:
        hidden, heads, bias = config.hidden_size, config.num_heads, config.qkv_bias
        q_width, cached = heads * (sizes.plain_dim + sizes.rope_dim), sizes.rank + sizes.rope_dim
        norms = dataclasses.replace(config, norm_eps=1e-6)  # whatever config.json says, as in transformers
        if sizes.query_rank is None:
            self.q_proj = Linear((q_width, hidden), ("heads", None))
        else:
            self.q_a_proj = Linear((sizes.query_rank, hidden), (None, None), bias=bias)
            self.q_a_norm = Norm(sizes.query_rank, norms)
            self.q_b_proj = Linear((q_width, sizes.query_rank), ("heads", None))
        self.kv_a_proj = Linear((cached, hidden), (None, None), bias=bias)
        self.kv_a_norm = Norm(sizes.rank, norms)
        # These two are multiplied head by head, and the first from its other side.
        self.k_b_proj = Linear((heads * sizes.plain_dim, sizes.rank), ("heads", None), keep_float=True)
        self.v_b_proj = Linear((heads * sizes.value_dim, sizes.rank), ("heads", None), keep_float=True)
        self.k_b_proj.is_called = self.v_b_proj.is_called = False
        self.o_proj = Linear((hidden, heads * sizes.value_dim), (None, "heads"), bias=config.output_bias)
        self.sizes, self.scale = sizes, options.scale
        self.cache = PagedLatent(width=cached, value_dim=sizes.rank)
        self.width = max(q_width, heads * cached)

    def prepare(self, x: jax.Array, rotation: Rotation | None, layout: MeshLayout) -> Any:
        sizes = self.sizes
        assert rotation is not None

        def placed(x: jax.Array) -> jax.Array:
            halves = jnp.concatenate([x[..., 0::2], x[..., 1::2]], axis=-1) if sizes.interleaved else x
            return rotate(halves, rotation)

        if sizes.query_rank is None:
            q = self.q_proj(x, layout=layout)
        else:
            q = self.q_b_proj(self.q_a_norm(self.q_a_proj(x, layout=layout)), layout=layout)
        q = q.reshape(len(x), -1, sizes.plain_dim + sizes.rope_dim)
        q_plain, q_rope = jnp.split(q, [sizes.plain_dim], axis=-1)
        keys = self.k_b_proj.weight[...].reshape(-1, sizes.plain_dim, sizes.rank)
        q = jnp.concatenate([jnp.einsum("thd,hdr->thr", q_plain, keys), placed(q_rope)], axis=-1)
        latent, k_rope = jnp.split(self.kv_a_proj(x, layout=layout)[:, None], [sizes.rank], axis=-1)
        k = jnp.concatenate([self.kv_a_norm(latent), placed(k_rope)], axis=-1)
        return layout.constrain(q, "tokens", "heads", None), k

    def mix(self, context: Attend, index: int, prepared: Any) -> Any:
        q, k = prepared
        return context(index, q, k, None, scale=self.scale)

    def finish(self, mixed: Any, layout: MeshLayout) -> jax.Array:
        values = self.v_b_proj.weight[...].reshape(-1, self.sizes.value_dim, self.sizes.rank)
        attended = jnp.einsum("thr,hdr->thd", mixed, values).reshape(len(mixed), -1)
        return self.o_proj(layout.constrain(attended, "tokens", "heads"), layout=layout)
