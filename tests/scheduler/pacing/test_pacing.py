"""The latency promise (S10) and aligned prefills (D7), under the checker and in simulated time."""

import math

import pytest

from pagejax.scheduler import Router, SchedulerConfig, StepCost
from pagejax.scheduler.pacing.cost import BucketCost
from pagejax.scheduler.simulation.simulator import simulate
from pagejax.scheduler.simulation.workload import synthetic_workload
from tests.scheduler.world import World

FLAT = {"step_ms": 1, "token_us": 1000, "context_us": 0, "attention_ns": 0}


def chunks_beside_a_decode(cost, promise=12.001, num_steps=3):
    world = World(max_inter_token_ms=promise, step_cost=cost)
    world.add("decode", [1], 40)
    world.step()
    world.add("long", [2] * 100, 1)
    plans = [world.step()[0] for _ in range(num_steps)]
    return [plan.scheduled[1].num_tokens for plan in plans], plans[-1].events[-1].reason


def test_a_chunk_is_what_fits_and_the_plan_says_so():
    reason = "max_inter_token_ms=12.001 leaves this step 11 tokens, which should take 12.0 ms"
    assert chunks_beside_a_decode(StepCost(**FLAT)) == ([10] * 3, reason)


def test_a_deeper_chunk_is_shorter():
    chunks, _ = chunks_beside_a_decode(StepCost(**FLAT | {"token_us": 0, "attention_ns": 50_000}))
    assert chunks == [20, 8, 6]


def test_a_step_fills_its_bucket():
    buckets = tuple(BucketCost(size, False) for size in (8, 16))
    assert chunks_beside_a_decode(StepCost(**FLAT, buckets=buckets))[0] == [7] * 3


@pytest.mark.parametrize("cost", [None, StepCost(**FLAT)])
def test_a_prefill_gets_a_page_whatever_it_costs(cost):
    """Once it runs, that is beside the token that every running request has."""
    assert chunks_beside_a_decode(cost, promise=1)[0] == [4, 5, 5]


def test_with_nobody_decoding_a_prefill_takes_the_whole_budget():
    world = World(max_inter_token_ms=1, step_cost=StepCost(**FLAT))
    world.add("long", [2] * 100, 1)
    assert world.step()[0].scheduled[0].num_tokens == 100


def test_a_promise_is_kept_at_any_depth():
    arrivals = synthetic_workload(6, math.inf, input_len=12000, output_len=40)

    def longest_gap(**options):
        config = SchedulerConfig(num_pages=8192, enable_prefix_caching=False, **options)
        return max(simulate(arrivals, config, 2).token_gaps[0])

    assert 0.029 < longest_gap(max_inter_token_ms=30) <= 0.03 < longest_gap() / 2


def both_decode():
    world = World(num_ranks=2, max_prefill_hold_steps=3)
    for name in "ab":
        world.add(name, [ord(name)], 20)
    world.step()
    return world


def starts(plans):
    return [item.request_id for plan in plans for item in plan.scheduled if item.admitted]


def test_a_request_waits_for_a_partner():
    world = both_decode()
    world.add("c", [3] * 9)
    assert world.step()[0].events == (("held", "c", "only 1 of 2 ranks could prefill; step 1 of at most 3"),)
    world.add("d", [4] * 9)
    assert starts(world.step()) == ["c", "d"]


@pytest.mark.parametrize(("priority", "num_held"), [(0, 3), (-1, 0)])
def test_it_waits_only_so_long_and_an_urgent_one_not_at_all(priority, num_held):
    world = both_decode()
    world.add("c", [3] * 9, priority=priority)
    assert [starts(world.step()) for _ in range(num_held + 1)] == [[]] * num_held + [["c"]]


def test_one_rank_has_nothing_to_align():
    with pytest.raises(ValueError, match="has no effect on one"):
        Router(SchedulerConfig(num_pages=4, max_prefill_hold_steps=1))


def test_holding_raises_the_throughput_of_eight_ranks():
    arrivals = synthetic_workload(200, math.inf, input_len=2000, output_len=80, length_spread=0.3)
    sizes = {"num_pages": 256, "page_size": 256, "max_num_seqs": 4}
    held, plain = (simulate(arrivals, SchedulerConfig(**sizes, max_prefill_hold_steps=n), 8) for n in (16, 0))
    assert held.output_tokens_per_second > 1.25 * plain.output_tokens_per_second
