"""Where each layer's pages lie, so that layers with a window and layers without draw on one pool.

Picture a buffer as a shelf. In the plain layout each layer has its own, and a page is one row across all of
them. Otherwise there are fewer shelves, and a page is several rows, its parts, each for layers of one window.
Every row can hold any part, so what a window leaves behind is room for anything.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

import jax

from pagejax.pallas_kernels import KVCache

_MOST_WASTE = 1.11  # a page's bytes against the plain layout's, which is what a short sequence loses
_MOST_PAGES_WITHOUT_BYTES = 2**20


class Place(NamedTuple):
    """A layer finds the page with the id `i` in row `i * stride + offset` of its buffers."""

    buffers: tuple[int, ...]
    part: int
    stride: int  # above 1 where several small layers fit in a row that a larger one fills
    offset: int


class PageLayout(NamedTuple):
    windows: tuple[int | None, ...]  # of each part
    places: dict[int, Place]  # by layer
    rows: list[jax.ShapeDtypeStruct]  # one row of each buffer, on one device

    @property
    def page_bytes(self) -> int:
        return len(self.windows) * sum(row.size * row.dtype.itemsize for row in self.rows)

    @property
    def max_pool_pages(self) -> int:
        if not self.rows:
            return _MOST_PAGES_WITHOUT_BYTES
        largest: int = max(row.size for row in self.rows)
        return (2**31 - 1) // largest // len(self.windows)  # kernels index with int32


def lay_out(
    pages: Mapping[int, KVCache],
    windows: Mapping[int, int | None],
    can_reshape: bool,
    pages_wanted: Callable[[PageLayout], int],
) -> PageLayout:
    """The layout with the fewest shelves that wastes little and can be indexed: it keeps least of old tokens.

    Args:
      pages: one page of each layer that has pages.
      can_reshape: whether a buffer can be read in another shape without a copy.
      pages_wanted: how large the pool would be in some layout.
    """
    by_width = sorted(set(windows.values()), key=lambda window: -(window or math.inf)) or [None]
    plain = _assemble(pages, [(by_width[0], [[layer] for layer in pages])], dict.fromkeys(pages, 1), False)
    if len(by_width) == 1:
        return plain
    sizes = {layer: page.buffers[0].size for layer, page in pages.items()}
    largest = max(sizes.values())
    strides = {
        layer: largest // size if can_reshape and not largest % size else 1 for layer, size in sizes.items()
    }
    shelves = [
        (window, _share_shelves([layer for layer in pages if windows[layer] == window], strides))
        for window in by_width
    ]
    for depth in range(len(shelves[0][1]), sum(len(own) for _, own in shelves)):
        layout = _assemble(pages, _cut(shelves, depth), strides, can_reshape)
        can_index = layout.max_pool_pages >= min(pages_wanted(layout), plain.max_pool_pages)
        if layout.page_bytes <= _MOST_WASTE * plain.page_bytes and can_index:
            return layout
    return plain


_Shelves = list[tuple[int | None, list[list[int]]]]  # windows, each with the layers on each of its shelves


def _share_shelves(layers: list[int], strides: Mapping[int, int]) -> list[list[int]]:
    shelves = []
    for stride, group in itertools.groupby(sorted(layers, key=strides.__getitem__), strides.__getitem__):
        alike = list(group)
        shelves += [alike[start : start + stride] for start in range(0, len(alike), stride)]
    return shelves


def _cut(shelves: _Shelves, depth: int) -> _Shelves:
    """Into parts. One with room left takes layers of the next window, which then keep more than needed."""
    flat = [(window, layers) for window, own in shelves for layers in own]
    parts = [flat[start : start + depth] for start in range(0, len(flat), depth)]
    return [(part[0][0], [layers for _, layers in part]) for part in parts]


def _assemble(
    pages: Mapping[int, KVCache], parts: _Shelves, strides: Mapping[int, int], can_reshape: bool
) -> PageLayout:
    places: dict[int, Place] = {}
    numbers: dict[Hashable, int] = {}
    rows: list[jax.ShapeDtypeStruct] = []

    def buffer_for(shelf: int, index: int, page: jax.Array, stride: int) -> int:
        row = jax.ShapeDtypeStruct((1, stride * page.shape[1], *page.shape[2:]), page.dtype)
        # Rows that differ get a buffer each. Those of an 8-bit cache's scales may, but they are small.
        key = (shelf, index, row.dtype, row.size if can_reshape else row.shape)
        if key not in numbers:
            numbers[key] = len(rows)
            rows.append(row)
        return numbers[key]

    for part, (_, shelves) in enumerate(parts):
        for shelf, layers in enumerate(shelves):
            for offset, layer in enumerate(layers):
                stride, own = strides[layer], pages[layer].buffers
                buffers = tuple(buffer_for(shelf, index, page, stride) for index, page in enumerate(own))
                places[layer] = Place(buffers, part, stride, offset)
    return PageLayout(tuple(window for window, _ in parts), places, rows)
