"""The engine's `attend` and `recur`: each layer's call, run on every shard of that layer's cache."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from pagejax.models.context import Pools, Recurrence, Site, input_axes
from pagejax.models.layer_cache import pages_read_by, state_of
from pagejax.models.sharding import Axes, MeshLayout
from pagejax.pallas_kernels import KVCache, PagedBatch, paged_attention
from pagejax.pallas_kernels.recurrent.batch import RecurrentBatch
from pagejax.runtime.device.setup.cache_plan import CachePlan


@dataclasses.dataclass
class LayerCalls:
    """Lives for the tracing of one step, and holds the buffers as the layers so far have left them."""

    plan: CachePlan
    layout: MeshLayout
    site: Site
    buffers: list[jax.Array]
    pages: list[PagedBatch]  # for each part of a page
    states: RecurrentBatch

    def attend(
        self,
        layer: int,
        q: jax.Array,
        k: jax.Array | None,
        v: jax.Array | None,
        *,
        sinks: jax.Array | None = None,
        **options: Any,
    ) -> jax.Array:
        owner, kind = pages_read_by(self.plan.layers, layer, k is not None, options.get("sliding_window"))
        page, place = self.plan.one_page[kind], self.plan.pages.places[owner]
        cache = dataclasses.replace(page, buffers=tuple(self.buffers[index] for index in place.buffers))
        batch = self.pages[place.part]
        if place.stride > 1:
            batch = batch._replace(page_table=batch.page_table * place.stride + place.offset)
        options |= {"decode_only": self.site.decode_only, "interpret": self.site.interpret}
        shapes = tuple(buffer.shape[1:] for buffer in page.buffers)
        out, cache = _attend(q, k, v, sinks, cache, batch, shapes, self.layout.mesh, tuple(options.items()))
        for index, buffer in zip(place.buffers, cache.buffers, strict=True):
            self.buffers[index] = buffer
        return jnp.asarray(out)

    def recur(
        self,
        layer: int,
        fn: Recurrence,
        *inputs: jax.Array,
        in_axes: Sequence[Axes] | None = None,
        out_axes: Axes = ("tokens",),
    ) -> jax.Array:
        spec = self.layout.spec
        specs = (
            tuple(spec("tokens", *array.axes) for array in state_of(self.plan.layers, layer).arrays),
            tuple(spec(*axes) for axes in input_axes(inputs, in_axes)),
            spec(*out_axes),
        )
        own = self.plan.pools_of[layer]
        out, self.buffers[own] = _recur(
            tuple(self.buffers[own]), self.states, inputs, fn, self.site, self.layout.mesh, specs
        )
        return jnp.asarray(out)


def _reshaped(cache: KVCache, page_shapes: Sequence[tuple[int, ...]]) -> KVCache:
    pairs = zip(cache.buffers, page_shapes, strict=True)
    return dataclasses.replace(cache, buffers=tuple(buffer.reshape(-1, *shape) for buffer, shape in pairs))


# Both are jitted so that the layers share one trace.
@functools.partial(jax.jit, static_argnames=("page_shapes", "mesh", "options"))
def _attend(
    q: jax.Array,
    k: jax.Array | None,
    v: jax.Array | None,
    sinks: jax.Array | None,
    cache: KVCache,
    batch: PagedBatch,
    page_shapes: tuple[tuple[int, ...], ...],  # the buffers may be stored in another layer's
    mesh: Mesh,
    options: tuple[tuple[str, Any], ...],
) -> tuple[jax.Array, KVCache]:
    def on_shard(qkv: Any, sinks: Any, cache: KVCache, batch: PagedBatch) -> tuple[jax.Array, KVCache]:
        (q, k, v), batch = qkv, batch._replace(num_seqs=batch.num_seqs[0])
        stored_shapes = [buffer.shape[1:] for buffer in cache.buffers]
        out, cache = paged_attention(
            q, k, v, _reshaped(cache, page_shapes), batch, sinks=sinks, **dict(options)
        )
        return out, _reshaped(cache, stored_shapes)

    if k is not None and (copies := mesh.shape["tensor"] // k.shape[1]) > 1:  # fewer KV heads than shards
        k, v = jax.tree.map(lambda x: jnp.repeat(x, copies, axis=1), (k, v))
    heads, pages = P("data", "tensor"), cache.partition_spec("data", "tensor")
    in_specs = (heads, P("tensor"), pages, P("data"))
    sharded = jax.shard_map(on_shard, mesh=mesh, in_specs=in_specs, out_specs=(heads, pages), check_vma=False)
    return sharded((q, k, v), sinks, cache, batch)


@functools.partial(jax.jit, static_argnames=("fn", "site", "mesh", "specs"))
def _recur(
    pools: Pools,
    batch: RecurrentBatch,
    inputs: tuple[jax.Array, ...],
    fn: Recurrence,
    site: Site,
    mesh: Mesh,
    specs: tuple[tuple[P, ...], tuple[P, ...], P],
) -> tuple[jax.Array, Pools]:
    def on_shard(pools: Pools, batch: RecurrentBatch, inputs: Any) -> tuple[jax.Array, Pools]:
        out, new = fn(pools, batch._replace(num_seqs=batch.num_seqs[0]), site, *inputs)
        if (found := [(x.shape, x.dtype) for x in new]) != (wanted := [(x.shape, x.dtype) for x in pools]):
            raise ValueError(f"A recurrence must return pools like those it got: {wanted}, not {found}.")
        return out, tuple(new)

    of_pools, of_inputs, of_out = specs
    in_specs, out_specs = (of_pools, P("data"), of_inputs), (of_out, of_pools)
    sharded = jax.shard_map(on_shard, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
    return sharded(pools, batch, inputs)
