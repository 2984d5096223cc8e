"""The sequences and chunks that a kernel works on. All layers plan alike, so XLA keeps one copy."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pagejax.pallas_kernels.cpu.xla_ops import materialized, take
from pagejax.pallas_kernels.ragged import expand_counts
from pagejax.pallas_kernels.recurrent.batch import NEW_SEQUENCE, RecurrentBatch


class Runs(NamedTuple):
    """Ranges of tokens, each within one sequence. All int32 [runs]; those past the live ones are empty."""

    start: jax.Array
    end: jax.Array
    read_slot: jax.Array
    write_slot: jax.Array

    @property
    def is_live(self) -> jax.Array:
        return self.end > self.start


def sequences(
    batch: RecurrentBatch, num_tokens: int, shortest: int = 1, longest: int | None = None
) -> tuple[Runs, jax.Array]:
    """The sequences with so many new tokens, in order, and their number."""
    lens = batch.query_lens()
    is_chosen = (lens >= shortest) & (lens <= (longest or num_tokens))
    size = max(min(len(lens), num_tokens // shortest), 1)
    seqs, _, count = expand_counts(is_chosen.astype(jnp.int32), size)
    starts = batch.query_starts[:-1]
    columns = (starts, starts + lens, batch.read_slots, batch.write_slots)
    return Runs(*(jnp.where(jnp.arange(size) < count, column[seqs], 0) for column in columns)), count


def chunks(runs: Runs, num_tokens: int, size: int, *, aligned: bool = False) -> tuple[Runs, jax.Array]:
    """Cuts each run into chunks of `size` tokens at most, all with the slots of their run.

    Cuts are counted from the run's start or, if `aligned`, from that of the flat batch.
    """
    origins = runs.start - runs.start % size if aligned else runs.start
    most = -(-num_tokens // size) + len(runs.start) - 1
    owners, indices, count = expand_counts(-((origins - runs.end) // size), most)
    start, end, read_slot, write_slot = (column[owners] for column in runs)
    cut = origins[owners] + indices * size
    columns = (jnp.maximum(start, cut), jnp.minimum(end, cut + size), read_slot, write_slot)
    return Runs(*(jnp.where(jnp.arange(most) < count, column, 0) for column in columns)), count


def read_states(pool: jax.Array, slots: jax.Array) -> jax.Array:
    """`pool[slots]`, with zeros for a new sequence."""
    if slots.size == 1:  # a CPU's compiler drops barriers, but fuses nothing across a branch
        shape = (*slots.shape, *pool.shape[1:])
        return lax.cond(  # type: ignore[no-any-return]
            slots.reshape(()) == NEW_SEQUENCE, lambda: jnp.zeros(shape, pool.dtype), lambda: take(pool, slots)
        )
    is_new = (slots == NEW_SEQUENCE).reshape(slots.shape + (1,) * (pool.ndim - 1))
    # Fused into several readers, this would be unordered with the write, and XLA would copy the whole pool.
    return materialized(jnp.where(is_new, 0, take(pool, slots)))


def set_rows(array: jax.Array, places: jax.Array, rows: jax.Array, where: jax.Array) -> jax.Array:
    return array.at[jnp.where(where, places, len(array))].set(rows.astype(array.dtype), mode="drop")
