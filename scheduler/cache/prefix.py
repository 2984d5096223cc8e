"""From where a waiting request could start on one rank (S7)."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from pagejax.scheduler.cache.pages import PagePool
from pagejax.scheduler.cache.states import StatePool, last_pause
from pagejax.scheduler.job import Job


class Prefix(NamedTuple):
    """What a waiting request need not compute. Each number counts pages from the start of its tokens."""

    pages: list[int]  # of every span: those on the device that it would share
    num_cached: int = 0  # on the device or the host, with the window and the snapshot that go with them
    num_expected: int = 0  # once the requests ahead in the order have computed what they are computing
    num_known: int = 0  # cached or being computed, if only in part: here it leaves the others' tokens
    next_key: bytes | None = None  # the first key that is not on the device

    @property
    def is_awaited(self) -> bool:
        return self.num_expected > self.num_cached


def find_prefix(job: Job, pool: PagePool, states: StatePool | None) -> Prefix:
    """Changes nothing."""
    size, page_of, host = pool.config.page_size, pool.page_of, pool.host_tier
    if not pool.config.enable_prefix_caching or job.skips_cache:
        return Prefix([])
    keys = job.keys(size)[: (job.num_tokens - 1) // size]  # the last token is always computed, for its logits
    num_cached = num_expected = num_known = _longest_hit(keys, page_of.__contains__, pool, states)
    next_key = next((key for key in keys[num_cached:] if key not in page_of), None)
    for key in keys[num_cached:]:
        claimants = pool.claims.get(key)
        is_computed = claimants is not None and claimants[0].order < job.order
        if not is_computed and key not in page_of:
            break
        num_known += 1
        if claimants and is_computed and (not states or _any_pauses(claimants, job, num_known * size)):
            num_expected = num_known
    if host and num_expected == num_cached < len(keys):
        num_cached = num_expected = _longest_hit(
            keys, lambda key: key in page_of or key in host, pool, states
        )
    pages: list[int] = []
    for span in pool.spans:
        found = map(page_of.get, span.tagged(keys[span.first_page(num_expected * size) : num_cached]))
        pages += [page for page in found if page is not None]
    return Prefix(pages, num_cached, num_expected, max(num_known, num_cached), next_key)


def num_needed(job: Job, prefix: Prefix, pool: PagePool) -> int:
    """By how much admitting `job` would lower `pool.num_available`."""
    total = -pool.count_parts(list(filter(pool.owner_of.__contains__, prefix.pages)))
    for span in pool.spans:
        first = span.first_page(prefix.num_expected * span.page_size)
        num_awaited = prefix.num_expected - max(first, prefix.num_cached)
        total += span.num_parts * (span.end_page(first, job.num_tokens) - first - num_awaited)
    return total


def pauses_of(job: Job, prefix: Prefix, page_size: int) -> tuple[int, ...]:
    """Where the prefill of a request with recurrent state ends a chunk, to leave a snapshot there."""
    last = last_pause(job.num_tokens, page_size)
    # Where two requests part, a third may follow. One page would not repay the step that a pause costs.
    fork = [prefix.num_known] if prefix.num_cached + 1 < prefix.num_known < last else []
    return tuple(page * page_size for page in (*fork, last) if page > prefix.num_cached)


def _longest_hit(
    keys: list[bytes], has: Callable[[bytes], bool], pool: PagePool, states: StatePool | None
) -> int:
    """The most pages after which every layer finds what it reads."""
    end = len(keys)
    for span in pool.spans:
        if not span.window:
            end = len(list(itertools.takewhile(has, span.tagged(keys[:end]))))
    windows = [span for span in pool.spans if span.window]
    while end:
        if states and keys[end - 1] not in states.row_of:
            end -= 1
            continue
        gaps = (
            index
            for span in windows
            for index in reversed(range(span.first_page(end * span.page_size), end))
            if not has(keys[index] + span.tag)
        )
        if (gap := next(gaps, None)) is None:
            break
        end = gap
    return end


def _any_pauses(claimants: list[Job], job: Job, position: int) -> bool:
    return any(other.order < job.order and position in other.pauses for other in claimants)
