"""Reads tool calls in any `ToolFormat`, and gives their arguments as JSON while the model writes them."""

import ast
import contextlib
import functools
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from pagejax.runtime.text.answers.events import CallDelta
from pagejax.runtime.text.answers.formats import GEMMA_QUOTE, ToolFormat
from pagejax.runtime.text.answers.schema_types import Schema, is_of_type, type_of_key
from pagejax.runtime.text.answers.stream import BLANKS, Parse, TextStream

_PLACEHOLDERS = {"$name": r"(?P<name>[\w.:-]+)", "$key": r"(?P<key>[^<>\n]+)", "$index": r"\d+"}
_NAME_FIRST = r'\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'
_BEFORE_ARGUMENTS = {
    "json": r"(?=\{)",
    "gemma": r"(?=\{)",
    "tags": "(?=<)",
    "python": r"\((?=\s*(?:\)|[^\s=(),]+\s*=))",
}
_WORD = r"[^<{}\[\],:]++"
_GEMMA_PART = rf"(?P<quote>{re.escape(GEMMA_QUOTE)})|(?P<sign>[{{}}\[\],:])|(?P<word>{_WORD})(?=(?P<next>.))"
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


class CallReader:
    """What is no call of one of `schemas` stays in the stream. A cut-off call keeps incomplete arguments."""

    def __init__(
        self,
        tool_format: ToolFormat,
        schemas: Mapping[str, Schema],
        parallel: bool,
        stream: TextStream,
        emit: Callable[[CallDelta], None],
    ) -> None:
        self.num_calls = 0
        self._format, self._schemas, self._parallel = tool_format, schemas, parallel
        self._stream, self._emit_delta = stream, emit
        self._is_kept = True

    def read(self) -> Parse[bool]:
        """Reads the calls that stand next, if any do."""
        tool_format, stream, has_calls = self._format, self._stream, False
        is_opened = not tool_format.before or (yield from stream.look(loose(tool_format.before)))
        while (is_opened or tool_format.openers[1:]) and (yield from self._call()):
            has_calls = True
            yield from self._drop(tool_format.tail)
        stream.position = 0
        if has_calls and tool_format.after:
            yield from self._drop(tool_format.after)
        return has_calls

    def _drop(self, closers: str) -> Parse[None]:
        for closer in _pieces(closers):
            yield from self._stream.look(re.escape(closer), or_start=True)
        yield from self._stream.look_past(BLANKS + ";,")
        self._stream.cut()

    def _call(self) -> Parse[bool]:
        tool_format, stream = self._format, self._stream
        head = _with_groups(tool_format.head_pattern) if tool_format.head_pattern else loose(tool_format.head)
        if tool_format.arguments == "object":
            return bool((yield from stream.look(rf"{head}\s*(?=\{{)")) and (yield from self._object()))
        match = yield from stream.look(rf"{head}\s*{_BEFORE_ARGUMENTS[tool_format.arguments]}")
        if not match or match["name"] not in self._schemas:
            return False
        self._start(match["name"])
        if tool_format.arguments == "json":
            yield from stream.look_past_value(self._emit)
        elif tool_format.arguments == "tags":
            yield from self._tags(self._schemas[match["name"]])
        else:
            yield from self._gemma() if tool_format.arguments == "gemma" else self._python()
        return True

    def _start(self, name: str) -> None:
        self._stream.cut()
        self._is_kept = self._parallel or self.num_calls == 0
        if self._is_kept:
            self._emit_delta(CallDelta(self.num_calls, name, ""))
            self.num_calls += 1

    def _emit(self, arguments: str) -> None:
        if arguments and self._is_kept:
            self._emit_delta(CallDelta(self.num_calls - 1, None, arguments))

    def _object(self) -> Parse[bool]:
        stream, start = self._stream, self._stream.position
        if (match := (yield from stream.look(_NAME_FIRST))) and match[1] in self._schemas:
            self._start(match[1])
            yield from stream.look_past_value(self._emit)
            yield from stream.look_past_value(lambda other_keys: None, depth=1)
            return True
        stream.position = start  # the keys came in another order, or this is no call
        yield from stream.look_past_value()
        try:
            call = json.loads(stream.text[start : stream.position])
        except (ValueError, RecursionError):
            return False
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters"))
        if arguments is None and len(call) == 1 and self._format.openers:
            arguments = {}
        if not isinstance(name, str) or name not in self._schemas or not isinstance(arguments, dict):
            return False
        self._start(name)
        self._emit(json.dumps(arguments))
        return True

    def _tags(self, schema: Schema) -> Parse[None]:
        stream, separator = self._stream, ""
        opener, _, closer = self._format.pair.partition("$value")
        line_end = r"(?:\n|(?=[^\n]))" if opener.endswith("\n") else ""
        self._emit("{")
        while match := (yield from stream.look(loose(opener) + line_end)):
            stream.cut()
            key = match["key"].strip()
            self._emit(f"{separator}{_json(key)}: ")
            types, ends, separator = type_of_key(schema, key), value_ends(self._format), ", "
            if types == {"string"}:
                is_closed = yield from self._string(ends)
            else:
                parts: list[str] = []
                is_closed = bool((yield from stream.until(ends, parts.append, blanks="")))
                self._emit(_typed("".join(parts), types) if is_closed else "")
            if not is_closed:
                return
            yield from stream.look(loose(closer))
        if (yield from stream.look("(?=</[^>]*>)")):
            self._emit("}")

    def _string(self, ends: tuple[str, ...]) -> Parse[bool]:
        self._emit('"')
        end = yield from self._stream.until(ends, lambda text: self._emit(_json(text)[1:-1]), blanks="")
        self._emit('"' if end else "")
        return end is not None

    def _gemma(self) -> Parse[None]:
        stream, depth = self._stream, 0
        while match := (yield from stream.look(f"(?s){_GEMMA_PART}")):
            stream.cut()
            if match["quote"]:
                if (yield from self._string((GEMMA_QUOTE,))):
                    stream.position = len(GEMMA_QUOTE)
            elif word := match["word"]:
                self._emit(_json(word.strip()) if match["next"] == ":" else _typed(word.strip(), set()))
            else:
                sign = match["sign"]
                self._emit(sign + " " * (sign in ",:"))
                if not (depth := depth + (sign in "{[") - (sign in "]}")):
                    return

    def _python(self) -> Parse[None]:
        stream, separator = self._stream, ""
        self._emit("{")
        while match := (yield from stream.look(r",?\s*([^\s=(),<]+)\s*=")):
            stream.cut()
            if not (yield from stream.look_past_value(python=True)):
                stream.cut()
                return
            self._emit(f"{separator}{_json(match[1])}: {_typed(stream.cut().strip(), set(), quoted=True)}")
            separator = ", "
        if (yield from stream.look(r",?\s*\)")):
            self._emit("}")


