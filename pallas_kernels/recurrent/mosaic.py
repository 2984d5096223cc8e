"""The gated delta rule for NVIDIA GPUs, in Pallas Mosaic GPU.

The rows of a state do not mix, so a program is one warpgroup that keeps 64 of one head's in its registers. It
reads them once and writes them once for each sequence. Chunks arrive through a `ring`, which has the only
barriers. Whatever a program stores to shared memory for a product, it commits first.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pagejax.pallas_kernels.gpu import current_card
from pagejax.pallas_kernels.mosaic import ring
from pagejax.pallas_kernels.mosaic.machine import (
    MATRIX,
    PER_COLUMN,
    PER_ROW,
    ROWS,
    Machine,
    Product,
    Ref,
    in_layout,
    iota,
    load,
    plgpu,
    store,
    zeros,
)
from pagejax.pallas_kernels.mosaic.rows import copy_rows, stage, staging_buffer
from pagejax.pallas_kernels.recurrent import plans
from pagejax.pallas_kernels.recurrent.batch import NEW_SEQUENCE, RecurrentBatch
from pagejax.pallas_kernels.recurrent.formulas import Part, Tokens, joins_blocks
from pagejax.pallas_kernels.recurrent.gpu_convolution import Convolution

_CHUNK = ROWS
_SQUARE = (_CHUNK, _CHUNK)
_ALIGNMENT = 8  # a copy to swizzled tiles starts at a multiple of their height
_DECODE_LANES = 64  # sequences at once: enough to fill a card, and few enough to be cheap when idle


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
    convolution, dim = Convolution(parts, len(weight), height=4), parts[0].dim
    if not convolution.is_served:
        return None
    # A head to each warp, so that no sum crosses warps. A thread writes only what it has itself read.
    tiling = plgpu.Tiling(((convolution.height, dim), (dim // 32,)))
    layout = plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)

    def kernel(*refs: Ref) -> None:
        chunk, block = lax.axis_index("chunk"), lax.axis_index("block")
        read, lay_out = (functools.partial(each, layout=layout) for each in (load, in_layout))
        convolution.run(refs, chunk, block, load=read, store=store, lay_out=lay_out)

    plan = convolution.plan(batch, len(x), decode_only)
    by_heads, *outputs = Machine(current_card(), interpret).launch(
        kernel,
        "short_convolution",
        {"chunk": len(plan), "block": convolution.num_blocks},
        inputs=(plan, convolution.by_heads(x, 1), convolution.by_heads(weight, 1)),
        updated=[convolution.by_heads(pool, 2)],
        outputs=convolution.outputs(x),
    )
    return outputs, by_heads.reshape(pool.shape)


def serves(tokens: Tokens) -> bool:
    is_16_bit = {x.dtype.name for x in tokens[:3]} in ({"bfloat16"}, {"float16"})
    return is_16_bit and tokens.k.shape[2] in (64, 128) and tokens.v.shape[2] % ROWS == 0


def decode(
    tokens: Tokens, pool: jax.Array, batch: RecurrentBatch, interpret: object
) -> tuple[jax.Array, jax.Array]:
    """Serves the sequences of one token. Other tokens get junk."""
    runs, count = plans.sequences(batch, len(tokens.q), longest=1)
    group = tokens.v.shape[1] // tokens.k.shape[1]

    def kernel(plan: Ref, count: Ref, refs: Tokens, pool: Ref, out: Ref) -> None:
        head, rows = _own_rows()

        def serve(run: plans.Runs, state: jax.Array) -> jax.Array:
            q, k = (load(x.at[run.start, lax.div(head, group)], PER_COLUMN) for x in refs[:2])
            v = load(refs.v.at[run.start, head, rows], PER_ROW).astype(jnp.float32)
            k = _in_each_row(k.astype(jnp.float32))
            state *= jnp.exp(refs.log_decay[run.start, head])
            update = refs.beta[run.start, head] * (v - (state * k).sum(1))
            state += _in_each_column(update, k.shape[1]) * k
            read = (state * _in_each_row(q.astype(jnp.float32))).sum(1)
            store(out.at[run.start, head, rows], read.astype(out.dtype))
            return state

        _for_each_sequence(plan, count, pool, serve)

    pool, out = Machine(current_card(), interpret).launch(
        kernel,
        "delta_decode",
        _grid(pool, min(len(runs.start), _DECODE_LANES)),
        inputs=(jnp.stack(runs, axis=1), count[None], tokens),
        updated=[pool],
        outputs=[jax.ShapeDtypeStruct(tokens.v.shape, tokens.v.dtype)],
    )
    return out, pool


def prefill(
    tokens: Tokens, out: jax.Array, pool: jax.Array, batch: RecurrentBatch, interpret: object
) -> tuple[jax.Array, jax.Array]:
    """Serves the longer sequences, the longest first, and sets their rows of `out`."""
    machine, (num_tokens, key_heads, key_dim) = Machine(current_card(), interpret), tokens.k.shape
    runs, count = plans.sequences(batch, num_tokens, shortest=2)
    plan = jnp.stack(runs, axis=1)[jnp.argsort(runs.start - runs.end)]
    padding = max(-num_tokens % _ALIGNMENT, _CHUNK - num_tokens)
    q, k, v, log_decay, beta = (jnp.pad(x.reshape(num_tokens, -1), ((0, padding), (0, 0))) for x in tokens)
    stages = 2 if machine.card.shared_bytes > 128 << 10 else 1

    def kernel(
        plan: Ref, count: Ref, refs: Tokens, pool: Ref, out: Ref, *, slots: Any, landed: Ref, shared: Any
    ) -> None:
        head, _ = _own_rows()
        key_head = lax.div(head, pool.shape[1] // key_heads)
        keys = pl.ds(pl.multiple_of(key_head * key_dim, key_dim), key_dim)
        values = pl.ds(pl.multiple_of(head * pool.shape[2] + lax.axis_index("part") * ROWS, ROWS), ROWS)

        def serve(run: plans.Runs, state: jax.Array) -> jax.Array:
            origin = run.start - lax.rem(run.start, _ALIGNMENT)

            def window(step: jax.Array) -> Any:
                first = lax.min(origin + step * _CHUNK, len(q) - _CHUNK)
                return pl.ds(pl.multiple_of(first, _ALIGNMENT), _CHUNK)

            def copies(step: jax.Array, slot: jax.Array) -> ring.Copies:
                parts = zip(refs, (keys, keys, values), slots, strict=False)
                return [(ref.at[window(step), columns], buffer.at[slot]) for ref, columns, buffer in parts]

            def advance(step: jax.Array, slot: jax.Array, state: jax.Array) -> jax.Array:
                cut, first = origin + step * _CHUNK, window(step).start
                start, end = lax.max(cut, run.start) - first, lax.min(cut + _CHUNK, run.end) - first
                gates = (ref.at[head, window(step)] for ref in refs[3:])
                inputs = Tokens(*(buffer.at[slot] for buffer in slots), *gates)
                rows, state = _Chunk(machine, _Shared(*shared), inputs, start, end).advance(state)
                copy_rows(stage(shared[-1], rows), start, out.at[:, values], first + start, end - start)
                return state

            num_steps = lax.div(run.end - origin + (_CHUNK - 1), _CHUNK)
            return ring.run(machine, landed, stages, num_steps, copies, advance, state)

        _for_each_sequence(plan, count, pool, serve)

    programs_per_lane = math.prod(_grid(pool, 1).values())
    pool, flat = machine.launch(
        kernel,
        "delta_prefill",
        _grid(pool, min(len(plan), pl.cdiv(4 * machine.card.cores, programs_per_lane))),
        inputs=(plan, count[None], Tokens(q, k, v, log_decay.T, beta.T)),
        updated=[pool, out.reshape(num_tokens, -1)],
        scratch={
            "slots": [machine.operand_buffer((stages, _CHUNK, n), q.dtype) for n in (key_dim, key_dim, ROWS)],
            "landed": ring.barriers(machine, stages, copies_per_fill=3),
            "shared": tuple(_Shared.buffers(machine, key_dim, q.dtype)),
        },
    )
    return flat.reshape(out.shape), pool


class _Shared(NamedTuple):
    """The operands that a chunk computes. The inverse is found in float16, since no entry exceeds 1."""

    lower: Ref
    blocks: Ref
    square: Ref  # the inverse, and later the updates
    state: Ref
    sums: Ref
    staging: Ref

    @classmethod
    def buffers(cls, machine: Machine, key_dim: int, dtype: Any) -> "_Shared":
        return cls(
            machine.operand_buffer(_SQUARE, jnp.float16),
            machine.operand_buffer(_SQUARE, jnp.float16),
            machine.operand_buffer(_SQUARE, dtype),
            machine.operand_buffer((ROWS, key_dim), dtype),
            plgpu.SMEM((_CHUNK,), jnp.float32),
            staging_buffer(_SQUARE, dtype),
        )


@dataclasses.dataclass(frozen=True)
class _Chunk:
    """`formulas.one_chunk` with the updates transposed, so that each product has its left side at hand."""

    machine: Machine
    shared: _Shared
    refs: Tokens
    start: jax.Array  # the rows before this, and from `end` on, are another sequence's
    end: jax.Array

    def advance(self, state: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The outputs [tokens, 64] and the next state."""
        shared, (q, k, v, *gates), dtype = self.shared, self.refs, self.refs.q.dtype
        row, column = iota(_SQUARE, 0), iota(_SQUARE, 1)
        is_own = self._is_own(iota((_CHUNK,), 0, PER_COLUMN))
        log_decay, beta = (jnp.where(is_own, load(ref, PER_COLUMN), 0.0) for ref in gates)

        @pl.when(self.end - self.start < _CHUNK)
        def _() -> None:  # a weight of 0 does not cancel a NaN
            k[...] = jnp.where(self._is_own(iota(k.shape, 0)), load(k, MATRIX), 0)

        self._publish(shared.state, state)
        overlaps, scores = self._multiply((k, k, True), (q, k, True))
        so_far = jnp.where(column <= row, _in_each_row(log_decay), 0.0).sum(1)
        store(shared.sums, so_far)
        so_far_by_column = load(shared.sums, PER_COLUMN)
        between = jnp.where(
            column <= row, jnp.exp(_in_each_column(so_far) - _in_each_row(so_far_by_column)), 0.0
        )
        scores = (scores * between).astype(dtype)
        self._publish(shared.square, self._inverse(overlaps * between * _in_each_row(beta)))

        # A product with the identity transposes V, and keeps a NaN in its own token's column.
        identity = (row == column).astype(jnp.float32).astype(dtype)
        values, recalled = self._multiply((identity, v, True), (shared.state, k, True))
        errors = values - recalled * _in_each_row(jnp.exp(load(shared.sums, PER_COLUMN)))
        errors = jnp.where(self._is_own(column), errors, 0.0).astype(dtype)
        updates, out = self._multiply((errors, shared.square, True), (q, shared.state, True))
        updates *= _in_each_row(beta)
        self._publish(shared.square, updates)

        total = shared.sums[_CHUNK - 1]
        left = updates * _in_each_row(jnp.exp(total - load(shared.sums, PER_COLUMN)))
        out, state = self.machine.multiply(
            Product(out * _in_each_column(jnp.exp(so_far)), scores, shared.square, transposed=True),
            Product(state * jnp.exp(total), left.astype(dtype), k),
        )
        return out, state

    def _inverse(self, lower: jax.Array) -> jax.Array:
        row, column = iota(_SQUARE, 0), iota(_SQUARE, 1)
        self._publish(self.shared.lower, lower)
        inverse = jnp.where(row == column, 1.0, jnp.where(joins_blocks(row, column, 1), -lower, 0.0))
        for level in range(1, _CHUNK.bit_length() - 1):
            self._publish(self.shared.blocks, inverse)
            [corners] = self._multiply((self.shared.blocks, self.shared.lower, False))
            corners = jnp.where(joins_blocks(row, column, 2**level), -corners, 0.0).astype(jnp.float16)
            [inverse] = self.machine.multiply(Product(inverse, corners, self.shared.blocks))
        return inverse

    def _is_own(self, tokens: jax.Array) -> jax.Array:
        return (tokens >= self.start) & (tokens < self.end)

    def _multiply(self, *operands: tuple[Ref, Ref, bool]) -> list[jax.Array]:
        return self.machine.multiply(*(Product(zeros(*_SQUARE), *each) for each in operands))

    def _publish(self, buffer: Ref, values: jax.Array) -> None:
        buffer[...] = values.astype(buffer.dtype)
        if self.machine.has_wgmma:
            plgpu.commit_smem()


