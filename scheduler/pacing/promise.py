"""S10: while a request decodes, a step holds only as many tokens as fit in `max_inter_token_ms`."""

import bisect
from typing import Any

from pagejax.scheduler.budget import TokenBudget
from pagejax.scheduler.pacing.cost import StepCost, Work
from pagejax.scheduler.rank import Rank

_LEAST_PREFILL = 16  # tokens a step, so that a promise that cannot be kept starves nobody


def limit_tokens(ranks: list[Rank], cost: StepCost | None, decoding_tier: Any) -> None:
    """Lowers `token_limit` to what the promise allows. It is one limit, because all ranks pad alike."""
    config, most = ranks[0].config, ranks[0].token_limit
    assert config.max_inter_token_ms is not None
    limit = min(max([len(rank.running) for rank in ranks]) + min(_LEAST_PREFILL, config.page_size), most)
    if cost:
        sizes, promise = cost.sizes(limit, most), config.max_inter_token_ms * 1e-3
        too_slow = bisect.bisect(sizes, promise, lo=1, key=lambda n: _seconds(ranks, n, cost, decoding_tier))
        limit = sizes[too_slow - 1]
    for rank in ranks:
        rank.token_limit = limit


def explain_limit(ranks: list[Rank], cost: StepCost | None, decoding_tier: Any) -> None:
    """Names, on each rank, the first prefill that the limit cuts short."""
    config, limit = ranks[0].config, ranks[0].token_limit
    if limit == config.max_num_batched_tokens or not any(rank.prefills for rank in ranks):
        return
    reason = f"max_inter_token_ms={config.max_inter_token_ms:g} leaves this step {limit} tokens, "
    if cost:
        reason += f"which should take {_seconds(ranks, limit, cost, decoding_tier) * 1e3:.1f} ms"
    else:
        reason += "the least, because the cost of a step is not known yet"
    for rank in ranks:
        budget = TokenBudget(config, limit - len(rank.running), decoding_tier)
        for job in rank.prefills:
            budget.take(job, job.next_chunk_end() - job.num_scheduled)
            if budget.num_spare < 0:
                rank.explain(job, "limited", reason)
                break


def _seconds(ranks: list[Rank], limit: int, cost: StepCost, decoding_tier: Any) -> float:
    return max(cost.rank_seconds([_work(rank, limit, decoding_tier) for rank in ranks]))


def _work(rank: Rank, limit: int, decoding_tier: Any) -> Work:
    """A step of `limit` tokens, in which a new prompt takes what the running requests leave."""
    budget = TokenBudget(rank.config, limit - len(rank.running), decoding_tier)
    chunks = [
        (job.num_scheduled, budget.take(job, job.next_chunk_end() - job.num_scheduled))
        for job in rank.prefills
    ]
    num_decodes = len(rank.running) - len(chunks)
    context = rank.num_context_tokens - sum([job.num_tokens for job in rank.prefills])
    if num_left := limit - num_decodes - sum([length for _, length in chunks]):
        chunks.append((0, num_left))
    return Work.count(rank.config, num_decodes, context, chunks)
