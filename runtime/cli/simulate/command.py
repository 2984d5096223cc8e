"""Replays a workload through the real scheduler and router against a step-cost model. Needs no model.

    pagejax simulate --scheduling_policy=fcfs,priority --priority_mix=0:1,1:4 --timeline=timeline.png
    pagejax simulate requests.csv --data_parallel_size=8 --routing=router,round_robin
    pagejax simulate requests.csv --engine_trace=trace.json --max_inter_token_ms=50

The workload is synthetic unless a CSV or JSON Lines file is named. Sizes are per rank.
"""

import contextlib
import dataclasses
import functools
import importlib.util
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl import flags

from pagejax.runtime.cli import flag_kinds, signals
from pagejax.runtime.cli.files import check_outputs
from pagejax.runtime.cli.simulate.plot import Timeline, draw
from pagejax.runtime.cli.simulate.report import format_table
from pagejax.runtime.cli.simulate.workload_file import TIME_UNITS, read_workload
from pagejax.runtime.engine.trace import SIZES, TraceWriter
from pagejax.scheduler import SchedulerConfig, StepCost, StepPlan
from pagejax.scheduler.config import POLICIES, POLICY_OPTIONS
from pagejax.scheduler.simulation.simulator import StepListener, round_robin, simulate
from pagejax.scheduler.simulation.workload import (
    Arrival,
    parse_name_mix,
    parse_priority_mix,
    synthetic_workload,
    with_names,
)

if TYPE_CHECKING:
    from pagejax.runtime.cli.simulate.engine_trace import TracedEngine

_NUM_SYNTHETIC = 1000
_SYNTHETIC = {
    "request_rate": (20.0, "mean arrivals per second; inf sends all at once."),
    "burstiness": (1.0, "1 is a Poisson process, and less is burstier."),
    "input_len": (512, "mean prompt tokens after the shared prefix."),
    "output_len": (128, "mean tokens to generate."),
    "length_spread": (0.7, "sigma of the log-normal lengths; 0 fixes them."),
    "shared_prefix_len": (0, "tokens of the prefix that a prompt starts with."),
    "num_prefixes": (1, "how many different prefixes there are."),
    "prefix_skew": (1.0, "Zipf exponent of their popularity; 0 is even."),
    "seed": (0, "seeds the workload."),
}
_SCHEDULER = {
    "num_pages": "KV pages.",
    "page_size": "Tokens per KV page.",
    "max_num_seqs": "Running requests.",
    "max_num_batched_tokens": "Tokens per step.",
    "headroom_pages": "Free pages that a newcomer leaves each running request.",
    "enable_prefix_caching": "Reuse the KV pages of prompts that start alike.",
    "num_host_pages": "Pages in the host tier, for all ranks together.",
    "num_states": "Hybrid models: rows of recurrent state, for the running requests and their snapshots.",
    "max_loras": "Adapter slots: the different adapters that run at once.",
    "max_background_prefill_tokens": "Prefill tokens per step beside a more urgent decode, or for a backlog.",
    "max_prefill_hold_steps": "Hold new requests up to this many steps, so that ranks prefill together.",
    "aging_seconds": "Policy aging: the wait worth one priority level.",
    "default_deadline_seconds": "Policy deadline: for requests that bring none.",
}
_COST = {
    "step_ms": "of any step.",
    "token_us": "of each new token.",
    "context_us": "of each token of context.",
    "attention_ns": "of one new token attending to one of context.",
    "page_copy_us": "of one page to or from the host tier.",
    "state_us": "of updating one sequence's recurrent state.",
}


