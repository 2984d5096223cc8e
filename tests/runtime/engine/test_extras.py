"""Structured output, speculation, the 8-bit cache and the host tier."""

import json
import re

import jax
import numpy as np
import pytest

from pagejax import InvalidRequestError, SamplingParams, StructuredOutputsParams
from pagejax.runtime.engine.speculation.ngram import NgramDrafter
from tests.support.engines import (
    assert_greedy,
    drain,
    generate,
    greedy,
    log_softmax,
    output_logits,
    prompt,
    small_llm,
    tokens_of,
    with_drafts,
)

NUM_RANKS = min(2, jax.device_count())
SCHEMA = {
    "type": "object",
    "properties": {"n": {"type": "integer", "minimum": 0, "maximum": 99}, "ok": {"type": "boolean"}},
    "required": ["n", "ok"],
    "additionalProperties": False,
}


def constrained(max_tokens=40, **constraint):
    return SamplingParams(
        max_tokens=max_tokens, n=3, seed=0, structured_outputs=StructuredOutputsParams(**constraint)
    )


@pytest.mark.parametrize("engine", ["tight", pytest.param("two_ranks", marks=pytest.mark.slow)])
def test_every_kind_of_constraint_holds_beside_a_free_request(request, engine, dense):
    cases = [
        ({"json": SCHEMA}, r'\{"n": \d\d?, "ok": (true|false)\}'),
        ({"json": json.dumps({"enum": [1, "a"]})}, '1|"a"'),
        ({"regex": r"[a-f]{12}-\d"}, r"[a-f]{12}-\d"),
        ({"choice": ["yes", 'n"o', "🦊"]}, 'yes|n"o|🦊'),
        ({"grammar": 'start: "x" ("y" | "z")'}, "x[yz]"),
        ({"grammar": 'root ::= "p" [q-r]'}, "p[qr]"),
    ]
    params = [greedy(20), *(constrained(**constraint) for constraint, _ in cases)]
    free, *outputs = generate(request.getfixturevalue(engine), [prompt(i, 7) for i in range(7)], params)
    assert engine != "tight" or any(output.metrics.num_preemptions for output in outputs)
    assert_greedy(dense, [free], 20)
    for output, (_, pattern) in zip(outputs, cases, strict=True):
        for sample in output.outputs:
            assert sample.finish_reason == "stop"
            assert re.fullmatch(pattern, sample.text)


def test_json_object(llm):
    constraint = StructuredOutputsParams(json_object=True)
    bias = {ord(char): 4.0 for char in '"}'}
    params = SamplingParams(n=8, max_tokens=100, seed=0, logit_bias=bias, structured_outputs=constraint)
    ended = [
        sample.text for sample in generate(llm, "a", params)[0].outputs if sample.finish_reason == "stop"
    ]
    assert len(ended) >= 4
    assert all(isinstance(json.loads(text), dict) for text in ended)


@pytest.mark.parametrize(
    "constraint",
    [
        {"json": "{"},
        {"json": {"type": "nonsense"}},
        {"json": {"$ref": "#/missing"}},
        {"json": {"enum": list(range(50_000))}},
        {"json": 5},
        {"regex": "("},
        {"choice": []},
        {"grammar": "start: missing"},
    ],
    ids=lambda constraint: str(constraint)[:30],
)
def test_a_bad_constraint_is_refused(llm, constraint):
    with pytest.raises(InvalidRequestError, match="structured_outputs"):
        generate(llm, "a", constrained(**constraint))


def test_the_drafter_continues_the_latest_match_and_rests_after_a_miss():
    assert NgramDrafter(3).propose([1, 2, 3, 4, 5, 9, 1, 2, 3]) == [4, 5, 9]
    assert NgramDrafter(3).propose([7, 8, 7, 8, 7]) == [8, 7, 8]
    assert NgramDrafter(3).propose([1, 2, 3, 4]) == []
    assert NgramDrafter(3).propose([256, 512, 768, 0, 1, 2, 3]) == []  # the same bytes, shifted by one
    drafter = NgramDrafter(1)
    drafter.record(num_accepted=0)
    assert [drafter.propose([5] * 4), drafter.propose([5] * 5)] == [[], [5]]


def test_good_drafts_earn_shorter_matches_until_misses_use_that_up():
    drafter, tokens = NgramDrafter(2), [1, 2, 3, 4, 9, 1, 2]
    assert drafter.propose(tokens) == []
    drafter.record(num_accepted=3)
    drafter.record(num_accepted=0)
    assert drafter.propose(tokens) == [3, 4]
    drafter.record(num_accepted=0)
    assert [drafter.propose(tokens), drafter.propose(tokens)] == [[], []]


