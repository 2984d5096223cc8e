"""The latency promise, fair shares, aligned prefills and the simulator's forecasts, on a real engine.

python -m benchmarks.engine_service

The model has SmolLM2-135M's shapes, with random weights and few layers, so that a short run has many steps.
The lengths, rates and promise suit two CPU cores. Each part sets up its engines and returns what is timed.
"""

import bisect
import dataclasses
import functools
import itertools
import math
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from benchmarks.cpu_workloads import greedy, make_parser, report
from benchmarks.scheduler_service import in_ms, of_tenant
from pagejax import LLM
from pagejax.runtime.cli.simulate.engine_trace import read_engine_trace
from pagejax.runtime.engine.engine import Engine
from pagejax.scheduler import Router
from pagejax.scheduler.simulation.simulator import percentile, simulate
from pagejax.scheduler.simulation.workload import Arrival, Lengths, synthetic_workload

NUM_LAYERS, NUM_RANKS, PROMISE_MS = 6, 4, 60
NUM_ROUNDS = 5  # in which the runs that are compared take turns, since a shared machine's speed drifts
Start = Callable[..., Engine]


def start_engine(model: str, **options: Any) -> Engine:
    shape = {"load_format": "dummy", "hf_overrides": {"num_hidden_layers": NUM_LAYERS}}
    sizes = {"num_pages": 2048, "max_num_seqs": 8, "max_model_len": 8192}
    engine = LLM(model, skip_tokenizer_init=True, **shape, **sizes | options).engine
    engine.warm_up(show_progress=False)
    return engine


def reschedule(engine: Engine, **changes: Any) -> None:
    """Another scheduler for an idle engine, so that the contestants run the very same programs."""
    router = engine._loop.router
    engine._loop.router = Router(dataclasses.replace(router.config, **changes), router.num_ranks)


class Measured(NamedTuple):
    arrivals: Sequence[Arrival]
    times: list[list[float]]  # of each request's tokens

    @property
    def tokens_per_second(self) -> float:
        return sum(map(len, self.times)) / max(times[-1] for times in self.times if times)

    @property
    def gaps(self) -> Counter[float]:
        return Counter(b - a for times in self.times for a, b in itertools.pairwise(times))

    def ttft(self, tenant: str | None = None) -> Counter[float]:
        pairs = zip(self.arrivals, self.times, strict=True)
        return Counter(times[0] - arrival.time for arrival, times in pairs if arrival.tenant == tenant)

    def share_of(self, tenant: str, rival: str) -> float:
        """Of the tokens up to the rival's last start. From then on the rival no longer saturates."""
        started = [pair for pair in zip(self.arrivals, self.times, strict=True) if pair[1]]
        end = max(times[0] for arrival, times in started if arrival.tenant == rival)
        tokens: Counter[str | None] = Counter()
        for arrival, times in started:
            if count := bisect.bisect(times, end):
                tokens[arrival.tenant] += arrival.prompt_tokens + count
        return tokens[tenant] / tokens.total()


def replay(engine: Engine, arrivals: Sequence[Arrival], until: str | None = None) -> Measured:
    """Sends each request at its time, and stops once those of the tenant `until` have ended."""
    pending = sorted(enumerate(arrivals), key=lambda pair: pair[1].time)[::-1]
    times: list[list[float]] = [[] for _ in arrivals]
    num_open, start = sum(arrival.tenant == until for arrival in arrivals), time.perf_counter()
    while num_open:
        if not engine.has_unfinished_requests():
            time.sleep(max(start + pending[-1][1].time - time.perf_counter(), 0))
        while pending and start + pending[-1][1].time <= time.perf_counter():
            index, arrival = pending.pop()
            engine.add_request(
                str(index), arrival.prompt(index), greedy(arrival.output_tokens), tenant=arrival.tenant
            )
        outputs, now = engine.step(), time.perf_counter() - start
        for output in outputs:
            index = int(output.request_id)
            times[index] += [now] * (len(output.outputs[0].token_ids) - len(times[index]))
            num_open -= output.finished and arrivals[index].tenant == until
    engine.reset()
    engine.step()
    return Measured(arrivals, times)


def promise(start: Start) -> Callable[[], None]:
    arrivals = synthetic_workload(12, math.inf, input_len=Lengths(1000, 4000), output_len=Lengths(48, 96))
    engine = start(max_inter_token_ms=PROMISE_MS)

    def measure() -> None:
        runs = {"promise": replay(engine, arrivals)}  # first, so that it starts with no idea of a step's cost
        for count in (48, 64, 96, 128):
            reschedule(engine, max_inter_token_ms=None, max_num_batched_tokens=count)
            runs[f"budget {count}"] = replay(engine, arrivals)
        for name, run in runs.items():
            print(f"  {name}: {run.tokens_per_second:.1f} tokens/s, gap {in_ms(run.gaps)}")
        late = {name: percentile(run.gaps, 99) * 1e3 / PROMISE_MS for name, run in runs.items()}
        own = runs.pop("promise")
        report(f"p99 gap over the promise of {PROMISE_MS} ms", late["promise"], at_most=1.2)
        best = max(
            (run.tokens_per_second for name, run in runs.items() if late[name] <= 1.2), default=math.nan
        )
        report("throughput over the best budget that keeps it", own.tokens_per_second / best, at_least=0.9)

    return measure


