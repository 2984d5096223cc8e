"""The short convolution on a GPU, for both dialects: each brings only its loads, stores and launch.

A program takes a few heads through a chunk of one sequence, with the last inputs in its registers. Only the
program of a sequence's first chunk touches the pool, so no other can read a row after it is overwritten.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pagejax.pallas_kernels.recurrent import plans
from pagejax.pallas_kernels.recurrent.batch import NEW_SEQUENCE, RecurrentBatch
from pagejax.pallas_kernels.recurrent.formulas import Part

Ref = Any  # Pallas has no public type for a kernel's references.

_CHUNK = 16


@dataclasses.dataclass(frozen=True)
class Convolution:
    parts: Sequence[Part]
    taps: int
    height: int  # the heads of one program

    @property
    def is_served(self) -> bool:
        is_even = all(part.heads % self.height == 0 and part.dim == self.parts[0].dim for part in self.parts)
        return is_even and self.parts[0].dim in (32, 64, 128, 256) and self.taps <= 8

    @property
    def num_blocks(self) -> int:
        return sum(part.heads for part in self.parts) // self.height

    def by_heads(self, x: jax.Array, leading: int) -> jax.Array:
        return x.reshape(*x.shape[:leading], -1, self.parts[0].dim)

    def outputs(self, x: jax.Array) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct((len(x), part.heads, part.dim), x.dtype) for part in self.parts]

    def plan(self, batch: RecurrentBatch, num_tokens: int, decode_only: bool) -> jax.Array:
        """A row for each chunk: its start and end, and its sequence's `Runs`."""
        runs, _ = plans.sequences(batch, num_tokens)
        if decode_only:
            return jnp.stack([runs.start, runs.end, *runs], axis=1)
        chunks, _ = plans.chunks(runs._replace(read_slot=jnp.arange(len(runs.start))), num_tokens, _CHUNK)
        return jnp.stack([chunks.start, chunks.end, *(column[chunks.read_slot] for column in runs)], axis=1)

    def run(
        self,
        refs: Sequence[Ref],  # the plan, x, the weight, the pool and each part's output
        chunk: jax.Array,
        block: jax.Array,
        *,
        load: Callable[[Ref], jax.Array],
        store: Callable[[Ref, jax.Array], None],
        lay_out: Callable[[jax.Array], jax.Array] = lambda x: x,
        before_writing: Callable[[], None] = lambda: None,
    ) -> None:
        (plan, x, weight, pool, *outputs), num_kept = refs, self.taps - 1
        start, end, *columns = (plan[chunk, column] for column in range(plan.shape[1]))
        run, heads = plans.Runs(*columns), pl.ds(block * self.height, self.height)

        def inputs_before(token: jax.Array) -> list[jax.Array]:
            return [token_at(lax.max(token - distance, 0)) for distance in range(num_kept, 0, -1)]

        def token_at(token: jax.Array) -> jax.Array:
            return load(x.at[token, heads]).astype(jnp.float32)

        def kept() -> list[jax.Array]:
            rows = (load(pool.at[lax.max(run.read_slot, 0), row, heads]) for row in range(num_kept))
            return [jnp.where(run.read_slot == NEW_SEQUENCE, 0.0, row) for row in rows]

        def serve(part: Part, out: Ref, first_block: int) -> None:
            weights = [load(weight.at[tap, heads]) for tap in range(self.taps)]
            own = pl.ds((block - first_block) * self.height, self.height)

            def step(token: jax.Array, window: list[jax.Array]) -> list[jax.Array]:
                upcoming = token_at(lax.min(token + 1, end - 1))  # under way during the arithmetic
                first, *others = (tap * row for tap, row in zip(weights, window, strict=True))
                store(out.at[token, own], part.finish(sum(others, first), lay_out).astype(out.dtype))
                return [*window[1:], upcoming]

            window = [*lax.cond(start == run.start, kept, lambda: inputs_before(start)), token_at(start)]
            window = lax.fori_loop(start, end, step, window)

            @pl.when(start == run.start)
            def _() -> None:
                last = lax.cond(end == run.end, lambda: window[:-1], lambda: inputs_before(run.end))
                before_writing()
                for row in range(num_kept):
                    store(pool.at[run.write_slot, row, heads], last[row])

        first = 0
        for part, out in zip(self.parts, outputs, strict=True):
            last = first + part.heads // self.height
            is_own = (end > start) & (block >= first) & (block < last)
            pl.when(is_own)(functools.partial(serve, part, out, first))
            first = last
