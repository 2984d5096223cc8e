"""The step loop's one way to drafts: it asks the governor who gets some, and a drafter for their tokens."""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pagejax.runtime.device.runner import Runner
from pagejax.runtime.device.setup.blueprint import Blueprint
from pagejax.runtime.engine.packing import Drafts
from pagejax.runtime.engine.sample import Sample
from pagejax.runtime.engine.speculation.draft_model import DraftModel, Pass
from pagejax.runtime.engine.speculation.governor import Candidate, Governor, Load
from pagejax.runtime.engine.speculation.guesses import Reading
from pagejax.runtime.engine.speculation.ngram import NgramDrafter
from pagejax.scheduler import StepPlan


class Round(NamedTuple):
    """What speculation adds to one step."""

    drafts: Drafts
    passes: Sequence[Pass] = ()


class Speculator:
    def __init__(self, blueprint: Blueprint, runner: Runner) -> None:
        self.wanted: dict[str, int] = {}  # the drafts to ask the scheduler for, after the latest commit
        config, buckets = blueprint.options.speculation, blueprint.batch.buckets
        self._max_drafts, self._max_tokens = config.num_speculative_tokens, buckets[-1].num_tokens
        self._model = DraftModel(blueprint.draft, runner) if blueprint.draft else None
        plain, mixed = (
            sorted({b.num_tokens for b in buckets if b.decode_only is kind}) for kind in (True, False)
        )
        self._governor = Governor(plain, mixed, has_model=bool(self._model))
        self._is_adaptive = config.adaptive and runner.decides_alone
        self._looked_up: dict[str, list[int]] = {}
        self._last_end = 0.0  # of the latest step
        self._num_launched = 0  # since then

    def forget(self) -> None:
        """For when every sample has lost its pages."""
        self.wanted = {}
        if self._model:
            self._model.forget()

    def draft(self, plans: Sequence[StepPlan], samples: Mapping[str, Sample]) -> Round:
        """For every step, before it is packed."""
        self._num_launched += 1
        if self._model is None:
            return Round(self._looked_up if self.wanted else {})
        for rank, plan in enumerate(plans):
            for item in plan.scheduled.chunks:
                if item.admitted and (guesses := samples[item.request_id].guesses):
                    guesses.reading = Reading(rank, item.pages[: item.start // self._model.page_size])
        return Round(*self._model.run(plans, self.wanted, samples)) if self.wanted else Round({})

    def review(
        self,
        plans: Sequence[StepPlan],
        round_: Round,
        sampled: Mapping[str, list[int]],
        samples: Mapping[str, Sample],
        start_time: float | None,
    ) -> None:
        """Learns from a committed step, and sets `wanted`. One that was not typical has no `start_time`."""
        now, governor = time.monotonic(), self._governor
        num_accepted = self._add_verdicts(plans, sampled, samples)
        decodes, drafting, plain, total = zip(*map(_count_tokens, plans), strict=True)
        load = Load(sum(decodes), max(decodes))
        decode_only = all(count == len(plan.scheduled) for count, plan in zip(total, plans, strict=True))
        # Where overlap starts or stops, the host's time falls to the wrong step. Only a prefill dwarfs that.
        if start_time is not None and (self._num_launched == 1 or (self._num_launched and not decode_only)):
            # From end to end: a step with drafts overlaps with nothing, so the caller's time counts too.
            # Only before an admission can the engine have been idle.
            admits = any(item.admitted for plan in plans for item in plan.scheduled.chunks)
            start = max(self._last_end, start_time) if admits else self._last_end
            seconds = now - start - sum(each.seconds for each in round_.passes)
            governor.add_step(max(total), decode_only, seconds, any(drafting))
            for each in dict.fromkeys(round_.passes):
                governor.add_pass(*each)
        passes = [each.num_tokens for each in round_.passes]
        if any(drafting):
            governor.add_round(load, (max(plain), max(total)), passes, max(drafting), num_accepted)
        elif passes:
            governor.add_catch_up(passes[0])
        self.wanted, self._last_end, self._num_launched = {}, now, 0
        if not self._is_adaptive:
            self._want({each.id: each.max_drafts for each in self._candidates(plans, samples)}, samples)
        elif max(plain) < self._max_tokens and governor.may_look(load):  # a full step seldom comes alone
            look_start = time.monotonic()
            self._want(governor.choose(load, self._candidates(plans, samples)), samples)
            if not self.wanted:
                governor.add_vain_look(load, time.monotonic() - look_start)

    def _want(self, counts: dict[str, int], samples: Mapping[str, Sample]) -> None:
        self.wanted = self._model.within_budget(counts, samples) if self._model else counts

    def _add_verdicts(
        self, plans: Sequence[StepPlan], sampled: Mapping[str, list[int]], samples: Mapping[str, Sample]
    ) -> int:
        """Returns how many drafts were accepted."""
        total = 0
        for item in [item for plan in plans for item in plan.scheduled.chunks if item.num_samples > 1]:
            num_accepted, num_drafts = len(sampled.get(item.request_id) or (0,)) - 1, item.num_samples - 1
            total += num_accepted
            if (sample := samples.get(item.request_id)) and (guesses := sample.guesses):
                self._governor.add_verdict(guesses.acceptance, num_accepted, num_drafts)
                if guesses.ngram:
                    guesses.ngram.record(num_accepted)
                elif self._model and guesses.reading:
                    self._model.accept(guesses.reading, num_accepted, num_drafts)
        return total

    def _candidates(self, plans: Sequence[StepPlan], samples: Mapping[str, Sample]) -> list[Candidate]:
        """Of the samples that have just advanced."""
        found, self._looked_up = [], {}
        for rank, plan in enumerate(plans):
            names = [decode.request_id for decode in plan.scheduled.decodes.by_slot.values()]
            for name in names + [item.request_id for item in plan.scheduled.chunks if item.num_samples]:
                if not (sample := samples.get(name)) or not (guesses := sample.guesses):
                    continue
                tokens = sample.history()
                num_left = guesses.max_len - len(tokens)
                most, lag, is_begun = min(self._max_drafts, num_left - 1), 0, False
                if self._model is None:
                    guesses.ngram = guesses.ngram or NgramDrafter(self._max_drafts)
                    self._looked_up[name] = guesses.ngram.propose(tokens)
                    most = min(most, len(self._looked_up[name]))
                elif reading := guesses.reading:
                    most = min(most, self._model.max_len + 1 - len(tokens))
                    lag, is_begun = self._model.lag(reading, tokens), reading.is_begun
                else:  # a new sample with the id of one in this step
                    continue
                if most > 0:
                    found.append(Candidate(name, rank, guesses.acceptance, most, num_left, lag, is_begun))
        return found


def _count_tokens(plan: StepPlan) -> tuple[int, int, int, int]:
    """The items that sample, those with drafts, the tokens without drafts, and all tokens."""
    chunks, num_decodes = plan.scheduled.chunks, len(plan.scheduled.decodes.slots)
    num_tokens = num_decodes + sum([item.num_tokens for item in chunks])
    drafts = [item.num_samples - 1 for item in chunks if item.num_samples]
    return num_decodes + len(drafts), len(drafts) - drafts.count(0), num_tokens - sum(drafts), num_tokens
