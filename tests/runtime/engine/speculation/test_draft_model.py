"""A draft model in the real engine. A wrong draft changes no answer, so its KV is judged by acceptance."""

import collections
import types

import jax
import numpy as np
import pytest

from pagejax import LoRARequest
from pagejax.models import load_model, save_lora
from pagejax.runtime.device.setup.blueprint import draw_up
from pagejax.runtime.engine import step_loop
from pagejax.runtime.engine.speculation import draft_model, speculator
from pagejax.runtime.values.options import EngineOptions
from tests.support.adapters import with_random_lora
from tests.support.engines import (
    SMALL,
    assert_greedy,
    compilations,
    dense_logits,
    drain,
    generate,
    greedy,
    log_softmax,
    prompt,
    small_llm,
    tokens_of,
    with_drafts,
)
from tests.support.tiny import write_tiny_checkpoint

FEW_PROGRAMS = {"max_num_seqs": 2, "max_num_batched_tokens": 8}


def counts(llm):
    stats = llm.engine.stats()
    return np.array([stats.num_accepted_draft_tokens, stats.num_draft_tokens])


@pytest.fixture(scope="module")
def twin(folder):
    """The model drafts for itself, so every draft is accepted unless its KV or its random numbers are off."""
    return small_llm(folder, num_pages=14, **FEW_PROGRAMS, **with_drafts(model=folder))


def mixed_load(llm, params, weights=None):
    """Requests that share prefixes and outgrow the pool. Returns their tokens."""
    engine, finished = llm.engine, {}
    for index in range(12):
        token_ids = prompt(index % 2, 10 + 7 * (index % 3)) + prompt(index, index % 4)
        engine.add_request(str(index), token_ids, params[index % len(params)], priority=-index % 3)
        for _ in range(4):
            finished |= {output.request_id: output for output in engine.step() if output.finished}
        if index == 8 and weights:
            engine.update_params(weights)
    finished |= drain(engine)
    return tokens_of(finished[str(index)] for index in range(12))


PARAMS = [
    greedy(18),
    greedy(18, temperature=1, seed=1, n=2),
    greedy(18, temperature=1.5, top_k=9, top_p=0.9, min_p=0.01, seed=2),
    greedy(18, temperature=1, seed=3, logit_bias={7: 4.0}),
    greedy(18, frequency_penalty=0.5),
]


def test_a_twin_is_always_right_though_cached_preempted_and_swapped(twin, llm, dense):
    before = counts(twin)
    assert mixed_load(twin, PARAMS, dense.params) == mixed_load(llm, PARAMS)
    accepted, drafted = counts(twin) - before
    assert accepted == drafted > 80
    assert twin.engine.stats().num_preemptions and twin.engine.stats().num_cached_tokens


def test_it_reads_a_shared_prefix_once_and_again_after_sleep(twin, dense):
    def steps_for(token_ids):
        start, before = twin.engine.stats().num_steps, counts(twin)
        assert_greedy(dense, generate(twin, token_ids, greedy(13)), 13)
        accepted, drafted = counts(twin) - before
        assert accepted == drafted
        return twin.engine.stats().num_steps - start

    shared = prompt(30, 40)
    generate(twin, [*shared, 0], greedy(1))  # caches the pages, but the draft does not read them
    first, second = steps_for([*shared, 1]), steps_for([*shared, 2])
    assert first >= second + 3  # catching up takes five steps without drafts
    twin.sleep(2)
    twin.engine.update_params(dense.params)
    twin.wake_up()
    generate(twin, [*shared, 0], greedy(1))
    assert steps_for([*shared, 1]) == first


def test_the_output_follows_the_model_and_not_its_draft(twin, folder):
    """The draft keeps the old weights. The third token comes from a draft, or from its rejection."""
    old = load_model(folder)
    params = jax.tree.map(np.array, old.params)
    params["lm_head"]["weight"] += 0.2 * np.random.RandomState(0).standard_normal((512, 64))
    new, allowed, start = old.with_params(params), [10, 20, 30], prompt(5, 3)

    def probabilities(model):
        def after(*tokens):
            return np.exp(log_softmax(dense_logits(model, [*start, *tokens])[-1, allowed] / 2))

        pairs = [(a, b) for a in allowed for b in allowed]
        two = np.concatenate([p * after(a) for a, p in zip(allowed, after(), strict=True)])
        return np.concatenate([p * after(*pair) for pair, p in zip(pairs, two, strict=True)])

    twin.engine.update_params(params)
    try:
        before = counts(twin)
        sampling = [greedy(4, temperature=2, allowed_token_ids=allowed, seed=seed) for seed in range(600)]
        drawn = collections.Counter(
            tuple(tokens[:3]) for tokens in tokens_of(generate(twin, [start] * 600, sampling))
        )
        accepted, drafted = counts(twin) - before
    finally:
        twin.engine.update_params(old.params)
    assert 0.3 * drafted < accepted < 0.9 * drafted and drafted > 500
    seen = np.array([drawn[a, b, c] for a in allowed for b in allowed for c in allowed])

    def chi_square(expected):
        return ((seen - 600 * expected) ** 2 / (600 * expected)).sum()

    # With 26 degrees of freedom, one run in a thousand is above 54.
    assert chi_square(probabilities(new)) < 54 < chi_square(probabilities(old)) / 3


