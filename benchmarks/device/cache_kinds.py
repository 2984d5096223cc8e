"""Times attention over an FP8 cache, DeepSeek V3's latent and Gemma 4's widest heads, on each backend."""

import dataclasses
from typing import Any

from benchmarks.device import attention, ceilings
from benchmarks.device.context import Context, check_target
from benchmarks.device.workloads import DTYPE, Workload, make_caches, make_setup, why_not_measured
from pagejax.pallas_kernels.attention.quantize import FP8

_DECODE, _PREFILL = "decode_64x4096", "prefill_4096"
_LATENT = {"kv_heads": 1, "head_dim": 576, "value_dim": 512}
# Name: how it differs from Llama-3-8B's attention, the cache's dtype, and the cases.
_KINDS: dict[str, tuple[dict[str, int], Any, tuple[str, ...]]] = {
    "bfloat16": ({}, DTYPE, (_DECODE,)),
    "fp8": ({}, FP8, (_DECODE,)),
    "latent, 16 heads": (_LATENT | {"q_heads": 16}, DTYPE, (_DECODE, _PREFILL)),
    "latent, 128 heads": (_LATENT | {"q_heads": 128}, DTYPE, (_DECODE, "decode_1x32768")),
    "fp8 latent, 16 heads": (_LATENT | {"q_heads": 16}, FP8, (_DECODE,)),
    "heads of 512": ({"kv_heads": 4, "head_dim": 512}, DTYPE, (_DECODE, _PREFILL)),
}
_TOY_KINDS: dict[str, tuple[dict[str, int], Any, tuple[str, ...]]] = {
    "bfloat16": _KINDS["bfloat16"],
    "fp8": _KINDS["fp8"],
    "latent, 16 heads": ({"head_dim": 32, "value_dim": 16}, DTYPE, (_DECODE,)),
}
_MAX_LAYERS = 8


def _time_backend(backend: str, toy: bool, limits: dict[str, Any]) -> dict[str, Any]:
    base, results = make_setup(toy), {}
    for kind, (changes, dtype, cases) in (_TOY_KINDS if toy else _KINDS).items():
        print(f"{backend}: {kind}")
        setup = dataclasses.replace(
            base, backend=backend, num_layers=min(base.num_layers, _MAX_LAYERS), **changes
        )
        try:
            caches = make_caches(setup, dtype)
        except ValueError as refusal:
            print(refusal)
            continue
        workloads = {name: Workload(setup, setup.cases[name]) for name in cases}
        results[kind] = attention.time_cases(workloads, caches, limits)
        del caches, workloads
    return results


def run(context: Context) -> dict[str, Any]:
    device, limits = context.describe_device(), ceilings.measured(context)
    backends = [name for name in ("tpu", "mosaic", "triton") if not why_not_measured(name)]
    results = {backend: _time_backend(backend, context.toy, limits) for backend in backends}
    targets = []
    for backend, kinds in results.items():
        gain = kinds["bfloat16"][_DECODE]["seconds"] / kinds["fp8"][_DECODE]["seconds"]
        targets.append(check_target(f"{backend}, {_DECODE}, FP8's speed over bfloat16", gain, 1.6))
        if latent := kinds.get("latent, 16 heads"):
            name = f"{backend}, {_DECODE} of a latent with 16 heads, of the bandwidth"
            targets.append(check_target(name, latent[_DECODE]["of_bandwidth"], 0.85))
    return device | results | {"targets": targets}
