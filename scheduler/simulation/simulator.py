"""Replays a workload through the real router against a model of what a step costs."""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from pagejax.scheduler.config import SchedulerConfig
from pagejax.scheduler.pacing.cost import StepCost as StepCost
from pagejax.scheduler.pacing.cost import Work
from pagejax.scheduler.plan import ScheduledItem, StepPlan
from pagejax.scheduler.request import Request
from pagejax.scheduler.router import Router
from pagejax.scheduler.simulation.workload import Arrival

StepListener = Callable[[float, float, Sequence[StepPlan]], None]
_SAMPLE = (0,)
_MOST_TOKENS_PAST_THE_POOL = 2**24  # where every layer has a window, the pool sets no limit


@dataclasses.dataclass(slots=True)
class Outcome:
    """What happened to one request. Times are seconds from the start."""

    arrival: Arrival
    first_token_time: float | None = None
    last_token_time: float = math.nan
    end_time: float = math.nan
    num_cached_tokens: int | None = None  # at its first admission
    num_preemptions: int = 0
    num_reached: int = 0  # the furthest position that it has computed


@dataclasses.dataclass
class Simulation:
    """The result of `simulate`."""

    outcomes: list[Outcome] = dataclasses.field(default_factory=list)
    refusals: list[str] = dataclasses.field(default_factory=list)  # why `add` refused, one per request
    # By priority, how often each gap between two tokens occurred, in seconds to four digits.
    token_gaps: defaultdict[int, Counter[float]] = dataclasses.field(
        default_factory=lambda: defaultdict(Counter)
    )
    busy_seconds: list[float] = dataclasses.field(default_factory=list)  # by rank
    stepping_seconds: float = 0.0
    seconds: float = 0.0
    num_steps: int = 0
    num_computed_tokens: int = 0
    num_recomputed_tokens: int = 0
    num_adapter_loads: int = 0
    # By tenant, the tokens computed for the first time in steps in which every tenant had a request waiting.
    contested_tokens: Counter[str | None] = dataclasses.field(default_factory=Counter)

    @property
    def recomputed_share(self) -> float:
        """Of all computed tokens, those that the same request had computed before."""
        return self.num_recomputed_tokens / self.num_computed_tokens

    @property
    def cache_hit_share(self) -> float:
        """Of all prompt tokens, those that were cached at first admission."""
        num_cached = sum(outcome.num_cached_tokens or 0 for outcome in self.outcomes)
        return num_cached / sum(outcome.arrival.prompt_tokens for outcome in self.outcomes)

    @property
    def output_tokens_per_second(self) -> float:
        return sum(outcome.arrival.output_tokens for outcome in self.outcomes) / self.seconds

    @property
    def rank_balance(self) -> float:
        """The share of each step for which the average rank works rather than waits for the slowest."""
        return sum(self.busy_seconds) / len(self.busy_seconds) / self.stepping_seconds

    @property
    def num_missed_deadlines(self) -> int:
        """Requests that brought a deadline and ended after it."""
        return sum(
            outcome.end_time > outcome.arrival.time + outcome.arrival.deadline
            for outcome in self.outcomes
            if outcome.arrival.deadline is not None
        )

    def ttft(self, priority: int | None = None) -> Counter[float]:
        """How often each time to the first token occurred, for one priority or for all."""
        return Counter(
            outcome.first_token_time - outcome.arrival.time
            for outcome in self.outcomes
            if outcome.first_token_time is not None and priority in (None, outcome.arrival.priority)
        )

    def tenant_ttft(self, tenant: str | None) -> Counter[float]:
        return Simulation([outcome for outcome in self.outcomes if outcome.arrival.tenant == tenant]).ttft()

    def share_of(self, tenant: str | None) -> float:
        """Of the contested tokens. NaN if the tenants never all waited at once."""
        return self.contested_tokens[tenant] / (self.contested_tokens.total() or math.nan)


def percentile(counts: Counter[float], percent: float) -> float:
    """The least value that `percent` of the samples do not exceed. NaN if there are none."""
    remaining = counts.total() * percent / 100
    for value in sorted(counts):
        remaining -= counts[value]
        if remaining <= 0:
            return value
    return math.nan


def simulate(
    arrivals: Iterable[Arrival],
    config: SchedulerConfig,
    num_ranks: int = 1,
    cost: StepCost | None = None,
    listeners: Sequence[StepListener] = (),
    overlap_steps: bool = False,
) -> Simulation:
    """Runs every arrival to its end. The slowest rank sets the pace of each step (D6).

    A request's id is its index in `arrivals`. Under `fcfs`, priorities only label the results, as
    tenants do under the other named policies but `fair`. Each listener is called with every step's start, end
    and plans. With `overlap_steps`, a step is planned as the one before it starts, as in the engine.
    """
    pending = sorted(enumerate(arrivals), key=lambda pair: pair[1].time)[::-1]
    num_tenants = len({arrival.tenant for _, arrival in pending})
    replay = _Replay(Router(config, num_ranks), cost or StepCost(), overlap_steps, num_tenants)
    now = 0.0
    while pending or replay.router.has_unfinished_requests():
        if not replay.router.has_unfinished_requests():
            now = max(now, pending[-1][1].time)
        while pending and pending[-1][1].time <= now:
            replay.add(*pending.pop())
        if replay.router.has_unfinished_requests():
            start, (now, plans) = now, replay.step(now)
            for listener in listeners:
                listener(start, now, plans)
    if not replay.result.outcomes:
        raise ValueError("no request can run: " + next(iter(replay.result.refusals), "the workload is empty"))
    return replay.result


