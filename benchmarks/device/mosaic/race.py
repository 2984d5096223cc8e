"""Races the Mosaic kernels against the Triton ones and cuDNN, and can record the card as proven."""

import dataclasses
import functools
import json
import statistics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.device import attention, ceilings, peers
from benchmarks.device.context import Context, check_target
from benchmarks.device.quantized import products
from benchmarks.device.timing import median_seconds
from benchmarks.device.workloads import (
    Setup,
    Workload,
    is_interpreted,
    make_caches,
    make_setup,
    random_normal,
    why_not_measured,
)
from pagejax.pallas_kernels import gpu
from pagejax.pallas_kernels.matmul.grouped import grouped_matmul

_DECODES = ("decode_64x4096", "decode_1x32768", "decode_ragged")
_PREFILLS = ("prefill_4096", "chunk_512_of_8192")
_INT8 = ("decode_64x4096", "prefill_4096")
_SLOWEST_CASE = 0.95  # of Triton's speed, for a win


def _time_attention(setup: Setup, workloads: dict[str, Workload], limits: dict[str, Any]) -> dict[str, float]:
    results = attention.time_cases(workloads, make_caches(setup), limits)
    some = {name: workloads[name] for name in _INT8 if name in workloads}
    int8 = attention.time_cases(some, make_caches(setup, jnp.dtype(jnp.int8)), limits)
    results |= {f"{name}_int8": result for name, result in int8.items()}
    return {name: result["seconds"] for name, result in results.items()}


def _time_experts(dialect: str, toy: bool) -> dict[str, float]:
    """Qwen3-30B-A3B's gate and up, then its down. Each layer has its own weights, so none is in the L2."""
    experts, per_token, hidden, width, layers = (2, 2, 64, 64, 1) if toy else (128, 8, 2048, 768, 8)
    shapes = (experts, hidden, 2 * width), (experts, width, hidden)
    weights = [[random_normal(layer, shape) / shape[1] ** 0.5 for shape in shapes] for layer in range(layers)]
    multiply = functools.partial(grouped_matmul, platform="gpu", interpret=is_interpreted())

    @jax.jit
    def step(x: jax.Array, weights: list[list[jax.Array]], sizes: jax.Array) -> jax.Array:
        for gate_and_up, down in weights:
            x = multiply(multiply(x, gate_and_up, sizes)[:, :width], down, sizes)
        return x

    results = {}
    for tokens in (1,) if toy else (1, 64, 2048):
        chosen = np.random.default_rng(0).random((tokens, experts)).argsort()[:, :per_token]
        sizes = jnp.asarray(np.bincount(chosen.ravel(), minlength=experts), jnp.int32)
        call = functools.partial(step, random_normal(99, (chosen.size, hidden)), weights, sizes)
        with gpu.attention_backend(dialect):
            results[f"experts_{tokens}"] = seconds = median_seconds(call) / layers
        print(f"experts, {tokens:4} tokens {seconds * 1e6:14.1f} us")
    return results


def _time_quantized(dialect: str, toy: bool) -> dict[str, float]:
    results = {}
    for scheme in ("int4",) if toy else ("int4", "fp8"):
        weights = products.layer(scheme, toy)
        for rows in (1,) if toy else (1, 64):
            results[f"{scheme}_{rows}"] = seconds = products.time_layer(weights, rows, dialect)
            print(f"{scheme} products, {rows:2} rows {seconds * 1e6:10.1f} us")
    return results


def why_unproven(tests: dict[str, Any], speeds: dict[str, float]) -> str | None:
    """`tests` is the result of the part mosaic.tests, and `speeds` are over Triton's."""
    if tests.get("platform") != "gpu" or tests.get("toy") or not tests.get("passed") or "error" in tests:
        return "the part mosaic.tests has not passed on the card in this run"
    if not speeds:
        return "this JAX has no Triton to race"
    slowest = min(speeds, key=speeds.__getitem__)
    if speeds[slowest] < _SLOWEST_CASE:
        return f"{slowest} runs at {speeds[slowest]:.2f} of Triton's speed"
    return None if statistics.geometric_mean(speeds.values()) > 1 else "Triton is faster on average"


def record(kind: str, evidence: dict[str, Any] | None) -> None:
    """With no evidence, takes an earlier proof back."""
    table = json.loads(gpu.PROVEN_PATH.read_text()) | {kind: evidence}
    table = {name: entry for name, entry in table.items() if entry}
    gpu.PROVEN_PATH.write_text(json.dumps(table, indent=2, sort_keys=True) + "\n")
    print(f"Updated {gpu.PROVEN_PATH}")


def run(context: Context) -> dict[str, Any]:
    if reason := why_not_measured("mosaic"):
        return {"not_run": reason}
    device, limits, setup = context.describe_device(), ceilings.measured(context), make_setup(context.toy)
    names = ("decode_64x4096", "prefill_4096") if context.toy else setup.cases
    workloads = {name: Workload(setup, setup.cases[name]) for name in names}
    seconds = {}
    for dialect in (name for name in gpu.DIALECTS if not gpu.why_unusable(name)):
        print(dialect)
        seconds[dialect] = _time_attention(dataclasses.replace(setup, backend=dialect), workloads, limits)
        seconds[dialect] |= _time_experts(dialect, context.toy) | _time_quantized(dialect, context.toy)
    ours = seconds["mosaic"]
    speeds = {name: theirs / ours[name] for name, theirs in seconds.get("triton", {}).items()}

    targets = [
        check_target(f"{name}, speed over triton", speeds[name], 1.0) for name in _DECODES if name in speeds
    ]
    gain = ours["decode_64x4096"] / ours["decode_64x4096_int8"]
    targets.append(check_target("decode_64x4096, int8's speed over bfloat16", gain, 1.6))
    for name in (name for name in _PREFILLS if name in workloads):
        peer = peers.time_flash_prefill(workloads[name])
        seconds.setdefault(peer["name"], {})[name] = peer["seconds"]
        targets.append(check_target(f"{name}, speed over {peer['name']}", peer["seconds"] / ours[name], 1.0))

    tests = context.earlier.get("mosaic.tests", {})
    reason = why_unproven(tests, speeds)
    print(
        f"mosaic is not proven on this card: {reason}."
        if reason
        else "mosaic has passed and won on this card."
    )
    if context.update_table and tests and speeds:
        evidence = {"jax": device["jax"], "tests_passed": tests.get("passed"), "speed_over_triton": speeds}
        record(device["device"], None if reason else evidence)
    return device | {
        "seconds": seconds,
        "speed_over_triton": speeds,
        "targets": targets,
        "proven": not reason,
    }
