"""From the bytes of a request to a checked value, or to an error that names the field."""

import json
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import pydantic
from fastapi import Request
from starlette.requests import ClientDisconnect

from pagejax.errors import InvalidRequestError
from pagejax.runtime.server.errors import ApiError

MAX_JSON_DEPTH = 64  # objects and arrays inside each other, the body included
_TOO_DEEP = f"is nested more than {MAX_JSON_DEPTH} levels deep."
_PROBLEMS = {
    "extra_forbidden": "is not supported by this server; leave it out.",
    "missing": "is required.",
    "model_type": "must be a JSON object.",
    "string_unicode": "holds a lone surrogate, which is not valid Unicode.",
}

Body = TypeVar("Body", bound=pydantic.BaseModel)
Precheck = Callable[[dict[str, Any]], None]
"""Sees a body's unchecked fields, to refuse what would take long to check."""


async def read_body(request: Request, max_bytes: int) -> bytes:
    too_large = ApiError(413, f"The body is over {max_bytes} bytes, the server's --max_request_bytes.")
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > max_bytes:
                raise too_large
    except ClientDisconnect:
        raise InvalidRequestError("The connection closed before the body ended.") from None
    return bytes(body)


def parse_body(data: bytes, schema: type[Body], precheck: Precheck | None = None) -> Body:
    try:
        fields = json.loads(data)  # unlike pydantic's parser, it takes a byte-order mark and UTF-16
    except RecursionError:
        raise _error((), _TOO_DEEP) from None
    except ValueError as error:
        raise _error((), f"is not valid JSON: {error}.") from None
    if precheck and isinstance(fields, dict):
        precheck(fields)
    try:
        body = schema.model_validate(fields)
    except pydantic.ValidationError as error:
        first = error.errors(include_url=False, include_input=False, include_context=False)[0]
        cause = first["msg"].removeprefix("Value error, ").removesuffix(".")
        problem = _PROBLEMS.get(first["type"], f"is invalid: {cause[0].lower()}{cause[1:]}.")
        raise _error(first["loc"], problem) from None
    for name, value in fields.items():
        if 1 + _depth(value) > MAX_JSON_DEPTH:
            raise _error((name,), _TOO_DEEP)
    return body


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while not {dict, list}.isdisjoint(map(type, level)):  # quick on token ids, which come by the million
        inner: list[Any] = []
        for each in level:
            if type(each) in (dict, list):
                inner += each.values() if type(each) is dict else each
        depth, level = depth + 1, inner
    return depth


def _error(path: Sequence[str | int], problem: str) -> InvalidRequestError:
    parts = (f"[{part}]" if isinstance(part, int) else f".{part[:64]}" for part in path)
    field = "".join(parts).removeprefix(".") if path else None
    return InvalidRequestError(f"{'The body' if field is None else field} {problem}", field)
