"""A router, a fake device and a ledger of what the plans said. Every plan is held to every rule.

It uses the public interface only, so it shares no bookkeeping with what it checks.
"""

import dataclasses
from collections import Counter, deque

from pagejax.scheduler import Request, Router, ScheduledItem, SchedulerConfig
from tests.scheduler.accounts import Accounts
from tests.scheduler.adapters import Bank
from tests.scheduler.device import VOCABULARY, Device, next_token, solo_output
from tests.scheduler.holdings import held_in, pauses_in, window_position
from tests.scheduler.pacing.rules import has_event
from tests.scheduler.rules import check_plans, key_and_tier

SMALL = {
    "num_pages": 64,
    "page_size": 4,
    "max_num_seqs": 8,
    "max_num_batched_tokens": 256,
    "headroom_pages": 0,
}


@dataclasses.dataclass(eq=False)
class Entry:
    request: Request
    order: tuple
    tier: object
    tokens: list  # as the device knows them, those in flight included
    output: list = dataclasses.field(default_factory=list)  # committed
    rank: int | None = None  # of the latest admission
    item: ScheduledItem | None = None  # the latest, while it runs
    held: dict = dataclasses.field(default_factory=dict)  # ids by place, in that item's plan
    window_position: int = 0
    pauses: list = dataclasses.field(default_factory=list)
    num_scheduled: int = 0
    num_committed: int = 0
    num_admitted_tokens: int = 0
    admitted_step: int = -1
    adapter_version: int = 0  # at that admission
    num_computed: int = 0  # over all admissions
    num_preemptions: int = 0
    is_retired: bool = False  # its last step is planned
    ended: bool = False

    @property
    def pin(self):
        return self.request.dp_rank if self.request.dp_relax is False else None


