"""D7: ranks step together, so a prefill on one stalls the decodes of all. They had better prefill at once."""

import itertools
from typing import Any

from pagejax.scheduler.job import by_order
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
        flexible = self._waiting.lane(None)[: len(ranks)]
        pinned = [self._waiting.lane(rank.index)[:1] for rank in ranks]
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


def _last_tier(rank: Rank) -> Any:
    return max(rank.decodes.tiers[-1:] + [job.tier for job in rank.prefills])
