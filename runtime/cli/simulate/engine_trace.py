"""Reads an engine's `trace_file`: the engine's sizes, and a cost model fitted to its steps."""

import collections
import json
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from pagejax.errors import check_bool, check_float, check_int
from pagejax.runtime.cli.files import name_of, open_text
from pagejax.runtime.engine.timing.fit import TimedStep, fit_cost
from pagejax.runtime.engine.trace import SIZES
from pagejax.scheduler import SchedulerConfig, StepCost
from pagejax.scheduler.pacing.cost import TERMS, BucketCost, Work
from pagejax.scheduler.simulation.workload import Arrival

_LEAST_STEPS = 8  # of each kind
_LARGEST_BYTES = 2**28
_FURTHEST = 3  # times the trace's longest context, a workload passes without a note


class TracedEngine(NamedTuple):
    config: SchedulerConfig  # its `SIZES`
    num_ranks: int
    overlap_steps: bool
    cost: StepCost
    notes: list[str]
    longest_context: int

    def buckets_for(self, config: SchedulerConfig) -> tuple[BucketCost, ...]:
        """The engine's, cut or continued as it would for other sizes."""
        buckets = []
        for decode_only, most in ((True, config.max_num_seqs), (False, config.max_num_batched_tokens)):
            own = {b.num_tokens: b for b in self.cost.buckets if b.decode_only == decode_only}
            if own:
                doubled = (2**power for power in range(max(own).bit_length(), most.bit_length()))
                sizes = sorted(size for size in {*own, *doubled, most} if size <= most)
                buckets += [own.get(size, BucketCost(size, decode_only)) for size in sizes]
        return tuple(buckets)

    def notes_for(self, arrivals: Sequence[Arrival]) -> list[str]:
        longest = max(arrival.prompt_tokens + arrival.output_tokens for arrival in arrivals)
        beyond = (
            f"The workload reaches {longest:,} tokens of context and the trace only "
            f"{self.longest_context:,}, so the cost of attention there is a guess."
        )
        return self.notes + [beyond] * (longest > _FURTHEST * self.longest_context)


def read_engine_trace(path: str) -> TracedEngine:
    name = name_of(path)
    if os.path.isfile(path) and os.path.getsize(path) > _LARGEST_BYTES:
        raise ValueError(f"{name} is over {_LARGEST_BYTES >> 20} MiB. A trace of a minute or two is enough.")
    with open_text(path) as file:
        try:
            records = json.load(file)
        except (ValueError, RecursionError) as error:
            raise ValueError(
                f"{name} is no trace: it is cut short, compressed or not JSON ({error})."
            ) from None
    try:
        return _fit(records["traceEvents"] if isinstance(records, dict) else records)
    except (LookupError, TypeError, AttributeError):
        raise ValueError(
            f"{name} does not describe an engine and its steps. Record one with this version's --trace_file."
        ) from None
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def _fit(records: list[dict[str, Any]]) -> TracedEngine:
    engine = [record["args"] for record in records if record.get("name") == "engine"][0]  # noqa: RUF015
    sizes: dict[str, Any] = {name: engine[name] for name in SIZES} | {"windows": tuple(engine["windows"])}
    config = SchedulerConfig(**sizes)
    num_ranks = check_int("num_ranks", engine["num_ranks"], 1, 2**16)
    shape = StepCost(buckets=tuple(BucketCost(*bucket) for bucket in engine["buckets"]))

    by_step = collections.defaultdict(list)
    for record in records:
        if record.get("ph") == "X" and record["args"]["is_typical"] and record["dur"]:
            by_step[record["args"]["step"]].append(record)
    steps, num_prefills, longest = [], 0, 0
    for own in by_step.values():
        works = [Work(*(check_float(f, r["args"]["work"][f], 0) for f in Work._fields)) for r in own]  # type: ignore[arg-type]
        works += [Work(0, 0, 0, 0, 0, 0)] * (num_ranks - len(works))
        steps.append(TimedStep.of(works, shape, check_float("dur", own[0]["dur"], 1e-3) * 1e-6))
        num_prefills += any(work.num_tokens > work.num_seqs for work in works)
        longest = max(longest, *(check_int("longest_context", r["args"]["longest_context"]) for r in own))
    if min(num_prefills, len(steps) - num_prefills) < _LEAST_STEPS:
        raise ValueError(
            f"it has {num_prefills} steps with prefills and {len(steps) - num_prefills} with only decodes, "
            f"compiling aside, and a fit needs {_LEAST_STEPS} of each. Trace a longer run."
        )
    cost, ratios = fit_cost(steps, shape)
    terms = " ".join(f"--{name}={getattr(cost, name):.3g}" for name in TERMS if getattr(cost, name))
    errors = np.percentile(np.abs(ratios - 1), [50, 90])
    notes = [
        f"Fitted to {len(steps):,} traced steps, half within {errors[0]:.0%} and nine in ten within "
        f"{errors[1]:.0%}: {terms}"
    ]
    if engine["num_speculative_tokens"]:
        notes.append("The traced engine speculates, and the simulator does not.")
    return TracedEngine(
        config, num_ranks, check_bool("overlap_steps", engine["overlap_steps"]), cost, notes, longest
    )
