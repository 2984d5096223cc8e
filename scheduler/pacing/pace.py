"""Admission under the rules that hold it back or shorten a step (S9, S10, D7)."""

from typing import Any

from pagejax.scheduler.admission import Admission
from pagejax.scheduler.job import Job, by_order
from pagejax.scheduler.pacing.alignment import Alignment
from pagejax.scheduler.pacing.cost import StepCost
from pagejax.scheduler.pacing.promise import promise_reason, promised_limit
from pagejax.scheduler.rank import Rank
from pagejax.scheduler.shares import Shares
from pagejax.scheduler.waiting import WaitingQueue


class Pace:
    def __init__(self, ranks: list[Rank], waiting: WaitingQueue, shares: Shares | None) -> None:
        self._ranks, self._waiting, self._shares = ranks, waiting, shares
        self._config = ranks[0].config
        self._alignment = Alignment(ranks, waiting) if self._config.max_prefill_hold_steps else None

    def admit(self, decoding_tier: Any, cost: StepCost | None) -> None:
        """Settles who starts in this step, and each rank's `token_limit`."""
        ranks, shares, most = self._ranks, self._shares, self._config.max_num_batched_tokens
        if shares and (caps_backlog := shares.begin_step()) != ranks[0].caps_backlog:
            for rank in ranks:
                rank.caps_backlog = caps_backlog
        has_promise = self._config.max_inter_token_ms is not None and decoding_tier is not None
        limit = promised_limit(ranks, most, cost, decoding_tier) if has_promise else most
        self._set_limit(limit)
        is_held = self._alignment and self._alignment.holds(decoding_tier)
        admitted = [] if is_held else Admission(ranks, self._waiting, decoding_tier).run()
        for job in admitted:
            if shares and job.rank is not None and (reason := shares.start(job)):
                ranks[job.rank].explain(job, "charged", reason)
        if has_promise and admitted:  # after a cache hit, its chunk lies deeper than was allowed for
            limit = promised_limit(ranks, limit, cost, decoding_tier)

        prefills = [job for rank in ranks for job in rank.prefills] if shares or limit < most else []
        passer = max(filter(shares.has_passed, prefills), key=by_order, default=None) if shares else None
        if passer and (needed := self._tokens_up_to(passer)) < limit:
            reason = f"this step ends with request {passer.request_id}, whose tenant has used less"
            self._cut(needed, decoding_tier, reason)
        elif prefills and limit < most:
            self._cut(limit, decoding_tier, promise_reason(ranks, limit, cost, decoding_tier))

    def _tokens_up_to(self, last: Job) -> int:
        """What the fullest rank needs for the prefills up to `last`, and a token for every other request."""
        return max(
            len(rank.running)
            + sum([j.next_chunk_end() - j.num_scheduled - 1 for j in rank.prefills if j.order <= last.order])
            for rank in self._ranks
        )

    def _cut(self, limit: int, decoding_tier: Any, reason: str) -> None:
        """Also names, on each rank, the first prefill that `limit` cuts short."""
        self._set_limit(limit)
        for rank in self._ranks:
            budget = rank.budget(limit, decoding_tier)
            for job in rank.prefills:
                budget.take(job, job.next_chunk_end() - job.num_scheduled)
                if budget.num_spare < 0:
                    rank.explain(job, "limited", reason)
                    break

    def _set_limit(self, limit: int) -> None:
        if limit != self._ranks[0].token_limit:
            for rank in self._ranks:
                rank.token_limit = limit
