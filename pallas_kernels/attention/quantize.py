"""The 8-bit form of K and V: int8 values with one float32 scale per token and head."""

import jax
import jax.numpy as jnp


def quantize(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """[..., head_dim] -> int8 values [..., head_dim] and float32 scales [...]."""
    x = x.astype(jnp.float32)
    scales = jnp.abs(x).max(-1) / 127
    values = jnp.round(x / jnp.where(scales == 0, 1, scales)[..., None])
    return values.astype(jnp.int8), scales


def dequantize(values: jax.Array, scales: jax.Array) -> jax.Array:
    """The float32 inverse of `quantize`."""
    return values.astype(jnp.float32) * scales[..., None]
