"""The 8-bit form of K and V: int8 values with one float32 scale per token and head."""

import jax
import jax.numpy as jnp
import numpy as np


def quantize(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """[..., head_dim] -> int8 values [..., head_dim] and float32 scales [...]."""
    x = x.astype(jnp.float32)
    scales = jnp.abs(x).max(-1) / 127
    values = jnp.round(x / jnp.where(scales == 0, 1, scales)[..., None])
    return values.astype(jnp.int8), scales


def dequantize(values: jax.Array, scales: jax.Array) -> jax.Array:
    """The float32 inverse of `quantize`."""
    return values.astype(jnp.float32) * scales[..., None]


def stored_form(k: jax.Array, v: jax.Array, dtype: np.dtype) -> tuple[jax.Array, ...]:
    """K and V as `dtype`, and after them their scales if that is int8."""
    if dtype != jnp.int8:
        return k.astype(dtype), v.astype(dtype)
    (k, k_scales), (v, v_scales) = quantize(k), quantize(v)
    return k, v, k_scales, v_scales
