"""What the protocols' request bodies are made of. A field that a body does not declare is refused.

These classes check types and the server's limits. `SamplingParams` and the engine check the values.
"""

import itertools
import json
from typing import Annotated, Any, Literal, TypeVar

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, WrapValidator

from pagejax.runtime.values.sampling_params import StructuredOutputsParams

MAX_STOP_LENGTH = 256
MAX_BIASES = 1024
MAX_TOOLS = 128
REQUEST_ID_PATTERN = r"^[!-~]([ -~]{0,198}[!-~])?$"  # what a header can hold

T = TypeVar("T")
Json = dict[str, Any]
Items = Annotated[list[T], Field(fail_fast=True)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]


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
        if cls.model_config["extra"] == "allow":
            return dict(given)
        # More fields than the class has include an unknown one, and one error is enough.
        return dict(itertools.islice(given, len(cls.model_fields) + 1))


def only(*neutral: object) -> PlainValidator:
    """For an option that we do not implement: the values that turn it off pass."""

    def check(value: object) -> None:
        if value not in neutral:
            raise ValueError("this server does not implement it; leave it out")

    return PlainValidator(check)


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _as_bias(value: object, check_types: pydantic.ValidatorFunctionWrapHandler) -> dict[int, float]:
    if not isinstance(value, dict) or len(value) > MAX_BIASES:
        raise ValueError(f"give an object of at most {MAX_BIASES} token ids and their biases")
    for key in value:
        if not key.isdecimal() or len(key) > 18:
            raise ValueError(f"its key {key!r:.60} is not a token id")
    return {int(key): bias for key, bias in check_types(value).items()}


def check_json(value: T) -> T:
    """For a field of any shape. Python's parser lets NaN and lone surrogates through."""
    try:
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        raise ValueError(
            "it holds a number that is not finite, a lone surrogate or too much nesting"
        ) from None
    return value


JsonObject = Annotated[dict[Any, Any], AfterValidator(check_json)]
Stops = Annotated[Items[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]], BeforeValidator(_as_list)]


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


class QueuedRequest(ModelRequest):
    """What places a request in the queue."""

    request_id: str | None = Field(None, pattern=REQUEST_ID_PATTERN)
    priority: int = 0
    service_tier: Literal["auto", "default", "standard_only", "scale", "flex", "priority"] | None = None
    deadline: float | None = None
    dp_rank: int | None = None
    dp_relax: bool = True
    cache_salt: str | None = None

    # These never change an answer.
    user: str | None = None
    metadata: JsonObject | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: Literal["in_memory", "in-memory", "24h"] | None = None

    _tenant: str | None = None  # no field, so that a client cannot name another's

    @property
    def tenant(self) -> str | None:
        return self._tenant

    @tenant.setter
    def tenant(self, name: str | None) -> None:
        self._tenant = name


class SamplingRequest(QueuedRequest):
    """What every protocol takes, as its own field or as vLLM's or our addition.

    None leaves the choice to generation_config.json.
    """

    stream: bool = False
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
    allowed_token_ids: Items[int] | None = Field(None, max_length=2**18)
    bad_words: Items[str] | None = None
    stop: Stops = []
    stop_token_ids: Items[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    structured_outputs: StructuredOutputs | None = None
    spaces_between_special_tokens: bool | None = None  # only for slow tokenizers, which are never used
