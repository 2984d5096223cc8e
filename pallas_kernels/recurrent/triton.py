"""The recurrent kernels for NVIDIA GPUs, in Pallas's Triton dialect.

The rows of the delta rule's state do not mix, so a program keeps some of one head's in its registers. It
reads them once and writes them once for each sequence.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plgpu

from pagejax.pallas_kernels.attention.triton.tiles import Ref, gather, scatter
from pagejax.pallas_kernels.recurrent import plans
from pagejax.pallas_kernels.recurrent.batch import NEW_SEQUENCE, RecurrentBatch
from pagejax.pallas_kernels.recurrent.formulas import Part, Tokens, one_chunk, one_token
from pagejax.pallas_kernels.recurrent.gpu_convolution import Convolution

_ROWS, _CHUNK = 32, 32
_SIZES = (16, 32, 64, 128, 256)


class _Own(NamedTuple):
    """A program's share of each sequence."""

    key_head: jax.Array
    head: jax.Array
    rows: Any  # a `pl.ds` of the state's


def convolve(
    x: jax.Array,
    weight: jax.Array,
    pool: jax.Array,
    batch: RecurrentBatch,
    parts: Sequence[Part],
    decode_only: bool,
    interpret: object,
) -> tuple[list[jax.Array], jax.Array] | None:
    """None for shapes that it does not serve."""
    convolution = Convolution(parts, len(weight), height=math.gcd(4, *(part.heads for part in parts)))
    if not convolution.is_served:
        return None

    def kernel(_: Ref, *refs: Ref) -> None:
        convolution.run(
            refs,
            pl.program_id(1),
            pl.program_id(0),
            load=lambda ref: ref[...],
            store=lambda ref, values: ref.set(values),
            # Triton chooses which thread has which element, for each access anew.
            before_writing=(lambda: None) if interpret else plgpu.debug_barrier,
        )

    plan, by_heads = convolution.plan(batch, len(x), decode_only), convolution.by_heads(pool, 2)
    by_heads, *outputs = pl.pallas_call(
        kernel,
        out_shape=[jax.ShapeDtypeStruct(by_heads.shape, pool.dtype), *convolution.outputs(x)],
        grid=(convolution.num_blocks, len(plan)),
        input_output_aliases={0: 0},
        compiler_params=plgpu.CompilerParams(num_warps=convolution.height, num_stages=1),
        interpret=bool(interpret),
        name="short_convolution",
    )(by_heads, plan, convolution.by_heads(x, 1), convolution.by_heads(weight, 1))
    return outputs, by_heads.reshape(pool.shape)


def serves(tokens: Tokens) -> bool:
    return tokens.k.shape[2] in _SIZES and tokens.v.shape[2] in _SIZES


def decode(
    tokens: Tokens, pool: jax.Array, batch: RecurrentBatch, interpret: object
) -> tuple[jax.Array, jax.Array]:
    """Serves the sequences of one token. Other tokens get junk."""

    def serve(run: plans.Runs, own: _Own, refs: Tokens, out: Ref, state: jax.Array) -> jax.Array:
        q, k = (ref[run.start, own.key_head].astype(jnp.float32)[None] for ref in refs[:2])
        v = refs.v[run.start, own.head, own.rows].astype(jnp.float32)[:, None]
        read, state = one_token(state, Tokens(q, k, v, *(ref[run.start, own.head] for ref in refs[3:])))
        out[run.start, own.head, own.rows] = read.sum(axis=1).astype(out.dtype)
        return state

    runs, _ = plans.sequences(batch, len(tokens.q), longest=1)
    return _launch(serve, "delta_decode", runs, tokens, None, pool, interpret)


def prefill(
    tokens: Tokens, out: jax.Array, pool: jax.Array, batch: RecurrentBatch, interpret: object
) -> tuple[jax.Array, jax.Array]:
    """Serves the longer sequences, and sets their rows of `out`."""

    def serve(run: plans.Runs, own: _Own, refs: Tokens, out: Ref, state: jax.Array) -> jax.Array:
        def advance(step: jax.Array, state: jax.Array) -> jax.Array:
            places = run.start + step * _CHUNK + jnp.arange(_CHUNK)
            is_own = places < run.end
            values = (places[:, None], own.head, own.rows.start + jnp.arange(own.rows.size))
            q, k = (gather(ref, (places, own.key_head), is_own) for ref in refs[:2])
            gates = (gather(ref, (places, own.head), is_own)[:, None] for ref in refs[3:])
            chunk = Tokens(q, k, gather(refs.v, values, is_own[:, None]), *gates)
            rows, state = one_chunk(state, chunk, is_own[:, None])
            scatter(out, values, rows, is_own[:, None])
            return state

        return jnp.asarray(lax.fori_loop(0, pl.cdiv(run.end - run.start, _CHUNK), advance, state))

    runs, _ = plans.sequences(batch, len(out), shortest=2)
    return _launch(serve, "delta_prefill", runs, tokens, out, pool, interpret)


def _launch(
    serve: Callable[[plans.Runs, _Own, Tokens, Ref, jax.Array], jax.Array],
    name: str,
    runs: plans.Runs,
    tokens: Tokens,
    out: jax.Array | None,
    pool: jax.Array,
    interpret: object,
) -> tuple[jax.Array, jax.Array]:
    """`serve` takes a program's rows of a state to their next value."""
    _, heads, value_dim, _ = pool.shape
    height, group = min(_ROWS, value_dim), heads // tokens.k.shape[1]

    def kernel(plan: plans.Runs, refs: Tokens, *updated: Ref) -> None:
        (pool, out), run = updated[-2:], plans.Runs(*(column[pl.program_id(2)] for column in plan))
        head, rows = pl.program_id(1), pl.ds(pl.program_id(0) * height, height)

        @pl.when(run.is_live)
        def _() -> None:
            state = jnp.where(run.read_slot == NEW_SEQUENCE, 0, pool[lax.max(run.read_slot, 0), head, rows])
            pool[run.write_slot, head, rows] = serve(
                run, _Own(lax.div(head, group), head, rows), refs, out, state
            )

    updated = [pool] if out is None else [pool, out]
    pool, out = pl.pallas_call(
        kernel,
        out_shape=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (pool, tokens.v)],
        grid=(value_dim // height, heads, len(runs.start)),
        input_output_aliases={len(runs) + len(tokens) + i: i for i in range(len(updated))},
        compiler_params=plgpu.CompilerParams(num_warps=4, num_stages=2),
        interpret=bool(interpret),
        name=name,
    )(runs, tokens, *updated)
    return jnp.asarray(out), pool
