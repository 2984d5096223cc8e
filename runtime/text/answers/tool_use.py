"""What `tools` and `tool_choice` mean for one chat: which functions may be called, and under what grammar."""

import dataclasses
import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from pagejax.errors import InvalidRequestError, refuse
from pagejax.runtime.text.answers.call_grammar import tool_grammar
from pagejax.runtime.text.answers.formats import ToolFormat
from pagejax.runtime.text.grammar import GeneratedGrammar
from pagejax.runtime.text.json_schema import enforceable, schema_text
from pagejax.runtime.values.sampling_params import SamplingParams, StructuredOutputsParams

Json = Mapping[str, Any]

NAME_PATTERN = r"^[A-Za-z0-9_.:-]{1,128}$"
_ANY = {"type": "object"}
# With one of these, `properties` is not all that a schema says of an object's keys.
_OPEN_KEYWORDS = frozenset(
    [
        "additionalProperties",
        "patternProperties",
        "minProperties",
        "maxProperties",
        "allOf",
        "anyOf",
        "oneOf",
        "$ref",
    ]
)


class ToolUse:
    """`tools` and `choice` have OpenAI's shapes. `functions` holds those that the model may call, by name."""

    def __init__(
        self, tool_format: ToolFormat | None, tools: Sequence[Json], choice: str | Json, parallel: bool
    ) -> None:
        if not isinstance(tools, Collection):
            refuse("tools", "a list", tools)
        self.functions = dict(map(_function, tools))
        if len(self.functions) < len(tools):
            raise InvalidRequestError("tools holds two functions of the same name.", "tools")
        self.is_forced, self.parallel = choice not in ("auto", "none"), parallel
        self._is_narrowed = False
        match choice:
            case "none":
                self.functions = {}
            case "required" if not tools:
                raise InvalidRequestError('tool_choice "required" needs tools.', "tool_choice")
            case "auto" | "required":
                pass
            case {"function": {"name": str(name)}} if name in self.functions:
                self.functions, self.parallel = {name: self.functions[name]}, False
            case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as allowed}}:
                self.functions = {name: self.functions[name] for name in map(self._given_name, allowed)}
                self.is_forced, self._is_narrowed = mode == "required", True
            case _:
                raise InvalidRequestError(
                    'tool_choice must be "none", "auto", "required", allowed_tools with a mode and tools, or '
                    f'{{"type": "function", "function": {{"name": ...}}}} with a name from tools, got '
                    f"{choice!r:.200}.",
                    "tool_choice",
                )
        self.format = tool_format if self.functions else None

    @property
    def schemas(self) -> dict[str, Json]:
        given = {name: function.get("parameters") for name, function in self.functions.items()}
        return {name: schema if isinstance(schema, Mapping) else {} for name, schema in given.items()}

    def constrain(self, params: SamplingParams, marker_ids: Mapping[str, int], lead: str) -> SamplingParams:
        """A JSON constraint in `params` then holds for an answer that is no call, which follows `lead`."""
        if self.format is None:
            if self.is_forced or self._is_narrowed:
                message = "tool_choice cannot be enforced, since this model's format for calls is unknown."
                raise InvalidRequestError(message, "tool_choice")
            return params
        answer_schema = _answer_schema(params.structured_outputs)
        strict = [name for name, function in self.functions.items() if function.get("strict")]
        enforced = self.functions if self.is_forced else strict
        if not enforced and answer_schema is None and not self._is_narrowed:
            return params
        schemas = {
            name: _arguments_schema(function if name in enforced else {"name": name, "parameters": _ANY})
            for name, function in self.functions.items()
        }
        grammar = tool_grammar(
            self.format,
            schemas,
            marker_ids,
            parallel=self.parallel,
            strict=strict,
            or_schema=None if self.is_forced else answer_schema,
            or_text=not self.is_forced and answer_schema is None,
            lead=lead,
        )
        constraint = StructuredOutputsParams(grammar=GeneratedGrammar(grammar))
        return dataclasses.replace(params, structured_outputs=constraint)

    def _given_name(self, tool: object) -> str:
        match tool:
            case {"function": {"name": str(name)}} if name in self.functions:
                return name
        raise InvalidRequestError(f"tool_choice allows {tool!r:.200}, which is not in tools.", "tool_choice")


def _function(tool: Json) -> tuple[str, Json]:
    match tool:
        case {"function": {"name": str(name)} as function}:
            if not re.fullmatch(NAME_PATTERN, name):
                message = f"tools: the name {name!r:.200} must be 1 to 128 letters, digits or any of _.:-"
                raise InvalidRequestError(message, "tools")
            return name, function
    message = 'tools must be a list of {"type": "function", "function": {"name": ..., "parameters": ...}}.'
    raise InvalidRequestError(message, "tools")


def _answer_schema(constraint: StructuredOutputsParams | None) -> Json | None:
    field = "structured_outputs"
    if constraint is None:
        return None
    if constraint.json is None and not constraint.json_object:
        raise InvalidRequestError(f"With tools, {field} takes only json or json_object.", field)
    text = schema_text(_ANY if constraint.json_object else constraint.json, field)
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{field} is not JSON: {error}", field) from None
    return enforceable(schema, strict=constraint.strict, field=field)


def _arguments_schema(function: Json) -> Json:
    given, field = function.get("parameters") or {"properties": {}}, f"tools (function {function['name']})"
    if not isinstance(given, Mapping) or given.get("type", "object") != "object":
        raise InvalidRequestError(f'{field} needs parameters of the type "object".', "tools")
    try:
        schema = enforceable(given, strict=bool(function.get("strict")), field=field)
    except InvalidRequestError as error:
        raise InvalidRequestError(str(error), "tools") from None
    # JSON Schema allows unlisted keys, but a function does not expect them.
    is_closed = "properties" in schema and _OPEN_KEYWORDS.isdisjoint(given)
    if is_closed and all(key in schema["properties"] for key in schema.get("required", ())):
        schema["additionalProperties"] = False
    return schema | _ANY
