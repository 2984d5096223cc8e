"""The inner loop of the Triton attention kernel: online softmax of one tile over paged K and V."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import triton as plgpu

from pagejax.pallas_kernels.attention.options import AttentionOptions
from pagejax.pallas_kernels.attention.plans import Tile, window_start
from pagejax.pallas_kernels.attention.quantize import widen
from pagejax.pallas_kernels.attention.triton.tiles import Ref, gather
from pagejax.pallas_kernels.attention.triton.tuning import Shape, Tiling

Softmax = tuple[jax.Array, jax.Array, jax.Array]  # running maximum [rows], sum [rows], output [rows, dim]

_LOG2_E = math.log2(math.e)
_V_SCALE_GAIN = 64.0  # keeps probability * scale of an 8-bit cache clear of float16's underflow


def empty_softmax(rows: int, dim: int) -> Softmax:
    """The maximum starts finite, so that a row that has seen no key yet makes no NaN."""
    return (
        jnp.full(rows, -1e30, jnp.float32),
        jnp.zeros(rows, jnp.float32),
        jnp.zeros((rows, dim), jnp.float32),
    )


def attend_tile(
    queries: Sequence[jax.Array],  # [rows, padded_dim] for each of the shape's `key_parts`
    positions: jax.Array,  # [rows]
    sinks: jax.Array | None,  # [rows]
    tile: Tile,
    kv_head: jax.Array,
    table_ref: Ref,
    cache_refs: Sequence[Ref],
    shape: Shape,
    tiling: Tiling,
    options: AttentionOptions,
) -> tuple[jax.Array, jax.Array]:
    """Attention over the keys `kv_start:kv_end`: float32 [rows, padded_dim] and log2 of the softmax's sum."""
    k_ref, scale_refs, dtype = cache_refs[0], cache_refs[1 if shape.value_dim else 2 :], shape.q_dtype
    page_size, block_kv = k_ref.shape[2], tiling.kv_tokens
    lanes = jnp.arange(block_kv)
    first, end = lax.div(tile.kv_start, block_kv), lax.div(tile.kv_end + (block_kv - 1), block_kv)
    last_window_start = window_start(tile.first_position + tile.num_tokens - 1, options)
    factor = (options.soft_cap or options.scale) * _LOG2_E  # applied in `_exp2`, where it costs nothing

    def load(ref: Ref, block: jax.Array, part: range | None = None) -> jax.Array:
        start = block * block_kv
        is_stored = lanes < tile.kv_end - start
        if options.sliding_window:
            is_stored &= lanes >= tile.kv_start - start
        pages = gather(
            table_ref, (tile.seq, lax.div(start, page_size) + lax.div(lanes, page_size)), is_stored
        )
        return gather(
            ref, (pages, kv_head, lax.rem(start, page_size) + lax.rem(lanes, page_size)), is_stored, part
        )

    def load_operand(ref: Ref, block: jax.Array, part: range | None = None) -> jax.Array:
        return widen(load(ref, block, part), shape.cache_dtype, dtype)

    def hide_unseen(scores: jax.Array, start: jax.Array) -> jax.Array:
        is_seen = lanes[None, :] <= (positions - start)[:, None]
        if options.sliding_window:
            is_seen &= lanes[None, :] >= (window_start(positions, options) - start)[:, None]
        return jnp.where(is_seen, scores, -jnp.inf)

    def step(block: jax.Array, softmax: Softmax) -> Softmax:
        old_max, total, out = softmax
        keys = [load_operand(k_ref, block, part) for part in shape.key_parts]
        scores = functools.reduce(jnp.add, (_dot(q, k, 1) for q, k in zip(queries, keys, strict=True)))
        if scale_refs:
            scores *= load(scale_refs[0], block)[None, :]
        if options.soft_cap:
            scores = jnp.tanh(scores * (options.scale / options.soft_cap))
        start = block * block_kv
        all_see_all = (start >= last_window_start) & (start + block_kv - 1 <= tile.first_position)
        scores = lax.cond(all_see_all, lambda: scores, lambda: hide_unseen(scores, start))
        new_max = jnp.maximum(old_max, scores.max(1) * factor)
        weights, decay = _exp2(scores, factor, new_max[:, None], options), _exp2(old_max, 1, new_max, options)
        total = total * decay + weights.sum(1)
        if scale_refs:
            weights *= (load(scale_refs[-1], block) * _V_SCALE_GAIN)[None, :]
        values = keys[0] if shape.value_dim else load_operand(cache_refs[1], block)
        return new_max, total, out * decay[:, None] + _dot(weights.astype(dtype), values, 0)

    highest, total, out = empty_softmax(*queries[0].shape)
    if sinks is not None:  # one more key, with no value, in the tile's first split
        is_first = tile.kv_start == window_start(tile.first_position, options)
        highest = jnp.where(is_first, jnp.maximum(sinks * _LOG2_E, highest), highest)
        total = jnp.where(is_first, 1.0, total)
    highest, total, out = lax.fori_loop(first, end, step, (highest, total, out))
    total = jnp.where(total == 0, 1, total)  # a row may see none of a split's keys
    inverse = (1 / _V_SCALE_GAIN if scale_refs else 1.0) / total
    return out * inverse[:, None], highest + jnp.log(total) * _LOG2_E


def _exp2(x: jax.Array, factor: float, shift: jax.Array, options: AttentionOptions) -> jax.Array:
    """`2 ** (x * factor - shift)`."""
    if options.interpret:
        return jnp.exp2(x * factor - shift)
    # XLA would not fuse the multiply-add, and this is the hottest line outside the tensor cores.
    [y] = plgpu.elementwise_inline_asm(
        "fma.rn.f32 $0, $1, $2, $3; ex2.approx.ftz.f32 $0, $0;",
        args=[x, jnp.full_like(x, factor), jnp.broadcast_to(-shift, x.shape)],
        constraints="=f,f,f,f",
        pack=1,
        result_shape_dtypes=[jax.ShapeDtypeStruct(x.shape, x.dtype)],
    )
    return y


def _dot(a: jax.Array, b: jax.Array, b_axis: int) -> jax.Array:
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else lax.Precision.DEFAULT  # never tf32
    dimensions = (((1,), (b_axis,)), ((), ()))
    return lax.dot_general(a, b, dimensions, precision, preferred_element_type=jnp.float32)
