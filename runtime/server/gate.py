"""What every request passes before its route: CORS, the root path, its id, the API key and the access log."""

import logging
import re
import time
import urllib.parse
import uuid

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pagejax.errors import InvalidRequestError
from pagejax.runtime.server.app import App
from pagejax.runtime.server.errors import EXPECTED_ERRORS, error_response
from pagejax.runtime.server.options import ServerOptions
from pagejax.runtime.server.tenants import identify
from pagejax.runtime.server.wire.schema import REQUEST_ID_PATTERN

OPEN_ROUTES = ("/health", "/metrics")

_logger = logging.getLogger(__name__)


def guarded_app(app: App, options: ServerOptions) -> ASGIApp:
    gate = _Gate(app, options)
    if not options.allowed_origins:
        return gate
    return CORSMiddleware(  # outermost, since a browser's preflight has no key
        gate,
        allow_origins=options.allowed_origins,
        allow_methods=options.allowed_methods,
        allow_headers=options.allowed_headers,
        allow_credentials=options.allow_credentials,
        expose_headers=["x-request-id", "retry-after"],
    )


class _Gate:
    def __init__(self, app: App, options: ServerOptions) -> None:
        self._app, self._options = app, options

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, root, start = Headers(scope=scope), self._options.root_path, time.monotonic()
        # A proxy may or may not have removed the root path.
        route = scope["path"].removeprefix(root) if scope["path"].startswith(f"{root}/") else scope["path"]
        state = {"request_id": uuid.uuid4().hex, "route": route, "status": 500}
        scope.update(root_path=root, path=root + route, state=state)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                names = (b"x-request-id", b"request-id")[: 1 + route.startswith("/v1/messages")]
                message["headers"] = [
                    *message["headers"],
                    *((n, state["request_id"].encode()) for n in names),
                ]
                state["status"] = message["status"]
                self._app.count_response(message["status"])
            await send(message)

        try:
            state["request_id"] = _given_request_id(headers) or state["request_id"]
            if route not in OPEN_ROUTES:
                state["tenant"] = identify(headers, self._options)
        except EXPECTED_ERRORS as error:
            await error_response(error, route)(scope, receive, send_with_id)
        else:
            await self._app(scope, receive, send_with_id)
        finally:
            if self._options.access_log and route not in self._options.unlogged_routes:
                _log_access(scope, time.monotonic() - start)


def _given_request_id(headers: Headers) -> str | None:
    request_id = headers.get("x-request-id")
    if request_id and not re.match(REQUEST_ID_PATTERN, request_id):
        raise InvalidRequestError("X-Request-Id must be at most 200 ASCII characters.", "X-Request-Id")
    return request_id


def _log_access(scope: Scope, seconds: float) -> None:
    """Quoting keeps a client's text on its line. The query is left out, since some clients put keys there."""
    state, client = scope["state"], (scope.get("client") or ["-"])[0]
    route, name = (urllib.parse.quote(state[key][:200]) for key in ("route", "request_id"))
    client = urllib.parse.quote(client[:64], safe=":")
    _logger.info("%s %s %s %d %.3f s %s", client, scope["method"], route, state["status"], seconds, name)
