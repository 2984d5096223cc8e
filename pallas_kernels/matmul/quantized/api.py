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
    # In float32 the result is that of the dequantised weight, which no tensor core gives.
    if x.dtype != jnp.float32 and platform in ("gpu", "cuda", "tpu"):
        from pagejax.pallas_kernels.matmul.quantized import tpu
        from pagejax.pallas_kernels.matmul.quantized.gpu import choice

        multiply = tpu.multiply if platform == "tpu" else choice.multiply
        if (product := multiply(x, weight, group_sizes, dtype, interpret)) is not None:
            return jnp.asarray(product)
    if group_sizes is None:
        return reference.multiply(x, weight, dtype)
    return reference.multiply_grouped(x, weight, group_sizes, differentiable=platform is None).astype(dtype)


def _in_stored_order(x: jax.Array, order: jax.Array, group_sizes: jax.Array | None) -> jax.Array:
    if group_sizes is None:
        return jnp.take(x, order, axis=1, mode="clip")
    group_of_row = jnp.repeat(jnp.arange(len(order)), group_sizes, total_repeat_length=len(x))
    return jnp.take_along_axis(x, order[group_of_row], axis=1, mode="clip")
