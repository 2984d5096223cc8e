"""Logits processors, bad words, allowed tokens and keys as seeds, held to the dense forward."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

from pagejax import InvalidRequestError, SamplingParams
from tests.support.engines import (
    compilations,
    dense_logits,
    generate,
    greedy,
    log_softmax,
    output_logits,
    prompt,
    small_llm,
    tokens_of,
    with_drafts,
)


def no_repeats(history, logits):
    """Forbids the output's tokens, and reads every field of the history to do so."""
    in_output = jnp.arange(len(history.token_ids)) >= history.prompt_length
    return logits.at[jnp.where(in_output, history.token_ids, len(logits))].set(-jnp.inf)


def favour(first, history, logits):
    return logits.at[first + history.length].add(50.0)


def negate(history, logits):
    return -logits


def assert_greedy_after(change, dense, output):
    """`change(output so far, logits)` is the rule in NumPy."""
    tokens = output.outputs[0].token_ids
    rows = output_logits(dense, output)
    assert len(tokens) > 1
    assert tokens == [int(change(tokens[:index], row).argmax()) for index, row in enumerate(rows)]


def without(token_ids, logits):
    return np.where(np.isin(np.arange(len(logits)), token_ids), -np.inf, logits)


def test_each_request_gets_its_own_processors_in_order_through_preemption(tight, dense):
    def boosted(start, so_far, logits):
        return logits + 50 * (np.arange(len(logits)) == start + 9 + len(so_far))

    rules = [
        ([no_repeats], without),
        ([], lambda _, logits: logits),
        ([negate, Partial(favour, 100)], lambda so_far, logits: boosted(100, so_far, -logits)),
        ([Partial(favour, 200), negate], lambda so_far, logits: -boosted(200, so_far, logits)),
    ]
    params = [greedy(12, logits_processors=processors, logprobs=0) for processors, _ in rules]
    outputs = generate(tight, [prompt(seed, 9) for seed in range(4)], params)
    assert any(output.metrics.num_preemptions for output in outputs)
    for output, (_, change) in zip(outputs, rules, strict=True):
        assert_greedy_after(change, dense, output)
        raw = log_softmax(output_logits(dense, output))[range(12), output.outputs[0].token_ids]
        assert output.outputs[0].cumulative_logprob == pytest.approx(raw.sum(), abs=1e-3)


def test_new_arrays_in_a_processor_compile_nothing(tight):
    def run(first):
        return tokens_of(generate(tight, [1, 2], greedy(3, logits_processors=[Partial(favour, first)])))

    assert run(100) == [[102, 103, 104]]
    with compilations() as seen:
        assert run(300) == [[302, 303, 304]]
    assert not seen


@pytest.mark.parametrize(
    ("processor", "cause"),
    [
        (lambda history, logits: logits if logits[0] > 0 else -logits, "TracerBoolConversionError"),
        (lambda history, logits: logits[:3], r"returns float32\[3\]"),
        (lambda history, logits: None, "returns NoneType"),
        (lambda prompt, output, logits: logits, "missing 1 required"),
    ],
)
def test_a_processor_that_cannot_run_is_refused_before_any_step(tight, processor, cause):
    with pytest.raises(InvalidRequestError, match=f"Prompt 1: logits_processors.*{cause}"):
        generate(tight, ["a", "b"], [greedy(2), greedy(2, logits_processors=[processor])])


def test_a_request_with_no_token_left_fails_alone(tight):
    stuck = greedy(4, allowed_token_ids=[7], bad_words=[[7, 7]])
    failed, other = (output.outputs[0] for output in generate(tight, ["a", "b"], [stuck, greedy(4)]))
    assert (failed.token_ids, failed.finish_reason, other.finish_reason) == ([7], "error", "length")
    assert failed.stop_reason.startswith("No token is left by bad_words and allowed_token_ids")


def test_bad_words_forbid_a_last_token_after_the_others_in_the_output(tight, dense):
    given = prompt(3, 9)
    (free,) = tokens_of(generate(tight, given, greedy(10)))
    cases = [[free[:1]], [free[2:5], free[7:9]], [[given[-1], free[0]]], [[free[1], 511, free[2]]]]
    outputs = generate(tight, [given] * 5, [*(greedy(10, bad_words=words) for words in cases), greedy(10)])
    assert [tokens == free for tokens in tokens_of(outputs)] == [False, False, True, True, True]
    for output, words in zip(outputs, cases, strict=False):

        def ban(so_far, logits, words=words):
            started = [word for word in words if len(word) == 1 or so_far[1 - len(word) :] == word[:-1]]
            return without([word[-1] for word in started], logits)

        assert_greedy_after(ban, dense, output)


