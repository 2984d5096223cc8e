"""The environment variables that guard a server: ours, and those that a deployment of vLLM brings along."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from pagejax.runtime.server.options import API_KEY_VARIABLE, ServerOptions

_logger = logging.getLogger(__name__)

API_KEY_VARIABLES = (API_KEY_VARIABLE, "VLLM_API_KEY")  # the first that is set counts
_LIMITS = {
    "VLLM_HTTP_MAX_REQUEST_BODY_SIZE": "max_request_bytes",
    "VLLM_MAX_N_SEQUENCES": "max_n",
    "VLLM_MAX_COMPLETION_PROMPTS": "max_prompts",
    "VLLM_MAX_STOP_STRINGS": "max_stop_strings",
    "VLLM_MAX_STOP_TOKEN_IDS": "max_stop_token_ids",
    "VLLM_MAX_TOKENIZE_TOKENS": "max_tokenize_tokens",
}
_OFF_AT_ZERO = ("max_request_bytes", "max_tokenize_tokens")


def guarded(options: ServerOptions, environ: Mapping[str, str], *, is_multi_process: bool) -> ServerOptions:
    """`options` under the environment's guards. One that cannot be honoured raises a ValueError."""
    if is_multi_process and environ.get("VLLM_HOST_IP"):
        raise ValueError(
            "$VLLM_HOST_IP is set, but pagejax cannot keep the traffic between its processes to one address. "
            "Isolate their network, and unset it."
        )
    changes: dict[str, Any] = {"api_keys": api_keys(options.api_keys, environ)}
    for variable, name in _LIMITS.items():
        limit = _number(variable, environ)
        if limit is not None and (limit > 0 or name not in _OFF_AT_ZERO):
            changes[name] = min(getattr(options, name) or limit, limit)
    if _number("VLLM_SERVER_DEV_MODE", environ) == 0:
        changes["allow_cache_reset"] = False
    return dataclasses.replace(options, **changes)


def api_keys(flags: Sequence[str], environ: Mapping[str, str]) -> tuple[str, ...]:
    given: Sequence[str | None] = flags or [None]
    keys = (api_key(flag, {} if index else environ) for index, flag in enumerate(given))
    return tuple(filter(None, keys))


def api_key(flag: str | None, environ: Mapping[str, str]) -> str | None:
    """The key of `--api_key`, or else of the first of `API_KEY_VARIABLES` that is set."""
    sources = {"--api_key": flag} | {f"${name}": environ.get(name) for name in API_KEY_VARIABLES}
    # A secret's file often ends in a newline, which no header can carry.
    keys = {source: key.strip() for source, key in sources.items() if key is not None}
    if not keys:
        return None
    source, key = next(iter(keys.items()))
    if not key:
        raise ValueError(f"The API key in {source} is empty. Give one, or leave out {source}.")
    if not key.isprintable():
        raise ValueError(f"The API key in {source} holds a line break or another unprintable character.")
    if others := [other for other in keys if keys[other] not in ("", key)]:
        _logger.warning("The API key is that of %s, and not that of %s.", source, " or ".join(others))
    return key


def _number(variable: str, environ: Mapping[str, str]) -> int | None:
    text = environ.get(variable, "").strip()
    try:
        return int(text) if text else None
    except ValueError:
        raise ValueError(f"${variable} must be a whole number, got {text!r:.40}.") from None
