"""The grouped product in plain XLA: a loop for the CPU, and a form that can be differentiated."""

import jax
import jax.numpy as jnp
from jax import lax

from pagejax.pallas_kernels.matmul.grouped.tiles import plan_tiles, tile_height
from pagejax.pallas_kernels.matmul.quantized.weight import QuantizedWeight, Weight


def _matrices(weights: Weight, groups: jax.Array) -> jax.Array:
    return weights.take(groups) if isinstance(weights, QuantizedWeight) else weights[groups]


def all_tiles_at_once(x: jax.Array, weights: Weight, group_sizes: jax.Array) -> jax.Array:
    height = -(-len(x) // len(weights))
    tiles, offsets = plan_tiles(group_sizes, len(x), height), jnp.arange(height)
    rows = jnp.where(offsets < tiles.length[:, None], tiles.start[:, None] + offsets, len(x))
    products = x.at[rows].get(mode="fill", fill_value=0) @ _matrices(weights, tiles.group)
    return jnp.zeros((len(x), weights.shape[2]), x.dtype).at[rows].add(products, mode="drop")


def tile_by_tile(x: jax.Array, weights: Weight, group_sizes: jax.Array) -> jax.Array:
    height = tile_height(len(x), len(weights), least=4)
    tiles, padded = plan_tiles(group_sizes, len(x), height), jnp.pad(x, ((0, height), (0, 0)))

    # A short tile spills into the next one's rows, which that one then overwrites.
    def multiply(tile: jax.Array, out: jax.Array) -> jax.Array:
        rows = lax.dynamic_slice_in_dim(padded, tiles.start[tile], height)
        product = rows @ _matrices(weights, tiles.group[tile])
        return lax.dynamic_update_slice_in_dim(out, product, tiles.start[tile], 0)

    out = lax.fori_loop(0, tiles.num_live, multiply, jnp.zeros((len(padded), weights.shape[2]), x.dtype))
    return jnp.asarray(out[: len(x)])
