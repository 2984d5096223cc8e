"""The TPU backend: the cache's layout, and the call of the Pallas kernel in `kernel.py`.

The values are [pages, strips, strip, kv_heads * width], where a strip is 16 tokens of a page (or all of a
smaller page). So a page of all heads is one contiguous DMA, a head of a strip is whole vector registers, and
no number of heads needs padding. A head's `width` is a multiple of 128 lanes with K at its start and V at its
end: heads of 64 or fewer share one register. A latent's width holds K alone.

An 8-bit cache adds float32 scales, [pages, strips, 1, lanes], with the lanes ordered (head, K or V, token).
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pagejax.pallas_kernels.attention.backends import Buffers, StoredKV
from pagejax.pallas_kernels.attention.batch import PagedBatch, query_lens
from pagejax.pallas_kernels.attention.limits import Limits
from pagejax.pallas_kernels.attention.options import AttentionOptions
from pagejax.pallas_kernels.attention.quantize import dequantize, has_scales, stored_form
from pagejax.pallas_kernels.attention.tpu.blocks import BlockMover, Ref
from pagejax.pallas_kernels.attention.tpu.kernel import Segments, Softmax, TileKernel
from pagejax.pallas_kernels.attention.tpu.tiling import (
    LANES,
    NUM_SLOTS,
    SUBLANES,
    Tiling,
    choose_tiling,
    round_up,
)
from pagejax.pallas_kernels.ragged import expand_counts

HEAD_AXIS = 3
LIMITS = Limits(floats=("bfloat16", "float32"), min_page_size=8)  # the rows of one tile of TPU memory

MAX_PAGE_TABLE_ENTRIES = 3 << 16
"""The largest `max_seqs * max_pages`: three quarters of the chip's 1 MiB of scalar memory."""


