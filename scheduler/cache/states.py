"""One rank's recurrent states, and the snapshots of them that the prefix cache keeps (S6, S7)."""

from collections import Counter, OrderedDict

from pagejax.scheduler.config import SchedulerConfig
from pagejax.scheduler.job import Job
from pagejax.scheduler.plan import StateMove


def last_pause(num_tokens: int, page_size: int) -> int:
    """The pages before a prompt's snapshot. It stays a page short of the end, which a chat's next turn may
    not repeat: templates drop the opening of an answer, such as that of its reasoning, from the history.
    """
    return num_tokens // page_size - 1


class StatePool:
    """Every row is in exactly one of `_free`, `_idle` (a snapshot that nobody holds) and `_holders`.

    A running request holds two rows at most: its state, and its latest snapshot. The pool has two for each
    slot, so nobody waits or is evicted for a row, and nobody loses one to another request.
    A snapshot costs no copy: after a step that ends a page, the request leaves its row and writes another.
    """

    def __init__(self, config: SchedulerConfig) -> None:
        self._page_size = config.page_size
        self._free = list(reversed(range(config.num_states)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # the next to go first
        self._holders: Counter[int] = Counter()
        self.row_of: dict[bytes, int] = {}  # by the key of the page that the snapshot follows
        self._key_of: dict[int, bytes] = {}
        self._in_flight: dict[int, tuple[Job, int]] = {}  # who is writing a snapshot, and of which position
        self._lasting: set[int] = set()  # a pause made them, or a request started from them
        self._moving: list[Job] = []  # they need a row for their next step

    def acquire(self, job: Job) -> None:
        """Starts `job` from the snapshot at `job.num_scheduled`, or from zeros."""
        job.state = job.snapshot = None
        if job.num_scheduled:
            job.snapshot = row = self.row_of[job.page_keys[job.num_scheduled // self._page_size - 1]]
            self._idle.pop(row, None)
            self._holders[row] += 1
            self._lasting.add(row)
        self._moving.append(job)

    def plan(self, due: list[Job]) -> tuple[StateMove, ...]:
        """The moves of a step whose tokens are handed out. All for which it ends a page are among `due`."""
        moves = []
        for job in self._moving:
            if job.state is not None:
                self._let_go(job.snapshot, is_outdated=True)
                job.snapshot = job.state
            job.state = self._take()
            assert job.slot is not None
            moves.append(StateMove(job.slot, job.snapshot, job.state))
        size = self._page_size
        self._moving = [job for job in due if not job.num_scheduled % size and job.publishes]
        for job in self._moving:
            assert job.state is not None
            self._in_flight[job.state] = job, job.num_scheduled
            if job.num_scheduled in job.pauses:
                self._lasting.add(job.state)
        return tuple(moves)

    def publish(self, job: Job, position: int) -> None:
        """Offers the state after `position` tokens to the cache, unless its row was handed out again."""
        for row in (job.snapshot, job.state):
            if row is not None and self._in_flight.get(row) == (job, position):
                del self._in_flight[row]
                self._key_of[row] = job.page_keys[position // self._page_size - 1]
                self.row_of.setdefault(self._key_of[row], row)
                if row in self._idle:
                    self._shelve(row)

    def release(self, job: Job) -> None:
        if job in self._moving:
            self._moving.remove(job)
        self._let_go(job.snapshot)
        self._let_go(job.state)

    def forget(self, job: Job) -> None:
        """Gives up on what an ended, released request still has in flight."""
        for row in (job.snapshot, job.state):
            if row in self._in_flight and self._in_flight[row][0] is job:
                del self._in_flight[row]
                self._shelve(row)

    def clear_cache(self) -> None:
        self._free.extend(self._idle)
        for table in (self._idle, self.row_of, self._key_of, self._in_flight, self._lasting):
            table.clear()

    def _take(self) -> int:
        if self._free:
            row = self._free.pop()
        else:
            row, _ = self._idle.popitem(last=False)
            self._unlist(row)
        self._holders[row] = 1
        return row

    def _let_go(self, row: int | None, is_outdated: bool = False) -> None:
        if row is None:
            return
        self._holders[row] -= 1
        if not self._holders[row]:
            del self._holders[row]
            self._shelve(row)
            # Or else each decoding request would push a snapshot out of the cache with every page.
            if is_outdated and row in self._idle and row not in self._lasting:
                self._idle.move_to_end(row, last=False)

    def _shelve(self, row: int) -> None:
        """Keeps a row that nobody holds, if it is or will be the cache's snapshot of some tokens."""
        key = self._key_of.get(row)
        if row in self._in_flight or (key and self.row_of.setdefault(key, row) == row):
            self._idle[row] = None
        else:
            self._idle.pop(row, None)
            self._unlist(row)
            self._free.append(row)

    def _unlist(self, row: int) -> None:
        self._in_flight.pop(row, None)
        self._lasting.discard(row)
        if (key := self._key_of.pop(row, None)) and self.row_of.get(key) == row:
            del self.row_of[key]
