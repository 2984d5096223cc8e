"""Runs a bound model as the engine does."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from pagejax.pallas_kernels import PagedBatch, new_kv_cache, paged_attention


def make_mesh(data=1, tensor=1):
    return Mesh(np.array(jax.devices("cpu")[: data * tensor]).reshape(data, tensor), ("data", "tensor"))


def paged_logits(source, token_ids, chunks):
    """The logits of one sequence, fed through a paged cache in chunks of these sizes, with junk padding."""
    shape, bucket = source.shape, max(chunks) + 2
    model = source.bind(make_mesh(), jnp.float32)
    params, pages = model.load_params(), np.arange(-(-len(token_ids) // 4), dtype=np.int32)[None, ::-1]
    sizes = (pages.size, 4, shape.num_kv_heads, shape.head_dim, jnp.float32, "xla")
    caches = jax.device_put(
        [new_kv_cache(*sizes)] * shape.num_layers, jax.NamedSharding(make_mesh(), jax.P())
    )

    @functools.partial(jax.jit, out_shardings=jax.NamedSharding(make_mesh(), jax.P()))
    def step(params, caches, ids, positions, batch):
        def attend(layer, q, k, v, **options):
            out, caches[layer] = paged_attention(q, k, v, caches[layer], batch, **options)
            return out.at[batch.query_starts[1] + jnp.arange(bucket)].set(jnp.nan, mode="drop")

        module = model.module(params)
        return module.logits(module.hidden_states(ids, positions, attend)), caches

    logits = []
    for end, size in zip(np.cumsum(chunks), chunks, strict=True):
        ids, positions = np.full(bucket, 2**30, np.int32), np.full(bucket, -7, np.int32)
        ids[:size], positions[:size] = token_ids[end - size : end], range(end - size, end)
        batch = PagedBatch(pages, np.int32([end]), np.int32([0, size]), np.int32(1))
        chunk_logits, caches = step(params, caches, ids, positions, batch)
        logits.append(np.asarray(chunk_logits)[:size])
    return np.concatenate(logits)
