import json
import random
import statistics

import pytest
from absl import flags

from pagejax.runtime.cli.bench import command as bench
from pagejax.runtime.cli.bench.client import Result
from pagejax.runtime.cli.bench.report import summarize
from pagejax.runtime.cli.bench.workload import make_workload
from pagejax.scheduler.simulation.workload import Lengths, synthetic_workload
from tests.support.servers import API_KEY, NAN_TOKEN_ID


@pytest.fixture
def run_bench(server, tmp_path):
    def run_bench(*args, key=API_KEY):
        flag_values = flags.FlagValues()
        bench.define_flags(flag_values)
        common = [f"--base_url={server.url}/v1", f"--api_key={key}", f"--output_json={tmp_path}/out.json"]
        bench.run(flag_values, flag_values(["bench", *common, "--input_len=5", *args])[1:])
        return json.loads((tmp_path / "out.json").read_text())

    return run_bench


@pytest.mark.parametrize("endpoint", ["completions", "chat"])
def test_the_report_agrees_with_the_servers_counts(server, run_bench, capsys, endpoint):
    before = server.metrics()
    report = run_bench(
        *(f"--endpoint={endpoint}", "--num_prompts=12", "--output_len=4:9", "--shared_prefix_len=32"),
        *("--priority_mix=0:1,2:2", "--request_rate=200", "--max_concurrency=3"),
        f'--extra_body={{"logit_bias": {{"{NAN_TOKEN_ID}": -100}}}}',
    )
    after, total = server.metrics(), report["all"]
    assert (total["completed"], total["failed"]) == (12, 0) and total["cached_tokens"] > 0
    for ours, theirs in (
        ("output_tokens", "generation_tokens_total"),
        ("prompt_tokens", "prompt_tokens_total"),
    ):
        assert total[ours] == after(theirs) - before(theirs)
    name = "e2e_request_latency_seconds_count"
    assert report["by_priority"]["2"]["completed"] == after(name, priority="2") - before(name, priority="2")
    assert "priority 2" in capsys.readouterr().out and API_KEY not in json.dumps(report)


def test_failures_are_reported(run_bench, capsys):
    with pytest.raises(OSError, match="Every request failed"):
        run_bench("--num_prompts=3", "--model=other")
    assert "3 failed: HTTP 404" in capsys.readouterr().out
    with pytest.raises(OSError, match="401"):
        run_bench("--api_key=wrong")


@pytest.mark.parametrize(("ours", "vllms"), [(API_KEY, "wrong"), ("", API_KEY + "\n")])
def test_the_key_comes_from_the_environment_as_the_servers_does(run_bench, monkeypatch, ours, vllms):
    monkeypatch.setenv("PAGEJAX_API_KEY", ours)
    monkeypatch.setenv("VLLM_API_KEY", vllms)
    assert run_bench("--num_prompts=1", "--output_len=1", key="")["all"]["completed"] == 1


@pytest.mark.parametrize(
    "flag",
    [
        "input_len=9:3",
        "output_len=0",
        "priority_mix=1",
        "extra_body=[]",
        'extra_body={"n": 1, "n": 2}',
        "base_url=here",
        "output_json=/no/such/a",
    ],
)
def test_a_bad_flag_is_named(run_bench, flag):
    with pytest.raises(ValueError, match=f"--{flag.partition('=')[0]}"):
        run_bench(f"--{flag}")


def test_workload_distributions():
    lengths = Lengths.parse("input_len", "10:100:1000")
    rng = random.Random(0)
    draws = [lengths.draw(rng) for _ in range(2000)]
    assert (min(draws), max(draws)) == (10, 1000) and 90 < statistics.median(draws) < 110
    one = Lengths(1, 1)
    requests = make_workload(
        num_prompts=2000, input_len=one, output_len=one, request_rate=100, priority_mix={0: 1, 5: 3}
    )
    assert requests[-1].send_time == pytest.approx(20, rel=0.1)
    assert sum(request.priority == 5 for request in requests) == pytest.approx(1500, rel=0.05)


def test_bench_sends_what_the_simulator_would_replay():
    options = {"input_len": Lengths(3, 9), "output_len": Lengths(1, 50, 7), "priority_mix": {0: 1, 2: 1}}
    options |= {"request_rate": 5, "shared_prefix_len": 4, "seed": 1}
    requests, arrivals = make_workload(num_prompts=50, **options), synthetic_workload(50, **options)
    assert [(r.send_time, len(r.prompt), r.max_tokens, r.priority) for r in requests] == [
        (a.time, a.prompt_tokens, a.output_tokens, a.priority) for a in arrivals
    ]
    assert [len({tuple(request.prompt[:end]) for request in requests}) for end in (4, 7)] == [1, 50]


def test_latencies():
    results = [
        Result(priority=0, start=1, end=2.5, chunk_times=[1.5, 1.75, 2.5], output_tokens=5),
        Result(priority=1, start=2, end=3, error="HTTP 429"),
    ]
    summary = summarize(results)
    total = summary["all"]
    assert [total[name]["p50"] for name in ("ttft_ms", "itl_ms", "tpot_ms", "e2e_ms")] == [
        500,
        500,
        250,
        1500,
    ]
    assert (total["output_tokens_per_second"], summary["errors"]) == (2.5, {"HTTP 429": 1})
    assert summary["by_priority"]["1"]["ttft_ms"] is None
