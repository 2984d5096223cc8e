"""Fits a `StepCost` to timed steps. Imports no JAX, because the simulator fits a trace with it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from pagejax.scheduler.pacing.cost import TERMS, BucketCost, StepCost, Work

_OUTLIER = 0.2  # a step that is off by more than this share counts for less and less
_NUM_ROUNDS = 4
# Pulls toward zero, as fractions of one step's. They decide only what the steps leave open: the time is then
# shared evenly among the terms that could explain it, and a bucket's own extra explains the least.
_TERM_PULL, _EXTRA_PULL = 0.01, 0.3


class TimedStep(NamedTuple):
    amounts: np.ndarray  # [ranks, terms], what each of `TERMS` multiplies
    bucket: BucketCost | None
    seconds: float

    @classmethod
    def of(cls, works: Sequence[Work], shape: StepCost, seconds: float) -> Self:
        """`shape` has the engine's buckets."""
        bucket = shape.bucket_of(works)
        amounts = np.array(works, float)
        amounts[:, 0] = 1
        if bucket:
            amounts[:, 1] = bucket.num_tokens
        return cls(amounts, bucket, seconds)


class Fit(NamedTuple):
    cost: StepCost
    ratios: np.ndarray  # for each step, its time over what `cost` predicts


def fit_cost(steps: Sequence[TimedStep], shape: StepCost, half_life: float = math.inf) -> Fit:
    """Least relative error, with no term below zero. A stall of the machine or the caller barely moves it.

    A step counts half as much as the one `half_life` steps after it.
    """
    amounts = np.stack([step.amounts for step in steps])
    seconds = np.array([step.seconds for step in steps])
    seen = sorted({step.bucket for step in steps if step.bucket})
    column_of = {bucket: column for column, bucket in enumerate([*seen, None])}
    in_bucket = np.eye(len(seen) + 1)[[column_of[step.bucket] for step in steps], :-1]

    freshness = 0.5 ** (np.arange(len(steps))[::-1] / half_life)
    rows, predicted, trust = amounts.max(axis=1), seconds, np.ones(len(steps))
    for _ in range(_NUM_ROUNDS):
        matrix = np.hstack([rows, in_bucket]) / predicted[:, None]
        terms, extras = _solve(matrix, seconds / predicted, trust * freshness)
        rows = amounts[np.arange(len(steps)), (amounts @ terms).argmax(axis=1)]  # the slowest rank's
        predicted = np.maximum(rows @ terms + in_bucket @ extras, seconds.min() / 2)
        trust = _OUTLIER / np.maximum(np.abs(seconds / predicted - 1), _OUTLIER)

    values = {name: float(term) / unit for (name, unit), term in zip(TERMS.items(), terms, strict=True)}
    values["step_ms"] = max(values["step_ms"], 1e-6)
    extra_ms = dict(zip(seen, (extras * 1e3).tolist(), strict=True))
    buckets = tuple(bucket._replace(extra_ms=extra_ms.get(bucket, 0.0)) for bucket in shape.buckets)
    return Fit(StepCost(**values, buckets=buckets), seconds / predicted)


def scaled(cost: StepCost, factor: float) -> StepCost:
    buckets = tuple(bucket._replace(extra_ms=bucket.extra_ms * factor) for bucket in cost.buckets)
    return dataclasses.replace(
        cost, **{name: getattr(cost, name) * factor for name in TERMS}, buckets=buckets
    )


def _solve(matrix: np.ndarray, target: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The terms and the buckets' extras. While a term comes out below zero, the lowest is dropped."""
    num_terms, num_columns = len(TERMS), matrix.shape[1]
    norms = np.sqrt((matrix**2).sum(axis=0) / np.maximum(np.count_nonzero(matrix, axis=0), 1))
    norms[norms == 0] = 1
    matrix = matrix / norms
    pulls = np.where(np.arange(num_columns) < num_terms, _TERM_PULL, _EXTRA_PULL)
    weighted = matrix.T * weights
    gram, moments = weighted @ matrix + np.diag(pulls**2), weighted @ target
    kept = np.ones(num_columns, bool)
    while True:
        solution = np.zeros(num_columns)
        solution[kept] = np.linalg.solve(gram[np.ix_(kept, kept)], moments[kept])
        if solution[:num_terms].min() >= 0:
            solution /= norms
            return solution[:num_terms], solution[num_terms:]
        kept[solution[:num_terms].argmin()] = False
