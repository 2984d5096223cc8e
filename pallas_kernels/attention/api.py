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
    k: jax.Array | None,  # [tokens, kv_heads, head_dim]
    v: jax.Array | None,  # [tokens, kv_heads, head_dim]
    cache: KVCache,
    batch: PagedBatch,
    *,
    scale: float | None = None,
    sliding_window: int | None = None,
    soft_cap: float | None = None,
    sinks: jax.Array | None = None,  # [q_heads]
    decode_only: bool = False,
    block_sizes: BlockSizes | None = None,
    interpret: object = False,
) -> tuple[jax.Array, KVCache]:
    """Writes `k` and `v` to their pages, then attends causally. Returns the output and the new cache.

    The output has the shape and dtype of `q`, and is zero for padding tokens. Donate `cache` to the
    enclosing `jax.jit` and it is updated in place.

    With None for `k` and `v` the call only reads, and the cache must hold the new tokens already. A latent
    cache takes None for `v`, and gives an output of [tokens, q_heads, value_dim].

    Args:
      scale: multiplies the scores; `head_dim ** -0.5` by default.
      sliding_window: a token sees this many tokens, itself included.
      soft_cap: scores become `soft_cap * tanh(score / soft_cap)`.
      sinks: for each query head, a score that joins the softmax as it is, and has no value.
      decode_only: a promise that no sequence has more than one new token, which saves the prefill kernel.
      block_sizes: overrides the backend's tuned tile sizes.
      interpret: runs a Pallas backend on the CPU. True, or the parameters of a Pallas interpreter.
        The xla backend runs everywhere as it is.
    """
    _check_tokens(q, k, v, cache)
    _check_batch(batch)
    if sinks is not None:
        _check_sinks(sinks, q.shape[1])
    load_backend(cache.backend).LIMITS.check_queries(cache.backend, q.dtype, cache.dtype)
    options = AttentionOptions(
        scale=q.shape[-1] ** -0.5 if scale is None else scale,
        sliding_window=sliding_window,
        soft_cap=soft_cap,
        decode_only=decode_only,
        block_sizes=block_sizes or BlockSizes(),
        interpret=interpret,
    )
    return _attend(q, k, v, cache, batch, sinks, options)  # type: ignore[no-any-return]


# Jitted so that the layers of a model share one trace.
@functools.partial(jax.jit, static_argnames="options")
def _attend(
    q: jax.Array,
    k: jax.Array | None,
    v: jax.Array | None,
    cache: KVCache,
    batch: PagedBatch,
    sinks: jax.Array | None,
    options: AttentionOptions,
) -> tuple[jax.Array, KVCache]:
    if not options.interpret:
        q = require_platform(q, cache.backend)
    sinks = None if sinks is None else sinks.astype(jnp.float32)
    out, buffers = load_backend(cache.backend).attend(q, k, v, cache, batch, options, sinks=sinks)
    return out, dataclasses.replace(cache, buffers=buffers)


def _check_tokens(q: jax.Array, k: jax.Array | None, v: jax.Array | None, cache: KVCache) -> None:
    if q.ndim != 3 or 0 in q.shape or q.shape[1] % cache.num_kv_heads or q.shape[2] != cache.head_dim:
        raise ValueError(
            f"For this cache q must be [tokens, a multiple of {cache.num_kv_heads} heads, {cache.head_dim}] "
            f"and not empty, got {q.shape}."
        )
    if cache.value_dim is not None and v is not None:
        raise ValueError(f"v must be None: a latent cache's V is the first {cache.value_dim} columns of K.")
    if cache.value_dim is None and (k is None) != (v is None):
        raise ValueError(
            "Give both k and v, or None for both to read without writing. "
            "Only a latent cache, which is made with value_dim, takes k alone."
        )
    given, kv_shape = [x for x in (k, v) if x is not None], (q.shape[0], cache.num_kv_heads, cache.head_dim)
    if any(x.shape != kv_shape for x in given):
        shapes = " and ".join(str(x.shape) for x in given)
        raise ValueError(f"For this q and cache, k and v must be {kv_shape}, got {shapes}.")
    if any(x.dtype != q.dtype for x in given) or q.dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
        dtypes = ", ".join(str(x.dtype) for x in (q, *given))
        raise ValueError(f"q, k and v must all be float32, bfloat16 or float16, got {dtypes}.")


def _check_sinks(sinks: jax.Array, num_heads: int) -> None:
    actual = jax.typeof(sinks) if hasattr(sinks, "dtype") else type(sinks).__name__
    if (
        isinstance(actual, str)
        or actual.shape != (num_heads,)
        or not jnp.issubdtype(sinks.dtype, jnp.floating)
    ):
        raise ValueError(f"sinks must be an array of {num_heads} floats, one per query head, got {actual}.")


def _check_batch(batch: PagedBatch) -> None:
    table_shape = jnp.shape(batch.page_table)
    if len(table_shape) != 2 or 0 in table_shape:
        raise ValueError(f"batch.page_table must be [max_seqs, max_pages] and not empty, got {table_shape}.")
    shapes = (table_shape, (table_shape[0],), (table_shape[0] + 1,), ())
    for name, field, shape in zip(batch._fields, batch, shapes, strict=True):
        actual = type(field).__name__ if isinstance(field, list | tuple) else jax.typeof(field)
        if isinstance(actual, str) or (actual.shape, actual.dtype) != (shape, jnp.int32):
            raise ValueError(f"batch.{name} must be int32, an array of shape {shape}, got {actual}.")
