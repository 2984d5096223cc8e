"""Hopper's prefill kernel: a producer fetches pages by TMA, and two consumers take turns at the tensor cores.

In its turn a consumer issues Q times one block's K, and the block before's weights times V. It then hands the
turn over and works on the softmax, while the other's products run.

docs/mosaic.md writes out the barriers' protocol, and why it neither hangs nor races. The comments P1 to P3
and C0 to C7 are its lines. Change the two together.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pagejax.pallas_kernels.attention.mosaic.blocks import Softmax, finish, first_softmax, mend, weigh
from pagejax.pallas_kernels.attention.mosaic.tuning import Shape, Tiling
from pagejax.pallas_kernels.attention.mosaic.work import Slab, Work
from pagejax.pallas_kernels.mosaic.machine import ROWS, Machine, Product, Ref, plgpu, zeros
from pagejax.pallas_kernels.mosaic.rows import staging_buffer

# Each thread starts with 168 registers. The producer gives up what the consumers take.
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 40, 232


class Ring(NamedTuple):
    slots: Ref
    landed: Ref
    freed: Ref


class Shared(NamedTuple):
    keys: Ring
    values: Ring
    queries: Ref
    staging: Ref
    log_staging: Ref
    turn: Ref


def scratch(machine: Machine, tiling: Tiling, shape: Shape, dtype: np.dtype, piece: int) -> dict[str, Any]:
    def ring(width: int) -> Ring:
        return Ring(
            slots=machine.operand_buffer((tiling.stages, tiling.kv_tokens, width), dtype),
            landed=plgpu.Barrier(num_arrivals=tiling.kv_tokens // piece, num_barriers=tiling.stages),
            freed=plgpu.Barrier(num_arrivals=2, num_barriers=tiling.stages),
        )

    shared = Shared(
        keys=ring(shape.key_dim),
        values=ring(shape.value_dim),
        queries=machine.operand_buffer((2, ROWS, shape.key_dim), dtype),
        staging=staging_buffer((2, ROWS, shape.value_dim), dtype),
        log_staging=plgpu.SMEM((2, ROWS), jnp.float32),
        turn=plgpu.Barrier(num_barriers=2),
    )
    return {"shared": shared}


def kernel(work: Work, *, shared: Shared) -> None:
    warpgroup = lax.axis_index("warpgroup")
    lax.cond(warpgroup == 2, lambda: _produce(work, shared), lambda: _consume(work, shared, warpgroup))


def _produce(work: Work, shared: Shared) -> None:
    plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")
    stages, rings = work.tiling.stages, (shared.keys, shared.values)

    def fetch_item(turn: jax.Array, num_before: jax.Array) -> jax.Array:
        slab = work.slab(turn)
        first, count = work.blocks(slab.tile)

        @pl.loop(0, count)
        def _(step: jax.Array) -> None:
            pieces, slot = work.pieces(slab, first + step), lax.rem(num_before + step, stages)
            for buffer, ring in zip(work.cache, rings, strict=True):
                is_reused = num_before + step >= stages
                pl.when(is_reused)(functools.partial(plgpu.barrier_wait, ring.freed.at[slot]))  # P1
                for row, rows in pieces:  # P2
                    source = buffer.at[pl.ds(row, work.piece)]
                    plgpu.copy_gmem_to_smem(source, ring.slots.at[slot, rows], ring.landed.at[slot])

        return num_before + count

    num_blocks = lax.fori_loop(0, work.num_turns(), fetch_item, jnp.int32(0))

    @pl.loop(0, lax.min(num_blocks, stages))
    def _(slot: jax.Array) -> None:
        for ring in rings:
            plgpu.barrier_wait(ring.freed.at[slot])  # P3


def _consume(work: Work, shared: Shared, me: jax.Array) -> None:
    plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
    num_turns = work.num_turns()

    def store_queries(values: jax.Array) -> None:  # C1
        shared.queries[me] = values
        plgpu.commit_smem()

    def serve(turn: jax.Array, num_before: jax.Array) -> jax.Array:
        slab = work.slab(turn, me)
        softmax = _attend(work, shared, me, slab, num_before)
        # The next item's queries are on their way while this one's result is stored.
        upcoming = work.load_queries(work.slab(lax.min(turn + 1, num_turns - 1), me))
        work.store(slab, *finish(work, softmax), shared.staging.at[me], shared.log_staging.at[me])
        store_queries(upcoming)
        return num_before + work.blocks(slab.tile)[1]

    @pl.when(num_turns > 0)
    def _() -> None:
        pl.when(me == 1)(lambda: plgpu.barrier_arrive(shared.turn.at[0]))  # C0
        store_queries(work.load_queries(work.slab(0, me)))
        lax.fori_loop(0, num_turns, serve, jnp.int32(0))
        pl.when(me == 0)(lambda: plgpu.barrier_wait(shared.turn.at[0]))  # C7


def _attend(work: Work, shared: Shared, me: jax.Array, slab: Slab, num_before: jax.Array) -> Softmax:
    keys, values, size = shared.keys, shared.values, work.tiling.kv_tokens
    first, count = work.blocks(slab.tile)

    def slot(step: jax.Array | int) -> jax.Array:
        return lax.rem(num_before + step, work.tiling.stages)

    def scores_of(step: jax.Array | int) -> Product:
        plgpu.barrier_wait(keys.landed.at[slot(step)])  # C2
        return Product(zeros(ROWS, size), shared.queries.at[me], keys.slots.at[slot(step)], transposed=True)

    def output_of(step: jax.Array, weights: jax.Array, softmax: Softmax) -> Product:
        plgpu.barrier_wait(values.landed.at[slot(step)])  # C3
        return Product(softmax.out, weights, values.slots.at[slot(step)])

    def take_turn(*products: Product) -> list[jax.Array]:  # C5
        plgpu.barrier_wait(shared.turn.at[me])
        return work.machine.multiply(
            *products, once_issued=lambda: plgpu.barrier_arrive(shared.turn.at[1 - me])
        )

    def free(ring: Ring, step: jax.Array | int) -> None:  # C6
        plgpu.barrier_arrive(ring.freed.at[slot(step)])

    def fold(step: jax.Array | int, scores: jax.Array, softmax: Softmax) -> tuple[jax.Array, Softmax]:
        weights, softmax = weigh(work, slab, (first + step) * size, scores, softmax)
        # Without the barrier, the compiler may put the arithmetic off until the next turn has begun.
        return lax.optimization_barrier((weights.astype(values.slots.dtype), softmax))  # type: ignore[no-any-return]

    def middle(step: jax.Array, carry: tuple[jax.Array, Softmax]) -> tuple[jax.Array, Softmax]:
        scores, out = take_turn(scores_of(step), output_of(step - 1, *carry))
        free(keys, step)
        free(values, step - 1)
        return fold(step, scores, carry[1]._replace(out=out))

    softmax = first_softmax(work, slab, work.out.shape[2])
    [scores] = take_turn(scores_of(0))
    free(keys, 0)
    weights, softmax = lax.fori_loop(1, count, middle, fold(0, scores, softmax))
    last = output_of(count - 1, weights, softmax)

    # The other consumer reads the block in its own last turn, which follows this one's.
    @pl.when((me == 0) & (lax.rem(slab.tile.kv_end, work.piece) != 0))
    def _() -> None:  # C4
        start = (first + count - 1) * size
        mend(work, last.b, slab.tile.kv_start - start, slab.tile.kv_end - start)
        plgpu.commit_smem()

    [out] = take_turn(last)
    free(values, count - 1)
    return Softmax(softmax.highest, softmax.total, out)
