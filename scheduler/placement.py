"""Which of the ranks that can admit a flexible request gets it (D2, D4, D5)."""

from typing import Any

from pagejax.scheduler.cache.spans import parts_for
from pagejax.scheduler.job import Job
from pagejax.scheduler.rank import Offer
from pagejax.scheduler.waiting import WaitingQueue


def place(job: Job, offers: list[Offer], waiting: WaitingQueue, decoding_tier: Any) -> tuple[Offer, str]:
    """The best offer, and why it is."""
    if job.pin is not None:
        return offers[0], "its strict pin"
    with_room = [offer for offer in offers if not offer.victims]
    if not with_room:
        latest = max(offers, key=lambda offer: offer.victims[0].order)
        return latest, "no rank had room, and the victims here are the latest in the order"

    unneeded, needed = [], []
    for offer in with_room:
        strict = _displaced(job, offer, waiting, decoding_tier)
        if strict is None:
            unneeded.append(offer)
        else:
            needed.append((offer, strict))
    if not unneeded:
        offer, strict = max(needed, key=lambda pair: pair[1].order)
        return offer, f"strict requests need every rank with room, and {strict.request_id} is the latest"

    for offer in unneeded:
        if offer.rank.index == job.wish:
            return offer, "its wish"
    best = min(unneeded, key=_work)
    reason = f"least work: {best.rank.num_context_tokens} tokens of context and {best.num_tokens} to compute"
    if job.wish is not None:
        is_needed = any(offer.rank.index == job.wish for offer, _ in needed)
        reason += f"; rank {job.wish} " + ("is needed by a strict request" if is_needed else "had no room")
    return best, reason


def _work(offer: Offer) -> tuple[int, int]:
    """D4. Among equals, the rank that has more of the prefix on the device."""
    return offer.rank.num_context_tokens + offer.num_tokens, -len(offer.prefix.pages)


def _displaced(job: Job, offer: Offer, waiting: WaitingQueue, decoding_tier: Any) -> Job | None:
    """The first request pinned to the offer's rank that would not fit beside `job`, cache hits aside."""
    rank, config = offer.rank, offer.rank.config
    pinned = waiting.lane(rank.index)
    if not pinned:
        return None
    budget = rank.budget_for(job, decoding_tier)
    num_running, num_parts = len(rank.running), rank.pool.num_available - offer.num_parts
    ahead, num_tokens = job, offer.num_tokens
    adapters = {*rank.adapters.holders, job.adapter}
    for strict in pinned:
        if strict.slot is not None:  # admitted earlier in this plan
            continue
        budget.num_spare -= 1
        budget.take(ahead, num_tokens)
        num_running += 1
        num_parts -= parts_for(rank.pool.spans, strict.num_tokens)
        has_tokens = budget.num_spare > 0 and not budget.is_capped_out(strict)
        has_room = num_running < config.max_num_seqs and num_parts >= rank.headroom * num_running
        adapters.add(strict.adapter)
        if not (has_tokens and has_room and len(adapters - {None}) <= config.max_loras):
            return strict
        ahead, num_tokens = strict, strict.num_tokens
    return None
