"""The server's own options. Imports neither JAX nor FastAPI, so that `--help` is quick."""

import dataclasses
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from pagejax.runtime.text.chat_settings import ChatSettings
from pagejax.runtime.values.facts import EngineFacts
from pagejax.runtime.values.generation_defaults import defaults_from_generation_config
from pagejax.runtime.values.lora_request import LoRARequest

API_KEY_VARIABLE = "PAGEJAX_API_KEY"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServerOptions:
    model_names: tuple[str, ...]  # requests may use any; answers carry the first
    lora_modules: Sequence[LoRARequest] = ()  # each is a model too
    chat: ChatSettings = dataclasses.field(default_factory=ChatSettings)
    generation_config: Mapping[str, Any] | None = None  # in place of the model's own file
    override_generation_config: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    api_keys: Sequence[str] = dataclasses.field(default=(), repr=False)
    tenant_salt: bytes = dataclasses.field(default_factory=secrets.token_bytes, repr=False, compare=False)
    ssl_keyfile: str | None = None
    ssl_certfile: str | None = None
    ssl_ca_certs: str | None = None
    ssl_cert_reqs: int = 0
    allowed_origins: Sequence[str] = ()
    allowed_methods: Sequence[str] = ("*",)
    allowed_headers: Sequence[str] = ("*",)
    allow_credentials: bool = False
    root_path: str = ""
    allow_cache_reset: bool = True

    api_server_count: int = 1
    min_priority: int | None = None
    max_waiting_requests: int = 4096
    max_request_bytes: int = 4 * 2**20
    max_stored_response_bytes: int = 256 * 2**20
    max_n: int = 128
    max_prompts: int = 1024
    max_stop_strings: int = 32
    max_stop_token_ids: int = 1024
    max_tokenize_tokens: int | None = None  # of /tokenize and /detokenize

    metrics_prefix: str = "pagejax"
    access_log: bool = True
    unlogged_routes: Sequence[str] = ("/health", "/metrics", "/load")
    log_interval_seconds: float = 5.0
    shutdown_timeout_seconds: float = 30.0


def sampling_defaults(facts: EngineFacts, options: ServerOptions) -> dict[str, Any]:
    """Raises a ValueError for a field of generation_config.json that is bad or cannot be applied."""
    config = facts.generation_config if options.generation_config is None else options.generation_config
    overrides = options.override_generation_config
    if overrides.get("temperature"):  # which the file's do_sample would undo
        overrides = {"do_sample": True, **overrides}
    try:
        return defaults_from_generation_config({**config, **overrides}, facts.max_model_len, facts.vocab_size)
    except ValueError as error:
        raise ValueError(
            f"{error} Change the field, or serve with --generation_config=vllm, which applies no sampling "
            "defaults. (A model that has no such file gives these fields in config.json.)"
        ) from None
