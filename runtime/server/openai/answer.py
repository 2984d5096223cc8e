"""What completions and chat share: choices, chunks and usage."""

import abc
import base64
import dataclasses
import io
from collections.abc import Iterable
from typing import ClassVar

import numpy as np
from pydantic_core import to_json

from pagejax.errors import InvalidRequestError
from pagejax.runtime.server.errors import error_body
from pagejax.runtime.server.openai.logprobs import LogprobsWriter
from pagejax.runtime.server.openai.prompts import truncation
from pagejax.runtime.server.openai.schemas import GenerationRequest
from pagejax.runtime.server.served_model import ServedModel
from pagejax.runtime.server.wire.generation import Generation, check_count
from pagejax.runtime.server.wire.schema import Json
from pagejax.runtime.text.tokenizer import Truncation
from pagejax.runtime.values.outputs import CompletionOutput, RequestOutput, count_tokens
from pagejax.runtime.values.sampling_params import SamplingParams

_DONE = b"data: [DONE]\n\n"
# What vLLM sends in a whole answer for features that this server lacks. Its clients read these keys.
_NULL_IN_ANSWER = dict.fromkeys(
    ["service_tier", "system_fingerprint", "kv_transfer_params", "ec_transfer_params", "metrics"]
)
_NULL_IN_CHOICE = dict.fromkeys(["routed_experts", "weight_versions"])


@dataclasses.dataclass
class Cursor:
    """How much of one choice has been sent."""

    index: int
    logprobs: LogprobsWriter
    num_characters: int = 0
    num_tokens: int = 0
    started: bool = False
    ended: bool = False


class Answer(Generation):
    """One HTTP request. A plain answer is built like a stream that has a single chunk."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    body: GenerationRequest

    def __init__(self, model: ServedModel, body: GenerationRequest, num_prompts: int = 1) -> None:
        super().__init__(model, body)
        check_count("n", body.n, model.options.max_n, "samples")
        if (
            count := num_prompts * body.n
        ) > model.options.max_waiting_requests:  # it might get a 429 for ever
            raise InvalidRequestError(
                f"n times the number of prompts is {count}, but --max_waiting_requests is "
                f"{model.options.max_waiting_requests}. Split the request.",
                "n" if body.n > 1 else "prompt",
            )
        if body.stream_options is not None and not body.stream:
            raise InvalidRequestError("stream_options needs stream to be true.", "stream_options")
        if body.prompt_logprobs is not None and body.stream:
            raise InvalidRequestError("prompt_logprobs cannot be streamed.", "prompt_logprobs")
        self._cursors: dict[int, Cursor] = {}

    def events(self, output: RequestOutput) -> bytes:
        self.record(output)
        return _events(map(self._chunk, self._new_choices(output)))

    def last_events(self) -> bytes:
        has_usage = self.body.stream_options is not None and self.body.stream_options.include_usage
        return _events([self._envelope([]) | {"usage": self._usage()}] if has_usage else []) + _DONE

    def error_events(self, error: Exception) -> bytes:
        return _events([error_body(error)]) + _DONE

    def whole(self) -> Json:
        choices = [c for _, output in sorted(self._outputs.items()) for c in self._new_choices(output)]
        usage = {"completion_tokens_details": None} | self._usage()
        return self._envelope([_NULL_IN_CHOICE | c for c in choices]) | {"usage": usage} | _NULL_IN_ANSWER

    def _params(self, sampling: Json) -> SamplingParams:
        wanted = self.body.response_format.constraint if self.body.response_format else None
        if self.body.logprob_token_ids and sampling["logprobs"] is None:
            raise InvalidRequestError("logprob_token_ids needs logprobs.", "logprob_token_ids")
        return self._sampling_params(sampling, wanted, "response_format")

    def _truncation(self, params: SamplingParams) -> Truncation | None:
        body, num_new_tokens = self.body, max(params.max_tokens or 1, params.min_tokens)
        return truncation(self.model, body.truncate_prompt_tokens, body.truncation_side, num_new_tokens)

    def _num_top(self, count: int) -> int:
        """How many of a position's logprobs are shown."""
        return len(self.body.logprob_token_ids) + 1 if self.body.logprob_token_ids else count

    @abc.abstractmethod
    def _choice(self, output: RequestOutput, sample: CompletionOutput, cursor: Cursor) -> Json:
        """The endpoint's own fields, for the part of `sample` that lies past `cursor`."""

    def _new_choices(self, output: RequestOutput) -> list[Json]:
        choices = []
        for sample in output.outputs:
            cursor = self._cursor(self._prompt_indices[output.request_id] * self.body.n + sample.index)
            if cursor.ended or (len(sample.token_ids) == cursor.num_tokens and not sample.finish_reason):
                continue
            choice = {
                "index": cursor.index,
                "logprobs": None,
                "finish_reason": sample.finish_reason,
                "stop_reason": sample.stop_reason,
                "token_ids": None,
                **self._choice(output, sample, cursor),
            }
            if self.body.return_token_ids:
                choice["token_ids"] = sample.token_ids[cursor.num_tokens :]
                choice["prompt_token_ids"] = None if cursor.started else output.prompt_token_ids
            if sample.routed_experts is not None:
                np.save(file := io.BytesIO(), sample.routed_experts)
                choice["routed_experts"] = base64.b64encode(file.getvalue()).decode()
            choices.append(choice)
            cursor.num_characters, cursor.num_tokens = len(sample.text), len(sample.token_ids)
            cursor.started, cursor.ended = True, sample.finish_reason is not None
        return choices

    def _chunk(self, choice: Json) -> Json:
        chunk, options = self._envelope([choice]), self.body.stream_options
        if options is not None and options.include_usage:
            chunk["usage"] = None
            if options.continuous_usage_stats:  # of this choice alone, as vLLM counts
                prompt = self.requests[choice["index"] // self.body.n].prompt_token_ids
                chunk["usage"] = _counts(len(prompt), self._cursors[choice["index"]].num_tokens)
        return chunk

    def _cursor(self, index: int) -> Cursor:
        if index not in self._cursors:
            writer = LogprobsWriter(self.model.tokenizer, self.body.return_tokens_as_token_ids)
            self._cursors[index] = Cursor(index, writer)
        return self._cursors[index]

    def _envelope(self, choices: list[Json]) -> Json:
        return {
            "id": f"{self.id_prefix}-{self.body.request_id}",
            "object": self.chunk_object if self.body.stream else self.whole_object,
            "created": self.created,
            "model": self.model_name,
            "choices": choices,
        }

    def _usage(self) -> Json:
        outputs = self._outputs.values()
        prompt = sum(len(output.prompt_token_ids) for output in outputs)
        cached = sum(output.num_cached_tokens for output in outputs)
        counts = _counts(prompt, sum(map(count_tokens, outputs)))
        return counts | {"prompt_tokens_details": {"cached_tokens": cached}}


def _events(chunks: Iterable[Json]) -> bytes:
    return b"".join(b"data: %b\n\n" % to_json(chunk) for chunk in chunks)


def _counts(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
