"""What a consumer does with one block of keys: mends it in shared memory, and folds it into the softmax."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pagejax.pallas_kernels.attention.mosaic.work import SCALE_RUN, Slab, Work
from pagejax.pallas_kernels.attention.plans import window_start
from pagejax.pallas_kernels.attention.quantize import FP8
from pagejax.pallas_kernels.attention.quantize import widen as widen_values
from pagejax.pallas_kernels.mosaic.machine import (
    PER_COLUMN,
    PER_ROW,
    ROWS,
    Ref,
    in_layout,
    iota,
    load,
    zeros,
)

_LOG2_E = math.log2(math.e)
_LOWEST = -1e30  # finite, so that a row that has seen no key yet makes no NaN
_V_SCALE_GAIN = 64.0  # keeps probability * scale of an 8-bit cache clear of float16's underflow
_PATCH = (32, 64)  # so much of a block passes through registers at once


class Softmax(NamedTuple):
    highest: jax.Array  # [rows], in powers of two
    total: jax.Array  # [rows]
    out: jax.Array  # [rows, value_dim]


def first_softmax(work: Work, slab: Slab, value_dim: int) -> Softmax:
    """A sink is a first key, with that score and no value, in the first split of a tile."""
    highest, total = (in_layout(jnp.full(ROWS, x, jnp.float32), PER_ROW) for x in (_LOWEST, 0))
    if work.sinks is not None:
        heads = iota((ROWS,), 0, PER_ROW) - slab.first_row
        for i in range(work.tiling.q_heads if work.tiling.is_decode else 1):
            sink = jnp.where(
                slab.is_first, jnp.maximum(work.sinks[slab.head + i] * _LOG2_E, _LOWEST), _LOWEST
            )
            highest = jnp.where(heads == i, sink, highest) if i else jnp.maximum(highest, sink)
        total += jnp.where(slab.is_first, 1.0, 0.0)
    return Softmax(highest, total, zeros(ROWS, value_dim))


def weigh(
    work: Work,
    slab: Slab,
    start: jax.Array,
    scores: jax.Array,
    softmax: Softmax,
    scales: Sequence[jax.Array] | None = None,  # of K and V, in an 8-bit cache
) -> tuple[jax.Array, Softmax]:
    """The weights of the keys from `start` on, and the softmax that lacks only their product with V."""
    options, tile = work.options, slab.tile
    if scales:
        scores *= scales[0]
    if options.soft_cap:  # the card's own tanh is good to 11 bits, and the cap multiplies its error
        scores = 1 - 2 / (jnp.exp2(scores * (2 * _LOG2_E * options.scale / options.soft_cap)) + 1)

    def hide_unseen() -> jax.Array:
        # Bits 1 and 2 of a column are the thread's, and the rest are constants. Taken apart like this, each
        # score is compared with a constant. Otherwise all columns stay in registers, and spill.
        columns = iota(scores.shape, 1)
        own = (tile.first_position - start) - (columns & 6)
        if not work.tiling.is_decode:
            own += iota(scores.shape, 0) - slab.first_row
        is_seen = (columns & ~6) <= own
        if options.sliding_window:
            is_seen &= (columns & ~6) > own - options.sliding_window
        return jnp.where(is_seen, scores, -jnp.inf)

    all_see_all = start + scores.shape[1] - 1 <= tile.first_position
    if options.sliding_window:
        all_see_all &= start >= window_start(tile.first_position + tile.num_tokens - 1, options)
    scores = lax.cond(all_see_all, lambda: scores, hide_unseen)
    factor = (options.soft_cap or options.scale) * _LOG2_E
    highest = jnp.maximum(softmax.highest, scores.max(1) * factor)
    weights = jnp.exp2(scores * factor - _along_rows(highest, scores))
    total = softmax.total * jnp.exp2(softmax.highest - highest) + weights.sum(1)
    after = Softmax(highest, total, rescaled(softmax.out, softmax.highest, highest))
    return weights * scales[1] if scales else weights, after


def rescaled(out: jax.Array, old_highest: jax.Array, highest: jax.Array) -> jax.Array:
    return out * _along_rows(jnp.exp2(old_highest - highest), out)


def finish(work: Work, softmax: Softmax) -> tuple[jax.Array, jax.Array]:
    """The output, and log2 of the softmax's sum."""
    gain = _V_SCALE_GAIN if work.shape.has_scales else 1.0
    total = jnp.where(softmax.total == 0, 1.0, softmax.total)  # a row may see none of a split's keys
    out = softmax.out * _along_rows((1 / gain) / total, softmax.out)
    return out, softmax.highest + jnp.log(total) * _LOG2_E


