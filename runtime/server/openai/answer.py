"""What completions and chat share: from a request's body to engine requests, and from outputs to JSON."""

from __future__ import annotations

import abc
import dataclasses
import time
import uuid
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from pagejax.errors import InvalidRequestError
from pagejax.runtime.engine.sample import PreparedRequest
from pagejax.runtime.server.errors import ApiError
from pagejax.runtime.server.openai.logprobs import LogprobsWriter
from pagejax.runtime.server.openai.schemas import GenerationRequest, ModelRequest
from pagejax.runtime.server.options import ServerOptions
from pagejax.runtime.text.tokenizer import Tokenizer
from pagejax.runtime.text.tool_calls import ToolFormat
from pagejax.runtime.values.outputs import CompletionOutput, RequestOutput, count_tokens
from pagejax.runtime.values.sampling_params import SamplingParams, StructuredOutputsParams

if TYPE_CHECKING:
    from pagejax.runtime.engine.engine import Engine

Json = dict[str, Any]

_SAMPLING_FIELDS = [
    field.name for field in dataclasses.fields(SamplingParams) if field.name in GenerationRequest.model_fields
]


@dataclasses.dataclass(frozen=True)
class ServedModel:
    engine: Engine
    options: ServerOptions
    tool_format: ToolFormat | None

    @property
    def names(self) -> tuple[str, ...]:
        return self.options.model_names

    def check_name(self, body: ModelRequest) -> None:
        if body.model and body.model not in self.names:
            message = f"The model {body.model!r:.200} does not exist. This server has {self.names[0]!r}."
            raise ApiError(404, message, "model")

    def tokenizer_for(self, field: str) -> Tokenizer:
        if self.engine.tokenizer is None:
            message = f"{field} needs a tokenizer, and the server runs with --skip_tokenizer_init."
            raise InvalidRequestError(message, field)
        return self.engine.tokenizer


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
        model.check_name(body)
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
        extra: Json = {}
        if self.body.stream_options is not None and self.body.stream_options.continuous_usage_stats:
            extra["usage"] = self._usage()
        elif self.include_usage:
            extra["usage"] = None
        return [self._envelope([choice]) | extra for choice in self._new_choices(output)]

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
        return self._envelope(choices) | {"usage": self._usage()}

    def _prepare(
        self, prompts: Sequence[str | list[int]], sampling: Json, renamed: Mapping[str, str]
    ) -> None:
        """`sampling` overrides the body's fields. `renamed` has the body's names for the engine's fields."""
        body, engine = self.body, self.model.engine
        given = {name: value for name in _SAMPLING_FIELDS if (value := getattr(body, name)) is not None}
        if body.response_format is not None and body.structured_outputs is None:
            renamed = {"structured_outputs": "response_format", **renamed}
        try:
            params = SamplingParams(**{**engine.generation_defaults, **given, **sampling})
            for index, prompt in enumerate(prompts):
                request_id = f"{body.request_id}/{index}/{uuid.uuid4().hex[:12]}"  # a client's may repeat
                self._prompt_indices[request_id] = index
                request = engine.prepare_request(
                    request_id,
                    prompt,
                    params,
                    priority=body.priority,
                    deadline=body.deadline,
                    dp_rank=body.dp_rank,
                    dp_relax=body.dp_relax,
                    cache_salt=body.cache_salt,
                )
                self.requests.append(request)
        except InvalidRequestError as error:
            field = renamed.get(error.field or "", error.field)
            if field is None or field in str(error):
                raise InvalidRequestError(str(error), field) from None
            raise InvalidRequestError(f"{field} is invalid: {error}", field) from None

    def _constraint(self) -> StructuredOutputsParams | None:
        schema = self.body.response_format.definition if self.body.response_format else None
        if self.body.structured_outputs is None:
            return None if schema is None else StructuredOutputsParams(json=schema)
        if schema is not None:
            message = "Give response_format or structured_outputs, not both."
            raise InvalidRequestError(message, "structured_outputs")
        return StructuredOutputsParams(**self.body.structured_outputs.model_dump(by_alias=True))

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
                **self._choice(output, sample, cursor),
            }
            if self.body.return_token_ids:
                choice["token_ids"] = sample.token_ids[cursor.num_tokens :]
                choice["prompt_token_ids"] = None if cursor.started else output.prompt_token_ids
            choices.append(choice)
            cursor.num_characters, cursor.num_tokens = len(sample.text), len(sample.token_ids)
            cursor.started, cursor.ended = True, sample.finish_reason is not None
        return choices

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
            "model": self.model.names[0],
            "choices": choices,
        }

    def _usage(self) -> Json:
        outputs = self._outputs.values()
        prompt = sum(len(output.prompt_token_ids) for output in outputs)
        completion = sum(map(count_tokens, outputs))
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(output.num_cached_tokens for output in outputs)},
        }


def _check_counts(body: GenerationRequest, num_prompts: int, options: ServerOptions) -> None:
    for field, count, limit, unit in (
        ("n", body.n, options.max_n, "samples"),
        ("prompt", num_prompts, options.max_prompts, "prompts"),
        ("stop", len(body.stop), options.max_stop_strings, "stop strings"),
    ):
        if count > limit:
            raise InvalidRequestError(f"{field}: a request takes at most {limit} {unit}, got {count}.", field)
    if num_prompts * body.n > options.max_waiting_requests:  # it might get a 429 for ever
        raise InvalidRequestError(
            f"n times the number of prompts is {num_prompts * body.n}, but --max_waiting_requests is "
            f"{options.max_waiting_requests}. Split the request.",
            "n" if body.n > 1 else "prompt",
        )
