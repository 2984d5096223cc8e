"""Prepares a JSON Schema for llguidance, which enforces most keywords but not all."""

import bisect
import functools
import json
import logging
import re
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from llguidance import LLMatcher

from pagejax.errors import InvalidRequestError, check_text

logger = logging.getLogger(__name__)

Schema = dict[str, Any]

MAX_GRAMMAR_CHARS = 100_000
_ESCAPE = re.compile(r"\\u[dD][89abAB]..\\u....|\\u....|\\.")
_LONGEST_ESCAPE = 12

# The spacing of the chat templates. With free spacing a weak model can write blanks for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

# Where llguidance looks for further schemas.
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_MAP_TO_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")

_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_ALWAYS_TRUE = {"uniqueItems": [False], "propertyNames": [True, {}, {"type": "string"}], "not": [False]}
_LOOKAROUND_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.DOTALL)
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
            schema = json.dumps(dict(schema), ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        except (ValueError, TypeError, RecursionError) as error:
            raise InvalidRequestError(f"{field} is not JSON: {str(error)[:500]}", field) from None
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
    places: dict[str, list[str]] = {}
    is_error, complaints = _validate(schema)
    if complaints:
        for path, node in _walk(schema, "#"):
            for keyword in _relax(node):
                places.setdefault(keyword, []).append(path)
        is_error, complaints = _validate(schema)
    if is_error:
        raise ValueError(complaints[0])
    if _overlaps(complaints):
        places["oneOf, whose branches may overlap,"] = [_first_overlap(schema)]
    relaxed = [
        f"{keyword} at {paths[0]!r:.200}" + (f" and {len(paths) - 1} more" if paths[1:] else "")
        for keyword, paths in places.items()
    ]
    relaxed += [f"{complaint!r:.200}" for complaint in complaints if not _overlaps([complaint])]
    return json.dumps(schema), "; ".join(relaxed[:20])


def _validate(schema: Schema) -> tuple[bool, list[str]]:
    """Whether llguidance refuses the schema, and its error or its warnings."""
    grammar = LLMatcher.grammar_from_json_schema(json.dumps(schema))
    try:
        return LLMatcher.validate_grammar_with_warnings(grammar)
    except BaseException as error:  # a panic, as when it quotes a long non-ASCII value, is no Exception
        if type(error).__name__ != "PanicException":
            raise
        return True, [str(error)]


def _complaint(schema: Schema) -> str:
    return "".join(_validate(schema)[1])


def _walk(node: object, path: str) -> Iterator[tuple[str, Schema]]:
    """Each schema in `node` with its JSON pointer. It looks into one after the caller has changed it."""
    if isinstance(node, list):
        for index, each in enumerate(node):
            yield from _walk(each, f"{path}/{index}")
    elif isinstance(node, dict):
        yield path, node
        for keyword, value in node.items():
            if keyword in _HOLD_SCHEMAS:
                yield from _walk(value, f"{path}/{keyword}")
            elif keyword in _MAP_TO_SCHEMAS and isinstance(value, dict):
                for name, each in value.items():
                    yield from _walk(each, f"{path}/{keyword}/{name.replace('~', '~0').replace('/', '~1')}")


def _relax(node: Schema) -> Iterator[str]:
    """Loosens or removes the keywords of one schema that llguidance cannot enforce, and names them."""
    if node.get("not") in ({}, True):  # how zod writes "never"
        node.clear()
        node["enum"] = []
    for keyword, value in list(node.items()):
        if value in _ALWAYS_TRUE.get(keyword, ()):
            del node[keyword]
        elif _is_unimplemented(keyword):
            del node[keyword]
            yield keyword
    yield from _relax_string(node)
    for keyword in _BOUNDS:
        if type(bound := node.get(keyword)) in (int, float) and _complaint({keyword: bound}):
            del node[keyword]
            yield keyword
    yield from _relax_object(node)


@functools.lru_cache(maxsize=256)
def _is_unimplemented(keyword: str) -> bool:
    return _complaint({keyword: True}).startswith("Unimplemented keys")


def _relax_string(node: Schema) -> Iterator[str]:
    name = node.get("format")
    if isinstance(name, str) and _complaint({"format": name}):
        del node["format"]
        if re.fullmatch(r"uuid\d", name):
            node["format"] = "uuid"
        if "string" in str(node.get("type", "string")):  # such as int32, of a number, says nothing
            yield f"format {name!r:.40}"
    pattern = node.get("pattern")
    if isinstance(pattern, str) and "not supported" in _complaint({"pattern": pattern}):
        node["pattern"] = _without_lookarounds(pattern)
        if _complaint({"pattern": node["pattern"]}):
            del node["pattern"]
        yield "pattern"


def _without_lookarounds(pattern: str) -> str:
    """A regex that matches all that `pattern` does: an assertion can only narrow it."""
    kept, depth = [], 0
    for token in _LOOKAROUND_TOKEN.findall(pattern):
        if depth or token.startswith("(?"):
            depth += token.startswith("(") - (token == ")")
        elif token not in (r"\b", r"\B"):
            kept.append(token)
    return "".join(kept)


def _relax_object(node: Schema) -> Iterator[str]:
    patterns = node.get("patternProperties")
    if isinstance(patterns, dict) and re.search(
        "not supported|not disjoint", _complaint({"patternProperties": dict.fromkeys(patterns, True)})
    ):
        del node["patternProperties"]
        node.pop("additionalProperties", None)  # or it would now hold for the keys of the patterns too
        yield "patternProperties"
    counts = {keyword: node[keyword] for keyword in ("minProperties", "maxProperties") if keyword in node}
    if counts and isinstance(node.get("properties"), dict):
        outline = {keyword: node[keyword] for keyword in ("required",) if keyword in node} | {
            "properties": dict.fromkeys(node["properties"], True),
            "additionalProperties": node.get("additionalProperties") is not False,
        }
        if "only supported" in _complaint(outline | counts):
            for keyword in counts:
                del node[keyword]
                yield keyword


def _overlaps(complaints: list[str]) -> bool:
    return any(complaint.startswith("oneOf") for complaint in complaints)


def _first_overlap(schema: Schema) -> str:
    """The place of a oneOf that llguidance must treat as anyOf. It does not say which, so this bisects."""
    paths = [path for path, node in _walk(schema, "#") if "oneOf" in node]

    def overlaps_up_to(last: int) -> bool:
        trial = json.loads(json.dumps(schema))
        for node in [node for _, node in _walk(trial, "#") if "oneOf" in node][last + 1 :]:
            node["anyOf"] = node.pop("oneOf")
        return _overlaps(_validate(trial)[1])

    return paths[bisect.bisect_left(range(len(paths) - 1), True, key=overlaps_up_to)] if paths else "#"