@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_windows_ranks_shards_and_the_host_tier_and_nothing_compiles_late(tmp_path):
    folder = write_tiny_checkpoint(tmp_path, "gemma2")
    options = {"data_parallel_size": 2, "tensor_parallel_size": 2, "host_cache_gb": 0.001, "num_pages": 10}
    llm = small_llm(folder, **FEW_PROGRAMS, **options, **with_drafts(model=folder))
    assert len(llm.engine.loop.router.config.windows) > 1
    llm.engine.warm_up(show_progress=False)
    with compilations() as compiled:
        answers = mixed_load(llm, PARAMS)
    accepted, drafted = counts(llm)
    assert accepted == drafted > 80 and not compiled
    assert answers == mixed_load(small_llm(folder, num_pages=64, **FEW_PROGRAMS), PARAMS)


@pytest.mark.slow
@pytest.mark.parametrize("vocab_size", [500, 530])
def test_a_draft_with_other_padding_and_a_shorter_context(folder, llm, tmp_path, vocab_size):
    """Its tensors begin like the model's, so it is the model but for the last tokens."""
    draft = write_tiny_checkpoint(tmp_path, vocab_size=vocab_size, max_position_embeddings=30)
    (draft / "tokenizer.json").unlink()
    drafting = small_llm(folder, num_pages=32, **FEW_PROGRAMS, **with_drafts(model=draft))

    def assert_same(prompts, **options):
        params = [greedy(40, temperature=1, seed=seed, **options) for seed in range(len(prompts))]
        assert tokens_of(generate(drafting, prompts, params)) == tokens_of(generate(llm, prompts, params))

    assert_same([prompt(1, 6), prompt(2, 7), prompt(3, 40)], allowed_token_ids=list(range(500)))
    accepted, drafted = counts(drafting)
    assert 24 < accepted == drafted < 40  # three in four of the tokens up to position 30
    assert_same([[511, 3], prompt(1, 6)], logit_bias={505: 5.0})


@pytest.mark.slow
def test_an_adapter_changes_the_answer_but_not_the_draft(folder, dense, tmp_path):
    adapted = with_random_lora(dense, 0)
    save_lora(adapted, tmp_path / "x")
    llm = small_llm(folder, num_pages=16, enable_lora=True, **FEW_PROGRAMS, **with_drafts(model=folder))
    assert_greedy(dense, generate(llm, prompt(1, 6), greedy(20)), 20)
    accepted, drafted = counts(llm)
    assert accepted == drafted > 0
    outputs = generate(llm, prompt(1, 6), greedy(20), lora_request=LoRARequest("x", 1, tmp_path / "x"))
    assert_greedy(adapted, outputs, 20)
    accepted, drafted = counts(llm)
    assert accepted < drafted


