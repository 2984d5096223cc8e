"""Times decode steps of Qwen3-30B-A3B's shapes, against the time to read the experts that they use."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import numpy as np

from benchmarks.device import ceilings, engine_job, steps
from benchmarks.device.context import Context, check_target
from pagejax import LLM
from pagejax.models.layers import block, moe


def run(context: Context) -> dict[str, Any]:
    engine_job.take_whole_device()
    device, targets = context.describe_device(), {1: 0.6, 2 if context.toy else 64: 0.8}
    decode, checked = against_the_floor(context, engine_job.QWEN3_30B_A3B, targets)
    return {**device, "decode": decode, "targets": checked}


def against_the_floor(
    context: Context, config: engine_job.Config, targets: dict[int, float], **options: Any
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """For each batch size, the step's times, and its share of the floor beside the target."""
    bandwidth, length = ceilings.measured(context)["bytes_per_second"], 16 if context.toy else 512
    with engine_job.model_folder(config, context.toy) as folder:
        reads = steps.Reads(folder)
        with engine_job.start(folder, context.toy, **options) as llm:
            timed = {batch: steps.time_decode(llm, batch, length) for batch in targets}
        # Random weights do not route evenly, so the same steps run again, slowly, to be counted.
        with recorded_group_sizes() as sizes, engine_job.start(folder, context.toy, **options) as llm:
            used = {batch: _experts_per_layer(llm, sizes, batch, length) for batch in targets}
    decode, checked = [], []
    for batch, step in timed.items():
        experts = used[batch] * reads.per_expert / bandwidth
        floor = reads.of_step(batch, step["context"], used[batch]) / bandwidth
        label = f"decode step, batch {batch}, {used[batch]:.1f} experts a layer"
        print(
            f"{label}: {step['seconds'] * 1e3:.2f} ms; experts {experts * 1e3:.2f}, floor {floor * 1e3:.2f}"
        )
        decode.append({"experts_seconds": experts, "floor_seconds": floor, **step})
        checked.append(check_target(f"{label}: floor / time", floor / step["seconds"], targets[batch]))
    return decode, checked


@contextlib.contextmanager
def recorded_group_sizes() -> Iterator[list[np.ndarray]]:
    """An engine that starts inside appends the rows of each expert, for each of its grouped products."""
    recorded: list[np.ndarray] = []
    multiply = moe.grouped_matmul

    def record(x: jax.Array, weights: jax.Array, sizes: jax.Array, *more: Any, **options: Any) -> jax.Array:
        jax.debug.callback(lambda sizes: recorded.append(np.array(sizes)), sizes)
        return multiply(x, weights, sizes, *more, **options)

    block._after_mixing.clear_cache()
    try:
        with mock.patch.object(moe, "grouped_matmul", record):
            yield recorded
    finally:
        block._after_mixing.clear_cache()


def _experts_per_layer(llm: LLM, sizes: list[np.ndarray], batch: int, length: int) -> float:
    with steps.decoding(llm, batch, length):
        llm.engine.step()
        jax.effects_barrier()
        sizes.clear()
        for _ in range(steps.NUM_STEPS):
            llm.engine.step()
        jax.effects_barrier()
    return float(np.count_nonzero(sizes, axis=1).mean())
