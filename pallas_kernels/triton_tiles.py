"""What the Triton decode and prefill kernels share: flash attention of one tile over paged K and V.

A tile is a few consecutive tokens of one sequence with all the query heads of one KV head, one
(token, head) pair to a row, so that K and V are read once for the whole group.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plgpu

from pagejax.pallas_kernels.options import AttentionOptions
from pagejax.pallas_kernels.triton_tuning import MIN_DOT_SIDE, Tiling

Ref = Any  # Pallas has no public type for a kernel's references.
Index = tuple[jax.Array, ...]
Softmax = tuple[jax.Array, jax.Array, jax.Array]  # running maximum [rows], sum [rows], output [rows, dim]

LOWEST_SCORE = -1e30  # finite, so that a row that has seen no key yet makes no NaN
_LOG2_E = math.log2(math.e)
_V_SCALE_GAIN = 64.0  # keeps probability * scale of an int8 cache clear of float16's underflow


class Tile(NamedTuple):
    """The work of one program: scalars in a kernel, and arrays [tiles] in a plan."""

    seq: jax.Array
    first_token: jax.Array  # in the flat batch
    num_tokens: jax.Array  # 0 for a program that has no work
    first_position: jax.Array  # in the sequence
    kv_start: jax.Array
    kv_end: jax.Array


def stack_plan(*columns: jax.Array) -> jax.Array:
    """One int32 row per program, so that a program fetches its work in one trip to memory."""
    return jnp.stack(columns, axis=1).astype(jnp.int32)


def read_plan(plan_ref: Ref, row: jax.Array) -> list[jax.Array]:
    return [plan_ref[row, column] for column in range(plan_ref.shape[1])]


def window_start(position: jax.Array, options: AttentionOptions) -> jax.Array:
    """The first key that the token at `position` sees."""
    if options.sliding_window is None:
        return jnp.zeros_like(position)
    return jnp.maximum(position - (options.sliding_window - 1), 0)


def padded_dim(head_dim: int) -> int:
    return max(pl.next_power_of_2(head_dim), MIN_DOT_SIDE)


def _select(ref: Ref, index: Index, mask: jax.Array | None) -> tuple[Ref, jax.Array | None]:
    """The elements at `index`, or the vectors there if it leaves out the last axis, padded for Triton."""
    if len(index) < len(ref.shape):
        dim = ref.shape[-1]
        columns = jnp.arange(padded_dim(dim))
        index = (*(axis[..., None] for axis in index), columns)
        mask = None if mask is None else mask[..., None]
        if len(columns) != dim:
            mask = columns < dim if mask is None else mask & (columns < dim)
    index = tuple(jnp.broadcast_arrays(*index))
    return ref.at[index], None if mask is None else jnp.broadcast_to(mask, index[0].shape)


def gather(ref: Ref, index: Index, mask: jax.Array | None) -> jax.Array:
    """`ref[index]`, and zero where `mask` is false. Memory that is masked out is never touched."""
    view, mask = _select(ref, index, mask)
    return plgpu.load(view, mask=mask, other=None if mask is None else 0)


def scatter(ref: Ref, index: Index, values: jax.Array, mask: jax.Array) -> None:
    """`ref[index] = values` where `mask` is true."""
    # The interpreter stores the old value under a false mask, which could undo a live lane's store.
    index = (jnp.where(mask, index[0], ref.shape[0]), *index[1:])
    view, padded_mask = _select(ref, index, mask)
    plgpu.store(view, values.astype(ref.dtype), mask=padded_mask)


def tile_rows(num_tokens: int, group: int, kv_head: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each row's token within the tile and its query head. Spare rows have tokens >= `num_tokens`."""
    rows = jnp.arange(max(pl.next_power_of_2(num_tokens * group), MIN_DOT_SIDE))
    return lax.div(rows, group), kv_head * group + lax.rem(rows, group)


