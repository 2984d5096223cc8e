"""A body's plain prompts, as completions and embeddings take them."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal

from pagejax.errors import InvalidRequestError, check_text
from pagejax.runtime.server.options import ServerOptions
from pagejax.runtime.server.served_model import ServedModel
from pagejax.runtime.server.wire.generation import check_count
from pagejax.runtime.server.wire.schema import Json
from pagejax.runtime.text.tokenizer import Truncation


def check_num_prompts(fields: Json, field: str, options: ServerOptions) -> None:
    """On a body's unchecked fields, since a million prompts take a second to check."""
    prompts = fields.get(field)
    if isinstance(prompts, list) and prompts and isinstance(prompts[0], str | list):
        check_count(field, len(prompts), options.max_prompts, "prompts")


def truncation(
    model: ServedModel, count: int | None, side: Literal["left", "right"] | None, num_new_tokens: int
) -> Truncation | None:
    """-1 keeps as much as leaves room for the new tokens."""
    limit = model.facts.max_model_len
    if count is None:
        if side:
            raise InvalidRequestError("truncation_side needs truncate_prompt_tokens.", "truncation_side")
        return None
    if not -1 <= count <= limit or count == 0:
        message = f"truncate_prompt_tokens must be -1, or 1 to max_model_len, which is {limit}."
        raise InvalidRequestError(message, "truncate_prompt_tokens")
    return Truncation(max(limit - num_new_tokens, 1) if count == -1 else count, side or "left")


def tokenized(
    model: ServedModel,
    field: str,
    prompts: Sequence[str | list[int]],
    add_special_tokens: bool,
    kept: Truncation | None,
) -> Iterator[tuple[int, list[int]]]:
    """With their indices. The empty and the longest come first, so that a refusal waits for no others."""
    for index, prompt in sorted(enumerate(prompts), key=lambda pair: -(len(pair[1]) or math.inf)):
        if isinstance(prompt, str) and prompt:
            text = check_text(f"{field}[{index}]" if len(prompts) > 1 else field, prompt)
            tokenizer = model.tokenizer_for(field)
            if kept:
                yield index, tokenizer.encode_part(text, add_special_tokens, kept)
            else:
                yield index, tokenizer.encode(text, add_special_tokens, max_tokens=model.facts.max_model_len)
            continue
        token_ids = prompt or []  # a BOS token alone is no prompt
        if kept:
            count, side = kept
            token_ids = token_ids[-count:] if side == "left" else token_ids[:count]
        yield index, token_ids
