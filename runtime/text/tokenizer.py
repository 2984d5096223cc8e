"""Text to tokens and back, and chat templates."""

import functools
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from pagejax.errors import ContextLengthError, InvalidRequestError, check_text

_CHUNK_CHARS = 32_768
_BYTES_PER_TOKEN = 5  # a little more than ordinary text has

# Keywords that would change what rendering does, or replace the template, rather than feed it.
_RESERVED_TEMPLATE_KEYWORDS = frozenset(
    [
        "add_generation_prompt",
        "chat_template",
        "continue_final_message",
        "conversation",
        "conversations",
        "max_length",
        "messages",
        "padding",
        "return_assistant_tokens_mask",
        "return_dict",
        "return_tensors",
        "tokenize",
        "tokenizer_kwargs",
        "tools",
        "truncation",
    ]
)


class Tokenizer:
    """A Hugging Face tokenizer that any thread may use. Encoding releases the GIL."""

    def __init__(self, name_or_folder: str | Path) -> None:
        folder = Path(name_or_folder)
        if folder.is_dir() and not any(folder.glob("tokenizer*")) and not any(folder.glob("vocab*")):
            raise ValueError(
                f"{folder} holds no tokenizer. Name one with tokenizer, or set skip_tokenizer_init."
            )
        try:
            self._pretrained: Any = _auto_tokenizer().from_pretrained(
                str(name_or_folder), trust_remote_code=False
            )
            self.backend: tokenizers.Tokenizer = self._pretrained.backend_tokenizer
        except Exception as error:  # the libraries raise plain Exceptions for a damaged file
            raise ValueError(
                f"Cannot load a tokenizer from {name_or_folder}: {error}\n"
                "Name another with tokenizer, or set skip_tokenizer_init."
            ) from error
        self.backend.no_truncation()
        self.backend.no_padding()
        self.eos_token_id: int | None = self._pretrained.eos_token_id
        self.token_bytes = functools.cache(self._find_bytes)

    @property
    def chat_template(self) -> str | None:
        template = self._pretrained.chat_template
        return template.get("tool_use", template.get("default")) if isinstance(template, dict) else template

    @property
    def takes_tools(self) -> bool:
        return bool(re.search(r"\btools\b", self.chat_template or ""))

    def encode(
        self, text: str, add_special_tokens: bool = True, *, max_tokens: int | None = None
    ) -> list[int]:
        """Raises `ContextLengthError` past `max_tokens`, at about the cost of a text that just fits."""
        check_text("prompt", text)
        if max_tokens is not None and len(text.encode()) > max(_CHUNK_CHARS, max_tokens * _BYTES_PER_TOKEN):
            self._refuse_if_far_too_long(text, max_tokens)
        token_ids = list(self._encode(text, add_special_tokens).ids)
        if max_tokens is not None and len(token_ids) > max_tokens:
            raise ContextLengthError.over(max_tokens, f"the prompt has {len(token_ids)} tokens")
        return token_ids

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return str(self.backend.decode(list(token_ids), skip_special_tokens=skip_special_tokens))

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> str:
        """The prompt for a conversation. transformers renders the template in Jinja's sandbox."""
        if self.chat_template is None:
            raise InvalidRequestError("This model has no chat template: send it a plain prompt.", "messages")
        if not messages or not all(isinstance(turn, Mapping) and "role" in turn for turn in messages):
            raise InvalidRequestError("messages must be a list of {'role': ..., 'content': ...}.", "messages")
        if reserved := sorted(_RESERVED_TEMPLATE_KEYWORDS.intersection(chat_template_kwargs or ())):
            raise InvalidRequestError(f"chat_template_kwargs may not set {reserved}.", "chat_template_kwargs")
        try:
            text = self._pretrained.apply_chat_template(
                list(messages),
                tools=tools,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                **(chat_template_kwargs or {}),
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise InvalidRequestError(
                f"The chat template refused these messages: {error}", "messages"
            ) from error
        return check_text("messages", text)

    @functools.cached_property
    def num_ids(self) -> int:
        """One more than the highest id. A model's vocabulary may be larger or smaller."""
        return int(max(self.backend.get_vocab().values())) + 1

    @functools.cached_property
    def plain_texts(self) -> tuple[str, ...]:
        """What each token adds after any whole character, or "" if that depends on more than the token."""
        if not isinstance(self.backend.decoder, tokenizers.decoders.ByteLevel):
            return ()
        texts = (
            self.decode([token_id], skip_special_tokens=True)
            for token_id in range(self.backend.get_vocab_size())
        )
        return tuple("" if "\ufffd" in text else text for text in texts)

    def _encode(self, text: str, add_special_tokens: bool) -> tokenizers.Encoding:
        return self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0]

    def _refuse_if_far_too_long(self, text: str, max_tokens: int) -> None:
        """Counts chunk by chunk, leaving out the tokens that the cuts may have made."""
        swallows_blanks = any(t.lstrip or t.rstrip for t in self.backend.get_added_tokens_decoder().values())
        at_least = 0
        for start in range(0, len(text), _CHUNK_CHARS):
            chunk = text[start : start + _CHUNK_CHARS]
            count = len(self._encode(chunk.strip() if swallows_blanks else chunk, False))
            at_least += max(count - 2 * self._longest_token_bytes, 0)
            if at_least > max_tokens:
                raise ContextLengthError.over(max_tokens, f"the prompt has at least {at_least} tokens")

    @functools.cached_property
    def _longest_token_bytes(self) -> int:
        return max(len(piece.encode()) for piece in self.backend.get_vocab())

    def _find_bytes(self, token_id: int) -> bytes:
        """What the token adds in the middle of a text, which may be part of a character."""
        alone = self.decode([token_id])
        if "\ufffd" not in alone:
            # Decoders strip a space at the start of a text, so look at the second of two.
            return self.decode([token_id, token_id])[len(alone) :].encode()
        piece = self.backend.id_to_token(token_id) or ""
        if match := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(match[1])
        alphabet = _byte_level_alphabet()
        return bytes(alphabet[char] for char in piece) if alphabet.keys() >= set(piece) else alone.encode()


def _auto_tokenizer() -> Any:
    """Imports transformers, which is slow, without its advice that models need torch: ours do not."""

    def is_relevant(record: logging.LogRecord) -> bool:
        return "PyTorch was not found" not in record.getMessage()

    logger = logging.getLogger("transformers")
    logger.addFilter(is_relevant)
    try:
        from transformers import AutoTokenizer
    finally:
        logger.removeFilter(is_relevant)
    return AutoTokenizer


@functools.cache
def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a printable Latin-1 byte as itself, and the others from U+0100 on."""
    chars = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    printable = [ord(char) for char in chars if ord(char) < 256]
    return dict(zip(chars, printable + sorted(set(range(256)) - set(printable)), strict=True))
