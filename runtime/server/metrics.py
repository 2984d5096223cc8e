"""Prometheus metrics under vLLM's names, and the periodic log line."""

import bisect
import collections
import dataclasses
import itertools
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from pagejax.runtime.async_llm import Observer
from pagejax.runtime.values.facts import EngineFacts
from pagejax.runtime.values.outputs import EngineStats, RequestOutput, count_tokens
from pagejax.scheduler import RankStats

Tally = dict[tuple[str, ...], list[float]]
"""By a series' name and labels: a counter's value, or a histogram's buckets and then its sum.

Plain numbers cost a token less than the library's own counters, and those of several processes add up.
"""

MAX_PRIORITY_LABEL = 3  # clients choose priorities, so those further out share two labels

_SECONDS = [round(m * 10.0**e, 4) for e in range(-3, 3) for m in (1, 2.5, 5, 7.5)]
_TOKENS = [m * 10**e for e in range(6) for m in (1, 2, 5)]
_STEPS = [1, 2, 3, 4, 8, 16, 64, 256, 1024]
_COUNTERS = {
    "prompt_tokens": "Prompt tokens, cached or not.",
    "generation_tokens": "Generated tokens.",
    "prefix_cache_queries": "Prompt tokens that the prefix cache could have held.",
    "prefix_cache_hits": "Prompt tokens that the prefix cache held.",
    "num_preemptions": "Preemptions, counted when the request resumes or ends.",
}
_HISTOGRAMS: dict[str, tuple[str, Sequence[float]]] = {
    "time_to_first_token_seconds": ("From arrival to the first token.", _SECONDS),
    "time_to_first_token_steps": ("Steps that ended from queueing to the first token.", _STEPS),
    "inter_token_latency_seconds": ("Between two steps that give a request tokens.", _SECONDS),
    "e2e_request_latency_seconds": ("From arrival to the end.", _SECONDS),
    "request_queue_time_seconds": ("From arrival to the first admission.", _SECONDS),
    "request_prefill_time_seconds": ("From the first admission to the first token.", _SECONDS),
    "request_decode_time_seconds": ("From the first token to the last.", _SECONDS),
    "request_time_per_output_token_seconds": ("Decode time per token after the first.", _SECONDS),
    "request_prompt_tokens": ("Prompt tokens of a request.", _TOKENS),
    "request_generation_tokens": ("Generated tokens of a request.", _TOKENS),
    "request_max_num_generation_tokens": ("Generated tokens of a request's longest sample.", _TOKENS),
}


@dataclasses.dataclass(slots=True)
class _Progress:
    """Of one request. It holds the series that each token adds to."""

    rank: int
    generated: list[float]
    gaps: list[float]
    num_tokens: int = 0
    num_preemptions: int = 0
    num_times: int = 1  # of its `token_times` that are counted; the first ends no gap


