"""What a consumer does with one block of keys: mends it in shared memory, and folds it into the softmax."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pagejax.pallas_kernels.attention.mosaic.work import Slab, Work
from pagejax.pallas_kernels.attention.plans import window_start
from pagejax.pallas_kernels.mosaic.machine import (
    PER_ROW,
    ROWS,
    Machine,
    Ref,
    in_layout,
    iota,
    load,
    zeros,
)

_LOG2_E = math.log2(math.e)
_PATCH = (32, 64)  # so much of a block passes through registers at once


class Softmax(NamedTuple):
    highest: jax.Array  # [rows], in powers of two
    total: jax.Array  # [rows]
    out: jax.Array  # [rows, value_dim]


def empty_softmax(value_dim: int) -> Softmax:
    """The maximum starts finite, so that a row that has seen no key yet makes no NaN."""
    highest, total = (in_layout(jnp.full(ROWS, x, jnp.float32), PER_ROW) for x in (-1e30, 0))
    return Softmax(highest, total, zeros(ROWS, value_dim))


def weigh(
    work: Work, slab: Slab, start: jax.Array, scores: jax.Array, softmax: Softmax
) -> tuple[jax.Array, Softmax]:
    """The weights of the keys from `start` on, and the softmax that lacks only their product with V."""
    options, tile = work.options, slab.tile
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
    decay = jnp.exp2(softmax.highest - highest)
    out = softmax.out * _along_rows(decay, softmax.out)
    return weights, Softmax(highest, softmax.total * decay + weights.sum(1), out)


def finish(softmax: Softmax, gain: float = 1.0) -> tuple[jax.Array, jax.Array]:
    """The output, and log2 of the softmax's sum. The weights of V were `gain` times too large."""
    total = jnp.where(softmax.total == 0, 1.0, softmax.total)  # a row may see none of a split's keys
    out = softmax.out * _along_rows((1 / gain) / total, softmax.out)
    return out, softmax.highest + jnp.log(total) * _LOG2_E


def _along_rows(per_row: jax.Array, like: jax.Array) -> jax.Array:
    return lax.broadcast_in_dim(per_row, like.shape, (0,))


def widen(machine: Machine, narrow: Ref, wide: Ref) -> None:
    """Converts a block of int8, which 16-bit floats hold exactly."""
    values = load(narrow, machine.patch_layout(wide, wide.shape))
    wide[...] = machine.convert(values, wide.dtype)


def mend(machine: Machine, block: Ref, first: jax.Array, end: jax.Array, new_row: Ref | None = None) -> None:
    """Zeroes all rows but `first:end`, since a weight of 0 does not cancel a NaN. `new_row` goes to `end`.

    The rows before `first` matter too: a sequence's last page may stand in for pages behind the window.
    """
    height, width = _PATCH
    layout = machine.patch_layout(block, _PATCH)
    for column in range(0, block.shape[1], width):
        if new_row is not None:
            new = machine.convert(load(new_row.at[column : column + width], layout.reduce(0)), block.dtype)
            new = in_layout(lax.broadcast_in_dim(new, _PATCH, (1,)), layout)
        for row in range(0, block.shape[0], height):
            patch, rows = block.at[row : row + height, column : column + width], iota(_PATCH, 0, layout) + row
            values = jnp.where((rows >= first) & (rows < end), load(patch, layout), 0)
            if new_row is not None:
                values = jnp.where(rows == end, new, values)
            patch[...] = values
