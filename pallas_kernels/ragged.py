"""Index arithmetic for runs of unequal lengths, in arrays of fixed size."""

import jax
import jax.numpy as jnp


def expand_counts(counts: jax.Array, size: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Counts [2, 1] give owners [0, 0, 1, ...], indices within the owner [0, 1, 0, ...] and the total 3."""
    ends = jnp.cumsum(counts)
    items = jnp.arange(size)
    # No loop, so that XLA merges the copies of this that the layers of one step make.
    owners = jnp.searchsorted(ends, items, side="right", method="compare_all")
    owners = jnp.minimum(owners, len(counts) - 1)
    return owners, items - (ends - counts)[owners], ends[-1]
