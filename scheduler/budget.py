"""How one rank's tokens are shared out in one step (S4)."""

from typing import Any

from pagejax.scheduler.config import SchedulerConfig
from pagejax.scheduler.job import Job


class TokenBudget:
    """Hands prefill chunks out in order, after one token was set aside for each running request."""

    def __init__(
        self, config: SchedulerConfig, num_spare: int, decoding_tier: Any, caps_backlog: bool
    ) -> None:
        """`decoding_tier` is the most urgent tier that decodes on any rank, or None."""
        self.num_spare = num_spare  # negative once prefills want more
        self._urgent_tier = decoding_tier  # all that is less urgent is background work
        self._caps_backlog = caps_backlog
        self._num_background = config.max_background_prefill_tokens or max(
            32, config.max_num_batched_tokens // 8
        )

    def is_capped_out(self, job: Job) -> bool:
        return self._num_background <= 0 and self._is_background(job)

    def take(self, job: Job, num_wanted: int) -> int:
        """The size of `job`'s chunk, its own set-aside token included."""
        if self._is_background(job):
            num_wanted = max(1, min(num_wanted, self._num_background))
            self._num_background -= num_wanted
            if not self._is_less_urgent(job):  # a backlog, whose cap must not favour less urgent work
                self._urgent_tier = job.tier
        num_extra = max(0, min(num_wanted - 1, self.num_spare))
        self.num_spare -= num_wanted - 1
        return 1 + num_extra

    def _is_background(self, job: Job) -> bool:
        return (job.is_backlog and self._caps_backlog) or self._is_less_urgent(job)

    def _is_less_urgent(self, job: Job) -> bool:
        return self._urgent_tier is not None and self._urgent_tier < job.tier
