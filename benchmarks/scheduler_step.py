"""The host's cost of `schedule` plus `commit`, and what it must not depend on.

    python benchmarks/scheduler_step.py

All cases are built first and then stepped in turn, so that a noisy machine slows them alike. A sample is the
mean over `page_size` steps, in which every request fills one page, and a figure is the median sample.
"""

import statistics
import time
from array import array
from collections.abc import Sequence
from typing import Any

from pagejax.scheduler import Request, Router, SchedulerConfig, StepPlan

PAGE_SIZE = 16
NUM_RUNNING = 256
MAX_TOKENS = 1024
NUM_SAMPLES = 25
HYBRID: dict[str, Any] = {"num_states": 3 * NUM_RUNNING}
GEMMA_3 = (None, *[1024] * 5)


def prompt(index: int, length: int) -> Sequence[int]:
    return array("i", [index]) * length


class Case:
    """Ranks that each decode `NUM_RUNNING` background requests, with the next step planned ahead."""

    def __init__(
        self,
        context: int = 512,
        num_ranks: int = 1,
        pool: int = 1,
        num_slots: int = NUM_RUNNING,
        **caches: Any,
    ):
        self.config = SchedulerConfig(
            num_pages=pool * NUM_RUNNING * ((context + MAX_TOKENS) // PAGE_SIZE + 4),
            page_size=PAGE_SIZE,
            max_num_seqs=num_slots,
            max_num_batched_tokens=2 * NUM_RUNNING * context,
            **caches,
        )
        self.router = Router(self.config, num_ranks)
        self._decoded = [array("i", [0]) * num_slots] * num_ranks
        self.samples: list[float] = []
        self._num_added = 0
        for index in range(NUM_RUNNING * num_ranks):
            length, priority = context + index // num_ranks % PAGE_SIZE, -1 if index < num_ranks else 1
            self.add(length, priority, MAX_TOKENS, index % num_ranks)
        self._plans = self.router.schedule()
        self.step()
        self.step()  # a hybrid's prompt takes two

    def add(self, length: int, priority: int, max_tokens: int = 2, pin: int | None = None) -> str:
        self._num_added += 1
        name, tokens = str(self._num_added), prompt(self._num_added, length)
        self.router.add(Request(name, tokens, max_tokens, priority, dp_rank=pin, dp_relax=False))
        return name

    def step(self) -> tuple[StepPlan, ...]:
        plans = self.router.schedule()
        sampled = {item.request_id: [0] for plan in self._plans for item in plan.scheduled.chunks}
        self.router.commit(self._plans, sampled, self._decoded)
        self._plans = plans
        return plans

    def sample(self) -> None:
        start = time.process_time()
        for _ in range(PAGE_SIZE):
            plans = self.step()
        self.samples.append((time.process_time() - start) / PAGE_SIZE * 1e3)
        if any(len(plan.scheduled) != NUM_RUNNING or plan.events for plan in plans):
            raise RuntimeError("the case left its steady state")

    @property
    def ms(self) -> float:
        return statistics.median(self.samples)


def with_queue(num_waiting: int) -> Case:
    case = Case()
    for _ in range(num_waiting):
        case.add(32, priority=1)
    return case


def with_blocked_urgent(context: int) -> Case:
    """It may evict all but the first request, and even that would not let it in."""
    case = Case(context, num_slots=NUM_RUNNING + 1)
    case.add((case.config.num_pages - 1) * PAGE_SIZE, priority=0)
    return case


def steps_until_urgent_runs(case: Case) -> int:
    name = case.add(100, priority=-5)
    num_steps = 1
    while all(item.request_id != name for item in case.step()[0].scheduled):
        num_steps += 1
    return num_steps


def main() -> None:
    cases = {
        "256 running, context 512": (Case(), ""),
        "100,000 waiting": (with_queue(100_000), "at most 1.5"),
        "pool 64 times larger": (Case(pool=64), "about 1"),
        "context 4,096": (Case(context=4096), "about 1"),
        "context 32,768": (Case(context=32768), "about 1"),
        "urgent request blocked, context 512": (with_blocked_urgent(512), "about 1"),
        "urgent request blocked, context 4,096": (with_blocked_urgent(4096), "about 1"),
        "hybrid, context 512": (Case(**HYBRID), "at most 0.8 ms"),
        "hybrid, context 32,768": (Case(context=32768, **HYBRID), "at most 0.8 ms"),
        "windows as gpt-oss, context 4,096": (Case(context=4096, windows=(None, 128)), "at most 0.8 ms"),
        "windows as Gemma 3, context 4,096": (Case(context=4096, windows=GEMMA_3), "at most 0.8 ms"),
        "8 ranks of 256": (Case(num_ranks=8), "about 8"),
    }
    for _ in range(NUM_SAMPLES):
        for case, _ in cases.values():
            case.sample()
    base = cases["256 running, context 512"][0].ms
    print(f"schedule + commit at 256 running: {base:.3f} ms a step (target: at most 0.5)\n")
    print(f"{'case':40}{'ms':>8}{'ratio':>8}  target")
    for name, (case, target) in cases.items():
        print(f"{name:40}{case.ms:8.3f}{case.ms / base:8.2f}  {target}")
    num_steps = steps_until_urgent_runs(cases["100,000 waiting"][0])
    print(f"\nplans until an urgent request runs under full load: {num_steps} (target: 1)")


if __name__ == "__main__":
    main()
