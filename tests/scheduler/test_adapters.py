"""The examples of rules A1 to A4, and evidence that the checks of them can fail."""

import pytest

from pagejax.scheduler import Request, Scheduler, SchedulerConfig
from pagejax.scheduler.adapters import AdapterSlots
from pagejax.scheduler.admission import Admission
from pagejax.scheduler.job import Job, by_order
from pagejax.scheduler.rank import Rank
from tests.scheduler.machine import NUM_WALKS, random_walk
from tests.scheduler.world import World


def running(plan):
    return "".join(item.request_id for item in plan.scheduled)


def test_an_idle_adapter_stays_until_it_is_the_longest_idle():
    world = World(max_loras=2)
    for adapter in "xyxzx":
        world.add("a", [1, 2], adapter=adapter)
        world.drain()
    assert world.bank.num_loads == 3


def test_an_urgent_request_takes_the_latest_adapters_slot_and_evicts_nobody_else():
    world = World(max_loras=2)
    for name, adapter in zip("abcde", ["x", "y", "x", "y", None], strict=True):
        world.add(name, [1, 2], 9, priority=1, adapter=adapter)
    world.step()
    world.add("u", [1, 2], adapter="z")
    (plan,) = world.step()
    assert (running(plan), sorted(plan.preempted)) == ("uace", ["b", "d"])
    assert plan.events[0].reason == "evicted for request u, which needed an adapter slot"
    world.drain()


def test_those_that_pass_a_request_give_it_their_slot():
    world = World(max_loras=1)
    for name, adapter, max_tokens in [("a", "x", 2), ("b", "y", 2), ("c", "x", 9), ("d", None, 9)]:
        world.add(name, [1, 2], max_tokens, adapter=adapter)
    assert [running(world.step()[0]) for _ in range(5)] == ["acd", "acd", "bd", "bd", "cd"]


@pytest.mark.parametrize("keep_kv", [False, True])
def test_a_replaced_adapter_loses_only_its_own_pages(keep_kv):
    world = World(max_loras=2)
    adapters = {"a": "x", "b": "y", "c": None}
    for name, adapter in adapters.items():
        world.add(name, range(9), 9, adapter=adapter)
    world.step()
    world.replace_adapter("x", keep_kv)
    assert world.step()[0].preempted == (() if keep_kv else ("a",))
    world.abort("a")
    world.drain()
    for name, adapter in adapters.items():
        world.add(name, range(9), adapter=adapter)
    assert [item.start for item in world.step()[0].scheduled] == [0, 8, 8]


def test_an_adapter_needs_a_slot_to_exist():
    with pytest.raises(ValueError, match="max_loras is 0"):
        Scheduler(SchedulerConfig(num_pages=4)).add(Request("a", [1], adapter="x"))


def urgent_requests_wait(patch):
    patch.setattr(AdapterSlots, "is_closed_to", lambda self, job: bool(self._in_the_way_of(job)))


def takes_from_ahead(patch):
    patch.setattr(AdapterSlots, "is_closed_to", lambda *_: False)


def takes_the_earliest_adapters_slot(patch):
    victims_for = AdapterSlots.victims_for

    def earliest(self, job):
        behind = [jobs for jobs in self.holders.values() if jobs[0].order > job.order]
        return victims_for(self, job) and min(behind, key=lambda jobs: by_order(jobs[0])).copy()

    patch.setattr(AdapterSlots, "victims_for", earliest)


def loads_over_a_slot_in_use(patch):
    use_of = AdapterSlots.use_of
    patch.setattr(
        AdapterSlots, "use_of", lambda self, job: use_of(self, job)._replace(adapter_slot=job.adapter and 0)
    )


def waiting_for_a_slot_blocks(patch):
    attempt = Admission._try
    patch.setattr(
        Admission,
        "_try",
        lambda self, job: attempt(self, job) or bool(self._block(job)) if job.adapter else attempt(self, job),
    )


def adapters_share_pages(patch):
    patch.setattr(Job, "_root", lambda self: ascii((self.salt, self.adapter_version)).encode())


def old_pages_survive(patch):
    patch.setattr(Job, "use_version", lambda *_: None)


def old_requests_run_on(patch):
    replace = Rank.replace_adapter
    patch.setattr(Rank, "replace_adapter", lambda self, name, keep_kv: replace(self, name, True))


@pytest.mark.parametrize(
    ("plant", "message"),
    [
        (urgent_requests_wait, "S3|S5: it passed"),
        (takes_from_ahead, "S2|S4: a running request"),
        (takes_the_earliest_adapters_slot, "S2"),
        (loads_over_a_slot_in_use, "A1: it reads a wrong adapter"),
        (waiting_for_a_slot_blocks, "S3"),
        (adapters_share_pages, "reads a wrong"),
        (old_pages_survive, "reads a wrong"),
        (old_requests_run_on, "S4: who runs"),
    ],
)
def test_the_random_walks_catch(plant, message, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=message):
        for seed in range(NUM_WALKS // 3):
            random_walk(seed, service="adapters")
