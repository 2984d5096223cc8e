"""The closed set of programs that an engine runs, compiled on first use or all at once."""

import concurrent.futures
import functools
import os
import time
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from tqdm import tqdm

from pagejax.models.step_form import StepWeights
from pagejax.runtime.device import adapter_bank, history, host_tier, sampler
from pagejax.runtime.device.forward import (
    PooledRows,
    StepOutputs,
    StepState,
    forward,
    logits_at,
    per_rank,
    pooled_at,
    write_table,
)
from pagejax.runtime.device.setup.blueprint import Blueprint
from pagejax.runtime.device.step_buffer import NUM_CONTROLS, SCORE_ROWS, Bucket, StepInputs
from pagejax.runtime.device.transfer import shardings_of
from pagejax.runtime.values.sampling_params import FEW_LOGPROBS

TABLE_WRITES = 2048
"""Page-table entries per call, where a hit in the prefix cache brings more than a step's buffer holds."""

Key = tuple[str, Hashable]


class Programs:
    """`programs[name, size](*arguments)`. They are compiled for fixed shapes, so none ever compiles twice."""

    def __init__(self, blueprint: Blueprint) -> None:
        self.compile_seconds = 0.0
        self._blueprint = blueprint
        self._compiled: dict[Key, jax.stages.Compiled] = {}

    def __getitem__(self, key: Key) -> jax.stages.Compiled:
        if key not in self._compiled:
            start = time.perf_counter()
            self._compiled[key] = self.lower(key).compile()
            self.compile_seconds += time.perf_counter() - start
        return self._compiled[key]

    def compile_all(self, show_progress: bool) -> None:
        buckets = self._blueprint.batch.buckets
        keys: list[Key] = [("forward", bucket) for bucket in buckets]
        stages = ["record", "ban_words", "adjust", "truncate", "draw", "score"]
        others = ["score_prompt", "pool", "write_table", "load_slot", "allocate_histories", "load_history"]
        if self._blueprint.is_draft:
            stages, others = ["adjust", "truncate", "draw"], ["write_table", "load_slot"]
        elif not self._blueprint.model.source.shape.generates:
            stages, others = [], ["pool", "write_table"]
        elif self._blueprint.max_logprobs > FEW_LOGPROBS:
            stages, others = [*stages, "score_wide"], [*others, "score_prompt_wide"]
        for num_rows in sorted({bucket.num_rows for bucket in buckets}):
            keys += [(stage, num_rows) for stage in stages]
        keys += [(name, None) for name in others]
        if self._blueprint.pool.num_host_pages:
            keys += [("read_pages", None), ("write_pages", None)]
        keys = [key for key in keys if key not in self._compiled]
        start = time.perf_counter()
        # Lowering holds the GIL and compiling does not, so the one runs ahead of the other.
        with (
            tqdm(total=len(keys), desc="Compiling", unit="program", disable=not show_progress) as progress,
            concurrent.futures.ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool,
        ):
            futures = {}
            for key in keys:
                futures[key] = pool.submit(self.lower(key).compile)
                futures[key].add_done_callback(lambda _: progress.update())
            self._compiled |= {key: future.result() for key, future in futures.items()}
        self.compile_seconds += time.perf_counter() - start

    def lower(self, key: Key) -> jax.stages.Lowered:
        name, size = key
        with self._blueprint.target.tracing():
            return _LOWERINGS[name](self._blueprint, size)


def _logits_and_rows(b: Blueprint, num_rows: int) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
    logits = b.target.on_each_rank((num_rows, b.vocab_size), jnp.float32)
    return logits, b.target.on_each_rank((num_rows, NUM_CONTROLS))


def _replicated(b: Blueprint, shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype, sharding=b.target.replicated)


def _allocate(abstract: Any) -> jax.stages.Lowered:
    def allocate() -> Any:
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), abstract)

    return jax.jit(allocate, out_shardings=shardings_of(abstract)).lower()


def _forward(b: Blueprint, bucket: Bucket) -> jax.stages.Lowered:
    """The step for one bucket: `(weights, state, buffer) -> (state, outputs)`, with the state donated."""
    target = b.target

    def step(params: StepWeights, state: StepState, buffer: jax.Array) -> tuple[StepState, StepOutputs]:
        return forward(
            adapter_bank.step_module(b, params, buffer, bucket),
            state,
            buffer,
            plan=b.cache,
            bucket=bucket,
            mesh=target.mesh,
            interpret=target.interpret,
            with_experts=b.options.enable_return_routed_experts and not b.is_draft,
            vocab_size=b.vocab_size,
        )

    outputs = StepOutputs._make([target.readable, target.by_rank, target.by_rank, target.readable])
    jitted = jax.jit(
        step,
        donate_argnames="state",
        out_shardings=(shardings_of(b.abstract_state), outputs),
        compiler_options=target.compiler_options,
    )
    buffer = target.on_each_rank((sum(StepInputs.sizes(bucket)),))
    return jitted.lower(b.step_form.abstract + adapter_bank.abstract_arrays(b), b.abstract_state, buffer)


def _record(b: Blueprint, num_rows: int) -> jax.stages.Lowered:
    jitted = jax.jit(
        per_rank(history.record, b.target.mesh), donate_argnums=2, out_shardings=b.target.by_rank
    )
    return jitted.lower(*_logits_and_rows(b, num_rows), history.abstract_histories(b).token_ids)


def _ban_words(b: Blueprint, num_rows: int) -> jax.stages.Lowered:
    ban_words = per_rank(history.ban_words, b.target.mesh)
    jitted = jax.jit(ban_words, donate_argnums=0, out_shardings=b.target.by_rank)
    return jitted.lower(*_logits_and_rows(b, num_rows), history.abstract_histories(b))


