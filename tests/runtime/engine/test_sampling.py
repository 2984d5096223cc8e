"""Every field of SamplingParams through LLM, against the dense model."""

import jax
import numpy as np
import pytest

from pagejax import SamplingParams
from tests.support.engines import (
    assert_greedy,
    dense_logits,
    generate,
    greedy,
    log_softmax,
    output_logits,
    prompt,
    small_llm,
    tokens_of,
)
from tests.support.tiny import EOS_TOKEN_ID


def penalised(logits, prompt_ids, output_ids, params):
    logits = logits.copy()
    for token, bias in (params.logit_bias or {}).items():
        logits[token] += bias
    for token in {*prompt_ids, *output_ids}:
        logits[token] *= params.repetition_penalty if logits[token] < 0 else 1 / params.repetition_penalty
    for token in set(output_ids):
        logits[token] -= params.presence_penalty + params.frequency_penalty * output_ids.count(token)
    return logits


def test_penalties_and_bias_survive_preemption_and_stay_with_their_request(tight, dense):
    all_params = [
        greedy(24, frequency_penalty=0.7, logit_bias={7: 8.0}),
        greedy(24),
        greedy(24, presence_penalty=-2.0),
        greedy(24, repetition_penalty=0.5),
        greedy(24, repetition_penalty=1.8, frequency_penalty=0.3, logit_bias={9: 9.0, 3: -100}),
        greedy(24),
    ]
    outputs = generate(tight, [prompt(index, 9) for index in range(6)], all_params)
    assert sum(output.metrics.num_preemptions > 0 for output in outputs) >= 3
    for output, params in zip(outputs, all_params, strict=True):
        tokens, logits = output.outputs[0].token_ids, output_logits(dense, output)
        expected = [
            penalised(row, output.prompt_token_ids, tokens[:at], params).argmax()
            for at, row in enumerate(logits)
        ]
        assert tokens == expected
        assert (tokens == logits.argmax(-1).tolist()) == (params == greedy(24))


def test_eos_ends_a_sample_unless_it_is_too_early_or_ignored(llm):
    keywords = [{}, {"min_tokens": 5}, {"ignore_eos": True}]
    params = [SamplingParams(max_tokens=9, logit_bias={EOS_TOKEN_ID: 100}, **own) for own in keywords]
    at_once, later, never = (output.outputs[0] for output in generate(llm, ["a"] * 3, params))
    assert (at_once.token_ids, at_once.text, at_once.finish_reason) == ([EOS_TOKEN_ID], "", "stop")
    assert later.token_ids.index(EOS_TOKEN_ID) == 5 == len(later.token_ids) - 1
    assert (never.token_ids, never.finish_reason) == ([EOS_TOKEN_ID] * 9, "length")


def test_stop_tokens_stop_strings_and_what_the_text_keeps(llm):
    def sample(token, **options):
        params = SamplingParams(max_tokens=5, logit_bias={token: 100}, **options)
        result = generate(llm, "a", params)[0].outputs[0]
        return result.text, len(result.token_ids), result.stop_reason

    x = ord("x")
    assert sample(x, stop_token_ids=[x]) == ("", 1, x)
    assert sample(x, stop_token_ids=[x], include_stop_str_in_output=True) == ("x", 1, x)
    assert sample(x, stop="xxx") == ("", 3, "xxx")
    assert sample(x, stop=["xx"], min_tokens=3) == ("xx", 4, "xx")
    assert sample(x, detokenize=False) == ("", 5, None)
    assert sample(257)[0] == ""
    assert sample(257, skip_special_tokens=False)[0] == "<|im_start|>" * 5


@pytest.mark.parametrize("top_k", [0, -1, 10**12])
def test_an_open_top_k_keeps_both_of_two_equal_tokens(llm, dense, top_k):
    logits = dense_logits(dense, prompt(0, 3))[-1]
    bias = {token: 50 - logits[token] for token in (10, 400)}
    outputs = generate(
        llm, prompt(0, 3), SamplingParams(n=200, max_tokens=1, top_k=top_k, logit_bias=bias, seed=0)
    )
    counts = np.bincount(np.ravel(tokens_of(outputs)))
    assert counts[10] + counts[400] == 200
    assert 75 < counts[10] < 125


def test_the_tightest_filters_are_greedy(llm, dense):
    filters = [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1.0}, {"temperature": 1e-30}]
    params = [greedy(10, **{"temperature": 1.5} | own) for own in filters]
    assert_greedy(dense, generate(llm, [prompt(index, 5) for index in range(4)], params), 10)


