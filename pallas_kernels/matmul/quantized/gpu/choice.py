"""Which code multiplies by a quantised weight on an NVIDIA GPU."""

import functools

import jax
from jax.typing import DTypeLike

from pagejax.pallas_kernels.gpu import Card, attention_backend, current_card, current_dialect, why_unusable
from pagejax.pallas_kernels.matmul.quantized import xla
from pagejax.pallas_kernels.matmul.quantized.activations import as_served, round_input
from pagejax.pallas_kernels.matmul.quantized.gpu.tiling import for_mosaic, for_triton
from pagejax.pallas_kernels.matmul.quantized.weight import QuantizedWeight

# From this many rows on, cuBLAS multiplies: FP8 as it is, or else, in place of each dialect's kernel, a
# weight that is dequantised for it. They follow an H100's times in the GPU report's `quantized.products`.
MANY_ROWS = {"fp8": 64, "triton": 512, "mosaic": 2048}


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
    dialect = _dialect(card, weight)
    if not weight.activations and group_sizes is None and len(x) >= MANY_ROWS[dialect]:
        return None
    tokens = round_input(x, weight, group_sizes) if weight.activations else x

    if dialect == "mosaic":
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


def _dialect(card: Card, weight: QuantizedWeight) -> str:
    """On Hopper, Mosaic's dense 4-bit product has passed its tests and won, whatever attention takes."""
    has_won = card.capability == (9, 0) and weight.kind == "int4" and weight.ndim == 2
    is_open = attention_backend.value == "auto" and not why_unusable("mosaic")
    return "mosaic" if has_won and is_open else current_dialect()
