"""The jitted step: unpack the batch, run the model over the paged cache, pick the greedy tokens."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from pagejax.models.causal_lm import CausalLM, StepContext
from pagejax.pallas_kernels import KVCache, PagedBatch, paged_attention
from pagejax.pallas_kernels.attention.backends import Buffers
from pagejax.pallas_kernels.attention.batch import query_lens
from pagejax.pallas_kernels.ragged import expand_counts
from pagejax.runtime.device import sampler
from pagejax.runtime.device.step_buffer import NUM_CONTROLS, Bucket, Controls, StepInputs

F = TypeVar("F", bound=Callable[..., Any])


class StepState(NamedTuple):
    """What stays on the devices between steps, or its shapes. The ranks' parts join along the first axis."""

    caches: tuple[Buffers, ...]  # of each layer's KVCache; plain tuples are quicker to dispatch
    page_table: Any  # int32 [slots, max_pages]; a step brings only the entries that changed
    last_tokens: Any  # int32 [slots], so that a step can start before the host has seen them
    hidden: Any  # [max tokens, hidden], of the latest step, for prompt logprobs


class StepOutputs(NamedTuple):
    tokens: jax.Array  # int32 [rows], the greedy choice
    logits: jax.Array  # float32 [rows, vocab]
    rows: jax.Array  # int32 [rows, NUM_CONTROLS], for the sampler's stages


def per_rank(function: F, mesh: Mesh) -> F:
    """Runs `function` on each rank's own part of its arguments."""
    return jax.shard_map(function, mesh=mesh, in_specs=P("data"), out_specs=P("data"), check_vma=False)


def write_table(page_table: jax.Array, indices: jax.Array, pages: jax.Array) -> jax.Array:
    return page_table.at[jnp.divmod(indices, page_table.shape[1])].set(pages, mode="drop")


def forward(
    model: CausalLM,
    state: StepState,
    buffer: jax.Array,
    *,
    abstract_caches: Sequence[KVCache],
    bucket: Bucket,
    mesh: Mesh,
    interpret: bool,
) -> tuple[StepState, StepOutputs]:
    """One step of all ranks. Only the kernels and the bookkeeping are per shard; XLA partitions the rest."""
    unpack = per_rank(functools.partial(_unpack, bucket), mesh)
    page_table, batch, token_ids, positions, is_live, row_tokens, rows = unpack(
        buffer, state.page_table, state.last_tokens
    )
    caches = [
        dataclasses.replace(cache, buffers=buffers)
        for cache, buffers in zip(abstract_caches, state.caches, strict=True)
    ]

    def attend(layer: int, q: jax.Array, k: jax.Array, v: jax.Array, **options: Any) -> jax.Array:
        options |= {"decode_only": bucket.decode_only, "interpret": interpret}
        out, caches[layer] = _sharded_attention(q, k, v, caches[layer], batch, mesh, tuple(options.items()))
        return jnp.asarray(out)

    hidden = model.hidden_states(token_ids, positions, StepContext(attend, is_live))
    with jax.named_scope("sample"):
        logits = logits_at(model, hidden, row_tokens, mesh)
        # A plain copy would get a GPU stream of its own, which cuts the step's command buffer in two.
        kept = jnp.where(is_live[:, None], hidden, 0)
        tokens, last_tokens, all_hidden = per_rank(_finish, mesh)(
            logits, rows, state.last_tokens, kept, state.hidden
        )
    buffers = tuple(cache.buffers for cache in caches)
    return StepState(buffers, page_table, last_tokens, all_hidden), StepOutputs(tokens, logits, rows)


def logits_at(model: CausalLM, hidden: jax.Array, indices: jax.Array, mesh: Mesh) -> jax.Array:
    """The logits that follow each rank's tokens at `indices`."""
    return model.logits(per_rank(lambda own, at: own[at], mesh)(hidden, indices)).astype(jnp.float32)


def _unpack(
    bucket: Bucket, buffer: jax.Array, page_table: jax.Array, last_tokens: jax.Array
) -> tuple[jax.Array, PagedBatch, jax.Array, jax.Array, jax.Array, jax.Array, jax.Array]:
    inputs = StepInputs.split(buffer, bucket)
    page_table = write_table(page_table, inputs.table_indices, inputs.table_pages)
    batch = PagedBatch(page_table[inputs.slots], inputs.kv_lens, inputs.query_starts, inputs.num_seqs)

    lens = query_lens(batch)
    seqs, indices, num_live = expand_counts(lens, bucket.num_tokens)
    is_live = jnp.arange(bucket.num_tokens) < num_live
    positions = jnp.where(is_live, (inputs.kv_lens - lens)[seqs] + indices, 0).astype(jnp.int32)
    fed_back = jnp.maximum(last_tokens[inputs.slots[seqs]], 0)  # a row that failed has no token
    token_ids = jnp.where(is_live & (inputs.continues[seqs] == 1), fed_back, inputs.token_ids)

    rows = inputs.row_controls.reshape(bucket.num_rows, NUM_CONTROLS)
    rows = rows.at[:, Controls._fields.index("position")].set(positions[inputs.row_tokens])
    rows = rows.at[:, Controls._fields.index("input_token")].set(token_ids[inputs.row_tokens])
    return page_table, batch, token_ids, positions, is_live, inputs.row_tokens, rows


# Jitted so that the layers share one trace.
@functools.partial(jax.jit, static_argnames=("mesh", "options"))
def _sharded_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    cache: KVCache,
    batch: PagedBatch,
    mesh: Mesh,
    options: tuple[tuple[str, Any], ...],
) -> tuple[jax.Array, KVCache]:
    def on_shard(
        q: jax.Array, k: jax.Array, v: jax.Array, cache: KVCache, batch: PagedBatch
    ) -> tuple[jax.Array, KVCache]:
        return paged_attention(q, k, v, cache, batch._replace(num_seqs=batch.num_seqs[0]), **dict(options))

    if (copies := mesh.shape["tensor"] // k.shape[1]) > 1:  # fewer KV heads than shards
        k, v = jnp.repeat(k, copies, axis=1), jnp.repeat(v, copies, axis=1)
    heads, pages = P("data", "tensor"), cache.partition_spec("data", "tensor")
    in_specs = (heads, heads, heads, pages, P("data"))
    sharded = jax.shard_map(on_shard, mesh=mesh, in_specs=in_specs, out_specs=(heads, pages), check_vma=False)
    return sharded(q, k, v, cache, batch)


def _finish(
    logits: jax.Array, rows: jax.Array, last_tokens: jax.Array, hidden: jax.Array, all_hidden: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    tokens = sampler.greedy(logits)
    last_tokens = last_tokens.at[Controls.decode(rows).slot].set(tokens, mode="drop")
    return (
        tokens,
        last_tokens,
        jax.lax.dynamic_update_slice(all_hidden, hidden.astype(all_hidden.dtype), (0, 0)),
    )
