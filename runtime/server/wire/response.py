"""Runs a request and sends its answer, whole or as server-sent events, for as long as the client listens."""

import asyncio

from fastapi import Response
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from pagejax.runtime.async_llm import Observer, OutputStream
from pagejax.runtime.server.errors import EXPECTED_ERRORS
from pagejax.runtime.server.processes.loop_client import LoopClient
from pagejax.runtime.server.wire.generation import Exchange, Generation
from pagejax.runtime.server.wire.schema import Json
from pagejax.runtime.values.outputs import RequestOutput

_FEW_TOKENS = 32
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


def json_response(body: Json) -> Response:
    return Response(to_json(body), media_type="application/json")


class AnswerResponse(Response):
    def __init__(self, client: LoopClient, answer: Exchange, observer: Observer) -> None:
        super().__init__()
        self._client, self._answer, self._observer = client, answer, observer
        self._params = answer.requests[0].params

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._answer
        streamed = answer if isinstance(answer, Generation) and answer.body.stream else None
        with self._client.submit(
            answer.requests, final_only=not streamed, observer=self._observer
        ) as outputs:
            watcher = asyncio.create_task(_abort_on_disconnect(receive, outputs))
            try:
                if streamed:
                    await self._send_events(streamed, outputs, send)
                else:
                    await (await self._whole(outputs))(scope, receive, send)
            finally:
                watcher.cancel()

    async def _whole(self, outputs: OutputStream) -> Response:
        async for output in outputs:
            self._answer.record(output)
        has_logprobs = self._params.logprobs is not None or self._params.prompt_logprobs is not None
        if isinstance(self._answer, Generation) and not has_logprobs:
            return json_response(self._answer.whole())
        return await asyncio.to_thread(lambda: json_response(self._answer.whole()))  # can take seconds

    async def _send_events(self, answer: Generation, outputs: OutputStream, send: Send) -> None:
        started = False
        try:
            async for output in outputs:
                if self._has_many_logprobs(answer, output):
                    events = await asyncio.to_thread(answer.events, output)
                else:
                    events = answer.events(output)
                if events and not started:
                    # No sooner, so that a request displaced from the queue still gets its 429.
                    await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
                    started = True
                if events:
                    await send({"type": "http.response.body", "body": events, "more_body": True})
            last = answer.last_events()
        except EXPECTED_ERRORS as error:
            if not started:
                raise
            outputs.abort()
            last = answer.error_events(error)
        await send({"type": "http.response.body", "body": last})

    def _has_many_logprobs(self, answer: Generation, output: RequestOutput) -> bool:
        """Those of a prompt, or of all the tokens that a slow reader has missed."""
        if self._params.prompt_logprobs is not None:
            return True
        return self._params.logprobs is not None and answer.num_unsent_tokens(output) > _FEW_TOKENS


async def _abort_on_disconnect(receive: Receive, outputs: OutputStream) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    outputs.abort()
