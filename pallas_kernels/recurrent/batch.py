"""The description of a ragged batch for a layer with recurrent state."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

NEW_SEQUENCE = -1
"""The read slot of a sequence that starts from zeros."""


class RecurrentBatch(NamedTuple):
    """Where each sequence's tokens and state are. All int32; what lies past the live part is junk.

    Sequence `i < num_seqs` owns the tokens `query_starts[i]:query_starts[i + 1]` of the flat batch, and
    `query_starts[0]` is 0. It starts from row `read_slots[i]` of a pool of states, and leaves its last state
    in row `write_slots[i]`. Where the two differ, the first row stays as it was, so a snapshot costs no copy.
    A sequence without tokens reads and writes nothing.

    Several sequences may read one row. A row that one sequence writes, no other reads or writes.
    """

    query_starts: jax.Array  # [max_seqs + 1]
    num_seqs: jax.Array  # scalar
    read_slots: jax.Array  # [max_seqs]; NEW_SEQUENCE for zeros
    write_slots: jax.Array  # [max_seqs]
    # [tokens], only in training. A new sequence then packs several, and starts from zeros again at each 0.
    offsets: jax.Array | None = None

    def query_lens(self) -> jax.Array:
        """The number of new tokens of each sequence, 0 past the live ones: [max_seqs]."""
        is_live = jnp.arange(len(self.read_slots)) < self.num_seqs
        return jnp.where(is_live, jnp.diff(self.query_starts), 0)
