"""Evidence that the checks can fail: each test plants a bug and expects the broken rule to be named.

They search no longer than the tests of the real scheduler do.
"""

import types

import pytest

from pagejax.scheduler import placement, rank
from pagejax.scheduler.admission import Admission
from pagejax.scheduler.cache import pages, prefix
from pagejax.scheduler.cache.host_tier import HostTier
from pagejax.scheduler.cache.pages import PagePool
from pagejax.scheduler.cache.spans import Span, spans_of
from pagejax.scheduler.cache.states import StatePool
from pagejax.scheduler.decodes import Decodes
from pagejax.scheduler.rank import Rank
from pagejax.scheduler.router import Router
from tests.scheduler import test_small_worlds, world
from tests.scheduler.machine import NUM_EXAMPLES, NUM_WALKS, random_walk, run_machine


def reversed_eviction(patch):
    def shortest_head(self, first, num_parts, kept):
        for index in range(first, len(self.running)):
            num_parts -= self.running[index].num_owned_parts - kept.get(self.running[index], 0)
            if num_parts <= 0:
                return self.running[first : index + 1]
        return None

    patch.setattr(Rank, "_shortest_tail", shortest_head)


def skipped_after_eviction(patch):
    finish_plan = Rank.finish_plan

    def lose_cursor(self, *arguments):
        for job in [job for job in self.running if self.victims and job.is_decoding][-1:]:
            self.decodes.discard(job)
        return finish_plan(self, *arguments)

    patch.setattr(Rank, "finish_plan", lose_cursor)


def relaxed_before_strict(patch):
    patch.setattr(placement, "_displaced", lambda *_: None)


def published_when_planned(patch):
    finish_plan = Rank.finish_plan

    def publish_too(self, *arguments):
        plan = finish_plan(self, *arguments)
        for job in self.running:
            self.pool.publish(job, min(job.num_scheduled, len(job.tokens)) // self.config.page_size)
        return plan

    patch.setattr(Rank, "finish_plan", publish_too)


def published_when_admitted(patch):
    acquire = PagePool.acquire

    def publish_too(self, job, num_cached):
        acquire(self, job, num_cached)
        self.publish(job, job.num_tokens // self.config.page_size)

    patch.setattr(PagePool, "acquire", publish_too)


def published_after_reuse(patch):
    publish = PagePool.publish

    def whoever_holds_it(self, job, num_pages):
        keys = job.keys(self.config.page_size)[:num_pages]
        for page, key in zip(job.tables[0].pages, keys if job.publishes else [], strict=False):
            if page in self.owner_of and page not in self._key_of:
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


def page_end_unnoticed(patch):
    advance = Decodes.advance

    def only_the_ending(self):
        batch, due = advance(self)
        return batch, [job for job in due if job.num_tokens == job.max_len]

    patch.setattr(Decodes, "advance", only_the_ending)


def last_step_unnoticed(patch):
    advance = Decodes.advance

    def only_the_filling(self):
        batch, due = advance(self)
        return batch, [job for job in due if job.num_scheduled % batch.page_size == 0]

    patch.setattr(Decodes, "advance", only_the_filling)


def stop_token_unnoticed(patch):
    patch.setattr(Router, "_stopped", lambda *_: [])


def victim_reads_another_slot(patch):
    """For the token that it had in flight."""
    commit = Decodes.commit

    def next_door(self, tokens):
        self._owed = {step: [(job, slot - 1) for job, slot in owed] for step, owed in self._owed.items()}
        commit(self, tokens)

    patch.setattr(Decodes, "commit", next_door)


def plans_share_their_offsets(patch):
    advance = Decodes.advance

    def uncopied(self):
        batch, due = advance(self)
        return batch._replace(offsets=self._offsets), due

    patch.setattr(Decodes, "advance", uncopied)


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
        (page_end_unnoticed, "S5: it lacks a page|S8"),
        (last_step_unnoticed, "commit names the wrong requests|S4: it has ended"),
        (stop_token_unnoticed, "commit names the wrong requests"),
        (victim_reads_another_slot, "S7|S8|commit names the wrong requests"),
        (plans_share_their_offsets, "a plan changed"),
    ],
)
def test_the_random_walks_catch(plant, message, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=message):
        for seed in range(NUM_WALKS):
            random_walk(seed)


