"""Measures the device's two limits: the bandwidth of its memory and the rate of its matrix units."""

from typing import Any

import jax

from benchmarks.device.context import Context
from benchmarks.device.timing import median_seconds
from benchmarks.device.workloads import random_normal


def run(context: Context) -> dict[str, Any]:
    device = context.describe_device()
    side = 64 if context.toy else 8192
    large = random_normal(0, (16 * side, side))
    copy = jax.jit(lambda x: -x)
    bytes_per_second = 2 * large.nbytes / median_seconds(lambda: copy(large))  # read and written

    a, b = random_normal(1, (side, side)), random_normal(2, (side, side))
    multiply = jax.jit(lambda a, b: a @ b.T)
    flops_per_second = 2 * side**3 / median_seconds(lambda: multiply(a, b))
    print(
        f"{device['device']}: copy {bytes_per_second / 1e9:.0f} GB/s, bfloat16 {flops_per_second / 1e12:.0f} TFLOP/s"
    )
    return device | {"bytes_per_second": bytes_per_second, "flops_per_second": flops_per_second}


def measured(context: Context) -> dict[str, Any]:
    """This part's result from earlier in the same run, or a fresh one."""
    earlier = context.earlier.get("ceilings", {})
    return earlier if "bytes_per_second" in earlier else run(context)
