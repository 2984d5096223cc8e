"""The one entry point of paged attention."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from pagejax.pallas_kernels.attention.backends import load_backend, require_platform
from pagejax.pallas_kernels.attention.batch import PagedBatch
from pagejax.pallas_kernels.attention.cache import KVCache
from pagejax.pallas_kernels.attention.options import AttentionOptions, BlockSizes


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
        The xla backend runs everywhere as it is.
    """
    _check_tokens(q, k, v, cache)
    _check_batch(batch)
    group = q.shape[1] // cache.num_kv_heads
    load_backend(cache.backend).LIMITS.check_queries(cache.backend, group, q.dtype, cache.dtype)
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
    if not options.interpret:
        q = require_platform(q, cache.backend)
    out, buffers = load_backend(cache.backend).attend(q, k, v, cache, batch, options)
    return out, dataclasses.replace(cache, buffers=buffers)


def _check_tokens(q: jax.Array, k: jax.Array, v: jax.Array, cache: KVCache) -> None:
    if q.ndim != 3 or 0 in q.shape or q.shape[1] % cache.num_kv_heads or q.shape[2] != cache.head_dim:
        raise ValueError(
            f"For this cache q must be [tokens, a multiple of {cache.num_kv_heads} heads, {cache.head_dim}] "
            f"and not empty, got {q.shape}."
        )
    kv_shape = (q.shape[0], cache.num_kv_heads, cache.head_dim)
    if not k.shape == v.shape == kv_shape:
        raise ValueError(f"For this q and cache, k and v must be {kv_shape}, got {k.shape} and {v.shape}.")
    if not q.dtype == k.dtype == v.dtype or q.dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
        raise ValueError(
            f"q, k and v must all be float32, bfloat16 or float16, got {q.dtype}, {k.dtype} and {v.dtype}."
        )


def _check_batch(batch: PagedBatch) -> None:
    table_shape = jnp.shape(batch.page_table)
    if len(table_shape) != 2 or 0 in table_shape:
        raise ValueError(f"batch.page_table must be [max_seqs, max_pages] and not empty, got {table_shape}.")
    shapes = (table_shape, (table_shape[0],), (table_shape[0] + 1,), ())
    for name, field, shape in zip(batch._fields, batch, shapes, strict=True):
        actual = type(field).__name__ if isinstance(field, list | tuple) else jax.typeof(field)
        if isinstance(actual, str) or (actual.shape, actual.dtype) != (shape, jnp.int32):
            raise ValueError(f"batch.{name} must be int32, an array of shape {shape}, got {actual}.")