def _along_rows(per_row: jax.Array, like: jax.Array) -> jax.Array:
    return lax.broadcast_in_dim(per_row, like.shape, (0,))


def scales(work: Work, slab: Slab, start: jax.Array, fetched: Sequence[Ref] = ()) -> list[jax.Array]:
    """Those of the block's keys and values, each spread over the rows of a block of scores."""
    tile, size = slab.tile, work.tiling.kv_tokens
    if fetched:
        runs = [fetched[0].at[i] for i in range(size // SCALE_RUN)]
    else:
        firsts = [lax.div(row, SCALE_RUN) for row, _ in work.pieces(slab, lax.div(start, size))]
        runs = [work.cache[-1].at[first + i] for first in firsts for i in range(work.piece // SCALE_RUN)]
    positions, results = start + iota((size,), 0, PER_COLUMN), []
    for which, gain in enumerate((1.0, _V_SCALE_GAIN)):
        half = pl.ds(which * SCALE_RUN, SCALE_RUN)
        row = jnp.concatenate([load(run.at[half], PER_COLUMN) for run in runs])
        if work.new:
            new = work.new[2 + which][tile.first_token, slab.kv_head]
            row = jnp.where(positions == tile.first_position, new, row)
        row = jnp.where((positions >= tile.kv_start) & (positions < tile.kv_end), row * gain, 0.0)
        results.append(lax.broadcast_in_dim(row, (ROWS, size), (1,)))
    return results


def widen(work: Work, narrow: Ref, wide: Ref) -> None:
    """Converts a block of 8-bit values, which 16-bit floats hold exactly."""
    wide[...] = _as_floats(work, load(narrow, work.machine.patch_layout(wide, wide.shape)), wide.dtype)


def _as_floats(work: Work, stored: jax.Array, dtype: np.dtype) -> jax.Array:
    if work.shape.cache_dtype != FP8:
        return work.machine.convert(stored, dtype)
    if work.machine.has_tma and not work.machine.interpret:  # these cards make float16 of a pair at once
        values = lax.bitcast_convert_type(stored, FP8)
        return (values if dtype == jnp.float16 else values.astype(jnp.float32)).astype(dtype)
    return widen_values(stored, FP8, dtype)


def mend(work: Work, block: Ref, first: jax.Array, end: jax.Array, new_row: Ref | None = None) -> None:
    """Zeroes all rows but `first:end`, since a weight of 0 does not cancel a NaN. `new_row` goes to `end`.

    The rows before `first` matter too: a sequence's last page may stand in for pages behind the window.
    """
    height, width = _PATCH
    layout = work.machine.patch_layout(block, _PATCH)
    for column in range(0, block.shape[1], width):
        if new_row is not None:
            new = _as_floats(work, load(new_row.at[column : column + width], layout.reduce(0)), block.dtype)
            new = in_layout(lax.broadcast_in_dim(new, _PATCH, (1,)), layout)
        for row in range(0, block.shape[0], height):
            patch, rows = block.at[row : row + height, column : column + width], iota(_PATCH, 0, layout) + row
            values = jnp.where((rows >= first) & (rows < end), load(patch, layout), 0)
            if new_row is not None:
                values = jnp.where(rows == end, new, values)
            patch[...] = values
