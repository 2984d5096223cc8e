"""Checks a request and builds its sequences. It changes nothing shared, so any thread may call it."""

import contextlib
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from pagejax.errors import InvalidRequestError, check_bool, check_float, check_int, check_text
from pagejax.runtime.device.setup.blueprint import Blueprint
from pagejax.runtime.engine.drafts import NgramDrafter
from pagejax.runtime.engine.sample import PreparedRequest, Sequence
from pagejax.runtime.text.detokenizer import Detokenizer
from pagejax.runtime.text.grammar import GrammarCompiler
from pagejax.runtime.text.tokenizer import Tokenizer
from pagejax.runtime.values.outputs import RequestMetrics
from pagejax.runtime.values.sampling_params import SamplingParams
from pagejax.scheduler import Request

Prompt = str | Mapping[str, Any] | Collection[int]
"""Text, token ids, or a dict with `prompt` or `prompt_token_ids` and perhaps `cache_salt`."""

_NO_TOKENS: frozenset[int] = frozenset()


class Intake:
    def __init__(
        self, blueprint: Blueprint, tokenizer: Tokenizer | None, check: Callable[[Request], None]
    ) -> None:
        self._blueprint, self._tokenizer, self._check = blueprint, tokenizer, check
        self._vocab_size = blueprint.shape.vocab_size
        eos_token_ids = {*blueprint.source.eos_token_ids, tokenizer.eos_token_id if tokenizer else None}
        self._eos_token_ids = frozenset(i for i in eos_token_ids if i is not None and i < self._vocab_size)
        self._grammars = GrammarCompiler(tokenizer, self._vocab_size, self._eos_token_ids)

    def prepare(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams,
        *,
        priority: int | None = 0,
        deadline: float | None = None,
        dp_rank: int | None = None,
        dp_relax: bool | None = True,
        cache_salt: str | None = None,
    ) -> PreparedRequest:
        """Tokenises a request or raises InvalidRequestError. `deadline` is in seconds from now."""
        now = time.monotonic()
        check_text("request_id", request_id)
        if isinstance(prompt, Mapping):
            prompt, cache_salt = _unwrap(prompt, cache_salt)
        token_ids = self._token_ids(prompt)
        self._check_params(params)
        max_tokens = self._max_tokens(len(token_ids), params)
        placement = self._placement(now, priority, deadline, dp_rank, dp_relax, cache_salt)
        grammar = self._grammars.compile(params.structured_outputs) if params.structured_outputs else None

        request = PreparedRequest(
            request_id=request_id,
            prompt=prompt if isinstance(prompt, str) else None,
            prompt_token_ids=token_ids,
            params=params,
            metrics=RequestMetrics(now),
            prompt_logprobs=None if params.prompt_logprobs is None else [None],
        )
        eos_token_ids = _NO_TOKENS if params.ignore_eos else self._eos_token_ids
        # Shared where it can be, so that a step reads one set and not one for each request.
        stop_token_ids = (
            eos_token_ids.union(params.stop_token_ids) if params.stop_token_ids else eos_token_ids
        )
        tokenizer = self._tokenizer if params.detokenize else None
        # A draft row would need the counts, or the mask, that the rows before it decide.
        num_drafts = 0 if grammar or params.has_penalties else self._blueprint.options.num_speculative_tokens
        for index in range(params.n):
            sequence_id = request_id if params.n == 1 else f"{request_id}#{index}"
            scores_prompt = index == 0 and params.prompt_logprobs is not None
            sequence = Sequence(
                id=sequence_id,
                index=index,
                request=request,
                for_scheduler=Request(
                    sequence_id, token_ids, max_tokens, skip_reading_prefix_cache=scores_prompt, **placement
                ),
                min_tokens=params.min_tokens,
                max_tokens=max_tokens,
                eos_token_ids=eos_token_ids,
                stop_token_ids=stop_token_ids,
                detokenizer=Detokenizer(tokenizer, token_ids, params) if tokenizer else None,
                grammar=grammar.copy() if grammar else None,
                drafter=NgramDrafter(token_ids, num_drafts) if num_drafts else None,
                logprobs=None if params.logprobs is None else [],
                cumulative_logprob=None if params.logprobs is None else 0.0,
            )
            request.sequences.append(sequence)
        try:
            self._check(request.sequences[0].for_scheduler)
        except ValueError as error:  # the policy's own objections
            field = next((name for name in ("deadline", "priority") if str(error).startswith(name)), None)
            raise InvalidRequestError(str(error), field) from error
        return request

    def warm_up(self) -> None:
        """Builds the tables of the vocabulary, which would otherwise stall requests on their first use."""
        with contextlib.suppress(InvalidRequestError):  # a request that needs it is told why there is none
            self._grammars.vocabulary()

    def _token_ids(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            if self._tokenizer is None:
                raise InvalidRequestError("With skip_tokenizer_init, a prompt must be token ids.", "prompt")
            prompt = self._tokenizer.encode(prompt) if prompt else []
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

    def _check_params(self, params: SamplingParams) -> None:
        if not isinstance(params, SamplingParams):
            raise InvalidRequestError(
                f"params must be a SamplingParams, got {type(params).__name__}.", "params"
            )
        if params.stop and self._tokenizer is None:
            raise InvalidRequestError("stop strings need a tokenizer; use stop_token_ids.", "stop")
        self._check_in_vocabulary("stop_token_ids", params.stop_token_ids or ())
        self._check_in_vocabulary("logit_bias", params.logit_bias or ())

    def _check_in_vocabulary(self, field: str, token_ids: Collection[int]) -> None:
        for token in token_ids:
            if not 0 <= token < self._vocab_size:
                message = f"{field} holds token id {token}, but the ids run from 0 to {self._vocab_size - 1}."
                raise InvalidRequestError(message, field)

    def _max_tokens(self, prompt_len: int, params: SamplingParams) -> int:
        limit = self._blueprint.max_model_len
        room = limit - prompt_len
        if room < (params.max_tokens != 0):
            raise InvalidRequestError(
                f"The prompt has {prompt_len} tokens, but max_model_len is {limit}, output included. "
                "Shorten the prompt, or raise max_model_len and, if it is the limit, num_pages.",
                "prompt",
            )
        for field in ("max_tokens", "min_tokens"):
            if (wanted := getattr(params, field) or 0) > room:
                raise InvalidRequestError(
                    f"The prompt's {prompt_len} tokens and {field}={wanted} make {prompt_len + wanted}, "
                    f"but max_model_len is {limit}. Lower {field} to {room}, or leave max_tokens open.",
                    field,
                )
        return room if params.max_tokens is None else params.max_tokens

    def _placement(
        self,
        now: float,
        priority: object,
        deadline: object,
        dp_rank: object,
        dp_relax: object,
        cache_salt: object,
    ) -> dict[str, Any]:
        """The scheduler's view of a request, beside its tokens. None stands for each default."""
        last_rank = self._blueprint.num_ranks - 1
        placement = {
            "arrival_time": now,
            "priority": 0 if priority is None else check_int("priority", priority, 1 - 2**63),
            "deadline": None if deadline is None else now + check_float("deadline", deadline, 0),
            "dp_rank": None if dp_rank is None else check_int("dp_rank", dp_rank, 0, last_rank),
            "dp_relax": dp_relax is None or check_bool("dp_relax", dp_relax),
            "cache_salt": None if cache_salt is None else check_text("cache_salt", cache_salt),
        }
        policy = self._blueprint.options.scheduling_policy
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
