"""Bad input names its cause and leaves the engine usable."""

import math
import subprocess
import sys

import jax.numpy as jnp
import pytest

from pagejax import LLM, InvalidRequestError, SamplingParams, StructuredOutputsParams
from pagejax.pallas_kernels.attention.xla import backend as xla_backend
from pagejax.runtime.device.setup import startup
from pagejax.runtime.device.setup.blueprint import draw_up
from pagejax.runtime.values.options import EngineOptions
from tests.support.engines import ROOT, assert_greedy, drain, generate, greedy, prompt


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("temperature", math.nan),
        ("temperature", -1),
        ("temperature", "hot"),
        ("top_p", 0),
        ("top_p", 1.5),
        ("top_k", -2),
        ("top_k", 1.5),
        ("min_p", math.inf),
        ("n", 0),
        ("n", True),
        ("seed", 2**64),
        ("max_tokens", -1),
        ("min_tokens", 17),
        ("stop", [""]),
        ("stop", [1]),
        ("stop", "\ud800"),
        ("stop", {"a": 1}),
        ("stop_token_ids", 5),
        ("stop_token_ids", ""),
        ("logprobs", -2),
        ("repetition_penalty", 0),
        ("frequency_penalty", 10**400),
        ("logit_bias", {1: math.nan}),
        ("ignore_eos", "no"),
        ("structured_outputs", {"regex": "a"}),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_sampling_params(field, value):
    with pytest.raises(InvalidRequestError, match=field) as caught:
        SamplingParams(**{field: value})
    assert caught.value.field == field


@pytest.mark.parametrize(
    ("bad_prompt", "keywords", "message"),
    [
        ("", {}, "is empty"),
        ({"prompt_token_ids": []}, {}, "is empty"),
        ([512], {}, "token id 512"),
        ([-1], {}, "token id -1"),
        ([1.5], {}, "integer token ids"),
        (None, {}, "integer token ids"),
        ({"text": "a"}, {}, "prompt or prompt_token_ids"),
        ("\ud800", {}, "surrogate"),
        ([1] * 512, {}, "512 tokens, but max_model_len is 512"),
        ([1] * 510, {}, "Lower max_tokens to 2"),
        ("a", {"priority": [0, 0.5]}, "priority must be an integer"),
        ("a", {"deadline": [None, math.nan]}, "deadline must be a finite"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_all_prompts_are_checked_before_any_runs(llm, dense, bad_prompt, keywords, message):
    num_steps = llm.engine.stats().num_steps
    with pytest.raises(InvalidRequestError, match=f"Prompt 1: .*{message}"):
        generate(llm, ["fine", bad_prompt], greedy(4), **keywords)
    assert llm.engine.stats().num_steps == num_steps
    assert_greedy(dense, generate(llm, "fine", greedy(4)), 4)


def test_options_that_depend_on_the_model(llm):
    for field, value in (("logit_bias", {512: 1}), ("stop_token_ids", [999])):
        with pytest.raises(InvalidRequestError, match=f"{field} holds token id"):
            generate(llm, "a", greedy(1, **{field: value}))
    with pytest.raises(InvalidRequestError, match="priority has 1 values for 2 prompts"):
        generate(llm, ["a", "b"], greedy(1), priority=[1])
    with pytest.raises(InvalidRequestError, match="exactly one"):
        StructuredOutputsParams(regex="a", choice=["a"])


def test_a_duplicate_id_and_a_batch_beside_open_requests_disturb_nothing(llm, dense):
    llm.engine.add_request("a", prompt(1, 5), greedy(3))
    with pytest.raises(InvalidRequestError, match="'a' is in use"):
        llm.engine.add_request("a", prompt(2, 5), greedy(3, n=2))
    with pytest.raises(RuntimeError, match="open requests"):
        generate(llm, "b", greedy(1))
    assert_greedy(dense, [drain(llm.engine)["a"]], 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_pages": 10**10}, r"does not fit in memory.*Lower num_pages to \d+"),
        ({"num_pages": 2, "max_model_len": 100}, "KV cache holds 32 tokens"),
        ({"max_model_len": 513}, "beyond the model's 512"),
        ({"block_size": 12}, "power of two"),
        ({"max_num_seqs": 9, "max_num_batched_tokens": 8}, "exceeds max_num_batched_tokens"),
        ({"data_parallel_size": 999}, "there are only"),
        ({"dtype": "int4"}, "dtype must be one of"),
        ({"gpu_memory_utilization": math.nan}, "finite"),
        ({"aging_seconds": 3}, "no effect"),
        ({"attention_backend": "xla", "interpret": True}, "for the Pallas backends"),
        ({"attention_backend": "tpu", "interpret": False}, "cannot run on a"),
        ({"host_cache_gb": 1e9}, "this host's memory"),
    ],
)
def test_engine_options(folder, options, message):
    with pytest.raises(ValueError, match=message):
        LLM(folder, **options)


def test_an_unknown_option_is_named(folder):
    with pytest.raises(TypeError, match="Unknown engine option enable_magic"):
        LLM(folder, enable_magic=True)
    with pytest.raises(TypeError, match="lacks vLLM's option enable_eplb"):
        LLM(folder, enable_eplb=True)


def test_one_batch_limit_yields_to_the_other(folder):
    few = draw_up(EngineOptions(model=folder, max_num_batched_tokens=8, dtype=jnp.bfloat16))
    many = draw_up(EngineOptions(model=folder, max_num_seqs=3000))
    assert (few.batch.max_num_seqs, few.target.dtype, many.batch.max_num_batched_tokens) == (
        8,
        jnp.bfloat16,
        3000,
    )


def test_a_wrong_kernel_stops_the_start(folder, monkeypatch):
    attend = xla_backend.attend
    monkeypatch.setattr(xla_backend, "attend", lambda q, *rest, **named: attend(1.1 * q, *rest, **named))
    # A page size of its own, so that no other test shares the traces of the wrong kernel.
    blueprint = draw_up(EngineOptions(model=folder, attention_backend="xla", page_size=128))
    with pytest.raises(ValueError, match="attention backend is wrong"):
        startup.check_kernel(blueprint)


def test_importing_changes_nothing_in_the_process():
    script = """
import os, sys
import pagejax, pagejax.scheduler
assert "jax" not in sys.modules
import jax
from absl import flags
before = dict(os.environ), dict(jax.config.values), set(flags.FLAGS)
import flax.nnx
from pagejax import *
assert before[0] == dict(os.environ)
assert before[1].items() <= jax.config.values.items()
assert not [module for module in flags.FLAGS.flags_by_module_dict() if "pagejax" in module]
assert not {"fastapi", "torch", "transformers"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT / "src", check=True)
