"""Tool calls in a model's own text format: a parser that reads them, and a grammar that forces them."""

import dataclasses
import json
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """A call is the JSON object {"name": ..., arguments_key: {...}}, with markers around it."""

    arguments_key: str
    opener: str
    closer: str | None  # None: the opener is optional, and only a whole answer can be a call
    template_signs: tuple[str, ...]  # a chat template that holds all of these asks for this format


TOOL_FORMATS = {
    "hermes": ToolFormat(
        arguments_key="arguments",
        opener="<tool_call>",
        closer="</tool_call>",
        template_signs=("<tool_call>", '"arguments'),
    ),
    "llama3_json": ToolFormat(
        arguments_key="parameters",
        opener="<|python_tag|>",
        closer=None,
        template_signs=("<|start_header_id|>", '"parameters'),
    ),
}
THINKING_MARKERS = ("<think>", "</think>")


def detect_tool_format(chat_template: str) -> ToolFormat | None:
    formats = TOOL_FORMATS.values()
    return next((f for f in formats if all(sign in chat_template for sign in f.template_signs)), None)


@dataclasses.dataclass(frozen=True)
class CallDelta:
    """A piece of the `index`-th call. Its first piece, and no other, has the name."""

    index: int
    name: str | None
    arguments: str


_HEADER = re.compile(r'\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)')
_BETWEEN_CALLS = " \t\r\n;,"


class ToolCallParser:
    """Splits an answer into content and calls as it grows. How the text is cut never changes the result.

    Whatever does not turn out to be a call of one of `names` is content, markers included. Arguments are
    passed on as the model writes them, so an answer that is cut short leaves them incomplete.
    """

    def __init__(self, tool_format: ToolFormat, names: Collection[str], *, parallel: bool = True) -> None:
        self.num_calls = 0
        self._format, self._names, self._parallel = tool_format, names, parallel
        self._buffer = ""
        self._final = False
        self._pieces: list[str | CallDelta] = []
        self._scanner = _ObjectScanner(0)
        self._keep_call = True
        # A state consumes the front of the buffer, and returns False when it needs more text.
        self._state: Callable[[], bool] = self._content if tool_format.closer else self._opening

    def feed(self, text: str, *, final: bool = False) -> list[str | CallDelta]:
        self._buffer += text
        self._final = final
        while self._buffer and self._state():
            pass
        pieces, self._pieces = self._pieces, []
        return pieces

    def _content(self) -> bool:
        buffer, opener = self._buffer, self._format.opener
        if self._format.closer and (start := buffer.find(opener)) >= 0:
            self._emit_content(len(buffer[:start].rstrip()))
            self._state = self._opening
            return True
        if self._final or not self._format.closer:
            self._emit_content(len(buffer))
        else:
            held = max(n for n in range(len(opener)) if buffer.endswith(opener[:n]))
            self._emit_content(len(buffer[: len(buffer) - held].rstrip()))
        return False

    def _opening(self) -> bool:
        rest = self._buffer.lstrip()
        if self._format.opener.startswith(rest) and not self._final:
            return False
        rest = rest.removeprefix(self._format.opener).lstrip()
        if not rest and not self._final:
            return False
        start = len(self._buffer) - len(rest)
        if rest.startswith("{"):
            self._scanner, self._state = _ObjectScanner(start), self._object
        else:
            self._give_up(len(self._buffer[:start].rstrip()))
        return True

    def _object(self) -> bool:
        start = self._scanner.start
        if (header := _HEADER.match(self._buffer, start)) and header[1] in self._names:
            self._start_call(header[1], "")
            self._take(header.end())
            self._scanner, self._state = _ObjectScanner(0), self._arguments
            return True
        if not self._scanner.scan(self._buffer) and not self._final:
            return False
        # The keys came in another order, or this is no call.
        if call := self._whole_call(self._buffer[start : self._scanner.end]):
            self._start_call(*call)
            self._take(self._scanner.end)
            self._state = self._after_call
        else:
            self._give_up(len(self._buffer[: self._scanner.end].rstrip()))
        return True

    def _arguments(self) -> bool:
        ended = self._scanner.scan(self._buffer)
        if (arguments := self._take_scanned()) and self._keep_call:
            self._pieces.append(CallDelta(self.num_calls - 1, None, arguments))
        if ended:
            self._scanner, self._state = _ObjectScanner(0, depth=1), self._rest_of_call
        return ended

    def _rest_of_call(self) -> bool:
        ended = self._scanner.scan(self._buffer)
        self._take_scanned()
        if ended:
            self._state = self._after_call
        return ended

    def _after_call(self) -> bool:
        self._buffer = self._buffer.lstrip(_BETWEEN_CALLS)
        closer = self._format.closer
        if closer and self._buffer.startswith(closer):
            self._take(len(closer))
        elif (closer or "").startswith(self._buffer):
            return False
        else:
            self._state = self._content if closer else self._opening
        return True

    def _whole_call(self, text: str) -> tuple[str, str] | None:
        try:
            call = json.loads(text)
        except (ValueError, RecursionError):
            return None
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters"))
        if arguments is None and len(call) == 1 and self._format.closer:
            arguments = {}
        if not isinstance(name, str) or name not in self._names or not isinstance(arguments, dict):
            return None
        return name, json.dumps(arguments)

    def _start_call(self, name: str, arguments: str) -> None:
        self._keep_call = self._parallel or self.num_calls == 0
        if self._keep_call:
            self._pieces.append(CallDelta(self.num_calls, name, arguments))
            self.num_calls += 1

    def _give_up(self, length: int) -> None:
        self._emit_content(length)
        self._state = self._content

    def _emit_content(self, length: int) -> None:
        if length:
            self._pieces.append(self._take(length))

    def _take_scanned(self) -> str:
        length, self._scanner.end = self._scanner.end, 0
        return self._take(length)

    def _take(self, length: int) -> str:
        taken, self._buffer = self._buffer[:length], self._buffer[length:]
        return taken


