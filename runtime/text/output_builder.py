"""Turns the step loop's updates into the outputs that callers see: text, stop strings, logprobs and times."""

import dataclasses
import math
import time
from collections.abc import Iterable

import numpy as np

from pagejax.errors import InvalidRequestError
from pagejax.runtime.text.detokenizer import Detokenizer
from pagejax.runtime.text.tokenizer import Tokenizer
from pagejax.runtime.values.messages import (
    Admitted,
    Ended,
    NewTokens,
    Pooled,
    Preempted,
    PreparedRequest,
    PromptScored,
    Routed,
    TokenScore,
    Update,
)
from pagejax.runtime.values.outputs import (
    CompletionOutput,
    FinishReason,
    Logprob,
    Logprobs,
    RequestMetrics,
    RequestOutput,
    VersionRuns,
    weight_versions,
)
from pagejax.runtime.values.pooling import PooledOutput


class _Experts:
    """Where a sample's tokens went. Those that gave a token stay, even if they are computed again."""

    def __init__(self, prompt_len: int) -> None:
        self._prompt_len, self._end = prompt_len, 0
        self._pieces: list[np.ndarray] = []

    def add(self, new: Routed, num_tokens: int) -> None:
        first = max(new.start, self._prompt_len + num_tokens - 1 if num_tokens else 0)
        if len(rows := new.experts[first - new.start :]):
            while self._end > first:  # rejected drafts, or a prefill that was preempted
                last = self._pieces.pop()
                self._end -= len(last)
                if self._end < first:
                    self._pieces.append(last[: first - self._end])
                    self._end = first
            self._pieces.append(rows)
            self._end += len(rows)

    def whole(self, num_tokens: int) -> np.ndarray:
        return np.concatenate(self._pieces)[: self._prompt_len + max(num_tokens, 1) - 1]


@dataclasses.dataclass(slots=True, eq=False)
class _Completion:
    """What one sample has written so far."""

    sample_id: str
    index: int
    detokenizer: Detokenizer | None
    logprobs: list[Logprobs] | None
    versions: VersionRuns
    number: int | None = None  # the step loop's, once it is admitted
    cumulative_logprob: float = 0.0
    token_ids: list[int] = dataclasses.field(default_factory=list)
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    experts: _Experts | None = None
    routed_experts: np.ndarray | None = None  # once it has ended

    def finish(self, reason: FinishReason, stop_reason: int | str | None) -> None:
        self.finish_reason, self.stop_reason = reason, stop_reason
        if self.experts:
            self.routed_experts = self.experts.whole(len(self.token_ids))
        if self.detokenizer and (stop := self.detokenizer.flush()) and reason == "length":
            self.finish_reason, self.stop_reason = "stop", stop

    def snapshot(self) -> CompletionOutput:
        return CompletionOutput(
            self.index,
            self.detokenizer.text if self.detokenizer else "",
            self.token_ids.copy(),
            None if self.logprobs is None else self.logprobs.copy(),
            None if self.logprobs is None else self.cumulative_logprob,
            self.finish_reason,
            self.stop_reason,
            weight_versions=weight_versions(self.versions, len(self.token_ids)),
            routed_experts=self.routed_experts,
        )


@dataclasses.dataclass(slots=True, eq=False)
class _Record:
    """A request's course so far."""

    request: PreparedRequest
    completions: list[_Completion]
    metrics: RequestMetrics
    prompt_logprobs: list[Logprobs | None] | None
    num_cached_tokens: int = 0
    weight_version: int = 0
    pooled: PooledOutput | None = None

    def snapshot(self) -> RequestOutput:
        output = object.__new__(RequestOutput)  # the constructor would demand `outputs` now
        output.request_id = self.request.request_id
        output.prompt = self.request.prompt
        output.prompt_token_ids = self.request.prompt_token_ids
        output.prompt_logprobs = self.prompt_logprobs
        output.num_cached_tokens = self.num_cached_tokens
        output.weight_version = self.weight_version
        output.metrics = self.metrics
        output.lora_request = self.request.lora_request
        output.pooled = self.pooled
        first = self.completions[0]
        if len(self.completions) == 1 and first.finish_reason is None and first.logprobs is None:
            output.finished = False
            output._defer_sample(
                first.detokenizer.text if first.detokenizer else "", first.token_ids, first.versions
            )
        else:
            output.finished = self.metrics.finished_time is not None
            output.outputs = list(map(_Completion.snapshot, self.completions))
        return output


