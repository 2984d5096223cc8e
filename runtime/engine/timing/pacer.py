"""Keeps `max_inter_token_ms`: times the steps, and tells the scheduler what one should be taken to cost."""

import logging
import math
import statistics
from collections import deque
from collections.abc import Iterable, Sequence

import numpy as np

from pagejax.runtime.engine.timing.fit import TimedStep, fit_cost, scaled
from pagejax.scheduler import SchedulerConfig, StepCost, StepPlan
from pagejax.scheduler.pacing.cost import BucketCost, Work

_logger = logging.getLogger(__name__)

_NUM_REMEMBERED = 512  # steps with prefills
_HALF_LIFE = 24  # so that the fit follows a device whose speed changes, and retries a size that seemed slow
_NUM_RECENT = 64  # those that set the margin
_MARGIN_PERCENTILE = 90
_FIT_EVERY = 16
_NUM_JUDGED = 32  # steps with decodes, of which most must be late for a warning
_WARN_EVERY_SECONDS = 60


class Pacer:
    def __init__(self, config: SchedulerConfig, buckets: Iterable[BucketCost]) -> None:
        assert config.max_inter_token_ms is not None
        self.cost: StepCost | None = None  # with a margin for how much steps have varied of late
        self._config, self._promise = config, config.max_inter_token_ms * 1e-3
        self._shape = StepCost(buckets=tuple(buckets))
        self._steps: deque[TimedStep] = deque(maxlen=_NUM_REMEMBERED)
        self._num_unfitted = 0
        self._gaps: list[float] = []
        self._last_end = self._last_warning = -math.inf

    def add_step(self, start: float, end: float, plans: Sequence[StepPlan], is_typical: bool) -> None:
        """A step is not typical if something compiled meanwhile, or nobody waited for its end."""
        seconds = end - max(start, self._last_end)  # a step that was launched early ran after the one before
        self._last_end = end
        if not is_typical or seconds <= 0:
            return
        if any(plan.scheduled.decodes.slots for plan in plans):
            self._judge(seconds, end, plans)
        if any(item.num_tokens > 1 for plan in plans for item in plan.scheduled.chunks):
            works = [Work.of(plan, self._config) for plan in plans]
            expected = max(self.cost.rank_seconds(works)) if self.cost else 0
            self._learn(TimedStep.of(works, self._shape, seconds), seconds > max(expected, self._promise))

    def _learn(self, step: TimedStep, is_surprise: bool) -> None:
        is_new = all(step.bucket != other.bucket for other in reversed(self._steps))
        self._steps.append(step)
        self._num_unfitted += 1
        if is_new or is_surprise or self._num_unfitted >= min(len(self._steps) / 4, _FIT_EVERY):
            cost, ratios = fit_cost(self._steps, self._shape, _HALF_LIFE)
            self.cost = scaled(cost, float(np.percentile(ratios[-_NUM_RECENT:], _MARGIN_PERCENTILE)))
            self._num_unfitted = 0

    def _judge(self, seconds: float, now: float, plans: Sequence[StepPlan]) -> None:
        """Prefills shrink to the least long before most steps are late, so then the decodes are to blame."""
        self._gaps.append(seconds)
        if len(self._gaps) < _NUM_JUDGED:
            return
        typical, self._gaps = statistics.median(self._gaps), []
        if typical > self._promise and now - self._last_warning >= _WARN_EVERY_SECONDS:
            self._last_warning = now
            _logger.warning(
                "max_inter_token_ms=%g cannot be kept: with %d decodes on a rank and next to no prefill, "
                "a step takes %.1f ms. Raise it, or lower max_num_seqs or max_model_len.",
                self._promise * 1e3,
                max(len(plan.scheduled.decodes.slots) for plan in plans),
                typical * 1e3,
            )
