"""The one entry point of the attention that training uses."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from pagejax.pallas_kernels.attention.training import fused
from pagejax.pallas_kernels.attention.training.blockwise import Places, Scoring, blockwise_attention

# A CPU keeps a head's scores in its cache, and an accelerator pays for each turn of a loop.
_CPU_BLOCK, _ACCELERATOR_BLOCK = 256, 1024


@functools.partial(jax.jit, static_argnames=("scoring", "is_packed", "platform"))  # like layers share a trace
def causal_attention(
    q: jax.Array,  # [batch, length, heads, head_dim]
    k: jax.Array,  # [batch, length, kv_heads, head_dim]
    v: jax.Array,  # [batch, length, kv_heads, value_dim]
    places: Places,
    sinks: jax.Array | None,  # [heads]
    scoring: Scoring,
    is_packed: bool,  # a row may hold several sequences
    platform: str,
) -> jax.Array:
    """[batch, length, heads, value_dim], in the dtype of V and with junk for padding."""
    is_long = q.shape[1] > _CPU_BLOCK
    if (
        platform == "gpu"
        and is_long
        and not is_packed
        and sinks is None
        and fused.cudnn_serves(q, k, v, scoring)
    ):
        return padding_last(lambda q, k, v, _: fused.cudnn(q, k, v, scoring), q, k, v, places)
    if platform == "tpu" and is_long and fused.splash_serves(q, v):
        return padding_last(
            functools.partial(fused.splash_attention, sinks=sinks, scoring=scoring), q, k, v, places
        )
    grouped, block = (
        q.reshape(*k.shape[:3], -1, q.shape[-1]),
        _CPU_BLOCK if platform == "cpu" else _ACCELERATOR_BLOCK,
    )
    out, log_sums = blockwise_attention(grouped, k, v, places, scoring, block)
    if sinks is not None:  # the share of the softmax that the sink leaves
        out *= jax.nn.sigmoid(log_sums - sinks.astype(jnp.float32).reshape(log_sums.shape[2:]))
    return out.astype(v.dtype).reshape(*q.shape[:3], -1)


def padding_last(
    kernel: Callable[..., jax.Array], q: jax.Array, k: jax.Array, v: jax.Array, places: Places
) -> jax.Array:
    """Runs `kernel(q, k, v, sequences)` with each row's padding moved to its end, where it needs no mask."""
    take: Callable[..., jax.Array] = jax.vmap(lambda row, order: row.at[order].get(unique_indices=True))
    order = jnp.argsort(places.sequences < 0, axis=1, stable=True)
    out = kernel(*(take(x, order) for x in (q, k, v, places.sequences)))
    return jnp.asarray(take(out, jnp.argsort(order, axis=1)))
