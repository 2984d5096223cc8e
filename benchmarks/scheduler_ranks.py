"""The host's cost per step as ranks are added, and the simulator's speed.

    python benchmarks/scheduler_ranks.py           # 8, 64 and 256 ranks
    python benchmarks/scheduler_ranks.py --replay  # 100,000 requests on 64 ranks; takes minutes

One scheduler keeps up for as long as its cost stays below the device's step, which it overlaps with.
"""

import statistics
import time
from array import array

from absl import app, flags

from pagejax.scheduler import Request, Router, SchedulerConfig
from pagejax.scheduler.simulation.simulator import StepCost, simulate
from pagejax.scheduler.simulation.workload import synthetic_workload

_REPLAY = flags.DEFINE_bool("replay", False, "Time the simulator on 100,000 requests and 64 ranks instead.")
NUM_WARMUP_STEPS, NUM_STEPS = 45, 20


def measure(num_ranks: int, num_running: int) -> None:
    """Keeps every slot busy with chat requests that come and go. `add` is not timed."""
    config, cost = SchedulerConfig(num_pages=64 * num_running, max_num_seqs=num_running), StepCost()
    router = Router(config, num_ranks)
    arrivals = synthetic_workload(num_running * num_ranks * 5 // 4, 1, input_len=256, output_len=256)
    for index, arrival in enumerate(arrivals):
        # The first wave is pinned, which only makes the warm-up quick. The measured admissions are routed.
        pin = index % num_ranks if index < num_running * num_ranks else None
        prompt = arrival.prompt(index)[: 16 * config.num_pages // 2]
        router.add(Request(str(index), prompt, min(arrival.output_tokens, 2048), dp_rank=pin, dp_relax=False))
    decoded = [array("i", [0]) * num_running] * num_ranks
    host_ms, device_ms, num_items, num_admitted = [], [], 0, 0
    for step in range(NUM_WARMUP_STEPS + NUM_STEPS):
        start = time.process_time()
        plans = router.schedule()
        seconds = time.process_time() - start
        tokens = {item.request_id: (0,) for plan in plans for item in plan.scheduled.chunks}
        start = time.process_time()
        router.commit(plans, tokens, decoded)
        seconds += time.process_time() - start
        if step >= NUM_WARMUP_STEPS:
            host_ms.append(seconds * 1e3)
            device_ms.append(max(map(cost.seconds, plans)) * 1e3)
            num_items += sum(len(plan.scheduled) for plan in plans)
            num_admitted += sum(item.admitted for plan in plans for item in plan.scheduled.chunks)
    host, device = statistics.mean(host_ms), statistics.mean(device_ms)
    counts = f"{num_ranks:6}{num_items / NUM_STEPS:9.0f}{num_admitted / NUM_STEPS:10.1f}"
    print(f"{counts}{host:9.2f}{device:21.1f}{host / device:15.2f}", flush=True)


def replay() -> None:
    arrivals = synthetic_workload(
        100_000, 1500, priority_mix={0: 1, 1: 4}, num_prefixes=64, shared_prefix_len=512
    )
    start = time.process_time()
    run = simulate(arrivals, SchedulerConfig(num_pages=8192), num_ranks=64)
    seconds = time.process_time() - start
    print(
        f"{len(run.outcomes)} requests on 64 ranks, {run.num_steps} steps: {seconds:.0f} s (target: minutes)"
    )


def main(_: list[str]) -> None:
    if _REPLAY.value:
        replay()
        return
    print(" ranks  running  admitted  host ms  simulated device ms  host / device (keeps up below 1)")
    for num_running in (32, 256):
        for num_ranks in (1, 8, 64, 256):
            measure(num_ranks, num_running)


if __name__ == "__main__":
    app.run(main)
