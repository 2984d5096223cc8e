"""The bodies of completions and chat: OpenAI's fields, vLLM's additions and ours."""

from typing import Annotated, Any, Literal

import pydantic
from pydantic import AfterValidator, Field, PlainValidator

from pagejax.runtime.server.wire.schema import (
    MAX_TOOLS,
    Effort,
    Items,
    JsonObject,
    ModelRequest,
    QueuedRequest,
    SamplingRequest,
    Schema,
    Verbosity,
    check_json,
    only,
)
from pagejax.runtime.text.answers.tool_use import NAME_PATTERN
from pagejax.runtime.values.sampling_params import StructuredOutputsParams


def _as_prompts(value: Any) -> list[str] | list[list[int]]:
    def is_ids(item: object) -> bool:
        return isinstance(item, list) and {int}.issuperset(map(type, item))

    prompts: Any = [value] if isinstance(value, str) or is_ids(value) else value
    if not isinstance(prompts, list) or not (
        all(isinstance(prompt, str) for prompt in prompts) or all(map(is_ids, prompts))
    ):
        raise ValueError("give a string, a list of token ids, or a list of either")
    return prompts


def _check_arguments(value: object) -> object:
    if not isinstance(value, str | dict):
        raise ValueError("give a JSON object, or a string that holds one")
    return check_json(value)


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: Annotated[None, only(False)] = None


class JsonSchema(Schema):
    name: str = ""
    description: str = ""
    definition: JsonObject = Field(alias="schema")
    strict: bool = False


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @pydantic.model_validator(mode="after")
    def _check(self) -> "ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('the type "json_schema" and the field json_schema go together')
        return self

    @property
    def constraint(self) -> StructuredOutputsParams | None:
        if self.json_schema is not None:
            return StructuredOutputsParams(json=self.json_schema.definition, strict=self.json_schema.strict)
        return StructuredOutputsParams(json_object=True) if self.type == "json_object" else None


class GenerationRequest(SamplingRequest):
    """What completions and chat share."""

    stream_options: StreamOptions | None = None
    n: int = Field(1, ge=1)
    max_tokens: int | None = None
    prompt_logprobs: int | None = Field(None, ge=0)
    logprob_token_ids: Items[int] | None = None
    response_format: ResponseFormat | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    truncation_side: Literal["left", "right"] | None = None
    echo: bool = False

    use_beam_search: Annotated[None, only(False)] = None
    length_penalty: Annotated[None, only(1)] = None

    @property
    def constraint_field(self) -> str:
        return "response_format" if self.structured_outputs is None else "structured_outputs"


class CompletionRequest(GenerationRequest):
    prompt: Annotated[list[str] | list[list[int]], PlainValidator(_as_prompts)]
    logprobs: int | None = Field(None, ge=0)
    add_special_tokens: bool = True
    best_of: int | None = None
    suffix: Annotated[None, only("")] = None


class PoolingRequest(QueuedRequest):
    """The body of /classify, and most of that of /v1/embeddings."""

    input: Annotated[list[str] | list[list[int]], PlainValidator(_as_prompts)]
    add_special_tokens: bool = True
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    truncation_side: Literal["left", "right"] | None = None
    use_activation: bool = True


class EmbeddingRequest(PoolingRequest):
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


class ClientNotes(Schema):
    """What clients write into a conversation for themselves, or for other servers. No template sees it."""

    cache_control: Any = Field(None, exclude=True)
    provider_specific_fields: Any = Field(None, exclude=True)  # LiteLLM adds this to each answer


class CalledFunction(ClientNotes):
    name: str
    arguments: Annotated[Any, AfterValidator(_check_arguments)] = None
    parsed_arguments: Any = Field(None, exclude=True)  # the openai client's `parse` adds this


class ToolCall(ClientNotes):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction
    index: int | None = None


class Message(ClientNotes):
    """Other roles and other fields go to the template."""

    model_config = pydantic.ConfigDict(extra="allow")

    role: str = Field(min_length=1)
    content: Any = None
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[ToolCall] | None = None
    tool_call_id: str | None = None
    annotations: Any = Field(None, exclude=True)
    parsed: Any = Field(None, exclude=True)  # like parsed_arguments

    @pydantic.model_validator(mode="before")
    @classmethod
    def _check(cls, data: Any) -> Any:
        """A null is an empty turn, such as the result of a tool that returns nothing."""
        if isinstance(data, dict) and "content" not in data and data.get("role") != "assistant":
            raise ValueError("all but an assistant's message need content")
        return data

    @pydantic.model_validator(mode="after")
    def _check_others(self) -> "Message":
        if self.model_extra or not isinstance(self.content, str):
            check_json([self.content, self.model_extra])
        return self


class Function(Schema):
    name: str = Field(pattern=NAME_PATTERN)
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class Tool(ClientNotes):
    type: Literal["function"] = "function"
    function: Function


def _as_tool_choice(value: Any) -> str | dict[str, Any]:
    match value:
        case "none" | "auto" | "required":
            return str(value)
        case {"type": "function", "function": {"name": str(name)}}:
            return {"function": {"name": name}}
        case {"type": "allowed_tools", "allowed_tools": allowed}:
            return {"allowed_tools": check_json(allowed)}
    raise ValueError(
        'give "none", "auto", "required", allowed_tools or {"type": "function", "function": {"name": ...}}'
    )


class TemplateFields(Schema):
    """What goes with the messages of a chat."""

    tools: Items[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Annotated[str | dict[str, Any], PlainValidator(_as_tool_choice)] = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None  # None: unless continue_final_message
    continue_final_message: bool = False
    chat_template_kwargs: JsonObject | None = None
    documents: Items[JsonObject] = []
    reasoning_effort: Effort | None = None
    verbosity: Verbosity | None = None


class ChatRequest(GenerationRequest, TemplateFields):
    messages: Items[Message] = Field(min_length=1)
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0)
    add_special_tokens: bool = False  # the template writes them
    include_reasoning: bool = True
    thinking_token_budget: int | None = None
    store: bool | None = None  # for OpenAI's dashboards; it changes no answer
    modalities: Annotated[None, only(["text"])] = None


class TokenizeRequest(ModelRequest, TemplateFields):
    prompt: str | None = None
    messages: Items[Message] | None = Field(None, min_length=1)
    add_special_tokens: bool | None = None  # None: for a prompt, not for messages
    return_token_strs: bool = False


class DetokenizeRequest(ModelRequest):
    tokens: Items[int]
