"""The attention kernel of one warpgroup, which fetches its own pages through a ring.

It serves all that `paired.py` does not: decodes, int8 caches, the widest heads, and all cards but Hopper. Two
programs share a core where they fit, so one's softmax overlaps the other's products. Beyond the ring's order:

- Plain stores to shared memory (the queries, a widened or mended block) are committed before `wgmma` reads.
- The result is staged in the ring's own memory. The ring has drained by then, and fences before it refills.
- A decode's new K and V are mended into the last block, so no copy has to see their store to the cache. That
  store follows the last copy, and only this item reads the slot.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pagejax.pallas_kernels.attention.mosaic.blocks import Softmax, empty_softmax, finish, mend, weigh, widen
from pagejax.pallas_kernels.attention.mosaic.tuning import Shape, Tiling
from pagejax.pallas_kernels.attention.mosaic.work import SCALE_RUN, Slab, Work
from pagejax.pallas_kernels.mosaic import ring
from pagejax.pallas_kernels.mosaic.machine import (
    PER_COLUMN,
    ROWS,
    Machine,
    Product,
    Ref,
    iota,
    load,
    plgpu,
    store,
    zeros,
)
from pagejax.pallas_kernels.mosaic.rows import load_rows, staging_buffer

_V_SCALE_GAIN = 64.0  # keeps probability * scale of an int8 cache clear of float16's underflow


def scratch(machine: Machine, tiling: Tiling, shape: Shape, dtype: np.dtype, piece: int) -> dict[str, Any]:
    block, widths, is_int8 = tiling.kv_tokens, (shape.key_dim, shape.value_dim), shape.cache_dtype == jnp.int8
    slots = [machine.operand_buffer((tiling.stages, block, width), shape.cache_dtype) for width in widths]
    wide = [machine.operand_buffer((block, width), dtype) for width in widths if is_int8]
    # `cp.async` cannot copy so little, so before Hopper the scales are read from the cache itself.
    scales = [plgpu.SMEM((tiling.stages, block // SCALE_RUN, 2 * SCALE_RUN), jnp.float32)]
    scales = scales if is_int8 and machine.has_tma else []
    return {
        "queries": machine.operand_buffer((ROWS, shape.key_dim), dtype),
        "shared": plgpu.RefUnion((slots, wide), staging_buffer((ROWS, shape.value_dim), dtype)),
        "scale_slots": scales,
        "log_staging": plgpu.SMEM((ROWS,), jnp.float32),
        "landed": ring.barriers(machine, tiling.stages, (2 + len(scales)) * block // piece),
    }


def kernel(
    work: Work, *, queries: Ref, shared: Any, scale_slots: Sequence[Ref], log_staging: Ref, landed: Ref
) -> None:
    (slots, wide), staging = shared
    machine, size = work.machine, work.tiling.kv_tokens

    def copies(slab: Slab, first: jax.Array, step: jax.Array, slot: jax.Array) -> ring.Copies:
        pairs = []
        for row, rows in work.pieces(slab, first + step):
            pairs += [(work.cache[i].at[pl.ds(row, work.piece)], slots[i].at[slot, rows]) for i in (0, 1)]
            for scales in scale_slots:
                count = work.piece // SCALE_RUN
                source = work.cache[2].at[pl.ds(lax.div(row, SCALE_RUN), count)]
                pairs.append((source, scales.at[slot, pl.ds(rows.start // SCALE_RUN, count)]))
        return pairs

    def attend(slab: Slab, first: jax.Array, step: jax.Array, slot: jax.Array, softmax: Softmax) -> Softmax:
        start = (first + step) * size
        keys, values = _prepare(work, slab, start, [buffer.at[slot] for buffer in slots], wide)
        if wide:
            key_scales, value_scales = _scales(work, slab, start, [x.at[slot] for x in scale_slots])
        [scores] = machine.multiply(Product(zeros(ROWS, size), queries, keys, transposed=True))
        weights, softmax = weigh(work, slab, start, scores * key_scales if wide else scores, softmax)
        weights = (weights * value_scales if wide else weights).astype(queries.dtype)
        [out] = machine.multiply(Product(softmax.out, weights, values))
        return softmax._replace(out=out)

    def serve(turn: jax.Array, _: None) -> None:
        slab = work.slab(turn)
        first, count = work.blocks(slab.tile)
        queries[...] = work.load_queries(slab)  # the ring's first fence commits them
        fetch, use = functools.partial(copies, slab, first), functools.partial(attend, slab, first)
        softmax = ring.run(
            machine, landed, work.tiling.stages, count, fetch, use, empty_softmax(work.out.shape[2])
        )
        work.store(slab, *finish(softmax, _V_SCALE_GAIN if wide else 1.0), staging, log_staging)
        if work.new:
            pl.when(slab.tile.first_position < slab.tile.kv_end)(lambda: _write_new_token(work, slab))

    lax.fori_loop(0, work.num_turns(), serve, None)


def _prepare(
    work: Work, slab: Slab, start: jax.Array, fetched: Sequence[Ref], wide: Sequence[Ref]
) -> Sequence[Ref]:
    """The block's K and V, ready to multiply."""
    tile, blocks, size = slab.tile, wide or fetched, work.tiling.kv_tokens

    def commit() -> None:
        if work.machine.has_wgmma:
            plgpu.commit_smem()

    if wide:
        for narrow, block in zip(fetched, wide, strict=True):
            widen(work.machine, narrow, block)
        commit()
    if work.new:

        @pl.when(tile.first_position < start + size)
        def _() -> None:
            for block, new in zip(blocks, work.new, strict=False):
                new_row = new.at[tile.first_token, slab.kv_head]
                mend(work.machine, block, tile.kv_start - start, tile.first_position - start, new_row)
            commit()

    elif not wide:  # no int8 is a NaN

        @pl.when((tile.kv_end < start + size) & (lax.rem(tile.kv_end, work.piece) != 0))
        def _() -> None:
            mend(work.machine, blocks[1], tile.kv_start - start, tile.kv_end - start)
            commit()

    return blocks