def value_ends(tool_format: ToolFormat) -> tuple[str, ...]:
    """What ends a value in tags. Where each has its line, models forget the closer before the next line."""
    opener, _, closer = tool_format.pair.partition("$value")
    if not closer.startswith("\n"):
        return (closer,)
    return closer, closer.strip(), opener.partition("$key")[0], "\n" + _pieces(tool_format.tail)[0]


@functools.cache
def loose(text: str) -> str:
    """A pattern for a format's text, with any blanks around its markers."""
    return r"\s*".join(_with_groups(re.escape(piece).replace(r"\$", "$")) for piece in _pieces(text))


@functools.cache
def _pieces(text: str) -> list[str]:
    return [piece for piece in re.split(r"(<[^<>]*>|\[[A-Z_]+\])|\s+", text) if piece]


def _with_groups(pattern: str) -> str:
    return re.sub(r"\$[a-z]+", lambda match: _PLACEHOLDERS[match[0]], pattern)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def _typed(text: str, types: set[str], quoted: bool = False) -> str:
    """JSON for a value as JSON or Python writes it. What is of none of `types` is the string that it says."""
    word = _PYTHON_WORDS.get(text.strip(), text.strip())
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = parse(word)
            if (quoted or not isinstance(value, str)) and is_of_type(value, types):
                checked = _json(value).encode().decode()  # no NaN, no set, no lone surrogate
                return word if parse is json.loads else checked
    return _json(text)
