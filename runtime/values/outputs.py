"""What the engine gives back."""

import dataclasses
import itertools
from typing import TYPE_CHECKING, Any, Literal

from pagejax.runtime.values.lora_request import LoRARequest
from pagejax.runtime.values.pooling import PooledOutput
from pagejax.scheduler import RankStats

if TYPE_CHECKING:
    import numpy as np

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclasses.dataclass(frozen=True, slots=True)
class Logprob:
    logprob: float
    rank: int  # 1 for the likeliest token
    decoded_token: str | None


Logprobs = dict[int, Logprob]
"""One position: the token that stands there comes first, then its alternatives from the likeliest down."""


@dataclasses.dataclass(slots=True)
class ToolCall:
    name: str
    arguments: str  # JSON, as the model wrote it


@dataclasses.dataclass(slots=True)
class CompletionOutput:
    """One sample of a request, as far as it has come."""

    index: int
    text: str
    token_ids: list[int]  # with the EOS or stop token that ended it
    logprobs: list[Logprobs] | None
    cumulative_logprob: float | None
    finish_reason: FinishReason | None  # "error": the logits were not finite, or the grammar failed
    stop_reason: int | str | None  # the stop string or stop token id, None for EOS; an error's cause
    tool_calls: list[ToolCall] | None = None  # those in `text`, from `LLM.chat` with tools
    # From `LLM.chat`: the thought in `text`, if there is a reasoning parser, and the rest of it.
    reasoning: str | None = dataclasses.field(default=None, compare=False)
    content: str | None = dataclasses.field(default=None, compare=False)
    # For each token, the version of the weights that made it. Equal answers of two versions are equal.
    weight_versions: list[int] = dataclasses.field(default_factory=list, compare=False)
    # With enable_return_routed_experts, once it has ended: int16 [prompt + output - 1, layers, per_token].
    routed_experts: "np.ndarray | None" = dataclasses.field(default=None, compare=False, repr=False)

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        """An older pickle lacks the newer fields."""
        CompletionOutput.__init__(self, **state[1])


@dataclasses.dataclass(slots=True)
class RequestMetrics:
    """The course of a request. Times are `time.monotonic()` values. It is live: the engine updates it."""

    arrival_time: float
    first_scheduled_time: float | None = None
    first_token_time: float | None = None
    finished_time: float | None = None
    dp_rank: int | None = None  # where it was last admitted
    num_preemptions: int = 0
    # One for each step that gave it tokens.
    token_times: list[float] = dataclasses.field(default_factory=list, repr=False, compare=False)


VersionRuns = tuple[tuple[int, int], ...]
"""(the index of a sample's token, the weight version from that token on), in order."""


def weight_versions(runs: VersionRuns, num_tokens: int) -> list[int]:
    versions: list[int] = []
    for (start, version), (end, _) in itertools.pairwise([*runs, (num_tokens, 0)]):
        versions += [version] * (end - start)
    return versions


class _DeferredSample:
    """Builds `outputs` when it is first read. Most steps' outputs never are, and it copies every token."""

    __slots__ = ("_num_tokens", "_text", "_token_ids", "_versions")
    _num_tokens: int
    _text: str
    _token_ids: list[int]  # the engine's own list, which only grows
    _versions: VersionRuns

    def _defer_sample(self, text: str, token_ids: list[int], versions: VersionRuns) -> None:
        self._versions = versions
        self._text, self._token_ids, self._num_tokens = text, token_ids, len(token_ids)

    if not TYPE_CHECKING:  # or a type checker would accept any attribute

        def __getattr__(self, name):
            if name != "outputs":
                raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
            token_ids = self._token_ids[: self._num_tokens]
            self.outputs = [CompletionOutput(0, self._text, token_ids, None, None, None, None)]
            self.outputs[0].weight_versions = weight_versions(self._versions, self._num_tokens)
            return self.outputs


@dataclasses.dataclass(slots=True)
class RequestOutput(_DeferredSample):
    """A cumulative snapshot of a request and all its samples."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs | None] | None  # None for the first token, which nothing predicts
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int
    weight_version: int  # of the weights that gave its newest token: 1 more after each update of them
    metrics: RequestMetrics
    lora_request: LoRARequest | None = None
    pooled: PooledOutput | None = None  # of a request with `PoolingParams`

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        """The fields alone, so that a stored output holds nothing of the engine's."""
        return type(self), tuple(getattr(self, field.name) for field in dataclasses.fields(self))


@dataclasses.dataclass(slots=True)
class PoolingRequestOutput:
    """An embedding or the scores of one prompt."""

    request_id: str
    outputs: PooledOutput
    prompt_token_ids: list[int]
    num_cached_tokens: int
    weight_version: int

    @classmethod
    def of(cls, output: RequestOutput) -> "PoolingRequestOutput":
        if output.pooled is None:
            cause = output.outputs[0].stop_reason or "It was aborted."
            raise RuntimeError(f"The request {output.request_id!r} has no result. {cause}")
        counts = output.num_cached_tokens, output.weight_version
        return cls(output.request_id, output.pooled, output.prompt_token_ids, *counts)


def since(earlier: RequestOutput | None, output: RequestOutput) -> RequestOutput:
    """`output` with only the text, tokens and logprobs that `earlier` lacks, in the samples that have any."""
    if earlier is None:
        return output
    samples = [
        dataclasses.replace(
            new,
            text=new.text[len(old.text) :],
            token_ids=new.token_ids[len(old.token_ids) :],
            weight_versions=new.weight_versions[len(old.token_ids) :],
            logprobs=None if new.logprobs is None else new.logprobs[len(old.token_ids) :],
        )
        for old, new in zip(earlier.outputs, output.outputs, strict=True)
        if (len(new.token_ids), new.finish_reason) != (len(old.token_ids), old.finish_reason)
    ]
    return dataclasses.replace(output, outputs=samples, prompt_logprobs=None)


def count_tokens(output: RequestOutput) -> int:
    """The tokens of all samples together, without building any that is deferred."""
    return getattr(output, "_num_tokens", 0) or sum(len(sample.token_ids) for sample in output.outputs)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineStats:
    """The present load, and totals since the engine started."""

    num_waiting: int
    ranks: tuple[RankStats, ...]
    num_steps: int
    num_prompt_tokens: int  # of the requests that were admitted, cached or not
    num_cached_tokens: int
    num_generated_tokens: int
    num_preemptions: int
    num_draft_tokens: int
    num_accepted_draft_tokens: int
