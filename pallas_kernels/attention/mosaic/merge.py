"""The kernel that merges the results of the tiles that were split, and zeroes the padding tokens."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pagejax.pallas_kernels.attention.plans import Merge, stack_plan
from pagejax.pallas_kernels.mosaic.machine import Machine, Ref, in_layout, store
from pagejax.pallas_kernels.mosaic.rows import load_rows, rows_layout

_PARTIALS_AT_ONCE = 8  # their loads overlap
_TOKENS_PER_PROGRAM = 8

_Sum = tuple[jax.Array, jax.Array, jax.Array]  # the highest log sum, the sum of weights, the weighted rows


def merge_splits(
    machine: Machine,
    name: str,
    merges: Merge,
    partials: jax.Array,
    log_sums: jax.Array,
    out: jax.Array,
    stride: int,
) -> jax.Array:
    """A partial result has `stride` tokens, as many as a tile. A program serves one head of a few of them."""
    runs, width = pl.cdiv(stride, _TOKENS_PER_PROGRAM), out.shape[2]

    def kernel(plan: Ref, partials: Ref, log_sums: Ref, out: Ref) -> None:
        index, head, run = (lax.axis_index(axis) for axis in ("merge", "head", "run"))
        merge = Merge(*(plan[index, column] for column in range(plan.shape[1])))
        nothing = in_layout(jnp.zeros(width, jnp.float32), rows_layout((width,)))

        @pl.loop(merge.padding_start + run, merge.padding_end, step=runs)
        def _(token: jax.Array) -> None:
            store(out.at[token, head], nothing.astype(out.dtype))

        @pl.loop(run, merge.num_tokens, step=runs)
        def _(token: jax.Array) -> None:
            def add(step: jax.Array, so_far: _Sum) -> _Sum:
                logs, rows = [], []
                for i in range(_PARTIALS_AT_ONCE):
                    split = step * _PARTIALS_AT_ONCE + i
                    place = (
                        (merge.first_partial + lax.min(split, merge.num_partials - 1)) * stride + token,
                        head,
                    )
                    logs.append(jnp.where(split < merge.num_partials, log_sums[place], -jnp.inf))
                    rows.append(load_rows(partials.at[place]).astype(jnp.float32))
                highest = functools.reduce(jnp.maximum, logs, so_far[0])
                total, mixed = (x * jnp.exp2(so_far[0] - highest) for x in so_far[1:])
                for log, row in zip(logs, rows, strict=True):
                    weight = jnp.exp2(log - highest)
                    total, mixed = total + weight, mixed + weight * row
                return highest, total, mixed

            steps = lax.div(merge.num_partials + (_PARTIALS_AT_ONCE - 1), _PARTIALS_AT_ONCE)
            _, total, mixed = lax.fori_loop(0, steps, add, (jnp.float32(-1e30), jnp.float32(0), nothing))
            store(out.at[merge.first_token + token, head], (mixed * (1 / total)).astype(out.dtype))

    grid = {"merge": len(merges.first_token), "head": out.shape[1], "run": runs}
    [out] = machine.launch(
        kernel, name, grid, inputs=(stack_plan(*merges), partials, log_sums), updated=[out]
    )
    return out
