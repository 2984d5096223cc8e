"""One rank's pages and its prefix cache (S6, S7)."""

import bisect
from collections import Counter, OrderedDict

from pagejax.scheduler.cache.host_tier import HostTier
from pagejax.scheduler.cache.spans import Span, spans_of
from pagejax.scheduler.config import SchedulerConfig
from pagejax.scheduler.job import Job, Table, by_order
from pagejax.scheduler.plan import NO_PAGE, PartIds


class PagePool:
    """Every page is in exactly one of `free`, `idle` (cached, held by nobody) and `owner_of`.

    A held page is owned by its first holder in the order. Evicting a tail of the order therefore frees
    exactly the pages that the tail owns, and nobody has to count them.

    Room is counted in parts, of which a page has one unless the config has several `windows`. Any free parts
    make up a span's share of a page, which is then cached and held under the id of the first.
    """

    def __init__(self, config: SchedulerConfig, rank: int, host_tier: HostTier | None) -> None:
        self.config, self.spans, self.host_tier = config, spans_of(config), host_tier
        self._rank = rank
        self.free = list(reversed(range(config.num_parts)))
        # Least recently used first. A page that a step in flight still fills maps to its place in a table.
        self.idle: OrderedDict[int, tuple[Table, int] | None] = OrderedDict()
        # Not a list for every page, which the garbage collector would have to walk.
        self.owner_of: dict[int, Job] = {}
        self._sharers: dict[int, list[Job]] = {}  # the later holders, in order, of the pages that have any
        self.num_available = config.num_parts  # free or idle
        self.page_of: dict[bytes, int] = {}
        self.claims: dict[bytes, list[Job]] = {}  # who is computing the page with this key, in order
        self._key_of: dict[int, bytes] = {}
        self._parts: dict[int, tuple[int, ...]] = {}  # of the pages that have several
        self._unplanned: dict[Job, list[tuple[int, int, tuple[int, ...]]]] = {}  # for `new_parts`

    def count_parts(self, pages: list[int]) -> int:
        return sum([len(self._parts_of(page)) for page in pages]) if self._parts else len(pages)

    def owners(self, pages: list[int]) -> Counter[Job]:
        """How many parts of these pages each request owns."""
        counts: Counter[Job] = Counter()
        for page in filter(self.owner_of.__contains__, pages):
            counts[self.owner_of[page]] += len(self._parts_of(page))
        return counts

    def acquire(self, job: Job, num_cached: int) -> None:
        """Gives `job` the pages for its tokens, of which the first `num_cached` come from the cache."""
        job.num_scheduled = num_cached * self.config.page_size
        job.publishes = self.config.enable_prefix_caching
        keys = job.keys(self.config.page_size) if job.publishes else []
        job.tables, on_host = [], []
        for span in self.spans:
            first = span.first_page(job.num_scheduled)
            job.tables.append(table := Table(span, [NO_PAGE] * first, first))
            for index, key in enumerate(span.tagged(keys[first:num_cached]), first):
                table.pages.append(page := self.page_of.get(key, NO_PAGE))
                if page == NO_PAGE:
                    on_host.append((table, index, key))
                else:
                    self._share(page, job, table, index)
        job.num_settled_pages = min((index for _, index, _ in on_host), default=num_cached)
        for key in keys[job.num_settled_pages :]:
            bisect.insort(self.claims.setdefault(key, []), job, key=by_order)
        if self.host_tier:
            slots = self.host_tier.reserve([key for _, _, key in on_host])
            for (table, index, _), own in zip(on_host, slots, strict=True):
                table.pages[index] = page = self._take(job, table.span, index)
                self.host_tier.load(own, self._rank, self._parts_of(page))
        self.extend(job, job.num_tokens)

    def num_missing(self, job: Job, num_tokens: int) -> int:
        """The parts that `extend` would take."""
        total = 0
        for table in job.tables:
            total += table.span.num_parts * max(
                0, table.span.end_page(table.first, num_tokens) - len(table.pages)
            )
        return total

    def extend(self, job: Job, num_tokens: int) -> None:
        """Finds pages for this many tokens, or with a window for those that the next step can reach."""
        size = self.config.page_size
        num_pages = -(-num_tokens // size)
        job.num_covered = num_pages * size
        for table in job.tables:
            span, pages = table.span, table.pages
            end = span.end_page(table.first, num_tokens) if span.window else num_pages
            while len(pages) < end:
                pages.append(self._take(job, span, len(pages)))

    def slide(self, job: Job) -> int:
        """Takes back the pages that no window of `job` will reach again, and counts their parts."""
        total = 0
        for table in job.tables:
            if table.span.window and (first := table.span.first_page(job.num_scheduled)) > table.first:
                self._let_go(job, table, range(table.first, first))
                total += table.span.num_parts * (first - table.first)
                table.first = first
        return total

    def release(self, job: Job) -> None:
        """Takes back all of `job`'s pages, last first, so that a prefix outlives what follows it."""
        self._drop_claims(job, self._num_written(job), len(job.page_keys))
        self._unplanned.pop(job, None)
        for table in job.tables:
            self._let_go(job, table, range(table.first, len(table.pages))[::-1])
            table.first = len(table.pages)

    def new_parts(self) -> tuple[PartIds, ...]:
        """What the running requests got since the last call, but for their `pages`."""
        unplanned, self._unplanned = self._unplanned, {}
        new = tuple.__new__  # twice as fast as calling the class
        return tuple([new(PartIds, (job.slot, *each)) for job, own in unplanned.items() for each in own])

    def publish(self, job: Job, num_pages: int) -> None:
        """Offers the first `num_pages` of `job` to the cache, now that they are committed."""
        first, job.num_settled_pages = job.num_settled_pages, num_pages
        if not job.publishes:
            return
        keys = job.keys(self.config.page_size)
        self._drop_claims(job, first, num_pages)
        for table in job.tables:
            for index in range(first, num_pages):
                page, key = table.pages[index], keys[index] + table.span.tag
                if index >= table.first:
                    self._enter(page, key)
                elif self.idle.get(page) == (table, index):  # let go, and not handed out again (S6)
                    self.idle[page] = None
                    if not self._enter(page, key):
                        self._discard(page)

    def forget(self, job: Job) -> None:
        """Gives up on what an ended, released request still has in flight."""
        self._drop_claims(job, job.num_settled_pages, len(job.page_keys))
        for table in job.tables:
            for index in range(job.num_settled_pages, len(table.pages)):
                if self.idle.get(table.pages[index]) == (table, index):
                    self._discard(table.pages[index])

    def clear_cache(self) -> None:
        for page in list(self.idle):
            self._discard(page)
        for table in (self.page_of, self._key_of, self.claims):
            table.clear()

    def _parts_of(self, page: int) -> tuple[int, ...]:
        return self._parts.get(page) or (page,)

    def _num_written(self, job: Job) -> int:
        return job.num_scheduled // self.config.page_size if job.publishes else 0

    def _take(self, job: Job, span: Span, index: int) -> int:
        free, count = self.free, span.num_parts
        while len(free) < count:
            self._evict()
        page = free[-1]
        if not span.first_part:
            free.pop()
        else:
            parts = tuple(free[: -count - 1 : -1])
            self._unplanned.setdefault(job, []).append((index, span.first_part, parts))
            if count > 1:
                self._parts[page] = parts
            del free[-count:]
        self.owner_of[page] = job
        self.num_available -= count
        job.num_owned_parts += count
        return page

    def _share(self, page: int, job: Job, table: Table, index: int) -> None:
        owner, count = self.owner_of.get(page), table.span.num_parts
        if table.span.first_part:
            self._unplanned.setdefault(job, []).append((index, table.span.first_part, self._parts_of(page)))
        if owner is None:
            del self.idle[page]
            self.owner_of[page] = job
            self.num_available -= count
            job.num_owned_parts += count
            return
        sharers = self._sharers.setdefault(page, [])
        if job.order < owner.order:
            sharers.insert(0, owner)
            self._hand_over(page, job, count)
        elif not sharers or sharers[-1].order < job.order:
            sharers.append(job)
        else:
            bisect.insort(sharers, job, key=by_order)

    def _hand_over(self, page: int, job: Job, num_parts: int) -> None:
        self.owner_of[page].num_owned_parts -= num_parts
        self.owner_of[page] = job
        job.num_owned_parts += num_parts

    def _let_go(self, job: Job, table: Table, indices: range) -> None:
        num_written, count = self._num_written(job), table.span.num_parts
        for index in indices:
            page = table.pages[index]
            if sharers := self._sharers.get(page):
                if self.owner_of[page] is job:
                    self._hand_over(page, sharers.pop(0), count)
                else:
                    sharers.remove(job)
                if not sharers:
                    del self._sharers[page]
                continue
            del self.owner_of[page]
            job.num_owned_parts -= count
            self.num_available += count
            if page in self._key_of:
                self.idle[page] = None
            elif job.num_settled_pages <= index < num_written:
                self.idle[page] = table, index
            # A duplicate enters now if the page that it lost to has been evicted since.
            elif index < num_written and self._enter(page, job.page_keys[index] + table.span.tag):
                self.idle[page] = None
            else:
                self.free += self._parts.pop(page, (page,))

    def _enter(self, page: int, key: bytes) -> bool:
        if key in self.page_of:
            return False
        self.page_of[key] = page
        self._key_of[page] = key
        return True

    def _evict(self) -> None:
        page = next(iter(self.idle))
        key = self._key_of.pop(page, None)
        if key is not None:
            del self.page_of[key]
            if self.host_tier:
                self.host_tier.save(key, self._rank, self._parts_of(page))
        self._discard(page)

    def _discard(self, page: int) -> None:
        del self.idle[page]
        self.free += self._parts.pop(page, (page,))

    def _drop_claims(self, job: Job, first: int, end: int) -> None:
        for key in job.page_keys[first:end]:
            claimants = self.claims.get(key)
            if claimants and job in claimants:
                claimants.remove(job)
                if not claimants:
                    del self.claims[key]
