"""The engine's adapters, held to the dense forward of the model that has each."""

import asyncio
import os
import shutil

import jax
import numpy as np
import pytest
from flax import nnx

from pagejax import LLM, AsyncLLM, InvalidRequestError, LoRARequest
from pagejax.models import load_model, save_lora, with_lora
from tests.support.adapters import with_random_lora
from tests.support.engines import (
    assert_greedy,
    compilations,
    drain,
    generate,
    greedy,
    log_softmax,
    output_logits,
    prompt,
    small_llm,
    tokens_of,
)
from tests.support.tiny import write_tiny_checkpoint

OPTIONS = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 6, "num_pages": 64}
X, Y, Z = range(3)


@pytest.fixture(scope="module")
def models(dense):
    """X and Y differ only in their values, so that the dense forward compiles once for both."""
    partial = with_random_lora(dense, 2, 1, use_rslora=True, target_modules=["k_proj", "1.mlp.up_proj"])
    return [*(with_random_lora(dense, seed, rank_pattern={"v_proj": 6}) for seed in (0, 1)), partial]


@pytest.fixture(scope="module")
def requests(models, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    for name, model in zip("xyz", models, strict=True):
        save_lora(model, root / name)
    return [LoRARequest(name, number, root / name) for number, name in enumerate("xyz", 1)]


@pytest.fixture(scope="module")
def _adapted(folder):
    return small_llm(folder, fuse_weights=True, **OPTIONS)


@pytest.fixture
def llm(_adapted):
    yield _adapted
    _adapted.engine.reset()
    _adapted.engine.step()
    for number in _adapted.engine.list_loras():
        _adapted.remove_lora(number)


def assert_logprobs(model, output):
    sample, expected = output.outputs[0], log_softmax(output_logits(model, output))
    found = [scores[token].logprob for token, scores in zip(sample.token_ids, sample.logprobs, strict=True)]
    np.testing.assert_allclose(found, expected[range(len(found)), sample.token_ids], atol=1e-4)


def test_one_batch_mixes_more_adapters_than_slots_with_the_base_and_compiles_nothing(
    llm, dense, models, requests
):
    prompts, params = [prompt(0, 9)] * 8, greedy(6, logprobs=0)
    for count in (1, 2, 4):
        generate(llm, prompts[:count], params)
    with compilations() as seen:
        outputs = generate(llm, prompts, params, lora_request=[*requests, None] * 2)
        llm.update_lora("live", models[X])
    assert not seen
    assert len(set(map(tuple, tokens_of(outputs)))) == 4
    for model, output in zip([*models, dense] * 2, outputs, strict=True):
        assert_logprobs(model, output)


def test_replacing_an_adapter_drops_only_its_own_prefix_cache(llm, models, requests):
    prompts, chosen = [prompt(1, 9)] * 3, [requests[X], requests[Z], None]
    before = generate(llm, prompts, greedy(4), lora_request=chosen)
    adapter = jax.tree.map(lambda array: array.copy(), nnx.state(models[Y], nnx.LoRAParam))
    assert llm.update_lora("x", adapter) == requests[X]
    jax.tree.map(lambda array: array.delete(), adapter)  # as a training step that donates it
    after = generate(llm, prompts, greedy(4), lora_request=chosen)
    assert [output.num_cached_tokens for output in after] == [0, 8, 8]
    assert after[0].weight_version == before[0].weight_version + 1
    assert_greedy(models[Y], after[:1], 4)
    assert tokens_of(after[1:]) == tokens_of(before[1:])


@pytest.mark.parametrize("keep_kv", [False, True])
def test_open_requests_go_on_with_the_new_adapter(llm, models, requests, keep_kv):
    engine, policy = llm.engine, llm.update_lora("policy", models[X])
    unchanged = tokens_of(generate(llm, prompt(2, 5), greedy(12), lora_request=policy))
    for name, lora in (("own", policy), ("other", requests[X])):
        engine.add_request(name, prompt(2, 5), greedy(12), lora_request=lora)
    for _ in range(3):
        engine.step()
    with pytest.raises(ValueError, match="Open requests use"):
        llm.remove_lora(policy.lora_int_id)
    llm.update_lora(policy, models[Y], keep_kv=keep_kv)
    own, other = map(drain(engine).get, ("own", "other"))
    assert (own.metrics.num_preemptions, other.metrics.num_preemptions) == (not keep_kv, 0)
    assert tokens_of([other]) == unchanged != tokens_of([own])
    afresh = output_logits(models[Y], own).argmax(-1).tolist()
    assert (afresh[4:] == own.outputs[0].token_ids[4:]) != keep_kv


def test_adapters_outlive_sleep_new_weights_and_a_reset(llm, dense, models):
    policy = llm.update_lora("policy", models[X])
    for upset in (llm.wake_up, lambda: (llm.sleep(), llm.wake_up()), llm.engine.reset):
        upset()
        assert_greedy(models[X], generate(llm, prompt(3, 5), greedy(4), lora_request=policy), 4)
    llm.update_params(dense.params)
    assert_greedy(models[X], generate(llm, prompt(3, 5), greedy(4), lora_request=policy), 4)


def test_files_are_read_again_only_in_place_or_once_host_memory_has_dropped_them(
    llm, models, requests, tmp_path
):
    def answer(request):
        return generate(llm, prompt(4, 9), greedy(4), lora_request=request)

    save_lora(models[X], path := tmp_path / "own")
    own, in_place = (LoRARequest("own", 9, path, load_inplace=flag) for flag in (False, True))
    answer(own)
    assert answer(in_place)[0].num_cached_tokens == 8
    save_lora(models[Y], path, overwrite=True)
    assert_greedy(models[X], answer(own), 4)
    assert_greedy(models[Y], answer(in_place), 4)
    save_lora(models[X], path, overwrite=True)
    for request in requests:
        answer(request)
    assert_greedy(models[X], answer(own), 4)
    for request in requests:
        answer(request)
    shutil.rmtree(path)
    with pytest.raises(InvalidRequestError, match="'own': There is no folder"):
        answer(own)


def test_what_cannot_be_served_is_refused_and_changes_nothing(llm, _llm, dense, models, requests):
    policy, adapter = llm.update_lora("policy", models[X]), nnx.state(models[X], nnx.LoRAParam)
    diverged = jax.tree.map(lambda array: np.full(array.shape, np.nan), adapter)

    def ask(request, llm=llm):
        return generate(llm, [[1], [2]], greedy(1), lora_request=request)

    for call, message in [
        (lambda: ask(requests[X], _llm), "enable_lora"),
        (lambda: _llm.update_lora("policy", adapter), "enable_lora"),
        (lambda: ask("x"), "must be a LoRARequest"),
        (lambda: ask(requests), "3 values for 2 prompts"),
        (lambda: ask(LoRARequest("new", 7)), "no lora_path"),
        (lambda: ask([requests[X], LoRARequest("y", 1, requests[Y].lora_path)]), "Prompt 1: .* another id"),
        (lambda: LoRARequest("x", 0, "path"), "lora_int_id must be at least 1"),
        (lambda: llm.update_lora(policy, with_random_lora(dense, rank=7)), "max_lora_rank is 6"),
        (lambda: llm.update_lora(policy, diverged), "NaN"),
        (lambda: LLM(os.devnull, max_loras=2), "max_loras has no effect without enable_lora"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert_greedy(models[X], generate(llm, prompt(5, 5), greedy(4), lora_request=policy), 4)


def test_async_llm_adds_replaces_and_removes(folder, models, requests):
    async def main(llm):
        async def answer(request):
            return [output async for output in llm.generate(prompt(6, 5), greedy(4), lora_request=request)][
                -1:
            ]

        await llm.add_lora(requests[X])
        assert await llm.list_loras() == {1}
        assert_greedy(models[X], await answer(requests[X]), 4)
        assert_greedy(models[Y], await answer(await llm.update_lora("x", models[Y])), 4)
        await llm.remove_lora(1)
        assert_greedy(models[X], await answer(requests[X]), 4)

    with AsyncLLM(small_llm(folder, fuse_weights=True, **OPTIONS).engine) as llm:
        asyncio.run(main(llm))


@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"data_parallel_size": 2, "tensor_parallel_size": 2, "quantization": "int4"}),
        ("qwen3_5_text", {"tensor_parallel_size": 2}),
    ],
)
def test_fused_adapters_over_ranks_shards_quantised_weights_and_states(family, options, tmp_path):
    folder = write_tiny_checkpoint(tmp_path, family)
    base = load_model(folder, quantization=options.get("quantization"))
    models = [with_random_lora(base, seed) for seed in range(3)]
    llm = small_llm(folder, fuse_weights=True, max_num_seqs=2, **OPTIONS | options)
    chosen = [llm.update_lora(str(number), model) for number, model in enumerate(models)]
    outputs = generate(llm, [prompt(0, 9)] * 6, greedy(4, logprobs=0), lora_request=chosen * 2)
    for model, output in zip(models * 2, outputs, strict=True):
        assert_logprobs(model, output)


@pytest.mark.slow
def test_slots_for_some_layers_only_and_in_bfloat16(folder, dense, models):
    options = {"lora_target_modules": ["k_proj", "up_proj"], "lora_dtype": "bfloat16"}
    llm = small_llm(folder, fuse_weights=True, **options, **OPTIONS)
    model = with_random_lora(dense, target_modules=["k_proj", "1.mlp.up_proj"])  # of scale 1
    rounded = jax.tree.map(lambda a: a.astype("bfloat16").astype("float32"), nnx.state(model, nnx.LoRAParam))
    (output,) = generate(llm, prompt(0, 5), greedy(2, logprobs=0), lora_request=llm.update_lora("a", model))
    assert_logprobs(with_lora(dense, rounded), output)
    with pytest.raises(ValueError, match="lora_target_modules leaves out"):
        llm.update_lora("all", models[X])
