"""The arithmetic that the backends share, above all the delta rule of one head, for a token and for a chunk.

A state S is float32 [value_dim, key_dim]. A token makes it `decay * S + u k^T`, and reads `S q` from that.
Its update is `u = beta * (v - decay * S k)`. In a chunk, each update depends linearly on the earlier ones, so
all follow from the inverse of one triangular matrix.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

_LENGTH_EPS = 1e-6


class Part(NamedTuple):
    """Neighbouring channels of the convolution, which it gives as [tokens, heads, dim]."""

    heads: int
    dim: int
    activation: Callable[[jax.Array], jax.Array]
    length: float | None = None  # each head is then scaled to this

    def finish(self, sums: jax.Array, lay_out: Callable[[jax.Array], jax.Array] = lambda x: x) -> jax.Array:
        """Of float32 [heads, dim]. Mosaic must be told the layout of a broadcast."""
        x = self.activation(sums)
        if self.length is None:
            return x
        scales = lax.rsqrt((x * x).sum(axis=1) + _LENGTH_EPS) * self.length
        return x * lay_out(lax.broadcast_in_dim(scales, x.shape, (0,)))


class Tokens(NamedTuple):
    """The inputs of the rule, with these shapes for a flat batch."""

    q: jax.Array  # [tokens, key_heads, key_dim]
    k: jax.Array  # likewise
    v: jax.Array  # [tokens, value_heads, value_dim]
    log_decay: jax.Array  # float32 [tokens, value_heads]
    beta: jax.Array  # likewise


def one_token(state: jax.Array, token: Tokens) -> tuple[jax.Array, jax.Array]:
    """The output and the next state. `v` and the output are columns, and all other inputs rows or scalars."""
    state *= jnp.exp(token.log_decay)
    state += (token.v - (state * token.k).sum(axis=-1, keepdims=True)) * (token.beta * token.k)
    return (state * token.q).sum(axis=-1, keepdims=True), state


def one_chunk(
    state: jax.Array, chunk: Tokens, is_own: jax.Array, restarts: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """The outputs and the last state. All else is [tokens, n], and rows that are not `is_own` may be junk.

    A token that `restarts` forgets all before it.
    """
    q, k, v, log_decay, beta = (jnp.where(is_own, x.astype(jnp.float32), 0) for x in chunk)
    row, column = (lax.broadcasted_iota(jnp.int32, (len(q), len(q)), axis) for axis in (0, 1))
    so_far_by_column = jnp.where(row <= column, log_decay, 0).sum(axis=0, keepdims=True)
    so_far = jnp.where(row == column, so_far_by_column, 0).sum(axis=1, keepdims=True)
    between = jnp.exp(jnp.where(row >= column, so_far - so_far_by_column, -jnp.inf))
    # What is left of the first state at each token, and of each token's update at the end.
    from_start, to_end = jnp.exp(so_far), jnp.exp(log_decay.sum() - so_far)
    # As a row, since a TPU kernel broadcasts along one axis at a time.
    kept = jnp.exp(jnp.broadcast_to(log_decay, k.shape).sum(axis=0, keepdims=True))
    if restarts is not None:
        runs = jnp.cumsum(restarts & is_own, axis=0)
        between, kept = between * (runs == runs.T), kept * (runs[-1] == 0)
        from_start, to_end = from_start * (runs == 0), to_end * (runs == runs[-1])

    inverse = _inverse(beta * between * _product(k, k, 1, 1), row, column)
    updates = _product(inverse, beta * (v - from_start * _product(k, state, 1, 1)))
    out = from_start * _product(q, state, 1, 1) + _product(between * _product(q, k, 1, 1), updates)
    return out, kept * state + _product(to_end * updates, k, 0, 0)


def joins_blocks(row: jax.Array, column: jax.Array, size: int) -> jax.Array:
    """Where a lower triangle joins two diagonal blocks of `size`, a power of two, to one of twice that."""
    return (row > column) & ((row ^ column) >= size) & ((row ^ column) < 2 * size)


def _inverse(lower: jax.Array, row: jax.Array, column: jax.Array) -> jax.Array:
    """The inverse of 1 plus what is below the diagonal, by doubling the blocks that are inverted.

    The shorter series of powers would cancel huge terms where keys repeat.
    """
    inverse = jnp.where(row == column, 1.0, jnp.where(joins_blocks(row, column, 1), -lower, 0))
    for level in range(1, (len(lower) - 1).bit_length()):
        corners = jnp.where(joins_blocks(row, column, 2**level), lower, 0)
        inverse -= _product(_product(inverse, corners), inverse)
    return inverse


def _product(a: jax.Array, b: jax.Array, a_axis: int = 1, b_axis: int = 0) -> jax.Array:
    return lax.dot_general(a, b, (((a_axis,), (b_axis,)), ((), ())), preferred_element_type=jnp.float32)
