"""The recent families, wherever a model runs. A case of `RECENT_CASES` joins all of these."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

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
from tests.models.tiers import slow_except
from tests.support.engines import dense_logits, generate, greedy, log_softmax, small_llm, with_drafts
from tests.support.recent import RECENT
from tests.support.tiny import tiny_config, tiny_tensors, write_json

CONTEXT = 32  # within the original context of the case phi3_short, and beyond that of phi3

# Four shards are more than the KV heads of Gemma's global layers.
SHARDED = {"tensor_parallel_size": 4, "fuse_weights": True}
EXPERTS = {"data_parallel_size": 2, "tensor_parallel_size": 2, "enable_expert_parallel": True}
TRITON, TPU, MOSAIC = ({"attention_backend": name, "page_size": 16} for name in ("triton", "tpu", "mosaic"))
MOSAIC |= {"dtype": "float16"}  # it has no float32

# An engine takes seconds to compile, so each joins several features. A case without any gets a plain engine.
ENGINES = {
    "deepseek_v3": [{}, TRITON | EXPERTS | {"fuse_weights": True, "quantization": "fp8"}, MOSAIC],
    "deepseek_plain_queries": [TPU],
    "gpt_oss": [TRITON | SHARDED, TPU | EXPERTS | {"quantization": "int4"}, MOSAIC],
    "gemma4_text": [TRITON | {"quantization": "int8"}, TPU, MOSAIC],
    "gemma4_moe": [EXPERTS | SHARDED],
    "olmo3": [SHARDED],
    "qwen3_next": [SHARDED],
    "qwen3_5_moe_text": [EXPERTS],
}


def engines():
    for case in RECENT_CASES:
        for options in ENGINES.get(case, [{}]):
            is_quick = case in ("deepseek_v3", "qwen3_5_text") and not options
            name = "-".join([case, *(x if isinstance(x, str) else key for key, x in options.items())])
            yield pytest.param(case, options, id=name, marks=() if is_quick else pytest.mark.slow)


def recorded(case, what):
    with np.load(FIXTURES / "tiny_training.npz") as expected:
        return expected[f"{case}.{what}"]


@pytest.mark.parametrize(("case", "options"), list(engines()))
def test_the_engine(case, options, case_folder, tmp_path):
    """After a weight update: a chunked prompt, a prefix of it, and their decodes, past the window."""
    if reason := why_unavailable(options.get("attention_backend", "xla")):
        pytest.skip(reason)
    sizes = {"max_model_len": CONTEXT, "max_num_seqs": 2, "num_pages": 32, "skip_tokenizer_init": True}
    prompts, atol = [TOKEN_IDS.tolist(), TOKEN_IDS[:9].tolist()], 0.05 if "dtype" in options else 1e-4
    with small_llm(write_case(tmp_path, case, seed=1), **sizes | options) as llm:
        llm.update_params(load_model(case_folder(case)).params)
        outputs = generate(llm, prompts, greedy(4, logprobs=5, prompt_logprobs=0))
        llm.reset_prefix_cache()
        outputs += generate(llm, prompts, greedy(4, logprobs=5))  # which may skip layers
    if "quantization" not in options:
        pairs = zip(outputs[0].prompt_logprobs[1:], prompts[0][1:], strict=True)
        scored = [step[token].logprob for step, token in pairs]
        np.testing.assert_allclose(scored, recorded(case, "logprobs"), rtol=0, atol=atol)
    dense = load_model(case_folder(case), quantization=options.get("quantization")).with_context(CONTEXT)
    for output in outputs:
        ids = np.zeros((1, CONTEXT), np.int32)
        tokens = output.prompt_token_ids + output.outputs[0].token_ids
        ids[0, : len(tokens)] = tokens
        expected = log_softmax(np.asarray(dense(ids))[0, len(output.prompt_token_ids) - 1 :])
        for step, row in zip(output.outputs[0].logprobs, expected[:4], strict=True):
            np.testing.assert_allclose([x.logprob for x in step.values()], row[list(step)], rtol=0, atol=atol)


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"data_parallel_size": 2, "tensor_parallel_size": 2}, marks=pytest.mark.slow),
        pytest.param(with_drafts(), marks=pytest.mark.slow),
    ],
    ids=["plain", "sharded", "drafts"],
)
def test_layers_that_keep_nothing_see_only_the_last_token_of_a_chunk(case_folder, options):
    sizes = {"max_model_len": CONTEXT, "max_num_seqs": 2, "num_pages": 32, "skip_tokenizer_init": True}
    dense, prompts = load_model(case_folder("gemma4_text")), [TOKEN_IDS.tolist(), [5, 6, 7] * 3, [9]]
    with small_llm(case_folder("gemma4_text"), **sizes | options) as llm:
        outputs = generate(llm, prompts, greedy(4, logit_bias={5: 3.0}, logprobs=1))
        embedding = llm.embed({"prompt_token_ids": TOKEN_IDS[::-1].tolist()}, use_tqdm=False)[
            0
        ].outputs.embedding
        programs = llm.engine.runner.programs
        lean = next(size for name, size in programs._compiled if name == "forward" and size.last_only)
        flops = [
            programs.lower(("forward", lean._replace(last_only=x))).cost_analysis()["flops"]
            for x in (True, False)
        ]
    assert flops[0] < 0.9 * flops[1]
    for output in outputs:
        ids, new = output.prompt_token_ids, output.outputs[0].token_ids
        expected = log_softmax(dense_logits(dense, ids + new))[len(ids) - 1 : -1][range(4), new]
        found = [step[token].logprob for step, token in zip(output.outputs[0].logprobs, new, strict=True)]
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)
    hidden = np.asarray(dense.final_hidden_states(TOKEN_IDS[None, ::-1]))[0, -1]
    np.testing.assert_allclose(embedding, hidden / np.linalg.norm(hidden), rtol=0, atol=1e-4)


@pytest.mark.parametrize("case", slow_except(["smollm3"], RECENT_CASES))
def test_logits_and_gradients(case, case_folder, tmp_path):
    """Every weight's gradient enters the slope along a second checkpoint."""
    model, direction = load_model(case_folder(case)), load_model(write_case(tmp_path, case, seed=1)).params

    def loss(params):
        logits = model.with_params(params)(TOKEN_IDS[None])[0]
        return jax.nn.log_softmax(logits)[np.arange(len(TOKEN_IDS) - 1), TOKEN_IDS[1:]].mean(), logits

    gradients, logits = jax.jit(jax.grad(loss, has_aux=True))(model.params)
    assert_matches_transformers(logits, case)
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


