"""One data-parallel rank: who runs on it, and what it would take to let one more in (S2 to S5)."""

import bisect
import math
import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

from pagejax.scheduler.adapters import AdapterSlots
from pagejax.scheduler.budget import TokenBudget
from pagejax.scheduler.cache.host_tier import HostTier
from pagejax.scheduler.cache.page_ids import PageIds
from pagejax.scheduler.cache.pages import PagePool
from pagejax.scheduler.cache.prefix import Prefix, find_prefix, num_needed, pauses_of
from pagejax.scheduler.cache.states import StatePool
from pagejax.scheduler.config import SchedulerConfig
from pagejax.scheduler.decodes import Decodes
from pagejax.scheduler.drafts import grant_drafts
from pagejax.scheduler.job import Job, by_order
from pagejax.scheduler.plan import Event, EventKind, RankStats, ScheduledItem, ScheduledItems, StepPlan
from pagejax.scheduler.reasons import admission_reason, room

_num_owned_parts = operator.attrgetter("num_owned_parts")

Due = dict[Job, ScheduledItem | None]
"""The only requests that a step gives work for, in order: those with a chunk, and the plain decodes (None)
that fill a page or end with it.
"""


class Offer(NamedTuple):
    """The terms on which a rank can admit a request."""

    rank: "Rank"
    prefix: Prefix
    victims: list[Job]  # in order
    num_parts: int  # that the request takes from the available ones
    num_tokens: int  # that it has to compute


