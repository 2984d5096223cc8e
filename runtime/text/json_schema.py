"""Prepares a JSON Schema for llguidance, which enforces most keywords but not all."""

import functools
import json
import logging
import re
import threading
from collections.abc import Mapping
from typing import Any

from pagejax.errors import InvalidRequestError, check_text, refuse
from pagejax.runtime.text.schema_rewrites import Schema, normalise, relax, validate

logger = logging.getLogger(__name__)

MAX_GRAMMAR_CHARS = 100_000
_ESCAPE = re.compile(r"\\u[dD][89abAB]..\\u....|\\u....|\\.")
_LONGEST_ESCAPE = 12

# The spacing of the chat templates. With free spacing a weak model can write blanks for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

_warning_lock = threading.Lock()


def enforceable(schema: Mapping[str, Any], *, strict: bool, field: str) -> Schema:
    """A copy of `schema` that llguidance compiles, with its options set. Errors and the warning name `field`.

    A keyword that llguidance cannot enforce is refused if `strict`. Otherwise it is relaxed, and the
    first use of the schema logs a warning. Lark that holds the result is a `grammar.GeneratedGrammar`.
    """
    text = schema_text(schema, field)
    try:
        prepared, relaxed = _prepare(text)
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{field} is not a valid schema: {str(error)[:500]}", field) from None
    if relaxed and strict:
        message = f"{field} is strict, but this cannot be enforced: {relaxed}. Remove it, or turn strict off."
        raise InvalidRequestError(message, field)
    if relaxed:
        with _warning_lock:
            _warn_once(hash(text), field, relaxed)
    return dict(json.loads(prepared))


def schema_text(schema: object, field: str) -> str:
    """A schema as JSON text, if it is within the limit. An escape counts as the character it stands for."""
    if isinstance(schema, Mapping):
        try:
            schema = json.dumps(dict(schema), ensure_ascii=False, separators=(",", ":"))
        except (ValueError, TypeError, RecursionError) as error:
            raise InvalidRequestError(f"{field} is not JSON: {str(error)[:500]}", field) from None
    if not isinstance(schema, str):
        refuse(field, "a JSON Schema in a dict or a string, such as a model's model_json_schema()", schema)
    text = check_text(field, schema)
    if len(text) > MAX_GRAMMAR_CHARS:
        may_fit = len(text) <= MAX_GRAMMAR_CHARS * _LONGEST_ESCAPE
        check_size(len(_ESCAPE.sub("_", text) if may_fit else text), field)
    return text


def check_size(num_chars: int, field: str) -> None:
    if num_chars > MAX_GRAMMAR_CHARS:
        message = f"{field} has {num_chars} characters, and the limit is {MAX_GRAMMAR_CHARS}."
        raise InvalidRequestError(message, field)


@functools.lru_cache(maxsize=4096)
def _warn_once(schema_hash: int, field: str, relaxed: str) -> None:
    logger.warning("A schema in %s is relaxed, and answers may break it at: %s.", field, relaxed)


@functools.lru_cache(maxsize=256)
def _prepare(text: str) -> tuple[str, str]:
    """The schema to compile, and in words what had to be relaxed for that."""
    schema = json.loads(text)
    options = schema.get("x-guidance", {})
    if not isinstance(options, dict):
        raise ValueError("x-guidance must be an object")
    # Leniency turns what llguidance cannot enforce into warnings, so only a broken schema is an error.
    schema["x-guidance"] = _SPACING | options | {"lenient": True, "coerce_one_of": True}
    normalise(schema)
    places: dict[str, list[str]] = {}
    for keyword, path in relax(schema):
        places.setdefault(keyword, []).append(path)
    is_error, complaints = validate(schema)
    if is_error:
        raise ValueError(complaints[0])
    relaxed = [
        f"{keyword} at {paths[0]!r:.200}" + (f" and {len(paths) - 1} more" if paths[1:] else "")
        for keyword, paths in places.items()
    ]
    relaxed += [f"{complaint!r:.200}" for complaint in complaints if not complaint.startswith("oneOf")]
    return json.dumps(schema), "; ".join(relaxed[:20])
