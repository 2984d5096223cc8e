"""Embeddings and scores, against transformers' recorded answers and the dense forward."""

import asyncio

import jax
import numpy as np
import pytest

from pagejax import AsyncLLM, InvalidRequestError, PoolingParams
from pagejax.models import load_model
from tests.models.reference import FIXTURES, HEADS, POOLED_LENGTHS, TOKEN_IDS, write_with_head
from tests.models.tiers import slow
from tests.support.engines import assert_greedy, compilations, drain, greedy, prompt, small_llm
from tests.support.servers import change_json
from tests.support.tiny import write_json, write_tiny_checkpoint

RAW = PoolingParams(use_activation=False)
PREFIXES = [TOKEN_IDS[:length] for length in POOLED_LENGTHS]


def last_hidden(model, token_ids):
    padded = np.pad(token_ids, (0, -len(token_ids) % 128))[None]
    return np.asarray(model.final_hidden_states(padded))[0, len(token_ids) - 1]


def embeddings(llm, prompts, params=RAW):
    return np.array(
        [each.outputs.embedding for each in llm.embed(prompts, pooling_params=params, use_tqdm=False)]
    )


def recorded(case):
    with np.load(FIXTURES / "tiny_pooled.npz") as expected:
        return expected[case]


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("reward", {}),
        slow("classifier", {"data_parallel_size": 2, "tensor_parallel_size": 2}),
        slow("gemma_classifier", {"fuse_weights": True, "overlap_steps": False}),
    ],
)
def test_scores_are_those_of_transformers(case, options, tmp_path):
    """The reward model's second prompt ends in its pad token, which is passed over."""
    llm = small_llm(write_with_head(tmp_path, case), num_pages=32, max_num_seqs=1, **options)
    for _ in ("computed", "from the prefix cache"):
        outputs = llm.classify(PREFIXES, use_tqdm=False)
        logits = np.array([each.outputs.logits for each in outputs])
        np.testing.assert_allclose(logits, recorded(case), rtol=0, atol=1e-4)
    assert outputs[-1].num_cached_tokens
    assert [each.prompt_token_ids for each in outputs] == [each.tolist() for each in PREFIXES]
    expected = jax.nn.sigmoid(logits) if case == "reward" else jax.nn.softmax(logits)
    np.testing.assert_allclose([each.outputs.probs for each in outputs], expected, rtol=1e-5)
    with pytest.raises(InvalidRequestError, match=r"no head to generate.*classify"):
        llm.generate("a", use_tqdm=False)
    with pytest.raises(ValueError, match="Speculation has no effect"):
        small_llm(tmp_path, num_speculative_tokens=2)


@pytest.mark.slow
def test_a_model_without_a_head_embeds_as_transformers_does_and_compiles_ahead(tmp_path):
    llm = small_llm(write_with_head(tmp_path, "embedder"), num_pages=32, max_num_seqs=1)
    llm.engine.warm_up(show_progress=False)
    with compilations() as seen:
        np.testing.assert_allclose(embeddings(llm, PREFIXES), recorded("embedder"), rtol=0, atol=1e-4)
    assert not seen


@pytest.mark.parametrize(
    ("problem", "activation"), [("regression", lambda x: x), ("multi_label_classification", jax.nn.sigmoid)]
)
def test_the_problem_type_chooses_the_activation(problem, activation, tmp_path):
    change_json(write_with_head(tmp_path, "classifier") / "config.json", problem_type=problem)
    heads = small_llm(tmp_path, num_pages=8, skip_tokenizer_init=True).engine.front.facts.heads
    logits = recorded("classifier")[0]
    assert heads.labels == tuple(HEADS["classifier"][2]["id2label"].values())
    probs = heads.pooling(PoolingParams(task="classify")).output(logits).probs
    np.testing.assert_allclose(probs, activation(logits), rtol=1e-5)


