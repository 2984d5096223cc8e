"""The TPU kernel's traffic with the cache: blocks of pages come into VMEM, and new tokens go back.

Everything here runs inside the kernel. Memory is addressed in strips of tokens (see `tpu_backend`), so every
DMA and every dynamic index falls on a leading axis, where the chip asks for no alignment.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pagejax.pallas_kernels.tpu_tiling import LANES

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


def ceil_div(size: jax.Array, divisor: int) -> jax.Array:
    return lax.div(size + (divisor - 1), divisor)


def iota(shape: tuple[int, ...], axis: int) -> jax.Array:
    return lax.broadcasted_iota(jnp.int32, shape, axis)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlockMover:
    """Each tuple holds the values and, for an int8 cache, then the scales."""

    page_table: Ref  # SMEM [max_seqs * max_pages]
    max_pages: int
    cache: tuple[Ref, ...]  # HBM [pages, strips per page, strip or 1, lanes]
    new: tuple[Ref, ...]  # VMEM [strips per tile, strip, lanes]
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
        first_entry = block.seq * self.max_pages + lax.div(block.start, self.page_size)

        def start(index: jax.Array) -> None:
            for copy in self._page_copies(self.page_table[first_entry + index], block.slot, index):
                copy.start()

        repeat(0, ceil_div(block.end - block.start, self.page_size), start)

    def finish_fetch(self, block: Block) -> None:
        def wait(_: jax.Array) -> None:
            for copy in self._page_copies(0, block.slot, 0):  # a wait needs only the size
                copy.wait()

        repeat(0, ceil_div(block.end - block.start, self.page_size), wait)

    def start_writes(self, block: Block, first_new: jax.Array, origin: jax.Array) -> None:
        """Puts the positions from `first_new` on into the fetched block, and sends their strips to the cache.

        Token `i` of the tile has position `origin + i`.
        """
        strip = self.strip
        first = lax.div(jnp.maximum(first_new - block.start, 0), strip)
        stop = jnp.where(first_new < block.end, ceil_div(block.end - block.start, strip), first)

        def write(index: jax.Array) -> None:
            start = block.start + index * strip
            self._merge(block.slot, index, start - origin, first_new - start, block.end - start)
            page = self.page_table[block.seq * self.max_pages + lax.div(start, self.page_size)]
            within = lax.div(lax.rem(start, self.page_size), strip)
            for copy in self._strip_copies(block.slot, index, page, within):
                copy.start()

        repeat(first, stop, write)
        self.num_writes[block.slot] = stop - first

    def finish_writes(self, slot: jax.Array) -> None:
        def wait(_: jax.Array) -> None:
            for copy in self._strip_copies(slot, 0, 0, 0):
                copy.wait()

        repeat(0, self.num_writes[slot], wait)
        self.num_writes[slot] = 0

    def load(self, slot: jax.Array, size: int, lanes: Any, dtype: jnp.dtype) -> jax.Array:
        """These lanes of the first `size` tokens in a slot: [size, lanes]."""
        strips = self.slots[0][slot, : size // self.strip, :, lanes]
        return strips.astype(dtype).reshape(size, -1)  # type: ignore[no-any-return]

    def load_scales(self, slot: jax.Array, size: int, column: int) -> jax.Array:
        """Scale number `column` of the first `size` tokens in a slot, as a row: [1, size]."""
        strip, count = self.strip, LANES // self.strip
        register, offset = divmod(column * strip, LANES)
        scales = self.slots[1][slot, : size // strip, 0, pl.ds(register * LANES, LANES)]
        # Repeat each strip's scales along its row, then keep from each row the lanes of its own tokens.
        lane, row = iota(scales.shape, 1), iota(scales.shape, 0)
        scales = jnp.take_along_axis(scales, offset + lane % strip, axis=1, mode="promise_in_bounds")
        scales = jnp.where(lax.div(lane, strip) == row % count, scales, 0)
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
            owner = iota(scales.shape, 1) % self.strip
            new = jnp.where(owner == row, self._new_strip(self.new[1], token), 0).sum(0, keepdims=True)
            scales[...] = jnp.where((low <= owner) & (owner < high), new, scales[...])

    def _new_strip(self, new: Ref, token: jax.Array) -> jax.Array:
        """A strip of the tile from any `token` on, in float32, which the chip can rotate by single rows."""
        first, shift = token // self.strip, token % self.strip
        head, tail = (new[jnp.clip(first + i, 0, new.shape[0] - 1)].astype(jnp.float32) for i in range(2))
        rows = jnp.where(iota((self.strip, 1), 0) >= shift, head, tail)
        return pltpu.roll(rows, (self.strip - shift) % self.strip, axis=0)

    def _page_copies(self, page: jax.Array | int, slot: jax.Array, index: jax.Array | int) -> list[Any]:
        count = self.page_size // self.strip
        return [
            pltpu.make_async_copy(
                hbm.at[page], vmem.at[slot, pl.ds(index * count, count)], self.fetched.at[slot]
            )
            for hbm, vmem in zip(self.cache, self.slots, strict=True)
        ]

    def _strip_copies(
        self, slot: jax.Array, index: jax.Array | int, page: jax.Array | int, within: jax.Array | int
    ) -> list[Any]:
        return [
            pltpu.make_async_copy(vmem.at[slot, index], hbm.at[page, within], self.written.at[slot])
            for hbm, vmem in zip(self.cache, self.slots, strict=True)
        ]
