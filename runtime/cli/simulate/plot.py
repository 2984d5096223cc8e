"""The timeline picture of `pagejax simulate`: one row for each request, one panel for each run."""

from __future__ import annotations

import dataclasses
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pagejax.runtime.cli.files import write_file
from pagejax.scheduler import StepPlan
from pagejax.scheduler.simulation.workload import Arrival

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_ROWS = 120
_COLOURS = {"queued": "#d0d4da", "prefill": "#e69f00", "decode": "#0072b2", "preempted": "#d6336c"}


@dataclasses.dataclass
class Span:
    state: str
    start: float
    end: float


class Timeline:
    """Listens to a simulation, and keeps what happens to the first `MAX_ROWS` requests to arrive."""

    def __init__(self, arrivals: Sequence[Arrival]) -> None:
        first = sorted(enumerate(arrivals), key=lambda pair: pair[1].time)[:MAX_ROWS]
        self.arrivals = {str(index): arrival for index, arrival in first}
        self.spans = {name: [Span("queued", a.time, a.time)] for name, a in self.arrivals.items()}

    def add_step(self, start: float, end: float, plans: Sequence[StepPlan]) -> None:
        for plan in plans:
            for request_id in plan.preempted:
                self._mark(request_id, "preempted", start, end)
            for item in plan.scheduled:
                is_prefill = item.admitted or item.num_tokens > item.num_samples
                self._mark(item.request_id, "prefill" if is_prefill else "decode", start, end)

    def _mark(self, request_id: str, state: str, start: float, end: float) -> None:
        if spans := self.spans.get(request_id):
            if spans[-1].state == state:
                spans[-1].end = end
            else:
                spans[-1].end = start
                spans.append(Span(state, start, end))


def draw(timelines: Mapping[str, Timeline], path: str) -> None:
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    figure = Figure(figsize=(max(8, 5.5 * len(timelines)), 5.5), dpi=110, layout="constrained")
    panels = figure.subplots(1, len(timelines), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (name, timeline) in zip(panels, timelines.items(), strict=True):
        _draw_panel(axes, timeline)
        axes.set(title=name, xlabel="simulated seconds")
    panels[0].set_xlim(left=0)
    panels[0].set_ylabel(f"the first {len(timeline.arrivals)} requests, one row each")
    handles = [Patch(color=colour, label=state) for state, colour in _COLOURS.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False)
    picture = io.BytesIO()
    figure.savefig(picture, format=Path(path).suffix[1:].lower())
    write_file(path, picture.getvalue())


def _draw_panel(axes: Axes, timeline: Timeline) -> None:
    groups: dict[int, list[str]] = {}
    for name, arrival in timeline.arrivals.items():
        groups.setdefault(arrival.priority, []).append(name)
    row, ticks = 0, {}
    for priority, names in sorted(groups.items()):
        if row:
            axes.axhline(row - 1.5, color="#555555", linewidth=0.6)
        ticks[f"priority {priority}"] = row + (len(names) - 1) / 2
        for name in names:
            spans = timeline.spans[name]
            bars = [(span.start, span.end - span.start) for span in spans]
            axes.broken_barh(bars, (row - 0.4, 0.8), facecolors=[_COLOURS[span.state] for span in spans])
            row += 1
        row += 2
    axes.set_yticks(list(ticks.values()), list(ticks))
    axes.set_ylim(row - 1.5, -1.5)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)