def test_a_seed_of_minus_one_is_no_seed(llm):
    outputs = generate(llm, ["a"] * 4, SamplingParams(seed=-1, temperature=2, ignore_eos=True))
    assert len(set(map(tuple, tokens_of(outputs)))) == 4


def test_unseeded_calls_differ_and_the_engine_seed_repeats_them(folder):
    def two_calls(seed):
        llm = small_llm(folder, num_pages=8, max_num_seqs=1, seed=seed)
        return [
            tokens_of(generate(llm, [1], SamplingParams(max_tokens=8, ignore_eos=True))) for _ in range(2)
        ]

    first = two_calls(1)
    assert first[0] != first[1]
    assert first == two_calls(1) != two_calls(2)


def assert_logprobs(entries, tokens, expected, num_alternatives):
    assert len(entries) == len(tokens)
    for entry, token, row in zip(entries, tokens, expected, strict=True):
        order = np.argsort(-row).tolist()
        assert list(entry) == list(dict.fromkeys([token, *order[:num_alternatives]]))
        for other, value in entry.items():
            assert value.logprob == pytest.approx(row[other], abs=1e-4)
            assert row[order[value.rank - 1]] == pytest.approx(row[other], abs=2e-6)  # itself, or a tie


@pytest.mark.parametrize("engine", ["tight", "two_ranks"])
def test_logprobs_under_chunking_caching_and_preemption(request, engine, dense):
    llm, prompts = request.getfixturevalue(engine), [prompt(1, 19), prompt(2, 21), prompt(1, 19), [5]]
    generate(llm, prompts, greedy(1))  # fills the prefix cache
    params = greedy(12, n=2, temperature=0.7, top_k=9, seed=3, logprobs=3, prompt_logprobs=2)
    outputs = generate(llm, prompts, params)
    assert engine != "tight" or any(output.metrics.num_preemptions for output in outputs)
    for output in outputs:
        ids = output.prompt_token_ids
        assert output.prompt_logprobs[0] is None
        assert_logprobs(output.prompt_logprobs[1:], ids[1:], log_softmax(dense_logits(dense, ids))[:-1], 2)
        for sample in output.outputs:
            expected = log_softmax(output_logits(dense, output, sample.index))
            assert_logprobs(sample.logprobs, sample.token_ids, expected, 3)
            assert sample.cumulative_logprob == pytest.approx(
                expected[range(12), sample.token_ids].sum(), abs=1e-3
            )


@pytest.mark.slow
def test_scoring_a_prompt_as_long_as_the_context_in_several_chunks(folder, dense):
    llm, ids = small_llm(folder, max_model_len=150, max_num_batched_tokens=128), prompt(4, 150)
    (output,) = generate(llm, ids, SamplingParams(max_tokens=0, prompt_logprobs=0))
    assert (output.outputs[0].token_ids, output.outputs[0].finish_reason) == ([], "length")
    assert_logprobs(output.prompt_logprobs[1:], ids[1:], log_softmax(dense_logits(dense, ids))[:-1], 0)


def test_processed_logprobs_are_those_of_the_sampled_distribution(folder, dense):
    llm = small_llm(folder, num_pages=8, logprobs_mode="processed_logprobs")
    (output,) = generate(llm, prompt(1, 5), greedy(6, temperature=0.5, top_k=3, logprobs=5))
    logits = output_logits(dense, output) / 0.5
    expected = log_softmax(np.where(logits >= np.sort(logits)[:, -3:-2], logits, -np.inf))
    assert_logprobs(output.outputs[0].logprobs, output.outputs[0].token_ids, expected, 3)


def test_max_tokens_none_runs_to_the_end_of_the_context(tight, dense):
    assert_greedy(dense, generate(tight, prompt(1, 40), greedy(None)), 8)


@pytest.mark.slow
def test_logits_that_are_not_finite_fail_their_request_alone(folder, dense):
    params = jax.tree.map(np.array, dense.params)
    params["embed_tokens"]["weight"][500] = np.nan
    llm = small_llm(folder, params=params, num_pages=16)
    for temperature in (0, 1):
        sampling = greedy(5, temperature=temperature, top_k=1, logprobs=1)
        before, bad, after = generate(llm, [prompt(1, 4), [1, 500, 2], prompt(2, 4)], sampling)
        assert (bad.outputs[0].finish_reason, bad.outputs[0].token_ids) == ("error", [])
        assert "not finite" in bad.outputs[0].stop_reason
        assert_greedy(dense, [before, after], 5)
