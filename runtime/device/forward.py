"""The jitted step: unpack the batch, run the model over the paged cache, pick the greedy tokens."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from pagejax.models.causal_lm import CausalLM
from pagejax.models.context import LastTokens, Site, StepContext
from pagejax.pallas_kernels import PagedBatch
from pagejax.pallas_kernels.attention.batch import query_lens
from pagejax.pallas_kernels.ragged import expand_counts
from pagejax.pallas_kernels.recurrent.batch import RecurrentBatch
from pagejax.runtime.device import sampler
from pagejax.runtime.device.layer_calls import LayerCalls
from pagejax.runtime.device.setup.cache_plan import CachePlan
from pagejax.runtime.device.step_buffer import NUM_CONTROLS, Bucket, Controls, StepInputs

F = TypeVar("F", bound=Callable[..., Any])


class StepState(NamedTuple):
    """What stays on the devices between steps, or its shapes. The ranks' parts join along the first axis."""

    caches: tuple[Any, ...]  # the buffers of a CachePlan; plain tuples are quicker to dispatch
    page_table: Any  # int32 [slots, parts * max_pages]; a step brings only the entries that changed
    last_tokens: Any  # int32 [slots], so that a step can start before the host has seen them
    hidden: Any  # [max tokens, hidden], of the latest step, for prompt logprobs and pooling


class StepOutputs(NamedTuple):
    tokens: jax.Array  # int32 [rows], the greedy choice
    logits: jax.Array  # float32 [rows, vocab]
    rows: jax.Array  # int32 [rows, NUM_CONTROLS], for the sampler's stages
    experts: jax.Array | None = None  # int16 [tokens, layers, per_token], if they were asked for


class PooledRows(NamedTuple):
    hidden: jax.Array  # float32 [rows, hidden]
    scores: jax.Array | None  # float32 [rows, labels], if the model has a score head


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
    plan: CachePlan,
    bucket: Bucket,
    mesh: Mesh,
    interpret: bool,
    with_experts: bool = False,
    vocab_size: int,
) -> tuple[StepState, StepOutputs]:
    """One step of all ranks. Only the kernels and the bookkeeping are per shard; XLA partitions the rest."""
    unpack = per_rank(functools.partial(_unpack, bucket, len(plan.pages.windows)), mesh)
    page_table, pages, states, token_ids, positions, is_live, row_tokens, rows = unpack(
        buffer, state.page_table, state.last_tokens
    )
    site = Site(model.layout.platform, bucket.decode_only, interpret)
    calls = LayerCalls(plan, model.layout, site, list(state.caches), pages, states)
    last = _last_tokens(calls, bucket, mesh) if bucket.last_only else None
    context = StepContext(calls.attend, calls.recur, is_live, last_tokens=last)
    hidden = model.hidden_states(token_ids, positions, context)
    with jax.named_scope("sample"):
        if model.shape.generates:
            logits = logits_at(model, hidden, row_tokens, mesh)
            if extra := vocab_size - logits.shape[1]:  # a draft model's vocabulary may be padded differently
                logits = jax.lax.pad(logits, jnp.float32(-jnp.inf), [(0, 0, 0), (0, extra, 0)])
        else:  # no row is ever sampled
            logits = jnp.zeros((len(row_tokens), 1), jnp.float32)
        # A plain copy would get a GPU stream of its own, which cuts the step's command buffer in two.
        kept = jnp.where(is_live[:, None], hidden, 0)
        tokens, last_tokens, all_hidden = per_rank(_finish, mesh)(
            logits, rows, state.last_tokens, kept, state.hidden
        )
    experts = context.routes.stacked(len(model.layer_caches)).astype(jnp.int16) if with_experts else None
    outputs = StepOutputs(tokens, logits, rows, experts)
    return StepState(tuple(calls.buffers), page_table, last_tokens, all_hidden), outputs


def logits_at(model: CausalLM, hidden: jax.Array, indices: jax.Array, mesh: Mesh) -> jax.Array:
    """The logits that follow each rank's tokens at `indices`."""
    return model.logits(_take(hidden, indices, mesh)).astype(jnp.float32)


def pooled_at(model: CausalLM, hidden: jax.Array, indices: jax.Array, mesh: Mesh) -> PooledRows:
    own = _take(hidden, indices, mesh)
    return PooledRows(own.astype(jnp.float32), model.scores(own) if model.shape.num_labels else None)


def _take(hidden: jax.Array, indices: jax.Array, mesh: Mesh) -> jax.Array:
    rows: jax.Array = per_rank(lambda own, at: own[at], mesh)(hidden, indices)
    return rows


def _last_tokens(calls: LayerCalls, bucket: Bucket, mesh: Mesh) -> LastTokens:
    def narrow(batch: PagedBatch) -> tuple[jax.Array, jax.Array]:
        starts = jnp.minimum(jnp.arange(bucket.num_seqs + 1, dtype=jnp.int32), batch.num_seqs)
        return jnp.where(query_lens(batch) > 0, batch.query_starts[1:] - 1, bucket.num_tokens), starts

    def take(x: jax.Array, at: jax.Array) -> jax.Array:
        return x.at[at].get(mode="fill", fill_value=0)

    def put_back(x: jax.Array, at: jax.Array) -> jax.Array:
        return jnp.zeros((bucket.num_tokens, *x.shape[1:]), x.dtype).at[at].set(x, mode="drop")

    indices, starts = per_rank(narrow, mesh)(calls.pages[0])
    pages = [batch._replace(query_starts=starts) for batch in calls.pages]
    # It shares the list of buffers, and so sees what the earlier layers have written by then.
    own = dataclasses.replace(calls, site=calls.site._replace(decode_only=True), pages=pages)
    return LastTokens(
        lambda x: per_rank(take, mesh)(x, indices),
        lambda x: per_rank(put_back, mesh)(x, indices),
        StepContext(own.attend, own.recur, indices < bucket.num_tokens),
    )


def _unpack(
    bucket: Bucket, num_parts: int, buffer: jax.Array, page_table: jax.Array, last_tokens: jax.Array
) -> tuple[
    jax.Array, list[PagedBatch], RecurrentBatch, jax.Array, jax.Array, jax.Array, jax.Array, jax.Array
]:
    inputs = StepInputs.split(buffer, bucket)
    page_table = write_table(page_table, inputs.table_indices, inputs.table_pages)
    by_part = page_table.reshape(len(page_table), num_parts, -1)
    pages = [
        PagedBatch(by_part[inputs.slots, part], inputs.kv_lens, inputs.query_starts, inputs.num_seqs)
        for part in range(num_parts)
    ]
    states = RecurrentBatch(inputs.query_starts, inputs.num_seqs, inputs.state_sources, inputs.state_targets)

    lens = query_lens(pages[0])
    seqs, indices, num_live = expand_counts(lens, bucket.num_tokens)
    is_live = jnp.arange(bucket.num_tokens) < num_live
    positions = jnp.where(is_live, (inputs.kv_lens - lens)[seqs] + indices, 0).astype(jnp.int32)
    fed_back = jnp.maximum(last_tokens[inputs.slots[seqs]], 0)  # a row that failed has no token
    token_ids = jnp.where(is_live & (inputs.continues[seqs] == 1), fed_back, inputs.token_ids)

    rows = inputs.row_controls.reshape(bucket.num_rows, NUM_CONTROLS)
    rows = rows.at[:, Controls._fields.index("position")].set(positions[inputs.row_tokens])
    rows = rows.at[:, Controls._fields.index("input_token")].set(token_ids[inputs.row_tokens])
    return page_table, pages, states, token_ids, positions, is_live, inputs.row_tokens, rows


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
