"""The simulator, its workloads and the trace writer."""

import itertools
import json
import math
import statistics
from collections import Counter

import pytest

from pagejax.runtime.engine.trace import TraceWriter
from pagejax.scheduler import SchedulerConfig
from pagejax.scheduler.simulation.simulator import StepCost, percentile, round_robin, simulate
from pagejax.scheduler.simulation.workload import Arrival, synthetic_workload

# A step takes one second, and one more for each ten tokens.
COST = StepCost(step_ms=1000, token_us=100_000, context_us=0, attention_ns=0, page_copy_us=0)


def test_the_slowest_rank_sets_the_pace():
    run = simulate([Arrival(5, 10, 2), Arrival(5, 30, 3)], SchedulerConfig(num_pages=64), 2, COST)
    assert list(run.ttft().items()) == [(pytest.approx(4), 2)]
    assert run.token_gaps[0] == {1.1: 3}
    assert [outcome.end_time for outcome in run.outcomes] == pytest.approx([10.1, 11.2])
    assert run.rank_balance == pytest.approx((3.1 + 6.2) / 2 / 6.2)


def test_a_preemption_shows_as_a_gap_and_as_recomputed_tokens():
    config = SchedulerConfig(num_pages=1, enable_prefix_caching=False)
    run = simulate(
        [Arrival(0, 10, 2, priority=1, deadline=5), Arrival(1, 10, 1, deadline=5)], config, 1, COST
    )
    assert [outcome.num_preemptions for outcome in run.outcomes] == [1, 0]
    assert (run.num_recomputed_tokens, run.num_computed_tokens) == (10, 31)
    assert (run.token_gaps[1], run.num_missed_deadlines) == ({4.1: 1}, 1)


def test_prompts_share_the_blocks_that_they_start_with():
    blocks = [(1, 2), (1, 3), (4, 2), ()]
    arrivals = [Arrival(9 * index, 70, 1, blocks=ids, block_size=32) for index, ids in enumerate(blocks * 2)]
    run = simulate(arrivals, SchedulerConfig(num_pages=64))
    assert [outcome.num_cached_tokens for outcome in run.outcomes] == [0, 32, 0, 0, 64, 64, 64, 0]


def test_a_window_costs_and_holds_only_what_it_sees():
    cost = StepCost(step_ms=1000, token_us=0, context_us=1e6, attention_ns=0)

    def run(*windows, prompt_tokens=1000):
        config = SchedulerConfig(num_pages=64, max_num_seqs=1, max_num_batched_tokens=32, windows=windows)
        return simulate([Arrival(0, prompt_tokens, 2)], config, 1, cost)

    assert run(None).token_gaps[0] == {1 + 1001: 1}
    assert run(None, 21).token_gaps[0] == {1 + (1001 + 21) / 2: 1}
    assert not run(None, 21, prompt_tokens=1900).refusals  # though the pool is 1,024 tokens of whole pages
    with pytest.raises(ValueError, match="no request can run"):
        run(21, prompt_tokens=10**12)


def test_a_hybrid_pays_for_its_states_and_hits_only_at_a_snapshot():
    arrivals = [Arrival(9 * index, 170, 2, blocks=(1,), block_size=64) for index in range(3)]
    cost = StepCost(step_ms=1000, token_us=0, context_us=0, attention_ns=0, state_us=500_000)
    run = simulate(arrivals, SchedulerConfig(num_pages=64, max_num_seqs=2, num_states=16), 1, cost)
    assert [outcome.num_cached_tokens for outcome in run.outcomes] == [0, 0, 64]
    assert run.token_gaps[0] == {1.5: 3}


def test_requests_that_cannot_run_are_listed():
    arrivals = [Arrival(0, 10**12, 1), Arrival(0, 0, 1), Arrival(0, 4, 0)]
    run = simulate(arrivals, SchedulerConfig(num_pages=4))
    assert (len(run.outcomes), len(run.refusals)) == (1, 2)
    with pytest.raises(ValueError, match=r"no request can run.*raise num_pages"):
        simulate(arrivals[:1], SchedulerConfig(num_pages=4))


