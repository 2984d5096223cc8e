"""The step loop's books: which samples are open, what each step gave them, and the updates that say so.

A step's tokens are copied as arrays. A sample is looked at only if its token may end it, or it is watched.
"""

import collections
import functools
import hashlib
import itertools
import math
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from pagejax.runtime.device.runner import StepResult
from pagejax.runtime.device.sampler import NOT_FINITE, Scores
from pagejax.runtime.device.setup.blueprint import Blueprint
from pagejax.runtime.device.step_buffer import SCORE_ROWS
from pagejax.runtime.engine.packing import Drafts
from pagejax.runtime.engine.rows import NO_SAMPLE, Rows, plain_array
from pagejax.runtime.engine.sample import Sample
from pagejax.runtime.engine.scores import read_scores, with_own_choices
from pagejax.runtime.engine.speculation.guesses import Guesses
from pagejax.runtime.text.answers.thinking import request_grammar
from pagejax.runtime.text.grammar import GrammarCompiler
from pagejax.runtime.values.messages import (
    Admitted,
    Ended,
    NewTokens,
    Preempted,
    PreparedRequest,
    PromptScored,
    ScoreColumns,
    Update,
)
from pagejax.scheduler import StepPlan


class Outcome(NamedTuple):
    """Of one step, for the scheduler."""

    sampled: dict[str, list[int]]  # the new tokens of the samples that were looked at
    decoded: list[Sequence[int]] | None  # each rank's tokens by slot
    ends: list[Ended]  # that are yet to be closed


_MAY_FORBID_ALL = ("logits_processors", "bad_words", "allowed_token_ids")


