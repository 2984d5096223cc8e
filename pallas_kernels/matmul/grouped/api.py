"""Grouped matrix products whose work follows the rows that each group really has.

`lax.ragged_dot` does that only on a TPU. On a CPU or a GPU it multiplies every row by every group's matrix.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pagejax.pallas_kernels.attention.batch import expand_counts


class _Tiles(NamedTuple):
    """Runs of rows that each lie in one group. The arrays are [the most tiles that any grouping needs]."""

    group: jax.Array
    start: jax.Array
    length: jax.Array  # 0 past the live tiles
    num_live: jax.Array  # scalar


def grouped_matmul(
    x: jax.Array,  # [rows, in], sorted by group
    weights: jax.Array,  # [groups, in, out]: with [out, in] a TPU would transpose them all in every step
    group_sizes: jax.Array,  # int32 [groups]
    platform: str | None,
    *,
    interpret: bool = False,
) -> jax.Array:
    """[rows, out]. Rows past the last group hold junk. With no platform it is differentiable."""
    match platform:
        case "tpu":
            return lax.ragged_dot(x, weights, group_sizes)
        case "gpu" | "cuda":
            return _triton(x, weights, group_sizes, interpret)
        case "cpu":
            return _tile_by_tile(x, weights, group_sizes)
        case _:
            return _all_tiles_at_once(x, weights, group_sizes)


def _plan(group_sizes: jax.Array, num_rows: int, height: int) -> _Tiles:
    max_tiles = min(num_rows, num_rows // height + len(group_sizes))
    group, index, num_live = expand_counts(-(-group_sizes // height), max_tiles)
    start = (jnp.cumsum(group_sizes) - group_sizes)[group] + index * height
    length = jnp.clip(group_sizes[group] - index * height, 0, height)
    return _Tiles(group, start, length, num_live)


def _height(num_rows: int, num_groups: int, least: int) -> int:
    """A power of two above the mean group, so that most groups read their matrix once."""
    return min(max(1 << (num_rows // num_groups).bit_length(), least), 128)


def _all_tiles_at_once(x: jax.Array, weights: jax.Array, group_sizes: jax.Array) -> jax.Array:
    height = -(-len(x) // len(weights))
    tiles, offsets = _plan(group_sizes, len(x), height), jnp.arange(height)
    rows = jnp.where(offsets < tiles.length[:, None], tiles.start[:, None] + offsets, len(x))
    products = x.at[rows].get(mode="fill", fill_value=0) @ weights[tiles.group]
    return jnp.zeros((len(x), weights.shape[2]), x.dtype).at[rows].add(products, mode="drop")


def _tile_by_tile(x: jax.Array, weights: jax.Array, group_sizes: jax.Array) -> jax.Array:
    height = _height(len(x), len(weights), least=4)
    tiles, padded = _plan(group_sizes, len(x), height), jnp.pad(x, ((0, height), (0, 0)))

    # A short tile spills into the next one's rows, which that one then overwrites.
    def multiply(tile: jax.Array, out: jax.Array) -> jax.Array:
        rows = lax.dynamic_slice_in_dim(padded, tiles.start[tile], height)
        return lax.dynamic_update_slice_in_dim(out, rows @ weights[tiles.group[tile]], tiles.start[tile], 0)

    out = lax.fori_loop(0, tiles.num_live, multiply, jnp.zeros((len(padded), weights.shape[2]), x.dtype))
    return jnp.asarray(out[: len(x)])


def _triton(x: jax.Array, weights: jax.Array, group_sizes: jax.Array, interpret: bool) -> jax.Array:
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import triton as plgpu

    (num_rows, size_in), size_out = x.shape, weights.shape[2]
    height = _height(num_rows, len(weights), least=16)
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

    tiles = _plan(group_sizes, num_rows, height)
    out = pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct((num_rows, size_out), x.dtype),
        grid=(pl.cdiv(size_out, width), len(tiles.group)),
        compiler_params=plgpu.CompilerParams(num_warps=8 if height == 128 else 4, num_stages=3),
        interpret=interpret,
        name="grouped_matmul",
    )(tiles.group, tiles.start, tiles.length, x, weights)
    return jnp.asarray(out)
