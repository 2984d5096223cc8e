"""/v1/chat/completions, with tool calls."""

import re
import uuid
from collections.abc import Sequence

from pagejax.runtime.errors import InvalidRequestError
from pagejax.runtime.outputs import CompletionOutput, RequestOutput
from pagejax.runtime.sampling_params import StructuredOutputsParams
from pagejax.runtime.server.answer import Answer, Cursor, Json, ServedModel
from pagejax.runtime.server.body import parse_json_object
from pagejax.runtime.server.logprobs import prompt_logprobs_body
from pagejax.runtime.server.schemas import ChatRequest, Function, Message, TemplateFields, Tool
from pagejax.runtime.server.tool_calls import THINKING_MARKERS, ToolCallParser, ToolFormat, tool_grammar


def render_prompt(
    model: ServedModel, messages: Sequence[Message], tools: Sequence[Tool], body: TemplateFields
) -> str:
    tokenizer = model.tokenizer_for("messages")
    template = tokenizer.chat_template or ""
    if tools and not re.search(r"\btools\b", template):
        message = f"The chat template of {model.names[0]} takes no tools. Leave tools out."
        raise InvalidRequestError(message, "tools")
    if body.add_generation_prompt and body.continue_final_message:
        message = "Give add_generation_prompt or continue_final_message, not both."
        raise InvalidRequestError(message, "continue_final_message")
    return tokenizer.render_chat(
        [_template_message(i, message, template) for i, message in enumerate(messages)],
        add_generation_prompt=body.add_generation_prompt is not False and not body.continue_final_message,
        continue_final_message=body.continue_final_message,
        tools=[_template_tool(tool) for tool in tools] or None,
        chat_template_kwargs=body.chat_template_kwargs,
    )


def _template_message(index: int, message: Message, template: str) -> Json:
    plain = message.model_dump(include={"name", "reasoning_content", "tool_call_id"}, exclude_none=True)
    role = "system" if message.role == "developer" and "developer" not in template else message.role
    for i, call in enumerate(message.tool_calls):
        path = ("messages", index, "tool_calls", i, "function", "arguments")
        arguments = parse_json_object(call.function.arguments or "{}", path)  # templates expect an object
        function = {"name": call.function.name, "arguments": arguments}
        plain.setdefault("tool_calls", []).append({"id": call.id, "type": call.type, "function": function})
    return {"role": role, "content": message.content or "", **plain}


def _template_tool(tool: Tool) -> Json:
    return {"type": tool.type, "function": tool.function.model_dump(exclude={"strict"}, exclude_none=True)}


def _callable_functions(body: ChatRequest) -> dict[str, Function]:
    functions = {tool.function.name: tool.function for tool in body.tools}
    if len(functions) < len(body.tools):
        raise InvalidRequestError("tools holds two functions of the same name.", "tools")
    if isinstance(body.tool_choice, Function):
        if (name := body.tool_choice.name) not in functions:
            raise InvalidRequestError(
                f"tool_choice names {name!r:.130}, which is not in tools.", "tool_choice"
            )
        return {name: functions[name]}
    if body.tool_choice == "required" and not functions:
        raise InvalidRequestError('tool_choice "required" needs tools.', "tool_choice")
    return {} if body.tool_choice == "none" else functions


def _arguments_schema(function: Function, enforce: bool) -> Json:
    if not enforce:
        return {"type": "object"}
    schema = function.parameters or {"properties": {}}
    if schema.get("type", "object") != "object":
        message = f'tools: the parameters of {function.name} must have the type "object".'
        raise InvalidRequestError(message, "tools")
    # JSON Schema allows unlisted keys, but a function does not expect them.
    closed = {"additionalProperties": False} if "properties" in schema else {}
    return {"type": "object", **closed, **schema}


