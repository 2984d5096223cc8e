"""What `tools` and `tool_choice` mean for one chat request, from `LLM` or the server."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from pagejax.errors import InvalidRequestError
from pagejax.runtime.text.tokenizer import Tokenizer
from pagejax.runtime.text.tool_calls import THINKING_MARKERS, ToolCallParser, ToolFormat, tool_grammar
from pagejax.runtime.values.outputs import ToolCall
from pagejax.runtime.values.sampling_params import StructuredOutputsParams

Json = Mapping[str, Any]

NAME_PATTERN = r"^[A-Za-z0-9_.:-]{1,128}$"


class ToolUse:
    """`tools` and `choice` have OpenAI's shapes. `functions` holds those that the model may call, by name."""

    def __init__(self, tools: Sequence[Json], choice: str | Json, parallel: bool = True) -> None:
        self.functions = dict(map(_function, tools))
        if len(self.functions) < len(tools):
            raise InvalidRequestError("tools holds two functions of the same name.", "tools")
        self.is_forced, self._parallel = choice not in ("auto", "none"), parallel
        match choice:
            case "none":
                self.functions = {}
            case "required" if not tools:
                raise InvalidRequestError('tool_choice "required" needs tools.', "tool_choice")
            case "auto" | "required":
                pass
            case {"function": {"name": str(name)}} if name in self.functions:
                self.functions, self._parallel = {name: self.functions[name]}, False
            case _:
                raise InvalidRequestError(
                    'tool_choice must be "none", "auto", "required" or {"type": "function", "function": '
                    f'{{"name": ...}}}} with a name from tools, got {choice!r:.200}.',
                    "tool_choice",
                )

    def sampling(
        self, tokenizer: Tokenizer, tool_format: ToolFormat, answer_schema: Json | None = None
    ) -> dict[str, Any]:
        """The fields of `SamplingParams` that it needs. `answer_schema` holds an answer that is no call."""
        token_ids = {}
        for marker in filter(None, (tool_format.opener, tool_format.closer, *THINKING_MARKERS)):
            if len(encoded := tokenizer.encode(marker, add_special_tokens=False)) == 1:
                token_ids[marker] = encoded[0]
        sampling: dict[str, Any] = {}
        opener = token_ids.get(tool_format.opener)
        if tool_format.closer and opener is not None and not tokenizer.decode([opener], True):
            sampling["skip_special_tokens"] = False  # or the parser would never see a call

        enforced = {name for name, each in self.functions.items() if self.is_forced or each.get("strict")}
        if enforced or answer_schema is not None:
            schemas = {
                name: _arguments_schema(function) if name in enforced else {"type": "object"}
                for name, function in self.functions.items()
            }
            grammar = tool_grammar(
                tool_format,
                schemas,
                token_ids,
                parallel=self._parallel,
                or_schema=None if self.is_forced else answer_schema,
                or_text=not self.is_forced and answer_schema is None,
            )
            sampling["structured_outputs"] = StructuredOutputsParams(grammar=grammar)
        return sampling

    def parser(self, tool_format: ToolFormat) -> ToolCallParser:
        return ToolCallParser(tool_format, self.functions, parallel=self._parallel)

    def calls_in(self, text: str, tool_format: ToolFormat) -> list[ToolCall]:
        calls: list[ToolCall] = []
        for piece in self.parser(tool_format).feed(text, final=True):
            if not isinstance(piece, str):
                if piece.name is not None:
                    calls.append(ToolCall(piece.name, ""))
                calls[-1].arguments += piece.arguments
        return calls


def _function(tool: Json) -> tuple[str, Json]:
    match tool:
        case {"function": {"name": str(name)} as function} if re.match(NAME_PATTERN, name):
            return name, function
    message = 'tools must be a list of {"type": "function", "function": {"name": ..., "parameters": ...}}.'
    raise InvalidRequestError(message, "tools")


def _arguments_schema(function: Json) -> Json:
    schema = function.get("parameters") or {"properties": {}}
    if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
        message = f'tools: the parameters of {function["name"]} must have the type "object".'
        raise InvalidRequestError(message, "tools")
    # JSON Schema allows unlisted keys, but a function does not expect them.
    closed = {"additionalProperties": False} if "properties" in schema else {}
    return {"type": "object", **closed, **schema}
