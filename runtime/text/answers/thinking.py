"""Follows a thought token by token: to count it, to keep it to its budget, and to bind a grammar after it."""

import copy
from collections.abc import Iterable

import numpy as np

from pagejax.runtime.text.grammar import Grammar, GrammarCompiler
from pagejax.runtime.values.messages import PreparedRequest, Thought


class ThoughtTracker:
    """It reads the tokens' bytes, since a marker that is no token can be cut in many ways."""

    def __init__(self, thought: Thought) -> None:
        self.is_inside = thought.start == "inside"
        self.num_inside = 0  # the tokens after an opener
        self.num_tokens = 0  # those of the thoughts, markers included
        self.tail = b""
        self._opener, self._closer = thought.opener.encode(), thought.closer.encode()
        self._num_opening: int | None = 0  # tokens that may be the start of an opener; None in the answer

    def add(self, spelled: bytes) -> None:
        if self.is_inside:
            self.num_inside += 1
            self.num_tokens += 1
            self._read_inside(self.tail + spelled)
        elif self._num_opening is not None:
            self._num_opening += 1
            self._read_outside(self.tail + spelled)

    def _read_inside(self, text: bytes) -> None:
        _, closer, rest = text.partition(self._closer)
        self.is_inside, self.tail = not closer, text[-len(self._closer) :]
        if closer:
            self._num_opening = 0
            self._read_outside(rest)

    def _read_outside(self, text: bytes) -> None:
        self.tail = text.lstrip()
        if self.tail.startswith(self._opener):
            self.num_tokens += self._num_opening or 0
            self._read_inside(self.tail[len(self._opener) :])
        elif not self._opener.startswith(self.tail):
            self._num_opening = None


class ThinkingGrammar:
    """Like `Grammar`, for an answer that may start with a thought. `answer` constrains what follows that."""

    def __init__(
        self, compiler: GrammarCompiler, thought: Thought, budget: int | None, answer: Grammar | None
    ) -> None:
        self._compiler, self._thought, self._budget, self._fresh_answer = compiler, thought, budget, answer
        self._tracker = ThoughtTracker(thought)
        self._closing: tuple[int, ...] = ()  # the rest of a closer that has become forced
        self._blanks: set[int] = set()
        self._restart(compiler.tokens_of(thought.opener) if thought.start == "offered" else ())
        self._close_if_due()

    def copy(self) -> "ThinkingGrammar":
        other = copy.copy(self)
        other._tracker, other._answer = copy.copy(self._tracker), self._answer and self._answer.copy()
        return other

    def fill_mask(self, allowed: np.ndarray, row: int) -> None:
        mask = allowed[row].view(np.uint32)
        if self._closing:
            mask[:] = 0
            _set(mask, self._closing[:1])
        elif self._answer is None:
            return
        elif self._tracker.is_inside:  # the answer is still owed
            for token in self._compiler.eos_token_ids:
                mask[token // 32] &= ~np.uint32(1 << token % 32)
        else:
            if self._lead or not self._may_answer:
                mask[:] = 0
                _set(mask, self._lead[:1] if self._may_answer else ())
            else:
                self._answer.fill_mask(allowed, row)
            _set(mask, (*self._opening[:1], *self._blanks))

    def advance(self, token: int) -> str | None:
        tracker, was_inside = self._tracker, self._tracker.is_inside
        tracker.add(self._compiler.token_bytes(token))
        self._closing = self._closing[1:] if tracker.is_inside else ()
        if tracker.is_inside:
            self._close_if_due()
        elif was_inside:
            self._restart(())
            # Models leave a line or two here, which no grammar expects.
            self._blanks = {self._compiler.tokens_of(blank)[0] for blank in ("\n", "\n\n")}
        elif self._answer is not None:
            return self._advance_answer(self._answer, token)
        return None

    @property
    def is_complete(self) -> bool:
        if self._answer is None:
            return not self._closing
        return (
            self._may_answer and not self._tracker.is_inside and not self._lead and self._answer.is_complete
        )

    @property
    def error(self) -> str | None:
        return self._answer.error if self._answer else None

    def _restart(self, opening: tuple[int, ...]) -> None:
        self._answer = self._fresh_answer and self._fresh_answer.copy()
        self._lead, self._opening = self._compiler.tokens_of(self._thought.lead), opening
        self._may_answer = True  # no longer, once the tokens can only be the start of an opener
        self._blanks = set()

    def _advance_answer(self, answer: Grammar, token: int) -> str | None:
        is_blank, self._blanks = token in self._blanks, set()
        if is_blank:
            return None
        is_opening = token in self._opening[:1]
        self._opening = self._opening[1:] if is_opening else ()
        if self._lead:
            self._may_answer &= token == self._lead[0]
            self._lead = self._lead[1:]
            return None
        self._may_answer &= not is_opening or answer.allows(token)
        return answer.advance(token) if self._may_answer else None

    def _close_if_due(self) -> None:
        tracker, closer = self._tracker, self._thought.closer
        if self._closing or not tracker.is_inside:
            return
        is_spent = self._budget is not None and tracker.num_inside >= self._budget
        begun = next(n for n in range(len(closer) - 1, -1, -1) if tracker.tail.endswith(closer[:n].encode()))
        # A token such as `>The` would end the thought and start the answer outside its grammar.
        if is_spent or (self._answer is not None and begun == len(closer) - 1):
            self._closing = self._compiler.tokens_of(closer[begun:])


def request_grammar(compiler: GrammarCompiler, request: PreparedRequest) -> Grammar | ThinkingGrammar | None:
    """A grammar of the caller's own for a request, if anything in it limits the tokens."""
    params, thought = request.params, request.thought
    answer = compiler.compile(params.structured_outputs) if params.structured_outputs else None
    if thought is None:
        return answer
    budget = params.thinking_token_budget
    if thought.start == "over" or (budget or 0) >= request.samples[0].max_tokens:
        budget = None  # a mask in every step has its price
    return None if answer is None and budget is None else ThinkingGrammar(compiler, thought, budget, answer)


def _set(mask: np.ndarray, tokens: Iterable[int]) -> None:
    for token in tokens:
        mask[token // 32] |= np.uint32(1 << token % 32)