def fair(start: Start) -> Callable[[], None]:
    light = of_tenant("light", synthetic_workload(30, 2, input_len=256, output_len=8, seed=1), delay=1)
    flood = of_tenant("flood", synthetic_workload(500, math.inf, input_len=256, output_len=32, seed=2))
    a = of_tenant("a", synthetic_workload(720, math.inf, input_len=32, output_len=16, seed=3))
    b = of_tenant("b", synthetic_workload(240, math.inf, input_len=96, output_len=4, seed=4))
    engine = start(scheduling_policy="fair", tenant_weights={"a": 3}, max_inter_token_ms=PROMISE_MS)

    def measure() -> None:
        cases = {"alone": (light, None), "with the promise": (light + flood, PROMISE_MS)}
        cases["without"] = (light + flood, None)
        ttfts: dict[str, list[Counter[float]]] = {name: [] for name in cases}
        for _, (name, (arrivals, promised)) in itertools.product(range(NUM_ROUNDS), cases.items()):
            reschedule(engine, max_inter_token_ms=promised)
            ttfts[name].append(replay(engine, arrivals, until="light").ttft("light"))
        idle, *others = (sum(rounds, Counter()) for rounds in ttfts.values())
        print(f"  alone: TTFT {in_ms(idle)}")
        for name, ttft in zip(list(cases)[1:], others, strict=True):
            ratio = percentile(ttft, 99) / percentile(idle, 99)
            report(f"beside a flood, {name}: TTFT {in_ms(ttft)}; over the idle p99", ratio, at_most=2)
        share = replay(engine, a + b, until="a").share_of("b", rival="a")
        report(f"weights 3 and 1: {share:.1%} for the second; % off", abs(share / 0.25 - 1) * 100, at_most=5)

    return measure


def aligned(start: Start) -> Callable[[], None]:
    arrivals = synthetic_workload(48, math.inf, input_len=Lengths(192, 250), output_len=Lengths(16, 64))
    sizes = {
        "data_parallel_size": NUM_RANKS,
        "max_num_seqs": 4,
        "max_num_batched_tokens": 256,
        "num_pages": 128,
    }
    engine = start(**sizes, max_model_len=512)

    def measure() -> None:
        runs = {}
        for steps in (0, 16):
            reschedule(engine, max_prefill_hold_steps=steps)
            runs[steps] = replay(engine, arrivals)
        for steps, run in runs.items():
            print(f"  hold {steps}: {run.tokens_per_second:.1f} tokens/s, TTFT {in_ms(run.ttft())}")
        ratio = runs[16].tokens_per_second / runs[0].tokens_per_second
        report(f"throughput on {NUM_RANKS} devices, held over not", ratio, at_least=1)

    return measure


def simulator(start: Start) -> Callable[[], None]:
    traced = synthetic_workload(24, 4, input_len=400, output_len=40, length_spread=1.0)
    others = {
        "long prompts, all at once": synthetic_workload(16, math.inf, input_len=1000, output_len=24, seed=1),
        "chat, 3 a second": synthetic_workload(45, 3, input_len=200, output_len=24, seed=2),
    }
    folder = tempfile.TemporaryDirectory()
    tracing, plain = start(trace_file=f"{folder.name}/trace.json"), start()

    def measure() -> None:
        runs: dict[str, list[Measured]] = {name: [] for name in others}
        for _ in range(NUM_ROUNDS):
            replay(tracing, traced)
            for name, arrivals in others.items():
                runs[name].append(replay(plain, arrivals))
        fitted = read_engine_trace(f"{folder.name}/trace.json")
        print(f"  {fitted.notes[0]}")
        for name, arrivals in others.items():
            forecast = simulate(arrivals, fitted.config, 1, fitted.cost, overlap_steps=fitted.overlap_steps)
            for what, predicted, rounds in [
                ("tokens/s", forecast.output_tokens_per_second, [r.tokens_per_second for r in runs[name]]),
                (
                    "median TTFT",
                    percentile(forecast.ttft(), 50),
                    [percentile(run.ttft(), 50) for run in runs[name]],
                ),
            ]:
                measured = statistics.median(rounds)
                label = f"{name}: {what} predicted {predicted:.3g}, measured {measured:.3g}"
                label += f" ({min(rounds):.3g} to {max(rounds):.3g}); % off"
                report(label, abs(predicted / measured - 1) * 100, at_most=15)
        folder.cleanup()

    return measure


def main() -> None:
    parts = {part.__name__: part for part in (promise, fair, aligned, simulator)}
    args = make_parser(__doc__, list(parts), list(parts)).parse_args()
    jax.config.update("jax_num_cpu_devices", NUM_RANKS)
    for name in args.parts:
        print(name, flush=True)
        parts[name](functools.partial(start_engine, args.model))()


if __name__ == "__main__":
    main()
