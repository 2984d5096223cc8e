"""Grouped matrix products whose work follows the rows that each group really has.

`lax.ragged_dot` does that only on a TPU. On a CPU or a GPU it multiplies every row by every group's matrix.
"""

import jax
from jax import lax

from pagejax.pallas_kernels.cpu import calls as cpu
from pagejax.pallas_kernels.gpu import current_dialect, why_unusable
from pagejax.pallas_kernels.matmul.grouped import xla
from pagejax.pallas_kernels.matmul.quantized import api as quantized
from pagejax.pallas_kernels.matmul.quantized.weight import QuantizedWeight, Weight


def grouped_matmul(
    x: jax.Array,  # [rows, in], sorted by group
    weights: Weight,  # [groups, in, out]: with [out, in] a TPU would transpose them all in every step
    group_sizes: jax.Array,  # int32 [groups], summing to `rows` at most
    platform: str | None,
    *,
    interpret: object = False,
    split_over: tuple[str, ...] = (),  # see `quantized_matmul`
) -> jax.Array:
    """[rows, out]. Rows past the last group hold junk. With no platform it is differentiable.

    On a GPU it is written in the dialect of `gpu.attention_backend`, or else in the one that "auto" means.
    What the Mosaic kernel does not serve goes to Triton, or where JAX has none to XLA's loop.
    """
    if isinstance(weights, QuantizedWeight):
        return quantized.quantized_matmul(
            x, weights, platform, group_sizes, interpret=interpret, split_over=split_over
        )
    match platform:
        case "tpu":
            return lax.ragged_dot(x, weights, group_sizes)
        case "gpu" | "cuda":
            return _on_gpu(x, weights, group_sizes, interpret)
        case "cpu" if cpu.serves_grouped(x, weights):
            return cpu.grouped(x, weights, group_sizes).astype(x.dtype)
        case "cpu":
            return xla.tile_by_tile(x, weights, group_sizes)
        case _:
            return xla.all_tiles_at_once(x, weights, group_sizes)


def _on_gpu(x: jax.Array, weights: jax.Array, group_sizes: jax.Array, interpret: object) -> jax.Array:
    """Each dialect is imported only here, since not every JAX has both."""
    if current_dialect() == "mosaic":
        from pagejax.pallas_kernels.matmul.grouped import mosaic

        if mosaic.serves(x, weights):
            return mosaic.multiply(x, weights, group_sizes, interpret)
    if why_unusable("triton"):
        return xla.tile_by_tile(x, weights, group_sizes)
    from pagejax.pallas_kernels.matmul.grouped import triton

    return triton.multiply(x, weights, group_sizes, bool(interpret))
