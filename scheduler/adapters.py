"""One rank's adapter slots (A1, A2)."""

import bisect

from pagejax.scheduler.job import Job, by_order
from pagejax.scheduler.plan import AdapterUse


class AdapterSlots:
    """The running requests of an adapter share a slot, which belongs to the first of them in the order."""

    def __init__(self, num_slots: int) -> None:
        self.num_slots = num_slots
        self.versions: dict[str | None, int] = {}  # how often each was replaced; alike on all ranks (A4)
        self.holders: dict[str, list[Job]] = {}  # in order
        self._slot_of: dict[str, int] = {}  # of the idle adapters too, the longest idle first
        self._last: Job | None = None  # the latest owner, while every slot is held

    def is_closed_to(self, job: Job) -> bool:
        """Whether all slots belong to requests ahead of `job` that have other adapters."""
        return (owner := self._in_the_way_of(job)) is not None and owner.order < job.order

    def victims_for(self, job: Job) -> list[Job]:
        """Those whose slot it needs, in order, if the rank is not closed to it."""
        owner = self._in_the_way_of(job)
        return self.holders[owner.adapter].copy() if owner and owner.adapter else []

    def acquire(self, job: Job) -> None:
        if job.adapter is None:
            return
        if job.adapter not in self._slot_of:
            slot = len(self._slot_of)
            if slot == self.num_slots:
                slot = self._slot_of.pop(next(name for name in self._slot_of if name not in self.holders))
            self._slot_of[job.adapter] = slot
        bisect.insort(self.holders.setdefault(job.adapter, []), job, key=by_order)
        self._find_last()

    def release(self, job: Job) -> None:
        if job.adapter is None:
            return
        self.holders[job.adapter].remove(job)
        if not self.holders[job.adapter]:
            del self.holders[job.adapter]
            self._slot_of[job.adapter] = self._slot_of.pop(job.adapter)
        self._find_last()

    def use_of(self, job: Job) -> AdapterUse:
        assert job.slot is not None
        return AdapterUse(job.slot, job.adapter, None if job.adapter is None else self._slot_of[job.adapter])

    def _in_the_way_of(self, job: Job) -> Job | None:
        return None if job.adapter is None or job.adapter in self.holders else self._last

    def _find_last(self) -> None:
        is_full = len(self.holders) == self.num_slots
        self._last = max([jobs[0] for jobs in self.holders.values()], key=by_order) if is_full else None
