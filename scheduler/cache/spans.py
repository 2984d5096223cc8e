"""Which of a sequence's pages each part of the model still reads."""

import itertools
import sys
from typing import NamedTuple

from pagejax.scheduler.config import SchedulerConfig


class Span(NamedTuple):
    """Parts of a page that have one window, and so are taken, shared and freed together."""

    first_part: int
    num_parts: int
    window: int | None
    page_size: int
    max_pages: int  # that a request holds at once: the window and the longest chunk
    tag: bytes  # follows a page's key, to tell the spans apart

    def first_page(self, position: int) -> int:
        """The first page that the token at `position` reads."""
        return max(0, position - self.window + 1) // self.page_size if self.window else 0

    def tagged(self, keys: list[bytes]) -> list[bytes]:
        return [key + self.tag for key in keys] if self.tag else keys

    def end_page(self, first_page: int, num_tokens: int) -> int:
        """Up to where a request holds pages, if it holds them from `first_page` (S5)."""
        return min(-(-num_tokens // self.page_size), first_page + self.max_pages)


def spans_of(config: SchedulerConfig) -> tuple[Span, ...]:
    """The first part is a span of its own, whose ids are a plan's `pages`."""
    first, *others = config.windows
    spans, part = [], 0
    for window, count in [(first, 1), *((w, len(list(run))) for w, run in itertools.groupby(others))]:
        max_pages = (
            config.pages_for(window - 1 + config.max_num_batched_tokens) + 1 if window else sys.maxsize
        )
        spans.append(Span(part, count, window, config.page_size, max_pages, b"%d" % part if part else b""))
        part += count
    return tuple(spans)


def parts_for(spans: tuple[Span, ...], num_tokens: int) -> int:
    """The most parts that a request of this length holds at once."""
    return sum([span.num_parts * span.end_page(0, num_tokens) for span in spans])


def longest_sequence(config: SchedulerConfig) -> int:
    """The most tokens that one request can have room for."""
    spans, low, high = spans_of(config), 0, sys.maxsize // config.page_size
    while low < high:
        middle = (low + high + 1) // 2
        fits = parts_for(spans, middle * config.page_size) <= config.num_parts
        low, high = (middle, high) if fits else (low, middle - 1)
    return low * config.page_size
