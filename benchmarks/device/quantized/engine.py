"""Llama-3-8B's shapes in FP8 and int4 against bfloat16, and FP8's throughput beside TensorRT-LLM's."""

import time
from typing import Any

from benchmarks.cpu_workloads import random_job, run_pagejax
from benchmarks.device import engine_job, steps
from benchmarks.device.context import Context, check_target

# How many times as fast as bfloat16 each is to be.
_TARGETS = {"fp8": {"decode": 1.6, "prefill": 1.5}, "int4": {"decode": 2.4, "prefill": 0.85}}
# Requests, tokens in, tokens out, and the output tokens/s that TensorRT-LLM publishes for an H100.
_JOBS = [(2048, 128, 128, 28312), (512, 1000, 1000, 15220), (256, 2048, 128, 3450)]
_SERVING = {"quantization": "fp8", "kv_cache_dtype": "fp8", "max_num_seqs": 512}  # its cache is FP8 too


def run(context: Context) -> dict[str, Any]:
    engine_job.take_whole_device()
    result: dict[str, Any] = {**context.describe_device(), "targets": []}
    with engine_job.model_folder(engine_job.LLAMA_8B, context.toy) as folder:
        times = result["steps"] = {
            scheme or "bfloat16": _time_steps(folder, context.toy, scheme) for scheme in (None, *_TARGETS)
        }
        for scheme, targets in _TARGETS.items():
            for step, target in targets.items():
                base, own = (times[name][step]["seconds"] for name in ("bfloat16", scheme))
                label = f"{step} in {scheme}, {own * 1e3:.2f} ms, over bfloat16, {base * 1e3:.2f} ms"
                result["targets"].append(check_target(label, base / own, target))
        result["fp8_tokens_per_second"] = _throughput(folder, context.toy)
    return result


def _time_steps(folder: str, toy: bool, scheme: str | None) -> dict[str, Any]:
    """A decode at batch 1 after 1,024 tokens, and a prefill of 2,048."""
    with engine_job.start(folder, toy, quantization=scheme) as llm:
        decode = steps.time_decode(llm, 1, 16 if toy else 1024)
        return {"decode": decode, "prefill": steps.time_prefill(llm, 16 if toy else 2048)}


def _throughput(folder: str, toy: bool) -> dict[str, Any]:
    rates = {}
    options = _SERVING | ({"max_num_seqs": 2} if toy else {})
    with engine_job.start(folder, toy, enable_prefix_caching=False, **options) as llm:
        llm.engine.warm_up(show_progress=False)
        for count, size, new, published in [(2, 16, 4, 1)] if toy else _JOBS:
            job, start = random_job([size] * count, [new] * count), time.perf_counter()
            run_pagejax(llm, job)
            rate = count * new / (time.perf_counter() - start)
            print(f"FP8, {size} in, {new} out: {rate:.0f} output tokens/s; TensorRT-LLM has {published}")
            rates[f"{size} in, {new} out"] = {"offline": rate, "tensorrt_llm": published}
    return rates
