"""Pages behind a window. A page holds 4 tokens, and has a part that sees all and two that see 4."""

import pytest

from pagejax.scheduler import Request, Scheduler, SchedulerConfig
from tests.scheduler.world import World

WINDOWS = (None, 4, 4)


def tokens(count, stem=0):
    return [stem] * count


def test_a_long_request_runs_in_a_pool_that_could_not_hold_it_whole():
    world = World(num_pages=8, windows=WINDOWS, max_num_seqs=1, max_num_batched_tokens=4)
    assert world.router.max_sequence_len == 72  # 18 parts, beside twice 3 for the window and a chunk
    world.add("a", tokens(40), max_tokens=33)
    world.drain(overlap=True)
    assert world.all["a"].num_preemptions == 0
    with pytest.raises(ValueError, match="needs room for 73 tokens, but the KV cache holds 72"):
        world.add("b", tokens(40), max_tokens=34)


def test_what_a_window_leaves_lets_a_blocked_request_in():
    world = World(num_pages=8, windows=WINDOWS)
    world.add("a", tokens(24), max_tokens=4)
    world.add("b", tokens(12, stem=1))
    assert [item.request_id for item in world.step()[0].scheduled] == ["a"]
    assert [item.request_id for item in world.step()[0].scheduled] == ["a", "b"]


def test_a_hit_needs_only_the_window_before_it():
    world = World(num_pages=8, windows=WINDOWS, max_num_seqs=1, max_num_batched_tokens=4)
    world.add("a", tokens(48), max_tokens=1)
    world.drain()
    world.add("next turn", tokens(48) + tokens(2, stem=1), max_tokens=1)
    assert world.step()[0].scheduled[0].start == 48


def test_a_hit_whose_window_is_gone_falls_back_and_says_so():
    world = World(num_pages=8, windows=WINDOWS, max_num_seqs=1, max_num_batched_tokens=4)
    world.add("a", tokens(48), max_tokens=1)
    world.drain()
    world.add("b", tokens(8) + tokens(2, stem=1), max_tokens=1)
    [event] = world.step()[0].events
    assert event.reason.endswith("0 of its 10 tokens cached; others have its first 8, but no window there")


def test_the_host_tier_brings_a_window_back():
    world = World(num_pages=8, windows=WINDOWS, max_num_seqs=1, max_num_batched_tokens=4, num_host_pages=8)
    world.add("a", tokens(48), max_tokens=1)
    world.drain()
    world.add("b", tokens(8) + tokens(2, stem=1), max_tokens=1)
    (plan,) = world.step()
    assert (plan.scheduled[0].start, len(plan.page_loads)) == (8, 2)


def test_an_urgent_request_evicts_for_parts():
    world = World(num_pages=3, windows=WINDOWS)
    world.add("background", tokens(8), priority=1)
    world.step()
    world.add("urgent", tokens(8, stem=1))
    reasons = {event.kind: event.reason for event in world.step()[0].events}
    assert reasons["preempted"] == "evicted for request urgent, which needed 4 page parts"
    world.drain()


def test_an_ordinary_plan_has_nothing_of_windows_or_states():
    scheduler = Scheduler(SchedulerConfig(num_pages=4))
    scheduler.add(Request("a", tokens(20)))
    plan = scheduler.schedule()
    assert (plan.scheduled, plan.new_parts, plan.state_moves) == ((("a", 0, 20, (0, 1), 1, 0, True),), (), ())


@pytest.mark.parametrize("windows", [(), 4, [None], (None, 0), (1.5,)])
def test_bad_windows_are_refused(windows):
    with pytest.raises(ValueError, match="windows must be"):
        SchedulerConfig(num_pages=4, windows=windows)
