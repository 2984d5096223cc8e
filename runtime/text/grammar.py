"""Structured output: llguidance says which tokens may come next, and the sampler masks the rest."""

import functools
import json
import threading
from collections.abc import Collection
from typing import Literal

import llguidance
import llguidance.numpy
import numpy as np

from pagejax.errors import InvalidRequestError, check_text
from pagejax.runtime.text.answers.lark import split_markers
from pagejax.runtime.text.json_schema import check_size, enforceable, schema_text
from pagejax.runtime.text.tokenizer import Tokenizer
from pagejax.runtime.values.sampling_params import StructuredOutputsParams

_FIELD = "structured_outputs"
_CACHED_GRAMMARS = 256
_NOT_TEXT = b"\xff"  # how llguidance marks a special token
# A row has four items for each optional property of an object, and the default stops at 500 of them.
_LIMITS = llguidance.LLParserLimits(max_items_in_row=50_000)
_Format = Literal["lark", "grammar", "regex", "choice", "json"]


class GeneratedGrammar(str):
    """Lark that pagejax wrote around schemas. The size limit is on each schema, and not on this text."""


class Grammar:
    """Where one sequence stands in its grammar."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy())

    def fill_mask(self, allowed: np.ndarray, row: int) -> None:
        """Sets one bit per token in `allowed[row]`, int32 [rows, vocab / 32]."""
        llguidance.numpy.fill_next_token_bitmask(self._matcher, allowed, row)

    def allows(self, token: int) -> bool:
        return self._matcher.validate_tokens([token]) == 1

    def advance(self, token: int) -> str | None:
        """Consumes a token. Returns the cause if the grammar has failed."""
        return self.error if not self._matcher.consume_token(token) else None

    @property
    def is_complete(self) -> bool:
        """Whether the text so far satisfies the constraint, so that it may end here."""
        return self._matcher.is_accepting()

    @property
    def error(self) -> str | None:
        if not self._matcher.is_error():
            return None
        return f"The grammar failed: {_cause(self._matcher).splitlines()[0]}"


def _cause(matcher: llguidance.LLMatcher) -> str:
    """llguidance's error, without the dump of its state."""
    error = matcher.get_error().partition("\n<state>")[0][:500]
    return "no token of this model can satisfy it." if error == "NoExtensionBias" else error


class GrammarCompiler:
    """Any thread may compile, and llguidance releases the GIL while it does."""

    def __init__(self, tokenizer: Tokenizer | None, vocab_size: int, eos_token_ids: Collection[int]) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self.eos_token_ids = sorted(token for token in eos_token_ids if token < vocab_size)
        self._lock = threading.Lock()
        self._vocabulary: llguidance.LLTokenizer | None = None
        self._compiled = functools.lru_cache(_CACHED_GRAMMARS)(self._compile)  # holds no lock on a miss
        self.tokens_of = functools.cache(self._find_tokens)

    def compile(self, constraint: StructuredOutputsParams) -> Grammar:
        """A grammar of the caller's own, at its start. A recent constraint costs only a copy."""
        return self._compiled(*_source(constraint), constraint.strict).copy()

    def vocabulary(self) -> llguidance.LLTokenizer:
        """The token trie, built on first use."""
        if self._tokenizer is None or not self.eos_token_ids:
            raise InvalidRequestError(f"{_FIELD} needs a tokenizer and an EOS token.", _FIELD)
        if self._tokenizer.marks_word_ends:
            raise InvalidRequestError(
                f"{_FIELD} cannot use a tokenizer that marks the ends of words.", _FIELD
            )
        with self._lock:
            if self._vocabulary is None:
                spelling = _Spelling(self._tokenizer, self._vocab_size, self.eos_token_ids)
                self._vocabulary = llguidance.LLTokenizer(
                    llguidance.TokenizerWrapper(spelling), eos_token=self.eos_token_ids
                )
            return self._vocabulary

    def token_bytes(self, token: int) -> bytes:
        return self._tokenizer.token_bytes(token) if self._tokenizer else b""

    def _find_tokens(self, markup: str) -> tuple[int, ...]:
        """Tokens that spell exactly a format's text."""
        vocabulary, tokens = self.vocabulary(), []
        for piece in split_markers(markup, self._tokenizer.marker_ids if self._tokenizer else {}):
            tokens += [piece] if isinstance(piece, int) else vocabulary.tokenize_str(piece)
        return tuple(tokens)

    def _compile(self, kind: _Format, text: str, strict: bool) -> Grammar:
        matcher = llguidance.LLMatcher(
            self.vocabulary(), _definition(kind, text, strict), log_level=0, limits=_LIMITS
        )
        if not matcher.is_error():
            matcher.compute_bitmask()  # some grammars prove too large only now
        if matcher.is_error():
            raise InvalidRequestError(f"{_FIELD} does not compile: {_cause(matcher)}", _FIELD)
        return Grammar(matcher)


