"""Writes a grammar in llguidance's Lark."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence

ANY_TEXT = "/(?s:.*)/"
_MARKER = re.compile(r"(<[^<>]*>|\[/?[A-Z_]+\])")


def split_markers(text: str, marker_ids: Mapping[str, int]) -> list[str | int]:
    """A format's text, with ids for the markers that the tokenizer keeps as single tokens."""
    pieces: list[str | int] = []
    for piece in filter(None, _MARKER.split(text)):
        if piece not in marker_ids and pieces and isinstance(pieces[-1], str):
            pieces[-1] += piece
        else:
            pieces.append(marker_ids.get(piece, piece))
    return pieces


class Lark:
    """Each method returns an expression, and defines what that needs."""

    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        self._marker_ids = marker_ids
        self._definitions: dict[str, str] = {}

    def literal(self, text: str) -> str:
        return _sequence(split_markers(text, self._marker_ids))

    def reserve(self) -> str:
        """The name of a rule that is defined later, so that it can refer to itself."""
        name = f"rule_{len(self._definitions)}"
        self._definitions[name] = ""
        return name

    def rule(self, *alternatives: str, name: str | None = None) -> str:
        name = name or self.reserve()
        self._definitions[name] = " | ".join(each.strip() or '""' for each in alternatives)
        return name

    def terminal(self, expression: str) -> str:
        name = f"TERMINAL_{len(self._definitions)}"
        self._definitions[name] = expression
        return name

    def text_without(self, markers: Iterable[str]) -> str:
        """A marker that is a token could be spelled out as well, and a reader of text cannot tell."""
        return self.terminal(f"{ANY_TEXT} & ~({ANY_TEXT} ({' | '.join(map(_quoted, markers))}) {ANY_TEXT})")

    def text_and(self, terminal: str, end: str) -> str:
        """The lexer is greedy, so where `end` starts with plain text, the two must be one lexeme."""
        pieces = split_markers(end, self._marker_ids)
        if pieces and isinstance(pieces[0], str):
            terminal = self.terminal(f"{terminal} {_quoted(pieces[0])}")
            return f"{terminal} {_sequence(pieces[1:])}"
        return f"{terminal} {_sequence(pieces)}"

    def finish(self, alternatives: Sequence[str]) -> str:
        self.rule(*alternatives, name="start")
        return "\n".join(f"{name}: {definition}" for name, definition in self._definitions.items())


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _sequence(pieces: Iterable[str | int]) -> str:
    return " ".join(f"<[{piece}]>" if isinstance(piece, int) else _quoted(piece) for piece in pieces)
