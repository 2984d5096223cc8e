"""S10: while a request decodes, a step holds only as many tokens as fit in `max_inter_token_ms`."""

import bisect
from typing import Any

from pagejax.scheduler.pacing.cost import StepCost, Work
from pagejax.scheduler.rank import Rank

_LEAST_PREFILL = 16  # tokens a step, so that a promise that cannot be kept starves nobody


def promised_limit(ranks: list[Rank], most: int, cost: StepCost | None, decoding_tier: Any) -> int:
    """The tokens that the promise allows a rank, up to `most`. It is one limit, because all pad alike."""
    config = ranks[0].config
    assert config.max_inter_token_ms is not None
    least = min(max([len(rank.running) for rank in ranks]) + min(_LEAST_PREFILL, config.page_size), most)
    if cost is None:
        return least
    sizes, promise = cost.sizes(least, most), config.max_inter_token_ms * 1e-3
    too_slow = bisect.bisect(sizes, promise, lo=1, key=lambda n: _seconds(ranks, n, cost, decoding_tier))
    return sizes[too_slow - 1]


def promise_reason(ranks: list[Rank], limit: int, cost: StepCost | None, decoding_tier: Any) -> str:
    reason = f"max_inter_token_ms={ranks[0].config.max_inter_token_ms:g} leaves this step {limit} tokens"
    if cost is None:
        return f"{reason}, the least, because the cost of a step is not known yet"
    return f"{reason}, which should take {_seconds(ranks, limit, cost, decoding_tier) * 1e3:.1f} ms"


def _seconds(ranks: list[Rank], limit: int, cost: StepCost, decoding_tier: Any) -> float:
    return max(cost.rank_seconds([_work(rank, limit, decoding_tier) for rank in ranks]))


def _work(rank: Rank, limit: int, decoding_tier: Any) -> Work:
    """A step of `limit` tokens, in which a new prompt takes what the running requests leave."""
    budget = rank.budget(limit, decoding_tier)
    chunks = [
        (job.num_scheduled, budget.take(job, job.next_chunk_end() - job.num_scheduled))
        for job in rank.prefills
    ]
    if num_left := limit - len(rank.decodes) - sum([length for _, length in chunks]):
        chunks.append((0, num_left))
    return Work.of_sizes(rank.config, len(rank.decodes), rank.decodes.num_tokens, chunks)
