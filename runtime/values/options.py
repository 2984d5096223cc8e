"""The engine's options, declared once for `LLM(...)` and for the binary's flags. Imports no JAX."""

import dataclasses
import functools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import Any, ClassVar, TypeVar

from pagejax.errors import check_bool, check_float, check_int
from pagejax.runtime.values import vllm_settings
from pagejax.runtime.values.speculation import SpeculativeConfig
from pagejax.scheduler.checks import check_tenant_weights
from pagejax.scheduler.config import POLICIES, POLICY_OPTIONS

T = TypeVar("T")

_SPELLINGS = {  # vLLM's, by option
    "dtype": {"half": "float16", "float": "float32"},
    "kv_cache_dtype": {"fp8_e4m3": "fp8"},
    "load_format": {"safetensors": "auto", "hf": "auto"},
}
TOKEN_COUNTS = ("max_model_len", "max_num_batched_tokens")  # they may be written as 8k, or auto


def _option(
    default: T,
    kind: type,
    help_text: str,
    *,
    choices: tuple[str, ...] = (),
    low: float = 1,
    alias: str = "",
) -> T:
    """`low` is the least value of a number, and `alias` vLLM's name where it differs."""
    metadata = {"kind": kind, "help": help_text, "choices": choices, "low": low, "aliases": alias.split()}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """None means that the engine chooses; docs/options.md says how."""

    may_share_weights: ClassVar[bool] = True  # with a trainer; no flag of the binary does

    model: str = _option("", str, "A hub id, or a Hugging Face or Orbax folder, also under gs://.")
    hf_config_path: str | None = _option(
        None, str, "A hub id or folder with config.json and the tokenizer, if the model has only weights."
    )
    hf_overrides: Mapping[str, Any] | None = _option(None, dict, "JSON: fields that replace config.json's.")
    revision: str | None = _option(None, str, "The branch, tag or commit of a model on the hub.")
    download_dir: str | None = _option(None, str, "Where models are kept. Default: the hub's cache.")
    tokenizer: str | None = _option(None, str, "A hub id or folder with the tokenizer, if not the model's.")
    skip_tokenizer_init: bool = _option(False, bool, "Load no tokenizer: token ids in, token ids out.")
    load_format: str = _option("auto", str, "dummy gives random weights.", choices=("auto", "dummy"))
    seed: int = _option(0, int, "Seeds the requests that bring no seed, and dummy weights.", low=0)
    dtype: str = _option(
        "auto",
        str,
        "Of weights and activations. auto is float32 on a CPU, else the checkpoint's.",
        choices=("auto", "float32", "bfloat16", "float16"),
    )
    quantization: str | None = _option(
        None, str, "fp8, int8 or int4 quantises the weights as they load. A quantised checkpoint needs none."
    )
    logprobs_mode: str = _option(
        "raw_logprobs",
        str,
        "The model's own logprobs, or those after penalties, temperature and filters.",
        choices=("raw_logprobs", "processed_logprobs"),
    )
    max_logprobs: int = _option(20, int, "The most alternatives for a token. -1 is all tokens.", low=-1)
    enable_return_routed_experts: bool = _option(
        False, bool, "Give each sample the experts that its tokens went to, for a trainer to replay."
    )
    reasoning_parser: str | None = _option(
        None, str, "Splits a chat's thought from its text. auto reads the format from the chat template."
    )
    fuse_weights: bool | None = _option(
        None, bool, "Multiply by Q, K and V, and by gate and up, at once. Default: in the binary on a GPU."
    )

    max_model_len: int | None = _option(
        None, int, "Longest prompt plus output, as in 8000, 8k or 8K. Default, and auto: the most that fits."
    )
    num_pages: int | None = _option(
        None, int, "KV pages per rank. Default: what memory allows.", alias="num_gpu_blocks_override"
    )
    gpu_memory_utilization: float = _option(
        0.9,
        float,
        "The share of the memory that JAX may use which the engine fills.",
        low=0.01,
        alias="device_memory_utilization",
    )
    page_size: int | None = _option(None, int, "Tokens per KV page. Default: 16.", alias="block_size")
    kv_cache_dtype: str = _option("auto", str, "auto is the same as dtype.", choices=("auto", "int8", "fp8"))
    enable_prefix_caching: bool = _option(True, bool, "Reuse the KV pages of prompts that start alike.")
    host_cache_gb: float = _option(0.0, float, "Host memory for pages evicted from the prefix cache.", low=0)
    num_state_snapshots: int | None = _option(
        None, int, "Hybrid models: recurrent states that the prefix cache keeps per rank. Default: by memory."
    )

    max_num_seqs: int | None = _option(None, int, "Running sequences per rank. Default: by device.")
    max_num_batched_tokens: int | None = _option(None, int, "Tokens per step and rank. Default: by device.")
    scheduling_policy: str | Callable[..., Any] = _option(
        "priority", str, "The order of requests.", choices=POLICIES
    )
    aging_seconds: float | None = _option(
        None, float, "Policy aging: the wait worth one priority level.", low=0
    )
    default_deadline_seconds: float | None = _option(
        None, float, "Policy deadline: for requests that bring none.", low=0
    )
    tenant_weights: Mapping[str, float] | None = _option(
        None, dict, "Policy fair, JSON: weights by tenant, 1 if not named. A server's are key-1, key-2, ..."
    )
    headroom_pages: int = _option(2, int, "Free pages that a newcomer leaves each running request.", low=0)
    max_background_prefill_tokens: int | None = _option(
        None, int, "Prefill tokens per step and rank while a more urgent request decodes, or for a backlog."
    )
    max_inter_token_ms: float | None = _option(
        None, float, "Keep steps this short while a request decodes, by cutting prefills to fit.", low=0.001
    )
    max_prefill_hold_steps: int = _option(
        0, int, "Hold new requests up to this many steps, so that ranks prefill together.", low=0
    )
    overlap_steps: bool = _option(
        True, bool, "Plan and dispatch the next step while one runs.", alias="async_scheduling"
    )
    num_speculative_tokens: int = _option(0, int, "The most drafts per request and step. 0 is off.", low=0)
    speculative_config: Mapping[str, Any] | None = _option(
        None, dict, 'JSON: {"model": M, "num_speculative_tokens": N} drafts with M, and not by n-gram lookup.'
    )
    trace_file: str | None = _option(None, str, "Write the steps and the scheduler's reasons for Perfetto.")

    enable_lora: bool = _option(False, bool, "Keep slots for LoRA adapters, which requests then choose.")
    max_loras: int = _option(1, int, "Different adapters that run at once on each rank.")
    max_lora_rank: int = _option(16, int, "The largest rank of an adapter.")
    lora_dtype: str = _option(
        "auto", str, "Of the adapters' factors. auto is the same as dtype.", choices=("auto", "bfloat16")
    )
    max_cpu_loras: int | None = _option(
        None, int, "Adapters from files that stay in host memory. Default: max_loras, and those added ahead."
    )
    lora_target_modules: Sequence[str] | None = _option(
        None, list, "The only layers that get adapter slots, such as q_proj v_proj. Default: all."
    )

    data_parallel_size: int = _option(1, int, "Ranks, each with its own requests and KV cache.")
    tensor_parallel_size: int = _option(1, int, "Devices that share each rank's weights and KV heads.")
    enable_expert_parallel: bool = _option(False, bool, "Shard a mixture's experts over all devices.")
    attention_backend: str = _option(
        "auto", str, "auto picks by device.", choices=("auto", "tpu", "mosaic", "triton", "xla")
    )
    interpret: bool | None = _option(None, bool, "Interpret the Pallas kernels. Default: only on a CPU.")

    coordinator_address: str | None = _option(None, str, "Several hosts: the host:port of process 0.")
    num_processes: int | None = _option(None, int, "Several hosts: how many processes there are.")
    process_id: int | None = _option(None, int, "Several hosts: the index of this process.", low=0)

    def __post_init__(self) -> None:
        if self.tenant_weights is not None:  # first, since the usual message would show the value
            check_tenant_weights(self.tenant_weights)
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is not None or field.default is not None:
                object.__setattr__(self, field.name, _checked(field, value))
        if not self.model:
            raise ValueError("model is required: a hub id, a Hugging Face folder or an Orbax folder.")
        speculation = self.speculation
        object.__setattr__(self, "num_speculative_tokens", speculation.num_speculative_tokens)
        if speculation.model and self.max_inter_token_ms:
            raise ValueError(
                "max_inter_token_ms does not work with a draft model, whose time the promise does not count. "
                "Leave one out, or draft with n-grams."
            )
        check_float("gpu_memory_utilization", self.gpu_memory_utilization, high=1)
        if self.reasoning_parser and self.skip_tokenizer_init:
            raise ValueError("reasoning_parser reads text, so it cannot go with skip_tokenizer_init.")
        for name, policy in POLICY_OPTIONS.items():
            if getattr(self, name) is not None and self.scheduling_policy != policy:
                raise ValueError(f"{name} has no effect unless scheduling_policy is {policy}.")
        if self.max_prefill_hold_steps and self.data_parallel_size == 1:
            raise ValueError("max_prefill_hold_steps aligns ranks, so it needs a data_parallel_size above 1.")
        if self.max_background_prefill_tokens and self.scheduling_policy == "fcfs":
            raise ValueError("max_background_prefill_tokens has no effect under fcfs: nothing is background.")
        if self.host_cache_gb and not self.enable_prefix_caching:
            raise ValueError("host_cache_gb extends the prefix cache, so it needs enable_prefix_caching.")
        if self.num_state_snapshots and not self.enable_prefix_caching:
            raise ValueError(
                "num_state_snapshots is part of the prefix cache: it needs enable_prefix_caching."
            )
        if self.num_state_snapshots and self.num_state_snapshots < (self.max_num_seqs or 0):
            raise ValueError(
                "num_state_snapshots must be at least max_num_seqs: each sequence keeps its latest."
            )
        for name in ("max_loras", "max_lora_rank", "lora_dtype", "max_cpu_loras", "lora_target_modules"):
            if not self.enable_lora and getattr(self, name) != getattr(EngineOptions, name):
                raise ValueError(f"{name} has no effect without enable_lora.")
        if self.max_cpu_loras and self.max_cpu_loras < self.max_loras:
            raise ValueError(
                "max_cpu_loras must be at least max_loras: an adapter in a slot has a copy there."
            )
        if self.tokenizer and self.skip_tokenizer_init:
            raise ValueError("Give tokenizer or skip_tokenizer_init, not both.")
        if self.num_pages and self.gpu_memory_utilization != EngineOptions.gpu_memory_utilization:
            raise ValueError("Give num_pages or gpu_memory_utilization, not both: each sizes the KV cache.")

    @functools.cached_property
    def speculation(self) -> SpeculativeConfig:
        return SpeculativeConfig.parse(self.speculative_config or {}, self.num_speculative_tokens)

    @property
    def is_multi_process(self) -> bool:
        return self.coordinator_address is not None or (self.num_processes or 1) > 1 or bool(self.process_id)

    @classmethod
    def from_keywords(cls, **keywords: Any) -> "EngineOptions":
        """Like the constructor, but also takes vLLM's names. For those, None is the same as leaving out."""
        fields = dataclasses.fields(cls)
        for field in fields:
            for alias in field.metadata["aliases"]:
                if (value := keywords.pop(alias, None)) is not None:
                    if keywords.get(field.name, field.default) != field.default:
                        raise ValueError(f"{alias} is another name for {field.name}: give only one.")
                    keywords[field.name] = value
        for name in vllm_settings.ENGINE_ALREADY:
            if (value := keywords.pop(name, None)) is not None:
                vllm_settings.accept(name, value, vllm_settings.ENGINE_ALREADY)
        if unknown := sorted(keywords.keys() - {field.name for field in fields}):
            if advice := vllm_settings.advice(unknown[0]):
                raise TypeError(f"pagejax lacks vLLM's option {unknown[0]}. {advice}")
            known = ", ".join(field.name for field in fields)
            raise TypeError(f"Unknown engine option {', '.join(unknown)}. The options are: {known}.")
        return cls(**keywords)


