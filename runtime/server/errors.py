"""Every failure as an HTTP status and a body in its protocol's error shape."""

from typing import Any

from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from pagejax.errors import ContextLengthError, InvalidRequestError
from pagejax.runtime.async_llm import EngineStoppedError, QueueFullError

_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = {413: "request_too_large", 500: "api_error", 503: "overloaded_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    """A failure with a status of its own. A plain 400 is an `InvalidRequestError`."""

    def __init__(self, status: int, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.status, self.field = status, field


EXPECTED_ERRORS = (ApiError, InvalidRequestError, QueueFullError, EngineStoppedError, HTTPException)


def error_body(error: Exception) -> dict[str, Any]:
    message, field = str(error), getattr(error, "field", None)
    match error:
        case ApiError():
            status = error.status
        case InvalidRequestError():
            status = 400
        case QueueFullError():
            status = 429
        case EngineStoppedError():
            status = 503
        case HTTPException():
            status, message = error.status_code, error.detail
        case _:
            status, message = 500, "Internal error. The server's log has the cause."
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": message, "type": kind, "param": field, "code": status}}


def anthropic_error_body(error: Exception) -> dict[str, Any]:
    details = error_body(error)["error"]
    lead = "prompt is too long: " * isinstance(error, ContextLengthError)  # agents then shorten their history
    kind = _ANTHROPIC_TYPES.get(details["code"], details["type"])
    return {"type": "error", "error": {"type": kind, "message": lead + details["message"]}}


def error_response(error: Exception, route: str) -> JSONResponse:
    status = error_body(error)["error"]["code"]
    body = anthropic_error_body(error) if route.startswith("/v1/messages") else error_body(error)
    headers = error.headers if isinstance(error, HTTPException) else _HEADERS.get(status)
    return JSONResponse(body, status, headers)
