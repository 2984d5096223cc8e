"""D7: ranks step together, so a prefill on one stalls the decodes of all. They had better prefill at once."""

import itertools
from typing import Any

from pagejax.scheduler.admission import MAX_PASSED, is_shut_out
from pagejax.scheduler.job import Job, by_order
from pagejax.scheduler.rank import Rank
from pagejax.scheduler.waiting import WaitingQueue


class Alignment:
    """Decides, step by step, whether the waiting requests are held back although one could start."""

    def __init__(self, ranks: list[Rank], waiting: WaitingQueue) -> None:
        self._ranks, self._waiting = ranks, waiting
        self._max_steps = ranks[0].config.max_prefill_hold_steps
        self._num_steps = 0  # held in a row

    def holds(self, decoding_tier: Any) -> bool:
        is_held = (
            decoding_tier is not None and self._num_steps < self._max_steps and self._hold(decoding_tier)
        )
        self._num_steps = self._num_steps + 1 if is_held else 0
        return is_held

    def _hold(self, decoding_tier: Any) -> bool:
        ranks = self._ranks
        flexible = self._heads(None, ranks)
        pinned = [self._heads(rank.index, [rank]) for rank in ranks]
        starts = []  # on the ranks that have no prefill, but could begin one
        for rank, own in zip(ranks, pinned, strict=True):
            job = min(flexible[:1] + own, key=by_order, default=None)
            if job and not rank.prefills and rank.offer(job, decoding_tier):
                starts.append((rank, job))
        num_unfilled = max(sum([job.pin is None for _, job in starts]) - len(flexible), 0)
        num_ready = sum([bool(rank.prefills) for rank in ranks]) + len(starts) - num_unfilled
        if not starts or num_ready == len(ranks):
            return False
        last_tier = max([_last_tier(rank) for rank in ranks if rank.running])
        if any(job.rank is not None or job.tier < last_tier for job in itertools.chain(flexible, *pinned)):
            return False
        rank, job = starts[0]
        reason = f"only {num_ready} of {len(ranks)} ranks could prefill"
        rank.explain(job, "held", f"{reason}; step {self._num_steps + 1} of at most {self._max_steps}")
        return True

    def _heads(self, pin: int | None, ranks: list[Rank]) -> list[Job]:
        """As many from the front of a lane as it has ranks, bar those that admission would pass (A3)."""
        front = itertools.islice(self._waiting.lane(pin), MAX_PASSED)
        return list(itertools.islice((job for job in front if not is_shut_out(job, ranks)), len(ranks)))


def _last_tier(rank: Rank) -> Any:
    return max(rank.decodes.tiers[-1:] + [job.tier for job in rank.prefills])
