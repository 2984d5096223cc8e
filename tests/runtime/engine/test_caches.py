"""S8 for every kind of cache, in the real engine: however it is scheduled, it follows the dense forward."""

import json

import jax
import pytest

from pagejax.runtime.device.setup import page_layout
from tests.support.engines import (
    assert_greedy,
    drain,
    generate,
    greedy,
    prompt,
    small_llm,
    tokens_of,
    with_drafts,
)
from tests.support.mixed_model import HYBRID, mixed_model

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
PAGE = 4


def start(folder, kinds, **options):
    model = mixed_model(folder, kinds)
    options = {"max_num_seqs": 2, "num_pages": 20, "skip_tokenizer_init": True} | options
    return model, small_llm(folder, params=model.params, **options)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    model, llm = start(folder, HYBRID, data_parallel_size=2, trace_file=str(folder / "trace.json"))
    assert llm.engine._loop.router.config.windows == (None, 6, 6)
    return model, llm, folder


def run_mixed_load(model, llm):
    """Requests that share prefixes and outgrow the pool, with a weight swap in the middle."""
    engine, finished = llm.engine, {}
    for index in range(12):
        token_ids = prompt(index % 2, 14 + 9 * (index % 3)) + prompt(index, index % 4)
        engine.add_request(str(index), token_ids, greedy(24), priority=-index % 3)
        for _ in range(5):
            finished |= {output.request_id: output for output in engine.step() if output.finished}
        if index == 8:
            engine.update_params(model.params)
    finished |= drain(engine)
    assert len(finished) == 12 and engine.stats().num_preemptions and engine.stats().num_cached_tokens
    assert all(rank.num_held_pages == 0 for rank in engine.stats().ranks)
    return finished.values()


def test_chunked_cached_preempted_and_on_either_rank(hybrid):
    model, llm, _ = hybrid
    assert_greedy(model, run_mixed_load(model, llm), 24)


def test_a_second_turn_computes_two_pages_again_at_most(hybrid):
    model, llm, _ = hybrid
    [first] = generate(llm, [prompt(20, 30)], greedy(13))
    history = first.prompt_token_ids + first.outputs[0].token_ids
    # A template may drop the opening of the answer, so that the second turn parts from the first's prompt.
    for repeated in (history, history[:27]):
        [second] = generate(llm, [repeated + prompt(21, 5)], greedy(3))
        assert len(repeated) - 2 * PAGE <= second.num_cached_tokens
        assert_greedy(model, [second], 3)


def test_the_samples_of_one_prompt_compute_two_pages_again_at_most(hybrid):
    model, llm, _ = hybrid
    for index in range(4):
        llm.engine.add_request(str(index), prompt(24, 31), greedy(3), dp_rank=0, dp_relax=False)
    first, *others = drain(llm.engine).values()
    assert first.num_cached_tokens == 0 and all(x.num_cached_tokens >= 31 - 2 * PAGE for x in others)
    assert_greedy(model, [first, *others], 3)


def test_a_preempted_request_resumes_from_its_last_snapshot(hybrid):
    model, llm, folder = hybrid
    engine, pinned = llm.engine, {"dp_rank": 1, "dp_relax": False}
    engine.add_request("victim", prompt(22, 9), greedy(30), priority=1, **pinned)
    for _ in range(20):
        engine.step()
    for name in "ab":
        engine.add_request(name, prompt(23, 3), greedy(2), **pinned)
    assert_greedy(model, [drain(engine)["victim"]], 30)
    events = json.loads((folder / "trace.json").read_text())
    reasons = [event["args"]["reason"] for event in events if event["name"] == "resumed"]
    assert reasons[-1] == "found free room; 28 of its 29 tokens cached"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kinds", "options"),
    [
        (HYBRID, {"tensor_parallel_size": 2, "host_cache_gb": 0.001, "num_pages": 12}),
        (("latent", "wide", "state"), {"tensor_parallel_size": 2, "host_cache_gb": 0.001}),
        (
            ("full", "window", "long_window"),
            with_drafts() | {"host_cache_gb": 0.001, "num_pages": 12},
        ),
        (("window", "window"), with_drafts() | {"num_pages": 8}),
        (("state",), {"overlap_steps": False}),
    ],
    ids=lambda value: "-".join(value),
)
def test_other_mixes(tmp_path, kinds, options):
    model, llm = start(tmp_path, kinds, **options)
    assert_greedy(model, run_mixed_load(model, llm), 24)


@pytest.mark.slow
def test_an_8_bit_cache_gives_the_same_in_shared_buffers_as_in_plain_ones(tmp_path, monkeypatch):
    def answers(num_parts):
        _, llm = start(tmp_path, HYBRID, kv_cache_dtype="int8", max_num_seqs=1)
        assert len(llm.engine._loop.router.config.windows) == num_parts
        return tokens_of(generate(llm, [prompt(0, 40), prompt(0, 45), prompt(1, 20)], greedy(20)))

    monkeypatch.setattr(page_layout, "_MOST_WASTE", 2)  # heads this small have costly scales
    shared = answers(num_parts=3)
    monkeypatch.setattr(page_layout, "_MOST_WASTE", 0)
    assert shared == answers(num_parts=1)