class World:
    def __init__(self, num_ranks=1, step_cost=None, **options):
        self.config = SchedulerConfig(**SMALL | options)
        self.router = Router(self.config, num_ranks)
        self.router.step_cost = step_cost
        self.accounts = Accounts(self.config, num_ranks) if self.config.policy == "fair" else None
        self.num_held_steps = 0  # in a row
        self.device = Device(self.config)
        self.bank = Bank(self.config)
        self.adapter_versions = Counter()
        self.live = {}
        self.all = {}  # the latest entry under each id
        self.in_flight = deque()
        self.restarted = []  # by preempt_all or replace_adapter, and not yet listed
        self.num_arrivals = self.num_planned = self.num_committed = 0
        self.cache_since = 0  # the first step whose pages may be shared
        self.finish_order = []
        self.num_copies = Counter()  # how often each rank has computed the page that ends these tokens

    def add(self, request_id, prompt, max_tokens=4, **options):
        request = Request(request_id, list(prompt), max_tokens, **options)
        self.router.add(request)
        key, tier = key_and_tier(request, self.config)
        if self.accounts:
            key, charge = self.accounts.key(request)
        entry = Entry(request, (key, self.num_arrivals), tier, list(prompt))
        if self.accounts:
            self.accounts.arrived(entry, charge, self.num_planned)
        self.live[request_id] = self.all[request_id] = entry
        self.num_arrivals += 1
        return entry

    def abort(self, request_id):
        self.router.abort(request_id)
        if request_id in self.live:
            self._end(self.live[request_id])
        self.check_stats()

    def reset_prefix_cache(self):
        self.router.reset_prefix_cache()
        self.cache_since = self.num_planned

    def swap_weights(self):
        self.router.preempt_all()
        self.device.weights += 1
        self.cache_since = self.num_planned
        for entry in self.live.values():
            if entry.item and not entry.is_retired:
                self.restarted.append(entry)
            entry.item = None
        self.check_stats()

    def replace_adapter(self, name, keep_kv=False):
        self.router.replace_adapter(name, keep_kv)
        self.adapter_versions[name] += 1
        for entry in self.live.values():
            if entry.is_retired:
                entry.item = None
            elif entry.item and entry.request.adapter == name and not keep_kv:
                self.restarted.append(entry)
                entry.item = None
        self.check_stats()

    def kv_kind(self, entry):
        """Only requests that agree in this may share a page."""
        adapter = entry.request.adapter
        version = entry.adapter_version if entry.item else self.adapter_versions[adapter]
        return entry.request.cache_salt, adapter, version

    def schedule(self, drafts=None):
        """`drafts` maps an id to how many drafts it wants and how many of them will be right."""
        drafts = drafts or {}
        plans = self.router.schedule({name: wanted for name, (wanted, _) in drafts.items()})
        for entry in self.live.values():
            if entry.is_retired:
                entry.item = None
        if self.accounts:
            starts = {self.live[item.request_id]: item.start for plan in plans for item in plan.scheduled}
            for entry in sorted((entry for entry in starts if entry.rank is None), key=lambda e: e.order):
                self.accounts.started(entry, starts[entry])
        check_plans(self, plans, drafts)
        self.restarted = []
        self.num_held_steps = self.num_held_steps + 1 if has_event(plans, "held") else 0
        for plan in plans:
            for request_id in plan.preempted:
                self.live[request_id].item = None
                self.live[request_id].num_preemptions += 1
        self.in_flight.append((plans, self._run(plans, drafts)))
        self.num_planned += 1
        self.check_stats()
        return plans

    def commit(self):
        plans, results = self.in_flight.popleft()
        for items in (plan.scheduled for plan in plans):
            read_late = {item for _, item in items.decodes.items()}
            assert read_late == set(items) - set(items.chunks), "a plan changed after it was made"
        results = [result for result in results if not result[0].ended]
        sampled = {entry.request.request_id: new for entry, new, _ in results if new}
        ended = self.router.commit(plans, *self._as_the_engine_or_not(plans, sampled))
        self.num_committed += 1
        expected = []
        for entry, new, num_computed in results:
            request = entry.request
            entry.num_committed = num_computed
            stop = next((i + 1 for i, token in enumerate(new) if token in request.stop_token_ids), None)
            entry.output += new[:stop]
            has_prompt = num_computed >= len(request.prompt_token_ids)
            if stop or (has_prompt and len(entry.output) >= request.max_tokens):
                assert entry.output == solo_output(request), "S8: scheduling changed the answer"
                expected.append(request.request_id)
                self._end(entry)
        assert ended == expected, "commit names the wrong requests"
        self.finish_order += ended
        if self.num_committed % 7 == 0:  # seldom, because asking makes a request catch up
            for name, entry in self.live.items():
                assert list(self.router.tokens_of(name)) == [
                    *entry.request.prompt_token_ids,
                    *entry.output,
                ], "S8"
        self.check_stats()
        return ended

    def step(self):
        plans = self.schedule()
        self.commit()
        return plans

    def drain(self, overlap=False):
        """Runs until every request has ended, and returns the number of steps."""
        # The first request in the order advances in every step, bar a few when it takes the lead.
        limit = sum(len(e.tokens) + e.request.max_tokens + 3 for e in self.live.values()) + 3
        limit += len(self.live) * self.config.max_prefill_hold_steps
        first = self.num_planned
        while self.live or self.in_flight:
            if self.live and len(self.in_flight) <= overlap:
                self.schedule()
            else:
                self.commit()
            assert self.num_planned - first <= limit, "a request never ends"
        assert all(rank.num_held_pages == 0 for rank in self.router.stats().ranks), "S6: a page leaked"
        return self.num_planned - first

    def check_stats(self):
        stats, live = self.router.stats(), list(self.live.values())
        for index, rank in enumerate(stats.ranks):
            running = [entry for entry in live if entry.item and entry.rank == index]
            assert rank.num_running == len(running), "S4: who runs"
            held = {page for entry in running for page in entry.held.values()}
            assert rank.num_held_pages == -(-len(held) // len(self.config.windows)), (
                "S6: it holds other pages"
            )
            total = rank.num_free_pages + rank.num_cached_pages + rank.num_held_pages
            assert total == self.config.num_pages, "S6: pages are not conserved"
        assert stats.num_waiting == sum(not entry.item and not entry.is_retired for entry in live)
        never_run = sorted((entry.order, entry.request.request_id) for entry in live if entry.rank is None)
        assert self.router.num_never_run == len(never_run)
        assert self.router.last_waiting() == (never_run[-1][1] if never_run else None), "S1: the last to wait"
        assert self.router.adapters_in_use() == {entry.request.adapter for entry in live} - {None}
        assert self.router.has_unfinished_requests() == bool(live)

    def _as_the_engine_or_not(self, plans, sampled):
        """Two commits in three give the plain decodes' tokens by slot, among noise."""
        if self.num_committed % 3 == 0:
            return (sampled,)
        decoded = [[self.num_committed % VOCABULARY] * self.config.max_num_seqs for _ in plans]
        for plan, tokens in zip(plans, decoded, strict=True):
            for slot, decode in plan.scheduled.decodes.by_slot.items():
                if decode.request_id in sampled:
                    (tokens[slot],) = sampled.pop(decode.request_id)
        return sampled, decoded

    def _run(self, plans, drafts):
        """Dispatches a step: the copies, then all writes, then all reads."""
        self.device.copy_pages(plans)
        rows, results = [], []
        for rank, plan in enumerate(plans):
            self.device.update_tables(rank, plan)
            self.bank.update(rank, plan)
            sources = self.device.move_states(rank, plan)
            for item in plan.scheduled:
                entry = self.live[item.request_id]
                position = item.start if item.admitted else window_position(self.config, entry)
                entry.held, entry.window_position = held_in(self.config, entry, item, plan), position
                entry.pauses = pauses_in(plan, item.request_id) if item.admitted else entry.pauses
                inputs = list(entry.tokens)
                for index in range(item.num_samples - 1):
                    is_wrong = index >= drafts[item.request_id][1]
                    inputs.append((next_token(inputs) + is_wrong) % VOCABULARY)
                assert self.bank.read(rank, item) == entry.request.adapter, "A1: it reads a wrong adapter"
                if item.admitted:
                    entry.adapter_version = self.adapter_versions[entry.request.adapter]
                salt, step = self.kv_kind(entry), self.num_planned
                self.device.write(rank, item, salt, inputs, step)
                for end in range(item.start + 1, item.start + item.num_tokens + 1):
                    if not end % self.config.page_size:
                        self.num_copies[rank, salt, *inputs[:end]] += 1
                hits = (
                    self.device.recur(rank, item, sources[item.slot], salt, inputs, step) if sources else []
                )
                rows.append((rank, item, entry, inputs, hits))
        for rank, item, entry, inputs, hits in rows:
            hits += self.device.read(rank, item, self.kv_kind(entry), inputs)
            if item.admitted:
                assert all(step < self.num_committed for step in hits), "S7: a hit on an uncommitted page"
                assert all(step >= self.cache_since for step in hits), "S7: a hit from before a reset"
                entry.num_committed, entry.num_admitted_tokens = item.start, len(entry.tokens)
                entry.admitted_step = self.num_planned
            new = []
            while len(new) < item.num_samples and inputs[: len(entry.tokens)] == entry.tokens:
                new.append(next_token(entry.tokens))
                entry.tokens.append(new[-1])
            entry.rank, entry.item = rank, item
            entry.num_scheduled = item.start + item.num_tokens - item.num_samples + len(new)
            entry.num_computed += item.num_tokens
            num_prompt = len(entry.request.prompt_token_ids)
            is_full = len(entry.tokens) == num_prompt + entry.request.max_tokens
            entry.is_retired = is_full and entry.num_scheduled >= num_prompt and item.num_samples < 2
            results.append((entry, new, entry.num_scheduled))
        return results

    def _end(self, entry):
        entry.ended, entry.item = True, None
        if self.accounts:
            self.accounts.ended(entry)
        del self.live[entry.request.request_id]
