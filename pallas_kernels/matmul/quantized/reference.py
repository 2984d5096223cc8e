"""The product with the dequantised weight, which every backend is held to. It runs anywhere."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pagejax.pallas_kernels.matmul.grouped import xla as grouped
from pagejax.pallas_kernels.matmul.quantized.weight import QuantizedWeight


def multiply(x: jax.Array, weight: QuantizedWeight, dtype: DTypeLike) -> jax.Array:
    @jax.checkpoint  # or a gradient would keep every layer's floats
    def product(x: jax.Array, weight: QuantizedWeight) -> jax.Array:
        x, weight = lax.optimization_barrier((x, weight))
        return jnp.einsum("ti,oi->to", x, weight.dequantize(x.dtype), preferred_element_type=dtype)

    return jnp.asarray(product(x, weight))


def multiply_grouped(
    x: jax.Array, weights: QuantizedWeight, group_sizes: jax.Array, *, differentiable: bool
) -> jax.Array:
    """The loop dequantises only the experts that have rows, one at a time."""
    product = jax.checkpoint(grouped.all_tiles_at_once) if differentiable else grouped.tile_by_tile
    return jnp.asarray(product(x, weights.replace(dtype=x.dtype), group_sizes))
