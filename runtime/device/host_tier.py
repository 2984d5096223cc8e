"""The host tier of the prefix cache: moves whole pages out and back. The scheduler decides which."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from pagejax.pallas_kernels.attention.backends import Buffers
from pagejax.runtime.device.setup.blueprint import Blueprint, shardings_of
from pagejax.runtime.device.setup.sizing import GB, host_memory
from pagejax.runtime.device.transfer import OUT_OF_RANGE, Pairs, in_chunks, to_devices

Caches = tuple[Buffers, ...]

_BATCH = 8  # pages per rank and transfer


def num_host_pages(blueprint: Blueprint) -> int:
    size = blueprint.options.host_cache_gb
    page_bytes = blueprint.page_bytes * blueprint.mesh.shape["tensor"]
    if size and not page_bytes <= size * GB <= host_memory():
        raise ValueError(
            f"host_cache_gb is {size}, but must lie between one page ({page_bytes / GB:.2g} GB) "
            f"and this host's memory ({host_memory() / GB:.0f} GB)."
        )
    return int(size * GB // page_bytes)


class HostTier:
    """One pool for all ranks: an array [host pages, layers, ...] for each buffer of the backend's layout."""

    def __init__(self, blueprint: Blueprint) -> None:
        self._by_rank = blueprint.by_rank
        self._batches = _abstract_batches(blueprint)
        self._pool = [np.empty((num_host_pages(blueprint), *b.shape[1:]), b.dtype) for b in self._batches]
        self._arriving: list[tuple[np.ndarray, Sequence[jax.Array]]] = []

    def save(self, read_pages: Callable[..., Any], caches: Caches, saves: Sequence[Pairs]) -> None:
        """Starts copying each rank's (page, host slot) pairs out. The next step need not wait for them."""
        for pages, host_slots in in_chunks(saves, _BATCH):
            if len(self._arriving) >= 4:  # bounds the device memory that batches on their way take
                self._store_oldest()
            batches = read_pages(caches, to_devices(pages, self._by_rank))
            for batch in batches:
                batch.copy_to_host_async()
            self._arriving.append((host_slots, batches))

    def load(self, write_pages: Callable[..., Any], caches: Caches, loads: Sequence[Pairs]) -> Caches:
        """Copies each rank's (host slot, page) pairs in."""
        for host_slots, pages in in_chunks(loads, _BATCH):
            while self._arriving:
                self._store_oldest()
            batches = [
                to_devices(pool.take(host_slots, axis=0, mode="clip"), abstract.sharding)
                for pool, abstract in zip(self._pool, self._batches, strict=True)
            ]
            caches = write_pages(caches, to_devices(pages, self._by_rank), batches)
        return caches

    def _store_oldest(self) -> None:
        host_slots, batches = self._arriving.pop(0)
        for pool, batch in zip(self._pool, map(np.asarray, batches), strict=True):
            for row in np.flatnonzero(host_slots != OUT_OF_RANGE):
                pool[host_slots[row]] = batch[row]


def lower_read(blueprint: Blueprint) -> jax.stages.Lowered:
    def read_pages(caches: Caches, pages: jax.Array) -> list[jax.Array]:
        layers_by_buffer = zip(*caches, strict=True)
        return [jnp.stack([layer[pages] for layer in layers], axis=1) for layers in layers_by_buffer]

    mesh, (cache_spec, batch_spec) = blueprint.mesh, _specs(blueprint)
    in_specs = (cache_spec, P("data"))
    sharded = jax.shard_map(read_pages, mesh=mesh, in_specs=in_specs, out_specs=batch_spec, check_vma=False)
    jitted = jax.jit(sharded, out_shardings=NamedSharding(mesh, P() if mesh.is_multi_process else batch_spec))
    return jitted.lower(blueprint.abstract_state.caches, blueprint.on_each_rank((_BATCH,)))


def lower_write(blueprint: Blueprint) -> jax.stages.Lowered:
    def write_pages(caches: Caches, pages: jax.Array, batches: list[jax.Array]) -> Any:
        old, structure = jax.tree.flatten(caches)
        new = [batch[:, layer] for layer in range(len(caches)) for batch in batches]
        written = [buffer.at[pages].set(part, mode="drop") for buffer, part in zip(old, new, strict=True)]
        return jax.tree.unflatten(structure, written)

    caches, (cache_spec, batch_spec) = blueprint.abstract_state.caches, _specs(blueprint)
    in_specs = (cache_spec, P("data"), batch_spec)
    sharded = jax.shard_map(
        write_pages, mesh=blueprint.mesh, in_specs=in_specs, out_specs=cache_spec, check_vma=False
    )
    jitted = jax.jit(sharded, donate_argnums=0, out_shardings=shardings_of(caches))
    return jitted.lower(caches, blueprint.on_each_rank((_BATCH,)), _abstract_batches(blueprint))


def _specs(blueprint: Blueprint) -> tuple[P, P]:
    """How the cache is sharded, and a batch, which has the layer as its second axis."""
    spec = blueprint.abstract_cache.partition_spec("data", "tensor")
    return spec, P("data", None, *tuple(spec)[1:])


def _abstract_batches(blueprint: Blueprint) -> list[jax.ShapeDtypeStruct]:
    sharding = NamedSharding(blueprint.mesh, _specs(blueprint)[1])
    leading = (blueprint.num_ranks * _BATCH, blueprint.shape.num_layers)
    return [
        jax.ShapeDtypeStruct((*leading, *buffer.shape[1:]), buffer.dtype, sharding=sharding)
        for buffer in blueprint.abstract_cache.buffers
    ]
