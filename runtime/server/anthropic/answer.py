"""/v1/messages: a turn's blocks as content blocks, and their changes as events."""

import contextlib
import dataclasses

from pydantic_core import from_json

from pagejax.errors import ContextLengthError, InvalidRequestError
from pagejax.runtime.server.anthropic.blocks import as_chat, signature
from pagejax.runtime.server.anthropic.schemas import CountTokensRequest, MessagesRequest
from pagejax.runtime.server.errors import anthropic_error_body
from pagejax.runtime.server.served_model import ServedModel
from pagejax.runtime.server.wire.generation import fields_renamed
from pagejax.runtime.server.wire.schema import Json
from pagejax.runtime.server.wire.turn import Block, Turn
from pagejax.runtime.values.sampling_params import StructuredOutputsParams

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def count_tokens(model: ServedModel, body: CountTokensRequest) -> Json:
    """It counts past the context too, since that is how a client learns that it must shorten."""
    model.check_name(body.model)
    limit = model.options.max_tokenize_tokens
    try:
        return {"input_tokens": len(model.chat_format.prepare(as_chat(body), limit).token_ids)}
    except ContextLengthError:
        message = f"messages has more than {limit} tokens, this server's limit."
        raise InvalidRequestError(message, "messages") from None


class MessageAnswer(Turn):
    body: MessagesRequest

    def __init__(self, model: ServedModel, body: MessagesRequest) -> None:
        super().__init__(model, body)
        names = {"prompt": "messages", "stop": "stop_sequences"}
        if wanted := body.output_config.format:
            names["structured_outputs"] = "output_config.format"
        thinking = body.thinking
        self._hides_thought = thinking is not None and thinking.display == "omitted"
        with fields_renamed(names):
            params = self._sampling_params(
                {"thinking_token_budget": thinking.budget_tokens if thinking else None},
                StructuredOutputsParams(json=wanted.definition) if wanted else None,
                "output_config.format",
            )
            bound = model.bind(as_chat(body), params)
        # Agents ask for more than many contexts hold. The answer then ends where the context does.
        room = max(model.facts.max_model_len - len(bound.prompt.token_ids), params.min_tokens, 1)
        params = dataclasses.replace(bound.params, max_tokens=min(body.max_tokens, room))
        self._submit(dataclasses.replace(bound, params=params), names)

    def last_events(self) -> bytes:
        ended = {"type": "message_delta", "delta": self._end(), "usage": self._usage()}
        return self._encode([ended, {"type": "message_stop"}])

    def error_events(self, error: Exception) -> bytes:
        return self._encode([anthropic_error_body(error)])

    def _started(self) -> list[Json]:
        return [{"type": "message_start", "message": self._message()}]

    def _opened(self, block: Block) -> list[Json]:
        empty = self._content(block) | ({"signature": ""} if block.kind == "reasoning" else {})
        return [{"type": "content_block_start", "index": block.index, "content_block": empty}]

    def _grown(self, block: Block, text: str) -> list[Json]:
        if block.kind == "reasoning" and self._hides_thought:
            return []
        kind, field = _DELTAS[block.kind]
        return [_delta(block, {"type": kind, field: text})]

    def _closed(self, block: Block) -> list[Json]:
        stop = {"type": "content_block_stop", "index": block.index}
        if block.kind != "reasoning":
            return [stop]
        return [
            _delta(block, {"type": "signature_delta", "signature": self._content(block)["signature"]}),
            stop,
        ]

    def _finish(self) -> Json:
        return self._message() | {"content": list(map(self._content, self.blocks))} | self._end()

    def _message(self) -> Json:
        return {
            "id": f"msg_{self.body.request_id}",
            "type": "message",
            "role": "assistant",
            "model": self.model_name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _content(self, block: Block) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "reasoning":
            shown, hidden = ("", block.text) if self._hides_thought else (block.text, "")
            return {"type": "thinking", "thinking": shown, "signature": signature(hidden)}
        arguments = {}
        with contextlib.suppress(ValueError):  # the protocol has no place for what is no object
            arguments = from_json(block.text, allow_inf_nan=False, allow_partial=True)
        return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": arguments}

    def _end(self) -> Json:
        sample = self._sample
        if sample.finish_reason == "length":
            is_full = len(sample.token_ids) < self.body.max_tokens
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        elif isinstance(sample.stop_reason, str):
            reason = "stop_sequence"
        else:
            reason = "tool_use" if self._reading.has_calls else "end_turn"
        return {
            "stop_reason": reason,
            "stop_sequence": sample.stop_reason if reason == "stop_sequence" else None,
        }

    def _usage(self) -> Json:
        output = self._outputs[0]
        return {
            "input_tokens": len(output.prompt_token_ids) - output.num_cached_tokens,
            "cache_read_input_tokens": output.num_cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(self._sample.token_ids),
            "output_tokens_details": {"thinking_tokens": self._reading.num_reasoning_tokens},
        }


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}
