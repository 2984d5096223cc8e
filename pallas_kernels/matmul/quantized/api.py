"""The one entry point for a product with a quantised weight."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pagejax.pallas_kernels.matmul.quantized import cpu, reference
from pagejax.pallas_kernels.matmul.quantized.weight import QuantizedWeight


def quantized_matmul(
    x: jax.Array,  # [rows, in]
    weight: QuantizedWeight,
    platform: str | None,
    group_sizes: jax.Array | None = None,  # for experts, as `grouped_matmul` takes them
    *,
    dtype: DTypeLike | None = None,
    interpret: object = False,
    split_over: tuple[str, ...] = (),
) -> jax.Array:
    """[rows, out], in `dtype` or else in that of `x`.

    With a platform, the arguments are one device's. With none it suits any device and sharding, rounds no
    activation, and can be differentiated by `x`.

    Inside `shard_map`, `split_over` names the mesh axes that may split `in`. A weight's `order` is never
    split, since it reaches into the other shards of `x`.
    """
    dtype = dtype or x.dtype
    # A backend meets no order, and may round the activations whenever the weight names a scheme for them.
    if weight.order is not None:
        order, width = weight.order, x.shape[1]
        if order.shape[-1] > width:
            order = lax.dynamic_slice_in_dim(order, lax.axis_index(split_over) * width, width, axis=-1)
            x = lax.all_gather(x, split_over, axis=1, tiled=True)
        x, weight = _in_stored_order(x, order, group_sizes), weight.replace(order=None)
    if x.dtype == jnp.float32:
        weight = weight.replace(activations=None, activation_group=None, input_scale=None)
    if platform == "cpu" and cpu.serves(x, weight):
        return cpu.multiply(x, weight, group_sizes).astype(dtype)
    if group_sizes is None:
        return _dense(x, weight, platform, dtype, interpret)
    return _grouped(x, weight, group_sizes, platform, interpret).astype(dtype)


def _dense(
    x: jax.Array, weight: QuantizedWeight, platform: str | None, dtype: DTypeLike, interpret: object
) -> jax.Array:
    return reference.multiply(x, weight, dtype)


def _grouped(
    x: jax.Array, weights: QuantizedWeight, group_sizes: jax.Array, platform: str | None, interpret: object
) -> jax.Array:
    return reference.multiply_grouped(x, weights, group_sizes, differentiable=platform is None)


def _in_stored_order(x: jax.Array, order: jax.Array, group_sizes: jax.Array | None) -> jax.Array:
    if group_sizes is None:
        return jnp.take(x, order, axis=1, mode="clip")
    group_of_row = jnp.repeat(jnp.arange(len(order)), group_sizes, total_repeat_length=len(x))
    return jnp.take_along_axis(x, order[group_of_row], axis=1, mode="clip")
