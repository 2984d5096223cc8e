"""Fair shares (S9): examples under the checker, and the shares that come of them in simulated time."""

import dataclasses
import math
from collections import Counter

import pytest

from pagejax.scheduler import Request, Router, SchedulerConfig
from pagejax.scheduler.simulation.simulator import percentile, simulate
from pagejax.scheduler.simulation.workload import Arrival, synthetic_workload
from tests.scheduler.accounts import WATCHFUL_STEPS
from tests.scheduler.world import World
from tests.support.lines import count_lines


def flooded(**options):
    world = World(policy="fair", max_num_seqs=2, **options)
    for index in range(20):
        world.add(f"a{index}", [index] * 4, 6, tenant="a")
    world.step()
    return world


def test_a_newcomer_evicts_the_later_half_and_says_why():
    world = flooded()
    world.add("b", [30] * 4, 2, tenant="b")
    (plan,) = world.step()
    assert ([item.request_id for item in plan.scheduled], plan.preempted) == (["a0", "b"], ("a1",))
    reason = "tenant b, of weight 1, was due at virtual time 0 and paid for 6 tokens in advance"
    assert ("charged", "b", reason) in plan.events


def test_priority_comes_first_and_has_its_own_accounts():
    world = flooded()
    world.add("background", [30], 1, tenant="b", priority=1)
    world.add("urgent", [31], 1, tenant="a", priority=-1)
    world.drain()
    assert (world.finish_order[0], world.finish_order[-1]) == ("urgent", "background")


def test_an_aborted_backlog_costs_nothing():
    world = flooded()
    for index in range(2, 20):
        world.abort(f"a{index}")
    assert world.add("again", [30], 1, tenant="a").order[0] == (0, 20)


def test_the_step_of_one_that_passed_ends_with_it():
    world = World(policy="fair", max_num_batched_tokens=32)
    world.add("a0", [1] * 4, 9, tenant="a")
    world.add("a1", [2] * 100, 1, tenant="a")
    world.step()
    world.add("b", [3] * 10, 2, tenant="b")
    (plan,) = world.step()
    assert [item.num_tokens for item in plan.scheduled] == [1, 10, 1]
    assert ("limited", "a1", "this step ends with request b, whose tenant has used less") in plan.events
    assert [item.num_tokens for item in world.step()[0].scheduled] == [1, 1, 30]


def with_a_backlog(**standing):
    world = World(policy="fair", max_num_seqs=4, max_background_prefill_tokens=6)
    for index in range(5):
        world.add(f"a{index}", [index] * 20, 1, tenant="a", **standing)
    return world


def sizes(plans):
    return {item.request_id: item.num_tokens for item in plans[0].scheduled}


def test_a_backlog_is_background_work_only_beside_a_light_tenant():
    assert sizes(with_a_backlog().step()) == dict.fromkeys(["a0", "a1", "a2", "a3"], 20)
    world = with_a_backlog()
    world.add("b", [9] * 20, 1, tenant="b")
    plans = world.step()
    assert sizes(plans) == {"a0": 6, "b": 20}
    assert [event.request_id for event in plans[0].events if "background work" in event.reason] == ["a0"]
    world.drain()


def test_what_a_capped_backlog_leaves_does_not_go_to_less_urgent_work():
    world = with_a_backlog(priority=-1)
    world.add("b", [9] * 20, 1, tenant="b")
    assert sizes(world.step()) == {"a0": 6}


def test_the_cap_lapses_when_the_light_tenant_has_gone():
    router = Router(SchedulerConfig(num_pages=256, policy="fair", max_background_prefill_tokens=2))
    router.add(Request("b", [101], 0, tenant="b"))
    for index in range(100):
        router.add(Request(f"a{index}", [index] * 200, 0, tenant="a"))
    found = []
    for _ in range(WATCHFUL_STEPS + 1):
        router.commit(plans := router.schedule(), {})
        found.append(sum(sizes(plans).values()))
    assert set(found[1:-1]) == {2} and found[-1] == 2048


