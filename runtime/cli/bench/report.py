"""Throughput and latency percentiles of a load run, as JSON and as a table."""

import collections
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from pagejax.runtime.cli.bench.client import Result

PERCENTILES = (50, 90, 99)
LATENCIES = {"ttft_ms": "TTFT", "itl_ms": "ITL", "tpot_ms": "TPOT", "e2e_ms": "end to end"}


def summarize(results: Sequence[Result]) -> dict[str, Any]:
    seconds = max(r.end for r in results) - min(r.start for r in results)
    return {
        "duration_seconds": seconds,
        "all": _group(results, seconds),
        "by_priority": {
            str(priority): _group([r for r in results if r.priority == priority], seconds)
            for priority in sorted({r.priority for r in results})
        },
        "errors": dict(collections.Counter(r.error for r in results if r.error).most_common()),
    }


def _group(results: Sequence[Result], seconds: float) -> dict[str, Any]:
    done = [r for r in results if r.error is None]
    prompt_tokens, output_tokens = sum(r.prompt_tokens for r in done), sum(r.output_tokens for r in done)
    return {
        "completed": len(done),
        "failed": len(results) - len(done),
        "prompt_tokens": prompt_tokens,
        "cached_tokens": sum(r.cached_tokens for r in done),
        "output_tokens": output_tokens,
        "requests_per_second": len(done) / seconds,
        "prompt_tokens_per_second": prompt_tokens / seconds,
        "output_tokens_per_second": output_tokens / seconds,
        "ttft_ms": _spread([r.chunk_times[0] - r.start for r in done]),
        "itl_ms": _spread([b - a for r in done for a, b in itertools.pairwise(r.chunk_times)]),
        "tpot_ms": _spread(
            [(r.end - r.chunk_times[0]) / (r.output_tokens - 1) for r in done if r.output_tokens > 1]
        ),
        "e2e_ms": _spread([r.end - r.start for r in done]),
    }


def _spread(seconds: Sequence[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    ms = 1000 * np.array(seconds)
    return {"mean": float(ms.mean()), **{f"p{p}": float(np.percentile(ms, p)) for p in PERCENTILES}}


def format_table(summary: dict[str, Any]) -> str:
    groups = {f"priority {priority}": group for priority, group in summary["by_priority"].items()}
    groups = {**(groups if len(groups) > 1 else {}), "all": summary["all"]}
    rows = {"": list(groups)}
    for name in ("completed", "failed", "prompt_tokens", "cached_tokens", "output_tokens"):
        rows[name.replace("_", " ")] = [str(group[name]) for group in groups.values()]
    for name in ("requests", "prompt_tokens", "output_tokens"):
        rows[name.replace("_", " ") + "/s"] = [f"{g[name + '_per_second']:.2f}" for g in groups.values()]
    for (name, title), p in itertools.product(LATENCIES.items(), PERCENTILES):
        rows[f"{title} p{p}, ms"] = [f"{g[name][f'p{p}']:.1f}" if g[name] else "-" for g in groups.values()]
    lines = [f"{title:<20}" + "".join(f"{cell:>14}" for cell in cells) for title, cells in rows.items()]
    lines.append(f"{summary['duration_seconds']:.2f} s in all")
    lines += [f"{count} failed: {error}" for error, count in itertools.islice(summary["errors"].items(), 5)]
    return "\n".join(lines)