def exp2(x: jax.Array, options: AttentionOptions) -> jax.Array:
    if options.interpret:
        return jnp.exp2(x)
    # One instruction. The library's exp2 adds three to keep subnormal results, which softmax can lose.
    [y] = plgpu.elementwise_inline_asm(
        "ex2.approx.ftz.f32 $0, $1;",
        args=[x],
        constraints="=f,f",
        pack=1,
        result_shape_dtypes=[jax.ShapeDtypeStruct(x.shape, x.dtype)],
    )
    return y


def _dot(a: jax.Array, b: jax.Array, b_axis: int) -> jax.Array:
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else lax.Precision.DEFAULT  # never tf32
    dimensions = (((1,), (b_axis,)), ((), ()))
    return lax.dot_general(a, b.astype(a.dtype), dimensions, precision, preferred_element_type=jnp.float32)


def attend_tile(
    q: jax.Array,  # [rows, padded_dim]
    positions: jax.Array,  # [rows]
    tile: Tile,
    kv_head: jax.Array,
    table_ref: Ref,
    cache_refs: Sequence[Ref],
    tiling: Tiling,
    options: AttentionOptions,
    *,
    skip_masks: bool,
) -> tuple[jax.Array, jax.Array]:
    """Attention over the keys `kv_start:kv_end`: float32 [rows, padded_dim] and log2 of the softmax's sum.

    With `skip_masks`, the blocks that every row sees whole get a loop of their own without any mask.
    """
    k_ref, v_ref, *scale_refs = cache_refs
    page_size, block_kv = k_ref.shape[2], tiling.kv_tokens
    lanes = jnp.arange(block_kv)

    def is_stored(block: jax.Array) -> jax.Array:
        keys = block * block_kv + lanes
        if options.sliding_window is None:
            return keys < tile.kv_end
        return (keys >= tile.kv_start) & (keys < tile.kv_end)

    def load_pages(block: jax.Array, mask: jax.Array | None) -> jax.Array:
        columns = lax.div(block * block_kv, page_size) + lax.div(lanes, page_size)
        return gather(table_ref, (tile.seq, columns), mask)

    def step(block: jax.Array, pages: jax.Array, softmax: Softmax, masked: bool) -> Softmax:
        old_max, total, out = softmax
        mask = is_stored(block) if masked else None
        slots = (pages, kv_head, lax.rem(block * block_kv, page_size) + lax.rem(lanes, page_size))
        scores = _dot(q, gather(k_ref, slots, mask), 1)
        if scale_refs:
            scores *= gather(scale_refs[0], slots, mask)[None, :]
        # `factor` is applied last, where it fuses with the subtraction of the maximum.
        factor = options.scale * _LOG2_E
        if options.soft_cap is not None:
            scores, factor = jnp.tanh(scores * (options.scale / options.soft_cap)), options.soft_cap * _LOG2_E
        if masked:
            keys = (block * block_kv + lanes)[None, :]
            visible = keys <= jnp.minimum(positions, tile.kv_end - 1)[:, None]
            if options.sliding_window is not None:
                visible &= keys >= window_start(positions, options)[:, None]
            scores = jnp.where(visible, scores, -jnp.inf)
        new_max = jnp.maximum(old_max, scores.max(1) * factor)
        weights = exp2(scores * factor - new_max[:, None], options)
        decay = exp2(old_max - new_max, options)
        total = total * decay + weights.sum(1)
        if scale_refs:
            weights *= (gather(scale_refs[1], slots, mask) * _V_SCALE_GAIN)[None, :]
        return (
            new_max,
            total,
            out * decay[:, None] + _dot(weights.astype(q.dtype), gather(v_ref, slots, mask), 0),
        )

    def loop(
        count: jax.Array, block_at: Callable[[Any], jax.Array], softmax: Softmax, masked: bool
    ) -> Softmax:
        if not tiling.carry:

            def plain(i, softmax):
                block = block_at(i)
                return step(block, load_pages(block, is_stored(block) if masked else None), softmax, masked)

            return lax.fori_loop(0, count, plain, softmax)

        def pages_at(i: Any) -> jax.Array:
            return load_pages(block_at(i), is_stored(block_at(i)))

        # Page ids are fetched a step ahead, so that Triton spends its stages on K and V alone.
        def body(i: jax.Array, carry: tuple[jax.Array, Softmax]) -> tuple[jax.Array, Softmax]:
            return pages_at(i + 1), step(block_at(i), carry[0], carry[1], masked)

        return lax.fori_loop(0, count, body, (pages_at(0), softmax))[1]

    rows = len(positions)
    softmax = (
        jnp.full(rows, LOWEST_SCORE, jnp.float32),
        jnp.zeros(rows, jnp.float32),
        jnp.zeros(q.shape, jnp.float32),
    )
    first, end = lax.div(tile.kv_start, block_kv), lax.div(tile.kv_end + (block_kv - 1), block_kv)
    if skip_masks:
        last_start = window_start(tile.first_position + tile.num_tokens - 1, options)
        first_whole = lax.div(last_start + (block_kv - 1), block_kv)
        num_whole = jnp.maximum(lax.div(tile.first_position + 1, block_kv) - first_whole, 0)
        softmax = loop(num_whole, lambda i: first_whole + i, softmax, masked=False)
        edge_at = lambda i: first + i + jnp.where(first + i < first_whole, 0, num_whole)
        softmax = loop(end - first - num_whole, edge_at, softmax, masked=True)
    else:
        softmax = loop(end - first, lambda i: first + i, softmax, masked=True)
    highest, total, out = softmax
    total = jnp.where(total == 0, 1, total)  # a row can see none of a split's keys
    inverse = (1 / _V_SCALE_GAIN if scale_refs else 1.0) / total
    return out * inverse[:, None], highest + jnp.log(total) * _LOG2_E


