"""The latency promise, fair shares and aligned prefills, in simulated time for an 8B model on H100s.

python -m benchmarks.scheduler_service

Seeded, so the same on every machine. Steps overlap, as the engine's do. `engine_service` runs a real engine.
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from pagejax.scheduler import SchedulerConfig
from pagejax.scheduler.simulation.simulator import Simulation, percentile, simulate
from pagejax.scheduler.simulation.workload import Arrival, synthetic_workload


def run(arrivals: Sequence[Arrival], num_ranks: int = 1, **options: Any) -> Simulation:
    config = SchedulerConfig(num_pages=32768, enable_prefix_caching=False, **options)
    return simulate(arrivals, config, num_ranks, overlap_steps=True)


def of_tenant(tenant: str, arrivals: Sequence[Arrival], delay: float = 0) -> list[Arrival]:
    return [dataclasses.replace(each, tenant=tenant, time=each.time + delay) for each in arrivals]


def in_ms(counts: Counter[float]) -> str:
    return f"p50 {percentile(counts, 50) * 1e3:,.0f} ms, p99 {percentile(counts, 99) * 1e3:,.0f} ms"


def promise() -> None:
    print("A promise of 40 ms; prompts of 16,000 tokens on average, all at once")
    arrivals = synthetic_workload(60, math.inf, input_len=16000, output_len=256)
    runs = {f"budget {n}": run(arrivals, max_num_batched_tokens=n) for n in (2048, 512, 384, 320, 256)}
    own = run(arrivals, max_inter_token_ms=40)
    for name, result in (runs | {"promise": own}).items():
        print(f"  {name}: {result.output_tokens_per_second:.0f} tokens/s, gap {in_ms(result.token_gaps[0])}")
    best = max(r.output_tokens_per_second for r in runs.values() if percentile(r.token_gaps[0], 99) <= 0.048)
    print(f"  over the best budget that keeps it: {own.output_tokens_per_second / best:.2f} (target: 0.9)")


def fair() -> None:
    settings: dict[str, dict[str, Any]] = {
        "priority": {},
        "fair": {"policy": "fair"},
        "fair, as a newcomer": {"policy": "fair"},
        "fair, no cap on backlogs": {"policy": "fair", "max_background_prefill_tokens": 2048},
        "fair, 64 slots": {"policy": "fair", "max_num_seqs": 64},
    }
    lights = {
        name: of_tenant("light", synthetic_workload(200, 5, seed=1, **lengths))
        for name, lengths in {"about 512": {}, "128": {"input_len": 128, "length_spread": 0}}.items()
    }
    for count, input_len, output_len in ((2000, 512, 128), (400, 4096, 128), (2000, 128, 512)):
        flood = synthetic_workload(count, math.inf, seed=2, input_len=input_len, output_len=output_len)
        for prompts, light in lights.items():
            print(f"5 prompts of {prompts} a second, beside {count} of {input_len} in and {output_len} out")
            idle = percentile(run(light).ttft(), 99)
            for name, options in settings.items():
                # The flood begins 3 s after the light tenant does, or 3 s before.
                lead = -3 if "newcomer" in name else 3
                both = of_tenant("light", light, max(-lead, 0)) + of_tenant("flood", flood, max(lead, 0))
                result = run(both, **options)
                ttft = result.tenant_ttft("light")
                print(
                    f"  {name}: TTFT {in_ms(ttft)}, {percentile(ttft, 99) / idle:.2f} times the idle p99 "
                    f"(target: 2); {result.output_tokens_per_second:.0f} tokens/s"
                )
    print("Two tenants that saturate, with weights 3 and 1 and prompts of 200 and 1,000")
    a = of_tenant("a", synthetic_workload(1500, math.inf, seed=1, input_len=200, output_len=200))
    b = of_tenant("b", synthetic_workload(500, math.inf, seed=2, input_len=1000, output_len=50))
    result = run(a + b, policy="fair", tenant_weights={"a": 3}, max_num_seqs=64)
    print(f"  shares: {result.share_of('a'):.1%} and {result.share_of('b'):.1%} (target: within 5% of each)")


def aligned() -> None:
    for load, count, rate in (("all at once", 1200, math.inf), ("15 requests a second", 600, 15)):
        print(f"8 ranks of 32, prompts of 4,096 and outputs of 512 on average, {load}")
        arrivals = synthetic_workload(count, rate, input_len=4096, output_len=512, length_spread=0.3)
        runs = {
            steps: run(arrivals, 8, max_num_seqs=32, max_prefill_hold_steps=steps) for steps in (0, 16, 48)
        }
        for steps, result in runs.items():
            ratio = result.output_tokens_per_second / runs[0].output_tokens_per_second
            gaps = result.token_gaps[0]
            mean_gap = sum(gap * count for gap, count in gaps.items()) / gaps.total()
            print(
                f"  hold {steps}: {ratio:.2f} times the throughput, TTFT {in_ms(result.ttft())}, "
                f"mean gap {mean_gap * 1e3:.0f} ms"
            )


if __name__ == "__main__":
    promise()
    fair()
    aligned()
