"""The table of `pagejax simulate`: one column for each run."""

import math
from collections import Counter
from collections.abc import Callable, Mapping

from pagejax.scheduler.simulation.simulator import Simulation, percentile

_PERCENTS = (50, 90, 99)
_MOST_TENANTS = 8
_TOTALS: dict[str, Callable[[Simulation], str]] = {
    "duration (s)": lambda run: f"{run.seconds:,.1f}",
    "output tokens/s": lambda run: f"{run.output_tokens_per_second:,.0f}",
    "preemptions": lambda run: f"{sum(outcome.num_preemptions for outcome in run.outcomes):,}",
    "recomputed tokens": lambda run: f"{run.num_recomputed_tokens:,} ({run.recomputed_share:.1%})",
    "prompt tokens from cache": lambda run: f"{run.cache_hit_share:.1%}",
    "rank balance": lambda run: f"{run.rank_balance:.1%}",
}


def format_table(runs: Mapping[str, Simulation]) -> str:
    """The runs replay one workload."""
    arrivals = [outcome.arrival for outcome in next(iter(runs.values())).outcomes]
    rows = [["simulated", *runs]]
    rows += [[label, *map(describe, runs.values())] for label, describe in _TOTALS.items()]
    if any(arrival.deadline is not None for arrival in arrivals):
        rows.append(["deadlines missed", *(f"{run.num_missed_deadlines:,}" for run in runs.values())])
    if any(arrival.adapter for arrival in arrivals):
        rows.append(["adapter loads", *(f"{run.num_adapter_loads:,}" for run in runs.values())])
    for priority, count in sorted(Counter(arrival.priority for arrival in arrivals).items()):
        rows.append([f"priority {priority}: {count:,} requests", *["p50 / p90 / p99"] * len(runs)])
        rows.append(["  TTFT (ms)", *(_percentiles(run.ttft(priority)) for run in runs.values())])
        rows.append(
            ["  inter-token (ms)", *(_percentiles(run.token_gaps[priority]) for run in runs.values())]
        )
    tenants = Counter(arrival.tenant for arrival in arrivals)
    for tenant, count in tenants.most_common(_MOST_TENANTS) if len(tenants) > 1 else ():
        name = "no tenant" if tenant is None else f"tenant {tenant!r:.40}"
        rows.append([f"{name}: {count:,} requests", *["p50 / p90 / p99"] * len(runs)])
        rows.append(["  TTFT (ms)", *(_percentiles(run.tenant_ttft(tenant)) for run in runs.values())])
        shares = [run.share_of(tenant) for run in runs.values()]
        rows.append(["  share while all queue", *("-" if math.isnan(s) else f"{s:.1%}" for s in shares)])
    if len(tenants) > _MOST_TENANTS:
        rows.append([f"and {len(tenants) - _MOST_TENANTS:,} tenants with fewer requests", *[""] * len(runs)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "   ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )


def _percentiles(counts: Counter[float]) -> str:
    values = [percentile(counts, percent) * 1e3 for percent in _PERCENTS]
    return " / ".join("-" if math.isnan(ms) else f"{ms:,.{int(ms < 10)}f}" for ms in values)
