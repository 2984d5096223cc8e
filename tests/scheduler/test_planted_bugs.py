"""Evidence that the checks can fail: each test plants a bug and expects the broken rule to be named.

They search no longer than the tests of the real scheduler do.
"""

import pytest

from pagejax.scheduler import placement
from pagejax.scheduler.admission import Admission
from pagejax.scheduler.cache.host_tier import HostTier
from pagejax.scheduler.cache.pages import PagePool
from pagejax.scheduler.rank import Rank
from tests.scheduler import test_small_worlds
from tests.scheduler.machine import NUM_EXAMPLES, NUM_WALKS, random_walk, run_machine


def reversed_eviction(patch):
    def shortest_head(self, first, num_pages, kept):
        for index in range(first, len(self.running)):
            num_pages -= self.running[index].num_owned_pages - kept.get(self.running[index], 0)
            if num_pages <= 0:
                return self.running[first : index + 1]
        return None

    patch.setattr(Rank, "_shortest_tail", shortest_head)


def skipped_after_eviction(patch):
    finish_plan = Rank.finish_plan

    def lose_cursor(self, tier):
        skipped = [job for job in self.running if self.victims and job.is_decoding][-1:]
        running, self.running = self.running, [job for job in self.running if job not in skipped]
        plan = finish_plan(self, tier)
        self.running = running
        return plan

    patch.setattr(Rank, "finish_plan", lose_cursor)


def relaxed_before_strict(patch):
    patch.setattr(placement, "_displaced", lambda *_: None)


def published_when_planned(patch):
    finish_plan = Rank.finish_plan

    def publish_too(self, tier):
        plan = finish_plan(self, tier)
        for job in self.running:
            self.pool.publish(job, min(job.num_scheduled, len(job.tokens)) // self.config.page_size)
        return plan

    patch.setattr(Rank, "finish_plan", publish_too)


def published_when_admitted(patch):
    acquire = PagePool.acquire

    def publish_too(self, job, prefix):
        acquire(self, job, prefix)
        self.publish(job, job.num_tokens // self._config.page_size)

    patch.setattr(PagePool, "acquire", publish_too)


def published_after_reuse(patch):
    publish = PagePool.publish

    def whoever_holds_it(self, job, num_pages):
        keys = job.keys(self._config.page_size)[:num_pages]
        for page, key in zip(job.pages, keys if job.publishes else [], strict=False):
            if page in self.holders and page not in self._key_of:
                self._enter(page, key)
        publish(self, job, num_pages)

    patch.setattr(PagePool, "publish", whoever_holds_it)


def waiting_never_preempt(patch):
    offer = Rank.offer
    patch.setattr(Rank, "offer", lambda *args: (made := offer(*args)) and (None if made.victims else made))


def small_requests_pass(patch):
    patch.setattr(Admission, "_block", lambda *_: None)


def evicts_too_many(patch):
    shortest_tail = Rank._shortest_tail
    patch.setattr(
        Rank, "_shortest_tail", lambda self, i, *rest: shortest_tail(self, i, *rest) and self.running[i:]
    )


def most_work_wins(patch):
    patch.setattr(placement, "_work", lambda offer: -offer.rank.num_context_tokens)


def host_survives_swap(patch):
    patch.setattr(HostTier, "clear", lambda _: None)


def host_slot_saved_over(patch):
    patch.setattr(HostTier, "reserve", lambda self, keys: [self._slots[key] for key in keys])


@pytest.mark.parametrize(
    ("plant", "message"),
    [
        (reversed_eviction, "S2"),
        (skipped_after_eviction, "S4: a running request was skipped"),
        (relaxed_before_strict, "D2: it took a strict request's room"),
        (published_when_planned, "S7: a hit on an uncommitted page"),
    ],
)
def test_the_state_machine_catches(plant, message, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=message):
        run_machine(NUM_EXAMPLES, shrink=False)


@pytest.mark.parametrize(
    ("plant", "message"),
    [
        (published_when_admitted, "S7|S6: a shared write"),
        (published_after_reuse, "S7|S6: a shared write"),
        (waiting_never_preempt, "S3"),
        (small_requests_pass, "S5"),
        (evicts_too_many, "S2: an eviction that nobody needed"),
        (most_work_wins, "D4"),
        (host_survives_swap, "S7"),
        (host_slot_saved_over, "reads a wrong page"),
    ],
)
def test_the_random_walks_catch(plant, message, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=message):
        for seed in range(NUM_WALKS):
            random_walk(seed)


def test_the_small_worlds_catch_a_request_that_never_ends(monkeypatch):
    num_needed = PagePool.num_needed
    monkeypatch.setattr(PagePool, "num_needed", lambda *args: num_needed(*args) + 1)  # a watermark
    with pytest.raises(AssertionError, match="never end"):
        test_small_worlds.test_every_request_ends(test_small_worlds.FAMILIES[0])
