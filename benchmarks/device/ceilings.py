"""Measures the device's two limits: the bandwidth of its memory and the rate of its matrix units."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.device.context import Context
from benchmarks.device.timing import median_seconds
from benchmarks.device.workloads import random_normal


def run(context: Context) -> dict[str, Any]:
    device = context.describe_device()
    side = 64 if context.toy else 8192
    large = random_normal(0, (16 * side, side)).astype(jnp.float32)
    passes = {"copy": (jnp.copy, 2), "negate": (jnp.negative, 2), "sum": (lambda x: x.sum(1), 1)}
    rates = {
        name: trips * large.nbytes / median_seconds(functools.partial(jax.jit(function), large))
        for name, (function, trips) in passes.items()
    }
    bytes_per_second = max(rates.values())  # which one comes closest differs from card to card

    a, b = random_normal(1, (side, side)), random_normal(2, (side, side))
    multiply = jax.jit(lambda a, b: a @ b.T)
    flops_per_second = 2 * side**3 / median_seconds(lambda: multiply(a, b))
    shown = ", ".join(f"{name} {rate / 1e9:.0f}" for name, rate in rates.items())
    print(f"{device['device']}: {shown} GB/s; bfloat16 {flops_per_second / 1e12:.0f} TFLOP/s")
    return device | {
        "passes": rates,
        "bytes_per_second": bytes_per_second,
        "flops_per_second": flops_per_second,
    }


def measured(context: Context) -> dict[str, Any]:
    """This part's result from earlier in the same run, or a fresh one."""
    earlier = context.earlier.get("ceilings", {})
    return earlier if "bytes_per_second" in earlier else run(context)
