"""The quality of the scheduler's decisions, in simulated time. Seeded, so the same on every machine.

python benchmarks/scheduler_workloads.py
"""

import math

from pagejax.scheduler import SchedulerConfig
from pagejax.scheduler.simulation.simulator import Simulation, percentile, round_robin, simulate
from pagejax.scheduler.simulation.workload import synthetic_workload


def report(title: str, runs: dict[str, Simulation], priority: int | None = None) -> None:
    print(f"\n{title}")
    print(f"{'':24}{'tokens/s':>10}{'TTFT p50':>10}{'TTFT p99':>10}{'gap p99':>10}{'hits':>8}{'balance':>9}")
    for name, run in runs.items():
        ttft, gaps = run.ttft(priority), run.token_gaps[priority or 0]
        times = [percentile(ttft, 50), percentile(ttft, 99), percentile(gaps, 99)]
        cells = "".join(f"{seconds * 1e3:7.0f} ms" for seconds in times)
        shares = f"{run.cache_hit_share:8.1%}{run.rank_balance:9.1%}"
        print(f"{name:24}{run.output_tokens_per_second:10.0f}{cells}{shares}")


def recomputation() -> None:
    print("Saturated chat, where pages are the limit: the share of tokens that are computed twice")
    for num_ranks, target in [(1, 0.03), (4, 0.08)]:
        arrivals = synthetic_workload(
            1000 * num_ranks, math.inf, input_len=300, output_len=300, length_spread=0.8
        )
        shares = [
            simulate(
                arrivals, SchedulerConfig(num_pages=2048, headroom_pages=headroom), num_ranks
            ).recomputed_share
            for headroom in (2, 0)
        ]
        print(
            f"  {num_ranks} rank(s): {shares[0]:.2%} (target: < {target:.0%}); no headroom: {shares[1]:.2%}"
        )


def routing() -> None:
    config, num_ranks = SchedulerConfig(num_pages=8192), 8
    for load, rate in [("35 requests a second", 35), ("all at once", math.inf)]:
        arrivals = synthetic_workload(
            2500, rate, input_len=256, length_spread=1.0, num_prefixes=128, shared_prefix_len=4096
        )
        runs = {
            "router": simulate(arrivals, config, num_ranks),
            "round-robin": simulate(round_robin(arrivals, num_ranks), config, num_ranks),
        }
        report(f"128 prefixes of 4,096 tokens with Zipf popularity, 8 ranks, {load}", runs)
        ratio = runs["router"].output_tokens_per_second / runs["round-robin"].output_tokens_per_second
        print(f"router / round-robin: {ratio:.2f} times the throughput")


def tiers() -> None:
    arrivals = synthetic_workload(1500, 30, input_len=1024, priority_mix={0: 1, 1: 29})
    configs = {
        "priority": SchedulerConfig(num_pages=8192),
        "priority, no cap": SchedulerConfig(num_pages=8192, max_background_prefill_tokens=2048),
        "fcfs": SchedulerConfig(num_pages=8192, policy="fcfs"),
    }
    runs = {name: simulate(arrivals, config) for name, config in configs.items()}
    report("An overloaded rank: latencies of the one request in 30 that is urgent", runs, priority=0)


if __name__ == "__main__":
    recomputation()
    routing()
    tiers()
