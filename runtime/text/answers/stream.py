"""A text that grows, for a parser that is written as if it were whole.

Each method is a generator, which yields while the text so far leaves its result open. So how the text is cut
cannot change what is read.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

import regex

T = TypeVar("T")
Parse = Generator[None, None, T]
Emit = Callable[[str], None]
Match = regex.Match

BLANKS = " \t\r\n"

_compile = functools.cache(regex.compile)


class TextStream:
    """What lies before `position` has been looked at, and can still be given back."""

    def __init__(self) -> None:
        self.text, self.position, self.is_final = "", 0, False

    def cut(self) -> str:
        """Removes and returns all before `position`."""
        taken, self.text, self.position = self.text[: self.position], self.text[self.position :], 0
        return taken

    def look(self, pattern: str, or_start: bool = False) -> Parse[Match[str] | None]:
        """Moves past blanks and `pattern`, which must end in something that more text cannot extend.

        With `or_start`, it is enough that the text ends in a part of it.
        """
        compiled = _compile(rf"\s*+(?:{pattern})")
        while True:
            match = compiled.match(self.text, self.position, partial=or_start or not self.is_final)
            if not match or not match.partial or self.is_final:
                self.position = match.end() if match else self.position
                return match
            yield

    def look_past(self, characters: str) -> Parse[None]:
        while True:
            self.position = len(self.text) - len(self.text[self.position :].lstrip(characters))
            if self.position < len(self.text) or self.is_final:
                return
            yield

    def until(self, markers: Sequence[str], emit: Emit, blanks: str = BLANKS) -> Parse[str | None]:
        """Emits the text up to the `blanks` before the first marker, and returns that. None is the end."""
        while True:
            text = self.text
            end, marker = min(((i, each) for each in markers if (i := text.find(each)) >= 0), default=(0, ""))
            if not marker:
                end = len(text) - (0 if self.is_final else _unfinished_length(text, markers))
            self.position = len(text[:end].rstrip(blanks)) if marker or not self.is_final else end
            emit(self.cut())
            if marker or self.is_final:
                return marker or None
            yield

    def look_past_value(self, emit: Emit | None = None, depth: int = 0, python: bool = False) -> Parse[bool]:
        """Moves past a JSON object or a Python literal. False if the end, or a marker, breaks it off.

        With `emit`, it is passed on as it comes.
        """
        opening, closing, quotes = ("([{", ")]}", "\"'") if python else ("{", "}", '"')
        quote, is_escaped, is_whole = "", False, None
        while True:
            for character in self.text[self.position :]:
                if is_escaped:
                    is_escaped = False
                elif quote:
                    quote, is_escaped = "" if character == quote else quote, character == "\\"
                elif character == "<" or (depth == 0 and character in ",)"):
                    is_whole = character != "<"
                    break
                elif character in quotes:
                    quote = character
                else:
                    depth += (character in opening) - (character in closing)
                self.position += 1
                if depth == 0 and not python and not quote:
                    is_whole = True
                    break
            if emit:
                emit(self.cut())
            if is_whole is not None or self.is_final:
                return bool(is_whole)
            yield


def _unfinished_length(text: str, markers: Sequence[str]) -> int:
    """Of the longest end of `text` that starts a marker."""
    lengths = (
        length
        for marker in markers
        if marker[0] in text[-len(marker) :]
        for length in range(1, len(marker))
        if text.endswith(marker[:length])
    )
    return max(lengths, default=0)
