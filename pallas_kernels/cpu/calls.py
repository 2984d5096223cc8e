"""The C++ kernels as JAX functions on one device, and which calls they serve."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pagejax.pallas_kernels.cpu.build import is_enabled

# The widest vector, and a tile of linear.h: the kernels have no loop for a remainder.
_LANES, _TILE_ROWS = 16, 4
_MAX_TOKENS = 256  # with more, XLA's product is faster, since repacking the weights then pays


def serves_linear(x: jax.Array, weight: jax.Array) -> bool:
    num_rows, depth = weight.shape
    fits = x.shape[1:] == (depth,) and depth % _LANES == 0 and num_rows % _TILE_ROWS == 0
    is_known = all(array.dtype in (jnp.float32, jnp.bfloat16) for array in (x, weight))
    return fits and is_known and len(x) <= _MAX_TOKENS and is_enabled()


@jax.custom_jvp
def linear(x: jax.Array, weight: jax.Array) -> jax.Array:
    """[tokens, in] times [out, in] gives float32 [tokens, out]."""
    return _call("pagejax_linear", (len(x), len(weight)), x.astype(jnp.float32), weight)


linear.defjvps(
    lambda dx, _, x, weight: jnp.matmul(dx, weight.T, preferred_element_type=jnp.float32),
    lambda dweight, _, x, weight: jnp.matmul(x, dweight.T, preferred_element_type=jnp.float32),
)


def serves_grouped(x: jax.Array, weights: jax.Array) -> bool:
    fits = x.shape[1:] == weights.shape[1:2] and weights.shape[2] % _LANES == 0
    return fits and all(array.dtype in (jnp.float32, jnp.bfloat16) for array in (x, weights)) and is_enabled()


def grouped(x: jax.Array, weights: jax.Array, group_sizes: jax.Array) -> jax.Array:
    """[rows, in], sorted by group, times [groups, in, out] gives float32 [rows, out]."""
    sizes = jnp.asarray(group_sizes, jnp.int32).reshape(len(weights))
    return _call("pagejax_grouped", (len(x), weights.shape[2]), x.astype(jnp.float32), weights, sizes)


def serves_low_rank(a: jax.Array, bs: Sequence[jax.Array]) -> bool:
    fits = all(factor.shape[-1] % _LANES == 0 for factor in (a, *bs))
    return fits and a.dtype in (jnp.float32, jnp.bfloat16) and is_enabled()


def add_low_rank(
    x: jax.Array, y: jax.Array, slots: jax.Array, ranks: jax.Array, a: jax.Array, bs: Sequence[jax.Array]
) -> jax.Array:
    """The float32 result of `matmul.low_rank.add_low_rank`, written over `y`."""
    y = y.astype(jnp.float32)
    call: Any = jax.ffi.ffi_call("pagejax_low_rank", jax.typeof(y), input_output_aliases={0: 0})
    return jnp.asarray(call(y, x.astype(jnp.float32), slots, ranks, a, *bs))


def serves_attention(head_dim: int, value_dim: int) -> bool:
    return head_dim % _LANES == value_dim % _LANES == 0 and is_enabled()


def attention(
    q: jax.Array,
    batch: Sequence[jax.Array],  # the page table, KV lengths, query starts and number of sequences
    buffers: Sequence[jax.Array],
    sinks: jax.Array | None,
    *,
    page_size: int,
    value_dim: int | None,  # of a latent cache
    is_fp8: bool,
    sliding_window: int | None,
    soft_cap: float | None,
) -> jax.Array:
    """Attends float32 queries, which are already scaled, to buffers that already hold their K and V."""
    return _call(
        "pagejax_attention",
        (*q.shape[:2], value_dim or q.shape[2]),
        q,
        jnp.full(q.shape[1], -jnp.inf, jnp.float32) if sinks is None else sinks,
        *batch,
        *buffers,
        page_size=np.int64(page_size),
        is_latent=np.bool_(value_dim is not None),
        is_fp8=np.bool_(is_fp8),
        sliding_window=np.int64(sliding_window or 2**31),
        soft_cap=np.float32(soft_cap or 0),
    )


def quantized(
    x: jax.Array,  # float32, or int8 if `build.has_int8_products`
    values: jax.Array,
    scales: jax.Array,
    *optional: jax.Array,  # int8 zero points, int32 group sizes, both or neither
    kind: str,
    group_rows: int,
    group_words: int,
    is_16_bit: bool,  # the model's dtype, so that 16 bits of an input will do
) -> jax.Array:
    """[tokens, in] times the arrays of a QuantizedWeight gives float32 [tokens, out]."""
    return _call(
        "pagejax_quantized",
        (len(x), values.shape[-2]),
        x,
        values,
        scales,
        *optional,
        kind=kind,
        group_rows=np.int64(group_rows),
        group_words=np.int64(group_words),
        is_16_bit=np.bool_(is_16_bit),
    )


def _call(name: str, shape: tuple[int, ...], *arrays: jax.Array, **attributes: object) -> jax.Array:
    out: jax.core.ShapedArray = jax.typeof(jax.eval_shape(_sum_of_all, *arrays)).update(shape=shape)
    return jax.ffi.ffi_call(name, out, vmap_method="sequential")(*arrays, **attributes)


def _sum_of_all(*arrays: jax.Array) -> jax.Array:
    """Only its type is used: inside `shard_map`, a result varies over the axes of all its operands."""
    return jnp.stack([array.astype(jnp.float32).sum() for array in arrays]).sum()
