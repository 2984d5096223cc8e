"""The server's own options. Imports neither JAX nor FastAPI, so that `--help` is quick."""

import dataclasses

API_KEY_VARIABLE = "PAGEJAX_API_KEY"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServerOptions:
    model_names: tuple[str, ...]  # requests may use any; answers carry the first
    api_key: str | None = dataclasses.field(default=None, repr=False)
    allow_cache_reset: bool = True
    max_waiting_requests: int = 4096
    max_request_bytes: int = 4 * 2**20
    max_n: int = 128
    max_prompts: int = 1024
    max_stop_strings: int = 32
    max_stop_token_ids: int = 1024
    max_tokenize_tokens: int | None = None  # of /tokenize and /detokenize
    generation_config: str = "auto"  # "vllm" applies none of the sampling defaults in the model's file
    tool_call_parser: str = "auto"
    log_interval_seconds: float = 5.0
    shutdown_timeout_seconds: float = 30.0
