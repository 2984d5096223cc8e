"""The attention kernels that come with JAX, each at the best settings that a search finds."""

import functools
import importlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.device.timing import compile_all, median_seconds
from benchmarks.device.workloads import PAGE_SIZE, Workload, is_interpreted, random_normal

_TILES = [  # JAX's default, then what does well on recent cards
    {"pages_per_compute_block": pages, "num_warps": warps, "num_stages": stages}
    for pages, warps, stages in [
        (8, 8, 2),
        (2, 2, 3),
        (2, 2, 5),
        (4, 2, 3),
        (4, 4, 3),
        (4, 4, 5),
        (8, 4, 3),
        (8, 4, 5),
    ]
]


def bundled_gpu_kernel() -> Callable[..., jax.Array] | None:
    """JAX's paged attention for GPUs, which later versions no longer have."""
    try:
        module = importlib.import_module("jax.experimental.pallas.ops.gpu.paged_attention")
    except ImportError:
        return None
    return functools.partial(module.paged_attention, interpret=is_interpreted())


def time_bundled_decode(kernel: Callable[..., jax.Array], workload: Workload, toy: bool) -> dict[str, Any]:
    """It gets its own cache layout and the narrowest page table that serves, and writes no K and V."""
    setup, batch = workload.setup, workload.batch
    shape = (setup.kv_heads, setup.num_pages, PAGE_SIZE, setup.head_dim)
    caches = [(random_normal(2 * i, shape), random_normal(2 * i + 1, shape)) for i in range(setup.num_caches)]
    longest = -(-int(batch.kv_lens.max()) // PAGE_SIZE)

    def build(settings: dict[str, int]) -> Callable[[], Any]:
        multiple = settings["k_splits"] * settings["pages_per_compute_block"]
        table = batch.page_table[:, : -(-longest // multiple) * multiple]

        def step(qs: list[jax.Array], caches: Any, table: jax.Array, lens: jax.Array) -> list[jax.Array]:
            return [
                kernel(q, *cache, table, lens, **settings) for q, cache in zip(qs, itertools.cycle(caches))
            ]

        arguments = (workload.qs, caches, table, batch.kv_lens)
        return functools.partial(jax.jit(step).lower(*arguments).compile(), *arguments)

    def best(candidates: Sequence[dict[str, int]]) -> tuple[float, dict[str, int]]:
        timed = [(median_seconds(call), settings) for settings, call in compile_all(build, candidates)]
        return min(timed, key=lambda pair: pair[0])

    if toy:
        seconds, settings = best([_TILES[1] | {"k_splits": 2}])
    else:
        splits = [1, 2, 4, 8, 16, 32] if len(workload.lengths) > 8 else [8, 16, 32, 64, 128]
        _, settings = best([_TILES[4] | {"k_splits": count} for count in splits])
        near = [count for count in splits if settings["k_splits"] in (count, 2 * count)]
        seconds, settings = best([tile | {"k_splits": count} for tile in _TILES for count in near])
    return {"seconds": seconds / len(workload.qs), "settings": settings}


def time_flash_prefill(workload: Workload) -> dict[str, Any]:
    """One sequence over contiguous K and V, with nothing to write: cuDNN on a GPU, else XLA.

    Its causal mask starts at the first key. A later chunk gets no mask, and its mean token's keys.
    """
    [(new, total)] = workload.lengths
    shape = (total if new == total else total - new // 2, *workload.k.shape[1:])
    implementation: Any = "cudnn" if jax.default_backend() == "gpu" else "xla"
    attend = functools.partial(
        jax.nn.dot_product_attention, is_causal=new == total, implementation=implementation
    )
    step = jax.jit(lambda qs, k, v: [attend(q, k, v) for q in qs])
    arguments = jax.tree.map(
        lambda x: jnp.expand_dims(x, 0), (workload.qs, random_normal(98, shape), random_normal(99, shape))
    )
    return {"seconds": median_seconds(lambda: step(*arguments)) / len(workload.qs), "name": implementation}
