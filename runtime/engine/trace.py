"""Writes steps and scheduling decisions as a trace that Perfetto (ui.perfetto.dev) opens."""

import json
import os
from collections.abc import Sequence
from typing import Any

from pagejax.scheduler import StepPlan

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
        self._write("[\n" + json.dumps(_name("process_name", 0, "pagejax")))

    def add_step(self, start_seconds: float, end_seconds: float, plans: Sequence[StepPlan]) -> None:
        """Records one step. Times are on any one clock; the trace starts at the first step."""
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
                records.append(where | _describe(plan, self._num_steps))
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


def _describe(plan: StepPlan, step: int) -> dict[str, Any]:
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
    }
    return {
        "name": "mixed" if prefills and num_decodes else "prefill" if prefills else "decode",
        "args": args,
    }
