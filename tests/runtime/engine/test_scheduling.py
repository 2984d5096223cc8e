"""The scheduling rules through the real engine: whatever it decides, the tokens are the dense model's."""

import copy
import dataclasses
import json
import pickle

import jax
import pytest

from pagejax import InvalidRequestError, SamplingParams
from tests.support.engines import assert_greedy, drain, generate, greedy, prompt, small_llm, tokens_of


def advanced(outputs):
    return {output.request_id for output in outputs}


def pickle_and_load(value):
    return pickle.loads(pickle.dumps(value))


def test_the_newer_of_two_equals_is_evicted(folder, dense, tmp_path):
    with small_llm(folder, num_pages=4, trace_file=tmp_path / "trace.json") as llm:
        llm.engine.add_request("A", prompt(1, 8), greedy(4))
        llm.engine.add_request("B", prompt(2, 8), greedy(4))
        finished = drain(llm.engine)
    assert list(finished) == ["A", "B"]
    assert [output.metrics.num_preemptions for output in finished.values()] == [0, 1]
    assert_greedy(dense, finished.values(), 4)
    assert "evicted for request A" in json.dumps(json.loads((tmp_path / "trace.json").read_text()))


def test_evicting_an_earlier_arrival_skips_nobody(folder, dense):
    engine = small_llm(folder, num_pages=4, overlap_steps=False).engine
    engine.add_request("A", prompt(1, 5), greedy(4), priority=9)
    engine.step()
    engine.add_request("B", prompt(2, 4), greedy(4))
    engine.add_request("C", prompt(3, 1), greedy(4))
    assert advanced(engine.step()) == {"A", "B", "C"}
    assert advanced(engine.step()) == {"B", "C"}  # B needs a second page
    finished = drain(engine)
    assert {name: output.metrics.num_preemptions for name, output in finished.items()} == {
        "A": 1,
        "B": 0,
        "C": 0,
    }
    assert_greedy(dense, finished.values(), 4)


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_a_strict_pin_is_placed_before_a_wish(folder, dense):
    engine = small_llm(folder, num_pages=8, max_num_seqs=1, data_parallel_size=2).engine
    engine.add_request("wish", prompt(1, 5), greedy(3), dp_rank=0)
    engine.add_request("strict", prompt(2, 5), greedy(3), dp_rank=0, dp_relax=False)
    assert {output.request_id: output.metrics.dp_rank for output in engine.step()} == {"strict": 0, "wish": 1}
    assert_greedy(dense, drain(engine).values(), 3)


@pytest.mark.parametrize(("priority", "num_evicted"), [(-1, 1), (0, 0)])
def test_only_a_more_urgent_arrival_evicts(llm, dense, priority, num_evicted):
    for index in range(4):
        llm.engine.add_request(f"background {index}", prompt(index, 3), greedy(20))
    for _ in range(4):
        llm.engine.step()
    llm.engine.add_request("new", prompt(9, 6), greedy(20), priority=priority)
    first_two = advanced(llm.engine.step() + llm.engine.step())  # one step was in flight already
    finished = drain(llm.engine)
    assert ("new" in first_two) == bool(num_evicted)
    assert sum(output.metrics.num_preemptions for output in finished.values()) == num_evicted
    assert_greedy(dense, finished.values(), 20)


def test_many_requests_through_a_small_cache(tight, dense):
    prompts = [prompt(index, 5 + 7 * index % 23) for index in range(30)]
    outputs = generate(tight, prompts, greedy(14), priority=[index % 3 for index in range(30)])
    assert sum(output.metrics.num_preemptions for output in outputs) > 5
    assert_greedy(dense, outputs, 14)


def test_a_prompt_beyond_the_cache_is_refused_with_both_numbers(tight, dense):
    with pytest.raises(InvalidRequestError, match=r"60 tokens.* 48"):
        generate(tight, prompt(0, 60), greedy(1))
    assert_greedy(dense, generate(tight, prompt(0, 4), greedy(4)), 4)


def test_eviction_in_mid_prefill_caches_only_what_ran(tight, dense):
    engine = tight.engine
    engine.add_request("A", prompt(1, 44), greedy(3), priority=5)
    engine.step()
    engine.add_request("urgent", prompt(2, 20), greedy(3))
    engine.add_request("again", prompt(1, 44), greedy(3), priority=1)
    finished = drain(engine)
    assert finished["A"].metrics.num_preemptions == 1
    assert 0 < finished["again"].num_cached_tokens <= 32
    assert_greedy(dense, finished.values(), 3)


def test_aborting_in_flight_twice_and_reusing_the_id(llm, dense):
    engine = llm.engine
    engine.add_request("A", prompt(1, 6), greedy(12))
    engine.add_request("B", prompt(2, 6), greedy(12))
    engine.step()
    engine.abort_request("A")
    engine.abort_request("A")
    ended = [output for output in engine.step() if output.finished]
    assert [(output.request_id, output.outputs[0].finish_reason) for output in ended] == [("A", "abort")]
    engine.abort_request("B")
    assert not engine.has_unfinished_requests()
    engine.add_request("B", prompt(3, 7), greedy(12))
    assert_greedy(dense, drain(engine).values(), 12)