@pytest.mark.slow
def test_speculation_changes_no_token_and_poisons_no_page(folder, llm, dense):
    speculating = small_llm(folder, num_pages=24, data_parallel_size=NUM_RANKS, **with_drafts())
    few = dict.fromkeys((5, 6), 30.0)  # so that the text repeats itself, though not always
    params = [
        greedy(40, logit_bias=few, logprobs=1),
        greedy(40, logit_bias=few, temperature=1, seed=1, n=2),
        greedy(40, logit_bias={120: 100}, stop="x" * 14),
        greedy(40, logit_bias=few, frequency_penalty=0.1),
        greedy(40),
    ]
    prompts = [prompt(index, 6) * 2 for index in range(5)]
    outputs, expected = generate(speculating, prompts, params), generate(llm, prompts, params)
    stats = speculating.engine.stats()
    assert 10 < stats.num_accepted_draft_tokens < stats.num_draft_tokens - 10
    assert tokens_of(outputs) == tokens_of(expected)
    assert outputs[0].outputs[0].cumulative_logprob == pytest.approx(
        expected[0].outputs[0].cumulative_logprob
    )

    (first,) = generate(speculating, prompts[1], greedy(40, logit_bias=few, temperature=1, seed=2))
    again = generate(speculating, first.prompt_token_ids + first.outputs[0].token_ids, greedy(6))
    assert again[0].num_cached_tokens >= 48
    assert_greedy(dense, again, 6)


@pytest.mark.parametrize(
    ("kv_cache_dtype", "limit"),
    [pytest.param("int8", 0.05, marks=pytest.mark.slow), ("fp8", 0.2)],
)
def test_an_8_bit_cache_stays_close_and_comes_back_from_the_host(folder, dense, kv_cache_dtype, limit):
    """FP8 rounds a normal value four times as coarsely as int8 does."""
    sizes = {"num_pages": 16, "max_num_seqs": 1, "host_cache_gb": 0.001, "tensor_parallel_size": NUM_RANKS}
    llm = small_llm(folder, kv_cache_dtype=kv_cache_dtype, **sizes)
    (output,) = generate(llm, prompt(1, 30), greedy(20, logprobs=0))
    tokens = output.outputs[0].token_ids
    found = [entry[token].logprob for entry, token in zip(output.outputs[0].logprobs, tokens, strict=True)]
    error = np.abs(found - log_softmax(output_logits(dense, output))[range(20), tokens])
    assert 1e-4 < error.mean() < limit
    generate(llm, prompt(2, 60), greedy(3))
    (again,) = generate(llm, prompt(1, 30), greedy(20, logprobs=0))
    assert again.num_cached_tokens == 28
    assert again.outputs[0].cumulative_logprob == pytest.approx(
        output.outputs[0].cumulative_logprob, abs=1e-4
    )


@pytest.mark.slow
def test_evicted_pages_come_back_from_the_host_on_any_rank(folder, dense):
    sizes = (
        {"data_parallel_size": NUM_RANKS, "tensor_parallel_size": NUM_RANKS} if jax.device_count() > 3 else {}
    )
    llm = small_llm(folder, num_pages=16, max_num_seqs=1, host_cache_gb=0.001, **sizes)
    engine, last_rank = llm.engine, llm.engine.num_ranks - 1
    generate(llm, [prompt(1, 50), prompt(2, 60)], greedy(3), dp_rank=0, dp_relax=False)
    outputs = generate(llm, prompt(1, 50), greedy(3), dp_rank=last_rank, dp_relax=False)
    assert outputs[0].num_cached_tokens == 48
    assert_greedy(dense, outputs, 3)

    engine.add_request("victim", prompt(3, 48), greedy(10), dp_rank=0, dp_relax=False)
    for _ in range(5):
        engine.step()
    engine.add_request("urgent", prompt(4, 54), greedy(10), priority=-1, dp_rank=0, dp_relax=False)
    finished = drain(engine)
    assert finished["victim"].metrics.num_preemptions == 1
    assert_greedy(dense, finished.values(), 10)


def test_a_grammar_that_fails_is_an_error_and_no_stop(llm):
    llm.engine.add_request("a", "a", constrained(regex="[a-z]{30}"))
    llm.engine.step()
    llm.engine._loop._ledger.samples["a#0"].grammar.advance(ord("!"))  # leaves it as a parser's limit does
    failed, *others = drain(llm.engine)["a"].outputs
    assert (failed.finish_reason, "grammar failed" in failed.stop_reason) == ("error", True)
    assert [sample.finish_reason for sample in others] == ["stop", "stop"]


def test_tool_calls_from_llm(llm):
    tools = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("f", "g")]

    def chat(**keywords):
        params = SamplingParams(temperature=0, max_tokens=90)
        return llm.chat([{"role": "user", "content": "Hi"}], params, use_tqdm=False, **keywords)[0]

    brief = [{"type": "function", "function": {"name": "f"}}]
    (call,) = (
        chat(tools=tools[1:], tool_choice={"type": "function", "function": {"name": "g"}})
        .outputs[0]
        .tool_calls
    )
    assert (call.name, json.loads(call.arguments).keys()) == ("g", {"n", "ok"})
    assert chat(tools=brief, tool_choice="required").outputs[0].tool_calls[0].name == "f"
    assert chat(tools=brief).outputs[0].tool_calls == []
    unused = chat(tools=brief, tool_choice="none")
    assert (unused.prompt, unused.outputs[0].tool_calls) == (chat(tools=brief).prompt, None)
    for bad in ({"tools": ["f"]}, {"tool_choice": "required"}, {"tools": brief, "tool_choice": "f"}):
        with pytest.raises(InvalidRequestError, match="tool"):
            chat(**bad)
