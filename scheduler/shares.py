"""S9: start-time fair queueing. A tenant's requests are spaced by their tokens over its weight.

Each priority has a virtual clock of its own, so a tenant's background work never delays its urgent work.
"""

import dataclasses
from collections import OrderedDict, deque
from typing import NamedTuple

from pagejax.scheduler.config import SchedulerConfig
from pagejax.scheduler.job import Job
from pagejax.scheduler.request import Request

_LONGEST_GUESS = 1024  # output tokens; `max_tokens` is often just what the context leaves
_MEMORY = 0.9  # what is left of a tenant's record after one more request has ended
_LEAST_USE = 1 / 8  # so that a run of cheap requests cannot buy a flood of dear ones its place
_LONG_QUEUE = 64  # for each rank; chance must not reach it, since a cap would then make the queue grow
_WATCHFUL_STEPS = 4096  # about a minute on a GPU


@dataclasses.dataclass(slots=True)
class _Account:
    """One tenant at one priority."""

    weight: float
    finish: float = 0.0  # the virtual time up to which it has been charged
    starts: dict[Job, float] = dataclasses.field(default_factory=dict)  # of its open requests, by arrival
    num_queued: int = 0  # of those, the ones never admitted,
    num_backlog: int = 0  # and the ones that have been in a long queue
    num_used: float = 0.0  # by its latest requests,
    num_guessed: float = 0.0  # and what their lengths had suggested

    @property
    def use(self) -> float:
        return max(self.num_used / self.num_guessed, _LEAST_USE) if self.num_guessed else 1.0


@dataclasses.dataclass(slots=True)
class _Clock:
    """The tenants of one priority."""

    accounts: dict[str | None, _Account] = dataclasses.field(default_factory=dict)
    # The latest start so far, as of each of the last admissions: half as many as the requests under way.
    recent: deque[float] = dataclasses.field(default_factory=lambda: deque([0.0]))
    leader: str | None = None  # the tenant of the latest start
    num_open: int = 0
    num_started: int = 0
    sweep_at: int = 64

    @property
    def now(self) -> float:
        """About the middle of the running requests, so that a newcomer goes ahead of the later half."""
        return self.recent[0]

    def sweep(self) -> None:
        """Forgets the tenants that have nothing open and owe nothing, whenever their number has doubled."""
        if len(self.accounts) >= self.sweep_at:
            self.accounts = {name: a for name, a in self.accounts.items() if a.starts or a.finish > self.now}
            self.sweep_at = 2 * len(self.accounts) + 64


class _Bill(NamedTuple):
    tenant: str | None
    num_prompt: int
    num_guessed: int
    num_charged: float  # in advance
    num_cached: int | None = None  # at its first admission
    has_passed: bool = False


class Shares:
    def __init__(self, config: SchedulerConfig, num_ranks: int) -> None:
        self._weights = dict(config.tenant_weights or {})
        self._clocks: dict[int, _Clock] = {}
        self._bills: dict[Job, _Bill] = {}
        self._long_queue = min(_LONG_QUEUE, config.max_num_seqs) * num_ranks
        self._step = 0
        # The priorities and tenants with no backlog, by the step of their latest arrival, oldest first.
        self._light: OrderedDict[tuple[int, str | None], int] = OrderedDict()

    def begin_step(self) -> bool:
        """Whether backlogs are background work in it, which keeps steps short for a light tenant."""
        self._step += 1
        while self._light and next(iter(self._light.values())) + _WATCHFUL_STEPS < self._step:
            self._light.popitem(last=False)
        return bool(self._light)

    def open(self, job: Job, request: Request) -> None:
        """Gives `job` its place in the order, and charges its tenant what it will probably use."""
        clock, tenant = self._clocks.setdefault(job.tier, _Clock()), request.tenant
        clock.sweep()
        weight = 1.0 if tenant is None else self._weights.get(tenant, 1.0)
        account = clock.accounts.setdefault(tenant, _Account(weight))
        num_guessed = job.num_tokens + min(request.max_tokens, _LONGEST_GUESS)
        bill = self._bills[job] = _Bill(tenant, job.num_tokens, num_guessed, num_guessed * account.use)
        due = max(account.finish, clock.now)
        account.finish = due + bill.num_charged / weight
        # A refund must not let a request pass an earlier one of its own tenant.
        account.starts[job] = start = max(due, next(reversed(account.starts.values()), due))
        job.order = (job.tier, start), job.order[1]
        clock.num_open += 1
        account.num_queued += 1
        if account.num_queued > self._long_queue:
            self._mark_backlog(account)
        self._light.pop((job.tier, tenant), None)
        if not account.num_backlog:
            self._light[job.tier, tenant] = self._step

    def _mark_backlog(self, account: _Account) -> None:
        for job in reversed(account.starts):
            if job.is_backlog:  # and so were all that waited before it
                break
            if job.rank is None:
                job.is_backlog = True
                account.num_backlog += 1

    def start(self, job: Job) -> str | None:
        """Moves the clock on at a request's first admission, and says what put it at its place."""
        bill, clock = self._bills[job], self._clocks[job.tier]
        if bill.num_cached is not None:
            return None
        account = clock.accounts[bill.tenant]
        account.num_queued -= 1
        start, latest = account.starts[job], clock.recent[-1]
        if start >= latest:
            clock.leader = bill.tenant
        self._bills[job] = bill._replace(num_cached=job.num_scheduled, has_passed=bill.tenant != clock.leader)
        clock.num_started += 1
        clock.recent.append(max(latest, start))
        while len(clock.recent) > clock.num_started // 2 + 1:
            clock.recent.popleft()
        tenant = "the unnamed tenant" if bill.tenant is None else f"tenant {bill.tenant}"
        is_capped = job.is_backlog and bool(self._light)
        return (
            f"{tenant}, of weight {account.weight:g}, was due at virtual time {start:.0f} "
            f"and paid for {bill.num_charged:.0f} tokens in advance"
            + "; it is from a long queue, so it prefills as background work"
            * is_capped
        )

    def has_passed(self, job: Job) -> bool:
        """Whether it entered ahead of another tenant's request that had started already."""
        return self._bills[job].has_passed

    def close(self, job: Job) -> None:
        """Settles: the tenant pays for the prompt tokens that were computed, once, and for the output."""
        bill, clock = self._bills.pop(job), self._clocks[job.tier]
        account, num_used = clock.accounts[bill.tenant], 0
        if bill.num_cached is None:
            account.num_queued -= 1
        else:
            has_output = len(job.tokens) > bill.num_prompt
            reached = len(job.tokens) if has_output else min(job.num_scheduled, bill.num_prompt)
            num_used = max(reached - bill.num_cached, 0)
            account.num_used = _MEMORY * account.num_used + num_used
            account.num_guessed = _MEMORY * account.num_guessed + bill.num_guessed
            clock.num_started -= 1
        account.finish += (num_used - bill.num_charged) / account.weight
        del account.starts[job]
        account.num_backlog -= job.is_backlog
        clock.num_open -= 1
        if not clock.num_open:
            del self._clocks[job.tier]