def freed_too_early(patch):
    first_page = Span.first_page
    patch.setattr(
        Span,
        "first_page",
        lambda self, position: min(first_page(self, position + 1), position // self.page_size),
    )


def never_freed(patch):
    patch.setattr(PagePool, "slide", lambda *_: 0)


def hit_without_its_window(patch):
    longest_hit = prefix._longest_hit

    def full_pages_suffice(keys, has, pool, states):
        return longest_hit(keys, has, types.SimpleNamespace(spans=pool.spans[:1]), states)

    patch.setattr(prefix, "_longest_hit", full_pages_suffice)


def spans_share_keys(patch):
    patch.setattr(pages, "spans_of", lambda config: tuple(s._replace(tag=b"") for s in spans_of(config)))


def evicts_by_pages_and_not_parts(patch):
    shortest_tail = Rank._shortest_tail
    patch.setattr(
        Rank,
        "_shortest_tail",
        lambda self, first, count, kept: shortest_tail(self, first, count * len(self.config.windows), kept),
    )


def stale_state(patch):
    """A newcomer goes on from what its row held before."""
    plan = StatePool.plan

    def no_zeros(self, running):
        return tuple(
            move._replace(source=move.target) if move.source is None else move for move in plan(self, running)
        )

    patch.setattr(StatePool, "plan", no_zeros)


def snapshot_of_the_wrong_position(patch):
    """The state of a chunk that ended in the middle of a page is filed under that page's start."""
    publish = StatePool.publish

    def round_down(self, job, position):
        if job.slot is not None and job.publishes and job.state not in self._key_of:
            self._in_flight[job.state] = job, position
        publish(self, job, position)

    patch.setattr(StatePool, "publish", round_down)


def snapshot_written_over(patch):
    """A request goes on in the row that it has offered to the cache."""
    plan = StatePool.plan

    def stay(self, running):
        self._moving = [job for job in self._moving if job.state is None]
        return plan(self, running)

    patch.setattr(StatePool, "plan", stay)


def snapshot_outlives_its_row(patch):
    patch.setattr(StatePool, "_unlist", lambda self, row: self._in_flight.pop(row, None))


def snapshots_survive_swap(patch):
    patch.setattr(StatePool, "clear_cache", lambda self: self._in_flight.clear())


def never_pauses(patch):
    patch.setattr(rank, "pauses_of", lambda *_: ())


def waits_for_nobody(patch):
    patch.setattr(prefix, "_any_pauses", lambda *_: False)


@pytest.mark.parametrize(
    ("caches", "plant", "message"),
    [
        ("windows", freed_too_early, "S5: it lacks a page|S6: it holds other pages"),
        ("windows", never_freed, "S5|S6"),
        ("windows", hit_without_its_window, "S5: it lacks a page"),
        ("windows", spans_share_keys, "S5|S6|S7"),
        ("windows", evicts_by_pages_and_not_parts, "S2|S3"),
        ("states", stale_state, "reads a wrong state"),
        ("states", snapshot_of_the_wrong_position, "reads a wrong state|written while another"),
        ("states", snapshot_written_over, "reads a wrong state|written while another"),
        ("states", snapshot_outlives_its_row, "reads a wrong state|written while another"),
        ("states", snapshots_survive_swap, "reads a wrong state|a hit from before a reset"),
        ("states", never_pauses, "S7: where it pauses"),
        ("states", waits_for_nobody, "S7: it computes a page that an earlier request is computing"),
    ],
)
def test_the_random_walks_catch_in_other_caches(caches, plant, message, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=message):
        for seed in range(NUM_WALKS // 3):
            random_walk(seed, caches)


def test_the_fake_device_alone_catches_a_page_freed_too_early(monkeypatch):
    """Even if the restated rules made the same mistake."""
    freed_too_early(monkeypatch)
    monkeypatch.setattr(world, "check_plans", lambda *_: None)
    monkeypatch.setattr(world.World, "check_stats", lambda _: None)
    with pytest.raises(AssertionError, match=r"reads a wrong page|no such page"):
        for seed in range(NUM_WALKS // 3):
            random_walk(seed, "windows")


def test_the_small_worlds_catch_a_request_that_never_ends(monkeypatch):
    monkeypatch.setattr(rank, "num_needed", lambda *args: prefix.num_needed(*args) + 1)  # a watermark
    with pytest.raises(AssertionError, match="never end"):
        test_small_worlds.test_every_request_ends(test_small_worlds.FAMILIES[0])
