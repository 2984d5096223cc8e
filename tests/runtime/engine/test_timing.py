"""The fit and the pacer, with the real scheduler, on a device whose costs are known and noisy."""

import logging
import math
import random
import statistics

import pytest

from pagejax.runtime.engine.timing.pacer import Pacer
from pagejax.scheduler import Request, Router, SchedulerConfig, StepCost
from pagejax.scheduler.pacing.cost import BucketCost, Work
from pagejax.scheduler.simulation.workload import synthetic_workload

BUCKETS = tuple(BucketCost(size, False) for size in (64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048))


def gaps_under(promise, num_ranks=1, slowdown=lambda step: 1):
    """One step in a hundred stalls, which is left out of the result."""
    config = SchedulerConfig(num_pages=1024, page_size=256, max_inter_token_ms=promise)
    router, pacer, device = Router(config, num_ranks), Pacer(config, BUCKETS), StepCost(buckets=BUCKETS)
    for index, arrival in enumerate(synthetic_workload(12 * num_ranks, math.inf, input_len=12000)):
        router.add(Request(str(index), arrival.prompt(index), 60))
    rng, now, gaps, step = random.Random(0), 0.0, [], 0
    while router.has_unfinished_requests():
        router.step_cost, step = pacer.cost, step + 1
        plans = router.schedule()
        seconds = max(device.rank_seconds([Work.of(plan, config) for plan in plans]))
        seconds *= rng.uniform(0.95, 1.05) * slowdown(step)
        start, now = now, now + seconds + (step % 100 == 0)
        pacer.add_step(start, now, plans, is_typical=True)
        router.commit(plans, {item.request_id: [0] for plan in plans for item in plan.scheduled})
        if any(plan.scheduled.chunks for plan in plans) and any(p.scheduled.decodes.slots for p in plans):
            gaps.append(seconds * 1e3)
    return gaps


@pytest.mark.parametrize("num_ranks", [1, 2])
def test_it_learns_to_keep_the_promise_and_to_use_it(num_ranks, caplog):
    with caplog.at_level(logging.WARNING, "pagejax"):
        gaps = sorted(gaps_under(30, num_ranks))
    assert gaps[len(gaps) * 99 // 100] <= 30 * 1.05 and gaps[len(gaps) // 2] >= 30 * 0.75
    assert not caplog.messages


def test_it_follows_a_device_that_slows_down():
    gaps = gaps_under(30, slowdown=lambda step: 1.5 if step > 100 else 1)
    assert max(gaps) > 36 > max(gaps[110:]) and statistics.median(gaps[110:]) >= 30 * 0.75
