"""/v1/responses: a turn's blocks as output items, and their changes as events."""

import itertools
import json
import time
import uuid
from collections.abc import Iterable

from pydantic_core import to_json

from pagejax.runtime.server.errors import error_body
from pagejax.runtime.server.processes.shared import SharedProxy
from pagejax.runtime.server.responses.items import add_items, as_chat
from pagejax.runtime.server.responses.schemas import ResponsesRequest
from pagejax.runtime.server.responses.store import Stored, not_found
from pagejax.runtime.server.served_model import ServedModel
from pagejax.runtime.server.wire.generation import fields_renamed
from pagejax.runtime.server.wire.schema import Json
from pagejax.runtime.server.wire.turn import Block, Turn

_NAMES = {
    "prompt": "input",
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "structured_outputs": "text.format",
}
_ECHOED = (
    *("instructions", "previous_response_id", "max_output_tokens", "max_tool_calls", "metadata", "user"),
    *("tools", "tool_choice", "parallel_tool_calls", "text", "reasoning", "store"),
    *("prompt_cache_key", "safety_identifier"),
)
_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_STREAMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class ResponseAnswer(Turn):
    body: ResponsesRequest

    def __init__(self, model: ServedModel, body: ResponsesRequest, store: SharedProxy) -> None:
        super().__init__(model, body)
        self._store, self._numbers = store, itertools.count()
        self._id = f"resp_{uuid.uuid4().hex}"  # never a client's own, since it is the key to the conversation
        earlier = body.previous_response_id
        self._turns: list[Json] = (
            json.loads((store.get(earlier) or not_found(earlier, "previous_response_id")).turns)
            if earlier
            else []
        )
        add_items(self._turns, body.input)
        names = {key: name for key, name in _NAMES.items() if getattr(body, key, None) is None}
        with fields_renamed(names):
            sampling = {"max_tokens": body.max_output_tokens}
            params = self._sampling_params(sampling, body.text.format.constraint, "text.format")
            bound = model.bind(as_chat(body, self._turns), params)
        self._submit(bound, names, body.include_reasoning)

    def last_events(self) -> bytes:
        response = self._finish()
        return self._encode([{"type": f"response.{response['status']}", "response": response}])

    def error_events(self, error: Exception) -> bytes:
        details = error_body(error)["error"]
        code = "rate_limit_exceeded" if details["code"] == 429 else "server_error"
        failed = self._response("failed") | {"error": {"code": code, "message": details["message"]}}
        return self._encode([{"type": "response.failed", "response": failed}])

    def _encode(self, events: Iterable[Json]) -> bytes:
        return super()._encode(each | {"sequence_number": next(self._numbers)} for each in events)

    def _started(self) -> list[Json]:
        response = self._response("in_progress")
        return [{"type": f"response.{name}", "response": response} for name in ("created", "in_progress")]

    def _opened(self, block: Block) -> list[Json]:
        item: Json = _item(block) | {"status": "in_progress"} | ({} if block.name else {"content": []})
        added = {"type": "response.output_item.added", "output_index": block.index, "item": item}
        return [added] if block.name else [added, _event(block, "content_part.added", part=_part(block))]

    def _grown(self, block: Block, text: str) -> list[Json]:
        return [_event(block, f"{_STREAMS[block.kind]}.delta", delta=text)]

    def _closed(self, block: Block) -> list[Json]:
        name = f"{_STREAMS[block.kind]}.done"
        done = {"type": "response.output_item.done", "output_index": block.index, "item": _item(block)}
        if block.name:
            return [_event(block, name, name=block.name, arguments=block.text), done]
        return [
            _event(block, name, text=block.text),
            _event(block, "content_part.done", part=_part(block)),
            done,
        ]

    def _finish(self) -> Json:
        output, is_cut_off = self._outputs[0], self._sample.finish_reason == "length"
        num_in, num_out = len(output.prompt_token_ids), len(self._sample.token_ids)
        response: Json = self._response("incomplete" if is_cut_off else "completed") | {
            "output": list(map(_item, self.blocks)),
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut_off else None,
            "completed_at": None if is_cut_off else int(time.time()),
            "usage": {
                "input_tokens": num_in,
                "input_tokens_details": {"cached_tokens": output.num_cached_tokens, "cache_write_tokens": 0},
                "output_tokens": num_out,
                "output_tokens_details": {"reasoning_tokens": self._reading.num_reasoning_tokens},
                "total_tokens": num_in + num_out,
            },
        }
        if self.body.store:
            add_items(self._turns, response["output"])
            response["store"] = self._store.put(self._id, Stored(to_json(response), to_json(self._turns)))
        return response

    def _response(self, status: str) -> Json:
        params = self.requests[0].params
        return {
            "id": self._id,
            "object": "response",
            "created_at": self.created,
            "model": self.model_name,
            "status": status,
            "output": [],
            **dict.fromkeys(["error", "incomplete_details", "usage"]),
            **self.body.model_dump(include=set(_ECHOED), by_alias=True),
            "text": self.body.text.model_dump(by_alias=True, exclude_none=True),
            "temperature": params.temperature,
            "top_p": params.top_p,
            "truncation": "disabled",
            "background": False,
            "service_tier": "default" if not self.priority else "flex" if self.priority > 0 else "priority",
        }


def _item_id(block: Block) -> str:
    return f"{_PREFIXES[block.kind]}_{block.id}"


def _item(block: Block) -> Json:
    item = {"id": _item_id(block), "status": "incomplete" if block.is_cut_off else "completed"}
    if block.kind == "call":
        call = {"call_id": f"call_{block.id}", "name": block.name, "arguments": block.text}
        return {"type": "function_call", **item, **call}
    if block.kind == "reasoning":
        return {"type": "reasoning", **item, "summary": [], "content": [_part(block)]}
    return {"type": "message", **item, "role": "assistant", "content": [_part(block)]}


def _part(block: Block) -> Json:
    part = {"type": _STREAMS[block.kind], "text": block.text}
    return {**part, "annotations": [], "logprobs": []} if block.kind == "text" else part


def _event(block: Block, kind: str, /, **fields: object) -> Json:
    event = {"type": f"response.{kind}", "item_id": _item_id(block), "output_index": block.index, **fields}
    if block.kind != "call":
        event["content_index"] = 0
    return event | {"logprobs": []} if kind.startswith("output_text") else event