class _ObjectScanner:
    """Finds the end of a JSON object in a text that grows."""

    def __init__(self, start: int, depth: int = 0) -> None:
        self.start = self.end = start
        self._depth = depth
        self._in_string = self._escaped = False

    def scan(self, text: str) -> bool:
        """Moves `end` on. True once the object has closed, or a marker has broken it off."""
        for character in text[self.end :]:
            if character == "<" and not self._in_string:
                return True
            self.end += 1
            if self._escaped:
                self._escaped = False
            elif character == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                self._escaped = character == "\\"
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                if self._depth == 0:
                    return True
        return False


def tool_grammar(
    tool_format: ToolFormat,
    schemas: Mapping[str, Mapping[str, Any]],
    token_ids: Mapping[str, int],
    *,
    parallel: bool,
    or_schema: Mapping[str, Any] | None = None,
    or_text: bool = False,
) -> str:
    """A Lark grammar for calls of the functions in `schemas`, or else for JSON of `or_schema` or free text.

    The schemas come from `json_schema.enforceable`.
    `token_ids` has the markers that the tokenizer keeps as single tokens. A grammar must name those by id.
    """

    def marker(text: str) -> str:
        return f"<[{token_ids[text]}]>" if text in token_ids else json.dumps(text)

    rules = {"function": " | ".join(f"function_{i}" for i in range(len(schemas)))}
    for i, (name, schema) in enumerate(schemas.items()):
        # Cut as JSON is: the lexer is greedy, so one long literal would shut out `or_schema`.
        header = ["{", '"name"', ": ", f'"{name}"', ", ", f'"{tool_format.arguments_key}"', ": "]
        rules[f"function_{i}"] = f'{" ".join(map(json.dumps, header))} arguments_{i} "}}"'
        rules[f"arguments_{i}"] = _json_rule(schema)
    answers = ["calls"]
    if tool_format.closer is None:
        rules["calls"] = "function"  # the Llama 3 templates take one call a turn
        if or_text:
            answers.append(r"/\s*[^{\s](.|\n)*/")
    else:
        opener = marker(tool_format.opener)
        rules["opened"] = rf'"\n" function "\n" {marker(tool_format.closer)}'
        rules["opened"] += r' ("\n" calls)?' if parallel else ""
        rules["calls"] = f"{opener} opened"
        if or_text and tool_format.opener in token_ids:
            thinking = "".join(f" | {marker(text)}" for text in THINKING_MARKERS if text in token_ids)
            answers = [rf"(/(.|\n)+/{thinking})* calls?"]
        elif or_text:
            rules["lead[lazy]"] = rf"/(.|\n)*/ {opener}"
            answers = [r"lead opened | /(.|\n)*/"]
    if or_schema is not None:
        rules["answer"] = _json_rule(or_schema)
        answers.append("answer")
    return "\n".join(f"{name}: {rule}" for name, rule in {"start": " | ".join(answers), **rules}.items())


def _json_rule(schema: Mapping[str, Any]) -> str:
    return "%json " + json.dumps(schema)
