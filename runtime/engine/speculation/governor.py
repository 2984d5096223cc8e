"""How many drafts pay, from how often they were accepted and how long steps took. It reads no clock.

A *round* is a step with drafts. Its gain is the time that plain steps would have taken for its extra tokens,
less the time that it added. Rounds run while a gain is expected, and one is tried now and then when none is.
Three accounts bound the loss where the expectation is wrong, and each is refilled by a share of the time.
"""

import bisect
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pagejax.runtime.engine.speculation.timings import Timings

_LOSS_SHARE = 0.01  # of the engine's time, for rounds and catching up that turn out not to pay
_LOOK_SHARE = 0.005  # and for looking for drafts in vain, beside what the latest rounds have gained
# These three are in plain steps.
_MOST_DEBT = 8
_MOST_OVERDRAFT = 32
_MOST_SAVINGS = 512

_ROUNDS_PER_PLAIN_STEP = 128  # whose time changes as the contexts grow
_STEPS_REMEMBERED = 1024
_LEAST_SPEED_UP = 1.05  # to be expected of a round, since the times are no surer than that
_TRIAL_DEPTH = 3
_FIRST_TRIALS = 6  # come at once and their losses are not booked: a first run may be slow
_IMPLAUSIBLE = 0.7  # a round that takes less of a plain step than this shows that time to be out of date
_HORIZON = 256  # the most tokens that a request is expected to have left, since it may stop early
_FREE_LAG = 8  # what a draft model misses in a few plain steps
_PRIOR_WEIGHT = 4


@dataclasses.dataclass(slots=True)
class Acceptance:
    """Of drafts whose predecessors were all accepted. Old rounds fade."""

    memory: float = 0.96  # for each draft
    hits: float = 0.0
    tries: float = 0.0

    def add(self, num_accepted: int, num_drafts: int) -> None:
        num_tries = min(num_accepted + 1, num_drafts)
        kept = self.memory**num_tries
        self.hits, self.tries = kept * self.hits + num_accepted, kept * self.tries + num_tries

    def rate(self, prior: float) -> float:
        return (self.hits + _PRIOR_WEIGHT * prior) / (self.tries + _PRIOR_WEIGHT)


class Candidate(NamedTuple):
    """A sample that could have drafts in the next step."""

    id: str
    rank: int
    acceptance: Acceptance
    max_drafts: int
    num_left: int  # of the tokens that it may generate
    lag: int = 0  # the tokens that a draft model has to read first
    is_begun: bool = False  # that reading is, so it is not given up half way


class Load(NamedTuple):
    num_decodes: int  # of all ranks
    most_decodes: int  # of one


