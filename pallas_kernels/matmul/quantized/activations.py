"""Rounds a product's input to 8 bits, by the scheme that its weight names."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from pagejax.pallas_kernels.matmul.quantized.weight import STORED_AS, QuantizedWeight

_RANGE = {"fp8": (-448, 448), "int8": (-128, 127)}


class Rounded(NamedTuple):
    codes: jax.Array  # [rows, in]
    scales: jax.Array  # float32 [rows, groups of in]


def as_served(weight: QuantizedWeight, has_product: bool) -> QuantizedWeight:
    """The weight, which keeps its scheme only if the chip has a product that takes its codes as they are."""
    is_whole = weight.stored_shape[-1] % (weight.activation_group or 1) == 0
    if has_product and is_whole and weight.activations == weight.kind and weight.zero_points is None:
        return weight
    return weight.replace(activations=None, activation_group=None, input_scale=None)


def round_input(x: jax.Array, weight: QuantizedWeight, group_sizes: jax.Array | None = None) -> Rounded:
    assert weight.activations is not None
    least, most = _RANGE[weight.activations]
    groups = x.astype(jnp.float32).reshape(len(x), -1, weight.activation_group or x.shape[1])
    if weight.input_scale is None:
        scales = (jnp.maximum(abs(groups), 1e-20) / most).max(axis=2)  # in this order it is one kernel
    elif group_sizes is None:
        scales = jnp.broadcast_to(weight.input_scale, groups.shape[:2])
    else:
        by_row = jnp.repeat(weight.input_scale, group_sizes, total_repeat_length=len(x))
        scales = jnp.broadcast_to(by_row[:, None], groups.shape[:2])
    scaled = jnp.clip(groups * (1 / scales)[..., None], least, most).reshape(x.shape)
    codes = scaled if weight.activations == "fp8" else jnp.round(scaled)
    return Rounded(codes.astype(STORED_AS[weight.activations]), scales)
