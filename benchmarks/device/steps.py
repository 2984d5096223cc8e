"""Times an engine's steps, and counts the bytes that they must read."""

import contextlib
import statistics
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.cpu_workloads import random_job, run_pagejax
from benchmarks.device.timing import kernel_seconds
from pagejax import LLM, SamplingParams
from pagejax.models import open_model
from pagejax.models.causal_lm import flatten
from pagejax.models.layer_cache import LayerCache, PagedKV, PagedLatent, SharedKV
from pagejax.models.source import BoundModel

NUM_STEPS = 40


def bind(folder: str) -> BoundModel:
    """The model in bfloat16 on the first device, with no weights yet."""
    mesh = jax.make_mesh((1, 1), ("data", "tensor"), (jax.sharding.AxisType.Auto,) * 2)
    return open_model(folder, "dummy").bind(mesh, jnp.bfloat16)


class Reads:
    """The bytes that a decode step cannot avoid, in bfloat16 or as the checkpoint is quantised."""

    def __init__(self, folder: str) -> None:
        model = bind(folder)
        params = flatten(model.abstract_params)
        if "lm_head.weight" in params:  # else the table is the head too
            del params["embed_tokens.weight"]
        self.weights = sum(_bytes(weight) for name, weight in params.items() if ".experts." not in name)
        # One in every layer.
        self.per_expert = sum(
            _bytes(each) / each.shape[0] for name, each in params.items() if ".experts." in name
        )
        self._caches = model.module(model.abstract_params).layer_caches

    def of_step(self, batch: int, context: int, experts_per_layer: float = 0) -> float:
        cached = sum(self._of_cache(cache, context) for cache in self._caches)
        return self.weights + experts_per_layer * self.per_expert + batch * cached

    def _of_cache(self, cache: LayerCache, context: int) -> int:
        match cache:
            case PagedKV():
                return 2 * 2 * cache.num_kv_heads * cache.head_dim * min(context, cache.window or context)
            case PagedLatent():
                return 2 * cache.width * context
            case SharedKV():
                return self._of_cache(self._caches[cache.layer], context)
            case _:  # a state is read and written
                return 2 * _bytes(
                    [jax.ShapeDtypeStruct(x.shape, x.dtype or jnp.bfloat16) for x in cache.arrays]
                )


def _bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


@contextlib.contextmanager
def decoding(llm: LLM, batch: int, length: int, **sampling: Any) -> Iterator[None]:
    """Inside, every step decodes `batch` requests, whose prompts had `length` tokens."""
    params = SamplingParams(**{"max_tokens": 256, "ignore_eos": True, "temperature": 0} | sampling)
    for index, prompt in enumerate(random_job([length] * batch, []).prompts):
        llm.engine.add_request(str(index), prompt, params)
    while len(llm.engine.step()) < batch:
        pass
    yield
    for index in range(batch):
        llm.engine.abort_request(str(index))


def time_decode(llm: LLM, batch: int, length: int, **sampling: Any) -> dict[str, Any]:
    """The wall time of `engine.step()`, host included, and the profiler's time for the slowest kernels."""
    times, contexts = [], []
    with decoding(llm, batch, length, **sampling):
        for _ in range(NUM_STEPS):
            start = time.perf_counter()
            outputs = llm.engine.step()
            times.append(time.perf_counter() - start)
            contexts.append(length + statistics.mean(len(output.outputs[0].token_ids) for output in outputs))
        assert len(outputs) == batch
        profile = kernel_seconds(lambda: [len(llm.engine.step()) for _ in range(10)])
    step = {"batch": batch, "context": round(statistics.median(contexts)), "sampling": sampling}
    return step | {"seconds": statistics.median(times)} | _per_step(profile, 10)


def time_prefill(llm: LLM, length: int) -> dict[str, Any]:
    """A step that one whole prompt fills, in a run of eight such steps."""
    job, times = random_job([length] * 8, [1] * 8), []
    for _ in range(4):
        start = time.perf_counter()
        run_pagejax(llm, job)
        times.append((time.perf_counter() - start) / 8)
    profile = kernel_seconds(lambda: run_pagejax(llm, job))
    return {"tokens": length, "seconds": statistics.median(times[1:])} | _per_step(profile, 8)


def _per_step(profile: dict[str, float], num_steps: int) -> dict[str, Any]:
    slowest = sorted(profile.items(), key=lambda item: -item[1])[:16]
    return {
        "busy_seconds": sum(profile.values()) / num_steps,
        "kernel_seconds": {name[:80]: seconds / num_steps for name, seconds in slowest},
    }
