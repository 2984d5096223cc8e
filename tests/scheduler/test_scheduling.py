"""Scenarios on one rank. `World` holds each step to every rule, and each output to the request's solo run."""

import random

import pytest

from tests.scheduler.world import World

both_modes = pytest.mark.parametrize("overlap", [False, True])


def chunks(plan):
    return {item.request_id: item.num_tokens for item in plan.scheduled}


def reasons(plan, kind):
    return {event.request_id: event.reason for event in plan.events if event.kind == kind}


@both_modes
def test_the_later_of_two_equals_is_evicted(overlap):
    world = World(num_pages=4)
    a, b = world.add("A", [1] * 8), world.add("B", [2] * 8)
    world.drain(overlap)
    assert (a.num_preemptions, b.num_preemptions, world.finish_order) == (0, 1, ["A", "B"])


def test_evicting_a_request_that_was_admitted_first_skips_nobody():
    world = World(num_pages=3)
    world.add("A", [1], priority=9)
    world.step()
    world.add("B", [2] * 4)
    world.add("C", [3])
    world.step()
    (plan,) = world.step()
    assert chunks(plan) == {"B": 1, "C": 1}
    assert reasons(plan, "preempted") == {"A": "evicted for request B, which needed 1 page"}
    world.drain()


@both_modes
@pytest.mark.parametrize(("priority", "expected"), [(0, "urgent"), (5, "job")])
def test_only_a_more_urgent_request_takes_the_slot(priority, expected, overlap):
    world = World(num_pages=256, max_num_seqs=1)
    job = world.add("job", [1] * 4, max_tokens=1000 if overlap and not priority else 50, priority=5)
    world.step()
    world.schedule() if overlap else world.step()
    world.add("urgent", [2] * 4, priority=priority)
    (plan,) = world.schedule()
    assert list(chunks(plan)) == [expected]
    world.drain(overlap)
    assert job.num_preemptions == (expected == "urgent")


def test_nobody_is_evicted_unless_that_lets_the_urgent_request_in():
    world = World(num_pages=6)
    world.add("first", [1] * 9, priority=-1)
    background = world.add("background", [2], priority=5)
    world.step()
    world.add("urgent", [3] * 16)
    world.add("small", [4], priority=1)
    assert list(chunks(world.step()[0])) == ["first", "background"]  # and "small" may not pass
    world.drain()
    assert background.num_preemptions == 0


def test_a_shared_page_counts_only_if_it_comes_free():
    world = World(num_pages=6)
    for name in "ABC":
        world.add(name, [1] * 12 + [ord(name)], priority=1)
        world.step()
    world.add("urgent", [2] * 8)
    assert set(world.step()[0].preempted) == {"B", "C"}
    world.drain()


@pytest.mark.parametrize(("policy", "ends"), [("aging", True), ("priority", False)])
def test_aging_bounds_the_wait_under_an_endless_urgent_stream(policy, ends):
    world = World(max_num_seqs=1, policy=policy, aging_seconds=10)
    background = world.add("background", [1], max_tokens=5, priority=3)
    # A step is a second. Only the 30 that arrive within 3 * 10 seconds go first, for 2 steps each.
    for now in range(30 * 2 + 5):
        world.add(f"urgent{now}", [2], max_tokens=2, arrival_time=now)
        world.step()
    assert background.ended == ends


@pytest.mark.parametrize(
    ("options", "order"),
    [
        ({"policy": "priority"}, "bca"),
        ({"policy": "aging", "aging_seconds": 3}, "bac"),
        ({"policy": "deadline", "default_deadline_seconds": 20}, "cab"),
        ({"policy": lambda request: (-request.max_tokens, request.request_id)}, "acb"),
    ],
)
def test_policies(options, order):
    world = World(max_num_seqs=1, **options)
    world.add("a", [1], 3, priority=1, arrival_time=0)
    world.add("b", [2], 1, priority=0, arrival_time=2, deadline=30)
    world.add("c", [3], 3, priority=0, arrival_time=4, deadline=10)
    world.drain()
    assert "".join(world.finish_order) == order


