"""A model's description of its layers' caches, turned into buffers, bytes and pages for one target."""

import math
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from pagejax.models.layer_cache import LayerCache, Paged, PagedLatent, RecurrentState, StateArray, window_of
from pagejax.models.sharding import MeshLayout
from pagejax.pallas_kernels import KVCache, new_kv_cache
from pagejax.runtime.device.setup.page_layout import PageLayout, lay_out
from pagejax.runtime.device.setup.target import Target

Count = TypeVar("Count", int, np.ndarray)


class CachePlan:
    """The cache is one flat tuple of buffers: those of the pages, and then each recurrent layer's pools."""

    def __init__(
        self,
        layers: Sequence[LayerCache],
        target: Target,
        layout: MeshLayout,
        page_size: int,
        max_model_len: int,
        pages_wanted: Callable[[PageLayout], int],
    ) -> None:
        self.page_size, self.layers = page_size, tuple(layers)
        self._target, self._layout = target, layout
        paged = {index: layer for index, layer in enumerate(layers) if isinstance(layer, Paged)}
        self.one_page = {
            kind: self._one_page(kind) for kind in dict.fromkeys(paged.values())
        }  # of one device
        windows = {index: window_of(layer) for index, layer in paged.items()}
        self.pages = lay_out(
            {index: self.one_page[layer] for index, layer in paged.items()},
            {
                index: window if window and window < max_model_len else None
                for index, window in windows.items()
            },
            target.platform != "tpu",  # whose memory is tiled
            pages_wanted,
        )
        self.page_bytes = self.pages.page_bytes  # on one device
        self.max_pool_pages = self.pages.max_pool_pages

        self._arrays: list[StateArray] = []
        self.pools_of: dict[int, slice] = {}  # where each recurrent layer's are among the buffers
        for index, layer in enumerate(layers):
            if isinstance(layer, RecurrentState):
                start = len(self.pages.rows) + len(self._arrays)
                self.pools_of[index] = slice(start, start + len(layer.arrays))
                self._arrays += layer.arrays
        rows = [self._pool(array, 1) for array in self._arrays]
        # Of one sequence, on one device.
        self.state_bytes = sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in rows)

    def make_room_for(self, draft: "CachePlan") -> None:
        """Counts a draft model's KV as part of each page. It has a row for every id that a part can get."""
        num_parts = len(self.pages.windows)
        self.page_bytes += num_parts * draft.page_bytes
        self.max_pool_pages = min(self.max_pool_pages, draft.max_pool_pages // num_parts)

    @property
    def page_spec(self) -> PartitionSpec:
        """How the backend shards any buffer of pages."""
        return next(iter(self.one_page.values())).partition_spec("data", "tensor")

    def pages_for(self, num_tokens: Count) -> Count:
        """The entries of a page table that a sequence of this length fills."""
        num_pages: Count = -(-num_tokens // self.page_size)
        return num_pages

    def abstract(self, num_pages: int, num_states: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        """The buffers, of all ranks and shards together."""
        pages = [self._buffer(row, num_pages * len(self.pages.windows)) for row in self.pages.rows]
        return (*pages, *(self._pool(array, num_states) for array in self._arrays))

    def _one_page(self, layer: Paged) -> KVCache:
        target = self._target
        if isinstance(layer, PagedLatent):
            num_heads, head_dim, value_dim = 1, layer.width, layer.value_dim
        else:
            num_heads, head_dim, value_dim = layer.num_kv_heads, layer.head_dim, None
        if num_heads % target.num_shards and target.num_shards % num_heads:
            raise ValueError(
                f"tensor_parallel_size={target.num_shards} cannot divide the {num_heads} KV heads "
                f"of layer {self.layers.index(layer)}."
            )
        sizes = (1, self.page_size, max(1, num_heads // target.num_shards), head_dim)
        with target.tracing():
            page: KVCache = jax.eval_shape(
                lambda: new_kv_cache(*sizes, target.cache_dtype, target.backend, value_dim=value_dim)
            )
        return page

    def _buffer(self, row: jax.ShapeDtypeStruct, num_rows: int) -> jax.ShapeDtypeStruct:
        target, spec, shape = self._target, self.page_spec, list(row.shape)
        shape[0] = num_rows * target.num_ranks
        shape[len(spec) - 1] *= target.num_shards
        return jax.ShapeDtypeStruct(shape, row.dtype, sharding=NamedSharding(target.mesh, spec))

    def _pool(self, array: StateArray, num_states: int) -> jax.ShapeDtypeStruct:
        target = self._target
        for axis, size in zip(array.axes, array.shape, strict=False):
            if axis and size % self._layout.num_shards(axis):
                raise ValueError(
                    f"tensor_parallel_size={target.num_shards} cannot divide the {axis} ({size}) "
                    f"of a recurrent state of shape {array.shape}."
                )
        sharding = NamedSharding(target.mesh, self._layout.spec("tokens", *array.axes))
        dtype = target.dtype if array.dtype is None else array.dtype
        return jax.ShapeDtypeStruct((target.num_ranks * num_states, *array.shape), dtype, sharding=sharding)
