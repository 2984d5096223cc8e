"""What a program written against a release imports, and what it has stored, still work."""

import importlib
import inspect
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
    ".pallas_kernels": "BlockSizes KVCache PagedBatch new_kv_cache paged_attention xla_backend",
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

# The members that the release's docs describe, with the parameters that a caller may give by name or place.
MEMBERS = {
    ":LLM": "__init__(model,params,mesh) generate(prompts,sampling_params,use_tqdm,priority,deadline,dp_rank,"
    "dp_relax,cache_salt) chat(messages,sampling_params,add_generation_prompt,continue_final_message,tools,"
    "tool_choice,chat_template_kwargs) get_tokenizer() params update_params(params) "
    "save(directory,overwrite) reset_prefix_cache() sleep(level) wake_up() close()",
    ":AsyncLLM": "generate(prompt,sampling_params,request_id) abort(request_id) "
    "update_params(params) close()",
    ".runtime.engine:Engine": "__init__(options,params,devices) add_request(request_id,prompt,params) step() "
    "abort_request(request_id) has_unfinished_requests() stats() warm_up(show_progress)",
    ".models:CausalLM": "__call__(token_ids,attention_mask,return_hidden_states) params with_params(params)",
    ".models:ModelSource": "shape bind(mesh,dtype,expert_parallel)",
    ".models:BoundModel": "load_params(seed) module(params)",
    ".models:": "open_model(model,load_format,weights,config) load_model(model,dtype,sharding,seed) "
    "save_checkpoint(source,params,directory,overwrite,tokenizer) register_model(architecture,factory)",
}


@pytest.mark.parametrize("path", RELEASED)
def test_released_names_import(path):
    module = importlib.import_module(f"pagejax{path}")
    assert [name for name in RELEASED[path].split() if not hasattr(module, name)] == []


@pytest.mark.parametrize("place", MEMBERS)
def test_released_members_take_their_arguments(place):
    path, name = place.split(":")
    module = importlib.import_module(f"pagejax{path}")
    for entry in MEMBERS[place].split():
        member, *released = entry.replace("(", " ").replace(",", " ").replace(")", "").split()
        value = getattr(getattr(module, name) if name else module, member)
        if "(" in entry:
            today = [each for each in inspect.signature(value).parameters.values() if each.name != "self"]
            assert [each.name for each in today if each.name in released] == released, entry
            for index, each in enumerate(today):
                if each.name in released and each.kind is each.POSITIONAL_OR_KEYWORD:
                    assert index == released.index(each.name), entry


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