def define_flags(flag_values: flags.FlagValues) -> None:
    def define(name: str, default: Any, help_text: str) -> None:
        definers: dict[type, Any] = {bool: flags.DEFINE_bool, float: flags.DEFINE_float}
        definers.get(type(default), flags.DEFINE_integer)(name, default, help_text, flag_values=flag_values)

    string = functools.partial(flags.DEFINE_string, flag_values=flag_values)
    positive = functools.partial(flags.DEFINE_integer, flag_values=flag_values, lower_bound=1)
    string("scheduling_policy", "priority", f"One or more of {', '.join(POLICIES)}, side by side.")
    string("routing", "router", "router, round_robin or both, side by side.")
    string("windows", "full", "What each equal share of the layers sees: full or a window, as in full,128.")
    positive("data_parallel_size", 1, "Ranks.")
    string("engine_trace", None, "An engine's trace_file, from which costs and sizes take their defaults.")
    define("overlap_steps", False, "Plan each step while the one before runs, as the engine does.")
    for name, kind, help_text in [
        ("max_inter_token_ms", float, "Keep steps this short while a request decodes."),
        ("tenant_weights", dict, "Policy fair, JSON: weights by tenant, 1 if not named."),
    ]:
        flag_kinds.define(flag_values, name, kind, None, help_text)
    string("timeline", None, "Draw the first requests' timeline into this PNG.")
    string("trace_file", None, "Write the steps and the scheduler's reasons for Perfetto.")
    positive("num_prompts", None, f"How many requests. Default: {_NUM_SYNTHETIC}, or all in the file.")
    flags.DEFINE_enum(
        "time_unit", None, list(TIME_UNITS), "File: the unit of numeric times.", flag_values=flag_values
    )
    positive("hash_block_size", 512, "File: the tokens behind each of the hash_ids.")
    define("speedup", 1.0, "File: the requests arrive this many times faster.")
    string("priority_mix", "0:1", "Synthetic: PRIORITY:WEIGHT pairs.")
    string("tenant_mix", None, "Synthetic: NAME:SHARE pairs, the tenants' shares of the requests.")
    string("adapter_mix", None, "Synthetic: likewise the adapters. An empty name is the base model.")
    for name, (default, help_text) in _SYNTHETIC.items():
        define(name, default, f"Synthetic: {help_text}")
    for name, help_text in _SCHEDULER.items():
        define(name, getattr(SchedulerConfig(num_pages=16384), name), help_text)
    for name, help_text in _COST.items():
        define(name, getattr(StepCost(), name), f"Cost {help_text}")
    for alias, name in {"block_size": "page_size", "dp": "data_parallel_size"}.items():
        flags.DEFINE_alias(alias, name, flag_values=flag_values)


def run(flag_values: flags.FlagValues, args: list[str]) -> None:
    engine = _adopt_engine(flag_values) if flag_values.engine_trace else None
    num_ranks, setups = flag_values.data_parallel_size, _setups(flag_values)
    buckets = engine.buckets_for(next(iter(setups.values()))[0]) if engine else ()
    cost = StepCost(**{name: getattr(flag_values, name) for name in _COST}, buckets=buckets)
    _check_outputs(flag_values, args, len(setups))
    arrivals, notes = _recorded(flag_values, args) if args else (_synthetic(flag_values), [])
    notes += engine.notes_for(arrivals) if engine else []
    if unknown := sorted((flag_values.tenant_weights or {}).keys() - {a.tenant for a in arrivals}):
        raise ValueError(f"--tenant_weights names {unknown[0]!r}, but no request has that tenant.")
    if not any(arrival.adapter for arrival in arrivals):
        _refuse(flag_values, ["max_loras"], "unless a request has an adapter")
    elif not flag_values.max_loras:
        raise ValueError("The workload has adapters, which need slots. Give --max_loras.")
    num_prompt = sum(arrival.prompt_tokens for arrival in arrivals)
    num_output = sum(arrival.output_tokens for arrival in arrivals)
    print(
        f"Simulated, not measured: {len(arrivals):,} requests over {max(a.time for a in arrivals):,.3f} s, "
        f"with {num_prompt:,} prompt and {num_output:,} output tokens, on {num_ranks} rank(s).",
        *notes,
        sep="\n",
        flush=True,
    )
    runs, timelines = {}, {}
    for name, (config, routing) in setups.items():
        workload = round_robin(arrivals, num_ranks) if routing == "round_robin" else arrivals
        listeners: list[StepListener] = []
        with contextlib.ExitStack() as stack:
            if flag_values.timeline:
                timelines[name] = Timeline(arrivals)
                listeners.append(timelines[name].add_step)
            if flag_values.trace_file:
                trace = stack.enter_context(contextlib.closing(TraceWriter(flag_values.trace_file)))
                trace.describe_engine(config, num_ranks, buckets, flag_values.overlap_steps)
                listeners.append(functools.partial(_trace_step, trace))
            runs[name] = simulate(workload, config, num_ranks, cost, listeners, flag_values.overlap_steps)
    print(f"\n{format_table(runs)}")
    if refusals := runs[name].refusals:
        print(f"\n{len(refusals):,} request(s) were refused and are not counted. The first is {refusals[0]}")
    if flag_values.timeline:
        draw(timelines, flag_values.timeline)


def _adopt_engine(flag_values: flags.FlagValues) -> "TracedEngine":
    """Makes the traced engine's values the flags' defaults."""
    from pagejax.runtime.cli.simulate.engine_trace import read_engine_trace  # only this needs NumPy

    engine = read_engine_trace(flag_values.engine_trace)
    defaults = {name: getattr(engine.config, name) for name in SIZES}
    defaults |= {name: getattr(engine.cost, name) for name in _COST}
    defaults["windows"] = ",".join(str(window or "full") for window in engine.config.windows)
    defaults |= {"data_parallel_size": engine.num_ranks, "overlap_steps": engine.overlap_steps}
    for name, value in defaults.items():
        if not flag_values[name].present:
            flag_values[name].value = value
    return engine


