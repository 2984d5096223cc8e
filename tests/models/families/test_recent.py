"""The recent families, wherever a model runs. A case of `RECENT_CASES` joins all of these."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pagejax.models import load_model, open_model, save_checkpoint
from pagejax.pallas_kernels.attention.backends import why_unavailable
from tests.models.reference import (
    FIXTURES,
    KEPT_LOGITS,
    RECENT_CASES,
    TOKEN_IDS,
    assert_matches_transformers,
    write_case,
)
from tests.models.tiers import slow, slow_except
from tests.support.engines import generate, greedy, log_softmax, small_llm
from tests.support.recent import RECENT

CONTEXT = 32  # within the original context of the case phi3_short, and beyond that of phi3
UNSHARDED = [case for case in RECENT_CASES if case not in ("qwen3_next", "qwen3_5_moe_text")]  # see below


def recorded(case, what):
    with np.load(FIXTURES / "tiny_training.npz") as expected:
        return expected[f"{case}.{what}"]


def check_engine(folder, case, atol=1e-4, **options):
    """A chunked prompt against transformers; its decodes, and those of a prefix beside it, against the dense
    forward. Both pass the window.
    """
    sizes = {"max_model_len": CONTEXT, "max_num_seqs": 2, "num_pages": 32}
    with small_llm(folder, **sizes | options) as llm:
        prompts = [TOKEN_IDS.tolist(), TOKEN_IDS[:9].tolist()]
        outputs = generate(llm, prompts, greedy(4, logprobs=5, prompt_logprobs=0))
    scored = [
        step[token].logprob
        for step, token in zip(outputs[0].prompt_logprobs[1:], prompts[0][1:], strict=True)
    ]
    np.testing.assert_allclose(scored, recorded(case, "logprobs"), rtol=0, atol=atol)
    dense = load_model(folder).with_context(CONTEXT)
    for output in outputs:
        ids = np.zeros((1, CONTEXT), np.int32)
        tokens = output.prompt_token_ids + output.outputs[0].token_ids
        ids[0, : len(tokens)] = tokens
        expected = log_softmax(np.asarray(dense(ids))[0, len(output.prompt_token_ids) - 1 :])
        for step, row in zip(output.outputs[0].logprobs, expected[:4], strict=True):
            np.testing.assert_allclose([x.logprob for x in step.values()], row[list(step)], rtol=0, atol=atol)


@pytest.mark.parametrize("case", slow_except(["gemma4_text", "deepseek_v3", "qwen3_5_text"], UNSHARDED))
def test_the_engine(case, case_folder):
    if case == "phi3_short":
        pytest.skip("the engine always takes the long factors")
    check_engine(case_folder(case), case)


@pytest.mark.parametrize(
    "case", ["gpt_oss", slow("deepseek_v3"), slow("gemma4_moe"), slow("olmo3"), slow("qwen3_next")]
)
def test_sharded_and_fused(case, case_folder):
    """Four shards are more than the KV heads of a latent and of Gemma's global layers."""
    check_engine(case_folder(case), case, tensor_parallel_size=4, fuse_weights=True)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["gpt_oss", "deepseek_v3", "gemma4_moe", "qwen3_5_moe_text"])
def test_expert_parallelism(case, case_folder):
    layout = {"data_parallel_size": 2, "tensor_parallel_size": 2, "enable_expert_parallel": True}
    check_engine(case_folder(case), case, **layout)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["gpt_oss", "deepseek_v3", "gemma4_text"])
@pytest.mark.parametrize("backend", ["triton", "tpu", "mosaic"])
def test_each_kind_of_attention_on_the_interpreted_backends(backend, case, case_folder):
    if reason := why_unavailable(backend):
        pytest.skip(reason)
    precision = {"dtype": "float16", "atol": 0.05} if backend == "mosaic" else {}  # it has no float32
    check_engine(case_folder(case), case, attention_backend=backend, page_size=16, num_pages=8, **precision)


@pytest.mark.parametrize("case", slow_except(["smollm3"], RECENT_CASES))
def test_gradients(case, case_folder, tmp_path):
    """Every weight's gradient enters the slope along a second checkpoint."""
    model, direction = load_model(case_folder(case)), load_model(write_case(tmp_path, case, seed=1)).params

    def loss(params):
        logprobs = jax.nn.log_softmax(model.with_params(params)(TOKEN_IDS[None])[0])
        return logprobs[np.arange(len(TOKEN_IDS) - 1), TOKEN_IDS[1:]].mean()

    gradients = jax.jit(jax.grad(loss))(model.params)
    slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradients, direction)))
    np.testing.assert_allclose(slope, recorded(case, "slope"), rtol=0, atol=1e-4)
    rows = np.asarray(gradients["embed_tokens"]["weight"])[TOKEN_IDS, KEPT_LOGITS]
    np.testing.assert_allclose(rows, recorded(case, "gradient"), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("case", slow_except(["deepseek_v3"], list(RECENT)))
def test_saving_keeps_every_weight_and_its_dtype(case, case_folder, tmp_path):
    source = open_model(case_folder(case))
    params = load_model(source, dtype=jnp.bfloat16).params
    save_checkpoint(source, params, tmp_path / "saved")
    saved = open_model(tmp_path / "saved")
    assert (saved._module.config, saved.dtype) == (source._module.config, jnp.bfloat16)
    loaded = load_model(saved, dtype=saved.dtype).params
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), loaded, params)
    if case == "deepseek_v3":
        assert loaded["layers"]["1"]["mlp"]["router"]["correction_bias"].dtype == jnp.float32


def test_longrope_is_settled_by_the_context_and_not_by_the_sequence(case_folder):
    model = load_model(case_folder("phi3"))
    whole, start = model(TOKEN_IDS[None])[0], TOKEN_IDS[None, :16]
    assert_matches_transformers(whole, "phi3")
    np.testing.assert_allclose(model.with_context(17)(start)[0], whole[:16], atol=1e-4)
    assert np.abs(model(start)[0] - whole[:16]).max() > 0.1  # left alone, it switches as transformers does
    with pytest.raises(ValueError, match="exceed this model's 16 positions"):
        model.with_context(16)(TOKEN_IDS[None])
