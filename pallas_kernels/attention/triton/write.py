"""The Triton kernels' writes of new K and V to the cache."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pagejax.pallas_kernels.attention.backends import Buffers
from pagejax.pallas_kernels.attention.batch import PagedBatch, token_slots
from pagejax.pallas_kernels.attention.options import AttentionOptions
from pagejax.pallas_kernels.attention.plans import Tile
from pagejax.pallas_kernels.attention.triton.tiles import Ref, gather, launch, scatter

_WRITE_TOKENS = 32


def write(new_rows: Buffers, buffers: Buffers, batch: PagedBatch, options: AttentionOptions) -> Buffers:
    """Stores each live token's rows, [tokens, kv_heads, ...], in its slot of each buffer."""
    num_pages, kv_heads, page_size, _ = buffers[0].shape
    num_tokens = len(new_rows[0])
    pages, offsets = token_slots(batch, num_tokens, num_pages, page_size)
    grid = (kv_heads, pl.cdiv(num_tokens, _WRITE_TOKENS))
    inputs = (pages, offsets, new_rows)
    return tuple(launch(_write_kernel, "paged_write", grid, options, inputs=inputs, updated=buffers))


def _write_kernel(pages_ref: Ref, offsets_ref: Ref, new_refs: Sequence[Ref], *cache_refs: Ref) -> None:
    kv_head, tokens = pl.program_id(0), pl.program_id(1) * _WRITE_TOKENS + jnp.arange(_WRITE_TOKENS)
    exists = tokens < pages_ref.shape[0]
    pages, offsets = gather(pages_ref, (tokens,), exists), gather(offsets_ref, (tokens,), exists)
    rows = [gather(ref, (tokens, kv_head), exists) for ref in new_refs]
    for cache_ref, row in zip(cache_refs, rows, strict=True):
        scatter(cache_ref, (pages, kv_head, offsets), row, exists & (pages < cache_ref.shape[0]))


def write_one_token(
    tile: Tile, kv_head: jax.Array, table_ref: Ref, new_refs: Sequence[Ref], cache_refs: Sequence[Ref]
) -> None:
    """Inside a kernel: stores the rows of the tile's first token."""
    page_size = cache_refs[0].shape[2]
    page = table_ref[tile.seq, lax.div(tile.first_position, page_size)]
    slot = (jnp.full(1, page), kv_head, lax.rem(tile.first_position, page_size))
    rows = [gather(ref, (jnp.full(1, tile.first_token), kv_head), None) for ref in new_refs]
    for cache_ref, row in zip(cache_refs, rows, strict=True):
        scatter(cache_ref, slot, row, jnp.full(1, True))