def _setups(flag_values: flags.FlagValues) -> dict[str, tuple[SchedulerConfig, str]]:
    policies, routings = flag_values.scheduling_policy.split(","), flag_values.routing.split(",")
    if not set(policies) <= set(POLICIES):
        raise ValueError(f"--scheduling_policy takes {', '.join(POLICIES)}; got {','.join(policies)!r}.")
    if not set(routings) <= {"router", "round_robin"}:
        raise ValueError(f"--routing takes router, round_robin or both; got {','.join(routings)!r}.")
    for name, policy in POLICY_OPTIONS.items():
        if policy not in policies:
            _refuse(flag_values, [name], f"unless --scheduling_policy has {policy}")
    if not flag_values.num_states:
        _refuse(flag_values, ["state_us"], "without --num_states")
    if flag_values.data_parallel_size == 1:
        _refuse(flag_values, ["max_prefill_hold_steps"], "on one rank")
    options = {name: getattr(flag_values, name) for name in (*_SCHEDULER, "max_inter_token_ms")}
    options["windows"] = _windows(flag_values.windows)
    if not flag_values["max_num_seqs"].present:
        options["max_num_seqs"] = max(1, min(options["max_num_seqs"], options["max_num_batched_tokens"]))
    return {
        f"{policy}, {routing}" if routings != ["router"] else policy: (
            SchedulerConfig(
                policy=policy,
                tenant_weights=flag_values.tenant_weights if policy == "fair" else None,
                **options,
            ),
            routing,
        )
        for policy in policies
        for routing in routings
    }


def _windows(text: str) -> tuple[int | None, ...]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part == "full" or part.isdecimal() for part in parts):
        raise ValueError(f"--windows takes full or a number of tokens for each part; got {text!r}.")
    return tuple(None if part == "full" else int(part) for part in parts)


def _check_outputs(flag_values: flags.FlagValues, args: list[str], num_runs: int) -> None:
    """Before the simulation, which may take minutes."""
    if flag_values.trace_file and num_runs > 1:
        raise ValueError("--trace_file holds one run: give one --scheduling_policy and one --routing.")
    if flag_values.timeline and Path(flag_values.timeline).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--timeline must end in .png, .svg or .pdf, got {flag_values.timeline!r}.")
    if flag_values.timeline and not importlib.util.find_spec("matplotlib"):
        raise ValueError("--timeline needs matplotlib: pip install matplotlib, or pagejax's plot extra.")
    outputs = {"--timeline": flag_values.timeline, "--trace_file": flag_values.trace_file}
    inputs = {"the workload": args[0] if args else None, "the report in": "/dev/stdout"}
    inputs["the engine's trace"] = flag_values.engine_trace
    check_outputs(flag_values, outputs, inputs)


def _trace_step(trace: TraceWriter, start: float, end: float, plans: Sequence[StepPlan]) -> None:
    with signals.writing:
        trace.add_step(start, end, plans)


def _recorded(flag_values: flags.FlagValues, args: list[str]) -> tuple[list[Arrival], list[str]]:
    if len(args) > 1:
        raise ValueError(f"Unexpected argument {args[1]!r}: the only positional argument is the workload.")
    _refuse(
        flag_values, [*_SYNTHETIC, "priority_mix", "tenant_mix", "adapter_mix"], "on a workload from a file"
    )
    if not flag_values.speedup > 0:
        raise ValueError(f"--speedup must be above 0, got {flag_values.speedup}.")
    arrivals, notes = read_workload(
        args[0],
        limit=flag_values.num_prompts,
        time_unit=flag_values.time_unit,
        hash_block_size=flag_values.hash_block_size,
    )
    return [dataclasses.replace(a, time=a.time / flag_values.speedup) for a in arrivals], notes


def _synthetic(flag_values: flags.FlagValues) -> list[Arrival]:
    _refuse(flag_values, ["time_unit", "hash_block_size", "speedup"], "without a workload file")
    if "deadline" in flag_values.scheduling_policy.split(","):
        raise ValueError("--scheduling_policy=deadline needs a workload file with a deadline column.")
    if not flag_values.shared_prefix_len:
        _refuse(flag_values, ["num_prefixes", "prefix_skew"], "without --shared_prefix_len")
    arrivals = synthetic_workload(
        flag_values.num_prompts or _NUM_SYNTHETIC,
        priority_mix=parse_priority_mix(flag_values.priority_mix.split(",")),
        **{name: getattr(flag_values, name) for name in _SYNTHETIC},
    )
    for field in ("tenant", "adapter"):
        if (text := flag_values[flag := f"{field}_mix"].value) is not None:
            arrivals = with_names(arrivals, field, parse_name_mix(flag, text.split(",")), flag_values.seed)
    return arrivals


def _refuse(flag_values: flags.FlagValues, names: Iterable[str], when: str) -> None:
    for name in names:
        if flag_values[name].present:
            raise ValueError(f"--{name} has no effect {when}.")
