"""Changes a JSON Schema in place, to the nearest one that llguidance compiles."""

import bisect
import functools
import json
import math
import re
import urllib.parse
from collections.abc import Iterator
from typing import Any

from llguidance import LLMatcher

Schema = dict[str, Any]

_UNIONS = ("anyOf", "oneOf", "allOf")
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", *_UNIONS)
_MAP_TO_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_CONSTRAINTS = {
    "type",
    "const",
    "enum",
    "required",
    "format",
    "pattern",
    "properties",
    "patternProperties",
    "$ref",
    *_HOLD_SCHEMAS,
    *_BOUNDS,
    *_COUNTS,
}
_ALWAYS_TRUE: dict[str, list[Any]] = {
    "uniqueItems": [False],
    "propertyNames": [True, {}, {"type": "string"}],
    "properties": [[]],
    "type": ["any"],  # how transformers and smolagents write Any
    "minimum": [-math.inf],
    "maximum": [math.inf],
    "exclusiveMinimum": [-math.inf],
    "exclusiveMaximum": [math.inf],
}
# What JavaScript has and Python lacks: "any character", named groups, and some escapes.
_JAVASCRIPT_ONLY = re.compile(r"\[\^\]|(?<=\()\?<\w+>|\\k<\w+>|\\c[A-Za-z]|\\[pPu]\{[\w=]+\}")
_REGEX_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.DOTALL)


def normalise(root: Schema) -> None:
    """Respells what llguidance would stumble over. Whatever fits the result fits the original."""
    for keyword in ("$schema", "$id"):
        if isinstance(name := root.get(keyword), str) and _complaint({keyword: name}):
            del root[keyword]
    for _, node in _walk(root):
        if node.get("not") in ({}, True):  # how zod writes "never"
            del node["not"]
            node["enum"] = []
        if isinstance(reference := node.get("$ref"), str):  # to such names as Page<User>
            node["$ref"] = urllib.parse.quote(reference, safe="#/%:$?=&@")
        _settle_tags(root, node)
        _close_narrow_range(node)
        # Beside a recursive reference, llguidance refuses even a keyword that it ignores elsewhere.
        refers = node is not root and not node.keys().isdisjoint(("$ref", *_UNIONS))
        for keyword, value in list(node.items()):
            if (
                keyword in ("default", "examples")  # pydantic may write Infinity in them
                or (value is None and keyword != "const")  # an unset field of a typed client
                or value in _ALWAYS_TRUE.get(keyword, ())
                or (refers and _is_annotation(keyword))
            ):
                del node[keyword]
            elif keyword in _COUNTS and isinstance(value, float) and value.is_integer():
                node[keyword] = int(value)


def relax(root: Schema) -> Iterator[tuple[str, str]]:
    """Loosens or removes what llguidance cannot enforce. Yields each such keyword with its place."""
    for path, node in _walk(root):
        yield from ((keyword, path) for keyword in _relax_long_integers(node))
    if not _complaint(root):
        return
    for path, node in _walk(root):
        for relax_some in (_relax_unimplemented, _relax_string, _relax_number, _relax_object):
            yield from ((keyword, path) for keyword in relax_some(node))
    tried = set()
    while (circle := re.match("circular references.*?(#.*)", _complaint(root))) and circle[1] not in tried:
        tried.add(circle[1])
        yield from _relax_circle(root, circle[1])
    if _has_overlap(root):
        yield "oneOf, whose branches may overlap,", _first_overlap(root)


def validate(schema: Schema) -> tuple[bool, list[str]]:
    """Whether llguidance refuses the schema, and its error or its warnings."""
    grammar = LLMatcher.grammar_from_json_schema(json.dumps(schema, allow_nan=False))
    try:
        return LLMatcher.validate_grammar_with_warnings(grammar)
    except BaseException as error:  # a panic, as when it quotes a long non-ASCII value, is no Exception
        if type(error).__name__ != "PanicException":
            raise
        return True, [str(error)]