def _checked(field: "dataclasses.Field[Any]", value: Any) -> Any:
    name, kind, choices = field.name, field.metadata["kind"], field.metadata["choices"]
    if kind is bool:
        return check_bool(name, value)
    if kind is dict:
        if not isinstance(value, Mapping):
            raise ValueError(f"{name} must be a dict, got {value!r:.200}.")
        return dict(value)
    if kind is list:
        if not (isinstance(value, list | tuple) and value and all(isinstance(each, str) for each in value)):
            raise ValueError(f"{name} must be a list of one or more strings, got {value!r:.200}.")
        return tuple(value)
    if name in TOKEN_COUNTS and (value := _length(value)) is None:
        return None
    if kind is not str:
        return (check_int if kind is int else check_float)(name, value, field.metadata["low"])
    if name == "scheduling_policy" and callable(value):
        return value
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif name.endswith("dtype"):
        value = getattr(value, "__name__", str(value))  # jnp.bfloat16 and np.dtype("float32") too
    if isinstance(value, str):
        value = _SPELLINGS.get(name, {}).get(value, value)
    if not isinstance(value, str) or (choices and value not in choices):
        raise ValueError(
            f"{name} must be {'one of ' + ', '.join(choices) if choices else 'a string'}, got {value!r}."
        )
    return value


def _length(value: Any) -> Any:
    """As in vLLM, k is 1,000 and K 1,024. None stands for auto."""
    if value in ("auto", "-1", -1):
        return None
    if not isinstance(value, str) or not (match := re.fullmatch(r"(\d{1,12}(?:\.\d{1,6})?)([kKmM]?)", value)):
        return value
    count = Decimal(match[1]) * {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}[match[2]]
    return int(count) if count == int(count) else value
