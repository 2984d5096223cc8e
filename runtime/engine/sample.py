"""The step loop's own record of one sample. It knows tokens, and no text."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from pagejax.runtime.engine.speculation.guesses import Guesses
from pagejax.runtime.text.answers.thinking import ThinkingGrammar
from pagejax.runtime.text.grammar import Grammar
from pagejax.runtime.values.messages import Ended
from pagejax.runtime.values.pooling import Pooling
from pagejax.runtime.values.sampling_params import SamplingParams


@dataclasses.dataclass(slots=True, eq=False, kw_only=True)
class Sample:
    id: str
    number: int  # never used again, so that a step in flight cannot mistake it
    request_id: str
    prompt_token_ids: list[int]
    params: SamplingParams
    history: Callable[[], Sequence[int]]  # the prompt and the committed output, which the scheduler keeps
    eos_token_ids: frozenset[int]
    stop_token_ids: frozenset[int]  # the EOS ids among them
    bad_words: tuple[tuple[int, ...], ...]
    key: tuple[int, int]  # of its random numbers
    grammar: Grammar | ThinkingGrammar | None
    guesses: Guesses | None  # if it may have drafts
    num_scored: int  # the prompt tokens that have their logprobs, or need none
    pooling: Pooling | None = None
    is_open: bool = True  # a step in flight may outlive it

    @property
    def is_watched(self) -> bool:
        """Whether each of its tokens needs a look. Of the others', only those that may be a stop token do."""
        return self.grammar is not None

    @property
    def is_scoring(self) -> bool:
        return self.num_scored < len(self.prompt_token_ids)

    @property
    def token_ids(self) -> Sequence[int]:
        return self.history()[len(self.prompt_token_ids) :]

    def inspect(self, token: int) -> tuple[Ended, bool] | None:
        """If its next token ends the sample, returns how, and whether the token is still text."""
        grammar = self.grammar
        if grammar and (error := grammar.error):  # making the mask failed, so it allowed only EOS
            return Ended(self.id, "error", error), False
        if token in self.eos_token_ids:
            return Ended(self.id, "stop", None), False
        if token in self.stop_token_ids and (grammar is None or grammar.is_complete):
            return Ended(self.id, "stop", token), False
        if grammar and (error := grammar.advance(token)):
            return Ended(self.id, "error", error), True
        return None

    def fill_mask(self, allowed: np.ndarray, row: int) -> None:
        """Sets a bit in `allowed[row]` for each token that its grammar lets come next.

        A stop token is like EOS: it may come only where the text is complete. Where the grammar leaves no
        other way on, it is ordinary text.
        """
        if self.grammar is None:
            return
        self.grammar.fill_mask(allowed, row)
        if stops := self.params.stop_token_ids:
            mask, bits = allowed[row].view(np.uint32), np.zeros(allowed.shape[1], np.uint32)
            np.bitwise_or.at(bits, np.array(stops) // 32, np.uint32(1) << np.array(stops, np.uint32) % 32)
            if self.grammar.is_complete:
                mask |= bits
            elif (mask & ~bits).any():
                mask &= ~bits