class OutputBuilder:
    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._records: dict[str, _Record] = {}  # of the unfinished requests
        self._samples: dict[str, tuple[_Record, _Completion]] = {}  # the unfinished ones
        self._numbered: dict[int | None, tuple[_Record, _Completion]] = {}  # those that were admitted
        self._changed: dict[str, _Record] = {}  # since the last report, in order
        self._weight_version = 0  # of the newest tokens

    @property
    def has_unfinished_requests(self) -> bool:
        """An ended request counts until it is reported, unless it was aborted."""
        return bool(self._records) or any(
            all(each.finish_reason != "abort" for each in record.completions)
            for record in self._changed.values()
        )

    def request_id_of(self, sample_id: str) -> str:
        return self._samples[sample_id][0].request.request_id

    def check_ids(self, request: PreparedRequest) -> None:
        if request.request_id in self._records or any(s.request_id in self._samples for s in request.samples):
            message = f"request_id {request.request_id!r} is in use by an unfinished request. Choose another."
            raise InvalidRequestError(message, "request_id")

    def open(self, request: PreparedRequest) -> None:
        params = request.params
        tokenizer = self._tokenizer if params.detokenize else None
        completions = [
            _Completion(
                sample.request_id,
                index,
                Detokenizer(tokenizer, request.prompt_token_ids, params, request.shown_ids)
                if tokenizer
                else None,
                None if params.logprobs is None else [],
                ((0, self._weight_version),),
            )
            for index, sample in enumerate(request.samples)
        ]
        metrics = RequestMetrics(request.samples[0].arrival_time)
        record = _Record(request, completions, metrics, None if params.prompt_logprobs is None else [None])
        self._records[request.request_id] = record
        self._changed.pop(request.request_id, None)  # an earlier request's abort must not pass for this one's
        for sample, completion in zip(request.samples, completions, strict=True):
            self._samples[sample.request_id] = record, completion

    def apply(self, updates: Iterable[Update]) -> list[str]:
        """Returns the samples that a stop string has ended, of which the step loop knows nothing."""
        stopped: list[str] = []
        for update in updates:
            if isinstance(update, NewTokens):
                stopped += self._add_tokens(update)
            elif isinstance(update, Routed):
                self._add_experts(update)
            elif found := self._samples.get(update.sample_id):
                self._note(*found, update)
        return stopped

    def end(self, request_id: str, reason: FinishReason) -> list[str]:
        """Returns the samples that were still open. An unknown id has none."""
        if (record := self._records.get(request_id)) is None:
            return []
        own = zip(record.request.samples, record.completions, strict=True)
        unfinished = {sample.request_id: each for sample, each in own if each.finish_reason is None}
        for sample_id, completion in unfinished.items():
            completion.finish(reason, None)
            self._samples.pop(sample_id, None)
            self._numbered.pop(completion.number, None)
        self._close_if_ended(record)
        return list(unfinished)

    def end_all(self, reason: FinishReason) -> None:
        """It copes with whatever an interruption has left."""
        for request_id in list(self._records):
            self.end(request_id, reason)
        self._samples.clear()
        self._numbered.clear()

    def report(self) -> list[RequestOutput]:
        """A snapshot of each request that has advanced or ended since the last report."""
        changed, self._changed = self._changed, {}
        return [
            record.snapshot()
            for record in changed.values()
            # Another sample may get ahead of the one that scores the prompt.
            if record.prompt_logprobs is None
            or len(record.prompt_logprobs) == len(record.request.prompt_token_ids)
            or record.metrics.finished_time
        ]

    def _add_tokens(self, new: NewTokens) -> list[str]:
        if new.weight_version != self._weight_version:
            for _, completion in self._samples.values():
                completion.versions += ((len(completion.token_ids), new.weight_version),)
            self._weight_version = new.weight_version
        stopped, now = [], new.time
        samples, changed, scores, stop_rows = self._numbered, self._changed, new.scores, new.stop_rows
        for row, (number, token) in enumerate(zip(new.sample_numbers, new.token_ids, strict=True)):
            if (found := samples.get(number)) is None:
                continue
            record, completion = found
            params = record.request.params
            completion.token_ids.append(token)
            record.weight_version = new.weight_version
            changed[record.request.request_id] = record
            if not (times := record.metrics.token_times):
                record.metrics.first_token_time = now
            if not times or times[-1] != now:
                times.append(now)
            if scores and completion.logprobs is not None:
                score = scores.at(row)
                completion.logprobs.append(self._logprobs(token, score, params.detokenize))
                completion.cumulative_logprob += score.logprob
            if (detokenizer := completion.detokenizer) is None:
                continue
            if row in stop_rows:
                if params.include_stop_str_in_output:
                    detokenizer.add(token, may_stop=False)
            elif stop := detokenizer.add(token, len(completion.token_ids) > params.min_tokens):
                self._note(record, completion, Ended(completion.sample_id, "stop", stop))
                stopped.append(completion.sample_id)
        return stopped

    def _add_experts(self, new: Routed) -> None:
        if found := self._numbered.get(new.sample_number):
            record, completion = found
            completion.experts = completion.experts or _Experts(len(record.request.prompt_token_ids))
            completion.experts.add(new, len(completion.token_ids))

    def _note(self, record: _Record, completion: _Completion, update: Update) -> None:
        match update:
            case Admitted():
                self._numbered.pop(completion.number, None)
                completion.number = update.sample_number
                self._numbered[completion.number] = record, completion
                record.metrics.dp_rank = update.rank
                if record.metrics.first_scheduled_time is None:
                    record.metrics.first_scheduled_time = update.time
                    record.num_cached_tokens = update.num_cached_tokens
            case Preempted():
                record.metrics.num_preemptions += 1
            case PromptScored() if record.prompt_logprobs is not None:
                request, known = record.request, record.prompt_logprobs
                token = request.prompt_token_ids[len(known)]
                known.append(self._logprobs(token, update.score, request.params.detokenize))
            case Pooled():
                record.pooled, record.weight_version = update.output, update.weight_version
            case Ended():
                completion.finish(update.finish_reason, update.stop_reason)
                del self._samples[update.sample_id]
                self._numbered.pop(completion.number, None)
                self._close_if_ended(record)

    def _close_if_ended(self, record: _Record) -> None:
        self._changed[record.request.request_id] = record
        if all(each.finish_reason for each in record.completions):
            record.metrics.finished_time = time.monotonic()
            del self._records[record.request.request_id]

    def _logprobs(self, token: int, score: TokenScore, detokenize: bool) -> Logprobs:
        tokenizer = self._tokenizer if detokenize else None

        def text(token: int) -> str | None:
            return tokenizer.token_bytes(token).decode(errors="replace") if tokenizer else None

        entries = {token: Logprob(score.logprob, score.rank, text(token))}
        ranks = score.top_ranks or range(1, len(score.top_ids) + 1)
        for rank, other, logprob in zip(ranks, score.top_ids, score.top_logprobs, strict=True):
            if other != token and (logprob > -math.inf or score.top_ranks):
                entries[other] = Logprob(logprob, rank, text(other))
        return entries
