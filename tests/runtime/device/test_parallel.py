"""Ranks and shards on real devices give the one-device tokens."""

import gc
import tracemalloc

import jax
import pytest

from pagejax import SamplingParams, StructuredOutputsParams
from pagejax.models import load_model
from tests.support.engines import assert_greedy, compilations, generate, greedy, prompt, small_llm
from tests.support.tiny import write_tiny_checkpoint

pytestmark = pytest.mark.skipif(jax.device_count() < 8, reason="needs eight devices")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    variants = {"llama": {"num_key_value_heads": 2}, "qwen3_moe": {}}  # 2 KV heads on 4 shards are replicated
    folders = {
        name: write_tiny_checkpoint(tmp_path_factory.mktemp(name), name, **own)
        for name, own in variants.items()
    }
    return {name: (folder, load_model(folder)) for name, folder in folders.items()}


def check(model, data, tensor, page_size=4, **options):
    folder, dense = model
    sizes = {"page_size": page_size, "num_pages": 32 // page_size, "max_num_seqs": 2}
    llm = small_llm(folder, data_parallel_size=data, tensor_parallel_size=tensor, **sizes, **options)
    outputs = generate(llm, [prompt(index, 9 + index) for index in range(5)], greedy(14))
    assert any(output.metrics.num_preemptions for output in outputs)
    assert {output.metrics.dp_rank for output in outputs} == set(range(data))
    assert_greedy(dense, outputs, 14)


@pytest.mark.parametrize(
    ("data", "tensor"),
    [(2, 4), *(pytest.param(*s, marks=pytest.mark.slow) for s in [(2, 1), (1, 2), (2, 2)])],
)
@pytest.mark.parametrize("family", [pytest.param("llama", marks=pytest.mark.slow), "qwen3_moe"])
def test_layouts(models, family, data, tensor):
    check(models[family], data, tensor, enable_expert_parallel=family == "qwen3_moe" and data > 1)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "tensor", "expert"), [("llama", 4, False), ("qwen3_moe", 2, True)])
def test_fused_weights(models, family, tensor, expert):
    check(models[family], 2, tensor, enable_expert_parallel=expert, fuse_weights=True)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["tpu", "triton"])
def test_interpreted_pallas_kernels_on_a_mixed_layout(models, backend):
    check(models["llama"], 2, 2, page_size=16, attention_backend=backend)


@pytest.mark.slow
def test_nothing_compiles_or_grows_after_warm_up(folder):
    options = {"data_parallel_size": 2, "num_pages": 24, "host_cache_gb": 0.001, "num_speculative_tokens": 1}
    llm = small_llm(folder, max_num_seqs=2, max_num_batched_tokens=4, **options)
    with compilations() as compiled:
        llm.engine.warm_up(show_progress=False)
    assert compiled
    choices = [
        {"temperature": 0},
        {"top_k": 3, "top_p": 0.9, "min_p": 0.1, "seed": 1, "n": 2},
        {"logprobs": 5, "prompt_logprobs": 2, "stop": "ab"},
        {"presence_penalty": 1, "frequency_penalty": 1, "repetition_penalty": 1.2, "min_tokens": 2},
        {"logit_bias": {3: 100}, "stop_token_ids": [4]},
        {"structured_outputs": StructuredOutputsParams(regex="[a-z]+")},
    ]
    prompts = [prompt(length % 5, length) for length in range(1, 51)]
    params = [SamplingParams(max_tokens=6, **choices[index % 6]) for index in range(50)]
    used = []
    with compilations() as compiled:
        generate(llm, prompts, params)
        tracemalloc.start()
        for _ in range(3):
            generate(llm, prompts, params)
            gc.collect()
            used.append(tracemalloc.take_snapshot())
        tracemalloc.stop()
    assert compiled == []
    assert sum(change.size_diff for change in used[-1].compare_to(used[0], "filename")) < 200_000
