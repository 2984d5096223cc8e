"""One HTTP request for the engine, in any protocol: from its body to the engine's requests."""

import abc
import contextlib
import dataclasses
import time
import uuid
from collections.abc import Iterator, Mapping
from typing import ClassVar

from pagejax.errors import InvalidRequestError
from pagejax.runtime.server.errors import ApiError
from pagejax.runtime.server.served_model import ServedModel
from pagejax.runtime.server.wire.schema import Json, QueuedRequest, SamplingRequest
from pagejax.runtime.values.messages import ChatPrompt, PreparedRequest
from pagejax.runtime.values.outputs import RequestOutput, count_tokens
from pagejax.runtime.values.pooling import PoolingParams
from pagejax.runtime.values.sampling_params import SamplingParams, StructuredOutputsParams

_SAMPLING_FIELDS = [field.name for field in dataclasses.fields(SamplingParams)]
_TIER_PRIORITIES = {"priority": -1, "flex": 1}


class Exchange(abc.ABC):
    """A protocol fills `requests`, and turns their outputs into a whole answer."""

    work: ClassVar[str] = "Generation"  # as an error names it

    def __init__(self, model: ServedModel, body: QueuedRequest) -> None:
        model.check_name(body.model)
        self.model, self.body = model, body
        self.adapter = model.adapters.get(body.model or "")
        self.model_name = self.adapter.lora_name if self.adapter else model.name
        self.priority = _priority(model, body)
        self.requests: list[PreparedRequest] = []
        self.created = int(time.time())
        self._prompt_indices: dict[str, int] = {}
        self._outputs: dict[int, RequestOutput] = {}

    @abc.abstractmethod
    def whole(self) -> Json:
        """The plain answer, once every final output is recorded."""

    def record(self, output: RequestOutput) -> None:
        for sample in output.outputs:
            if sample.finish_reason == "error":
                raise ApiError(500, f"{self.work} failed: {sample.stop_reason}")
            if sample.finish_reason == "abort":  # nobody reads the answer, and it may lack its logprobs
                raise ApiError(499, "The client closed the connection.")
        self._outputs[self._prompt_indices[output.request_id]] = output

    def _prepare(
        self, index: int, prompt: list[int] | ChatPrompt, params: SamplingParams | PoolingParams
    ) -> PreparedRequest:
        body = self.body
        request_id = f"{body.request_id}/{index}/{uuid.uuid4().hex[:12]}"  # a client's may repeat
        self._prompt_indices[request_id] = index
        return self.model.prepare_request(
            request_id,
            prompt,
            params,
            lora_request=self.adapter,
            priority=self.priority,
            deadline=body.deadline,
            dp_rank=body.dp_rank,
            dp_relax=body.dp_relax,
            cache_salt=body.cache_salt,
            tenant=body.tenant if self.model.facts.options.scheduling_policy == "fair" else None,
        )


class Generation(Exchange):
    """An exchange that samples, and whose answer may be server-sent events instead."""

    body: SamplingRequest

    def __init__(self, model: ServedModel, body: SamplingRequest) -> None:
        super().__init__(model, body)
        options = model.options
        check_count("stop", len(body.stop), options.max_stop_strings, "stop strings")
        check_count("stop_token_ids", len(body.stop_token_ids or ()), options.max_stop_token_ids, "of them")

    @abc.abstractmethod
    def events(self, output: RequestOutput) -> bytes:
        """Records `output`, and returns the events for what is new in it."""

    @abc.abstractmethod
    def last_events(self) -> bytes: ...

    @abc.abstractmethod
    def error_events(self, error: Exception) -> bytes:
        """For a failure after the first event."""

    def num_unsent_tokens(self, output: RequestOutput) -> int:
        sent = self._outputs.get(self._prompt_indices[output.request_id])
        return count_tokens(output) - (count_tokens(sent) if sent else 0)

    def _sampling_params(
        self, sampling: Json, constraint: StructuredOutputsParams | None, constraint_field: str
    ) -> SamplingParams:
        """`sampling` overrides the body's fields, and those the model's defaults."""
        fields = vars(self.body)
        given = {name: fields[name] for name in _SAMPLING_FIELDS if fields.get(name) is not None}
        if (own := self.body.structured_outputs) and constraint:
            message = f"Give {constraint_field} or structured_outputs, not both."
            raise InvalidRequestError(message, "structured_outputs")
        given["structured_outputs"] = own.constraint if own else constraint
        return SamplingParams(**{"max_tokens": None, **self.model.defaults, **given, **sampling})

    def _request(
        self,
        index: int,
        prompt: list[int] | ChatPrompt,
        params: SamplingParams,
        fallback_max_tokens: int | None = None,
    ) -> PreparedRequest:
        if params.max_tokens is None:
            length = len(prompt.token_ids if isinstance(prompt, ChatPrompt) else prompt)
            limit = self.model.default_max_tokens(length, params.min_tokens, fallback_max_tokens)
            params = params if limit is None else dataclasses.replace(params, max_tokens=limit)
        return self._prepare(index, prompt, params)


def _priority(model: ServedModel, body: QueuedRequest) -> int:
    """A service tier stands in for a priority, as far as the server grants it."""
    least = model.options.min_priority
    if "priority" in body.model_fields_set:
        if least is not None and body.priority < least:
            message = f"priority must be at least {least}, the server's --min_priority, got {body.priority}."
            raise InvalidRequestError(message, "priority")
        return body.priority
    if model.facts.options.scheduling_policy == "deadline":
        return 0
    wanted = _TIER_PRIORITIES.get(body.service_tier or "", 0)
    return wanted if least is None else max(wanted, least)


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


def check_count(field: str, count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise InvalidRequestError(f"{field}: a request takes at most {limit} {unit}, got {count}.", field)
