"""The bodies of /v1/messages and /v1/messages/count_tokens."""

from typing import Annotated, Any, Literal

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field

from pagejax.runtime.server.wire.schema import (
    MAX_TOOLS,
    Effort,
    Items,
    JsonObject,
    ModelRequest,
    SamplingRequest,
    Schema,
    Stops,
    only,
)
from pagejax.runtime.text.answers.tool_use import NAME_PATTERN


def _as_blocks(value: object) -> object:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


def _keeps_all(management: dict[str, Any]) -> None:
    match management.get("edits") or []:
        case [] | [{"type": "clear_thinking_20251015", "keep": "all" | {"type": "all"}}]:
            return
    raise ValueError("this server does not edit a conversation; shorten it in the client")


Blocks = Annotated[Items[JsonObject], BeforeValidator(_as_blocks)]


class Message(Schema):
    role: Literal["user", "assistant", "system"]
    content: Blocks


class Tool(Schema):
    type: Literal["custom"] = "custom"  # the others run at Anthropic, or have schemas that only it knows
    name: str = Field(pattern=NAME_PATTERN)
    description: str | None = None
    input_schema: JsonObject
    input_examples: Items[JsonObject] = []
    strict: bool | None = None
    defer_loading: Annotated[None, only(False)] = None
    # These never change an answer.
    cache_control: Any = None
    eager_input_streaming: bool | None = None


class ToolChoice(Schema):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @pydantic.model_validator(mode="after")
    def _check(self) -> "ToolChoice":
        if (self.type == "tool") != (self.name is not None):
            raise ValueError('the type "tool" and the field name go together')
        return self


class Thinking(Schema):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)
    display: Literal["summarized", "omitted"] = "summarized"


class OutputFormat(Schema):
    type: Literal["json_schema"]
    definition: JsonObject = Field(alias="schema")


class OutputConfig(Schema):
    effort: Effort | None = None
    format: OutputFormat | None = None


class CountTokensRequest(ModelRequest):
    """All that goes into the prompt."""

    messages: Items[Message] = Field(min_length=1)
    system: Blocks = []
    tools: Items[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    chat_template_kwargs: JsonObject | None = None
    context_management: Annotated[JsonObject, AfterValidator(_keeps_all)] | None = None
    cache_control: Any = None  # the prefix cache needs no marks


class MessagesRequest(SamplingRequest, CountTokensRequest):
    max_tokens: int = Field(ge=0)
    stop: Stops = Field([], alias="stop_sequences")
