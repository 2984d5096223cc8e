"""The Triton kernels for prefill chunks, whose speed is that of the tensor cores."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pagejax.pallas_kernels import triton_tiles as tiles
from pagejax.pallas_kernels.backends import Buffers
from pagejax.pallas_kernels.batch import PagedBatch, expand_counts, query_lens, token_slots
from pagejax.pallas_kernels.options import AttentionOptions
from pagejax.pallas_kernels.triton_flash import attend_tile
from pagejax.pallas_kernels.triton_tiles import Ref, Tile, gather, scatter
from pagejax.pallas_kernels.triton_tuning import Tiling

_WRITE_TOKENS = 32


def write(new_rows: Buffers, buffers: Buffers, batch: PagedBatch, options: AttentionOptions) -> Buffers:
    """Stores each live token's rows, [tokens, kv_heads, ...], in its slot of each buffer."""
    num_pages, kv_heads, page_size, _ = buffers[0].shape
    num_tokens = len(new_rows[0])
    pages, offsets = token_slots(batch, num_tokens, num_pages, page_size)
    grid = (kv_heads, pl.cdiv(num_tokens, _WRITE_TOKENS))
    inputs = (pages, offsets, new_rows)
    return tuple(tiles.launch(_write_kernel, "paged_write", grid, options, inputs=inputs, updated=buffers))


def _write_kernel(pages_ref: Ref, offsets_ref: Ref, new_refs: Sequence[Ref], *cache_refs: Ref) -> None:
    kv_head, tokens = pl.program_id(0), pl.program_id(1) * _WRITE_TOKENS + jnp.arange(_WRITE_TOKENS)
    exists = tokens < pages_ref.shape[0]
    pages, offsets = gather(pages_ref, (tokens,), exists), gather(offsets_ref, (tokens,), exists)
    rows = [gather(ref, (tokens, kv_head), exists) for ref in new_refs]
    for cache_ref, row in zip(cache_refs, rows, strict=True):
        scatter(cache_ref, (pages, kv_head, offsets), row, exists & (pages < cache_ref.shape[0]))


def prefill(
    q: jax.Array,
    buffers: Buffers,
    batch: PagedBatch,
    min_tokens: int,
    tiling: Tiling,
    options: AttentionOptions,
) -> jax.Array:
    """The output of the sequences that have at least `min_tokens` new tokens. Other rows are left unset."""
    plan = plan_tiles(batch, len(q), min_tokens, tiling.q_tokens, options)
    kv_len = tiles.longest_context(batch.page_table, buffers, options)
    [out] = tiles.launch(
        functools.partial(_prefill_kernel, tiling=tiling, options=options),
        "paged_prefill",
        (buffers[0].shape[1], len(plan)),
        options,
        inputs=(plan, batch.page_table, q, buffers),
        outputs=[jax.ShapeDtypeStruct(q.shape, q.dtype)],
        num_warps=tiling.num_warps,
        num_stages=tiling.num_stages,
        cost=tiles.estimate_cost(q, buffers, pl.cdiv(len(q), tiling.q_tokens), kv_len),
    )
    return out


def plan_tiles(
    batch: PagedBatch, num_tokens: int, min_tokens: int, tile_tokens: int, options: AttentionOptions
) -> jax.Array:
    lens = query_lens(batch)
    lens = jnp.where(lens >= min_tokens, lens, 0)
    num_tiles = pl.cdiv(lens, tile_tokens)
    max_tiles = num_tokens // tile_tokens + max(min(len(lens), num_tokens // min_tokens), 1)
    seqs, indices, num_live = expand_counts(num_tiles, max_tiles)
    # A sequence's last tile sees the most keys. It goes first, and the short ones fill the gaps at the end.
    offsets = (num_tiles[seqs] - 1 - indices) * tile_tokens
    counts = jnp.where(jnp.arange(max_tiles) < num_live, jnp.minimum(lens[seqs] - offsets, tile_tokens), 0)
    positions = (batch.kv_lens - lens)[seqs] + offsets
    plan = Tile(
        seq=seqs,
        first_token=batch.query_starts[seqs] + offsets,
        num_tokens=counts,
        first_position=positions,
        kv_start=tiles.window_start(positions, options),
        kv_end=positions + counts,
    )
    return tiles.stack_plan(*plan)


def _prefill_kernel(
    plan_ref: Ref,
    table_ref: Ref,
    q_ref: Ref,
    cache_refs: Sequence[Ref],
    out_ref: Ref,
    *,
    tiling: Tiling,
    options: AttentionOptions,
) -> None:
    kv_head, tile = pl.program_id(0), Tile(*tiles.read_plan(plan_ref, pl.program_id(1)))

    @pl.when(tile.num_tokens > 0)
    def _() -> None:
        tokens, heads = tiles.tile_rows(tiling.q_tokens, q_ref.shape[1] // cache_refs[0].shape[1], kv_head)
        is_live, rows = tokens < tile.num_tokens, (tile.first_token + tokens, heads)
        q, positions = gather(q_ref, rows, is_live), tile.first_position + tokens
        out, _ = attend_tile(q, positions, tile, kv_head, table_ref, cache_refs, tiling, options)
        scatter(out_ref, rows, out, is_live)
