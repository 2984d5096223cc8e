"""Checks and tokenises a request. It changes nothing shared, so any thread may call it."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from pagejax.errors import (
    ContextLengthError,
    InvalidRequestError,
    check_bool,
    check_float,
    check_int,
    check_text,
    refuse,
)
from pagejax.runtime.text.answers.thinking import request_grammar
from pagejax.runtime.text.grammar import GrammarCompiler
from pagejax.runtime.text.tokenizer import Tokenizer
from pagejax.runtime.values.lora_request import LoRARequest
from pagejax.runtime.values.messages import ChatPrompt, PreparedRequest
from pagejax.runtime.values.pooling import Heads, PoolingParams
from pagejax.runtime.values.sampling_params import MAX_BAD_WORD_TOKENS, SamplingParams
from pagejax.scheduler import Request

Prompt = str | Mapping[str, Any] | Collection[int] | ChatPrompt
"""Text, token ids, or a dict with `prompt` or `prompt_token_ids` and perhaps `cache_salt`."""

_NO_TOKENS: frozenset[int] = frozenset()
_ONLY_THE_PROMPT = SamplingParams(max_tokens=0, temperature=0, detokenize=False)


class Limits(NamedTuple):
    """What a request must keep to."""

    vocab_size: int
    max_model_len: int
    eos_token_ids: frozenset[int]
    num_ranks: int
    policy: str | Callable[..., Any]
    max_logprobs: int
    enable_lora: bool = False
    heads: Heads = Heads()


class Intake:
    def __init__(
        self,
        limits: Limits,
        tokenizer: Tokenizer | None,
        grammars: GrammarCompiler,
        check_with_policy: Callable[[Request], None],
    ) -> None:
        self._limits, self._tokenizer, self._grammars = limits, tokenizer, grammars
        self._check_with_policy = check_with_policy

    def prepare(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams | PoolingParams,
        *,
        priority: int | None = 0,
        deadline: float | None = None,
        dp_rank: int | None = None,
        dp_relax: bool | None = True,
        cache_salt: str | None = None,
        tenant: str | None = None,
        lora_request: LoRARequest | None = None,
    ) -> PreparedRequest:
        """Tokenises a request or raises InvalidRequestError. `deadline` is in seconds from now."""
        now = time.monotonic()
        check_text("request_id", request_id)
        if isinstance(prompt, Mapping):
            prompt, cache_salt = _unwrap(prompt, cache_salt)
        chat = prompt if isinstance(prompt, ChatPrompt) else None
        token_ids = self._token_ids(chat.token_ids if chat else prompt)
        heads = self._limits.heads
        pooling = heads.pooling(params)
        params = _ONLY_THE_PROMPT if isinstance(params, PoolingParams) else self._checked(params)
        if params.thinking_token_budget is not None and chat is None:
            message = "thinking_token_budget needs a chat, whose template says how the model thinks."
            raise InvalidRequestError(message, "thinking_token_budget")
        max_tokens = self._max_tokens(len(token_ids), params)
        placement = self._placement(now, priority, deadline, dp_rank, dp_relax, cache_salt, tenant)
        adapter = self._adapter(lora_request)
        samples = tuple(
            Request(
                request_id if params.n == 1 else f"{request_id}#{index}",
                heads.scored_part(token_ids) if pooling and pooling.is_score else token_ids,
                max_tokens,
                skip_reading_prefix_cache=index == 0 and params.prompt_logprobs is not None,
                adapter=adapter,
                **placement,
            )
            for index in range(params.n)
        )
        try:
            self._check_with_policy(samples[0])
        except ValueError as error:
            field = next((name for name in placement if str(error).startswith(name)), None)
            raise InvalidRequestError(str(error), field) from error
        request = PreparedRequest(
            request_id=request_id,
            prompt=chat.text if chat else prompt if isinstance(prompt, str) else None,
            prompt_token_ids=token_ids,
            params=params,
            samples=samples,
            eos_token_ids=_NO_TOKENS if params.ignore_eos else self._limits.eos_token_ids,
            bad_words=self._bad_words(params),
            lora_request=lora_request,
            pooling=pooling,
            thought=chat.thought if chat else None,
            shown_ids=chat.shown_ids if chat else _NO_TOKENS,
        )
        request_grammar(self._grammars, request)  # to refuse it now; the step loop then finds it compiled
        return request

    def warm_up(self) -> None:
        """Builds the tables of the vocabulary, which would otherwise stall requests on their first use."""
        with contextlib.suppress(InvalidRequestError):  # a request that needs it is told why there is none
            self._grammars.vocabulary()

    def _token_ids(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            if self._tokenizer is None:
                raise InvalidRequestError("With skip_tokenizer_init, a prompt must be token ids.", "prompt")
            prompt = self._tokenizer.encode(prompt, max_tokens=self._limits.max_model_len) if prompt else []
        limit = self._limits.max_model_len
        if isinstance(prompt, list | tuple) and len(prompt) > limit:
            raise ContextLengthError.over(limit, f"the prompt has {len(prompt)} tokens")
        try:
            ids = np.asarray(prompt)
        except ValueError:  # ragged
            ids = np.asarray(None)
        if ids.size == 0:
            raise InvalidRequestError("The prompt is empty: it needs at least one token.", "prompt")
        if ids.ndim != 1 or ids.dtype.kind not in "iu":
            raise InvalidRequestError("A prompt is a string or a flat list of integer token ids.", "prompt")
        self._check_in_vocabulary("prompt", (int(ids.min()), int(ids.max())))
        return list(ids.tolist())

    def _checked(self, params: SamplingParams) -> SamplingParams:
        """A copy, since the caller may assign to theirs while the request runs."""
        if not isinstance(params, SamplingParams):
            raise InvalidRequestError(
                f"params must be a SamplingParams, got {type(params).__name__}.", "params"
            )
        if params.stop and self._tokenizer is None:
            raise InvalidRequestError("stop strings need a tokenizer; use stop_token_ids.", "stop")
        self._check_in_vocabulary("stop_token_ids", params.stop_token_ids or ())
        self._check_in_vocabulary("logit_bias", params.logit_bias or ())
        self._check_in_vocabulary("logprob_token_ids", params.logprob_token_ids or ())
        self._check_in_vocabulary("allowed_token_ids", params.allowed_token_ids or ())
        params = dataclasses.replace(params)
        for field in ("logprobs", "prompt_logprobs"):
            if getattr(params, field) == -1:
                setattr(params, field, self._limits.vocab_size)
            if (count := getattr(params, field) or 0) > self._limits.max_logprobs:
                refuse(field, f"at most {self._limits.max_logprobs}, the engine's max_logprobs", count)
        return params

    def _bad_words(self, params: SamplingParams) -> tuple[tuple[int, ...], ...]:
        """A word has other tokens at the start of a line than after a space."""
        spellings: dict[tuple[int, ...], None] = {}
        for word in params.bad_words or ():
            if not isinstance(word, str):
                spellings[tuple(word)] = None
                continue
            if self._tokenizer is None:
                raise InvalidRequestError("With skip_tokenizer_init, bad_words are token ids.", "bad_words")
            bare = word.lstrip()
            for text in dict.fromkeys([word, bare, f" {bare}"] if bare else [word]):
                spellings[tuple(self._tokenizer.encode(text, add_special_tokens=False))] = None
        tokens = [token for spelling in spellings for token in spelling]
        if len(tokens) > MAX_BAD_WORD_TOKENS:
            refuse("bad_words", f"at most {MAX_BAD_WORD_TOKENS} tokens, in all their spellings", len(tokens))
        self._check_in_vocabulary("bad_words", tokens)
        if params.allowed_token_ids and all((token,) in spellings for token in params.allowed_token_ids):
            raise InvalidRequestError("bad_words forbids every one of allowed_token_ids.", "bad_words")
        return tuple(filter(None, spellings))

    def _adapter(self, request: object) -> str | None:
        if request is None:
            return None
        if not isinstance(request, LoRARequest):
            refuse("lora_request", "a LoRARequest", request)
        if not self._limits.enable_lora:
            raise InvalidRequestError("lora_request needs an engine with enable_lora.", "lora_request")
        return request.key

    def _check_in_vocabulary(self, field: str, token_ids: Collection[int]) -> None:
        vocab_size = self._limits.vocab_size
        for token in token_ids:
            if not 0 <= token < vocab_size:
                message = f"{field} holds token id {token}, but the ids run from 0 to {vocab_size - 1}."
                raise InvalidRequestError(message, field)

    def _max_tokens(self, prompt_len: int, params: SamplingParams) -> int:
        limit = self._limits.max_model_len
        room = limit - prompt_len
        if room < (params.max_tokens != 0):
            raise ContextLengthError.over(limit, f"the prompt has {prompt_len} tokens")
        for field in ("max_tokens", "min_tokens"):
            if (wanted := getattr(params, field) or 0) > room:
                cause = f"the prompt's {prompt_len} tokens and {field}={wanted} make {prompt_len + wanted}"
                fix = f"Lower {field} to {room}, or leave max_tokens open."
                raise ContextLengthError.over(limit, cause, field, fix)
        return room if params.max_tokens is None else params.max_tokens

    def _placement(
        self,
        now: float,
        priority: object,
        deadline: object,
        dp_rank: object,
        dp_relax: object,
        cache_salt: object,
        tenant: object,
    ) -> dict[str, Any]:
        """The scheduler's view of a request, beside its tokens. None stands for each default."""
        last_rank = self._limits.num_ranks - 1
        placement = {
            "arrival_time": now,
            "priority": 0 if priority is None else check_int("priority", priority, 1 - 2**63),
            "deadline": None if deadline is None else now + check_float("deadline", deadline, 0),
            "dp_rank": None if dp_rank is None else check_int("dp_rank", dp_rank, 0, last_rank),
            "dp_relax": dp_relax is None or check_bool("dp_relax", dp_relax),
            "cache_salt": None if cache_salt is None else check_text("cache_salt", cache_salt),
            "tenant": None if tenant is None else check_text("tenant", tenant),
        }
        policy = self._limits.policy
        unread = "priority" if policy == "deadline" else "deadline"
        if isinstance(policy, str) and placement[unread]:
            message = f"{unread} has no effect with scheduling_policy={policy}. Leave it out."
            raise InvalidRequestError(message, unread)
        return placement


def _unwrap(prompt: Mapping[str, Any], cache_salt: str | None) -> tuple[Prompt, str | None]:
    keys = sorted(prompt.keys() - {"cache_salt"}, key=str)
    if keys not in (["prompt"], ["prompt_token_ids"]):
        message = (
            f"A prompt dict holds either prompt or prompt_token_ids, and perhaps cache_salt; got {keys}."
        )
        raise InvalidRequestError(message, "prompt")
    if isinstance(prompt[keys[0]], str) != (keys[0] == "prompt"):
        raise InvalidRequestError("prompt is a string, and prompt_token_ids a list of integers.", "prompt")
    return prompt[keys[0]], prompt.get("cache_salt", cache_salt)
