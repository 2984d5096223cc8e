"""The latency of short urgent requests on a saturated server, beside `fcfs` and beside an idle server.

    python -m benchmarks.server_urgent

Twice as many background clients as the server has slots keep it full. Urgent requests arrive among them as a
Poisson process. With so few of them, the p99 of TTFT is close to the worst case.
"""

import argparse
import asyncio
import dataclasses
import itertools
from typing import Any

from benchmarks.server_process import ServerProcess
from pagejax.runtime.cli.bench.client import Target, run_load, send
from pagejax.runtime.cli.bench.report import summarize
from pagejax.runtime.cli.bench.workload import make_workload
from pagejax.scheduler.simulation.workload import Lengths

TARGET_STEPS = 3
URGENT = -1


async def measure(
    server: ServerProcess, args: argparse.Namespace, priority: int, load: int
) -> dict[str, Any]:
    target = Target(base_url=server.url, model=args.model, extra_body={"temperature": 0, "ignore_eos": True})
    background = itertools.cycle(
        make_workload(num_prompts=2000, input_len=Lengths(32, 96), output_len=Lengths(16, 48), seed=1)
    )
    urgent = make_workload(
        num_prompts=args.requests,
        input_len=Lengths(8, 16),
        output_len=Lengths(8, 8),
        request_rate=args.rate,
        priority_mix={priority: 1},
    )
    async with target.session() as session:

        async def keep_busy() -> None:
            while (result := await send(session, target, next(background))).error is None:
                pass
            raise RuntimeError(result.error)

        async with asyncio.TaskGroup() as group:
            clients = [group.create_task(keep_busy()) for _ in range(load)]
            delay = 3 if load else 0  # past the first wave of prefills
            urgent = [dataclasses.replace(request, send_time=request.send_time + delay) for request in urgent]
            summary = summarize(await run_load(target, urgent))
            for client in clients:
                client.cancel()
    if summary["errors"]:
        raise RuntimeError(summary["errors"])
    return dict(summary["all"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=20, help="urgent requests in each case")
    parser.add_argument("--rate", type=float, default=1.0, help="urgent requests per second")
    parser.add_argument("--max_num_seqs", type=int, default=8)
    parser.add_argument("--max_num_batched_tokens", type=int, default=64)
    args, extra_flags = parser.parse_known_args()
    flags = [f"--{name}={getattr(args, name)}" for name in ("max_num_seqs", "max_num_batched_tokens")]
    flags += ["--noenable_prefix_caching", *extra_flags]  # every case sends the same urgent prompts
    load, cases = 2 * args.max_num_seqs, {}
    with ServerProcess(args.model, *flags) as server:
        cases["idle"] = asyncio.run(measure(server, args, 0, load=0))
        cases["saturated, priority"] = asyncio.run(measure(server, args, URGENT, load))
        in_time = server.metrics()(
            "time_to_first_token_steps_bucket", priority=str(URGENT), le=str(float(TARGET_STEPS))
        )
    with ServerProcess(args.model, *flags, "--scheduling_policy=fcfs") as server:
        cases["saturated, fcfs"] = asyncio.run(measure(server, args, 0, load))

    columns = list(itertools.product(("ttft", "itl"), ("p50", "p99")))
    print(" " * 20 + "".join(f"{f'{name.upper()} {p}, ms':>15}" for name, p in columns))
    for title, case in cases.items():
        print(f"{title:<20}" + "".join(f"{case[f'{name}_ms'][p]:>15.0f}" for name, p in columns))
    idle, ours, fcfs = (case["ttft_ms"]["p99"] for case in cases.values())
    print(f"p99 TTFT with priority: {ours / idle:.1f} times that of idle, {ours / fcfs:.3f} of that of fcfs")
    print(f"first token within {TARGET_STEPS} steps: {in_time:.0f} of {args.requests}   target all")


if __name__ == "__main__":
    main()
