"""What the Triton kernels share: tiles, their masked loads and stores, and the launch.

A tile is a few consecutive tokens of one sequence with all the query heads of one KV head, one
(token, head) pair to a row, so that K and V are read once for the whole group. Only a large group of wide
heads is cut into several tiles.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plgpu

from pagejax.pallas_kernels.attention.options import AttentionOptions
from pagejax.pallas_kernels.attention.triton.tuning import MIN_DOT_SIDE

Ref = Any  # Pallas has no public type for a kernel's references.
Index = tuple[jax.Array, ...]


def read_plan(plan_ref: Ref, row: jax.Array) -> list[jax.Array]:
    return [plan_ref[row, column] for column in range(plan_ref.shape[1])]


def padded_dim(head_dim: int) -> int:
    return max(pl.next_power_of_2(head_dim), MIN_DOT_SIDE)


def _select(
    ref: Ref, index: Index, mask: jax.Array | None, part: range | None = None
) -> tuple[Ref, jax.Array | None]:
    """The elements at `index`, or the vectors there if it leaves out the last axis, padded for Triton."""
    if len(index) < len(ref.shape):
        first, dim = (part.start, len(part)) if part else (0, ref.shape[-1])
        columns = jnp.arange(padded_dim(dim))
        index = (*(axis[..., None] for axis in index), columns + first if first else columns)
        mask = None if mask is None else mask[..., None]
        if len(columns) != dim:
            mask = columns < dim if mask is None else mask & (columns < dim)
    index = tuple(jnp.broadcast_arrays(*index))
    return ref.at[index], None if mask is None else jnp.broadcast_to(mask, index[0].shape)


def gather(ref: Ref, index: Index, mask: jax.Array | None, part: range | None = None) -> jax.Array:
    """`ref[index]`, or a part of its columns. Where `mask` is false it is zero, and memory is not touched."""
    view, mask = _select(ref, index, mask, part)
    return plgpu.load(view, mask=mask, other=None if mask is None else 0)


def scatter(ref: Ref, index: Index, values: jax.Array, mask: jax.Array) -> None:
    """`ref[index] = values` where `mask` is true."""
    # The interpreter stores the old value under a false mask, which could undo a live lane's store.
    index = (jnp.where(mask, index[0], ref.shape[0]), *index[1:])
    view, padded_mask = _select(ref, index, mask)
    plgpu.store(view, values.astype(ref.dtype), mask=padded_mask)


def tile_rows(num_tokens: int, num_heads: int, first_head: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each row's token within the tile and its query head. Spare rows have tokens >= `num_tokens`."""
    rows = jnp.arange(max(pl.next_power_of_2(num_tokens * num_heads), MIN_DOT_SIDE))
    return lax.div(rows, num_heads), first_head + lax.rem(rows, num_heads)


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
    """Runs `kernel(*inputs, *updated, *outputs)` on whole arrays. Returns `updated` and `outputs`."""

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
