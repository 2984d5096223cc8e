"""What a step computes, and how long that takes."""

import bisect
import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple, Self

from pagejax.errors import check_bool, check_int
from pagejax.scheduler.checks import check_number
from pagejax.scheduler.config import SchedulerConfig
from pagejax.scheduler.plan import StepPlan

TERMS = {
    "step_ms": 1e-3,
    "token_us": 1e-6,
    "context_us": 1e-6,
    "attention_ns": 1e-9,
    "page_copy_us": 1e-6,
    "state_us": 1e-6,
}
"""The terms of a `StepCost`, each with its unit in seconds. `Work` ends with what the last five multiply."""


class Work(NamedTuple):
    """One rank's step, in the quantities that its time depends on."""

    num_seqs: int
    num_tokens: int
    num_context: float  # tokens whose KV is read
    num_pairs: float  # of a new token and one that it attends to
    num_copies: int  # pages to or from the host tier
    num_states: int  # recurrent states that are updated

    @classmethod
    def of(cls, plan: StepPlan, config: SchedulerConfig | None) -> Self:
        decodes, chunks = plan.scheduled.decodes, [(i.start, i.num_tokens) for i in plan.scheduled.chunks]
        work = cls.of_sizes(config, len(decodes.slots), decodes.num_context_tokens, chunks)
        return work._replace(num_copies=len(plan.page_saves) + len(plan.page_loads))

    @classmethod
    def of_sizes(
        cls, config: SchedulerConfig | None, num_decodes: int, context: int, chunks: Sequence[tuple[int, int]]
    ) -> Self:
        """Decodes with `context` tokens among them, beside chunks that are each a start and a length.

        Each part of a page bears an equal share of the attention, for the tokens in its window.
        """
        windows = config.windows if config else (None,)
        num_context = num_pairs = 0
        for window in windows:
            num_read = min(context, num_decodes * window) if window else context
            num_context, num_pairs = num_context + num_read, num_pairs + num_read
            for start, length in chunks:
                seen = start + (length + 1) // 2  # by the chunk's middle token
                num_context += (min(start, window - 1) if window else start) + length
                num_pairs += length * (min(seen, window) if window else seen)
        num_seqs, num_tokens = num_decodes + len(chunks), num_decodes + sum([length for _, length in chunks])
        num_states = num_seqs if config and config.num_states else 0
        return cls(num_seqs, num_tokens, num_context / len(windows), num_pairs / len(windows), 0, num_states)


class BucketCost(NamedTuple):
    """A size to which an engine pads its steps, and what that program takes beyond the six terms."""

    num_tokens: int
    decode_only: bool
    extra_ms: float = 0.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepCost:
    """One rank's time for a step, as a sum of six terms.

    The defaults are estimates from data sheets for an 8B model in bfloat16 on an H100.
    """

    step_ms: float = 6.0  # reading the weights
    token_us: float = 25.0  # the matrix products of one new token
    context_us: float = 0.05  # reading the KV of one token of context
    attention_ns: float = 1.0  # one new token attending to one token of context
    page_copy_us: float = 50.0  # one page to or from the host tier
    state_us: float = 35.0  # reading and writing one sequence's recurrent state, if the model has one
    buckets: tuple[BucketCost, ...] = ()  # with these, every rank pays for the tokens of the step's bucket

    def __post_init__(self) -> None:
        for name in TERMS:
            check_number(name, getattr(self, name), low=0)
        if not self.step_ms:
            raise ValueError("step_ms must be above 0")
        for num_tokens, decode_only, extra_ms in self.buckets:
            check_int("a bucket's num_tokens", num_tokens, low=1)
            check_bool("a bucket's decode_only", decode_only)
            check_number("a bucket's extra_ms", extra_ms)

    def seconds(self, plan: StepPlan, config: SchedulerConfig | None = None) -> float:
        return self.rank_seconds([Work.of(plan, config)])[0]

    def rank_seconds(self, works: Sequence[Work]) -> list[float]:
        """How long each rank of one step works. The step takes as long as the slowest (D6)."""
        bucket = self.bucket_of(works)
        fixed = (self.step_ms + (bucket.extra_ms if bucket else 0)) * 1e-3
        seconds = []
        for _, num_tokens, num_context, num_pairs, num_copies, num_states in works:
            us = self.token_us * (bucket.num_tokens if bucket else num_tokens)
            us += self.context_us * num_context + self.page_copy_us * num_copies + self.state_us * num_states
            seconds.append(fixed + us * 1e-6 + self.attention_ns * num_pairs * 1e-9)
        return seconds

    def bucket_of(self, works: Sequence[Work]) -> BucketCost | None:
        """The smallest that holds every rank's tokens, if any does."""
        if not self.buckets:
            return None
        buckets = self._by_kind[all(work.num_tokens == work.num_seqs for work in works)]
        index = bisect.bisect(buckets, (max(work.num_tokens for work in works),))
        return buckets[index] if index < len(buckets) else None

    def sizes(self, least: int, most: int) -> Sequence[int]:
        """The sizes of a step with prefills that waste no padding, from `least` to `most`."""
        if not self.buckets:
            return range(least, most + 1)
        return [*(b.num_tokens for b in self._by_kind[False] if least <= b.num_tokens < most), most]

    @functools.cached_property
    def _by_kind(self) -> dict[bool, list[BucketCost]]:
        return {kind: sorted(b for b in self.buckets if b.decode_only == kind) for kind in (False, True)}
