"""Speculative decoding: extra positions for a decoding request, out of what a plan leaves over."""

from collections.abc import Mapping, Sequence

from pagejax.scheduler.job import Job
from pagejax.scheduler.plan import StepPlan
from pagejax.scheduler.rank import Rank


def grant_drafts(rank: Rank, plan: StepPlan, num_drafts: Mapping[str, int]) -> StepPlan:
    """Widens the decodes of a finished plan, in order. Drafts use only pages that no request holds."""
    config, pool, items = rank.config, rank.pool, list(plan.scheduled)
    num_spare = rank.token_limit - sum(item.num_tokens for item in items)
    for index, (job, item) in enumerate(zip(rank.running, plan.scheduled, strict=True)):
        if job.request_id not in num_drafts or item.admitted or item.num_tokens != 1 or not item.num_samples:
            continue
        granted = min(num_drafts[job.request_id], num_spare, job.max_len - job.num_tokens)
        for table in job.tables:
            granted = min(
                granted, (table.first + table.span.max_pages) * config.page_size - job.num_scheduled
            )
        while granted > 0 and pool.num_missing(job, job.num_scheduled + granted) > pool.num_available:
            granted -= 1
        if granted > 0:
            pool.extend(job, job.num_scheduled + granted)
            job.num_covered = 0  # its window moves with the drafts that are accepted
            num_spare -= granted
            items[index] = item._replace(
                num_tokens=1 + granted, num_samples=1 + granted, pages=job.planned_pages
            )
    return plan._replace(scheduled=tuple(items))


def accept_drafts(job: Job, tokens: Sequence[int]) -> None:
    """Keeps `tokens` up to a stop token. What rejected drafts wrote counts as never computed."""
    for token in tokens:
        job.tokens.append(token)
        if token in job.stop_token_ids:
            break
    job.num_tokens = len(job.tokens)
    job.num_scheduled = job.num_tokens - 1