def test_an_embedding_is_cut_and_then_scaled_to_length_one(two_ranks, dense):
    prompts = [prompt(seed, 3 + 7 * seed) for seed in range(5)]
    expected = np.array([last_hidden(dense, each) for each in prompts])[:, :8]
    unit = expected / np.linalg.norm(expected, axis=1, keepdims=True)
    np.testing.assert_allclose(embeddings(two_ranks, prompts, PoolingParams(dimensions=8)), unit, atol=1e-5)


def test_embedding_shares_steps_with_generation_and_survives_preemption(tight, dense):
    engine, before = tight.engine, tight.engine.stats().num_preemptions
    engine.add_request("pooled", prompt(0, 40), PoolingParams(task="embed", use_activation=False), priority=1)
    engine.step()
    engine.add_request("urgent", prompt(1, 20), greedy(6))
    engine.add_request("beside", prompt(2, 3), PoolingParams(task="embed", use_activation=False))
    outputs = drain(engine)
    assert engine.stats().num_preemptions > before
    assert_greedy(dense, [outputs.pop("urgent")], 6)
    for output in outputs.values():
        expected = last_hidden(dense, output.prompt_token_ids)
        np.testing.assert_allclose(output.pooled.embedding, expected, rtol=0, atol=1e-4)


@pytest.mark.slow
def test_more_prompts_than_a_chunk_holds_in_one_step_and_a_nan_among_them(folder, dense):
    llm = small_llm(folder, num_pages=128, max_num_seqs=80, max_num_batched_tokens=80)
    tokens = np.arange(70)[:, None]
    expected = dense.final_hidden_states(tokens)[:, 0]
    np.testing.assert_allclose(embeddings(llm, tokens), expected, rtol=0, atol=1e-4)
    params = dense.params
    params["embed_tokens"]["weight"] = params["embed_tokens"]["weight"].at[3].set(np.nan)
    llm.update_params(params)
    with pytest.raises(RuntimeError, match="not finite"):
        embeddings(llm, tokens)
    assert llm.embed([[4]], use_tqdm=False)[0].weight_version == 1


@pytest.mark.slow
def test_async_encode_with_a_recurrent_state(tmp_path):
    folder, params = write_tiny_checkpoint(tmp_path, "qwen3_5_text"), PoolingParams(task="embed")
    expected = last_hidden(load_model(folder), prompt(0, 30))

    async def encode():
        with AsyncLLM(small_llm(folder, num_pages=32, max_num_seqs=1).engine) as llm:
            return [output for _ in range(2) async for output in llm.encode(prompt(0, 30), params)]

    outputs = asyncio.run(encode())
    assert len(outputs) == 2 and outputs[1].num_cached_tokens
    for output in outputs:
        np.testing.assert_allclose(output.outputs.embedding, expected / np.linalg.norm(expected), atol=1e-5)


@pytest.mark.parametrize(
    ("method", "params", "message"),
    [
        ("classify", None, "needs a score head"),
        ("embed", PoolingParams(dimensions=65), "dimensions"),
        ("embed", PoolingParams(use_activation="no"), "use_activation"),
        ("embed", PoolingParams(task="classify"), "for the task 'embed'"),
        ("embed", greedy(1), "a PoolingParams"),
    ],
)
def test_refusals(llm, method, params, message):
    with pytest.raises(InvalidRequestError, match=message):
        getattr(llm, method)("a", pooling_params=params, use_tqdm=False)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("1_Pooling/config.json", {"pooling_mode_mean_tokens": True}, "pooling_mode_mean_tokens"),
        ("modules.json", [{"type": "sentence_transformers.models.Dense"}], "Dense module"),
    ],
)
def test_a_model_that_is_meant_to_be_pooled_otherwise_is_refused(name, content, message, tmp_path):
    (write_with_head(tmp_path, "embedder") / "1_Pooling").mkdir()
    write_json(tmp_path / name, content)
    with pytest.raises(InvalidRequestError, match=message):
        small_llm(tmp_path, num_pages=8, skip_tokenizer_init=True).embed([[1]], use_tqdm=False)
