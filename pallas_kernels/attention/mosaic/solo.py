"""The attention kernel of one warpgroup, which fetches its own pages through a ring.

It serves heads up to 256 wide where `paired.py` does not: decodes, 8-bit caches, and all cards but Hopper.
Two programs share a core where they fit, so one's softmax overlaps the other's products.
Beyond the ring's order:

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

from pagejax.pallas_kernels.attention.mosaic.blocks import (
    Softmax,
    finish,
    first_softmax,
    mend,
    scales,
    weigh,
    widen,
)
from pagejax.pallas_kernels.attention.mosaic.tuning import Shape, Tiling
from pagejax.pallas_kernels.attention.mosaic.work import SCALE_RUN, Slab, Work
from pagejax.pallas_kernels.mosaic import ring
from pagejax.pallas_kernels.mosaic.machine import (
    ROWS,
    Machine,
    Product,
    Ref,
    plgpu,
    store,
    zeros,
)
from pagejax.pallas_kernels.mosaic.rows import load_rows, staging_buffer


def scratch(machine: Machine, tiling: Tiling, shape: Shape, dtype: np.dtype, piece: int) -> dict[str, Any]:
    block, widths = tiling.kv_tokens, (shape.key_dim, shape.value_dim)
    slots = [machine.operand_buffer((tiling.stages, block, width), shape.stored_dtype) for width in widths]
    wide = [machine.operand_buffer((block, width), dtype) for width in widths if shape.has_scales]
    # `cp.async` cannot copy so little, so before Hopper the scales are read from the cache itself.
    scale_slots = [plgpu.SMEM((tiling.stages, block // SCALE_RUN, 2 * SCALE_RUN), jnp.float32)]
    scale_slots = scale_slots if shape.has_scales and machine.has_tma else []
    return {
        "queries": machine.operand_buffer((ROWS, shape.key_dim), dtype),
        "shared": plgpu.RefUnion((slots, wide), staging_buffer((ROWS, shape.value_dim), dtype)),
        "scale_slots": scale_slots,
        "log_staging": plgpu.SMEM((ROWS,), jnp.float32),
        "landed": ring.barriers(machine, tiling.stages, (2 + len(scale_slots)) * block // piece),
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
            for buffer in scale_slots:
                count = work.piece // SCALE_RUN
                source = work.cache[2].at[pl.ds(lax.div(row, SCALE_RUN), count)]
                pairs.append((source, buffer.at[slot, pl.ds(rows.start // SCALE_RUN, count)]))
        return pairs

    def attend(slab: Slab, first: jax.Array, step: jax.Array, slot: jax.Array, softmax: Softmax) -> Softmax:
        start = (first + step) * size
        keys, values = _prepare(work, slab, start, [buffer.at[slot] for buffer in slots], wide)
        factors = scales(work, slab, start, [x.at[slot] for x in scale_slots]) if wide else None
        [scores] = machine.multiply(Product(zeros(ROWS, size), queries, keys, transposed=True))
        weights, softmax = weigh(work, slab, start, scores, softmax, factors)
        [out] = machine.multiply(Product(softmax.out, weights.astype(queries.dtype), values))
        return softmax._replace(out=out)

    def serve(turn: jax.Array, _: None) -> None:
        slab = work.slab(turn)
        first, count = work.blocks(slab.tile)
        queries[...] = work.load_queries(slab)  # the ring's first fence commits them
        fetch, use = functools.partial(copies, slab, first), functools.partial(attend, slab, first)
        softmax = first_softmax(work, slab, work.out.shape[2])
        softmax = ring.run(machine, landed, work.tiling.stages, count, fetch, use, softmax)
        work.store(slab, *finish(work, softmax), staging, log_staging)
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
            widen(work, narrow, block)
        commit()
    if work.new:

        @pl.when(tile.first_position < start + size)
        def _() -> None:
            for block, new in zip(blocks, work.new, strict=False):
                new_row = new.at[tile.first_token, slab.kv_head]
                mend(work, block, tile.kv_start - start, tile.first_position - start, new_row)
            commit()

    elif not wide:  # no 8-bit value is a NaN

        @pl.when((tile.kv_end < start + size) & (lax.rem(tile.kv_end, work.piece) != 0))
        def _() -> None:
            mend(work, blocks[1], tile.kv_start - start, tile.kv_end - start)
            commit()

    return blocks


def _write_new_token(work: Work, slab: Slab) -> None:
    row, source = work.cache_row(slab, slab.tile.first_position), (slab.tile.first_token, slab.kv_head)
    for buffer, new in zip(work.cache[:2], work.new, strict=False):
        store(buffer.at[row], load_rows(new.at[source]))
    for which, new in enumerate(work.new[2:]):
        work.cache[2][lax.div(row, SCALE_RUN), which * SCALE_RUN + lax.rem(row, SCALE_RUN)] = new[source]
