"""The grouped product for NVIDIA GPUs, in Pallas's Triton dialect."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plgpu

from pagejax.pallas_kernels.matmul.grouped.tiles import plan_tiles, tile_height


def multiply(x: jax.Array, weights: jax.Array, group_sizes: jax.Array, interpret: bool) -> jax.Array:
    (num_rows, size_in), size_out = x.shape, weights.shape[2]
    height = tile_height(num_rows, len(weights), least=16)
    # Few rows wait on memory and want many narrow programs; many rows want large tensor-core tiles.
    width, depth = (64, 256 // x.itemsize) if height <= 32 else (128, 128 // x.itemsize)
    precision = lax.Precision.HIGHEST if x.dtype == jnp.float32 else lax.Precision.DEFAULT

    def within(indices: jax.Array, block: int, size: int) -> jax.Array:
        return indices < size if size % block else jnp.full(indices.shape, True)

    def kernel(group_ref: Any, start_ref: Any, length_ref: Any, x_ref: Any, w_ref: Any, out_ref: Any) -> None:
        tile = pl.program_id(1)
        group, start, length = group_ref[tile], start_ref[tile], length_ref[tile]
        rows, is_row = start + jnp.arange(height)[:, None], jnp.arange(height)[:, None] < length
        columns = pl.program_id(0) * width + jnp.arange(width)[None, :]
        is_column = within(columns, width, size_out)

        def accumulate(block: jax.Array, total: jax.Array) -> jax.Array:
            inner = block * depth + jnp.arange(depth)
            is_inner = within(inner, depth, size_in)
            a = plgpu.load(x_ref.at[rows, inner[None, :]], mask=is_row & is_inner[None, :], other=0)
            b = plgpu.load(
                w_ref.at[group, inner[:, None], columns], mask=is_inner[:, None] & is_column, other=0
            )
            return total + jnp.dot(a, b, precision=precision, preferred_element_type=jnp.float32)

        @pl.when(length > 0)
        def _() -> None:
            total = lax.fori_loop(
                0, pl.cdiv(size_in, depth), accumulate, jnp.zeros((height, width), jnp.float32)
            )
            plgpu.store(out_ref.at[rows, columns], total.astype(x.dtype), mask=is_row & is_column)

    tiles = plan_tiles(group_sizes, num_rows, height)
    out = pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((num_rows, size_out), x.dtype),
        grid=(pl.cdiv(size_out, width), len(tiles.group)),
        compiler_params=plgpu.CompilerParams(num_warps=8 if height == 128 else 4, num_stages=3),
        interpret=interpret,
        name="grouped_matmul",
    )(tiles.group, tiles.start, tiles.length, x, weights)
    return jnp.asarray(out)
