"""The one parser of answers: thoughts, text and tool calls, in any of the formats."""

import re
from collections.abc import Mapping

from pagejax.runtime.text.answers.calls import CallReader
from pagejax.runtime.text.answers.events import Event, Reasoning
from pagejax.runtime.text.answers.formats import ThoughtFormat, ToolFormat
from pagejax.runtime.text.answers.schema_types import Schema
from pagejax.runtime.text.answers.stream import BLANKS, Parse, TextStream


class AnswerReader:
    """Turns the text of one sample into events as it grows. How the text is cut changes nothing.

    Whatever does not turn out to be a call of one of `schemas` is text, markers included, and so is a call
    inside a thought. Unless the reader `splits`, a thought is text too, exactly as it was written.
    """

    def __init__(
        self,
        thought: ThoughtFormat | None = None,
        tools: ToolFormat | None = None,
        schemas: Mapping[str, Schema] | None = None,
        *,
        splits: bool = False,
        starts_inside: bool = False,
        parallel: bool = True,
    ) -> None:
        self._thought, self._splits = thought, splits
        self._stream = TextStream()
        self._events: list[Event] = []
        self._openers = tools.openers if tools else ()
        self._calls = (
            CallReader(tools, schemas or {}, parallel, self._stream, self._events.append) if tools else None
        )
        self._parse = self._read(starts_inside) if tools or (thought and splits) else None

    @property
    def has_calls(self) -> bool:
        return self._calls is not None and self._calls.num_calls > 0

    def feed(self, text: str, *, final: bool) -> list[Event]:
        if self._parse is None:
            return [text] if text else []
        self._stream.text += text
        self._stream.is_final = final
        next(self._parse, None)
        events = self._events.copy()
        self._events.clear()
        return events

    def _read(self, is_inside: bool) -> Parse[None]:
        stream, thought, calls = self._stream, self._thought, self._calls
        leads = thought.leads if thought else ()
        message_ends = (thought.closer,) if thought and leads else ()
        while True:
            if thought:
                yield from self._read_thoughts(thought, is_inside)
            if calls and not self._openers:
                yield from calls.read()
            if leads and (yield from stream.look("|".join(map(re.escape, leads)))):
                stream.cut()
            while (marker := (yield from stream.until(self._openers + message_ends, self._text))) is not None:
                if marker in message_ends:
                    break
                if calls and not (yield from calls.read()):
                    self._text(self._cut_through(marker))
            if marker is None:
                return
            self._cut_through(marker)
            is_inside = False

    def _read_thoughts(self, thought: ThoughtFormat, is_inside: bool) -> Parse[None]:
        stream = self._stream
        markup = (lambda text: None) if self._splits else self._text
        # A model may repeat the opener that the template has written.
        while (yield from stream.look(re.escape(thought.opener))) or is_inside:
            is_inside = False
            yield from stream.look_past(BLANKS)
            markup(stream.cut())
            if (yield from stream.until([thought.closer], self._reasoning if self._splits else self._text)):
                markup(self._cut_through(thought.closer))
                if self._splits:
                    yield from stream.look_past(BLANKS)
                    stream.cut()

    def _cut_through(self, marker: str) -> str:
        self._stream.position = self._stream.text.index(marker) + len(marker)
        return self._stream.cut()

    def _text(self, text: str) -> None:
        if text:
            self._events.append(text)

    def _reasoning(self, text: str) -> None:
        if text:
            self._events.append(Reasoning(text))
