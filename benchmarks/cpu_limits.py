"""On a CPU: the wait for the first text, the peak memory, and how time grows with the number of requests.

    python -m benchmarks.cpu_limits --parts first_text memory linear

The model must be downloaded already. Memory is the resident peak of this process, so it needs Linux or macOS.
"""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time

import jax
from huggingface_hub.constants import HF_HUB_CACHE

from benchmarks.cpu_workloads import Job, make_parser, random_job, report, run_pagejax
from pagejax import LLM
from pagejax.runtime.device.setup.blueprint import draw_up

GB = 2**30
NUM_PAGES = 512  # few enough that the job uses them all


def first_text(model: str) -> None:
    print("pagejax generate, with no program and no kernel compiled")
    command = [sys.executable, "-m", "pagejax", "generate", model, "--chat", "--prompt=What is JAX?"]
    with tempfile.TemporaryDirectory() as cache:
        start = time.perf_counter()
        caches = {"JAX_COMPILATION_CACHE_DIR": cache, "XDG_CACHE_HOME": cache, "HF_HUB_CACHE": HF_HUB_CACHE}
        environment = os.environ | caches
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
            assert process.stdout
            first_byte = process.stdout.read(1)
            seconds = time.perf_counter() - start
            process.stdout.read()
    if process.returncode or not first_byte:
        raise RuntimeError("pagejax generate failed.")
    report("seconds to the first text", seconds, at_most=30)


def memory(llm: LLM) -> None:
    print("Peak memory, compiling included, over 64 prompts of 128 tokens with 16 new tokens each")
    run_pagejax(llm, random_job([128] * 64, [16] * 64))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    weights = sum(leaf.nbytes for leaf in jax.tree.leaves(llm.params))
    pool = NUM_PAGES * draw_up(llm.engine.options).cache.page_bytes
    print(f"  peak {peak / GB:.2f} GB, weights {weights / GB:.2f} GB, KV pool {pool / GB:.2f} GB")
    report("GB beyond weights and pool", (peak - weights - pool) / GB, at_most=1)


def linear(llm: LLM) -> None:
    print("64 and 640 requests of 16 tokens with 8 new tokens each")
    small, large = (random_job([16] * count, [8] * count) for count in (64, 640))
    tens, ones = [], []
    for _ in range(3):  # both sides are timed for as long, so that noise hits them alike
        tens.append(sum(seconds_without_compiling(llm, small) for _ in range(10)))
        ones.append(seconds_without_compiling(llm, large))
    few, many = statistics.median(tens), statistics.median(ones)
    print(f"  ten jobs of 64: {few:.2f} s; one of 640: {many:.2f} s")
    report("time per request, 640 / 64", many / few, at_most=1.15)


def seconds_without_compiling(llm: LLM, job: Job) -> float:
    while True:
        compiled, start = llm.engine.compile_seconds, time.perf_counter()
        run_pagejax(llm, job)
        if llm.engine.compile_seconds == compiled:
            return time.perf_counter() - start


def main() -> None:
    parts = ("first_text", "memory", "linear")
    args = make_parser(__doc__, parts, parts).parse_args()
    if "first_text" in args.parts:
        first_text(args.model)
    if {"memory", "linear"} & set(args.parts):
        llm = LLM(args.model, dtype="float32", num_pages=NUM_PAGES)
        if "memory" in args.parts:
            memory(llm)
        if "linear" in args.parts:
            linear(llm)


if __name__ == "__main__":
    main()
