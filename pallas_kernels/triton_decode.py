"""The Triton kernels for sequences with few new tokens, whose speed is that of reading the cache.

Long contexts are split so that every core has an equal share of the live keys. A second kernel merges
the splits, and zeroes the output of the padding tokens.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plgpu

from pagejax.pallas_kernels import triton_tiles as tiles
from pagejax.pallas_kernels.backends import Buffers
from pagejax.pallas_kernels.batch import PagedBatch, expand_counts, query_lens
from pagejax.pallas_kernels.options import AttentionOptions
from pagejax.pallas_kernels.triton_flash import Softmax, attend_tile, empty_softmax
from pagejax.pallas_kernels.triton_tiles import Ref, Tile, gather, scatter
from pagejax.pallas_kernels.triton_tuning import Tiling

_MIN_SPLIT_TOKENS = 128  # a shorter split costs more to start and to merge than it saves
_MERGE_TILE_SIZE = 16384  # float32 values that one merging program loads at once


def decode(
    q: jax.Array,
    new_rows: Buffers,
    buffers: Buffers,
    out: jax.Array | None,
    batch: PagedBatch,
    tiling: Tiling,
    options: AttentionOptions,
) -> tuple[jax.Array, Buffers]:
    """Fills in `out` for the sequences that have at most `tiling.q_tokens` new tokens, and for padding.

    Without `out`, these are the step's only kernels, and they write `new_rows` to the cache on the way.
    """
    num_tokens, q_heads, head_dim = q.shape
    kv_heads, max_seqs = buffers[0].shape[1], len(batch.kv_lens)
    kv_len = tiles.longest_context(batch.page_table, buffers, options)
    num_shares = min(max(tiling.programs // kv_heads, 1), max_seqs * pl.cdiv(kv_len, _MIN_SPLIT_TOKENS))
    split_plan, merge_plan = plan_splits(batch, num_tokens, num_shares, tiling, options)

    num_partials = len(split_plan) * tiling.q_tokens
    partials = [
        jax.ShapeDtypeStruct((num_partials, q_heads, head_dim), jnp.float32),
        jax.ShapeDtypeStruct((num_partials, q_heads), jnp.float32),
    ]
    launch = functools.partial(
        tiles.launch,
        name="paged_decode",
        grid=(kv_heads, len(split_plan)),
        options=options,
        num_warps=tiling.num_warps,
        num_stages=tiling.num_stages,
        cost=tiles.estimate_cost(q, buffers, min(max_seqs, num_tokens), kv_len),
    )
    inputs = (split_plan, batch.page_table, q)
    if out is None:
        *written, out, partial_outs, log_sums = launch(
            functools.partial(_write_and_decode_kernel, tiling=tiling, options=options),
            inputs=(*inputs, new_rows),
            updated=buffers,
            outputs=[jax.ShapeDtypeStruct(q.shape, q.dtype), *partials],
        )
        buffers = tuple(written)
    else:
        out, partial_outs, log_sums = launch(
            functools.partial(_decode_kernel, tiling=tiling, options=options),
            inputs=(*inputs, buffers),
            updated=[out],
            outputs=partials,
        )

    group = q_heads // kv_heads
    fitting_splits = _MERGE_TILE_SIZE // (pl.next_power_of_2(group) * tiles.padded_dim(head_dim))
    usual_splits = pl.next_power_of_2(max(pl.cdiv(num_shares, max_seqs), 8))
    [out] = tiles.launch(
        functools.partial(
            _merge_kernel,
            group=group,
            tile_tokens=tiling.q_tokens,
            splits_per_step=max(min(fitting_splits, usual_splits), 1),
        ),
        "paged_decode_merge",
        (kv_heads, len(merge_plan)),
        options,
        inputs=(merge_plan, partial_outs, log_sums),
        updated=[out],
    )
    return out, buffers


def plan_splits(
    batch: PagedBatch, num_tokens: int, num_shares: int, tiling: Tiling, options: AttentionOptions
) -> tuple[jax.Array, jax.Array]:
    """Cuts the live keys into about `num_shares` splits. Returns the rows of both kernels' programs."""
    block_kv, all_lens = tiling.kv_tokens, query_lens(batch)
    lens = jnp.where(all_lens <= tiling.q_tokens, all_lens, 0)
    first_positions = batch.kv_lens - lens
    kv_starts = tiles.window_start(first_positions, options)
    first_blocks = kv_starts // block_kv
    num_blocks = jnp.where(lens > 0, pl.cdiv(batch.kv_lens, block_kv) - first_blocks, 0)
    share = jnp.maximum(pl.cdiv(num_blocks.sum(), num_shares), pl.cdiv(_MIN_SPLIT_TOKENS, block_kv))
    num_splits = (num_blocks + share - 1) // share

    max_splits = num_shares + min(len(lens), num_tokens)  # each sequence rounds up by less than one
    seqs, indices, num_live = expand_counts(num_splits, max_splits)
    divisors = jnp.maximum(num_splits, 1)[seqs]

    def boundary(index: jax.Array) -> jax.Array:
        return (first_blocks[seqs] + index * num_blocks[seqs] // divisors) * block_kv

    splits = Tile(
        seq=seqs,
        first_token=batch.query_starts[seqs],
        num_tokens=jnp.where(jnp.arange(max_splits) < num_live, lens[seqs], 0),
        first_position=first_positions[seqs],
        kv_start=jnp.maximum(boundary(indices), kv_starts[seqs]),
        kv_end=jnp.minimum(boundary(indices + 1), batch.kv_lens[seqs]),
    )

    # Merging program i serves sequence i and the i-th tile of padding.
    num_merges = max(len(lens), pl.cdiv(num_tokens, tiling.q_tokens))
    per_seq = (
        batch.query_starts[:-1],
        jnp.where(num_splits > 1, lens, 0),
        jnp.cumsum(num_splits) - num_splits,
        num_splits,
    )
    first_padding = all_lens.sum() + jnp.arange(num_merges) * tiling.q_tokens
    merges = (*(jnp.pad(column, (0, num_merges - len(lens))) for column in per_seq), first_padding)
    return tiles.stack_plan(*splits, divisors), tiles.stack_plan(*merges)


def _write_and_decode_kernel(
    plan_ref: Ref,
    table_ref: Ref,
    q_ref: Ref,
    new_refs: Sequence[Ref],
    *refs: Ref,
    tiling: Tiling,
    options: AttentionOptions,
) -> None:
    """The last split of a sequence is the only reader of its one new token, so it can be the writer too."""
    cache_refs, out_refs = refs[: len(new_refs)], refs[len(new_refs) :]
    kv_head, page_size = pl.program_id(0), cache_refs[0].shape[2]
    tile = Tile(*tiles.read_plan(plan_ref, pl.program_id(1))[:-1])

    @pl.when((tile.num_tokens > 0) & (tile.first_position < tile.kv_end))
    def _() -> None:
        page = table_ref[tile.seq, lax.div(tile.first_position, page_size)]
        slot = (jnp.full(1, page), kv_head, lax.rem(tile.first_position, page_size))
        rows = [gather(ref, (jnp.full(1, tile.first_token), kv_head), None) for ref in new_refs]
        for cache_ref, row in zip(cache_refs, rows, strict=True):
            scatter(cache_ref, slot, row, jnp.full(1, True))

    if not options.interpret:
        plgpu.debug_barrier()  # other threads of this program read what was just stored
    _decode_kernel(plan_ref, table_ref, q_ref, cache_refs, *out_refs, tiling=tiling, options=options)


def _decode_kernel(
    plan_ref: Ref,
    table_ref: Ref,
    q_ref: Ref,
    cache_refs: Sequence[Ref],
    out_ref: Ref,
    partial_ref: Ref,
    log_sum_ref: Ref,
    *,
    tiling: Tiling,
    options: AttentionOptions,
) -> None:
    kv_head, split = pl.program_id(0), pl.program_id(1)
    *fields, num_splits = tiles.read_plan(plan_ref, split)
    tile = Tile(*fields)

    @pl.when(tile.num_tokens > 0)
    def _() -> None:
        tokens, heads = tiles.tile_rows(tiling.q_tokens, q_ref.shape[1] // cache_refs[0].shape[1], kv_head)
        is_live, rows = tokens < tile.num_tokens, (tile.first_token + tokens, heads)
        q, positions = gather(q_ref, rows, is_live), tile.first_position + tokens
        out, log_sum = attend_tile(q, positions, tile, kv_head, table_ref, cache_refs, tiling, options)
        scatter(out_ref, rows, out, is_live & (num_splits == 1))
        partial_rows = (split * tiling.q_tokens + tokens, heads)
        scatter(partial_ref, partial_rows, out, is_live & (num_splits > 1))
        scatter(log_sum_ref, partial_rows, log_sum, is_live & (num_splits > 1))


def _merge_kernel(
    plan_ref: Ref,
    partial_ref: Ref,
    log_sum_ref: Ref,
    out_ref: Ref,
    *,
    group: int,
    tile_tokens: int,
    splits_per_step: int,
) -> None:
    kv_head = pl.program_id(0)
    first_token, num_tokens, first_split, num_splits, first_padding = tiles.read_plan(
        plan_ref, pl.program_id(1)
    )
    members = jnp.arange(pl.next_power_of_2(group))
    heads, is_head = kv_head * group + members, members < group
    empty = empty_softmax(len(members), tiles.padded_dim(out_ref.shape[2]))

    @pl.loop(first_padding, jnp.minimum(first_padding + tile_tokens, out_ref.shape[0]))
    def _(token: jax.Array) -> None:
        scatter(out_ref, (token, heads), empty[2], is_head)

    @pl.loop(0, num_tokens)
    def _(token: jax.Array) -> None:
        def step(i: jax.Array, softmax: Softmax) -> Softmax:
            old_max, total, out = softmax
            splits = (i * splits_per_step + jnp.arange(splits_per_step))[None, :]
            rows = ((first_split + splits) * tile_tokens + token, heads[:, None])
            mask = (splits < num_splits) & is_head[:, None]
            log_sums, partials = gather(log_sum_ref, rows, mask), gather(partial_ref, rows, mask)
            log_sums = jnp.where(splits < num_splits, log_sums, -jnp.inf)
            new_max = jnp.maximum(old_max, log_sums.max(1))
            weights, decay = jnp.exp2(log_sums - new_max[:, None]), jnp.exp2(old_max - new_max)
            out = out * decay[:, None] + (weights[:, :, None] * partials).sum(1)
            return new_max, total * decay + weights.sum(1), out

        _, total, out = lax.fori_loop(0, pl.cdiv(num_splits, splits_per_step), step, empty)
        scatter(out_ref, (first_token + token, heads), out / total[:, None], is_head)
