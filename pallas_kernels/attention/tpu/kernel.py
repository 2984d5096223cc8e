"""The body of the TPU kernel: one grid step writes and attends for one tile of the flat batch.

A tile holds segments, each the new tokens of one sequence. One loop runs over the KV blocks of all of them,
so the DMA of the next block, be it another sequence's, is always in flight during the work on this one.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pagejax.pallas_kernels.attention.options import AttentionOptions
from pagejax.pallas_kernels.attention.tpu.blocks import Block, BlockMover, Ref, iota, repeat
from pagejax.pallas_kernels.attention.tpu.tiling import LANES, NUM_SLOTS, SUBLANES, Tiling, Window

_LOG2_E = math.log2(math.e)
_LOWEST_MAX = -1e30  # finite, so that a row whose scores are all masked gives zeros and not NaN
_MAX_DECODE_WINDOWS = 3  # a few draft tokens are cheaper in decode windows than in one prefill window


class Segments(NamedTuple):
    """The runs of tokens that share a sequence and a tile, in order. They reach the kernel in SMEM."""

    tile_starts: Ref  # [tiles + 1]: tile t has the segments tile_starts[t]:tile_starts[t + 1]
    seq: Ref  # [max_segments], as are the rest
    start: Ref  # its tokens are start:end of the tile
    end: Ref
    origin: Ref  # token i of the tile has position origin + i in the sequence


class Softmax(NamedTuple):
    """The float32 state of the online softmax, in base 2. Each is [kv_heads, rows, lanes]."""

    max: Ref  # the same in all lanes, as is the sum: that saves a broadcast at each use
    sum: Ref
    weighted: Ref


@dataclasses.dataclass(frozen=True, kw_only=True)
class TileKernel:
    """Row `token * group + i` of a KV head is the `i`th of its query heads for that token of the tile."""

    q: Ref  # VMEM [kv_heads, rows, lanes]
    sinks: Ref | None  # VMEM [kv_heads, rows, 128]
    out: Ref  # like q, with fewer lanes for a latent
    segments: Segments
    softmax: Softmax
    scales: Ref | None  # VMEM [2, kv_heads, 1, max_kv]: of K and V in the current block of an 8-bit cache
    mover: BlockMover
    tiling: Tiling
    options: AttentionOptions

    @property
    def num_heads(self) -> int:
        return int(self.q.shape[0])

    @property
    def group(self) -> int:
        return int(self.q.shape[1]) // self.tiling.tokens

    def run(self) -> None:
        tile = pl.program_id(0)
        first, stop = self.segments.tile_starts[tile], self.segments.tile_starts[tile + 1]
        for slot in range(NUM_SLOTS):
            self.mover.num_writes[slot] = 0

        def step(carry: tuple[jax.Array, Block]) -> tuple[jax.Array, Block]:
            segment, block = carry
            is_last = block.end == self.segments.origin[segment] + self.segments.end[segment]
            following = segment + is_last.astype(jnp.int32)
            start = jnp.where(is_last, self._first_position(following), block.end)
            ahead = self._block(following, start, lax.rem(block.slot + 1, NUM_SLOTS))
            pl.when(following < stop)(lambda: self.mover.start_fetch(ahead))
            self.mover.finish_fetch(block)
            self._write_and_attend(segment, block)
            return following, ahead

        block = self._block(first, self._first_position(first), jnp.int32(0))
        pl.when(first < stop)(lambda: self.mover.start_fetch(block))
        repeat(0, self.num_heads, self._reset)
        lax.while_loop(lambda carry: carry[0] < stop, step, (first, block))
        repeat(0, self.num_heads, self._normalize)
        # The next tile may go on with the same sequence, and fetch what this one wrote.
        repeat(0, NUM_SLOTS, self.mover.finish_writes)

    def _first_position(self, segment: jax.Array) -> jax.Array:
        """The start of the first page that the segment sees."""
        if self.options.sliding_window is None:
            return jnp.zeros((), jnp.int32)
        first_new = self.segments.origin[segment] + self.segments.start[segment]
        oldest = jnp.maximum(first_new + 1 - self.options.sliding_window, 0)
        return oldest - lax.rem(oldest, self.mover.page_size)

    def _is_decode(self, segment: jax.Array) -> jax.Array:
        num_tokens: jax.Array = self.segments.end[segment] - self.segments.start[segment]
        return num_tokens <= max(1, _MAX_DECODE_WINDOWS * SUBLANES // self.group)

    def _block(self, segment: jax.Array, start: jax.Array, slot: jax.Array) -> Block:
        decode, prefill = self.tiling.decode, self.tiling.prefill
        size = jnp.where(self._is_decode(segment), decode.kv, prefill.kv) if prefill else decode.kv
        end = jnp.minimum(start + size, self.segments.origin[segment] + self.segments.end[segment])
        return Block(self.segments.seq[segment], start, end, slot)

    def _write_and_attend(self, segment: jax.Array, block: Block) -> None:
        origin = self.segments.origin[segment]
        if self.mover.new:
            self.mover.start_writes(block, origin + self.segments.start[segment], origin)
        attend = functools.partial(self._attend_block, segment, block)
        decode = functools.partial(attend, self.tiling.decode)
        if self.tiling.prefill is None:
            decode()
        else:
            lax.cond(self._is_decode(segment), decode, functools.partial(attend, self.tiling.prefill))

    def _attend_block(self, segment: jax.Array, block: Block, window: Window) -> None:
        """Covers with windows those rows of the segment that see any of the block."""
        origin = self.segments.origin[segment]
        start = jnp.maximum(self.segments.start[segment], block.start - origin)
        end = self.segments.end[segment]
        if self.options.sliding_window is not None:
            end = jnp.minimum(end, block.end - origin + self.options.sliding_window - 1)
        low, high = start * self.group, end * self.group
        aligned = low & -SUBLANES

        if self.scales is not None:
            for column in range(2 * self.num_heads):
                row = self.mover.load_scales(block.slot, window.kv, column)
                self.scales[column % 2, column // 2, :, : window.kv] = row

        def attend_rows(index: jax.Array) -> None:
            wanted = aligned + index * window.rows
            first = pl.multiple_of(jnp.minimum(wanted, self.q.shape[1] - window.rows), SUBLANES)
            row = first + iota((window.rows, LANES), 0)
            is_own = (jnp.maximum(low, wanted) <= row) & (row < high)
            attend = functools.partial(self._attend_window, block, origin, window, first, is_own)
            if window.heads == self.num_heads:
                attend(0)
            else:
                repeat(0, self.num_heads // window.heads, lambda turn: attend(turn * window.heads))

        repeat(0, lax.div(high - aligned + window.rows - 1, window.rows), attend_rows)

    def _attend_window(
        self,
        block: Block,
        origin: jax.Array,
        window: Window,
        first_row: jax.Array,
        is_own: jax.Array,  # [rows, 128]: the other rows are another window's or sequence's
        first_head: jax.Array | int,
    ) -> None:
        """One step of the online softmax, for the window's own rows."""
        heads, rows = pl.ds(first_head, window.heads), pl.ds(first_row, window.rows)
        lanes = self.out.shape[2]
        k, v = self._load_kv(block, window, first_head)
        scores = _dot("hqd,hkd->hqk", self.q[heads, rows].astype(k.dtype), k)
        if self.scales is not None:
            scores *= self.scales[0, heads, :, : window.kv]
        scores = jnp.where(self._is_visible(block, origin, window, first_row), self._logits(scores), -jnp.inf)

        old_max, old_sum, old_weighted = (ref[heads, rows] for ref in self.softmax)
        new_max = jnp.maximum(old_max, scores.max(2, keepdims=True))
        weights = jnp.exp2(scores - _widen(new_max, window.kv))
        decay = jnp.exp2(old_max - new_max)
        new_sum = decay * old_sum + weights.sum(2, keepdims=True)

        # Past the block's end lies anything, and a weight of zero does not cancel a NaN.
        length = block.end - block.start
        if self.scales is None:
            v = _zero_rows_from(length, v)
        else:
            weights *= jnp.where(iota((1, window.kv), 1) < length, self.scales[1, heads, :, : window.kv], 0)
        new_weighted = _widen(decay, lanes) * old_weighted + _dot("hqk,hkd->hqd", weights.astype(v.dtype), v)

        self.softmax.max[heads, rows] = jnp.where(is_own, new_max, old_max)
        self.softmax.sum[heads, rows] = jnp.where(is_own, new_sum, old_sum)
        self.softmax.weighted[heads, rows] = jnp.where(_widen(is_own, lanes), new_weighted, old_weighted)

    def _load_kv(
        self, block: Block, window: Window, first_head: jax.Array | int
    ) -> tuple[jax.Array, jax.Array]:
        """K and V, each [heads, kv, lanes]: a head's first and last lanes, or both a latent's first."""
        values, lanes = self.mover.slots[0], self.q.shape[2]
        width, dtype = values.shape[-1] // self.num_heads, jnp.promote_types(self.q.dtype, values.dtype)

        def load(offset: int, lanes: int) -> jax.Array:
            starts = ((first_head + i) * width + offset for i in range(window.heads))
            return jnp.stack(
                [self.mover.load(block.slot, window.kv, start, lanes, dtype) for start in starts]
            )

        return load(0, lanes), load(width - lanes, self.out.shape[2])

    def _logits(self, scores: jax.Array) -> jax.Array:
        scale, cap = self.options.scale, self.options.soft_cap
        return (
            scores * (scale * _LOG2_E) if cap is None else jnp.tanh(scores * (scale / cap)) * (cap * _LOG2_E)
        )

    def _is_visible(self, block: Block, origin: jax.Array, window: Window, first: jax.Array) -> jax.Array:
        """The causal and sliding mask, compared in units of rows to save a vector division by the group."""
        shape = (window.rows, window.kv)
        row = first + iota(shape, 0)
        key_row = (block.start - origin + iota(shape, 1)) * self.group
        if self.options.sliding_window is None:
            return key_row <= row
        return (key_row <= row) & (row < key_row + self.options.sliding_window * self.group)

    def _reset(self, head: jax.Array) -> None:
        for ref, value in zip(self.softmax, (_LOWEST_MAX, 0, 0), strict=True):
            ref[head] = jnp.full(ref.shape[1:], value, jnp.float32)
        if self.sinks is not None:  # a first key, with no value
            self.softmax.max[head] = jnp.maximum(self.sinks[head] * _LOG2_E, _LOWEST_MAX)
            self.softmax.sum[head] = jnp.ones(self.sinks.shape[1:], jnp.float32)

    def _normalize(self, head: jax.Array) -> None:
        total = self.softmax.sum[head]
        inverse = 1 / jnp.where(total == 0, 1, total)  # padding rows were never touched and stay zero
        self.out[head] = (self.softmax.weighted[head] * _widen(inverse, self.out.shape[2])).astype(
            self.out.dtype
        )


def _dot(spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """Without the precision, the MXU would round float32 inputs to bfloat16."""
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else lax.Precision.DEFAULT
    return jnp.einsum(spec, a, b, precision=precision, preferred_element_type=jnp.float32)


def _widen(x: jax.Array, lanes: int) -> jax.Array:
    """[..., 128] -> [..., lanes], by using the same registers again."""
    return jnp.concatenate([x] * (lanes // LANES), axis=-1)


def _zero_rows_from(first: jax.Array, x: jax.Array) -> jax.Array:
    """On the bits, since a select on bfloat16 costs several instructions a register."""
    mask = jnp.where(iota(x.shape[1:], 0) < first, -1, 0).astype(f"int{8 * x.dtype.itemsize}")
    return pltpu.bitcast(pltpu.bitcast(x, jnp.int32) & pltpu.bitcast(mask, jnp.int32), x.dtype)
