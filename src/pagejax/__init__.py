"""pagejax: an LLM inference runtime for JAX.

    from pagejax import LLM, SamplingParams

    llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
    print(llm.generate("Hello", SamplingParams(max_tokens=32))[0].outputs[0].text)

Names load on first use, so that `pagejax.scheduler` works without importing JAX. Nothing slow is imported
here, not even `typing`: the binary handles Ctrl-C only afterwards.
"""

import importlib
import sys

from pagejax._moved import MovedModules

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from pagejax.errors import InvalidRequestError
    from pagejax.models import register_model
    from pagejax.runtime.async_llm import AsyncLLM
    from pagejax.runtime.llm import LLM
    from pagejax.runtime.values.engine_args import EngineArgs
    from pagejax.runtime.values.lora_request import LoRARequest
    from pagejax.runtime.values.outputs import CompletionOutput, Logprob, PoolingRequestOutput, RequestOutput
    from pagejax.runtime.values.pooling import PoolingParams
    from pagejax.runtime.values.sampling_params import (
        RequestOutputKind,
        SamplingParams,
        StructuredOutputsParams,
    )

__version__ = "0.1.0"

sys.meta_path.append(MovedModules())

__all__ = [
    "LLM",
    "AsyncLLM",
    "CompletionOutput",
    "EngineArgs",
    "InvalidRequestError",
    "LoRARequest",
    "Logprob",
    "PoolingParams",
    "PoolingRequestOutput",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
    "register_model",
]

_MODULES = {
    "AsyncLLM": "runtime.async_llm",
    "CompletionOutput": "runtime.values.outputs",
    "EngineArgs": "runtime.values.engine_args",
    "InvalidRequestError": "errors",
    "LLM": "runtime.llm",
    "LoRARequest": "runtime.values.lora_request",
    "Logprob": "runtime.values.outputs",
    "PoolingParams": "runtime.values.pooling",
    "PoolingRequestOutput": "runtime.values.outputs",
    "RequestOutput": "runtime.values.outputs",
    "RequestOutputKind": "runtime.values.sampling_params",
    "SamplingParams": "runtime.values.sampling_params",
    "StructuredOutputsParams": "runtime.values.sampling_params",
    "register_model": "models",
}


def __getattr__(name: str) -> "Any":
    if name not in _MODULES:
        raise AttributeError(f"module 'pagejax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"pagejax.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
