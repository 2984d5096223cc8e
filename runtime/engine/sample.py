"""A request on the host, and the state of each of its samples."""

import dataclasses

from pagejax.runtime.engine.drafts import NgramDrafter
from pagejax.runtime.text.detokenizer import Detokenizer
from pagejax.runtime.text.grammar import Grammar
from pagejax.runtime.values.outputs import (
    CompletionOutput,
    FinishReason,
    Logprobs,
    RequestMetrics,
    RequestOutput,
)
from pagejax.runtime.values.sampling_params import SamplingParams
from pagejax.scheduler import Request


@dataclasses.dataclass(slots=True, eq=False, kw_only=True)
class PreparedRequest:
    """A checked request, ready for `Engine.submit`. From then on it is the engine's record of it."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    params: SamplingParams
    metrics: RequestMetrics
    prompt_logprobs: list[Logprobs | None] | None
    sequences: list["Sequence"] = dataclasses.field(default_factory=list)
    num_cached_tokens: int = 0
    weight_version: int = 0

    @property
    def lacks_prompt_logprobs(self) -> bool:
        return self.prompt_logprobs is not None and len(self.prompt_logprobs) < len(self.prompt_token_ids)

    def snapshot(self) -> RequestOutput:
        output = object.__new__(RequestOutput)  # the constructor would demand `outputs` now
        output.request_id = self.request_id
        output.prompt = self.prompt
        output.prompt_token_ids = self.prompt_token_ids
        output.prompt_logprobs = self.prompt_logprobs
        output.num_cached_tokens = self.num_cached_tokens
        output.weight_version = self.weight_version
        output.metrics = self.metrics
        first = self.sequences[0]
        if len(self.sequences) == 1 and first.finish_reason is None and first.logprobs is None:
            output.finished = False
            output._defer_sample(first.detokenizer.text if first.detokenizer else "", first.token_ids)
        else:
            output.finished = self.metrics.finished_time is not None
            output.outputs = list(map(Sequence.snapshot, self.sequences))
        return output


@dataclasses.dataclass(slots=True, eq=False, kw_only=True)
class Sequence:
    """One sample. To the scheduler it is a request of its own, named `id`."""

    id: str
    index: int
    request: PreparedRequest
    for_scheduler: Request
    min_tokens: int
    max_tokens: int
    eos_token_ids: frozenset[int]  # empty with ignore_eos
    stop_token_ids: frozenset[int]  # the EOS ids among them
    detokenizer: Detokenizer | None
    grammar: Grammar | None
    drafter: NgramDrafter | None
    logprobs: list[Logprobs] | None
    cumulative_logprob: float | None
    key: tuple[int, int] = (0, 0)  # of its random numbers; set on submission
    token_ids: list[int] = dataclasses.field(default_factory=list)
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None

    def tokens(self, start: int, end: int) -> list[int]:
        """A slice of the prompt followed by the output."""
        prompt = self.request.prompt_token_ids
        return prompt[start:end] + self.token_ids[max(0, start - len(prompt)) : max(0, end - len(prompt))]

    def append(self, token: int) -> None:
        """Takes the next token, which may end the sequence."""
        self.token_ids.append(token)
        length = len(self.token_ids)
        if self.grammar and (error := self.grammar.error):  # making the mask failed, so it allowed only EOS
            self.finish("error", error)
        elif token in self.stop_token_ids:
            if self.detokenizer and self.request.params.include_stop_str_in_output:
                self.detokenizer.add(token, may_stop=False)
            self.finish("stop", None if token in self.eos_token_ids else token)
        elif self.detokenizer and (stop := self.detokenizer.add(token, length > self.min_tokens)):
            self.finish("stop", stop)
        elif self.grammar and (error := self.grammar.advance(token)):
            self.finish("error", error)
        elif length == self.max_tokens:
            self.finish("length")

    def add_logprobs(self, logprobs: Logprobs) -> None:
        """Those of the token just appended."""
        if self.logprobs is not None and self.cumulative_logprob is not None:
            self.logprobs.append(logprobs)
            self.cumulative_logprob += logprobs[self.token_ids[-1]].logprob

    def finish(self, reason: FinishReason, stop_reason: int | str | None = None) -> None:
        self.finish_reason, self.stop_reason = reason, stop_reason
        if self.detokenizer and (stop := self.detokenizer.flush()) and reason == "length":
            self.finish_reason, self.stop_reason = "stop", stop

    def snapshot(self) -> CompletionOutput:
        return CompletionOutput(
            self.index,
            self.detokenizer.text if self.detokenizer else "",
            self.token_ids.copy(),
            None if self.logprobs is None else self.logprobs.copy(),
            self.cumulative_logprob,
            self.finish_reason,
            self.stop_reason,
        )
