"""Grouped matrix products whose work follows the rows that each group really has.

`lax.ragged_dot` does that only on a TPU. On a CPU or a GPU it multiplies every row by every group's matrix.
"""

import jax
from jax import lax

from pagejax.pallas_kernels.matmul.grouped import xla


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
            from pagejax.pallas_kernels.matmul.grouped import triton  # which not every JAX has

            return triton.multiply(x, weights, group_sizes, interpret)
        case "cpu":
            return xla.tile_by_tile(x, weights, group_sizes)
        case _:
            return xla.all_tiles_at_once(x, weights, group_sizes)
