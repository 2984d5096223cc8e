"""Products with a weight that has one scale for each output, in XLA: the scale can wait for the result."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pagejax.pallas_kernels.matmul.quantized.activations import round_input
from pagejax.pallas_kernels.matmul.quantized.weight import QuantizedWeight, spread


def serves(weight: QuantizedWeight) -> bool:
    is_one_group = weight.scales.shape[-1] == 1 and weight.activation_group is None
    return is_one_group and weight.ndim == 2 and not weight.is_packed and weight.zero_points is None


def multiply(x: jax.Array, weight: QuantizedWeight, dtype: DTypeLike) -> jax.Array:
    scales = spread(weight.scales.astype(jnp.float32), weight.group_shape, (len(weight), 1)).T
    if weight.activations is None:
        values = weight.values.astype(x.dtype)
    else:
        (x, by_token), values = round_input(x, weight), weight.values
        scales *= by_token
    # bfloat16 has the range for the unscaled sums, in half the bytes.
    sums = jnp.int32 if x.dtype == jnp.int8 else dtype if dtype == jnp.bfloat16 else jnp.float32
    return (jnp.einsum("ti,oi->to", x, values, preferred_element_type=sums) * scales).astype(dtype)
