"""Features multiply: seeded draws of engines and of requests give what a plain engine gives one at a time."""

import dataclasses
import json
import random
import re

import jax
import numpy as np
import pytest

from pagejax import PoolingParams, SamplingParams, StructuredOutputsParams
from pagejax.models import load_model, merge_lora, with_lora
from tests.support.adapters import with_random_lora
from tests.support.engines import drain, generate, prompt, small_llm, with_drafts
from tests.support.quantized import dequantized
from tests.support.tiny import write_tiny_checkpoint

ENGINE_CHOICES = {
    "data_parallel_size": [1, 2],
    "tensor_parallel_size": [1, 2],
    "overlap_steps": [False, True],
    "host_cache_gb": [0, 0.001],
    "fuse_weights": [False, True],
    "quantization": ["fp8", "int8", "int4", None],
}
# By seed: a window, a recurrent state, and shared KV. The other seeds get Llama.
FAMILIES = {2: "gpt_oss", 3: "qwen3_5_text", 6: "gemma4_text"}
# By seed: what drafts, and whether their number follows the clock. A recurrent state refuses drafts.
DRAFTS = {
    0: ("ngram", False),
    1: ("model", False),
    2: ("model", False),
    4: ("model", True),
    5: ("ngram", True),
    6: ("model", False),
}
# By seed: the slots that two adapters share.
MAX_LORAS = {0: 1, 1: 2, 2: 1, 3: 2, 4: 1}
# By seed: fair shares, a promise that always limits the step, and aligned prefills.
SERVICE = {5: {"scheduling_policy": "fair", "max_inter_token_ms": 0.001, "max_prefill_hold_steps": 2}}
PATTERN = "[x-z#]{3,8}!"


def shun_the_last_token(history, logits):
    return logits.at[history.token_ids[history.length - 1]].add(-3.0)


def draw_params(rng):
    choices = [
        {"temperature": 0},
        {"n": 2},
        {"top_k": 5, "top_p": 0.9},
        {"logprobs": 1, "prompt_logprobs": 0},
        {"frequency_penalty": 0.5},
        {"logit_bias": dict.fromkeys(b"xy#", 9.0)},
        {"stop": ["xx", "y#"]},
        {"stop_token_ids": [ord("#")]},
        {"bad_words": ["xy", "yy"]},
        {"logits_processors": [shun_the_last_token]},
        {"include_stop_str_in_output": True},
        rng.choice(
            [
                {"min_tokens": 3},
                {"allowed_token_ids": list(b"xyz#")},
                {"structured_outputs": StructuredOutputsParams(regex=PATTERN)},
            ]
        ),
    ]
    drawn = {name: value for each in choices if rng.random() < 0.4 for name, value in each.items()}
    return SamplingParams(seed=rng.randrange(100), max_tokens=rng.randint(4, 16), **drawn)


def content(output):
    samples = [(s.text, s.token_ids, s.finish_reason, s.stop_reason) for s in output.outputs]
    samples += [s.routed_experts.tolist() for s in output.outputs if s.routed_experts is not None]
    return samples, len(output.prompt_logprobs or ()), [len(s.logprobs or ()) for s in output.outputs]


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 7))])
def test_no_combination_changes_an_answer(folder, llm, dense, seed, tmp_path, request):
    rng = random.Random(seed)
    options = {name: rng.choice(values) if seed else values[-1] for name, values in ENGINE_CHOICES.items()}
    if family := FAMILIES.get(seed):
        folder = write_tiny_checkpoint(tmp_path, family)
        dense = load_model(folder)
    if seed in DRAFTS:
        source, adaptive = DRAFTS[seed]
        options |= with_drafts(
            adaptive=adaptive, **{"model": folder, "quantization": "int4"} if source == "model" else {}
        )
    options |= SERVICE.get(seed, {})
    if seed in MAX_LORAS:
        options |= {"enable_lora": True, "max_loras": MAX_LORAS[seed], "max_lora_rank": 4}
    experts = {"enable_return_routed_experts": family == "gpt_oss"}
    engine = small_llm(folder, num_pages=12, max_num_seqs=2, **options, **experts).engine
    base = dense.with_params(jax.device_put(jax.device_get(dequantized(engine.params))))  # on one device
    if options["quantization"] or family:
        llm = small_llm(folder, num_pages=128, params=base.params, **experts)
    request.addfinalizer(lambda: llm.update_params(base.params))
    adapted = {name: with_random_lora(dense, ord(name)) for name in "xy" if seed in MAX_LORAS}
    loras = {None: None} | {name: engine.update_lora(name, model) for name, model in adapted.items()}
    names = rng.choices(list(loras), k=40)
    requests = [(prompt(rng.randrange(3), rng.randint(2, 15)) * 2, draw_params(rng)) for _ in names]
    finished = {}
    for index, (token_ids, params) in enumerate(requests):
        lora, tenant = loras[names[index]], "abb"[index % 3] if seed in SERVICE else None
        standing = {"priority": rng.randrange(3), "tenant": tenant}
        engine.add_request(str(index), token_ids, params, lora_request=lora, **standing)
        if index % 8 == 0:
            engine.add_request(f"pooled {index}", token_ids, PoolingParams(task="embed"), lora_request=lora)
        for _ in range(rng.randrange(5)):
            finished |= {output.request_id: output for output in engine.step() if output.finished}
        if rng.random() < 0.1:
            engine.update_params(dense.params, keep_kv=rng.random() < 0.5)
        if lora and rng.random() < 0.2:
            engine.update_lora(lora, adapted[lora.lora_name], keep_kv=rng.random() < 0.5)
    finished |= drain(engine)
    assert engine.stats().num_preemptions and engine.stats().num_cached_tokens
    assert engine.stats().num_draft_tokens or seed not in DRAFTS or adaptive
    # The plain engine has no slots: it gets each adapter as part of its weights.
    merged = {name: merge_lora(with_lora(base, model)).params for name, model in adapted.items()}
    for index, (token_ids, params) in enumerate(requests):
        llm.update_params(merged.get(names[index], base.params))
        assert content(finished[str(index)]) == content(generate(llm, token_ids, params)[0]), (
            options,
            params,
        )
        if index % 8 == 0:
            pooled = finished[f"pooled {index}"].pooled
            alone = llm.embed(token_ids, use_tqdm=False)[0].outputs
            np.testing.assert_allclose(pooled.embedding, alone.embedding, rtol=0, atol=1e-4)
        for sample in finished[str(index)].outputs:
            if (
                params.structured_outputs
                and sample.finish_reason == "stop"
                and not isinstance(sample.stop_reason, str)
            ):
                assert re.match(PATTERN, sample.text)


def test_a_stop_token_waits_until_the_grammar_is_complete(llm):
    def answer(bias, **constraint):
        params = SamplingParams(temperature=0, max_tokens=9, stop_token_ids=[ord("#")], logit_bias=bias)
        params = dataclasses.replace(params, structured_outputs=StructuredOutputsParams(**constraint))
        sample = generate(llm, "a", params)[0].outputs[0]
        return sample.text, sample.finish_reason, sample.stop_reason

    eager = {ord("#"): 100, ord('"'): 50}
    assert answer(eager, json={"type": "string"}) == (json.dumps(""), "stop", ord("#"))
    assert answer(eager, regex="a#b") == ("a#b", "stop", ord("#"))  # where nothing else may come, it is text
    assert answer(eager, regex="7+") == ("7", "stop", ord("#"))