def pack(k: jax.Array, v: jax.Array | None, dtype: np.dtype) -> Buffers:
    num_pages, page_size = k.shape[:2]
    strip = min(page_size, SUBLANES)
    shape = (num_pages, page_size // strip, strip, *k.shape[2:])
    values, scales = _token_rows(k, v, shape[:3], dtype)
    if scales is None:
        return (values,)
    return values, _pad_lanes(scales.swapaxes(2, 3).reshape(*shape[:2], 1, -1))


def unpack(cache: StoredKV) -> tuple[jax.Array, jax.Array]:
    num_pages, num_strips, strip, _ = cache.buffers[0].shape
    shape = (num_pages, cache.page_size, cache.num_kv_heads)
    heads = cache.buffers[0].reshape(*shape, -1)
    k, v = heads[..., : cache.head_dim], heads[..., _value_lanes(cache)]
    if not has_scales(cache.dtype):
        return k, v
    scales = cache.buffers[1][..., : 2 * cache.num_kv_heads * strip].reshape(num_pages, num_strips, -1, strip)
    scales = scales.swapaxes(2, 3).reshape(*shape, 2)
    return dequantize(k, scales[..., 0], cache.dtype), dequantize(v, scales[..., 1], cache.dtype)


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
    """The write is fused, so a page that one sequence writes in a call must not be read by another in it."""
    _check_page_table(batch, cache.page_size)
    num_tokens, q_heads, head_dim = q.shape
    max_context = batch.page_table.shape[1] * cache.page_size
    if (options.sliding_window or 0) >= max_context:  # hides nothing, and could overflow the mask's int32
        options = dataclasses.replace(options, sliding_window=None)
    tiling = choose_tiling(q, cache, max_context, sinks is not None, options)
    padding = ((0, -num_tokens % tiling.tokens), (0, 0), (0, 0))
    q, k, v = jax.tree.map(lambda x: jnp.pad(x, padding), (q, k, v))

    # The query heads of a KV head become the rows of one matrix. q's zero padding cancels the lanes past K.
    grouped = q.reshape(len(q), cache.num_kv_heads, -1, head_dim).swapaxes(0, 1)
    rows = _pad_lanes(grouped.reshape(cache.num_kv_heads, -1, head_dim))
    if sinks is not None:
        sinks = jnp.tile(sinks.reshape(cache.num_kv_heads, -1, 1), (1, tiling.tokens, LANES))
    new: Buffers = ()
    if k is not None:
        strip = cache.buffers[0].shape[2]
        values, scales = _token_rows(k, v, (len(k) // strip, strip), cache.dtype)
        new = (values,) if scales is None else (values, _pad_lanes(jnp.repeat(scales, strip, axis=-1)))

    out, buffers = _call_kernel(rows, sinks, new, cache, batch, tiling, len(q), options)
    out = out[..., _value_lanes(cache)].reshape(*grouped.shape[:3], -1).swapaxes(0, 1)
    return out.reshape(len(q), q_heads, -1)[:num_tokens], buffers or cache.buffers


def _value_lanes(cache: StoredKV) -> slice:
    """Where V lies in a head of the cache, and the result in a row of the kernel's output."""
    return slice(cache.value_dim) if cache.value_dim else slice(-cache.head_dim, None)


def _call_kernel(
    q: jax.Array,  # [kv_heads, tokens * group, lanes]
    sinks: jax.Array | None,  # [kv_heads, the rows of a tile, 128]
    new: Buffers,  # [strips, strip, lanes]; none in a call that only reads, which returns no buffers
    cache: StoredKV,
    batch: PagedBatch,
    tiling: Tiling,
    num_tokens: int,
    options: AttentionOptions,
) -> tuple[jax.Array, Buffers]:
    strip, num_tiles = cache.buffers[0].shape[2], num_tokens // tiling.tokens
    heads, rows, lanes = q.shape[0], q.shape[1] // num_tiles, q.shape[2]
    out_lanes, updated = round_up(cache.value_dim or lanes, LANES), cache.buffers if new else ()

    def kernel(page_table: Ref, segments: Segments, *refs: Any) -> None:
        q, sinks, new, only_read, out, buffers, softmax, scales, slots, fetched, written, num_writes = refs
        mover = BlockMover(
            page_table=page_table,
            max_pages=batch.page_table.shape[1],
            cache=buffers or only_read,
            form=cache.dtype,
            new=new,
            slots=slots,
            fetched=fetched,
            written=written,
            num_writes=num_writes,
        )
        TileKernel(
            q=q,
            sinks=sinks,
            out=out,
            segments=segments,
            softmax=softmax,
            scales=scales,
            mover=mover,
            tiling=tiling,
            options=options,
        ).run()

    q_spec, out_spec = (
        pl.BlockSpec((heads, rows, width), lambda tile, *_: (0, tile, 0)) for width in (lanes, out_lanes)
    )
    sinks_spec = None if sinks is None else pl.BlockSpec(sinks.shape, lambda *_: (0, 0, 0))
    new_specs = tuple(
        pl.BlockSpec((len(x) // num_tiles, *x.shape[1:]), lambda tile, *_: (tile, 0, 0)) for x in new
    )
    cache_specs = tuple(pl.BlockSpec(memory_space=pl.ANY) for _ in cache.buffers)
    scratch = (
        Softmax(*(pltpu.VMEM((heads, rows, width), jnp.float32) for width in (LANES, LANES, out_lanes))),
        pltpu.VMEM((2, heads, 1, tiling.max_kv), jnp.float32) if has_scales(cache.dtype) else None,
        tuple(pltpu.VMEM((NUM_SLOTS, tiling.max_kv // strip, *x.shape[2:]), x.dtype) for x in cache.buffers),
        pltpu.SemaphoreType.DMA((NUM_SLOTS,)),
        pltpu.SemaphoreType.DMA((NUM_SLOTS,)),
        pltpu.SMEM((NUM_SLOTS,), jnp.int32),
    )
    inputs = (batch.page_table.reshape(-1), _segments(batch, num_tiles, tiling.tokens), q, sinks, new)
    first_buffer = len(jax.tree.leaves(inputs))
    # Left free, XLA moves a cache that is small enough into VMEM and back, whole, at every call.
    in_hbm = jax.ShapeDtypeStruct if options.interpret else pltpu.HBM
    return pl.pallas_call(  # type: ignore[no-any-return]
        kernel,
        out_shape=(
            jax.ShapeDtypeStruct((*q.shape[:2], out_lanes), q.dtype),
            tuple(in_hbm(x.shape, x.dtype) for x in updated),
        ),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(num_tiles,),
            in_specs=(q_spec, sinks_spec, new_specs, cache_specs),
            out_specs=(out_spec, cache_specs[: len(updated)]),
            scratch_shapes=scratch,
        ),
        input_output_aliases={first_buffer + i: 1 + i for i in range(len(updated))},
        # The mover clamps page ids, the only indices that a caller can get wrong.
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("arbitrary",),
            vmem_limit_bytes=tiling.vmem_limit_bytes,
            disable_bounds_checks=True,
        ),
        cost_estimate=_cost_estimate(q, new, cache, batch, num_tokens, options),
        interpret=options.interpret,
        name="paged_attention",
    )(*inputs, cache.buffers)


def _segments(batch: PagedBatch, num_tiles: int, tile_size: int) -> Segments:
    """Cuts the sequences at the tiles' edges. One with no new token gets no segment."""
    lens, starts = query_lens(batch), batch.query_starts[:-1]
    first_tiles = starts // tile_size
    counts = jnp.where(lens > 0, (starts + lens - 1) // tile_size - first_tiles + 1, 0)
    # The kernel looks one segment ahead, so there is always an entry past the live ones.
    seqs, indices, total = expand_counts(counts, len(lens) + num_tiles)
    tiles = jnp.where(jnp.arange(len(seqs)) < total, first_tiles[seqs] + indices, num_tiles)
    start = starts[seqs] - tiles * tile_size
    end = start + lens[seqs]
    return Segments(
        tile_starts=jnp.searchsorted(tiles, jnp.arange(num_tiles + 1), method="compare_all"),
        seq=seqs,
        start=jnp.maximum(start, 0),
        end=jnp.minimum(end, tile_size),
        origin=batch.kv_lens[seqs] - end,
    )


def _cost_estimate(
    q: jax.Array, new: Buffers, cache: StoredKV, batch: PagedBatch, num_tokens: int, options: AttentionOptions
) -> pl.CostEstimate:
    """For XLA's scheduler, which cannot know the lengths: sequences that share the whole cache evenly."""
    max_seqs, max_pages = batch.page_table.shape
    num_seqs = min(max_seqs, num_tokens)
    context = min(max_pages, pl.cdiv(cache.num_pages, num_seqs)) * cache.page_size
    context = min(context, options.sliding_window or context)
    token_bytes = sum(x.size * x.dtype.itemsize for x in cache.buffers) // (cache.num_pages * cache.page_size)
    num_scores = q.shape[0] * q.shape[1] * context
    return pl.CostEstimate(
        flops=2 * num_scores * (cache.head_dim + (cache.value_dim or cache.head_dim)),
        transcendentals=num_scores * (1 if options.soft_cap is None else 2),
        bytes_accessed=num_seqs * context * token_bytes
        + 2 * sum(x.size * x.dtype.itemsize for x in (q, *new)),
    )


def _token_rows(
    k: jax.Array, v: jax.Array | None, tokens: tuple[int, ...], dtype: np.dtype
) -> tuple[jax.Array, jax.Array | None]:
    """K and V as values [*tokens, kv_heads * width], and any scales [*tokens, kv_heads * 2]."""
    stored, count = stored_form(k, v, dtype), 1 if v is None else 2
    values, scales = stored[:count], stored[count:]
    gap = jnp.zeros((*k.shape[:-1], -count * k.shape[-1] % LANES), values[0].dtype)
    rows = jnp.concatenate([values[0], gap, *values[1:]], axis=-1).reshape(*tokens, -1)
    return rows, jnp.stack([scales[0], scales[-1]], axis=-1).reshape(*tokens, -1) if scales else None


def _pad_lanes(x: jax.Array) -> jax.Array:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, round_up(x.shape[-1], LANES) - x.shape[-1])])


def _check_page_table(batch: PagedBatch, page_size: int) -> None:
    max_seqs, max_pages = batch.page_table.shape
    if max_seqs * max_pages > MAX_PAGE_TABLE_ENTRIES:
        raise ValueError(
            f"A page table of {max_seqs} sequences by {max_pages} pages does not fit a TPU's scalar memory, "
            f"which takes {MAX_PAGE_TABLE_ENTRIES} entries. Raise page_size from {page_size}, or lower "
            "max_num_seqs or max_model_len."
        )
