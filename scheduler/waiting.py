"""The one queue that all ranks share (D3)."""

import bisect
import heapq
import itertools
from collections.abc import Callable, Iterator

from pagejax.scheduler.job import Job, by_order


class WaitingQueue:
    """Waiting requests in order, in one lane for each strict pin and one for the flexible.

    Lanes let a walk drop all the requests for a full rank at once, however many they are.
    """

    def __init__(self) -> None:
        self._lanes: dict[int | None, list[Job]] = {}
        self.never_run: list[Job] = []

    def __len__(self) -> int:
        return sum(map(len, self._lanes.values()))

    def add(self, job: Job) -> None:
        bisect.insort(self._lanes.setdefault(job.pin, []), job, key=by_order)
        if job.rank is None:
            bisect.insort(self.never_run, job, key=by_order)

    def discard(self, job: Job) -> None:
        for jobs in (self._lanes.get(job.pin, []), self.never_run):
            index = bisect.bisect_left(jobs, job.order, key=by_order)
            if index < len(jobs) and jobs[index] is job:
                del jobs[index]

    def lane(self, pin: int | None) -> list[Job]:
        return self._lanes.get(pin, [])

    def walk(self, is_open: Callable[[Job], bool]) -> Iterator[Job]:
        """Yields in order, and leaves each lane at its first request that is not open."""
        lanes = [itertools.takewhile(is_open, lane) for lane in self._lanes.values() if lane]
        # Asked again, because merging looks one request ahead in every lane.
        return filter(is_open, heapq.merge(*lanes, key=by_order))