def test_percentile():
    counts = Counter({1.0: 90, 2.0: 9, 3.0: 1})
    assert [percentile(counts, percent) for percent in (50, 90, 99, 100)] == [1, 1, 2, 3]
    assert math.isnan(percentile(Counter(), 50))


@pytest.mark.parametrize(("burstiness", "variation"), [(1, 1), (0.25, 2)])
def test_a_synthetic_workload_has_the_stated_moments(burstiness, variation):
    arrivals = synthetic_workload(8000, 50, burstiness=burstiness, priority_mix={0: 1, 3: 3})
    gaps = [b.time - a.time for a, b in itertools.pairwise(arrivals)]
    assert statistics.fmean(gaps) == pytest.approx(1 / 50, rel=0.05)
    assert statistics.stdev(gaps) * 50 == pytest.approx(variation, rel=0.08)
    assert statistics.fmean(a.prompt_tokens for a in arrivals) == pytest.approx(512, rel=0.05)
    assert statistics.fmean(a.priority == 3 for a in arrivals) == pytest.approx(0.75, rel=0.05)


def test_a_seed_keeps_its_workload():
    """The figures in the docs rest on it."""
    options = {"priority_mix": {0: 1, 3: 3}, "shared_prefix_len": 8, "num_prefixes": 4, "burstiness": 0.5}
    last = synthetic_workload(100, 20, seed=3, **options)[-1]
    drawn = (round(last.time, 6), last.prompt_tokens, last.output_tokens, last.priority, last.blocks)
    assert drawn == (4.681778, 1068, 160, 3, (0,))


@pytest.mark.parametrize(("num_ranks", "limit"), [(1, 0.03), (4, 0.08)])
def test_a_saturated_chat_workload_recomputes_little(num_ranks, limit):
    arrivals = synthetic_workload(150 * num_ranks, math.inf, input_len=200, output_len=200)
    run = simulate(arrivals, SchedulerConfig(num_pages=512), num_ranks)
    assert 0 < run.recomputed_share < limit


def test_the_router_beats_round_robin_on_shared_prefixes():
    arrivals = synthetic_workload(
        300, 60, input_len=32, output_len=16, shared_prefix_len=1024, num_prefixes=24
    )
    config = SchedulerConfig(num_pages=512)
    routed, baseline = simulate(arrivals, config, 4), simulate(round_robin(arrivals, 4), config, 4)
    assert routed.cache_hit_share > baseline.cache_hit_share + 0.1
    assert percentile(routed.ttft(), 50) < percentile(baseline.ttft(), 50)


def test_a_trace_is_valid_json_after_every_step(tmp_path):
    path = tmp_path / "trace.json"
    trace, sizes = TraceWriter(path), [len(json.loads(path.read_text()))]
    listeners = [trace.add_step, lambda *_: sizes.append(len(json.loads(path.read_text())))]
    simulate(
        [Arrival(7, 10, 2, priority=1), Arrival(8, 10, 1)], SchedulerConfig(num_pages=1), 1, COST, listeners
    )
    trace.close()
    trace.close()
    records = json.loads(path.read_text())
    assert sizes == sorted(set(sizes))
    steps = [(record["ts"], record["dur"]) for record in records if record["ph"] == "X"]
    assert steps == [(0, 2_000_000), (2_000_000, 2_000_000), (4_000_000, 2_100_000)]
    assert [record["name"] for record in records if record["ph"] == "i"] == [
        "admitted",
        "preempted",
        "admitted",
        "resumed",
    ]
    assert "evicted for request 1, which needed 1 page" in path.read_text()


def test_steps_that_overlap_in_time_do_not_overlap_on_a_track(tmp_path):
    trace = TraceWriter(tmp_path / "trace.json")
    listeners = [lambda start, end, plans: trace.add_step(start - 0.5, end, plans)]
    simulate([Arrival(0, 10, 3)], SchedulerConfig(num_pages=1), 1, COST, listeners)
    trace.close()
    steps = [record for record in json.loads((tmp_path / "trace.json").read_text()) if record["ph"] == "X"]
    assert len(steps) == 3
    assert all(a["ts"] + a["dur"] == b["ts"] for a, b in itertools.pairwise(steps))
