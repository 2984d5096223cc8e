"""The one operation behind every dense product of the built-in models."""

import math
import os

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pagejax.pallas_kernels.cpu import calls as cpu
from pagejax.pallas_kernels.matmul.quantized.api import quantized_matmul
from pagejax.pallas_kernels.matmul.quantized.weight import QuantizedWeight, Weight

_FEW_TOKENS = 64
_MAX_PARTS = 8


def dense_matmul(
    x: jax.Array,  # [tokens, in]
    weight: Weight,  # [out, in]
    platform: str | None,
    *,
    token_shards: int = 1,
    weight_shards: int = 1,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """[tokens, out], in `dtype` if there is one. With no platform it suits any device and sharding."""
    if isinstance(weight, QuantizedWeight):
        return quantized_matmul(
            x, weight, platform if token_shards == weight_shards == 1 else None, dtype=dtype
        )
    if platform == "cpu":
        if token_shards == weight_shards == 1 and cpu.serves_linear(x, weight):
            return cpu.linear(x, weight).astype(dtype or jnp.result_type(x, weight))
        if len(x) == weight_shards == 1:
            return _one_token_on_cpu(x, weight, dtype)
        if len(x) <= _FEW_TOKENS * token_shards:
            return _few_tokens_on_cpu(x, weight, dtype)
    return jnp.einsum("ti,oi->to", x, weight, preferred_element_type=dtype)


def _few_tokens_on_cpu(x: jax.Array, weight: jax.Array, dtype: DTypeLike | None) -> jax.Array:
    """XLA's product is then faster with the weight on the left. The barriers keep it there."""
    product = jnp.matmul(weight, lax.optimization_barrier(x.T), preferred_element_type=dtype)
    return jnp.transpose(lax.optimization_barrier(product))


def _one_token_on_cpu(x: jax.Array, weight: jax.Array, dtype: DTypeLike | None) -> jax.Array:
    """XLA gives a matrix-vector product one core, which cannot fill the memory bus, but spreads a batch."""
    num_parts = math.gcd(len(weight), os.cpu_count() or 1, _MAX_PARTS)
    parts = weight.reshape(num_parts, -1, weight.shape[1])
    copies = lax.optimization_barrier(jnp.broadcast_to(x, (num_parts, x.shape[1])))
    product = jnp.einsum("poi,pi->po", parts, copies, preferred_element_type=dtype)
    return jnp.reshape(lax.optimization_barrier(product), (1, -1))
