"""The rules of docs/scheduling.md as checks of one step's plans, by slow and plain counting."""

import itertools
from typing import NamedTuple

from tests.scheduler import adapters
from tests.scheduler.holdings import held_in, kept, pauses_in, places_needed, window_position
from tests.scheduler.pacing.rules import check_alignment, check_limits, has_event, sure_limit


def key_and_tier(request, config):
    if callable(config.policy):
        return config.policy(request), config.policy(request)
    if config.policy == "aging":
        return request.arrival_time + request.priority * config.aging_seconds, request.priority
    if config.policy == "deadline":
        deadline = request.deadline
        if deadline is None:
            deadline = request.arrival_time + config.default_deadline_seconds
        return deadline, deadline - request.arrival_time
    return request.priority, request.priority


class Row(NamedTuple):
    """A plan item without its drafts, beside the ledger's entry from before the plan."""

    entry: object
    start: int
    num_tokens: int
    pages: set
    admitted: bool
    pauses: list

    @property
    def is_complete(self):
        return self.start + self.num_tokens == len(self.entry.tokens)

    @property
    def is_content(self):
        """Whether it got all the tokens that it wants in this step."""
        return self.is_complete or self.start + self.num_tokens in self.pauses


def check_plans(world, plans, drafts):
    assert len(plans) == world.router.num_ranks, "D6: every rank has a plan in every step"
    ids = [name for plan in plans for name in (*plan.preempted, *(i.request_id for i in plan.scheduled))]
    assert len(ids) == len(set(ids)), "S2: a request is in a step twice"
    assert all(name in world.live and not world.live[name].is_retired for name in ids), "S4: it has ended"
    for rank, plan in enumerate(plans):
        check_items(world, rank, plan, drafts)
    step = Step(world, plans)
    check_limits(step, plans)
    check_alignment(step, plans)
    for rank in range(len(plans)):
        step.check_victims(rank)
        step.check_chunks(rank)
        step.check_admissions(rank)
        if not has_event(plans, "held"):
            step.check_first_waiting(rank)
    for rank in range(len(plans)):
        step.check_placement(rank)


