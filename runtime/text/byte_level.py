"""Byte-level BPE: how it spells bytes, and Kimi's tiktoken.model in that form."""

import base64
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

TIKTOKEN_FILE = "tiktoken.model"

# The file holds only ranks. Kimi cuts text as OpenAI's o200k does, but keeps runs of Chinese apart.
_UPPER, _LOWER = (
    rf"[{cased}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cased in (r"\p{Lu}\p{Lt}", r"\p{Ll}")
)
_WORD = r"[^\r\n\p{L}\p{N}]?%s(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_PIECES = (
    r"\p{Han}+",
    *(_WORD % letters for letters in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*")),
    *(r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"),
)


def tiktoken_as_tokenizer_json(path: Path, settings: Mapping[str, Any]) -> str:
    """`settings` are those of tokenizer_config.json, which names the ids that follow the ranks."""
    if not any(
        name in str(settings.get("auto_map")) for name in ("tokenization_kimi", "tokenization_moonshot")
    ):
        raise ValueError(
            f"its {TIKTOKEN_FILE} does not say how text is cut into words, and the code that a model "
            "brings is never run. Only Kimi's way is known. Put a tokenizer.json beside it."
        )
    vocabulary = _read_ranks(path)
    splits = [(token[:cut], token[cut:]) for token in vocabulary for cut in range(1, len(token))]
    merges = [(left, right) for left, right in splits if left in vocabulary and right in vocabulary]
    backend = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=True))
    words = pre_tokenizers.Split(Regex("|".join(_PIECES)), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [words, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    backend.decoder = decoders.ByteLevel()
    named = {int(token_id): token for token_id, token in settings.get("added_tokens_decoder", {}).items()}
    ids = range(len(vocabulary), max(named, default=0) + 1)
    added = (named.get(i, {"content": f"<|reserved_token_{i}|>", "special": True}) for i in ids)
    backend.add_tokens(
        [AddedToken(x["content"], special=x.get("special", False), normalized=False) for x in added]
    )
    return str(backend.to_str())


def _read_ranks(path: Path) -> dict[str, int]:
    """In order of rank, and spelled as byte-level BPE spells bytes."""
    char_of = {byte: char for char, byte in byte_level_alphabet().items()}
    try:
        lines = [line.split() for line in path.read_bytes().splitlines() if line]
        ranks = {int(rank): base64.b64decode(token, validate=True) for token, rank in lines}
        return {
            ranks[rank].decode("latin-1").translate(char_of): rank for rank in range(max(len(ranks), 256))
        }
    except (ValueError, KeyError):
        raise ValueError(
            f"{TIKTOKEN_FILE} is damaged: it must list tokens in base64, with ranks from 0."
        ) from None


@functools.cache
def byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a printable Latin-1 byte as itself, and the others from U+0100 on."""
    chars = sorted(pre_tokenizers.ByteLevel.alphabet())
    printable = [ord(char) for char in chars if ord(char) < 256]
    return dict(zip(chars, printable + sorted(set(range(256)) - set(printable)), strict=True))