class Governor:
    def __init__(self, decode_sizes: Sequence[int], mixed_sizes: Sequence[int], has_model: bool) -> None:
        """The sizes are the tokens of the engine's buckets."""
        self._decode_sizes, self._mixed_sizes, self._has_model = decode_sizes, mixed_sizes, has_model
        # A round must pay by both: the first follows growing contexts, and the second outlasts a slow spell.
        self._lately, self._when_quiet = Timings(memory=5, share=1 / 2), Timings(memory=256, share=1 / 16)
        self._acceptance = Acceptance(memory=0.985)
        self._num_steps = self._num_rounds = 0
        self._plain_at: dict[int, int] = {}  # by size, the number of rounds when it was last timed
        self._debt = 0.0  # what rounds have lost of late
        self._unpaid = 0.0  # the same with their catching up; a trial waits until this is nothing
        self._savings = 0.0  # what all speculation has gained; it pays for catching up
        self._look_credit = 0.0  # the time that looks may yet waste, at most a plain step's

    def add_step(self, num_tokens: int, decode_only: bool, seconds: float, has_drafts: bool = False) -> None:
        """A step of the model, without any draft model's time. `num_tokens` is the fullest rank's."""
        times = self._lately.plain if decode_only else self._lately.mixed
        size = self._size(num_tokens, decode_only)
        if decode_only and size in times.typical:  # the first may have met a stall, and flatter any round
            self._plain_at[size] = self._num_rounds
        self._num_steps += 1
        for timings in (self._lately, self._when_quiet):
            timings.add_step(size, decode_only, seconds, has_drafts)
            if not self._num_steps % _STEPS_REMEMBERED:
                timings.forget_stale()
        typical = times.typical[size]  # so that a pause of the caller's earns nothing
        self._book(_LOSS_SHARE * typical)
        self._look_credit += _LOOK_SHARE * typical

    def add_pass(self, num_tokens: int, seconds: float) -> None:
        """One run of the draft model."""
        self._lately.add_pass(num_tokens, seconds)
        self._when_quiet.add_pass(num_tokens, seconds)

    def add_verdict(self, acceptance: Acceptance, num_accepted: int, num_drafts: int) -> None:
        acceptance.add(num_accepted, num_drafts)
        self._acceptance.add(num_accepted, num_drafts)

    def add_round(
        self,
        load: Load,
        num_tokens: tuple[int, int],
        passes: Sequence[int],
        num_drafting: int,
        num_accepted: int,
    ) -> None:
        """Books a round at the typical times, which a stall of the machine does not move.

        Args:
          num_tokens: of the fullest rank, without its drafts and with them.
          passes: the tokens of each run of the draft model. The first may include catching up.
          num_drafting: the most samples with drafts on one rank.
        """
        if (floor := self._floor(load)) is None:
            return
        plain_size, size = (self._size(count, False) for count in num_tokens)
        without = self._lately.mixed.at(plain_size, floor) if num_tokens[0] > load.most_decodes else floor[1]
        drafting = list(map(self._lately.one_pass, passes))
        catching_up = max(drafting[0] - self._lately.one_pass(num_drafting), 0.0) if drafting else 0.0
        added = max(self._lately.verifying(size, floor) - without, 0.0) + sum(drafting) - catching_up
        gain = num_accepted * floor[1] / load.num_decodes - added
        if self._lately.mixed.typical.get(size, floor[1]) < _IMPLAUSIBLE * floor[1]:
            self._plain_at[floor[0]], gain = -_ROUNDS_PER_PLAIN_STEP, min(gain, 0.0)
        self._book(gain if self._num_rounds >= _FIRST_TRIALS else max(gain, 0.0), catching_up)
        self._look_credit += max(gain, 0.0)
        self._num_rounds += 1

    def add_catch_up(self, num_tokens: int) -> None:
        """A run of the draft model that made no drafts."""
        self._book(0.0, self._lately.one_pass(num_tokens))

    def add_vain_look(self, load: Load, seconds: float) -> None:
        if floor := self._floor(load):
            self._look_credit = min(self._look_credit, floor[1]) - min(seconds, floor[1])

    def may_look(self, load: Load) -> bool:
        """Whether `choose` might choose anyone. It costs nothing for each request."""
        if self._look_credit < 0 or (floor := self._floor(load)) is None:
            return False
        is_fresh = self._num_rounds - self._plain_at[floor[0]] < _ROUNDS_PER_PLAIN_STEP
        return is_fresh and self._debt < _MOST_DEBT * floor[1]

    def choose(self, load: Load, candidates: Sequence[Candidate]) -> dict[str, int]:
        """The number of drafts, by id. Only for a load that `may_look` allows."""
        floor = self._floor(load)
        assert floor is not None
        self._savings = min(self._savings, _MOST_SAVINGS * floor[1])
        if self._savings < -_MOST_OVERDRAFT * floor[1] or 2 * self._debt > _MOST_DEBT * floor[1]:
            candidates = [each for each in candidates if each.lag <= _FREE_LAG or each.is_begun]
        is_timed = self._lately.passes.typical or not self._has_model
        chosen = self._best_round(self._lately, load, candidates) if candidates and is_timed else {}
        if chosen and self._best_round(self._when_quiet, load, candidates):
            return chosen
        if self._unpaid:
            is_early, may_go_on = self._num_rounds < _FIRST_TRIALS, not self._debt
            candidates = [
                each
                for each in candidates
                if (is_early and each.lag <= _FREE_LAG) or (may_go_on and each.is_begun)
            ]
        return self._trial(floor[1] / load.num_decodes, candidates)

    def _book(self, gain: float, catching_up: float = 0.0) -> None:
        self._debt = max(self._debt - gain, 0.0)
        self._unpaid = max(self._unpaid - gain + catching_up, 0.0)
        self._savings += gain - catching_up

    def _best_round(self, timings: Timings, load: Load, candidates: Sequence[Candidate]) -> dict[str, int]:
        """Of all depths and buckets, the one with the most tokens a second, if that beats a plain step."""
        plain_size = self._size(load.most_decodes, True)
        floor = plain_size, timings.plain.typical[plain_size]
        by_rank: dict[int, list[tuple[list[float], Candidate]]] = {}
        max_depth, prior = max(each.max_drafts for each in candidates), self._acceptance.rate(0.5)
        for each in candidates:
            worth = self._worth(
                timings, each, each.acceptance.rate(prior), max_depth, floor[1] / load.num_decodes
            )
            if worth[-1] > 0:
                by_rank.setdefault(each.rank, []).append((worth, each))
        most = max(map(len, by_rank.values()), default=0)
        by_place = np.zeros((most + 1, max_depth))
        for own in by_rank.values():
            own.sort(key=lambda pair: -pair[0][-1])
            by_place[1 : len(own) + 1] += [worth for worth, _ in own]
        extra_tokens = by_place.cumsum(0).tolist()  # by how many draft on each rank, and by depth

        best_rate, best = _LEAST_SPEED_UP * load.num_decodes / floor[1], (0, 0)
        for size in self._mixed_sizes[bisect.bisect(self._mixed_sizes, load.most_decodes) :]:
            verifying, num_spare = timings.verifying(size, floor), size - load.most_decodes
            for depth in range(1, max_depth + 1):
                if count := min(num_spare // depth, most):
                    seconds = verifying + depth * timings.one_pass(count)
                    rate = (load.num_decodes + extra_tokens[count][depth - 1]) / seconds
                    if rate > best_rate:
                        best_rate, best = rate, (count, depth)
            if num_spare >= most * max_depth:
                break
        count, depth = best
        return {each.id: min(depth, each.max_drafts) for own in by_rank.values() for _, each in own[:count]}

    def _worth(
        self, timings: Timings, each: Candidate, rate: float, max_depth: int, token_seconds: float
    ) -> list[float]:
        """The extra tokens of a round at each depth, less that round's part of the cost of catching up."""
        cost = _catch_up_seconds(timings, each) / token_seconds / min(each.num_left, _HORIZON)
        worth, extra = [], 0.0
        for depth in range(1, max_depth + 1):
            extra += rate**depth if depth <= each.max_drafts else 0.0
            worth.append(extra - cost * (1 + extra))
        return worth

    def _trial(self, token_seconds: float, candidates: Sequence[Candidate]) -> dict[str, int]:
        """One sample, to learn from: the cheapest, and then the least known, of those that could ever pay."""
        hopeful = [
            each
            for each in candidates
            if 2 * _catch_up_seconds(self._lately, each) <= token_seconds * min(each.num_left, _HORIZON)
        ]
        if not hopeful:
            return {}
        each = min(hopeful, key=lambda each: (max(each.lag, _FREE_LAG), each.acceptance.tries))
        return {each.id: min(_TRIAL_DEPTH, each.max_drafts)}

    def _floor(self, load: Load) -> tuple[int, float] | None:
        """The size and the time of a plain step at this load, if one has been timed."""
        size = self._size(load.most_decodes, True)
        return (
            (size, self._lately.plain.typical[size]) if load.num_decodes and size in self._plain_at else None
        )

    def _size(self, num_tokens: int, decode_only: bool) -> int:
        sizes = self._decode_sizes if decode_only else self._mixed_sizes
        return sizes[bisect.bisect_left(sizes, num_tokens)]


def _catch_up_seconds(timings: Timings, each: Candidate) -> float:
    return timings.passes.at(each.lag) if each.lag > _FREE_LAG else 0.0
