"""The one entry point of paged attention."""

import dataclasses
import functools

import jax

from pagejax.pallas_kernels.backends import load_backend
from pagejax.pallas_kernels.batch import PagedBatch
from pagejax.pallas_kernels.cache import KVCache
from pagejax.pallas_kernels.options import AttentionOptions, BlockSizes


def paged_attention(
    q: jax.Array,  # [tokens, q_heads, head_dim]
    k: jax.Array,  # [tokens, kv_heads, head_dim]
    v: jax.Array,  # [tokens, kv_heads, head_dim]
    cache: KVCache,
    batch: PagedBatch,
    *,
    scale: float | None = None,
    sliding_window: int | None = None,
    soft_cap: float | None = None,
    decode_only: bool = False,
    block_sizes: BlockSizes | None = None,
    interpret: object = False,
) -> tuple[jax.Array, KVCache]:
    """Writes `k` and `v` to their pages, then attends causally. Returns the output and the new cache.

    The output has the shape and dtype of `q`, and is zero for padding tokens. Donate `cache` to the
    enclosing `jax.jit` and it is updated in place.

    Args:
      scale: multiplies the scores; `head_dim ** -0.5` by default.
      sliding_window: a token sees this many tokens, itself included.
      soft_cap: scores become `soft_cap * tanh(score / soft_cap)`.
      decode_only: a promise that no sequence has more than one new token, which saves the prefill kernel.
      block_sizes: overrides the backend's tuned tile sizes.
      interpret: runs a Pallas backend on the CPU. True, or the parameters of a Pallas interpreter.
    """
    options = AttentionOptions(
        scale=q.shape[-1] ** -0.5 if scale is None else scale,
        sliding_window=sliding_window,
        soft_cap=soft_cap,
        decode_only=decode_only,
        block_sizes=block_sizes or BlockSizes(),
        interpret=interpret,
    )
    return _attend(q, k, v, cache, batch, options)  # type: ignore[no-any-return]


# Jitted so that the layers of a model share one trace.
@functools.partial(jax.jit, static_argnames="options")
def _attend(
    q: jax.Array, k: jax.Array, v: jax.Array, cache: KVCache, batch: PagedBatch, options: AttentionOptions
) -> tuple[jax.Array, KVCache]:
    out, buffers = load_backend(cache.backend).attend(q, k, v, cache, batch, options)
    return out, dataclasses.replace(cache, buffers=buffers)