def check_items(world, rank, plan, drafts):
    """What must hold of a plan whatever the order is."""
    config = world.config
    before = {name for name, entry in world.live.items() if entry.item and entry.rank == rank}
    before |= {e.request.request_id for e in world.restarted if e.rank == rank and not e.ended}
    stayed = {item.request_id for item in plan.scheduled if not item.admitted}
    assert stayed | set(plan.preempted) == before, "S4: a running request was skipped"
    assert sum(item.num_tokens for item in plan.scheduled) <= config.max_num_batched_tokens, "S4"
    slots = {item.slot for item in plan.scheduled}
    assert len(slots) == len(plan.scheduled) and slots <= set(range(config.max_num_seqs)), "S4: slots"

    decodes, chunks = plan.scheduled.decodes, plan.scheduled.chunks
    plain = {item.slot: item.start for item in plan.scheduled if item not in chunks}
    assert {slot: decodes.time + decodes.offsets[slot] for slot in decodes.slots} == plain, (
        "the two forms differ"
    )
    assert decodes.num_context_tokens == sum(plain.values()) + len(plain), "the two forms differ"

    explained = {(event.kind, event.request_id) for event in plan.events if event.reason}
    explained = {(kind, name) for kind, name in explained if kind not in ("limited", "held")}
    decisions = {("preempted", name) for name in plan.preempted}
    assert all(len(tuple(item.pages)) == len(item.pages) for item in plan.scheduled), "S5: it lacks a page"
    holdings = {i.slot: held_in(config, world.live[i.request_id], i, plan) for i in plan.scheduled}
    assert {each.slot for each in plan.new_parts} <= slots, "S6: pages for nobody"
    for item in plan.scheduled:
        entry, num_drafts = world.live[item.request_id], max(item.num_samples - 1, 0)
        request, end = entry.request, item.start + item.num_tokens - num_drafts
        num_left = len(request.prompt_token_ids) + request.max_tokens - len(entry.tokens)
        assert item.start < end <= len(entry.tokens), "S4: at least one token, and none that is unknown"
        assert (item.num_samples > 0) == (end == len(entry.tokens) and num_left > 0), "S4: who samples"
        assert item.num_samples <= num_left and num_drafts <= drafts.get(item.request_id, (0,))[0], "drafts"
        held, position = holdings[item.slot], item.start if item.admitted else window_position(config, entry)
        assert held.keys() >= places_needed(config, position, len(entry.tokens)), "S5: it lacks a page"
        assert len(set(held.values())) == len(held), "S6: it holds a page twice"
        assert held.keys() <= places_needed(config, position, len(entry.tokens) + num_left), (
            "S5: too many pages"
        )
        assert entry.pin in (None, rank), "D1: a strict request runs on another rank"
        if item.admitted:
            assert not any(e is entry for _, results in world.in_flight for e, *_ in results), "S2: too soon"
            assert item.start % config.page_size == 0, "S7: only full pages are shared"
            is_unread = request.skip_reading_prefix_cache and len(entry.tokens) == len(
                request.prompt_token_ids
            )
            assert item.start == 0 or (config.enable_prefix_caching and not is_unread), "S7: a forbidden hit"
            last = (len(entry.tokens) // config.page_size - 1) * config.page_size
            takes_snapshot = config.num_states and config.enable_prefix_caching and last > item.start
            assert pauses_in(plan, item.request_id)[-1:] == [last] * bool(takes_snapshot), (
                "S7: where it pauses"
            )
            decisions.add(("admitted" if entry.rank is None else "resumed", item.request_id))
            if config.policy == "fair" and entry.rank is None:
                decisions.add(("charged", item.request_id))
            if world.router.num_ranks > 1:
                decisions.add(("placed", item.request_id))
        else:
            old = entry.item
            assert (item.start, item.slot) == (entry.num_scheduled, old.slot), "S4: it lost its place"
            assert item.pages[: len(old.pages)] == old.pages, "S6: its pages changed"
        written = {page for (_, index), page in held.items() if index >= item.start // config.page_size}
        others = [other.values() for other in holdings.values() if other is not held]
        assert all(map(written.isdisjoint, others)), "S6: a shared write"
    assert explained == decisions, "every decision has an event with a reason"


def pages_of(rows):
    return set().union(*(row.pages for row in rows))


def may_evict(entry, victim, rank):
    return entry.order[0] < victim.order[0] or (entry.rank == rank and entry.order < victim.order)


class Step:
    """The rules that depend on the order."""

    def __init__(self, world, plans):
        self.world, self.config = world, world.config
        live = world.live
        self.rows = [[self._row(item, plan) for item in plan.scheduled] for plan in plans]
        self.victims = [[live[name] for name in plan.preempted if live[name].item] for plan in plans]
        self.preempted = {live[name] for plan in plans for name in plan.preempted}
        self.rank_of = {row.entry: rank for rank, rows in enumerate(self.rows) for row in rows}
        waiting = (entry for entry in live.values() if entry not in self.rank_of and not entry.is_retired)
        self.waiting = sorted(waiting, key=lambda entry: entry.order)
        self.decoders = [e for e in live.values() if e.item and e.num_scheduled >= e.num_admitted_tokens]
        self.headroom = self.config.headroom_pages * len(self.config.windows)
        budget = self.config.max_num_batched_tokens
        self.cap = self.config.max_background_prefill_tokens or max(32, budget // 8)
        # A chunk that stops short gives up the tokens after its last page, to leave a snapshot.
        self.slack = (self.config.page_size - 1) * bool(self.config.num_states)
        self.limit = sure_limit(self)
        self.is_limited = [has_event([plan], "limited") for plan in plans]

    def check_victims(self, rank):
        rows, victims = self.rows[rank], self.victims[rank]
        orders = [row.entry.order for row in rows]
        assert orders == sorted(orders), "S1: the plan is out of order"
        unseated = [entry for entry in victims if adapters.is_unseated(self.config, entry, rows, victims)]
        if len(unseated) == len(victims):
            return
        first = min(set(victims) - set(unseated), key=lambda entry: entry.order)
        # One that lost its adapter's slot (A2) may have had its room until after the eviction of `first`.
        holders = [first, *(entry for entry in unseated if entry.order < first.order)]
        ahead = [row for row in rows if row.entry.order < first.order]
        pinned_pages = pages_of(ahead).union(*map(self._kept, holders))
        is_hopeless = not self._all_fit([row for row in ahead if not row.admitted], holders)
        for row in rows[len(ahead) :]:
            frees_nothing = row.admitted or self._kept(row.entry) <= pinned_pages
            assert frees_nothing or is_hopeless, "S2: a request was evicted while a later one kept its pages"
        # Admissions after the last one that may evict it cannot be the reason.
        causes = [i for i, row in enumerate(ahead) if row.admitted and may_evict(row.entry, first, rank)]
        ahead = [row for i, row in enumerate(ahead) if not row.admitted or i <= max(causes, default=-1)]
        num_copies = len(self._copies(rank, first) & pages_of(row for row in ahead if row.admitted))
        assert not self._all_fit(ahead, holders, num_copies), "S2: an eviction that nobody needed"

    def check_chunks(self, rank):
        rows = self.rows[rank]
        prefills = [row for row in rows if row.entry not in self.decoders]
        num_spare = self.limit - sum(row.num_tokens for row in rows)
        still_decoding = [entry for entry in self.decoders if entry in self.rank_of]
        num_background = 0
        for index, row in enumerate(prefills):
            if self._yields(row.entry, rows) or any(other.tier < row.entry.tier for other in still_decoding):
                assert row.num_tokens <= max(1, self.cap - num_background), (
                    "S4: background prefill over its cap"
                )
                num_background += row.num_tokens
            end = row.start + row.num_tokens
            assert not any(row.start < pause < end for pause in row.pauses), "S7: it missed a pause"
            if not row.is_content and not self._is_capped(row.entry, prefills[: index + 1]):
                is_last = all(later.num_tokens == 1 for later in prefills[index + 1 :])
                assert is_last and num_spare <= self.slack_in(rows), "S4: tokens go to prefills in order"

    def check_admissions(self, rank):
        rows = self.rows[rank]
        for index, row in enumerate(rows):
            if not row.admitted:
                continue
            entry, ahead = row.entry, rows[:index]
            for other in self._waiting_for(rank):
                is_passable = self._may_await(other) or adapters.is_closed(self.config, other, rows)
                assert other.order > entry.order or is_passable, "S5: it passed a waiting request"
            for other in () if self.is_limited[rank] else ahead:  # the limit may fall after an admission
                assert other.is_content or self._is_capped(other.entry, ahead), "S5: no tokens were left"
            running = [row.entry for row in rows if not row.admitted] + self.victims[rank]
            if all(other.order < entry.order for other in running):
                num_left = self.config.num_parts - len(pages_of([*ahead, row]))
                assert num_left >= self.headroom * index, "S5: it left no headroom"
            self._check_computed_once(row, ahead)

    def check_first_waiting(self, rank):
        """S3 and D3: whoever heads the queue for this rank could not have started here."""
        entry, rows = self._head(rank), self.rows[rank]
        if entry and entry not in self.preempted and not adapters.is_closed(self.config, entry, rows):
            tail = [row for row in rows if may_evict(entry, row.entry, rank)]
            tail += adapters.in_the_way(self.config, entry, rows)
            assert not self.surely_enters(entry, rank, tail), "S3: a request that could start still waits"

    def check_placement(self, rank):
        """D2, D4 and D5, against each rank that surely could have taken the request instead."""
        admitted = [row for row in self.rows[rank] if row.admitted]
        pins = {e.pin for e in self.world.live.values() if e.pin is not None and not e.item}
        for row, other in itertools.product(admitted, range(len(self.rows))):
            entry, blocker = row.entry, self._head(other)
            if other == rank or entry.pin is not None or self.victims[other]:
                continue
            if blocker and blocker.order < entry.order:
                continue
            if victims := self.victims[rank]:
                stayed = [row for row in self.rows[rank] if not row.admitted]
                if len(admitted) == 1 and self._all_fit(stayed, victims):  # so they made way for it
                    first = min(victim.order for victim in victims)
                    tail = [r for r in self.rows[other] if may_evict(entry, r.entry, other)]
                    tail = [r for r in tail if r.entry.order > first]
                    assert not self.surely_enters(entry, other, tail), "D5: it evicted on the wrong rank"
            elif other not in pins and self.surely_enters(entry, other, []):
                head = next(iter(self._waiting_for(rank)), None)
                if head and head.pin == rank and row is admitted[-1]:
                    is_full = len(self.rows[rank]) == self.config.max_num_seqs
                    is_full |= not adapters.fits(self.config, head, [r.entry for r in self.rows[rank]])
                    assert not is_full or head in self.preempted, "D2: it took a strict request's room"
                assert entry.request.dp_rank != other, "D2: its wish was ignored"
                if entry.request.dp_rank != rank:
                    assert self._load(rank, entry) - row.start <= self._load(other, entry), "D4: more work"

    def _row(self, item, plan):
        entry = self.world.live[item.request_id]
        config, held = self.config, held_in(self.config, entry, item, plan)
        if item.admitted:
            old = {page for (_, index), page in held.items() if index < item.start // config.page_size}
            old -= {page for _, page in plan.page_loads}
            position, pauses = item.start, pauses_in(plan, item.request_id)
        else:
            old, position, pauses = self._kept(entry), window_position(config, entry), entry.pauses
        # A page that is handed out in this plan is not the page that a victim held under the same id.
        needed = {held[place] for place in places_needed(config, position, len(entry.tokens))}
        new = {("new", page) for page in needed - old}
        num_tokens = item.num_tokens - max(item.num_samples - 1, 0)
        return Row(entry, item.start, num_tokens, old | new, item.admitted, pauses)

    def _kept(self, entry):
        return set(kept(self.config, entry).values())

    def _copies(self, rank, entry):
        """Its pages that were computed twice. Those may enter the cache only when it lets go of them (S7)."""
        world, size = self.world, self.config.page_size
        return {
            page
            for (_, index), page in kept(self.config, entry).items()
            if world.num_copies[rank, world.kv_kind(entry), *entry.tokens[: (index + 1) * size]] > 1
        }

    def _waiting_for(self, rank):
        return [entry for entry in self.waiting if entry.pin in (None, rank)]

    def is_shut_out(self, entry):
        """A3: it waits for an adapter slot on every rank that it may use, and so blocks nobody."""
        ranks = self.rows if entry.pin is None else [self.rows[entry.pin]]
        return entry not in self.preempted and all(adapters.is_closed(self.config, entry, r) for r in ranks)

    def _head(self, rank):
        return next((entry for entry in self._waiting_for(rank) if not self.is_shut_out(entry)), None)

    def _load(self, rank, newcomer):
        rows = [row for row in self.rows[rank] if not row.admitted or row.entry.order < newcomer.order]
        return sum(len(row.entry.tokens) for row in rows)

    def _all_fit(self, rows, victims, num_more=0):
        config, num_parts = self.config, num_more + len(pages_of(rows).union(*map(self._kept, victims)))
        for victim in victims:
            needed = places_needed(config, window_position(config, victim), len(victim.tokens))
            num_parts += len(needed - victim.held.keys())
        return num_parts <= config.num_parts and len(rows) + len(victims) <= config.max_num_seqs

    def slack_in(self, rows):
        """A backlog's chunk may stop short at its cap, ahead of the one that the budget cuts."""
        return self.slack * (1 + any(not row.is_content and self._is_backlog(row.entry) for row in rows))

    def is_background(self, entry, rows):
        return self._yields(entry, rows) or any(other.tier < entry.tier for other in self.decoders)

    def _yields(self, entry, rows):
        """S9: it is backlog, or less urgent than a backlog that prefills in these rows."""
        ahead = [r.entry for r in rows if r.entry not in self.decoders and r.entry.tier < entry.tier]
        return any(map(self._is_backlog, [entry, *ahead]))

    def _is_backlog(self, entry):
        return self.world.accounts and self.world.accounts.is_background(entry, self.world.num_planned)

    def _is_capped(self, entry, rows):
        """Whether `entry` is background work, and the background prefills in `rows` use up the cap."""
        used = [
            r.num_tokens for r in rows if r.entry not in self.decoders and self.is_background(r.entry, rows)
        ]
        return self.is_background(entry, rows) and sum(used) + self.slack >= self.cap

    def surely_enters(self, entry, rank, tail):
        """Whether there is room and budget for `entry`, even with no cache hit, once `tail` is evicted."""
        config, rows = self.config, self.rows[rank]
        ahead = [row for row in rows if row.entry.order < entry.order]
        staying = [row for row in rows if row not in tail]
        num_parts = len(pages_of(staying)) + len(places_needed(config, 0, len(entry.tokens)))
        if all(row.admitted for row in rows[len(ahead) :]):
            num_parts += self.headroom * len(ahead)
        num_later = min(len(rows), config.max_num_seqs - 1) - len(ahead)
        return (
            len(staying) < config.max_num_seqs
            and num_parts <= config.num_parts
            and adapters.fits(config, entry, [row.entry for row in staying])
            and all(row.is_complete for row in ahead)
            and sum(row.num_tokens for row in ahead) + num_later < self.limit
            and not self._is_capped(entry, ahead)
            and not self._may_await(entry)
        )

    def _num_common_pages(self, entry, other):
        """How many of the pages that `entry` may read from the cache are also pages of `other`."""
        if not self.config.enable_prefix_caching or self.world.kv_kind(entry) != self.world.kv_kind(other):
            return 0
        pairs = zip(entry.tokens[:-1], other.tokens, strict=False)
        return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))) // self.config.page_size

    def _may_await(self, entry):
        """Whether an earlier request is computing a page of `entry`'s prefix."""
        in_flight = {other for _, results in self.world.in_flight for other, *_ in results if not other.ended}
        for other in in_flight | set(self.rank_of):
            is_new = other in self.rank_of and not other.item
            num_pages = self._num_common_pages(entry, other)
            is_uncommitted = is_new or other.admitted_step >= self.world.num_committed
            is_uncommitted |= other.num_committed // self.config.page_size < num_pages
            if other.order < entry.order and num_pages and is_uncommitted:
                return True
        return False

    def _check_computed_once(self, row, ahead):
        size, entry = self.config.page_size, row.entry
        if entry.request.skip_reading_prefix_cache:
            return
        page = row.start // size
        for other in ahead:
            if other.admitted:
                first, end = other.start, len(other.entry.tokens)
            elif other.entry.admitted_step >= self.world.cache_since:
                first, end = other.entry.num_committed, other.entry.num_admitted_tokens
            else:
                continue
            num_common = self._num_common_pages(entry, other.entry)
            is_computing = first // size <= page < min(end // size, num_common)
            if self.config.num_states:  # pages are of no use without a snapshot after them
                is_computing &= any(page < pause // size <= num_common for pause in other.pauses)
            assert not is_computing, "S7: it computes a page that an earlier request is computing"
