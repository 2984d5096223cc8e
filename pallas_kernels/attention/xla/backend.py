"""Paged attention in plain XLA: the fast path on a CPU, and the portable choice elsewhere.

Decodes loop over a flat list of their live pages, and prefills over tiles of queries. Both loops have dynamic
trip counts, so the work follows the live pages, whatever the size of the pool or of the page table.

K and V are each [pages, kv_heads * page_size, head_dim], and an 8-bit cache adds their scales, each
[pages, kv_heads * page_size]. Heads have no axis of their own: one of size 1 makes XLA copy the cache.
A latent cache has the buffers of K alone.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pagejax.pallas_kernels.attention.backends import Buffers, StoredKV
from pagejax.pallas_kernels.attention.batch import PagedBatch, query_lens, token_slots
from pagejax.pallas_kernels.attention.limits import Limits
from pagejax.pallas_kernels.attention.options import AttentionOptions, BlockSizes
from pagejax.pallas_kernels.attention.quantize import FP8, from_stored_form, stored_form
from pagejax.pallas_kernels.cpu import calls as cpu
from pagejax.pallas_kernels.cpu.xla_ops import (
    flat_exp,
    materialized,
    row_dot,
    row_max,
    row_sum,
    short_sum,
    take,
)
from pagejax.pallas_kernels.ragged import expand_counts

HEAD_AXIS = 1
LIMITS = Limits()

# For the outermost jit on a CPU. They change the speed alone, which is sane without them.
CPU_COMPILER_OPTIONS: dict[str, str | int] = {
    "xla_cpu_prefer_vector_width": 512,  # where the CPU has such vectors
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",  # and no other operation
    # The first would run a short loop on one thread. The second removes barriers before fusion sees them.
    "xla_disable_hlo_passes": "small-while-loop-hoisting,cse_barrier_expander",
}

_LOWEST = -1e30  # the first running maximum: finite, so that a row with nothing visible yet gives no NaN

_Softmax = tuple[jax.Array, jax.Array, jax.Array]  # running maximum, sum of weights, weighted sum of V


def pack(k: jax.Array, v: jax.Array | None, dtype: np.dtype) -> Buffers:
    if math.prod(k.shape[:3]) >= 2**30:
        raise ValueError(f"A cache of shape {k.shape} is too large to index with int32. Use fewer pages.")
    return tuple(x.swapaxes(1, 2).reshape(len(x), -1, *x.shape[3:]) for x in _to_stored(k, v, dtype))


def unpack(cache: StoredKV) -> tuple[jax.Array, jax.Array]:
    by_head = (x.reshape(len(x), -1, cache.page_size, *x.shape[2:]) for x in cache.buffers)
    return _from_stored(tuple(x.swapaxes(1, 2) for x in by_head), cache)


def attend(
    q: jax.Array,
    k: jax.Array | None,
    v: jax.Array | None,
    cache: StoredKV,
    batch: PagedBatch,
    options: AttentionOptions,
    *,
    sinks: jax.Array | None = None,
) -> tuple[jax.Array, Buffers]:
    # Or whatever made them, such as a rotary embedding, is computed again inside every gather.
    queries, k, v = jax.tree.map(materialized, (q.astype(jnp.float32) * options.scale, k, v))
    if k is not None:
        cache = _write(k, v, cache, batch)
    wants_loops = options.block_sizes != BlockSizes()  # block sizes are those of the loops
    widths = cache.head_dim, cache.value_dim or cache.head_dim
    if jax.default_backend() == "cpu" and not wants_loops and cpu.serves_attention(*widths):
        out = _attend_in_kernel(queries, cache, batch, sinks, options)
    else:
        out = _attend_in_loops(queries, cache, batch, sinks, options)
    return out.astype(q.dtype), cache.buffers


@functools.partial(jax.custom_jvp, nondiff_argnums=(4,))
def _attend_in_kernel(
    q: jax.Array, cache: StoredKV, batch: PagedBatch, sinks: jax.Array | None, options: AttentionOptions
) -> jax.Array:
    def in_kernel(q: jax.Array, cache: StoredKV, batch: PagedBatch, sinks: jax.Array | None) -> jax.Array:
        return cpu.attention(
            q,
            batch,
            cache.buffers,
            sinks,
            page_size=cache.page_size,
            value_dim=cache.value_dim,
            is_fp8=cache.dtype == FP8,
            sliding_window=options.sliding_window,
            soft_cap=options.soft_cap,
        )

    in_loops = functools.partial(_attend_in_loops, options=options)
    # A CPU host may be compiling for another device.
    out: jax.Array = lax.platform_dependent(q, cache, batch, sinks, cpu=in_kernel, default=in_loops)
    return out


_attend_in_kernel.defjvp(
    lambda options, *values: jax.jvp(functools.partial(_attend_in_loops, options=options), *values)
)


def _attend_in_loops(
    q: jax.Array, cache: StoredKV, batch: PagedBatch, sinks: jax.Array | None, options: AttentionOptions
) -> jax.Array:
    tiles = functools.partial(_attend_tiles, q, cache, batch, sinks, options)
    if cache.value_dim is None:
        out = _attend_decodes(q, cache, batch, sinks, options)
    else:  # all heads read the same keys, so that even one token makes a matrix product
        out = tiles(jnp.zeros_like(q[..., : cache.value_dim]), decodes=True)
    return out if len(q) == 1 or options.decode_only else tiles(out, decodes=False)


def _to_stored(k: jax.Array, v: jax.Array | None, dtype: np.dtype) -> Buffers:
    # Kept as bits: on a CPU, a scatter into bfloat16 converts the whole cache to float32 and back.
    return tuple(x.view(jnp.uint16) if dtype == jnp.bfloat16 else x for x in stored_form(k, v, dtype))


def _from_stored(buffers: Buffers, cache: StoredKV) -> tuple[jax.Array, jax.Array]:
    stored = tuple(x.view(cache.dtype) if cache.dtype == jnp.bfloat16 else x for x in buffers)
    return from_stored_form(stored, cache.dtype, cache.value_dim)


def _write(k: jax.Array, v: jax.Array | None, cache: StoredKV, batch: PagedBatch) -> StoredKV:
    pages, offsets = token_slots(batch, len(k), cache.num_pages, cache.page_size)
    heads = pages[:, None] * cache.num_kv_heads + jnp.arange(cache.num_kv_heads)
    rows = heads * cache.page_size + offsets[:, None]
    if rows.size == 1:  # XLA turns a scatter of one row into an update that copies the cache
        rows, k, v = jax.tree.map(lambda x: x.repeat(2, axis=0), (rows, k, v))
    buffers = tuple(
        old.reshape(-1, *old.shape[2:]).at[rows].set(new, mode="drop").reshape(old.shape)
        for old, new in zip(cache.buffers, _to_stored(k, v, cache.dtype), strict=True)
    )
    return dataclasses.replace(cache, buffers=buffers)


def _read(cache: StoredKV, pages: jax.Array, heads: np.ndarray) -> tuple[jax.Array, jax.Array]:
    """K and V of each (page, head) in float32: [pairs, page_size, head_dim]. Junk pages are clamped."""
    pairs = materialized((pages * cache.num_kv_heads + heads).ravel())
    stored = tuple(take(x.reshape(-1, cache.page_size, *x.shape[2:]), pairs) for x in cache.buffers)
    k, v = _from_stored(stored, cache)
    return k.astype(jnp.float32), v.astype(jnp.float32)


def _attend_decodes(
    q: jax.Array, cache: StoredKV, batch: PagedBatch, sinks: jax.Array | None, options: AttentionOptions
) -> jax.Array:
    """Attends the sequences with one new token, each in a lane of its own. Other tokens get zeros."""
    num_tokens, num_heads, head_dim = q.shape
    page_size, num_lanes = cache.page_size, min(num_tokens, len(batch.kv_lens))
    pages_per_pass = max(1, (options.block_sizes.decode_kv or _default_sizes(num_lanes)[0]) // page_size)
    seqs, _, num_decodes = expand_counts((query_lens(batch) == 1).astype(jnp.int32), num_lanes)
    is_live = jnp.arange(num_lanes) < num_decodes
    tokens = jnp.where(is_live, batch.query_starts[seqs], num_tokens)
    positions = batch.kv_lens[seqs] - 1
    end_columns = positions // page_size + 1
    ends = jnp.cumsum(jnp.where(is_live, end_columns - _first_visible(positions, options) // page_size, 0))
    queries = take(q, tokens)
    # One gather index per query head gives the gather the product's shape, so it fuses into the sum.
    kv_heads = np.arange(num_heads) // (num_heads // cache.num_kv_heads)

    def attend_pages(i: jax.Array, state: _Softmax) -> _Softmax:
        top, total, acc = state
        items = i * pages_per_pass + jnp.arange(pages_per_pass)
        lanes = (items[:, None] >= ends).sum(-1)  # past the end of the list: out of range, and so dropped
        columns = items + take(end_columns - ends, lanes)
        k, v = _read(cache, batch.page_table[take(seqs, lanes), columns][:, None], kv_heads)
        keys = columns[:, None, None] * page_size + jnp.arange(page_size)
        visible = _is_visible(keys, take(positions, lanes)[:, None, None], options)

        scores = materialized(row_dot(materialized(take(queries, lanes)).reshape(-1, 1, head_dim), k))
        scores = scores.reshape(-1, num_heads, page_size)
        scores = jnp.where(visible, _soft_capped(scores, options), -jnp.inf)
        new_top = top.at[lanes].max(row_max(scores), mode="drop")
        weights, decay = flat_exp(scores - take(new_top, lanes)[..., None]), jnp.exp(top - new_top)
        each = weights.reshape(-1, page_size, 1)
        values = short_sum(jnp.where(each == 0, 0, each * v), 1)  # an unused slot may hold NaN
        total = (total * decay).at[lanes].add(short_sum(weights, 2), mode="drop")
        acc = (acc * decay[..., None]).at[lanes].add(values.reshape(-1, num_heads, head_dim), mode="drop")
        return new_top, total, acc

    start = _first_softmax(queries, sinks)
    _, total, acc = lax.fori_loop(0, -(-ends[-1] // pages_per_pass), attend_pages, start)
    return jnp.zeros_like(q).at[tokens].set(acc / total[..., None], mode="drop")


def _attend_tiles(
    q: jax.Array,
    cache: StoredKV,
    batch: PagedBatch,
    sinks: jax.Array | None,
    options: AttentionOptions,
    out: jax.Array,
    *,
    decodes: bool,
) -> jax.Array:
    """Fills in `out` for the decodes, or else for the prefills, one tile of queries at a time."""
    num_tokens, num_heads, head_dim = q.shape
    value_dim, sizes = out.shape[2], options.block_sizes
    num_kv_heads, group = cache.num_kv_heads, num_heads // cache.num_kv_heads
    _, default_q, default_kv = _default_sizes(num_tokens)
    tile = 1 if decodes else min(sizes.prefill_q or default_q, num_tokens)
    pages_per_block = max(
        1, ((sizes.decode_kv if decodes else sizes.prefill_kv) or default_kv) // cache.page_size
    )
    block = pages_per_block * cache.page_size
    kv_heads, heads = np.arange(num_kv_heads)[:, None], np.arange(num_heads).reshape(num_kv_heads, 1, group)
    lens = query_lens(batch)
    max_tiles = num_tokens // tile + min(len(lens), num_tokens // 2)
    is_served = lens == 1 if decodes else lens > 1
    seqs, indices, num_tiles = expand_counts(jnp.where(is_served, -(-lens // tile), 0), max_tiles)
    left = lens[seqs] - indices * tile
    tiles = jnp.stack([seqs, batch.query_starts[seqs + 1] - left, batch.kv_lens[seqs] - left, left], axis=1)

    def attend_tile(i: jax.Array, out: jax.Array) -> jax.Array:
        seq, first_token, first_position, num_left = tiles[i]
        tokens = jnp.where(jnp.arange(tile) < num_left, first_token + jnp.arange(tile), num_tokens)
        end = first_position + jnp.minimum(num_left, tile)
        rows = materialized(tokens[:, None] * num_heads + heads).reshape(num_kv_heads, tile * group)
        queries = take(q.reshape(-1, head_dim), rows)
        positions = first_position + jnp.arange(tile * group)[:, None] // group
        first_key = _first_visible(first_position, options)

        def attend_block(j: jax.Array, state: _Softmax) -> _Softmax:
            top, total, acc = state
            pages = batch.page_table[seq, j * pages_per_block + jnp.arange(pages_per_block)]
            k, v = (x.reshape(num_kv_heads, block, -1) for x in _read(cache, pages, kv_heads))
            keys = j * block + jnp.arange(block)
            scores = jnp.einsum("hqd,hkd->hqk", queries, k, precision="highest")
            scores = jnp.where(_is_visible(keys, positions, options), _soft_capped(scores, options), -jnp.inf)
            new_top = jnp.maximum(top, row_max(scores))
            weights, decay = jnp.exp(scores - new_top[..., None]), jnp.exp(top - new_top)
            # An unused slot may hold NaN, and so may a page behind the window.
            v = jnp.where(((first_key <= keys) & (keys < end))[:, None], v, 0)
            values = jnp.einsum("hqk,hkd->hqd", weights, v, precision="highest")
            return new_top, total * decay + row_sum(weights), acc * decay[..., None] + values

        start = _first_softmax(queries[..., :value_dim], None if sinks is None else sinks[rows % num_heads])
        _, total, acc = lax.fori_loop(first_key // block, -(-end // block), attend_block, start)
        return out.at[rows].set(acc / total[..., None], mode="drop")

    return jnp.reshape(lax.fori_loop(0, num_tiles, attend_tile, out.reshape(-1, value_dim)), out.shape)


def _first_softmax(like: jax.Array, sinks: jax.Array | None) -> _Softmax:
    """For an output shaped like this. A sink is a first key, with that score and a value of zero."""
    zeros = jnp.zeros_like(like[..., 0])
    if sinks is None:
        return zeros + _LOWEST, zeros, jnp.zeros_like(like)
    return zeros + jnp.maximum(sinks, _LOWEST), zeros + 1, jnp.zeros_like(like)


def _default_sizes(num_decodes: int) -> tuple[int, int, int]:
    """The fields of `BlockSizes`: small on a CPU for its caches, large elsewhere, where each pass is dear."""
    if jax.default_backend() == "cpu":
        return min(max(64 * num_decodes, 256), 1024), 64, 128
    return min(2048 * num_decodes, 16384), 256, 1024


def _is_visible(keys: jax.Array, positions: jax.Array, options: AttentionOptions) -> jax.Array:
    is_past = keys <= positions
    return (
        is_past if options.sliding_window is None else is_past & (keys > positions - options.sliding_window)
    )


def _first_visible(positions: jax.Array, options: AttentionOptions) -> jax.Array:
    window = options.sliding_window
    return jnp.zeros_like(positions) if window is None else jnp.maximum(positions - window + 1, 0)


def _soft_capped(scores: jax.Array, options: AttentionOptions) -> jax.Array:
    return scores if options.soft_cap is None else options.soft_cap * jnp.tanh(scores / options.soft_cap)
