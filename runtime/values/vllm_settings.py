"""vLLM's options that are not ours: those that ask for what pagejax does anyway, and those that it refuses.

docs/vllm.md is this file as a table.
"""

import fnmatch
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

_logger = logging.getLogger(__name__)


class Already(NamedTuple):
    """It is accepted with a log line, and with a value that is not `allowed` it is refused."""

    kind: type
    reason: str
    allowed: tuple[Any, ...] | None = None


_COMPILED = "XLA compiles every step, and there is nothing to choose"
_HEADS = "a model does all that its heads allow"
_ON = (True,)

ENGINE_ALREADY = {
    "trust_remote_code": Already(bool, "no code of a model is ever run, and the built-in families need none"),
    "enforce_eager": Already(bool, _COMPILED),
    "optimization_level": Already(int, _COMPILED),
    "max_cudagraph_capture_size": Already(int, _COMPILED),
    "max_seq_len_to_capture": Already(int, _COMPILED),
    "disable_custom_all_reduce": Already(bool, "XLA's own collectives are used"),
    "distributed_executor_backend": Already(str, "one process drives a host's devices", ("mp", "uni")),
    "enable_chunked_prefill": Already(bool, "prefills are always cut to max_num_batched_tokens", _ON),
    "enable_sleep_mode": Already(bool, "LLM.sleep always works"),
    "swap_space": Already(float, "a preempted request computes its KV again, unless host_cache_gb holds it"),
    "tokenizer_mode": Already(str, "transformers reads the tokenizer's files", ("auto", "hf", "mistral")),
    "config_format": Already(str, "config.json is read", ("auto", "hf")),
    "model_impl": Already(str, "pagejax runs its own implementation", ("auto", "vllm")),
    "runner": Already(str, _HEADS, ("auto", "generate", "pooling")),
    "task": Already(str, _HEADS, ("auto", "generate", "embed", "classify")),
    "convert": Already(str, _HEADS, ("auto", "none", "embed")),
    "language_model_only": Already(bool, "only the text model is loaded", _ON),
    "pipeline_parallel_size": Already(int, "layers are not split; use tensor_parallel_size", (1,)),
    "cpu_offload_gb": Already(float, "weights stay on the device; quantization makes them smaller", (0,)),
    "fully_sharded_loras": Already(bool, "an adapter's factors are sharded as their layer is"),
    "specialize_active_lora": Already(bool, _COMPILED),
    "disable_log_stats": Already(bool, "only the server logs its load"),
}
SERVER_ALREADY = {
    "enable_auto_tool_choice": Already(bool, 'tool_choice "auto" always works', _ON),
    "enable_prompt_tokens_details": Already(bool, "usage always has them", _ON),
    "enable_request_id_headers": Already(bool, "every answer has X-Request-Id", _ON),
    "enable_server_load_tracking": Already(bool, "/load is always there", _ON),
    "enable_tokenizer_info_endpoint": Already(bool, "/tokenizer_info is always there", _ON),
    "enable_prompt_token_ids": Already(bool, "a prompt can always be token ids", _ON),
    "disable_fastapi_docs": Already(bool, "there are no such pages", _ON),
    "disable_log_requests": Already(bool, "prompts are never logged", _ON),
    "enable_log_requests": Already(bool, "prompts are never logged", (False,)),
    "max_log_len": Already(int, "prompts are never logged"),
    "response_role": Already(str, "the assistant answers", ("assistant",)),
}

