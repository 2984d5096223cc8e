"""Array operations, spelled so that XLA's CPU compiler fuses and vectorises them. They are right anywhere."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def take(x: jax.Array, index: jax.Array) -> jax.Array:
    """`x[index]`, with an index out of range clamped."""
    return x.at[index].get(mode="clip", wrap_negative_indices=False)


def materialized(x: jax.Array) -> jax.Array:
    """Keeps XLA from rewriting the operations before and after this point as one."""
    return jnp.asarray(lax.optimization_barrier(x))


def short_sum(x: jax.Array, axis: int) -> jax.Array:
    """A float32 sum over a short axis that stays in one loop with the gathers and products before it.

    The rounding changes nothing. Without it XLA hands the sum to a library, which needs its input in memory.
    """
    return jnp.asarray(lax.reduce(x, np.float32(0), lambda a, b: lax.reduce_precision(a + b, 8, 23), (axis,)))


def row_sum(x: jax.Array) -> jax.Array:
    """The sum over the last axis: of whole vectors first, then within the one that is left."""
    return short_sum(materialized(short_sum(_as_vectors(x, 8), x.ndim - 1)), x.ndim - 1)


def row_dot(x: jax.Array, y: jax.Array) -> jax.Array:
    """`row_sum(x * y)`, with the product formed inside the loop of the sum."""
    product = _as_vectors(x, 8) * _as_vectors(y, 8)
    return short_sum(materialized(short_sum(product, x.ndim - 1)), x.ndim - 1)


def row_max(x: jax.Array) -> jax.Array:
    """The maximum over the last axis, of integers in the same order: one of floats is not vectorised."""

    def reorder(bits: jax.Array) -> jax.Array:  # its own inverse
        return bits ^ ((bits >> 31) & 0x7FFFFFFF)

    vector = reorder(reorder(_as_vectors(x, 16).view(jnp.int32)).max(-2))
    return reorder(reorder(vector).max(-1)).view(jnp.float32)


def flat_exp(x: jax.Array) -> jax.Array:
    """`exp`, which over a short last axis would not be vectorised."""
    return materialized(jnp.exp(materialized(x.ravel()))).reshape(x.shape)


def _as_vectors(x: jax.Array, width: int) -> jax.Array:
    return x.reshape(*x.shape[:-1], -1, math.gcd(x.shape[-1], width))