@pytest.mark.parametrize(
    "read", [lambda output: output, copy.copy, copy.deepcopy, dataclasses.replace, pickle_and_load]
)
def test_an_output_that_is_read_late_shows_its_own_step(llm, read):
    def run(on_output):
        llm.engine.add_request("a", prompt(1, 3), greedy(6))
        return [on_output(output) for _ in range(6) for output in llm.engine.step()]

    at_once = run(lambda output: dataclasses.asdict(output)["outputs"])
    late = [read(output) for output in run(lambda output: output)]
    assert [dataclasses.asdict(output)["outputs"] for output in late] == at_once
    assert [len(output.outputs[0].token_ids) for output in late] == [1, 2, 3, 4, 5, 6]
    assert [output.finished for output in late] == [False] * 5 + [True]
    assert not hasattr(late[0], "text")


def test_a_pickled_output_holds_its_fields_alone(llm):
    llm.engine.add_request("a", prompt(1, 3), greedy(6))
    (first,) = llm.engine.step()
    drain(llm.engine)
    assert pickle.dumps(first) == pickle.dumps(dataclasses.replace(first))


def test_editing_an_output_does_not_reach_the_engine(llm, dense):
    llm.engine.add_request("a", prompt(1, 3), greedy(6))
    (first,) = llm.engine.step()
    first.outputs[0].token_ids.clear()
    assert first.outputs[0].token_ids == []
    assert_greedy(dense, drain(llm.engine).values(), 6)


def test_prefix_cache_hits_salts_and_reset(llm, dense):
    def cached(**keywords):
        outputs = generate(llm, prompt(1, 202), greedy(3), **keywords)
        assert_greedy(dense, outputs, 3)
        return outputs[0].num_cached_tokens

    # A hit of 50 pages is more than a step's buffer holds.
    assert [cached(), cached(), cached(cache_salt="x"), cached(cache_salt="x")] == [0, 200, 0, 200]
    llm.reset_prefix_cache()
    assert cached() == 0


def test_a_seed_gives_the_same_tokens_however_it_is_scheduled(llm, tight, two_ranks):
    seeded = SamplingParams(seed=42, temperature=0.8, max_tokens=20, ignore_eos=True)
    unseeded = SamplingParams(top_k=5, max_tokens=20, ignore_eos=True)
    alone = tokens_of(generate(llm, prompt(1, 9), seeded))
    crowded = generate(tight, [prompt(2, 14), prompt(3, 9), prompt(1, 9)], [unseeded, unseeded, seeded])[2:]
    moved = generate(two_ranks, prompt(1, 9), seeded, dp_rank=1, dp_relax=False)
    assert crowded[0].metrics.num_preemptions > 0
    assert moved[0].metrics.dp_rank == 1
    assert tokens_of(crowded) == tokens_of(moved) == alone


@pytest.mark.parametrize(("num_prompts", "n"), [(1, 8), (8, 1)])
def test_copies_compute_their_prompt_once_and_differ(llm, num_prompts, n):
    before = llm.engine.stats().num_steps
    outputs = generate(
        llm, [prompt(1, 161)] * num_prompts, SamplingParams(n=n, max_tokens=6, ignore_eos=True)
    )
    assert llm.engine.stats().num_steps - before < 30  # one prefill takes 10 steps, and eight would take 80
    assert len({tuple(tokens) for tokens in tokens_of(outputs)}) == 8


def test_ranks_share_the_work_and_refuse_a_rank_out_of_range(two_ranks, dense):
    outputs = generate(
        two_ranks, [prompt(index, 10) for index in range(6)], greedy(5), dp_rank=None, dp_relax=None
    )
    assert sorted(output.metrics.dp_rank for output in outputs) == [0, 0, 0, 1, 1, 1]
    assert_greedy(dense, outputs, 5)
    with pytest.raises(InvalidRequestError, match="dp_rank must be at most 1"):
        generate(two_ranks, "a", greedy(1), dp_rank=2)


@pytest.mark.parametrize(
    ("options", "keywords"),
    [
        ({"scheduling_policy": "deadline"}, {"deadline": [30, 10, 20]}),
        ({"scheduling_policy": "aging", "aging_seconds": 60}, {"priority": [2, 0, 1]}),
        ({"scheduling_policy": lambda request: len(request.prompt_token_ids)}, {}),
    ],
)
def test_policies_set_the_order(folder, options, keywords):
    llm = small_llm(folder, num_pages=8, max_num_seqs=1, **options)
    outputs = generate(llm, [prompt(0, 9), prompt(1, 3), prompt(2, 6)], greedy(1), **keywords)
    assert sorted(range(3), key=lambda index: outputs[index].metrics.finished_time) == [1, 2, 0]


def test_fcfs_refuses_a_priority(folder):
    with pytest.raises(InvalidRequestError, match="priority") as caught:
        generate(small_llm(folder, num_pages=8, scheduling_policy="fcfs"), "a", greedy(1), priority=1)
    assert caught.value.field == "priority"
