"""The words of a plan's events."""

from pagejax.scheduler.cache.prefix import Prefix
from pagejax.scheduler.config import SchedulerConfig
from pagejax.scheduler.job import Job


def room(num_parts: int, config: SchedulerConfig) -> str:
    return _count(num_parts, "page" if len(config.windows) == 1 else "page part")


def admission_reason(job: Job, num_victims: int, prefix: Prefix, config: SchedulerConfig) -> str:
    found = f"evicted {_count(num_victims, 'request')}" if num_victims else "found free room"
    reason = f"{found}; {job.num_scheduled} of its {_count(job.num_tokens, 'token')} cached"
    if prefix.num_known > prefix.num_cached:
        lacking = ["state snapshot"] * bool(config.num_states) + ["window"] * any(config.windows)
        num_tokens = prefix.num_known * config.page_size
        reason += f"; others have its first {num_tokens}, but no {' or '.join(lacking)} there"
    if job.pauses:
        reason += f"; it pauses for a snapshot at {' and '.join(map(str, job.pauses))}"
    return reason


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" + ("" if number == 1 else "s")
