"""The pieces into which an answer is read."""

import dataclasses


@dataclasses.dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclasses.dataclass(frozen=True, slots=True)
class CallDelta:
    """A piece of the `index`-th call. Its first piece, and no other, has the name."""

    index: int
    name: str | None
    arguments: str


Event = str | Reasoning | CallDelta
"""A string is text for the user."""
