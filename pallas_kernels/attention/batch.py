"""The description of a ragged batch, and the index arithmetic that the backends share."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from pagejax.pallas_kernels.ragged import expand_counts


class PagedBatch(NamedTuple):
    """Where each sequence's tokens and pages are. All int32; what lies past the live part is junk.

    Sequence `i < num_seqs` owns the tokens `query_starts[i]:query_starts[i + 1]` of the flat batch, which
    are the last of its `kv_lens[i]` tokens. `query_starts[0]` is 0. Prefills and decodes come in any order.
    """

    page_table: jax.Array  # [max_seqs, max_pages]
    kv_lens: jax.Array  # [max_seqs], new tokens included
    query_starts: jax.Array  # [max_seqs + 1]
    num_seqs: jax.Array  # scalar


def query_lens(batch: PagedBatch) -> jax.Array:
    """The number of new tokens of each sequence, 0 past the live ones: [max_seqs]."""
    is_live = jnp.arange(len(batch.kv_lens)) < batch.num_seqs
    return jnp.where(is_live, jnp.diff(batch.query_starts), 0)


def token_slots(
    batch: PagedBatch, num_tokens: int, num_pages: int, page_size: int
) -> tuple[jax.Array, jax.Array]:
    """The page and offset of each new token. Padding gets page `num_pages`, which a scatter drops."""
    lens = query_lens(batch)
    seqs, indices, num_live = expand_counts(lens, num_tokens)
    positions = (batch.kv_lens - lens)[seqs] + indices
    pages = batch.page_table[seqs, positions // page_size]
    return jnp.where(jnp.arange(num_tokens) < num_live, pages, num_pages), positions % page_size
