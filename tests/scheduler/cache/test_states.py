"""Recurrent state and its snapshots. A page holds 4 tokens."""

import pytest

from pagejax.scheduler import SchedulerConfig
from tests.scheduler.world import World


def hybrid(max_num_seqs=8, spare_rows=8, **options):
    return World(max_num_seqs=max_num_seqs, num_states=2 * max_num_seqs + spare_rows, **options)


def first_start(world, name, prompt, **options):
    world.add(name, prompt, **options)
    return next(item.start for item in world.step()[0].scheduled if item.request_id == name)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("length", [100, 101, 103])
def test_samples_of_one_prompt_compute_it_once(overlap, length):
    world = hybrid(max_num_batched_tokens=30)
    for index in range(8):
        world.add(str(index), [0] * length, max_tokens=1)
    world.drain(overlap)
    assert [entry.num_computed for entry in world.all.values()] == [length] + [length - 96] * 7


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("max_tokens", [1, 6, 7, 8, 40])
def test_a_second_turn_starts_from_the_last_page_of_the_first(overlap, max_tokens):
    world = hybrid()
    first = world.add("first", [0] * 30, max_tokens)
    world.drain(overlap)
    assert len(first.tokens) - first_start(world, "second", [*first.tokens, 1, 1]) < 8


def test_a_second_turn_that_drops_the_end_of_the_first_prompt_still_hits():
    world = hybrid()
    world.add("first", [0] * 33, max_tokens=60)
    world.drain()
    assert first_start(world, "second", [0] * 30 + [1] * 9) == 28


def test_the_second_request_with_a_system_prompt_leaves_a_snapshot_for_the_rest():
    world = hybrid()
    for index in range(4):
        world.add(str(index), [0] * 41 + [1] * index + [2] * 20, max_tokens=1)
    reasons = [event.reason for event in world.step()[0].events]
    assert reasons[1].endswith(
        "others have its first 40, but no state snapshot there; it pauses for a snapshot at 40 and 56"
    )
    world.drain()
    assert [len(entry.tokens) - 1 - entry.num_computed for entry in world.all.values()] == [0, 0, 40, 40]


@pytest.mark.parametrize(("prompt_len", "start"), [(9, 16), (200, 76)])
def test_a_preempted_request_resumes_from_its_last_snapshot(prompt_len, start):
    """While it decodes, and in the middle of its prompt."""
    world = hybrid(max_num_seqs=1, spare_rows=1, max_num_batched_tokens=7)
    world.add("victim", [0] * prompt_len, max_tokens=30, priority=1)
    for _ in range(19 if prompt_len > 100 else 10):
        world.step()
    world.add("urgent", [1, 1], max_tokens=1)
    assert world.step()[0].preempted == ("victim",)
    assert world.step()[0].scheduled[0].start == start


def test_a_running_request_keeps_its_snapshot_whatever_the_others_do():
    world = hybrid(max_num_seqs=2, spare_rows=0, max_num_batched_tokens=32)
    urgent = world.add("urgent", [0] * 12, max_tokens=30)
    world.step()
    for index in range(3):  # they go through every other row of the pool
        world.add(f"background {index}", [1, index] * 4, max_tokens=0, priority=1, cache_salt=str(index))
    world.step()
    world.step()
    world.step()
    assert first_start(world, "again", urgent.tokens[:13], priority=-1) == 12


def test_decoding_does_not_flush_the_snapshots_of_others():
    world = hybrid(max_num_seqs=1, spare_rows=3)
    chat = world.add("chat", [0] * 12, max_tokens=2)
    world.add("long", [1] * 3, max_tokens=100)
    world.drain()
    assert first_start(world, "second turn", [*chat.tokens, 1]) == 12


def test_without_the_prefix_cache_a_state_stays_in_its_row():
    world = World(max_num_seqs=1, num_states=1, enable_prefix_caching=False)
    world.add("a", [0] * 21, max_tokens=12)
    moves = [world.step()[0].state_moves for _ in range(12)]
    assert moves == [((0, None, 0),)] + [()] * 11 and not world.live


def test_what_cannot_work_is_refused():
    with pytest.raises(ValueError, match="num_states is 7, but 4 running requests need 8"):
        SchedulerConfig(num_pages=4, max_num_seqs=4, num_states=7)
    with pytest.raises(ValueError, match="num_drafts does not work with num_states"):
        hybrid().router.schedule({"a": 2})