def _adjust(b: Blueprint, num_rows: int) -> jax.stages.Lowered:
    allowed = b.target.on_each_rank((num_rows, -(-b.vocab_size // 32)))
    jitted = jax.jit(
        per_rank(sampler.adjust, b.target.mesh), donate_argnums=2, out_shardings=b.target.by_rank
    )
    return jitted.lower(*_logits_and_rows(b, num_rows), b.abstract_tables, allowed)


def _truncate(b: Blueprint, num_rows: int) -> jax.stages.Lowered:
    # A GPU waits for its memory and its launches, so it compares with 15 edges in a pass instead of one.
    truncate = functools.partial(sampler.truncate, bits_per_pass=4 if b.target.platform == "gpu" else 1)
    jitted = jax.jit(per_rank(truncate, b.target.mesh), out_shardings=b.target.by_rank)
    return jitted.lower(*_logits_and_rows(b, num_rows), b.target.on_each_rank((1,), jnp.bool_))


def _draw(b: Blueprint, num_rows: int) -> jax.stages.Lowered:
    jitted = jax.jit(
        per_rank(sampler.draw, b.target.mesh),
        donate_argnums=2,
        out_shardings=(b.target.readable, b.target.by_rank),
    )
    return jitted.lower(*_logits_and_rows(b, num_rows), b.abstract_state.last_tokens)


def _num_top(b: Blueprint, is_wide: bool) -> int:
    return b.max_logprobs if is_wide else min(b.max_logprobs, FEW_LOGPROBS)


def _score(b: Blueprint, num_rows: int, is_wide: bool = False) -> jax.stages.Lowered:
    def score(logits: jax.Array, rows: jax.Array, tokens: jax.Array) -> sampler.Scores:
        if b.options.logprobs_mode == "processed_logprobs":
            return sampler.score_processed(logits, rows, tokens, _num_top(b, is_wide))
        return sampler.score(logits, tokens, _num_top(b, is_wide))

    tokens = b.target.on_each_rank((num_rows,)).update(sharding=b.target.readable)
    return jax.jit(per_rank(score, b.target.mesh), out_shardings=b.target.readable).lower(
        *_logits_and_rows(b, num_rows), tokens
    )


def _score_prompt(b: Blueprint, _: None, is_wide: bool = False) -> jax.stages.Lowered:
    def score_prompt(
        params: StepWeights, hidden: jax.Array, indices: jax.Array, tokens: jax.Array, temperatures: jax.Array
    ) -> sampler.Scores:
        logits = logits_at(b.step_form.module(params), hidden, indices, b.target.mesh)
        score = functools.partial(sampler.score_tempered, num_top=_num_top(b, is_wide))
        return per_rank(score, b.target.mesh)(logits, tokens, temperatures)

    chunk = b.target.on_each_rank((SCORE_ROWS,))
    jitted = jax.jit(score_prompt, out_shardings=b.target.readable)
    return jitted.lower(b.step_form.abstract, b.abstract_state.hidden, chunk, chunk, chunk)


def _pool(b: Blueprint, _: None) -> jax.stages.Lowered:
    def pool(params: StepWeights, hidden: jax.Array, indices: jax.Array) -> PooledRows:
        return pooled_at(b.step_form.module(params), hidden, indices, b.target.mesh)

    jitted = jax.jit(pool, out_shardings=b.target.readable)
    return jitted.lower(b.step_form.abstract, b.abstract_state.hidden, b.target.on_each_rank((SCORE_ROWS,)))


def _write_table(b: Blueprint, _: None) -> jax.stages.Lowered:
    entries = b.target.on_each_rank((TABLE_WRITES,))
    jitted = jax.jit(per_rank(write_table, b.target.mesh), donate_argnums=0, out_shardings=b.target.by_rank)
    return jitted.lower(b.abstract_state.page_table, entries, entries)


def _load_slot(b: Blueprint, abstract_tables: Any) -> jax.stages.Lowered:
    def load_slot(tables: Any, slot: jax.Array, row: Any) -> Any:
        return jax.tree.map(lambda table, new: table.at[slot[0]].set(new, mode="drop"), tables, row)

    in_specs = (P("data"), P("data"), P())
    sharded = jax.shard_map(
        load_slot, mesh=b.target.mesh, in_specs=in_specs, out_specs=P("data"), check_vma=False
    )
    row = jax.tree.map(lambda table: _replicated(b, table.shape[1:], table.dtype), abstract_tables)
    jitted = jax.jit(sharded, donate_argnums=0, out_shardings=b.target.by_rank)
    return jitted.lower(abstract_tables, b.target.on_each_rank((1,)), row)


_LOWERINGS: dict[str, Callable[[Blueprint, Any], jax.stages.Lowered]] = {
    "allocate": lambda b, _: _allocate((b.abstract_state, b.abstract_tables)),
    "allocate_histories": lambda b, _: _allocate(history.abstract_histories(b)),
    "allocate_adapters": lambda _, abstract: _allocate(abstract),
    "write_adapter": adapter_bank.lower_write,
    "forward": _forward,
    "record": _record,
    "ban_words": _ban_words,
    "adjust": _adjust,
    "truncate": _truncate,
    "draw": _draw,
    "score": _score,
    "score_wide": functools.partial(_score, is_wide=True),
    "score_prompt": _score_prompt,
    "score_prompt_wide": functools.partial(_score_prompt, is_wide=True),
    "pool": _pool,
    "write_table": _write_table,
    "load_slot": lambda b, _: _load_slot(b, b.abstract_tables),
    "load_history": lambda b, _: _load_slot(b, history.abstract_histories(b)),
    "read_pages": lambda blueprint, _: host_tier.lower_read(blueprint),
    "write_pages": lambda blueprint, _: host_tier.lower_write(blueprint),
}