@pytest.mark.slow
def test_drafts_stop_when_new_weights_make_them_useless(folder, dense, monkeypatch):
    """On a clock that each launch moves by what its bucket would take."""
    llm = small_llm(folder, num_pages=128, **FEW_PROGRAMS, **with_drafts(model=folder, adaptive=True))
    llm.engine.warm_up(show_progress=False)
    clock, launch = types.SimpleNamespace(now=1.0), llm.engine.runner.launch

    def timed_launch(weights, step):
        clock.now += (40 + step.bucket.num_tokens) * (0.1 if step.is_draft else 1)
        return launch(weights, step)

    def speed_up():
        start = clock.now
        for seed in range(3):
            generate(llm, prompt(seed, 4), greedy(300))
        return 900 * 41 / (clock.now - start)

    monkeypatch.setattr(llm.engine.runner, "launch", timed_launch)
    for module in (step_loop, speculator, draft_model):
        monkeypatch.setattr(module, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    assert speed_up() > 2.5  # four tokens in the time of 1.4 steps, but for a plain step now and then
    llm.engine.update_params(jax.tree.map(lambda weight: -weight[::-1], dense.params))
    assert 0.97 < speed_up() < 1


def test_a_step_without_drafts_runs_the_program_of_an_engine_without_any(folder, monkeypatch):
    llm, buckets = small_llm(folder, **with_drafts()), []
    launch = llm.engine.runner.launch
    monkeypatch.setattr(
        llm.engine.runner, "launch", lambda w, step: buckets.append(step.bucket) or launch(w, step)
    )
    generate(llm, [[1, 2, 3] * 4] * 4, greedy(12, allowed_token_ids=[1]))
    assert buckets[0] == draw_up(EngineOptions(model=folder, **SMALL)).batch.bucket_for(16, False)
    assert buckets[0].num_rows == 4 and max(bucket.num_rows for bucket in buckets) == 16


def test_its_kv_and_weights_come_out_of_the_pool(folder):
    def blueprint(**options):
        return draw_up(EngineOptions(model=folder, **SMALL, **options), memory_bytes=4 * 2**20)

    def pool_bytes(each):
        return sum(buffer.size * buffer.dtype.itemsize for buffer in each.abstract_state.caches)

    plain, drafting = blueprint(), blueprint(**with_drafts(model=folder))
    weights = sum(each.size * each.dtype.itemsize for each in drafting.draft.step_form.abstract)
    assert pool_bytes(drafting) == pool_bytes(drafting.draft)
    assert 2 * pool_bytes(drafting) + weights <= pool_bytes(plain)


@pytest.mark.parametrize(
    ("model", "draft", "message"),
    [
        ("llama", "qwen3_5_text", "draft model .*recurrent state cannot forget"),
        ("qwen3_5_text", "llama", "this model: its recurrent state cannot forget"),
        ("mistral", "llama", "all its layers have a window"),
        ("llama", {"vocab_size": 300}, "its vocabulary has 300 tokens, and the model's 512"),
    ],
)
def test_pairs_that_cannot_work_are_refused(tmp_path, model, draft, message):
    family, overrides = (draft, {}) if isinstance(draft, str) else ("llama", draft)
    draft = write_tiny_checkpoint(tmp_path / "draft", family, **overrides)
    with pytest.raises(ValueError, match=message):
        small_llm(write_tiny_checkpoint(tmp_path / "model", model), **with_drafts(model=draft))


def test_a_draft_with_another_tokenizer_or_no_files_is_refused(folder, tmp_path):
    other = write_tiny_checkpoint(tmp_path / "small", vocab_size=300) / "tokenizer.json"
    draft = write_tiny_checkpoint(tmp_path / "draft")
    other.replace(draft / "tokenizer.json")
    with pytest.raises(ValueError, match=r"draft model .*only 300 of the model's 512 tokens"):
        small_llm(folder, **with_drafts(model=draft))
    with pytest.raises(ValueError, match=r"draft model .*nowhere"):
        small_llm(folder, **with_drafts(model=tmp_path / "nowhere"))
    with pytest.raises(ValueError, match=r"draft model .*quantization"):
        small_llm(folder, **with_drafts(model=folder, quantization="int3"))


@pytest.mark.parametrize(
    ("config", "others", "message"),
    [
        ({"model": "m", "method": "eagle"}, {}, "It has method 'eagle' and model 'm'"),
        ({"model": "m", "method": "ngram"}, {}, "It has method 'ngram' and model 'm'"),
        ({"method": "draft_model"}, {}, "model None"),
        ({"model": 3}, {}, "model must be a string"),
        ({"model": "m", "prompt_lookup_max": 3}, {}, "takes no prompt_lookup_max with a draft model"),
        ({"method": "ngram", "quantization": "int8"}, {}, "takes no quantization with n-grams"),
        ({"model": "m", "adaptive": "no"}, {}, "adaptive must be"),
        ({"model": "m", "num_speculative_tokens": None}, {}, "needs num_speculative_tokens"),
        ({"model": "m", "num_speculative_tokens": 0}, {}, "num_speculative_tokens must be"),
        ({"model": "m"}, {"num_speculative_tokens": 2}, "differs"),
        ({"model": "m"}, {"max_inter_token_ms": 50}, "max_inter_token_ms does not work with a draft model"),
    ],
)
def test_a_bad_config_names_its_fault(config, others, message):
    with pytest.raises(ValueError, match=message):
        EngineOptions(model="m", speculative_config={"num_speculative_tokens": 3} | config, **others)
