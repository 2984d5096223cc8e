"""The grouped product for NVIDIA GPUs, in Pallas Mosaic GPU.

A program is one warpgroup, which multiplies a tile of rows by some columns of its group's matrix. Both pass
through a `ring`, whose barriers are the only ones. The result is staged in the drained ring.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pagejax.pallas_kernels.gpu import current_card
from pagejax.pallas_kernels.matmul.grouped.tiles import plan_tiles, tile_height
from pagejax.pallas_kernels.mosaic import ring
from pagejax.pallas_kernels.mosaic.machine import ROWS, Machine, Product, Ref, plgpu, zeros
from pagejax.pallas_kernels.mosaic.rows import copy_rows, stage, staging_buffer

_ALIGNMENT = 8  # a copy to swizzled tiles starts at a multiple of their height
_RING_BYTES = 96 << 10  # fits every card, and twice in a Hopper's core


def serves(x: jax.Array, weights: jax.Array) -> bool:
    is_16_bit = x.dtype == weights.dtype and x.dtype in (jnp.bfloat16, jnp.float16)
    return is_16_bit and all(size % 64 == 0 for size in weights.shape[1:])


def multiply(x: jax.Array, weights: jax.Array, group_sizes: jax.Array, interpret: object) -> jax.Array:
    machine, (num_groups, size_in, size_out) = Machine(current_card(), interpret), weights.shape
    # Beside the tile's own rows, a product takes whatever shared memory holds. Rows do not mix.
    num_rows, height = len(x), tile_height(len(x), num_groups, least=16)
    padded_height = max(height, ROWS)
    tiles = plan_tiles(group_sizes, num_rows, height, _ALIGNMENT)
    # A few rows wait on memory, and want enough programs to draw on all of it.
    is_few = min(num_rows, num_groups) * size_out < 128 * machine.card.cores
    is_narrow = is_few or (height > ROWS and not machine.has_wgmma)  # `mma` has its operands in registers too
    width, depth = math.gcd(size_out, 64 if is_narrow else 128), math.gcd(size_in, 128 if is_few else 64)
    stages = _RING_BYTES // (depth * (padded_height + width) * x.itemsize)
    x = jnp.pad(x, ((0, max(-num_rows % _ALIGNMENT, height - num_rows)), (0, 0)))

    def kernel(plan: Ref, x: Ref, weights: Ref, out: Ref, *, shared: Any, landed: Ref) -> None:
        (x_slots, weight_slots), staging = shared
        group, start, length = (plan[lax.axis_index("tile"), column] for column in range(3))
        columns = pl.ds(pl.multiple_of(lax.axis_index("columns") * width, width), width)
        first_row = pl.multiple_of(
            lax.min(start - lax.rem(start, _ALIGNMENT), x.shape[0] - height), _ALIGNMENT
        )

        def copies(step: jax.Array, slot: jax.Array) -> ring.Copies:
            inner, row = (pl.multiple_of(offset + step * depth, depth) for offset in (0, group * size_in))
            return [
                (x.at[pl.ds(first_row, height), pl.ds(inner, depth)], x_slots.at[slot, :height]),
                (weights.at[pl.ds(row, depth), columns], weight_slots.at[slot]),
            ]

        def add(_: jax.Array, slot: jax.Array, total: jax.Array) -> jax.Array:
            return machine.multiply(Product(total, x_slots.at[slot], weight_slots.at[slot]))[0]

        @pl.when(length > 0)
        def _() -> None:
            total = ring.run(
                machine, landed, stages, size_in // depth, copies, add, zeros(padded_height, width)
            )
            copy_rows(stage(staging, total), start - first_row, out.at[:, columns], start, length)

    slots = [
        machine.operand_buffer((stages, *shape), x.dtype)
        for shape in ((padded_height, depth), (depth, width))
    ]
    [out] = machine.launch(
        kernel,
        "grouped_matmul",
        {"tile": len(tiles.group), "columns": size_out // width},
        inputs=(jnp.stack(tiles[:3], axis=1), x, weights.reshape(-1, size_out)),
        outputs=[jax.ShapeDtypeStruct((num_rows, size_out), x.dtype)],
        scratch={
            "shared": plgpu.RefUnion(slots, staging_buffer((padded_height, width), x.dtype)),
            "landed": ring.barriers(machine, stages, copies_per_fill=2),
        },
    )
    return out
