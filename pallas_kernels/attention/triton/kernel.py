"""The Triton kernel that attends over tiles, and the one that merges the tiles that were split."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plgpu

from pagejax.pallas_kernels.attention.backends import Buffers
from pagejax.pallas_kernels.attention.options import AttentionOptions
from pagejax.pallas_kernels.attention.plans import (
    NOT_SPLIT,
    Merge,
    Tile,
    min_split_tokens,
    split_keys,
    stack_plan,
)
from pagejax.pallas_kernels.attention.triton.flash import Softmax, attend_tile, empty_softmax
from pagejax.pallas_kernels.attention.triton.tiles import (
    Ref,
    estimate_cost,
    gather,
    launch,
    longest_context,
    padded_dim,
    read_plan,
    scatter,
    tile_rows,
)
from pagejax.pallas_kernels.attention.triton.tuning import Shape, Tiling
from pagejax.pallas_kernels.attention.triton.write import write_one_token

_MERGE_TILE_SIZE = 16384  # float32 values that one merging program loads at once


def attend_tiles(
    name: str,
    q: jax.Array,
    sinks: jax.Array | None,
    buffers: Buffers,
    page_table: jax.Array,
    tiles: Tile,
    shape: Shape,
    tiling: Tiling,
    options: AttentionOptions,
    *,
    out: jax.Array | None = None,
    first_padding: jax.Array | None = None,
    new_rows: Buffers = (),
) -> tuple[jax.Array, Buffers]:
    """Sets the rows of the output that `tiles` cover, and zeroes those from `first_padding` on.

    The others are those of `out`, or unset. If every tile has one token, it can write `new_rows` on the way.
    """
    (num_tokens, q_heads, _), out_dim = q.shape, shape.out_dim
    head_runs, max_tiles = q_heads // shape.tile_heads, min(len(tiles.seq), num_tokens)
    kv_len = longest_context(page_table, buffers, options)
    num_shares = min(
        max(tiling.programs // head_runs, 1), max_tiles * pl.cdiv(kv_len, min_split_tokens(tiling))
    )
    padding = (num_tokens if first_padding is None else first_padding, num_tokens)
    splits, partial_ids, merges = split_keys(tiles, num_shares, tiling, padding)

    partial_rows = 2 * num_shares * tiling.q_tokens
    outputs = [
        jax.ShapeDtypeStruct((num_tokens, q_heads, out_dim), q.dtype),
        jax.ShapeDtypeStruct((partial_rows, q_heads, out_dim), jnp.float32),
        jax.ShapeDtypeStruct((partial_rows, q_heads), jnp.float32),
    ]
    kernel = _write_and_attend_kernel if new_rows else _attend_kernel
    *written, out, partials, log_sums = launch(
        functools.partial(kernel, shape=shape, tiling=tiling, options=options),
        name,
        (head_runs, len(partial_ids)),
        options,
        inputs=(stack_plan(*splits, partial_ids), page_table, q, sinks, new_rows or buffers),
        updated=[*(buffers if new_rows else ()), *([] if out is None else [out])],
        outputs=outputs if out is None else outputs[1:],
        num_warps=tiling.num_warps,
        num_stages=tiling.num_stages,
        cost=estimate_cost(q, buffers, max_tiles, kv_len),
    )

    group = shape.tile_heads
    fitting = max(_MERGE_TILE_SIZE // (pl.next_power_of_2(group) * padded_dim(out_dim)), 1)
    usual = pl.next_power_of_2(max(pl.cdiv(num_shares, max_tiles), 8))
    [out] = launch(
        functools.partial(_merge_kernel, group=group, stride=tiling.q_tokens, per_step=min(fitting, usual)),
        f"{name}_merge",
        (head_runs, num_shares),
        options,
        inputs=(stack_plan(*merges), partials, log_sums),
        updated=[out],
    )
    return out, tuple(written) or buffers


def _write_and_attend_kernel(
    plan_ref: Ref,
    table_ref: Ref,
    q_ref: Ref,
    sinks_ref: Ref,
    new_refs: Sequence[Ref],
    *refs: Ref,
    shape: Shape,
    tiling: Tiling,
    options: AttentionOptions,
) -> None:
    """The last split of a sequence is the only reader of its one new token, so it can be the writer too.

    Where several programs share a KV head, each stores the same values before it reads them.
    """
    cache_refs, out_refs = refs[: len(new_refs)], refs[len(new_refs) :]
    kv_head, tile = _kv_head(shape), Tile(*read_plan(plan_ref, pl.program_id(1))[:-1])

    @pl.when((tile.num_tokens > 0) & (tile.first_position < tile.kv_end))
    def _() -> None:
        write_one_token(tile, kv_head, table_ref, new_refs, cache_refs)

    if not options.interpret:
        plgpu.debug_barrier()  # other threads of this program read what was just stored
    _attend_kernel(
        plan_ref,
        table_ref,
        q_ref,
        sinks_ref,
        cache_refs,
        *out_refs,
        shape=shape,
        tiling=tiling,
        options=options,
    )


def _kv_head(shape: Shape) -> jax.Array:
    return lax.div(pl.program_id(0), shape.group // shape.tile_heads)


def _attend_kernel(
    plan_ref: Ref,
    table_ref: Ref,
    q_ref: Ref,
    sinks_ref: Ref,  # or None
    cache_refs: Sequence[Ref],
    out_ref: Ref,
    partial_ref: Ref,
    log_sum_ref: Ref,
    *,
    shape: Shape,
    tiling: Tiling,
    options: AttentionOptions,
) -> None:
    kv_head, first_head = _kv_head(shape), pl.program_id(0) * shape.tile_heads
    *fields, partial = read_plan(plan_ref, pl.program_id(1))
    tile = Tile(*fields)

    @pl.when(tile.num_tokens > 0)
    def _() -> None:
        tokens, heads = tile_rows(tiling.q_tokens, shape.tile_heads, first_head)
        is_live, rows = tokens < tile.num_tokens, (tile.first_token + tokens, heads)
        queries = [gather(q_ref, rows, is_live, part) for part in shape.key_parts]
        sinks = None if sinks_ref is None else gather(sinks_ref, (heads,), None)
        out, log_sum = attend_tile(
            queries,
            tile.first_position + tokens,
            sinks,
            tile,
            kv_head,
            table_ref,
            cache_refs,
            shape,
            tiling,
            options,
        )

        @pl.when(partial == NOT_SPLIT)
        def _() -> None:
            scatter(out_ref, rows, out, is_live)

        @pl.when(partial != NOT_SPLIT)
        def _() -> None:
            partial_rows = (partial * tiling.q_tokens + tokens, heads)
            scatter(partial_ref, partial_rows, out, is_live)
            scatter(log_sum_ref, partial_rows, log_sum, is_live)


def _merge_kernel(
    plan_ref: Ref, partial_ref: Ref, log_sum_ref: Ref, out_ref: Ref, *, group: int, stride: int, per_step: int
) -> None:
    """A partial result has `stride` rows, one for each token of a tile. It reads `per_step` at a time."""
    head_run, merge = pl.program_id(0), Merge(*read_plan(plan_ref, pl.program_id(1)))
    members = jnp.arange(pl.next_power_of_2(group))
    heads, is_head = head_run * group + members, members < group
    empty = empty_softmax(len(members), padded_dim(out_ref.shape[2]))

    @pl.loop(merge.padding_start, merge.padding_end)
    def _(token: jax.Array) -> None:
        scatter(out_ref, (token, heads), empty[2], is_head)

    @pl.loop(0, merge.num_tokens)
    def _(token: jax.Array) -> None:
        def step(i: jax.Array, softmax: Softmax) -> Softmax:
            old_max, total, out = softmax
            splits = (i * per_step + jnp.arange(per_step))[None, :]
            rows = ((merge.first_partial + splits) * stride + token, heads[:, None])
            mask = (splits < merge.num_partials) & is_head[:, None]
            log_sums, partials = gather(log_sum_ref, rows, mask), gather(partial_ref, rows, mask)
            log_sums = jnp.where(splits < merge.num_partials, log_sums, -jnp.inf)
            new_max = jnp.maximum(old_max, log_sums.max(1))
            weights, decay = jnp.exp2(log_sums - new_max[:, None]), jnp.exp2(old_max - new_max)
            out = out * decay[:, None] + (weights[:, :, None] * partials).sum(1)
            return new_max, total * decay + weights.sum(1), out

        _, total, out = lax.fori_loop(0, pl.cdiv(merge.num_partials, per_step), step, empty)
        scatter(out_ref, (merge.first_token + token, heads), out / total[:, None], is_head)
