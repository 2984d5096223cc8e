"""An engine with quantised weights: what it answers, what it holds, and how its weights change."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl import flags

from pagejax import LLM
from pagejax.models import load_model, open_model, save_checkpoint
from pagejax.models.causal_lm import flatten, unflatten
from pagejax.pallas_kernels.matmul.quantized.quantize import abstract_weight, quantize
from pagejax.runtime.cli.engine_flags import define_engine_flags, engine_options
from pagejax.runtime.device.setup.blueprint import draw_up
from tests.compile_check import hlo, shapes
from tests.models.loading.quantized.cases import write_case
from tests.models.reference import write_with_head
from tests.support.adapters import with_random_lora
from tests.support.engines import (
    compilations,
    generate,
    greedy,
    log_softmax,
    output_logits,
    prompt,
    small_llm,
    with_drafts,
)
from tests.support.quantized import assert_same, dequantized
from tests.support.tiny import write_tiny_checkpoint

SMALL = {"num_pages": 16, "max_num_seqs": 1, "skip_tokenizer_init": True}
UP = "layers.0.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def rounded(folder):
    return load_model(folder, quantization="int8").params


@pytest.fixture(scope="module")
def _own(folder):
    return small_llm(folder, quantization="int8", fuse_weights=False, **SMALL)


@pytest.fixture
def own(_own, rounded):
    yield _own
    _own.update_params(rounded)
    _own.wake_up()


def assert_answers_as(model, llm, atol=1e-4):
    """As the dense forward does over the engine's own weights, dequantised."""
    (output,) = generate(llm, prompt(1, 14), greedy(6, logprobs=0))
    sample = output.outputs[0]
    logits = output_logits(model.with_params(dequantized(llm.params)), output)
    found = [each[token].logprob for each, token in zip(sample.logprobs, sample.token_ids, strict=True)]
    np.testing.assert_allclose(found, log_softmax(logits)[range(6), sample.token_ids], atol=atol)


def test_float32_gives_the_dequantised_model_also_after_sleep(own, dense, rounded):
    own.sleep(level=2)
    own.wake_up()
    assert_same(own.params, rounded)
    assert_answers_as(dense, own)


def test_an_update_rounds_floats_on_the_device_and_borrows_what_is_rounded(own, dense, rounded):
    other = jax.tree.map(lambda x: jnp.asarray(np.roll(x, 1, axis=0)), dense.params)
    own.update_params(other)
    expected = flatten(rounded)[UP]
    np.testing.assert_array_equal(flatten(own.params)[UP].values, np.roll(expected.values, 1, axis=0))
    flatten(other)[UP].delete()  # the engine has no more use for it
    assert_answers_as(dense, own)

    with compilations() as compiled, jax.transfer_guard_device_to_host("disallow"):
        own.update_params(dense.params)
    assert not compiled
    assert_same(own.params, rounded)
    own.update_params(rounded)
    assert flatten(own.params)[UP].values.unsafe_buffer_pointer() == expected.values.unsafe_buffer_pointer()


def test_a_weight_in_another_form_changes_nothing(own, llm, dense, rounded):
    in_4_bits = jax.tree.map(jnp.zeros_like, abstract_weight((128, 64), "int4", (1, 32), jnp.float16))
    with pytest.raises(ValueError, match=rf"{UP} is quantised \(int4 .*form \(int8"):
        own.update_params(unflatten(flatten(dense.params) | {UP: in_4_bits}))
    assert_same(own.params, rounded)
    with pytest.raises(ValueError, match=r"form \(floats\)"):
        llm.update_params(rounded)


def test_the_flag_reaches_the_weights_and_the_log(folder):
    define_engine_flags(values := flags.FlagValues())
    blueprint = draw_up(engine_options(values, values(["pagejax", str(folder), "--quantization=fp8"])[1:]))
    assert flatten(blueprint.model.abstract_params)[UP].kind == "fp8"
    assert "float32 with fp8 weights" in blueprint.summary()


@pytest.mark.parametrize(("scheme", "bits"), [("fp8", 8), ("int4", 4)])
def test_each_device_holds_little_more_than_its_share_of_the_bits(tmp_path, scheme, bits):
    config = shapes.LLAMA_8B | {"num_hidden_layers": 1}
    options = {"tensor_parallel_size": 2, "fuse_weights": True, "num_pages": 16}
    engine = shapes.blueprint(tmp_path, config, quantization=scheme, **options)
    layer = engine.step_form.module(engine.step_form.abstract).params["layers"]
    num_weights = 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
    assert 1 < hlo.bytes_per_device(layer) / (num_weights / 2 * bits / 8) < 1.05


@pytest.mark.slow
def test_quantised_params_bring_their_form(folder, dense, rounded, tmp_path):
    with small_llm(folder, params=rounded, **SMALL) as llm:
        assert_answers_as(dense, llm)
        llm.save(tmp_path)
    with pytest.raises(ValueError, match="quantised already, to int8"):
        LLM(folder, params=rounded, quantization="fp8")
    assert_same(small_llm(tmp_path, params=dense.params, **SMALL).params, rounded)
    dummy = open_model(tmp_path, load_format="dummy")
    assert jax.tree.structure(load_model(dummy).params) == jax.tree.structure(rounded)


