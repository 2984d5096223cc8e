"""Which code multiplies by a quantised weight on an NVIDIA GPU."""

import functools

import jax
from jax.typing import DTypeLike

from pagejax.pallas_kernels.gpu import current_card, current_dialect, why_unusable
from pagejax.pallas_kernels.matmul.quantized import xla
from pagejax.pallas_kernels.matmul.quantized.activations import as_served, round_input
from pagejax.pallas_kernels.matmul.quantized.gpu.tiling import for_mosaic, for_triton
from pagejax.pallas_kernels.matmul.quantized.weight import QuantizedWeight

# From this many rows on, cuBLAS multiplies: FP8 as it is, or else a weight that is dequantised for it.
# They are estimates, which the GPU report's part `quantized.products` puts to the test.
MANY_ROWS = {"fp8": 128, "dequantised": 1024}


@functools.partial(jax.jit, static_argnames=("dtype", "interpret"))  # so that the layers share one lowering
def multiply(
    x: jax.Array, weight: QuantizedWeight, group_sizes: jax.Array | None, dtype: DTypeLike, interpret: object
) -> jax.Array | None:
    """Each dialect is imported only here, since not every JAX has both."""
    card = current_card()
    if card.capability < (8, 0):
        return None
    weight = as_served(weight, has_product=weight.kind == "fp8" and card.capability >= (8, 9))
    if weight.activations and xla.serves(weight) and len(x) >= MANY_ROWS["fp8"]:
        return xla.multiply(x, weight, dtype)
    if not weight.activations and group_sizes is None and len(x) >= MANY_ROWS["dequantised"]:
        return None
    tokens = round_input(x, weight, group_sizes) if weight.activations else x

    if current_dialect() == "mosaic":
        from pagejax.pallas_kernels.matmul.quantized.gpu import mosaic
        from pagejax.pallas_kernels.mosaic.machine import Machine

        if mosaic.serves(machine := Machine(card, interpret), weight):
            tiling = for_mosaic(card, len(x), weight)
            return mosaic.multiply(machine, tokens, weight, group_sizes, dtype, tiling)
    if why_unusable("triton"):
        return None
    from pagejax.pallas_kernels.matmul.quantized.gpu import triton

    if not triton.serves(weight):
        return None
    tiling = for_triton(card, len(x), weight)
    return triton.multiply(tokens, weight, group_sizes, dtype, bool(interpret), tiling)
