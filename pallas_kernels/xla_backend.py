"""Paged attention in plain XLA: the fast path on a CPU, and the portable choice elsewhere.

K and V are each [pages, kv_heads, page_size, head_dim]; an int8 cache adds their scales. Decodes loop over
a flat list of their live pages and prefills over tiles of queries. Both loops have dynamic trip counts, so
the work follows the live pages, whatever the size of the pool or of the page table.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pagejax.pallas_kernels.backends import Buffers
from pagejax.pallas_kernels.batch import PagedBatch, expand_counts, query_lens, token_slots
from pagejax.pallas_kernels.cache import KVCache
from pagejax.pallas_kernels.options import AttentionOptions
from pagejax.pallas_kernels.quantize import dequantize, quantize

HEAD_AXIS = 1

CPU_COMPILER_OPTIONS = {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    "xla_disable_hlo_passes": "small-while-loop-hoisting",
}

_MASKED = -1e30  # finite, so that a row with nothing visible yet gives no NaN
_barrier = lax.optimization_barrier

Softmax = tuple[jax.Array, jax.Array, jax.Array]  # running maximum, sum of weights, weighted sum of V


def pack(k: jax.Array, v: jax.Array, dtype: np.dtype) -> Buffers:
    return tuple(x.swapaxes(1, 2) for x in _encode(k, v, dtype))


def unpack(cache: KVCache) -> tuple[jax.Array, jax.Array]:
    return _decode_kv(tuple(x.swapaxes(1, 2) for x in cache.buffers))


def attend(
    q: jax.Array, k: jax.Array, v: jax.Array, cache: KVCache, batch: PagedBatch, options: AttentionOptions
) -> tuple[jax.Array, Buffers]:
    buffers = _write(k, v, cache, batch)
    queries = q.reshape(len(q), cache.num_kv_heads, -1, cache.head_dim).astype(jnp.float32) * options.scale
    out = _attend_decodes(queries, buffers, batch, options)
    if len(q) > 1 and not options.decode_only:
        out = _attend_prefills(queries, buffers, batch, options, out)
    return out.reshape(q.shape).astype(q.dtype), buffers


def _encode(k: jax.Array, v: jax.Array, dtype: np.dtype) -> Buffers:
    if dtype == np.int8:
        (k, k_scales), (v, v_scales) = quantize(k), quantize(v)
        return k, v, k_scales[..., None], v_scales[..., None]
    return k.astype(dtype), v.astype(dtype)


def _decode_kv(buffers: Buffers) -> tuple[jax.Array, jax.Array]:
    k, v, *scales = buffers
    if scales:
        return dequantize(k, scales[0][..., 0]), dequantize(v, scales[1][..., 0])
    return k, v


def _rows(x: jax.Array, index: jax.Array) -> jax.Array:
    return x.at[index].get(mode="clip", wrap_negative_indices=False)


def _read(buffers: Buffers, index: jax.Array) -> tuple[jax.Array, jax.Array]:
    k, v = _decode_kv(tuple(_rows(x.reshape(-1, *x.shape[2:]), index) for x in buffers))
    return k.astype(jnp.float32), v.astype(jnp.float32)


def _write(k: jax.Array, v: jax.Array, cache: KVCache, batch: PagedBatch) -> Buffers:
    pages, offsets = token_slots(batch, len(k), cache.num_pages, cache.page_size)
    heads = jnp.arange(cache.num_kv_heads)
    rows = (pages[:, None] * cache.num_kv_heads + heads) * cache.page_size + offsets[:, None]
    return tuple(
        old.reshape(-1, old.shape[-1]).at[rows].set(new, mode="drop").reshape(old.shape)
        for old, new in zip(cache.buffers, _encode(k, v, cache.dtype), strict=True)
    )


def _is_visible(key: jax.Array, query: jax.Array, options: AttentionOptions) -> jax.Array:
    if options.sliding_window is None:
        return key <= query
    return (key <= query) & (key > query - options.sliding_window)


def _first_visible(query: jax.Array, options: AttentionOptions) -> jax.Array:
    if options.sliding_window is None:
        return jnp.zeros_like(query)
    return jnp.maximum(query - options.sliding_window + 1, 0)


def _cap(scores: jax.Array, options: AttentionOptions) -> jax.Array:
    return scores if options.soft_cap is None else options.soft_cap * jnp.tanh(scores / options.soft_cap)


def _attend_decodes(
    q: jax.Array, buffers: Buffers, batch: PagedBatch, options: AttentionOptions
) -> jax.Array:
    num_tokens, kv_heads, group, head_dim = q.shape
    page_size = buffers[0].shape[2]
    lanes = min(num_tokens, len(batch.kv_lens))
    width = max(1, (options.block_sizes.decode_kv or min(max(64 * lanes, 256), 1024)) // page_size)
    seqs, _, num_decodes = expand_counts((query_lens(batch) == 1).astype(jnp.int32), lanes)
    is_live = jnp.arange(lanes) < num_decodes
    tokens = jnp.where(is_live, batch.query_starts[seqs], num_tokens)
    positions = batch.kv_lens[seqs] - 1
    first_pages = _first_visible(positions, options) // page_size
    counts = jnp.where(is_live, positions // page_size + 1 - first_pages, 0)
    ends = jnp.cumsum(counts)
    queries = _rows(q, tokens)

    def step(i: jax.Array, state: Softmax) -> Softmax:
        top, total, acc = state
        items = i * width + jnp.arange(width)
        lane = (items[:, None] >= ends).sum(-1)
        column = _rows(first_pages - ends + counts, lane) + items
        page = batch.page_table[_rows(seqs, lane), column]
        keys = column[:, None] * page_size + jnp.arange(page_size)
        visible = _is_visible(keys, _rows(positions, lane)[:, None], options)
        k, v = _read(buffers, page[:, None] * kv_heads + jnp.arange(kv_heads))
        s = jnp.einsum("whgd,whsd->whgs", _rows(queries, lane), k, precision="highest")
        s = jnp.where(visible[:, None, None], _cap(s, options), _MASKED)
        new_top = top.at[lane].max(s.max(-1), mode="drop")
        p = _barrier(jnp.exp(_barrier((s - _rows(new_top, lane)[..., None]).ravel()))).reshape(s.shape)
        decay = jnp.exp(top - new_top)
        o = jnp.einsum("whgs,whsd->whgd", p, jnp.where(visible[:, None, :, None], v, 0), precision="highest")
        total = (total * decay).at[lane].add(p.sum(-1), mode="drop")
        return new_top, total, (acc * decay[..., None]).at[lane].add(o, mode="drop")

    zeros = jnp.zeros_like(queries[..., 0])
    _, total, acc = lax.fori_loop(
        0, -(-ends[-1] // width), step, (zeros + _MASKED, zeros, jnp.zeros_like(queries))
    )
    return jnp.zeros_like(q).at[tokens].set(acc / total[..., None], mode="drop")


def _attend_prefills(
    q: jax.Array, buffers: Buffers, batch: PagedBatch, options: AttentionOptions, out: jax.Array
) -> jax.Array:
    num_tokens, kv_heads, group, head_dim = q.shape
    page_size = buffers[0].shape[2]
    tile = min(options.block_sizes.prefill_q or 64, num_tokens)
    block_pages = max(1, (options.block_sizes.prefill_kv or 128) // page_size)
    block = block_pages * page_size
    lens = query_lens(batch)
    max_tiles = num_tokens // tile + min(len(lens), num_tokens // 2)
    seqs, indices, num_tiles = expand_counts(jnp.where(lens > 1, -(-lens // tile), 0), max_tiles)
    skipped = indices * tile
    tiles = jnp.stack(
        [
            seqs,
            batch.query_starts[seqs] + skipped,
            (batch.kv_lens - lens)[seqs] + skipped,
            jnp.minimum(lens[seqs] - skipped, tile),
        ],
        1,
    )
    offsets = jnp.arange(tile)

    def attend_tile(i: jax.Array, out: jax.Array) -> jax.Array:
        seq, start, position, count = tiles[i]
        queries = _rows(q, start + offsets).swapaxes(0, 1).reshape(kv_heads, tile * group, head_dim)
        positions = position + jnp.arange(tile * group)[:, None] // group

        def step(j: jax.Array, state: Softmax) -> Softmax:
            top, total, acc = state
            pages = batch.page_table[seq, j * block_pages + jnp.arange(block_pages)]
            k, v = (
                x.reshape(kv_heads, block, head_dim)
                for x in _read(buffers, pages * kv_heads + jnp.arange(kv_heads)[:, None])
            )
            keys = j * block + jnp.arange(block)
            s = jnp.einsum("hqd,hsd->hqs", queries, k, precision="highest")
            s = jnp.where(_is_visible(keys, positions, options), _cap(s, options), -jnp.inf)
            new_top = jnp.maximum(top, s.max(-1, keepdims=True))
            p, decay = jnp.exp(s - new_top), jnp.exp(top - new_top)
            v = jnp.where(keys[:, None] < position + count, v, 0)
            o = jnp.einsum("hqs,hsd->hqd", p, v, precision="highest")
            return new_top, total * decay + p.sum(-1, keepdims=True), acc * decay + o

        zeros = jnp.zeros_like(queries[..., :1])
        first, end = _first_visible(position, options) // block, -(-(position + count) // block)
        _, total, acc = lax.fori_loop(first, end, step, (zeros + _MASKED, zeros, jnp.zeros_like(queries)))
        result = (acc / total).reshape(kv_heads, tile, group, head_dim).swapaxes(0, 1)
        return out.at[jnp.where(offsets < count, start + offsets, num_tokens)].set(result, mode="drop")

    return lax.fori_loop(0, num_tiles, attend_tile, out)
