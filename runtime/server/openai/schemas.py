"""The request bodies: OpenAI's fields, vLLM's additions and ours. Any other field is refused.

These classes check types and the server's limits. `SamplingParams` and the engine check the values.
"""

import itertools
from typing import Annotated, Any, Literal, TypeVar

import pydantic
from pydantic import BeforeValidator, Field, PlainValidator

from pagejax.runtime.text.tool_use import NAME_PATTERN
from pagejax.runtime.values.sampling_params import MAX_LOGPROBS

MAX_STOP_LENGTH = 256
MAX_TOKEN_LIST = 1024  # entries of logit_bias and of stop_token_ids
MAX_TOOLS = 128
REQUEST_ID_PATTERN = r"^[!-~]([ -~]{0,198}[!-~])?$"  # what a header can hold

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]


class Schema(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", strict=True)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        """A null is the same as leaving the field out."""
        if not isinstance(data, dict):
            return data
        given = ((name, value) for name, value in data.items() if value is not None)
        # More fields than the class has include an unknown one, and one error is enough.
        return dict(itertools.islice(given, len(cls.model_fields) + 1))


def _only(*neutral: object) -> PlainValidator:
    """For an option that we do not implement: the values that turn it off pass."""

    def check(value: object) -> None:
        if value not in neutral:
            raise ValueError("this server does not implement it; leave it out")

    return PlainValidator(check)


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _as_prompts(value: Any) -> list[str] | list[list[int]]:
    def is_ids(item: object) -> bool:
        return isinstance(item, list) and all(type(token) is int for token in item)

    prompts: Any = [value] if isinstance(value, str) or is_ids(value) else value
    if not isinstance(prompts, list) or not (
        all(isinstance(prompt, str) for prompt in prompts) or all(map(is_ids, prompts))
    ):
        raise ValueError("give a string, a list of token ids, or a list of either")
    return prompts


def _as_bias(value: object) -> dict[int, Any]:
    if not isinstance(value, dict) or len(value) > MAX_TOKEN_LIST:
        raise ValueError(f"give an object of at most {MAX_TOKEN_LIST} token ids and their biases")
    if not all(token.isdecimal() and len(token) < 19 for token in value):
        raise ValueError("its keys must be token ids")
    return {int(token): bias for token, bias in value.items()}


def _as_text(content: object) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise ValueError("give a string or a list of text parts")
    for part in content:
        if part.get("type") != "text":
            raise ValueError(f"this server takes text only, not a part of type {part.get('type')!r:.40}")
        if not isinstance(part.get("text"), str):
            raise ValueError('a text part needs a string "text"')
    return "\n".join(part["text"] for part in content)


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: Annotated[None, _only(False)] = None


class JsonSchema(Schema):
    name: str = ""
    description: str = ""
    definition: dict[str, Any] = Field(alias="schema")
    strict: bool = True  # the schema is enforced either way


class ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @pydantic.model_validator(mode="after")
    def _check(self) -> "ResponseFormat":
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('the type "json_schema" and the field json_schema go together')
        return self

    @property
    def definition(self) -> dict[str, Any] | None:
        if self.json_schema is not None:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class StructuredOutputs(Schema):
    json_schema: Any = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None


class ModelRequest(Schema):
    model: str | None = None


class GenerationRequest(ModelRequest):
    """What completions and chat share. None leaves the choice to generation_config.json."""

    stream: bool = False
    stream_options: StreamOptions | None = None
    n: int = Field(1, ge=1)
    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Annotated[dict[int, Any], PlainValidator(_as_bias)] | None = None
    stop: Annotated[Items[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]], BeforeValidator(_as_list)] = []
    stop_token_ids: Items[int] | None = Field(None, max_length=MAX_TOKEN_LIST)
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    prompt_logprobs: int | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    request_id: str | None = Field(None, pattern=REQUEST_ID_PATTERN)
    priority: int = 0
    deadline: float | None = None
    dp_rank: int | None = None
    dp_relax: bool = True
    cache_salt: str | None = None

    # These never change an answer.
    user: str | None = None
    metadata: dict[str, Any] | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    spaces_between_special_tokens: bool | None = None  # for slow tokenizers, which are never used

    use_beam_search: Annotated[None, _only(False)] = None
    length_penalty: Annotated[None, _only(1)] = None
    bad_words: Annotated[None, _only([])] = None


class CompletionRequest(GenerationRequest):
    prompt: Annotated[list[str] | list[list[int]], PlainValidator(_as_prompts)]
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    add_special_tokens: bool = True
    best_of: int | None = None
    suffix: Annotated[None, _only("")] = None


class CalledFunction(Schema):
    name: str
    arguments: str
    parsed_arguments: Any = None  # the openai client's `parse` adds this to the messages that it returns


class ToolCall(Schema):
    id: str = ""
    type: Literal["function"] = "function"
    function: CalledFunction
    index: int | None = None


class Message(Schema):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, PlainValidator(_as_text)] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[ToolCall] = []
    tool_call_id: str | None = None
    annotations: Annotated[None, _only([])] = None
    parsed: Any = None  # like parsed_arguments

    @pydantic.model_validator(mode="after")
    def _check(self) -> "Message":
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        return self


class Function(Schema):
    name: str = Field(pattern=NAME_PATTERN)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Schema):
    type: Literal["function"] = "function"
    function: Function


def _as_tool_choice(value: Any) -> str | dict[str, Any]:
    match value:
        case "none" | "auto" | "required":
            return str(value)
        case {"type": "function", "function": {"name": str(name)}}:
            return {"function": {"name": name}}
    raise ValueError('give "none", "auto", "required" or {"type": "function", "function": {"name": ...}}')


class TemplateFields(Schema):
    """What the chat template reads, but for the messages."""

    tools: Items[Tool] = Field([], max_length=MAX_TOOLS)
    add_generation_prompt: bool | None = None  # None: unless continue_final_message
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None


class ChatRequest(GenerationRequest, TemplateFields):
    messages: Items[Message] = Field(min_length=1)
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    tool_choice: Annotated[str | dict[str, Any], PlainValidator(_as_tool_choice)] = "auto"
    parallel_tool_calls: bool = True
    add_special_tokens: bool = False  # the template writes them
    echo: Annotated[None, _only(False)] = None
    store: Annotated[None, _only(False)] = None
    modalities: Annotated[None, _only(["text"])] = None
    service_tier: Annotated[None, _only("auto", "default")] = None


class TokenizeRequest(ModelRequest, TemplateFields):
    prompt: str | None = None
    messages: Items[Message] | None = Field(None, min_length=1)
    add_special_tokens: bool | None = None  # None: for a prompt, not for messages
    return_token_strs: bool = False


class DetokenizeRequest(ModelRequest):
    tokens: Items[int]
