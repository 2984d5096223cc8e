"""The governor's choices, on models of two kinds of hardware. Their times are noisy, and no clock is read."""

import bisect
import dataclasses
import random
from typing import NamedTuple

import pytest

from pagejax.runtime.engine.speculation.governor import Acceptance, Candidate, Governor, Load

MAX_DRAFTS = 7


class Hardware(NamedTuple):
    decode_sizes: list[int]
    mixed_sizes: list[int]
    step_ms: float
    token_ms: float
    draft_share: float  # of the model's time

    def seconds(self, num_tokens, decode_only=False):
        sizes = self.decode_sizes if decode_only else self.mixed_sizes
        size = sizes[bisect.bisect_left(sizes, num_tokens)]
        return (self.step_ms * (1 if decode_only else 1.1) + size * self.token_ms) / 1e3

    def draft_seconds(self, num_tokens):
        return self.draft_share * self.seconds(num_tokens, num_tokens <= self.decode_sizes[-1])


CPU = Hardware([2**n for n in range(7)], [2**n for n in range(2, 12)], 40, 3, 0.15)
GPU = Hardware([2**n for n in range(3, 9)], [2**n for n in range(6, 12)], 5, 0.025, 0.2)


@dataclasses.dataclass
class Request:
    lag: int
    num_left: int
    acceptance: Acceptance = dataclasses.field(default_factory=Acceptance)


class Run:
    """Keeps `num_requests` decoding. Prefills are not counted, which makes every loss weigh more."""

    def __init__(self, hardware, has_model=True, prompt=100, output=200, stops_after=None):
        self.hardware, self.has_model, self.rng = hardware, has_model, random.Random(0)
        self.governor = Governor(hardware.decode_sizes, hardware.mixed_sizes, has_model)
        self.prompt, self.output, self.stops_after = prompt * has_model, output, stops_after or output
        self.requests = {}
        self.governor.add_step(512, False, hardware.seconds(512))

    def speed_up(self, num_requests, rate, num_steps=1500, fixed=None):
        load, seconds, num_tokens = Load(num_requests, num_requests), 0.0, 0
        for _ in range(num_steps):
            for name in map(str, range(num_requests)):
                if (
                    name not in self.requests
                    or self.requests[name].num_left <= self.output - self.stops_after
                ):
                    self.requests[name] = Request(self.prompt, self.output)
            requests = {name: self.requests[name] for name in map(str, range(num_requests))}
            candidates = [
                Candidate(
                    name, 0, each.acceptance, min(MAX_DRAFTS, each.num_left - 1), each.num_left, each.lag
                )
                for name, each in requests.items()
                if each.num_left > 1
            ]
            if fixed:
                wanted = {each.id: min(fixed, each.max_drafts) for each in candidates}
            else:
                wanted = self.governor.choose(load, candidates) if self.governor.may_look(load) else {}
                if not wanted and self.governor.may_look(load):
                    self.governor.add_vain_look(load, 5e-6 * (10 + num_requests))
            spent, gained = self.step(load, requests, wanted, rate)
            seconds, num_tokens = seconds + spent, num_tokens + gained
        return num_tokens / num_requests * self.hardware.seconds(num_requests, True) / seconds

    def step(self, load, requests, wanted, rate):
        governor, hardware, num_accepted, passes = self.governor, self.hardware, 0, []
        if wanted and self.has_model:
            passes = [min(sum(requests[name].lag for name in wanted), hardware.mixed_sizes[-1])]
            passes += [len(wanted)] * (max(wanted.values()) - 1)
        for count in passes:
            governor.add_pass(count, self.noisy(hardware.draft_seconds(count)))
        for name, each in requests.items():
            own = next(
                (n for n in range(wanted.get(name, 0)) if self.rng.random() > rate), wanted.get(name, 0)
            )
            if name in wanted:
                governor.add_verdict(each.acceptance, own, wanted[name])
            each.lag = self.has_model * (1 if name in wanted else each.lag + 1)
            each.num_left, num_accepted = each.num_left - 1 - own, num_accepted + own
        size = load.num_decodes + sum(wanted.values())
        governor.add_step(size, not wanted, self.noisy(hardware.seconds(size, not wanted)), bool(wanted))
        if wanted:
            governor.add_round(load, (load.num_decodes, size), passes, len(wanted), num_accepted)
        seconds = hardware.seconds(size, not wanted) + sum(map(hardware.draft_seconds, passes))
        return seconds, load.num_decodes + num_accepted

    def noisy(self, seconds):
        return seconds * self.rng.uniform(0.95, 1.05) * (20 if self.rng.random() < 0.01 else 1)