_GEMMA4_TOWERS = [
    "model.vision_tower.x",
    "model.audio_tower.x",
    "model.embed_vision.x",
    "model.embed_audio.x",
]
_MISTRAL_TOWERS = ["vision_tower.x", "multi_modal_projector.x"]
_DRAFT_LAYER = ["model.layers.2.eh_proj.weight", "model.layers.2.shared_head.head.weight"]


@pytest.mark.parametrize(
    ("case", "wrapper", "prefix", "others"),
    [
        ("gemma4_text", "gemma4", "model.language_model.", _GEMMA4_TOWERS),
        ("ministral3", "mistral3", "language_model.model.", _MISTRAL_TOWERS),
        ("deepseek_v3", "kimi_k25", "language_model.model.", ["vision_tower.x", "mm_projector.x"]),
        ("deepseek_v3", None, "model.", _DRAFT_LAYER),
        ("glm4_moe", None, "model.", _DRAFT_LAYER),
    ],
)
def test_towers_and_multi_token_heads_are_skipped(case, wrapper, prefix, others, case_folder, tmp_path):
    config = tiny_config(case)
    write_json(
        tmp_path / "config.json", {"model_type": wrapper, "text_config": config} if wrapper else config
    )
    tensors = {
        name.replace("model.", prefix, 1) if name.startswith("model.") else name: values
        for name, values in tiny_tensors(config).items()
    }
    save_file(tensors | {name: np.ones(3, np.float32) for name in others}, tmp_path / "model.safetensors")
    jax.tree.map(
        np.testing.assert_array_equal, load_model(tmp_path).params, load_model(case_folder(case)).params
    )
    save_file(tensors | {f"{prefix}layers.9.mlp.x": np.ones(3, np.float32)}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"no place for layers\.9"):
        open_model(tmp_path)