def launch(
    kernel: Callable[..., None],
    name: str,
    grid: tuple[int, int],
    options: AttentionOptions,
    *,
    inputs: Sequence[Any],
    updated: Sequence[jax.Array] = (),
    outputs: Sequence[jax.ShapeDtypeStruct] = (),
    num_warps: int = 4,
    num_stages: int = 1,
    cost: pl.CostEstimate | None = None,
) -> list[jax.Array]:
    """Runs `kernel(*inputs, *updated, *outputs)` on whole arrays. Returns `updated` (in place) and `outputs`."""

    def without_aliases(_: Sequence[Ref], *refs: Ref) -> None:
        kernel(*refs)

    call = pl.pallas_call(
        without_aliases,
        out_shape=[*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in updated), *outputs],
        grid=grid,
        input_output_aliases={i: i for i in range(len(updated))},
        compiler_params=plgpu.CompilerParams(num_warps=num_warps, num_stages=num_stages),
        cost_estimate=cost,
        interpret=bool(options.interpret),
        name=name,
    )
    return list(call(tuple(updated), *inputs))


def estimate_cost(q: jax.Array, buffers: Sequence[jax.Array], kv_reads: int, kv_len: int) -> pl.CostEstimate:
    """An upper bound, as shapes do not tell the live lengths: `kv_reads` contexts of `kv_len` tokens."""
    scores = q.shape[0] * q.shape[1] * kv_len
    token_bytes = sum(b.size * b.dtype.itemsize for b in buffers) // (len(buffers[0]) * buffers[0].shape[2])
    return pl.CostEstimate(
        flops=4 * scores * q.shape[2],
        transcendentals=scores,
        bytes_accessed=2 * q.size * q.dtype.itemsize + kv_reads * kv_len * token_bytes,
    )


def longest_context(page_table: jax.Array, buffers: Sequence[jax.Array], options: AttentionOptions) -> int:
    """The most keys that one token can see."""
    capacity = page_table.shape[1] * buffers[0].shape[2]
    return min(capacity, options.sliding_window or capacity)