class ChatAnswer(Answer):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    body: ChatRequest

    def __init__(self, model: ServedModel, body: ChatRequest) -> None:
        super().__init__(model, body)
        if body.top_logprobs and not body.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        self._tokenizer = model.tokenizer_for("messages")
        self._functions = _callable_functions(body)
        self._parallel = body.parallel_tool_calls and not isinstance(body.tool_choice, Function)
        self._parsers: dict[int, ToolCallParser] = {}
        text = render_prompt(model, body.messages, body.tools if self._functions else [], body)

        sampling: Json = {
            "max_tokens": body.max_tokens,
            "logprobs": body.top_logprobs if body.logprobs else None,
            "structured_outputs": self._constraint(),
        }
        renamed = {"prompt": "messages"}
        if body.max_completion_tokens is not None:
            sampling["max_tokens"] = body.max_completion_tokens
            renamed["max_tokens"] = "max_completion_tokens"
        if self._functions:
            sampling |= self._tool_sampling()
            renamed["structured_outputs"] = "tools"
        token_ids = self._tokenizer.encode(text, add_special_tokens=body.add_special_tokens)
        self._prepare([token_ids], sampling, renamed)

    def whole(self) -> Json:
        answer = super().whole()
        if self.body.prompt_logprobs is not None:
            answer["prompt_logprobs"] = prompt_logprobs_body(self._outputs[0].prompt_logprobs or [])
        if self.body.return_token_ids:
            answer["prompt_token_ids"] = self._outputs[0].prompt_token_ids
        return answer

    @property
    def _tool_format(self) -> ToolFormat:
        if self.model.tool_format is None:
            raise InvalidRequestError(
                f"tools: {self.model.names[0]} does not seem to write calls in the Hermes or Llama 3 JSON "
                "format. If it does, name the format with --tool_call_parser.",
                "tools",
            )
        return self.model.tool_format

    def _tool_sampling(self) -> Json:
        body, tool_format = self.body, self._tool_format
        if body.structured_outputs is not None:
            message = "structured_outputs cannot go with tools. Use response_format."
            raise InvalidRequestError(message, "structured_outputs")
        token_ids = {}
        for marker in filter(None, (tool_format.opener, tool_format.closer, *THINKING_MARKERS)):
            if len(encoded := self._tokenizer.encode(marker, add_special_tokens=False)) == 1:
                token_ids[marker] = encoded[0]
        sampling: Json = {}
        opener = token_ids.get(tool_format.opener)
        if tool_format.closer and opener is not None and not self._tokenizer.decode([opener], True):
            sampling["skip_special_tokens"] = False  # or the parser would never see a call

        forced = body.tool_choice != "auto"
        answer_schema = body.response_format.definition if body.response_format and not forced else None
        if forced or answer_schema is not None or any(f.strict for f in self._functions.values()):
            grammar = tool_grammar(
                tool_format,
                {name: _arguments_schema(f, forced or f.strict) for name, f in self._functions.items()},
                token_ids,
                parallel=self._parallel,
                or_schema=answer_schema,
                or_text=not forced and answer_schema is None,
            )
            sampling["structured_outputs"] = StructuredOutputsParams(grammar=grammar)
        return sampling

    def _choice(self, output: RequestOutput, sample: CompletionOutput, cursor: Cursor) -> Json:
        message: Json = {} if cursor.started else {"role": "assistant"}
        message["content"] = sample.text[cursor.num_characters :]
        choice: Json = {"delta" if self.body.stream else "message": message}
        if self._functions:
            if not cursor.started:
                parser = ToolCallParser(self._tool_format, self._functions, parallel=self._parallel)
                self._parsers[cursor.index] = parser
            parser = self._parsers[cursor.index]
            message |= self._split_calls(parser, message["content"], final=sample.finish_reason is not None)
            if parser.num_calls and sample.finish_reason == "stop":
                choice["finish_reason"] = "tool_calls"
        if self.body.logprobs:
            new = slice(cursor.num_tokens, None)
            rows = (sample.logprobs or [])[new]
            choice["logprobs"] = cursor.logprobs.for_chat(sample.token_ids[new], rows, self.body.top_logprobs)
        return choice

    def _split_calls(self, parser: ToolCallParser, text: str, final: bool) -> Json:
        content = ""
        calls: dict[int, Json] = {}
        for piece in parser.feed(text, final=final):
            if isinstance(piece, str):
                content += piece
                continue
            call = calls.setdefault(piece.index, {"function": {"arguments": ""}})
            call["function"]["arguments"] += piece.arguments
            if piece.name is not None:
                call["function"]["name"] = piece.name
                call |= {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function"}
            if self.body.stream:
                call["index"] = piece.index
        if not calls:
            return {"content": content}
        return {"content": content or None, "tool_calls": list(calls.values())}
