"""Lark for one function's arguments. llguidance enforces JSON itself, and these rules spell out the rest."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from pagejax.runtime.text.answers.calls import value_ends
from pagejax.runtime.text.answers.formats import GEMMA_QUOTE, ToolFormat
from pagejax.runtime.text.answers.lark import ANY_TEXT, Lark
from pagejax.runtime.text.answers.schema_types import Schema, alternatives, listed_values, types_of

_ALL_TYPES = ("string", "number", "boolean", "null", "array", "object")
_ANY_KEY = "/[A-Za-z_][A-Za-z0-9_.-]{0,63}/"
_SHARED_KEYWORDS = ("$defs", "definitions", "x-guidance")
# What only llguidance's own JSON can enforce.
_BEYOND_THESE_RULES = {
    "allOf",
    "format",
    "patternProperties",
    "minProperties",
    "maxProperties",
    "prefixItems",
}
_ASCII_CLASSES = {r"\d": "[0-9]", r"\w": "[A-Za-z0-9_]"}  # as in ECMAScript
_MOST_ITEMS = 256  # of a bounded array, which is written out


class ArgumentRules:
    def __init__(self, lark: Lark, tool_format: ToolFormat, root: Schema) -> None:
        self.relaxed: set[str] = set()  # the keywords that were left out
        self._lark, self._format, self._root = lark, tool_format, root
        self._gemma_rules: dict[str, str] = {}

    def arguments(self, name: str) -> str:
        root = self._root
        match self._format.arguments:
            case "object":
                # Cut as JSON is: the lexer is greedy, so one long literal would shut out an answer in JSON.
                header = ["{", '"name"', ": ", f'"{name}"', ", ", f'"{self._format.pair}"', ": "]
                return f'{" ".join(map(json.dumps, header))} {self._json(root)} "}}"'
            case "json":
                return self._json(root)
            case "gemma":
                return self._gemma(root)
            case "python":
                return f'"(" {self._keyed(self._python_pair, ", ")} ")"'
        return self._keyed(self._tag_pair, "")

    def _keyed(self, pair: Callable[[str, Any], str], separator: str) -> str:
        options = alternatives(self._root, self._root)
        return self._lark.rule(*(self._pairs(each, pair, separator) for each in options))

    def _pairs(self, schema: Schema, pair: Callable[[str, Any], str], separator: str) -> str:
        """The keys in the schema's order, as in llguidance. Only an object that lists none is open."""
        lark, comma = self._lark, self._lark.literal(separator)
        self.relaxed |= _BEYOND_THESE_RULES & schema.keys()
        required, others = schema.get("required", ()), schema.get("additionalProperties", True)
        properties = dict(schema.get("properties", {}))
        properties |= {key: others for key in required if key not in properties}
        if not properties and others is not False:
            each = lark.rule(pair(_ANY_KEY, others))
            return lark.rule(f"({each} ({comma} {each})*)?")
        first, later = [""], ""  # from some key on: with no key before it, and with one
        for key, value in reversed(properties.items()):
            if value is False:
                continue
            each = lark.rule(pair(json.dumps(key, ensure_ascii=False), value))
            first = [f"{each} {later}", *([] if key in required else first)]
            later = lark.rule(f"({comma} {each}){'' if key in required else '?'} {later}")
        return lark.rule(*first)

    def _python_pair(self, key: str, schema: Any) -> str:
        return f'{key} "=" {self._json(schema)}'

    def _tag_pair(self, key: str, schema: Any) -> str:
        lark = self._lark
        start, middle, end = re.split(r"\$key|\$value", self._format.pair)
        values = []
        for each in alternatives(schema, self._root):
            types = types_of(each) or {"string"}
            if "string" in types:
                values.append(lark.text_and(self._string(each, value_ends(self._format)), end))
            if types - {"string"}:
                values.append(f"{self._json(_without_strings(each))} {lark.literal(end)}")
        return f"{lark.literal(start)} {key} {lark.literal(middle)} {lark.rule(*values)}"

    def _gemma(self, schema: Any) -> str:
        key = json.dumps(schema)
        if key not in self._gemma_rules:
            name = self._gemma_rules[key] = self._lark.reserve()
            options = alternatives(schema, self._root)
            self._lark.rule(*(rule for each in options for rule in self._gemma_values(each)), name=name)
        return self._gemma_rules[key]

    def _gemma_values(self, schema: Schema) -> list[str]:
        lark, rules = self._lark, []
        if (values := listed_values(schema)) is not None:
            return [lark.literal(_as_gemma(value)) for value in values]
        for kind in types_of(schema) or _ALL_TYPES:
            if kind == "string":
                text = lark.text_and(self._string(schema, (GEMMA_QUOTE,)), GEMMA_QUOTE)
                rules.append(f"{lark.literal(GEMMA_QUOTE)} {text}")
            elif kind == "object":
                ordered = {**schema, "properties": dict(sorted(schema.get("properties", {}).items()))}
                pairs = self._pairs(ordered, lambda key, value: f'{key} ":" {self._gemma(value)}', ",")
                rules.append(f'"{{" {pairs} "}}"')
            elif kind == "array":
                rules.append(f'"[" {self._gemma_items(schema)} "]"')
            else:
                rules.append(self._json({**schema, "type": kind}))
        return rules

    def _gemma_items(self, schema: Schema) -> str:
        self.relaxed |= _BEYOND_THESE_RULES & schema.keys()
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if max(least, most or 0) > _MOST_ITEMS:
            self.relaxed.add(f"minItems or maxItems above {_MOST_ITEMS}")
            least, most = min(least, _MOST_ITEMS), None
        if most == 0 or schema.get("items") is False:
            return ""
        item = self._gemma(schema.get("items", True))
        more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}'
        return f"({item} {more}){'' if least else '?'}"

    def _string(self, schema: Schema, ends: tuple[str, ...]) -> str:
        """A terminal for a string as it is, with no quotes and no escapes."""
        self.relaxed |= _BEYOND_THESE_RULES & schema.keys()
        parts = [self._lark.text_without(ends)]
        if (values := listed_values(schema)) is not None:
            strings = (json.dumps(value, ensure_ascii=False) for value in values if isinstance(value, str))
            parts.append(f"({' | '.join(strings)})")
        if "minLength" in schema or "maxLength" in schema:
            parts.append(f"/(?s:.){{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}/")
        if "pattern" in schema:
            parts.append(self._pattern(schema["pattern"]))
        return self._lark.terminal(" & ".join(parts))

    def _pattern(self, pattern: str) -> str:
        """A schema's pattern is searched for. Anchors are understood at its two ends only."""
        has_start, has_end = pattern.startswith("^"), pattern.endswith("$") and not pattern.endswith("\\$")
        body = pattern[has_start : len(pattern) - has_end]
        bare = re.sub(r"\\.|\[(?:\\.|[^\]\\])*\]", "", body)
        if "^" in bare or "$" in bare:
            self.relaxed.add("a pattern with an anchor inside")
            return ANY_TEXT
        body = re.sub(r"\\.|[/\n]", lambda match: {"/": r"\/", "\n": r"\n"}.get(match[0], match[0]), body)
        body = re.sub(r"\\.", lambda match: _ASCII_CLASSES.get(match[0], match[0]), body)
        return f"({'' if has_start else ANY_TEXT} /{body or '(?:)'}/ {'' if has_end else ANY_TEXT})"

    def _json(self, schema: Any) -> str:
        shared = {keyword: self._root[keyword] for keyword in _SHARED_KEYWORDS if keyword in self._root}
        return self._lark.rule("%json " + json.dumps(shared | (schema if isinstance(schema, dict) else {})))


def _without_strings(schema: Schema) -> Schema:
    if (values := listed_values(schema)) is None:
        return dict(schema)
    return {"enum": [value for value in values if not isinstance(value, str)]}


def _as_gemma(value: Any) -> str:
    if isinstance(value, str):
        return GEMMA_QUOTE + value + GEMMA_QUOTE
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_as_gemma(each)}" for key, each in sorted(value.items())) + "}"
    return "[" + ",".join(map(_as_gemma, value)) + "]" if isinstance(value, list) else json.dumps(value)
