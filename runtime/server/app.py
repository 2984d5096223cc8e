"""The routes."""

import asyncio
import concurrent.futures
import dataclasses
import functools
import re
import time
from collections.abc import Callable
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from starlette.types import Receive, Scope, Send

import pagejax
from pagejax.errors import InvalidRequestError
from pagejax.runtime.server.anthropic.answer import MessageAnswer, count_tokens
from pagejax.runtime.server.anthropic.schemas import CountTokensRequest, MessagesRequest
from pagejax.runtime.server.errors import EXPECTED_ERRORS, ApiError, error_response
from pagejax.runtime.server.metrics import Metrics
from pagejax.runtime.server.openai import tokens
from pagejax.runtime.server.openai.chat import ChatAnswer
from pagejax.runtime.server.openai.completions import CompletionAnswer
from pagejax.runtime.server.openai.models import model_card
from pagejax.runtime.server.openai.pooling import ClassifyAnswer, EmbeddingAnswer
from pagejax.runtime.server.openai.prompts import check_num_prompts
from pagejax.runtime.server.openai.schemas import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    EmbeddingRequest,
    PoolingRequest,
    TokenizeRequest,
)
from pagejax.runtime.server.options import ServerOptions
from pagejax.runtime.server.processes.loop_client import LoopClient
from pagejax.runtime.server.processes.shared import SharedProxy
from pagejax.runtime.server.responses.answer import ResponseAnswer
from pagejax.runtime.server.responses.schemas import ResponsesRequest
from pagejax.runtime.server.responses.store import not_found
from pagejax.runtime.server.served_model import ServedModel
from pagejax.runtime.server.wire.body import Body, Precheck, parse_body, read_body
from pagejax.runtime.server.wire.generation import Exchange
from pagejax.runtime.server.wire.response import AnswerResponse, json_response
from pagejax.runtime.server.wire.schema import Json, QueuedRequest
from pagejax.runtime.text.chat import check_num_pieces

RANK_HEADER = "X-data-parallel-rank"
LARGE_BODY_BYTES = 64 * 1024

T = TypeVar("T")
Queued = TypeVar("Queued", bound=QueuedRequest)


@dataclasses.dataclass(frozen=True)
class _Backend:
    client: LoopClient
    model: ServedModel
    metrics: Metrics


