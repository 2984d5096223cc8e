"""A model's description of its layers' caches, turned into buffers, bytes and pages for one target."""

from collections.abc import Sequence
from typing import TypeVar

import jax
import numpy as np
from jax.sharding import NamedSharding

from pagejax.models.layer_cache import PagedKV
from pagejax.pallas_kernels import KVCache, new_kv_cache
from pagejax.runtime.device.setup.target import Target

Count = TypeVar("Count", int, np.ndarray)


class CachePlan:
    """All layers share one page table: a page id stands for that page of each of them."""

    def __init__(self, layers: Sequence[PagedKV], target: Target, page_size: int) -> None:
        self.page_size = page_size
        self._layers, self._target = tuple(layers), target
        self.one_page = {kind: self._one_page(kind) for kind in dict.fromkeys(layers)}  # of one device
        parts = [part for layer in layers for part in self.one_page[layer].buffers]
        self.page_bytes = sum(part.size * part.dtype.itemsize for part in parts)  # on one device
        self.max_pool_pages = (2**31 - 1) // max(part.size for part in parts)  # kernels index with int32

    def pages_for(self, num_tokens: Count) -> Count:
        """The entries of a page table that a sequence of this length fills."""
        num_pages: Count = -(-num_tokens // self.page_size)
        return num_pages

    def abstract(self, num_pages: int) -> tuple[KVCache, ...]:
        """Each layer's cache of all ranks and shards together."""
        whole = {kind: self._whole(page, num_pages) for kind, page in self.one_page.items()}
        return tuple(whole[layer] for layer in self._layers)

    def _one_page(self, layer: PagedKV) -> KVCache:
        target = self._target
        if layer.num_kv_heads % target.num_shards and target.num_shards % layer.num_kv_heads:
            raise ValueError(
                f"tensor_parallel_size={target.num_shards} cannot divide the {layer.num_kv_heads} KV heads "
                f"of layer {self._layers.index(layer)}."
            )
        sizes = (1, self.page_size, max(1, layer.num_kv_heads // target.num_shards), layer.head_dim)
        with target.tracing():
            page: KVCache = jax.eval_shape(lambda: new_kv_cache(*sizes, target.cache_dtype, target.backend))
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