def round_robin(arrivals: Iterable[Arrival], num_ranks: int) -> list[Arrival]:
    """The baseline for the router: pins the requests strictly to the ranks in turn. Strict pins stay."""
    return [
        arrival
        if arrival.dp_rank is not None and not arrival.dp_relax
        else dataclasses.replace(arrival, dp_rank=index % num_ranks, dp_relax=False)
        for index, arrival in enumerate(arrivals)
    ]


class _Replay:
    def __init__(self, router: Router, cost: StepCost, overlap_steps: bool, num_tenants: int) -> None:
        self.router = router
        router.step_cost = cost
        self.result = Simulation(busy_seconds=[0.0] * router.num_ranks)
        self._cost, self._overlap_steps, self._num_tenants = cost, overlap_steps, num_tenants
        self._in_flight: Sequence[StepPlan] = ()
        self._num_queued: Counter[str | None] = Counter()  # never admitted, of the tenants that have any
        num_pooled = router.config.num_parts * router.config.page_size
        self._longest = min(router.max_sequence_len, max(num_pooled, _MOST_TOKENS_PAST_THE_POOL))
        self._live: dict[str, Outcome] = {}
        self._loaded: dict[tuple[int, int | None], str | None] = {}  # by rank and adapter slot

    def add(self, index: int, arrival: Arrival) -> None:
        config = self.router.config
        try:
            if arrival.prompt_tokens > self._longest:  # before building such a prompt
                raise ValueError(
                    f"a prompt of {arrival.prompt_tokens} tokens exceeds the KV cache of "
                    f"{self._longest}: raise num_pages"
                )
            request = Request(
                str(index),
                arrival.prompt(index),
                arrival.output_tokens,
                0 if config.policy == "fcfs" else arrival.priority,
                arrival_time=arrival.time,
                deadline=None if arrival.deadline is None else arrival.time + arrival.deadline,
                dp_rank=arrival.dp_rank,
                dp_relax=arrival.dp_relax,
                tenant=arrival.tenant if config.policy == "fair" or callable(config.policy) else None,
                adapter=arrival.adapter,
            )
            self.router.add(request)
        except ValueError as error:
            self.result.refusals.append(f"request {index}: {error}")
            return
        self._live[request.request_id] = Outcome(arrival)
        self._num_queued[arrival.tenant] += 1
        self.result.outcomes.append(self._live[request.request_id])

    def step(self, start: float) -> tuple[float, Sequence[StepPlan]]:
        result, live = self.result, self._live
        plans = self._in_flight or self.router.schedule()
        self._in_flight = self.router.schedule() if self._overlap_steps else ()
        durations = self._cost.rank_seconds([Work.of(plan, self.router.config) for plan in plans])
        end = start + max(durations) * any(plan.scheduled for plan in plans)
        sampled = {}
        previous = []  # the priority and the previous token's time, for each token but a request's first
        for rank, plan in enumerate(plans):
            if plan.scheduled:
                result.busy_seconds[rank] += durations[rank]
            for request_id in plan.preempted:
                live[request_id].num_preemptions += 1
            for _, adapter, slot in plan.adapters:
                result.num_adapter_loads += self._loaded.get((rank, slot)) != adapter
                self._loaded[rank, slot] = adapter
            for item in plan.scheduled:
                outcome = live[item.request_id]
                self._count_tokens(outcome, item)
                if item.num_samples:
                    sampled[item.request_id] = _SAMPLE
                    if outcome.first_token_time is None:
                        outcome.first_token_time = end
                    else:
                        previous.append((outcome.arrival.priority, outcome.last_token_time))
                    outcome.last_token_time = end
        for (priority, time), count in Counter(previous).items():
            result.token_gaps[priority][float(f"{end - time:.4g}")] += count
        for request_id in self.router.commit(plans, sampled):
            live.pop(request_id).end_time = end
        result.num_steps += 1
        result.stepping_seconds += end - start
        result.seconds = end
        return end, plans

    def _count_tokens(self, outcome: Outcome, item: ScheduledItem) -> None:
        _, start, num_tokens, _, _, _, admitted = item
        self.result.num_computed_tokens += num_tokens
        tenant = outcome.arrival.tenant
        if admitted and outcome.num_cached_tokens is None:
            outcome.num_cached_tokens = start
            self._num_queued[tenant] -= 1
            if not self._num_queued[tenant]:
                del self._num_queued[tenant]
        if start < outcome.num_reached:
            self.result.num_recomputed_tokens += min(num_tokens, outcome.num_reached - start)
        if start + num_tokens > outcome.num_reached:
            if len(self._num_queued) == self._num_tenants > 1:
                self.result.contested_tokens[tenant] += start + num_tokens - max(start, outcome.num_reached)
            outcome.num_reached = start + num_tokens
