"""The body of /v1/responses."""

from typing import Annotated, Any, Literal

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field

from pagejax.runtime.server.wire.schema import (
    MAX_TOOLS,
    Effort,
    Items,
    JsonObject,
    SamplingRequest,
    Schema,
    Verbosity,
    check_json,
    only,
)
from pagejax.runtime.text.answers.tool_use import NAME_PATTERN
from pagejax.runtime.values.sampling_params import StructuredOutputsParams

_Summary = Literal["auto", "concise", "detailed"]


class FunctionTool(Schema):
    type: Literal["function"]
    name: str = Field(pattern=NAME_PATTERN)
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None
    defer_loading: Annotated[None, only(False)] = Field(None, exclude=True)


class Format(Schema):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    definition: JsonObject | None = Field(None, alias="schema")
    strict: bool | None = None

    @pydantic.model_validator(mode="after")
    def _check(self) -> "Format":
        if (self.type == "json_schema") != (self.definition is not None):
            raise ValueError('the type "json_schema" and the field schema go together')
        return self

    @property
    def constraint(self) -> StructuredOutputsParams | None:
        if self.definition is not None:
            return StructuredOutputsParams(json=self.definition, strict=bool(self.strict))
        return StructuredOutputsParams(json_object=True) if self.type == "json_object" else None


class Text(Schema):
    format: Format = Format(type="text", schema=None)
    verbosity: Verbosity | None = None


class ReasoningOptions(Schema):
    effort: Effort | None = None
    # The reasoning itself is sent, so there is no summary of it.
    summary: _Summary | None = None
    generate_summary: _Summary | None = None


class StreamOptions(Schema):
    include_obfuscation: Annotated[None, only(False)] = None


def _as_items(value: object) -> object:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class ResponsesRequest(SamplingRequest):
    input: Annotated[Items[JsonObject], BeforeValidator(_as_items)] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: int | None = None
    tools: Items[FunctionTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Annotated[Any, AfterValidator(check_json)] = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: ReasoningOptions = ReasoningOptions()
    include_reasoning: bool = True
    thinking_token_budget: int | None = None
    chat_template_kwargs: JsonObject | None = None
    stream_options: StreamOptions | None = None

    # These never change an answer.
    include: Items[Literal["reasoning.encrypted_content"]] = []  # reasoning goes both ways in the clear
    max_tool_calls: int | None = None  # of built-in tools
    client_metadata: JsonObject | None = None

    background: Annotated[None, only(False)] = None
    truncation: Annotated[None, only("disabled")] = None
    top_logprobs: Annotated[None, only(0)] = None
