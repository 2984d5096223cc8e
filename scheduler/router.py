"""The scheduler for any number of data-parallel ranks."""

import itertools
from array import array
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pagejax.errors import check_int
from pagejax.scheduler.cache.host_tier import HostTier
from pagejax.scheduler.cache.spans import longest_sequence
from pagejax.scheduler.config import SchedulerConfig
from pagejax.scheduler.drafts import accept_drafts
from pagejax.scheduler.job import Job, by_order
from pagejax.scheduler.pacing.cost import StepCost
from pagejax.scheduler.pacing.pace import Pace
from pagejax.scheduler.plan import Decode, DecodeBatch, ScheduledItem, SchedulerStats, StepPlan
from pagejax.scheduler.policy import Standing, standing
from pagejax.scheduler.rank import Due, Rank
from pagejax.scheduler.request import Request
from pagejax.scheduler.shares import Shares
from pagejax.scheduler.waiting import WaitingQueue


class _Step(NamedTuple):
    """A step in flight. It holds the jobs themselves, because their ids may be reused before its commit."""

    plans: tuple[StepPlan, ...]
    due: list[Due]  # for each rank
    has_drafts: bool


class Router:
    """Plans steps for `num_ranks` ranks that share one queue.

        router = Router(SchedulerConfig(num_pages=64), num_ranks=2)
        router.add(Request("a", [1, 2, 3], max_tokens=8, dp_rank=1))
        plans = router.schedule()  # one per rank
        router.commit(plans, {"a": [17]})

    Every plan must be run and committed, in the order made. Only `check` is thread-safe. With
    `max_inter_token_ms`, assign `step_cost` whenever more is known about what a step takes.
    """

    def __init__(self, config: SchedulerConfig, num_ranks: int = 1) -> None:
        check_int("num_ranks", num_ranks, low=1)
        if config.max_prefill_hold_steps and num_ranks == 1:
            raise ValueError("max_prefill_hold_steps aligns several ranks, and has no effect on one")
        self.config = config
        self.step_cost: StepCost | None = None
        self.num_ranks = num_ranks
        self.max_sequence_len = longest_sequence(config)  # the tokens that one request can have room for
        num_host_slots = config.num_host_pages * len(config.windows)
        self._host_tier = HostTier(num_host_slots) if num_host_slots else None
        self._ranks = [Rank(config, index, self._host_tier) for index in range(num_ranks)]
        self._waiting = WaitingQueue()
        self._shares = Shares(config, num_ranks) if config.policy == "fair" else None
        self._pace = Pace(self._ranks, self._waiting, self._shares)
        self._jobs: dict[str, Job] = {}
        self._stop_tokens: Counter[int] = Counter()  # of all unfinished requests
        self._adapters: Counter[str] = Counter()  # likewise
        self._arrivals = itertools.count()
        self._in_flight: deque[_Step] = deque()

    def check(self, request: Request) -> None:
        """Raises the ValueError that `add` would, except for a duplicate id. Changes nothing."""
        self._standing(request)

    def add(self, request: Request) -> None:
        """Queues a request, or raises ValueError if it could never run."""
        if request.request_id in self._jobs:
            raise ValueError(f"request_id {request.request_id!r} is in use by an unfinished request")
        job = Job.of(request, self._standing(request), next(self._arrivals))
        if self._shares:
            self._shares.open(job, request)
        self._jobs[job.request_id] = job
        self._stop_tokens.update(job.stop_token_ids)
        if job.adapter is not None:
            self._adapters[job.adapter] += 1
        self._waiting.add(job)

    def abort(self, request_id: str) -> None:
        """Ends a request and frees its room. An unknown or ended id is ignored."""
        if request_id in self._jobs:
            self._end(self._jobs[request_id])

    def schedule(self, num_drafts: Mapping[str, int] | None = None) -> tuple[StepPlan, ...]:
        """Plans the next step, one plan per rank. One earlier step may still be uncommitted.

        Args:
          num_drafts: The most draft tokens to verify, for decoding requests. A step with drafts overlaps
            with no other.
        """
        self._check_schedule(num_drafts)
        ranks = self._ranks
        for rank in ranks:
            rank.grow()
        tier = min([tier for rank in ranks if (tier := rank.decoding_tier()) is not None], default=None)
        self._pace.admit(tier, self.step_cost)
        for rank in ranks:
            for victim in rank.victims:
                if not victim.ended:
                    self._waiting.add(victim)
        plans = tuple([rank.finish_plan(tier, num_drafts) for rank in ranks])
        if self.config.num_states or len(self.config.windows) > 1:
            plans = tuple(map(Rank.attach_caches, ranks, plans))
        if self._host_tier:
            plans = self._host_tier.attach_copies(plans)
        has_drafts = any(item.num_samples > 1 for plan in plans for item in plan.scheduled.chunks)
        self._in_flight.append(_Step(plans, [rank.due for rank in ranks], has_drafts))
        return plans

    def commit(
        self,
        plans: Sequence[StepPlan],
        sampled: Mapping[str, Sequence[int]],
        decoded: Sequence[Sequence[int]] | None = None,
    ) -> list[str]:
        """Records that the oldest step in flight has run, and returns the ids that ended with it.

        Args:
          plans: What `schedule` returned.
          sampled: 1 to `num_samples` new tokens for each item that samples, unless it has ended meanwhile.
          decoded: For each rank, a token for each of the `max_num_seqs` slots. The plain decodes then take
            theirs from here, at no cost per request, and `sampled` is for a plan's `chunks` alone.
        """
        tokens_by_rank = self._check_commit(plans, sampled, decoded)
        step, ended = self._in_flight.popleft(), []
        for rank, plan, due, tokens in zip(self._ranks, step.plans, step.due, tokens_by_rank, strict=True):
            rank.decodes.commit(tokens)
            stopped = self._stopped(plan.scheduled.decodes, tokens) if self._stop_tokens else None
            for job in sorted({*due, *stopped}, key=by_order) if stopped else due:
                if not job.ended and self._follow_up(rank, job, due.get(job), sampled):
                    self._end(job)
                    ended.append(job.request_id)
        return ended

    def tokens_of(self, request_id: str) -> Sequence[int]:
        """An unfinished request's prompt and committed tokens. Not a copy: read it before any commit."""
        job = self._jobs[request_id]
        if job.rank is not None:
            self._ranks[job.rank].decodes.catch_up(job)
        return job.tokens

    def reset_prefix_cache(self) -> None:
        """Empties the prefix cache and the host tier. Nothing admitted before now publishes a page."""
        for rank in self._ranks:
            rank.clear_cache()
        if self._host_tier:
            self._host_tier.clear()

    def preempt_all(self) -> None:
        """Invalidates all KV, for a weight swap (S7). The next plan lists the running as preempted."""
        for rank in self._ranks:
            rank.preempt_all()
        self.reset_prefix_cache()

    def replace_adapter(self, name: str, keep_kv: bool = False) -> None:
        """No later admission finds its cached pages. Its running requests restart, unless `keep_kv` (A4)."""
        for rank in self._ranks:
            rank.replace_adapter(name, keep_kv)

    def adapters_in_use(self) -> set[str]:
        """Those of the unfinished requests."""
        return set(self._adapters)

    def has_unfinished_requests(self) -> bool:
        return bool(self._jobs)

    def stats(self) -> SchedulerStats:
        num_victims = sum(not job.ended for rank in self._ranks for job in rank.victims)
        return SchedulerStats(len(self._waiting) + num_victims, tuple(rank.stats() for rank in self._ranks))

    @property
    def num_never_run(self) -> int:
        """How many waiting requests have never been admitted."""
        return len(self._waiting.never_run)

    def last_waiting(self) -> str | None:
        """The id of the last request in the order that has never been admitted."""
        never_run = self._waiting.never_run
        return never_run[-1].request_id if never_run else None

    def _follow_up(
        self, rank: Rank, job: Job, chunk: ScheduledItem | None, sampled: Mapping[str, Sequence[int]]
    ) -> bool:
        """Gives `job` its tokens and the cache its full pages. Says whether it is done."""
        if chunk is None:
            rank.decodes.catch_up(job)
        elif chunk.num_samples == 1:
            job.tokens.append(sampled[job.request_id][0])
        elif chunk.num_samples:
            accept_drafts(job, sampled[job.request_id])
        if chunk is None or chunk.num_samples:
            num_computed = len(job.tokens) - 1
            is_done = num_computed + 1 == job.max_len or job.tokens[-1] in job.stop_token_ids
        else:
            num_computed = chunk.start + chunk.num_tokens
            is_done = num_computed == job.max_len
        if num_computed // self.config.page_size > job.num_settled_pages:
            rank.publish(job, num_computed)
        if chunk and chunk.num_samples > 1 and job.slot is not None and not is_done:
            rank.decodes.add(job)
        return is_done

    def _stopped(self, decodes: DecodeBatch, tokens_by_slot: Sequence[int]) -> list[Job]:
        """The plain decodes whose token is a stop token of any request."""
        is_stop = map(self._stop_tokens.__contains__, map(tokens_by_slot.__getitem__, decodes.slots))
        found = map(self._job_of, itertools.compress(decodes.by_slot.values(), is_stop))
        return list(filter(None, found))

    def _job_of(self, decode: Decode) -> Job | None:
        """None once it has ended, even if its id is in use again."""
        job = self._jobs.get(decode.request_id)
        return job if job and job.order is decode.order else None

    def _end(self, job: Job) -> None:
        job.ended = True
        del self._jobs[job.request_id]
        for token in job.stop_token_ids:
            self._stop_tokens[token] -= 1
            if not self._stop_tokens[token]:
                del self._stop_tokens[token]
        if job.adapter is not None:
            self._adapters[job.adapter] -= 1
            if not self._adapters[job.adapter]:
                del self._adapters[job.adapter]
        if job.slot is None:
            self._waiting.discard(job)
        if job.rank is not None:
            self._ranks[job.rank].forget(job)
        if self._shares:  # last, now that it has caught up with its tokens
            self._shares.close(job)

    def _standing(self, request: Request) -> Standing:
        config, num_prompt = self.config, len(request.prompt_token_ids)
        if request.dp_rank is not None and request.dp_rank >= self.num_ranks:
            raise ValueError(
                f"dp_rank is {request.dp_rank}, but it must be below the number of ranks, {self.num_ranks}"
            )
        if request.adapter is not None and not config.max_loras:
            raise ValueError(f"adapter is {request.adapter!r:.200}, but max_loras is 0, so it has no slot")
        num_tokens = num_prompt + max(request.max_tokens, 1) - 1
        if num_tokens > self.max_sequence_len:
            raise ValueError(
                f"a prompt of {num_prompt} tokens with max_tokens={request.max_tokens} needs room for "
                f"{num_tokens} tokens, but the KV cache holds {self.max_sequence_len} "
                f"({config.num_pages} pages of {config.page_size}): shorten the request or raise num_pages"
            )
        return standing(request, config)

    def _check_schedule(self, num_drafts: Mapping[str, int] | None) -> None:
        if len(self._in_flight) == 2:
            raise ValueError("two plans are in flight: commit the older before scheduling again")
        if self._in_flight and (num_drafts or self._in_flight[0].has_drafts):
            raise ValueError("a plan with drafts overlaps with no other: commit the plan in flight first")
        if num_drafts and self.config.num_states:
            raise ValueError(
                "num_drafts does not work with num_states: a state cannot forget a rejected draft"
            )
        for count in (num_drafts or {}).values():
            check_int("num_drafts", count, low=0)

    def _check_commit(
        self,
        plans: Sequence[StepPlan],
        sampled: Mapping[str, Sequence[int]],
        decoded: Sequence[Sequence[int]] | None,
    ) -> list["array[int]"]:
        """Each rank's tokens by slot. Changes nothing, so that a refused commit can be repeated."""
        if not self._in_flight or tuple(plans) != self._in_flight[0].plans:
            raise ValueError("this is not the oldest plan in flight: commit each plan once, in order")
        step = self._in_flight[0]
        try:
            array("i", itertools.chain.from_iterable(sampled.values()))
            by_rank = None if decoded is None else [array("i", tokens) for tokens in decoded]
        except (TypeError, OverflowError):
            raise ValueError("commit takes a list of integer token ids for each request id") from None
        for due in step.due:
            for job, chunk in due.items():
                if chunk and chunk.num_samples and not job.ended:
                    _check_count(job.request_id, sampled, chunk.num_samples)
        if by_rank is None:
            return [self._by_slot(plan.scheduled.decodes, sampled) for plan in step.plans]
        if list(map(len, by_rank)) != [self.config.max_num_seqs] * self.num_ranks:
            raise ValueError(
                f"decoded must have a token for each of {self.config.max_num_seqs} slots per rank"
            )
        return by_rank

    def _by_slot(self, decodes: DecodeBatch, sampled: Mapping[str, Sequence[int]]) -> "array[int]":
        tokens = array("i", [0]) * self.config.max_num_seqs
        for slot, decode in decodes.by_slot.items():
            given = sampled.get(decode.request_id, ())
            if len(given) == 1:
                tokens[slot] = given[0]
            elif self._job_of(decode):
                _check_count(decode.request_id, sampled, 1)
        return tokens


def _check_count(request_id: str, sampled: Mapping[str, Sequence[int]], num_samples: int) -> None:
    if not 0 < (num_given := len(sampled.get(request_id, ()))) <= num_samples:
        raise ValueError(
            f"request {request_id!r} samples at least 1 and at most {num_samples} "
            f"tokens in this plan, but commit got {num_given}"
        )
