"""The host tier of the prefix cache: moves pages out and back, part by part. The scheduler picks them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from pagejax.runtime.device.setup.blueprint import Blueprint
from pagejax.runtime.device.transfer import OUT_OF_RANGE, Pairs, in_chunks, shardings_of, to_devices

Caches = tuple[jax.Array, ...]  # the buffers of the pages; recurrent states stay on the device

_BATCH = 8  # pages per rank and transfer


class HostTier:
    """One pool for all ranks: an array [host pages, buffers, ...] for each shape of buffer in the cache."""

    def __init__(self, blueprint: Blueprint) -> None:
        self._by_rank = blueprint.target.by_rank
        self._batches = _abstract_batches(blueprint)
        num_slots = blueprint.pool.num_host_pages * len(blueprint.cache.pages.windows)
        self._pool = [np.empty((num_slots, *b.shape[1:]), b.dtype) for b in self._batches]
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
    groups = _buffers_by_shape(blueprint).values()

    def read_pages(caches: Caches, pages: jax.Array) -> list[jax.Array]:
        return [jnp.stack([caches[index][pages] for index in group], axis=1) for group in groups]

    target, (cache_spec, batch_spec) = blueprint.target, _specs(blueprint)
    in_specs, mesh = (cache_spec, P("data")), target.mesh
    sharded = jax.shard_map(read_pages, mesh=mesh, in_specs=in_specs, out_specs=batch_spec, check_vma=False)
    jitted = jax.jit(sharded, out_shardings=NamedSharding(mesh, P() if mesh.is_multi_process else batch_spec))
    return jitted.lower(_abstract_pages(blueprint), target.on_each_rank((_BATCH,)))


def lower_write(blueprint: Blueprint) -> jax.stages.Lowered:
    groups = _buffers_by_shape(blueprint).values()

    def write_pages(caches: Caches, pages: jax.Array, batches: list[jax.Array]) -> Any:
        buffers = list(caches)
        for group, batch in zip(groups, batches, strict=True):
            for place, index in enumerate(group):
                buffers[index] = buffers[index].at[pages].set(batch[:, place], mode="drop")
        return tuple(buffers)

    caches, (cache_spec, batch_spec) = _abstract_pages(blueprint), _specs(blueprint)
    in_specs, mesh = (cache_spec, P("data"), batch_spec), blueprint.target.mesh
    sharded = jax.shard_map(write_pages, mesh=mesh, in_specs=in_specs, out_specs=cache_spec, check_vma=False)
    jitted = jax.jit(sharded, donate_argnums=0, out_shardings=shardings_of(caches))
    return jitted.lower(caches, blueprint.target.on_each_rank((_BATCH,)), _abstract_batches(blueprint))


def _abstract_pages(blueprint: Blueprint) -> tuple[jax.ShapeDtypeStruct, ...]:
    return blueprint.abstract_state.caches[: len(blueprint.cache.pages.rows)]


def _buffers_by_shape(blueprint: Blueprint) -> dict[jax.ShapeDtypeStruct, list[int]]:
    """The places of each shape among the buffers of all layers. Those of one shape travel as one array."""
    groups: dict[jax.ShapeDtypeStruct, list[int]] = {}
    for index, buffer in enumerate(_abstract_pages(blueprint)):
        groups.setdefault(buffer, []).append(index)
    return groups


def _specs(blueprint: Blueprint) -> tuple[P, P]:
    """How the backend shards any cache, and a batch, which stacks buffers along its second axis."""
    spec = blueprint.cache.page_spec
    return spec, P("data", None, *tuple(spec)[1:])


def _abstract_batches(blueprint: Blueprint) -> list[jax.ShapeDtypeStruct]:
    sharding = NamedSharding(blueprint.target.mesh, _specs(blueprint)[1])
    num_pages = blueprint.target.num_ranks * _BATCH
    return [
        jax.ShapeDtypeStruct((num_pages, len(group), *buffer.shape[1:]), buffer.dtype, sharding=sharding)
        for buffer, group in _buffers_by_shape(blueprint).items()
    ]
