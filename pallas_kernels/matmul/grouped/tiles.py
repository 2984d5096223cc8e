"""Cuts rows that are sorted by group into tiles that each meet one matrix."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from pagejax.pallas_kernels.ragged import expand_counts


class Tiles(NamedTuple):
    """Runs of rows that each lie in one group. The arrays are [the most tiles that any grouping needs]."""

    group: jax.Array
    start: jax.Array
    length: jax.Array  # 0 past the live tiles
    num_live: jax.Array  # scalar


def plan_tiles(group_sizes: jax.Array, num_rows: int, height: int) -> Tiles:
    max_tiles = min(num_rows, num_rows // height + len(group_sizes))
    group, index, num_live = expand_counts(-(-group_sizes // height), max_tiles)
    start = (jnp.cumsum(group_sizes) - group_sizes)[group] + index * height
    length = jnp.clip(group_sizes[group] - index * height, 0, height)
    return Tiles(group, start, length, num_live)


def tile_height(num_rows: int, num_groups: int, least: int) -> int:
    """A power of two above the mean group, so that most groups read their matrix once."""
    return min(max(1 << (num_rows // num_groups).bit_length(), least), 128)
