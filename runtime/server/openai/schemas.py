"""The request bodies: OpenAI's fields, vLLM's additions and ours. Any other field is refused.

These classes check types and the server's limits. `SamplingParams` and the engine check the values.
"""

import itertools
import json
from typing import Annotated, Any, Literal, TypeVar

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, WrapValidator

from pagejax.runtime.text.conversation import text_parts
from pagejax.runtime.text.tool_use import NAME_PATTERN
from pagejax.runtime.values.sampling_params import MAX_LOGPROBS, StructuredOutputsParams

MAX_STOP_LENGTH = 256
MAX_BIASES = 1024
MAX_TOOLS = 128
REQUEST_ID_PATTERN = r"^[!-~]([ -~]{0,198}[!-~])?$"  # what a header can hold

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]


class Schema(pydantic.BaseModel):
    # Given a length to check, pydantic reads each string as UTF-8, and so finds a lone surrogate.
    model_config = pydantic.ConfigDict(extra="forbid", strict=True, allow_inf_nan=False, str_max_length=2**40)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _as_meant(cls, data: Any) -> Any:
        """A null is the same as leaving the field out, and 50.0 the same as 50."""
        if not isinstance(data, dict):
            return data
        given = (
            (name, int(value) if type(value) is float and value.is_integer() else value)
            for name, value in data.items()
            if value is not None
        )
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
        return isinstance(item, list) and {int}.issuperset(map(type, item))

    prompts: Any = [value] if isinstance(value, str) or is_ids(value) else value
    if not isinstance(prompts, list) or not (
        all(isinstance(prompt, str) for prompt in prompts) or all(map(is_ids, prompts))
    ):
        raise ValueError("give a string, a list of token ids, or a list of either")
    return prompts


def _as_bias(value: object, check_types: pydantic.ValidatorFunctionWrapHandler) -> dict[int, float]:
    if not isinstance(value, dict) or len(value) > MAX_BIASES:
        raise ValueError(f"give an object of at most {MAX_BIASES} token ids and their biases")
    for key in value:
        if not key.isdecimal() or len(key) > 18:
            raise ValueError(f"its key {key!r:.60} is not a token id")
    return {int(key): bias for key, bias in check_types(value).items()}


def _check_content(content: object) -> object:
    text_parts(content)
    return content


def _check_json(value: T) -> T:
    """For a field of any shape. Python's parser lets NaN and lone surrogates through."""
    try:
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        raise ValueError(
            "it holds a number that is not finite, a lone surrogate or too much nesting"
        ) from None
    return value


def _check_arguments(value: object) -> object:
    if not isinstance(value, str | dict):
        raise ValueError("give a JSON object, or a string that holds one")
    return _check_json(value)


JsonObject = Annotated[dict[Any, Any], AfterValidator(_check_json)]


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: Annotated[None, _only(False)] = None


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


class StructuredOutputs(Schema):
    json_schema: Any = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None
    strict: bool = False

    @property
    def constraint(self) -> StructuredOutputsParams:
        fields = dict(self)
        return StructuredOutputsParams(json=fields.pop("json_schema"), **fields)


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
    logit_bias: Annotated[dict[str, float], WrapValidator(_as_bias)] | None = None
    stop: Annotated[Items[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]], BeforeValidator(_as_list)] = []
    stop_token_ids: Items[int] | None = None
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
    metadata: JsonObject | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    spaces_between_special_tokens: bool | None = None  # for slow tokenizers, which are never used

    use_beam_search: Annotated[None, _only(False)] = None
    length_penalty: Annotated[None, _only(1)] = None
    bad_words: Annotated[None, _only([])] = None

    @property
    def constraint_field(self) -> str:
        return "response_format" if self.structured_outputs is None else "structured_outputs"


class CompletionRequest(GenerationRequest):
    prompt: Annotated[list[str] | list[list[int]], PlainValidator(_as_prompts)]
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    add_special_tokens: bool = True
    best_of: int | None = None
    suffix: Annotated[None, _only("")] = None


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
    role: Literal["system", "developer", "user", "assistant", "tool", "function", "ipython"]
    content: Annotated[Any, AfterValidator(_check_content)] = None
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[ToolCall] | None = None
    tool_call_id: str | None = None
    annotations: Annotated[None, _only([])] = None
    parsed: Any = Field(None, exclude=True)  # like parsed_arguments

    @pydantic.model_validator(mode="before")
    @classmethod
    def _check(cls, data: Any) -> Any:
        """A null is an empty turn, such as the result of a tool that returns nothing."""
        if isinstance(data, dict) and "content" not in data and data.get("role") != "assistant":
            raise ValueError("all but an assistant's message need content")
        return data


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
    raise ValueError('give "none", "auto", "required" or {"type": "function", "function": {"name": ...}}')


class TemplateFields(Schema):
    """What goes with the messages of a chat."""

    tools: Items[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Annotated[str | dict[str, Any], PlainValidator(_as_tool_choice)] = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None  # None: unless continue_final_message
    continue_final_message: bool = False
    chat_template_kwargs: JsonObject | None = None


class ChatRequest(GenerationRequest, TemplateFields):
    messages: Items[Message] = Field(min_length=1)
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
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
