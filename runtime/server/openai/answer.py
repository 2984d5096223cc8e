"""What completions and chat share: from a request's body to engine requests, and from outputs to JSON."""

import abc
import contextlib
import dataclasses
import time
import uuid
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from pagejax.errors import InvalidRequestError
from pagejax.runtime.server.errors import ApiError
from pagejax.runtime.server.openai.logprobs import LogprobsWriter
from pagejax.runtime.server.openai.schemas import GenerationRequest
from pagejax.runtime.server.options import ServerOptions
from pagejax.runtime.server.served_model import ServedModel
from pagejax.runtime.values.messages import PreparedRequest
from pagejax.runtime.values.outputs import CompletionOutput, RequestOutput, count_tokens
from pagejax.runtime.values.sampling_params import SamplingParams, StructuredOutputsParams

Json = dict[str, Any]

_SAMPLING_FIELDS = [
    field.name for field in dataclasses.fields(SamplingParams) if field.name in GenerationRequest.model_fields
]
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


class Answer(abc.ABC):
    """One HTTP request. A plain answer is built like a stream that has a single chunk."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, model: ServedModel, body: GenerationRequest, num_prompts: int = 1) -> None:
        model.check_name(body.model)
        _check_counts(body, num_prompts, model.options)
        if body.stream_options is not None and not body.stream:
            raise InvalidRequestError("stream_options needs stream to be true.", "stream_options")
        if body.prompt_logprobs is not None and body.stream:
            raise InvalidRequestError("prompt_logprobs cannot be streamed.", "prompt_logprobs")
        self.model, self.body = model, body
        self.requests: list[PreparedRequest] = []
        self._created = int(time.time())
        self._prompt_indices: dict[str, int] = {}
        self._cursors: dict[int, Cursor] = {}
        self._outputs: dict[int, RequestOutput] = {}

    @property
    def include_usage(self) -> bool:
        return self.body.stream_options is not None and self.body.stream_options.include_usage

    def chunks(self, output: RequestOutput) -> list[Json]:
        """The chunks for what is new in `output`."""
        self.record(output)
        return [self._chunk(choice) for choice in self._new_choices(output)]

    def num_unsent_tokens(self, output: RequestOutput) -> int:
        sent = self._outputs.get(self._prompt_indices[output.request_id])
        return count_tokens(output) - (count_tokens(sent) if sent else 0)

    def usage_chunk(self) -> Json:
        return self._envelope([]) | {"usage": self._usage()}

    def record(self, output: RequestOutput) -> None:
        for sample in output.outputs:
            if sample.finish_reason == "error":
                raise ApiError(500, f"Generation failed: {sample.stop_reason}")
            if sample.finish_reason == "abort":  # nobody reads the answer, and it may lack its logprobs
                raise ApiError(499, "The client closed the connection.")
        self._outputs[self._prompt_indices[output.request_id]] = output

    def whole(self) -> Json:
        """The plain answer, once every final output is recorded."""
        choices = [c for _, output in sorted(self._outputs.items()) for c in self._new_choices(output)]
        usage = self._usage() | {"completion_tokens_details": None}
        return self._envelope([c | _NULL_IN_CHOICE for c in choices]) | {"usage": usage} | _NULL_IN_ANSWER

    def _sampling_params(self, sampling: Json) -> SamplingParams:
        """`sampling` overrides the body's fields, and those the model's defaults."""
        given = {name: value for name in _SAMPLING_FIELDS if (value := getattr(self.body, name)) is not None}
        given["structured_outputs"] = self._constraint()
        return SamplingParams(**{"max_tokens": None, **self.model.defaults, **given, **sampling})

    def _constraint(self) -> StructuredOutputsParams | None:
        wanted = self.body.response_format.constraint if self.body.response_format else None
        if self.body.structured_outputs is None:
            return wanted
        if wanted is not None:
            message = "Give response_format or structured_outputs, not both."
            raise InvalidRequestError(message, "structured_outputs")
        return self.body.structured_outputs.constraint

    def _request(
        self, index: int, token_ids: list[int], params: SamplingParams, fallback_max_tokens: int | None
    ) -> PreparedRequest:
        body = self.body
        if params.max_tokens is None:
            limit = self.model.default_max_tokens(len(token_ids), params.min_tokens, fallback_max_tokens)
            params = params if limit is None else dataclasses.replace(params, max_tokens=limit)
        request_id = f"{body.request_id}/{index}/{uuid.uuid4().hex[:12]}"  # a client's may repeat
        self._prompt_indices[request_id] = index
        return self.model.engine.prepare_request(
            request_id,
            token_ids,
            params,
            priority=body.priority,
            deadline=body.deadline,
            dp_rank=body.dp_rank,
            dp_relax=body.dp_relax,
            cache_salt=body.cache_salt,
        )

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
            writer = LogprobsWriter(self.model.engine.tokenizer, self.body.return_tokens_as_token_ids)
            self._cursors[index] = Cursor(index, writer)
        return self._cursors[index]

    def _envelope(self, choices: list[Json]) -> Json:
        return {
            "id": f"{self.id_prefix}-{self.body.request_id}",
            "object": self.chunk_object if self.body.stream else self.whole_object,
            "created": self._created,
            "model": self.model.name,
            "choices": choices,
        }

    def _usage(self) -> Json:
        outputs = self._outputs.values()
        prompt = sum(len(output.prompt_token_ids) for output in outputs)
        cached = sum(output.num_cached_tokens for output in outputs)
        counts = _counts(prompt, sum(map(count_tokens, outputs)))
        return counts | {"prompt_tokens_details": {"cached_tokens": cached}}


@contextlib.contextmanager
def fields_renamed(names: Mapping[str, str]) -> Iterator[None]:
    """Gives errors the body's names for the engine's fields."""
    try:
        yield
    except InvalidRequestError as error:
        if error.field is None:
            raise
        field = names.get(error.field, error.field)
        message = str(error) if error.field == "prompt" else str(error).replace(error.field, field)
        # At the end, since clients know some errors by their first words.
        raise type(error)(message if field in message else f"{message} See {field}.", field) from None


def _counts(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def check_count(field: str, count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise InvalidRequestError(f"{field}: a request takes at most {limit} {unit}, got {count}.", field)


def _check_counts(body: GenerationRequest, num_prompts: int, options: ServerOptions) -> None:
    check_count("n", body.n, options.max_n, "samples")
    check_count("stop", len(body.stop), options.max_stop_strings, "stop strings")
    check_count("stop_token_ids", len(body.stop_token_ids or ()), options.max_stop_token_ids, "of them")
    if num_prompts * body.n > options.max_waiting_requests:  # it might get a 429 for ever
        raise InvalidRequestError(
            f"n times the number of prompts is {num_prompts * body.n}, but --max_waiting_requests is "
            f"{options.max_waiting_requests}. Split the request.",
            "n" if body.n > 1 else "prompt",
        )
