"""Scenarios on several ranks."""

import pytest

from tests.scheduler.world import World


def placed(plans):
    return {item.request_id: rank for rank, plan in enumerate(plans) for item in plan.scheduled}


def strict(rank):
    return {"dp_rank": rank, "dp_relax": False}


def test_a_relaxed_pin_makes_way_for_a_strict_one_that_came_later():
    world = World(2, max_num_seqs=1)
    world.add("relaxed", [1], dp_rank=0)
    world.add("strict", [2], **strict(0))
    plans = world.step()
    assert placed(plans) == {"strict": 0, "relaxed": 1}
    assert "rank 0 is needed by a strict request" in plans[1].events[0].reason


@pytest.mark.parametrize(
    ("options", "rank"), [({}, 0), ({"num_pages": 3}, 1), ({"max_num_batched_tokens": 8}, 1)]
)
def test_a_wish_is_followed_if_the_strict_request_fits_beside_it(options, rank):
    world = World(2, **options)
    world.add("relaxed", [1] * 8, dp_rank=0)
    world.add("strict", [2] * 8, **strict(0))
    assert placed(world.step()) == {"strict": 0, "relaxed": rank}


@pytest.mark.parametrize("latest", [0, 1])
def test_if_every_rank_is_needed_the_latest_strict_request_is_displaced(latest):
    world = World(2, max_num_seqs=1)
    world.add("flexible", [1], dp_rank=1 - latest)
    world.add("earlier", [2], **strict(1 - latest))
    world.add("later", [3], **strict(latest))
    assert placed(world.step()) == {"flexible": latest, "earlier": 1 - latest}


def test_unset_pins_queue_normally():
    world = World(2, max_num_seqs=1)
    pins = [{}, {"dp_rank": None, "dp_relax": None}, {"dp_relax": False}, {"dp_rank": 0, "dp_relax": None}]
    entries = [world.add(str(index), [index], **pin) for index, pin in enumerate(pins)]
    assert world.drain() == 8
    assert [entry.rank for entry in entries] == [0, 1, 0, 1]


def test_a_strict_request_for_a_full_rank_blocks_no_other():
    world = World(2, max_num_seqs=1)
    for name in ("running", "blocked"):
        world.add(name, [1], **strict(0))
    world.add("later", [2])
    assert placed(world.step()) == {"running": 0, "later": 1}


def test_a_rank_with_no_work_and_no_free_page_stalls_nobody():
    world = World(2, num_pages=2)
    world.add("filler", [1] * 8, max_tokens=1, **strict(1))
    world.drain()
    assert world.router.stats().ranks[1].num_free_pages == 0
    world.add("a", [2], **strict(0))
    assert world.step()[1].scheduled == ()
    assert world.drain() == 3


def test_a_cached_prefix_attracts_work_but_not_all_of_it():
    world = World(4)
    world.add("seed", [1] * 33, **strict(0))
    world.drain()
    copies = [world.add(str(index), [1] * 32 + [2] * 9) for index in range(16)]
    world.drain()
    assert copies[0].rank == 0
    assert {copy.rank for copy in copies} == {0, 1, 2, 3}


@pytest.mark.parametrize(("load", "rank"), [(20, 1), (40, 0)])
def test_the_cache_is_worth_the_tokens_it_saves(load, rank):
    world = World(2)
    world.add("seed", [1] * 33, **strict(1))
    world.drain()
    world.add("load", [2] * load, **strict(1))
    world.add("a", [1] * 33)
    assert placed(world.step())["a"] == rank


def test_a_request_is_bound_to_whichever_rank_frees_up_first():
    world = World(2, max_num_seqs=1)
    world.add("long", [1], max_tokens=9)
    world.add("short", [2], max_tokens=1)
    world.add("next", [3], dp_rank=0)
    world.step()
    assert placed(world.step()) == {"long": 0, "next": 1}


def test_an_urgent_request_takes_free_room_first_and_then_the_latest_victim():
    world = World(3, max_num_seqs=1)
    world.add("mild", [1], 9, priority=3, **strict(0))
    world.add("least", [2], 9, priority=7, **strict(1))
    world.step()
    world.add("u1", [3], dp_rank=0)
    assert placed(world.step()) == {"mild": 0, "least": 1, "u1": 2}
    world.add("u2", [4], dp_rank=0)
    assert placed(world.step()) == {"mild": 0, "u2": 1, "u1": 2}


@pytest.mark.parametrize(("priority", "expected"), [(1, "other"), (2, "victim")])
def test_a_victim_evicts_on_another_rank_only_a_strictly_later_key(priority, expected):
    world = World(2, max_num_seqs=1)
    world.add("victim", [1], 9, priority=1)
    world.add("other", [2], 9, priority=priority)
    world.step()
    world.add("urgent", [3], 9, **strict(0))
    world.step()
    assert placed(world.step()) == {"urgent": 0, expected: 1}
    world.drain()
