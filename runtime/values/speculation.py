"""What `speculative_config` says."""

import logging
import os
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from pagejax.errors import check_bool, check_int

_logger = logging.getLogger(__name__)

_NGRAM = ("ngram", "[ngram]")
_OF_NGRAM = ("prompt_lookup_min", "prompt_lookup_max")
_OF_MODEL = ("quantization", "revision")


class SpeculativeConfig(NamedTuple):
    num_speculative_tokens: int = 0  # the most for one request in one step
    adaptive: bool = True  # False drafts that many, whatever it costs
    model: str | None = None  # None looks up n-grams
    quantization: str | None = None
    revision: str | None = None

    @classmethod
    def parse(cls, config: Mapping[str, Any], num_speculative_tokens: int) -> Self:
        """The count may come from the option of that name instead."""
        if not config:
            return cls(num_speculative_tokens)
        rest = {key: value for key, value in config.items() if value is not None}
        method, model = rest.pop("method", None), _text(rest, "model")
        is_ngram = model in _NGRAM if model else method in _NGRAM
        if not (is_ngram or model) or method not in (None, *(_NGRAM if is_ngram else ["draft_model"])):
            raise ValueError(
                'speculative_config takes only "method": "ngram", or a draft "model" with no method or '
                f'"draft_model". It has method {method!r:.200} and model {model!r:.200}.'
            )
        known = ("num_speculative_tokens", "adaptive", *(_OF_NGRAM if is_ngram else _OF_MODEL))
        if unknown := sorted(map(str, rest.keys() - set(known))):
            raise ValueError(
                f"speculative_config takes no {', '.join(unknown):.200} with "
                f"{'n-grams' if is_ngram else 'a draft model'}, only {', '.join(known)}."
            )
        for key in rest.keys() & set(_OF_NGRAM):
            _logger.info("%s changes nothing: matches of 2 to 6 tokens are tried, as they pay.", key)
        if "num_speculative_tokens" not in rest and not num_speculative_tokens:
            raise ValueError("speculative_config needs num_speculative_tokens: the most drafts in a step.")
        count = rest.get("num_speculative_tokens", num_speculative_tokens)
        count = check_int("num_speculative_tokens", count, 1)
        if num_speculative_tokens not in (0, count):
            raise ValueError("num_speculative_tokens differs from that of speculative_config. Give one.")
        adaptive = check_bool("speculative_config's adaptive", rest.get("adaptive", True))
        return cls(count, adaptive, None if is_ngram else model, *(_text(rest, key) for key in _OF_MODEL))


def _text(config: dict[str, Any], key: str) -> str | None:
    """Takes it out."""
    value = config.pop(key, None)
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if value is not None and not (isinstance(value, str) and value):
        raise ValueError(
            f"speculative_config's {key} must be a string with something in it, got {value!r:.200}."
        )
    return value
