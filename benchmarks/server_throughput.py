"""Throughput over HTTP, streamed, against `LLM.generate` on the same work.

    python -m benchmarks.server_throughput

The two take turns, so that a noisy machine slows them alike. The load generator runs on the same machine, and
its cost counts against HTTP. Both engines are in memory at once, so give an accelerator's pool `--num_pages`.
"""

import argparse
import asyncio
import statistics
import time

from benchmarks.server_process import ServerProcess
from pagejax.runtime.cli.bench.client import Target, run_load
from pagejax.runtime.cli.bench.report import summarize
from pagejax.runtime.cli.bench.workload import make_workload
from pagejax.runtime.cli.engine_flags import configure_jax
from pagejax.scheduler.simulation.workload import Lengths

TARGET = 0.9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=32)
    parser.add_argument("--input_len", type=int, default=16)
    parser.add_argument("--output_len", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--max_num_seqs", type=int, default=32)
    parser.add_argument("--max_num_batched_tokens", type=int, default=256)
    parser.add_argument("--num_pages", type=int, default=512)
    args = parser.parse_args()
    options = {name: getattr(args, name) for name in ("max_num_seqs", "max_num_batched_tokens", "num_pages")}
    configure_jax()  # the binary's compilation cache, so that only one of the two compiles
    from pagejax import LLM, SamplingParams

    params = SamplingParams(temperature=0, max_tokens=args.output_len, ignore_eos=True)
    lengths = {name: Lengths.parse(name, str(getattr(args, name))) for name in ("input_len", "output_len")}
    ratios = []
    flags = [f"--{name}={value}" for name, value in options.items()]
    with ServerProcess(args.model, *flags) as server, LLM(args.model, **options) as llm:
        llm.engine.warm_up(show_progress=False)
        target = Target(base_url=server.url, extra_body={"temperature": 0, "ignore_eos": True})
        for seed in range(-1, args.rounds):  # new prompts each round; round -1 only touches the memory
            count = args.requests if seed >= 0 else 2
            requests = make_workload(num_prompts=count, seed=seed + 1, **lengths)
            start = time.perf_counter()
            outputs = llm.generate([request.prompt for request in requests], params, use_tqdm=False)
            offline = sum(len(output.outputs[0].token_ids) for output in outputs) / (
                time.perf_counter() - start
            )
            served = summarize(asyncio.run(run_load(target, requests)))["all"]
            if served["output_tokens"] != count * args.output_len:
                raise RuntimeError(f"Not all tokens came back: {served}")
            if seed >= 0:
                ratios.append(served["output_tokens_per_second"] / offline)
                print(f"tok/s: LLM.generate {offline:.1f}, HTTP {served['output_tokens_per_second']:.1f}")
    print(
        f"HTTP over LLM.generate, median of {args.rounds}: {statistics.median(ratios):.2f}   target {TARGET}"
    )


if __name__ == "__main__":
    main()
