"""The TPU kernel's traffic with the cache: blocks of pages come into VMEM, and new tokens go back.

Everything here runs inside the kernel. Memory is addressed in strips of tokens (see `backend.py`), so every
DMA and every dynamic index falls on a leading axis, where the chip asks for no alignment.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pagejax.pallas_kernels.attention.quantize import FP8, widen
from pagejax.pallas_kernels.attention.tpu.tiling import LANES

_PAGES_PER_TURN = 4  # of a DMA loop, whose branch costs as much as starting a DMA

Ref = Any  # Pallas has no one public type for a reference and its views


class Block(NamedTuple):
    """The positions `start:end` of a sequence, held in a slot of VMEM. `start` is a page boundary."""

    seq: jax.Array
    start: jax.Array
    end: jax.Array
    slot: jax.Array


def repeat(start: jax.Array | int, stop: jax.Array | int, body: Callable[[jax.Array], None]) -> None:
    """`for index in range(start, stop): body(index)`, as a loop on the chip."""
    lax.fori_loop(start, stop, lambda index, _: body(index), None)


def _div(x: jax.Array, power_of_two: int) -> jax.Array:
    """`x // power_of_two` in one instruction, where a signed division takes a dozen."""
    return x >> (power_of_two.bit_length() - 1)


def _mod(x: jax.Array, power_of_two: int) -> jax.Array:
    return x & (power_of_two - 1)


def iota(shape: tuple[int, ...], axis: int) -> jax.Array:
    return lax.broadcasted_iota(jnp.int32, shape, axis)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlockMover:
    """Each tuple holds the values and, for an 8-bit cache, then the scales."""

    page_table: Ref  # SMEM [max_seqs * max_pages]
    max_pages: int
    cache: tuple[Ref, ...]  # HBM [pages, strips per page, strip or 1, lanes]
    form: np.dtype  # the cache's dtype
    new: tuple[Ref, ...]  # VMEM [strips per tile, strip, lanes]; empty in a call that only reads
    slots: tuple[Ref, ...]  # VMEM [slots, strips per block, strip or 1, lanes]
    fetched: Ref  # DMA semaphores [slots]
    written: Ref  # DMA semaphores [slots]
    num_writes: Ref  # SMEM [slots]: strips on their way from each slot to the cache

    @property
    def strip(self) -> int:
        return int(self.cache[0].shape[2])

    @property
    def page_size(self) -> int:
        return int(self.cache[0].shape[1]) * self.strip

    def start_fetch(self, block: Block) -> None:
        self.finish_writes(block.slot)
        first_page, strips = _div(block.start, self.page_size), self.page_size // self.strip

        def start(first: jax.Array, count: int) -> None:
            for index in (first + i for i in range(count)):
                page = self._page(block.seq, first_page + index)
                for hbm, vmem in zip(self.cache, self.slots, strict=True):
                    target = vmem.at[block.slot, pl.ds(index * strips, strips)]
                    pltpu.make_async_copy(hbm.at[page], target, self.fetched.at[block.slot]).start()

        self._for_pages(block, start)

    def finish_fetch(self, block: Block) -> None:
        strips = self.page_size // self.strip
        self._for_pages(block, lambda _, count: self._wait(self.fetched.at[block.slot], count * strips))

    def start_writes(self, block: Block, first_new: jax.Array, origin: jax.Array) -> None:
        """Puts the positions from `first_new` on into the fetched block, and sends their strips to the cache.

        Token `i` of the tile has position `origin + i`.
        """
        strip = self.strip
        first = _div(jnp.maximum(first_new - block.start, 0), strip)
        stop = jnp.where(first_new < block.end, _div(block.end - block.start + strip - 1, strip), first)

        def write(index: jax.Array) -> None:
            start = block.start + index * strip
            self._merge(block.slot, index, start - origin, first_new - start, block.end - start)
            page = self._page(block.seq, _div(start, self.page_size))
            within = _div(_mod(start, self.page_size), strip)
            for hbm, vmem in zip(self.cache, self.slots, strict=True):
                source = vmem.at[block.slot, index]
                pltpu.make_async_copy(source, hbm.at[page, within], self.written.at[block.slot]).start()

        repeat(first, stop, write)
        self.num_writes[block.slot] = stop - first

    def finish_writes(self, slot: jax.Array) -> None:
        repeat(0, self.num_writes[slot], lambda _: self._wait(self.written.at[slot], 1))
        self.num_writes[slot] = 0

    def load(
        self, slot: jax.Array, size: int, lane: jax.Array | int, lanes: int, dtype: jnp.dtype
    ) -> jax.Array:
        """The lanes from `lane` on of the first `size` tokens in a slot: [size, lanes]."""
        lane = lane if isinstance(lane, int) else pl.multiple_of(lane, LANES)
        strips = self.slots[0][slot, : size // self.strip, :, pl.ds(lane, lanes)]
        if self.form == FP8:  # not every chip shifts integers of 16 bits
            strips = widen(strips, FP8, jnp.float32)
        return strips.astype(dtype).reshape(size, -1)  # type: ignore[no-any-return]

    def load_scales(self, slot: jax.Array, size: int, column: int) -> jax.Array:
        """Scale number `column` of the first `size` tokens in a slot, as a row: [1, size]."""
        strip, count = self.strip, LANES // self.strip
        register, offset = divmod(column * strip, LANES)
        scales = self.slots[1][slot, : size // strip, 0, pl.ds(register * LANES, LANES)]
        # Repeat each strip's scales along its row, then keep from each row the lanes of its own tokens.
        lane, row = iota(scales.shape, 1), iota(scales.shape, 0)
        scales = jnp.take_along_axis(scales, offset + _mod(lane, strip), axis=1, mode="promise_in_bounds")
        scales = jnp.where(_div(lane, strip) == _mod(row, count), scales, 0)
        rows = [scales[first : first + count].sum(0, keepdims=True) for first in range(0, len(scales), count)]
        return jnp.concatenate(rows, axis=1)

    def _merge(
        self, slot: jax.Array, index: jax.Array, token: jax.Array, low: jax.Array, high: jax.Array
    ) -> None:
        """Rows `low:high` of a strip become the tile's tokens `token + low:token + high`."""
        values, row = self.slots[0].at[slot, index], iota((self.strip, 1), 0)
        new = self._new_strip(self.new[0], token)
        values[...] = jnp.where((low <= row) & (row < high), new, values[...].astype(new.dtype)).astype(
            values.dtype
        )
        if len(self.slots) > 1:
            scales = self.slots[1].at[slot, index]
            owner = _mod(iota(scales.shape, 1), self.strip)
            new = jnp.where(owner == row, self._new_strip(self.new[1], token), 0).sum(0, keepdims=True)
            scales[...] = jnp.where((low <= owner) & (owner < high), new, scales[...])

    def _new_strip(self, new: Ref, token: jax.Array) -> jax.Array:
        """A strip of the tile from any `token` on, in float32, which the chip can rotate by single rows."""
        first, shift = _div(token, self.strip), _mod(token, self.strip)
        head, tail = (new[jnp.clip(first + i, 0, new.shape[0] - 1)].astype(jnp.float32) for i in range(2))
        rows = jnp.where(iota((self.strip, 1), 0) >= shift, head, tail)
        return pltpu.roll(rows, _mod(-shift, self.strip), axis=0)

    def _page(self, seq: jax.Array, index: jax.Array) -> jax.Array:
        """Clamped, which keeps every DMA inside the cache for far less than the chip's own checks cost."""
        return jnp.clip(self.page_table[seq * self.max_pages + index], 0, self.cache[0].shape[0] - 1)

    def _for_pages(self, block: Block, body: Callable[[jax.Array, int], None]) -> None:
        """Calls `body(first, count)` for runs of pages that together make up the block."""
        num_pages = _div(block.end - block.start + self.page_size - 1, self.page_size)
        count = _PAGES_PER_TURN if self.slots[0].shape[1] >= _PAGES_PER_TURN * self.cache[0].shape[1] else 1
        repeat(0, _div(num_pages, count), lambda turn: body(turn * count, count))
        repeat(num_pages - _mod(num_pages, count), num_pages, lambda index: body(index, 1))

    def _wait(self, semaphore: Ref, num_strips: int) -> None:
        """A semaphore counts bytes, so any copy of the right size can stand for those that were started."""
        for vmem in self.slots:
            strips = vmem.at[0, pl.ds(0, num_strips)]
            pltpu.make_async_copy(strips, strips, semaphore).wait()