class App:
    """The ASGI application. It answers 503 until `attach` gives it a warmed-up engine."""

    def __init__(self, options: ServerOptions, shared: SharedProxy) -> None:
        self._options, self._shared = options, shared
        self._backend: _Backend | None = None
        self._created = int(time.time())
        # Large bodies queue among themselves, so they never hold up a small one.
        self._large_bodies = concurrent.futures.ThreadPoolExecutor(2, "pagejax-large-bodies")
        # Enough threads that a few slow grammars hold up no urgent request.
        self._small_bodies = concurrent.futures.ThreadPoolExecutor(32, "pagejax-small-bodies")
        self._api = api = FastAPI(openapi_url=None)
        for error_type in (*EXPECTED_ERRORS, Exception):
            api.add_exception_handler(error_type, _handle_error)
        api.post("/v1/completions")(self._completions)
        api.post("/v1/chat/completions")(self._chat_completions)
        api.post("/v1/embeddings")(self._embeddings)
        api.post("/classify")(self._classify)
        api.post("/v1/responses")(self._responses)
        api.get("/v1/responses/{name}")(self._stored_response)
        api.delete("/v1/responses/{name}")(self._delete_response)
        api.post("/v1/messages")(self._messages)
        api.post("/v1/messages/count_tokens")(self._count_tokens)
        api.get("/v1/models")(self._models)
        api.get("/v1/models/{name:path}")(self._model)
        api.post("/tokenize")(self._tokenize)
        api.post("/detokenize")(self._detokenize)
        api.get("/tokenizer_info")(self._tokenizer_info)
        api.get("/load")(self._load)
        if options.allow_cache_reset:
            api.post("/reset_prefix_cache")(self._reset_prefix_cache)
        api.get("/version")(self._version)
        api.get("/health")(self._health)
        api.get("/metrics")(self._metrics)

    def attach(self, client: LoopClient, model: ServedModel) -> Metrics:
        self._backend = _Backend(
            client, model, Metrics(model.facts, model.name, self._options.metrics_prefix)
        )
        return self._backend.metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._api(scope, receive, send)

    def count_response(self, status: int) -> None:
        if self._backend is not None:
            self._backend.metrics.count_response(status)

    @property
    def _ready(self) -> _Backend:
        if self._backend is None:
            raise ApiError(503, "The model is still loading. /health turns 200 when it is ready.")
        return self._backend

    async def _completions(self, request: Request) -> Response:
        return await self._answer(request, CompletionRequest, CompletionAnswer, self._few_prompts("prompt"))

    async def _embeddings(self, request: Request) -> Response:
        return await self._answer(request, EmbeddingRequest, EmbeddingAnswer, self._few_prompts("input"))

    async def _classify(self, request: Request) -> Response:
        return await self._answer(request, PoolingRequest, ClassifyAnswer, self._few_prompts("input"))

    async def _chat_completions(self, request: Request) -> Response:
        return await self._answer(request, ChatRequest, ChatAnswer, self._few_pieces("messages"))

    async def _responses(self, request: Request) -> Response:
        prepare = functools.partial(ResponseAnswer, store=self._shared)
        return await self._answer(request, ResponsesRequest, prepare, self._few_pieces("input"))

    async def _stored_response(self, name: str) -> Response:
        stored = await asyncio.to_thread(self._shared.get, name) or not_found(name, "response_id")
        return Response(stored.response, media_type="application/json")

    async def _delete_response(self, name: str) -> Response:
        if not await asyncio.to_thread(self._shared.delete, name):
            not_found(name, "response_id")
        return json_response({"id": name, "object": "response", "deleted": True})

    async def _messages(self, request: Request) -> Response:
        return await self._answer(request, MessagesRequest, MessageAnswer, self._few_pieces("messages"))

    async def _count_tokens(self, request: Request) -> Response:
        return json_response(await self._off_loop(request, CountTokensRequest, count_tokens))

    def _few_prompts(self, field: str) -> Precheck:
        return lambda fields: check_num_prompts(fields, field, self._options)

    def _few_pieces(self, field: str) -> Precheck:
        limit = self._ready.model.facts.max_model_len
        return lambda fields: check_num_pieces(fields.get(field), limit, field)

    async def _answer(
        self,
        request: Request,
        schema: type[Queued],
        prepare: Callable[[ServedModel, Queued], Exchange],
        precheck: Precheck,
    ) -> Response:
        arrival_time, backend = time.monotonic(), self._ready
        answer = await self._off_loop(
            request, schema, lambda model, body: prepare(model, _with_headers(body, request)), precheck
        )
        return AnswerResponse(backend.client, answer, backend.metrics.observer(answer.priority, arrival_time))

    async def _off_loop(
        self,
        request: Request,
        schema: type[Body],
        work: Callable[[ServedModel, Body], T],
        precheck: Precheck | None = None,
    ) -> T:
        """Parses the body and works on it in a thread, while the event loop keeps the streams going."""
        model = self._ready.model
        data = await read_body(request, self._options.max_request_bytes)
        executor = self._large_bodies if len(data) > LARGE_BODY_BYTES else self._small_bodies
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(executor, lambda: work(model, parse_body(data, schema, precheck)))

    async def _tokenize(self, request: Request) -> Response:
        return json_response(await self._off_loop(request, TokenizeRequest, tokens.tokenize))

    async def _detokenize(self, request: Request) -> Response:
        return json_response(await self._off_loop(request, DetokenizeRequest, tokens.detokenize))

    async def _tokenizer_info(self) -> Response:
        return json_response(await asyncio.to_thread(tokens.tokenizer_info, self._ready.model))

    async def _load(self) -> Response:
        stats = self._ready.client.stats
        return json_response(
            {"server_load": stats.num_waiting + sum(rank.num_running for rank in stats.ranks)}
        )

    async def _models(self) -> Response:
        names = [*self._options.model_names, *self._ready.model.adapters]
        return json_response({"object": "list", "data": list(map(self._card, names))})

    async def _model(self, name: str) -> Response:
        self._ready.model.check_name(name)
        return json_response(self._card(name)) if name else await self._models()

    def _card(self, name: str) -> Json:
        return model_card(self._ready.model, name, self._created)

    async def _reset_prefix_cache(self) -> Response:
        await self._ready.client.call("reset_prefix_cache")
        return Response()

    async def _version(self) -> Response:
        return json_response({"version": pagejax.__version__})

    async def _health(self) -> Response:
        self._ready.client.check_health()
        return Response()

    async def _metrics(self) -> Response:
        metrics, stats = self._ready.metrics, self._ready.client.stats
        own = metrics.tally()
        text = await asyncio.to_thread(lambda: metrics.render(self._shared.exchange(own), stats))
        return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")


async def _handle_error(request: Request, error: Exception) -> Response:
    return error_response(error, request.state.route)


def _with_headers(body: Queued, request: Request) -> Queued:
    if body.request_id is not None and not request.headers.get("x-request-id"):
        request.state.request_id = body.request_id
    body.request_id, body.tenant = request.state.request_id, request.state.tenant
    if (rank := request.headers.get(RANK_HEADER)) is not None:
        if not re.fullmatch(r"[0-9]{1,9}", rank):
            raise InvalidRequestError(f"{RANK_HEADER} must be a rank's number, from 0 up.", RANK_HEADER)
        if body.dp_rank not in (None, int(rank)):
            raise InvalidRequestError(f"dp_rank and the header {RANK_HEADER} differ.", "dp_rank")
        body.dp_rank, body.dp_relax = int(rank), False
    return body
