"""One plan's walk over the waiting queue (S3, S5, D1, D3, A3)."""

from typing import Any

from pagejax.scheduler.job import Job, Order
from pagejax.scheduler.placement import place
from pagejax.scheduler.rank import Rank
from pagejax.scheduler.waiting import WaitingQueue

# A walk passes at most this many requests that wait for a prefix or an adapter slot. Without a limit, a queue
# of a million prompts with one system prompt would be hashed whole in its first step.
MAX_PASSED = 512


def is_shut_out(job: Job, ranks: list[Rank]) -> bool:
    """Whether, on each of these ranks, every adapter slot belongs to a request ahead of `job` (A3)."""
    return all(rank.adapters.is_closed_to(job) for rank in ranks)


class Admission:
    """Admits waiting requests in order, and puts this plan's victims in the queue."""

    def __init__(self, ranks: list[Rank], waiting: WaitingQueue, decoding_tier: Any) -> None:
        self._ranks = ranks
        self._waiting = waiting
        self._decoding_tier = decoding_tier
        # By pin, the first request that waits for room. Nothing later passes it where it may run (S5).
        self._blocked: dict[int | None, Order] = {}

    def run(self) -> list[Job]:
        """Returns those that it admitted."""
        for rank in self._ranks:
            for victim in rank.victims:
                self._block(victim)
        admitted, num_passed = [], 0
        for job in self._waiting.walk(self._is_open):
            if self._try(job):
                admitted.append(job)
            elif self._is_open(job):
                num_passed += 1
                if num_passed == MAX_PASSED:
                    break
        for job in admitted:
            self._waiting.discard(job)
        return admitted

    def _try(self, job: Job) -> bool:
        ranks = self._ranks if job.pin is None else [self._ranks[job.pin]]
        if self._blocked:
            ranks = [rank for rank in ranks if self._may_pass(job, rank.index)]
        if job.adapter is not None and ranks and is_shut_out(job, ranks):
            return False  # it blocks nobody, since those that pass it cannot keep it from a slot (A3)
        offers = [offer for rank in ranks if (offer := rank.offer(job, self._decoding_tier))]
        if not offers:
            self._block(job)
            return False
        ready = [offer for offer in offers if not offer.prefix.is_awaited]
        if len(ready) < len(offers) and all(offer.victims for offer in ready):
            return False  # it has room where its prefix is being computed: it waits, and blocks nobody (S7)
        if len(self._ranks) == 1:
            offer, reason = ready[0], None
        else:
            offer, reason = place(job, ready, self._waiting, self._decoding_tier)
        offer.rank.admit(job, offer, reason)
        for victim in offer.victims:
            self._block(victim)
        return True

    def _block(self, job: Job) -> None:
        if not job.ended and self._may_pass(job, job.pin):
            self._blocked[job.pin] = job.order

    def _may_pass(self, job: Job, pin: int | None) -> bool:
        return pin not in self._blocked or job.order < self._blocked[pin]

    def _is_open(self, job: Job) -> bool:
        return self._may_pass(job, None) and self._may_pass(job, job.pin)
