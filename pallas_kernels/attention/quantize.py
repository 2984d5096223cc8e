"""The 8-bit forms of K and V: int8 or FP8 values, with one float32 scale per token and head.

FP8 is e4m3 kept as its bits in int8, so that a cache moves alike in both forms, on chips without FP8 too.
Subnormals are written as zero and a NaN goes into the scale, which makes `widen` three plain instructions.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

INT8, FP8 = np.dtype(np.int8), np.dtype(jnp.float8_e4m3fn)

_FP8_MAX, _FP8_MIN_NORMAL, _FP8_BIAS, _FP8_MANTISSA_BITS = 448, 2**-6, 7, 3


def has_scales(dtype: np.dtype) -> bool:
    return dtype in (INT8, FP8)


def stored_dtype(dtype: np.dtype) -> np.dtype:
    return INT8 if has_scales(dtype) else dtype


def quantize(x: jax.Array, form: np.dtype) -> tuple[jax.Array, jax.Array]:
    """[..., head_dim] -> int8 values [..., head_dim] and float32 scales [...]."""
    x = x.astype(jnp.float32)
    scales = jnp.abs(x).max(-1) / (_FP8_MAX if form == FP8 else 127)
    values = x / jnp.where(scales == 0, 1, scales)[..., None]
    if form == INT8:
        return jnp.round(values).astype(INT8), scales
    values = jnp.where(jnp.abs(values) >= _FP8_MIN_NORMAL, jnp.clip(values, -_FP8_MAX, _FP8_MAX), 0)
    return values.astype(FP8).view(INT8), scales


def widen(values: jax.Array, form: np.dtype, dtype: DTypeLike) -> jax.Array:
    """The stored values of a cache of dtype `form` as floats, without their scales. Kernels call it too."""
    if form != FP8:
        return values.astype(dtype)
    # Sign, exponent and mantissa move to their places in the wider float, and a product mends the bias.
    wide = jnp.finfo(dtype)  # type: ignore[no-untyped-call]
    integer = np.dtype(f"int{wide.bits}")
    shift = wide.nmant - _FP8_MANTISSA_BITS
    bits = (values.astype(integer) << shift) & (np.iinfo(integer).min | 0x7F << shift)
    return lax.bitcast_convert_type(bits, dtype) * 2.0 ** (wide.maxexp - 1 - _FP8_BIAS)


def dequantize(values: jax.Array, scales: jax.Array, form: np.dtype = INT8) -> jax.Array:
    """The float32 inverse of `quantize`."""
    return widen(values, form, jnp.float32) * scales[..., None]


def stored_form(k: jax.Array | None, v: jax.Array | None, dtype: np.dtype) -> tuple[jax.Array, ...]:
    """Those of K and V that are given as a cache of `dtype` stores them, and after them any scales."""
    given = [x for x in (k, v) if x is not None]
    if not has_scales(dtype):
        return tuple(x.astype(dtype) for x in given)
    pairs = [quantize(x, dtype) for x in given]
    return *(values for values, _ in pairs), *(scales for _, scales in pairs)


def from_stored_form(
    stored: tuple[jax.Array, ...], dtype: np.dtype, value_dim: int | None
) -> tuple[jax.Array, jax.Array]:
    """K and V again, in float32 if they had scales. `value_dim` is that of a latent cache."""
    if has_scales(dtype):
        count = len(stored) // 2
        stored = tuple(dequantize(*pair, dtype) for pair in zip(stored[:count], stored[count:], strict=True))
    return stored[0], stored[-1][..., :value_dim]
