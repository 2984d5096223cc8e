"""A rank's decoding requests, which advance together without being visited."""

import bisect
from array import array
from typing import Any

from pagejax.scheduler.config import SchedulerConfig
from pagejax.scheduler.job import STOPPED, Clock, Job
from pagejax.scheduler.plan import Decode, DecodeBatch


class Decodes:
    """Each gains one token a step, so its position is the rank's clock plus an offset, and the steps at which
    it fills a page or ends are known when it joins. Until then its new tokens wait in a log, by slot.
    """

    def __init__(self, config: SchedulerConfig) -> None:
        self.num_tokens = 0  # of all together
        self.tiers: list[Any] = []  # in order
        self._page_size, self._num_slots = config.page_size, config.max_num_seqs
        self._clock = Clock()  # counts the plans
        self._num_committed = 0
        self._by_slot: dict[int, Decode] = {}
        self._offsets = array("q", [0]) * self._num_slots
        self._roster: tuple[dict[int, Decode], array[int], array[int]] | None = None  # copied, for plans
        self._filling: dict[int, list[Job]] = {}  # by the clock modulo the page size, once a page is full
        self._ending: dict[int, list[Job]] = {}  # by the clock after their last step
        self._log = array("i", [0]) * (self._page_size * self._num_slots)  # a ring, with a row for each step
        self._owed: dict[
            int, list[tuple[Job, int]]
        ] = {}  # by step in flight: who has left it, from which slot

    def __len__(self) -> int:
        return len(self._by_slot)

    def add(self, job: Job) -> None:
        """It decodes from the next plan on."""
        assert job.slot is not None
        pages = job.tables[0].pages
        self._by_slot[job.slot] = Decode(job.request_id, job.order, pages, len(pages))
        self._offsets[job.slot] = job.num_scheduled - self._clock.now
        for calendar, time in self._dates(job):
            calendar.setdefault(time, []).append(job)
        bisect.insort(self.tiers, job.tier)
        self.num_tokens += job.num_tokens
        self._roster = None
        job.follow(self._clock)
        job.decodes_since = self._clock.now

    def discard(self, job: Job) -> None:
        if job.clock is not self._clock:
            return
        assert job.slot is not None
        self.catch_up(job)
        job.follow(STOPPED)
        for step in range(max(self._num_committed, job.decodes_since), self._clock.now):
            self._owed.setdefault(step, []).append((job, job.slot))
        del self._by_slot[job.slot]
        for calendar, time in self._dates(job):
            calendar[time].remove(job)
            if not calendar[time]:
                del calendar[time]
        del self.tiers[bisect.bisect_left(self.tiers, job.tier)]
        self.num_tokens -= job.num_tokens
        self._roster = None

    def advance(self) -> tuple[DecodeBatch, list[Job]]:
        """Plans a token for each. Also returns those for which it fills a page, or is the last."""
        if self._roster is None:
            self._roster = self._by_slot.copy(), array("q", self._by_slot), self._offsets[:]
        batch = DecodeBatch(*self._roster, self._clock.now, self._page_size, self.num_tokens)
        now = self._clock.now = self._clock.now + 1
        self.num_tokens += len(self._by_slot)
        return batch, self._filling.get(now % self._page_size, []) + self._ending.get(now, [])

    def commit(self, tokens_by_slot: "array[int]") -> None:
        """Logs the oldest step in flight. Whoever `advance` named must now `catch_up`."""
        start = self._num_committed % self._page_size * self._num_slots
        self._log[start : start + self._num_slots] = tokens_by_slot
        for job, slot in self._owed.pop(self._num_committed, ()):
            job.tokens.append(tokens_by_slot[slot])
        self._num_committed += 1

    def catch_up(self, job: Job) -> None:
        """Brings `job.tokens` up to the latest commit."""
        if job.clock is self._clock:
            num_in_flight = self._clock.now - self._num_committed
            num_logged = job.num_tokens - num_in_flight - len(job.tokens)
            if num_logged > 0:
                end = self._page_size + self._num_committed % self._page_size
                job.tokens += (self._log[job.slot :: self._num_slots] * 2)[end - num_logged : end]

    def _dates(self, job: Job) -> list[tuple[dict[int, list[Job]], int]]:
        now = self._clock.now
        return [
            (self._filling, (now - job.num_scheduled) % self._page_size),
            (self._ending, now + job.max_len - job.num_tokens),
        ]
