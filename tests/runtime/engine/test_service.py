"""Tenants, the latency promise and the trace's timings, through a real engine."""

import json
import logging

import pytest

from pagejax import InvalidRequestError
from pagejax.runtime.cli.simulate.engine_trace import read_engine_trace
from pagejax.runtime.values.options import EngineOptions
from tests.support.engines import assert_greedy, drain, generate, greedy, prompt, small_llm


def test_a_fair_engine_with_a_promise_that_it_cannot_keep(folder, dense, tmp_path, caplog):
    path = tmp_path / "trace.json"
    options = {"scheduling_policy": "fair", "tenant_weights": {"light": 2}, "max_inter_token_ms": 0.001}
    sizes = {"num_pages": 128, "max_num_seqs": 2, "max_num_batched_tokens": 24}
    engine = small_llm(folder, trace_file=path, **sizes, **options).engine
    for index in range(6):
        engine.add_request(f"flood {index}", prompt(index, 40), greedy(20 + 5 * index), tenant="flood")
    engine.step()
    engine.add_request("light", prompt(9, 40), greedy(20), tenant="light")
    with caplog.at_level(logging.WARNING, "pagejax"):
        finished = drain(engine)
    assert list(finished).index("light") <= 1
    assert_greedy(dense, [finished["light"], finished["flood 0"]], 20)
    assert ["max_inter_token_ms=0.001 cannot be kept" in message for message in caplog.messages] == [True]

    records = json.loads(path.read_text())
    reasons = [record["args"]["reason"] for record in records if record["ph"] == "i"]
    assert any(reason.startswith("tenant light, of weight 2,") for reason in reasons)
    assert any("leaves this step 16 tokens, which should take" in reason for reason in reasons)
    steps = [record["args"] for record in records if record["ph"] == "X"]
    assert not steps[0]["is_typical"]  # it compiled
    traced = read_engine_trace(str(path))
    assert (traced.config.max_num_seqs, traced.overlap_steps, traced.longest_context) == (2, True, 84)


def test_a_tenant_needs_the_fair_policy(llm):
    with pytest.raises(InvalidRequestError, match="tenant has no effect under the priority policy") as error:
        generate(llm, "a", greedy(1), tenant="a")
    assert error.value.field == "tenant"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tenant_weights": {"a": 1}}, "unless scheduling_policy is fair"),
        ({"tenant_weights": {"sk-secret": 0}, "scheduling_policy": "fair"}, "a number from 0.001"),
        ({"tenant_weights": {"sk-secret": "2"}, "scheduling_policy": "fair"}, "a number from 0.001"),
        ({"tenant_weights": "sk-secret:2", "scheduling_policy": "fair"}, "must map names to numbers"),
        ({"max_prefill_hold_steps": 4}, "needs a data_parallel_size above 1"),
        ({"max_inter_token_ms": 0}, "at least 0.001"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message):
    with pytest.raises(ValueError, match=message) as error:
        EngineOptions(model="m", **options)
    assert "secret" not in str(error.value)