class Metrics:
    """Only `render` is for other threads than the event loop's."""

    def __init__(self, facts: EngineFacts, model_name: str, prefix: str) -> None:
        self._facts, self._model_name, self._prefix = facts, model_name, f"{prefix}:"
        self._tally: Tally = {}
        for rank in map(str, range(facts.num_ranks)):  # so that a scrape shows zeros before the first request
            for key in (*((name, rank) for name in _COUNTERS), *((name, rank, "0") for name in _HISTOGRAMS)):
                self._series(*key)

    def tally(self) -> Tally:
        return {key: values.copy() for key, values in self._tally.items()}

    def count_response(self, status: int) -> None:
        self._series("http_requests", str(status))[0] += 1

    def observer(self, priority: int, arrival_time: float) -> Observer:
        """Follows the engine requests of one HTTP request."""
        limit = MAX_PRIORITY_LABEL
        label = str(priority) if abs(priority) <= limit else f">{limit}" if priority > 0 else f"<{-limit}"
        known: dict[str, _Progress] = {}

        def observe(output: RequestOutput, steps: int) -> None:
            now, num_tokens, rank = time.monotonic(), count_tokens(output), output.metrics.dp_rank
            # One output stands for several steps when this process has fallen behind the step loop.
            progress, times = known.get(output.request_id), output.metrics.token_times
            if rank is not None and (num_tokens or output.finished):
                if progress is None:
                    progress = known[output.request_id] = self._begin(output, rank, label)
                    if num_tokens:
                        self._observe("time_to_first_token_seconds", rank, label, now - arrival_time)
                        self._observe("time_to_first_token_steps", rank, label, steps)
                for index in range(progress.num_times, len(times)):
                    gap = times[index] - times[index - 1]
                    progress.gaps[bisect.bisect_left(_SECONDS, gap)] += 1
                    progress.gaps[-1] += gap
                if rank != progress.rank or output.metrics.num_preemptions > progress.num_preemptions:
                    self._resume(progress, output, rank, label)
                progress.generated[0] += num_tokens - progress.num_tokens
                progress.num_tokens, progress.num_times = num_tokens, len(times)
            if output.finished:
                self._end(output, label, arrival_time, now)

        return observe

    def _begin(self, output: RequestOutput, rank: int, priority: str) -> _Progress:
        for name in ("prompt_tokens", "prefix_cache_queries"):
            self._series(name, str(rank))[0] += len(output.prompt_token_ids)
        self._series("prefix_cache_hits", str(rank))[0] += output.num_cached_tokens
        return _Progress(rank, *self._token_series(rank, priority))

    def _resume(self, progress: _Progress, output: RequestOutput, rank: int, priority: str) -> None:
        num_preemptions = output.metrics.num_preemptions
        self._series("num_preemptions", str(rank))[0] += num_preemptions - progress.num_preemptions
        progress.rank, progress.num_preemptions = rank, num_preemptions
        progress.generated, progress.gaps = self._token_series(rank, priority)

    def _token_series(self, rank: int, priority: str) -> tuple[list[float], list[float]]:
        gaps = self._series("inter_token_latency_seconds", str(rank), priority)
        return self._series("generation_tokens", str(rank)), gaps

    def _end(self, output: RequestOutput, priority: str, arrival_time: float, now: float) -> None:
        rank, reasons = output.metrics.dp_rank, [str(sample.finish_reason) for sample in output.outputs]
        for reason in reasons:
            self._series("request_success", "" if rank is None else str(rank), reason)[0] += 1
        if rank is not None and "abort" not in reasons:
            for name, value in _summary(output, arrival_time, now).items():
                self._observe(name, rank, priority, value)

    def _observe(self, name: str, rank: int, priority: str, value: float) -> None:
        series = self._series(name, str(rank), priority)
        series[bisect.bisect_left(_HISTOGRAMS[name][1], value)] += 1
        series[-1] += value

    def _series(self, *key: str) -> list[float]:
        if key not in self._tally:
            self._tally[key] = [0.0] * (len(_HISTOGRAMS[key[0]][1]) + 2 if key[0] in _HISTOGRAMS else 1)
        return self._tally[key]

    def render(self, tallies: Mapping[int, Tally], stats: EngineStats) -> bytes:
        """`tallies` has each of the server's processes, by its id."""
        families = [*self._counted(tallies.values()), *self._of_engine(stats), *_of_processes(tallies)]
        registry: Any = SimpleNamespace(collect=lambda: families)
        return generate_latest(registry)

    def _counted(self, tallies: Iterable[Tally]) -> Iterable[Metric]:
        parts = collections.defaultdict(list)
        for key, values in itertools.chain.from_iterable(tally.items() for tally in tallies):
            parts[key].append(values)
        prefix, labels = self._prefix, ["model_name", "engine"]  # vLLM's name for the rank
        counters = {
            name: CounterMetricFamily(prefix + name, text, labels=labels) for name, text in _COUNTERS.items()
        }
        counters["request_success"] = CounterMetricFamily(
            prefix + "request_success", "Ended samples.", labels=[*labels, "finished_reason"]
        )
        counters["http_requests"] = CounterMetricFamily(
            prefix + "http_requests", "HTTP responses, by status.", labels=["status"]
        )
        histograms = {
            name: HistogramMetricFamily(prefix + name, text, labels=[*labels, "priority"])
            for name, (text, _) in _HISTOGRAMS.items()
        }
        for (name, *own), rows in parts.items():
            *counts, total = map(sum, zip(*rows, strict=True))
            own = own if name == "http_requests" else [self._model_name, *own]
            if name in counters:
                counters[name].add_metric(own, total)
            else:
                edges = [*map(floatToGoString, _HISTOGRAMS[name][1]), "+Inf"]
                histograms[name].add_metric(
                    own, list(zip(edges, itertools.accumulate(counts), strict=True)), total
                )
        return [*counters.values(), *histograms.values()]

    def _of_engine(self, stats: EngineStats) -> Iterator[Metric]:
        prefix, model, labels = self._prefix, self._model_name, ["model_name", "engine"]
        running = GaugeMetricFamily(prefix + "num_requests_running", "Running sequences.", labels=labels)
        usage = GaugeMetricFamily(prefix + "kv_cache_usage_perc", "Held share of the pages.", labels=labels)
        pages = GaugeMetricFamily(prefix + "kv_cache_pages", "Pages by state.", labels=[*labels, "state"])
        for rank, load in enumerate(stats.ranks):
            running.add_metric([model, str(rank)], load.num_running)
            usage.add_metric([model, str(rank)], _usage(load))
            for state in ("free", "cached", "held"):
                pages.add_metric([model, str(rank), state], getattr(load, f"num_{state}_pages"))
        yield from (running, usage, pages)
        for family, name, text, value in (
            (GaugeMetricFamily, "num_requests_waiting", "Sequences in the ranks' queue.", stats.num_waiting),
            (CounterMetricFamily, "num_steps", "Engine steps.", stats.num_steps),
            (CounterMetricFamily, "spec_decode_num_draft_tokens", "Drafted.", stats.num_draft_tokens),
            (
                CounterMetricFamily,
                "spec_decode_num_accepted_tokens",
                "Kept.",
                stats.num_accepted_draft_tokens,
            ),
        ):
            metric = family(prefix + name, text, labels=["model_name"])
            metric.add_metric([model], value)
            yield metric
        num_tokens = stats.num_prompt_tokens + stats.num_generated_tokens - stats.num_cached_tokens
        steps = HistogramMetricFamily(prefix + "iteration_tokens_total", "Per step.", labels=["model_name"])
        steps.add_metric([model], [("+Inf", stats.num_steps)], num_tokens)
        config = self._facts.scheduler
        sizes = {"block_size": config.page_size, "num_gpu_blocks": config.num_pages}
        cache = GaugeMetricFamily(prefix + "cache_config_info", "For routers.", labels=list(sizes))
        cache.add_metric(list(map(str, sizes.values())), 1)
        yield from (steps, cache)


