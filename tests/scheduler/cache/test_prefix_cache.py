"""Sharing pages, on the device and through the host tier."""

import pytest

from pagejax.scheduler.admission import MAX_PASSED
from tests.scheduler.world import World

PROMPT = list(range(10, 28))  # four full pages and a half


def num_cached(world, prompt=PROMPT, **options):
    """Runs a prompt, and returns how many of its tokens were cached."""
    entry = world.add("probe", prompt, max_tokens=1, **options)
    world.drain()
    return len(prompt) - entry.num_computed


def test_hits_follow_tokens_and_salt():
    world = World()
    assert [num_cached(world), num_cached(world), num_cached(world, [*PROMPT[:9], 0])] == [0, 16, 8]
    assert num_cached(world, [0] * 4 + PROMPT[4:]) == 0
    assert num_cached(world, PROMPT[:16]) == 12  # the last token is computed, for its logits
    assert [num_cached(world, cache_salt=salt) for salt in ("a", "", "None", "\ud800", "a")] == [
        0,
        0,
        0,
        0,
        16,
    ]
    assert num_cached(world, skip_reading_prefix_cache=True) == 0
    world.reset_prefix_cache()
    assert num_cached(world) == 0


def test_generated_tokens_are_cached_for_the_next_turn():
    world = World()
    turn = world.add("turn", PROMPT, max_tokens=7)
    world.drain(overlap=True)
    assert num_cached(world, [*PROMPT, *turn.output, 9]) == 24


def test_eviction_takes_the_least_recently_used_and_the_end_of_a_prefix_first():
    world = World(num_pages=6)
    old, recent = [1] * 9, [2] * 9
    for prompt in (recent, old, recent, [3] * 9):
        num_cached(world, prompt)
    assert (num_cached(world, recent), num_cached(world, old)) == (8, 4)


def test_a_prefill_that_was_evicted_leaves_only_what_it_executed():
    world = World(max_num_seqs=1, max_num_batched_tokens=10)
    world.add("A", PROMPT, priority=5)
    world.step()
    world.add("again", PROMPT)
    (plan,) = world.step()
    assert (plan.preempted, plan.scheduled[0].start) == (("A",), 8)
    world.drain()


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("max_tokens", [1, 4])
@pytest.mark.parametrize("num_ranks", [1, 2])
def test_copies_of_a_prompt_compute_its_full_pages_once_per_rank(num_ranks, max_tokens, overlap):
    world = World(num_ranks, max_num_batched_tokens=32)
    copies = [world.add(str(index), [7] * 101, max_tokens) for index in range(8)]
    world.drain(overlap)
    assert sum(copy.num_computed for copy in copies) == num_ranks * 100 + 8 * max_tokens


def test_a_request_that_waits_for_a_prefix_blocks_nobody_and_evicts_no_equal():
    world = World(max_num_seqs=2)
    world.add("leader", PROMPT)
    world.add("copy", PROMPT)
    other = world.add("other", [1])
    assert [item.request_id for item in world.step()[0].scheduled] == ["leader", "other"]
    world.drain()
    assert other.num_preemptions == 0


def test_a_step_looks_at_a_bounded_number_of_requests_that_wait_for_a_prefix():
    world = World()
    for index in range(MAX_PASSED + 1):
        world.add(str(index), PROMPT)
    world.add("other", [1])
    assert len(world.router.schedule()[0].scheduled) == 1


def test_an_urgent_request_does_not_wait_for_a_later_ones_prefix():
    world = World(max_num_batched_tokens=8)
    world.add("background", PROMPT, priority=5)
    world.step()
    world.add("urgent", PROMPT)
    assert world.step()[0].scheduled[0][:3] == ("urgent", 8, 7)
    world.drain()


def test_copies_go_on_when_their_leader_is_aborted():
    world = World(max_num_batched_tokens=8)
    world.add("leader", PROMPT)
    world.add("copy", PROMPT)
    world.step()
    world.schedule()
    world.abort("leader")
    assert world.schedule()[0].scheduled[0][:2] == ("copy", 8)
    world.drain()


def test_a_page_that_was_handed_out_again_is_not_published():
    world = World(num_pages=5)
    world.add("a", PROMPT, max_tokens=1)
    world.schedule()
    world.add("b", [1] * 8, max_tokens=1)  # takes the last two of a's pages while a is in flight
    world.schedule()
    world.drain()
    assert num_cached(world) == 12


def test_a_weight_swap_restarts_everyone_and_older_plans_publish_nothing():
    world = World(num_host_pages=8)
    world.add("a", PROMPT)
    world.schedule()
    world.swap_weights()
    assert world.schedule()[0].preempted == ("a",)
    world.commit()
    assert world.schedule()[0].scheduled[0][:3] == ("a", 0, len(PROMPT) + 1)
    world.drain()


def test_a_preempted_request_is_restored_from_the_host():
    world = World(num_pages=6, num_host_pages=16)
    victim = world.add("victim", PROMPT, priority=5)
    world.step()
    world.add("urgent", [1] * 24, max_tokens=1)
    assert len(world.step()[0].page_saves) == 4
    (plan,) = world.step()
    assert (plan.scheduled[0].start, len(plan.page_loads)) == (16, 4)
    world.drain()
    assert victim.num_computed == len(PROMPT) + 3 + 2


def test_ranks_share_the_host_tier_and_it_keeps_the_start_of_a_prefix():
    world = World(num_ranks=2, num_pages=5, num_host_pages=3)
    num_cached(world, dp_rank=0)
    num_cached(world, [1] * 20, dp_rank=0)
    assert num_cached(world, dp_rank=1) == 12
