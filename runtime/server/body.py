"""From the bytes of a request to a checked value, or to an error that names the field."""

import json
import math
import re
from collections.abc import Sequence
from typing import Any, TypeVar

import pydantic
from fastapi import Request
from starlette.requests import ClientDisconnect

from pagejax.errors import InvalidRequestError
from pagejax.runtime.server.errors import ApiError

MAX_JSON_DEPTH = 64
_SURROGATE = re.compile("[\ud800-\udfff]")

Body = TypeVar("Body", bound=pydantic.BaseModel)
Path = Sequence[str | int]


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


def parse_body(data: bytes, schema: type[Body]) -> Body:
    try:
        return schema.model_validate(parse_json_object(data, ()))
    except pydantic.ValidationError as error:
        first = error.errors(include_url=False, include_input=False, include_context=False)[0]
    if first["type"] == "extra_forbidden":
        raise _error(first["loc"], "is not supported by this server; leave it out.")
    if first["type"] == "missing":
        raise _error(first["loc"], "is required.")
    if first["type"] == "model_type":
        raise _error(first["loc"], "must be an object.")
    problem = first["msg"].removeprefix("Value error, ")
    raise _error(first["loc"], f"is invalid: {problem[0].lower()}{problem[1:]}.")


def parse_json_object(data: bytes | str, path: Path) -> dict[str, Any]:
    """Parses the JSON found at `path`, and refuses what Python's parser lets through but JSON does not."""
    try:
        value = json.loads(data)
    except RecursionError:
        raise _too_deep(path) from None
    except ValueError as error:
        raise _error(path, f"is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise _error(path, "must be a JSON object.")
    _check(value, tuple(path))
    return value


def _check(value: object, path: tuple[str | int, ...]) -> None:
    if isinstance(value, str):
        if not value.isascii() and _SURROGATE.search(value):
            raise _error(path, "holds a lone surrogate, which is not valid Unicode.")
    elif isinstance(value, float):
        if not math.isfinite(value):
            raise _error(path, f"must be a finite number, got {value}.")
    elif len(path) >= MAX_JSON_DEPTH:
        raise _too_deep(path[:1])
    elif isinstance(value, dict):
        for key, item in value.items():
            _check(key, path)
            _check(item, (*path, key))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            if type(item) is not int:  # token ids come by the hundred thousand
                _check(item, (*path, index))


def _too_deep(path: Path) -> InvalidRequestError:
    return _error(path, f"is nested more than {MAX_JSON_DEPTH} levels deep.")


def _error(path: Path, problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"{_name(path)} {problem}", _name(path) if path else None)


def _name(path: Path) -> str:
    parts = (f"[{part}]" if isinstance(part, int) else f".{part[:64]}" for part in path)
    return "".join(parts).removeprefix(".") if path else "The body"