@pytest.mark.parametrize("tenants", ["a", "abc", "aaaaaaaaab"])
def test_a_load_that_the_server_can_bear_is_not_capped(tenants):
    """Nine tenths of its capacity, which is more than it has under the cap."""
    arrivals = synthetic_workload(400, 38)
    arrivals = [dataclasses.replace(a, tenant=tenants[i % len(tenants)]) for i, a in enumerate(arrivals)]
    config = SchedulerConfig(num_pages=16384, policy="fair", enable_prefix_caching=False)
    assert percentile(simulate(arrivals, config).ttft(), 99) < 1


def test_shares_follow_the_tokens_that_are_really_used():
    """Both keep ten requests open. One asks for 200 tokens and stops after 4."""
    router = Router(SchedulerConfig(num_pages=256, max_num_seqs=4, policy="fair", tenant_weights={"a": 3}))
    num_ended, shapes = Counter(), {"a": (200, [7]), "b": (4, [])}
    ids = (str(number) for number in range(10**6))

    def send(tenant):
        max_tokens, stops = shapes[tenant]
        router.add(Request(f"{tenant} {next(ids)}", [1] * 8, max_tokens, stop_token_ids=stops, tenant=tenant))

    for tenant in "ab" * 10:
        send(tenant)
    for step in range(1200):
        plans = router.schedule()
        sampled = {item.request_id: [7 if item.start >= 10 else 0] for item in plans[0].scheduled}
        for name in router.commit(plans, sampled):
            num_ended[name[0]] += step >= 600  # once the first, wrong guesses have passed
            send(name[0])
    assert num_ended["a"] / num_ended["b"] == pytest.approx(3, rel=0.05)


@pytest.mark.parametrize(("num_slots", "flood_len", "light_len"), [(4, 64, 64), (256, 512, 512)])
def test_a_light_tenant_hardly_notices_a_flood(num_slots, flood_len, light_len):
    flood = [Arrival(0, flood_len, 16, tenant="flood")] * 400
    light = [Arrival(0.1 * index, light_len, 4, tenant="light") for index in range(8)]

    def worst(arrivals, policy):
        run = simulate(arrivals, SchedulerConfig(num_pages=16384, max_num_seqs=num_slots, policy=policy))
        return percentile(run.tenant_ttft("light"), 99)

    idle = worst(light, "fair")
    assert worst(flood + light, "fair") < 2 * idle < worst(flood + light, "priority") / 100


def test_one_tenant_is_served_in_the_order_of_arrival():
    arrivals = [dataclasses.replace(a, tenant="a") for a in synthetic_workload(40, math.inf, output_len=16)]
    fair, plain = (
        simulate(arrivals, SchedulerConfig(num_pages=256, max_num_seqs=8, policy=policy))
        for policy in ("fair", "priority")
    )
    assert fair.outcomes == plain.outcomes


def test_tenants_that_are_gone_are_forgotten():
    router = Router(SchedulerConfig(num_pages=8, policy="fair"))
    router.add(Request("stays", [1], tenant="a"))
    for index in range(1000):
        router.add(Request("goes", [1], tenant=str(index)))
        router.abort("goes")
    assert len(router._shares._clocks[0].accounts) < 100


def test_no_rule_runs_python_per_request_in_a_steady_step():
    """Rank 1 has a free slot, so the waiting request is held."""

    def lines(num_seqs):
        options = {"policy": "fair", "max_inter_token_ms": 1e6, "max_prefill_hold_steps": 9}
        router = Router(SchedulerConfig(num_pages=256, max_num_seqs=num_seqs, **options), num_ranks=2)
        names = [str(index) for index in range(2 * num_seqs - 1)]
        for name in names:
            router.add(Request(name, [1], 15, tenant=name))
        router.commit(router.schedule(), {name: [7] for name in names})
        router.add(Request("held", [1]))

        def step():
            plans = router.schedule()
            assert plans[1].events[0].kind == "held"
            router.commit(plans, {}, [[7] * num_seqs] * 2)

        step()
        return count_lines(step)

    assert lines(2) == lines(64)
