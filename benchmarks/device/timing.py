"""Timing of compiled programs on the device."""

import collections
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import jax

T = TypeVar("T")

_SAMPLES = 5
_SAMPLE_SECONDS = 0.02


def median_seconds(call: Callable[[], Any]) -> float:
    """The time of one `call()`. A sample queues many calls, so that the device never waits for the host."""

    def sample(count: int) -> float:
        start = time.perf_counter()
        for _ in range(count - 1):
            call()
        jax.block_until_ready(call())
        return (time.perf_counter() - start) / count

    sample(1)  # loads the program
    count = int(_SAMPLE_SECONDS / sample(1)) + 1
    return statistics.median(sample(count) for _ in range(_SAMPLES))


def kernel_seconds(call: Callable[[], Any]) -> dict[str, float]:
    """The profiler's total for each kernel of one `call()`. Empty where it sees no GPU."""
    totals: dict[str, float] = collections.defaultdict(float)
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            jax.block_until_ready(call())
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
        for plane in profile.planes:
            for line in plane.lines:
                if plane.name.startswith("/device:GPU") and line.name.startswith("Stream"):
                    for event in line.events:
                        totals[event.name] += event.duration_ns / 1e9
    return dict(totals)


def compile_all(build: Callable[[T], Any], candidates: Sequence[T]) -> list[tuple[T, Any]]:
    """Each candidate with `build(candidate)`, made in parallel. Leaves out those the device cannot hold."""

    def attempt(candidate: T) -> Any:
        try:
            return build(candidate)
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            print(f"  {candidate} does not fit")
            return None

    with ThreadPoolExecutor() as pool:
        programs = list(pool.map(attempt, candidates))
    return [pair for pair in zip(candidates, programs, strict=True) if pair[1] is not None]
