"""Cuts a batch into the work of a GPU's programs: first into tiles of queries, then along the keys.

Plans depend on the batch alone, so XLA computes them once for all layers.
"""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pagejax.pallas_kernels.attention.batch import PagedBatch, query_lens
from pagejax.pallas_kernels.attention.options import AttentionOptions
from pagejax.pallas_kernels.ragged import expand_counts

NOT_SPLIT = -1


class Tiling(Protocol):
    """What a plan needs to know of a kernel's tile sizes."""

    @property
    def q_tokens(self) -> int: ...
    @property
    def kv_tokens(self) -> int: ...
    @property
    def one_wave(self) -> bool:
        """Splits round down. Where the tensor cores set the pace, a second wave doubles the time."""


class Tile(NamedTuple):
    """The work of one program: scalars in a kernel, and arrays [tiles] in a plan."""

    seq: jax.Array
    first_token: jax.Array  # in the flat batch
    num_tokens: jax.Array  # 0 for a program that has no work
    first_position: jax.Array  # in the sequence
    kv_start: jax.Array
    kv_end: jax.Array


class Merge(NamedTuple):
    """The work of one merging program: a tile that was split, and a run of padding tokens to zero."""

    first_token: jax.Array
    num_tokens: jax.Array
    first_partial: jax.Array
    num_partials: jax.Array
    padding_start: jax.Array
    padding_end: jax.Array


def stack_plan(*columns: jax.Array) -> jax.Array:
    """One int32 row per program, so that a program fetches its work in one trip to memory."""
    return jnp.stack(columns, axis=1).astype(jnp.int32)


def window_start(position: jax.Array, options: AttentionOptions) -> jax.Array:
    """The first key that the token at `position` sees."""
    if options.sliding_window is None:
        return jnp.zeros_like(position)
    return jnp.maximum(position - (options.sliding_window - 1), 0)


def min_split_tokens(tiling: Tiling) -> int:
    """A shorter split costs more to start and to merge, token by token, than it saves."""
    return max(128, 32 * tiling.q_tokens)


def decode_tiles(batch: PagedBatch, tile_tokens: int, options: AttentionOptions) -> Tile:
    """One tile for each sequence. It is empty if the new tokens are more than `tile_tokens`."""
    lens = query_lens(batch)
    lens = jnp.where(lens <= tile_tokens, lens, 0)
    return _tiles(jnp.arange(len(lens)), batch.query_starts[:-1], lens, batch.kv_lens - lens, options)


def prefill_tiles(
    batch: PagedBatch, num_tokens: int, min_tokens: int, tile_tokens: int, options: AttentionOptions
) -> Tile:
    """The tiles of the sequences that have at least `min_tokens` new tokens."""
    lens = query_lens(batch)
    lens = jnp.where(lens >= min_tokens, lens, 0)
    num_tiles = pl.cdiv(lens, tile_tokens)
    max_tiles = num_tokens // tile_tokens + max(min(len(lens), num_tokens // min_tokens), 1)
    seqs, indices, num_live = expand_counts(num_tiles, max_tiles)
    # A sequence's last tile sees the most keys. It goes first, and the short ones fill the gaps at the end.
    offsets = (num_tiles[seqs] - 1 - indices) * tile_tokens
    counts = jnp.where(jnp.arange(max_tiles) < num_live, jnp.minimum(lens[seqs] - offsets, tile_tokens), 0)
    positions = (batch.kv_lens - lens)[seqs] + offsets
    return _tiles(seqs, batch.query_starts[seqs] + offsets, counts, positions, options)


def _tiles(
    seqs: jax.Array, tokens: jax.Array, counts: jax.Array, positions: jax.Array, options: AttentionOptions
) -> Tile:
    return Tile(seqs, tokens, counts, positions, window_start(positions, options), positions + counts)


def split_keys(
    tiles: Tile, num_shares: int, tiling: Tiling, padding: tuple[jax.Array | int, int]
) -> tuple[Tile, jax.Array, Merge]:
    """Splits the tiles that hold more than one in `num_shares` of all keys, so that no core idles.

    Returns the splits, where each puts its partial result (below `2 * num_shares`, or `NOT_SPLIT`), and
    `num_shares` merges, which also share out the tokens from `padding[0]` to `padding[1]`.
    """
    block = tiling.kv_tokens
    first_blocks = tiles.kv_start // block
    num_blocks = jnp.where(tiles.num_tokens > 0, pl.cdiv(tiles.kv_end, block) - first_blocks, 0)
    share = jnp.maximum(pl.cdiv(num_blocks.sum(), num_shares), pl.cdiv(min_split_tokens(tiling), block))
    rounding = 0 if tiling.one_wave else share - 1
    num_splits = jnp.maximum((num_blocks + rounding) // share, num_blocks > 0)
    is_split = num_splits > 1
    num_partials = jnp.where(is_split, num_splits, 0)
    first_partials = jnp.cumsum(num_partials) - num_partials

    max_splits = num_shares + len(num_splits)  # each tile rounds up by less than one
    owners, indices, num_live = expand_counts(num_splits, max_splits)

    def boundary(index: jax.Array) -> jax.Array:
        return (first_blocks[owners] + index * num_blocks[owners] // num_splits[owners].clip(1)) * block

    whole = Tile(*(column[owners] for column in tiles))
    splits = whole._replace(
        num_tokens=jnp.where(jnp.arange(max_splits) < num_live, whole.num_tokens, 0),
        kv_start=jnp.maximum(boundary(indices), whole.kv_start),
        kv_end=jnp.minimum(boundary(indices + 1), whole.kv_end),
    )
    partials = jnp.where(is_split[owners], first_partials[owners] + indices, NOT_SPLIT)

    merged, _, num_merged = expand_counts(is_split.astype(jnp.int32), num_shares)
    run = pl.cdiv(padding[1], num_shares)
    edges = jnp.minimum(padding[0] + jnp.arange(num_shares + 1) * run, padding[1])
    merges = Merge(
        first_token=tiles.first_token[merged],
        num_tokens=jnp.where(jnp.arange(num_shares) < num_merged, tiles.num_tokens[merged], 0),
        first_partial=first_partials[merged],
        num_partials=num_partials[merged],
        padding_start=edges[:-1],
        padding_end=edges[1:],
    )
    return splits, partials, merges
