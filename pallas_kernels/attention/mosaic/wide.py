"""The kernel for a latent and for heads over 256 wide, whose result does not fit one warpgroup's registers.

Two warpgroups each hold half of the result's columns. The first works out a block's weights and hands them
over in shared memory, so no score is computed twice. The second fetches. There are two slots: K has one and V
the other, so that each arrives while the other is used, or a latent's blocks take them in turn.

docs/mosaic.md writes out the protocol. The comments W0 to W5 are its lines. Change the two together.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pagejax.pallas_kernels.attention.mosaic import blocks
from pagejax.pallas_kernels.attention.mosaic.blocks import Softmax
from pagejax.pallas_kernels.attention.mosaic.tuning import Shape, Tiling
from pagejax.pallas_kernels.attention.mosaic.work import Slab, Work
from pagejax.pallas_kernels.mosaic.machine import PER_ROW, ROWS, Machine, Product, Ref, load, plgpu, zeros
from pagejax.pallas_kernels.mosaic.rows import staging_buffer

_WEIGHER, _FETCHER = 0, 1
_HIGHEST, _TOTAL, _LOG_SUM = range(3)
_RUN = 64  # so many columns of the queries pass through registers at once


class Shared(NamedTuple):
    queries: Ref
    weights: Ref
    per_row: Ref  # one buffer for three vectors, since each buffer takes a KiB
    landed: Ref
    met: Ref


def scratch(machine: Machine, tiling: Tiling, shape: Shape, dtype: np.dtype, piece: int) -> dict[str, Any]:
    block = (tiling.kv_tokens, shape.key_dim)
    slots = machine.operand_buffer((2, *block), shape.stored_dtype)
    widened = [machine.operand_buffer((1, *block), dtype)] if shape.has_scales else []
    shared = Shared(
        queries=machine.operand_buffer((1, ROWS, shape.key_dim), dtype),
        weights=machine.operand_buffer((ROWS, tiling.kv_tokens), dtype),
        per_row=plgpu.SMEM((3, ROWS), jnp.float32),
        landed=plgpu.Barrier(num_arrivals=tiling.kv_tokens // piece, num_barriers=2),
        met=plgpu.Barrier(num_arrivals=2),
    )
    staging = staging_buffer((2, ROWS, shape.value_dim // 2), dtype)
    return {"shared": shared, "reused": plgpu.RefUnion((slots, widened), staging)}


def kernel(work: Work, *, shared: Shared, reused: Any) -> None:
    (slots, widened), staging = reused

    def serve(turn: jax.Array, _: None) -> None:
        slab = work.slab(turn)
        first, count = work.blocks(slab.tile)
        widened_block = widened[0] if widened else None
        _Item(work, shared, slots, widened_block, lax.axis_index("warpgroup"), slab, first, count).run(
            staging
        )

    lax.fori_loop(0, work.num_turns(), serve, None)


@dataclasses.dataclass(frozen=True)
class _Item:
    """A step is a block's index within the item. Its K is part 0, and its V part 1 but in a latent."""

    work: Work
    shared: Shared
    slots: Ref
    widened: Ref | None  # the 16-bit form of the part in use, if the cache has 8 bits
    me: jax.Array
    slab: Slab
    first: jax.Array
    count: jax.Array

    @property
    def half(self) -> int:
        return int(self.work.out.shape[2]) // 2

    @property
    def own_columns(self) -> pl.Slice:
        return pl.Slice(pl.multiple_of(self.me * self.half, self.half), self.half)

    def run(self, staging: Ref) -> None:
        work, queries = self.work, self.shared.queries.at[0]
        for step, part in ((0, 0), (1, 0) if work.shape.is_latent else (0, 1)):  # W0
            self._fetch(jnp.int32(step), part)
        runs = [slice(start, start + _RUN) for start in range(0, queries.shape[1], _RUN)]

        def store_queries(runs: list[slice]) -> None:
            for run, values in [(run, work.load_queries(self.slab, run)) for run in runs]:
                queries[:, run] = values

        lax.cond(self.me == 0, *(functools.partial(store_queries, runs[i::2]) for i in range(2)))
        self._meet()
        softmax = lax.fori_loop(0, self.count, self._attend, blocks.first_softmax(work, self.slab, self.half))
        results = blocks.finish(work, softmax)
        work.store(
            self.slab, *results, staging.at[self.me], self.shared.per_row.at[_LOG_SUM], self.own_columns
        )
        self._meet()  # W5

    def _attend(self, step: jax.Array, softmax: Softmax) -> Softmax:
        work, shared, tile = self.work, self.shared, self.slab.tile
        start, last_part = (self.first + step) * work.tiling.kv_tokens, 0 if work.shape.is_latent else 1
        block = self._take(step, 0)
        pl.when(self.me == _WEIGHER)(functools.partial(self._weigh, step, start, block, softmax))
        self._meet()  # W2
        if last_part:
            self._release(step, 0)
            block = self._take(step, 1)
        values = block.at[:, self.own_columns]
        if self.widened is None:  # no 8-bit value is a NaN

            @pl.when((step == self.count - 1) & (lax.rem(tile.kv_end, work.piece) != 0))
            def _() -> None:  # W3
                blocks.mend(work, values, tile.kv_start - start, tile.kv_end - start)
                plgpu.commit_smem()

        highest, total = (load(shared.per_row.at[i], PER_ROW) for i in (_HIGHEST, _TOTAL))
        out = blocks.rescaled(softmax.out, softmax.highest, highest)
        [out] = work.machine.multiply(Product(out, shared.weights, values))
        self._meet()  # W4
        self._release(step, last_part)
        return Softmax(highest, total, out)

    def _weigh(self, step: jax.Array, start: jax.Array, keys: Ref, softmax: Softmax) -> None:
        work, shared = self.work, self.shared
        scales = blocks.scales(work, self.slab, start) if self.widened is not None else None
        empty, queries = zeros(ROWS, work.tiling.kv_tokens), shared.queries.at[self._zero(step)]
        [scores] = work.machine.multiply(Product(empty, queries, keys, transposed=True))
        weights, after = blocks.weigh(work, self.slab, start, scores, softmax, scales)
        shared.weights[...] = weights.astype(shared.weights.dtype)
        shared.per_row[_HIGHEST], shared.per_row[_TOTAL] = after.highest, after.total

    def _zero(self, step: jax.Array) -> jax.Array:
        """Unknown to the compiler, which would else keep each tile's address in a register, and spill."""
        return lax.min(step + self.slab.tile.first_token, 0)

    def _slot(self, step: jax.Array, part: int) -> jax.Array:
        return lax.rem(step, 2) if self.work.shape.is_latent else part + self._zero(step)

    def _fetch(self, step: jax.Array, part: int) -> None:
        work, slot = self.work, self._slot(step, part)

        @pl.when((self.me == _FETCHER) & (step < self.count))
        def _() -> None:
            for row, rows in work.pieces(self.slab, self.first + step):
                source = work.cache[part].at[pl.ds(row, work.piece)]
                plgpu.copy_gmem_to_smem(source, self.slots.at[slot, rows], self.shared.landed.at[slot])

    def _refill(self, step: jax.Array, part: int) -> None:
        self._fetch(step + (2 if self.work.shape.is_latent else 1), part)

    def _take(self, step: jax.Array, part: int) -> Ref:
        """The part, ready to multiply. An 8-bit one gives up its slot at once."""
        slot, size = self._slot(step, part), self.work.tiling.kv_tokens // 2
        plgpu.barrier_wait(self.shared.landed.at[slot])  # W1
        if self.widened is None:
            return self.slots.at[slot]
        widened = self.widened.at[self._zero(step)]
        rows = pl.ds(pl.multiple_of(self.me * size, size), size)
        blocks.widen(self.work, self.slots.at[slot, rows], widened.at[rows])
        self._meet()
        self._refill(step, part)
        return widened

    def _release(self, step: jax.Array, part: int) -> None:
        if self.widened is None:
            self._refill(step, part)

    def _meet(self) -> None:
        plgpu.commit_smem()
        plgpu.barrier_arrive(self.shared.met)
        plgpu.barrier_wait(self.shared.met)
