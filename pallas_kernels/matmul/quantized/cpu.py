"""Which quantised products the C++ kernels serve, and how they are called."""

import functools

import jax
import jax.numpy as jnp

from pagejax.pallas_kernels.cpu import build, calls
from pagejax.pallas_kernels.matmul.quantized.weight import STORED_AS, QuantizedWeight, num_groups

_INPUT_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)
_SCALE_DTYPES = (*_INPUT_DTYPES, jnp.float8_e8m0fnu)
_MAX_INTEGER_DEPTH = 2**31 // 128**2 - 1  # so that int32 holds any sum


def serves(x: jax.Array, weight: QuantizedWeight) -> bool:
    """The kernels read 32 bits at a time, which must not straddle two rows or two groups."""
    depth, per_word = weight.stored_shape[-1], _per_word(weight)
    scales, zero_points = weight.scales, weight.zero_points
    return (
        x.dtype in _INPUT_DTYPES
        and x.shape[1:] == (depth,)
        and depth % per_word == min(weight.group_shape[1], depth) % per_word == 0
        and weight.values.dtype == STORED_AS[weight.kind]
        and weight.values.size > 0
        and scales.dtype in _SCALE_DTYPES
        and scales.shape == num_groups(weight.stored_shape, weight.group_shape)
        and (zero_points is None or (zero_points.dtype, zero_points.shape) == (jnp.int8, scales.shape))
        and (zero_points is None or weight.kind.startswith("int"))
        and build.is_enabled(build.QUANTIZED)
    )


def multiply(x: jax.Array, weight: QuantizedWeight, group_sizes: jax.Array | None = None) -> jax.Array:
    """float32 [rows, out]. With `group_sizes` the weight is that of experts."""
    if group_sizes is not None and group_sizes.shape != (len(weight),):
        raise ValueError(f"{len(weight)} experts need as many group sizes, got shape {group_sizes.shape}.")
    optional = [] if weight.zero_points is None else [weight.zero_points]
    optional += [] if group_sizes is None else [group_sizes.astype(jnp.int32)]
    group_rows, group_depth = map(min, weight.group_shape, weight.stored_shape[-2:])
    call = functools.partial(
        calls.quantized,
        kind=weight.kind,
        group_rows=group_rows,
        group_words=group_depth // _per_word(weight),
        is_16_bit=x.dtype != jnp.float32,
    )
    floats = x.astype(jnp.float32)
    if not _multiplies_integers(weight):
        return call(floats, weight.values, weight.scales, *optional)
    scales = _input_scales(floats, weight, group_sizes)
    integers = jnp.clip(jnp.round(floats / jnp.where(scales == 0, 1, scales)), -128, 127).astype(jnp.int8)
    return call(integers, weight.values, weight.scales, *optional) * scales


def _per_word(weight: QuantizedWeight) -> int:
    return 8 if weight.is_packed else 4


def _multiplies_integers(weight: QuantizedWeight) -> bool:
    """Other schemes gain nothing from rounding on a CPU, so their activations stay as they are."""
    depth = weight.stored_shape[-1]
    return (
        weight.kind == weight.activations == "int8"
        and weight.zero_points is None
        and min(weight.group_shape[1], weight.activation_group or depth, _MAX_INTEGER_DEPTH) >= depth
        and build.has_int8_products()
    )


def _input_scales(x: jax.Array, weight: QuantizedWeight, group_sizes: jax.Array | None) -> jax.Array:
    """[rows, 1]. That of a row with a NaN or an infinity is one too, since int8 cannot say so."""
    if (scales := weight.input_scale) is None:
        scales = abs(x).max(axis=1, keepdims=True) / 127  # which on a CPU may pass over a NaN
    elif group_sizes is not None:
        scales = jnp.repeat(scales, group_sizes, total_repeat_length=len(x))[:, None]
    return jnp.where(jnp.isfinite(x).all(axis=1, keepdims=True), scales, jnp.nan)
