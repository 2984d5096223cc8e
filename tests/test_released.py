"""What a program written against a release imports, and what it has stored, still work."""

import importlib
import pickle
from pathlib import Path

import pytest

import pagejax
from pagejax._moved import MOVED

RELEASED = {
    "": "LLM AsyncLLM CompletionOutput InvalidRequestError Logprob RequestOutput SamplingParams "
    "StructuredOutputsParams register_model",
    ".models": "Attend BoundModel CausalLM ModelShape ModelSource Params load_model open_model "
    "register_model save_checkpoint",
    ".models.causal_lm": "Attend CausalLM Params",
    ".models.checkpoint": "save_checkpoint",
    ".models.config": "ModelShape",
    ".models.registry": "register_model",
    ".models.source": "BoundModel ModelSource load_model open_model",
    ".pallas_kernels": "BlockSizes KVCache PagedBatch new_kv_cache paged_attention",
    ".pallas_kernels.attention": "paged_attention",
    ".pallas_kernels.backends": "BACKENDS Backend",
    ".pallas_kernels.batch": "PagedBatch",
    ".pallas_kernels.cache": "KVCache new_kv_cache",
    ".pallas_kernels.options": "BlockSizes",
    ".pallas_kernels.selfcheck": "check_backend",
    ".pallas_kernels.xla_backend": "CPU_COMPILER_OPTIONS",
    ".runtime.async_llm": "AsyncLLM EngineStoppedError QueueFullError",
    ".runtime.cli.main": "main",
    ".runtime.engine": "Engine",
    ".runtime.errors": "InvalidRequestError",
    ".runtime.llm": "LLM",
    ".runtime.options": "EngineOptions",
    ".runtime.outputs": "CompletionOutput EngineStats Logprob RequestMetrics RequestOutput ToolCall",
    ".runtime.sampling_params": "SamplingParams StructuredOutputsParams",
    ".runtime.tokenizer": "Tokenizer",
    ".scheduler": "Event RankStats Request Router ScheduledItem Scheduler SchedulerConfig "
    "SchedulerStats StepPlan",
    ".scheduler.simulator": "StepCost simulate",
    ".scheduler.workload": "Arrival synthetic_workload",
}


@pytest.mark.parametrize("path", RELEASED)
def test_released_names_import(path):
    module = importlib.import_module(f"pagejax{path}")
    assert [name for name in RELEASED[path].split() if not hasattr(module, name)] == []


@pytest.mark.parametrize("old", MOVED)
def test_an_old_path_gives_the_same_module(old):
    module = importlib.import_module(old)
    assert module is importlib.import_module(MOVED[old])
    assert module.__name__ == module.__spec__.name == MOVED[old]


def test_what_the_first_release_pickled_opens():
    output, params, error = pickle.loads((Path(__file__).parent / "fixtures/release_1.pickle").read_bytes())
    (sample,) = output.outputs
    assert (type(output), output.metrics.arrival_time) == (pagejax.RequestOutput, 1.0)
    assert (sample.logprobs, sample.tool_calls[0].name) == ([{3: pagejax.Logprob(-0.5, 1, "x")}], "f")
    constraint = pagejax.StructuredOutputsParams(regex="a+")
    assert params == pagejax.SamplingParams(top_k=3, structured_outputs=constraint)
    assert (type(error), error.field) == (pagejax.InvalidRequestError, "top_k")
