"""How a request's tokens are chosen, and when it ends."""

import dataclasses
import enum
import hashlib
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from pagejax.errors import InvalidRequestError, check_bool, check_float, check_int, check_text, refuse

MAX_LOGPROB_TOKEN_IDS = 128
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_LENGTH = 256  # in characters or token ids
MAX_BAD_WORD_TOKENS = 4096  # of all spellings of all words
FEW_LOGPROBS = 20  # a step finds only so many alternatives, unless a request in it wants more

LogitsProcessor = Callable[[Any, Any], Any]
"""(history, logits) -> logits for one sequence, in JAX: see docs/generating.md."""


class RequestOutputKind(enum.Enum):
    """What `AsyncLLM.generate` yields."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


@dataclasses.dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """A constraint on the generated text. Give exactly one field, apart from `strict`.

    StructuredOutputsParams(choice=["yes", "no"])
    """

    json: str | Mapping[str, Any] | None = None  # a JSON Schema
    json_object: bool = False
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # Lark, in llguidance's dialect, or GBNF
    strict: bool = False  # refuse a schema with a keyword that cannot be enforced, instead of relaxing it

    def __post_init__(self) -> None:
        check_bool("strict", self.strict)
        kinds = {name: value for name, value in vars(self).items() if name != "strict"}
        given = [name for name, value in kinds.items() if value is not None and value is not False]
        if len(given) != 1:
            raise InvalidRequestError(
                f"structured_outputs takes exactly one of {', '.join(kinds)}; got {given or 'none'}.",
                "structured_outputs",
            )


@dataclasses.dataclass(kw_only=True, unsafe_hash=True)
class SamplingParams:
    """The sampling options of a request, with vLLM's names and meanings.

        SamplingParams(temperature=0.8, top_p=0.95, max_tokens=64, seed=1)

    Logits are changed in this order: `logits_processors`, `bad_words`, `allowed_token_ids`, `logit_bias`, the
    penalties, `min_tokens`, `structured_outputs`, `temperature`, `min_p`, `top_k`, `top_p`. Tokens that tie
    at the edge of a filter are all kept.

    A field can be assigned to. A request takes a copy, which later changes do not reach.
    """

    n: int = 1
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 and -1 keep all tokens
    min_p: float = 0.0
    seed: int | None = None  # or a JAX key; -1 means None, as many clients send it
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16  # None: to the end of the context
    min_tokens: int = 0
    logprobs: int | None = None  # how many alternatives go with the chosen token's own; -1 is all
    logprob_token_ids: Sequence[int] | None = None  # the alternatives, in place of the likeliest
    prompt_logprobs: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str | Sequence[int]] | None = None  # each as text or as token ids
    # Not in the repr, by which hosts compare their requests: a function's has an address.
    logits_processors: Sequence[LogitsProcessor] | None = dataclasses.field(default=None, repr=False)
    detokenize: bool = True
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    structured_outputs: StructuredOutputsParams | None = None
    thinking_token_budget: int | None = None  # in a chat, the thought is closed after so many tokens
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    def __setattr__(self, name: str, value: Any) -> None:
        """Stores values as checked: plain Python numbers, and collections that the caller cannot change."""
        if name not in _CHECKS:
            if type(self) is SamplingParams:
                raise AttributeError(f"SamplingParams has no field {name!r}.")
        elif value is not None or name not in _OPTIONAL:
            check, *bounds = _CHECKS[name]
            value = check(name, value, *bounds)
        object.__setattr__(self, name, None if name in _NONE_AT_MINUS_ONE and value == -1 else value)

    def __post_init__(self) -> None:
        if self.logprob_token_ids and self.logprobs is None:
            self.logprobs = 0
        self._check_combinations()

    @property
    def stop_strings(self) -> Sequence[str]:
        return self.stop or ()

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    def _check_combinations(self) -> None:
        if self.top_p == 0:
            raise InvalidRequestError("top_p must be above 0.", "top_p")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            message = f"min_tokens ({self.min_tokens}) exceeds max_tokens ({self.max_tokens})."
            raise InvalidRequestError(message, "min_tokens")
        if self.stop and not self.detokenize:
            raise InvalidRequestError("stop strings need detokenize=True; or use stop_token_ids.", "stop")
        if self.structured_outputs is None:
            return
        for name in ("min_tokens", "ignore_eos"):
            if getattr(self, name):
                message = (
                    f"{name} cannot go with structured_outputs: the grammar decides where the text ends."
                )
                raise InvalidRequestError(message, name)


def _check_stop(field: str, value: object) -> tuple[str, ...]:
    strings = value if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else [value]
    checked = tuple(check_text(field, string) for string in strings)
    if "" in checked:
        raise InvalidRequestError("stop holds an empty string, which would match at once.", field)
    return checked


def _check_type(field: str, value: object, kind: type) -> object:
    if not isinstance(value, kind):
        refuse(field, f"a {kind.__name__}", value)
    return value


def check_token_ids(field: str, value: object, limit: int | None = None) -> tuple[int, ...]:
    value = _plain(value)
    if not isinstance(value, Iterable) or isinstance(value, str | bytes | Mapping):
        raise InvalidRequestError(f"{field} must be a list of token ids.", field)
    token_ids = tuple(check_int(field, token, 0) for token in value)
    if limit is not None and len(token_ids) > limit:
        raise InvalidRequestError(f"{field} takes at most {limit} ids, got {len(token_ids)}.", field)
    return token_ids


def _plain(value: Any) -> Any:
    """An array as Python numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def _check_seed(field: str, value: Any) -> int:
    """A key stands for the integer that its words spell, so `jax.random.key(7)` is 7."""
    dtype, shape = str(getattr(value, "dtype", "")), getattr(value, "shape", ())
    is_typed_key = dtype.startswith("key<")
    if shape and (is_typed_key or (dtype, shape) != ("uint32", (2,))):
        message = f"seed takes one integer or key, not {dtype}{list(shape)}. Give each prompt its own params."
        raise InvalidRequestError(message, field)
    if not is_typed_key and not shape:
        return check_int(field, _plain(value), -(2**63), 2**64 - 1)
    words = sys.modules["jax"].random.key_data(value) if is_typed_key else value  # its maker imported JAX
    data = b"".join(word.to_bytes(4) for word in words.tolist())
    return int.from_bytes(data if len(data) == 8 else hashlib.blake2b(data, digest_size=8).digest())


