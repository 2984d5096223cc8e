"""A request's pages as a plan shows them."""

import itertools
from collections.abc import Iterator, Sequence
from typing import overload


class PageIds(Sequence[int]):
    """The start of a list that only grows. It reads and compares like a tuple.

    A real tuple would be copied for each new page, so that a step's cost would follow the context's length.
    """

    __slots__ = ("_length", "_pages")

    def __init__(self, pages: list[int], length: int) -> None:
        self._pages, self._length = pages, length

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> int: ...

    @overload
    def __getitem__(self, index: slice) -> tuple[int, ...]: ...

    def __getitem__(self, index: int | slice) -> int | tuple[int, ...]:
        at = range(self._length)[index]
        return self._pages[at] if isinstance(at, int) else tuple(map(self._pages.__getitem__, at))

    def __iter__(self) -> Iterator[int]:
        return itertools.islice(self._pages, self._length)

    def __eq__(self, other: object) -> bool:
        return tuple(self) == tuple(other) if isinstance(other, PageIds | tuple) else NotImplemented

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __repr__(self) -> str:
        return repr(tuple(self))
