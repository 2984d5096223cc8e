"""Turns a sequence's tokens into text as they come, and finds its stop strings."""

from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from pagejax.runtime.text.tokenizer import Tokenizer
from pagejax.runtime.values.sampling_params import SamplingParams

_CONTEXT_TOKENS = 6


class Detokenizer:
    """`text` only grows: part of a character, or what may be the start of a stop string, is held back."""

    __slots__ = ("_backend", "_held", "_params", "_pending", "_plain_texts", "_stops", "_stream", "text")

    def __init__(self, tokenizer: Tokenizer, prompt_token_ids: Sequence[int], params: SamplingParams) -> None:
        self.text = ""
        self._held = ""
        self._pending: tuple[int, ...] = ()  # tokens that have given no text yet
        self._backend, self._plain_texts = tokenizer.backend, tokenizer.plain_texts
        self._params, self._stops = params, params.stop_strings
        self._stream = self._stream_after(prompt_token_ids[-_CONTEXT_TOKENS:])

    def add(self, token_id: int, may_stop: bool) -> str | None:
        """Appends a token. Returns the stop string that it completes, if any."""
        # Looking a token up is several times faster than the stream, which decodes its context again.
        is_listed = not self._pending and token_id < len(self._plain_texts)
        piece = (is_listed and self._plain_texts[token_id]) or self._step(token_id)
        if piece is None:
            return None
        if self._stops:
            return self._release(piece, may_stop)
        self.text += piece
        return None

    def flush(self) -> str | None:
        """Ends the text with all that was held back. Returns a stop string that this reveals."""
        stop = self._release(self._decode(self._pending), may_stop=True) if self._pending else None
        self.text += self._held
        self._held, self._pending = "", ()
        return stop

    def _step(self, token_id: int) -> str | None:
        self._pending += (token_id,)
        try:
            piece: str | None = self._stream.step(self._backend, token_id)
        except Exception:  # tokenizers has no narrower type for an invalid byte that rewrites earlier text
            piece, self._stream = self._decode(self._pending), self._stream_after(self._pending)
        if piece is not None:
            self._pending = ()
        return piece

    def _stream_after(self, context: Sequence[int]) -> DecodeStream:
        """The context decides whether the next token keeps its leading space."""
        is_whole = not self._decode(context).endswith("\ufffd")
        return DecodeStream(
            list(context) if is_whole else [], skip_special_tokens=self._params.skip_special_tokens
        )

    def _decode(self, token_ids: Sequence[int]) -> str:
        return str(self._backend.decode(token_ids, skip_special_tokens=self._params.skip_special_tokens))

    def _release(self, piece: str, may_stop: bool) -> str | None:
        held, stops = self._held + piece, self._stops
        if may_stop and (found := [(held.find(stop), len(stop), stop) for stop in stops if stop in held]):
            start, length, stop = min(found)
            self.text += held[: start + length * self._params.include_stop_str_in_output]
            self._held = ""
            return stop
        cut = 0
        while cut < len(held) and not any(
            stop.startswith(held[cut:]) and stop != held[cut:] for stop in stops
        ):
            cut += 1
        self.text += held[:cut]
        self._held = held[cut:]
        return None
