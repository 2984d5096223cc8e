"""Plain decodes advance together. The checker holds them to the rules; here is what they may cost."""

import gc
import pickle

import pytest

from pagejax.scheduler import Request, Router, Scheduler, SchedulerConfig
from pagejax.scheduler.job import Job
from tests.support.lines import count_lines

CACHES = [{}, {"windows": (None, 8)}, {"num_states": 128}]


def decoding(num_requests, **caches):
    router = Router(SchedulerConfig(num_pages=256, max_num_seqs=64, **caches), num_ranks=2)
    for index in range(num_requests):
        router.add(Request(str(index), [index, 1], max_tokens=20, stop_token_ids=[999]))
    router.commit(router.schedule(), {str(index): [7] for index in range(num_requests)})
    return router


def step(router):
    return router.commit(router.schedule(), {}, [[7] * 64] * 2)


@pytest.mark.parametrize("caches", CACHES)
def test_a_step_within_a_page_runs_no_python_per_request(caches):
    def lines(num_requests):
        router = decoding(num_requests, **caches)
        step(router)
        return count_lines(lambda: step(router))

    assert lines(2) == lines(128)


@pytest.mark.parametrize("caches", CACHES)
def test_ended_requests_are_freed_without_the_collector(caches):
    gc.collect()
    before = sum(type(each) is Job for each in gc.get_objects())
    gc.disable()
    try:
        router = decoding(8, **caches)
        while router.has_unfinished_requests():
            step(router)
        step(router)
        assert sum(type(each) is Job for each in gc.get_objects()) == before
    finally:
        gc.enable()


def test_a_plan_that_is_read_late_reads_like_the_tuple_of_its_own_step():
    scheduler = Scheduler(SchedulerConfig(num_pages=8, page_size=2))
    scheduler.add(Request("a", [1], max_tokens=4))
    scheduler.commit(scheduler.schedule(), {"a": [2]})
    scheduler.add(Request("urgent", [3], max_tokens=1, priority=-1))
    plans = []
    while scheduler.has_unfinished_requests():
        plans.append(scheduler.schedule())
        scheduler.commit(plans[-1], {"a": [2], "urgent": [4]})
    items, expected = plans[0].scheduled, (("urgent", 0, 1, (1,), 1, 1, True), ("a", 1, 1, (0,), 1, 0, False))
    assert (items, items[::-1], items[-1], len(items)) == (expected, expected[::-1], expected[1], 2)
    assert (items + expected, expected + items) == (expected * 2,) * 2
    assert (hash(items), pickle.loads(pickle.dumps(plans))) == (hash(expected), plans)


@pytest.mark.parametrize("decoded", [[[7] * 64], [[7] * 64, [7]], [[7] * 64, [0.5] * 64]])
def test_bad_tokens_by_slot_are_refused_and_lose_nothing(decoded):
    router = decoding(2)
    plans = router.schedule()
    with pytest.raises(ValueError, match=r"each of 64 slots|integer token ids"):
        router.commit(plans, {}, decoded)
    router.commit(plans, {}, [[8] * 64] * 2)
    assert list(router.tokens_of("1")) == [1, 1, 7, 8]
