"""The one entry point of the attention that training uses."""

import functools

import jax
import jax.numpy as jnp

from pagejax.pallas_kernels.attention.training.blockwise import Places, Scoring, blockwise_attention

BLOCK = 256  # tokens; a head's scores then stay in a CPU's cache


@functools.partial(jax.jit, static_argnames=("scoring", "block"))  # so that like layers share one trace
def causal_attention(
    q: jax.Array,  # [batch, length, heads, head_dim]
    k: jax.Array,  # [batch, length, kv_heads, head_dim]
    v: jax.Array,  # [batch, length, kv_heads, value_dim]
    places: Places,
    sinks: jax.Array | None,  # [heads]
    scoring: Scoring,
    block: int = BLOCK,
) -> jax.Array:
    """[batch, length, heads, value_dim], in the dtype of V."""
    grouped = q.reshape(*k.shape[:3], -1, q.shape[-1])
    out, log_sums = blockwise_attention(grouped, k, v, places, scoring, block)
    if sinks is not None:  # the share of the softmax that the sink leaves
        out *= jax.nn.sigmoid(log_sums - sinks.astype(jnp.float32).reshape(log_sums.shape[2:]))
    return out.astype(v.dtype).reshape(*q.shape[:3], -1)
