"""What the attention kernels share: a program's list of work, and where its queries, keys and results are.

A kernel starts as many programs as the card runs at once, and each takes items until none is left. An item is
one split of the plan for a few heads. A consumer's part of it, a slab, is at most 64 rows: the tokens of one
head in a prefill, and the heads of one token in a decode.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pagejax.pallas_kernels.attention.mosaic.tuning import Shape, Tiling
from pagejax.pallas_kernels.attention.options import AttentionOptions
from pagejax.pallas_kernels.attention.plans import NOT_SPLIT, Tile, window_start
from pagejax.pallas_kernels.mosaic.machine import MATRIX, ROWS, Machine, Ref, load
from pagejax.pallas_kernels.mosaic.rows import copy_rows, stage

SCALE_RUN = 16  # a row of an 8-bit cache's scales holds those of so many keys, then those of their values


class Slab(NamedTuple):
    tile: Tile  # narrowed to this consumer's tokens
    head: jax.Array  # the first query head
    kv_head: jax.Array
    partial_token: jax.Array  # where the result goes if the tile was split, or else `NOT_SPLIT`
    first_row: jax.Array  # the rows before and after the slab's own hold junk, and are never stored
    is_first: jax.Array  # of the tile's splits


@dataclasses.dataclass(frozen=True, kw_only=True)
class Work:
    machine: Machine
    shape: Shape
    tiling: Tiling
    options: AttentionOptions
    page_size: int
    kv_heads: int

    plan: Ref  # [splits, the fields of a tile and its partial], the longest first
    num_splits: Ref  # [1]
    table: Ref
    q: Ref  # at least 64 rows: [tokens * q_heads, key_dim] in a decode, else [tokens, q_heads, key_dim]
    sinks: Ref | None  # [q_heads]
    new: Sequence[Ref]  # one array [tokens, kv_heads, ...] for K, V and each's scales, if the kernel writes
    cache: Sequence[Ref]  # K and V, or a latent, with a row for each (page, head, slot); then any scales
    out: Ref  # [tokens, q_heads, value_dim]
    partials: Ref  # likewise
    log_sums: Ref  # [partial tokens, q_heads]

    @property
    def piece(self) -> int:
        """The keys that one copy fetches."""
        return min(self.page_size, self.tiling.kv_tokens)

    @property
    def _items_per_split(self) -> int:
        return int(self.out.shape[1]) // self.tiling.q_heads

    def _item(self, turn: jax.Array | int) -> jax.Array:
        """Items are dealt back and forth, so that whoever got the longest gets the shortest next."""
        program, programs = lax.axis_index("program"), self.tiling.programs
        return turn * programs + jnp.where(lax.rem(turn, 2) == 0, program, programs - 1 - program)

    def num_turns(self) -> jax.Array:
        num_items: jax.Array = self.num_splits[0] * self._items_per_split
        whole = lax.div(num_items, self.tiling.programs)
        return whole + (self._item(whole) < num_items).astype(jnp.int32)

    def slab(self, turn: jax.Array | int, consumer: jax.Array | int = 0) -> Slab:
        tiling, q_heads, item = self.tiling, self.out.shape[1], self._item(turn)
        split = lax.div(item, self._items_per_split)
        *fields, partial = (self.plan[split, column] for column in range(self.plan.shape[1]))
        tile, head = Tile(*fields), lax.rem(item, self._items_per_split) * tiling.q_heads
        is_first = tile.kv_start == window_start(tile.first_position, self.options)
        skipped: jax.Array | int = 0
        if tiling.q_heads == tiling.consumers:
            head += consumer
        elif not tiling.is_decode:
            size = tiling.q_tokens // tiling.consumers
            skipped = consumer * size
            tile = tile._replace(
                first_token=tile.first_token + skipped,
                num_tokens=lax.min(tile.num_tokens - skipped, size),  # 0 or less for none
                first_position=tile.first_position + skipped,
            )
        return Slab(
            tile=tile,
            head=head,
            kv_head=lax.div(head, q_heads // self.kv_heads),
            partial_token=jnp.where(partial == NOT_SPLIT, NOT_SPLIT, partial * tiling.q_tokens + skipped),
            first_row=lax.max(self._q_row(tile, head) - (self.q.shape[0] - ROWS), 0),
            is_first=is_first,
        )

    def _q_row(self, tile: Tile, head: jax.Array) -> jax.Array:
        return tile.first_token * self.out.shape[1] + head if self.tiling.is_decode else tile.first_token

    def load_queries(self, slab: Slab, columns: slice = slice(None)) -> jax.Array:
        rows = pl.ds(self._q_row(slab.tile, slab.head) - slab.first_row, ROWS)
        return load(
            self.q.at[(rows, columns) if self.tiling.is_decode else (rows, slab.head, columns)], MATRIX
        )

    def blocks(self, tile: Tile) -> tuple[jax.Array, jax.Array]:
        """The first block of keys that the tile sees, and how many: at least one."""
        first = lax.div(tile.kv_start, self.tiling.kv_tokens)
        return first, lax.div(tile.kv_end - 1, self.tiling.kv_tokens) + 1 - first

    def cache_row(self, slab: Slab, position: jax.Array) -> jax.Array:
        page = self.table[slab.tile.seq, lax.div(position, self.page_size)]
        page = lax.clamp(0, page, self.cache[0].shape[0] // (self.kv_heads * self.page_size) - 1)
        return (page * self.kv_heads + slab.kv_head) * self.page_size + lax.rem(position, self.page_size)

    def pieces(self, slab: Slab, block: jax.Array) -> list[tuple[jax.Array, pl.Slice]]:
        """The first row in the cache of each piece of a block, and its rows in the block.

        A piece that the tile does not see may have no page, so the nearest that it does see stands in.
        """
        size, count = self.piece, self.tiling.kv_tokens // self.piece
        first, last = lax.div(slab.tile.kv_start, size), lax.div(slab.tile.kv_end - 1, size)
        starts = (lax.clamp(first, block * count + i, last) * size for i in range(count))
        return [
            (pl.multiple_of(self.cache_row(slab, start), size), pl.Slice(i * size, size))
            for i, start in enumerate(starts)
        ]

    def store(
        self,
        slab: Slab,
        out: jax.Array,
        log_sum: jax.Array,
        staging: Ref,
        log_staging: Ref,
        columns: pl.Slice | None = None,  # where `out` goes, if warpgroups share a slab's columns
    ) -> None:
        staged, is_decode, own = stage(staging, out), self.tiling.is_decode, columns or slice(None)
        num_rows = self.tiling.q_heads if is_decode else slab.tile.num_tokens

        def copy_to(results: Ref, token: jax.Array) -> None:
            rows = results.at[(token, slice(None), own) if is_decode else (slice(None), slab.head, own)]
            copy_rows(staged, slab.first_row, rows, slab.head if is_decode else token, num_rows)

        def store_log_sums() -> None:
            log_staging[...] = log_sum

            @pl.loop(0, num_rows)
            def _(row: jax.Array) -> None:
                token, head = slab.partial_token, slab.head
                place = (token, head + row) if is_decode else (token + row, head)
                self.log_sums[place] = log_staging[slab.first_row + row]

        def as_partial() -> None:
            copy_to(self.partials, slab.partial_token)
            pl.when(columns is None or columns.start == 0)(store_log_sums)

        lax.cond(
            slab.partial_token == NOT_SPLIT, lambda: copy_to(self.out, slab.tile.first_token), as_partial
        )
