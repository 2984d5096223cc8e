"""Speculative decoding: extra positions for a decoding request, out of what a plan leaves over."""

from collections.abc import Sequence

from pagejax.scheduler.cache.pages import PagePool
from pagejax.scheduler.job import Job


def grant_drafts(job: Job, start: int, num_wanted: int, pool: PagePool) -> int:
    """Finds pages for drafts after the token at `start`, among those that no request holds. Says how many."""
    end = start + 1
    granted = min(num_wanted, job.max_len - end - 1)
    for table in job.tables:
        granted = min(granted, (table.first + table.span.max_pages) * pool.config.page_size - end)
    while granted > 0 and pool.num_missing(job, end + granted) > pool.num_available:
        granted -= 1
    if granted <= 0:
        return 0
    pool.extend(job, end + granted)
    job.num_covered = 0  # its window moves with the drafts that are accepted
    return granted


def accept_drafts(job: Job, tokens: Sequence[int]) -> None:
    """Keeps `tokens` up to a stop token. What rejected drafts wrote counts as never computed."""
    for token in tokens:
        job.tokens.append(token)
        if token in job.stop_token_ids:
            break
    job.num_tokens = len(job.tokens)
    job.num_scheduled = job.num_tokens - 1