def _scales(work: Work, slab: Slab, start: jax.Array, fetched: Sequence[Ref]) -> list[jax.Array]:
    """Those of the block's keys and values, each spread over the rows of a block of scores."""
    tile, size = slab.tile, work.tiling.kv_tokens
    if fetched:
        runs = [fetched[0].at[i] for i in range(size // SCALE_RUN)]
    else:
        firsts = [lax.div(row, SCALE_RUN) for row, _ in work.pieces(slab, lax.div(start, size))]
        runs = [work.cache[2].at[first + i] for first in firsts for i in range(work.piece // SCALE_RUN)]
    positions, results = start + iota((size,), 0, PER_COLUMN), []
    for which, gain in enumerate((1.0, _V_SCALE_GAIN)):
        half = pl.ds(which * SCALE_RUN, SCALE_RUN)
        scales = jnp.concatenate([load(run.at[half], PER_COLUMN) for run in runs])
        if work.new:
            new = work.new[2 + which][tile.first_token, slab.kv_head]
            scales = jnp.where(positions == tile.first_position, new, scales)
        scales = jnp.where((positions >= tile.kv_start) & (positions < tile.kv_end), scales * gain, 0.0)
        results.append(lax.broadcast_in_dim(scales, (ROWS, size), (1,)))
    return results


def _write_new_token(work: Work, slab: Slab) -> None:
    row, source = work.cache_row(slab, slab.tile.first_position), (slab.tile.first_token, slab.kv_head)
    for buffer, new in zip(work.cache[:2], work.new, strict=False):
        store(buffer.at[row], load_rows(new.at[source]))
    for which, scales in enumerate(work.new[2:]):
        work.cache[2][lax.div(row, SCALE_RUN), which * SCALE_RUN + lax.rem(row, SCALE_RUN)] = scales[source]
