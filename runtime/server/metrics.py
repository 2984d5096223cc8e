"""Prometheus metrics under vLLM's names, and the periodic log line."""

import collections
import dataclasses
import time
from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from pagejax.runtime.async_llm import AsyncLLM, Observer
from pagejax.runtime.values.outputs import EngineStats, RequestOutput, count_tokens
from pagejax.scheduler import RankStats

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
    "inter_token_latency_seconds": ("Between two outputs of a request.", _SECONDS),
    "e2e_request_latency_seconds": ("From arrival to the end.", _SECONDS),
    "request_queue_time_seconds": ("From arrival to the first admission.", _SECONDS),
    "request_prefill_time_seconds": ("From the first admission to the first token.", _SECONDS),
    "request_decode_time_seconds": ("From the first token to the last.", _SECONDS),
    "request_time_per_output_token_seconds": ("Decode time per token after the first.", _SECONDS),
    "request_prompt_tokens": ("Prompt tokens of a request.", _TOKENS),
    "request_generation_tokens": ("Generated tokens of a request.", _TOKENS),
    "request_max_num_generation_tokens": ("Generated tokens of a request's longest sample.", _TOKENS),
}


@dataclasses.dataclass(frozen=True)
class _Series:
    """The series of one rank and priority. Looking labels up for each token would cost more than the rest."""

    counters: dict[str, Counter]
    histograms: dict[str, Histogram]


@dataclasses.dataclass
class _Progress:
    num_tokens: int = 0
    num_preemptions: int = 0
    last_time: float | None = None


class Metrics(Collector):
    def __init__(self, llm: AsyncLLM, model_name: str, prefix: str) -> None:
        self._llm, self._model_name, self._prefix = llm, model_name, f"{prefix}:"
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        labels = ["model_name", "engine"]  # vLLM's name for the rank
        self._counters = {
            name: Counter(self._prefix + name, text, labels, registry=self.registry)
            for name, text in _COUNTERS.items()
        }
        self._histograms = {
            name: Histogram(
                self._prefix + name, text, [*labels, "priority"], registry=self.registry, buckets=edges
            )
            for name, (text, edges) in _HISTOGRAMS.items()
        }
        self._finished = Counter(
            self._prefix + "request_success",
            "Ended samples.",
            [*labels, "finished_reason"],
            registry=self.registry,
        )
        self.responses = Counter(
            self._prefix + "http_requests", "HTTP responses, by status.", ["status"], registry=self.registry
        )
        self._series: dict[tuple[int, str], _Series] = {}
        for rank in range(llm.engine.num_ranks):
            self._series_of(rank, "0")  # so that a scrape shows zeros before the first request

    def observer(self, priority: int, arrival_time: float) -> Observer:
        """Follows the engine requests of one HTTP request."""
        limit = MAX_PRIORITY_LABEL
        label = str(priority) if abs(priority) <= limit else f">{limit}" if priority > 0 else f"<{-limit}"
        progress: dict[str, _Progress] = collections.defaultdict(_Progress)
        return lambda output, steps: self._observe(
            output, steps, progress[output.request_id], label, arrival_time
        )

    def _observe(
        self, output: RequestOutput, steps: int, progress: _Progress, priority: str, arrival_time: float
    ) -> None:
        now, rank = time.monotonic(), output.metrics.dp_rank
        if output.finished:
            for sample in output.outputs:
                self._finished.labels(
                    self._model_name, "" if rank is None else rank, sample.finish_reason
                ).inc()
        num_tokens = count_tokens(output)
        if rank is None or not (num_tokens or output.finished):
            return
        series = self._series_of(rank, priority)
        counters, histograms = series.counters, series.histograms
        if progress.last_time is None:
            counters["prompt_tokens"].inc(len(output.prompt_token_ids))
            counters["prefix_cache_queries"].inc(len(output.prompt_token_ids))
            counters["prefix_cache_hits"].inc(output.num_cached_tokens)
            if num_tokens:
                histograms["time_to_first_token_seconds"].observe(now - arrival_time)
                histograms["time_to_first_token_steps"].observe(steps)
        elif num_tokens > progress.num_tokens:
            histograms["inter_token_latency_seconds"].observe(now - progress.last_time)
        counters["generation_tokens"].inc(num_tokens - progress.num_tokens)
        if output.metrics.num_preemptions > progress.num_preemptions:
            counters["num_preemptions"].inc(output.metrics.num_preemptions - progress.num_preemptions)
            progress.num_preemptions = output.metrics.num_preemptions
        progress.num_tokens, progress.last_time = num_tokens, now
        if output.finished and all(sample.finish_reason != "abort" for sample in output.outputs):
            for name, value in _summary(output, arrival_time, now).items():
                histograms[name].observe(value)

    def _series_of(self, rank: int, priority: str) -> _Series:
        if (rank, priority) not in self._series:
            self._series[rank, priority] = _Series(
                {name: c.labels(self._model_name, rank) for name, c in self._counters.items()},
                {name: h.labels(self._model_name, rank, priority) for name, h in self._histograms.items()},
            )
        return self._series[rank, priority]

    def collect(self) -> Iterator[Metric]:
        """What the engine counts itself."""
        stats, model, labels = self._llm.stats, self._model_name, ["model_name", "engine"]
        running = GaugeMetricFamily(
            self._prefix + "num_requests_running", "Running sequences.", labels=labels
        )
        usage = GaugeMetricFamily(
            self._prefix + "kv_cache_usage_perc", "Held share of the pages.", labels=labels
        )
        pages = GaugeMetricFamily(
            self._prefix + "kv_cache_pages", "Pages by state.", labels=[*labels, "state"]
        )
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
            metric = family(self._prefix + name, text, labels=["model_name"])
            metric.add_metric([model], value)
            yield metric
        engine, num_tokens = self._llm.engine, stats.num_prompt_tokens + stats.num_generated_tokens
        steps = HistogramMetricFamily(
            self._prefix + "iteration_tokens_total", "Per step.", labels=["model_name"]
        )
        steps.add_metric([model], [("+Inf", stats.num_steps)], num_tokens - stats.num_cached_tokens)
        sizes = {"block_size": engine.page_size, "num_gpu_blocks": engine.num_pages}
        cache = GaugeMetricFamily(self._prefix + "cache_config_info", "For routers.", labels=list(sizes))
        cache.add_metric(list(map(str, sizes.values())), 1)
        yield from (steps, cache)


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
