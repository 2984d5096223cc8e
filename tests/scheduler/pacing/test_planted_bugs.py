"""Evidence that the checks of S9, S10 and D7 can fail, as in tests/scheduler/test_planted_bugs.py."""

import dataclasses

import pytest

from pagejax.scheduler import shares
from pagejax.scheduler.budget import TokenBudget
from pagejax.scheduler.pacing import alignment, pace, promise
from pagejax.scheduler.pacing.alignment import Alignment
from pagejax.scheduler.pacing.cost import StepCost
from pagejax.scheduler.pacing.pace import Pace
from pagejax.scheduler.shares import Shares
from tests.scheduler.machine import NUM_WALKS, random_walk

OUT_OF_ORDER = r"S1|S2|S3|S5|S9"


def weights_ignored(patch):
    init = Shares.__init__
    patch.setattr(
        Shares, "__init__", lambda self, c, n: init(self, dataclasses.replace(c, tenant_weights=None), n)
    )


def charged_for_what_it_asked(patch):
    close = Shares.close

    def no_refund(self, job):
        account = self._clocks[job.tier].accounts[self._bills[job].tenant]
        finish = account.finish
        close(self, job)
        account.finish = finish

    patch.setattr(Shares, "close", no_refund)


def idle_tenants_save_up(patch):
    patch.setattr(shares._Clock, "now", 0.0)


def passer_shares_its_step(patch):
    patch.setattr(Shares, "has_passed", lambda *_: False)


def backlog_at_full_speed(patch):
    patch.setattr(Shares, "begin_step", lambda _: False)


def capped_for_nobody(patch):
    patch.setattr(Shares, "begin_step", lambda _: True)


def backlog_yields_to_less_urgent_work(patch):
    take = TokenBudget.take

    def forgetful(self, job, num_wanted):
        tier, size = self._urgent_tier, take(self, job, num_wanted)
        self._urgent_tier = tier
        return size

    patch.setattr(TokenBudget, "take", forgetful)


def blind_to_depth(patch):
    work = promise._work
    patch.setattr(promise, "_work", lambda *args: work(*args)._replace(num_pairs=0))


def blind_to_padding(patch):
    patch.setattr(StepCost, "sizes", lambda _, least, most: range(least, most + 1))
    patch.setattr(StepCost, "bucket_of", lambda *_: None)


def only_the_first_rank_counts(patch):
    seconds = promise._seconds
    patch.setattr(promise, "_seconds", lambda ranks, *rest: seconds(ranks[:1], *rest))


def always_the_least(patch):
    patch.setattr(
        pace, "promised_limit", lambda r, most, _, tier: promise.promised_limit(r, most, None, tier)
    )


def prefills_starve(patch):
    patch.setattr(promise, "_LEAST_PREFILL", 0)


def cut_in_silence(patch):
    patch.setattr(Pace, "_cut", lambda self, limit, *_: self._set_limit(limit))


def held_without_end(patch):
    patch.setattr(Alignment, "holds", lambda self, tier: tier is not None and self._hold(tier))


def urgent_request_held(patch):
    patch.setattr(alignment, "_last_tier", lambda rank: min(job.tier for job in rank.running))


def never_holds(patch):
    patch.setattr(Alignment, "holds", lambda *_: False)


@pytest.mark.parametrize(
    ("service", "plant", "message"),
    [
        ("fair", weights_ignored, OUT_OF_ORDER),
        ("fair", charged_for_what_it_asked, OUT_OF_ORDER),
        ("fair", idle_tenants_save_up, OUT_OF_ORDER),
        ("fair", passer_shares_its_step, "S9: a later prefill"),
        ("fair", backlog_at_full_speed, "S4: background prefill over its cap"),
        ("fair", capped_for_nobody, "S4: tokens go to prefills in order|S3"),
        ("fair", backlog_yields_to_less_urgent_work, "S4: background prefill over its cap|S5: no tokens"),
        ("promise", blind_to_depth, "S10: the step takes too long"),
        ("promise", blind_to_padding, "S10: the step takes too long|S4: tokens go to prefills in order|S3"),
        ("promise", only_the_first_rank_counts, "S10: the step takes too long"),
        ("promise", always_the_least, "S4: tokens go to prefills in order|S3"),
        ("promise", prefills_starve, "S4: tokens go to prefills in order|S3"),
        ("promise", cut_in_silence, "S10: a chunk was cut short without a reason"),
        ("aligned", held_without_end, "D7: held for too long"),
        ("aligned", urgent_request_held, "D7: an urgent request was held"),
        ("aligned", never_holds, "D7: too few to prefill"),
    ],
)
def test_the_random_walks_catch(service, plant, message, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError, match=message):
        for seed in range(NUM_WALKS // 3):
            random_walk(seed, service=service)