@pytest.mark.parametrize(("rate", "has_model"), [(0, True), (0.8, True), (0.2, False), (0.8, False)])
@pytest.mark.parametrize(("hardware", "load"), [(CPU, 1), (CPU, 5), (CPU, 32), (GPU, 40)])
def test_it_never_loses_3_percent_and_comes_near_the_best_fixed_count(hardware, load, rate, has_model):
    found = Run(hardware, has_model).speed_up(load, rate, 600)
    best = max(Run(hardware, has_model).speed_up(load, rate, 200, fixed) for fixed in (1, 3, 7))
    assert found >= max(0.97, 0.85 * best)


class RunInSpells(Run):
    """On a shared machine, whose speed changes every few seconds."""

    def __init__(self, seed):
        super().__init__(CPU._replace(draft_share=0.3), prompt=45, output=48)
        self.rng, self.slowness, self.seconds_left = random.Random(seed), 1, 0

    def noisy(self, seconds):
        self.seconds_left -= seconds
        if self.seconds_left < 0:
            self.slowness, self.seconds_left = self.rng.choice([1, 1, 1.3, 2]), self.rng.expovariate(1 / 3)
        return super().noisy(seconds) * self.slowness


@pytest.mark.parametrize("seed", range(4))
def test_slow_spells_cause_no_loss_where_drafts_would_break_even_and_spoil_no_gain(seed):
    assert RunInSpells(seed).speed_up(32, 0.75, 600) >= 0.97
    assert RunInSpells(seed).speed_up(1, 0.85, 600) >= 1.1


@pytest.mark.parametrize(("hardware", "load"), [(CPU, 8), (GPU, 40)])
def test_the_times_of_short_contexts_do_not_flatter_drafts_in_long_ones(hardware, load):
    run = Run(hardware, has_model=False)
    run.speed_up(load, 0.8, 400)
    run.hardware = hardware._replace(step_ms=4 * hardware.step_ms, token_ms=4 * hardware.token_ms)
    assert run.speed_up(load, 0.1, 500) >= 0.97


def test_a_fixed_count_would_lose():
    assert Run(CPU).speed_up(1, 0, 100, fixed=3) < 0.7 and Run(CPU).speed_up(32, 0.5, 100, fixed=3) < 0.7


def test_long_prompts_with_answers_that_stop_early_are_not_read_again_and_again():
    shape = {"prompt": 500, "output": 1000, "stops_after": 6}
    assert Run(CPU, **shape).speed_up(1, 0.9, 100, fixed=3) < 0.85
    assert Run(CPU, **shape).speed_up(1, 0.9, 4000) >= 0.97


def test_it_follows_changes_of_acceptance_and_load():
    run = Run(CPU)
    for load, rate, least in [(1, 0.8, 1.6), (1, 0, 0.97), (1, 0.8, 1.4), (32, 0.5, 0.97), (2, 0.8, 1.3)]:
        assert run.speed_up(load, rate, 600) >= least


def test_gains_pay_for_looking_in_vain_up_to_one_plain_step():
    def num_looks(rate):
        run, load, count = Run(GPU, has_model=False), Load(1, 1), 0
        run.speed_up(1, rate, 20)
        while run.governor.may_look(load):
            run.governor.add_vain_look(load, GPU.seconds(1, True) / 10.5)
            count += 1
        return count

    assert num_looks(0.9) == 11 and num_looks(0) <= 2


def test_quick_prefills_do_not_make_drafts_of_their_size_look_cheap():
    run = Run(CPU, has_model=False)
    run.speed_up(32, 0.3, 300)
    speed_ups = []
    for _ in range(100):
        for size in (64, 128, 256):
            run.governor.add_step(size, False, CPU.seconds(32, True))
        speed_ups.append(run.speed_up(32, 0.3, 3))
    assert sum(speed_ups) / len(speed_ups) >= 0.97


def test_a_slow_spell_during_plain_steps_does_not_make_poor_drafts_look_good():
    run = Run(CPU)
    run.speed_up(1, 0.2, 100)
    for _ in range(5):
        run.governor.add_step(1, True, 10 * CPU.seconds(1, True))
    assert run.speed_up(1, 0.2, 300) >= 0.97