class _Spelling:
    """The model's tokens for llguidance, with the very bytes that the detokeniser will write.

    llguidance could read tokenizer.json itself. But it would then force tokens that the grammar rejects,
    wherever encoding changes a text: by a leading space, by normalising, or by finding a special token.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: list[int]) -> None:
        self._encode = functools.partial(tokenizer.encode, add_special_tokens=False)
        self.tokens = [tokenizer.token_bytes(token) for token in range(vocab_size)]
        self.eos_token_id = eos_token_ids[0]
        for marker, token in tokenizer.marker_ids.items():
            if token < vocab_size:
                self.tokens[token] = _NOT_TEXT + marker.encode()
        for token in eos_token_ids:  # it would end the answer wherever its text is allowed
            self.tokens[token] = _NOT_TEXT + tokenizer.token_bytes(token)
        self._byte_ids = {spelled[0]: token for token, spelled in enumerate(self.tokens) if len(spelled) == 1}
        self._leads = {lead: len(self._encode(lead)) for lead in ("", "\x02")}  # this takes the leading space

    def __call__(self, text: str) -> list[int]:
        """Tokens that spell exactly `text`, as near as can be to those that the model is used to."""
        for lead, num_lead_tokens in self._leads.items():
            tokens = self._encode(lead + text)[num_lead_tokens:]
            if b"".join(self.tokens[t] for t in tokens if t < len(self.tokens)) == text.encode():
                return tokens
        if half := len(text) // 2:
            return self(text[:half]) + self(text[half:])
        return [self._byte_ids[byte] for byte in text.encode() if byte in self._byte_ids]


def _source(constraint: StructuredOutputsParams) -> tuple[_Format, str]:
    """The constraint as text, if what the user wrote of it is within the limit."""
    if isinstance(constraint.grammar, GeneratedGrammar):
        return "lark", constraint.grammar
    if constraint.grammar is not None:
        return "grammar", _bounded(constraint.grammar)
    if constraint.regex is not None:
        return "regex", _bounded(constraint.regex)
    if (choice := constraint.choice) is not None:
        if isinstance(choice, str) or not isinstance(choice, Collection) or not len(choice):
            raise InvalidRequestError(f"{_FIELD}: choice must be a list of one or more strings.", _FIELD)
        options = [check_text(_FIELD, option) for option in choice]
        check_size(sum(map(len, options)), _FIELD)
        return "choice", json.dumps(list(dict.fromkeys(options)))
    return "json", schema_text({"type": "object"} if constraint.json_object else constraint.json, _FIELD)


def _bounded(text: object) -> str:
    checked = check_text(_FIELD, text)
    check_size(len(checked), _FIELD)
    return checked


def _definition(kind: _Format, text: str, strict: bool) -> str:
    try:
        if kind == "json":
            if not isinstance(schema := json.loads(text), dict):
                raise ValueError("a schema must be a JSON object")
            text = json.dumps(enforceable(schema, strict=strict, field=_FIELD))
        return llguidance.grammar_from(kind, text)
    except InvalidRequestError:
        raise
    except (ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{_FIELD} is invalid: {str(error)[:500]}", _FIELD) from None
