"""/v1/chat/completions: translates a body into a `Chat`, and the answer's events into OpenAI's messages."""

import uuid
from collections.abc import Iterable

from pagejax.errors import InvalidRequestError
from pagejax.runtime.server.openai.answer import Answer, Cursor, Json, fields_renamed
from pagejax.runtime.server.openai.logprobs import prompt_logprobs_body
from pagejax.runtime.server.openai.schemas import ChatRequest, TokenizeRequest
from pagejax.runtime.server.served_model import ServedModel
from pagejax.runtime.text.chat import AnswerReader, Chat, Event
from pagejax.runtime.values.outputs import CompletionOutput, RequestOutput

# What vLLM sends for features that this server lacks. Its clients read these keys.
_NULL_IN_MESSAGE = dict.fromkeys(["refusal", "audio", "function_call", "reasoning"])


def as_chat(body: ChatRequest | TokenizeRequest) -> Chat:
    return Chat(
        messages=[message.model_dump(exclude_defaults=True) for message in body.messages or ()],
        tools=[tool.model_dump() for tool in body.tools],
        tool_choice=body.tool_choice,
        parallel_tool_calls=body.parallel_tool_calls,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
        chat_template_kwargs=body.chat_template_kwargs,
        add_special_tokens=bool(body.add_special_tokens),
    )


class ChatAnswer(Answer):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    body: ChatRequest

    def __init__(self, model: ServedModel, body: ChatRequest) -> None:
        super().__init__(model, body)
        if body.top_logprobs and not body.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        sampling: Json = {"logprobs": body.top_logprobs if body.logprobs else None}
        names = {"prompt": "messages", "structured_outputs": body.constraint_field}
        if body.max_completion_tokens is not None:
            sampling["max_tokens"] = body.max_completion_tokens
            names["max_tokens"] = "max_completion_tokens"

        chat = as_chat(body)
        with fields_renamed(names):
            params = self._sampling_params(sampling)
            self._chat = model.chat_format().prepare(chat, model.engine.max_model_len)
            if self._chat.tool_use.functions and not self._chat.tool_use.reads_calls:
                raise InvalidRequestError(
                    f"tools: {model.name} does not seem to write calls in the Hermes or Llama 3 JSON format. "
                    "If it does, name the format with --tool_call_parser.",
                    "tools",
                )
            params = self._chat.sampling_params(params)
        with fields_renamed(
            names | {"structured_outputs": "tools"} if self._chat.tool_use.functions else names
        ):
            self.requests = [self._request(0, self._chat.token_ids, params, fallback_max_tokens=None)]
        self._role = "assistant" if chat.starts_a_turn else chat.messages[-1]["role"]
        self._readers: dict[int, AnswerReader] = {}

    def whole(self) -> Json:
        answer = super().whole()
        rows = prompt_logprobs_body(self._outputs[0], self.body.prompt_logprobs)
        return answer | {"prompt_logprobs": rows} | self._about_the_prompt()

    def _chunk(self, choice: Json) -> Json:
        chunk = super()._chunk(choice)
        return chunk | self._about_the_prompt() if "role" in choice["delta"] else chunk

    def _about_the_prompt(self) -> Json:
        token_ids = self._chat.token_ids if self.body.return_token_ids else None
        return {"prompt_token_ids": token_ids, "prompt_text": None}

    def _choice(self, output: RequestOutput, sample: CompletionOutput, cursor: Cursor) -> Json:
        if not cursor.started:
            self._readers[cursor.index] = self._chat.reader()
        reader = self._readers[cursor.index]
        events = reader.feed(sample.text[cursor.num_characters :], final=sample.finish_reason is not None)
        message = ({} if cursor.started else {"role": self._role}) | self._message(events)
        choice: Json = {"delta": message} if self.body.stream else {"message": message | _NULL_IN_MESSAGE}
        # For a named function, OpenAI and vLLM say "stop".
        if reader.has_calls and sample.finish_reason == "stop" and isinstance(self.body.tool_choice, str):
            choice["finish_reason"] = "tool_calls"
        if self.body.logprobs:
            new = slice(cursor.num_tokens, None)
            rows = (sample.logprobs or [])[new]
            choice["logprobs"] = cursor.logprobs.for_chat(sample.token_ids[new], rows, self.body.top_logprobs)
        return choice

    def _message(self, events: Iterable[Event]) -> Json:
        content = ""
        calls: dict[int, Json] = {}
        for event in events:
            if isinstance(event, str):
                content += event
                continue
            call = calls.setdefault(event.index, {"function": {"arguments": ""}})
            call["function"]["arguments"] += event.arguments
            if event.name is not None:
                call["function"]["name"] = event.name
                call |= {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function"}
            if self.body.stream:
                call["index"] = event.index
        if not calls:
            return {"content": content}
        return {"content": content or None, "tool_calls": list(calls.values())}
