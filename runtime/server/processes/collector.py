"""Keeps the garbage collector from pausing every stream.

A collection walks each prompt token by token and finds nothing, as an ended request leaves no cycle. So the
young objects are collected a few prompts at a time, and the old only once memory has grown as if by a leak.
"""

import gc
import sys
from collections.abc import Iterable

from pagejax.runtime.values.messages import PreparedRequest

_NEVER = 2**31 - 1
_SPARE_BLOCKS = 4_000_000  # some 200 MB of small objects
_TOKENS_AT_ONCE = 65_536


def defer_full_collections(spare_blocks: int = _SPARE_BLOCKS) -> None:
    """Call it once the process is warm. The next full collection comes at twice the memory, and the spare."""
    gc.freeze()  # JAX and the tokenizer's tables are here to stay
    *young, _ = gc.get_threshold()
    limit = 0

    def watch(phase: str, info: dict[str, int]) -> None:
        nonlocal limit
        if phase == "stop" and info["generation"]:
            num_blocks = sys.getallocatedblocks()
            if info["generation"] == 2:
                limit = 2 * num_blocks + spare_blocks
            gc.set_threshold(young[0], young[1], 0 if num_blocks > limit else _NEVER)

    watch("stop", {"generation": 2})
    gc.callbacks.append(watch)


class YoungPrompts:
    """Python's own trigger counts objects made less objects freed, which a steady load keeps near zero."""

    def __init__(self) -> None:
        self._num_tokens = 0

    def add(self, requests: Iterable[PreparedRequest]) -> None:
        self._num_tokens += sum([len(request.prompt_token_ids) for request in requests])
        if self._num_tokens >= _TOKENS_AT_ONCE:
            self._num_tokens = 0
            gc.collect(1)
