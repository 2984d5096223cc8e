"""/v1/chat/completions, with tool calls."""

import contextlib
import uuid
from collections.abc import Sequence

from pagejax.errors import InvalidRequestError
from pagejax.runtime.server.body import parse_json_object
from pagejax.runtime.server.openai.answer import Answer, Cursor, Json, ServedModel
from pagejax.runtime.server.openai.logprobs import prompt_logprobs_body
from pagejax.runtime.server.openai.schemas import ChatRequest, Message, TemplateFields, Tool
from pagejax.runtime.text.tool_calls import ToolCallParser, ToolFormat
from pagejax.runtime.text.tool_use import ToolUse
from pagejax.runtime.values.outputs import CompletionOutput, RequestOutput


def render_prompt(
    model: ServedModel, messages: Sequence[Message], tools: Sequence[Tool], body: TemplateFields
) -> str:
    tokenizer = model.tokenizer_for("messages")
    template = tokenizer.chat_template or ""
    if tools and not tokenizer.takes_tools:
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
        arguments: Json | str = call.function.arguments or "{}"
        # Templates expect an object. But the model may have written no valid one, and must see what it wrote.
        with contextlib.suppress(InvalidRequestError):
            arguments = parse_json_object(call.function.arguments or "{}", path)
        function = {"name": call.function.name, "arguments": arguments}
        plain.setdefault("tool_calls", []).append({"id": call.id, "type": call.type, "function": function})
    return {"role": role, "content": message.content or "", **plain}


def _template_tool(tool: Tool) -> Json:
    return {"type": tool.type, "function": tool.function.model_dump(exclude={"strict"}, exclude_none=True)}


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
        tools = [tool.model_dump() for tool in body.tools]
        self._tools = ToolUse(tools, body.tool_choice, body.parallel_tool_calls)
        self._parsers: dict[int, ToolCallParser] = {}
        text = render_prompt(model, body.messages, body.tools if self._tools.functions else [], body)

        sampling: Json = {
            "max_tokens": body.max_tokens,
            "logprobs": body.top_logprobs if body.logprobs else None,
            "structured_outputs": self._constraint(),
        }
        renamed = {"prompt": "messages"}
        if body.max_completion_tokens is not None:
            sampling["max_tokens"] = body.max_completion_tokens
            renamed["max_tokens"] = "max_completion_tokens"
        if self._tools.functions:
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
        body = self.body
        if body.structured_outputs is not None:
            message = "structured_outputs cannot go with tools. Use response_format."
            raise InvalidRequestError(message, "structured_outputs")
        answer_schema = body.response_format.definition if body.response_format else None
        return self._tools.sampling(self._tokenizer, self._tool_format, answer_schema)

    def _choice(self, output: RequestOutput, sample: CompletionOutput, cursor: Cursor) -> Json:
        message: Json = {} if cursor.started else {"role": "assistant"}
        message["content"] = sample.text[cursor.num_characters :]
        choice: Json = {"delta" if self.body.stream else "message": message}
        if self._tools.functions:
            if not cursor.started:
                self._parsers[cursor.index] = self._tools.parser(self._tool_format)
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
