"""S1: a policy turns a request into its sort key, once, on arrival."""

import numbers
from typing import Any, NamedTuple

from pagejax.errors import refuse
from pagejax.scheduler.config import SchedulerConfig
from pagejax.scheduler.request import Request


class Standing(NamedTuple):
    key: Any
    # The key without the arrival time. The cap on background prefill compares tiers, so that coming later
    # does not make a request background work.
    tier: Any


def standing(request: Request, config: SchedulerConfig) -> Standing:
    if callable(config.policy):
        key = _comparable(config.policy(request))
        return Standing(key, key)
    if request.tenant is not None and config.policy != "fair":
        raise ValueError(
            f"tenant has no effect under the {config.policy} policy: leave it out or choose the fair policy"
        )
    if config.policy == "aging":
        return Standing(request.arrival_time + request.priority * config.aging_seconds, request.priority)
    if config.policy == "deadline":
        deadline = request.deadline
        if deadline is None:
            deadline = request.arrival_time + config.default_deadline_seconds
        # Rounded, because equal allowances differ in their last bits once a clock was added to them.
        return Standing(deadline, round(deadline - request.arrival_time, 3))
    if config.policy == "fcfs" and request.priority != 0:
        raise ValueError(
            f"priority is {request.priority}, but the fcfs policy has no priorities: "
            "leave it at 0 or choose the priority policy"
        )
    return Standing(request.priority, request.priority)  # `fair` adds a virtual start to it: see shares.py


def _comparable(key: object) -> tuple[int, object]:
    """Tags a caller's key by type, so that comparing two keys can never fail in the middle of a plan."""
    if isinstance(key, numbers.Real) and key == key:
        return (0, key)
    if isinstance(key, str):
        return (1, key)
    if isinstance(key, tuple | list):
        return (2, tuple(map(_comparable, key)))
    refuse("the policy's key", "a number other than NaN, a string or a tuple of those", key)
