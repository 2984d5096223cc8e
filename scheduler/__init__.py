"""Who runs, who is preempted and on which rank. Imports no JAX and does no I/O.

    scheduler = Scheduler(SchedulerConfig(num_pages=64))
    scheduler.add(Request("a", prompt_token_ids=[1, 2, 3], max_tokens=8))
    plan = scheduler.schedule()
    scheduler.commit(plan, {"a": [17]})

docs/scheduling.md defines the rules S1, D1 and so on that the comments cite.
"""

from pagejax.scheduler.config import SchedulerConfig
from pagejax.scheduler.pacing.cost import StepCost
from pagejax.scheduler.plan import (
    AdapterUse,
    Event,
    PartIds,
    RankStats,
    ScheduledItem,
    SchedulerStats,
    StateMove,
    StepPlan,
)
from pagejax.scheduler.request import Request
from pagejax.scheduler.router import Router
from pagejax.scheduler.single import Scheduler

__all__ = [
    "AdapterUse",
    "Event",
    "PartIds",
    "RankStats",
    "Request",
    "Router",
    "ScheduledItem",
    "Scheduler",
    "SchedulerConfig",
    "SchedulerStats",
    "StateMove",
    "StepCost",
    "StepPlan",
]
