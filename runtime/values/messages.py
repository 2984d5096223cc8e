"""All that crosses between the text and the step loop. Each is a plain value that pickles.

A `PreparedRequest` goes in, and `Update`s come out in the order in which things happened. They name a sample
by the id that the scheduler knows it by, and `NewTokens` by the number that `Admitted` gave it. A steady step
is one `NewTokens`, whose arrays pickle as plain bytes. Times are `time.monotonic()` values.
"""

import dataclasses
from array import array
from typing import Literal, NamedTuple

import numpy as np

from pagejax.runtime.values.lora_request import LoRARequest
from pagejax.runtime.values.outputs import FinishReason
from pagejax.runtime.values.pooling import PooledOutput, Pooling
from pagejax.runtime.values.sampling_params import SamplingParams
from pagejax.scheduler import Request


class Thought(NamedTuple):
    """How an answer marks its thought."""

    opener: str
    closer: str
    start: Literal["inside", "offered", "over"]  # where the prompt ends; "over" too if the model never thinks
    lead: str  # what must stand before a constrained answer


@dataclasses.dataclass(frozen=True, slots=True)
class ChatPrompt:
    """A rendered chat, as `prepare_request` takes it."""

    text: str
    token_ids: list[int]
    thought: Thought | None
    shown_ids: frozenset[int]  # the special tokens that its reader needs in the text


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class PreparedRequest:
    """A checked and tokenised request, ready for `Engine.submit`, which leaves it as it is."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    params: SamplingParams
    samples: tuple[Request, ...]  # to the scheduler, each of the `n` is a request of its own
    eos_token_ids: frozenset[int]  # empty with ignore_eos
    bad_words: tuple[tuple[int, ...], ...] = ()  # the tokens of each spelling
    lora_request: LoRARequest | None = None
    pooling: Pooling | None = None  # `params` then ask for no token
    thought: Thought | None = None
    shown_ids: frozenset[int] = frozenset()


class TokenScore(NamedTuple):
    """How likely a token was, and the alternatives that were asked for, from the likeliest down."""

    logprob: float
    rank: int
    top_ids: list[int]
    top_logprobs: list[float]
    top_ranks: list[int] | None = None  # if the alternatives are the request's own choice


class ScoreColumns(NamedTuple):
    """A `TokenScore` for each of many rows."""

    logprobs: "array[float]"
    ranks: "array[int]"
    top_edges: "array[int]"  # a row's alternatives lie between its own entry and the next
    top_ids: "array[int]"
    top_logprobs: "array[float]"
    own_choices: dict[int, TokenScore]  # by row, where the request named its alternatives

    def at(self, row: int) -> TokenScore:
        top = slice(self.top_edges[row], self.top_edges[row + 1])
        return self.own_choices.get(row) or TokenScore(
            self.logprobs[row], self.ranks[row], self.top_ids[top].tolist(), self.top_logprobs[top].tolist()
        )


class Admitted(NamedTuple):
    sample_id: str
    sample_number: int  # unlike the id, it is never used again
    rank: int
    num_cached_tokens: int
    time: float


class Preempted(NamedTuple):
    sample_id: str


class PromptScored(NamedTuple):
    """The next token of the prompt, which the first sample scores."""

    sample_id: str
    score: TokenScore


class Pooled(NamedTuple):
    """What a request with `PoolingParams` gives. `Ended` follows."""

    sample_id: str
    output: PooledOutput
    weight_version: int


class Routed(NamedTuple):
    """The experts of a sample's tokens from position `start` on. It precedes the tokens that they gave."""

    sample_number: int
    start: int
    experts: np.ndarray  # int16 [tokens, layers, per_token]


class NewTokens(NamedTuple):
    """One step's tokens, as columns. A sample with accepted drafts has several rows."""

    sample_numbers: "array[int]"
    token_ids: "array[int]"
    scores: ScoreColumns | None  # if any row asked for logprobs
    stop_rows: set[int]  # these tokens end their sample, and are no part of its text
    weight_version: int
    time: float


class Ended(NamedTuple):
    """Nothing follows for this sample. One that the step loop was told to end gets no such message."""

    sample_id: str
    finish_reason: FinishReason
    stop_reason: int | str | None


Update = Admitted | Preempted | PromptScored | Pooled | Routed | NewTokens | Ended