def _of_processes(process_ids: Iterable[int]) -> Iterator[Metric]:
    """Memory, CPU time and open files of all together, and the first one's start and limit."""
    collectors = [ProcessCollector(pid=each.__int__, registry=None) for each in process_ids]
    for first, *others in zip(*filter(None, (each.collect() for each in collectors)), strict=False):
        if first.name not in ("process_start_time_seconds", "process_max_fds"):
            total = sum(family.samples[0].value for family in (first, *others))
            first.samples[0] = first.samples[0]._replace(value=total)
        yield first


def _summary(output: RequestOutput, arrival_time: float, now: float) -> dict[str, float]:
    lengths = [len(sample.token_ids) for sample in output.outputs]
    values = {
        "e2e_request_latency_seconds": now - arrival_time,
        "request_prompt_tokens": len(output.prompt_token_ids),
        "request_generation_tokens": sum(lengths),
        "request_max_num_generation_tokens": max(lengths),
    }
    scheduled, first_token = output.metrics.first_scheduled_time, output.metrics.first_token_time
    if scheduled is not None:
        values["request_queue_time_seconds"] = scheduled - arrival_time
    if scheduled is not None and first_token is not None:
        values["request_prefill_time_seconds"] = first_token - scheduled
        values["request_decode_time_seconds"] = now - first_token
        if max(lengths) > 1:
            values["request_time_per_output_token_seconds"] = (now - first_token) / (max(lengths) - 1)
    return values


def _usage(load: RankStats) -> float:
    return load.num_held_pages / (load.num_free_pages + load.num_cached_pages + load.num_held_pages)


def load_line(before: EngineStats, after: EngineStats, seconds: float) -> str:
    """Throughput between two snapshots, and the load at the second."""
    prompt = after.num_prompt_tokens - before.num_prompt_tokens
    cached = after.num_cached_tokens - before.num_cached_tokens
    generated = after.num_generated_tokens - before.num_generated_tokens
    return (
        f"prompt {prompt / seconds:.1f} tok/s ({cached / max(prompt, 1):.0%} cached), "
        f"generation {generated / seconds:.1f} tok/s, "
        f"running {'+'.join(str(rank.num_running) for rank in after.ranks)}, waiting {after.num_waiting}, "
        f"preempted {after.num_preemptions - before.num_preemptions}, "
        f"KV cache {' '.join(f'{_usage(rank):.0%}' for rank in after.ranks)}"
    )
