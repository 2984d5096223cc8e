"""/v1/chat/completions: translates a body into a `Chat`, and the answer's events into OpenAI's messages."""

import dataclasses
import uuid
from collections.abc import Iterable

from pagejax.errors import InvalidRequestError
from pagejax.runtime.server.openai.answer import Answer, Cursor
from pagejax.runtime.server.openai.logprobs import prompt_logprobs_body
from pagejax.runtime.server.openai.schemas import ChatRequest, TokenizeRequest
from pagejax.runtime.server.served_model import ServedModel
from pagejax.runtime.server.wire.generation import fields_renamed
from pagejax.runtime.server.wire.schema import Json
from pagejax.runtime.text.answers.bound_chat import Reading
from pagejax.runtime.text.answers.events import Event, Reasoning
from pagejax.runtime.text.chat import Chat
from pagejax.runtime.text.conversation import text_parts
from pagejax.runtime.values.outputs import CompletionOutput, RequestOutput

# What vLLM sends for features that this server lacks. Its clients read these keys.
_NULL_IN_MESSAGE = dict.fromkeys(["refusal", "audio", "function_call", "reasoning"])


def as_chat(body: ChatRequest | TokenizeRequest) -> Chat:
    return Chat(
        messages=[message.model_dump(exclude_defaults=True) for message in body.messages or ()],
        tools=[tool.model_dump() for tool in body.tools],
        tool_choice=body.tool_choice,
        parallel_tool_calls=body.parallel_tool_calls,
        documents=body.documents,
        reasoning_effort=body.reasoning_effort,
        verbosity=body.verbosity,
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
        for field in ("logprobs", "return_token_ids"):
            if getattr(body, field) and not body.include_reasoning:
                raise InvalidRequestError(
                    f"{field} would show the reasoning, which is to be left out.", field
                )
        sampling: Json = {"logprobs": body.top_logprobs if body.logprobs else None}
        names = {
            "prompt": "messages",
            "structured_outputs": body.constraint_field,
            "logprobs": "top_logprobs",
        }
        if body.max_completion_tokens is not None:
            sampling["max_tokens"] = body.max_completion_tokens
            names["max_tokens"] = "max_completion_tokens"

        chat = as_chat(body)
        with fields_renamed(names):
            params = self._params(sampling)
            chat = dataclasses.replace(
                chat, truncation=self._truncation(params), splits_reasoning=not body.include_reasoning
            )
            self._bound = bound = model.bind(chat, params)
        with fields_renamed(names | {"structured_outputs": "tools"} if bound.may_call else names):
            self.requests = [self._request(0, bound.prompt, bound.params)]
        last = chat.messages[-1]
        self._role = "assistant" if chat.starts_a_turn else last["role"]
        self._echo = _echo(last.get("content")) if body.echo and last["role"] == self._role else ""
        self._readings: dict[int, Reading] = {}

    def whole(self) -> Json:
        answer = super().whole()
        rows = prompt_logprobs_body(self._outputs[0], self.body.prompt_logprobs)
        return answer | {"prompt_logprobs": rows} | self._about_the_prompt()

    def _chunk(self, choice: Json) -> Json:
        chunk = super()._chunk(choice)
        return chunk | self._about_the_prompt() if "role" in choice["delta"] else chunk

    def _usage(self) -> Json:
        if not self._bound.chat.splits:
            return super()._usage()
        count = sum(reading.num_reasoning_tokens for reading in self._readings.values())
        return super()._usage() | {"completion_tokens_details": {"reasoning_tokens": count}}

    def _about_the_prompt(self) -> Json:
        token_ids = self._bound.prompt.token_ids if self.body.return_token_ids else None
        return {"prompt_token_ids": token_ids, "prompt_text": None}

    def _choice(self, output: RequestOutput, sample: CompletionOutput, cursor: Cursor) -> Json:
        if not cursor.started:
            self._readings[cursor.index] = Reading(self._bound)
        reading = self._readings[cursor.index]
        if cursor.started:
            message = self._message(reading.advance(sample))
        else:
            message = {"role": self._role} | self._message([self._echo, *reading.advance(sample)])
        choice: Json = {"delta": message} if self.body.stream else {"message": _NULL_IN_MESSAGE | message}
        # For a named function, OpenAI and vLLM say "stop".
        is_named = isinstance(self.body.tool_choice, dict) and "function" in self.body.tool_choice
        if reading.has_calls and sample.finish_reason == "stop" and not is_named:
            choice["finish_reason"] = "tool_calls"
        if self.body.logprobs:
            new, num_top = slice(cursor.num_tokens, None), self._num_top(self.body.top_logprobs)
            choice["logprobs"] = cursor.logprobs.for_chat(
                sample.token_ids[new], (sample.logprobs or [])[new], num_top
            )
        return choice

    def _message(self, events: Iterable[Event]) -> Json:
        content = reasoning = ""
        calls: dict[int, Json] = {}
        for event in events:
            if isinstance(event, str):
                content += event
            elif isinstance(event, Reasoning):
                reasoning += event.text * self.body.include_reasoning
            else:
                call = calls.setdefault(event.index, {"function": {"arguments": ""}})
                call["function"]["arguments"] += event.arguments
                if event.name is not None:
                    call["function"]["name"] = event.name
                    call |= {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function"}
                if self.body.stream:
                    call["index"] = event.index
        more: Json = {"reasoning": reasoning, "reasoning_content": reasoning} if reasoning else {}
        more |= {"tool_calls": list(calls.values())} if calls else {}
        return {"content": content or None if more else content, **more}


def _echo(content: object) -> str:
    try:
        return "".join(text_parts(content or ""))
    except ValueError:
        raise InvalidRequestError("echo needs a last message of text.", "echo") from None
