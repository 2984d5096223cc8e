"""Searches for the best block sizes of the device's backend, and can store the GPU's in its table."""

import dataclasses
import functools
import importlib
import itertools
import json
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.device.context import Context
from benchmarks.device.timing import compile_all, median_seconds
from benchmarks.device.workloads import (
    DTYPE,
    Attend,
    Setup,
    Workload,
    is_interpreted,
    make_caches,
    make_setup,
)
from pagejax.pallas_kernels import BlockSizes, KVCache, PagedBatch, paged_attention
from pagejax.pallas_kernels.attention.backends import load_backend
from pagejax.pallas_kernels.attention.options import AttentionOptions
from pagejax.pallas_kernels.gpu import current_card

Candidate = dict[str, int]

_SWEEP_LAYERS = 8
_MAX_DISAGREEMENT = 0.02  # between two tilings' bfloat16 outputs, relative to their norm
# The cases of a kernel are padded to the same shapes, so one program serves them all.
_CASES = {
    "decode": ("decode_64x4096", "decode_ragged", "decode_64x512", "decode_1x32768"),
    "prefill": ("prefill_4096",),
}


def _grid(**axes: Sequence[int]) -> list[Candidate]:
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def _triton_candidates(kernel: str) -> list[Candidate]:
    if kernel == "decode":
        tiles = [(32, 2), (64, 2), (64, 4), (128, 4)]
        return [
            {"kv_tokens": kv, "num_warps": warps} | rest
            for kv, warps in tiles
            for rest in _grid(num_stages=(3, 5), programs=(512,))
        ]
    tiles3 = [(64, 64, 4), (64, 128, 4), (128, 64, 4), (128, 64, 8), (128, 128, 8)]
    return [
        {"rows": rows, "kv_tokens": kv, "num_warps": warps} | rest
        for rows, kv, warps in tiles3
        for rest in _grid(num_stages=(3, 5), programs=(256 * 64 // rows,))
    ]


def _mosaic_candidates(kernel: str, shape: Any) -> list[Candidate]:
    """Those of which as many programs as they ask for fit in a core's shared memory."""
    from pagejax.pallas_kernels.attention.mosaic.tuning import choose_tiling, shared_bytes
    from pagejax.pallas_kernels.mosaic.machine import Machine

    machine = Machine(current_card(), is_interpreted())
    consumers = choose_tiling(kernel, machine, shape, BlockSizes(), {}).consumers
    lengths = (64, 128) if machine.has_wgmma else (32, 64, 128)
    return [
        c
        for c in _grid(kv_tokens=lengths, stages=(2, 3, 4), per_core=(1,) if consumers == 2 else (2, 1))
        if c["per_core"] * shared_bytes(shape, consumers, c["kv_tokens"], c["stages"])
        <= machine.card.shared_bytes
    ]


def _tuning(backend: str) -> Any:
    return importlib.import_module(f"pagejax.pallas_kernels.attention.{backend}.tuning")


def _table_shape(setup: Setup, cache_dtype: np.dtype) -> Any:
    group, width = setup.q_heads // setup.kv_heads, setup.head_dim
    if setup.backend == "mosaic":
        width = max(width, 64)  # as the backend pads it
        return _tuning("mosaic").Shape(group=group, key_dim=width, value_dim=width, cache_dtype=cache_dtype)
    return _tuning("triton").Shape(group=group, head_dim=width, q_dtype=DTYPE, cache_dtype=cache_dtype)


def _gpu_attend(kernel: str, candidate: Candidate, setup: Setup) -> Attend:
    backend: Any = load_backend(setup.backend)
    options = AttentionOptions(
        scale=setup.head_dim**-0.5,
        sliding_window=None,
        soft_cap=None,
        decode_only=kernel == "decode",
        block_sizes=BlockSizes(),
        interpret=is_interpreted(),
    )

    @jax.jit
    def attend(q: jax.Array, k: jax.Array, v: jax.Array, cache: KVCache, batch: PagedBatch) -> Any:
        out, buffers = backend.attend(q, k, v, cache, batch, options, {kernel: candidate})
        return out, dataclasses.replace(cache, buffers=buffers)

    return attend


def _search(
    workloads: list[Workload],
    caches: list[KVCache],
    candidates: list[Candidate],
    attend: Callable[[Candidate], Attend],
) -> list[dict[str, Any]]:
    """Each candidate that fits, with its time on each workload. The best geometric mean comes first."""
    results, wrong, expected = [], [], None
    programs = compile_all(lambda c: workloads[0].compile(attend(c), caches), candidates)
    for candidate, program in programs:  # before any other workload writes to the same pages
        out = workloads[0].run(program, caches)[-1].astype(jnp.float32)
        expected = out if expected is None else expected
        if not jnp.linalg.norm(out - expected) <= _MAX_DISAGREEMENT * jnp.linalg.norm(expected):
            print(f"  {candidate} CHANGES THE RESULT, and is left out")
            wrong.append(candidate)
    for candidate, program in (pair for pair in programs if pair[0] not in wrong):
        seconds = [median_seconds(functools.partial(w.run, program, caches)) / len(w.qs) for w in workloads]
        print(" ", candidate, *(f"{s * 1e6:.1f} us" for s in seconds))
        results.append({"settings": candidate, "seconds": seconds})
    return sorted(results, key=lambda result: statistics.geometric_mean(result["seconds"]))


def _sweep(kernel: str, setup: Setup, caches: list[KVCache], toy: bool) -> list[dict[str, Any]]:
    cases = [setup.cases[name] for name in _CASES[kernel] if name in setup.cases]
    num_tokens = sum(new for new, _ in cases[0])
    workloads = [Workload(setup, lengths, num_tokens) for lengths in cases]
    if setup.backend == "tpu":
        sizes = (128, 256, 512, 1024, 2048)
        candidates = (
            _grid(decode_kv=sizes)
            if kernel == "decode"
            else _grid(prefill_q=(32, 64, 128, 256), prefill_kv=sizes[1:4])
        )
        return _search(
            workloads,
            caches,
            candidates,
            lambda c: functools.partial(
                paged_attention, decode_only=kernel == "decode", block_sizes=BlockSizes(**c)
            ),
        )
    attend = functools.partial(_gpu_attend, kernel, setup=setup)
    if setup.backend == "mosaic":
        candidates = _mosaic_candidates(kernel, _table_shape(setup, caches[0].dtype))
        return _search(workloads, caches, candidates[: 1 if toy else None], attend)
    results = _search(workloads, caches, _triton_candidates(kernel)[: 1 if toy else None], attend)
    if kernel == "decode" and not toy:
        best = [result["settings"] for result in results[:2]]
        results = _search(
            workloads, caches, [c | {"programs": n} for c in best for n in (256, 512, 1024, 2048)], attend
        )
    return results


def store(path: Path, device: str, entries: dict[str, dict[str, Candidate]]) -> None:
    table = json.loads(path.read_text())
    table[device] = table.get(device, {}) | entries
    path.write_text(json.dumps(table, indent=2, sort_keys=True) + "\n")
    print(f"Updated {path}")


def run(context: Context, backend: str | None = None) -> dict[str, Any]:
    device, setup = context.describe_device(), make_setup(context.toy)
    setup = dataclasses.replace(
        setup, backend=backend or setup.backend, num_layers=min(setup.num_layers, _SWEEP_LAYERS)
    )
    if context.update_table and setup.backend == "tpu":
        raise SystemExit("Only the GPU backends have tables. On a TPU, pass the best sizes as `block_sizes`.")
    shapes = [(setup.head_dim, DTYPE)]
    if not context.toy:
        shapes += [(setup.head_dim, jnp.dtype(jnp.int8)), (64, DTYPE)]
    results = {}
    for head_dim, dtype in shapes:
        shaped = dataclasses.replace(setup, head_dim=head_dim)
        key = f"head_dim={head_dim} {dtype}" if setup.backend == "tpu" else _table_shape(shaped, dtype).key
        print(key)
        caches = make_caches(shaped, dtype)
        results[key] = {kernel: _sweep(kernel, shaped, caches, context.toy) for kernel in _CASES}
        del caches
    best = {
        key: {kernel: found[0]["settings"] for kernel, found in kernels.items()}
        for key, kernels in results.items()
    }
    print("Best:", best)
    if context.update_table:
        store(_tuning(setup.backend).TABLE_PATH, device["device"], best)
    return device | {"best": best, "timings": results}
