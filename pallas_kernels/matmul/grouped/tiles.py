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


def plan_tiles(group_sizes: jax.Array, num_rows: int, height: int, alignment: int = 1) -> Tiles:
    """Each tile lies within `height` rows from a multiple of `alignment`, which divides `height`."""
    ends = jnp.cumsum(group_sizes)
    starts = ends - group_sizes
    aligned = starts - starts % alignment
    max_tiles = min(num_rows, (num_rows + (alignment - 1) * len(ends)) // height + len(ends))
    counts = jnp.where(group_sizes > 0, -((aligned - ends) // height), 0)
    group, index, num_live = expand_counts(counts, max_tiles)
    edge = aligned[group] + index * height
    start = jnp.maximum(edge, starts[group])
    return Tiles(group, start, jnp.maximum(jnp.minimum(edge + height, ends[group]) - start, 0), num_live)


def tile_height(num_rows: int, num_groups: int, least: int) -> int:
    """A power of two above the mean group, so that most groups read their matrix once."""
    return min(max(1 << (num_rows // num_groups).bit_length(), least), 128)