def _grid(pool: jax.Array, lanes: int) -> dict[str, int]:
    return {"lane": lanes, "head": pool.shape[1], "part": pool.shape[2] // ROWS}


def _own_rows() -> tuple[jax.Array, Any]:
    return lax.axis_index("head"), pl.ds(pl.multiple_of(lax.axis_index("part") * ROWS, ROWS), ROWS)


def _for_each_sequence(
    plan: Ref, count: Ref, pool: Ref, serve: Callable[[plans.Runs, jax.Array], jax.Array]
) -> None:
    """Deals the sequences to the lanes. `serve` takes this program's rows of a state to their next value."""
    head, rows = _own_rows()

    @pl.loop(lax.axis_index("lane"), count[0], step=lax.axis_size("lane"))
    def _(index: jax.Array) -> None:
        run = plans.Runs(*(plan[index, column] for column in range(plan.shape[1])))
        state = load(pool.at[lax.max(run.read_slot, 0), head, rows], MATRIX)
        state = serve(run, jnp.where(run.read_slot == NEW_SEQUENCE, 0.0, state))
        store(pool.at[run.write_slot, head, rows], state)


def _in_each_row(per_column: jax.Array) -> jax.Array:
    return lax.broadcast_in_dim(per_column, (ROWS, len(per_column)), (1,))


def _in_each_column(per_row: jax.Array, columns: int = _CHUNK) -> jax.Array:
    return lax.broadcast_in_dim(per_row, (ROWS, columns), (0,))
