"""Finds stop strings in a text that grows, and holds back what may be the start of one."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

_SHOWN, _HIDDEN = "s", "h"


class _Match(NamedTuple):
    """The least is the one that counts: the earliest, and then the shortest."""

    start: int  # in the held text
    length: int
    stop: str


class StopScanner:
    """A stop string counts in the text as shown, and also in the text with its skipped special tokens."""

    __slots__ = ("_first_chars", "_full", "_marks", "_stops", "held")

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._first_chars = stops, frozenset(stop[0] for stop in stops)
        self.held = ""
        # The end of the text with special tokens, and a mark per character. None while it equals `held`.
        self._full: str | None = None
        self._marks = ""

    def feed(self, piece: str, may_stop: bool, is_hidden: bool = False) -> tuple[str, str | None]:
        """Returns the text that is now safe to show, and the stop string that follows it, if any."""
        if not self.held and self._full is None and self._first_chars.isdisjoint(piece):
            return "" if is_hidden else piece, None
        held = self.held if is_hidden else self.held + piece
        matches = list(self._matches(held, len(self.held))) if may_stop else []
        safe = self._possible_start(held)
        if is_hidden or self._full is not None:
            before, marks = (
                (self.held, _SHOWN * len(self.held)) if self._full is None else (self._full, self._marks)
            )
            full, marks = before + piece, marks + (_HIDDEN if is_hidden else _SHOWN) * len(piece)
            for match in self._matches(full, len(before)) if may_stop else ():
                matches.append(match._replace(start=len(held) - marks.count(_SHOWN, match.start)))
            start = self._possible_start(full)
            safe = min(safe, len(held) - marks.count(_SHOWN, start))
            self._full, self._marks = full[start:], marks[start:]
            if self._full == held[safe:] and _HIDDEN not in self._marks:
                self._full = None
        if matches:
            self.held, self._full, first = "", None, min(matches)
            return held[: first.start], first.stop
        self.held = held[safe:]
        return held[:safe], None

    def _matches(self, text: str, num_old: int) -> Iterator[_Match]:
        """Those that end in new text. One that ended earlier came too soon to count."""
        for stop in self._stops:
            if (start := text.find(stop, max(num_old - len(stop) + 1, 0))) >= 0:
                yield _Match(start, len(stop), stop)

    def _possible_start(self, text: str) -> int:
        """The first place from which more text could complete a stop string."""
        for start, char in enumerate(text):
            if char in self._first_chars:
                rest = text[start:]
                if any(len(stop) > len(rest) and stop.startswith(rest) for stop in self._stops):
                    return start
        return len(text)
