"""A model's description of its layers' caches, turned into buffers, bytes and pages for one target."""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding

from pagejax.models.layer_cache import LayerCache, Paged, PagedLatent, RecurrentState, StateArray
from pagejax.models.sharding import MeshLayout
from pagejax.pallas_kernels import KVCache, new_kv_cache
from pagejax.pallas_kernels.attention.backends import Buffers
from pagejax.runtime.device.setup.target import Target

Count = TypeVar("Count", int, np.ndarray)


class CachePlan:
    """All layers share one page table: a page id stands for that page of each of them."""

    def __init__(
        self, layers: Sequence[LayerCache], target: Target, layout: MeshLayout, page_size: int
    ) -> None:
        self.page_size, self.layers = page_size, tuple(layers)
        self._target, self._layout = target, layout
        self.has_state = any(isinstance(layer, RecurrentState) for layer in layers)
        paged = [layer for layer in layers if isinstance(layer, Paged)]
        self.one_page = {kind: self._one_page(kind) for kind in dict.fromkeys(paged)}  # of one device
        parts = [part for layer in paged for part in self.one_page[layer].buffers]
        self.page_bytes = sum(part.size * part.dtype.itemsize for part in parts)  # on one device
        self.max_pool_pages = (2**31 - 1) // max(part.size for part in parts)  # kernels index with int32

    def pages_for(self, num_tokens: Count) -> Count:
        """The entries of a page table that a sequence of this length fills."""
        num_pages: Count = -(-num_tokens // self.page_size)
        return num_pages

    def abstract(self, num_pages: int, num_states: int) -> tuple[Buffers, ...]:
        """Each layer's buffers, of all ranks and shards together."""
        whole: dict[LayerCache, Buffers] = {
            kind: self._whole(page, num_pages).buffers for kind, page in self.one_page.items()
        }
        for layer in self.layers:
            if isinstance(layer, RecurrentState):
                whole[layer] = tuple(self._pool(array, num_states) for array in layer.arrays)
        return tuple(whole.get(layer, ()) for layer in self.layers)

    def _pool(self, array: StateArray, num_states: int) -> Any:
        target = self._target
        sharding = NamedSharding(target.mesh, self._layout.spec("tokens", *array.axes))
        dtype = target.dtype if array.dtype is None else array.dtype
        return jax.ShapeDtypeStruct((target.num_ranks * num_states, *array.shape), dtype, sharding=sharding)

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

    def _whole(self, page: KVCache, num_pages: int) -> KVCache:
        target, spec = self._target, page.partition_spec("data", "tensor")

        def joined(buffer: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            shape = list(buffer.shape)
            shape[0] *= num_pages * target.num_ranks
            shape[len(spec) - 1] *= target.num_shards
            return jax.ShapeDtypeStruct(shape, buffer.dtype, sharding=NamedSharding(target.mesh, spec))

        cache: KVCache = jax.tree.map(joined, page)
        return cache
