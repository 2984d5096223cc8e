"""The step loop's books: which samples are open, what each step gave them, and the updates that say so."""

import collections
import hashlib
import math
import time
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from pagejax.runtime.device.runner import StepResult
from pagejax.runtime.device.sampler import NOT_FINITE
from pagejax.runtime.device.step_buffer import SCORE_ROWS
from pagejax.runtime.engine.drafts import NgramDrafter
from pagejax.runtime.engine.packing import RankRows
from pagejax.runtime.engine.sample import Sample
from pagejax.runtime.engine.scores import ScoreReader
from pagejax.runtime.text.answers.thinking import request_grammar
from pagejax.runtime.text.grammar import GrammarCompiler
from pagejax.runtime.values.messages import (
    Admitted,
    Ended,
    NewTokens,
    Preempted,
    PreparedRequest,
    PromptScored,
    Update,
)
from pagejax.runtime.values.options import EngineOptions
from pagejax.scheduler import StepPlan

Drafts = Mapping[str, list[int]]


class Ledger:
    def __init__(self, options: EngineOptions, grammars: GrammarCompiler) -> None:
        self.samples: dict[str, Sample] = {}  # the open ones
        self.updates: list[Update] = []  # that nobody has taken yet
        self.totals: collections.Counter[str] = collections.Counter()  # by the field names of EngineStats
        self._options, self._grammars = options, grammars
        self._num_unseeded = 0
        self._never_admitted: set[str] = set()  # requests, whose prompts count once for all their samples

    def open(self, request: PreparedRequest) -> None:
        params, prompt = request.params, request.prompt_token_ids
        grammar = request_grammar(self._grammars, request)
        seed = f"{self._options.seed}/{self._num_unseeded}" if params.seed is None else params.seed
        self._num_unseeded += params.seed is None
        # Shared where it can be, so that a step reads one set and not one for each request.
        eos = request.eos_token_ids
        stop_token_ids = eos.union(params.stop_token_ids) if params.stop_token_ids else eos
        # A draft row would need the counts, or the mask, that the rows before it decide.
        num_drafts = 0 if grammar or params.has_penalties else self._options.num_speculative_tokens
        self._never_admitted.add(request.request_id)
        for index, scheduled in enumerate(request.samples):
            digest = hashlib.blake2b(f"{seed} {index}".encode(), digest_size=8).digest()
            self.samples[scheduled.request_id] = Sample(
                id=scheduled.request_id,
                request_id=request.request_id,
                prompt_token_ids=prompt,
                params=params,
                max_tokens=scheduled.max_tokens,
                eos_token_ids=eos,
                stop_token_ids=stop_token_ids,
                key=np.frombuffer(digest, "<i4").tolist(),
                grammar=grammar.copy() if grammar and index else grammar,
                drafter=NgramDrafter(prompt, num_drafts) if num_drafts else None,
                num_scored=1 if index == 0 and params.prompt_logprobs is not None else len(prompt),
            )

    def close(self, sample_id: str, ended: Ended | None = None) -> None:
        """Reports `ended`, unless the sample is closed already."""
        if sample := self.samples.pop(sample_id, None):
            sample.is_open = False
            self._never_admitted.discard(sample.request_id)
            self.updates += [ended] if ended else []

    def clear(self) -> None:
        self.samples, self.updates, self._never_admitted = {}, [], set()

    def record_plans(self, plans: Iterable[StepPlan]) -> None:
        self.totals["num_steps"] += 1
        for rank, plan in enumerate(plans):
            self.totals["num_preemptions"] += len(plan.preempted)
            self.updates += map(Preempted, plan.preempted)
            for item in [item for item in plan.scheduled if item.admitted]:
                self.updates.append(Admitted(item.request_id, rank, item.start, time.monotonic()))
                sample = self.samples[item.request_id]
                if sample.request_id in self._never_admitted:
                    self._never_admitted.remove(sample.request_id)
                    self.totals["num_prompt_tokens"] += len(sample.prompt_token_ids)
                    self.totals["num_cached_tokens"] += item.start

    def record_result(
        self, result: StepResult, rows: list[RankRows], drafts: Drafts, weight_version: int
    ) -> tuple[dict[str, list[int]], list[Ended]]:
        """Waits for a step. Returns each sample's new tokens, and the ends that are yet to be closed."""
        tokens_by_rank = np.asarray(result.tokens).reshape(len(rows), -1).tolist()
        scores = ScoreReader(result.scores, len(rows), result.wanted_scores) if result.scores else None
        ends = self._record_prompt_scores(rows, [ScoreReader(s, len(rows)) for s in result.prompt_scores])
        new = NewTokens([], [], {}, set(), weight_version, time.monotonic())
        by_sample: dict[str, list[int]] = {}
        for rank, (rank_rows, tokens) in enumerate(zip(rows, tokens_by_rank, strict=True)):
            for row, sample in enumerate(rank_rows.sampled):
                if not sample.is_open:
                    continue
                token = tokens[row]
                if drafts and (accepted := by_sample.get(sample.id)):
                    # This row follows a draft token, and counts only if that is what was sampled.
                    self.totals["num_draft_tokens"] += 1
                    if accepted != drafts[sample.id][: len(accepted)]:
                        continue
                    self.totals["num_accepted_draft_tokens"] += 1
                    accepted.append(max(token, 0))
                else:
                    by_sample[sample.id] = [token]
                if token == NOT_FINITE:
                    ends.append(_fail(sample))
                    continue
                if scores and sample.params.logprobs is not None:
                    new.scores[len(new.token_ids)] = scores.of_sampled(rank, row, sample.params)
                if end := sample.append(token):
                    ended, is_text = end
                    sample.is_open = False
                    ends.append(ended)
                    new.stop_rows.update([] if is_text else [len(new.token_ids)])
                new.sample_ids.append(sample.id)
                new.token_ids.append(token)
        self.updates.append(new)
        self.totals["num_generated_tokens"] += sum(map(len, by_sample.values()))
        return by_sample, ends

    def next_drafts(self, new_tokens: Mapping[str, list[int]], verified: Drafts) -> dict[str, list[int]]:
        """The drafts for the samples that have just advanced."""
        drafts = {}
        for sample_id, tokens in new_tokens.items():
            if (sample := self.samples.get(sample_id)) and sample.drafter:
                if sample_id in verified:
                    sample.drafter.record(num_accepted=len(tokens) - 1)
                if proposed := sample.drafter.propose(sample.token_ids):
                    drafts[sample_id] = proposed
        return drafts

    def _record_prompt_scores(self, rows: Sequence[RankRows], chunks: Sequence[ScoreReader]) -> list[Ended]:
        """Fails the samples that meet a NaN. With `max_tokens=0`, no sampled token would show it."""
        ends = []
        for rank, rank_rows in enumerate(rows):
            for index, (sample, position) in enumerate(rank_rows.scored):
                # A sample that was preempted scores its first positions again.
                if sample.is_open and sample.num_scored == position:
                    chunk, row = divmod(index, SCORE_ROWS)
                    score = chunks[chunk].at(rank, row, sample.params.prompt_logprobs or 0)
                    if math.isnan(score.logprob):
                        ends.append(_fail(sample))
                    else:
                        sample.num_scored += 1
                        self.updates.append(PromptScored(sample.id, score))
        return ends


def _fail(sample: Sample) -> Ended:
    sample.is_open = False
    cause = sample.grammar.error if sample.grammar else None
    return Ended(
        sample.id, "error", cause or "The logits are not finite. Check the weights, or try a wider dtype."
    )
