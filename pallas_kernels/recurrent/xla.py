"""The gated delta rule in plain XLA: loops over the live sequences and chunks, and a differentiable scan."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pagejax.pallas_kernels.ragged import expand_counts
from pagejax.pallas_kernels.recurrent import plans
from pagejax.pallas_kernels.recurrent.batch import RecurrentBatch
from pagejax.pallas_kernels.recurrent.formulas import Tokens, one_chunk, one_token

_Carry = tuple[jax.Array, jax.Array]  # the output and the pool


def decode(tokens: Tokens, pool: jax.Array, batch: RecurrentBatch, at_once: int) -> _Carry:
    """Serves the sequences of one token, `at_once` of them in each turn. Other tokens get zeros."""
    all_runs, count = plans.sequences(batch, len(tokens.q), longest=1)
    at_once, group = min(at_once, len(all_runs.start)), tokens.v.shape[1] // tokens.k.shape[1]
    turns = [jnp.pad(column, (0, -len(column) % at_once)).reshape(-1, at_once) for column in all_runs]

    def serve(turn: jax.Array | int, carry: _Carry) -> _Carry:
        (out, pool), runs = carry, plans.Runs(*(column[turn] for column in turns))
        q, k, v, log_decay, beta = (x[runs.start].astype(jnp.float32) for x in tokens)
        q, k = (jnp.repeat(x, group, axis=1)[:, :, None] for x in (q, k))
        token = Tokens(q, k, v[..., None], log_decay[..., None, None], beta[..., None, None])
        rows, states = one_token(plans.read_states(pool, runs.read_slot), token)
        out = plans.set_rows(out, runs.start, rows[..., 0], runs.is_live)
        return out, plans.set_rows(pool, runs.write_slot, states, runs.is_live)

    carry = jnp.zeros_like(tokens.v), pool
    return serve(0, carry) if len(turns[0]) == 1 else lax.fori_loop(0, -(-count // at_once), serve, carry)


def prefill(tokens: Tokens, out: jax.Array, pool: jax.Array, batch: RecurrentBatch, size: int) -> _Carry:
    """Serves the longer sequences, in chunks of `size`, and sets their rows of `out`."""
    size = min(size, len(out))
    chunks, count = _chunks(batch, len(out), size, shortest=2)

    def serve(index: jax.Array, carry: _Carry) -> _Carry:
        (out, pool), chunk = carry, plans.Runs(*(column[index] for column in chunks))
        places = chunk.start + jnp.arange(size)
        rows, pool = _advance(pool, chunk, _take(tokens, places))
        return plans.set_rows(out, places, rows, places < chunk.end), pool

    return lax.fori_loop(0, count, serve, (out, pool))  # type: ignore[no-any-return]


def differentiable(tokens: Tokens, pool: jax.Array, batch: RecurrentBatch, size: int) -> _Carry:
    """Serves all sequences, in as many chunks as the batch could have. Padding gets junk."""
    num_tokens = len(tokens.q)
    size = min(size, num_tokens)
    chunks, _ = _chunks(batch, num_tokens, size, shortest=1)
    places = chunks.start[:, None] + jnp.arange(size)
    restarts = None if batch.offsets is None else batch.offsets.at[places].get(mode="clip")[..., None] == 0
    # The backward pass keeps only a state for each chunk.
    serve = jax.checkpoint(lambda pool, each: _advance(pool, *each)[::-1], prevent_cse=False)
    pool, rows = lax.scan(serve, pool, (chunks, _take(tokens, places), restarts))
    owners, indices, _ = expand_counts(chunks.end - chunks.start, num_tokens)
    return rows.at[owners, indices].get(mode="clip"), pool


def _chunks(batch: RecurrentBatch, num_tokens: int, size: int, shortest: int) -> tuple[plans.Runs, jax.Array]:
    """A sequence's later chunks go on from the state in its write slot."""
    chunks, count = plans.chunks(plans.sequences(batch, num_tokens, shortest)[0], num_tokens, size)
    goes_on = jnp.diff(chunks.write_slot, prepend=-1) == 0
    return chunks._replace(read_slot=jnp.where(goes_on, chunks.write_slot, chunks.read_slot)), count


def _take(tokens: Tokens, places: jax.Array) -> Tokens:
    return Tokens(*(x.at[places].get(mode="clip") for x in tokens))


def _advance(pool: jax.Array, chunk: plans.Runs, tokens: Tokens, restarts: jax.Array | None = None) -> _Carry:
    """One chunk of all heads. Its tokens are the first of `tokens`."""
    size, key_heads, _ = tokens.k.shape
    state = plans.read_states(pool, chunk.read_slot)
    is_own = jnp.arange(size)[:, None] < chunk.end - chunk.start
    group = tokens.v.shape[1] // key_heads
    grouped = Tokens(*tokens[:2], *(x.reshape(size, key_heads, group, -1) for x in tokens[2:]))
    of_group = jax.vmap(one_chunk, (0, (None, None, 1, 1, 1), None, None), (1, 0))
    of_heads: Any = jax.vmap(of_group, (0, 1, None, None), (1, 0))
    rows, last = of_heads(state.reshape(key_heads, group, *state.shape[1:]), tuple(grouped), is_own, restarts)
    rows, last = rows.reshape(tokens.v.shape), last.reshape(state.shape)
    return rows.astype(tokens.v.dtype), plans.set_rows(pool, chunk.write_slot, last, chunk.is_live)
