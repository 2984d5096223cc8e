"""The gated delta rule for TPUs. Each state passes through VMEM once, by Pallas's own pipeline.

The grids are as long as the live work. The pipeline fetches a state while the one before is still being
written, which is safe because no sequence reads a slot that another writes.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from pagejax.pallas_kernels.recurrent import plans
from pagejax.pallas_kernels.recurrent.batch import NEW_SEQUENCE, RecurrentBatch
from pagejax.pallas_kernels.recurrent.formulas import Tokens, one_chunk, one_token

Ref = Any  # Pallas has no public type for a kernel's references.

_CHUNK = 128  # the side of the matrix unit
_DECODE_HEADS = 16  # 1 MiB of states of 128 x 128, of which the pipeline holds four


def serves(tokens: Tokens) -> bool:
    return tokens.k.shape[2] % 128 == tokens.v.shape[2] % 128 == 0 and tokens.v.dtype != jnp.float16


def decode(
    tokens: Tokens, pool: jax.Array, batch: RecurrentBatch, interpret: Any
) -> tuple[jax.Array, jax.Array]:
    """Serves the sequences of one token. Other tokens get zeros."""
    runs, count = plans.sequences(batch, len(tokens.q), longest=1)
    _, num_heads, value_dim, key_dim = pool.shape
    heads = math.gcd(num_heads, _DECODE_HEADS)
    q, k, v, log_decay, beta = (x[runs.start].astype(jnp.float32) for x in tokens)
    q, k = (jnp.repeat(x, num_heads // k.shape[1], axis=1) for x in (q, k))
    rows = jnp.stack(jnp.broadcast_arrays(q, k, log_decay[..., None], beta[..., None]), axis=2)
    columns = v.reshape(len(v), -1, heads, value_dim).swapaxes(2, 3)

    def kernel(runs: plans.Runs, rows: Ref, columns: Ref, old: Ref, out: Ref, new: Ref) -> None:
        is_new = runs.read_slot[pl.program_id(1)] == NEW_SEQUENCE
        for head in range(heads):
            q, k, log_decay, beta = (rows[head, i : i + 1] for i in range(4))
            token = Tokens(q, k, columns[:, head : head + 1], log_decay, beta)
            out[:, head : head + 1], new[head] = one_token(jnp.where(is_new, 0, old[head]), token)

    def own(*shape: int | None) -> pl.BlockSpec:
        return pl.BlockSpec((None, *shape), lambda head, run, _: (run, head, 0, 0))

    columns, pool = _launch(
        kernel,
        "delta_decode",
        runs,
        count,
        inputs=[(rows, own(heads, 4, key_dim)), (columns, own(None, value_dim, heads))],
        output=(columns, own(None, value_dim, heads)),
        pool=pool,
        heads=heads,
        interpret=interpret,
    )
    out = columns.swapaxes(2, 3).reshape(v.shape)
    return plans.set_rows(jnp.zeros_like(tokens.v), runs.start, out, runs.is_live), pool


def prefill(
    tokens: Tokens, out: jax.Array, pool: jax.Array, batch: RecurrentBatch, interpret: Any
) -> tuple[jax.Array, jax.Array]:
    """Serves the longer sequences, and sets their rows of `out`.

    A chunk is a sequence's part of a block of the flat batch. A block's output, like a sequence's state,
    stays in VMEM for as long as the chunks that follow each other share it.
    """
    (num_tokens, key_heads, key_dim), (_, value_heads, value_dim) = tokens.k.shape, out.shape
    group = value_heads // key_heads
    runs, _ = plans.sequences(batch, num_tokens, shortest=2)
    chunks, count = plans.chunks(runs, num_tokens, _CHUNK, aligned=True)

    def block_of(chunks: plans.Runs, index: jax.Array) -> jax.Array:
        return lax.div(chunks.start[index], _CHUNK)

    def kernel(chunks: plans.Runs, *refs: Ref) -> None:
        q, k, v, gates, given, old, out, new = refs
        index = pl.program_id(1)
        start, end, last = chunks.start[index], chunks.end[index], jnp.maximum(index - 1, 0)

        @pl.when((index == 0) | (chunks.write_slot[index] != chunks.write_slot[last]))
        def _() -> None:
            new[...] = jnp.where(chunks.read_slot[index] == NEW_SEQUENCE, 0, old[...])

        @pl.when((index == 0) | (block_of(chunks, index) != block_of(chunks, last)))
        def _() -> None:
            out[...] = given[...]

        places = block_of(chunks, index) * _CHUNK + lax.broadcasted_iota(jnp.int32, (_CHUNK, 1), 0)
        is_own = (places >= start) & (places < end)
        is_its_head = lax.broadcasted_iota(jnp.int32, gates.shape, 1) - pl.program_id(0) * group
        for head in range(group):
            own = slice(head * value_dim, (head + 1) * value_dim)
            log_decay, beta = (
                jnp.where(is_its_head == first + head, gates[...], 0).sum(axis=1, keepdims=True)
                for first in (0, value_heads)
            )
            rows, new[head] = one_chunk(new[head], Tokens(q[...], k[...], v[:, own], log_decay, beta), is_own)
            out[:, own] = jnp.where(is_own, rows, out[:, own].astype(jnp.float32)).astype(out.dtype)

    def flat(x: jax.Array, width: int, by_head: bool = True) -> tuple[jax.Array, pl.BlockSpec]:
        padded = jnp.pad(x.reshape(num_tokens, -1), ((0, -num_tokens % _CHUNK), (0, 0)))
        return padded, pl.BlockSpec(
            (_CHUNK, width), lambda head, index, chunks: (block_of(chunks, index), head * by_head)
        )

    gates = flat(jnp.concatenate([tokens.log_decay, tokens.beta], axis=1), 2 * value_heads, by_head=False)
    given = flat(out, group * value_dim)
    inputs = [flat(tokens.q, key_dim), flat(tokens.k, key_dim), flat(tokens.v, group * value_dim), gates]
    rows, pool = _launch(
        kernel,
        "delta_prefill",
        chunks,
        count,
        inputs=[*inputs, given],
        output=given,
        pool=pool,
        heads=group,
        interpret=interpret,
    )
    return rows[:num_tokens].reshape(out.shape), pool


def _launch(
    kernel: Callable[..., None],
    name: str,
    runs: plans.Runs,
    count: jax.Array,
    *,
    inputs: list[tuple[jax.Array, pl.BlockSpec]],
    output: tuple[jax.Array, pl.BlockSpec],
    pool: jax.Array,
    heads: int,
    interpret: Any,
) -> tuple[jax.Array, jax.Array]:
    """Runs `kernel(runs, *inputs, old states, output, new states)`. The output replaces the last input."""
    block = (None, heads, *pool.shape[2:])
    old = pl.BlockSpec(block, lambda head, run, runs: (jnp.maximum(runs.read_slot[run], 0), head, 0, 0))
    new = pl.BlockSpec(block, lambda head, run, runs: (runs.write_slot[run], head, 0, 0))
    arrays, specs = zip(*inputs, strict=True)
    pool_number = len(runs) + len(arrays)
    return pl.pallas_call(  # type: ignore[no-any-return]
        kernel,
        out_shape=tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (output[0], pool)),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(pool.shape[1] // heads, count),
            in_specs=[*specs, old],
            out_specs=(output[1], new),
        ),
        input_output_aliases={pool_number - 1: 0, pool_number: 1},
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        interpret=interpret,
        name=name,
    )(runs, *arrays, pool)