class Ledger:
    def __init__(self, blueprint: Blueprint, grammars: GrammarCompiler) -> None:
        self.samples: dict[str, Sample] = {}  # the open ones
        self.numbered: dict[int, Sample] = {}  # the same
        self.updates: list[Update] = []  # that nobody has taken yet
        self.totals: collections.Counter[str] = collections.Counter()  # by the field names of EngineStats
        self._options, self._grammars = blueprint.options, grammars
        self._slots = blueprint.target.num_ranks, blueprint.batch.max_num_seqs
        self._numbers = itertools.count()
        self._closed: list[int] = []  # since the last result; the step in flight may still have their rows
        self._num_ended_by = np.zeros(blueprint.vocab_size + 1, np.int32)  # of the open samples, by token
        self._num_ended_by[NOT_FINITE] = 1
        self._num_unseeded = 0
        self._never_admitted: set[str] = set()  # requests, whose prompts count once for all their samples

    def open(self, request: PreparedRequest, tokens_of: Callable[[str], Sequence[int]]) -> None:
        params, prompt = request.params, request.prompt_token_ids
        grammar = request_grammar(self._grammars, request)
        seed = f"{self._options.seed}/{self._num_unseeded}" if params.seed is None else params.seed
        self._num_unseeded += params.seed is None
        eos = request.eos_token_ids
        stop_token_ids = eos.union(params.stop_token_ids) if params.stop_token_ids else eos
        # A draft row would need the counts, or the mask, that the rows before it decide.
        may_draft = self._options.num_speculative_tokens and not (grammar or params.has_penalties)
        self._never_admitted.add(request.request_id)
        self._num_ended_by[list(stop_token_ids)] += len(request.samples)
        for index, scheduled in enumerate(request.samples):
            digest = hashlib.blake2b(f"{seed} {index}".encode(), digest_size=8).digest()
            number = next(self._numbers)
            self.samples[scheduled.request_id] = self.numbered[number] = Sample(
                id=scheduled.request_id,
                number=number,
                request_id=request.request_id,
                prompt_token_ids=prompt,
                params=params,
                history=functools.partial(tokens_of, scheduled.request_id),
                eos_token_ids=eos,
                stop_token_ids=stop_token_ids,
                bad_words=request.bad_words,
                key=np.frombuffer(digest, "<i4").tolist(),
                grammar=grammar.copy() if grammar and index else grammar,
                guesses=Guesses(len(prompt) + scheduled.max_tokens) if may_draft else None,
                num_scored=1 if index == 0 and params.prompt_logprobs is not None else len(prompt),
                pooling=request.pooling,
            )

    def close(self, sample_id: str, ended: Ended | None = None) -> None:
        """Reports `ended`, unless the sample is closed already."""
        if sample := self.samples.pop(sample_id, None):
            sample.is_open = False
            del self.numbered[sample.number]
            self._closed.append(sample.number)
            for token in sample.stop_token_ids:
                self._num_ended_by[token] -= 1
            self._never_admitted.discard(sample.request_id)
            self.updates += [ended] if ended else []

    def clear(self) -> None:
        self.samples, self.numbered, self.updates, self._never_admitted = {}, {}, [], set()
        self._num_ended_by[:NOT_FINITE] = 0

    def record_plans(self, plans: Iterable[StepPlan]) -> None:
        self.totals["num_steps"] += 1
        for rank, plan in enumerate(plans):
            self.totals["num_preemptions"] += len(plan.preempted)
            self.updates += map(Preempted, plan.preempted)
            for item in [item for item in plan.scheduled.chunks if item.admitted]:
                sample = self.samples[item.request_id]
                self.updates.append(Admitted(sample.id, sample.number, rank, item.start, time.monotonic()))
                if sample.request_id in self._never_admitted:
                    self._never_admitted.remove(sample.request_id)
                    self.totals["num_prompt_tokens"] += len(sample.prompt_token_ids)
                    self.totals["num_cached_tokens"] += item.start

    def record_result(self, result: StepResult, rows: Rows, drafts: Drafts, weight_version: int) -> Outcome:
        """Waits for a step, and reports its tokens."""
        tokens, numbers = np.asarray(result.tokens), rows.traits.number
        outcome = Outcome(
            {}, self._by_slot(tokens, rows), self._record_prompt_scores(rows, result.prompt_scores)
        )
        counts, stop_rows = numbers != NO_SAMPLE, []
        if self._closed:
            counts &= np.isin(numbers, self._closed, invert=True)
            self._closed = []
        needs_look = counts & np.logical_or(rows.traits.is_watched, self._num_ended_by[tokens])
        for row, sample in rows.where(needs_look, self.numbered):
            token = tokens.item(row)
            if not self._accept(sample, token, drafts, outcome):
                counts[row] = False
            elif end := sample.inspect(token):
                ended, is_text = end
                sample.is_open = False
                outcome.ends.append(ended)
                stop_rows += [] if is_text else [row]
        (kept,) = counts.nonzero()
        self.totals["num_generated_tokens"] += len(kept)
        self.updates.append(
            NewTokens(
                plain_array("q", numbers[kept]),
                plain_array("i", tokens[kept]),
                self._scores(result, rows, counts),
                {int(kept.searchsorted(row)) for row in stop_rows},
                weight_version,
                time.monotonic(),
            )
        )
        return outcome

    def _accept(self, sample: Sample, token: int, drafts: Drafts, outcome: Outcome) -> bool:
        """Whether this row's token is the sample's next."""
        if not sample.is_open:
            return False
        accepted = outcome.sampled.setdefault(sample.id, [])
        if accepted:  # this row follows a draft token, and counts only if that is what was sampled
            self.totals["num_draft_tokens"] += 1
            if accepted != drafts[sample.id][: len(accepted)]:
                return False
            self.totals["num_accepted_draft_tokens"] += 1
        if token == NOT_FINITE:
            outcome.ends.append(_fail(sample))
            return False
        accepted.append(token)
        return True

    def _by_slot(self, tokens: np.ndarray, rows: Rows) -> list[Sequence[int]]:
        by_slot = np.zeros(math.prod(self._slots) + 1, np.int32)
        by_slot[rows.slots] = tokens
        return [plain_array("i", own) for own in by_slot[:-1].reshape(self._slots)]

    def _scores(self, result: StepResult, rows: Rows, counts: np.ndarray) -> ScoreColumns | None:
        """Of the rows that count."""
        if result.scores is None:
            return None
        (kept,) = counts.nonzero()
        scores = read_scores(result.scores, kept, rows.traits.num_alternatives[kept])
        for row, sample in rows.where(rows.traits.num_named * counts, self.numbered):
            index = int(kept.searchsorted(row))
            scores.own_choices[index] = with_own_choices(scores.at(index), sample, row, result.wanted_scores)
        return scores

    def _record_prompt_scores(self, rows: Rows, chunks: Sequence[Scores]) -> list[Ended]:
        """Fails the samples that meet a NaN. With `max_tokens=0`, no sampled token would show it."""
        ends = []
        for (rank, scored), (index, chunk) in itertools.product(enumerate(rows.scored), enumerate(chunks)):
            own = scored[index * SCORE_ROWS :][:SCORE_ROWS]
            num_alternatives = np.array([sample.params.prompt_logprobs or 0 for sample, _ in own], int)
            scores = read_scores(chunk, rank * SCORE_ROWS + np.arange(len(own)), num_alternatives)
            for row, (sample, position) in enumerate(own):
                # A sample that was preempted scores its first positions again.
                if sample.is_open and sample.num_scored == position:
                    score = scores.at(row)
                    if math.isnan(score.logprob):
                        ends.append(_fail(sample))
                    else:
                        sample.num_scored += 1
                        self.updates.append(PromptScored(sample.id, score))
        return ends


def _fail(sample: Sample) -> Ended:
    sample.is_open = False
    cause, params = sample.grammar.error if sample.grammar else None, sample.params
    if limits := [name for name in _MAY_FORBID_ALL if getattr(params, name)]:
        cause = cause or f"No token is left by {' and '.join(limits)}, or the logits are not finite."
    return Ended(
        sample.id, "error", cause or "The logits are not finite. Check the weights, or try a wider dtype."
    )