class Rank:
    """Makes a plan in three stages: `grow`, any number of `offer` and `admit`, then `finish_plan`."""

    def __init__(self, config: SchedulerConfig, index: int, host_tier: HostTier | None) -> None:
        self.config = config
        self.index = index
        self.pool = PagePool(config, index, host_tier)
        self.states = StatePool(config) if config.num_states else None
        self.adapters = AdapterSlots(config.max_loras)
        self.headroom = config.headroom_pages * len(config.windows)  # in parts
        self.running: list[Job] = []  # in order
        self.decodes = Decodes(config)
        self.due: Due = {}  # of the latest plan
        self.victims: list[Job] = []  # to be listed in the plan that is being made
        self.num_context_tokens = 0  # of the running requests; valid while a plan is being made
        self.token_limit = config.max_num_batched_tokens  # of the plan that is being made (S10)
        self.caps_backlog = False  # likewise (S9)
        self.prefills: list[Job] = []  # the running requests that do not decode yet, in order
        self._free_slots = list(reversed(range(config.max_num_seqs)))
        self._events: list[tuple[Job, Event]] = []
        # Who last lacked pages, and which page it missed first. Until that page appears, or a request comes,
        # goes or shrinks, the answer stands, so a blocked request costs nothing per step.
        self._refused: tuple[Job, bytes | None] | None = None

    def grow(self) -> None:
        """Moves the windows on, and finds every running request the pages for its next step (S2)."""
        self._retire()
        pool = self.pool
        growing = [job for job in self.due if job.slot is not None and job.num_tokens > job.num_covered]
        for job in growing if any(self.config.windows) else ():
            num_freed = pool.slide(job)
            if self._refused and num_freed > pool.num_missing(job, job.num_tokens):
                self._refused = None
        one_page = len(self.config.windows)  # all that a decode can lack
        for job in growing:
            if job.slot is not None and (pool.num_available < one_page or not job.is_decoding):
                self._make_room_for(job)
            if job.slot is not None:
                pool.extend(job, job.num_tokens)
        self.num_context_tokens = self.decodes.num_tokens + sum([job.num_tokens for job in self.prefills])

    def decoding_tier(self) -> Any:
        """The most urgent tier that decodes here, or None."""
        return self.decodes.tiers[0] if self.decodes.tiers else None

    def budget(self, limit: int, decoding_tier: Any) -> TokenBudget:
        """For a step of `limit` tokens."""
        return TokenBudget(self.config, limit - len(self.running), decoding_tier, self.caps_backlog)

    def budget_for(self, job: Job, decoding_tier: Any) -> TokenBudget:
        """What the prefills ahead of `job` leave of the step's tokens."""
        budget = self.budget(self.token_limit, decoding_tier)
        for other in self.prefills:
            if other.order > job.order:
                break
            budget.take(other, other.next_chunk_end() - other.num_scheduled)
        return budget

    def offer(self, job: Job, decoding_tier: Any) -> Offer | None:
        """Says whether `job` can enter and whom that would evict (S3, S5). Changes nothing."""
        if self._refused and self._refused[0] is job and self._refused[1] not in self.pool.page_of:
            return None
        # Only a request that returns to its own rank evicts its equals (S3, D3).
        bound = job.order if job.rank == self.index else (job.order[0], math.inf)
        if not self._free_slots and job.adapter is None and self.running[-1].order < bound:
            return None  # a shortcut, since under load nearly every rank answers so
        if self.adapters.is_closed_to(job):
            return None
        job.use_version(self.adapters.versions.get(job.adapter, 0))
        running, unseated = self.running, self.adapters.victims_for(job)
        first_victim = bisect.bisect(running, bound, key=by_order)
        num_staying = first_victim - bisect.bisect(unseated, bound, key=by_order)  # at the least
        if num_staying == self.config.max_num_seqs:
            return None
        budget = self.budget_for(job, decoding_tier)
        if budget.is_capped_out(job) or budget.num_spare + len(running) - num_staying < 1:
            return None

        prefix = find_prefix(job, self.pool, self.states)
        num_parts = num_needed(job, prefix, self.pool)
        num_short = num_parts - self.pool.num_available
        if running and running[-1].order < job.order:
            num_short += self.headroom * len(running)
        victims: list[Job] | None = []
        if unseated or num_short > 0 or not self._free_slots:
            if prefix.is_awaited:
                return None  # evicting would not let it in yet
            victims = self._victims(unseated, first_victim, num_short, self.pool.owners(prefix.pages))
        if victims is None:
            self._refused = (job, prefix.next_key)
            return None
        if budget.num_spare + len(victims) < 1:
            return None
        return Offer(
            self, prefix, victims, num_parts, job.num_tokens - prefix.num_cached * self.config.page_size
        )

    def admit(self, job: Job, offer: Offer, placement: str | None) -> None:
        if offer.victims:
            needs = [] if self._free_slots else ["a slot"]
            if self.adapters.victims_for(job):
                needs.append("an adapter slot")
            if offer.num_parts > self.pool.num_available:
                needs.append(room(offer.num_parts - self.pool.num_available, self.config))
            self._evict(offer.victims, job, " and ".join(needs))
        self.pool.acquire(job, offer.prefix.num_cached)
        if self.states:
            self.states.acquire(job)
            job.pauses = pauses_of(job, offer.prefix, self.config.page_size) if job.publishes else ()
        if placement:
            self.explain(job, "placed", placement)
        reason = admission_reason(job, len(offer.victims), offer.prefix, self.config)
        self.explain(job, "admitted" if job.rank is None else "resumed", reason)
        job.rank, job.slot = self.index, self._free_slots.pop()
        job.is_new, job.is_decoding = True, False
        self.adapters.acquire(job)
        bisect.insort(self.running, job, key=by_order)
        bisect.insort(self.prefills, job, key=by_order)
        self.num_context_tokens += job.num_tokens
        self._refused = None

    def explain(self, job: Job, kind: EventKind, reason: str) -> None:
        """Adds an event to the plan that is being made."""
        self._events.append((job, Event(kind, job.request_id, reason)))

    def finish_plan(self, decoding_tier: Any, num_drafts: Mapping[str, int] | None) -> StepPlan:
        """Hands out the tokens, now that it is settled who runs (S4)."""
        budget = self.budget(self.token_limit, decoding_tier)
        uses = [self.adapters.use_of(job) for job in self.prefills if job.is_new and self.config.max_loras]
        chunks = {job: self._next_chunk(job, budget) for job in self.prefills}
        if num_drafts:
            self._add_drafts(chunks, num_drafts)
        decodes, due = self.decodes.advance()
        self.due = {job: chunks.get(job) for job in sorted([*due, *chunks], key=by_order)}
        for job, item in chunks.items():
            if item.num_samples == 1 and job.num_tokens < job.max_len:
                self.decodes.add(job)
        items = ScheduledItems(decodes, {job.order: item for job, item in self.due.items() if item})
        if not self.prefills and not self._events:
            return StepPlan(items)
        # A request that `preempt_all` hit may have ended since, and its id may be in use again.
        preempted = tuple(job.request_id for job in self.victims if not job.ended)
        events = tuple(event for job, event in self._events if not job.ended)
        self.prefills = [job for job in self.prefills if not job.is_decoding]
        self.victims, self._events = [], []
        return StepPlan(items, preempted, events, adapters=tuple(uses))

    def attach_caches(self, plan: StepPlan) -> StepPlan:
        """Completes a plan with what `windows` and `num_states` add to it."""
        moves = self.states.plan(list(self.due)) if self.states else ()
        return plan._replace(new_parts=self.pool.new_parts(), state_moves=moves)

    def publish(self, job: Job, num_computed: int) -> None:
        """Offers the cache what `job` has computed, now that it is committed (S7)."""
        self.pool.publish(job, num_computed // self.config.page_size)
        if self.states:
            self.states.publish(job, num_computed)

    def forget(self, job: Job) -> None:
        """Releases a request that has ended. What it still has in flight is never published."""
        self.release(job)
        self.pool.forget(job)
        if self.states:
            self.states.forget(job)

    def preempt_all(self) -> None:
        self._retire()
        for job in self.running[::-1]:
            self._preempt(job, "every request restarts, because the KV cache was invalidated")

    def replace_adapter(self, name: str, keep_kv: bool) -> None:
        self.adapters.versions[name] = self.adapters.versions.get(name, 0) + 1
        self._retire()
        for job in () if keep_kv else self.adapters.holders.get(name, [])[::-1]:
            self._preempt(job, "it restarts, because its adapter was replaced")
        self._refused = None

    def clear_cache(self) -> None:
        self.pool.clear_cache()
        if self.states:
            self.states.clear_cache()
        for job in self.running:
            job.publishes = False  # whatever it computes from now on builds on pages from before
        self._refused = None

    def release(self, job: Job) -> None:
        """Takes back the slot and the pages of `job`, if it still has them."""
        if job.slot is None:
            return
        del self.running[bisect.bisect_left(self.running, job.order, key=by_order)]
        if not job.is_decoding:
            self.prefills.remove(job)
        self.decodes.discard(job)
        self._free_slots.append(job.slot)
        job.slot = None
        self.adapters.release(job)
        self.pool.release(job)
        if self.states:
            self.states.release(job)
        self.num_context_tokens -= job.num_tokens
        self._refused = None

    def stats(self) -> RankStats:
        per_page, num_held = len(self.config.windows), sum(map(_num_owned_parts, self.running))
        num_used = num_held + self.pool.num_available - len(self.pool.free)
        held, used = -(-num_held // per_page), -(-num_used // per_page)
        return RankStats(len(self.running), len(self.pool.free) // per_page, used - held, held)

    def _retire(self) -> None:
        """Steps run in order, so a request whose last step is in flight needs its room no longer (S4)."""
        for job in reversed(self.due):
            if job.is_decoding and job.num_tokens == job.max_len:
                self.release(job)

    def _make_room_for(self, job: Job) -> None:
        num_parts = self.pool.num_missing(job, job.num_tokens) - self.pool.num_available
        if num_parts <= 0:
            return
        victims = self._shortest_tail(bisect.bisect(self.running, job.order, key=by_order), num_parts, {})
        need = room(num_parts, self.config)
        if victims:
            self._evict(victims, job, need)
        else:
            enough = "one" if num_parts == 1 else "as many"
            self._preempt(job, f"gave way: it needed {need}, and no later request could free {enough}")

    def _victims(
        self, unseated: list[Job], first: int, num_parts: int, kept: Mapping[Job, int]
    ) -> list[Job] | None:
        """Those that lose their adapter's slot (A2), and the shortest tail that frees what else is needed."""
        # Only requests of one adapter share pages, so all of theirs become free.
        freed = {job: job.num_owned_parts for job in unseated}
        num_parts -= sum(freed.values())
        if unseated and num_parts <= 0:
            return unseated
        tail = self._shortest_tail(first, num_parts, {**kept, **freed})
        return tail and sorted({*tail, *unseated}, key=by_order)

    def _shortest_tail(self, first: int, num_parts: int, kept: Mapping[Job, int]) -> list[Job] | None:
        """The shortest tail of `running[first:]` that frees a slot and `num_parts`, `kept` ones aside."""
        for index in reversed(range(first, len(self.running))):
            victim = self.running[index]
            num_parts -= victim.num_owned_parts - kept.get(victim, 0)
            if num_parts <= 0:
                return self.running[index:]
        return None

    def _evict(self, victims: list[Job], job: Job, need: str) -> None:
        for victim in reversed(victims):
            self._preempt(victim, f"evicted for request {job.request_id}, which needed {need}")

    def _preempt(self, job: Job, reason: str) -> None:
        self.release(job)
        self.victims.append(job)
        self.explain(job, "preempted", reason)

    def _next_chunk(self, job: Job, budget: TokenBudget) -> ScheduledItem:
        assert job.slot is not None
        start, is_new = job.num_scheduled, job.is_new
        num_tokens = budget.take(job, job.next_chunk_end() - start)
        if self.states and job.publishes and start + num_tokens < job.num_tokens:
            beyond = (start + num_tokens) % self.config.page_size
            num_tokens -= beyond if beyond < num_tokens else 0  # a chunk that ends a page leaves a snapshot
        job.num_scheduled += num_tokens
        job.is_new, job.num_covered = False, 0  # its window moves with every chunk
        num_samples = 0
        if job.num_scheduled == job.num_tokens:
            num_samples = int(job.num_tokens < job.max_len)
            job.num_tokens += num_samples
            job.is_decoding = True
            job.skips_cache = False  # its prompt has been computed once
        return ScheduledItem(job.request_id, start, num_tokens, _pages(job), num_samples, job.slot, is_new)

    def _add_drafts(self, chunks: dict[Job, ScheduledItem], num_drafts: Mapping[str, int]) -> None:
        """In order. Nobody knows how far such a request gets, so it leaves `decodes` until the commit."""
        num_used = len(self.decodes) + sum([item.num_tokens for item in chunks.values()])
        num_spare = self.token_limit - num_used
        for job in [job for job in self.running if job.request_id in num_drafts]:
            item = chunks.get(job)
            if item and (item.admitted or item.num_tokens != 1 or not item.num_samples):
                continue
            start = item.start if item else job.num_scheduled
            if granted := grant_drafts(job, start, min(num_drafts[job.request_id], num_spare), self.pool):
                assert job.slot is not None
                self.decodes.discard(job)
                job.num_scheduled, job.num_tokens = start + 1, start + 2
                count = 1 + granted
                chunks[job] = ScheduledItem(job.request_id, start, count, _pages(job), count, job.slot, False)
                num_spare -= granted


def _pages(job: Job) -> PageIds:
    pages = job.tables[0].pages
    return PageIds(pages, len(pages))
