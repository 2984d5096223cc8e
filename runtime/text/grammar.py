"""Structured output: llguidance says which tokens may come next, and the sampler masks the rest."""

import json
import threading
from collections.abc import Collection, Mapping

import llguidance
import llguidance.numpy
import numpy as np

from pagejax.errors import InvalidRequestError, check_text
from pagejax.runtime.text.tokenizer import Tokenizer
from pagejax.runtime.values.sampling_params import StructuredOutputsParams

MAX_GRAMMAR_CHARS = 100_000
_FIELD = "structured_outputs"


class Grammar:
    """Where one sequence stands in its grammar."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy())

    def fill_mask(self, allowed: np.ndarray, row: int) -> None:
        """Sets one bit per token in `allowed[row]`, int32 [rows, vocab / 32]."""
        llguidance.numpy.fill_next_token_bitmask(self._matcher, allowed, row)

    def advance(self, token: int) -> str | None:
        """Consumes a token. Returns the cause if the grammar has failed."""
        return self.error if not self._matcher.consume_token(token) else None

    @property
    def error(self) -> str | None:
        if not self._matcher.is_error():
            return None
        return f"The grammar failed: {self._matcher.get_error().splitlines()[0]}"


class GrammarCompiler:
    """Any thread may compile, and llguidance releases the GIL while it does."""

    def __init__(self, tokenizer: Tokenizer | None, vocab_size: int, eos_token_ids: Collection[int]) -> None:
        self._tokenizer, self._vocab_size, self._eos_token_ids = tokenizer, vocab_size, sorted(eos_token_ids)
        self._lock = threading.Lock()
        self._vocabulary: llguidance.LLTokenizer | None = None

    def compile(self, constraint: StructuredOutputsParams) -> Grammar:
        matcher = llguidance.LLMatcher(self.vocabulary(), _definition(constraint), log_level=0)
        if not matcher.is_error():
            matcher.compute_bitmask()  # some grammars prove too large only now
        if matcher.is_error():
            raise InvalidRequestError(f"{_FIELD} does not compile: {matcher.get_error()[:500]}", _FIELD)
        return Grammar(matcher)

    def vocabulary(self) -> llguidance.LLTokenizer:
        """The token trie, built on first use."""
        if self._tokenizer is None or not self._eos_token_ids:
            raise InvalidRequestError(f"{_FIELD} needs a tokenizer and an EOS token.", _FIELD)
        with self._lock:
            if self._vocabulary is None:
                try:
                    self._vocabulary = llguidance.LLTokenizer(
                        self._tokenizer.backend.to_str(),
                        n_vocab=self._vocab_size,
                        eos_token=self._eos_token_ids,
                    )
                except ValueError as error:
                    raise InvalidRequestError(
                        f"{_FIELD} cannot use this tokenizer: {error}", _FIELD
                    ) from None
            return self._vocabulary


def _definition(constraint: StructuredOutputsParams) -> str:
    try:
        if constraint.regex is not None:
            return llguidance.grammar_from("regex", _bounded(constraint.regex))
        if constraint.grammar is not None:
            return llguidance.grammar_from("grammar", _bounded(constraint.grammar))
        if (choice := constraint.choice) is not None:
            if isinstance(choice, str) or not choice:
                raise ValueError("choice must be a list of one or more strings")
            options = [check_text(_FIELD, option) for option in choice]
            return llguidance.grammar_from("choice", _bounded(json.dumps(options)))
        schema = {"type": "object"} if constraint.json_object else constraint.json
        text = json.dumps(dict(schema), allow_nan=False) if isinstance(schema, Mapping) else schema
        # Unbounded whitespace lets a weak model pad for ever.
        return llguidance.LLMatcher.grammar_from_json_schema(
            _bounded(text),
            defaults={"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
        )
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidRequestError(f"{_FIELD} is invalid: {str(error)[:500]}", _FIELD) from None


def _bounded(text: object) -> str:
    checked = check_text(_FIELD, text)
    if len(checked) > MAX_GRAMMAR_CHARS:
        raise ValueError(f"it has {len(checked)} characters, and the limit is {MAX_GRAMMAR_CHARS}")
    return checked
