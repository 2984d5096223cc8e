"""The engine's books: which requests are open, what each step gave them, and what to report."""

import collections
import hashlib
import itertools
import time
from collections.abc import Iterable, Mapping

import numpy as np

from pagejax.errors import InvalidRequestError
from pagejax.runtime.device.runner import StepResult
from pagejax.runtime.device.sampler import NOT_FINITE
from pagejax.runtime.engine.logprobs import HostScores, record_prompt_logprobs
from pagejax.runtime.engine.packing import RankRows
from pagejax.runtime.engine.sample import PreparedRequest, Sequence
from pagejax.runtime.text.tokenizer import Tokenizer
from pagejax.runtime.values.outputs import FinishReason, RequestOutput
from pagejax.scheduler import StepPlan


class Ledger:
    def __init__(self, seed: int, tokenizer: Tokenizer | None) -> None:
        self.requests: dict[str, PreparedRequest] = {}
        self.sequences: dict[str, Sequence] = {}  # the unfinished ones
        self.totals: collections.Counter[str] = collections.Counter()  # by the field names of EngineStats
        self._changed: dict[str, PreparedRequest] = {}  # since the last report, in order
        self._unseeded = (f"{seed}/{count}" for count in itertools.count())
        self._tokenizer = tokenizer

    @property
    def has_results(self) -> bool:
        """Whether the next report holds more than aborts."""
        return any(all(s.finish_reason != "abort" for s in r.sequences) for r in self._changed.values())

    def open(self, request: PreparedRequest) -> None:
        if request.request_id in self.requests or any(
            each.id in self.sequences for each in request.sequences
        ):
            message = f"request_id {request.request_id!r} is in use by an unfinished request. Choose another."
            raise InvalidRequestError(message, "request_id")
        seed = next(self._unseeded) if request.params.seed is None else request.params.seed
        self.requests[request.request_id] = request
        self._changed.pop(request.request_id, None)  # an earlier request's abort must not pass for this one's
        for sequence in request.sequences:
            digest = hashlib.blake2b(f"{seed} {sequence.index}".encode(), digest_size=8).digest()
            sequence.key = np.frombuffer(digest, "<i4").tolist()
            self.sequences[sequence.id] = sequence

    def close(self, sequence: Sequence, reason: FinishReason, cause: str | None = None) -> None:
        """Ends a sequence for `reason`, unless a token has just ended it for another."""
        if sequence.finish_reason is None:
            sequence.finish(reason, cause)
        self.sequences.pop(sequence.id, None)
        request = sequence.request
        self._changed[request.request_id] = request
        if all(each.finish_reason for each in request.sequences):
            request.metrics.finished_time = time.monotonic()
            self.requests.pop(request.request_id, None)

    def record_plans(self, plans: Iterable[StepPlan]) -> None:
        self.totals["num_steps"] += 1
        for rank, plan in enumerate(plans):
            for sequence_id in plan.preempted:
                self.totals["num_preemptions"] += 1
                if sequence := self.sequences.get(sequence_id):
                    sequence.request.metrics.num_preemptions += 1
            for item in [item for item in plan.scheduled if item.admitted]:
                request = self.sequences[item.request_id].request
                request.metrics.dp_rank = rank
                if request.metrics.first_scheduled_time is None:
                    request.metrics.first_scheduled_time = time.monotonic()
                    request.num_cached_tokens = item.start
                    self.totals["num_prompt_tokens"] += len(request.prompt_token_ids)
                    self.totals["num_cached_tokens"] += item.start

    def record_result(
        self, result: StepResult, rows: list[RankRows], drafts: Mapping[str, list[int]], weight_version: int
    ) -> tuple[dict[str, list[int]], list[Sequence]]:
        """Waits for a step. Returns each sequence's new tokens, and the sequences that these ended."""
        tokens_by_rank = np.asarray(result.tokens).reshape(len(rows), -1).tolist()
        scores = HostScores(result.scores, len(rows), self._tokenizer) if result.scores else None
        chunks = [HostScores(chunk, len(rows), self._tokenizer) for chunk in result.prompt_scores]
        ended = record_prompt_logprobs(rows, chunks)
        for sequence in ended:
            sequence.finish("error", _failure(sequence))
        new_tokens: dict[str, list[int]] = {}
        now, changed = time.monotonic(), self._changed
        for rank, (rank_rows, tokens) in enumerate(zip(rows, tokens_by_rank, strict=True)):
            for row, sequence in enumerate(rank_rows.sampled):
                if sequence.finish_reason is not None:
                    continue
                token, request = tokens[row], sequence.request
                if drafts and (accepted := new_tokens.get(sequence.id)):
                    # This row follows a draft token, and counts only if that is what was sampled.
                    self.totals["num_draft_tokens"] += 1
                    if accepted != drafts[sequence.id][: len(accepted)]:
                        continue
                    self.totals["num_accepted_draft_tokens"] += 1
                    accepted.append(max(token, 0))
                else:
                    new_tokens[sequence.id] = [token]
                if token == NOT_FINITE:
                    sequence.finish("error", _failure(sequence))
                else:
                    sequence.append(token)
                    if scores and sequence.logprobs is not None:
                        params = request.params
                        sequence.add_logprobs(
                            scores.at(rank, row, token, params.logprobs or 0, params.detokenize)
                        )
                if sequence.finish_reason is not None:
                    ended.append(sequence)
                if len(sequence.token_ids) <= 1 and request.metrics.first_token_time is None:
                    request.metrics.first_token_time = now
                request.weight_version = weight_version
                changed[request.request_id] = request
        self.totals["num_generated_tokens"] += sum(map(len, new_tokens.values()))
        return new_tokens, ended

    def next_drafts(
        self, new_tokens: Mapping[str, list[int]], verified: Mapping[str, list[int]]
    ) -> dict[str, list[int]]:
        """The drafts for the sequences that have just advanced."""
        drafts = {}
        for sequence_id, tokens in new_tokens.items():
            if (sequence := self.sequences.get(sequence_id)) and sequence.drafter:
                if sequence_id in verified:
                    sequence.drafter.record(num_accepted=len(tokens) - 1)
                if proposed := sequence.drafter.propose(sequence.token_ids):
                    drafts[sequence_id] = proposed
        return drafts

    def report(self) -> list[RequestOutput]:
        """A snapshot of each request that has advanced or ended since the last report."""
        changed, self._changed = self._changed, {}
        return [
            request.snapshot()
            for request in changed.values()
            # Another sample may get ahead of the one that scores the prompt.
            if request.prompt_logprobs is None
            or not request.lacks_prompt_logprobs
            or request.metrics.finished_time
        ]


def _failure(sequence: Sequence) -> str:
    grammar_error = sequence.grammar.error if sequence.grammar else None
    return grammar_error or "The logits are not finite. Check the weights, or try a wider dtype."
