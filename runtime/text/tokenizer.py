"""Text to tokens and back, and chat templates."""

import codecs
import copy
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import tokenizers

from pagejax.errors import ContextLengthError, InvalidRequestError, check_text
from pagejax.runtime.text.byte_level import byte_level_alphabet
from pagejax.runtime.text.tokenizer_files import load_pretrained

_STRAY_BYTES = dict.fromkeys(range(0xDC80, 0xDD00), "\ufffd")  # as surrogateescape leaves them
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


class Truncation(NamedTuple):
    num_tokens: int  # that are kept, with any that the tokenizer adds
    side: Literal["left", "right"]  # that is cut off


class Tokenizer:
    """A Hugging Face tokenizer that any thread may use. Encoding releases the GIL.

    What it does not define, such as `apply_chat_template` and a call, is that of transformers' tokenizer.
    """

    def __init__(self, name_or_folder: str | Path) -> None:
        try:
            self._pretrained = load_pretrained(name_or_folder)
            self.backend: tokenizers.Tokenizer = self._pretrained.backend_tokenizer
        except Exception as error:  # the libraries raise plain Exceptions for a damaged file
            raise ValueError(
                f"Cannot load a tokenizer from {name_or_folder}: {error}\n"
                "Name another with tokenizer, or set skip_tokenizer_init."
            ) from error
        self.backend.no_truncation()
        self.backend.no_padding()
        self.eos_token_id: int | None = self._pretrained.eos_token_id
        added = self.backend.get_added_tokens_decoder()
        self.special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
        # A marker such as <tool_call> is no text: a grammar has to name it.
        self.marker_ids: dict[str, int] = {
            token.content: token_id
            for token_id, token in added.items()
            if token.special or token.content[:1] + token.content[-1:] == "<>"
        }
        self._swallows_blanks = any(token.lstrip or token.rstrip for token in added.values())
        decoder = repr(self.backend.decoder)
        self._has_byte_fallback, self.marks_word_ends = "ByteFallback" in decoder, "BPEDecoder" in decoder
        # What the tokens seen so far add after any whole character, special ones and parts of one aside.
        self.plain_texts: dict[int, str] = {}
        self.token_bytes = functools.cache(self._find_bytes)

    @property
    def chat_template(self) -> str | None:
        template = self._pretrained.chat_template
        return template.get("tool_use", template.get("default")) if isinstance(template, dict) else template

    @property
    def settings(self) -> dict[str, Any]:
        """What tokenizer_config.json says, with the name of the class that reads it."""
        given = self._pretrained.init_kwargs.items()
        own = {key: value for key, value in given if not key.endswith(("_file", "_path", "_object"))}
        return own | {"tokenizer_class": type(self._pretrained).__name__}

    @functools.cached_property
    def _lent(self) -> Any:
        """A copy, since a call with truncation or padding changes a tokenizer for all who share it."""
        return copy.deepcopy(self._pretrained)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._lent, name)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self._lent(*args, **keywords)

    def __len__(self) -> int:
        return len(self._pretrained)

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

    def encode_part(self, text: str, add_special_tokens: bool, truncation: Truncation) -> list[int]:
        """It reads little more of a long text than it keeps."""
        check_text("prompt", text)
        num_added = self.backend.num_special_tokens_to_add(False) if add_special_tokens else 0
        num_kept, length = max(truncation.num_tokens - num_added, 0), _CHUNK_CHARS
        while True:
            part = text[-length:] if truncation.side == "left" else text[:length]
            encoding = self._encode(part, False)
            if len(part) == len(text) or len(encoding) > num_kept + 2 * self._longest_token_bytes:
                break
            length *= 2
        encoding.truncate(num_kept, direction=truncation.side)
        return list(self.backend.post_process(encoding, None, add_special_tokens).ids)

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        text = str(self.backend.decode(list(token_ids), skip_special_tokens=skip_special_tokens))
        if not self._has_byte_fallback or "\ufffd" not in text:
            return text
        # One stray byte makes the library discard its whole run of bytes, with the characters in it.
        hidden = self.special_ids if skip_special_tokens else ()
        shown = [token for token in token_ids if token not in hidden and self.token_bytes(token)]
        return self.text_of(b"".join(map(self.bytes_after, [None, *shown], shown)), final=True)[0]

    def bytes_after(self, previous: int | None, token_id: int) -> bytes:
        """What a token adds after another. At the start of a text, None, it may lose its leading space."""
        if previous is None or self.marks_word_ends:
            return self._spell(() if previous is None else (previous,), token_id)
        return self.token_bytes(token_id)

    def text_of(self, spelled: bytes, final: bool = False) -> tuple[str, bytes]:
        """The text of tokens' bytes, and unless `final` the bytes of an unfinished last character."""
        if self._has_byte_fallback:  # SentencePiece replaces each stray byte, and not each run of them
            text, used = codecs.utf_8_decode(spelled, "surrogateescape", final)
            return text.translate(_STRAY_BYTES), spelled[used:]
        text, used = codecs.utf_8_decode(spelled, "replace", final)
        return text, spelled[used:]

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
    ) -> str:
        """The prompt for a conversation. transformers renders the template in Jinja's sandbox."""
        if self.chat_template is None and chat_template is None:
            raise InvalidRequestError("This model has no chat template: send it a plain prompt.", "messages")
        if not messages or not all(isinstance(turn, Mapping) and "role" in turn for turn in messages):
            raise InvalidRequestError("messages must be a list of {'role': ..., 'content': ...}.", "messages")
        if reserved := sorted(_RESERVED_TEMPLATE_KEYWORDS.intersection(chat_template_kwargs or ())):
            raise InvalidRequestError(f"chat_template_kwargs may not set {reserved}.", "chat_template_kwargs")
        try:
            text = self._pretrained.apply_chat_template(
                list(messages),
                tools=tools,
                chat_template=chat_template,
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

    def _encode(self, text: str, add_special_tokens: bool) -> tokenizers.Encoding:
        return self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0]

    def _refuse_if_far_too_long(self, text: str, max_tokens: int) -> None:
        """Counts chunk by chunk, leaving out the tokens that the cuts may have made."""
        at_least = 0
        for start in range(0, len(text), _CHUNK_CHARS):
            chunk = text[start : start + _CHUNK_CHARS]
            count = len(self._encode(chunk.strip() if self._swallows_blanks else chunk, False))
            at_least += max(count - 2 * self._longest_token_bytes, 0)
            if at_least > max_tokens:
                raise ContextLengthError.over(max_tokens, f"the prompt has at least {at_least} tokens")

    @functools.cached_property
    def _longest_token_bytes(self) -> int:
        return max(len(piece.encode()) for piece in self.backend.get_vocab())

    def _find_bytes(self, token_id: int) -> bytes:
        """What the token adds in the middle of a text, which may be part of a character."""
        spelled = self._spell((token_id,), token_id)
        text, rest = self.text_of(spelled)
        if not (rest or "\ufffd" in text or token_id in self.special_ids or self.marks_word_ends):
            self.plain_texts[token_id] = text
        return spelled

    def _spell(self, context: tuple[int, ...], token_id: int) -> bytes:
        before, after = (self.backend.decode(ids, False) for ids in (context, (*context, token_id)))
        piece = self.backend.id_to_token(token_id) or ""
        if "\ufffd" not in after or "\ufffd" in piece:
            return str(after[len(before) :]).encode()
        if self._has_byte_fallback:
            return bytes.fromhex(piece[3:5])  # of "<0xF0>"
        return bytes(map(byte_level_alphabet().__getitem__, piece))
