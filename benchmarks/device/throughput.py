"""Output tokens/s on Llama-3-8B's shapes at the lengths that other engines publish, served and offline."""

import asyncio
import time
from typing import Any

from benchmarks.cpu_workloads import Job, random_job, run_pagejax
from benchmarks.device import engine_job
from benchmarks.device.context import Context
from benchmarks.server_process import ServerProcess
from pagejax.runtime.cli.bench.client import Target, run_load
from pagejax.runtime.cli.bench.report import summarize
from pagejax.runtime.cli.bench.workload import BenchRequest
from pagejax.runtime.cli.engine_flags import configure_jax

_CASES = [(1024, 128, 128), (256, 1000, 1000), (256, 2048, 128)]  # requests, tokens in, tokens out


def run(context: Context) -> dict[str, Any]:
    configure_jax()  # the binary's memory and its compilation cache, so that only one of the two compiles
    cases = [(2, 16, 4)] if context.toy else _CASES
    jobs = {f"{size} in, {new} out": random_job([size] * count, [new] * count) for count, size, new in cases}
    # The jobs' prompts overlap, and none may profit from another.
    options = engine_job.engine_options(context.toy) | {"enable_prefix_caching": False}
    with engine_job.model_folder(engine_job.LLAMA_8B, context.toy) as folder:
        # The server comes first: once this process has started JAX, it holds the device.
        with ServerProcess(folder, *(f"--{name}={value}" for name, value in options.items())) as server:
            rates = {name: {"served": _served_rate(server.url, job)} for name, job in jobs.items()}
        device = context.describe_device()
        with engine_job.start(folder, context.toy, **options) as llm:
            llm.engine.warm_up(show_progress=False)
            for name, job in jobs.items():
                start = time.perf_counter()
                run_pagejax(llm, job)
                rates[name]["offline"] = sum(job.new_tokens) / (time.perf_counter() - start)
                print(
                    name
                    + ": {offline:.0f} output tokens/s offline, {served:.0f} served".format(**rates[name])
                )
    return {**device, "tokens_per_second": rates}


def _served_rate(url: str, job: Job) -> float:
    target = Target(base_url=url, extra_body={"temperature": 0, "ignore_eos": True})
    requests = [BenchRequest(prompt=prompt, max_tokens=count) for prompt, count in zip(*job, strict=True)]
    summary = summarize(asyncio.run(run_load(target, requests)))
    if summary["all"]["output_tokens"] != sum(job.new_tokens):
        raise SystemExit(f"Not all tokens came back: {summary['errors']}")
    return float(summary["all"]["output_tokens_per_second"])