def _complaint(schema: Schema) -> str:
    return "".join(validate(schema)[1])


def _walk(root: Schema, start: str = "#") -> Iterator[tuple[str, Schema]]:
    """Each schema that `start` leads to, with its pointer. It looks into one after the caller changed it."""
    pending, seen = [(start, _resolve(root, start))], set()
    while pending:
        path, node = pending.pop()
        if isinstance(node, list):
            pending += reversed([(f"{path}/{index}", each) for index, each in enumerate(node)])
        elif isinstance(node, dict) and id(node) not in seen:
            seen.add(id(node))
            yield path, node
            for keyword, value in reversed(node.items()):
                if keyword == "$ref":
                    pending.append((urllib.parse.unquote(str(value)), _resolve(root, value)))
                elif keyword in _HOLD_SCHEMAS:
                    pending.append((f"{path}/{keyword}", value))
                elif keyword in _MAP_TO_SCHEMAS and isinstance(value, dict):
                    pending += [(f"{path}/{keyword}/{name}", each) for name, each in reversed(value.items())]


def _resolve(root: Schema, reference: object) -> Any:
    """What a reference within the document points at, or None."""
    if not isinstance(reference, str) or reference.split("/")[0] != "#":
        return None
    node: Any = root
    try:
        for step in urllib.parse.unquote(reference).split("/")[1:]:
            node = node[int(step) if isinstance(node, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, ValueError, TypeError):
        return None
    return node


def _target(root: Schema, node: object) -> Any:
    return _resolve(root, node["$ref"]) if isinstance(node, dict) and "$ref" in node else node


def _settle_tags(root: Schema, union: Schema) -> None:
    """A discriminated union needs its tag written, even where that has a default. Then it cannot overlap."""
    match union:
        case {"discriminator": {"propertyName": str(name)}, "oneOf": list(branches)} if "anyOf" not in union:
            targets, tags = [_target(root, branch) for branch in branches], []
        case _:
            return
    for target in targets:
        match target:
            case {"type": "object", "properties": dict(fields)} if isinstance(
                target.get("required", []), list
            ):
                match _target(root, fields.get(name)):
                    case {"const": tag}:
                        tags.append(tag)
                        continue
                    case {"enum": list(several)}:
                        tags += several
                        continue
        return
    if all(isinstance(tag, str | int) for tag in tags) and len(set(tags)) == len(tags):
        union["anyOf"] = union.pop("oneOf")
        for target in targets:
            if name not in target.setdefault("required", []):
                target["required"].append(name)


def _close_narrow_range(node: Schema) -> None:
    """In a range narrower than 1, llguidance admits a whole bound that is exclusive. This steps inside it."""
    low, high = (node.get(f"exclusive{end}", node.get(end.lower())) for end in ("Minimum", "Maximum"))
    if not (isinstance(low, int | float) and isinstance(high, int | float) and low < high < low + 1):
        return
    digits = 6 - math.floor(math.log10(high - low))
    for end, bound, sign in (("Minimum", low, 1), ("Maximum", high, -1)):
        if type(node.get(f"exclusive{end}")) in (int, float) and bound == int(bound):
            node[f"exclusive{end}"] = round(bound + sign / 10**digits, digits)


def _is_annotation(keyword: str) -> bool:
    names_schemas = keyword.startswith("$") or keyword in ("id", "definitions")
    return not (names_schemas or keyword in _CONSTRAINTS or _is_unimplemented(keyword))


@functools.lru_cache(maxsize=256)
def _is_unimplemented(keyword: str) -> bool:
    return _complaint({keyword: True}).startswith("Unimplemented keys")


def _relax_unimplemented(node: Schema) -> Iterator[str]:
    for keyword in list(filter(_is_unimplemented, node)):
        del node[keyword]
        yield keyword


def _relax_long_integers(node: Schema) -> Iterator[str]:
    """llguidance would round them to floats without a word, and then force another number."""
    for keyword, values in (("const", [node.get("const")]), ("enum", node.get("enum"))):
        if isinstance(values, list) and any(type(each) is int and abs(each) > 2**53 for each in values):
            del node[keyword]
            if all(type(each) is int for each in values):
                node["type"] = "integer"
            yield f"{keyword}, with an integer beyond 2**53,"


def _relax_number(node: Schema) -> Iterator[str]:
    kind = "integer" if node.get("type") == "integer" else "number"
    for keyword in _BOUNDS:
        bound = node.get(keyword)
        if type(bound) in (int, float) and re.search(
            "Failed to generate|too many digits|too large", _complaint({"type": kind, keyword: bound})
        ):
            del node[keyword]
            yield keyword


def _relax_string(node: Schema) -> Iterator[str]:
    name = node.get("format")
    if isinstance(name, str) and _complaint({"format": name}):
        del node["format"]
        if re.fullmatch(r"uuid\d", name):
            node["format"] = "uuid"
        if "string" in str(node.get("type", "string")):  # such as int32, of a number, says nothing
            yield f"format {name!r:.40}"
    pattern = node.get("pattern")
    if isinstance(pattern, str) and _is_of_another_dialect(pattern):
        node["pattern"] = _without_lookarounds(pattern)
        if _complaint({"pattern": node["pattern"]}):
            del node["pattern"]
        yield "pattern"


def _is_of_another_dialect(pattern: str) -> bool:
    """Whether this is a regex, of JavaScript or Python, that llguidance cannot read. A broken one is not."""
    if not (complaint := _complaint({"pattern": pattern})):
        return False
    try:
        return "not supported" in complaint or bool(re.compile(_JAVASCRIPT_ONLY.sub("a", pattern)))
    except (re.error, OverflowError):
        return False


def _without_lookarounds(pattern: str) -> str:
    """A regex that matches all that `pattern` does: an assertion can only narrow it."""
    kept, depth = [], 0
    for token in _REGEX_TOKEN.findall(pattern):
        if depth or token.startswith("(?"):
            depth += token.startswith("(") - (token == ")")
        elif token not in (r"\b", r"\B"):
            kept.append("$" if token == r"\Z" else token)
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


def _relax_circle(root: Schema, reference: str) -> Iterator[tuple[str, str]]:
    """Within the schema at `reference`, a reference back to it has to stand alone."""
    circle = _resolve(root, reference)
    for path, node in _walk(root, reference):
        for holder in ("$ref", *_UNIONS):
            branches = [node] if holder == "$ref" else node.get(holder)
            if not isinstance(branches, list):
                continue
            if not (
                back := [each for each in branches if _target(root, each) is circle and each is not circle]
            ):
                continue
            targets = [_target(root, each) for each in branches]
            if all(isinstance(each, dict) and each.get("type") == node.get("type") for each in targets):
                node.pop("type", None)
            for keyword in sorted(node.keys() & _CONSTRAINTS - {holder}):
                del node[keyword]
                yield f"{keyword}, beside a recursive $ref,", path
            if holder == "allOf" and len(branches) > 1:
                node[holder] = back[:1]
                yield "allOf, around a recursive $ref,", path


def _has_overlap(root: Schema) -> bool:
    return any(complaint.startswith("oneOf") for complaint in validate(root)[1])


def _first_overlap(root: Schema) -> str:
    """The place of a oneOf that llguidance must treat as anyOf. It does not say which, so this bisects."""
    paths = [path for path, node in _walk(root) if "oneOf" in node]

    def overlaps_up_to(last: int) -> bool:
        trial = json.loads(json.dumps(root))
        for node in [node for _, node in _walk(trial) if "oneOf" in node][last + 1 :]:
            node["anyOf"] = node.pop("oneOf")
        return _has_overlap(trial)

    return paths[bisect.bisect_left(range(len(paths) - 1), True, key=overlaps_up_to)] if paths else "#"