# What to use instead, and the patterns of the names. The first that fits counts.
REFUSED = {
    "Set $HF_TOKEN.": "hf_token",
    "Give tokenizer a folder with that revision.": "tokenizer_revision",
    "Use host_cache_gb.": "kv_offloading_*",
    "Use num_pages or gpu_memory_utilization.": "kv_cache_memory_bytes enable_extensible_kv_cache",
    "Use max_waiting_requests or max_request_bytes.": "max_num_queued_* h11_*",
    "Set $VLLM_MAX_TOKENIZE_TOKENS.": "max_tokenize_tokens",
    "Use speculative_config.": "spec_*",
    "Use quantization, or a quantised checkpoint.": "*_quantization quantization_config *offload_*",
    "Use coordinator_address, num_processes and process_id.": """
        master_* nnodes node_rank headless* data_parallel_* dp_* *distributed_timeout_seconds ray_*""",
    "Choose devices with $CUDA_VISIBLE_DEVICES, and bind them with numactl.": "device_ids numa_*",
    "Use tensor_parallel_size, data_parallel_size and enable_expert_parallel.": """
        *_context_parallel_size dcp* cp_* pcp pp_* *dbo* ubatch_size *eplb* *elastic_ep* all2all_*
        enable_hc_sp expert_placement_strategy enable_ep_* *nccl* enable_batch_sharded_sampling
        enable_shm_*""",
    "Use max_prefill_hold_steps.": "*prefill_hold* prefill_schedule_*",
    "See the scheduler's options, and trace_file for its reasons.": """
        scheduler_* max_num_* long_prefill_* watermark cache_aware_*
        async_scheduling_depth stream_interval performance_mode""",
    "pagejax chooses each layer's cache itself.": """
        *mamba* *replayssm* prefix_* kv_sharing_* kv_cache_dtype_skip_layers swa_* disable_sliding_window
        disable_hybrid_*""",
    "Use attention_backend. XLA chooses the other kernels.": """
        *cudagraph* compilation_config *_backend kernel_config attention_config monokernel ir_op_* jit_*
        *flashinfer* use_fp64_gumbel""",
    "pagejax takes text only.": """
        mm_* *_mm_* *media* video_* encoder_* enable_prompt_embeds enable_flash_late_*""",
    "An adapter changes only the text model's dense projections. Merge others into the weights.": "*lora*",
    "The last token is pooled, and each request sets use_activation and dimensions.": "pooler_config",
    "No outside code is loaded. From Python, use register_model.": """
        *plugin* code_revision *_cls model_class_overrides middleware tool_server""",
    "From Python, give SamplingParams its logits_processors.": "logits_processors",
    "Use chat_template and default_chat_template_kwargs.": "trust_request_* reasoning_* *thinking_effort",
    "Each request chooses that in its own fields.": """
        tool_strict_level exclude_tools_* enable_force_include_usage return_tokens_as_token_ids
        structured_outputs_config guided_* masked_token_ids""",
    "Use /metrics, the log and trace_file.": """
        *metrics* *_metrics_* otlp_* collect_* *_buckets log* *_logging* enable_log_* *_tracing
        profiler_config uvicorn_log_level fingerprint_* enable_offline_docs""",
    "Put a reverse proxy in front for that.": "uds enable_ssl_refresh ssl_ciphers sse_*",
    "pagejax reads safetensors and Orbax, straight to the devices.": """
        *safetensors* model_loader_* ignore_patterns use_tqdm_on_load pt_load_* release_weight_*
        max_parallel_loading_workers""",
    "pagejax has no such feature.": """
        *kv_loads* kv_*_config ec_* grpc* cohere_* sleep_* *fault_tolerance* watchdog_config watermark_config
        engram_config additional_config aux_output_config model_share_config weight_transfer_config
        return_sampling_mask enable_trace_replay enable_cumem_* checkpoint_prepare_*
        renderer_* tokens_only enable_scale_out fail_on_environ_validation diffusion_config""",
}


def accept(name: str, value: Any, settings: Mapping[str, Already]) -> None:
    """Logs why the setting changes nothing, or raises a ValueError if it would have to."""
    _, reason, allowed = settings[name]
    if allowed is not None and value not in allowed:
        raise ValueError(f"{name} can only be {' or '.join(map(str, allowed))}, got {value!r}: {reason}.")
    _logger.info("%s changes nothing: %s.", name, reason)


def advice(name: str) -> str | None:
    """For an option of vLLM that is refused."""
    for text, patterns in REFUSED.items():
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns.split()):
            return text
    return None
