"""One rank's pages and its prefix cache (S6, S7)."""

import bisect
import itertools
from collections import Counter, OrderedDict
from typing import NamedTuple

from pagejax.scheduler.cache.host_tier import HostTier
from pagejax.scheduler.cache.page_ids import PageIds
from pagejax.scheduler.config import SchedulerConfig
from pagejax.scheduler.job import Job, by_order


class Prefix(NamedTuple):
    """What a waiting request need not compute: `pages`, then either awaited pages or host pages."""

    pages: list[int]
    num_awaited: int = 0  # being computed by a request ahead in the order
    num_on_host: int = 0
    next_key: bytes | None = None  # the first key that is not on the device


class PagePool:
    """Every page is in exactly one of `free`, `idle` (cached, held by nobody) and `holders`.

    A held page is owned by its first holder in the order. Evicting a tail of the order therefore frees
    exactly the pages that the tail owns, and nobody has to count them.
    """

    def __init__(self, config: SchedulerConfig, rank: int, host_tier: HostTier | None) -> None:
        self._config = config
        self._rank = rank
        self._host_tier = host_tier
        self.free = list(reversed(range(config.num_pages)))
        # Least recently used first. A page that a step in flight still fills maps to its writer.
        self.idle: OrderedDict[int, Job | None] = OrderedDict()
        self.holders: dict[int, list[Job]] = {}  # in order
        self.page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._claims: dict[bytes, list[Job]] = {}  # who is computing the page with this key, in order

    @property
    def num_available(self) -> int:
        return len(self.free) + len(self.idle)

    def match(self, job: Job) -> Prefix:
        if not self._config.enable_prefix_caching or job.skips_cache:
            return Prefix([])
        size = self._config.page_size
        keys = job.keys(size)
        limit = (job.num_tokens - 1) // size  # the last token is always computed, for its logits
        found = itertools.takewhile(self.page_of.__contains__, itertools.islice(keys, limit))
        pages = list(map(self.page_of.__getitem__, found))
        end = len(pages)
        if end == limit:
            return Prefix(pages)
        while end < limit and keys[end] in self._claims and self._claims[keys[end]][0].order < job.order:
            end += 1
        num_awaited = end - len(pages)
        num_on_host = self._host_tier.match(keys[end:limit]) if self._host_tier and not num_awaited else 0
        return Prefix(pages, num_awaited, num_on_host, keys[len(pages)])

    def num_needed(self, job: Job, prefix: Prefix) -> int:
        """By how much admitting `job` would lower `num_available`."""
        num_held = sum(map(self.holders.__contains__, prefix.pages))
        return self._config.pages_for(job.num_tokens) - num_held - prefix.num_awaited

    def owners(self, pages: list[int]) -> Counter[Job]:
        return Counter(self.holders[page][0] for page in pages if page in self.holders)

    def acquire(self, job: Job, prefix: Prefix) -> None:
        """Gives `job` the pages for all its tokens, starting with `prefix`."""
        num_hits = len(prefix.pages)
        job.pages = prefix.pages.copy()
        job.num_settled_pages = num_hits
        job.num_scheduled = (num_hits + prefix.num_on_host) * self._config.page_size
        job.publishes = self._config.enable_prefix_caching
        for page in prefix.pages:
            self._share(page, job)
        missing = job.keys(self._config.page_size)[num_hits:] if job.publishes else []
        for key in missing:
            bisect.insort(self._claims.setdefault(key, []), job, key=by_order)
        slots = self._host_tier.reserve(missing[: prefix.num_on_host]) if self._host_tier else []
        self.extend(job, self._config.pages_for(job.num_tokens) - num_hits)
        if self._host_tier:
            self._host_tier.load(slots, self._rank, job.pages[num_hits:])

    def extend(self, job: Job, num_pages: int) -> None:
        for _ in range(num_pages):
            page = self.free.pop() if self.free else self._evict()
            self.holders[page] = [job]
            job.pages.append(page)
        job.planned_pages = PageIds(job.pages)
        job.num_owned_pages += num_pages

    def release(self, job: Job) -> None:
        """Takes back all of `job`'s pages, last first, so that a prefix outlives what follows it."""
        num_written = job.num_scheduled // self._config.page_size if job.publishes else 0
        self._drop_claims(job, num_written, len(job.page_keys))
        for index in reversed(range(len(job.pages))):
            page = job.pages[index]
            holders = self.holders[page]
            if len(holders) > 1:
                if holders[0] is job:
                    holders[1].num_owned_pages += 1
                holders.remove(job)
                continue
            del self.holders[page]
            if job.num_settled_pages <= index < num_written:
                self.idle[page] = job
            # A duplicate enters now if the page that it lost to has been evicted since.
            elif page in self._key_of or (index < num_written and self._enter(page, job.page_keys[index])):
                self.idle[page] = None
            else:
                self.free.append(page)
        job.num_owned_pages = 0

    def publish(self, job: Job, num_pages: int) -> None:
        """Offers the first `num_pages` of `job` to the cache, now that they are committed."""
        first, job.num_settled_pages = job.num_settled_pages, num_pages
        if not job.publishes:
            return
        keys = job.keys(self._config.page_size)
        self._drop_claims(job, first, num_pages)
        for index in range(first, num_pages):
            page = job.pages[index]
            if job.slot is not None:
                self._enter(page, keys[index])
            elif self.idle.get(page) is job:  # released, and not handed out again (S6)
                self.idle[page] = None
                if not self._enter(page, keys[index]):
                    self._discard(page)

    def forget(self, job: Job) -> None:
        """Gives up on what an ended, released request still has in flight."""
        self._drop_claims(job, job.num_settled_pages, len(job.page_keys))
        for page in job.pages[job.num_settled_pages :]:
            if self.idle.get(page) is job:
                self._discard(page)

    def clear_cache(self) -> None:
        self.free.extend(self.idle)
        for table in (self.idle, self.page_of, self._key_of, self._claims):
            table.clear()

    def _share(self, page: int, job: Job) -> None:
        holders = self.holders.get(page)
        if holders is None:
            del self.idle[page]
            self.holders[page] = [job]
            job.num_owned_pages += 1
        elif holders[-1].order < job.order:
            holders.append(job)
        else:
            bisect.insort(holders, job, key=by_order)
            if holders[0] is job:
                holders[1].num_owned_pages -= 1
                job.num_owned_pages += 1

    def _enter(self, page: int, key: bytes) -> bool:
        if key in self.page_of:
            return False
        self.page_of[key] = page
        self._key_of[page] = key
        return True

    def _evict(self) -> int:
        page, _ = self.idle.popitem(last=False)
        key = self._key_of.pop(page, None)
        if key is not None:
            del self.page_of[key]
            if self._host_tier:
                self._host_tier.save(key, self._rank, page)
        return page

    def _discard(self, page: int) -> None:
        del self.idle[page]
        self.free.append(page)

    def _drop_claims(self, job: Job, first: int, end: int) -> None:
        for key in job.page_keys[first:end]:
            claimants = self._claims.get(key)
            if claimants and job in claimants:
                claimants.remove(job)
                if not claimants:
                    del self._claims[key]
