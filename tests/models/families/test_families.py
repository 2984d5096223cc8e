"""Every family gives transformers' logits."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import log_softmax

from pagejax.models import load_model, open_model
from tests.models.reference import (
    CASES,
    FIXTURES,
    REAL_MODELS,
    RECENT_CASES,
    TOKEN_IDS,
    assert_matches_transformers,
)
from tests.models.running import paged_logits
from tests.models.tiers import slow, slow_except
from tests.support.tiny import FAMILIES, write_json


@pytest.mark.parametrize(
    "case",
    slow_except(["gemma2", "yarn_rope_attn_factor"], [case for case in CASES if case not in RECENT_CASES]),
)
def test_dense_forward(case, case_folder):
    assert_matches_transformers(load_model(case_folder(case))(TOKEN_IDS[None])[0], case)


@pytest.mark.parametrize("family", FAMILIES)
def test_chunked_prefill_then_decode_past_the_window(family, case_folder):
    logits = paged_logits(open_model(case_folder(family)), TOKEN_IDS, chunks=[10, 7, *[1] * 7])
    assert_matches_transformers(logits, family)


@pytest.mark.parametrize("case", CASES)
def test_the_config_that_transformers_writes_today_means_the_same(case, case_folder, tmp_path):
    write_json(tmp_path / "config.json", json.loads((FIXTURES / "new_spellings.json").read_text())[case])
    new, old = open_model(tmp_path, "dummy"), open_model(case_folder(case))
    assert new._module.config == old._module.config
    assert (new.dtype, new.eos_token_ids) == (old.dtype, old.eos_token_ids)


@pytest.mark.slow
@pytest.mark.parametrize("name", REAL_MODELS)
def test_real_weights(name):
    record = json.loads((FIXTURES / f"{name}_greedy.json").read_text())[1]
    ids = np.array([record["prompt_token_ids"] + record["token_ids"][:-1]])
    logprobs = np.asarray(log_softmax(load_model(REAL_MODELS[name])(ids)))[0, -len(record["token_ids"]) :]
    assert logprobs.argmax(axis=-1).tolist() == record["token_ids"]
    np.testing.assert_allclose(logprobs.max(axis=-1), record["logprobs"], rtol=0, atol=2e-4)


@pytest.mark.parametrize("family", ["gemma2", slow("gpt2"), slow("qwen3_moe")])
def test_bfloat16_stays_close_and_gives_float32_logits(family, case_folder):
    exact = np.asarray(load_model(case_folder(family))(TOKEN_IDS[None]))
    model = load_model(case_folder(family), dtype=jnp.bfloat16)
    logits, hidden = model(TOKEN_IDS[None], return_hidden_states=True)
    assert (logits.dtype, hidden.dtype) == (jnp.float32, jnp.bfloat16)
    assert np.median(np.abs(np.asarray(logits) - exact)) < 0.03 * exact.std()
