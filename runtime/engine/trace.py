"""Writes steps and scheduling decisions as a trace that Perfetto (ui.perfetto.dev) opens."""

import json
import os
from collections.abc import Iterable, Sequence
from typing import Any

from pagejax.scheduler import SchedulerConfig, StepPlan
from pagejax.scheduler.pacing.cost import BucketCost, Work

SIZES = (
    *("num_pages", "page_size", "max_num_seqs", "max_num_batched_tokens", "headroom_pages"),
    *("enable_prefix_caching", "num_host_pages", "windows", "num_states", "max_loras"),
)
"""What a trace tells the simulator of the scheduler's config."""

_END = b"\n]\n"


class TraceWriter:
    """Streams a JSON array in the Trace Event Format, with a track of steps and one of decisions per rank.

        trace = TraceWriter("steps.json")
        trace.add_step(start_seconds, end_seconds, plans)
        trace.close()

    Nothing is kept in memory. Each step is one write that replaces the closing bracket and ends with a new
    one, so the file is complete JSON even if the process is killed between steps.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._fd: int | None = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        self._offset = 0
        self._origin: float | None = None
        self._last_end = 0
        self._num_steps = 0
        self._config: SchedulerConfig | None = None
        self._write("[\n" + json.dumps(_name("process_name", 0, "pagejax")))

    def describe_engine(
        self,
        config: SchedulerConfig,
        num_ranks: int,
        buckets: Iterable[BucketCost],
        overlap_steps: bool,
        num_speculative_tokens: int = 0,
    ) -> None:
        """Adds what the simulator needs to stand in for this engine. Perfetto passes over it."""
        self._config = config
        args = {name: getattr(config, name) for name in SIZES} | {
            "num_ranks": num_ranks,
            "buckets": [bucket[:2] for bucket in buckets],
            "overlap_steps": overlap_steps,
            "num_speculative_tokens": num_speculative_tokens,
        }
        self._write(",\n" + json.dumps({"ph": "M", "pid": 1, "tid": 0, "name": "engine", "args": args}))

    def add_step(
        self, start_seconds: float, end_seconds: float, plans: Sequence[StepPlan], is_typical: bool = True
    ) -> None:
        """Records one step. Times are on any one clock; the trace starts at the first step.

        A step that is not typical, such as one that compiled, is left out when a cost model is fitted.
        """
        records = []
        if self._origin is None:
            self._origin = start_seconds
            for rank in range(len(plans)):
                records.append(_name("thread_name", 2 * rank + 1, f"rank {rank} steps"))
                records.append(_name("thread_name", 2 * rank + 2, f"rank {rank} decisions"))
        planned = round((start_seconds - self._origin) * 1e6)
        # A step that was dispatched early ran after its predecessor, and slices on a track may not overlap.
        start = max(planned, self._last_end)
        self._last_end = max(start, round((end_seconds - self._origin) * 1e6))
        for rank, plan in enumerate(plans):
            if plan.scheduled:
                where = {"ph": "X", "pid": 1, "tid": 2 * rank + 1, "ts": start, "dur": self._last_end - start}
                records.append(where | _describe(plan, self._num_steps, self._config, is_typical))
            for kind, request_id, reason in plan.events:
                where = {"ph": "i", "s": "t", "pid": 1, "tid": 2 * rank + 2, "ts": planned}
                args = {"request_id": request_id, "reason": reason, "rank": rank, "step": self._num_steps}
                records.append(where | {"name": kind, "args": args})
        self._num_steps += 1
        if records:
            self._write("".join(",\n" + json.dumps(record) for record in records))

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None

    def _write(self, text: str) -> None:
        if self._fd is None:
            raise ValueError("the trace is closed")
        data = text.encode()
        if os.pwrite(self._fd, data + _END, self._offset) < len(data) + len(_END):
            os.ftruncate(self._fd, self._offset)
            os.pwrite(self._fd, _END, self._offset)
            raise OSError("the trace file cannot grow: its disk is full")
        self._offset += len(data)


def _name(kind: str, track: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "pid": 1, "tid": track, "name": kind, "args": {"name": name}}


def _describe(plan: StepPlan, step: int, config: SchedulerConfig | None, is_typical: bool) -> dict[str, Any]:
    prefills = {
        item.request_id: item.num_tokens
        for item in plan.scheduled
        if item.admitted or item.num_tokens > item.num_samples
    }
    num_decodes = len(plan.scheduled) - len(prefills)
    args = {
        "step": step,
        "num_tokens": sum(item.num_tokens for item in plan.scheduled),
        "num_decodes": num_decodes,
        "prefill_tokens": prefills,
        "num_page_saves": len(plan.page_saves),
        "num_page_loads": len(plan.page_loads),
        "longest_context": max(item.start + item.num_tokens for item in plan.scheduled),
        "work": Work.of(plan, config)._asdict(),
        "is_typical": is_typical,
    }
    return {
        "name": "mixed" if prefills and num_decodes else "prefill" if prefills else "decode",
        "args": args,
    }
