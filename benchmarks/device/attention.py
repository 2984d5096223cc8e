"""Times paged attention against the device's limits and against its peers.

A time is that of one layer in a chain of 32. It includes the write of the new K and V, which the peers do
not make, and the layer's share of the planning.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.device import ceilings, peers
from benchmarks.device.context import Context, check_target
from benchmarks.device.timing import compile_all, kernel_seconds, median_seconds
from benchmarks.device.workloads import Workload, is_decode, is_interpreted, make_caches, make_setup
from pagejax.pallas_kernels import KVCache, paged_attention

_PEER_DECODES = ("decode_64x4096", "decode_1x32768", "decode_ragged")
_INT8_CASES = ("decode_64x4096", "decode_1x32768", "prefill_4096")


def time_cases(
    workloads: dict[str, Workload], caches: list[KVCache], limits: dict[str, Any]
) -> dict[str, Any]:
    def build(name: str) -> jax.stages.Compiled:
        options = {"decode_only": is_decode(workloads[name].lengths), "interpret": is_interpreted()}
        return workloads[name].compile(functools.partial(paged_attention, **options), caches)

    results = {}
    for name, program in compile_all(build, list(workloads)):
        workload = workloads[name]
        call, num_layers = functools.partial(workload.run, program, caches), len(workload.qs)
        if not jnp.isfinite(call()[-1]).all():
            raise FloatingPointError(f"The output of {name} is not finite.")
        seconds, min_bytes = median_seconds(call) / num_layers, workload.min_bytes(caches[0])
        bandwidth = min_bytes / seconds / limits["bytes_per_second"]
        matrix_rate = workload.flops() / seconds / limits["flops_per_second"]
        print(
            f"{name:18} {caches[0].dtype.name:8} {seconds * 1e6:7.1f} us, "
            f"{bandwidth:4.0%} of the bandwidth, {matrix_rate:4.0%} of the matrix rate"
        )
        results[name] = {
            "seconds": seconds,
            "min_bytes": min_bytes,
            "flops": workload.flops(),
            "of_bandwidth": bandwidth,
            "of_matrix_rate": matrix_rate,
            "kernel_seconds": {kernel: total / num_layers for kernel, total in kernel_seconds(call).items()},
        }
    return results


def run(context: Context) -> dict[str, Any]:
    device, limits, setup = context.describe_device(), ceilings.measured(context), make_setup(context.toy)
    workloads = {name: Workload(setup, lengths) for name, lengths in setup.cases.items()}
    ours = time_cases(workloads, make_caches(setup), limits)
    int8_workloads = {name: workloads[name] for name in _INT8_CASES[: 1 if context.toy else None]}
    int8 = time_cases(int8_workloads, make_caches(setup, jnp.dtype(jnp.int8)), limits)

    targets = [check_target("decode_64x4096, of the bandwidth", ours["decode_64x4096"]["of_bandwidth"], 0.85)]
    theirs = {"prefill_4096": peers.time_flash_prefill(workloads["prefill_4096"])}
    speed = theirs["prefill_4096"]["seconds"] / ours["prefill_4096"]["seconds"]
    targets.append(check_target(f"prefill_4096, speed over {theirs['prefill_4096']['name']}", speed, 0.7))
    kernel = None if jax.default_backend() == "tpu" else peers.bundled_gpu_kernel()
    if kernel is None:
        print("JAX's paged attention for GPUs is not timed: it needs a GPU and jax up to 0.11.")
    else:
        for name in _PEER_DECODES[: 1 if context.toy else None]:
            theirs[name] = peers.time_bundled_decode(kernel, workloads[name], context.toy)
            speed = theirs[name]["seconds"] / ours[name]["seconds"]
            targets.append(check_target(f"{name}, speed over JAX's paged attention", speed, 1.0))
    return device | {"bfloat16": ours, "int8": int8, "peers": theirs, "targets": targets}