@pytest.mark.slow
def test_floats_take_the_form_of_a_quantised_file_and_keep_its_calibration(folder, dense, tmp_path):
    def form(name, **parts):
        shape = flatten(dense.params)[name].shape
        return abstract_weight(shape, "int4", (1, 48), jnp.float16, zero_points=True, **parts)

    down, floats = "layers.0.mlp.down_proj.weight", flatten(dense.params)
    calibrated = {
        UP: form(UP, activations="fp8").replace(input_scale=jnp.float32(0.25)),
        down: form(down).replace(order=jnp.arange(128)[::-1]),
    }
    weights = floats | {
        name: jax.jit(functools.partial(quantize, scheme=each))(-floats[name])
        for name, each in calibrated.items()
    }
    save_checkpoint(open_model(folder), unflatten(weights), tmp_path)
    with pytest.raises(ValueError, match=f"{UP} is a float.*calibrated input scale"):
        LLM(tmp_path, params=dense.params)

    llm = small_llm(tmp_path, tensor_parallel_size=2, **SMALL)
    assert_answers_as(dense, llm)
    for _ in range(2):
        flatten(llm.params)[UP].input_scale.delete()
        llm.sleep(level=2)
        llm.update_params(dense.params)
        llm.wake_up()
    assert flatten(llm.params)[UP].input_scale == 0.25
    for name in calibrated:
        error = flatten(dequantized(llm.params))[name] - floats[name]
        assert np.linalg.norm(error) < 0.1 * np.linalg.norm(floats[name])
    assert_answers_as(dense, llm)


@pytest.mark.slow
def test_experts_from_a_sharded_trainer_in_bfloat16(tmp_path):
    model = load_model(write_tiny_checkpoint(tmp_path, "qwen3_moe", num_hidden_layers=1))
    mesh = jax.make_mesh((2, 2), ("fsdp", "tp"), devices=jax.devices()[:4])
    sharding = jax.NamedSharding(mesh, jax.P(("fsdp", "tp")))
    params = jax.tree.map(lambda x: jax.device_put(np.asarray(x, jnp.bfloat16), sharding), model.params)
    options = {"enable_expert_parallel": True, "fuse_weights": True, **SMALL}
    with jax.set_mesh(mesh):
        llm = small_llm(tmp_path, params=params, quantization="fp8", **options)
    assert flatten(llm.params)["layers.0.mlp.experts.down_proj"].kind == "fp8"
    assert_answers_as(model, llm)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_text", "deepseek_v3", "gemma4_text"])
def test_with_each_kind_of_cache(tmp_path, family):
    model = load_model(write_tiny_checkpoint(tmp_path, family))
    llm = small_llm(tmp_path, quantization="int8", tensor_parallel_size=2, fuse_weights=True, **SMALL)
    assert_answers_as(model, llm)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "options"),
    [("fp8_deepseek_experts", {}), ("gptq_reordered", {"tensor_parallel_size": 2})],
)
def test_a_published_checkpoint_drafts_for_itself_and_takes_an_adapter(tmp_path, case, options):
    folder = write_case(tmp_path, case)
    sizes = SMALL | {"max_num_batched_tokens": 8, "enable_lora": True, "max_lora_rank": 4}
    llm = small_llm(folder, **sizes, **options, **with_drafts(model=folder))
    base = load_model(folder)
    assert_answers_as(base, llm)
    stats = llm.engine.stats()
    assert stats.num_accepted_draft_tokens == stats.num_draft_tokens > 0

    adapted = with_random_lora(base.with_params(jax.device_put(dequantized(base.params))))
    lora = llm.update_lora("adapter", adapted)
    (output,) = generate(llm, prompt(1, 14), greedy(6, logprobs=0), lora_request=lora)
    sample = output.outputs[0]
    expected = log_softmax(output_logits(adapted, output))[range(6), sample.token_ids]
    assert sample.cumulative_logprob == pytest.approx(expected.sum(), abs=1e-4)


@pytest.mark.slow
def test_a_reward_model(tmp_path):
    llm = small_llm(write_with_head(tmp_path, "reward"), quantization="int4", **SMALL)
    model, token_ids = load_model(tmp_path).with_params(dequantized(llm.params)), prompt(1, 14)
    expected = model.scores(model.final_hidden_states(np.array([token_ids])))[0, -1]
    found = llm.classify(token_ids, use_tqdm=False)[0].outputs.logits
    assert flatten(llm.params)[UP].kind == "int4"
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek_v3", "gemma4_text"])
def test_an_fp8_cache_of_latents_or_shared_kv_rounds_and_stays_close(tmp_path, family):
    model = load_model(write_tiny_checkpoint(tmp_path, family))
    llm = small_llm(tmp_path, kv_cache_dtype="fp8", max_num_batched_tokens=8, **SMALL)
    first, again = (generate(llm, prompt(1, 14), greedy(8, logprobs=0))[0] for _ in range(2))
    sample = first.outputs[0]
    assert again.num_cached_tokens and again.outputs[0].token_ids == sample.token_ids
    found = [each[token].logprob for each, token in zip(sample.logprobs, sample.token_ids, strict=True)]
    error = np.abs(found - log_softmax(output_logits(model, first))[range(8), sample.token_ids])
    assert 1e-4 < error.mean() < 0.2


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["auto", "off"])
def test_no_step_holds_the_model_dequantised(tmp_path, monkeypatch, kernels):
    monkeypatch.setenv("PAGEJAX_CPU_KERNELS", kernels)
    jax.clear_caches()
    config = shapes.SMOLLM2 | {"num_hidden_layers": 12, "vocab_size": 1024}
    engine = shapes.blueprint(tmp_path, config, quantization="int4", num_pages=16, max_num_seqs=1)
    memory = shapes.lower_step(engine, engine.batch.buckets[0]).compile().memory_analysis()
    float_bytes = sum(4 * np.prod(weight.shape) for weight in flatten(engine.model.abstract_params).values())
    assert memory.temp_size_in_bytes < float_bytes / 12