def _check_allowed(field: str, value: object) -> tuple[int, ...]:
    if not (token_ids := check_token_ids(field, value)):
        raise InvalidRequestError(f"{field} is empty, which allows nothing. None allows every token.", field)
    return token_ids


def _check_bad_words(field: str, value: object) -> tuple[str | tuple[int, ...], ...]:
    if not isinstance(value, Iterable) or isinstance(value, str | bytes | Mapping):
        refuse(field, "a list of words", value)
    if len(given := list(value)) > MAX_BAD_WORDS:
        raise InvalidRequestError(f"{field} takes at most {MAX_BAD_WORDS} words, got {len(given)}.", field)
    words = []
    for word in map(_plain, given):
        if not isinstance(word, str | list | tuple) or not 0 < len(word) <= MAX_BAD_WORD_LENGTH:
            refuse(field, f"strings or lists of token ids, each of length 1 to {MAX_BAD_WORD_LENGTH}", word)
        words.append(check_text(field, word) if isinstance(word, str) else check_token_ids(field, word))
    return tuple(words)


def _check_processors(field: str, value: object) -> tuple[LogitsProcessor, ...]:
    if not isinstance(value, list | tuple) or not all(map(callable, value)):
        refuse(field, "a list of functions", value)
    return tuple(value)


def _check_bias(field: str, value: object) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise InvalidRequestError("logit_bias must map token ids to numbers.", field)
    return {check_int(field, token, 0): check_float(field, bias, -100, 100) for token, bias in value.items()}


_CHECKS: dict[str, tuple[Any, ...]] = {
    "n": (check_int, 1),
    "temperature": (check_float, 0),
    "top_p": (check_float, 0, 1),
    "top_k": (check_int, -1),
    "min_p": (check_float, 0, 1),
    "seed": (_check_seed,),
    "stop": (_check_stop,),
    "stop_token_ids": (check_token_ids,),
    "ignore_eos": (check_bool,),
    "max_tokens": (check_int, 0),
    "min_tokens": (check_int, 0),
    "logprobs": (check_int, -1),
    "logprob_token_ids": (check_token_ids, MAX_LOGPROB_TOKEN_IDS),
    "prompt_logprobs": (check_int, -1),
    "presence_penalty": (check_float, -2, 2),
    "frequency_penalty": (check_float, -2, 2),
    "repetition_penalty": (check_float, 1e-6, 1e6),  # beyond these, float32 logits may overflow
    "logit_bias": (_check_bias,),
    "allowed_token_ids": (_check_allowed,),
    "bad_words": (_check_bad_words,),
    "logits_processors": (_check_processors,),
    "detokenize": (check_bool,),
    "skip_special_tokens": (check_bool,),
    "include_stop_str_in_output": (check_bool,),
    "structured_outputs": (_check_type, StructuredOutputsParams),
    "thinking_token_budget": (check_int, -1),
    "output_kind": (_check_type, RequestOutputKind),
}
_OPTIONAL = {
    "max_tokens",
    *(each.name for each in dataclasses.fields(SamplingParams) if each.default is None),
}
_NONE_AT_MINUS_ONE = ("seed", "thinking_token_budget")