@both_modes
def test_with_ample_pages_each_token_is_computed_once(overlap):
    world = World(max_num_batched_tokens=32)
    a, b = world.add("a", [1] * 50), world.add("b", [2] * 120)
    world.drain(overlap)
    assert (a.num_computed, b.num_computed, a.num_preemptions + b.num_preemptions) == (53, 123, 0)


def test_a_request_that_can_never_fit_is_refused_with_the_numbers():
    world = World(num_pages=8)
    with pytest.raises(ValueError, match=r"40 tokens.*holds 32"):
        world.add("large", [1] * 40, max_tokens=1)
    world.add("small", [1] * 4)
    world.add("exact", [2] * 29, max_tokens=4)
    world.drain()
    assert world.finish_order == ["small", "exact"]


@both_modes
def test_thirty_requests_in_a_cache_for_two(overlap):
    world = World(num_pages=6)
    for index in range(30):
        world.add(str(index), [index] * 5, max_tokens=8)
    assert world.drain(overlap) <= 30 * 8
    assert world.finish_order == [str(index) for index in range(30)]


def test_only_the_last_of_three_gives_way_for_two_free_pages():
    world = World(num_pages=5)
    for name in "abc":
        world.add(name, [ord(name)] * 4)
    world.step()
    (plan,) = world.step()
    assert (list(chunks(plan)), plan.preempted) == (["a", "b"], ("c",))
    world.drain()


def test_no_page_is_lost_over_a_hundred_rounds_with_aborts():
    world, rng = World(num_pages=8), random.Random(0)
    for _ in range(100):
        for name in "abc":
            world.add(name, rng.choices([1, 2], k=rng.randint(1, 12)))
        world.step()
        world.schedule()
        world.abort(rng.choice("abcd"))
        world.drain()
        (rank,) = world.router.stats().ranks
        assert (rank.num_held_pages, rank.num_free_pages + rank.num_cached_pages) == (0, 8)


def test_aborting_twice_in_flight_disturbs_nobody_even_if_the_id_returns():
    world = World()
    world.add("A", [1] * 6)
    world.add("B", [2] * 6)
    world.schedule()
    world.abort("A")
    world.abort("A")
    again = world.add("A", [3] * 6, max_tokens=5)
    assert world.commit() == []
    assert again.output == []
    world.drain()
    assert world.finish_order == ["B", "A"]


def test_the_slot_of_a_request_whose_last_token_is_in_flight_is_free():
    world = World(num_pages=2, max_num_seqs=1)
    world.add("a", [1] * 8, max_tokens=1)
    world.add("b", [2] * 8, max_tokens=1)
    world.schedule()
    (plan,) = world.schedule()
    assert (chunks(plan), plan.preempted) == ({"b": 8}, ())
    assert (world.commit(), world.commit()) == (["a"], ["b"])


@pytest.mark.parametrize(("priority", "is_admitted"), [(0, False), (-1, True)])
def test_headroom_binds_only_a_request_behind_all_others(priority, is_admitted):
    world = World(num_pages=4, headroom_pages=2)
    world.add("a", [1])
    world.step()
    world.add("b", [2] * 5, priority=priority)
    assert ("b" in chunks(world.step()[0])) == is_admitted


def test_background_prefill_is_capped_while_an_urgent_request_decodes_on_any_rank():
    world = World(num_ranks=2, max_background_prefill_tokens=10)
    world.add("urgent", [1], max_tokens=3, dp_rank=0)
    world.step()
    world.add("batch", [2] * 100, priority=1, dp_rank=1)
    assert [chunks(world.step()[1]) for _ in range(3)] == [{"batch": 10}, {"batch": 10}, {"batch": 80}]


@pytest.mark.parametrize("policy", ["priority", "fcfs", "aging", "deadline"])
def test_arriving_later_does_not_make_a_request_background(policy):
    world = World(policy=policy, max_background_prefill_tokens=10)
    world.add("a", [1], arrival_time=0.5)
    world.step()
    world.add("b", [2] * 100, arrival_time=7.25)
    assert chunks(world.step()[0]) == {"a": 1, "b": 100}


def test_max_tokens_0_computes_the_prompt_and_samples_nothing():
    world = World(max_num_batched_tokens=8)
    world.add("a", [1] * 12, max_tokens=0)
    assert [world.step()[0].scheduled[0].num_samples for _ in range(2)] == [0, 0]
    assert world.finish_order == ["a"]
