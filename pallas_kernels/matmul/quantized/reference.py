"""The product with the dequantised weight, which every backend is held to. It runs anywhere."""

from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pagejax.pallas_kernels.matmul.grouped import xla as grouped
from pagejax.pallas_kernels.matmul.quantized.weight import QuantizedWeight


def multiply(x: jax.Array, weight: QuantizedWeight, dtype: DTypeLike) -> jax.Array:
    def product(x: jax.Array, weight: QuantizedWeight) -> jax.Array:
        return jnp.einsum("ti,oi->to", x, weight.dequantize(x.dtype), preferred_element_type=dtype)

    return _just_in_time(product, x, weight)


def multiply_grouped(
    x: jax.Array, weights: QuantizedWeight, group_sizes: jax.Array, *, differentiable: bool
) -> jax.Array:
    """The loop dequantises only the experts that have rows, one at a time."""
    weights = weights.replace(dtype=x.dtype)
    if differentiable:
        return _just_in_time(grouped.all_tiles_at_once, x, weights, group_sizes)
    return grouped.tile_by_tile(x, weights, group_sizes)


def after(x: jax.Array, weight: QuantizedWeight) -> QuantizedWeight:
    """The same weight, which cannot be dequantised before `x` is there.

    Else XLA may dequantise every layer at the start of a program. On a CPU it does, through any barrier.
    """
    corner = jax.lax.stop_gradient(x[:1, :1]).sum()
    always = jnp.isnan(corner) | (corner >= -jnp.inf)
    return weight.replace(scales=jnp.where(always, weight.scales, jnp.ones_like(weight.scales)))


def _just_in_time(
    product: Callable[..., jax.Array], x: jax.Array, weight: QuantizedWeight, *others: jax.Array
) -> jax.Array:
    """`product(x, weight, *others)`, whose gradient dequantises again and so keeps no layer's floats."""
    like_x = jax.ShapeDtypeStruct(x.shape, x.dtype)

    def forward(x: jax.Array, weight: QuantizedWeight, others: Any) -> tuple[jax.Array, Any]:
        return product(x, after(x, weight), *others), (weight, others)

    def backward(kept: Any, cotangent: jax.Array) -> tuple[jax.Array, None, None]:
        weight, others = after(cotangent, kept[0]), kept[1]
        _, pull_back = jax.vjp(lambda x: product(x, weight, *others), jnp.zeros_like(like_x))
        return pull_back(cotangent)[0], None, None

    function = jax.custom_vjp(lambda *arguments: forward(*arguments)[0])
    function.defvjp(forward, backward)
    return function(x, weight.replace(scales=_frozen(weight.scales)), others)


@jax.custom_jvp
def _frozen(scales: jax.Array) -> jax.Array:
    return scales


@_frozen.defjvp
def _refuse_gradient(*_: Any) -> NoReturn:
    """It would be zeros, and a trainer would not notice."""
    raise TypeError(
        "A quantised weight has no gradient. Differentiate by the float weights only, or dequantize() it."
    )
