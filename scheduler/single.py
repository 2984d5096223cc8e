"""The scheduler for one rank."""

from collections.abc import Mapping, Sequence

from pagejax.scheduler.config import SchedulerConfig
from pagejax.scheduler.pacing.cost import StepCost
from pagejax.scheduler.plan import SchedulerStats, StepPlan
from pagejax.scheduler.request import Request
from pagejax.scheduler.router import Router


class Scheduler:
    """A `Router` with one rank, whose steps are single plans. `Router` documents the methods.

    scheduler = Scheduler(SchedulerConfig(num_pages=64))
    scheduler.add(Request("a", [1, 2, 3], max_tokens=8))
    plan = scheduler.schedule()
    scheduler.commit(plan, {"a": [17]})
    """

    def __init__(self, config: SchedulerConfig) -> None:
        self.config = config
        self._router = Router(config)

    @property
    def step_cost(self) -> StepCost | None:
        return self._router.step_cost

    @step_cost.setter
    def step_cost(self, cost: StepCost | None) -> None:
        self._router.step_cost = cost

    def check(self, request: Request) -> None:
        self._router.check(request)

    def add(self, request: Request) -> None:
        self._router.add(request)

    def abort(self, request_id: str) -> None:
        self._router.abort(request_id)

    def schedule(self, num_drafts: Mapping[str, int] | None = None) -> StepPlan:
        return self._router.schedule(num_drafts)[0]

    def commit(
        self, plan: StepPlan, sampled: Mapping[str, Sequence[int]], decoded: Sequence[int] | None = None
    ) -> list[str]:
        return self._router.commit((plan,), sampled, None if decoded is None else (decoded,))

    def tokens_of(self, request_id: str) -> Sequence[int]:
        return self._router.tokens_of(request_id)

    def reset_prefix_cache(self) -> None:
        self._router.reset_prefix_cache()

    def preempt_all(self) -> None:
        self._router.preempt_all()

    def replace_adapter(self, name: str, keep_kv: bool = False) -> None:
        self._router.replace_adapter(name, keep_kv)

    def adapters_in_use(self) -> set[str]:
        return self._router.adapters_in_use()

    def has_unfinished_requests(self) -> bool:
        return self._router.has_unfinished_requests()

    def stats(self) -> SchedulerStats:
        return self._router.stats()

    @property
    def num_never_run(self) -> int:
        return self._router.num_never_run

    def last_waiting(self) -> str | None:
        return self._router.last_waiting()
