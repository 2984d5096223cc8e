"""Extra positions for speculative decoding."""

import pytest

from tests.scheduler.world import World


def decoding(max_tokens=20, **options):
    world = World(**options)
    world.add("a", [1, 2], max_tokens)
    world.step()
    return world


@pytest.mark.parametrize(
    ("options", "granted"),
    [
        ({}, 9),
        ({"max_tokens": 5}, 3),
        ({"max_tokens": 2}, 0),
        ({"max_num_batched_tokens": 8}, 7),
    ],
)
def test_drafts_stop_at_max_tokens_and_the_budget(options, granted):
    world = decoding(**options)
    (item,) = world.schedule({"a": (9, 9)})[0].scheduled
    assert item.num_tokens == item.num_samples == 1 + granted
    world.commit()
    assert len(world.all["a"].output) == 2 + granted


def test_drafts_evict_nobody_and_yield_to_prefill():
    world = decoding(num_pages=6, max_num_batched_tokens=16)
    world.add("background", [3] * 14, priority=9)
    assert [item.num_tokens for item in world.schedule({"a": (9, 9)})[0].scheduled] == [2, 14]
    world.commit()
    (plan,) = world.schedule({"a": (9, 9)})
    assert (plan.scheduled[0].num_tokens, len(plan.scheduled[0].pages)) == (4, 2)


def test_rejected_drafts_never_reach_the_cache():
    world = decoding()
    world.schedule({"a": (9, 2)})
    world.commit()
    assert len(world.all["a"].output) == 4
    world.abort("a")
    assert world.router.stats().ranks[0].num_cached_pages == 1  # 5 positions count, of the 12 written


def test_a_plan_with_drafts_overlaps_with_no_other():
    world = decoding()
    world.schedule()
    with pytest.raises(ValueError, match="commit the plan in flight first"):
        world.schedule({"a": (2, 2)})
    world.commit()
    world.schedule({"a": (2, 2)})
    with pytest.raises(ValueError, match="commit the plan in flight first"):
        world.schedule()
    world.commit()
    world.drain()
