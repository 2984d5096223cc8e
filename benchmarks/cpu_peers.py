"""pagejax beside transformers and llama.cpp on a CPU, all greedy in float32.

    python -m benchmarks.cpu_peers --parts batch     # 32 prompts of 128 tokens, 64 new each
    python -m benchmarks.cpu_peers --parts stream    # the decode rate of one request
    python -m benchmarks.cpu_peers --parts mixed --rounds 1   # 64 requests: prompts 16-512, outputs 8-128

A peer that is not installed is skipped. The engines take turns, so that a noisy machine slows them alike,
and a figure is the median round. Compiling is not timed. Each peer's tokens are compared with ours.
"""

import argparse
import functools
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download

from benchmarks.cpu_workloads import Job, make_parser, random_job, report, run_pagejax
from pagejax import LLM

Runner = Callable[[Job], list[list[int]]]

PEERS = ("generate", "continuous", "llama.cpp", "llama.cpp-flash")  # flash attention wins only at times


def folder_of(model: str) -> Path:
    if Path(model).is_dir():
        return Path(model)
    return Path(snapshot_download(model, allow_patterns=["config.json", "*.safetensors"]))


def load_peer(name: str, args: argparse.Namespace) -> Runner:
    folder = folder_of(args.model)
    if name.startswith("llama.cpp"):
        from benchmarks.cpu_llama import Gguf, LlamaCpp

        return LlamaCpp(Gguf(folder), args.threads, name.endswith("flash"), args.llama_kv_dtype)
    from benchmarks.cpu_transformers import CPU_BATCHING, ContinuousBatching, Generate, load

    if name == "generate":
        return Generate(load(folder, args.threads), args.generate_mixed_batch_size)
    return ContinuousBatching(load(folder, args.threads), CPU_BATCHING)


def race(runners: dict[str, Runner], job: Job, rounds: int, *llms: LLM) -> dict[str, float]:
    """The median seconds of each runner. Tokens are compared with the first one's."""
    samples: dict[str, list[float]] = {name: [] for name in runners}
    tokens = {}
    for run in runners.values():  # allocations and lazy set-up
        run(Job([prompt[:2] for prompt in job.prompts], [2] * len(job.prompts)))
    for _ in range(rounds):
        for name, run in runners.items():
            compiled = None
            # A run that compiled is taken again.
            while compiled != (so_far := [llm.engine.compile_seconds for llm in llms]):
                compiled, start = so_far, time.perf_counter()
                tokens[name] = run(job)
            samples[name].append(time.perf_counter() - start)
    first = next(iter(runners))
    for name, outputs in tokens.items():
        if list(map(len, outputs)) != job.new_tokens:
            raise RuntimeError(f"{name} did not generate the tokens that were asked for.")
        num_same = sum(own == ours for own, ours in zip(outputs, tokens[first], strict=True))
        seconds = statistics.median(samples[name])
        print(
            f"  {name:<20} {seconds:6.2f} s  {sum(job.new_tokens) / seconds:6.1f} new tokens/s  "
            f"{num_same} of {len(outputs)} outputs equal {first}'s",
            flush=True,
        )
    return {name: statistics.median(own) for name, own in samples.items()}


def race_decodes(runners: dict[str, Runner], count: int, rounds: int, *llms: LLM) -> dict[str, float]:
    """The seconds of one request's decodes, without its prefill."""
    print("One prompt of 128 tokens, 1 new token")
    prefill = race(runners, random_job([128], [1]), rounds, *llms)
    print(f"One prompt of 128 tokens, {count + 1} new tokens")
    whole = race(runners, random_job([128], [count + 1]), rounds, *llms)
    decodes = {name: whole[name] - prefill[name] for name in runners}
    print(f"The {count} decodes:", ", ".join(f"{name} {count / own:.1f}/s" for name, own in decodes.items()))
    return decodes


def report_speed(seconds: dict[str, float], peer: str, target: float) -> None:
    if variants := [own for name, own in seconds.items() if name.startswith(peer)]:
        report(f"speed against {peer}", min(variants) / seconds["pagejax"], at_least=target)


def main() -> None:
    parser = make_parser(__doc__, ("batch", "stream", "mixed"), ("batch", "stream"))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="of the peers")
    parser.add_argument("--generate_mixed_batch_size", type=int, default=16)
    parser.add_argument("--llama_kv_dtype", choices=("float32", "float16"), default="float32")
    args = parser.parse_args()

    llm = LLM(args.model, dtype="float32")
    runners: dict[str, Runner] = {"pagejax": functools.partial(run_pagejax, llm)}
    for name in args.peers:
        try:
            runners[name] = load_peer(name, args)
        except ImportError as error:
            print(f"Skipping {name}: {error}. To include it: pip install torch gguf llama-cpp-python")

    if "batch" in args.parts:
        print("32 prompts of 128 tokens, 64 new tokens each")
        seconds = race(runners, random_job([128] * 32, [64] * 32), args.rounds, llm)
        report_speed(seconds, "generate", 1.0)
        if peers := seconds.keys() - {"pagejax"}:
            fastest = min(seconds[name] for name in peers)
            report("speed against the fastest peer", fastest / seconds["pagejax"], at_least=1.1)
    if "stream" in args.parts:
        report_speed(race_decodes(runners, 64, args.rounds, llm), "llama.cpp", 0.9)
    if "mixed" in args.parts:
        print("64 requests with prompts of 16 to 512 tokens and 8 to 128 new tokens")
        rng = np.random.default_rng(0)
        job = random_job(rng.integers(16, 513, 64).tolist(), rng.integers(8, 129, 64).tolist())
        report_speed(race(runners, job, args.rounds, llm), "generate", 2.0)


if __name__ == "__main__":
    main()