def test_a_bad_word_is_text_with_or_without_its_space(llm):
    request = llm.engine.prepare_request("a", "Hi", SamplingParams(bad_words=[" 12", "\n", [5, 6]]))
    assert set(request.bad_words) == {tuple(b" 12"), tuple(b"12"), tuple(b"\n"), (5, 6)}


def test_allowed_tokens_share_all_the_probability(tight, dense):
    allowed = jnp.array([5, 70, 300])
    params = greedy(8, allowed_token_ids=allowed, logit_bias={6: 100, 70: 0.5})
    best, drawn = generate(tight, ["a", "b"], [params, greedy(16, temperature=50, allowed_token_ids=allowed)])
    is_allowed = np.isin(np.arange(512), allowed)
    bias = np.where(is_allowed, 0.5 * (np.arange(512) == 70), -np.inf)
    assert_greedy_after(lambda _, logits: logits + bias, dense, best)
    assert set(drawn.outputs[0].token_ids) == {5, 70, 300}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"allowed_token_ids": []}, "allows nothing"),
        ({"allowed_token_ids": [512]}, "token id 512"),
        ({"bad_words": "word"}, "a list of words"),
        ({"bad_words": [""]}, "length 1 to 256"),
        ({"bad_words": [5]}, "lists of token ids"),
        ({"bad_words": [[512]]}, "token id 512"),
        ({"bad_words": ["a"] * 1025}, "at most 1024 words"),
        ({"bad_words": [f"{n:0200}" for n in range(11)]}, "at most 4096 tokens"),
        ({"bad_words": ["7"], "allowed_token_ids": [ord("7")]}, "forbids every one"),
        ({"logits_processors": negate}, "a list of functions"),
        ({"logprobs": -1}, "at most 20, the engine's max_logprobs"),
        ({"seed": np.arange(3)}, "one integer or key"),
        ({"seed": np.array(1.5)}, "an integer"),
    ],
)
def test_refusals_name_the_field(llm, fields, message):
    with pytest.raises(InvalidRequestError, match=message) as refusal:
        generate(llm, "a", SamplingParams(**fields))
    assert refusal.value.field == next(iter(fields))


def test_a_seed_may_be_an_array_or_a_key():
    sevens = [jax.random.key(7), jax.random.PRNGKey(7), jnp.int32(7), np.array(7), np.uint8(7)]
    assert [SamplingParams(seed=seed).seed for seed in sevens] == [7] * 5
    keys = [*jax.random.split(jax.random.key(0), 3), *(jax.random.key(n, impl="rbg") for n in range(2))]
    assert len({SamplingParams(seed=key).seed for key in keys}) == 5
    with pytest.raises(InvalidRequestError, match="one integer or key"):
        SamplingParams(seed=jax.random.split(jax.random.key(0), 2))


def test_prompts_and_outputs_are_scored_alike_in_each_mode(folder, llm, dense):
    processed = small_llm(folder, num_pages=128, logprobs_mode="processed_logprobs", max_logprobs=-1)
    for engine, temperatures in ((llm, [1, 1]), (processed, [0.5, 1])):
        params = [greedy(4, temperature=each, logprobs=0, prompt_logprobs=0) for each in (0.5, 0)]
        for output, temperature in zip(
            generate(engine, [prompt(1, 6)] * 2, params), temperatures, strict=True
        ):
            tokens = output.prompt_token_ids + output.outputs[0].token_ids
            rows = output.prompt_logprobs[1:] + output.outputs[0].logprobs
            expected = log_softmax(dense_logits(dense, tokens) / temperature)[range(9), tokens[1:]]
            found = [row[token].logprob for row, token in zip(rows, tokens[1:], strict=True)]
            np.testing.assert_allclose(found, expected, atol=1e-4)

    # The filters shape what is drawn, and a prompt was not drawn.
    params = greedy(1, temperature=0.5, allowed_token_ids=range(30), logprobs=-1, prompt_logprobs=-1)
    (output,) = generate(processed, prompt(1, 3), params)
    assert (len(output.prompt_logprobs[1]), len(output.outputs[0].logprobs[0])) == (512, 30)


@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_many_rows_on_two_ranks_with_drafts(folder, llm):
    def cycle(history, logits):  # so that drafts are accepted, and each row needs those before it
        return logits.at[(history.token_ids[history.length - 1] + 1) % 4].add(50.0)

    sizes = {"max_num_seqs": 12, "max_num_batched_tokens": 32, "num_pages": 256}
    wide = small_llm(folder, data_parallel_size=2, **sizes, **with_drafts())
    params = [
        greedy(14, logits_processors=[cycle], bad_words=[[3, 0, 1, 2, 3, 0, 1][: 5 + n % 3]])
        for n in range(22)
    ]
    prompts = [[n, 1, 2, 3, 0] for n in range(22)]
    assert tokens_of(generate(wide, prompts, params)) == tokens_of(generate(llm, prompts, params))
    assert wide.engine.stats().num_accepted_draft_tokens
