"""Turns a sequence's tokens into text as they come, up to its first stop string."""

from collections.abc import Mapping, Sequence

from pagejax.runtime.text.stop_strings import StopScanner
from pagejax.runtime.text.tokenizer import Tokenizer
from pagejax.runtime.values.sampling_params import SamplingParams

_LONGEST_PARTIAL = 3  # bytes of an unfinished character
_NO_TEXTS: Mapping[int, str] = {}


class Detokenizer:
    """`text` only grows: part of a character, or what may be the start of a stop string, is held back.

    The decode of the prompt, then `text`, is the decode of all the ids. A character that the prompt begins
    and the answer completes belongs to `text`.
    """

    __slots__ = (
        "_hidden_ids",
        "_in_prompt",
        "_includes_stop",
        "_partial",
        "_previous",
        "_scanner",
        "_texts",
        "_tokenizer",
        "text",
    )

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_token_ids: Sequence[int],
        params: SamplingParams,
        shown_ids: frozenset[int] = frozenset(),
    ) -> None:
        self.text = ""
        self._tokenizer = tokenizer
        self._hidden_ids = tokenizer.special_ids if params.skip_special_tokens else frozenset()
        if shown_ids:  # else the set stays shared
            self._hidden_ids -= shown_ids
        self._scanner = StopScanner(params.stop_strings) if params.stop_strings else None
        self._includes_stop = params.include_stop_str_in_output
        self._texts = _NO_TEXTS  # the tokenizer's plain texts, while the text ends in a whole character
        self._previous: int | None = None  # a token before the next, unless the text starts with that
        tail = b""
        for token_id in reversed(prompt_token_ids):
            if token_id not in self._hidden_ids and (spelled := tokenizer.token_bytes(token_id)):
                self._previous = self._previous if tail else token_id
                if len(tail := spelled + tail) >= _LONGEST_PARTIAL:
                    break
        self._partial = tokenizer.text_of(tail[-_LONGEST_PARTIAL:])[1]  # the bytes of an unfinished character
        self._in_prompt = tokenizer.text_of(self._partial, final=True)[0]  # how the prompt's text shows them

    def add(self, token_id: int, may_stop: bool) -> str | None:
        """Appends a token. Returns the stop string that it completes, if any."""
        piece = self._texts.get(token_id)
        if piece is None:
            if token_id in self._hidden_ids:
                return self._release(
                    self._tokenizer.token_bytes(token_id).decode(errors="replace"), may_stop, True
                )
            piece = self._spell(token_id)
        if self._scanner:
            return self._release(piece, may_stop)
        self.text += piece
        return None

    def flush(self) -> str | None:
        """Ends the text with all that was held back. Returns a stop string that this reveals."""
        stop = self._release(self._complete(b"", final=True), may_stop=True) if self._partial else None
        if self._scanner:
            self.text += self._scanner.held
            self._scanner = None
        return stop

    def _spell(self, token_id: int) -> str:
        tokenizer = self._tokenizer
        if not tokenizer.token_bytes(token_id):  # a model may have more ids than its tokenizer
            return ""
        piece = self._complete(tokenizer.bytes_after(self._previous, token_id))
        self._previous, self._texts = token_id, _NO_TEXTS if self._partial else tokenizer.plain_texts
        return piece

    def _complete(self, more: bytes, final: bool = False) -> str:
        piece, self._partial = self._tokenizer.text_of(self._partial + more, final)
        if piece:
            piece, self._in_prompt = piece.removeprefix(self._in_prompt), ""
        return piece

    def _release(self, piece: str, may_stop: bool, is_hidden: bool = False) -> str | None:
        if self._scanner is None:
            self.text += "" if is_hidden else piece
            return None
        safe, stop = self._scanner.feed(piece, may_stop, is_hidden)
        self.text += safe
        if stop:
            self.text += stop if self._includes_stop else ""
            self._partial = b""
        return stop
