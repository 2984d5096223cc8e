"""Logprobs in the three shapes that clients read: completions, chat, and vLLM's `prompt_logprobs`."""

import codecs
from collections.abc import Sequence
from typing import Any

from pagejax.runtime.text.tokenizer import Tokenizer
from pagejax.runtime.values.outputs import Logprob, Logprobs, RequestOutput

LEAST_LOGPROB = -9999.0  # JSON has no -Infinity


class LogprobsWriter:
    """Writes the logprobs of one choice, in as many parts as it is sent."""

    def __init__(self, tokenizer: Tokenizer | None, tokens_as_ids: bool) -> None:
        self._tokenizer = tokenizer
        self._tokens_as_ids = tokens_as_ids or tokenizer is None
        self._text_offset = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def align_echo(self, token_ids: Sequence[int], text: str) -> None:
        """Gives no width to what the tokenizer put before `text`, such as a BOS token."""
        self._text_offset = len(text) - len(b"".join(map(self._bytes, token_ids)).decode(errors="replace"))

    def for_completion(
        self, token_ids: Sequence[int], rows: Sequence[Logprobs | None], num_top: int
    ) -> dict[str, Any]:
        offsets = []
        for token in token_ids:
            offsets.append(max(self._text_offset, 0))
            self._text_offset += len(self._decoder.decode(self._bytes(token)))
        return {
            "tokens": [self._name(token) for token in token_ids],
            "token_logprobs": [
                _finite(row[token]) if row else None for token, row in zip(token_ids, rows, strict=True)
            ],
            "top_logprobs": [
                self._by_name(_top(row, token, num_top)) if row else None
                for token, row in zip(token_ids, rows, strict=True)
            ],
            "text_offset": offsets,
        }

    def for_chat(self, token_ids: Sequence[int], rows: Sequence[Logprobs], num_top: int) -> dict[str, Any]:
        content = [
            {
                **self._entry(token, row),
                "top_logprobs": [self._entry(t, row) for t in _ranked(row)[:num_top]],
            }
            for token, row in zip(token_ids, rows, strict=True)
        ]
        return {"content": content}

    def _entry(self, token: int, row: Logprobs) -> dict[str, Any]:
        return {"token": self._name(token), "logprob": _finite(row[token]), "bytes": list(self._bytes(token))}

    def _by_name(self, row: Logprobs) -> dict[str, float]:
        by_name: dict[str, float] = {}
        for token in _ranked(row):  # of two tokens with the same text, the likelier stays
            by_name.setdefault(self._name(token), _finite(row[token]))
        return by_name

    def _name(self, token: int) -> str:
        return f"token_id:{token}" if self._tokens_as_ids else _token_text(self._bytes(token))

    def _bytes(self, token: int) -> bytes:
        return self._tokenizer.token_bytes(token) if self._tokenizer else b""


def _token_text(data: bytes) -> str:
    r"""A token's text or, for a piece of a character, OpenAI's form "bytes:\xe2\x80"."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def prompt_logprobs_body(output: RequestOutput, num_top: int | None) -> list[dict[int, Any] | None] | None:
    def entry(logprob: Logprob) -> dict[str, Any]:
        return {"logprob": _finite(logprob), "rank": logprob.rank, "decoded_token": logprob.decoded_token}

    if num_top is None:
        return None
    return [
        {each: entry(logprob) for each, logprob in _top(row, token, num_top).items()} if row else None
        for token, row in zip(output.prompt_token_ids, output.prompt_logprobs or [], strict=True)
    ]


def _top(row: Logprobs, token: int, count: int) -> Logprobs:
    """A token and the `count` likeliest. With echo, the engine gives the more of two fields' counts."""
    return {each: row[each] for each in (token, *_ranked(row)[:count])}


def _ranked(row: Logprobs) -> list[int]:
    return sorted(row, key=lambda token: row[token].rank)


def _finite(logprob: Logprob) -> float:
    return max(LEAST_LOGPROB, logprob.logprob)
